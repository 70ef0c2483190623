"""Spectra on disk. A fresh model stands for a second process: all else that is kept is keyed by the model."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import plain
import pytest
import tiny
import torch

import mindcraft_tl as mc
from mindcraft_tl.model import weights as spectra


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(spectra, "LARGE_LAYER", 1)
    monkeypatch.setattr(spectra, "user_cache_path", lambda name: tmp_path / name)
    return tmp_path / "mindcraft_tl/spectra-v1"


@pytest.fixture
def fresh(tiny_folder):
    return lambda: mc.load(tiny_folder("llama"), device="cpu")


def paths(model):
    return mc.concept_paths(model, "a red kite")


@pytest.mark.parametrize("memory_limit", [0, 2**30])
def test_a_second_model_decomposes_nothing(memory_limit, cache, fresh, monkeypatch):
    monkeypatch.setattr(spectra, "MEMORY_LIMIT", memory_limit)
    first, model = paths(fresh()), fresh()
    monkeypatch.delattr(spectra, "decompose")
    assert paths(model).equal(first) and len(list(cache.iterdir())) == 4
    assert len(spectra._known[model]) == (4 if memory_limit else 0)


def test_files_are_keyed_by_content(cache, fresh):
    before, edited = mc.value_spectrum(fresh(), 1).values, fresh()
    edited.blocks[1].attn.v.weight.data.mul_(2)
    torch.testing.assert_close(mc.value_spectrum(edited, 1).values, 2 * before)
    assert mc.value_spectrum(fresh(), 1).values.equal(before)


def test_damaged_files_are_rebuilt(cache, fresh, monkeypatch):
    expected = paths(fresh())
    cut, flipped, empty, swapped = cache.iterdir()
    swapped.write_bytes(cut.read_bytes())
    cut.write_bytes(cut.read_bytes()[:-40])
    flipped.write_bytes(flipped.read_bytes()[:-1] + b"\x7f")
    empty.write_bytes(b"")
    assert paths(fresh()).equal(expected)
    monkeypatch.delattr(spectra, "decompose")
    assert paths(fresh()).equal(expected)


def test_concurrent_writers_and_readers(cache, fresh, tiny_folder):
    computed = spectra.layer_spectra(fresh(), 0)
    (file,) = cache.iterdir()

    def write_then_read(_):
        assert spectra._write_cached(file.stem, computed)
        return spectra._read_cached(file.stem)[0].values

    expected = np.linalg.svd(plain.value_matrices(tiny.plain_model(tiny_folder("llama")))[0])[1]
    with ThreadPoolExecutor(8) as pool:
        for values in pool.map(write_then_read, range(64)):
            np.testing.assert_allclose(values, expected, rtol=1e-5)
    assert list(cache.iterdir()) == [file]


def test_a_folder_that_cannot_be_written(cache, fresh, monkeypatch):
    monkeypatch.setattr(spectra, "MEMORY_LIMIT", 0)
    cache.parent.write_text("a file in the way")
    model = fresh()
    with pytest.warns(UserWarning, match="in memory only"):
        first = paths(model)
    monkeypatch.delattr(spectra, "decompose")
    assert paths(model).equal(first)
