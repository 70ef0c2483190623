"""Figures, files, exports and the report."""

import re
import subprocess
import sys
from dataclasses import replace
from itertools import combinations
from pathlib import Path

import pytest
from matplotlib import style
from matplotlib.figure import Figure
from pictures import assert_legible, by_gid
from planted_words import everyday, planted
from scipy.cluster.hierarchy import cophenet, is_monotonic, is_valid_linkage

import mindcraft_tl as mc
from mindcraft_tl.hierarchy.text import token_names

FILES = Path(__file__).parents[1] / "files"
AWKWARD = ["$x$", "<img src=x onerror=alert(1)>", "it's", "a,b", "(c)", "d:1", "e_f", "</script>"]


def written(figure):
    return sorted(text.get_text()[2:] for text in by_gid(figure, "word"))


def test_the_figure_shows_each_split_by_size_beside_the_blocks_that_read_it():
    hierarchy = everyday()
    figure = hierarchy.plot()
    texts = assert_legible(figure)
    assert written(figure) == list(hierarchy.words)
    numbers = {int(text.get_text()): text for text in by_gid(figure, "split")}
    for split, height in zip(hierarchy.splits, hierarchy.to_linkage()[::-1, 2], strict=True):
        (dot,), (row,) = by_gid(figure, f"layer-{split.number}"), by_gid(figure, f"shares-{split.number}")
        assert (
            numbers[split.number].get_position() == (height, dot.get_ydata()[0]) and dot.get_xdata()[0] == split.layer
        )
        assert row.get_array().ravel().cumsum().tolist() == pytest.approx(split.shares.tolist(), abs=1e-5)
        assert (dot.get_markerfacecolor() == "white") == split.weak
    for sign, tokens in zip("↑↓", token_names(hierarchy.splits[0]), strict=True):
        assert any(text.startswith(f"{sign} {tokens[0]}") for text in texts)
    colours = {(hierarchy.categories[text.get_text()[2:]], text.get_color()) for text in by_gid(figure, "word")}
    assert len(colours) == len({colour for _, colour in colours}) == len(set(hierarchy.categories.values()))


def test_200_words_fit_a_page():
    hierarchy = planted([f"word {number}" for number in range(200)])
    figure = hierarchy.plot()
    assert_legible(figure)
    assert written(figure) == list(hierarchy.words) and figure.get_figheight() < 11
    assert min(text.get_fontsize() for text in by_gid(figure, "word")) >= 7


def test_a_subtree_on_the_users_axes_in_the_dark():
    hierarchy = everyday()
    with style.context("dark_background"):
        figure = hierarchy.plot(ax=Figure(figsize=(3.4, 4)).subplots(), split=hierarchy.splits[1], caption=False)
        assert_legible(figure)
    assert written(figure) == sorted(sum(hierarchy.splits[1].sides, ()))


def test_noise_says_so_in_its_figure():
    figure = planted(AWKWARD, sizes=(0, 0, 0)).plot()
    assert any(text.startswith("No structure was found") for text in assert_legible(figure))
    assert not by_gid(figure, "tokens")


def test_a_tree_of_layers_stands_on_the_axis_of_layers():
    hierarchy = mc.ConceptHierarchy.load(FILES / "hierarchy-v1-paper.mchier")
    figure = hierarchy.plot()
    assert_legible(figure)
    places = {int(text.get_text()): text.get_position()[0] for text in by_gid(figure, "split")}
    assert places == {split.number: split.layer for split in hierarchy.splits}


def test_a_file_gives_the_same_hierarchy(tmp_path):
    old = mc.ConceptHierarchy.load(FILES / "hierarchy-v1.mchier")
    for hierarchy in (old, old.rescore(tau=1.5), everyday().rescore(tau=0.3)):
        hierarchy.save(tmp_path / "copy.mchier")
        assert mc.ConceptHierarchy.load(tmp_path / "copy.mchier").to_dict() == hierarchy.to_dict()
    replace(hierarchy, words=hierarchy.words[1:]).save(tmp_path / "odd.mchier")
    with pytest.raises(ValueError, match="does not fit its words"):
        mc.ConceptHierarchy.load(tmp_path / "odd.mchier")


def test_version_1_opens_with_its_numbers_and_names_its_measure(gpt2):
    hierarchy = mc.ConceptHierarchy.load(FILES / "hierarchy-v1.mchier")
    expected = [("cat, dog | elm, oak", 2, (2, 3)), ("elm | oak", 6, (2, 7))]
    assert [(split.name, split.layer, split.interval) for split in hierarchy.splits[:2]] == expected
    assert (hierarchy.tau, hierarchy.splits[0].size) == pytest.approx((0.250065, 1.192633))
    assert (hierarchy.between("cat", "oak").layer, hierarchy.between("cat", "oak").interval) == (3, (2, 3))
    assert hierarchy.to_newick() == "((cat:2,dog:2):8,(elm:6,oak:6):4):2;"
    assert hierarchy.rescore(tau=1).splits[0].layer > 2 and hierarchy.splits[0].tokens[0][:2] == (" a", " creature")
    assert "earlier measure" in hierarchy.notes[0] and "An earlier release" in hierarchy.summary()
    for call in (hierarchy.coarse_before_fine, lambda: hierarchy.readers(gpt2)):
        with pytest.raises(ValueError, match="earlier measure.*Build it again"):
            call()

    paper = mc.ConceptHierarchy.load(FILES / "hierarchy-v1-paper.mchier")
    assert paper.to_newick() == "(elm:3,emu:3,(cat:2,oak:2):1,(dog:2,spruce:2):1):1;"
    assert len(paper.contexts) < 4 and {split.interval for split in paper.splits} == {None}


def test_version_2_opens():
    root = mc.ConceptHierarchy.load(FILES / "hierarchy-v2.mchier").splits[0]
    assert (root.name, root.layer, root.depth) == ("elm, oak | cat, dog", 5, pytest.approx(5.297, abs=1e-3))


def newick_depths(text):
    """For each two leaves, how deep their last shared node lies."""
    stack, depths = [[]], {}
    for mark, quoted, plain, length in re.findall(r"([()])|'((?:[^']|'')*)'|([^(),:;']+)|:([\d.e+-]+)", text):
        if mark == "(":
            stack.append([])
        elif mark == ")":
            groups = stack.pop()
            depths |= {frozenset((a, b)): 0 for x, y in combinations(groups, 2) for a in x for b in y}
            stack[-1].append({word for group in groups for word in group})
        elif length:
            depths |= {two: depth + float(length) for two, depth in depths.items() if two <= stack[-1][-1]}
        else:
            stack[-1].append({plain or quoted.replace("''", "'")})
    return depths


def test_newick_and_scipy_get_the_same_tree():
    for hierarchy in (everyday(), planted(AWKWARD)):
        assert is_valid_linkage(joins := hierarchy.to_linkage()) and is_monotonic(joins)
        heights = dict(zip(map(frozenset, combinations(hierarchy.words, 2)), cophenet(joins), strict=True))
        expected = {two: joins[-1, 2] - height for two, height in heights.items()}
        assert newick_depths(hierarchy.to_newick()) == pytest.approx(expected, abs=1e-6)
    paper = mc.ConceptHierarchy.load(FILES / "hierarchy-v1-paper.mchier")
    assert (paper.n_layers - cophenet(paper.to_linkage())).tolist() == list(paper.split_layers.values())


def test_the_report_keeps_words_as_text(tmp_path):
    planted(AWKWARD).report(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "&lt;img src=x" in page and "<img src=x" not in page and "</script>" not in page
    assert "Coarse before fine" in page and "Ward&#39;s linkage" in page


def test_the_report_counts_the_splits_that_it_lists(tmp_path):
    everyday().report(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    listed = page.count('data-label="split"')
    assert set(re.findall(r"(?:the|its) (\d+) splits", page)) == {str(listed)}
    assert f"The first {page.count('<h4>Split ')} of the {listed} splits follow up close" in page


def test_only_the_pages_load_the_widget_library():
    code = "import sys, mindcraft_tl as mc; mc.concept_hierarchy; sys.exit('anywidget' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
