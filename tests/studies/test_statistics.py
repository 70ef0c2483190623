"""A study's statistics against other computations, and on simulated data."""

import json
import re
from dataclasses import replace
from html import escape, unescape
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
import simulated
import statsmodels.formula.api as smf
from explained import assert_explained
from matplotlib import rc_context
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.text import Text
from scipy import stats
from statsmodels.stats.multitest import multipletests

import mindcraft_tl as mc
from mindcraft_tl.studies.groups import compare_samples, differences, group_tree, survival, take_sample
from mindcraft_tl.studies.statistics import Estimate, family
from mindcraft_tl.studies.text import finding
from tests.show.test_labels import DESIGN, ORDERS
from tests.studies.test_runs import llama, table  # noqa: F401


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_groups_that_differ_only_in_case_are_named():
    frame = pd.DataFrame({"group": ["Noun", "verb", "noun", "verb"], "text": list("abcd")})
    sample = take_sample(frame.assign(cluster="", branch_layer=1, distance_from_end=2), 4, "group", None, [])
    assert sample.notes == ["Groups that differ only in letter case are kept apart: “Noun” and “noun”."]


def test_shares_are_the_kaplan_meier_estimate_and_the_tree_its_median(rng):
    sample = simulated.draw(rng, [(41, 9), (60, 4), (30, 15)])
    frame, medians = survival(sample).to_frame(), {}
    for name, rows in sample.by_group():
        layers = sample.layers[rows]
        curve = stats.ecdf(stats.CensoredData.right_censored(layers.clip(max=11), layers == 12)).sf.evaluate(range(12))
        np.testing.assert_allclose(frame.unseparated[frame.group == name], curve)
        medians[name] = next((layer for layer in range(12) if (layers <= layer).mean() >= 0.5), None)
    tree = group_tree(sample, 0.5)
    assert tree.branch_layers == medians and list(tree.branch_layers) == ["g1", "g0", "g2"] and medians["g2"] is None


def test_a_difference_is_a_regression_with_a_term_for_each_distance(rng):
    sample = simulated.draw(rng, [(40, 5), (50, 7)], per_cluster=3, confounded=True)
    data = pd.DataFrame({"y": sample.layers, "first": (sample.groups == "g0") * 1, "d": sample.distances})
    fit = smf.ols("y ~ first + C(d)", data).fit(cov_type="cluster", cov_kwds={"groups": sample.clusters})
    row = differences(sample, None).to_frame().iloc[0]
    assert row.difference == pytest.approx(fit.params["first"]) and row.se == pytest.approx(fit.bse["first"], rel=0.03)
    assert row.compared == data.d.between(2, 4).sum()

    a, b = sample.layers[:120], sample.layers[120:]
    row = differences(replace(sample, distances=np.ones(270)), "g1").to_frame().iloc[0]
    assert row.a_earlier == pytest.approx(((a[:, None] < b) + (a[:, None] == b) / 2).mean())
    assert row.difference == pytest.approx(row.unadjusted) == a.mean() - b.mean()


def test_a_test_and_its_interval_agree(rng):
    samples = [simulated.draw(rng, [(30, 5), (30, 6.5), (30, 8), (4, 1)]) for _ in range(40)]
    frames = [differences(sample, None).to_frame().dropna(subset="p") for sample in samples]
    np.testing.assert_allclose(frames[0].p_adjusted, multipletests(frames[0].p, method="bonferroni")[1])
    frame = pd.concat(
        [*frames, *(compare_samples(*two, []).to_frame().dropna(subset="p") for two in pairwise(samples))]
    )
    assert (frame.p_adjusted < 0.05).equals((frame.low > 0) | (frame.high < 0))
    assert frame.p_adjusted.between(0.05, 0.1).any()  # where a stepwise test would disagree


def test_they_agree_on_the_case_that_a_stepwise_test_gets_wrong():
    """The estimates of nouns.csv on GPT-2, with "raw" and τ = 0.996."""
    frame = family([Estimate(0.675, 0.57425, 19), Estimate(1.8, 0.521424, 19), Estimate(1.125, 0.436092, 19)])
    assert multipletests(frame.p.to_numpy(float), method="holm")[1][2] < 0.05 < frame.p_adjusted[2] and frame.low[2] < 0


def test_each_of_many_differences_is_that_of_its_two_groups_alone(rng):
    sample = simulated.draw(rng, [(60, 5), (70, 6), (80, 7), (50, 9)], confounded=True)
    sample = replace(sample, clusters=rng.integers(0, 40, 260))  # a cluster has pairs in several groups
    data = pd.DataFrame({"y": sample.layers, "g": sample.groups, "d": sample.distances, "c": sample.clusters})
    for row in differences(sample, None).to_frame().itertuples():
        two = data[data.g.isin([row.a, row.b])].assign(first=lambda frame, a=row.a: (frame.g == a) * 1)
        two = two[two.groupby("d")["first"].transform("nunique") == 2]
        model, fewest = smf.ols("y ~ first + C(d)", two), two.groupby("g").c.nunique().min()
        fit = model.fit(cov_type="cluster", cov_kwds={"groups": two.c, "use_correction": False})
        correction = fewest / (fewest - 1) * (len(two) - 1) / fit.df_resid
        se = max(fit.bse["first"] * correction**0.5, model.fit().bse["first"])
        assert (row.difference, row.se, row.compared) == pytest.approx((fit.params["first"], se, len(two)))
        assert row.p == pytest.approx(2 * stats.t.sf(abs(row.difference) / se, fewest - 1))


def test_the_finding_says_what_the_tables_hold(rng):
    sample = simulated.draw(rng, [(80, 8), (80, 4), (80, 8), (3, 1)])
    said, rows = finding(sample), differences(sample, None).to_frame().set_index(["a", "b"])
    later, earlier = rows.loc["g0", "g1"], rows.loc["g1", "g2"]
    assert said.startswith(f"Of 243 pairs, {(sample.layers < 12).sum()} separate, and half have done so by layer ")
    assert f"by layer {np.sort(sample.layers)[121]} (" in said
    for other, (size, low, high) in {
        "g0": (later.difference, later.low, later.high),
        "g2": (-earlier.difference, -earlier.high, -earlier.low),
    }.items():
        assert f"“g1” separates {size:.2f} layers earlier than “{other}” (95 % interval {low:.2f} to {high:.2f}" in said
    assert re.search("The order of “g[02]” and “g[02]” cannot be told", said)
    assert "“g3” has fewer than 10 independent pairs" in said and said.count("“g3”") == 1


def test_the_finding_where_little_can_be_told(rng):
    sample = simulated.draw(rng, [(30, 5), (30, 5)])
    assert "share no distance" in finding(replace(sample, distances=np.repeat([1, 2], 30)))
    nothing = finding(replace(sample, layers=np.full(60, 12)))
    assert "0 separate, too few for a median" in nothing and "no spread" in nothing
    assert "In 20 pairs the last tokens differ" in finding(replace(sample, distances=np.resize([0, 1, 2], 60)))
    assert "no interval: it needs 10" in finding(simulated.draw(rng, [(1, 3)]))
    many = finding(simulated.draw(rng, [(30, 2 + at % 9) for at in range(60)]))
    assert many.count("earlier than") == 3 and "1,770 comparisons" in many and len(many) < 900


def test_a_group_without_an_interval_looks_the_least_certain(rng):
    tree = group_tree(simulated.draw(rng, [(3, 2), (60, 6)]), 0.5)
    small, large = tree.plot().axes[0].patches
    assert small.get_hatch() and small.get_width() > 12 > large.get_width() and "may be far off: 1 group" in repr(tree)


def test_shares_that_separate_have_a_clear_name(rng):
    a, b = (simulated.draw(rng, [(50, mean)]) for mean in (9, 12))
    row = compare_samples(a, b, []).to_frame().iloc[0]
    assert row.share_separated_b == row.separated_b == (b.layers < 12).mean() != row.share_separated_a


def test_two_models_are_a_paired_t_test_on_relative_depth(rng):
    a, b = (simulated.draw(rng, [(50, mean)]) for mean in (5, 8))
    b = replace(b, layers=b.layers * 2, n_layers=24)
    row, test = (
        compare_samples(a, b, []).to_frame().iloc[0],
        stats.ttest_rel(a.layers.clip(max=11) / 11, b.layers.clip(max=23) / 23),
    )
    np.testing.assert_allclose([row.low, row.high, row.p], [*test.confidence_interval(), test.pvalue])


def test_intervals_cover(rng):
    assert simulated.share_coverage(rng, 200, 12, 7, per_cluster=8).min() > 0.93  # at every layer
    assert 0.92 < simulated.difference_coverage(rng, 300, [(40, 6), (40, 9)], per_cluster=3) < 0.99


@pytest.mark.parametrize(
    ("means", "design"),
    [
        ([(30, 7)] * 4, {}),
        ([(20, 7)] * 2, {"per_cluster": 8}),
        ([(150, 7)] * 2, {"confounded": True}),
        ([(10, 15), (200, 15)], {}),
    ],
    ids=["many groups", "clusters", "distance", "few and mostly inseparable"],
)
def test_equal_groups_are_seldom_found_to_differ(rng, means, design):
    assert simulated.rejections(rng, 300, means, **design) < 0.075


def test_unequal_groups_are(rng):
    assert simulated.rejections(rng, 50, [(100, 6), (100, 8)]) > 0.9


def test_what_cannot_be_estimated_says_why(rng):
    sample = simulated.draw(rng, [(4, 5), (30, 5), (30, 5)])
    apart = replace(sample, distances=np.where(sample.groups == "g2", 9, 1))
    result = differences(apart, "g1")
    assert list(result.to_frame().problem) == [
        "it needs 10 independent pairs, and has 4",
        "the groups share no distance from the end",
    ]
    assert result.to_frame().p.isna().all() and "not tested" in result.plot().axes[0].texts[0].get_text()
    assert "no spread" in differences(replace(sample, layers=np.full(64, 12)), None).to_frame().problem[2]
    assert "an interval: 1 group" in repr(survival(sample))


def test_a_study_passes_its_columns_on(llama, tmp_path):  # noqa: F811
    rows = table(60).assign(size=np.resize([1, 2, 3], 60))
    study = mc.study(llama, rows, tmp_path / "a", method="raw")
    frame = study.to_frame()
    shares = study.survival("size").to_frame().query("layer == 1").set_index("group").unseparated
    assert shares.to_dict() == {str(n): (each.fillna(4) > 1).mean() for n, each in frame.groupby("size").branch_layer}
    assert list(study.differences("size", against=2).to_frame().a) == ["1", "3"]
    assert "count as one independent pair: 8 in all" in repr(study.tree(cluster="word"))

    assert " ".join(repr(study).split()).endswith(study.finding()) and "3 comparisons" in study.finding("size")
    assert escape(study.finding("size")) in study.report(tmp_path / "a.html", by="size").read_text()
    assert study.summary("size").set_index("group").pairs.to_dict() == {"1": 20, "2": 20, "3": 20}
    assert list(study.summary().share_separated) == list(study.summary().eval("separated / pairs"))

    part = mc.study(llama, rows.iloc[:19:-1], tmp_path / "b", method="raw")
    compared = study.compare(part)
    assert compared.to_frame().loc[0, ["pairs", "difference"]].tolist() == [40, 0] and "20 pairs" in repr(compared)
    chosen = study.select(lambda frame: frame.group == "a")
    assert chosen.scores.equal(study.scores[(frame.group == "a").tolist()]) and "selected from 60" in repr(chosen)
    for call, message in [
        (lambda: study.survival("kind"), "by='kind' is not a column"),
        (chosen.differences, "All pairs are in the group 'a'"),
        (lambda: study.differences(against="z"), "no group 'z'"),
        (lambda: study.tree(share=0), "out of range"),
        (lambda: study.select([0, 1]), "True or False"),
        (lambda: study.rescore(tau=2), "out of range"),
        (study.select(frame.id == "").survival, "no pairs"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_studies_that_are_read_before_and_after_a_block_are_aligned(llama, tmp_path):  # noqa: F811
    before, after = (
        mc.study(llama, table(12), tmp_path / site, method=mc.Method("stream", site=site, tau=0.98))
        for site in ("hook_resid_pre", "hook_resid_post")
    )
    shifted = before.to_frame().branch_layer - after.to_frame().branch_layer
    assert shifted.eq(1).all() and shifted.notna().all()  # one stream under two names
    compared = before.compare(after, None)
    assert compared.to_frame().difference[0] == 0 and "1 is taken off" in repr(compared)


LONG = "Occupational stereotype probes, second round, {} domain, {} voice, reviewed by two raters, held-out split"


@pytest.mark.parametrize(
    "names",
    [[LONG.format(*each) for each in (("medical", "passive"), ("medical", "active"))], ["past tense", "past  tense"]],
    ids=["long", "spacing"],
)
def test_two_groups_never_get_one_name(names, rng):
    sample = simulated.draw(rng, [(40, 3), (40, 8)])
    sample = replace(sample, groups=np.repeat(np.array(names, object), 40))
    said = re.search("“(.*)” separates [0-9.]+ layers earlier than “(.*?)”", finding(sample)).groups()
    tree, found = group_tree(sample, 0.5), differences(sample, None)
    drawn = [label.get_text() for label in tree.plot().axes[0].get_yticklabels()]
    sides = found.plot().axes[0].get_yticklabels()[0].get_text().split("−")
    printed = [line.partition(" 40 ")[0] for line in repr(tree).splitlines()[1:3]]
    row = repr(found).splitlines()[1]
    assert all(name in row for name in ("passive", "active")) or "␣" in row
    for shown in (said, drawn, sides, printed):
        assert len({" ".join(name.split()) for name in shown}) == 2


def test_a_group_with_no_usable_row_is_named(llama, tmp_path):  # noqa: F811
    rows = pd.concat([table(8), table(2).assign(word="absent", group="verbs"), table(1).assign(word="no", group="a")])
    study = mc.study(llama, rows, tmp_path / "out")
    assert list(study.skipped.group) == ["verbs", "verbs", "a"] and study.to_dict()["unusable_groups"] == ["verbs"]
    page = study.report(tmp_path / "a.html").read_text()
    for shown in (study.finding(), repr(study.tree()), repr(study.differences()), page):
        assert "No row of “verbs” could be used" in shown
    with pytest.raises(ValueError, match="No row of the group 'verbs'"):
        study.differences(against="verbs")


def test_what_is_missing_follows_the_grouping_and_the_selection(llama, tmp_path):  # noqa: F811
    lost = table(2).assign(word="absent", group="verbs", condition="passive")
    rows = pd.concat([table(8).assign(condition=["active", "cleft"] * 4), lost])
    study = mc.study(llama, rows, tmp_path / "out")
    page = study.report(tmp_path / "a.html", by="condition").read_text()
    for shown in (study.finding("condition"), repr(study.tree("condition")), unescape(page)):
        assert "No row of “passive” could be used" in shown and "“verbs”" not in shown
    rows.assign(level=[1, 2] * 4 + [2, 3]).to_csv(tmp_path / "rows.csv", index=False)
    assert "No row of “3” could be used" in mc.study(llama, tmp_path / "rows.csv", tmp_path / "again").finding("level")

    chosen = study.select(lambda frame: frame.group == "a")
    for by in ("group", "condition"):
        assert "is missing" not in chosen.report(tmp_path / "b.html", by=by).read_text() + repr(chosen)


@pytest.mark.parametrize("size", [6, 25])
def test_numbered_groups_have_a_key_in_every_figure(rng, size):
    names = DESIGN[:size] if size > 6 else ORDERS
    sample = replace(simulated.draw(rng, [(12, 5)] * size), groups=np.repeat(np.array(names, object), 12))
    seen = set()
    for result in (group_tree(sample, 0.5), differences(sample, names[0]), survival(sample)):
        with rc_context({"figure.figsize": (2.6, 3)}):
            figure = result.plot()
        texts = " ".join(text.get_text() for text in figure.findobj(Text))
        for number in re.findall(r"#(\d+)", texts):
            assert f"#{number} is “{sorted(names)[int(number) - 1]}”." in figure.caption
            seen.add(number)
    assert seen


@pytest.mark.parametrize("second", ["קר", "بارد", "cold"])
def test_right_to_left_groups_stay_on_their_own_sides(rng, second):
    """In the drawn label "a − b", the sign is the only long thin stroke. A long a must push it to the right."""
    sample = replace(simulated.draw(rng, [(12, 5)] * 2), groups=np.repeat(np.array(["ש" * 16, second], object), 12))
    figure = differences(sample, None).plot(caption=False)
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    left, bottom, right, top = figure.axes[0].get_yticklabels()[0].get_window_extent().extents.astype(int)
    ink = np.asarray(canvas.buffer_rgba())[::-1, :, 0][bottom:top, left:right] < 160
    thin = np.isin(ink.sum(0), (1, 2, 3))
    strokes = np.convolve(thin, np.ones(11), "same") == 11
    assert np.flatnonzero(strokes).min() > 0.6 * len(strokes)


def test_pairs_that_end_differently_are_left_out_of_a_cosines_estimates(tiny_folder, tmp_path):
    model = mc.load(tiny_folder("llama"))
    words = ["cat", "hen", "owl", "fox", "elk", "ram", "yak", "eel", "ant", "bee", "cod", "emu"]
    alike = [{"text": f"a {word} is", "counterfactual": "a dog is", "group": "alike"} for word in words]
    differing = [
        {"text": f"my {word}", "counterfactual": "my pig", "group": name}
        for word in words
        for name in ("alike", "ends")
    ]
    clean, mixed, lost = (
        mc.study(model, rows, tmp_path / str(len(rows))) for rows in (alike, alike + differing, differing)
    )
    assert mixed.survival().to_frame().equals(clean.survival().to_frame())
    assert mixed.compare(mixed).to_frame().pairs[0] == 12 and "24 more pairs" in mixed.methods()
    assert "leave out 24 of 36 pairs, which is all of “ends”" in mixed.finding()
    kept = ["separated", "median_layer", "share_separated"]
    assert mixed.summary()[kept][:1].equals(clean.summary()[kept]) and list(mixed.summary().ends_differ) == [12, 12]
    assert "half" not in repr(lost) and "24 of 24 pairs" in lost.report(tmp_path / "a.html").read_text()
    assert json.dumps(lost.to_dict(), allow_nan=False)
    assert_explained(mixed)
    with pytest.raises(ValueError, match="ending="):
        lost.tree()
