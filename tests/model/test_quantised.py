"""Quantised models: their noise, their fingerprints, their memory, and those that cannot be wrapped."""

from dataclasses import replace

import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import mindcraft_tl as mc
from mindcraft_tl.base.records import QUANTISED
from mindcraft_tl.model.identity import provenance

TEXT = "a red cat sat on"


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return tiny.save_model("llama", tmp_path_factory.mktemp("wide"), width=64)  # 4-bit kernels need whole blocks


def quantised(folder, **settings):
    config = BitsAndBytesConfig(**(settings if "load_in_8bit" in settings else {"load_in_4bit": True, **settings}))
    return AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=config, dtype=torch.float32, device_map="cpu"
    )


@pytest.mark.parametrize("threshold", [0.0, 6.0])
def test_8_bit_activations_are_refused(wide, threshold):
    with pytest.raises(ValueError, match=r"rounds its activations.*off by \d.*4 bits"):
        mc.load(quantised(wide, load_in_8bit=True, llm_int8_threshold=threshold))


@pytest.mark.parametrize(("dtype", "floor"), [("float32", 4e-4), ("float16", 0.05), ("bfloat16", 0.4)])
def test_the_floor_is_that_of_the_products_and_not_of_the_embedding(wide, dtype, floor):
    theirs = quantised(wide, bnb_4bit_compute_dtype=dtype)
    for layer in theirs.modules():
        layer.support_avx512bf16_for_cpu = False  # or such a CPU computes in bfloat16, whatever was asked for
    model = mc.load(theirs)
    tree = mc.concept_tree(model, TEXT, "cat/dog", "causal", answers=(" x", " y"))
    assert model.W_E.dtype == torch.float32 and tree.provenance.dtype == dtype
    assert tree.measurement.floors.tolist() == pytest.approx([floor])


@pytest.mark.parametrize("nested", [False, True])
def test_fingerprints_see_quantised_weights_and_not_their_layout(wide, nested, tmp_path):
    theirs = quantised(wide, bnb_4bit_use_double_quant=nested)
    before = provenance(mc.load(theirs), every_weight=True)
    with torch.no_grad():
        theirs(torch.tensor([[0, 70]]))  # which reorders them on some CPUs
    after = provenance(mc.load(theirs), every_weight=True)
    assert (before.weights, before.parts, before.checksum) == (after.weights, after.parts, after.checksum)

    for factor in (-1, 1.1):
        edited = tiny.plain_model(wide)
        edited.model.layers[1].mlp.up_proj.weight.data *= factor
        edited.save_pretrained(folder := tmp_path / str(factor))
        other = provenance(mc.load(quantised(folder, bnb_4bit_use_double_quant=nested), tokenizer=wide))
        assert other.weights != before.weights and not before.same_weights(other)
        assert before.differences(other) == ["the weights differ in the quantised layers"]

    older = replace(before, weights="0", checksum="0", parts={k: v for k, v in before.parts.items() if k != QUANTISED})
    assert not older.differences(before) and not older.same_weights(older)


def test_borrowing_copies_no_weights_and_changes_none(wide):
    theirs = quantised(wide)
    before = {weight.data_ptr(): weight.data.clone() for weight in theirs.parameters()}
    model = mc.load(theirs)
    assert {weight.data_ptr() for weight in model.original_model.parameters()} == set(before)
    mc.concept_tree(model, TEXT, "cat/dog", "read")
    assert all(weight.data.equal(before[weight.data_ptr()]) for weight in theirs.parameters())


@pytest.mark.parametrize(("name", "fused"), [("phi3", ["gate_up_proj", "qkv_proj"]), ("neox", ["query_key_value"])])
def test_a_fused_projection_must_be_left_unquantised(name, fused, tmp_path):
    folder, skipped = tiny.save_model(name, tmp_path, width=64), [*fused, "lm_head"]
    with pytest.raises(ValueError, match="one quantised matrix") as refusal:
        mc.load(quantised(folder))
    assert f"llm_int8_skip_modules={skipped}" in str(refusal.value)
    theirs, tokens = quantised(folder, llm_int8_skip_modules=skipped), torch.tensor([[0, 70, 71]])
    model = mc.load(theirs)
    assert mc.concept_tree(model, TEXT, "cat/dog").scores.isfinite().all()
    with torch.no_grad():
        torch.testing.assert_close(model(tokens), theirs(tokens).logits, atol=0.05, rtol=0)
