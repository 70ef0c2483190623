"""Hierarchies side by side, on distances that the tests plant."""

from dataclasses import replace
from itertools import permutations

import numpy as np
import pytest
import torch
from explained import assert_explained
from pictures import assert_legible, by_gid

import mindcraft_tl as mc
from mindcraft_tl.hierarchy.distances import cut_distances
from mindcraft_tl.show.palette import COLOURS

WORDS = ["cat", "dog", "elm", "hen", "oak", "yew"]
CONTEXTS = [f"{start} {{}} is" for start in ("A", "My", "No", "One")]


@pytest.fixture(scope="module")
def plant(tiny_folder):
    """A hierarchy whose groups part at the layers given, finest group first; `late` contexts part a layer later."""
    model = mc.load(tiny_folder("llama"))

    def planted(groups, root, late=0, contexts=CONTEXTS, **source):
        def distances(*given):
            delay = next(calls) < late
            found = torch.stack([each.clone() for each in cut_distances(*given)])
            for (i, a), (j, b) in permutations(enumerate(WORDS), 2):
                layer = next((at for group, at in groups.items() if {a, b} <= set(group.split())), root)
                found[:, i, j] = (5 - layer) * (torch.arange(4) >= min(layer + delay, 3))
            return iter(found)

        calls = iter(range(len(contexts)))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("mindcraft_tl.hierarchy.rules.cut_distances", distances)
            found = mc.concept_hierarchy(model, contexts, WORDS, tau=1.5)
        return replace(found, provenance=replace(found.provenance, **source))

    return planted


@pytest.fixture(scope="module")
def both(plant):
    before = plant({"cat dog": 3, "elm oak": 3, "cat dog hen": 2, "elm oak yew": 2}, 0, revision="1", weights="a")
    after = plant({"dog hen": 3, "elm oak": 3, "cat dog hen": 2, "elm oak yew": 2}, 1, revision="2", weights="b")
    return before, after


def sides(split):
    return " | ".join(sorted(" ".join(sorted(side)) for side in split.sides))


def test_shared_splits_and_how_far_they_moved(both):
    result = mc.compare(both)
    assert list(result.results) == ["1", "2"]
    shared = {"cat dog hen | elm oak yew", "elm oak | yew", "elm | oak"}
    assert set(map(sides, result.shared)) == shared
    table = (
        result.differences().assign(split=[sides(each.split) for each in result.followed.values()]).set_index("split")
    )
    assert set(table.index[table.shared]) == shared and len(table) == 7
    assert table.loc["cat dog hen | elm oak yew", ["in_a", "in_b", "difference", "low", "high"]].tolist() == [
        0,
        1,
        1,
        1,
        1,
    ]
    assert table.difference[["cat | dog", "dog | hen", "elm | oak"]].tolist() == [-1, 1, 0]
    assert "2 shares 3 of the 5 splits of 1, 3 of them word for word" in result.summary()
    assert "0.3 layers later" in result.summary() and result.methods().count("Ward's linkage") == 1
    assert result.to_frame().groupby("condition").exact.sum().tolist() == [5, 5]
    assert_explained(result)


def test_the_figure_colours_what_is_shared_on_one_scale(both):
    figure = mc.compare(both).plot()
    assert_legible(figure)
    assert len({axes.get_xlim() for axes in figure.axes}) == 1
    roots = by_gid(figure, "split-0")
    assert [line.get_xdata()[1] for line in roots] == [0, 1]
    lines = [line for number in range(5) for line in by_gid(figure, f"split-{number}")]
    assert sum(line.get_color() == COLOURS[0] for line in lines) == 6


def test_the_interval_is_paired_over_the_contexts(plant):
    """The same contexts are late in both, so each layer is unsure and their difference is not."""
    groups = {"cat dog hen": 3, "elm oak yew": 3}
    a, b = plant(groups, 0, late=3), plant(groups, 1, late=3, weights="b")
    a, b = a.rescore(tau=5 * 0.3), b.rescore(tau=4 * 0.3)
    assert a.splits[0].interval == (0, 1) and b.splits[0].interval == (1, 2)
    assert mc.compare({"a": a, "b": b}).differences().loc[0, ["difference", "low", "high"]].tolist() == [1, 1, 1]


def test_one_context_gives_no_interval_and_other_contexts_must_be_asked_for(plant, both):
    single = plant({"cat dog hen": 3, "elm oak yew": 3}, 1, contexts=CONTEXTS[:1], revision="3", weights="c")
    with pytest.raises(ValueError, match="other contexts.*one list"):
        mc.compare([both[0], single])
    result = mc.compare([both[0], single], allow_different_prompts=True)
    assert result.differences().low.isna().all() and "other contexts" in result.summary()
    with pytest.raises(ValueError, match="differ in the word 'ant'"):
        mc.compare({"a": both[0], "b": replace(both[0], words=("ant", *WORDS[1:]))})


def test_another_family_stands_on_relative_depth(both, gpt2):
    large = mc.concept_hierarchy(gpt2, CONTEXTS[:2], WORDS)
    result = mc.compare([both[0], large])
    root = large.between(*both[0].splits[0].sides).layer
    assert result.differences().difference[0] == pytest.approx((12 if root is None else root) / 11)
    assert {axes.get_xlabel() for axes in result.plot().axes} == {"relative depth"}
    assert np.isfinite(result.differences().low).all()
