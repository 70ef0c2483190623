"""The manual's examples run, and its links lead somewhere: on GitHub, in JupyterLab and in the Quarto site."""

import json
import re
import shutil
from functools import cache
from pathlib import Path

import pytest
import torch
from transformers import GPT2Config, GPT2LMHeadModel

import mindcraft_tl as mc
from mindcraft_tl.model import load as loading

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


@pytest.fixture(scope="module")
def narrow_gpt2():
    """GPT-2's layers, heads and tokenizer with few, random weights, on which an example runs in no time."""
    torch.manual_seed(0)
    network = GPT2LMHeadModel(GPT2Config(n_embd=24, initializer_range=0.2))
    return mc.load(network, tokenizer="openai-community/gpt2")


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    "page", [each for each in sorted(PAGES) if each.suffix == ".md" and examples(each)], ids=lambda page: page.name
)
@pytest.mark.long
def test_examples_run(page, narrow_gpt2, tmp_path, monkeypatch):
    """In the order of the page, with `mc` and `model` as the README leaves them."""
    load = loading.load
    monkeypatch.setattr(
        loading, "load", lambda name, **options: narrow_gpt2 if page.name == "README.md" else load(name, **options)
    )
    shutil.copytree(ROOT / "nbs/tutorials", tmp_path / "nbs/tutorials", ignore=shutil.ignore_patterns("*.ipynb"))
    monkeypatch.chdir(tmp_path)
    names = {"mc": mc, "model": narrow_gpt2}
    for number, code in enumerate(examples(page), 1):
        exec(compile(code, f"{page.name}, example {number}", "exec"), names)
