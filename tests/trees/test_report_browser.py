"""Reports in Chromium: on a phone, on a desktop, in the dark and on paper, with many long names."""

import io
import re
import shutil
import subprocess

import numpy as np
import pytest
from browsing import Tab
from PIL import Image

import mindcraft_tl as mc

TEXT = """Say </script> <s>no</s> $x$ and <img src=x onerror=alert(1)> {{ 7 }} of a_very_long_identifier_name now"""
PAIRS = [("</script>", "<script>"), ("<s>", "<b>"), ("$x$", "$$y$$")]
PAIRS += [("a_very_long_identifier_name", f"another_very_long_identifier_that_ends_in_{n}") for n in range(4)]
GROUPS = [f"determiner_noun_agreement_with_an_adjective_in_between_{n}" for n in range(25)]
CHOSEN = """() => [...document.images].every(image => {
    const narrow = image.previousElementSibling;
    const wanted = narrow && matchMedia(narrow.media).matches ? narrow.srcset : image.src;
    return image.complete && image.currentSrc == wanted;
})"""


@pytest.fixture(scope="module")
def made(tiny_folder, tmp_path_factory):
    """Each result with its file."""
    model, folder = mc.load(tiny_folder("llama")), tmp_path_factory.mktemp("reports")
    turns = [{"role": "user", "content": TEXT}, {"role": "assistant", "content": "Well"}]
    tree = mc.concept_tree(model, turns, PAIRS)
    verdicts, rng = mc.verdicts(model, tree, n=0), np.random.default_rng(0)
    words = ["cat", "dog", "red", "old", "sea", "run", "tax", "ink"]
    rows = [
        {"text": f"{at}{n} {word} up.", "word": word, "replacement": other, "group": group}
        for at, group in enumerate(GROUPS)
        for n in range(11 if at else 3)
        for word, other in [rng.choice(words, 2, replace=False).tolist()]
    ]
    study = mc.study(model, [*rows, rows[0] | {"word": "<i>"}], folder / "study", method="raw", tau=0.8)
    return {
        "tree": (verdicts, tree.report(folder / "tree.html", [mc.causal_check(model, tree), verdicts])),
        "study": (study, study.report(folder / "study.html")),
    }


@pytest.fixture(scope="module")
def visit(browser, made):
    """Each report is opened once, and shown as the test asks."""
    tabs = {name: Tab(browser) for name in made}
    for name, tab in tabs.items():
        tab.page.goto(made[name][1].as_uri())

    def visit(name, width=1200, media="screen", color_scheme="light"):
        page = tabs[name].page
        page.emulate_media(media=media, color_scheme=color_scheme)
        page.set_viewport_size({"width": width, "height": 800})
        page.wait_for_function(CHOSEN)
        return page

    yield visit
    for tab in tabs.values():
        assert len([url for url in tab.requests if not url.startswith("data:")]) == 1 and not tab.errors


def every(page, selector, expression):
    return page.locator(selector).evaluate_all(f"all => all.map(each => {expression})")


@pytest.mark.parametrize("name", ["tree", "study"])
@pytest.mark.parametrize("width", [390, 1200])
def test_nothing_is_off_the_screen_or_too_small(visit, name, width):
    page = visit(name, width)
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert max(every(page, "td, .mc-pair, img, figcaption", "each.getBoundingClientRect().right")) <= width
    assert min(every(page, "p, td, dd", "parseFloat(getComputedStyle(each).fontSize)")) >= 12
    assert min(every(page, "img", "each.width / each.naturalWidth")) > 0.75
    assert all(every(page, "figure", "each.querySelector('figcaption').innerText.length > 20"))


def test_a_tree_leads_with_its_verdicts_and_text_stays_text(visit, made):
    page, (verdicts, _) = visit("tree", 390), made["tree"]
    tree = verdicts.tree
    assert page.locator("h2").first.inner_text() == "Verdicts"
    assert page.locator("#verdicts").text_content() == verdicts.summary()
    assert sorted(page.locator("#reasons dd").all_text_contents()) == sorted(verdicts.reasons.values())
    assert page.locator(".mc-prompt").all_text_contents() == [f"user: {TEXT}", "assistant: Well"]
    assert page.locator("#pairs td:first-child").all_text_contents() == tree.pairs
    assert not page.locator("script, s, img[onerror]").count()
    drawn = dict(every(page, ".mc-branch", "[each.dataset.pair, each.innerText]"))
    assert all(
        pair in drawn[pair] and label in drawn[pair] for pair, label in zip(tree.pairs, verdicts.labels, strict=True)
    )
    page.locator(".mc-branch", has_text="$x$").click()
    assert verdicts.reasons[tree.pairs[2]] in page.locator("section:target").text_content()


@pytest.mark.parametrize("name", ["tree", "study"])
def test_each_column_and_dash_is_explained_at_its_table(visit, name):
    page = visit(name)
    texts = "[...each.querySelectorAll('{}')].map(cell => cell.textContent)".format
    dashed = "[...each.querySelectorAll('td')].filter(cell => cell.textContent == '–').map(cell => cell.dataset.label)"
    tables = every(page, ".mc-table", f"[{texts('th')}, {texts('dt')}, {texts('dd')}, {dashed}]")
    for headings, terms, meanings, dashes in tables:
        assert terms == [f"{heading}:" for heading in headings]
        explained = " ".join(meaning for meaning in meanings if meaning.startswith("A dash"))
        assert all(label in explained for label in dashes) and "no value" not in explained
    assert any(dashes for *_, dashes in tables) or name == "tree"
    assert not re.search(r"\de-\d|<NA>|\bnan\b|None\b(?!\.)", " ".join(every(page, "table", "each.innerText")))


def test_a_long_table_is_sorted_keeps_its_header_and_is_whole_in_print(visit, made, tmp_path):
    page, frame = visit("study"), made["study"][0].differences().to_frame().sort_values("p", kind="stable")
    box = page.locator("section", has_text="Differences between groups").locator(".mc-scroll")
    rows = every(box, "tbody tr", "[each.cells[0].textContent, each.cells[1].textContent]")
    assert rows == frame[["a", "b"]].to_numpy().tolist() and len(rows) == 300
    box.evaluate("box => { box.scrollTop = 3000 }")
    assert box.evaluate("box => box.scrollTop") == 3000
    assert box.locator("th").first.bounding_box()["y"] == pytest.approx(box.bounding_box()["y"], abs=2)
    visit("study", 700, "print")
    assert all(every(page, ".mc-scroll", "each.scrollHeight <= each.clientHeight + 1 && each.scrollWidth <= 700"))
    if shutil.which("pdftotext"):
        others = page.add_style_tag(content="figure, section:not(:has([data-label=unadjusted])) { display: none }")
        page.pdf(path=tmp_path / "study.pdf", format="A4")
        others.evaluate("style => style.remove()")
        pages = subprocess.check_output(["pdftotext", "-layout", tmp_path / "study.pdf", "-"], text=True).split("\f")
        headed = [each for each in pages if re.search(r"difference +low +high", each)]
        numbers = r"−?\d\.\d\d +(?:(?:−?\d+\.\d\d|–) +){2}(?:< 0\.001|\d\.\d+|–) +\d\.\d\d"
        assert len(headed) > 3 and sum(len(re.findall(numbers, each)) for each in headed) == frame.difference.count()


def test_a_dark_theme_has_no_white_boxes_and_paper_stays_light(visit):
    page = visit("tree", color_scheme="dark")

    def lightness():
        return np.asarray(Image.open(io.BytesIO(page.locator("figure").first.screenshot())).convert("L"))

    assert np.median(dark := lightness()) < 40 and dark.max() > 180
    visit("tree", media="print", color_scheme="dark")
    assert np.median(light := lightness()) > 240 and light.min() < 80
