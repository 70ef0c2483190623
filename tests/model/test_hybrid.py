"""Models in which only some layers have attention."""

import json

import numpy as np
import plain
import pytest
import tiny
import torch

import mindcraft_tl as mc
from mindcraft_tl.trees.figure import curve_markup, heads_markup

pytestmark = pytest.mark.model
TEXT, PAIRS = "The old pilot flew north at six.", "old/shy pilot/goose north/south six/ten at/by"
CONTEXTS = ["a {} b", "an {} c", "the {} d", "my {} e"]


@pytest.fixture(scope="module")
def hybrid(tiny_folder):
    return mc.load(tiny_folder("lfm2"), device="cpu")


@pytest.fixture(scope="module")
def tree(hybrid):
    return mc.concept_tree(hybrid, TEXT, PAIRS, tau=0.99)


@pytest.mark.parametrize("name", tiny.HYBRIDS)
def test_layers_keep_their_true_numbers(name, tiny_folder):
    tree = mc.concept_tree(mc.load(tiny_folder(name), device="cpu"), TEXT, PAIRS, tau=0.99)
    hf = tiny.plain_model(tiny_folder(name))
    original, *others = (plain.values(hf, tokens) for tokens in tree.tokens)
    expected = [plain.paper_scores(original, other, plain.bases(plain.value_matrices(hf))) for other in others]
    assert tree.attention_layers == [1, 3] and tree.scores[:, [0, 2]].isnan().all()
    np.testing.assert_allclose(tree.scores[:, [1, 3]], expected, atol=1e-3)
    layers = [{0: 1, 1: 3, None: None}[plain.first_below(scores, 0.99)] for scores in expected]
    assert list(tree.branch_layers.values()) == layers and any(layers)
    np.testing.assert_allclose(tree.to_frame().min_score, np.min(expected, axis=1), atol=1e-3)


def test_it_is_stored_and_shown_without_nan(tree, tmp_path):
    tree.save(tmp_path / "tree")
    assert mc.ConceptTree.load(tmp_path / "tree").to_dict() == json.loads(json.dumps(tree.to_dict(), allow_nan=False))
    assert list(tree.plot_scores().axes[0].lines[0].get_xdata()) == [1, 3]
    assert np.isfinite(tree.plot_heads("old/shy").axes[0].images[0].get_clim()).all()
    assert "nan" not in curve_markup(tree, 0) + heads_markup(tree, 0) + tree.summary()
    assert "layer 3, head 1" in heads_markup(tree, 0) and "layer 2, head" not in heads_markup(tree, 0)
    assert tree.rescore(tau=1e-9, method="raw").branch_or_nearest_layer(0) in (1, 3)


def test_evidence_skips_the_same_layers(hybrid, tree):
    allowed = {1, 3, None}
    assert {layer for pair in mc.stability(hybrid, tree).ranges.values() for layer in pair} <= allowed
    controls = mc.controls(hybrid, tree, n_bases=3, replacements={pair: ["xx", "yy"] for pair in tree.pairs})
    assert {1} <= {layer for layers in controls.basis_layers.values() for layer in layers} <= allowed
    hierarchy = mc.concept_hierarchy(hybrid, "a {}.", ["cat", "dog", "tax"], "paper")
    assert {1} <= set(hierarchy.split_layers.values()) <= allowed
    assert mc.causal_check(hybrid, tree).carried.isfinite().all()
    gaps = [True, False, True, False]
    assert mc.propagation(hybrid, tree).attention[0].isnan().tolist() == gaps
    assert mc.probe_check(hybrid, CONTEXTS, "cat/dog", space="value").accuracy.isnan().tolist() == gaps
    first, second = tree.scores[0, [1, 3]].tolist()
    steps = torch.tensor([1 - first, max(first - second, 0)])
    assert mc.sharpness(tree).values["text 1"][0] == pytest.approx(float(steps.max() / steps.sum()), abs=1e-4)


def test_what_needs_attention_says_so(hybrid):
    direction = mc.concept_direction(hybrid, CONTEXTS, "cat/dog")
    with pytest.raises(ValueError, match=r"Layer 2 has no attention.*\[1, 3\]"):
        mc.value_spectrum(hybrid, 2)
    with pytest.raises(ValueError, match="Layer 0 has no attention"):
        direction.add(0, space="value")
    with pytest.raises(ValueError, match="attention in every layer"):
        mc.steering_check(hybrid, direction, CONTEXTS, space="value")
