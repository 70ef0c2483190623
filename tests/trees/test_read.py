"""The read method and its readers, against one whole `transformers` pass for each cut."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import plain
import plain_cuts
import pytest
import tiny
import torch
from explained import assert_explained

import mindcraft_tl as mc
from mindcraft_tl.base.pairs import PromptPair
from mindcraft_tl.heads.scores import CopyingScores
from mindcraft_tl.model.read import ask
from mindcraft_tl.model.setup import Setup
from mindcraft_tl.trees.readers import find_readers

pytestmark = pytest.mark.model
FILES = Path(__file__).parents[1] / "files"
TEXT = "The old hen saw a hen, and she"
PAIRS = ["old/very young", "hen/ox", "hen/goose[1]"]
SAME = ("blocks.0.hook_resid_pre", lambda x, hook: x)


def ids(model, answers):
    sides = answers and [[each] if isinstance(each, str) else getattr(each, "foil", each) for each in answers]
    return sides and [[model.tokenizer(one, add_special_tokens=False).input_ids for one in side] for side in sides]


def hidden(model, tree, index):
    """A token is a byte, and a word takes the space before it. BOS and the template come first."""
    swap, found = tree.swaps[index], []
    start = 1 + tree.run.chat if tree.run.prepend_bos else 0
    for text, word in ((TEXT, swap.word), (swap.apply(TEXT), swap.replacement)):
        spans = [match.span() for match in re.finditer(f" {word}", text)]
        spans = spans if swap.occurrence is None else spans[-1:]
        found.append([start + at for span in spans for at in range(*span)])
    return found


def assert_exact(model, hf, answers=None, **options):
    tree = mc.concept_tree(model, TEXT, PAIRS, "read", answers=answers, **options)
    for index, pair in enumerate(PAIRS):
        prompts = tree.tokens[0], tree.tokens[1 + index]
        expected = np.array(plain_cuts.distances(hf, *prompts, hidden(model, tree, index), ids(model, answers)))
        np.testing.assert_allclose(tree.distances[index], expected, atol=1e-4, rtol=1e-3)
        assert tree.effects[pair] == pytest.approx(expected[-1], abs=1e-4)
        first = [plain.first_below(-expected / expected[-1], -level) for level in (0.25, 0.5, 0.75)]
        assert (tree.spans[pair], tree.branch_layers[pair]) == ((first[0], first[2]), first[1])
    return tree


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"answers": ("x", "y")},
        {"answers": ([" ran", "!"], mc.Foil(["y", "zz"]))},
        {"chat": True},
        {"prepend_bos": False, "fwd_hooks": [SAME]},
    ],
)
def test_distances_against_whole_passes(model, tiny_folder, options):
    assert_exact(model, tiny.plain_model(tiny_folder("llama")), **options)


@pytest.mark.parametrize("name", ["gpt2", "mistral-window"])
def test_learned_positions_and_a_sliding_window(load_tiny, tiny_folder, name):
    model, hf = load_tiny(name), tiny.plain_model(tiny_folder(name))
    tree = mc.concept_tree(model, TEXT, PAIRS, "read", prepend_bos=True)
    for index, other in enumerate(tree.tokens[1:]):
        expected = plain_cuts.distances(hf, tree.tokens[0], other, hidden(model, tree, index))
        np.testing.assert_allclose(tree.distances[index], expected, atol=1e-4, rtol=1e-3)


def test_a_hook_that_changes_the_model(model, tiny_folder):
    hf = tiny.plain_model(tiny_folder("llama"))
    hf.model.layers[1].mlp.register_forward_hook(lambda module, args, out: out * 3)
    assert_exact(model, hf, fwd_hooks=[("blocks.1.hook_mlp_out", lambda out, hook: out * 3)])


@pytest.fixture(scope="module")
def llama(tiny_folder):
    return mc.load(tiny_folder("llama"), device="cpu")


@pytest.fixture(scope="module")
def read(llama):
    return mc.concept_tree(llama, TEXT, PAIRS, "read", answers={"hen/ox": ("x", "y")})


def test_it_is_rescored_saved_and_written_up(read, tmp_path):
    read.save(tmp_path / "tree.mctree")
    opened = mc.ConceptTree.load(tmp_path / "tree.mctree")
    assert opened.distances.equal(read.distances) and opened.to_dict() == read.to_dict()
    assert json.loads(json.dumps(read.to_dict()))["distances"]["hen/ox"] == read.distances[1].tolist()
    shares = read.distances / read.distances[:, -1:]
    assert [*opened.rescore(tau=0.1).branch_layers.values()] == [plain.first_below(-row, -0.9) for row in shares]
    with pytest.raises(ValueError, match="has been read, which is not what the method 'causal' needs"):
        opened.rescore(method="causal")
    said = opened.rescore(tau=0.3).methods().paragraph
    assert "cutting attention" in said and "above 0.7 of" in said and "1 pair with answers" in said
    assert "reads the swapped word" in opened.summary() and "not that the model uses" not in opened.summary()
    assert "share of the effect that has been read" in opened.report(tmp_path / "tree.html").read_text()
    assert opened.plot_distances().axes[0].lines[1].get_ydata() == pytest.approx(read.distances[1].tolist())
    assert_explained(opened)


def test_only_a_read_tree_has_distances(llama):
    with pytest.raises(ValueError, match="method='read'"):
        _ = mc.concept_tree(llama, TEXT, PAIRS, "causal").distances


def test_a_word_that_ends_the_prompt(llama, monkeypatch):
    with pytest.raises(ValueError, match="'she' ends the prompt, so no later token reads it. Add a few words"):
        mc.concept_tree(llama, TEXT, [*PAIRS, "she/he"], "read")
    assert mc.concept_tree(llama, TEXT, "she/he", "read", chat=True).branch_layers["she/he"] is not None
    suggested = [mc.Swap("she", "he"), mc.Swap("old", "red")]
    monkeypatch.setattr("mindcraft_tl.trees.measure.suggest_pairs", lambda model, text: suggested)
    assert mc.concept_tree(llama, TEXT, method="read").pairs == ["old/red"]


@pytest.mark.parametrize("name", ["neox", "qwen2"])
def test_a_word_that_starts_the_prompt_gets_a_token_before_it(name, tiny_folder, tmp_path):
    model, text = mc.load(tiny_folder(name), device="cpu"), "hen and ox"
    model.cfg.default_prepend_bos, model.cfg.first_tokens = False, ()
    assert not mc.concept_tree(model, text, "and/or", "read").run.prepend_bos
    tree = mc.concept_tree(model, text, "hen/cow and/or", "read")
    assert tree.run.prepend_bos and tree.tokens[0][0] == 0 and "BOS <s>" in tree.notes[0]
    expected = plain_cuts.distances(tiny.plain_model(tiny_folder(name)), *tree.tokens[:2], [[1, 2, 3]] * 2)
    np.testing.assert_allclose(tree.distances[0], expected, atol=1e-4, rtol=1e-3)

    rows = [{"text": text, "word": "and", "replacement": "or"}, {"text": text, "word": "hen", "replacement": "cow"}]
    study = mc.study(model, rows, tmp_path / "study", method="read")
    torch.testing.assert_close(study.scores.flip(0), tree.scores, atol=1e-3, rtol=0)
    hierarchy = mc.concept_hierarchy(model, "{} and ox", ["hen", "cow"])
    torch.testing.assert_close(hierarchy.splits[0].curve, tree.distances[0], atol=1e-4, rtol=1e-3)
    assert study.run.prepend_bos and hierarchy.run.prepend_bos
    assert "first token" in mc.stability(model, tree, prefixes=[]).skipped["BOS"]
    assert mc.explore(model, mc.concept_tree(model, text, "hen/cow and/or"), method="read").tree.tokens == tree.tokens

    with pytest.raises(ValueError, match="'hen' is the prompt's first token.*prepend_bos=True"):
        mc.concept_tree(model, text, "hen/cow", "read", prepend_bos=False)
    assert "first token" in mc.study(model, rows, tmp_path / "bare", method="read", prepend_bos=False).skipped.reason[0]


def test_files_of_the_earlier_measure_say_so_and_are_not_measured_on(llama, tmp_path):
    tree = mc.ConceptTree.load(FILES / "tree-v3.mctree")
    tree.rescore(tau=0.2).save(tmp_path / "again.mctree")
    again = mc.ConceptTree.load(tmp_path / "again.mctree").rescore(tau=None)
    assert again.to_dict() == tree.to_dict() and "earlier measure" in again.notes[0] and "KL(p ‖ q)" in again.methods()
    today = mc.concept_tree(llama, tree.text, tree.swaps, "read")
    assert "earlier release" in mc.compare({"then": tree, "now": today}, allow_different_prompts=True).summary()
    with pytest.raises(ValueError, match="this release does not use. Build it again"):
        mc.verdicts(llama, replace(tree, provenance=today.provenance))

    folder = shutil.copytree(FILES / "study-v3-read", tmp_path / "study")
    study = mc.Study.load(folder)
    assert study.scores[1].tolist() == pytest.approx([-0.09117, 0.25256, -0.03064, 0], abs=1e-5)
    assert study.method == "read" and "earlier measure" in study.rescore(tau=0.3).notes[0]
    with pytest.raises(ValueError, match="cannot go on.*new folder"):
        mc.study(llama, study.to_frame()[["text", "word", "replacement"]], folder, method="read")
    assert not mc.Study.load(FILES / "study-v3").scoring.earlier  # its rows have answers


def test_version_4_of_a_tree_and_of_a_study_opens():
    tree, study = mc.ConceptTree.load(FILES / "tree-v4.mctree"), mc.Study.load(FILES / "study-v4")
    assert tree.effects["hen/ox"] == pytest.approx(0.23873, abs=1e-4) and not (
        tree.scoring.earlier or study.scoring.earlier
    )
    torch.testing.assert_close(study.scores, tree.scores)


def test_a_study_keeps_what_the_tree_says(llama, tmp_path):
    rows = pd.DataFrame({"text": TEXT, "word": ["old", "hen", "she"], "replacement": ["very young", "ox", "he"]})
    study = mc.study(llama, rows, tmp_path, method="read")
    torch.testing.assert_close(study.scores, mc.concept_tree(llama, TEXT, PAIRS[:2], "read").scores, atol=1e-3, rtol=0)
    assert "ends the prompt" in study.skipped["reason"][0]


def test_the_repeated_name_is_read_in_the_published_blocks_by_the_published_heads(gpt2):
    text = "When John and Mary went to the store, John gave a drink to"
    tree = mc.concept_tree(gpt2, text, "John/Mary[1]", "read", answers=(" Mary", " John"))
    assert tree.branch_layers["John/Mary[1]"] in (7, 8)
    heads = tree.readers(gpt2, "John/Mary[1]").heads
    assert len(heads) >= 2 and set(heads) <= {(7, 3), (7, 9), (8, 6), (8, 10)}  # Wang et al.'s S-inhibition heads


@pytest.mark.parametrize("answers", [None, ("x", "y")])
def test_readers_against_whole_passes(model, tiny_folder, answers):
    tree, hf = mc.concept_tree(model, TEXT, PAIRS, "read", answers=answers), tiny.plain_model(tiny_folder("llama"))

    def distance(blocks, head=None):
        return plain_cuts.distance(hf, *tree.tokens[:3:2], hidden(model, tree, 1), blocks, ids(model, answers), head)

    expected = [[1 - distance([layer], head) / distance([]) for head in range(4)] for layer in (0, 2)]
    np.testing.assert_allclose(tree.readers(model, "hen/ox", layers=[2, 0]).shares, expected, atol=1e-3)


def test_several_pairs_are_averaged_in_nats(llama, read):
    setup = Setup(llama)
    pairs = ask(setup, [PromptPair.swapped(TEXT, swap) for swap in read.swaps[:2]])
    first, second, both = (find_readers(setup, some, 0, "them") for some in (pairs[:1], pairs[1:], pairs))
    nats = first.shares * first.effect + second.shares * second.effect
    torch.testing.assert_close(both.shares, nats / (first.effect + second.effect))
    assert "mean over 2 pairs" in both.notes[1]
    assert read.summary(both) == read.summary() and not both.code()  # they are not the readers of its branches


def test_readers_are_told_apart_by_their_kind(llama, read, tmp_path):
    concept, token = torch.zeros(2, 4, 4)
    concept[1, 2] = token[1, 0] = 1
    found = read.readers(llama, 0, CopyingScores("logprob", None, {"token": token, "concept": concept}), layers=1)
    found = replace(found, lost=torch.tensor([[[0.2, 0.1, 0.5, -0.3]]]) * found.effect)
    assert found.heads == [(1, 2), (1, 0), (1, 1)]
    assert list(found.to_frame()["kind"]) == ["concept", "token", "neither", "neither"]
    for said in ("1.2 (50%), 1.0 (20%) and 1.1 (10%)", "1.2 is a concept head", "1.0 is a token", "grows without 1.3"):
        assert said in found.summary() and said in read.summary(found)
    assert [text.get_text() for text in found.plot().axes[0].texts] == [".20 T", ".10", ".50 C", "−.30"]
    assert "No single head of layer 1" in replace(found, lost=found.lost / 100).summary()
    assert "tree.readers(model, &#39;old/very young&#39;, layers=[1])" in read.report(tmp_path / "a", found).read_text()
    assert_explained(found)


def test_what_readers_refuse(llama, read, tiny_folder):
    other_shape = CopyingScores("logprob", None, {"token": torch.zeros(2, 2)})
    for tree, model, options, message in [
        (mc.concept_tree(llama, TEXT, PAIRS, "causal"), llama, {}, "method='read'"),
        (read, mc.load(tiny_folder("qwen2"), device="cpu"), {}, "build the tree again"),
        (read, llama, {"scores": other_shape}, "another shape"),
        (read, llama, {"layers": [4]}, "from 0 to 3"),
        (read, llama, {"layers": []}, "empty"),
    ]:
        with pytest.raises(ValueError, match=f"(?i){message}"):
            tree.readers(model, "hen/ox", **options)
