"""Figures for a paper: on the user's axes, in the user's style, at any size."""

import io
import pickle
import re
import warnings
from dataclasses import replace
from xml.etree import ElementTree

import matplotlib.style
import numpy as np
import pytest
import simulated
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.text import Text
from pictures import assert_legible, by_gid, drawn, visible_texts
from PIL import Image

import mindcraft_tl as mc
from mindcraft_tl.base.conversations import check_prompt
from mindcraft_tl.show.figure import Sheet
from mindcraft_tl.show.palette import pair_style
from mindcraft_tl.studies.groups import differences, group_tree, survival
from mindcraft_tl.trees.figure import draw_tree
from mindcraft_tl.trees.text import tree_text

pytestmark = pytest.mark.filterwarnings("error:This plot has", "error:.*layout")
WORDS = ["cook", "cold", "soup", "Monday", "$5", "guests"]


@pytest.fixture(scope="module")
def llama(tiny_folder):
    return mc.load(tiny_folder("llama"), device="cpu")


@pytest.fixture(scope="module")
def causal(gpt2, tree):
    return mc.concept_tree(gpt2, tree.text, tree.swaps[:4], method="causal")


def texts_of(figure, **options):
    return {each: box for each, box in drawn(figure, **options).items() if isinstance(each, Text)}


def sizes(figure):
    return [text.get_fontsize() for text in texts_of(figure)]


@pytest.mark.parametrize("layout", [None, "constrained", "tight"])
def test_two_trees_fit_a_column_each(tree, causal, layout):
    figure = Figure(figsize=(6.6, 3.2), layout=layout)
    left, right = figure.subplots(1, 2)
    assert tree.plot(ax=left) is causal.plot(ax=right, caption=False) is figure
    left.set_title("(a)")
    labels = assert_legible(figure, format="pdf")
    assert sum("float32" in label for label in labels) == 1 and {"span", "nats", "inseparable"} <= set(labels)
    assert f"{causal.effects['cook/thief']:.2g}" in labels and min(sizes(figure)) >= 5


def test_thirty_pairs_fit_a_column(llama):
    pairs = [(word, f"{word}{'s' * n}") for word in WORDS[:5] for n in range(1, 7)]
    figure = Figure(figsize=(6.6, 5), layout="constrained")
    for axes, method in zip(figure.subplots(1, 2), ("paper", "causal"), strict=True):
        mc.concept_tree(llama, " ".join(WORDS), pairs, method=method).plot(ax=axes, caption=False)
    assert sum("/" in label for label in assert_legible(figure)) == 60


def test_too_little_room_is_one_warning_that_says_how_much_is_needed(tree):
    figure = tree.plot(caption=False)
    figure.set_size_inches(1.2, 0.9)
    with pytest.warns(UserWarning, match="too little even for text of 5 points") as caught:
        drawn(figure), drawn(figure)
    assert len(caught) == 1
    figure.set_size_inches(*map(float, re.search(r"Give it (\S+) by (\S+)", str(caught[0].message)).groups()))
    assert_legible(figure)


def test_the_users_own_things_stay_as_they_are(tree):
    figure = Figure(figsize=(6.6, 2.4))
    ours, theirs = figure.subplots(1, 2)
    (line,), title = ours.plot([0, 11], [0.5, 0.5], label="mine"), ours.set_title("$x^2$")
    legend = ours.legend(loc="lower right")
    theirs.plot([1, 2])
    before, settings = drawn(figure), dict(matplotlib.rcParams)
    tree.plot_scores(ax=ours)
    after = drawn(figure)
    for text in set(theirs.findobj(Text)) & set(before):
        assert after[text].bounds == before[text].bounds
    assert figure.axes == [ours, theirs] and figure.get_layout_engine() is None and matplotlib.rcParams == settings
    assert title.get_parse_math() and title.get_fontsize() == 12 and line.get_linewidth() == 1.5
    assert legend.get_texts()[0] in after and [text.get_text() for text in ours.get_legend().get_texts()] == tree.pairs


def test_axes_can_be_twinned_drawn_on_again_and_cleared(tree):
    figure = Figure(figsize=(5, 4))
    axes = figure.subplots()
    box = axes.bbox.bounds
    for _ in range(2):
        tree.plot_scores(ax=axes)
    twin = axes.twinx()
    assert sum("float32" in label for label in assert_legible(figure)) == 1
    assert twin.bbox.bounds == axes.bbox.bounds != box
    axes.clear()
    assert not any("float32" in label for label, _ in visible_texts(figure)) and axes.bbox.bounds == box


def test_a_figure_with_panels_stays_in_its_subfigure(tree):
    heads = mc.HeadScores.load(mc.__path__[0] + "/../nbs/tutorials/gpt2.mcheads")
    figure = Figure(figsize=(6.6, 4.5))
    left, right = figure.subfigures(1, 2)
    heads.plot(ax=left), tree.plot_heads("cold/hot", ax=right)
    left.suptitle("(a)")
    assert_legible(figure)
    assert all((box.x1 < 3.3 * 72) == (text.figure is left) for text, box in texts_of(figure).items())
    axes = Figure().subplots(1, 2)
    with pytest.raises(ValueError, match=r"2 panels.*subfigures"):
        heads.plot(ax=axes[0])
    assert not axes[0].images
    with pytest.raises(TypeError, match=r"ax=axes\[0\]"):
        tree.plot(ax=axes)
    with pytest.raises(ValueError, match="in use"):
        tree.plot(ax=left)
    with pytest.raises(ValueError, match="polar"):
        tree.plot(ax=Figure().add_subplot(projection="polar"))
    with pytest.raises(TypeError, match="True or False"):
        tree.plot(caption="mine")


def test_the_users_fonts_are_followed(tree):
    style = {"font.family": "serif", "font.serif": ["STIXGeneral"], "axes.formatter.use_mathtext": True}
    with matplotlib.rc_context(style | {"font.size": 14}):
        figures = tree.plot(), tree.plot_scores()
    for figure in figures:
        texts = texts_of(figure)
        assert {text.get_fontname() for text in texts} == {"STIXGeneral"}
        assert {text.get_fontsize() for text in texts if "/" in text.get_text()[:7]} == {14}
        assert all(text.get_parse_math() for text in texts if "mathdefault" in text.get_text())


def test_a_narrow_figsize_is_followed(tree):
    with matplotlib.rc_context({"figure.figsize": (3.3, 2)}):
        figure = tree.plot_scores(caption=False)
    assert figure.get_figwidth() == 3.3 and set(sizes(figure)) == {10} and "dashed line" in figure.caption[-1]
    assert_legible(pickle.loads(pickle.dumps(figure)))


def test_a_dark_style_is_legible(causal):
    with matplotlib.style.context("dark_background"):
        figures = causal.plot(), causal.plot_scores()
    for figure in figures:
        assert Image.open(io.BytesIO(figure._repr_png_()[0])).getpixel((0, 0)) == (0, 0, 0, 255)
        marks = [*texts_of(figure), *by_gid(figure, "trunk"), *by_gid(figure, "tau")]
        assert min(min(to_rgb(mark.get_color())) for mark in marks) > 0.55


def underlined(figure, **options):
    """The text just above each underline, which must be as wide as it."""
    boxes, words = drawn(figure, **options), []
    for line in (box for each, box in boxes.items() if each.get_gid() == "underline"):
        above = [(each, box) for each, box in boxes.items() if isinstance(each, Text) and 0 < box.y0 - line.y0 < 3]
        over = [(each, box) for each, box in above if line.x0 - 0.5 < box.x0 and box.x1 < line.x1 + 0.5]
        assert sum(box.width for _, box in over) > 0.9 * line.width
        words.append(" ".join(each.get_text() for each, _ in over))
    return sorted(words)


@pytest.mark.parametrize("options", [{"dpi": 50}, {"dpi": 300}, {"format": "pdf", "bbox_inches": "tight"}])
def test_underlines_stay_under_their_words(tree, options):
    figure = replace(tree, text="Illicit little filling " * 4 + tree.text).plot(caption=False)
    for size in (figure.get_size_inches(), (3.3, 2.5)):
        figure.set_size_inches(size)
        assert underlined(figure, **options) == sorted(WORDS)


def test_underlines_match_the_ink(tree):
    figure = tree.plot()
    figure.set_size_inches(3.3, 2.5)
    for artist in drawn(figure, dpi=200):
        if isinstance(artist, Text) and artist.get_text() == "Monday":
            artist.set_color("red")
        elif artist.get_gid() == "underline" and artist.get_color() == pair_style(3)["color"]:
            artist.set_color("blue")
    figure.savefig(png := io.BytesIO(), dpi=200)
    pixels = np.array(Image.open(png))[..., :3].astype(int)
    red, blue = (np.nonzero(abs(pixels - colour).sum(-1) < 90) for colour in ((255, 0, 0), (0, 0, 255)))
    assert abs(red[1].min() - blue[1].min()) <= 3 and abs(red[1].max() - blue[1].max()) <= 3
    assert 0 < blue[0].min() - red[0].max() < 6


def test_an_svg_has_each_underline_at_its_word(tree):
    figure = tree.plot()
    figure.set_size_inches(3.3, 2.5)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(svg := io.BytesIO(), format="svg")
    root = ElementTree.fromstring(svg.getvalue())
    starts = sorted(float(group[0].get("d").split()[1]) for group in root.iterfind(".//*[@id='underline']"))
    words = sorted(float(text.get("x")) for text in root.iterfind(".//{*}text") if text.text in WORDS)
    assert starts == pytest.approx(words, abs=0.01) and len(words) == 6


def test_a_conversation_has_a_line_for_each_turn(tree):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": tree.text}]
    chat = replace(tree, text=check_prompt(messages))
    assert str(chat).splitlines()[:2] == ["system: Be brief.", f"user:   {tree.text}"]
    boxes = dict(visible_texts(figure := chat.plot()))
    assert boxes["system"].x0 == boxes["user"].x0 and boxes["system"].y0 > boxes["user"].y1
    assert boxes["Be brief."].x0 == boxes["The"].x0 > boxes["system"].x1
    assert underlined(figure) == sorted(WORDS)


def test_evidence_replaces_a_trees_own_marks(tree):
    steady = [pair for pair, fragile in tree.fragile.items() if not fragile]
    assert steady and len(steady) < 6
    ranges = [(6, 11) if pair == steady[0] else (layer, layer) for pair, layer in tree.branch_layers.items()]
    assert f"{steady[0]} *" in " ".join(assert_legible(draw_tree(Sheet(), tree, ranges)))
    given = {"signs": [""] * 6, "labels": ["firm"] * 6}
    for shown in (" ".join(assert_legible(draw_tree(Sheet(), tree, ranges, **given))), tree_text(tree, **given)):
        assert "*" not in shown and shown.count("firm") == 6 and "†" in shown


def test_a_figure_of_both_kinds_of_layer_says_that_it_aligns_them(gpt2, causal):
    paper = mc.concept_tree(gpt2, causal.text, causal.swaps)
    labels = assert_legible(figure := mc.compare([paper, causal]).plot(caption=False))
    assert "paper\n(layer − 1)" in labels and any("aligned" in label for label in labels)
    cells = [text.get_text() for text in figure.axes[0].texts]
    assert cells[:2] == [str(paper.branch_layers["cook/thief"] - 1), str(causal.branch_layers["cook/thief"])]


def test_missing_characters_are_one_warning(tree):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        labels = assert_legible(replace(tree, text="\U0010fff0\U0010fff1\U0010fff2 " + tree.text).plot())
    assert len(caught) == 1 and "U+10FFF0, U+10FFF1 and U+10FFF2" in str(caught[0].message)
    assert "‹U+10FFF1›" in "".join(labels)


def test_many_groups_with_long_names():
    sample = simulated.draw(np.random.default_rng(0), [(3 if n == 4 else 12, 2 + n % 9) for n in range(25)])
    names = [f"questions about the history of science, asked politely, kind {group[1:]}" for group in sample.groups]
    sample, numbers = replace(sample, groups=np.array(names, dtype=object)), set(map(str, range(25)))
    curves = survival(sample)
    for figure in (panels := curves.plot(), group_tree(sample, 0.5).plot()):
        assert set(re.findall(r"kind\s(\d+)\s\(", "|".join(assert_legible(figure)))) == numbers
    for axes, (_, group) in zip(panels.axes, curves.to_frame().groupby("group", sort=False), strict=True):
        (line,) = axes.lines
        assert list(line.get_ydata()) == list(group["unseparated"])
        assert (line.get_linestyle() == "--") == (group["pairs"].iloc[0] == 3)
    labels = assert_legible(differences(sample, names[0]).plot())
    assert set(re.findall(r"kind (\d+) − [^|]*kind 0", "|".join(labels))) == numbers - {"0"}
