"""What Quarto leaves undone in the built site. It runs this after each render: python docs/site/finish.py [_site]"""

import html
import json
import os
import re
import shutil
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def titled(page: str) -> str:
    """Quarto names a tab after the file, unless the page has front matter, which GitHub would print."""
    heading = re.search(r"<h1[^>]*>(.*?)</h1>", page, re.DOTALL)
    if heading is None:
        return page
    names = dict.fromkeys([re.sub(r"<[^>]*>", "", heading[1]).strip(), "mindcraft_tl"])
    return re.sub(r"<title>.*?</title>", lambda _: f"<title>{' – '.join(names)}</title>", page, count=1)


def offline(page: str) -> str:
    """A notebook with an HTML output gets jQuery and RequireJS from a CDN, which none of ours uses."""
    page = re.sub(r'<script src="https://[^"]*"[^>]*></script>', "", page)
    return re.sub(r"<script[^>]*>define\('jquery'.*?</script>", "", page)


def searching(page: str) -> str:
    return re.sub(r"quarto-search/fuse\.min\.js", "search.js", page)


def with_downloads(page: str, notebook: Path, folder: Path) -> str:
    """Put the notebook and the files that it names beside the page, and link to them under the title."""
    source = notebook.read_text(encoding="utf-8")
    inputs = (file for file in sorted(notebook.parent.iterdir()) if file.is_file() and file.suffix != ".ipynb")
    files = [notebook, *(file for file in inputs if file.name in source)]
    for file in files:
        shutil.copy(file, folder)
    links = ", ".join(f'<a href="{file.name}" download>{file.name}</a>' for file in files)
    line = f'<p class="downloads">To run it, put in one folder: {links}.</p>'
    return page if line in page else page.replace("</h1>", f"</h1>{line}", 1)


def name_sections(site: Path) -> None:
    """Quarto leaves the sections of a page with no front matter unnamed in the search index."""
    entries = json.loads((index := site / "search.json").read_text(encoding="utf-8"))
    for entry in entries:
        file, _, anchor = entry["href"].partition("#")
        if anchor and not entry["section"]:
            page = (site / file).read_text(encoding="utf-8")
            heading = re.search(rf'<h2[^>]*data-anchor-id="{re.escape(anchor)}"[^>]*>(.*?)</h2>', page, re.DOTALL)
            entry["section"] = html.unescape(re.sub(r"<[^>]*>", "", heading[1])) if heading else ""
    index.write_text(json.dumps(entries), encoding="utf-8")


def finish(site: Path) -> None:
    shutil.copy(Path(__file__).with_name("search.js"), site / "site_libs")
    name_sections(site)
    for path in site.rglob("*.html"):
        page = searching(offline(titled(path.read_text(encoding="utf-8"))))
        if (notebook := (ROOT / path.relative_to(site)).with_suffix(".ipynb")).exists():
            page = with_downloads(page, notebook, path.parent)
        path.write_text(page, encoding="utf-8")


if __name__ == "__main__":
    finish(Path(sys.argv[1] if sys.argv[1:] else os.environ["QUARTO_PROJECT_OUTPUT_DIR"]))
