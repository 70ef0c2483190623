"""Trees, lines and rings whose truth is known, and their maps."""

import calendar
import json
from collections import Counter
from dataclasses import asdict
from itertools import combinations, product

import matplotlib.style
import numpy as np
import pytest
from matplotlib.figure import Figure
from pictures import assert_legible, by_gid, visible_texts
from planted_shapes import TRUTH, planted_gaps
from planted_words import everyday
from scipy.spatial.distance import pdist, squareform
from scipy.stats import spearmanr

import mindcraft_tl as mc
from mindcraft_tl.hierarchy.figure import CategoryStyles
from mindcraft_tl.hierarchy.shape import (
    ShapeFit,
    draw_map,
    judge_shape,
    plane_of,
    shape_doubt,
    shape_method,
    shape_sentence,
)
from mindcraft_tl.show.figure import Sheet
from mindcraft_tl.show.palette import pair_style


def judged(gaps):
    return judge_shape(gaps, np.ones(len(squareform(gaps[0])), int))


def twice(gaps):
    return np.array([gaps, gaps])


def circle(n_words):
    angles = 2 * np.pi * np.arange(n_words) / n_words
    return pdist(np.c_[np.cos(angles), np.sin(angles)], "sqeuclidean")


@pytest.mark.parametrize("kind", [kind for kind in TRUTH if kind != "cloud"])
def test_planted_shapes_get_their_names(kind):
    cases = product((12, 24), (0.3, 0.6), range(100, 105))
    verdicts = Counter(judged(planted_gaps(kind, *case)[0]).shape for case in cases)
    assert verdicts[TRUTH[kind]] >= (18 if TRUTH[kind] else 19), verdicts


def test_a_shapeless_cloud_is_seldom_a_line_or_a_ring():
    assert sum(bool(judged(planted_gaps("cloud", 16, 0.3, seed)[0]).order) for seed in range(100, 140)) <= 4


@pytest.mark.parametrize("kind, n_words", [*product(("line", "ring"), (15, 300))])
def test_the_order_is_the_planted_one(kind, n_words):
    gaps, ranks = planted_gaps(kind, n_words, 0.2, 0)
    fit = judged(gaps)
    assert fit.shape == kind and sorted(fit.order) == list(range(n_words))
    found = ranks[list(fit.order)]
    turns = range(n_words) if kind == "ring" else [0]
    assert max(abs(spearmanr(np.roll(found, turn), range(n_words))[0]) for turn in turns) > 0.97


def test_a_horseshoe_is_a_line():
    gaps = -np.expm1(-pdist(np.arange(20.0)[:, None], "sqeuclidean") / 20)
    coordinates, _ = plane_of(gaps)
    assert np.linalg.norm(coordinates[0] - coordinates[-1]) < 0.7 * pdist(coordinates).max()
    fit = judged(twice(gaps))
    assert (fit.shape, fit.order) == ("line", tuple(range(20)))


def test_the_fit_of_a_tree_is_that_of_a_plain_regression():
    pairs = list(combinations(range(10), 2))
    groups = [{0, 1}, {2, 3}, {4, 5}, {6, 7}, {8, 9}, {0, 1, 2, 3}, {4, 5, 6, 7}]
    own = np.array([[word in pair for word in range(10)] for pair in pairs], float)
    together = np.array([[set(pair) <= group for group in groups] for pair in pairs], float)
    gaps = (
        12 - together @ [2, 3, 4, 3, 8, 5, 4] + own @ np.arange(10) / 10 + np.random.default_rng(0).normal(0, 0.3, 45)
    )

    def left_by(design):
        return ((gaps - design @ np.linalg.lstsq(design, gaps, rcond=None)[0]) ** 2).sum()

    assert judged(twice(gaps)).tree == pytest.approx(1 - left_by(np.c_[own, together]) / left_by(own), abs=1e-6)


def test_units_remoteness_and_token_length_change_nothing():
    lengths = np.arange(12) % 2 + 1
    remoteness = np.random.default_rng(0).exponential(2, 12)
    extra = squareform(remoteness[:, None] + remoteness + 5 * (lengths[:, None] != lengths), checks=False)
    plain = judge_shape(twice(circle(12)), lengths)
    burdened = judge_shape(twice(1e-6 * (circle(12) + extra)), lengths)
    assert plain.shape == burdened.shape == "ring"
    assert plain.ring == pytest.approx(1, abs=0.01) and burdened.ring == pytest.approx(1, abs=0.01)


def test_two_contexts_can_carry_a_ring_and_one_cannot():
    gaps, _ = planted_gaps("clusters", 12, 0.3, 0)
    gaps[0] = 100 * circle(12)
    assert judged(gaps).ring > 0.9 and judged(gaps).shape is None
    gaps[1] = gaps[0]
    assert judged(gaps).shape == "ring"


def test_a_real_taxonomy_is_a_tree():
    fit = judge_shape(everyday().measurement.gaps, np.array(everyday().lengths))
    assert (fit.shape, fit.order) == ("tree", ())
    assert shape_sentence(everyday().words, fit) == shape_doubt(fit) == ""


@pytest.mark.parametrize(
    "gaps",
    [
        twice(circle(2)),
        twice(circle(9)),
        circle(12)[None],
        np.zeros((3, 66)),
        np.ones((3, 66)),
        np.full((3, 66), np.nan),
    ],
)
def test_nothing_is_fitted_to_too_little(gaps):
    assert judged(gaps) == ShapeFit()
    assert shape_method(ShapeFit(), 6) == shape_doubt(ShapeFit().given(True, True)) == ""


def test_negative_gaps_are_taken_and_a_fit_repeats_and_survives_json():
    gaps = twice(circle(12) - 0.3)
    fit = judged(gaps)
    assert fit.shape == "ring" and fit == judged(gaps)
    assert ShapeFit(**json.loads(json.dumps(asdict(fit)))) == fit


@pytest.mark.parametrize(
    "own, found, familiar, shape",
    [
        ("ring", False, True, "ring"),
        ("ring", True, False, "ring"),
        ("ring", False, False, None),
        ("tree", False, True, None),
        (None, True, True, "tree"),
        (None, None, True, None),
    ],
)
def test_the_verdict_beside_the_test_of_structure(own, found, familiar, shape):
    fit = ShapeFit(own, (0, 1, 2) if own == "ring" else ()).given(found, familiar)
    assert fit.shape == shape and bool(fit.order) == (shape == "ring")


def test_the_sentences():
    ring = shape_sentence("abc", ShapeFit("ring", (1, 0, 2), 0.4, 0.6, 0.9))
    assert "ring, in the order “b, a, c” and back" in ring and "a ring 90 % and a tree 40 %." in ring
    long = shape_sentence([f"w{number}" for number in range(500)], ShapeFit("line", tuple(range(500)), 0.5, 0.9, 0.9))
    assert "“w0 … w71" in long and "w499”" in long and "its ends may meet" in long and len(long) < 400
    assert shape_doubt(ShapeFit("tree", (), 0.84, 0.83, 0.6)).startswith("A line fits")
    assert "a random 100 of the labels" in shape_method(ShapeFit(None, (), 0.1, 0.2, 0.3), 500, "label")


def test_the_plane_is_that_of_principal_components():
    points = np.random.default_rng(0).normal(size=(20, 5)) * (3, 2, 1, 1, 1)
    left, values, _ = np.linalg.svd(points - points.mean(0), full_matrices=False)
    coordinates, shares = plane_of(pdist(points, "sqeuclidean"))
    assert abs(coordinates) == pytest.approx(abs(left * values)[:, :2])
    assert shares == pytest.approx(values[:2] ** 2 / (values**2).sum())


@pytest.mark.parametrize("n_words, width", [(2, 6.4), (4, 3.3), (12, 3.3), (30, 6.4), (200, 6.4), (200, 3.3)])
def test_a_map_is_legible_and_counts_its_names(n_words, width):
    gaps, _ = planted_gaps("ring", n_words, 0.5, 0)
    words = [f"$w{number}$" for number in range(n_words)]
    with matplotlib.style.context({"figure.figsize": (width, 4.8)}):
        figure = draw_map(Sheet(), words, gaps, judged(gaps), {}, [], ["A note."])
    texts = assert_legible(figure)
    named = len(set(words) & set(texts))
    assert (named == n_words) == (n_words <= 30)
    assert (f"{named} of {n_words} words are named" in texts) == (named < n_words)
    assert len(by_gid(figure, "trace")) == (n_words >= 12)
    across, up = np.diff(figure.axes[0].transData.transform([(0, 0), (1, 1)]), axis=0)[0]
    assert across == pytest.approx(up, rel=0.01)
    left_out = 1 - plane_of(gaps.mean(0))[1].sum()
    assert f"leaves out {100 * abs(left_out):.0f} %" in figure.caption[0]


def test_a_map_on_the_users_axes_has_the_colours_of_the_tree():
    hierarchy, figure = everyday(), Figure((7, 6))
    styles = CategoryStyles(hierarchy.categories)
    gaps = hierarchy.measurement.gaps
    draw_map(Sheet(figure.subplots()), hierarchy.words, gaps, ShapeFit(), styles.of_word, styles.names, [])
    assert set(hierarchy.words) | set(styles.names) <= set(assert_legible(figure))
    colours = {tuple(dot): dots.get_color() for dots in by_gid(figure, "dots") for dot in dots.get_xydata()}
    for word, dot in zip(hierarchy.words, plane_of(gaps.mean(0))[0], strict=True):
        assert colours[tuple(dot)] == pair_style(styles.of_word[word])["color"]


def test_a_map_of_words_that_are_not_told_apart():
    figure = draw_map(Sheet(), list("abcd"), np.zeros((2, 6)), ShapeFit(), {}, [], [])
    assert_legible(figure)
    assert figure.caption == ["The model does not tell these words apart."]


def test_gpt2_has_its_months_on_a_ring_and_its_numbers_on_a_line(gpt2, tmp_path):
    months = list(calendar.month_name[1:])
    mc.concept_hierarchy(gpt2, words=months, layers=False).save(tmp_path / "months.mchier")
    ring = mc.ConceptHierarchy.load(tmp_path / "months.mchier")
    around = np.array([months.index(ring.words[place]) for place in ring.structure.fit.order])
    assert ring.structure.shape == "ring" and set(np.diff(around) % 12) in ({1}, {11})
    assert ring.summary().startswith("These 12 words lie on a ring") and all(split.weak for split in ring.splits)
    assert "lie on a ring" in repr(ring) and "a line and a ring" in ring.methods()
    assert set(months) <= {text for text, _ in visible_texts(ring.plot_map())}
    ring.report(tmp_path / "months.html")
    assert "the words in a plane" in (tmp_path / "months.html").read_text()

    years = mc.concept_hierarchy(gpt2, words=list(map(str, range(1980, 2004))), layers=False)
    assert years.structure.shape == "line" and "The root" not in years.summary()
    with pytest.raises(ValueError, match="Only today's method='read'"):
        mc.concept_hierarchy(gpt2, "In {} we", months[:3], "raw").plot_map()
