"""The summary and the report as text. test_report_browser.py opens the report."""

import html
import re
from dataclasses import replace
from types import SimpleNamespace

import pandas as pd
import pytest
import torch
from markupsafe import Markup

import mindcraft_tl as mc
from mindcraft_tl.trees.branches import Check, Doubt, Marks, call_code, listed
from mindcraft_tl.trees.measurement import Activations


def with_scores(tree, curves, distances):
    """`tree` with two-component paths at just the angles that give `curves`, swapped `distances` from the end."""
    angles = torch.tensor([[1.0] * len(curves[0]), *curves]).acos()
    paths = torch.stack([angles.cos(), angles.sin()], dim=-1)
    tokens = ((0,) * 20, *((1,) + (0,) * distance for distance in distances))
    rows = torch.tensor([[0, 1 + pair] for pair in range(len(curves))])
    changes = {
        "places": ((-1, -1),) * len(curves),
        "answers": (None,) * len(curves),
        "measurement": Activations(rows, paths[:, :, None]),
    }
    return replace(tree.rescore(method="raw", tau=0.9), swaps=tree.swaps[: len(curves)], tokens=tokens, **changes)


def test_the_summary_states_the_branches_and_each_caveat_that_applies(tree):
    curves = [[0.5, 0.5, 0.5, 0.5], [1, 0.5, 0.95, 1], [1, 1, 0.899, 0.5], [1, 1, 1, 0.5], [1, 1, 1, 1]]
    assert with_scores(tree, curves, distances=[0, 2, 9, 5, 3]).summary().split(". ") == [
        "openai-community/gpt2 separates 4 of 5 pairs within its 4 layers (method raw, τ = 0.9)",
        "The first branch is at layer 0, for “cook/thief”, and the last at layer 3, for “Monday/Friday”",
        "A difference at layer l was written by the blocks before l",
        "The score never falls below τ for “$5/$500”, which does not prove that the model ignores it",
        "For “cook/thief” the prompts end in different tokens, so they differ trivially from layer 0",
        "The result is fragile for “soup/beer”: it moves under a small change of τ",
        "For “cold/hot” the score is no longer below τ one layer after the branch",
        # The ranks differ by 0, 0, 1 and 1: 1 - 6 * 2 / (4 * 15).
        "Swaps nearer the end of the text branch earlier (Spearman 0.80 over 4 pairs), so the order may reflect "
        "position rather than meaning",
        "A branch shows where the prompts look different, not that the model uses the difference.",
    ]


@pytest.mark.filterwarnings("error")
def test_the_summary_claims_nothing_that_the_numbers_do_not(tree):
    nothing = with_scores(tree, [[1, 1]], [3]).summary()
    assert "0 of 1 pair " in nothing and "branch" not in nothing
    together = with_scores(tree, [[1, 0.5]] * 6, [1, 2, 3, 4, 5, 6]).summary()
    assert "The only branch is at layer 1" in together and "and 2 more" in together
    assert not re.search("Spearman|fragile|never|different tokens|no longer", together)


def test_evidence_goes_in_with_its_figure_and_its_numbers(tree, tmp_path):
    frame = pd.DataFrame({"<b>": [1 / 3, None]}, index=pd.Index(["</td>", "b"], name="pair"))
    tree.save(tmp_path / "saved")
    result = SimpleNamespace(tree=mc.ConceptTree.load(tmp_path / "saved"), plot=tree.plot, to_frame=lambda: frame)
    page = tree.report(tmp_path / "a.html", evidence=[result]).read_text()
    assert ">&lt;b&gt;</th>" in page and ">&lt;/td&gt;</td>" in page and ">0.333</td>" in page
    assert page.count("<img") == 2 and "have no verdicts" in page and "A dash under &lt;b&gt;: no value." in page


def test_what_is_refused_leaves_the_file_alone(tree, tmp_path):
    target = tmp_path / "a.html"
    target.write_text("before")
    other = SimpleNamespace(tree=tree.rescore(k=9), plot=tree.plot, to_frame=tree.to_frame)
    for evidence, kind, message in [
        ([other], ValueError, "about another tree"),
        ([tree.rescore(k=9)], TypeError, "not ConceptTree"),
        (["stability"], TypeError, "not str"),
    ]:
        with pytest.raises(kind, match=message):
            tree.report(target, evidence=evidence)
    with pytest.raises(ValueError, match="folder does not exist"):
        tree.report(tmp_path / "no" / "a.html")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["before"]


def test_a_large_tree_says_what_it_leaves_out(tiny_folder, tmp_path):
    tree = mc.concept_tree(mc.load(tiny_folder("llama")), "a red kite", [("red", f"{n}") for n in range(101)])
    page = tree.report(tmp_path / "a.html").read_text()
    assert "the first 100 of 101 pairs" in page and ">red/100</td>" in page and str(tiny_folder("llama")) not in page


@pytest.fixture(scope="module")
def llama(tiny_folder):
    return mc.load(tiny_folder("llama"))


def marks(page):
    rows = re.findall(r'class="mc-branch".*?data-pair="(.*?)".*?class="mc-words">(.*?)</a>', page, re.DOTALL)
    return {pair: " ".join(html.unescape(re.sub("<.*?>", "", words)).split()) for pair, words in rows}


@pytest.fixture(scope="module")
def edgy(llama):
    """Its first pair has the tree's own asterisk."""
    tree = mc.concept_tree(llama, "a red kite flew up", "red/old kite/bus flew/ran", method="raw")
    return with_scores(tree, [[1, 0.899, 0.5, 0.5], [1, 0.5, 0.5, 0.5], [1, 1, 1, 0.5]], [3, 2, 1])


def test_a_report_with_no_evidence_says_that_it_is_unchecked(edgy, tmp_path):
    page = edgy.report(tmp_path / "a.html").read_text()
    assert page.index("branches are unchecked") < page.index('class="mc-tree"') and "mc.verdicts(model, tree)" in page
    assert ["*" in words for words in marks(page).values()] == [True, False, False]


class Hunch(Check):
    """A check that the package has never heard of."""

    settles = frozenset({Doubt.FRAGILE})
    notes, columns, to_frame, plot = [], {}, None, None

    def __init__(self, tree, judges):
        self.tree, self.judges, self.to_frame, self.plot = tree, judges, tree.to_frame, tree.plot

    def sentences(self, checks):
        return [f"One of {len(checks)} hunches favours {listed(self.tree, self.tree.pairs[:1])}."]

    def marks(self, checks):
        verdicts = dict.fromkeys(self.tree.pairs, ("likely", "It <feels> so.")) if self.judges else {}
        labels = ["", f"judges: {self.judges}", ""]
        return Marks([(1, 1), (1, 3), (3, None)], ["", "!", ""], labels, ["! a hunch"], "All is well.", verdicts)

    def sections(self, checks, said):
        return [Markup("<h3>Hunch</h3>")]

    def code(self):
        return call_code("hunch", self.tree, judges=self.judges)


def test_any_check_marks_the_tree_and_settles_its_doubts(edgy, tmp_path):
    page = edgy.report(tmp_path / "a.html", [Hunch(edgy, False), Hunch(edgy, True)]).read_text()
    assert list(marks(page).values()) == ["layer 1 red/old", "layer 1 kite/bus ! judges: True", "layer 3 flew/ran"]
    assert page.count("One of 2 hunches favours “red/old”.") == 1 and page.count("<h3>Hunch</h3>") == 2
    assert '"verdicts">All is well.' in page and "Likely. It &lt;feels&gt; so." in page and "! a hunch" in page
    assert not re.search("is fragile for|fragile: the layer|>fragile</th>|unchecked|have no verdicts", page)
    assert "not that the model uses" in page and "mc.hunch(model, tree, judges=True)," in page


def test_two_pairs_never_get_one_name(llama):
    start, end = "a very long phrase that goes on and on " * 2, " and then goes on for as long again" * 2
    tree = mc.concept_tree(llama, "a red kite", [("red", f"{start}{word}{end}") for word in ("cat", "dog")], "raw")
    said = with_scores(tree, [[1, 0.5, 0.5], [1, 1, 0.5]], [2, 2]).summary()
    first, last = re.findall("“(.*?)”", said)
    assert "cat" in first and "dog" in last and max(len(first), len(last)) <= 44


@pytest.mark.parametrize("method", ["stable", "read"])
def test_the_code_of_a_report_runs_by_itself(gpt2, method, tmp_path, monkeypatch, capsys):
    answers = {"cold/hot": (" ate", mc.Foil([" left", " ran"]))} if method == "read" else None
    tree = mc.concept_tree(gpt2, 'The "soup" was cold, so she', "cold/hot soup/tea", method, answers=answers)
    page = tree.report(tmp_path / "a.html").read_text()
    loaded, names = [], {}
    monkeypatch.setattr(mc, "load", lambda name, **options: loaded.append((name, options)) or gpt2)
    exec(html.unescape(re.search('<pre id="code">(.*?)</pre>', page, re.DOTALL)[1]), names)
    assert loaded == [("openai-community/gpt2", {"revision": tree.provenance.revision})]
    assert names["tree"].to_dict() == tree.to_dict() and capsys.readouterr().out == f"{tree.summary()}\n"


def test_the_code_of_a_report_repeats_its_checks(llama, tmp_path, monkeypatch, capsys):
    hooks = {"fwd_hooks": [("blocks.1.hook_mlp_out", lambda out, hook: out * 2)]}
    tree = mc.concept_tree(llama, "a red kite flew", "red/old", "read", **hooks)
    evidence = [
        mc.verdicts(llama, tree, n=1, prefixes=["So. "], **hooks),
        mc.controls(llama, tree, replacements={"red/old": ["big", "wet"]}, **hooks),
        tree.readers(llama, "red/old", layers=1, **hooks),
    ]
    page = tree.report(tmp_path / "a.html", evidence).read_text()
    monkeypatch.setattr(mc, "load", lambda name: llama)
    exec(html.unescape(re.search('<pre id="code">(.*?)</pre>', page, re.DOTALL)[1]), hooks)
    for again, first in zip(hooks["evidence"], evidence, strict=True):
        pd.testing.assert_frame_equal(again.to_frame(), first.to_frame())
    assert capsys.readouterr().out == f"{tree.summary(evidence)}\n" and "# fwd_hooks: your own" in page


def test_a_study_with_no_usable_row_reports_why(llama, tmp_path):
    rows = [{"text": "a red kite.", "word": word, "replacement": "old"} for word in ("red", "<b>")]
    page = mc.study(llama, rows, tmp_path / "a").select([False]).report(tmp_path / "a.html").read_text()
    assert "No pair has been measured" in page and "&lt;b&gt;" in page.partition("Unusable rows")[2]
