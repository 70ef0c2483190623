"""The explorer in JupyterLab, and the report as a file, in Chromium."""

import os
import re

import pytest
from browsing import CHROMIUM, Tab, chromium, jupyter_lab

import mindcraft_tl as mc

TEXT = "The cook served cold soup on Monday, so the guests"
PAIRS = "cook/thief cold/hot soup/beer Monday/Friday"
AWKWARD = """Say </script> <s>no</s> $x$ and "it's" <!-- <img src=x onerror=alert(1)> {{ 7 }} &lt; now"""
AWKWARD_PAIRS = [("</script>", "<script>"), ("<s>", "<b>"), ("$x$", "$$y$$"), ('"it\'s"', "&amp;")]
CELLS = [
    "import mindcraft_tl as mc\nmodel = mc.load('openai-community/gpt2', device='cpu')",
    f"first = mc.explore(model, {TEXT!r}, {PAIRS!r}, tau=0.91234)\nfirst",
    f"second = mc.explore(model, {TEXT!r}, {PAIRS!r})\nsecond",
    f"awkward = mc.explore(model, {AWKWARD!r}, {AWKWARD_PAIRS!r})\nawkward",
    "second.tree.save('saved.mctree')\nsaved = mc.explore('saved.mctree')\nsaved",
]


def expect(locator):
    from playwright.sync_api import expect

    return expect(locator)


@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM:
        stop = pytest.fail if os.environ.get("MINDCRAFT_REQUIRE_BROWSER") else pytest.skip
        stop("Chromium is not installed. Install it, or name it in MINDCRAFT_CHROMIUM.")
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def lab(browser, tmp_path_factory):
    """The tests share it, and each changes an explorer of its own."""
    with jupyter_lab(browser, tmp_path_factory.mktemp("lab"), CELLS) as lab:
        expect(lab.page.locator(".mc-explorer .mc-code")).to_have_count(4)
        yield lab
        assert not lab.outside_requests


def drawn_layers(scope):
    """Each pair's layer, read off the picture: where its dot lies between the first two ticks of the axis."""
    return scope.locator(".mc-tree").evaluate("""svg => {
        const centre = element => { const box = element.getBoundingClientRect(); return box.x + box.width / 2 };
        const [zero, next] = [...svg.querySelectorAll(':scope > text')].filter(t => /^\\d+$/.test(t.textContent));
        const step = (centre(next) - centre(zero)) / next.textContent;
        return Object.fromEntries([...svg.querySelectorAll('.mc-branch')].map(branch => {
            const [layer, label] = [...branch.querySelectorAll('text')].map(text => text.textContent);
            const at = Math.round((centre(branch.querySelector('circle')) - centre(zero)) / step) + 0;
            return [label.replace(/ [†*]*$/, ''), layer == 'inseparable' ? null : layer == `layer ${at}` ? at : -1];
        }));
    }""")


def settle(lab, explorer, name):
    """Wait until the kernel has the sliders' values and the page has the kernel's answer. Returns (k, τ)."""
    k, tau = (explorer.locator(".widget-readout").nth(index).inner_text() for index in range(2))
    expect(explorer.locator(".mc-code")).to_contain_text(re.compile(rf"k={k}, tau={float(tau)}\b"))
    assert lab.python(f"[{name}.tree.k, {name}.tree.tau]") == [int(k), float(tau)]
    return int(k), float(tau)


def test_dragging_a_slider_redraws_that_explorer_alone(lab, gpt2):
    explorer, tree = lab.explorer(0), mc.concept_tree(gpt2, TEXT, PAIRS, tau=0.91234)
    assert settle(lab, explorer, "first") == (10, 0.91234) and drawn_layers(explorer) == tree.branch_layers
    neighbour = drawn_layers(lab.explorer(1)), lab.python("second.code")
    for slider, fraction in (("τ", 0.97), ("k", 0.3)):
        before = drawn_layers(explorer)
        lab.drag(explorer, slider, fraction)
        k, tau = settle(lab, explorer, "first")
        assert before != drawn_layers(explorer) == tree.rescore(k=k, tau=tau).branch_layers
    explorer.get_by_role("combobox").select_option("stable")
    expect(explorer.locator(".mc-code")).to_contain_text("'stable'")
    assert settle(lab, explorer, "first")[1] == tree.rescore(method="stable").tau
    assert drawn_layers(explorer) == tree.rescore(method="stable").branch_layers
    assert (drawn_layers(lab.explorer(1)), lab.python("second.code")) == neighbour


def test_an_error_keeps_what_was_typed(lab):
    explorer = lab.explorer(1)
    text, pair = explorer.get_by_placeholder("text"), explorer.get_by_placeholder("word/replacement")
    text.fill(f"{TEXT} left")
    pair.fill("Served/spilled")
    pair.press("Enter")
    expect(explorer.get_by_role("alert")).to_contain_text("Did you mean 'served'?")
    assert (text.input_value(), pair.input_value()) == (f"{TEXT} left", "Served/spilled")
    pair.fill("served/spilled")
    explorer.get_by_role("button", name="Add pair").click()
    expect(explorer.locator(".mc-branch")).to_have_count(5)
    expect(explorer.get_by_role("alert")).to_have_count(0)
    explorer.get_by_role("button", name="cold/hot ✕").click()
    expect(explorer.locator(".mc-branch")).to_have_count(4)
    assert drawn_layers(explorer) == lab.python("second.tree.branch_layers") and "cold/hot" not in drawn_layers(
        explorer
    )
    assert explorer.locator(".mc-prompt").inner_text() == f"{TEXT} left"


def assert_panels(scope, tree, index):
    expect(scope.locator(".mc-name")).to_have_text(tree.pairs[index])
    for selector, expected in ((".mc-point", tree.scores[index]), (".mc-cell", tree.head_scores[index].flatten())):
        shown = [float(title.split(": ")[1]) for title in scope.locator(f"{selector} title").all_text_contents()]
        assert shown == pytest.approx(expected.tolist(), abs=1e-3)
    heights = scope.locator(".mc-point, .mc-tau").evaluate_all(
        "all => all.map(each => each.getBoundingClientRect()).map(box => box.y + box.height / 2)"
    )
    assert [height > heights[0] for height in heights[1:]] == (tree.scores[index] < tree.tau).tolist()
    assert scope.locator(".mc-drivers tr").count() == 9


def test_a_saved_tree_shows_the_branch_under_the_mouse(lab, gpt2):
    explorer, tree = lab.explorer(3), mc.concept_tree(gpt2, TEXT, PAIRS)
    for index in (3, 1):
        dot = explorer.locator(f'.mc-branch[data-pair="{tree.pairs[index]}"] circle')
        dot.click(force=True)  # at the dot's place on screen, whatever lies over it
        assert_panels(explorer, tree, index)


RECORD_CANVAS_TEXT = """() => {
    const fillText = CanvasRenderingContext2D.prototype.fillText;
    window.written = [];
    CanvasRenderingContext2D.prototype.fillText = function (...args) {
        written.push(args[0]);
        fillText.apply(this, args);
    };
}"""


def assert_text_stays_text(scope, tree):
    assert scope.locator(".mc-prompt").text_content() == AWKWARD
    assert drawn_layers(scope) == tree.branch_layers
    assert scope.locator("s, script, img[src=x], mjx-container, .MathJax").count() == 0


def test_a_branch_shows_attention_and_awkward_text_stays_text(lab, gpt2):
    explorer, tree = lab.explorer(2), mc.concept_tree(gpt2, AWKWARD, AWKWARD_PAIRS)
    explorer.get_by_role("button", name="Select <s>/<b>").click()
    assert_panels(explorer, tree, 1)
    expect(explorer.locator("iframe")).to_have_count(2)
    for index in range(2):
        expect(explorer.frame_locator("iframe").nth(index).locator("canvas")).to_have_count(13)
    assert_text_stays_text(explorer, tree)
    assert explorer.locator(".mc-code").text_content() == lab.python("awkward.code")


def test_circuitsvis_draws_awkward_tokens_as_they_are(browser):
    import torch

    from mindcraft_tl.views.attention import attention_view

    tokens = ["</script>", "<s>", "$x$", "\"'", "<!--<script>", "&lt;", "CircuitsVis.render(\n"]
    tab = Tab(browser)
    tab.page.add_init_script(f"({RECORD_CANVAS_TEXT})()")
    tab.page.set_content(attention_view(tokens, torch.eye(7).expand(2, 7, 7), ["<s>a", "</script>"])._repr_html_())
    expect(tab.page.frame_locator("iframe").locator("h4")).to_have_text(["<s>a", "</script>"])
    labels = [f"{token} ({index})".replace("\n", r"\n") for index, token in enumerate(tokens)]
    tab.page.frames[1].wait_for_function("labels => labels.every(label => written.includes(label))", arg=labels)
    assert not tab.requests and not tab.errors
    tab.page.close()


def test_the_report_is_whole_and_asks_for_nothing(browser, gpt2, tmp_path):
    tree = mc.concept_tree(gpt2, AWKWARD, AWKWARD_PAIRS)
    file = tree.report(tmp_path / "tree.html", evidence=[mc.causal_check(gpt2, tree)])
    tab = Tab(browser)
    page = tab.page
    page.goto(file.as_uri())
    assert_text_stays_text(page, tree)
    assert page.locator("#summary").text_content() == tree.summary()
    assert page.locator("#pairs td:first-child").all_text_contents() == tree.pairs
    assert "openai-community/gpt2" in page.locator("#settings").inner_text()
    assert page.locator("img").evaluate_all("all => all.map(image => image.naturalWidth > 0)") == [True, True]
    assert page.locator(".mc-evidence tr").count() > len(tree.pairs)
    page.locator(".mc-branch", has_text="$x$").click()
    assert_panels(page.locator("section:target"), tree, 2)
    assert [url for url in tab.requests if not url.startswith("data:")] == [file.as_uri()] and not tab.errors
    page.close()
