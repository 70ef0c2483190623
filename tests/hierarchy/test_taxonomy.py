"""Support, structure, intervals and the tests against a taxonomy: where the truth is known, and on nulls."""

from itertools import permutations
from os.path import commonprefix

import numpy as np
import pytest
import torch
from explained import assert_explained
from pictures import assert_legible
from planted_words import everyday, from_distances, planted, planted_distances
from scipy.cluster.hierarchy import cophenet, linkage
from scipy.spatial.distance import pdist, squareform
from transformers import GPT2Config, GPT2LMHeadModel

import mindcraft_tl as mc
from mindcraft_tl.hierarchy.agreement import _count_triples, nearness_of, score_triples
from mindcraft_tl.hierarchy.reading import Reading, split_effects, with_layers
from mindcraft_tl.hierarchy.structure import driving_contexts, spelling_causes
from mindcraft_tl.hierarchy.tree import Parting, Tree, supported

WORDS = [f"w{number:02}" for number in range(16)]


def by_triples(lateness, paths):
    def near(a, b):
        return len(commonprefix([paths[a], paths[b]]))

    triples = [triple for triple in permutations(range(len(paths)), 3) if near(*triple[:2]) > near(*triple[::2])]
    return {(a, b, c): 0.5 + np.sign(lateness[a, b] - lateness[a, c]) / 2 for a, b, c in triples}


def test_both_tests_count_every_triple():
    hierarchy = everyday()
    paths = [hierarchy.categories[word] for word in hierarchy.words]
    depths = (1 - hierarchy.distances.double() / hierarchy.distances[-1]).sum(0).numpy()
    tests = (
        (hierarchy.agreement(), -squareform(cophenet(hierarchy.to_linkage()))),
        (hierarchy.coarse_before_fine(), depths),
    )
    for result, lateness in tests:
        assert float(result) == pytest.approx(np.mean(list(by_triples(lateness, paths).values())))
        assert result.interval[0] < result.value <= result.interval[1] and result.holds
        assert result.shuffled == pytest.approx(0.5, abs=0.02)
        assert_explained(result)
        assert_legible(result.plot())


def test_each_words_triples_are_counted_for_the_interval():
    random = np.random.default_rng(0)
    paths = [tuple(random.choice(["a", "b"], random.integers(1, 4))) for _ in range(9)]
    lateness = squareform(random.integers(0, 4, 36)).astype(float)
    lateness[range(9), range(9)] = lateness[2, 5] = lateness[5, 2] = np.nan
    scores = {triple: score for triple, score in by_triples(lateness, paths).items() if not np.isnan(score)}
    own = [[score for triple, score in scores.items() if word in triple] for word in range(9)]
    assert _count_triples(lateness, nearness_of(paths)).tolist() == [list(map(sum, own)), list(map(len, own))]


def test_a_root_that_is_the_two_categories_agrees():
    hierarchy = planted(WORDS[:8])
    result = hierarchy.agreement({word: path[0] for word, path in hierarchy.categories.items()})
    assert (result.value, result.holds) == (1, True)


def test_a_taxonomy_in_any_form_and_of_some_of_the_words():
    hierarchy = planted(WORDS)
    by_word = {"w00": "a", "w01": "a", "w15": "b", "absent": "b"}
    results = [hierarchy.agreement(form) for form in (by_word, {"a": ["w00", "w01"], "b": ["w15"]})]
    assert [result.value for result in results] == [1, 1] and not results[0].holds
    assert "13 words" in results[0].notes[2] and "too few words to test" in hierarchy.summary(by_word)
    for taxonomy, message in (({"x": "a"}, "three of"), (dict.fromkeys(WORDS, "a"), "two categories")):
        with pytest.raises(ValueError, match=message):
            hierarchy.summary(taxonomy)


def test_an_order_is_found_only_where_there_is_one():
    starts = (2, 2, 2), (0, 3, 5), (5, 3, 0)
    alike, staged, backwards = (planted(WORDS, starts=start, noise=0.01).coarse_before_fine() for start in starts)
    assert (alike.verdict, staged.verdict, backwards.verdict) == ("not shown", "holds", "reversed")
    assert staged.relative.holds
    assert staged.levels["depth"].is_monotonic_increasing and np.ptp(alike.levels["depth"]) < 0.02
    assert_explained(staged, staged.levels)


def test_on_a_null_where_length_goes_with_the_category():
    """Words part by their length and by chance. One category's words are mostly longer."""
    random, nearness = np.random.default_rng(0), nearness_of([("a",)] * 8 + [("b",)] * 8)
    verdicts = []
    for seed in range(60):
        lengths = 1 + (random.random(16) < np.repeat([0.15, 0.85], 8))
        points = np.column_stack([3 * lengths, random.normal(size=(16, 4))])
        lateness = -squareform(cophenet(linkage(points, "ward")))
        verdicts.append(score_triples(lateness, nearness, lengths, seed=seed).verdict)
    assert verdicts.count("holds") + verdicts.count("reversed") <= 3 and "token length" in verdicts


@pytest.mark.parametrize("seed", range(3))
def test_an_untrained_model_agrees_with_nothing(seed):
    torch.manual_seed(seed)
    model = mc.load(GPT2LMHeadModel(GPT2Config(n_embd=32, n_head=2, n_layer=4)), tokenizer="openai-community/gpt2")
    words = {
        "short": ["cat", "dog", "cow", "pig", "horse", "sheep", "mouse"],
        "long": ["harpsichord", "clarinet", "trombone", "accordion", "oboe", "ukulele", "bassoon"],
    }
    hierarchy = mc.concept_hierarchy(model, words=words)
    assert not hierarchy.agreement().holds and not hierarchy.coarse_before_fine().holds
    assert "agrees" not in hierarchy.summary() and "are read before" not in hierarchy.summary()


def test_nothing_is_claimed_without_structure():
    hierarchy = planted(WORDS, sizes=(0.6, 0.5, 1), familiarity=np.full(16, 1.1))
    assert hierarchy.agreement().value > 0.9 and hierarchy.agreement().verdict == "no structure"
    assert "found no structure" in hierarchy.summary() and "agree" not in hierarchy.summary()
    assert planted(WORDS, sizes=(0.6, 0.5, 1), familiarity=np.full(16, 3)).agreement().holds


def test_one_context_leaves_support_not_measured(tmp_path):
    hierarchy = planted(WORDS, n_contexts=1)
    assert {(split.weak, split.support, split.interval, split.depth_interval) for split in hierarchy.splits} == {
        (None,) * 4
    }
    hierarchy.report(tmp_path / "one.html")
    page = (tmp_path / "one.html").read_text()
    assert 'data-label="weak">not measured<' in page and 'data-label="weak">no<' not in page


@pytest.mark.parametrize("n_contexts", [2, 3, 5, 10])
def test_intervals_cover_the_truth(n_contexts):
    """Contexts differ in their size, and in where they are read."""
    random = np.random.default_rng(0)

    def effects(count):
        centres, sizes = random.normal(6.3, 1, (count, 1)), random.lognormal(0, 0.5, (count, 1))
        shares = 1 / (1 + np.exp(centres - np.arange(12)))
        return sizes * shares / shares[:, -1:]

    bare = Parting(sides=((), ()), sizes=np.ones(1), curve=torch.zeros(12))
    truth = with_layers(bare, effects(100_000), 0.5, 0)
    samples = [with_layers(bare, effects(n_contexts), 0.5, 0) for _ in range(2_000)]
    assert 0.93 <= np.mean([low <= truth.depth <= high for low, high in (s.depth_interval for s in samples)]) <= 0.98
    assert np.mean([low <= truth.layer <= high for low, high in (s.interval for s in samples)]) >= 0.93


def test_planted_splits_have_support_and_noise_has_none():
    hierarchy, noise = planted(WORDS), planted(WORDS, sizes=(0, 0, 0))
    assert hierarchy.structure.found and [split.support for split in hierarchy.splits[:3]] == [1, 1, 1]
    assert {frozenset(side) for side in hierarchy.splits[0].sides} == {frozenset(WORDS[:8]), frozenset(WORDS[8:])}
    assert noise.structure.found is False and noise.splits[0].support < 0.5


def test_words_that_are_all_equally_far_apart_have_no_structure_however_steady():
    star = planted(WORDS, sizes=(0, 0, 1), noise=0.01)
    assert star.splits[0].support == 1 and star.splits[0].weak and "equally far apart" in star.summary()


def test_case_and_length_are_named_where_they_explain_a_split():
    cased = planted([*(word.upper() for word in WORDS[:8]), *WORDS[8:]])
    assert [split.explained_by for split in cased.splits] == ["letter case", *[None] * 14]
    assert "Letter case alone would explain split 0" in cased.summary()
    long = planted(WORDS, lengths=[5] * 8 + [6, 7] * 4)
    assert long.table()["caveat"][0] == "token length" and "Token length alone" in long.summary()


def test_causes_are_seldom_named_on_nulls():
    random, spelling, contexts = np.random.default_rng(0), 0, 0
    for seed in range(100):
        gaps = planted_distances(16, noise=0.4, seed=seed, truth=seed)[:, -1] * random.lognormal(0, 0.5, (6, 1))
        tree = Reading.join(gaps.mean(0))
        words = [word.upper() if random.random() < 0.4 else word for word in WORDS]
        spelling += bool(spelling_causes(tree, words, random.integers(1, 3, 16)))
        sizes = np.array([split_effects(tree, context) for context in gaps])
        contexts += bool(driving_contexts(tree, sizes, gaps, Reading.join))
    assert spelling <= 5 and contexts <= 5


def test_one_context_that_drives_a_split_is_named():
    distances = planted_distances(16)
    distances[4, -1] += pdist(np.eye(16, 1) * 4, "sqeuclidean")
    hierarchy = from_distances(WORDS, distances)
    (split,) = (split for split in hierarchy.splits if split.driven_by is not None)
    assert (split.sides[0], split.driven_by) == (
        ("w00",),
        4,
    ) and "One context, “4 {} is”, drives" in hierarchy.summary()


def test_a_few_blocks_that_read_everything_lead_the_summary():
    steps = np.arange(12)[:, None] >= np.random.default_rng(0).integers(7, 9, (6, 1, 120))
    sharp = from_distances(WORDS, steps * planted_distances(16)[:, -1:])
    assert "read" in sharp.summary().split(". ")[0] and "nearly the whole taxonomy" in sharp.summary().split(". ")[0]
    assert "nearly the whole" not in planted(WORDS, starts=(0, 3, 5)).summary()
    assert everyday().summary().startswith("In HuggingFaceTB/SmolLM2-135M, blocks 21 to 23 read")


def plain_supported(tree, other):
    def groups(of):
        return [set(np.concatenate(of.sides(split))) for split in range(len(of.children))]

    def matches(group):
        return [theirs for theirs in groups(other) if len(group & theirs) >= 0.75 * len(group | theirs)]

    expected = []
    for split in range(len(tree.children)):
        first, second = map(set, tree.sides(split))
        if len(first) > 1:
            expected.append(bool(matches(first) and matches(second)))
        else:
            beside = len(second) == 1 or any(not first <= group for group in matches(second))
            expected.append(beside and any(first <= group for group in matches(first | second)))
    return expected


@pytest.mark.parametrize("method", ["ward", "single"])
@pytest.mark.parametrize("seed", range(5))
def test_a_split_recurs_with_three_quarters_of_its_words(method, seed):
    random = np.random.default_rng(seed)
    points = random.normal(size=(40, 2))
    a, b = (Tree(linkage(points + random.normal(0, 0.2, points.shape), method)) for _ in range(2))
    assert supported(a, b).tolist() == plain_supported(a, b) and 0 < supported(a, b).sum() < 39


@pytest.mark.parametrize(
    ("place", "recurs"), [(10, True), (95, False), (0.1, False)], ids=["beside them", "elsewhere", "among them"]
)
def test_one_word_against_a_group_recurs_only_if_it_still_stands_beside_that_group(place, recurs):
    def tree(stray):
        return Tree(linkage(np.array([stray, 0, 1, 2.5, 4.5, 100, 101, 103])[:, None], "ward"))

    ours = tree(12)
    (split,) = (number for number in range(7) if ours.sides(number)[0].tolist() == [0])
    assert sorted(ours.sides(split)[1]) == [1, 2, 3, 4] and supported(ours, tree(place))[split] == recurs
