"""Prompts, models and settings: what is accepted, and how the rest is refused."""

import shutil

import pytest
import tiny
import torch
import transformers

import mindcraft_tl as mc
from mindcraft_tl.model.setup import Setup

pytestmark = pytest.mark.model
TEXT = "The mayor opened the new bridge"


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"pairs": ["Mayor/judge"]}, ValueError, "'Mayor' is not in the text. Did you mean 'mayor'"),
        ({"pairs": ["mayor/mayor"]}, ValueError, "changes nothing"),
        ({"pairs": ["mayor"]}, ValueError, "malformed"),
        ({"pairs": ["mayor/judge", ("mayor", "judge")]}, ValueError, "repeated"),
        ({"pairs": []}, ValueError, "No pairs"),
        ({"text": " "}, ValueError, "empty"),
        ({"text": None}, TypeError, "must be a string"),
        ({"text": "mayor \udc80"}, ValueError, "not valid Unicode"),
        ({"text": "mayor " * 200_000}, ValueError, "the limit is 1,000,000"),
        ({"text": "mayor " * 50}, ValueError, "context window of 256"),
        ({"pairs": [("mayor", "x" * 250)]}, ValueError, "context window of 256"),
        ({"k": 0}, ValueError, "k=0 is out of range"),
        ({"k": 25}, ValueError, "from 1 to 24"),
        ({"k": 2.5}, TypeError, "whole number"),
        ({"tau": 1.0}, ValueError, "out of range"),
        ({"tau": float("nan")}, ValueError, "out of range"),
        ({"tau": "0.9"}, TypeError, "must be a number"),
        ({"method": "svd"}, ValueError, "Unknown method 'svd'"),
        ({"prepend_bos": "no"}, ValueError, "Give True, False"),
    ],
)
def test_bad_input_is_refused_before_the_model_runs(model, changes, error, message):
    model.add_hook("blocks.0.hook_resid_pre", lambda resid, hook: pytest.fail("the model ran"))
    with pytest.raises(error, match=message):
        mc.concept_tree(model, **{"text": TEXT, "pairs": ["mayor/judge"]} | changes)


@pytest.mark.parametrize(
    ("last", "limit", "message"),
    [
        (("mayor", "x" * 100), 10**9, "context window of 256"),
        (("Mayor", "x"), 10**9, "not in the text"),
        (("mayor", "x"), 10**6, "10,001 pairs on a text of 193 tokens"),
    ],
)
def test_many_pairs_on_a_long_text_are_refused_before_they_are_tokenised(model, last, limit, message, monkeypatch):
    seen, tokens = [], Setup.tokens
    monkeypatch.setattr(Setup, "tokens", lambda self, texts: seen.extend(texts) or tokens(self, texts))
    monkeypatch.setattr("mindcraft_tl.trees.measure.MAX_TOKENS", limit)
    with pytest.raises(ValueError, match=message):
        mc.concept_tree(model, f"{TEXT} " + "a" * 160, [*(("mayor", str(n)) for n in range(10_000)), last])
    assert len(seen) < 20


def test_a_prompt_may_fill_the_context_window(load_tiny):
    tree = mc.concept_tree(load_tiny("gpt2"), "a " + "x" * 254, "a/b", prepend_bos=False)
    assert [len(tokens) for tokens in tree.tokens] == [256, 256]


def test_a_swap_that_the_tokenizer_erases(model):
    from tokenizers import normalizers

    model.tokenizer.backend_tokenizer.normalizer = normalizers.Lowercase()
    with pytest.raises(ValueError, match="same tokens"):
        mc.concept_tree(model, TEXT, "mayor/Mayor")


@pytest.mark.parametrize(
    ("text", "settings", "seen", "bos"),
    [
        ("a cat", {"prepend_bos": True}, "<s>a cat", True),
        ("a cat", {"prepend_bos": False}, "a cat", False),
        ("<s>a cat", {"prepend_bos": True}, "<s>a cat", True),
        ("a cat", {"chat": True}, "<s>[a cat]>", True),
        ("a cat", {"chat": True, "prepend_bos": True}, "<s>[a cat]>", True),
    ],
)
def test_bos_and_chat(model, text, settings, seen, bos):
    tree = mc.concept_tree(model, text, "cat/dog", **settings)
    assert [model.tokenizer.decode(list(tokens)) for tokens in tree.tokens] == [seen, seen.replace("cat", "dog")]
    assert (tree.run.prepend_bos, tree.run.chat) == (bos, settings.get("chat", False))


@pytest.mark.parametrize("name", ["gpt2", "qwen2"])
def test_bos_follows_the_model_by_default(load_tiny, name):
    model = load_tiny(name)
    assert list(mc.concept_tree(model, TEXT, "mayor/judge").tokens[0]) == model.to_tokens(TEXT)[0].tolist()


def test_chat_says_when_it_overrules_bos(model):
    with pytest.warns(UserWarning, match="template decides"):
        assert mc.concept_tree(model, TEXT, "mayor/judge", chat=True, prepend_bos=False).run.prepend_bos


def test_chat_needs_a_template(gpt2):
    with pytest.raises(ValueError, match="no chat template"):
        mc.concept_tree(gpt2, TEXT, "mayor/judge", chat=True)


def test_unusual_text(gpt2):
    text = "Café prices in New York rose $5, 我的猫 said 👍 today"
    pairs = ["Café/Thé", "New York/Rome", "$5/€50", "猫/狗", "👍/👎", (",", ";"), "today/now"]
    tree = mc.concept_tree(gpt2, text, pairs, prepend_bos=False)
    assert [gpt2.tokenizer.decode(list(tokens)) for tokens in tree.tokens[1:]] == [
        text.replace(swap.word, swap.replacement) for swap in tree.swaps
    ]
    assert (tree.branch_layers["today/now"], tree.distances_from_end["today/now"]) == (0, 0)


def test_something_other_than_a_model(tiny_folder):
    for wrong in ("gpt2", tiny.plain_model(tiny_folder("gpt2"))):
        with pytest.raises(TypeError, match="mindcraft_tl.load"):
            mc.concept_tree(wrong, TEXT, "mayor/judge")


@pytest.mark.parametrize("config", [transformers.BertConfig(), transformers.T5Config()])
def test_models_without_causal_attention_are_refused_before_their_weights_are_read(config, tmp_path):
    config.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="causal attention"):
        mc.load(tmp_path)


@pytest.mark.parametrize("kind", ["BertForMaskedLM", "MambaForCausalLM"])
def test_a_users_own_bridge_without_causal_attention(kind, tmp_path):
    from transformer_lens.model_bridge import TransformerBridge

    maker = getattr(transformers, kind)
    maker(maker.config_class(vocab_size=264, hidden_size=24, num_hidden_layers=1)).save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="causal attention"):
        mc.concept_tree(TransformerBridge.boot_transformers(str(tmp_path), device="cpu"), TEXT, "mayor/judge")


def test_bad_loading(tiny_folder, tmp_path):
    folder = shutil.copytree(tiny_folder("gpt2"), tmp_path / "model")
    with pytest.raises(ValueError, match="Cannot find or read the model"):
        mc.load(tmp_path / "missing")
    with pytest.raises(ValueError, match="Unknown dtype"):
        mc.load(folder, dtype="int8")
    with pytest.raises(ValueError, match="not available"):
        mc.load(folder, device="cuda:99")
    (folder / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(ValueError, match="Cannot load"):
        mc.load(folder)
    (folder / "model.safetensors").unlink()
    torch.save({}, folder / "pytorch_model.bin")
    with pytest.raises(ValueError, match="pickled weights are not loaded"):
        mc.load(folder)
