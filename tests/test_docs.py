"""Links in the manual and the notebooks lead somewhere: on GitHub, in JupyterLab and in the Quarto site."""

import json
import re
from functools import cache
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [
    ROOT / "README.md",
    *ROOT.glob("docs/*.md"),
    *ROOT.glob("nbs/*.ipynb"),
    *ROOT.glob("nbs/[a-z]*/**/[a-z]*.ipynb"),
]


@cache
def prose(path):
    if path.suffix != ".ipynb":
        return path.read_text()
    cells = json.loads(path.read_text())["cells"]
    return "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "markdown")


def anchors(path):
    """GitHub and Quarto name a heading in lower case, and JupyterLab keeps its case. All three honour an `<a id>`."""
    marked = re.findall(r'^<a id="([^"]+)"></a>\n\n#+ (.*)', prose(path), re.MULTILINE)
    return {name for name, title in marked if name == re.sub(r"[^\w -]", "", title).lower().replace(" ", "-")}


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.relative_to(ROOT).as_posix())
def test_links_resolve(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / file if file else page
        assert target.exists()
        advice = f'{target.name} needs that heading, with <a id="{anchor}"></a> and an empty line before it'
        assert not anchor or anchor in anchors(target), advice
