"""What checks say in a tree's summary and report, and the code that repeats them."""

import html
import re
from dataclasses import replace
from itertools import product

import pytest
import torch

import mindcraft_tl as mc
from mindcraft_tl.evidence.causal import CausalCheck
from mindcraft_tl.evidence.controls import Controls
from mindcraft_tl.trees.measurement import Activations


@pytest.fixture(scope="module")
def llama(tiny_folder):
    return mc.load(tiny_folder("llama"))


@pytest.fixture(scope="module")
def checked(llama):
    """Verdicts on a tree whose first pair has the tree's own asterisk, under changes that the tests then set."""
    real = mc.concept_tree(llama, "a red kite flew up", "red/old kite/bus flew/ran", method="raw", tau=0.9)
    angles = torch.tensor([[1.0] * 4, [1, 0.899, 0.5, 0.5], [1, 0.5, 0.5, 0.5], [1, 1, 1, 0.5]]).acos()
    values = torch.stack([angles.cos(), angles.sin()], dim=-1)[:, :, None]
    tree = replace(real, measurement=Activations(torch.tensor([[0, 1], [0, 2], [0, 3]]), values))
    assert list(tree.fragile.values()) == [True, False, False]
    found = mc.verdicts(llama, real, n=0)

    def under(*others):
        layers = {"as built": [1, 1, 3]} | {f"prefix “{n}”": list(each) for n, each in enumerate(others)}
        variants = replace(found.stability.variants, layers=layers, n_layers=dict.fromkeys(layers, 4))
        return replace(found, tree=tree, stability=replace(found.stability, tree=tree, variants=variants))

    return under


def marks(page):
    rows = re.findall(r'class="mc-branch".*?data-pair="(.*?)".*?class="mc-words">(.*?)</a>', page, re.DOTALL)
    return {pair: " ".join(html.unescape(re.sub("<.*?>", "", words)).split()) for pair, words in rows}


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

    page = verdicts.tree.report(tmp_path / "a.html", [checked([1, 1, None]).stability, verdicts]).read_text()
    assert marks(page)["flew/ran"].endswith("* firm; but 3–never under other changes")
    assert page.count("move “flew/ran” by more than one layer") == 2 and "the layer stays" not in page
    assert page.count("<h3>Stability</h3>") == 1


def test_the_caveat_on_a_firm_branch_says_what_it_means(checked):
    others = {"red/old": {"a": 1, "b": 2}, "kite/bus": {"a": 3, "b": None}, "flew/ran": {}}
    verdicts = replace(checked([1, 1, 3]), swap_layers=others)
    caveat = "For “red/old” the layer may come from where the word stands, not from what it means"
    assert caveat in verdicts.summary() and caveat in verdicts.tree.summary([verdicts])


def test_the_summary_reads_controls_and_patching(checked):
    tree = checked([1, 1, 3]).tree
    others = [dict(zip("abc", layers, strict=True)) for layers in ([2, 3, None], [1, 1, 2], [0, 0, 0])]
    controls = Controls(tree, dict(zip(tree.pairs, others, strict=True)), {}, 0)
    shares = torch.tensor([[0, 0.1, 1, 1, 1], [0, 0.6, 1, 1, 1], [float("nan")] * 5])
    said = tree.summary([controls, CausalCheck(tree, torch.ones(3), shares)])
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


def test_each_check_gives_the_code_that_made_it(llama):
    hooks = [("blocks.0.attn.hook_z", lambda z, hook: z / 2)]
    tree = mc.concept_tree(llama, "a red kite flew up", "red/old kite/bus flew/ran", fwd_hooks=hooks)
    stability = mc.stability(llama, tree, prefixes=iter(['"So"\n']), fwd_hooks=hooks)
    words = dict.fromkeys(tree.swaps, ("x", "y"))
    checks = [
        mc.verdicts(llama, tree, n=0, prefixes="Well. ", fwd_hooks=hooks),
        stability,
        stability.variants,
        mc.controls(llama, tree, n_bases=3, seed=4, replacements=words, fwd_hooks=hooks),
        mc.causal_check(llama, tree, fwd_hooks=hooks),
        mc.propagation(llama, tree, fwd_hooks=hooks),
        mc.additivity(llama, tree, ("red", "old"), "kite/bus", space="value", fwd_hooks=hooks),
        mc.highlight(llama, tree, emphasis=" {word}!", control=("p", "q"), fwd_hooks=hooks),
        mc.sweep(tree, k=range(2, 4), tau=[0.8]),
        mc.sharpness(tree),
        mc.embedding_distance(llama, tree, fwd_hooks=hooks),
        mc.probe_check(llama, [f"{n} {{}} up" for n in range(4)], "red/old", method="read", fwd_hooks=hooks),
    ]
    for check in checks:
        again = eval(check.code(), {"mc": mc, "model": llama, "tree": tree, "fwd_hooks": hooks})
        assert again.to_frame().equals(check.to_frame()) and again.notes == check.notes, check.code()


def test_a_relation_belongs_to_its_tree_only_if_that_was_given_alone(llama):
    tree = mc.concept_tree(llama, "a red kite flew up", "red/old kite/bus flew/ran")
    other = tree.rescore(k=3)
    with pytest.raises(ValueError, match="about another tree"):
        other.summary([mc.sharpness(tree)])
    assert other.summary([mc.sharpness([tree])]) == other.summary()
