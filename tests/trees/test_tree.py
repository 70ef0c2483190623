"""A tree without its model: rescoring, tables and files."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors
import safetensors.torch
from explained import assert_explained

import mindcraft_tl as mc
from mindcraft_tl.base.storage import read_result, write_result

FILES = Path(__file__).parents[1] / "files"


@pytest.mark.parametrize("settings", [{"k": 3}, {"tau": 0.95}, {"method": "raw"}, {"method": "stable"}])
def test_rescoring_equals_a_new_run(tree, gpt2, settings):
    fresh, rescored = mc.concept_tree(gpt2, tree.text, tree.swaps, **settings), tree.rescore(**settings)
    assert rescored.to_dict() == fresh.to_dict() and rescored.head_scores.equal(fresh.head_scores)
    assert rescored.branch_layers != tree.branch_layers or not rescored.scores.equal(tree.scores)


def test_rescoring_keeps_what_is_left_out(tree):
    custom = tree.rescore(k=5, tau=0.8)
    assert (custom.rescore(k=6).tau, custom.rescore(tau=None).tau, custom.rescore(method="raw").tau) == (0.8, 0.9, 0.99)
    assert custom.rescore(method="raw").rescore(method="paper").k == 5
    with pytest.raises(ValueError, match="from 1 to 768"):
        tree.rescore(k=769)


@pytest.mark.parametrize("method", ["paper", "stable"])
def test_fragile_marks_the_layers_that_move(tree, method):
    tree = tree.rescore(method=method, tau=0.94 if method == "paper" else 0.998)
    near = (
        [{"k": 9}, {"k": 11}, {"tau": 0.934}, {"tau": 0.946}]
        if method == "paper"
        else [{"tau": 0.9978}, {"tau": 0.9982}]
    )
    moved = {
        pair for each in near for pair, _ in tree.rescore(**each).branch_layers.items() - tree.branch_layers.items()
    }
    assert {pair for pair, fragile in tree.fragile.items() if fragile} == moved
    assert 0 < len(moved) < 6 and all((f"{pair} *" in str(tree)) == (pair in moved) for pair in tree.pairs)


def test_frame(tree):
    frame = tree.to_frame().set_index("pair")
    assert frame.branch_layer.dropna().to_dict() == {p: n for p, n in tree.branch_layers.items() if n is not None}
    assert frame.branch_layer.isna().any()
    assert frame.distance_from_end.tolist() == [12, 10, 9, 7, 4, 0]


def test_a_saved_tree_opens_draws_and_rescores_without_transformer_lens(tree, tmp_path):
    tree.save(tmp_path / "a")
    opened = mc.ConceptTree.load(tmp_path / "a")
    assert opened.to_dict() == tree.to_dict() and opened.head_scores.equal(tree.head_scores)
    script = (
        "import sys; sys.modules['transformer_lens'] = sys.modules['transformers'] = None; import mindcraft_tl as mc;"
        "tree = mc.ConceptTree.load(sys.argv[1]).rescore(k=3); tree.plot(); print(ascii(tree.branch_layers))"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, tmp_path / "a"], text=True)
    assert printed.strip() == ascii(tree.rescore(k=3).branch_layers)


def test_format_version_1():
    tree = mc.ConceptTree.load(FILES / "tree-v1.mctree")
    assert (tree.text, tree.swaps[1], tree.k, tree.tau) == ("a café, a 猫 and a cup", mc.Swap("a", "one", 1), 5, 0.95)
    assert tree.branch_layers == {"café/bar": 1, "a/one[1]": 2, "cup/mug": 0}
    assert tree.scores[0].tolist() == pytest.approx([1.0, 0.4681, 0.7772, 0.3322], abs=1e-4)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:],
        lambda data: data.replace(b"Monday", b"Sunday"),
        lambda data: data.replace(b"F32", b"I32"),
        lambda data: b'{"text": "JSON"}',
        lambda data: safetensors.torch.save({}),
    ],
)
def test_damaged_files(tree, tmp_path, damage):
    path = tmp_path / "a"
    tree.save(path)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match="damaged or is not a concept tree file"):
        mc.ConceptTree.load(path)


def test_newer_and_missing_files(tree, tmp_path):
    path = tmp_path / "a"
    with pytest.raises(ValueError, match="no file"):
        mc.ConceptTree.load(path)
    tree.save(path)
    path.write_bytes(path.read_bytes().replace(b'"version":"4"', b'"version":"9"'))
    with pytest.raises(ValueError, match="version 9, newer.*Upgrade"):
        mc.ConceptTree.load(path)


def test_a_failed_save_leaves_the_old_file(tree, tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError("No space left on device")

    tree.save(tmp_path / "a")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        tree.rescore(k=2).save(tmp_path / "a")
    assert mc.ConceptTree.load(tmp_path / "a").k == 10 and os.listdir(tmp_path) == ["a"]


def test_version_2_opens():
    tree = mc.ConceptTree.load(FILES / "tree-v2.mctree")
    assert (tree.method, tree.branch_layers, tree.spans) == ("causal", {"Tom/Ann[1]": 8}, {"Tom/Ann[1]": (7, 8)})
    assert tree.answers == ((" Ann", " Tom"),) and tree.provenance.bos_token == "<|endoftext|>"
    assert (tree.solved, tree.predicted) == ({"Tom/Ann[1]": True}, {"Tom/Ann[1]": None})


def test_version_3_opens():
    tree = mc.ConceptTree.load(FILES / "tree-v3.mctree")
    assert (tree.method, tree.answers) == ("read", (("x", mc.Foil(["y", " ran"])), None))
    assert tree.distances[1].tolist() == pytest.approx([0.2413, 0.2932, 0.3233, 0.3227], abs=1e-4)
    assert [*tree.rescore(tau=0.2).branch_layers.values()] == [0, 1] and [*tree.predicted.values()] == [False, None]


def test_a_users_own_method_that_was_named_read_still_opens(tmp_path):
    _, record, tensors = read_result(FILES / "tree-v1.mctree", "concept tree", 1)
    record = json.loads(record)
    record["scoring"] |= {"method": "read", "basis": "svd"}
    write_result(tmp_path / "a", "concept tree", 1, json.dumps(record), tensors)
    tree = mc.ConceptTree.load(tmp_path / "a")
    assert (tree.method, list(tree.branch_layers.values())) == ("read (own)", [1, 2, 0])


def test_a_tree_without_a_k_holds_one_through_a_file(tree, tmp_path):
    tree.rescore(method="raw", k=5).save(tmp_path / "a")
    opened = mc.ConceptTree.load(tmp_path / "a")
    assert opened.k == 5 and opened.rescore(method="paper").scores.equal(tree.rescore(k=5).scores)


@pytest.mark.parametrize("method", ["paper", "stable"])
def test_drivers_are_the_largest_terms_of_the_distance(gpt2, tree, method):
    tree = tree.rescore(method=method, tau=0.998)
    found, layer = tree.drivers("soup/beer"), tree.branch_layers["soup/beer"]
    paths = mc.concept_paths(gpt2, [tree.text, tree.swaps[2].apply(tree.text)])[:, layer].double()
    if method == "paper":
        paths = paths * (paths.abs() >= paths.abs().sort().values[:, -10:-9])
    terms = (paths[0] / paths[0].norm() - paths[1] / paths[1].norm()) ** 2 / 2
    assert float(terms.sum()) == pytest.approx(1 - float(tree.scores[2, layer]), abs=1e-5)
    for row, index in zip(found[:4].fillna(0).itertuples(), terms.argsort(descending=True).tolist(), strict=False):
        assert (row.component, row.layer) == (f"direction {index}", layer)
        assert row.share == pytest.approx(float(terms[index] / terms.sum()), abs=1e-3)
        assert [row.text, row.counterfactual] == pytest.approx(paths[:, index].tolist(), abs=1e-2)
    assert_explained(tree, found)
