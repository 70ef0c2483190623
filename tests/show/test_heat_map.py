import math
import re
from pathlib import Path

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import to_rgb

import mindcraft_tl
from mindcraft_tl.show.figure import SHARES, Sheet, centred, drawing, head_map


@drawing
def draw(sheet, heads, mlps):
    page = sheet.page(4, 3)
    head_map(page, page.axes(), heads, SHARES, mlps=mlps)
    return page.figure


def test_each_head_and_mlp_is_drawn_at_its_ticks_in_its_colour():
    rng = np.random.default_rng(0)
    heads, mlps = rng.uniform(-1, 1, (5, 4)), rng.uniform(-1, 1, 5)
    heads[2, 1] = math.nan
    FigureCanvasAgg(figure := draw(Sheet(), heads, mlps)).draw()
    pixels, axes = np.asarray(figure.canvas.buffer_rgba())[::-1], figure.axes[0]
    rows = {label.get_text(): label.get_position()[1] for label in axes.get_yticklabels()}
    for name, shares in {"MLP": mlps, **{f"head {head}": heads[:, head] for head in range(4)}}.items():
        for layer, share in enumerate(shares):
            x, y = axes.transData.transform((layer, rows[name])).astype(int)
            np.testing.assert_allclose(pixels[y, x, :3] / 255, to_rgb(SHARES.colour(share)), atol=0.01)


def test_a_centred_scale_survives_nothing_to_show():
    assert centred([0.1, -0.3, math.inf]).high == 0.3 and centred([math.nan], [0]).low == -1


def test_no_figure_draws_a_heat_map_of_its_own():
    sources = Path(mindcraft_tl.__file__).parent.rglob("*.py")
    assert [path.parent.name for path in sources if re.search("imshow|pcolor|matshow", path.read_text())] == ["show"]
