import warnings

import numpy as np
import plain
import pytest
import tiny
import torch

import mindcraft_tl as mc
from mindcraft_tl.model import weights as spectra
from mindcraft_tl.model.anatomy import is_bridge

pytestmark = pytest.mark.model


def stored_weight(model, layer):
    attn = model.blocks[layer].attn
    return attn.v.weight if is_bridge(model) else attn._W_V


@pytest.mark.parametrize("name", ["gpt2", "llama"])
@pytest.mark.parametrize(("head", "rows"), [(None, slice(None)), (1, slice(12, 24))])
def test_vectors_lie_in_value_space_with_a_fixed_sign(name, head, rows, load_tiny, tiny_folder):
    u, s, _ = np.linalg.svd(plain.value_matrices(tiny.plain_model(tiny_folder(name)))[2][rows], full_matrices=False)
    u *= [np.sign(max(column, key=abs)) for column in u.T]
    spectrum = mc.value_spectrum(load_tiny(name), 2, head)
    np.testing.assert_allclose(spectrum.values, s, atol=1e-5)
    np.testing.assert_allclose(spectrum.vectors, u, atol=1e-5)


def test_paths_follow_their_definition(model, tiny_folder):
    tokens = tiny.tokenizer()("<s>a red kite", add_special_tokens=False).input_ids
    value = plain.values(tiny.plain_model(tiny_folder("llama")), tokens)[3]
    spectrum = mc.value_spectrum(model, 3)
    expected = value @ spectrum.vectors.numpy() * spectrum.values.numpy()
    np.testing.assert_allclose(mc.concept_paths(model, ["a red kite"], prepend_bos=True)[0, 3], expected, atol=1e-4)


def test_only_an_edited_layer_is_decomposed_again(model, monkeypatch):
    before = mc.concept_paths(model, "a red kite")
    calls, decompose = [], spectra.decompose
    monkeypatch.setattr(spectra, "decompose", lambda weights: calls.append(1) or decompose(weights))
    stored_weight(model, 3).data.mul_(2)  # leaves PyTorch's version counter alone
    after = mc.concept_paths(model, "a red kite")
    torch.testing.assert_close(after[:, 3], 4 * before[:, 3])
    assert len(calls) == 2  # the layer and its heads


def test_editing_a_returned_spectrum_is_harmless(model):
    mc.value_spectrum(model, 0).values.zero_()
    assert mc.value_spectrum(model, 0).values.min() > 0


@pytest.mark.parametrize(("layer", "head"), [(4, None), (-1, None), (0, 2)])
def test_out_of_range(model, layer, head):
    with pytest.raises(ValueError, match="out of range"):
        mc.value_spectrum(model, layer, head)


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
def test_quantised_weights_are_refused(model, dtype):
    weight = stored_weight(model, 2).requires_grad_(False)
    weight.data = weight.data.to(dtype)
    with pytest.raises(ValueError, match="layer 2 cannot be read.*Quantised"):
        mc.concept_tree(model, "a red kite", "red/blue")


def test_processed_weights_warn_once_and_are_recorded(load_tiny):
    model = load_tiny("gpt2")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        raw = mc.concept_tree(model, "a red kite", "red/blue")
        model.enable_compatibility_mode() if is_bridge(model) else model.process_weights_()
        first, _ = (mc.concept_tree(model, "a red kite", "red/blue") for _ in range(2))
    (warning,) = [each for each in caught if "from_pretrained_no_processing(name)" in str(each.message)]
    assert warning.filename == __file__
    assert first.provenance.processed_weights and not raw.provenance.processed_weights
    assert "processed weights" in str(first)

    caches = [model.run_with_cache(torch.tensor([tokens]))[1] for tokens in first.tokens]
    a, b = ([cache[f"blocks.{n}.attn.hook_v"][0, -1].flatten().numpy() for n in range(4)] for cache in caches)
    bases = plain.bases([matrix.permute(0, 2, 1).flatten(0, 1).detach().numpy() for matrix in model.W_V])
    np.testing.assert_allclose(first.scores[0], plain.paper_scores(a, b, bases), atol=1e-4)


@tiny.needs_hooked
def test_folded_value_biases_alone_count_as_processed(tiny_folder):
    model = tiny.hooked_model(tiny_folder("gpt2"))
    model.process_weights_(fold_ln=False, center_writing_weights=False)
    with pytest.warns(UserWarning, match="processed"):
        assert mc.concept_tree(model, "a red kite", "red/blue").provenance.processed_weights


def test_the_cache_on_disk_drops_what_was_used_longest_ago(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(spectra, "user_cache_path", lambda name: tmp_path)
    monkeypatch.setattr(spectra, "LARGE_LAYER", 1)

    def use(layer):
        mc.value_spectrum(mc.load(tiny_folder("llama"), device="cpu"), layer)
        return set(tmp_path.glob("*/*.safetensors"))

    (first,) = use(0)
    monkeypatch.setattr(spectra, "DISK_LIMIT", 2.5 * first.stat().st_size)
    (second,) = use(1) - {first}
    use(0)
    kept = use(2)
    assert len(kept) == 2 and first in kept and second not in kept
