"""The explorer in JupyterLab and Chromium: in a 900 px window with the file browser open, at a person's speed.

With MINDCRAFT_IPYWIDGETS set, the same tests run on the ipywidgets in that folder.
"""

from dataclasses import replace
from pathlib import Path

import nbformat
import pytest
from browsing import WIDGETS, Tab, jupyter_lab
from planted_words import everyday, planted
from servers import PATIENCE

import mindcraft_tl as mc
from mindcraft_tl.hierarchy.text import token_names

TEXT, PAIRS = "A child ate hot soup so", "hot/cold soup/rice"
AWKWARD = """</script> <s>no</s> $x$ "it's" <img src=x onerror=alert(1)> {{ 7 }} &lt; 猫在 x"""
AWKWARD_PAIRS = [("</script>", "<script>"), ("<s>", "<b>"), ("$x$", "$$y$$"), ("猫", "狗")]
KEY = 100  # milliseconds


def expect(locator):
    from playwright.sync_api import expect

    return expect(locator)


@pytest.fixture(scope="module")
def llama(tiny_folder):
    return mc.load(tiny_folder("llama"), device="cpu")


@pytest.fixture(scope="module")
def server(browser, tiny_folder, tmp_path_factory):
    with jupyter_lab(browser, tmp_path_factory.mktemp("lab"), viewport={"width": 900, "height": 1000}) as lab:
        lab.start(f"import mindcraft_tl as mc\nmodel = mc.load({str(tiny_folder('llama'))!r}, device='cpu')")
        assert lab.python("model.cfg.n_layers") == 4
        lab.page.set_default_timeout(60_000)  # the slow start is over
        yield lab
        assert not lab.outside_requests


@pytest.fixture
def lab(server):
    """With the same kernel, and no outputs."""
    (server.folder / "hold").unlink(missing_ok=True)
    server.command("notebook:clear-all-cell-outputs")
    return server


@pytest.fixture
def explorer(lab):
    return lab.explore(f"explorer = mc.explore(model, {TEXT!r}, {PAIRS!r})\nexplorer")


def button(explorer, name):
    return explorer.get_by_role("button", name=name)


def box(explorer, name):
    return explorer.get_by_role("textbox", name=name, exact=True)


def type_in(field, text):
    """At the end of what is there."""
    field.click()
    field.press("Control+End")
    field.page.keyboard.type(text, delay=KEY)


def settled(lab, explorer, expression="explorer.tree.pairs"):
    """Once every submission has its answer."""
    expect(explorer).to_have_attribute("aria-busy", "false")
    return lab.python(expression)


def drawn_layers(scope):
    """Each pair's layer, read off the picture: where its dot lies between the first two ticks of the axis."""
    return scope.locator(".mc-tree").evaluate("""tree => {
        const centre = element => { const box = element.getBoundingClientRect(); return box.x + box.width / 2 };
        const [zero, next] = tree.querySelectorAll('.mc-tick');
        const step = (centre(next) - centre(zero)) / next.textContent;
        return Object.fromEntries([...tree.querySelectorAll('.mc-branch')].map(branch => {
            const [layer, label] = ['.mc-layer', '.mc-pair bdi'].map(part => branch.querySelector(part).textContent);
            const at = Math.round((centre(branch.querySelector('circle')) - centre(zero)) / step) + 0;
            return [label, !layer.startsWith('layer') ? null : layer == `layer ${at}` ? at : -1];
        }));
    }""")


def test_kernel_and_page_have_the_ipywidgets_that_was_asked_for(lab):
    page = "JSON.parse(document.getElementById('jupyter-config-data').textContent).federated_extensions"
    (manager,) = [each for each in lab.page.evaluate(page) if each["name"] == "@jupyter-widgets/jupyterlab-manager"]
    file, version = lab.python("[(each := __import__('ipywidgets')).__file__, each.__version__]")
    assert version.startswith("7.7." if WIDGETS else "8.")
    if WIDGETS:
        assert Path(file).is_relative_to(Path(WIDGETS).absolute())
        assert (Path(WIDGETS) / "share/jupyter/labextensions" / manager["name"] / manager["load"]).exists()


def test_what_is_typed_while_the_kernel_is_busy_arrives_whole(lab, explorer, llama):
    text, pair = box(explorer, "text"), box(explorer, "new pair")
    with lab.busy():
        type_in(text, " we")
        type_in(pair, "child/")
        button(explorer, "Use this text").click()
        lab.page.keyboard.type("woman\nate/", delay=KEY)
        type_in(text, " ha")
        button(explorer, "hot/cold ✕").click()
        expect(explorer.get_by_role("status")).to_contain_text("Waiting for the kernel")
    assert settled(lab, explorer) == ["soup/rice", "child/woman"]
    assert (text.input_value(), pair.input_value()) == (f"{TEXT} we ha", "ate/")
    assert explorer.locator(".mc-prompt").inner_text() == f"{TEXT} we"
    assert drawn_layers(explorer) == mc.concept_tree(llama, f"{TEXT} we", "soup/rice child/woman").branch_layers
    expect(explorer.get_by_text("Edited, and not used yet")).to_be_visible()

    type_in(pair, "had")
    button(explorer, "Add pair").dblclick()
    assert settled(lab, explorer) == ["soup/rice", "child/woman", "ate/had"]
    button(explorer, "soup/rice ✕").dblclick(delay=150)
    assert settled(lab, explorer) == ["child/woman", "ate/had"]
    assert not explorer.get_by_role("alert").count()


def test_a_refused_pair_comes_back(lab, explorer):
    pair = box(explorer, "new pair")
    with lab.busy():
        type_in(pair, "Ate/x\nA/I\nso/")
    assert settled(lab, explorer)[2:] == ["A/I"] and pair.input_value() == "so/"
    expect(explorer.get_by_role("alert")).to_contain_text("Did you mean 'ate'?")
    type_in(pair, "\n")
    expect(explorer.get_by_role("alert")).to_contain_text("empty side")
    assert pair.input_value() == "so/"
    lab.page.keyboard.type("so/as\n", delay=KEY)  # typed over it
    assert settled(lab, explorer)[2:] == ["A/I", "so/as"]
    assert explorer.locator(".mc-refused [data-do=retry]").all_inner_texts() == ["Ate/x", "so/"]
    explorer.get_by_role("button", name="Ate/x", exact=True).click()
    assert pair.input_value() == "Ate/x"


def test_typing_goes_on_while_the_model_runs_and_work_can_be_interrupted(lab):
    explorer = lab.explore(
        "import os, time\n"
        "def wait(value, hook):\n"
        "    while os.path.exists('hold'): time.sleep(0.02)\n"
        f"explorer = mc.explore(model, {TEXT!r}, {PAIRS!r}, fwd_hooks=[('blocks.0.hook_resid_post', wait)])\n"
        "explorer"
    )
    pair, hold = box(explorer, "new pair"), lab.folder / "hold"
    hold.touch()
    type_in(pair, "A/I\nchi")
    expect(explorer.get_by_role("status")).to_contain_text("Running the model")
    hold.unlink()
    lab.page.keyboard.type("ld/man", delay=KEY)
    assert settled(lab, explorer)[2:] == ["A/I"] and pair.input_value() == "child/man"
    hold.touch()
    pair.press("Enter")
    expect(explorer.get_by_role("status")).to_contain_text("Running the model")
    lab.command("notebook:interrupt-kernel")
    expect(explorer.get_by_role("alert")).to_have_text("Interrupted.")
    hold.unlink()
    assert settled(lab, explorer)[2:] == ["A/I"] and pair.input_value() == "child/man"


def test_settings_are_those_typed_or_dragged_to(lab, explorer, llama):
    other, tree = lab.explore(f"mc.explore(model, {TEXT!r}, {PAIRS!r})"), mc.concept_tree(llama, TEXT, PAIRS)
    settings, tau = "[explorer.tree.method, explorer.tree.k, explorer.tree.tau]", box(explorer, "τ")
    with lab.busy():
        tau.select_text()
        lab.page.keyboard.type("0.1234\n", delay=KEY)
    assert settled(lab, explorer, settings) == ["paper", 10, 0.1234] and tau.input_value() == "0.1234"
    tau.fill("7")
    tau.blur()
    expect(explorer.get_by_role("alert")).to_contain_text("tau=7.0 is out of range")
    assert tau.input_value() == "0.1234"
    for name, fraction in (("τ slider", 0.1), ("k slider", 0.93)):
        slider = explorer.get_by_role("slider", name=name)
        slider.hover()
        place = slider.bounding_box()
        lab.page.mouse.down()
        lab.page.mouse.move(place["x"] + fraction * place["width"], place["y"] + 5, steps=8)
        lab.page.mouse.up()
    _, k, dragged = settled(lab, explorer, settings)
    assert (k, dragged) == (int(box(explorer, "k").input_value()), float(tau.input_value())) and k > 20
    assert drawn_layers(explorer) == tree.rescore(k=k, tau=dragged).branch_layers != tree.branch_layers
    assert drawn_layers(other) == tree.branch_layers


def test_a_causal_tree_with_answers_a_system_prompt_and_all_its_panels(lab, explorer, llama):
    with lab.busy():
        button(explorer, "Add a system prompt").click()
        lab.page.keyboard.type("Be hot", delay=KEY)
        lab.page.keyboard.press("Shift+Enter")
        explorer.get_by_role("combobox", name="method").select_option("causal")
    type_in(box(explorer, "answer after the text"), " a")
    type_in(box(explorer, "answer after the swap"), " b\n")
    messages = [{"role": "system", "content": "Be hot"}, {"role": "user", "content": TEXT}]
    tree = mc.concept_tree(llama, messages, PAIRS, "causal", answers=(" a", " b"))
    assert settled(lab, explorer, "explorer.tree.effects") == pytest.approx(tree.effects, abs=1e-4)
    with lab.busy():
        for pair in ("hot/cold", "soup/rice"):
            explorer.locator(f'.mc-branch[data-pair="{pair}"] circle').click()
    flow = mc.concept_flow(llama, messages, "soup/rice", (" a", " b"), components=True)
    titles = explorer.locator(".mc-shares .mc-cells").last.locator("span")
    expect(titles).to_have_count(4)
    shown = [float(title.split(": ")[1]) for title in titles.evaluate_all("all => all.map(each => each.title)")]
    assert shown == pytest.approx(flow.shares[-1].tolist(), abs=2e-3)
    explorer.locator('.mc-carriers [data-layer="2"][data-head="3"]').click()
    expect(explorer.get_by_text("Attention of head 2.3")).to_be_visible()
    button(explorer, "Add verdicts").click()
    expect(explorer.locator(".mc-verdict")).to_have_count(2)
    assert explorer.locator(".mc-code").text_content() == settled(lab, explorer, "explorer.code")
    assert not explorer.get_by_role("alert").count()


def test_the_answers_on_screen_are_those_measured(lab, llama):
    explorer = lab.explore(f"explorer = mc.explore(model, {TEXT!r}, {PAIRS!r}, 'read', answers=(' a', ' b'))\nexplorer")
    first, second = box(explorer, "answer after the text"), box(explorer, "answer after the swap")
    scope, method = (explorer.get_by_role("combobox", name=name) for name in ("answers for", "method"))
    scope.select_option(label="hot/cold")
    second.fill(" c | d")
    explorer.get_by_role("checkbox", name="foil").check()
    second.press("Enter")
    expect(explorer.locator(".mc-chip")).to_have_text(
        ["hot/cold → ' a', not ' c' or ' d' ✕", "soup/rice → ' a' against ' b' ✕"]
    )
    scope.select_option(label="every pair")
    assert (first.input_value(), second.input_value()) == (" a", " b")
    expect(explorer.get_by_text("New pairs get these; 1 pair differs.")).to_be_visible()

    method.select_option("paper")
    button(explorer, "soup/rice ✕").click()
    expect(explorer.locator(".mc-chip")).to_have_text(["hot/cold ✕"])
    method.select_option("causal")
    expect(explorer.locator(".mc-chip")).to_have_text(["hot/cold → ' a', not ' c' or ' d' ✕"])
    tree = mc.concept_tree(llama, TEXT, "hot/cold", "causal", answers=(" a", mc.Foil([" c", " d"])))
    assert settled(lab, explorer, "explorer.tree.effects") == pytest.approx(tree.effects, abs=1e-4)


def test_a_moved_cell_keeps_what_was_typed(lab, explorer):
    type_in(box(explorer, "text"), " we")
    type_in(box(explorer, "new pair"), "we/")
    cell = lab.page.evaluate_handle("document.querySelector('.mc-explorer').closest('.jp-Cell')")
    lab.command("notebook:move-cell-up")
    lab.page.wait_for_function("cell => !cell.isConnected", arg=cell)
    explorer = lab.page.locator(".mc-explorer")
    expect(box(explorer, "text")).to_have_value(f"{TEXT} we")
    type_in(box(explorer, "new pair"), "I\n")
    assert settled(lab, explorer)[2:] == ["we/I"]


def sources(lab):
    return lab.page.evaluate("jupyterapp.shell.currentWidget.model.sharedModel.cells.map(cell => cell.getSource())")


def edit_the_cell_of(widget):
    """With keys, so that the browser has an edit to undo as well as the notebook."""
    type_in(widget.locator("xpath=ancestor::*[contains(@class, 'jp-CodeCell')]").locator(".cm-content"), " #ab")


def test_undo_and_redo_stay_in_the_explorer(lab, explorer):
    edit_the_cell_of(explorer)
    before = sources(lab)
    for name, start in (("text", TEXT), ("new pair", ""), ("τ", box(explorer, "τ").input_value())):
        field = box(explorer, name)
        type_in(field, "1")
        for keys, value in (("Control+z", start), ("Control+Shift+z", f"{start}1"), *[("Control+z", start)] * 4):
            lab.page.keyboard.press(keys, delay=KEY)
            assert (sources(lab), field.input_value()) == (before, value)
    explorer.get_by_role("slider", name="k slider").press("Control+z", delay=KEY)
    assert sources(lab) == before

    box(explorer, "text").press("Control+s")
    lab.page.wait_for_function("!jupyterapp.shell.currentWidget.context.model.dirty")


def test_undo_stays_in_the_search_box_of_a_hierarchy(lab):
    everyday().save(lab.folder / "undo.mchier")
    cell = lab.start("mc.ConceptHierarchy.load('undo.mchier').explore()")
    search = cell.get_by_label("Find a word")
    search.wait_for()
    edit_the_cell_of(cell.locator(".jp-OutputArea"))
    before = sources(lab)
    type_in(search, "o")
    for _ in range(4):
        lab.page.keyboard.press("Control+z", delay=KEY)
        assert (sources(lab), search.input_value()) == (before, "")


def test_keys_after_a_click_remove_no_other_pair(lab):
    explorer = lab.explore(f"explorer = mc.explore(model, {TEXT!r}, '{PAIRS} A/I ate/had')\nexplorer")
    left = ["soup/rice", "A/I", "ate/had"]
    button(explorer, "hot/cold ✕").click()
    assert settled(lab, explorer) == left
    for keys in ("Shift+Enter", "Enter", "Space"):
        lab.page.keyboard.press(keys, delay=KEY)
        assert settled(lab, explorer) == left
    lab.page.keyboard.press("Tab")  # the keyboard has kept its place
    expect(button(explorer, "soup/rice ✕")).to_be_focused()
    for keys, pairs in (("Shift+Enter", left), ("Control+Enter", left), ("Enter", left[1:])):
        lab.page.keyboard.press(keys, delay=KEY)
        assert settled(lab, explorer) == pairs


def test_the_saved_code_of_a_tree_alone_gives_that_tree(lab, llama, tiny_folder):
    explorer = lab.explore(f"mc.explore(mc.concept_tree(model, {TEXT!r}, {PAIRS!r}))")
    box(explorer, "τ").fill("0.97")
    box(explorer, "τ").press("Enter")
    saved = lab.page.locator(".mc-saved-code")
    expect(saved).to_contain_text("tau=0.97")
    folder = tiny_folder("llama")
    (lab.folder / Path(folder).name).symlink_to(folder)  # the code knows a folder only by its name
    others = "{'tree': mc.concept_tree(model, 'A dog ran', 'dog/cat'), 'model': None}"
    scores = lab.python(f"(exec({saved.text_content()!r}, made := {others}), made['tree'].scores.tolist())[1]")
    for row, expected in zip(scores, mc.concept_tree(llama, TEXT, PAIRS).scores.tolist(), strict=True):
        assert row == pytest.approx(expected, abs=1e-4)


def test_a_slider_that_ends_where_it_began_is_saved(lab, explorer):
    tau, slider = box(explorer, "τ"), explorer.get_by_role("slider", name="τ slider")
    tau.fill("0.3")
    tau.press("Enter")
    assert settled(lab, explorer, "explorer.tree.tau") == 0.3
    slider.hover(position={"x": 6, "y": 6})
    place = slider.bounding_box()
    lab.page.mouse.down()
    for across in (60, -30):
        lab.page.mouse.move(place["x"] + across, place["y"] + 6, steps=3)
    lab.page.mouse.up()
    assert settled(lab, explorer, "explorer.tree.tau") == float(tau.input_value()) == 0.5
    lab.command("docmanager:save")
    cells = nbformat.read(lab.folder / "explore.ipynb", 4).cells
    assert "tau=0.5," in cells[-1].outputs[-1].data["text/plain"]


def test_finished_bars_leave_no_strip(lab):
    hold = lab.folder / "hold"
    hold.touch()
    cell = lab.start(
        "import os, time\n"
        "from mindcraft_tl.base.progress import Bar\n"
        "for _ in range(60):\n"  # JupyterLab hides the outputs past a cell's 50th
        "    with Bar(desc='Counting', total=2, disable=False) as bar:\n"
        "        bar.start_t -= 10; bar.last_print_t -= 10; bar.update()\n"
        "        while os.path.exists('hold'): time.sleep(0.02)\n"
        "print('Counted', 'all')"
    )
    outputs = cell.locator(".jp-OutputArea")
    expect(outputs).to_contain_text("Counting: 50%")
    hold.unlink()
    expect(outputs.get_by_text("Counted all")).to_be_visible()
    expect(outputs.locator(".jp-OutputArea-output:visible")).to_have_text(["Counted all"], timeout=5000)


def test_loading_leaves_no_bars(lab, tiny_folder):
    cell = lab.start(f"other = mc.load({str(tiny_folder('gpt2'))!r}, device='cpu')\nprint('Loaded', 'it')")
    expect(cell.get_by_text("Loaded it")).to_be_visible()
    assert cell.locator(".jp-OutputArea").inner_text().strip() == "Loaded it"


def test_long_attention_maps_are_stacked_and_whole(lab):
    explorer = lab.explore(f"mc.explore(model, {TEXT + ' on and on and on'!r}, {PAIRS!r})")
    button(explorer, "Show attention").click()
    expect(explorer.locator(".mc-weights")).to_have_count(2)
    try:
        for width, stacked in ((1300, True), (1900, False)):
            lab.page.set_viewport_size({"width": width, "height": 1000})
            tops = "[...document.querySelectorAll('.mc-weights')].map(each => each.getBoundingClientRect().top)"
            whole = "[...document.querySelectorAll('.mc-weights')].every(map => map.scrollWidth <= map.clientWidth)"
            lab.page.wait_for_function(f"new Set({tops}).size == {1 + stacked} && {whole}")  # Lab resizes a frame later
    finally:
        lab.page.set_viewport_size({"width": 900, "height": 1000})


def test_awkward_text_stays_text_and_fits_the_window(lab, llama):
    pairs = [*AWKWARD_PAIRS, ("no", "a very long replacement " * 3 + "END")]
    explorer = lab.explore(f"mc.explore(model, {AWKWARD!r}, {pairs!r})")
    explorer.locator(".mc-branch", has_text="猫").click()
    expect(explorer.locator(".mc-shares")).to_contain_text("猫 → 狗")
    explorer.locator('.mc-cell[data-layer="1"][data-kv-head="1"]').click()
    expect(explorer.get_by_text("Attention of head 1.2")).to_be_visible()
    for side, word in zip(explorer.locator(".mc-pattern").all(), "猫狗", strict=True):
        for axis in (".mc-queries span", ".mc-keys span"):
            labels = side.locator(axis).all_inner_texts()
            assert len(labels) == llama.to_tokens(AWKWARD).numel() and f"{word}(3/3)" in labels
    assert "�" not in explorer.inner_text() and explorer.locator(".mc-prompt").text_content() == AWKWARD
    assert drawn_layers(explorer) == mc.concept_tree(llama, AWKWARD, pairs).branch_layers
    assert explorer.locator("s, script, img[src=x], mjx-container, .MathJax").count() == 0
    expect(lab.page.locator("#filebrowser")).to_be_visible()
    assert explorer.evaluate("each => each.scrollWidth <= each.clientWidth && each.getBoundingClientRect().right < 900")


def test_a_right_to_left_word_stays_left_of_its_replacement(lab):
    explorer = lab.explore("mc.explore(model, 'A חם soup so', 'חם/קר soup/بارد')")
    explorer.locator(".mc-branch", has_text="חם").click()
    place = """(label, letter) => {
        const texts = document.createTreeWalker(label, NodeFilter.SHOW_TEXT);
        while (!texts.nextNode().data.includes(letter));
        const [range, at] = [new Range(), texts.currentNode.data.indexOf(letter)];
        range.setStart(texts.currentNode, at);
        range.setEnd(texts.currentNode, at + 1);
        return range.getBoundingClientRect().x;
    }"""
    for kind in (".mc-shares .mc-swapped", ".mc-chip", ".mc-pair"):
        label = explorer.locator(kind, has_text="חם")
        assert label.evaluate(place, "ם") < label.evaluate(place, "ח") < label.evaluate(place, "ר"), kind


def test_clicking_a_split_of_a_hierarchy(lab):
    found, hostile = everyday(), "<img src=x onerror=alert(1)>"
    replace(found, words=(hostile, *found.words[1:])).save(lab.folder / "words.mchier")
    cell = lab.start("view = mc.ConceptHierarchy.load('words.mchier').explore()\nview")
    panel = cell.locator(".mc-split")
    cell.get_by_role("button", name="Split 1", exact=True).click()
    expect(panel).to_contain_text(f"Split 1: layer {found.splits[1].layer}")
    expect(panel).to_contain_text(", ".join(token_names(found.splits[1])[0]))
    expect(panel.locator("h4")).to_be_in_viewport()
    assert len(panel.locator(".mc-curve").get_attribute("points").split()) == found.n_layers
    assert lab.python("view.split.number") == 1
    with lab.busy():
        cell.get_by_role("button", name="Split 0", exact=True).press("Enter")
        expect(panel).to_contain_text(hostile)
    assert not panel.locator("img").count()


def test_finding_one_of_200_words_in_a_hierarchy(lab):
    found = planted([f"dad{number:03}" for number in range(200)])  # "d", "d" and "a" are commands outside a box
    found.save(lab.folder / "many.mchier")
    cell = lab.start("mc.ConceptHierarchy.load('many.mchier').explore()")
    words, search = cell.locator(".mc-words > div"), cell.get_by_label("Find a word")
    expect(words).to_have_count(200)
    assert words.first.evaluate("each => parseFloat(getComputedStyle(each).fontSize)") >= 12
    assert cell.locator(".mc-picture").evaluate("each => each.scrollWidth <= each.clientWidth")
    cells = lab.page.locator(".jp-Notebook .jp-Cell").count()
    with lab.busy():
        search.click()
        search.press_sequentially("DAD017")
        expect(cell.locator(".mc-current")).to_contain_text("dad017")
        expect(cell.locator(".mc-current")).to_be_in_viewport()
        search.press("Backspace")
        search.press("Enter")
        expect(cell.locator(".mc-found")).to_contain_text("2 of 10")
        cell.get_by_role("button", name="Split 0", exact=True).click()
        expect(cell.locator(".mc-side bdi")).to_have_count(200)
    assert lab.page.locator(".jp-Notebook .jp-Cell").count() == cells + 1


def test_a_saved_notebook_keeps_its_last_state(lab, explorer, llama, browser):
    """Last, because it ends the kernel."""
    from nbconvert import HTMLExporter

    def assert_kept(page):
        saved = page.locator(".mc-still:visible")
        expect(saved.locator(".mc-saved-code")).to_have_text(code)
        expect(saved.locator(".mc-verdict")).to_have_count(3)
        assert drawn_layers(saved) == tree.branch_layers
        assert not page.locator(".jp-OutputArea-output:visible", has_text="widget").count()

    lab.start(f"mc.head_attention(model, {TEXT!r}, [(1, 0), (2, 1)])").locator(".mc-pattern").first.wait_for()
    expect(lab.page.locator(".mc-still")).to_be_hidden()
    lab.command("docmanager:save")
    type_in(box(explorer, "new pair"), "A/I\n")
    box(explorer, "τ").fill("0.97")
    box(explorer, "τ").press("Enter")
    settled(lab, explorer)
    lab.page.set_default_timeout(PATIENCE * 1000)
    with lab.busy():  # so that the verdicts come while no tab is open
        button(explorer, "Add verdicts").click()
        lab.page.goto("about:blank")
    lab.visit("explore.ipynb")  # the kernel outlives the page
    explorer = lab.page.locator(".mc-explorer")
    expect(explorer.locator(".mc-verdict")).to_have_count(3)
    code, text = settled(lab, explorer, "[explorer.code, repr(explorer.verdicts)]")
    tree = mc.concept_tree(llama, TEXT, f"{PAIRS} A/I", tau=0.97)
    lab.command("docmanager:save")

    lab.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.shutdown()")
    type_in(box(explorer, "new pair"), "so/as\n")
    expect(explorer.get_by_role("alert")).to_contain_text("The kernel has stopped")
    expect(explorer).to_have_attribute("aria-busy", "false")
    lab.visit("explore.ipynb")
    assert_kept(lab.page)

    notebook = nbformat.read(lab.folder / "explore.ipynb", 4)
    tab = Tab(browser)
    tab.page.set_content(HTMLExporter().from_notebook_node(notebook)[0], wait_until="domcontentloaded")
    assert_kept(tab.page)
    tab.page.close()

    notebook.metadata.title = "changed elsewhere, so not trusted"
    nbformat.write(notebook, lab.folder / "sent.ipynb")
    lab.page.evaluate("jupyterapp.shell.currentWidget.dispose()")
    lab.command("docmanager:open", path="sent.ipynb", kernelPreference={"shouldStart": False, "canStart": False})
    saved = lab.page.locator(".mc-still")
    expect(saved.locator(".mc-bare")).to_have_text(text)
    expect(saved.locator(".mc-bare")).to_be_visible()
    expect(saved.locator(".mc-saved-code")).to_have_text(code)
    expect(saved.locator(".mc-tree")).to_be_hidden()
    attention = lab.page.locator(".jp-OutputArea-output", has=lab.page.get_by_alt_text("attention patterns"))
    attention.scroll_into_view_if_needed()
    assert attention.locator(".mc-bare img").evaluate("img => img.decode().then(() => img.clientWidth)") > 300
    assert not attention.inner_text().strip()
