"""Verdicts, against trees built again and a model whose answer is known."""

from dataclasses import replace

import pandas as pd
import pytest
import torch
from explained import assert_explained
from pictures import assert_legible, by_gid, visible_texts

import mindcraft_tl as mc
from mindcraft_tl.evidence.stability import PREFIXES, other_rounding
from mindcraft_tl.evidence.verdicts import against_others
from mindcraft_tl.model.read import read
from mindcraft_tl.model.setup import Setup

TEXT, PAIRS = "The old pilot flew north, and she", ["old/very young", "pilot/goose", "north/south", "and/but", "she/it"]
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": TEXT}]
ABLATION = ("blocks.0.attn.hook_z", lambda z, hook: z * torch.tensor([0.0, 1, 1, 1])[:, None])


def near(a, b):
    return a == b or (None not in (a, b) and abs(a - b) == 1)


@pytest.fixture(scope="module")
def tiny_model(tiny_folder):
    return mc.load(tiny_folder("llama"), device="cpu")


@pytest.fixture(scope="module")
def judged(gpt2):
    tree = mc.concept_tree(gpt2, "The judge sent the thief to prison, and she", "judge/doctor prison/college she/it")
    return mc.verdicts(gpt2, tree, n=3, prefixes=["Note: "])


@pytest.mark.parametrize(
    ("own", "changes", "verdict", "label", "words"),
    [
        (1, {}, "firm", "firm", "Layer 1 holds exactly under 5 changes"),
        (1, {"bfloat16": 0, "prefix “So:␣”": 2}, "firm", "firm, 0–2", "Layer 1 holds to within one"),
        (1, {"bfloat16": 3}, "fragile", "fragile, 1–3", "Layer 1 moves to 3 with bfloat16"),
        (3, {"τ = 0.989": None}, "fragile", "fragile, 3–never", "Layer 3 vanishes with τ = 0.989"),
        (0, {"no BOS": 2, "prefix “So:␣”": 3}, "contextual", "contextual, 0–3", "moves to 3 with prefix “So:␣”"),
        (0, {"bfloat16": 2, "no BOS": 3}, "fragile", "fragile, 0–3", "with bfloat16 (it fails 2 of 5"),
        (None, {}, "inseparable", "", "It branches under none of 5 changes"),
        (None, {"no BOS": 3}, "contextual", "contextual, 3–never", "no branch as built, but one at layer 3"),
    ],
)
def test_the_rule(tiny_model, own, changes, verdict, label, words):
    tree = mc.concept_tree(tiny_model, "a b c", "b/d", method="raw", prepend_bos=True)
    result = mc.verdicts(tiny_model, tree, n=0, prefixes=["So: "])
    variants = result.stability.variants
    assert changes.keys() <= variants.layers.keys()
    layers = {name: [changes.get(name, own)] for name in variants.layers}
    result = replace(result, stability=replace(result.stability, variants=replace(variants, layers=layers)))
    assert (result.verdicts["b/d"], result.labels) == (verdict, [label]) and words in result.reasons["b/d"]
    assert result.signs == ["*" if verdict in ("fragile", "contextual") else ""]


@pytest.mark.parametrize(
    ("own", "others", "same", "words"),
    [
        (7, [6, 7, 8, 11], True, "would do the same (3 of 4"),
        (7, [9, None, 11, 7], False, "3 of 4 branch later or never"),
        (11, [None, None, 11], False, "2 of 3 branch later or never"),
        (7, [0, 5, 7], False, "2 of 3 branch sooner"),
        (None, [11, 3, None], False, "2 of 3 do branch"),
        (None, [None, None, 3], True, "would do the same (2 of 3"),
        (7, [2, 3, 7, 10, 11], True, "on both sides"),
        (7, [], None, "no other word"),
    ],
)
def test_whether_any_word_would_do(own, others, same, words):
    found, sentence = against_others(own, others, 12)
    assert found is same and words in sentence


@pytest.mark.model
@pytest.mark.parametrize(
    "options",
    [
        {"method": "paper", "k": 5},
        {"method": "causal"},
        {"method": "causal", "answers": ("a", mc.Foil("bc"))},
        {"method": "read"},
        {"method": "read", "answers": (["a", "e"], ["b", "cd"])},
        {"method": mc.Method("mine", site="hook_mlp_out", basis=lambda x, layer: x.relu(), k=20, tau=0.8)},
        {"method": "stable", "tau": 0.9, "fwd_hooks": [ABLATION]},
    ],
    ids=["paper", "causal", "a foil", "read", "sets", "a user's method", "hooks"],
)
def test_verdicts_follow_the_trees_built_again(model, options):
    pairs = PAIRS[:4] if options["method"] == "read" else PAIRS

    def build(text=TEXT, **changes):
        return mc.concept_tree(model, text, pairs, **{"prepend_bos": True} | options | changes)

    tree, hooks = build(), options.get("fwd_hooks", ())
    result = mc.verdicts(model, tree, n=0, prefixes=["So: ", "Well. "], fwd_hooks=hooks)
    contexts = [build("So: " + TEXT), build("Well. " + TEXT), *([] if hooks else [build(prepend_bos=False)])]
    settings = [tree.rescore(tau=1 - (1 - tree.tau) * factor) for factor in (0.9, 1.1)]
    settings += [tree.rescore(k=tree.scoring.k + step) for step in (-1, 1) if tree.scoring.k]
    frame, causal = result.to_frame().set_index("pair"), build(method="causal", k=None, tau=None)
    for pair, rounded in zip(pairs, result.stability.variants.layers["bfloat16"], strict=True):
        own = tree.branch_layers[pair]
        by_setting, by_context = ([each.branch_layers[pair] for each in trees] for trees in (settings, contexts))
        if pair == "she/it":
            expected = "trivial"
        elif "answers" in options and tree.effects[pair] < 0:
            expected = "reversed"
        elif not all(near(own, layer) for layer in [*by_setting, rounded]):
            expected = "fragile"
        elif not all(near(own, layer) for layer in by_context):
            expected = "contextual"
        else:
            expected = tree.no_layer if own is None else "firm"
        ranked = sorted([own, rounded, *by_setting, *by_context], key=lambda layer: 4 if layer is None else layer)
        assert (frame.verdict[pair], result.ranges[pair]) == (expected, (ranked[0], ranked[-1]))
        assert f"arrives at layer {causal.branch_layers[pair]}" in frame.reason[pair]
    assert frame.effect.tolist() == pytest.approx(list(causal.effects.values()))
    assert result.causal.answers == tree.answers and result.causal.solved == causal.solved
    assert_explained(result)


@pytest.mark.model
def test_a_model_with_a_known_answer(model):
    """Only layer 1 moves anything between positions: the effect arrives there, and the values show it in layer 2."""
    for layer in (0, 2, 3):
        model.blocks[layer].attn.W_O.data.zero_()
    for method, tau, layer in (("raw", 0.9999, 2), ("causal", None, 1), ("read", None, 1)):
        result = mc.verdicts(model, mc.concept_tree(model, TEXT, ["pilot/goose"], method=method, tau=tau))
        columns = ["branch_layer", "verdict", "earliest", "latest", "arrives"]
        assert result.to_frame()[columns].to_numpy().tolist() == [[layer, "firm", layer, layer, 1]]
        assert ("near the branch" in result.reasons["pilot/goose"]) == (method != "causal")
        assert result.summary() == f"The branch is firm for 1 of 1 pair: “pilot/goose” at layer {layer}."
    model.blocks[1].attn.W_O.data.zero_()
    for method, verdict in (("raw", "inseparable"), ("causal", "no effect"), ("read", "no effect")):
        result = mc.verdicts(model, mc.concept_tree(model, TEXT, ["pilot/goose"], method=method))
        assert result.verdicts == {"pilot/goose": verdict} and pd.isna(result.to_frame().arrives[0])
        assert "no other word was tried" in str(result) and "no more than rounding" in result.reasons["pilot/goose"]


def test_a_branch_is_not_firm_until_a_prefix_has_been_tried(tiny_model):
    tree = mc.concept_tree(tiny_model, "a b c", "b/d", method="raw", tau=0.9999, fwd_hooks=[ABLATION])
    result = mc.verdicts(tiny_model, tree, n=0, fwd_hooks=[ABLATION])
    assert result.verdicts == {"b/d": "untested"} and "pass prefixes=True" in str(result)
    asked = mc.verdicts(tiny_model, tree, n=0, prefixes=True, fwd_hooks=[ABLATION])
    assert asked.verdicts == {"b/d": "firm"} and len(asked.stability.prefixed) == len(PREFIXES)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_is_firm_only_if_it_holds_under_other_rounding(tiny_folder, dtype):
    half = mc.load(tiny_folder("llama"), dtype=dtype, device="cpu")
    tree = mc.concept_tree(half, "a b c", "b/d", method="raw", tau=0.999)
    result = mc.verdicts(half, tree, n=0, prefixes=["So: "])
    assert result.verdicts == {"b/d": "firm"} and "other rounding" in str(result) and not result.stability.skipped

    plain = Setup(half)
    before, after = (read(each, tree.tokens, ["attn.hook_v"])[0] for each in (plain, other_rounding(plain, tree)[1]))
    assert 1e-3 < (after - before).norm() / before.norm() < 0.1

    variants = result.stability.variants
    variants = replace(variants, layers=variants.layers | {"other rounding": [None]})
    assert replace(result, stability=replace(result.stability, variants=variants)).verdicts == {"b/d": "fragile"}


def test_a_small_effect_is_not_measurable_in_bfloat16(tiny_folder):
    def verdicts(dtype):
        model = mc.load(tiny_folder("llama"), dtype=dtype, device="cpu")
        for block in model.blocks:
            block.attn.W_O.data.mul_(1e-3)
        tree = mc.concept_tree(model, TEXT, ["pilot/goose"], method="causal")
        return mc.verdicts(model, tree, n=0, prefixes=["So: "]), mc.causal_check(model, tree)

    result, check = verdicts("bfloat16")
    assert result.verdicts == {"pilot/goose": "not measurable in bfloat16"}
    for each in (result, check):
        assert "not measurable in bfloat16" in str(each) and "no effect" not in (str(each) + each.to_latex()).lower()
    result, _ = verdicts("float32")
    assert result.verdicts == {"pilot/goose": "fragile"}
    assert "rests on an effect that is not measurable in bfloat16" in result.reasons["pilot/goose"]


def test_a_conversation_and_a_reading_at_the_word(tiny_model):
    result = mc.verdicts(tiny_model, mc.concept_tree(tiny_model, CHAT, PAIRS[:2], method="causal"), prefixes=["So: "])
    assert result.stability.contexts == ["prefix “So:␣”"] and "untested" not in result.verdicts.values()
    for tau, trivial in ((0.99, True), (0.001, False)):
        method = mc.Method("word", site="hook_resid_post", at="word", tau=tau)
        tree = mc.concept_tree(tiny_model, TEXT, "pilot/goose", method=method)
        assert (tree.branch_layers["pilot/goose"] == 0) == trivial
        assert (mc.verdicts(tiny_model, tree, n=0, prefixes=False).verdicts["pilot/goose"] == "trivial") == trivial


def test_other_words_are_real_swaps(gpt2, judged):
    tree, frame = judged.tree, judged.to_frame().set_index("pair")
    swaps = [(pair.split("/")[0], word) for pair, words in judged.swap_layers.items() for word in words]
    layers = mc.concept_tree(gpt2, tree.text, swaps).branch_layers
    assert [layer for each in judged.swap_layers.values() for layer in each.values()] == list(layers.values())
    assert len(swaps) == 9 and "jail" in judged.swap_layers["prison/college"]
    assert frame.verdict["she/it"] == "trivial" and frame.any_word["she/it"]
    assert all(reason.count(". ") == 0 and reason.endswith(".") for reason in frame.reason)


def test_marks_follow_the_verdicts(judged):
    figure = judged.plot()
    assert_legible(figure)
    texts = [text for text, _ in visible_texts(figure)]
    for index, (pair, verdict) in enumerate(judged.verdicts.items()):
        (name,) = (text for text in texts if text.startswith(pair))
        assert ("*" in name) == (f"{pair} *" in str(judged)) == (verdict in ("fragile", "contextual"))
        assert judged.reasons[pair] in str(judged) and any(judged.labels[index] in text for text in texts)
        ends = [11.5 if layer is None else layer for layer in judged.ranges[pair]]
        assert list(by_gid(figure, f"range-{index}")[0].get_xdata()) == ends
    assert "*" in judged.signs and "" in judged.signs


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"n": -1}, ValueError, "n=-1 is out of range"),
        ({"prefixes": [3]}, TypeError, "A prefix is a string"),
        ({"prefixes": [""]}, ValueError, "An empty prefix"),
        ({"prefixes": 3}, TypeError, "A prefix is a string"),
    ],
)
def test_bad_input(tiny_model, options, error, words):
    with pytest.raises(error, match=words):
        mc.verdicts(tiny_model, mc.concept_tree(tiny_model, "a b c", "b/d"), **options)
