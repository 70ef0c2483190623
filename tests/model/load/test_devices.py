"""Results do not depend on where the weights are, nor on torch's default device and dtype."""

from contextlib import contextmanager
from functools import cache

import pandas as pd
import pytest
import tiny
import torch

import mindcraft_tl as mc

TEXT, PAIRS = "The old pilot flew north at six.", "old/shy pilot/goose north/south"
CONTEXTS = ["An {} dog ran.", "My {} cat sat.", "No {} fox hid.", "One {} hen ate."]
HEADS = [(1, 0), (2, 3)]
OTHERS = dict.fromkeys(PAIRS.split(), ["red", "tall"])
QUESTIONS = [("cats", "cat", "oxen", "ox"), ("oxen", "ox", "hens", "hen"), ("hens", "hen", "cats", "cat")]
TOKENS = torch.randint(2, 256, (2, 3, 12), generator=torch.Generator().manual_seed(0))


@contextmanager
def defaults(device, dtype):
    torch.set_default_dtype(dtype)
    try:
        with torch.device(device):
            yield
    finally:
        torch.set_default_dtype(torch.float32)


def tree(model, **options):
    return mc.concept_tree(model, TEXT, PAIRS, method="stable", **options)


def frame(result):
    """The numbers in its table. Printing it computes the rest."""
    table = result.to_frame() if repr(result) and hasattr(result, "notes") else result
    return torch.from_numpy(table.select_dtypes("number").to_numpy(float, na_value=-1, copy=True))


def flow(model):
    found = mc.concept_flow(model, "An ox ran by", "ox/hen", components=True)
    return frame(found), found.heads, found.mlps


def steering(model, _):
    return mc.steering_check(model, mc.concept_direction(model, CONTEXTS, "old/shy"), CONTEXTS[:2]).steered


def study(model, folder):
    rows = pd.DataFrame({"text": [TEXT] * 2, "word": ["old", "north"], "replacement": ["shy", "south"]})
    return mc.study(model, rows, folder, method="stable").scores


CALLS = {
    "tree": lambda model, _: tree(model).head_scores,
    "spectrum": lambda model, _: mc.value_spectrum(model, 1).values,
    "causal check": lambda model, _: mc.causal_check(model, tree(model)).output_kl,
    "propagation": lambda model, _: mc.propagation(model, tree(model)).value_cosine,
    "additivity": lambda model, _: mc.additivity(model, tree(model), "old/shy", "north/south").error,
    "steering": steering,
    "scan": lambda model, _: mc.scan_heads(model, *TOKENS, TOKENS[0, :, 0], metric="logprob"),
    "lens": lambda model, _: mc.lens(model, HEADS).matrix,
    "lens tree": lambda model, _: mc.lens_tree(model, TEXT, PAIRS, {"own": mc.lens(model, HEADS)}).scores,
    "ablation": lambda model, _: tree(model, fwd_hooks=mc.ablate_heads(model, HEADS, CONTEXTS)).scores,
    "patching": lambda model, _: tree(model, fwd_hooks=mc.patch_heads(model, HEADS, "A source")).scores,
    "study": study,
    "causal tree": lambda model, _: mc.concept_tree(model, TEXT, PAIRS, "causal", answers=("at", "x")).scores,
    "flow": lambda model, _: flow(model),
    "analogies": lambda model, _: frame(mc.analogies(model, QUESTIONS, mc.lens(model, HEADS), controls=1).best()),
    "analogy": lambda model, _: frame(mc.analogy(model, "cats - cat + ox", ["oxen", "hen"])),
    "lens table": lambda model, _: frame(mc.lens(model, HEADS).low_rank(9).read(model, "A hen", top=1)),
}
ON_THE_CPU = {  # calls that are slower, and add nothing to the above about the weights' place
    "stability": lambda model, _: frame(mc.stability(model, tree(model), prefixes=["So. "])),
    "verdicts": lambda model, _: frame(mc.verdicts(model, tree(model), n=2, prefixes=["So. ", "Hm. "])),
    "controls": lambda model, _: frame(mc.controls(model, tree(model), n_bases=2, replacements=OTHERS)),
    "hierarchy": lambda model, _: frame(mc.concept_hierarchy(model, "a {}.", ["cat", "dog", "tax"])),
    "probe": lambda model, _: mc.probe_check(model, CONTEXTS, "cat/dog").accuracy,
    "sweep": lambda model, _: frame(mc.sweep(tree(model), tau=[0.9, 0.99])),
    "relations": lambda model, _: [frame(mc.embedding_distance(model, tree(model))), frame(mc.sharpness(tree(model)))],
    "heads": lambda model, _: frame(mc.find_heads(model, n_token=2, n_concept=2, entities=["ab", "cd"])),
}
needs_cuda = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")]
needs_offloading = pytest.mark.skipif(tiny.HAS_HOOKED, reason="offloading needs TransformerLens 4")


@pytest.fixture(scope="module")
def on_cpu(tiny_folder):
    return mc.load(tiny_folder("qwen2"), device="cpu")


@pytest.fixture(scope="module")
def usual(on_cpu, tmp_path_factory):
    return cache(lambda call: (CALLS | ON_THE_CPU)[call](on_cpu, tmp_path_factory.mktemp("usual") / "out"))


@pytest.fixture(scope="module")
def load_once(tiny_folder):
    return cache(lambda **placement: mc.load(tiny_folder("qwen2"), **placement))


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(
    "placement",
    [
        pytest.param({"device": "cuda"}, marks=needs_cuda, id="cuda"),
        pytest.param({"max_memory": "200KB"}, marks=needs_offloading, id="disk"),
    ],
)
def test_results_do_not_depend_on_where_the_weights_are(call, placement, load_once, usual, tmp_path):
    expected, found = usual(call), CALLS[call](load_once(**placement), tmp_path / "out")
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3, equal_nan=True)  # also checks the device


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=needs_cuda), "cpu"])
def test_evidence_in_bfloat16(device, tiny_folder):
    model = mc.load(tiny_folder("qwen2"), "bfloat16", device)
    rounded = tree(model)
    torch.testing.assert_close(
        rounded.scores, tree(mc.load(tiny_folder("qwen2"), device="cpu")).scores, atol=0.03, rtol=0
    )
    assert list(mc.stability(model, rounded, prefixes=["So. "]).ranges) == list(rounded.pairs)
    assert list(mc.controls(model, rounded, n_bases=2, replacements=OTHERS).percentiles) == list(rounded.pairs)


@pytest.mark.model
@pytest.mark.parametrize("call", CALLS | ON_THE_CPU)
def test_results_do_not_depend_on_the_default_device_and_dtype(call, on_cpu, usual, tiny_folder, tmp_path):
    """Nothing can be computed on "meta", so a tensor that is made on the default device shows."""
    bos = on_cpu.cfg.default_prepend_bos
    model = tiny.hooked_model(tiny_folder("qwen2"), default_prepend_bos=bos) if tiny.HAS_HOOKED else on_cpu
    with defaults("meta", torch.bfloat16):
        found = (CALLS | ON_THE_CPU)[call](model, tmp_path / "out")
    torch.testing.assert_close(found, usual(call), atol=3e-4, rtol=3e-4, equal_nan=True)


@pytest.mark.model
def test_loading_and_files_under_other_defaults(tiny_folder, tmp_path):
    expected = tree(mc.load(tiny_folder("gpt2"), device="cpu"))
    with defaults("meta", torch.bfloat16):
        tree(mc.load(tiny_folder("gpt2"), device="cpu")).save(tmp_path / "tree")
        found = mc.ConceptTree.load(tmp_path / "tree")
        assert repr(found) == repr(expected) and found.plot()
    assert found.scores.equal(expected.scores)
