"""The ways into `mc.load`, and what a result records of the model."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
import tiny
import torch
import transformers
from transformer_lens.model_bridge import TransformerBridge

import mindcraft_tl as mc
from mindcraft_tl.model.identity import provenance, weights_checksum
from mindcraft_tl.model.text import leading_tokens

pytestmark = pytest.mark.model
TEXT, PAIRS = "The old pilot flew north at six.", "old/shy pilot/goose north/south"


def scores(model):
    return mc.concept_tree(model, TEXT, PAIRS, "stable").scores


def weights_fingerprint(model):
    return provenance(model).weights


def copy_of(folder, to, *without):
    return shutil.copytree(folder, to, ignore=shutil.ignore_patterns(*without))


@pytest.mark.parametrize("name", ["llama", "gpt2", "falcon"])
def test_a_transformers_model_is_shared_and_left_unchanged(name, tiny_folder):
    hf, tokenizer = transformers.AutoModelForCausalLM.from_pretrained(tiny_folder(name)).train(), tiny.tokenizer()
    before, words = tiny.state_of(hf), (tokenizer.special_tokens_map, tokenizer.encode("a"))
    model, from_files = mc.load(hf, tokenizer=tokenizer), mc.load(tiny_folder(name), device="cpu")
    torch.testing.assert_close(scores(model), scores(from_files))
    assert provenance(model) == provenance(from_files)
    assert model.W_E.data_ptr() == hf.get_input_embeddings().weight.data_ptr()
    assert provenance(mc.load(name=hf, dtype="bfloat16")).dtype == "bfloat16"
    assert tiny.state_of(hf) == before and (tokenizer.special_tokens_map, tokenizer.encode("a")) == words


@pytest.mark.parametrize("name", ["neox", "gpt2", "phi3"])
def test_an_edit_of_a_fused_projection_is_followed(name, tiny_folder):
    hf = tiny.plain_model(tiny_folder(name))
    model = mc.load(hf)
    before = scores(model)
    for where, weights in hf.named_parameters():
        if any(fused in where for fused in ("query_key_value", "c_attn", "qkv_proj", "gate_up_proj")):
            weights.data[-5:] *= 3
    assert not torch.allclose(scores(model), before, atol=1e-4) and scores(model).equal(scores(mc.load(hf)))
    with torch.no_grad():
        torch.testing.assert_close(model(tokens := torch.arange(9)[None]), hf(tokens).logits, atol=1e-4, rtol=1e-4)


def test_edits_on_both_sides_are_kept_unless_they_meet(tiny_folder):
    hf = tiny.plain_model(tiny_folder("neox"))
    model, fused = mc.load(hf), [layer.attention.query_key_value.weight.data for layer in hf.gpt_neox.layers]
    model.blocks[0].attn.W_V.data[2] = 0
    fused[1] *= 2
    assert not mc.value_spectrum(model, 0, head=2).values.any()
    fused[0] *= 2
    with pytest.raises(ValueError, match="the same weight was edited here too"):
        scores(model)


def test_a_model_fresh_from_mixed_precision_training(tiny_folder):
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    hf = Accelerator(mixed_precision="bf16", cpu=True).prepare(tiny.plain_model(tiny_folder("llama")))
    AcceleratorState._reset_state(reset_partial_state=True)
    torch.testing.assert_close(scores(mc.load(hf)), scores(mc.load(tiny_folder("llama"), device="cpu")))


def test_a_model_and_tokenizer_that_were_never_saved():
    hf = transformers.AutoModelForCausalLM.from_config(tiny.config("llama"), dtype=torch.bfloat16)
    with pytest.raises(ValueError, match="Pass tokenizer="):
        mc.load(hf)
    made_by = mc.concept_tree(mc.load(hf, tokenizer=tiny.tokenizer()), TEXT, PAIRS).provenance
    assert (made_by.model, made_by.dtype) == ("LlamaForCausalLM", "bfloat16")


def test_an_edited_tokenizer_is_not_read_again_from_disk(tiny_folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_folder("llama"))
    tokenizer.add_tokens(["pilot"])
    tokenizer.chat_template = "{{ messages[0].content }}!"
    tree = mc.concept_tree(mc.load(tiny_folder("llama"), tokenizer=tokenizer), TEXT, PAIRS, chat=True)
    assert list(tree.tokens[0]) == tokenizer.encode(TEXT + "!") and 258 in tree.tokens[0]


@pytest.mark.parametrize("kind", ["4bit", "disk"])
def test_a_quantised_or_offloaded_transformers_model(kind, tmp_path):
    folder = tiny.save_model("llama", tmp_path / "model", width=64)
    if kind == "disk":
        options = {"device_map": "auto", "max_memory": {"cpu": "300KB"}}
    else:
        settings = transformers.BitsAndBytesConfig(load_in_4bit=True)
        options = {"device_map": "cpu", "quantization_config": settings}
    hf = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options)
    if kind == "disk" and tiny.HAS_HOOKED:
        with pytest.raises(ValueError, match="Offloading needs TransformerLens 4"):
            mc.load(hf)
        return
    for _ in range(2):  # before and after the user's first pass, which can reorder quantised weights
        model = mc.load(hf)
        fingerprint, tokens = weights_fingerprint(model), torch.tensor([mc.concept_tree(model, TEXT, PAIRS).tokens[0]])
        with torch.no_grad():
            torch.testing.assert_close(model(tokens), hf(tokens).logits, atol=0.05, rtol=0)
        assert weights_fingerprint(model) == fingerprint
    with pytest.raises(ValueError, match="keeps its dtype"):
        mc.load(hf, "bfloat16")


def test_wrong_things_to_load(tiny_folder):
    hf, model = tiny.plain_model(tiny_folder("llama")), mc.load(tiny_folder("llama"))
    for error, message, call in [
        (TypeError, r"load\(model, tokenizer=", lambda: mc.concept_tree(hf, TEXT, PAIRS)),
        (TypeError, "needs no loading", lambda: mc.load(model)),
        (TypeError, "peft model, not NoneType", lambda: mc.load(None)),
        (TypeError, "tokenizer is .* not int", lambda: mc.load(hf, tokenizer=3)),
        (ValueError, "already inside a TransformerBridge", lambda: mc.load(model.original_model)),
        (ValueError, "LlamaModel does not predict tokens", lambda: mc.load(hf.model)),
        (ValueError, "max_memory does nothing", lambda: mc.load(hf, max_memory="1GB")),
    ]:
        with pytest.raises(error, match=message):
            call()


@pytest.mark.parametrize(
    "name", [name for name in ("gemma3-multimodal", "qwen3.5-multimodal") if name in tiny.READABLE]
)
def test_a_multimodal_checkpoint_starts_no_process(name, tiny_folder, monkeypatch):
    folder, started = tiny_folder(name), []
    mc.load(tiny_folder("llama"))  # importing the libraries may start some
    monkeypatch.setattr(subprocess, "Popen", lambda *args, **_: started.append(args))
    from_files, from_memory = mc.load(folder, device="cpu"), mc.load(tiny.plain_model(folder))
    assert started == [] and from_files.cfg.is_multimodal
    torch.testing.assert_close(scores(from_files), scores(from_memory), equal_nan=True)


@pytest.mark.parametrize("name", ["pythia-160m", "gelu-1l"])
def test_a_folder_named_like_an_alias(name, tiny_folder, tmp_path, monkeypatch):
    copy_of(tiny_folder("llama"), tmp_path / name)
    monkeypatch.chdir(tmp_path)
    model = mc.load(name)
    assert weights_checksum(model) == weights_checksum(mc.load(tiny_folder("llama")))
    assert provenance(model).model == name


@pytest.mark.parametrize("name", ["gpt2", "llama", "gemma"])
def test_a_folder_with_no_tokenizer(name, tiny_folder, tmp_path):
    folder = copy_of(tiny_folder(name), tmp_path / "model", "tokenizer*")
    with pytest.raises(ValueError, match="pass tokenizer="):
        mc.load(folder)
    assert mc.load(folder, tokenizer=tiny_folder(name)).to_str_tokens("ab", prepend_bos=False) == ["a", "b"]


def test_a_users_own_bridge_with_no_tokenizer_files(tiny_folder, tmp_path):
    bridge = TransformerBridge.boot_transformers(str(copy_of(tiny_folder("gpt2"), tmp_path / "model", "tokenizer*")))
    with pytest.raises(ValueError, match="has no words"):
        scores(bridge)


def test_a_model_with_no_bos_is_given_none(tiny_folder, tmp_path):
    folder, tokenizer = copy_of(tiny_folder("llama"), tmp_path / "model"), tiny.tokenizer(bos=None)
    tokenizer.save_pretrained(folder)
    assert list(mc.concept_tree(mc.load(folder), TEXT, PAIRS).tokens[0]) == tokenizer.encode(TEXT)
    models = [mc.load(folder), TransformerBridge.boot_transformers(str(folder))]
    for model in [*models, tiny.hooked_model(folder)] if tiny.HAS_HOOKED else models:
        assert provenance(model).bos_token is None and leading_tokens(model, None) == ()
        assert list(mc.concept_tree(model, TEXT, PAIRS).tokens[0]) == tokenizer.encode(TEXT)
        with pytest.warns(UserWarning, match="has no BOS token"):
            forced = mc.concept_tree(model, TEXT, PAIRS, prepend_bos=True)
        assert forced.tokens[0][0] == tokenizer.eos_token_id and "EOS in place of BOS" in str(forced)
    tokenizer.bos_token = tokenizer.eos_token
    assert leading_tokens(mc.load(folder, tokenizer=tokenizer), None) == (tokenizer.eos_token_id,)


def test_gpt2_keeps_its_bos_and_names_its_commit(gpt2):
    from huggingface_hub import hf_hub_download

    made_by = provenance(gpt2)
    assert (made_by.bos_token, made_by.adapter, leading_tokens(gpt2, None)) == ("<|endoftext|>", None, (50256,))
    assert len(made_by.revision) == 40 and made_by.revision in hf_hub_download(made_by.model, "config.json")


def test_a_training_checkpoint_is_the_revision(model):
    model.cfg.checkpoint_value = 512  # as TransformerLens sets it
    assert provenance(model).revision == "checkpoint 512"


def test_training_any_one_tensor_changes_the_fingerprint(tiny_folder):
    hf = tiny.plain_model(tiny_folder("qwen2"))
    model = mc.load(hf)
    seen = [weights_fingerprint(model)]
    for weights in hf.parameters():
        weights.data += 0.01
        seen.append(weights_fingerprint(model))
    assert len(set(seen)) == len(seen) > 50


def test_the_name_of_a_folder_that_is_gone_gives_away_no_path(tiny_folder, tmp_path):
    model = mc.load(copy_of(tiny_folder("llama"), tmp_path / "final"))
    (tmp_path / "final").rename(tmp_path / "moved")
    assert (provenance(model).model, provenance(model).revision) == ("final", None)


@pytest.mark.parametrize("attention", ["sdpa", "flash_attention_2"])
def test_a_config_that_names_its_attention(attention, tiny_folder, tmp_path):
    config = shutil.copytree(tiny_folder("llama"), tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"_attn_implementation": attention}))
    ours, usual = (
        mc.concept_tree(mc.load(each), "a cat sat", "cat/dog") for each in (config.parent, tiny_folder("llama"))
    )
    assert ours.scores.equal(usual.scores)


@pytest.mark.parametrize(("kind", "message"), [("clip", "not a decoder-only"), ("mllama", "language model that it")])
def test_no_upgrade_is_advised_for_a_model_of_images(kind, message, tmp_path):
    transformers.AutoConfig.for_model(kind).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=message) as refusal:
        mc.load(tmp_path)
    assert "Upgrade" not in str(refusal.value)


def test_a_mistral_with_only_its_own_tokenizer_file(tmp_path):
    package = pytest.importorskip("mistral_common")
    config = tiny.config("mistral", 16)
    config.vocab_size = 131_072
    (hf := transformers.AutoModelForCausalLM.from_config(config)).save_pretrained(tmp_path)
    shutil.copy(Path(package.__file__).parent / "data/tekken_240911.json", tmp_path / "tekken.json")
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    for model in (mc.load(tmp_path), mc.load(hf, tokenizer=theirs)):
        tree = mc.concept_tree(model, "A café cat sat on", "cat/dog", "read")
        assert list(tree.tokens[0]) == theirs("A café cat sat on").input_ids


def test_a_saved_result_is_not_taken_for_a_model():
    with pytest.raises(ValueError, match=r"saved result, not a model. Open it with mc.ConceptHierarchy.load"):
        mc.load("words.mchier")
