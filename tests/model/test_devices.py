"""Results do not depend on where the weights are, nor on torch's default device and dtype."""

from contextlib import contextmanager
from functools import cache

import pytest
import tiny
import torch
from public_calls import CALLS, OTHERS, tree

import mindcraft_tl as mc


@contextmanager
def defaults(device, dtype):
    torch.set_default_dtype(dtype)
    try:
        with torch.device(device):
            yield
    finally:
        torch.set_default_dtype(torch.float32)


needs_cuda = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")]
needs_offloading = pytest.mark.skipif(tiny.HAS_HOOKED, reason="offloading needs TransformerLens 4")


@pytest.fixture(scope="module")
def on_cpu(tiny_folder):
    return mc.load(tiny_folder("qwen2"), device="cpu")


@pytest.fixture(scope="module")
def usual(on_cpu, tmp_path_factory):
    return cache(lambda call: CALLS[call](on_cpu, tmp_path_factory.mktemp("usual") / "out"))


@pytest.fixture(scope="module")
def load_once(tiny_folder):
    return cache(lambda **placement: mc.load(tiny_folder("qwen2"), **placement))


ON_DISK = "spectrum", "steering", "scan", "ablation", "study", "read tree", "flow", "analogies", "lens table"
PLACES = [pytest.param(call, {"device": "cuda"}, marks=needs_cuda, id=f"cuda-{call}") for call in CALLS]
PLACES += [pytest.param(call, {"max_memory": "200KB"}, marks=needs_offloading, id=f"disk-{call}") for call in ON_DISK]


@pytest.mark.parametrize(("call", "placement"), PLACES)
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
@pytest.mark.parametrize("call", CALLS)
def test_results_do_not_depend_on_the_default_device_and_dtype(call, on_cpu, usual, tiny_folder, tmp_path):
    """Nothing can be computed on "meta", so a tensor that is made on the default device shows."""
    bos = on_cpu.cfg.default_prepend_bos
    model = tiny.hooked_model(tiny_folder("qwen2"), default_prepend_bos=bos) if tiny.HAS_HOOKED else on_cpu
    with defaults("meta", torch.bfloat16):
        found = CALLS[call](model, tmp_path / "out")
    torch.testing.assert_close(found, usual(call), atol=3e-4, rtol=3e-4, equal_nan=True)


@pytest.mark.model
def test_loading_and_files_under_other_defaults(tiny_folder, tmp_path):
    expected = tree(mc.load(tiny_folder("gpt2"), device="cpu"))
    with defaults("meta", torch.bfloat16):
        tree(mc.load(tiny_folder("gpt2"), device="cpu")).save(tmp_path / "tree")
        found = mc.ConceptTree.load(tmp_path / "tree")
        assert repr(found) == repr(expected) and found.plot()
    assert found.scores.equal(expected.scores)
