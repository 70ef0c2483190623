"""The figure of a flow, read back."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from matplotlib import rc_context
from matplotlib.figure import Figure
from pictures import assert_legible, by_gid, visible_texts

import mindcraft_tl as mc
from mindcraft_tl.flow.alignment import Row
from mindcraft_tl.flow.text import shown_rows

pytestmark = pytest.mark.filterwarnings("error:This plot has")


@pytest.fixture(scope="module")
def flow():
    return mc.ConceptFlow.load(Path(__file__).parents[1] / "files" / "flow-v1.mcflow")


def written(figure):
    return " ".join(text for text, _ in visible_texts(figure))


def test_the_story_is_on_the_map(flow):
    figure = flow[0].plot()
    assert_legible(figure)
    shown = figure.axes[0].images[0].get_array()
    np.testing.assert_array_equal(shown[1:], flow[0].shares[7:])
    assert [by_gid(figure, gid)[0].get_xydata().tolist() for gid in ("leaves", "arrives")] == [[[7, 1]], [[8, 5]]]
    text = written(figure)
    assert all(
        words in text for words in ("Tom → Ann", "leaves at 7", "arrives at 8", "“ Ann”", "48%", "7.9", "10.7", "−0.57")
    )


def test_a_column_and_the_users_axes(flow):
    with rc_context({"figure.figsize": (3.3, 3), "font.size": 8}):
        narrow = flow.plot()
    assert narrow.get_figwidth() == 3.3
    wrong = replace(flow[0], each=flow[0].each | {"answers": flow[0].each["answers"].flip(-1)})
    lent = Figure((3.3, 4))
    assert wrong.plot(ax=lent.subplots(), caption=False) is lent
    for figure, words in ((narrow, ["text's answer", "10.7", "e.g. Tom"]), (lent, ["does not prefer"])):
        assert_legible(figure)
        assert all(each in written(figure) for each in words) and "|" not in written(figure).replace(
            "<|endoftext|>", ""
        )


def test_without_a_caption_no_lines_of_text_stay(flow):
    with rc_context({"figure.figsize": (3.3, 3), "font.size": 8}):
        figure = flow.plot(caption=False)
    for words in ("got home", "first of 3 pairs", "After the text", "Largest"):
        assert words not in written(figure) and words in " ".join(figure.caption)


def test_who_acts_where():
    flow = mc.ConceptFlow.load(Path(__file__).parents[1] / "files" / "flow-v2.mcflow")
    assert_legible(figure := flow.plot())
    panels = {axes.get_title("left"): axes.images for axes in figure.axes if axes.get_title("left")}
    assert list(panels) == ["At “Tom → Ann”", "At “to”"]
    for (heads, mlps), row in zip(panels.values(), (7, -1), strict=True):
        np.testing.assert_array_equal(heads.get_array(), flow.word_heads[row].T)
        np.testing.assert_array_equal(mlps.get_array()[0], flow.word_mlps[row])
    assert len({image.get_clim() for images in panels.values() for image in images}) == 1


def test_a_long_prompt_keeps_the_rows_that_matter(flow):
    rows = [Row((f"$w{index}$",) * 2, False) for index in range(200)]
    rows[20], rows[90] = Row(("a very long phrase " * 3, ""), True), Row(("$x^$", "\n"), True)
    shares = torch.rand(1, 200, 32, generator=torch.Generator().manual_seed(0)) * 0.02
    shares[0, 20, :10], shares[0, 150, 10:20], shares[0, 170, 5], shares[0, -1, 20:] = 1, 0.9, -0.4, 1
    each = {name: flow[0].each[name] for name in ("effects", "answers")} | {"shares": shares, "swapped": shares[:, 20]}
    long = mc.ConceptFlow(replace(flow[0].record, rows=tuple(rows)), each)
    lines = shown_rows(long, 26)
    assert sum(lines, []) == list(range(200)) and len(lines) <= 26
    assert all([row] in lines for row in (20, 90, 150, 170, 199))
    assert_legible(figure := long.plot())
    assert all(words in written(figure) for words in ("$w150$", "passes 0.90", "all swaps", "$x^$ → \\n"))
    assert "“$w150$” (0.90 at layer 10)" in long.summary() and len(str(long).splitlines()) < 60
