"""The paper's experiments, and the statistics under them."""

from itertools import permutations

import numpy as np
import plain
import pytest
import torch
from explained import assert_explained
from pictures import assert_legible
from scipy import stats

import mindcraft_tl as mc
from mindcraft_tl.evidence.propagation import changed_positions
from mindcraft_tl.evidence.relations import largest_step_share
from mindcraft_tl.evidence.statistics import correlate, median_layer

TEXT = "a cat, a hen, a cat."


@pytest.mark.model
@torch.no_grad()
def test_propagation(model):
    tree = mc.concept_tree(model, TEXT, "cat/dog", prepend_bos=False)
    result = mc.propagation(model, tree)
    caches = [model.run_with_cache(torch.tensor([tokens]))[1] for tokens in tree.tokens]
    a, b = (np.array([cache[f"blocks.{n}.hook_resid_pre"][0, -1] for n in range(4)]) for cache in caches)
    np.testing.assert_allclose(
        result.difference_cosine[0], [np.nan, np.nan, *plain.raw_scores((b - a)[1:3], (b - a)[2:])], atol=1e-4
    )
    patterns = [caches[0][f"blocks.{n}.attn.hook_pattern"][0, :, -1] for n in range(4)]
    np.testing.assert_allclose(
        result.attention[0], [p[:, [2, 3, 4, 16, 17, 18]].sum() / 4 for p in patterns], atol=1e-5
    )
    assert result.to_frame().value_cosine.tolist() == tree.rescore(method="raw").scores[0].tolist()
    assert_legible(result.plot())
    assert_explained(result)


@pytest.mark.model
def test_highlight_swaps_only_the_original_text(model):
    tree = mc.concept_tree(model, TEXT, "cat/dog hen/fox", method="stable", tau=0.999)
    result = mc.highlight(model, tree, emphasis=" {word}, not {replacement}!", control=("x", "y"))

    def layer(ending, *swap):
        texts = [TEXT + ending, TEXT.replace(*swap) + ending]
        return plain.first_below(plain.raw_scores(*mc.concept_paths(model, texts).numpy()), 0.999)

    assert result.layers["highlighted"] == [
        layer(" cat, not dog!", "cat", "dog"),
        layer(" hen, not fox!", "hen", "fox"),
    ]
    assert result.layers["control"] == [layer(" x, not y!", "cat", "dog"), layer(" x, not y!", "hen", "fox")]
    assert_legible(result.plot())
    assert_explained(result)


def test_embedding_distance_keeps_inseparable_pairs(gpt2, tree):
    result = mc.embedding_distance(gpt2, {"soup": tree, "short": mc.concept_tree(gpt2, "a red kite flew", "red/blue")})
    frame, statistics = result.to_frame(), result.statistics().set_index("tree")
    cook, thief = (gpt2.W_E[gpt2.to_single_token(word)].detach() for word in (" cook", " thief"))
    assert frame.embedding_distance[0] == pytest.approx(float((cook - thief).norm()))
    assert frame.branch_layer.isna().any()
    sides = frame.embedding_distance.to_numpy(), frame.branch_layer.fillna(12).to_numpy(int)
    assert (result.overall.n, result.overall.pearson) == (7, pytest.approx(np.corrcoef(*sides)[0, 1]))
    assert result.overall.spearman == pytest.approx(stats.spearmanr(*sides)[0])
    assert "at least 3 pairs" in statistics.problem["short"]
    assert_legible(result.plot())
    assert_explained(result)


def test_statistics_that_cannot_be_had(gpt2, tree):
    with pytest.raises(ValueError, match="Too few pairs"):
        mc.embedding_distance(gpt2, mc.concept_tree(gpt2, "a red kite flew", "red/blue kite/bus"))
    with pytest.raises(ValueError, match="cannot be pooled"):
        mc.sharpness([tree, tree.rescore(k=3)])
    flat = mc.sharpness(tree.rescore(tau=1e-6))
    assert "the same for every pair" in str(flat) and "nan" not in str(flat).lower()


def test_p_values_are_exact_for_few_pairs():
    x, y = [1, 4, 4, 9, 12], [5.0, 3.1, 4.0, 0.7, 2.2]
    as_low = np.mean([np.corrcoef(x, order)[0, 1] <= np.corrcoef(x, y)[0, 1] + 1e-12 for order in permutations(y)])
    assert correlate(x, y).pearson_p == pytest.approx(2 * as_low)
    assert [median_layer(layers, 12) for layers in ([1, 3, None], [1, None], [1, None, None])] == [3, 1, None]


def test_sharpness():
    scores = torch.tensor([[1, 1, 0.6, 0.6], [0.9, 0.8, 0.7, 0.6], [0.9, 1, 0.7, 1], [1, 1, 1, 1]])
    assert largest_step_share(scores).tolist() == pytest.approx([1, 1 / 4, 2 / 3, 0], abs=1e-6)


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        ((1, 2, 3), (1, 8, 9, 3), ([1], [1, 2])),
        ((1, 2, 3), (1, 2, 9, 3), ([1], [1, 2])),
        ((2, 3), (1, 2, 3), ([0], [0, 1])),
    ],
)
def test_changed_positions(a, b, expected):
    assert changed_positions(a, b) == expected and changed_positions(b, a) == expected[::-1]


def test_sweep(tree):
    result = mc.sweep(tree, k=[1, 100], tau=[0.7, 0.99])
    assert result.layers == {
        f"k = {k}, τ = {tau}": list(tree.rescore(k=k, tau=tau).branch_layers.values())
        for k in (1, 100)
        for tau in (0.7, 0.99)
    }
    assert mc.sweep(tree, method=["paper", "raw"]).layers["raw"] == list(
        tree.rescore(method="raw").branch_layers.values()
    )
    assert_legible(result.plot())
    assert_explained(result)
    with pytest.raises(ValueError, match="Only the method 'paper' has a k"):
        mc.sweep(tree.rescore(method="raw"), k=[1, 2])


@pytest.mark.model
def test_the_experiments_take_a_read_tree(model):
    def layers(text, **options):
        return list(mc.concept_tree(model, text, swaps, method="read", **options).branch_layers.values())

    swaps = [mc.Swap("cat", "dog", occurrence=0), mc.Swap("hen", "fox", occurrence=0), mc.Swap("a", "I", occurrence=0)]
    tree = mc.concept_tree(model, TEXT, swaps, method="read")
    highlighted = mc.highlight(model, tree, emphasis=" {word}!", control=("x", "y")).layers
    assert highlighted["control"] == layers(TEXT + " x!") and highlighted["highlighted"][1] == layers(TEXT + " hen!")[1]
    assert mc.sweep(tree, tau=[0.9]).layers["τ = 0.9"] == layers(TEXT, tau=0.9)
    assert mc.sharpness(tree).values["text 1"] == largest_step_share(tree.scores).tolist()

    paper = mc.concept_tree(model, TEXT, swaps)
    assert mc.propagation(model, tree).attention.equal(mc.propagation(model, paper).attention)
    assert mc.embedding_distance(model, tree).values == mc.embedding_distance(model, paper).values
    both, expected = (mc.additivity(model, each, *swaps[:2]) for each in (tree, paper))
    assert both.to_frame().equals(expected.to_frame())
    probe = mc.probe_check(model, [f"{n} {{}} up" for n in range(4)], "cat/dog", method="read")
    assert (
        probe.branch_layers["0 cat up"]
        == mc.concept_tree(model, "0 cat up", "cat/dog", "read").branch_layers["cat/dog"]
    )
    for result in (both, probe):
        assert_explained(result)
