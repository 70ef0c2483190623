"""Trees side by side, their names, and the refusal of prompts that were built differently."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch
from explained import assert_explained
from pictures import assert_legible
from plain_intervals import jackknife_interval
from scipy import stats

import mindcraft_tl as mc

TEXT, PAIRS = "The old pilot flew north, and she", "old/young pilot/goose flew/ran north/south and/but"


@pytest.fixture(scope="module")
def base(tiny_folder):
    return mc.load(tiny_folder("llama"))


@pytest.fixture(scope="module")
def tuned(tiny_folder, tmp_path_factory):
    """Other weights, with the same vocabulary and another BOS."""
    hf, folder = tiny.plain_model(tiny_folder("llama")), tmp_path_factory.mktemp("models") / "tuned"
    with torch.no_grad():
        hf.model.layers[0].self_attn.o_proj.weight.mul_(0.1)
    hf.save_pretrained(folder)
    tiny.tokenizer(bos="</s>").save_pretrained(folder)
    return mc.load(folder)


def grow(model, **options):
    return mc.concept_tree(model, TEXT, PAIRS, **{"method": "read", "prepend_bos": True} | options)


def test_families_stand_on_relative_depth(tree, base):
    small = mc.concept_tree(base, tree.text, tree.swaps[::-1], prepend_bos=False)
    result = mc.compare({"large": tree, "small": small})
    frame, places = result.to_frame().set_index(["condition", "pair"]), []
    for name, each in (("large", tree), ("small", small)):
        depths = {pair: at / (each.n_layers - 1) for pair, at in each.branch_layers.items() if at is not None}
        assert frame.relative_depth[name].dropna().to_dict() == depths
        places.append([depths.get(pair, 12 / 11) for pair in tree.pairs])
    assert result.agreement().spearman[0] == pytest.approx(stats.spearmanr(*places)[0])
    (row,) = result.differences().itertuples()
    assert row.difference == pytest.approx(np.diff(places, axis=0).mean()) and "of the depth" in result.summary()
    assert (row.low, row.high) == pytest.approx(jackknife_interval(np.mean, np.diff(places, axis=0)[0]))
    assert_legible(result.plot())
    assert_explained(result, result.agreement(), result.differences())


def test_prompts_that_were_built_differently_are_refused_with_a_way_to_match_them(base, tuned):
    ours, theirs = grow(base), grow(tuned)
    with pytest.raises(ValueError, match="'<s>' first, and 'tuned' has '</s>' first.*prepend_bos='<s>'"):
        mc.compare([ours, theirs])
    asked = mc.compare([ours, theirs], allow_different_prompts=True)
    assert all("built differently" in said for said in (str(asked), asked.summary(), asked.methods()))
    matched = grow(tuned, prepend_bos="<s>")
    assert matched.tokens == ours.tokens and not mc.compare([ours, matched]).caveats
    with pytest.raises(ValueError, match="its chat template.*apply_chat_template"):
        mc.compare([ours, grow(tuned, chat=True, prepend_bos=None)])


def test_another_text_is_said_and_its_prompts_must_still_be_built_alike(base):
    def other(**options):
        tree = mc.concept_tree(base, f"So: {TEXT}", PAIRS, method="read", **options)
        return replace(tree, provenance=replace(tree.provenance, revision="later"))

    with pytest.warns(UserWarning, match="another text"):
        assert "differ by context too" in mc.compare([grow(base), other(prepend_bos=True)]).summary()
    with pytest.raises(ValueError, match="'later' has no BOS token"):
        mc.compare([grow(base), other(prepend_bos=False)])


def test_an_older_file_shows_its_vocabulary_by_its_tokens(base, tuned):
    older = [replace(tree, provenance=replace(tree.provenance, vocabulary=None)) for tree in map(grow, (base, tuned))]
    with pytest.raises(ValueError, match="share a vocabulary"):
        mc.compare(older)


def test_one_model_may_be_set_against_itself_with_only_its_prompts_changed(base):
    assert "no BOS token" in mc.compare({"a": grow(base), "b": grow(base, prepend_bos=False)}).summary()
    with pytest.raises(ValueError, match="built differently"):
        mc.compare([grow(base), grow(base, prepend_bos=False, method="causal")])


@pytest.mark.parametrize(
    ("changes", "names"),
    [
        ([{"revision": "step1"}, {"revision": "step20"}], ["step1", "step20"]),
        ([{"revision": "ab" * 20}, {"revision": "cd" * 20}], ["abababa", "cdcdcdc"]),
        ([{"model": "ann/final"}, {"model": "bo/final"}], ["ann", "bo"]),
        ([{"adapter": None}, {"adapter": "poet"}], ["no adapter", "poet"]),
        ([{"weights": "1" * 16}, {"weights": "2" * 16}], ["weights 11111111", "weights 22222222"]),
    ],
)
def test_two_versions_of_one_model_get_names(tree, changes, names):
    trees = [replace(tree, provenance=replace(tree.provenance, **each)) for each in changes]
    assert list(mc.compare(trees).layers) == names


def test_checkpoints_with_the_same_weights_are_said_to_be_so(base, tuned, tiny_folder, tmp_path):
    copy = mc.load(shutil.copytree(tiny_folder("llama"), tmp_path / "copy"))
    result = mc.compare({"a": grow(base), "b": grow(tuned, prepend_bos="<s>"), "c": grow(copy)})
    assert result.caveats == ["a and c have the same weights."] and result.caveats[0] in result.summary()
    assert not mc.compare([grow(base), grow(base, method="causal")]).caveats


def test_one_methods_paragraph(base, tuned):
    trees = {"base": grow(base), "tuned": grow(tuned, prepend_bos="<s>"), "patched": grow(base, method="causal")}
    methods = mc.compare(trees).methods()
    assert methods.paragraph.count("We built a Concept Tree") == methods.paragraph.count("TransformerLens") == 1
    assert "For base and tuned: We located the block" in methods and "For patched: We located each" in methods
    assert "tuned (float32), with 4 layers" in methods and "the layers of each model" in methods
    assert methods.bibtex.count("@") == 3 and "\\cite{vig2020" in methods.to_latex()


def test_bad_input(tree, base):
    flow = mc.concept_flow(base, "a b c", "b/d")
    for given, error, words in [
        (tree, TypeError, "not one ConceptTree"),
        ([tree], ValueError, "2 to 200 results, not 1"),
        ([tree, flow], TypeError, "not ConceptTree and ConceptFlow"),
        ([tree, "tree.mctree"], TypeError, "not ConceptTree and str"),
        ([tree, tree], ValueError, "different names"),
        ({1: tree, "1": tree}, ValueError, "different names"),
        ([tree, grow(base)], ValueError, "differ in the pair"),
    ]:
        with pytest.raises(error, match=words):
            mc.compare(given)
