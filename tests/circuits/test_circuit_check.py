"""Every number of a circuit check against whole passes on plain `transformers`."""

import json
import random
import re
from functools import cache
from pathlib import Path

import numpy as np
import plain_heads
import pytest
import tiny
import torch
from explained import assert_explained
from pictures import assert_legible, by_gid
from plain_intervals import ratio_interval

import mindcraft_tl as mc
from mindcraft_tl.circuits.parts import Component, random_set

pytestmark = pytest.mark.model
TEXTS = ["a cat sat on?", "a hen sat on?", "a fox ran on?"]
OTHERS = ["a dog sat on?", "a wolf sat on?", "a ox ran on?"]
PARTS = [(0, 1), (1, 2, 1), (1, 2, -1), (2, 0, 2), (3, 3, -1), (1, "mlp"), (0, "mlp", 1)]
MEASURES = ("enough", "needed", "alone")


def spans(text):
    """The positions of each word, behind a BOS. Every letter is a token."""
    return [list(range(found.start() + 1, found.end() + 1)) for found in re.finditer(r" ?\w+|\?", text)]


def ids(text, bos=(0,)):
    return [*bos, *tiny.tokenizer().encode(text, add_special_tokens=False)]


class Plain:
    """One whole pass for each prompt, answer and set."""

    def __init__(self, folder, reference):
        self.hf, self.reference = tiny.plain_model(folder), reference
        self.mlps = [module for name, module in self.hf.named_modules() if name.endswith(".mlp")]
        self.plain = cache(self.run)

    def run(self, text, edit=lambda layer, head, values: None):
        """Log-probabilities, and the output of each component as [pos, d]. `edit` changes one in place."""
        seen = {}

        def heads(layer, z):
            for head in range(4):
                edit(layer, head, z[0, :, head])
                seen[layer, head] = z[0, :, head].clone()

        def mlp(module, inputs, out):
            edit(self.mlps.index(module), "mlp", out[0])
            seen[self.mlps.index(module), "mlp"] = out[0].clone()

        handles = [module.register_forward_hook(mlp) for module in self.mlps]
        log_probs = plain_heads.run(self.hf, torch.tensor([ids(text)]), heads)[0][0]
        for handle in handles:
            handle.remove()
        return log_probs, seen

    def metric(self, pair, answers, text, editor=lambda ending: lambda *_: None):
        if answers is None:
            p, q = (self.plain(each)[0][-1].exp() for each in pair)
            return float((q - p) @ self.run(text, editor(""))[0][-1])
        sides = []
        for side in answers:
            rows = [
                (each, self.run(text + each[:-1], editor(each[:-1]))[0][len(text) :]) for each in np.atleast_1d(side)
            ]
            sides.append(np.logaddexp.reduce([float(row[range(len(each)), ids(each, ())].sum()) for each, row in rows]))
        return sides[1] - sides[0]

    def places(self, parts, layer, head, text, other, ending):
        """Where a component of the set is in `text`, and in `other`."""
        found, ours, theirs = {}, spans(text), spans(other)
        for part in (part for part in parts if part[:2] == (layer, head)):
            for word in part[2:] or range(len(ours)):
                a, b = ours[word], theirs[word]
                found |= dict(zip(a, b, strict=True)) if len(a) == len(b) else {a[-1]: b[-1]}
        if len(text) in found:
            found |= {len(text) + step: len(other) + step for step in range(1, len(ending) + 1)}
        return found

    def patched(self, parts, text, other):
        def editor(ending):
            source = self.plain(other + ending)[1]

            def edit(layer, head, values):
                found = self.places(parts, layer, head, text, other, ending)
                values[list(found)] = source[layer, head][list(found.values())]

            return edit

        return editor

    def ablated(self, parts, text, other):
        runs = [(spans(each), self.plain(each)[1]) for each in self.reference]

        def editor(ending):
            def edit(layer, head, values):
                if head == "mlp" or (layer, head) in parts:
                    return
                means = torch.cat([seen[layer, head][1:] for _, seen in runs]).mean(0).repeat(len(values), 1)
                means[0] = values[0]
                for word, own in enumerate(spans(text)):
                    for back, pos in enumerate(reversed(own), 1):
                        found = [seen[layer, head][words[word][-min(back, len(words[word]))]] for words, seen in runs]
                        means[pos] = torch.stack(found).mean(0)
                kept = list(self.places(parts, layer, head, text, other, ending))
                means[kept] = values[kept]
                values[:] = means

            return edit

        return editor

    def changes(self, parts, pair, answers):
        """In nats: the effect, and then what is enough, needed, and left alone."""
        text, other = pair
        low, high = (self.metric(pair, answers, each) for each in pair)
        alone = [self.metric(pair, answers, a, self.ablated(parts, a, b)) for a, b in (pair, pair[::-1])]
        return (
            high - low,
            self.metric(pair, answers, text, self.patched(parts, text, other)) - low,
            high - self.metric(pair, answers, other, self.patched(parts, other, text)),
            alone[1] - alone[0],
        )

    def table(self, parts, answers, texts=TEXTS, others=OTHERS):
        """[pair, 4]"""
        return np.array([self.changes(parts, pair, answers) for pair in zip(texts, others, strict=True)])


def shares(table):
    return table[..., 1:].sum(-2) / table[..., :1].sum(-2)


@pytest.mark.parametrize(
    ("name", "answers", "reference"),
    [
        ("llama", None, None),
        ("gpt2", ("x", "y"), ["a yak sat in?", "a beaver ran on?"]),
        ("mistral-window", ("xyz", ["y", "zx"]), None),
    ],
)
def test_the_three_shares_their_intervals_and_random_sets(load_tiny, tiny_folder, name, answers, reference):
    plain = Plain(tiny_folder(name), reference or TEXTS + OTHERS)
    check = mc.circuit_check(load_tiny(name), PARTS, TEXTS, OTHERS, answers, reference=reference, n_random=1, seed=3)
    table = plain.table(PARTS, answers)
    np.testing.assert_allclose([check.enough, check.needed, check.alone], shares(table), atol=1e-3)
    assert check.effect == pytest.approx(table[:, 0].mean(), abs=1e-3) and np.ptp(shares(table)) > 0.01
    ends = [ratio_interval(amounts, table[:, 0]) for amounts in table.T[1:]]
    np.testing.assert_allclose([check.interval(measure) for measure in MEASURES], ends, atol=1e-2, rtol=1e-2)
    assert check.baseline == pytest.approx(shares(plain.table([], answers))[2], abs=1e-3)
    given = [Component(layer, None if head == "mlp" else head, *word) for layer, head, *word in PARTS]
    drawn = [part.written for part in random_set(given, 4, range(4), "3 0")]
    np.testing.assert_allclose(
        [check.random[each][0] for each in MEASURES], shares(plain.table(drawn, answers)), atol=1e-3
    )


def test_hooks_change_the_layout_and_not_the_numbers(model):
    calls = ([], ("blocks.0.hook_resid_pre", lambda x, hook: x))
    plain, hooked = (mc.circuit_check(model, PARTS, TEXTS, OTHERS, n_random=0, fwd_hooks=hooks) for hooks in calls)
    np.testing.assert_allclose(hooked.to_frame()["share"], plain.to_frame()["share"], atol=1e-3)
    assert hooked.run.hooked and not plain.run.hooked


def test_a_random_set_keeps_layers_and_words_and_avoids_the_circuit():
    circuit = [Component(0, 1, 2), Component(0, 1, -1), Component(0, None), *(Component(1, head) for head in range(3))]
    draws = [random_set(circuit, 4, [0, 1], str(seed)) for seed in range(20)]
    for drawn in draws:
        assert [(part.layer, part.word) for part in drawn] == [(part.layer, part.word) for part in circuit]
        assert len(set(drawn)) == 6 and drawn[0].head == drawn[1].head and {drawn[0].head, drawn[2].head} <= {0, 2, 3}
        assert Component(1, 3) in drawn
    assert len(set(map(tuple, draws))) > 10


@pytest.mark.parametrize("components", [True, "words"])
def test_a_flows_curves_and_smallest_set(model, tiny_folder, components):
    flow = mc.concept_flow(model, "a rat sat on?", "a pig sat on?", components=components, last_token_apart=False)
    check = mc.circuit_check(model, flow, TEXTS[1], OTHERS[1], max_parts=12, n_random=0)
    plain, ranked = Plain(tiny_folder("llama"), [TEXTS[1], OTHERS[1]]), flow.parts()
    curves = check.to_frame().pivot(index="parts", columns="measure", values="share")[list(MEASURES)]
    sizes = range(1, curves.index[-1] + 1)
    expected = {size: shares(plain.table(ranked[:size], None, TEXTS[1:2], OTHERS[1:2])) for size in sizes}
    np.testing.assert_allclose(curves, [expected[size] for size in curves.index], atol=1e-3)
    assert check.smallest == next((size for size, found in expected.items() if found[0] >= 0.9), None)
    places = [(layer, head, *(row.place for row in word)) for layer, head, *word in ranked]
    assert check.parts == places[: check.smallest or 12] and check.enough == curves.loc[len(check.parts), "enough"]
    assert "flow's own" not in check.summary() + repr(check)


@pytest.fixture(scope="module")
def llama(tiny_folder):
    return mc.load(tiny_folder("llama"), device="cpu")


def test_a_flows_own_prompts_are_noticed(llama):
    flow = mc.concept_flow(llama, TEXTS[:2], OTHERS[:2], ("x", "y"), components=True, prepend_bos=False)
    own = mc.circuit_check(llama, flow, max_parts=2, n_random=2)
    assert "These prompts are the flow's own" in own.summary() and "flow's own" in own.notes[-1]
    assert own.effect == pytest.approx(flow.effect, abs=1e-4) and "2 of these pairs among them" in own.methods()
    mixed = mc.circuit_check(llama, flow, OTHERS[1:], TEXTS[1:], max_parts=1, n_random=0).summary()
    assert "1 of these 2 pairs are the flow's own" in mixed and "different metrics" in mixed
    heads = [part for part in flow.parts() if part[1] != "mlp"]
    assert mc.circuit_check(llama, flow, max_parts=1, mlps=False, n_random=0).parts == heads[:1]
    assert_legible(figure := own.plot())
    needed = own.to_frame().query("measure == 'needed'")
    assert by_gid(figure, "needed")[0].get_xydata().tolist() == needed[["parts", "share"]].to_numpy().tolist()
    assert_explained(own)


@pytest.mark.parametrize("rows", ["words", "roles"])
def test_a_flows_first_part_has_its_share_also_where_a_last_token_is_apart(llama, rows):
    flow = mc.concept_flow(llama, TEXTS[:2], OTHERS[:2], components="words", rows=rows, last_token_apart=True)
    layer, head, row = flow.parts()[0]
    share = flow.word_mlps[row, layer] if head == "mlp" else flow.word_heads[row, layer, head]
    check = mc.circuit_check(llama, flow, max_parts=1, n_random=0)
    again = mc.circuit_check(llama, check.parts, TEXTS[:2], OTHERS[:2], last_token_apart=True, n_random=0)
    assert check.enough == pytest.approx(float(share), abs=1e-4) == again.enough
    assert mc.circuit_check(llama, flow, "a I sat on?", "a U sat on?", max_parts=1, n_random=0).parts == check.parts


def test_a_last_token_that_both_words_have_is_still_the_swaps(llama):
    def enough(place, **options):
        return mc.circuit_check(llama, [(1, 2, place)], "a cat sat on?", "cat/hat", n_random=0, **options).enough

    assert enough("words after", last_token_apart=True) == enough("words after")
    assert enough("swap's last token, 1 of 1") == enough("swap's last token")


def test_words_by_name_and_role_on_prompts_of_any_template(llama):
    def enough(parts, texts=TEXTS[:2], others=OTHERS[:2]):
        return mc.circuit_check(llama, parts, texts, others, n_random=0).enough

    named = [(0, 1, "swapped words"), (1, 2, "sat"), (3, 0, "last token")]
    assert enough(named) == enough([(0, 1, 1), (1, 2, 2), (3, 0, -1)])
    texts = ["a cat sat on?", "so then my cat sat!"]
    alone = [mc.circuit_check(llama, named, text, "cat/dog", n_random=0) for text in texts]
    mean = np.average([each.enough for each in alone], weights=[each.effect for each in alone])
    assert enough(named, texts, "cat/dog") == pytest.approx(mean, abs=1e-4)
    with pytest.raises(ValueError, match="do not share a template"):
        enough([(0, 1, 1)], texts, "cat/dog")


def test_a_part_means_the_same_place_in_another_wording(gpt2):
    swap, answers = "Tom/Ann[1]", (" Ann", " Tom")
    flow = mc.concept_flow(gpt2, "Ann met Tom. Tom gave it to", swap, answers, "words", layers=[7, 8])
    chosen = mc.circuit_check(gpt2, flow, max_parts=4, mlps=False, n_random=0)
    other = "When Ann and Tom went to the old farm, Tom gave a pear to"
    right = mc.circuit_check(gpt2, [(*part[:2], -1) for part in chosen.parts], other, swap, answers, n_random=0)
    heads = [part for part in flow.parts() if part[1] != "mlp"][: len(chosen.parts)]
    numbered = mc.circuit_check(gpt2, [tuple(map(int, part)) for part in heads], flow.pairs[0].text, swap, n_random=0)
    for parts in (json.loads(json.dumps(chosen.parts)), heads, numbered.parts):
        assert mc.circuit_check(gpt2, parts, other, swap, answers, n_random=0).enough == right.enough > 0.5


def test_a_word_in_the_middle_fits_or_is_refused(llama):
    def check(parts, text):
        return mc.circuit_check(llama, parts, text, "cat/dog", n_random=0)

    parts = check([(1, 2, 2)], "a cat sat on it?").parts
    assert parts == [(1, 2, "words after, 1 of 3: sat")]
    for text, word in (("so my cat sat down?", "sat"), ("the big cat ran at me!", "ran")):
        assert check(parts, text).enough == check([(1, 2, word)], text).enough
    for text in ("a cat then sat down?", "a cat ran?"):
        with pytest.raises(ValueError, match="does not fit these prompts"):
            check(parts, text)


def test_parts_by_name_and_what_no_heads_keep(llama):
    names = ["0.1", ("a1.h2", "last token"), "m1", "MLP 2"]
    check = mc.circuit_check(llama, names, TEXTS * 2, OTHERS * 2, n_random=0)
    assert check.parts == [(0, 1), (1, 2, "last token"), (1, "mlp"), (2, "mlp")]
    once = mc.circuit_check(llama, check.parts, TEXTS, OTHERS, n_random=0)
    assert check.interval("enough") == pytest.approx(once.interval("enough"), abs=1e-3)
    ends = mc.circuit_check(llama, ["3.0"], "it is a cat", "it is a dog", n_random=0)  # which need no head
    assert ends.baseline > 0.2 and "“alone” shows nothing here" in ends.summary()
    assert by_gid(ends.plot(), "baseline")[0].get_xdata()[0] == ends.baseline == ends.table().baseline[2]
    every = mc.circuit_check(llama, list(np.ndindex(4, 4)), TEXTS[0], OTHERS[0], n_random=0)
    assert "With no head at all" in every.summary() and "shows nothing" not in every.summary()


def test_a_prompt_is_never_its_own_mean(llama):
    check = mc.circuit_check(llama, [(0, 0)], "one two three four", "so it is not?", n_random=1)
    assert np.isnan(check.alone) and np.isfinite(check.enough) and "“Alone” leaves out 1 pair" in check.summary()
    assert_explained(check)
    assert_legible(check.plot())


def test_a_hybrid_model_has_heads_in_some_layers(tiny_folder):
    model = mc.load(tiny_folder("lfm2"), device="cpu")
    every = [(layer, head) for layer in (1, 3) for head in range(4)]
    assert mc.circuit_check(model, every, TEXTS, OTHERS, n_random=1).alone == pytest.approx(1, abs=1e-3)
    with pytest.raises(ValueError, match=r"only the layers \[1, 3\]"):
        mc.circuit_check(model, [(0, 0)], TEXTS, OTHERS)


@torch.no_grad()
def test_alone_is_what_ablating_the_other_heads_leaves(llama):
    kept = [(0, 1), (2, 0), (2, 3)]
    hooks = mc.ablate_heads(llama, [head for head in np.ndindex(4, 4) if head not in kept], TEXTS + OTHERS)
    logits = [llama.run_with_hooks(text, fwd_hooks=hooks)[0, -1, ids("xy", ())] for text in (TEXTS[1], OTHERS[1])]
    check = mc.circuit_check(llama, kept, TEXTS[1], OTHERS[1], ("x", "y"), reference=TEXTS + OTHERS, n_random=0)
    assert float((logits[1] - logits[0]).diff()) / check.effect == pytest.approx(check.alone, abs=1e-3)


def test_wang_et_als_circuit_works_alone_in_gpt2(gpt2, monkeypatch):
    """A seeded draw of three pairs and twelve references from each template, apart from the benchmark's own draw.

    The manual says that 80 % is left alone. Twelve pairs cannot pin that down, but their interval must hold it.
    The draw and the bounds were fixed before the first run: if this fails, do not look for a draw that passes.
    """
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    from circuit import CIRCUIT, NAMES, TEMPLATES

    rng = random.Random(0)
    texts, others, answers, reference = [], [], [], []
    for template in TEMPLATES:
        for _ in range(3):
            first, second = rng.sample(NAMES, 2)
            texts.append(template.format(first, second, second))
            others.append(template.format(first, second, first))
            answers.append((f" {first}", f" {second}"))
        reference += [template.format(*rng.sample(NAMES, 3)) for _ in range(12)]
    check = mc.circuit_check(gpt2, CIRCUIT, texts, others, answers, reference=reference, n_random=0)
    low, high = check.interval("alone")
    assert len(CIRCUIT) == 26 and 0.5 < low <= 0.80 <= high and check.beats_baseline
    assert min(check.interval("enough")[0], check.interval("needed")[0]) > 0.9
    assert "Wang et al., 2022" in check.methods().paragraph


def test_bad_input(llama, tiny_folder):
    good, other = {"parts": PARTS, "texts": TEXTS, "counterfactuals": OTHERS}, mc.load(tiny_folder("gpt2"))
    flow = mc.concept_flow(llama, TEXTS[0], OTHERS[0], components="words")
    for change, error, message in [
        ({"parts": []}, ValueError, "from 1 to"),
        ({"parts": (1, 2)}, TypeError, "A part is"),
        ({"parts": [(4, 0)]}, ValueError, "layer=4 is out of range"),
        ({"parts": [(1, 4)]}, ValueError, "head=4 is out of range"),
        ({"parts": [(0, "attn")]}, TypeError, "no part"),
        ({"parts": [(0, 1), [0, 1]]}, ValueError, "repeated"),
        ({"parts": [(0, 1, 9)]}, ValueError, "word=9 is out of range"),
        ({"parts": [(0, 1, "lay")]}, ValueError, "No row holds 'lay'"),
        ({"parts": [(0, 1, "a")], "texts": "a cat, a hat", "counterfactuals": "cat/dog"}, ValueError, "in the rows"),
        ({"counterfactuals": None}, TypeError, "Give both"),
        ({"reference": ["something else entirely"]}, ValueError, "lines up with pair 0"),
        (
            {"texts": TEXTS[:1] + OTHERS[:1], "counterfactuals": OTHERS[:1] + TEXTS[:1], "answers": ("x", "y")},
            ValueError,
            "cancel",
        ),
        ({"texts": TEXTS * 3_000, "counterfactuals": OTHERS * 3_000, "n_random": 99}, ValueError, "of the pairs"),
        ({"max_work": 1_000}, ValueError, "limit is 1,000"),
        ({"parts": mc.concept_flow(llama, TEXTS[0], OTHERS[0])}, ValueError, "components=True"),
        ({"parts": flow, "texts": "my cat then sat on?", "counterfactuals": "cat/dog"}, ValueError, "does not fit"),
        ({"parts": flow, "model": other}, ValueError, r"pass flow\.parts\(\)"),
    ]:
        with pytest.raises(error, match=message):
            mc.circuit_check(**{"model": llama} | good | change)
