"""The causal method, against one whole `transformers` pass for each patch."""

import numpy as np
import pandas as pd
import plain
import plain_shares
import pytest
import tiny
import torch

import mindcraft_tl as mc
from mindcraft_tl.base.pairs import PromptPair
from mindcraft_tl.model.effect import measure_shares
from mindcraft_tl.model.fast import twin as layouts
from mindcraft_tl.model.read import ask
from mindcraft_tl.model.setup import Setup
from mindcraft_tl.model.trial import Patch

pytestmark = pytest.mark.model
TEXT, PAIRS = "The old pilot flew north, and she", ["old/very young", "north/south", "pilot/hen"]
SAME = ("blocks.0.hook_resid_pre", lambda x, hook: x)


def ids(model, answers):
    return answers and tuple(tuple(model.tokenizer(each, add_special_tokens=False).input_ids) for each in answers)


def assert_exact(model, folder, answers=None, **options):
    tree, hf = mc.concept_tree(model, TEXT, PAIRS, "causal", answers=answers, **options), tiny.plain_model(folder)
    for pair, other, scores in zip(PAIRS, tree.tokens[1:], tree.scores, strict=True):
        last = plain_shares.last_token(tree.tokens[0], other)
        effect, (shares,) = plain_shares.shares(hf, tree.tokens[0], other, [last], ids(model, answers))
        np.testing.assert_allclose(1 - scores, shares, atol=1e-3, rtol=1e-3)
        assert tree.effects[pair] == pytest.approx(effect, abs=1e-4)
        first = [plain.first_below([-share for share in shares], -level) for level in (0.25, 0.5, 0.75)]
        assert (tree.spans[pair], tree.branch_layers[pair]) == ((first[0], first[2]), first[1])


@pytest.mark.parametrize("name", [*tiny.ARCHITECTURES])
def test_every_architecture(name, tiny_folder):
    assert_exact(mc.load(tiny_folder(name), device="cpu"), tiny_folder(name))


@pytest.mark.parametrize("answers", [None, ("x", "y"), (" ran", "!")])
@pytest.mark.parametrize("hooks", [[], [SAME]])
def test_answers_on_both_classes(model, tiny_folder, answers, hooks):
    assert_exact(model, tiny_folder("llama"), answers, fwd_hooks=hooks)


@pytest.mark.parametrize(
    ("name", "hooks", "budget"),
    [("gpt2", [], 384), ("llama", [], 20), ("llama", [SAME], 384), ("mistral-window", [], 384)],
)
def test_stretches_of_any_lengths(load_tiny, tiny_folder, name, hooks, budget, monkeypatch):
    monkeypatch.setattr(layouts, "TOKEN_BUDGET", budget)
    setup = Setup(load_tiny(name), fwd_hooks=hooks)
    (pair,) = ask(setup, [PromptPair("An old hen ran", "An elderly ox ran")])
    stretches = [((4, 7), (4, 11)), ((8, 11), (12, 14)), ((7, 7), (7, 11)), ((8, 11), (12, 12)), ((12, 14), (15, 17))]
    sets = [[Patch("hook_resid_post", n, range(*a), range(*b))] for a, b in stretches for n in range(4)]
    ((_, shares),) = measure_shares(setup, [pair], [sets])
    _, expected = plain_shares.shares(tiny.plain_model(tiny_folder(name)), *pair.tokens, stretches)
    np.testing.assert_allclose(shares.view(-1, 4), expected, atol=1e-3)


def test_a_swap_with_no_effect_has_no_layer(model, tmp_path):
    deaf = (lambda name: name.endswith("hook_z"), lambda z, hook: z * 0)
    tree = mc.concept_tree(model, TEXT, "north/south she/he", "causal", fwd_hooks=[deaf])
    assert tree.branch_layers["north/south"] is None and tree.spans["north/south"] is None
    assert "no effect: north/south" in str(tree) and "no more than rounding" in tree.summary()
    tree.save(tmp_path / "tree.mctree")
    assert mc.ConceptTree.load(tmp_path / "tree.mctree").to_dict() == tree.to_dict()
    assert "no effect" in tree.report(tmp_path / "tree.html").read_text()


def test_the_indirect_object_arrives_where_it_is_published(gpt2):
    text, swap = "After Lucy and Mark left the park, Mark handed the keys to", mc.Swap("Mark", "Lucy", occurrence=1)
    tree = mc.concept_tree(gpt2, text, [swap], "causal", answers={swap: (" Lucy", " Mark")})
    assert tree.branch_layers[tree.pairs[0]] in (7, 8) and tree.solved == {tree.pairs[0]: True}
    assert "‡" in str(mc.concept_tree(gpt2, text, [swap], "causal", answers=(" Mark", " Lucy")))
    for answers, error, message in [
        (("Lucy", "Mark"), ValueError, "would write ' Lucy'"),
        ((" Lucy", " Lucy"), ValueError, "Both answers"),
        (" Lucy", TypeError, "is a pair"),
        ({"park/zoo": (" Lucy", " Mark")}, ValueError, "not among the pairs"),
    ]:
        with pytest.raises(error, match=message):
            mc.concept_tree(gpt2, text, [swap], "causal", answers=answers)
    with pytest.raises(ValueError, match="use method='causal'"):
        mc.concept_tree(gpt2, text, [swap], answers=(" Lucy", " Mark"))


@pytest.mark.parametrize("method", ["causal", "read"])
def test_a_closing_space_belongs_to_the_answers(gpt2, method):
    spaced = mc.concept_tree(gpt2, "The capital of France is ", "France/Italy", method, answers=("Paris", "Rome"))
    assert (spaced.text, spaced.answers) == ("The capital of France is", ((" Paris", " Rome"),))
    assert spaced.effects["France/Italy"] == pytest.approx(5.82, abs=0.01) and spaced.branch_layers["France/Italy"] == 9
    assert (spaced.solved, spaced.predicted) == ({"France/Italy": True}, {"France/Italy": False})
    assert "its first choice is something else" in spaced.summary()
    with pytest.raises(ValueError, match="Remove the space"):
        mc.concept_tree(gpt2, "The capital of France is ", [("is ", "was ")], "causal", answers=("Paris", "Rome"))


def test_sets_foils_and_the_first_choice(gpt2, tmp_path):
    text, pairs = "When Tom and Anna left, Anna gave it to", ["left/went", "gave/sent"]
    answers = {pairs[0]: (" Tom", [" Anna", " Ann"]), pairs[1]: (" Tom", mc.Foil([" Anna", " Ann"]))}
    tree = mc.concept_tree(gpt2, text, pairs, "causal", answers=answers)
    with torch.no_grad():
        before, after = (gpt2(torch.tensor([each]))[0, -1].softmax(-1) for each in tree.tokens[::2])
    tom, *others = (gpt2.to_single_token(name) for name in (" Tom", " Anna", " Ann"))
    odds = [float((each[others].sum() / each[tom]).log()) for each in (before, after)]
    assert tree.effects[pairs[1]] == pytest.approx(odds[1] - odds[0], abs=1e-3)
    assert [*tree.solved.values()] == [False, True] and tree.predicted[pairs[1]] == (before.argmax() == tom)
    tree.save(tmp_path / "tree.mctree")
    opened = mc.ConceptTree.load(tmp_path / "tree.mctree")
    assert opened.answers == tree.answers and opened.to_dict() == tree.to_dict()


@pytest.mark.parametrize("method", ["causal", "read"])
def test_half_precision_does_not_claim_that_there_is_no_effect(tiny_folder, method, tmp_path):
    faint = (lambda name: name.endswith("hook_z"), lambda z, hook: z * 0.01)
    whole, half = (
        mc.concept_tree(mc.load(tiny_folder("llama"), dtype, "cpu"), TEXT, "north/south", method, fwd_hooks=[faint])
        for dtype in ("float32", "bfloat16")
    )
    assert whole.branch_layers["north/south"] is not None and half.branch_layers["north/south"] is None
    drawn = " ".join(text.get_text() for text in half.plot().axes[0].texts)
    for said in (str(half), half.summary(), half.to_latex(), drawn):
        assert "not measurable in bfloat16" in said and "no effect" not in said


def test_checks_and_comparisons(model):
    tree = mc.concept_tree(model, TEXT, PAIRS, "causal", answers=("x", "y"))
    prefixed = mc.concept_tree(model, "So. " + TEXT, PAIRS, "causal", answers=("x", "y"))
    assert mc.stability(model, tree, prefixes="So. ").variants.layers["prefix “So.␣”"] == [
        *prefixed.branch_layers.values()
    ]
    controls = mc.controls(model, tree, replacements=dict.fromkeys(PAIRS, ["red"]))
    assert [*controls.swap_layers["pilot/hen"].values()] == [
        *mc.concept_tree(model, TEXT, "pilot/red", "causal").branch_layers.values()
    ]
    paper = mc.concept_tree(model, TEXT, PAIRS)
    frame = mc.compare([paper, tree]).to_frame()
    assert (frame["branch_layer"] - frame["block"]).groupby(frame["condition"]).max().to_dict() == {
        "paper": 1,
        "causal": 0,
    }
    with pytest.warns(UserWarning, match="another text"):
        assert "another text" in str(mc.compare({"a": tree, "b": prefixed}))
    first, second = (mc.concept_tree(model, "a b a c", [mc.Swap("a", "d", occurrence=n)]) for n in (0, 1))
    with pytest.raises(ValueError, match="different occurrences|differ in the pair"):
        mc.compare({"a": first, "b": second})


def test_a_causal_study_keeps_what_the_trees_say(model, tmp_path):
    words, news = zip(*(pair.split("/") for pair in PAIRS), strict=True)
    rows = pd.DataFrame({"text": TEXT, "word": [*words, "she"], "replacement": [*news, "he"]})
    rows = rows.assign(answer=["x", " ran", "a", "x"], counterfactual_answer=["y", " hid", "b", "x"])
    answers = {PAIRS[0]: ("x", "y"), PAIRS[1]: (" ran", " hid"), PAIRS[2]: ("a", "b")}
    tree = mc.concept_tree(model, TEXT, PAIRS, "causal", answers=answers)
    mc.study(model, rows, tmp_path, method="causal")
    study = mc.study(model, rows, tmp_path, method="causal")
    columns = ["branch_layer", "effect", "span_start", "span_end", "solved", "predicted"]
    pd.testing.assert_frame_equal(study.to_frame()[columns], tree.to_frame()[columns], atol=1e-4)
    torch.testing.assert_close(study.scores, tree.scores, atol=1e-3, rtol=0)
    assert "Both answers" in study.skipped["reason"][0]
    assert len(study.select(lambda frame: frame["solved"]).scores) == tree.to_frame()["solved"].sum()
    with pytest.raises(ValueError, match="other settings or input"):
        mc.study(model, rows.assign(answer="z"), tmp_path, method="causal")
