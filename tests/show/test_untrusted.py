"""Stored outputs read well in a notebook that is not trusted. tests/explorer/test_browser.py opens one in Jupyter."""

import json
from pathlib import Path

import pytest
from markupsafe import Markup

from mindcraft_tl.show.report import Drawing

BeautifulSoup = pytest.importorskip("bs4").BeautifulSoup
NOTEBOOKS = Path(__file__).parents[2] / "nbs"


def garbled(html):
    """The visible elements that a sanitiser strips or leaves with no style. Their text would run together."""
    page = BeautifulSoup(html, "html.parser")
    for hidden in page.select("[hidden]"):
        hidden.extract()
    return {each.name for each in page.select("svg, form, input, iframe, script, button, details")}


def test_a_drawing_needs_something_plain_beside_it():
    svg = Markup("<svg><text>0</text><text>2</text></svg>")
    assert garbled(svg) == {"svg"} and not garbled(Drawing(svg, "<svg>")._repr_html_())


def test_every_stored_output_reads_well():
    found = {}
    for path in NOTEBOOKS.rglob("*.ipynb"):
        cells = [] if ".ipynb_checkpoints" in path.parts else json.loads(path.read_text())["cells"]
        for data in (output.get("data", {}) for cell in cells for output in cell.get("outputs", ())):
            unsafe = {kind for kind in data if "svg" in kind or "javascript" in kind}
            if lost := unsafe | garbled("".join(data.get("text/html", ""))):
                found[path.relative_to(NOTEBOOKS).as_posix()] = lost
    assert not found, "Display these as a show.report.Drawing."
