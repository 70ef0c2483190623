"""A check runs only on the model and hooks that made its tree."""

from dataclasses import replace

import pytest
import torch

import mindcraft_tl as mc
from mindcraft_tl.trees.branches import replay_tree

pytestmark = pytest.mark.model
TEXT, PAIRS = "The old pilot flew north, and she", ["old/very young", "pilot/goose", "north/Quito"]
ABLATION = ("blocks.0.attn.hook_z", lambda z, hook: z * torch.tensor([0.0, 1, 1, 1])[:, None])


def final_norm(model):
    return next(iter(model.ln_final.parameters())).data


def edit_final_norm(model):
    final_norm(model)[40:].mul_(-3)


def edit_a_replacement(model):
    """A token that only the last counterfactual holds."""
    model.W_E.data[model.tokenizer.convert_tokens_to_ids("Q")].mul_(-1)


def edit_a_block(model):
    model.blocks[2].attn.W_O.data[1].mul_(-1)


@pytest.mark.parametrize(
    "check",
    [mc.verdicts, mc.stability, mc.controls, mc.causal_check, mc.propagation, mc.highlight, mc.embedding_distance],
)
def test_every_check_replays(check, model):
    tree = mc.concept_tree(model, TEXT, PAIRS)
    with pytest.raises(ValueError, match="does not reproduce the tree: its hooks"):
        check(model, tree, fwd_hooks=ABLATION)
    with pytest.raises(ValueError, match="made with hooks"):
        check(model, mc.concept_tree(model, TEXT, PAIRS, fwd_hooks=[ABLATION]))
    with pytest.raises(TypeError, match="Expected a ConceptTree"):
        check(model, TEXT)
    edit_final_norm(model)
    with pytest.raises(ValueError, match="differ in the final norm"):
        check(model, tree)


@pytest.mark.parametrize(
    ("edit", "part", "seen"),
    [
        (edit_final_norm, "final norm", "the output does not, so the final norm"),
        (edit_a_replacement, "embedding", "so the embedding"),
        (edit_a_block, "block", "they part at layer 2"),
    ],
)
def test_an_edit_is_named_with_fingerprints_and_without(model, edit, part, seen):
    tree = mc.concept_tree(model, TEXT, PAIRS, method="read")
    older = replace(tree, provenance=replace(tree.provenance, parts={}, weights=None))
    assert not replay_tree(model, older, ()).hooked
    edit(model)
    with pytest.raises(ValueError, match=f"differ in the .*{part}"):
        mc.verdicts(model, tree)
    with pytest.raises(ValueError, match=seen):
        mc.verdicts(model, older)


@pytest.mark.parametrize("method", ["paper", "causal"])
def test_the_same_hooks_pass_and_others_do_not(model, load_tiny, method):
    late = ("blocks.3.hook_mlp_out", lambda out, hook: out * 0)
    answers = None if method == "paper" else ("ab", ["c", "de"])
    tree = mc.concept_tree(model, TEXT, PAIRS[:1], method=method, answers=answers, fwd_hooks=[ABLATION, late])
    assert replay_tree(model, tree, [ABLATION, late]).hooked
    with pytest.raises(ValueError, match="its hooks|part at layer 3"):
        replay_tree(model, tree, [ABLATION])
    with pytest.raises(ValueError, match="which is not"):
        replay_tree(load_tiny("gpt2"), tree, [ABLATION, late])
