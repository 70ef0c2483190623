"""Methods of a user's own, against `run_with_cache`."""

import json

import numpy as np
import pandas as pd
import plain
import pytest
import torch

import mindcraft_tl as mc
from mindcraft_tl.base.pairs import PromptPair
from mindcraft_tl.cli.main import main

pytestmark = pytest.mark.model
TEXT, PAIRS = "The old pilot flew north, and she", ["old/very young", "north/south", "pilot/goose"]
ENCODER = torch.randn(4, 48, 300, generator=torch.Generator().manual_seed(0))


def closeness(a, b):
    return -(a - b).norm(dim=-1) / a.norm(dim=-1)


def encode(activations, layer):
    return (activations @ ENCODER[layer]).relu()


def cached(model, text, site, at):
    with torch.no_grad():
        cache = model.run_with_cache(text)[1]
    return [cache[f"blocks.{layer}.{site}"][0, at].flatten() for layer in range(4)]


def expected_scores(model, method):
    """A token is a byte, and BOS comes first."""
    rows = []
    for word, new in (pair.split("/") for pair in PAIRS):
        sides = []
        for text, shown in ((TEXT, word), (TEXT.replace(word, new), new)):
            at = {"last": -1, "word": text.index(shown) + len(shown)}.get(method.at, method.at)
            vectors = cached(model, text, method.site, at)
            if isinstance(method.basis, mc.Lens):
                vectors = [each @ method.basis.matrix for each in vectors]
            elif method.basis:
                vectors = [method.basis(each, layer) for layer, each in enumerate(vectors)]
            sides.append([plain.top(each.double().numpy(), method.k or 10**6) for each in vectors])
        score = (lambda a, b: -np.linalg.norm(a - b) / np.linalg.norm(a)) if method.score else plain.cosine
        rows.append([score(a, b) for a, b in zip(*sides, strict=True)])
    return rows


METHODS = {
    "word": lambda model: mc.Method("stream", site="hook_resid_post", at="word", tau=0.5),
    "neurons": lambda model: mc.Method("neurons", site="mlp.hook_post", at=-2, k=5),
    "heads": lambda model: mc.Method("heads", site="attn.hook_z", at=20, tau=0.99),
    "inside a norm": lambda model: mc.Method("normed", site="ln2.hook_normalized", tau=0.99),
    "score": lambda model: mc.Method("euclid", site="hook_mlp_out", score=closeness, k=20, tau=-0.2),
    "lens": lambda model: mc.Method("lens", "hook_resid_post", "word", mc.lens(model, [(1, 0), (2, 3)]), tau=0.5),
    "encoder": lambda model: mc.Method("encoder", site="hook_resid_pre", basis=encode, k=30, tau=0.98),
}


@pytest.mark.parametrize("name", METHODS)
def test_a_method_against_run_with_cache_and_through_a_file(model, name, tmp_path):
    method = METHODS[name](model)
    tree, expected = mc.concept_tree(model, TEXT, PAIRS, method), expected_scores(model, method)
    np.testing.assert_allclose(tree.scores, expected, atol=2e-4)
    assert tree.run.layout == "packed" and tree.activations.shape[:3] == (3, 2, 4)
    hooked = mc.concept_tree(model, TEXT, PAIRS, method, fwd_hooks=[("blocks.0.hook_resid_pre", lambda x, hook: x)])
    np.testing.assert_allclose(hooked.scores, expected, atol=2e-4)
    tree.save(tmp_path / "tree.mctree")
    opened = mc.ConceptTree.load(tmp_path / "tree.mctree")
    assert opened.to_dict() == tree.to_dict() and str(opened) == str(tree) and method.site in str(opened)
    tau = float(np.median(expected)) + 1e-3
    assert list(opened.rescore(tau=tau).branch_layers.values()) == [plain.first_below(row, tau) for row in expected]


@pytest.mark.parametrize("name", ["word", "score", "encoder"])
def test_it_goes_wherever_a_name_does(tiny_folder, name, tmp_path):
    model = mc.load(tiny_folder("llama"), device="cpu")
    method = METHODS[name](model)
    tree = mc.concept_tree(model, TEXT, PAIRS, method)
    stability = mc.stability(model, tree, prefixes=["So. "])
    prefixed = mc.concept_tree(model, "So. " + TEXT, PAIRS, method).branch_layers
    assert stability.variants.layers["prefix “So.␣”"] == list(prefixed.values())
    controls = mc.controls(model, tree, replacements=dict.fromkeys(PAIRS, ["red"]))
    assert controls.swap_layers["north/south"] == {
        "red": mc.concept_tree(model, TEXT, "north/red", method).branch_layers["north/red"]
    }
    assert "no random one is drawn" in str(controls)
    assert mc.sweep(tree, k=[3]).layers["k = 3"] == list(
        mc.concept_tree(model, TEXT, PAIRS, method, k=3).branch_layers.values()
    )
    hierarchy = mc.concept_hierarchy(model, TEXT.replace("north", "{}"), ["north", "south"], method)
    assert hierarchy.branch_layers["north", "south"] == tree.branch_layers["north/south"]
    rows = pd.DataFrame({"text": TEXT, "counterfactual": [swap.apply(TEXT) for swap in tree.swaps]})
    study = mc.study(model, rows, tmp_path / "study", method=method)
    torch.testing.assert_close(
        mc.study(model, rows, tmp_path / "study", method=method).scores, tree.scores, atol=1e-4, rtol=0
    )
    with pytest.raises(ValueError, match="run mc.study again"):
        study.rescore(method="raw")
    assert method.name in tree.report(tmp_path / "tree.html", [stability]).read_text()
    assert mc.explore(tree).tree.branch_layers == tree.branch_layers


def test_what_a_tree_did_not_record(model, tmp_path):
    method = METHODS["score"](model)
    tree = mc.concept_tree(model, TEXT, PAIRS, method)
    tree.save(tmp_path / "tree.mctree")
    opened = mc.ConceptTree.load(tmp_path / "tree.mctree")
    with pytest.raises(ValueError, match=r"'closeness'.*rescore\(method=method\)"):
        opened.rescore(k=3)
    assert opened.rescore(method=method, k=3).scores.equal(tree.rescore(k=3).scores)
    for other in ("paper", "causal"):
        with pytest.raises(ValueError, match="recorded hook_mlp_out at the last token.*mc.concept_tree"):
            tree.rescore(method=other)
    cosine = mc.Method("cosine", site="hook_mlp_out")
    assert opened.rescore(method=cosine).scores.equal(mc.concept_tree(model, TEXT, PAIRS, cosine).scores)
    with pytest.raises(ValueError, match="no score by head"):
        tree.plot_heads(PAIRS[0])


def test_a_preset_is_a_method_like_any_other(model):
    own = mc.concept_tree(model, TEXT, PAIRS, mc.Method("mine", basis="svd", k=10))
    assert own.scores.equal(mc.concept_tree(model, TEXT, PAIRS).scores)
    assert own.rescore(method="stable").rescore(k=4).rescore(method="paper").k == 4


def test_a_distance_given_as_a_score_is_pointed_out(model):
    method = mc.Method("far", score=lambda a, b: (a - b).norm(dim=-1))
    assert "must be high for alike vectors" in mc.concept_tree(model, TEXT, PAIRS, method).summary()


def test_the_swapped_word_is_found_inside_a_chat_template(model):
    tree = mc.concept_tree(model, TEXT, PAIRS, mc.Method("word", at="word"), chat=True)
    read = [model.to_string([other[theirs]]) for other, (_, theirs) in zip(tree.tokens[1:], tree.places, strict=True)]
    assert read == ["g", "h", "e"] and list(tree.trivial.values()) == [True, False, True]


@pytest.mark.parametrize(
    ("text", "other", "word", "through"),
    [
        ("a cat sat", "a bat sat", "", "a cat"),
        ("an old man ran", "an young man ran", "old man", "an old man"),
        ("a cat, a cat sat", "a dog, a cat sat", "cat", "a cat"),
        ("it is so", "it is not so", "", "it is"),
        ("我爱猫和鱼", "我爱狗和鱼", "", "我爱猫"),
    ],
)
def test_where_the_swap_of_two_whole_texts_ends(text, other, word, through):
    assert text[: -PromptPair.compared(text, other, word).after] == through


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"site": "hook_mlp_output"}, ValueError, "Did you mean 'hook_mlp_out'"),
        ({"site": "blocks.3.hook_mlp_out"}, ValueError, "names one layer"),
        ({"site": "attn.hook_pattern"}, ValueError, "no position axis"),
        ({"site": "attn.hook_result"}, ValueError, "use_attn_result"),
        ({"at": 99}, ValueError, "at=99 is outside the prompt"),
        ({"at": "first"}, ValueError, "Unknown place"),
        ({"site": "hook_mlp_out", "basis": "svd"}, ValueError, "that of W_V"),
        ({"basis": lambda x: x}, TypeError, "Wrap it"),
        ({"basis": lambda x, layer: x[0]}, ValueError, r"returned the shape \[24\]"),
        ({"basis": lambda x, layer: x.log()}, ValueError, "NaN or infinity at layer 0"),
        ({"score": torch.dist}, ValueError, r"must be \[pair\]"),
        ({"score": lambda a, b: 1.0}, TypeError, "returned float"),
        ({"k": 25}, ValueError, "k=25 is out of range"),
        ({"name": "paper"}, ValueError, "another name"),
    ],
)
def test_bad_methods(model, settings, error, message):
    with pytest.raises(error, match=message):
        mc.concept_tree(model, TEXT, PAIRS, mc.Method(**{"name": "bad"} | settings))


def test_site_and_place_on_the_command_line(tiny_folder, capsys):
    folder = tiny_folder("llama")
    with pytest.raises(SystemExit, match="0"):
        main(["tree", TEXT, *PAIRS, "--model", str(folder), "--site", "hook_mlp_out", "--at", "-2", "--json"])
    expected = expected_scores(mc.load(folder, device="cpu"), mc.Method("mlp", "hook_mlp_out", -2))
    np.testing.assert_allclose(list(json.loads(capsys.readouterr().out)["scores"].values()), expected, atol=1e-4)
