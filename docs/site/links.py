"""Fails if a link in the built site leads nowhere or to a raw notebook, or a page loads from another host.

python docs/site/links.py _site
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote, urlsplit

from bs4 import BeautifulSoup


def broken_links(site: Path) -> Iterator[str]:
    pages = {path.resolve(): BeautifulSoup(path.read_bytes(), "html.parser") for path in site.rglob("*.html")}
    if not pages:
        yield f"{site} has no pages"
    anchors = {path: {tag["id"] for tag in page.select("[id]")} for path, page in pages.items()}
    for path, page in pages.items():
        for tag in page.select("a[href], img[src]"):
            link = urlsplit(str(tag.get("href") or tag.get("src") or ""))
            if link.scheme or link.netloc:
                continue
            target = (path.parent / unquote(link.path)).resolve() if link.path else path
            if not target.exists() or (link.fragment and unquote(link.fragment) not in anchors.get(target, ())):
                yield f"{path.relative_to(site.resolve())}: {link.geturl()}"


def raw_notebooks(site: Path) -> Iterator[str]:
    """A browser shows a notebook that is not a page of the site as JSON. Only a download may lead to one."""
    for path in site.rglob("*.html"):
        for tag in BeautifulSoup(path.read_bytes(), "html.parser").select("a[href]:not([download])"):
            link = urlsplit(str(tag["href"]))
            if link.path.endswith(".ipynb") and not link.netloc:
                yield f"{path.relative_to(site)}: {link.geturl()}"


def outside_requests(site: Path) -> Iterator[str]:
    loading = re.compile(
        r"""(?:<(?:script|img|iframe|link)\b[^>]*\b(?:src|href)=|@import ?|url\()["']?(https?://[^"') ]+)"""
    )
    for path in (*site.rglob("*.html"), *site.rglob("*.css")):
        yield from (f"{path.relative_to(site)}: {url}" for url in loading.findall(path.read_text(encoding="utf-8")))


if __name__ == "__main__":
    site = Path(sys.argv[1])
    faults = [f"Broken link in {each}" for each in broken_links(site)]
    faults += [f"Link to a raw notebook in {each}" for each in raw_notebooks(site)]
    faults += [f"Outside request in {each}" for each in outside_requests(site)]
    sys.exit("\n".join(faults) or None)
