"""A flow as its user meets it: words, lists, files, messages and limits. Its shares are in test_shares."""

import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from explained import assert_explained
from hypothesis import given
from hypothesis import strategies as st
from pictures import assert_legible
from plain_intervals import jackknife_interval, ratio_interval

import mindcraft_tl as mc
from mindcraft_tl.flow.alignment import Word, align, prompt_words
from mindcraft_tl.model.setup import Setup

SAMPLE = Path(__file__).parents[1] / "files" / "flow-v1.mcflow"
ANIMALS = ["cat", "hen", "owl", "bear", "ox", "emu", "goat", "eel", "yak", "bee", "wolf", "rat"]
TEXTS, OTHERS = ([f"A {animal} is." for animal in each] for each in (ANIMALS, [*ANIMALS[1:], "dog"]))
DEAF = (lambda name: name.endswith("hook_z"), lambda z, hook: z * 0)


@pytest.fixture(scope="module")
def llama(tiny_folder):
    return mc.load(tiny_folder("llama"), device="cpu")


@pytest.fixture(scope="module")
def mean(llama):
    return mc.concept_flow(llama, TEXTS, OTHERS, components="words")


def edits(a, b):
    row = list(range(len(b) + 1))
    for i, x in enumerate(a, 1):
        before, row = row, [i]
        for j, y in enumerate(b, 1):
            row.append(min(before[j] + 1, row[-1] + 1, before[j - 1] + (x != y)))
    return row[-1]


@given(*[st.text("abc", min_size=1, max_size=8)] * 2)
def test_an_alignment_covers_both_prompts_with_the_fewest_edits(a, b):
    aligned = align(*([Word((ord(letter),), letter) for letter in text] for text in (a, b)))
    for side, text in enumerate((a, b)):
        assert [place for run in aligned.runs for place in run[side]] == list(range(len(text)))
        assert "".join(row.words[side] for row in aligned.rows) == text and aligned.rows[-1].words[side] == text[-1]
    assert all(row.swapped == (row.words[0] != row.words[1]) for row in aligned.rows)
    assert sum(max(map(len, row.words)) for row in aligned.rows[:-1] if row.swapped) == edits(a[:-1], b[:-1])


@given(st.text(st.sampled_from([*"ab1.' \n$é都ก้", "\u200d", "👩", "\u0301"]), max_size=12).filter(str.strip))
def test_words_hold_every_token_and_character_once(gpt2, text):
    setup = Setup(gpt2)
    (tokens,) = setup.tokens([text])
    words = prompt_words(setup, text, tokens)
    assert sum((word.tokens for word in words), ()) == tokens and len(words[-1].tokens) == 1
    assert text.startswith("".join(word.text for word in words[:-2]))
    assert all(gpt2.tokenizer.decode(word.tokens) == word.text for word in words[1:-2])
    assert all(word.text and "\ufffd" not in word.text for word in words[1:])


@pytest.mark.parametrize(
    ("text", "other", "labels"),
    [
        ("I can't pay 3.14 now!", "pay/owe", ["I", "can't", "pay → owe", "3.14", "now", "!"]),
        ("New York is.", "New York/Rome", ["New York → Rome", "is", "."]),
        ("a b a c", "a/d[1]", ["a", "b", "a → d", "␣", "c"]),
        ("a cat.", ("cat", "dog"), ["a", "cat → dog", "."]),
        ("cats and dogs.", mc.Text("cats and/or dogs."), ["cats", "and", "∅ → /or", "dogs", "."]),
        ("3/4=", "3/5=", ["3", "/", "4 → 5", "="]),
        ("法国是", "法/中", ["法 → 中", "国", "是…", "…是"]),
        ("a b.", "a  b.", ["a", "␣b → ␣␣b", "."]),
    ],
)
def test_rows_are_words(llama, text, other, labels):
    assert mc.concept_flow(llama, text, other).labels == labels


def test_the_indirect_object_circuit(gpt2):
    text = "When John and Mary went to the store, John gave a drink to"
    flow = mc.concept_flow(gpt2, text, "John/Mary[1]", (" Mary", " John"), "words", words=["John → Mary", -1])
    name = flow.words.index(("John", "Mary"))
    assert flow.words[0] == ("When", "When") and flow.words[-1] == ("to", "to")
    assert (flow.leaves, flow.arrives, flow.span, flow.solved, flow.predicted) == (8, 8, (7, 8), [True], [True])
    assert flow.word_heads[name, 5, 5] == pytest.approx(0.30, abs=0.01) == flow.heads[5, 5]
    assert set(flow.top_heads(4, word=name)) >= {(3, 0), (5, 5), (6, 9)}
    assert set(flow.top_heads(5, word=-1)) >= {(7, 3), (7, 9), (8, 6), (8, 10)}
    assert flow.top_heads(1, lowest=True) == [(10, 7)] and flow.parts()[0] == (0, "mlp", name)
    told = [flow.summary().index(each) for each in ("At “John → Mary”", "3.0 (", "5.5 (", "At the last token", "8.6 (")]
    assert told == sorted(told) and "word by word only at “John → Mary” and “to”" in flow.summary()
    with torch.no_grad():
        expected = gpt2(text)[0, -1].softmax(-1)
    top = flow.pairs[0].predictions[0][0]
    assert top.text == " Mary" and top.probability == pytest.approx(float(expected.max()), abs=1e-4)
    assert flow.answer_probabilities[0, 1] == pytest.approx(float(expected[gpt2.to_single_token(" John")]), abs=1e-4)
    assert "leaves “John → Mary” at layer 8" in flow.summary() and "does not prefer" not in flow.summary()
    with pytest.raises(ValueError, match="would write ' Mary' here.*Begin the answer with a space"):
        mc.concept_flow(gpt2, text, "John/Mary[1]", ("Mary", "John"))
    wrong = mc.concept_flow(gpt2, text, "John/Mary[1]", (" John", " Mary"), rows="roles")
    assert wrong.effect == pytest.approx(-flow.effect, abs=1e-3) and wrong.arrives == 8
    assert "does not prefer the answers given: it prefers “ Mary” to “ John” after the text" in wrong.summary()


@pytest.mark.parametrize(
    ("end", "answers"), [(" ", ("Paris", "Rome")), (" ", (" Paris", " Rome")), ("", ("  Paris", "\u00a0Rome"))]
)
def test_a_closing_space_belongs_to_the_answer(gpt2, end, answers):
    flow = mc.concept_flow(gpt2, f"The capital of France is{end}", "France/Italy", answers)
    assert (round(flow.effect, 2), flow.arrives, flow.labels[-1]) == (5.82, 9, "is")
    assert (flow.pairs[0].answers, flow.solved, flow.predicted) == ((" Paris", " Rome"), [True], [False])
    assert "its first choice is something else" in flow.summary()


def test_with_a_foil_only_the_text_must_prefer_its_answer(gpt2):
    prompts = "When Tom and Anna left, Anna gave it to", "When Sue and Bob left, Jim gave it to"
    foil, both = mc.concept_flow(gpt2, *prompts, [(" Tom", mc.Foil(" Anna")), (" Tom", " Anna")], rows="roles")
    assert (foil.solved, both.solved) == ([True], [False]) and foil.effect == pytest.approx(both.effect)
    assert "does not prefer" not in foil.summary() and "was a foil" in foil.methods()


def test_some_words_and_layers(llama, mean):
    some = mc.concept_flow(llama, TEXTS[:2], OTHERS[:2], None, "words", words=["cat", -1], layers=range(1, 3))
    whole = mean.each["word_heads"][:2]
    np.testing.assert_allclose(some.each["word_heads"][:, [1, 3], 1:3], whole[:, [1, 3], 1:3], atol=1e-3)
    assert int(some.word_heads.isfinite().sum()) == 2 * 2 * 4 and some.mlps.isnan().tolist() == [
        True,
        False,
        False,
        True,
    ]
    assert len(some.component_frame(by_word=True)) == len(some.parts()) == 2 * 2 * 5
    assert "only in layers 1 and 2" in some.summary() and some.interval("word_mlps")[0][2].isnan().all()
    assert_explained(some, some.component_frame(), some.component_frame(by_word=True))


def test_parts_are_in_order_of_size(mean):
    sizes = [
        abs(mean.word_mlps[row, layer] if head == "mlp" else mean.word_heads[row, layer, head])
        for layer, head, row in mean.parts()
    ]
    assert (
        sizes == sorted(sizes, reverse=True)
        and len(sizes) == mean.word_heads.count_nonzero() + mean.word_mlps.count_nonzero()
    )
    assert mc.ConceptFlow.load(SAMPLE).parts()[0] == (10, 7)


def test_pairs_keep_their_rows_with_last_tokens_apart(llama):
    flow = mc.concept_flow(
        llama, ["a is:", "New York is:"], ["b is:", "Rome is:"], None, "words", last_token_apart=True
    )
    assert flow.labels == ["e.g. New Yor… → Rom…", "e.g. a → b", "is", ":"] and flow[0].labels[0] == "∅"
    assert not flow[0].word_mlps[0].any() and flow[1].word_mlps[0].any()


@pytest.mark.parametrize("swap", ["cat/hat", "cat/cab"])
def test_a_half_that_both_words_have_stays_in_the_swap(llama, swap):
    whole, apart = (
        mc.concept_flow(llama, "A cat is:", swap, rows="roles", last_token_apart=apart) for apart in (False, True)
    )
    torch.testing.assert_close(apart.swapped_shares, whole.swapped_shares)
    torch.testing.assert_close(apart.shares[-2:], whole.shares[-2:])
    assert mc.concept_flow(llama, "A cat is:", swap, last_token_apart=True).swapped == [False, True, True, False, False]


def test_in_half_precision_a_small_effect_is_not_measurable(tiny_folder):
    half = mc.load(tiny_folder("llama"), dtype="bfloat16", device="cpu")
    flow = mc.concept_flow(half, "A cat is.", "cat/dog", fwd_hooks=[DEAF], rows="roles")
    for said in (flow.summary(), flow.to_latex(), flow.plot().axes[0].texts[0].get_text()):
        assert "not measurable in bfloat16" in said and "no effect" not in said


def test_a_list_gives_the_mean_by_effect(llama, mean, monkeypatch):
    monkeypatch.setattr("mindcraft_tl.model.effect.POSITIONS_AT_ONCE", 1)
    some = mc.concept_flow(llama, TEXTS[:3], OTHERS[:3], components="words")
    singles = [mc.concept_flow(llama, *pair, components="words") for pair in zip(TEXTS[:3], OTHERS, strict=False)]
    weights = [each.effect for each in singles]
    for name in ("shares", "swapped_shares", "heads", "mlps", "word_heads", "word_mlps"):
        own = np.stack([getattr(each, name) for each in singles])
        np.testing.assert_allclose(getattr(some, name), np.average(own, 0, weights), atol=1e-4)
        np.testing.assert_allclose(getattr(mean[2], name), own[2], atol=1e-3)
    assert some.effect == pytest.approx(np.mean(weights), rel=1e-4) and mean[-1].labels[1] == "rat → dog"
    assert mean.labels == ["A", "e.g. cat → hen", "is", "."]


def test_intervals_against_scipy(mean):
    effect, share = mean.each["effects"].numpy(), mean.each["shares"][:, -1, 1].numpy()
    found = {"shares": [end[-1, 1] for end in mean.interval()]}
    assert found["shares"] == pytest.approx(ratio_interval(effect * share, effect), abs=1e-5)
    logarithms = jackknife_interval(lambda rows: np.log(rows.mean()), effect, effect)
    assert mean.interval("effect") == pytest.approx(np.exp(logarithms))
    cell = mean.to_frame().set_index(["row", "layer"]).loc[3, 1]
    assert [cell.low, cell.share, cell.high] == [found["shares"][0], mean.shares[3, 1], found["shares"][1]]
    first, (layer, head) = mean.component_frame().dropna().iloc[0], mean.top_heads(1)[0]
    assert (first.component, first.high) == (f"{layer}.{head}", mean.interval("heads")[1][layer, head])
    assert mean.interval("arrives")[0] <= mean.arrives <= mean.interval("arrives")[1]


def test_prompts_without_a_template_give_roles(llama):
    texts, swap = ["A cat is.", "So my cat ran off:"], mc.Swap("cat", "dog")
    flow = mc.concept_flow(llama, texts, swap, [(" a", " b"), (" c", " d")])
    assert flow.labels == ["swapped words", "words after", "last token"] and flow.pairs[1].answers == (" c", " d")
    alone = mc.concept_flow(llama, texts[1], swap, (" c", " d"))
    np.testing.assert_allclose(flow[1].shares[[0, 2]], alone.shares[[2, -1]], atol=1e-3)
    assert "“cat → dog”" in flow.summary()
    with pytest.raises(ValueError, match="do not share a template"):
        mc.concept_flow(llama, texts, swap, rows="words")


def test_no_effect(llama, tmp_path):
    flow = mc.concept_flow(llama, "A cat is.", "cat/dog", components=True, fwd_hooks=[DEAF])
    assert flow.shares.isnan().all() and (flow.leaves, flow.arrives, flow.top_heads()) == (None, None, [])
    assert (
        "within rounding, so there are no shares" in flow.summary()
        and "share in %" not in str(flow)
        and "leaves" not in flow.summary()
    )
    assert json.loads(json.dumps(flow.to_dict(), allow_nan=False))["shares"][0] == [None] * 4
    mixed = mc.concept_flow(llama, "a b c", ["x b c", "a b x", "a b y"], fwd_hooks=[DEAF], rows="roles")
    assert "leave out 1 pair" in mixed.summary() and mixed.arrives == 0 and mixed.leaves is None
    mirrored = mc.concept_flow(llama, ["a b", "c b"], ["c b", "a b"], (" ", "\n"))
    assert not mirrored.has_effect and "The effects cancel" in mirrored.summary()


def test_a_saved_flow_is_the_same(llama, mean, tmp_path):
    messages = [{"role": "user", "content": "Is 法 red?"}]
    for flow in (mean, mc.concept_flow(llama, messages, "red/blue", ([" no", " nay"], mc.Foil(" yes")))):
        flow.save(tmp_path / "a.mcflow")
        loaded = mc.ConceptFlow.load(tmp_path / "a.mcflow")
        assert loaded.record == flow.record and str(loaded) == str(flow)
        assert json.dumps(loaded.to_dict(), allow_nan=False) == json.dumps(flow.to_dict())
    assert loaded.to_dict()["pairs"][0]["text"] == messages
    (tmp_path / "a.mcflow").write_bytes(SAMPLE.read_bytes()[:-1] + b"\x01")
    for path in (tmp_path / "a.mcflow", SAMPLE.with_name("tree-v1.mctree")):
        with pytest.raises(ValueError, match="damaged or is not a concept flow file"):
            mc.ConceptFlow.load(path)


def test_tensors_that_do_not_fit_their_record_are_refused(mean, tmp_path):
    without_mlps = {name: tensor for name, tensor in mean.each.items() if name != "mlps"}
    changes = [
        {"shares": mean.each["shares"][:, 1:]},
        {"shares": mean.each["shares"][..., 0]},
        {"effects": mean.each["effects"][1:]},
        {"effects": mean.each["effects"][:, None]},
        {"swapped": mean.each["swapped"][:, 1:]},
        {"word_heads": mean.each["word_heads"][..., 1:]},
    ]
    for tensors in [without_mlps, *(mean.each | change for change in changes)]:
        replace(mean, each=tensors).save(tmp_path / "a.mcflow")
        with pytest.raises(ValueError, match="its tensors do not fit its prompts"):
            mc.ConceptFlow.load(tmp_path / "a.mcflow")


def test_version_1_opens_and_says_what_it_left_out(tmp_path):
    flow = mc.ConceptFlow.load(SAMPLE)
    assert (len(flow.pairs), flow.leaves, flow.arrives, flow.top_heads(1)) == (3, 7, 8, [(7, 9)])
    effects = flow.each["effects"].numpy()
    assert flow.effect == pytest.approx(6.0, abs=0.01)
    assert flow.interval("effect") == pytest.approx(jackknife_interval(np.mean, effects, effects))
    assert flow.predicted[0] and flow.pairs[0].predictions[1][0].text == " Tom" and flow.word_heads is None
    flow.save(tmp_path / "again.mcflow")
    for each in (flow, flow[1], mc.ConceptFlow.load(tmp_path / "again.mcflow")):
        assert "did not patch heads and MLPs at the first swapped word" in each.summary()
        assert "positions after the swap" in each.methods() and not each.to_dict()["components_at_swap"]


def test_version_2_opens():
    flow = mc.ConceptFlow.load(SAMPLE.with_name("flow-v2.mcflow"))
    assert (len(flow.pairs), flow.arrives, flow.top_heads(1, word="Tom → Ann")) == (3, 8, [(5, 5)])
    assert flow.word_mlps[7, 0] == pytest.approx(0.87, abs=0.01) and "earlier release" not in flow.summary()


@pytest.mark.model
def test_attention_is_that_of_the_named_heads(model, load_tiny, monkeypatch):
    monkeypatch.setattr("mindcraft_tl.flow.result.attention_view", lambda *arguments: arguments)
    flow = mc.concept_flow(model, "A cat is.", "cat/hare", components=True)
    _, patterns, names = flow.attention(model, counterfactual=True)
    _, cache = model.run_with_cache(torch.tensor([flow.pairs[0].tokens[1]]))
    assert names and all(name.split()[0] in flow.summary() for name in names)
    for name, pattern in zip(names, patterns, strict=True):
        layer, head = map(int, name.split()[0].split("."))
        torch.testing.assert_close(pattern, cache[f"blocks.{layer}.attn.hook_pattern"][0, head], atol=1e-4, rtol=0)
    for other, options in ((load_tiny("gpt2"), {}), (model, {"fwd_hooks": [DEAF]})):
        with pytest.raises(ValueError, match="does not reproduce the flow|This flow was made on"):
            flow.attention(other, **options)
    with pytest.raises(ValueError, match="out of range|not in"):
        flow.attention(model, [(0, 4)])
    with pytest.raises(ValueError, match="components=True"):
        mc.concept_flow(model, "A cat is.", "cat/hare").attention(model)


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ((TEXTS, mc.Swap("cat", "dog")), {}, ValueError, "Pair 1: 'cat' is not in the text"),
        (("A cat", "A dog"), {"words": [0]}, ValueError, "needs components='words'"),
        (("A cat", "A dog"), {"layers": [0]}, ValueError, "needs components=True"),
        (("A cat", "A dog", None, True), {"layers": [4]}, ValueError, "from 0 to 3"),
        (("A cat", "A dog", None, "words"), {"words": "hen"}, ValueError, "No row holds 'hen'.*0 'A'"),
        (("A cat", "A dog", None, "words"), {"words": []}, ValueError, "words is empty"),
        (("A cat", "A dog"), {"rows": "tokens"}, ValueError, "'words' or 'roles'"),
        (("A cat", "A dog"), {"components": "heads"}, TypeError, "True or False"),
        (("x" * 200 + " a .", "a " + "y" * 200 + " ."), {"max_work": 10}, ValueError, "limit is 10"),
    ],
)
def test_mistakes(llama, arguments, options, error, message):
    with pytest.raises(error, match=message):
        mc.concept_flow(llama, *arguments, **options)


@pytest.mark.parametrize("hooks", [[], [("blocks.0.hook_resid_pre", lambda x, hook: x)]])
def test_work_is_refused_before_any_pass_and_the_cheaper_way_fits(llama, monkeypatch, hooks):
    text = "A cat is a b c d e f g h."
    limit = 3_000 if hooks else 700
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="rows='roles' needs") as refusal:
        patch.setattr("mindcraft_tl.flow.measure.measure_shares", None)
        mc.concept_flow(llama, text, "cat/dog", fwd_hooks=hooks, max_work=limit)
    cheaper = int(re.search(r"roles' needs ([\d,]+)", str(refusal.value))[1].replace(",", ""))
    # Three rows from positions 2, 6 and 25 of 26, through 3 + 2 + 1 blocks, or twelve whole passes.
    unpatched = 3 * 26 * 4
    assert cheaper - unpatched == (12 * 26 * 4 if hooks else (24 + 20 + 1) * 6)
    assert mc.concept_flow(llama, text, "cat/dog", rows="roles", fwd_hooks=hooks, max_work=cheaper).has_effect


def test_every_way_that_a_refusal_offers_fits(llama):
    arguments = {"text": "A cat is a b c.", "counterfactual": "cat/dog", "components": "words", "max_work": 2_500}
    with pytest.raises(ValueError, match=r"words=\[1, -1\] needs.*layers=range\(\d, 4\) needs") as refusal:
        mc.concept_flow(llama, **arguments)
    for way in re.findall(r"[:;] ([^;]*?) needs", str(refusal.value).partition("Ask for less")[2]):
        assert mc.concept_flow(llama, **arguments | eval(f"dict({way.replace(' with ', ', ')})")).has_effect


def test_a_long_list_is_refused_without_being_read_through(llama, monkeypatch):
    texts, aligned = [f"A cat {index % 10} " + "a " * 30 for index in range(10_000)], []
    monkeypatch.setattr("mindcraft_tl.flow.plan.align", lambda *words: aligned.append(words) or align(*words))
    with pytest.raises(ValueError, match="needs about"):
        mc.concept_flow(llama, texts, "cat/dog")
    assert len(aligned) == 20
    monkeypatch.setattr(Setup, "tokens", None)
    monkeypatch.setattr(mc.Swap, "spans", None)
    with pytest.raises(ValueError, match="of these 10,000 prompts"):
        mc.concept_flow(llama, ["A cat" + " is" * 900] * 10_000, "cat/dog")


def test_one_long_prompt_in_the_sample_does_not_refuse_a_list(llama):
    flow = mc.concept_flow(llama, ["a" + " b" * 100, *["a b"] * 100], "a/c", rows="roles", max_work=21_000)
    assert len(flow.pairs) == 101


def test_repeated_pairs_count_once(llama):
    texts = ["a cat sat", "my cat ran", "no cat ate"]
    once, often = (mc.concept_flow(llama, each, "cat/dog") for each in (texts, [*texts * 5, texts[0]]))
    assert len(often.pairs) == 16 and "Over 3 pairs" in often.summary() and "leaves out 13" in often.summary()
    assert (often.effect, *often.interval("effect")) == pytest.approx((once.effect, *once.interval("effect")), 1e-3)
    torch.testing.assert_close((often.shares, *often.interval()), (once.shares, *once.interval()), atol=2e-3, rtol=0)
    same = mc.concept_flow(llama, texts[:1] * 10, "cat/dog")
    assert same.interval()[0].isnan().all() and same.interval("arrives") == (0, None)
    assert "95%" not in same.summary() and "no intervals" in same.summary() and same.plot()
    assert json.dumps(same.to_dict(), allow_nan=False)


def test_no_part_is_named_before_a_larger_one():
    flow = mc.ConceptFlow.load(SAMPLE)[0]
    heads, mlps = torch.zeros(1, 12, 12), torch.zeros(1, 12)
    heads[0, 8, :5], heads[0, 10, :3] = torch.tensor([0.5, 0.4, 0.3, 0.2, 0.11]), torch.tensor([-0.4, -0.3, -0.15])
    mlps[0, 9] = 0.06
    planted = replace(flow, each=flow.each | {"heads": heads, "mlps": mlps})
    assert "8.4 (+0.11)" in planted.summary() and "10.2 (−0.15)" in planted.summary()
    assert "MLP 9" not in planted.summary() and {"8.4", "10.2"} <= set(assert_legible(planted.plot()))
