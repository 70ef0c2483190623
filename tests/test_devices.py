"""A model on a GPU gives the CPU's results. Without a GPU, the same calls are checked against an offloaded model."""

import pandas as pd
import pytest
import tiny
import torch

import mindcraft_tl as mc

TEXT, PAIRS = "The old pilot flew north at six.", "old/shy pilot/goose north/south"
CONTEXTS = ["An {} dog ran.", "My {} cat sat.", "No {} fox hid.", "One {} hen ate."]
HEADS = [(1, 0), (2, 3)]
TOKENS = torch.randint(2, 256, (2, 3, 12), generator=torch.Generator().manual_seed(0))


def tree(model, **options):
    return mc.concept_tree(model, TEXT, PAIRS, method="stable", **options)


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
}
needs_cuda = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")]
needs_offloading = pytest.mark.skipif(tiny.HAS_HOOKED, reason="offloading needs TransformerLens 4")


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(
    "placement",
    [
        pytest.param({"device": "cuda"}, marks=needs_cuda, id="cuda"),
        pytest.param({"max_memory": "200KB"}, marks=needs_offloading, id="disk"),
    ],
)
def test_results_do_not_depend_on_where_the_weights_are(call, placement, tiny_folder, tmp_path):
    folder = tiny_folder("qwen2")
    expected = CALLS[call](mc.load(folder, device="cpu"), tmp_path / "cpu")
    found = CALLS[call](mc.load(folder, **placement), tmp_path / "elsewhere")
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3, equal_nan=True)  # also checks the device


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=needs_cuda), "cpu"])
def test_evidence_in_bfloat16(device, tiny_folder):
    model = mc.load(tiny_folder("qwen2"), "bfloat16", device)
    rounded = tree(model)
    torch.testing.assert_close(
        rounded.scores, tree(mc.load(tiny_folder("qwen2"), device="cpu")).scores, atol=0.03, rtol=0
    )
    assert list(mc.stability(model, rounded).ranges) == list(rounded.pairs)
    others = dict.fromkeys(rounded.pairs, ["red", "tall"])
    assert list(mc.controls(model, rounded, n_bases=2, replacements=others).percentiles) == list(rounded.pairs)
