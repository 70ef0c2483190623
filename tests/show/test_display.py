import warnings
from dataclasses import replace
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
from IPython.core.formatters import DisplayFormatter
from pictures import assert_legible, by_gid, visible_texts

import mindcraft_tl as mc


def figures(tree):
    return tree.plot(), tree.plot_scores(), tree.plot_heads(tree.pairs[0])


def test_the_figure_shows_the_tree(tree):
    figure, layers = tree.plot(), list(tree.branch_layers.values())
    starts = [by_gid(figure, f"branch-{index}")[0].get_xdata()[0] for index in range(6)]
    assert starts == [11.5 if layer is None else layer for layer in layers]
    remaining = [f"n = {sum(other >= start for other in starts)}" for start in sorted(set(starts))]
    assert [text for text, _ in visible_texts(figure) if text.startswith("n = ")] == remaining
    assert [line[3:] for line in str(tree).splitlines() if line.startswith("│")] == remaining
    assert len(by_gid(figure, "underline")) == 6
    assert "guests/police †" in str(tree)


def test_curves_and_heat_map_show_the_scores(tree):
    curves = tree.plot_scores()
    np.testing.assert_allclose([line.get_ydata() for line in curves.axes[0].lines[:6]], tree.scores)
    assert list(by_gid(curves, "tau")[0].get_ydata()) == [0.9, 0.9]
    for pair in ("cold/hot", ("cold", "hot"), mc.Swap("cold", "hot")):
        np.testing.assert_allclose(tree.plot_heads(pair).axes[0].images[0].get_array(), tree.head_scores[1].T)
    with pytest.raises(ValueError, match="not a pair of this"):
        tree.plot_heads("hot/cold")


@pytest.mark.parametrize("count", [1, 100])
def test_labels_never_overlap(tiny_folder, count):
    words = ["They", "sold", "7", "apples", "there"]
    pairs = [(words[n % 5], f"{'very ' * (n % 13)}{n + 10}") for n in range(count)]
    model = mc.load(tiny_folder("llama"), device="cpu")
    for figure in figures(mc.concept_tree(model, " ".join(words) + " today", pairs, tau=0.95)):
        assert_legible(figure)


def test_a_long_prompt_is_cut_around_its_swaps(tree):
    labels = assert_legible(replace(tree, text="something " * 600 + tree.text + " something" * 600).plot())
    assert "Monday" in labels and "".join(labels).count("…") == 2


def test_users_text_stays_text(gpt2, tmp_path):
    text = "_a costs $\\frac$ <b>\x1b[2J 猫 👍\nnow"
    tree = mc.concept_tree(gpt2, text, [("$\\frac$", "$x^$"), ("_a", "_b"), ("<b>", "</svg>"), "猫/狗"])
    assert "\x1b" not in str(tree)
    with warnings.catch_warnings(record=True) as caught, matplotlib.rc_context({"svg.fonttype": "none"}):
        warnings.simplefilter("always")
        for figure in figures(tree):
            assert_legible(figure)
            figure.savefig(tmp_path / "a.svg")
            assert "$\\frac$/$x^$" in "".join(ElementTree.parse(tmp_path / "a.svg").getroot().itertext())
    assert not [each for each in caught if "Glyph" in str(each.message)]
    assert "_a/_b" in [text for text, _ in visible_texts(tree.plot_scores())]


@pytest.mark.parametrize(("suffix", "magic"), [("png", b"\x89PNG"), ("svg", b"<?xml"), ("pdf", b"%PDF")])
def test_export(tree, tmp_path, suffix, magic):
    tree.plot().savefig(tmp_path / f"tree.{suffix}")
    assert (tmp_path / f"tree.{suffix}").read_bytes().startswith(magic)


def test_a_notebook_gets_a_picture_and_text(tree):
    shown, _ = DisplayFormatter().format(tree)
    assert shown["text/plain"] == str(tree) and shown["image/png"]
    assert DisplayFormatter().format(tree.plot_scores())[0]["image/png"]
