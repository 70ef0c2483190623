"""Scores against the independent computation in plain.py."""

import json

import numpy as np
import plain
import pytest
import tiny
import torch
from transformers import AutoTokenizer

import mindcraft_tl as mc
from mindcraft_tl.model.fast import twin as layouts

pytestmark = pytest.mark.model

TEXT = "The old pilot flew north at dawn, and then she"
SWAPS = {"The": "A", "old": "very young", "pilot": "goose", "north": "south", "dawn": "dawn again", "she": "he"}
TEXTS = [TEXT, *(TEXT.replace(word, new) for word, new in SWAPS.items())]
REAL = ["openai-community/gpt2", "EleutherAI/pythia-160m", "HuggingFaceTB/SmolLM2-135M-Instruct"]


def assert_matches_plain(model, source, layout):
    hf, tokenizer = tiny.plain_model(source), AutoTokenizer.from_pretrained(source)
    original, *others = (plain.values(hf, tokenizer(text, add_special_tokens=False).input_ids) for text in TEXTS)
    matrices = plain.value_matrices(hf)
    tree = mc.concept_tree(model, TEXT, SWAPS, prepend_bos=False)
    assert tree.run.layout == layout

    bases = plain.bases(matrices)
    expected = [plain.paper_scores(original, other, bases) for other in others]
    np.testing.assert_allclose(tree.scores, expected, atol=1e-3)
    assert list(tree.branch_layers.values()) == [plain.first_below(scores, 0.9) for scores in expected]
    np.testing.assert_allclose(
        tree.rescore(method="raw").scores, [plain.raw_scores(original, o) for o in others], atol=1e-4
    )

    expected = [plain.paper_scores(original, other, bases, k=10**6) for other in others]
    np.testing.assert_allclose(tree.rescore(method="stable").scores, expected, atol=1e-4)

    last_head = slice(-model.cfg.d_head, None)
    bases = plain.bases(matrices, last_head)
    expected = [plain.paper_scores(original[:, last_head], other[:, last_head], bases) for other in others]
    np.testing.assert_allclose(tree.head_scores[..., -1], expected, atol=1e-3)
    assert tree.head_scores.shape[-1] == original.shape[-1] // model.cfg.d_head


@pytest.mark.parametrize("name", tiny.ARCHITECTURES)
def test_tiny_bridge(name, tiny_folder):
    unpackable = name.endswith(("-window", "-dynamic")) or name == "bloom"
    assert_matches_plain(
        mc.load(tiny_folder(name), device="cpu"), tiny_folder(name), "batched" if unpackable else "packed"
    )


def test_every_packed_architecture_is_tested():
    assert {model_type for model_type, _ in tiny.ARCHITECTURES.values()} >= layouts.PACKABLE


@tiny.needs_hooked
@pytest.mark.parametrize("name", ["gpt2", "llama", "qwen2", "mistral", "mistral-window"])
def test_tiny_hooked(name, tiny_folder):
    layout = "batched" if name.endswith("-window") else "packed"
    assert_matches_plain(tiny.hooked_model(tiny_folder(name)), tiny_folder(name), layout)


@tiny.needs_hooked
@pytest.mark.parametrize("setting", ["ungroup_grouped_query_attention", "use_split_qkv_input", "use_attn_result"])
def test_hooked_settings_change_nothing(setting, tiny_folder):
    assert_matches_plain(tiny.hooked_model(tiny_folder("llama"), **{setting: True}), tiny_folder("llama"), "packed")


@pytest.fixture(scope="module", params=REAL)
def real(request):
    return request.param, mc.load(request.param, device="cpu")


@pytest.mark.long
def test_real_bridge(real):
    name, model = real
    assert_matches_plain(model, name, "packed")


def tied_at_k(name, prompts, layer):
    """Whether float32's rounding decides which component is the tenth, so that the score depends on the CPU."""
    hf = tiny.plain_model(name).double()
    (basis,) = plain.bases([plain.value_matrices(hf)[layer]])
    sizes = np.sort([abs(plain.values(hf, tokens)[layer] @ basis) for tokens in prompts])
    return (sizes[:, -11] / sizes[:, -10]).max() > 1 - 1e-4


@pytest.mark.long
def test_reference_scores(real, shared):
    name, model = real
    scenarios = json.loads((shared / "reference/scenarios.json").read_text())["scenarios"]
    rows = [row for row in json.loads((shared / "reference/scores.json").read_text()) if row["model"] == name]
    assert {row["scenario"] for row in rows} == set(scenarios)
    for key, scenario in scenarios.items():
        expected = [row for row in rows if row["scenario"] == key]
        tree = mc.concept_tree(model, scenario["text"], [row["pair"] for row in expected], prepend_bos=False)
        for pair, layer in np.argwhere(abs(tree.scores.numpy() - [row["scores"] for row in expected]) > 1e-3):
            assert tied_at_k(name, [tree.tokens[0], tree.tokens[1 + pair]], layer)
        assert tree.branch_layers == {row["pair"]: row["branch_layer"] for row in expected}


@tiny.needs_hooked
@pytest.mark.parametrize("name", REAL)
def test_real_hooked(name):
    from transformer_lens import HookedTransformer

    if "SmolLM2" in name:  # not among HookedTransformer's own names
        model = tiny.hooked_model(name)
    else:
        model = HookedTransformer.from_pretrained_no_processing(name.removeprefix("openai-community/"), device="cpu")
    assert_matches_plain(model, name, "packed")


@pytest.mark.parametrize(
    "name", [name for name, (kind, _) in tiny.ARCHITECTURES.items() if name in (kind, "neox", "gemma3")]
)
def test_a_prefix_carried_between_chunks(name, tiny_folder, monkeypatch):
    monkeypatch.setattr(layouts, "TOKEN_BUDGET", 10)
    layout = "batched" if name == "bloom" else "packed"
    assert_matches_plain(mc.load(tiny_folder(name), device="cpu"), tiny_folder(name), layout)


@pytest.mark.parametrize("budget", [1, 40, 512])
def test_each_distinct_token_is_computed_once(budget, tiny_folder, monkeypatch):
    model, counts = mc.load(tiny_folder("llama"), device="cpu"), []
    embed = torch.embedding
    monkeypatch.setattr(torch, "embedding", lambda *args: counts.append(args[1].numel()) or embed(*args))
    monkeypatch.setattr(layouts, "TOKEN_BUDGET", budget)
    tree = mc.concept_tree(model, "So it goes. " * 16 + TEXT, {word: "x" for word in ("old", "pilot", "north", "dawn")})
    assert sum(counts) == len({tokens[: end + 1] for tokens in tree.tokens for end in range(len(tokens))})


@pytest.mark.parametrize("name", ["llama", "gpt2", "mistral-window"])
def test_chunks_change_nothing(name, load_tiny, monkeypatch):
    model = load_tiny(name)
    texts = [*TEXTS, TEXT, TEXT[:9], "T"]  # a repeat, and prompts that are prefixes of others
    alone = torch.cat([mc.concept_paths(model, text) for text in texts])
    for budget in (1, 60, 512):
        monkeypatch.setattr(layouts, "TOKEN_BUDGET", budget)
        torch.testing.assert_close(mc.concept_paths(model, texts), alone, atol=1e-3, rtol=1e-4)


def test_bfloat16(tiny_folder):
    folder = tiny_folder("llama")
    model = mc.load(folder, dtype="bfloat16", device="cpu")
    tree = mc.concept_tree(model, TEXT, SWAPS, method="raw")
    exact = mc.concept_tree(mc.load(folder, device="cpu"), TEXT, SWAPS, method="raw")
    assert (tree.provenance.dtype, tree.scores.dtype) == ("bfloat16", torch.float32)
    np.testing.assert_allclose(tree.scores, exact.scores, atol=0.03)
    rounded = plain.value_matrices(tiny.plain_model(folder).bfloat16())[1]
    np.testing.assert_allclose(mc.value_spectrum(model, 1).values, np.linalg.svd(rounded)[1], rtol=1e-6)
    assert model.W_E.dtype == torch.bfloat16
