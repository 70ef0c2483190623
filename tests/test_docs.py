"""The manual's examples run, and its links lead somewhere: on GitHub, in JupyterLab and in the Quarto site."""

import ast
import io
import json
import os
import re
import shutil
from contextlib import redirect_stdout
from decimal import Decimal
from functools import cache
from pathlib import Path

import pytest
from matplotlib.figure import Figure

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


EXAMPLE = re.compile(
    r"^```python\n(?P<code>(?:(?!```).*\n)*)```\n"
    r"(?:\n```text\n(?P<printed>(?:(?!```).*\n)*)```\n)?"
    r"(?:\n!\[.*\]\((?P<picture>.*)\)\n)?"
    r"|^<!-- (?P<check>assert .*) -->$",
    re.MULTILINE,
)
NUMBER = re.compile(r"(-?\d*\.\d+(?:e-?\d+)?)")
UPDATING = bool(os.environ.get("UPDATE_DOCS"))


def run_cell(code, names, where):
    """What a notebook would print for it, and the value of its last line."""
    statements = ast.parse(code).body
    last = statements.pop().value if isinstance(statements[-1], ast.Expr) else ast.Constant(None)
    with redirect_stdout(io.StringIO()) as printed:
        exec(compile(ast.Module(statements, []), where, "exec"), names)
        value = eval(compile(ast.fix_missing_locations(ast.Expression(last)), where, "eval"), names)
    return printed.getvalue(), value


def assert_same_text(now, quoted, where):
    """Apart from spacing, versions and what another CPU does to a decimal's last digit."""
    ours, theirs = (NUMBER.split(re.sub(r" at [0-9a-f]{7}\b|\s", "", text)) for text in (now, quoted))
    assert ours[::2] == theirs[::2], f"{where} now prints:\n{now}"
    for number, expected in zip(ours[1::2], theirs[1::2], strict=True):
        last_digit = 10.0 ** Decimal(expected).as_tuple().exponent
        assert float(number) == pytest.approx(float(expected), rel=2e-3, abs=1.5 * last_digit + 1e-5), where


@pytest.mark.parametrize(
    "page",
    [page for page in sorted(PAGES) if page.suffix == ".md" and page.name != "api.md" and EXAMPLE.search(prose(page))],
    ids=lambda page: page.name,
)
@pytest.mark.long
def test_examples_run_as_written(page, tmp_path, monkeypatch):
    """A `text` block after an example is what it prints, and a picture after that is what it draws.

    A comment `<!-- assert ... -->` checks a figure of the prose. `UPDATE_DOCS=1` writes the blocks and pictures anew.
    """
    shutil.copytree(ROOT / "nbs/tutorials", tmp_path / "nbs/tutorials", ignore=shutil.ignore_patterns("*.ipynb"))
    monkeypatch.chdir(tmp_path)
    names = {}

    def run(example):
        where = f"{page.name}, line {example.string.count(chr(10), 0, example.start()) + 1}"
        printed, value = run_cell(example["code"] or example["check"], names, where)
        if example["picture"]:
            figure = value if isinstance(value, Figure) else value.plot()
            if UPDATING:
                figure.savefig(
                    page.parent / example["picture"], dpi=110, facecolor="white", pil_kwargs={"optimize": True}
                )
        if example["printed"] is None:
            return example[0]
        if not (value is None or example["picture"] and printed):
            printed += f"{value!r}\n"
        if not UPDATING:
            assert_same_text(printed, example["printed"], where)
        start, end = (place - example.start() for place in example.span("printed"))
        return example[0][:start] + printed + example[0][end:]

    updated = EXAMPLE.sub(run, page.read_text())
    if UPDATING:
        page.write_text(updated)
