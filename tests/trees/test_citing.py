"""The methods paragraph says what was run, and cites what was used."""

import re
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import pytest
from typesetting import typeset

import mindcraft_tl as mc

TEXT, PAIRS = "a red kite flew", "red/old kite/bus"
MINDCRAFT, PATCHING, LENS, LIBRARY = "tian2025", "vig2020", "feucht2025", "nanda2022"


@pytest.fixture(scope="module")
def llama(tiny_folder):
    return mc.load(tiny_folder("llama"))


def cited(methods):
    return re.findall(r"^@\w+\{([a-z]+\d+)", methods.bibtex, re.MULTILINE)


def encode(activations, layer):
    return activations.relu()


def test_the_paragraph_has_the_model_settings_and_versions(llama):
    tree = mc.concept_tree(llama, TEXT, PAIRS, k=7, tau=0.85, prepend_bos=True)
    source = replace(tree.provenance, model="org/net_1", revision="ab12" * 10, adapter="me/lora", quantisation="nf4")
    said = replace(tree, provenance=source).methods()
    for part in (
        f"4 layers of org/net_1 (revision {'ab12' * 10}, float32, quantised by nf4) with the adapter me/lora",
        *("2 counterfactuals", "k = 7 ", "τ = 0.85,", "the BOS token <s>", "Concept Path"),
        *(f"TransformerLens {version('transformer_lens')}", f"PyTorch {version('torch')}", "mindcraft_tl"),
    ):
        assert part in said.paragraph
    assert not re.search("hooks|chat|original method|None", said) and cited(said) == [MINDCRAFT, LIBRARY]
    assert str(said) == f"{said.paragraph}\n\n{said.bibtex}"


def test_how_the_prompts_were_run(llama):
    hooks = [("blocks.1.hook_resid_post", lambda value, hook: value * 2)]
    said = mc.concept_tree(llama, TEXT, PAIRS, prepend_bos=False, fwd_hooks=hooks).methods()
    assert "No BOS token" in said and "hooks were active at blocks.1." in said
    said = mc.concept_tree(llama, [{"role": "user", "content": TEXT}], PAIRS).methods()
    assert "one conversation" in said and "chat template" in said


def test_each_method_is_described_and_only_what_it_uses_is_cited(llama):
    def said(method, **options):
        return mc.concept_tree(llama, TEXT, PAIRS, method=method, **options).methods()

    raw, stable = said("raw"), said("stable")
    assert "singular" not in raw and "not that of the original" in raw and "k =" not in raw + stable
    assert "singular" in stable and "whole paths" in stable
    own = said(mc.Method("own", site="hook_mlp_out", at="word", basis=encode, k=5))
    assert re.search(r"hook_mlp_out at the last token of the swapped word.*encode\(\).*k = 5", own)
    assert cited(own) == [MINDCRAFT, LIBRARY]
    lens = said(mc.Method("lens", "hook_resid_post", basis=mc.lens(llama, [(1, 0), (2, 3)]).low_rank(3)))
    assert "2 attention heads, cut to rank 3" in lens and cited(lens) == [MINDCRAFT, LENS, LIBRARY]
    causal = said("causal", tau=0.3)
    assert "above 0.7;" in causal and "q − p" in causal and "log P" not in causal and PATCHING in cited(causal)
    assert "in the 1 pair with answers" in said("causal", answers={"red/old": (" a", " b")})


def test_a_stored_tree_describes_the_run_that_made_it():
    tree = mc.ConceptTree.load(Path(__file__).parents[1] / "files/tree-v1.mctree")
    said = tree.methods()
    assert tree.provenance.versions["torch"] in said and "None" not in said and "EOS" not in said


def test_a_flow(llama):
    one = mc.concept_flow(llama, TEXT, "red/old", answers=(" a", " b")).methods()
    assert "log P(b)" in one and "MLP" not in one and "bootstrap" not in one
    assert cited(one) == [PATCHING, "meng2022", LIBRARY]
    texts = [TEXT, "my red hat"], ["a big kite flew", "my big hat"]
    mean = mc.concept_flow(llama, *texts, components=True, rows="roles").methods()
    assert all(part in mean for part in ("q − p", "head and MLP", "over 2 pairs", "by their role"))


def test_a_study(llama, tmp_path):
    rows = [
        {"text": f"{n // 2} red kites.", "word": "red", "replacement": "ab"[n % 2], "group": n % 3} for n in range(9)
    ]
    study = mc.study(llama, [*rows, rows[0] | {"word": "blue"}], tmp_path, method="stable")
    said = study.methods()
    for part in ("of 9 pairs", "1 unusable row", "The 3 groups", "Bonferroni", "as 5 clusters", "τ = 0.993"):
        assert part in said
    assert "groups" not in study.methods(None) and "τ = 0.99," in study.rescore(method="raw").methods()
    assert "selected from 9" in study.select(lambda frame: frame.group == "0").methods()


def test_it_compiles_with_every_citation_resolved(llama, tmp_path):
    lens = mc.Method("$_%", "hook_resid_post", basis=mc.lens(llama, [(1, 0)]))
    said = [mc.concept_tree(llama, TEXT, PAIRS, method=method).methods() for method in ("paper", "causal", lens)]
    entries = {entry for each in said for entry in each.bibtex.split("\n\n")}
    log = typeset(tmp_path, "\n\n".join(each.to_latex() for each in said), "\n".join(entries))
    assert "undefined" not in log and "Warning" not in (tmp_path / "paper.blg").read_text()
    assert (tmp_path / "paper.bbl").read_text().count(r"\bibitem") == len(entries)
    assert r"Concept Tree~\citep{tian2025mindcraft}" in said[0].to_latex(cite="citep")
