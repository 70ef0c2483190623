"""The one test of "the same model": what it sees, and what it lets pass."""

from dataclasses import replace
from pathlib import Path

import pytest
import tiny
import torch
from transformer_lens.model_bridge import TransformerBridge

import mindcraft_tl as mc
from mindcraft_tl.model.identity import provenance
from mindcraft_tl.model.setup import Setup

pytestmark = pytest.mark.model
FILES = Path(__file__).parents[1] / "files"


class Steered(torch.nn.Module):
    def __init__(self, inner, vector):
        super().__init__()
        self.inner, self.vector, self.strength = inner, vector, 2

    def forward(self, x):
        self.last = self.inner(x)
        return self.last + self.strength * self.vector


def test_an_edit_of_one_row_head_or_entry_of_a_vector_is_seen_and_named(load_tiny):
    model = load_tiny("gpt2")
    for part, edited in [
        ("final norm", next(model.ln_final.parameters()).data[47]),
        ("embedding", model.W_E.data[200]),
        ("position embedding", next(model.pos_embed.parameters()).data[:, 40]),
        ("blocks", model.blocks[2].attn.W_O.data[3]),
        ("blocks", model.blocks[2].attn.W_V.data[3]),
        ("blocks", model.blocks[3].mlp.W_out.data[150]),
    ]:
        before = provenance(model)
        edited.mul_(1.001)
        (difference,) = before.differences(provenance(model))
        assert difference.startswith(f"the weights differ in the {part}")
        with pytest.raises(ValueError, match=f"This tree was made on .* has changed since: {difference}. Again."):
            before.require_same(provenance(model), "This tree", "Again.")


def test_only_the_checksum_sees_one_entry_inside_a_matrix(model):
    before = provenance(model, every_weight=True)
    model.W_E.data[200, 40] += 1
    assert before.same_weights(provenance(model))
    assert before.differences(provenance(model, every_weight=True)) == ["the model weights differ"]


def test_a_wrapper_its_vector_and_its_strength_are_seen_and_it_counts_as_a_hook(model):
    seen = [provenance(model)]
    assert not Setup(model).hooked
    steered = Steered(model.blocks[1].mlp.forward, torch.ones(48))
    model.blocks[1].mlp._modules["steered"] = steered
    model.blocks[1].mlp.forward = steered
    seen.append(provenance(model))
    tree = mc.concept_tree(model, "An ox ran by", "ox/hen")
    assert tree.run.hooked and not seen[-1].differences(provenance(model))
    steered.vector[5] = 2
    seen.append(provenance(model))
    steered.strength = 3
    seen.append(provenance(model))
    assert all("wraps a module" in seen[-1].differences(other)[0] for other in seen[:-1])
    assert len({each.code for each in seen}) == 4


def test_a_replaced_forward_is_known_by_what_it_closes_over(model):
    mlp, seen = model.blocks[1].mlp, set()
    usual = mlp.forward
    for value in (1.0, 2.0, 1.0):
        mlp.forward = (lambda vector: lambda x: usual(x) + vector)(torch.full((48,), value))
        seen.add(provenance(model).code)
    assert len(seen) == 2 and "" not in seen


@pytest.mark.parametrize("name", ["gpt2", "qwen2"])
def test_one_checkpoint_is_the_same_model_however_it_is_loaded(name, tiny_folder):
    folder = tiny_folder(name)
    made_by = provenance(mc.load(folder))
    others = [mc.load(tiny.plain_model(folder)), TransformerBridge.boot_transformers(str(folder))]
    others.append(tiny.hooked_model(folder) if tiny.HAS_HOOKED else mc.load(folder, max_memory="200KB"))
    assert all(made_by.same_weights(provenance(model)) and not Setup(model).hooked for model in others)
    for dtype in ("bfloat16", "float16"):
        half = provenance(mc.load(folder, dtype))
        assert made_by.differences(half) == []
        assert made_by.differences(half, precision=True) == [f"the precision is {dtype}, not float32"]
    assert made_by.differences(replace(half, model="another")) == ["the name differs"]


def test_added_tokens_leave_the_vocabulary_as_it_is(tiny_folder, gpt2):
    tokenizer = tiny.tokenizer()
    tokenizer.add_special_tokens({"bos_token": "<turn>"})
    base, tuned = (provenance(mc.load(tiny_folder("llama"), tokenizer=each)) for each in (None, tokenizer))
    assert base.vocabulary == tuned.vocabulary != provenance(gpt2).vocabulary


def test_released_files_know_their_model(gpt2):
    made_by = mc.HeadScores.load(FILES / "heads-v1-fingerprint.mcheads").search.provenance
    assert made_by.same_weights(provenance(gpt2)) and not made_by.parts
    assert made_by.differences(replace(provenance(gpt2), weights="0")) == ["the model weights differ"]
    assert not mc.HeadScores.load(FILES / "heads-v1.mcheads").search.provenance.same_weights(provenance(gpt2))
