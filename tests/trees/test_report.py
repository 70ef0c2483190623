"""The summary and the report as text. test_report_browser.py opens the report."""

import html
import re
from dataclasses import replace
from itertools import product
from types import SimpleNamespace

import pandas as pd
import pytest
import torch

import mindcraft_tl as mc
from mindcraft_tl.evidence.causal import CausalCheck
from mindcraft_tl.evidence.controls import Controls
from mindcraft_tl.trees.summary import summarise
from mindcraft_tl.trees.traces import Trace


def with_scores(tree, curves, distances):
    """`tree` with two-component paths at just the angles that give `curves`, swapped `distances` from the end."""
    angles = torch.tensor([[1.0] * len(curves[0]), *curves]).acos()
    paths = torch.stack([angles.cos(), angles.sin()], dim=-1)
    tokens = ((0,) * 20, *((1,) + (0,) * distance for distance in distances))
    rows = torch.tensor([[0, 1 + pair] for pair in range(len(curves))])
    changes = {
        "places": ((-1, -1),) * len(curves),
        "answers": (None,) * len(curves),
        "trace": Trace(rows, paths[:, :, None]),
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


@pytest.fixture(scope="module")
def checked(llama):
    """Verdicts on a tree whose first pair has the tree's own asterisk, under changes that the tests then set."""
    tree = mc.concept_tree(llama, "a red kite flew up", "red/old kite/bus flew/ran", method="raw")
    tree = with_scores(tree, [[1, 0.899, 0.5, 0.5], [1, 0.5, 0.5, 0.5], [1, 1, 1, 0.5]], [3, 2, 1])
    assert list(tree.fragile.values()) == [True, False, False]
    real = mc.verdicts(llama, mc.concept_tree(llama, tree.text, tree.swaps, method="raw"), n=0)

    def under(*others):
        layers = {"as built": [1, 1, 3]} | {f"prefix “{n}”": list(each) for n, each in enumerate(others)}
        variants = replace(real.stability.variants, layers=layers, n_layers=dict.fromkeys(layers, 4))
        return replace(real, tree=tree, stability=replace(real.stability, tree=tree, variants=variants))

    return under


def marks(page):
    rows = re.findall(r'class="mc-branch".*?data-pair="(.*?)".*?class="mc-words">(.*?)</a>', page, re.DOTALL)
    return {pair: " ".join(html.unescape(re.sub("<.*?>", "", words)).split()) for pair, words in rows}


def test_a_report_with_no_evidence_says_that_it_is_unchecked(checked, tmp_path):
    page = checked([1, 1, 3]).tree.report(tmp_path / "a.html").read_text()
    assert page.index("branches are unchecked") < page.index('class="mc-tree"') and "mc.verdicts(model, tree)" in page
    assert ["*" in words for words in marks(page).values()] == [True, False, False]


def test_no_mark_contradicts_the_evidence(checked, tmp_path):
    verdicts = checked([2, 3, 3])
    page = verdicts.tree.report(tmp_path / "a.html", verdicts).read_text()
    first, second, third = marks(page).values()
    assert "firm" in first and "*" not in first + third and second.endswith(f"* {verdicts.verdicts['kite/bus']}, 1–3")
    assert not re.search("is fragile for|fragile: the layer|>fragile</th>", page)
    assert "unchecked" not in page and "have no verdicts" not in page
    assert "The branch is firm for “red/old” and “flew/ran”. It is not firm for “kite/bus”." in page

    page = verdicts.tree.report(tmp_path / "a.html", verdicts.stability).read_text()
    assert [words.partition(" * ")[2] for words in marks(page).values()] == ["moves 1–2", "moves 1–3", ""]
    assert "the layer stays for “flew/ran”. It moves for “red/old” (1–2) and “kite/bus” (1–3)." in page

    page = verdicts.tree.report(tmp_path / "a.html", [verdicts, checked([1, 1, None]).stability]).read_text()
    assert marks(page)["flew/ran"].endswith("* firm; but 3–never under other changes")
    assert page.count("move “flew/ran” by more than one layer") == 2


def test_the_summary_reads_controls_and_patching(llama, checked):
    tree = checked([1, 1, 3]).tree
    others = [dict(zip("abc", layers, strict=True)) for layers in ([2, 3, None], [1, 1, 2], [0, 0, 0])]
    controls = Controls(tree, dict(zip(tree.pairs, others, strict=True)), {}, 0)
    carried = torch.tensor([[0, 0.1, 1, 1], [0, 0.6, 1, 1], [float("nan")] * 4])
    said = summarise(tree, [controls, CausalCheck(tree, torch.ones(3), carried)])
    assert "branch later than “red/old”. For “kite/bus” and “flew/ran” some control words" in said
    assert "For “kite/bus” the last token carries at least half" in said and "not that the model uses" not in said
    assert "For “red/old” the last token carries less than half" in said


def test_every_ordering_is_listed(llama, tmp_path):
    tree = mc.concept_tree(llama, "a red kite", [("red", f"{n}") for n in range(8)], method="raw")
    stability = mc.stability(llama, tree, prefixes=[])
    layers = {"as built": [0, 0, 1, 1, 2, 2, 3, None], "other": [0, 1, 1, 1, 2, 2, 3, None]}
    stability = replace(stability, variants=replace(stability.variants, layers=layers))
    page, listed = tree.report(tmp_path / "a.html", stability).read_text(), []
    for earlier, later in re.findall("<li>(.*?) before (.*?)</li>", page):
        listed += product(*(re.findall(r"red/\d", side) for side in (earlier, later)))
    assert sorted(listed) == sorted(stability.orderings) and len(listed) == 23


def test_a_study_with_no_usable_row_reports_why(llama, tmp_path):
    rows = [{"text": "a red kite.", "word": word, "replacement": "old"} for word in ("red", "<b>")]
    page = mc.study(llama, rows, tmp_path / "a").select([False]).report(tmp_path / "a.html").read_text()
    assert "No pair has been measured" in page and "&lt;b&gt;" in page.partition("Unusable rows")[2]
