"""Support, structure and agreement, where the truth is known."""

from dataclasses import replace
from itertools import permutations
from os.path import commonprefix

import numpy as np
import pytest
from explained import assert_explained
from pictures import assert_legible
from planted_words import everyday, planted
from scipy.cluster.hierarchy import linkage

from mindcraft_tl.hierarchy.agreement import nearness_of, share_agreeing
from mindcraft_tl.hierarchy.tree import Tree, recurring, supported

WORDS = [f"w{number:02}" for number in range(16)]


def test_agreement_counts_every_triple():
    found = everyday()
    paths = found.categories

    def layer(a, b):
        return found.n_layers if found.split_layers[a, b] is None else found.split_layers[a, b]

    def near(a, b):
        return len(commonprefix([paths[a], paths[b]]))

    layers = {two: layer(*two) for two in permutations(found.words, 2)}
    signs = [np.sign(layers[a, b] - layers[a, c]) for a, b, c in permutations(paths, 3) if near(a, b) > near(a, c)]
    result = found.agreement()
    assert float(result) == pytest.approx(0.5 + np.mean(signs) / 2)
    assert result.interval[0] < result.value < result.interval[1] and result.shuffled == pytest.approx(0.5, abs=0.01)
    assert_explained(result)
    assert_legible(result.plot())


def test_a_word_drawn_twice_counts_twice():
    layers, nearness = np.array([[0, 1, 2], [1, 0, 0], [2, 0, 0]]), nearness_of([("a",), ("a",), ("b",)])
    assert share_agreeing(layers, nearness, np.array([2, 1, 1])) == 0.5  # a × b × c is the same for both triples
    layers, nearness = np.array([[0, 3, 1, 5]] + [[3, 0, 0, 0]] * 3), nearness_of([("a",), ("a",), ("b",), ("c",)])
    assert share_agreeing(layers, nearness, np.array([1, 1, 3, 1])) == 7 / 8


def test_a_taxonomy_in_any_form_and_of_some_of_the_words():
    found = planted(WORDS)
    by_word = {"w00": "a", "w01": "a", "w15": "b", "absent": "b"}
    results = [found.agreement(each) for each in (by_word, {"a": ["w00", "w01"], "b": ["w15"]})]
    assert [each.value for each in results] == [1, 1] and not results[0].holds  # three words prove nothing
    assert "13 words" in results[0].notes[1]
    for taxonomy, message in (({"x": "a"}, "three of"), (dict.fromkeys(WORDS, "a"), "two categories")):
        with pytest.raises(ValueError, match=message):
            found.summary(taxonomy)


def test_an_order_that_is_only_size_is_told_from_a_true_one():
    alike, staged = (planted(WORDS, starts=starts).coarse_before_fine() for starts in ((2, 2, 2), (0, 3, 5)))
    assert (alike.in_nats.holds, alike.relative.holds) == (True, False) and "may be only size" in alike.summary()
    assert (staged.in_nats.holds, staged.relative.holds) == (True, True) and "more than size" in staged.summary()
    assert staged.levels["relative"].is_monotonic_increasing
    assert_explained(staged, staged.levels)


def test_planted_splits_have_support_and_noise_has_none():
    found, noise = planted(WORDS), planted(WORDS, sizes=(0, 0, 0))
    assert found.structure.found and [split.support for split in found.splits[:3]] == [1, 1, 1]
    assert {frozenset(side) for side in found.splits[0].sides} == {frozenset(WORDS[:8]), frozenset(WORDS[8:])}
    assert noise.structure.found is False and noise.splits[0].support < 0.5


def test_words_that_are_all_equally_far_apart_have_no_structure_however_steady():
    star = planted(WORDS, sizes=(0, 0, 1), noise=0.01)
    assert star.splits[0].support == 1 and star.splits[0].weak and "equally far apart" in star.summary()


def test_words_that_are_like_made_up_ones_have_no_structure():
    found = planted(WORDS, sizes=(0.6, 0.5, 1))
    known, unknown = (replace(found, arrays=replace(found.arrays, familiarity=np.full(16, each))) for each in (3, 1.1))
    assert known.structure.found and "found no structure" in unknown.summary()


def test_a_group_recurs_with_three_quarters_of_its_words():
    random = np.random.default_rng(0)
    points = random.normal(size=(25, 2))
    a, b = (Tree(linkage(points + random.normal(0, 0.3, points.shape), "ward")) for _ in range(2))
    ours, theirs = ([set(np.concatenate(tree.sides(split))) for split in range(24)] for tree in (a, b))
    expected = [any(len(x & y) >= 0.75 * len(x | y) for y in theirs) for x in ours]
    assert recurring(a, b).tolist() == expected and 0 < sum(expected) < 24


@pytest.mark.parametrize(
    ("place", "recurs"), [(10, True), (95, False), (0.1, False)], ids=["beside them", "elsewhere", "among them"]
)
def test_one_word_against_a_group_recurs_only_if_it_still_stands_beside_that_group(place, recurs):
    def tree(stray):
        return Tree(linkage(np.array([stray, 0, 1, 2.5, 4.5, 100, 101, 103])[:, None], "ward"))

    ours = tree(12)
    (split,) = (number for number in range(7) if ours.sides(number)[0].tolist() == [0])
    assert sorted(ours.sides(split)[1]) == [1, 2, 3, 4] and supported(ours, tree(place))[split] == recurs
