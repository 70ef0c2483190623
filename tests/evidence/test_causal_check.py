"""The causal check, against a model whose answer is known and plain `run_with_hooks`."""

import numpy as np
import pytest
import torch
from pictures import assert_legible

import mindcraft_tl as mc

pytestmark = pytest.mark.model
TEXT, PAIRS = "The old pilot flew north, and she", ["old/very young", "pilot/goose", "north/south", "and/but"]
ABLATION = ("blocks.0.attn.hook_z", lambda z, hook: z * torch.tensor([0.0, 1, 1, 1])[:, None])


def silence_attention(model, except_in):
    for layer in set(range(4)) - set(except_in):
        model.blocks[layer].attn.W_O.data.zero_()


def test_a_model_with_a_known_answer(model):
    """Only layer 1 moves anything between positions, so the last token has none of a swap before it and all after."""
    silence_attention(model, except_in=[1])
    result = mc.causal_check(model, mc.concept_tree(model, TEXT, PAIRS, method="raw", tau=0.99999))
    np.testing.assert_allclose(result.carried, [[0, 0, 1, 1]] * 4, atol=1e-3)
    assert result.to_frame()[["branch_layer", "half_layer"]].to_numpy().tolist() == [[2, 2]] * 4
    assert_legible(result.plot())


def test_a_pair_with_no_effect_has_no_share_though_it_branches_in_the_last_layer(model):
    silence_attention(model, except_in=[])
    blank = [(f"blocks.{layer}.attn.hook_v", lambda v, hook: v * 0) for layer in range(3)]
    method = mc.Method("heads", site="attn.hook_z", tau=0.9999)
    tree = mc.concept_tree(model, TEXT, ["north/south", "she/it"], method=method, fwd_hooks=blank)
    assert (method.lag, tree.branch_layers["north/south"]) == (0, 3)
    result = mc.causal_check(model, tree, fwd_hooks=blank)
    assert result.to_frame().carried_at_branch.isna().tolist() == [True, False]
    assert result.carried[0].isnan().all() and "No share for “north/south”: no effect" in str(result)
    assert "For “north/south” there is a branch, but no share" in tree.summary([result])
    np.testing.assert_allclose(result.carried[1], 1, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "hooks", "answers"),
    [("gpt2", [], None), ("mistral", [], (["a", "e"], mc.Foil("b"))), ("llama", [ABLATION], None)],
)
@torch.no_grad()
def test_it_equals_one_patched_pass_at_a_time(load_tiny, name, hooks, answers):
    model = load_tiny(name).eval()
    method = "read" if answers else "paper"
    tree = mc.concept_tree(model, TEXT, PAIRS[:2], method=method, fwd_hooks=hooks, answers=answers)
    result = mc.causal_check(model, tree, fwd_hooks=hooks)
    kept = {}

    def output(tokens, *more):
        return model.run_with_hooks(torch.tensor([tokens]), fwd_hooks=[*hooks, *more])[0, -1].double().log_softmax(-1)

    def keep(resid, hook):
        kept["last"] = resid[0, -1].clone()

    def put(resid, hook):
        return torch.cat([resid[:, :-1], kept["last"][None, None]], dim=1)

    def metric(found, p, q):
        a, e, b = model.tokenizer.convert_tokens_to_ids(["a", "e", "b"])
        return found[b] - found[[a, e]].logsumexp(0) if answers else (q.exp() - p.exp()) @ found

    for index, other in enumerate(tree.tokens[1:]):
        p, q = output(tree.tokens[0]), output(other)
        assert result.output_kl[index] == pytest.approx(float(q.exp() @ (q - p)), rel=1e-3)
        for layer in range(4):
            site = f"blocks.{layer}.hook_resid_pre"
            output(other, (site, keep))
            start, patched, end = (metric(each, p, q) for each in (p, output(tree.tokens[0], (site, put)), q))
            assert result.carried[index, layer] == pytest.approx(float((patched - start) / (end - start)), abs=2e-3)
