"""What we add to the site that Quarto builds: its search, titles and downloads, and that it calls no other host."""

import json
import re
import runpy
from pathlib import Path

from browsing import Tab

ROOT = Path(__file__).parents[1]
SITE = ROOT / "docs" / "site"
PAGE = """<title>study – mindcraft_tl</title><script src="../../site_libs/quarto-search/fuse.min.js"></script>
<script src="https://cdn.example/require.js" crossorigin="anonymous"></script>
<h1>A <code>study</code></h1><h2 class="anchored" data-anchor-id="run">Run &amp; resume</h2>"""
SEARCH = """([entries, query]) => {
    const index = new Fuse();
    entries.forEach(entry => index.add(entry));
    return index.search(query).map(({item}) => item.title);
}"""


def test_a_built_page_gets_its_title_its_files_and_no_cdn(tmp_path):
    finish, links = runpy.run_path(SITE / "finish.py")["finish"], runpy.run_path(SITE / "links.py")
    (page := tmp_path / "nbs/tutorials/study.html").parent.mkdir(parents=True)
    page.write_text(PAGE)
    (tmp_path / "site_libs").mkdir()
    (tmp_path / "search.json").write_text(json.dumps([{"href": "nbs/tutorials/study.html#run", "section": ""}]))
    assert len(list(links["outside_requests"](tmp_path))) == 1
    finish(tmp_path)
    finish(tmp_path)
    assert not [*links["outside_requests"](tmp_path), *links["broken_links"](tmp_path)]
    assert "<title>A study – mindcraft_tl</title>" in page.read_text() and "site_libs/search.js" in page.read_text()
    assert re.findall("download>(.*?)<", page.read_text())[:2] == ["study.ipynb", "nouns.csv"]
    assert page.read_text().count("To run it") == 1
    assert json.loads((tmp_path / "search.json").read_text())[0]["section"] == "Run & resume"


def test_search_finds_words_in_any_order_and_form(browser):
    entries = [
        {"title": "Toolkit", "crumbs": ["Start", "Install"], "section": "", "text": "What it is. pip install it."},
        {"title": "Figures", "section": "Fonts", "text": "Install a font. Any installed font is used, so install one."},
        {"title": "Studies", "section": "Resuming", "text": "The same call goes on."},
        {"title": "Reports", "section": "", "text": "One file of HTML, for a study or a tree."},
    ]
    tab = Tab(browser)
    tab.page.add_script_tag(path=SITE / "search.js")
    expected = {"install": ["Toolkit", "Figures"], "resume study": ["Studies"], "html report": ["Reports"], "?": []}
    assert {query: tab.page.evaluate(SEARCH, [entries, query]) for query in expected} == expected
    tab.page.close()


def test_search_finds_a_page_by_words_that_it_never_uses(browser):
    """Over the manual as it stands, where the long API page holds nearly every word."""
    pages = {"README": ROOT / "README.md"} | {f"docs/{page.stem}": page for page in ROOT.glob("docs/*.md")}
    entries = []
    for name, page in pages.items():
        entries.append({"href": f"{name}.html", "title": name, "section": "", "text": page.read_text(encoding="utf-8")})
    expected = {
        "custom method": "docs/methods",
        "export latex": "docs/reports",
        "install package": "README",
        "local model": "docs/models",
        "How do I set up the library?": "README",
        "exporting plots": "docs/figures",
        "component_frame": "docs/api",
    }
    tab = Tab(browser)
    tab.page.add_script_tag(path=SITE / "search.js")
    assert {query: tab.page.evaluate(SEARCH, [entries, query])[0] for query in expected} == expected
    for page in tab.page.evaluate("Object.keys(KEYWORDS)"):
        assert page in pages or (ROOT / f"{page}.ipynb").exists()
    tab.page.close()


def test_only_a_download_may_lead_to_a_notebook(tmp_path):
    (tmp_path / "page.html").write_text('<a href="a.ipynb" download>a</a> <a href="../nbs/b.ipynb#top">b</a>')
    assert list(runpy.run_path(SITE / "links.py")["raw_notebooks"](tmp_path)) == ["page.html: ../nbs/b.ipynb#top"]
