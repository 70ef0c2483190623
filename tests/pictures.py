"""Reading a drawn figure back."""

from itertools import combinations

from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.text import Text


def visible_texts(figure):
    """The texts that a real draw puts on the canvas, with their boxes."""
    drawn, draw = [], Text.draw
    Text.draw = lambda text, renderer: drawn.append(text) or draw(text, renderer)
    try:
        FigureCanvasAgg(figure).draw()
    finally:
        Text.draw = draw
    shown = dict.fromkeys(text for text in drawn if text.get_visible() and text.get_text().strip())
    return [(text.get_text(), Text.get_window_extent(text)) for text in shown]


def assert_legible(figure):
    """No two labels overlap, and none leaves the figure."""
    texts = visible_texts(figure)
    assert texts
    for text, box in texts:
        assert all(figure.bbox.padded(1).contains(*corner) for corner in box.corners()), f"{text!r} is cut off"
    for (first, a), (second, b) in combinations(texts, 2):
        assert not a.padded(-1).overlaps(b.padded(-1)), f"{first!r} overlaps {second!r}"


def by_gid(figure, gid):
    return figure.findobj(lambda artist: artist.get_gid() == gid)
