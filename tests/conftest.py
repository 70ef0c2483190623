import gc
import os
from functools import cache
from pathlib import Path

import pytest
import tiny
from browsing import CHROMIUM, chromium
from hypothesis import settings

import mindcraft_tl as mc

settings.register_profile("quick", derandomize=True, max_examples=100, deadline=None, database=None)
settings.load_profile("quick")


def pytest_itemcollected(item):
    if "browser" in item.fixturenames:
        item.add_marker("long")


def pytest_collection_finish():
    """The libraries and the tests are a million objects, which every full collection would otherwise go through."""
    import transformer_lens.model_bridge  # noqa: F401

    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def private_spectra_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        folder = tmp_path_factory.mktemp("cache")
        patch.setattr("mindcraft_tl.model.weights.user_cache_path", lambda name: folder / name)
        yield


@pytest.fixture(scope="session")
def shared():
    folder = Path(__file__).parents[2] / "shared"
    if not folder.is_dir():
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop("the shared data folder is not beside the checkout")
    return folder


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """The folder of a tiny model, by its name in `tiny.ARCHITECTURES`."""
    return cache(lambda name: tiny.save_model(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(params=["bridge", pytest.param("hooked", marks=tiny.needs_hooked)])
def load_tiny(request, tiny_folder):
    """A fresh tiny model by name, once for each model class."""
    if request.param == "hooked":
        return lambda name: tiny.hooked_model(tiny_folder(name))
    return lambda name: mc.load(tiny_folder(name), device="cpu")


@pytest.fixture
def model(load_tiny):
    """A fresh tiny Llama: 4 layers, 4 heads, 2 key/value heads."""
    return load_tiny("llama")


@pytest.fixture(scope="session")
def gpt2():
    """Shared between tests: do not change it."""
    return mc.load("openai-community/gpt2", device="cpu")


@pytest.fixture(scope="session")
def tree(gpt2):
    text = "The cook served cold soup on Monday for $5, so the guests"
    return mc.concept_tree(gpt2, text, "cook/thief cold/hot soup/beer Monday/Friday $5/$500 guests/police")


@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM:
        stop = pytest.fail if os.environ.get("MINDCRAFT_REQUIRE_BROWSER") else pytest.skip
        stop("Chromium is not installed. Install it, or name it in MINDCRAFT_CHROMIUM.")
    with chromium() as browser:
        yield browser
