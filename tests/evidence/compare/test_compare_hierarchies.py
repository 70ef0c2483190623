"""Hierarchies side by side, on distances that the tests plant."""

from dataclasses import replace
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
from explained import assert_explained
from pictures import assert_legible, by_gid
from planted_words import from_distances, planted

import mindcraft_tl as mc
from mindcraft_tl.show.palette import COLOURS

WORDS = ["cat", "dog", "elm", "hen", "oak", "yew"]
MANY = [f"w{number:02}" for number in range(16)]


def plant(groups, root, delays=(0, 0, 0, 0), contexts=None, n_layers=8, **source):
    """Groups part at the layers given, the finest first. The later a part, the smaller; `delays` are by context."""
    each = np.zeros((len(delays), n_layers, 15))
    for pair, two in enumerate(combinations(WORDS, 2)):
        layer = next((at for group, at in groups.items() if set(two) <= set(group.split())), root)
        each[:, :, pair] = 4.0 ** (3 - layer) * (np.arange(n_layers) >= layer + np.array(delays)[:, None])
    found = from_distances(WORDS, each, contexts)
    return replace(found, provenance=replace(found.provenance, parts={}, **source))


@pytest.fixture(scope="module")
def both():
    before = plant({"cat dog": 3, "elm oak": 3, "cat dog hen": 2, "elm oak yew": 2}, 0, revision="1", weights="a")
    after = plant({"dog hen": 3, "elm oak": 3, "cat dog hen": 2, "elm oak yew": 2}, 1, revision="2", weights="b")
    return before, after


def sides(split):
    return " | ".join(sorted(" ".join(sorted(side)) for side in split.sides))


def test_shared_splits_and_how_they_changed(both):
    result = mc.compare(both)
    assert list(result.results) == ["1", "2"]
    shared = {"cat dog hen | elm oak yew", "elm oak | yew", "elm | oak"}
    assert set(map(sides, result.shared)) == shared
    names = [sides(each.split) for each in result.followed.values()]
    table = result.differences().assign(split=names).set_index("split")
    assert set(table.index[table.shared]) == shared and len(table) == 7
    root = table.loc["cat dog hen | elm oak yew"]
    assert (root.in_a, root.in_b, root.size_a, root.size_b) == (0, 1, 62, 14)
    assert root.difference == root.low == root.high == pytest.approx(both[1].splits[0].depth - both[0].splits[0].depth)
    assert table.difference[["cat | dog", "dog | hen", "elm | oak"]].tolist() == [-1, 1, 0]
    assert table.size_difference[["cat | dog", "dog | hen", "elm | oak"]].tolist() == [3, -3, 0]
    assert "2 shares 3 of the 5 splits of 1, 3 of them word for word" in result.summary()
    assert "Well supported in 1 alone: “hen | cat, dog” and “cat | dog”" in result.summary()
    assert "reads those" in result.summary() and result.methods().count("Ward's linkage") == 1
    assert result.to_frame().groupby("condition").exact.sum().tolist() == [5, 5]
    assert_explained(result, result.differences())


def test_the_figure_colours_what_is_shared_on_one_scale(both):
    figure = mc.compare(both).plot()
    assert_legible(figure)
    assert len({axes.get_xlim() for axes in figure.axes[1:]}) == 1
    assert [line.get_xdata()[1] for line in by_gid(figure, "split-0")] == [each.to_linkage()[-1, 2] for each in both]
    lines = [line for number in range(5) for line in by_gid(figure, f"split-{number}")]
    assert sum(line.get_color() == COLOURS[0] for line in lines) == 6
    assert list(by_gid(figure, "depths-0")[0].get_xdata()) == [split.depth for split in both[0].splits]


def test_the_interval_is_paired_over_the_contexts():
    """The same contexts are late in both, so each depth is unsure and their difference is not."""
    groups = {"cat dog hen": 3, "elm oak yew": 3}
    a, b = plant(groups, 0, (0, 0, 2, 3)), plant(groups, 0, (1, 1, 3, 4), weights="b")
    assert np.ptp(a.splits[0].depth_interval) > 4
    assert mc.compare({"a": a, "b": b}).differences().loc[0, ["difference", "low", "high"]].tolist() == pytest.approx(
        [1] * 3
    )
    elsewhere = replace(b, contexts=tuple(f"So {context}" for context in b.contexts))
    assert mc.compare({"a": a, "b": elsewhere}, allow_different_prompts=True).differences().low[0] < 0


def in_contexts(seed, count, **options):
    contexts = [f"{seed} {number} {{}} is" for number in range(count)]
    return planted(MANY, contexts=contexts, n_contexts=count, seed=seed, **{"noise": 0.35} | options)


@pytest.mark.parametrize("count", [3, 6])
def test_one_model_in_other_contexts_has_no_splits_of_its_own(count):
    hierarchies = [in_contexts(seed, count) for seed in range(10)]
    said = [mc.compare({"a": a, "b": b}).summary() for a, b in combinations(hierarchies, 2)]
    assert sum(" alone:" in summary for summary in said) <= 0.05 * len(said)
    assert sum("cannot be told from that between their contexts" in summary for summary in said) > 0.8 * len(said)


def test_another_model_in_other_contexts_has():
    a, b = in_contexts(0, 6), in_contexts(1, 6)
    shuffled = np.random.default_rng(0).permutation(16)
    pairs = np.zeros((16, 16), int)
    pairs[np.triu_indices(16, 1)] = range(120)
    order = (pairs + pairs.T)[np.ix_(shuffled, shuffled)][np.triu_indices(16, 1)]
    other = from_distances(MANY, b.measurement.each[..., order], b.contexts)
    assert "Well supported in a alone" in mc.compare({"a": a, "b": other}).summary()


def test_one_context_gives_no_interval_and_other_contexts_must_be_asked_for(both):
    single = plant({"cat dog hen": 3, "elm oak yew": 3}, 1, (0,), revision="3", weights="c")
    with pytest.raises(ValueError, match="other contexts.*one list"):
        mc.compare([both[0], single])
    result = mc.compare([both[0], single], allow_different_prompts=True)
    assert result.differences().low.isna().all() and "other contexts" in result.summary()
    with pytest.raises(ValueError, match="differ in the word 'ant'"):
        mc.compare({"a": both[0], "b": replace(both[0], words=("ant", *WORDS[1:]))})


def test_a_deeper_model_stands_on_relative_depth():
    a, b = plant({}, 2), plant({}, 2, n_layers=15, weights="b")
    result = mc.compare({"a": a, "b": b})
    assert result.differences().difference[0] == pytest.approx(2 / 14 - 2 / 7)
    assert result.plot().axes[0].get_xlabel() == "relative depth"


def test_hierarchies_without_depths_are_compared_by_layer_or_by_shape(tiny_folder):
    model, contexts = mc.load(tiny_folder("llama")), ["a {} is", "my {} was", "no {} can", "one {} has", "the {} and"]
    read, shape = (mc.concept_hierarchy(model, contexts, WORDS, layers=layers) for layers in (True, False))
    paper = mc.concept_hierarchy(model, contexts, WORDS, "paper")
    for pair in ((paper, paper.rescore(tau=0.6)), (read, paper), (read, shape)):
        result = mc.compare(pair)
        assert_legible(result.plot())
        assert_explained(result, result.differences())
        assert "shares" in result.summary() and "depth_a" not in result.differences()
    table = mc.compare([paper, paper.rescore(tau=0.6)]).differences()
    assert (table.difference == table.in_b.fillna(4) - table.in_a.fillna(4)).all() and table.low.notna().all()
    assert mc.compare([read, shape]).differences().difference.isna().all()


def test_an_earlier_measure_is_named(gpt2):
    old = mc.ConceptHierarchy.load(Path(__file__).parents[2] / "files/hierarchy-v1.mchier")
    new = mc.concept_hierarchy(gpt2, old.contexts, old.words)
    assert "layers of old are of an earlier measure" in mc.compare({"old": old, "new": new}).summary()
