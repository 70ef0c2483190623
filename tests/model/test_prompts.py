"""The first token, the template's arguments, labels and sizes, against the tokenizer's own output."""

import shutil
from dataclasses import replace

import pytest
import tiny
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformer_lens.model_bridge import TransformerBridge
from transformers import AutoTokenizer, PreTrainedTokenizerFast

import mindcraft_tl as mc
from mindcraft_tl.model.setup import Setup
from mindcraft_tl.model.text import token_labels

TEXT = "Is it cold?"
TURNS = "{% for m in messages %}<{{ m.role }}>REPLY{{ m.content }}<end>{% endfor %}"
OPENING = "{% if add_generation_prompt %}<assistant>THEN{% endif %}"
EMPTY_THOUGHT = "<think>\n\n</think>\n\n"


def template(then="", reply=""):
    before_reply = f"{{% if m.role == 'assistant' %}}{{{{ {reply!r} }}}}{{% endif %}}"
    return TURNS.replace("REPLY", before_reply) + OPENING.replace("THEN", then)


SWITCHED = template(f"{{% if enable_thinking is false %}}{{{{ {EMPTY_THOUGHT!r} }}}}{{% endif %}}")
THINKERS = {  # a template, and what follows the assistant's marker with thinking off and on
    "a switch": (SWITCHED, EMPTY_THOUGHT, ""),
    "an open thought": (template("{{ '<think>\\n' }}"), EMPTY_THOUGHT, "<think>\n"),
    "a channel": (template(reply="<channel>final:"), "<channel>final:", ""),
}


@pytest.fixture
def llama(tiny_folder):
    return mc.load(tiny_folder("llama"), device="cpu")


def written(model, tokens):
    return model.tokenizer.decode(tokens)


@pytest.mark.parametrize("kind", THINKERS)
def test_a_model_that_thinks_is_measured_where_its_reply_starts(kind, llama, tmp_path):
    llama.tokenizer.chat_template, direct, thinking = THINKERS[kind]
    asked = f"<user>{TEXT}<end><assistant>"
    for chat, ending in [(True, direct), ({"enable_thinking": True}, thinking)]:
        mc.concept_tree(llama, TEXT, "cold/warm", chat=chat).save(tmp_path / "tree")
        tree = mc.ConceptTree.load(tmp_path / "tree")
        assert written(llama, tree.tokens[0]) == asked + ending
        assert tree.run.template_arguments == {"enable_thinking": chat is not True}
        assert Setup.like(llama, tree.run).tokens([TEXT]) == [tree.tokens[0]]
    released = Setup.like(llama, replace(tree.run, template_arguments={}))
    assert released.tokens([TEXT]) == Setup(llama, **released.options).tokens([TEXT]) == [tree.tokens[0]]
    assert written(llama, Setup(llama).tokens([[{"role": "user", "content": TEXT}]])[0]) == asked + direct


def test_a_space_before_the_reply_is_no_thought(llama):
    llama.tokenizer.chat_template = template(reply=" ")
    tree = mc.concept_tree(llama, TEXT, "cold/warm", chat={})
    assert written(llama, tree.tokens[0]).endswith("<assistant>") and tree.run.options["chat"] is True


def test_arguments_reach_the_template_or_are_refused(llama):
    llama.tokenizer.chat_template = "{% if tone is not defined %}{% set tone = 'dry' %}{% endif %}{{ tone }}" + SWITCHED
    setup = Setup(llama, chat={"tone": "warm"})
    (prompt,) = setup.tokens([TEXT])
    assert written(llama, prompt).startswith("warm<user>")
    assert setup.run([prompt]).options["chat"] == {"tone": "warm", "enable_thinking": False}
    for chat, message in [
        ({"tones": 1}, "takes no 'tones'. It takes enable_thinking and tone"),
        ({"add_generation_prompt": False}, "takes no 'add_generation_prompt'"),
        ({"tone": print}, "a result can record"),
        ("yes", "chat is True or False"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            Setup(llama, chat=chat).tokens([TEXT])


@pytest.mark.model
def test_a_named_first_token_is_used_recorded_and_replayed(model):
    tree = mc.concept_tree(model, TEXT, "cold/warm", prepend_bos="</s>")
    assert written(model, tree.tokens[0]) == f"</s>{TEXT}" and tree.run.start(tree.provenance) == "</s>"
    assert Setup.like(model, tree.run).tokens([TEXT, f"</s>{TEXT}"]) == [tree.tokens[0]] * 2
    assert (
        mc.concept_tree(model, TEXT, "cold/warm", prepend_bos="<s>").run
        == mc.concept_tree(model, TEXT, "cold/warm", prepend_bos=True).run
    )
    for name in ("False", "", "<bos>"):
        with pytest.raises(ValueError, match="is not a token .* such as '<s>'"):
            Setup(model, name).tokens([TEXT])
    with pytest.raises(ValueError, match="cannot be used with a chat template"):
        Setup(model, "</s>", chat=True).tokens([TEXT])


@pytest.mark.model
@pytest.mark.parametrize(("name", "added"), [("neox", "<s>"), ("qwen2", "<s>"), ("neox", "</s> <s>"), ("neox", "")])
def test_what_the_tokenizer_adds_in_front_is_kept(name, added, tiny_folder, tmp_path):
    folder, tokenizer = shutil.copytree(tiny_folder(name), tmp_path / "model"), tiny.tokenizer()
    adding = processors.TemplateProcessing(f"{added} $A".strip(), special_tokens=[("<s>", 0), ("</s>", 1)])
    tokenizer.backend_tokenizer.post_processor = adding
    tokenizer.save_pretrained(folder)
    expected = tuple(AutoTokenizer.from_pretrained(folder).encode(TEXT))
    assert len(expected) == len(TEXT) + len(added.split())
    for model in (mc.load(folder), TransformerBridge.boot_transformers(str(folder))):
        tree = mc.concept_tree(model, TEXT, "cold/warm")
        assert tree.tokens[0] == expected and tree.run.start(tree.provenance) == (added.replace(" ", "") or None)
        assert Setup.like(model, tree.run).tokens([TEXT]) == [expected]
        assert len(Setup(model, False).tokens([TEXT])[0]) == len(TEXT)


def test_sentencepiece_labels_keep_their_space_and_name_their_bytes():
    pieces = ["<unk>", "▁", "a", "▁a", "▁Rome", *(f"<0x{byte:02X}>" for byte in "猫".encode())]
    core = Tokenizer(models.BPE({piece: at for at, piece in enumerate(pieces)}, [("▁", "a")], byte_fallback=True))
    core.pre_tokenizer = pre_tokenizers.Metaspace()
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)
    core.decoder = decoders.Sequence(list(steps))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core)
    assert tokenizer.decode([4]) == "Rome"
    assert token_labels(tokenizer, [4, 1, 5, 6, 7, 2]) == [" Rome", " ", "猫(1/3)", "猫(2/3)", "猫(3/3)", "a"]
    assert token_labels(tokenizer, [5]) == [r"\xe7"] and token_labels(tokenizer, [99]) == ["<token 99>"]


def test_long_texts_are_refused_before_anything_is_tokenised(llama, monkeypatch):
    setup = Setup(llama)
    for text in ("word " * 90, "猫" * 9, "a" * 40, "\n" * 30 + "a"):
        assert setup.fewest_tokens(text) <= len(setup.continuation(text, limited=False))
    monkeypatch.setattr(type(llama.tokenizer), "__call__", lambda *_, **__: pytest.fail("tokenised"))
    with pytest.raises(ValueError, match="at least 300 tokens, past the context window of 256"):
        setup.tokens([TEXT, "a " * 300])
    with pytest.raises(ValueError, match="past the context window"):
        setup.continuation("ab" * 10**7)


@pytest.mark.model
def test_fwd_hooks_is_one_hook_a_list_or_a_mixture(model):
    a, b, c = ((f"blocks.{layer}.attn.hook_z", lambda z, hook: z / 2) for layer in range(3))
    for given, flat in [(a, [a]), (list(a), [a]), ((a, b), [a, b]), ([a, [b, c]], [a, b, c]), (iter([[a], b]), [a, b])]:
        assert Setup(model, fwd_hooks=given).hooks == flat
    for wrong in (a[0], a[1], [a, (b[0],)], dict([a])):
        with pytest.raises(TypeError, match="fwd_hooks is a"):
            Setup(model, fwd_hooks=wrong)
