"""Every share of a flow, against one whole `transformers` pass for each patch.

A case is written as its rows, with "/" where the prompts differ. The tiny models have a token for each byte, so the
rows' positions follow from the case alone.
"""

from functools import cache
from itertools import accumulate, pairwise

import numpy as np
import pytest
import tiny
import torch
from plain_shares import Reference, blocks_of, run

import mindcraft_tl as mc
from mindcraft_tl.model.fast import twin as layouts

pytestmark = pytest.mark.model
CASES = {
    "equal lengths": "A| cat/ dog| ran| far|.",
    "longer": "An| ox/ old hen| ran|?",
    "insertion": "A|/ big| cat| sat|,",
    "deletion": "A| very/| big| cat|!",
    "several": "Ann/Tom| and| Tom/ Ann| met| Al/ Eve| at|/ ten| now|:",
    "the first word": "/(|1|+|2|=",
    "inside the last word": "To| Rom/ Pari|e/s",
    "an added last word": "I| se/ see i|e/t",
    "Chinese": "法/中华|国|的|首|都|:",
}
plain_model = cache(tiny.plain_model)


def sides(case):
    return [[(row.split("/") * 2)[side] for row in case.split("|")] for side in (0, 1)]


def close(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-3, rtol=0)


def component_places(rows):
    """Stretches of equal length whole, others at their last token, and none where one side is empty."""
    held = [((a, b), (c, d)) for (a, b), (c, d) in rows if a < b and c < d]
    return [((a, b), (c, d)) if b - a == d - c else ((b - 1, b), (d - 1, d)) for (a, b), (c, d) in held]


def assert_exact(flow, hf, case, answers=None, start=1):
    """`start` is the number of tokens before the first row."""
    ours, theirs = sides(case)
    places = (pairwise(accumulate((len(row.encode()) for row in side), initial=start)) for side in (ours, theirs))
    rows, differs = list(zip(*places, strict=True)), [a != b for a, b in zip(ours, theirs, strict=True)]
    reference, first = Reference(hf, *flow.pairs[0].tokens, answers), differs.index(True)
    assert rows[-1][0][1] == len(reference.text) and flow.effect == pytest.approx(reference.effect, abs=1e-4)
    changed = [row for row, differ in zip(rows, differs, strict=True) if differ]
    swapped = reference.stream(changed)
    if flow.by == "words":
        assert flow.swapped == differs
        groups = [[row] for row in rows]
    else:
        after = [row for row, differ in zip(rows[first:-1], differs[first:], strict=False) if not differ]
        groups = [changed, after, rows[-1:]]
    expected = [reference.stream(group) for group in groups]
    close(flow.shares, expected)
    close(flow.swapped_shares, swapped)
    assert flow.leaves == next((layer for layer, share in enumerate(swapped) if share < 0.5), None)
    assert flow.arrives == next(layer for layer, share in enumerate(expected[-1]) if share > 0.5)
    if flow.heads is not None:
        close(flow.heads, reference.heads(component_places(rows)))
        close(flow.mlps, reference.mlps(component_places(rows)))
    for index, group in enumerate(groups if flow.word_heads is not None else ()):
        if group and not component_places(group):
            assert flow.word_heads[index].isnan().all() and flow.word_mlps[index].isnan().all()
        else:
            close(flow.word_heads[index], reference.heads(component_places(group)))
            close(flow.word_mlps[index], reference.mlps(component_places(group)))


def check(model, hf, case, answers=None, components=True, **options):
    flow = mc.concept_flow(model, *map("".join, sides(case)), answers, components, **{"prepend_bos": True} | options)
    ids = answers and [tuple(model.tokenizer(each, add_special_tokens=False).input_ids) for each in answers]
    assert_exact(flow, hf, case, ids, start=int(options.get("prepend_bos", True)))
    return flow


@pytest.mark.parametrize(
    ("case", "answers", "options"),
    [
        ("An| ox/ old hen| ran|?", None, {}),
        ("Al/Bo| is|/ so| up|:", (" ran", " no"), {}),
        ("Al/Eve| is|/ so| up|:", None, {"rows": "roles"}),
    ],
)
def test_every_component_at_every_word(model, tiny_folder, case, answers, options):
    check(model, plain_model(tiny_folder("llama")), case, answers, "words", **options)


def test_a_subjects_last_token_apart(model, tiny_folder):
    flow = check(model, plain_model(tiny_folder("llama")), "Rom/Pari|e/s| is|:", None, "words", last_token_apart=True)
    assert flow.labels == ["Rom… → Pari…", "…e → …s", "is", ":"]
    by_role = mc.concept_flow(
        model, "Rome is:", "Rome/Paris", None, "words", rows="roles", last_token_apart=True, prepend_bos=True
    )
    assert by_role.labels[:2] == ["rest of the swap", "swap's last token"]
    close(by_role.word_heads, flow.word_heads)


def test_sets_of_answers(model, tiny_folder):
    hf, sets = plain_model(tiny_folder("llama")), ([" a", "\n"], [" be", " c", "!"])
    flow = mc.concept_flow(model, "An ox ran:", "ox/hen", sets, prepend_bos=True)
    text, other = flow.pairs[0].tokens

    def metric(prompt, change=lambda ending: None):
        def chance(answer):
            ids = model.tokenizer(answer, add_special_tokens=False).input_ids
            logits, _ = run(hf, (*prompt, *ids[:-1]), change(ids[:-1]))
            return logits[-len(ids) :].softmax(-1)[range(len(ids)), ids].prod()

        return float(sum(map(chance, sets[1])).log() - sum(map(chance, sets[0])).log())

    def last_token_after_block_1(ending):
        theirs = run(hf, (*other, *ending))[1]["stream", 1][len(other) - 1 :]
        return ("stream", 1), lambda ours: torch.cat([ours[: len(text) - 1], theirs])

    assert flow.effect == pytest.approx(metric(other) - metric(text), abs=1e-4)
    close(flow.shares[-1, 1], (metric(text, last_token_after_block_1) - metric(text)) / flow.effect)


@pytest.mark.parametrize("name", CASES)
def test_alignments(model, tiny_folder, name):
    check(model, plain_model(tiny_folder("llama")), CASES[name], prepend_bos=name != "the first word")


@pytest.mark.parametrize(
    ("name", "answers"), [("gpt2", (" ", "\n")), ("gpt2", (" ran", " no")), ("llama", (" a", "\n"))]
)
def test_answers_of_any_lengths(load_tiny, tiny_folder, name, answers):
    check(load_tiny(name), plain_model(tiny_folder(name)), "An| ox/ hen| or|/ a| fox|:", answers)


@pytest.mark.parametrize("name", ["several", "inside the last word"])
def test_roles(model, tiny_folder, name):
    check(model, plain_model(tiny_folder("llama")), CASES[name], rows="roles")


def test_passes_that_hold_few_patches(model, tiny_folder, monkeypatch):
    monkeypatch.setattr(layouts, "TOKEN_BUDGET", 12)
    check(model, plain_model(tiny_folder("llama")), CASES["longer"], (" it", " a"))


@pytest.mark.parametrize("name", ["neox", "gemma2", "phi3", "mistral-window", "bloom", "lfm2"])
def test_other_architectures(tiny_folder, name):
    flow = check(mc.load(tiny_folder(name), device="cpu"), plain_model(tiny_folder(name)), CASES["longer"])
    assert len(flow.top_heads(99)) == len(flow.component_frame().dropna()) == (8 if name == "lfm2" else 16)


def test_a_hook_that_counts_from_the_end(model, tiny_folder):
    """It makes the prompts differ before the swap, so the first row is not zero."""

    def double(stream, hook=None):
        stream = stream.clone()
        stream[:, -10] *= 2
        return stream

    hf = tiny.plain_model(tiny_folder("llama"))
    blocks_of(hf)[1].register_forward_pre_hook(lambda block, args: (double(args[0]), *args[1:]))
    flow = check(model, hf, "Any| ox/ emu| ran|?", None, "words", fwd_hooks=[("blocks.1.hook_resid_pre", double)])
    assert flow.shares[0].abs().max() > 0.01 and "with hooks" in flow.notes[0]


def test_a_chat_template(model, tiny_folder):
    hf = plain_model(tiny_folder("llama"))
    flow = mc.concept_flow(model, "Is it red", "Is it blue", components=True, chat=True)
    assert flow.labels == ["‹user›", "Is", "it", "red → blue", "‹assistant›", "‹start of reply›"]
    assert_exact(flow, hf, "s[|Is| it| red/ blue|]|>", start=0)
    turns = [("system", "Be kind"), ("user", "Hi"), ("assistant", "Oh,")]
    messages = [{"role": role, "content": content} for role, content in turns]
    flow = mc.concept_flow(model, messages, mc.Swap("kind", "bad"), components=True)
    assert flow.labels == ["‹system›", "Be", "kind → bad", "‹user›", "Hi", "‹assistant›", "Oh", ","]
    assert_exact(flow, hf, "s[|Be| kind/ bad|][|Hi|][|Oh|,", start=0)


def test_a_model_whose_blocks_read_the_tokens_again_is_refused(tiny_folder):
    with pytest.raises(ValueError, match="gemma4_text model, whose words cannot be patched exactly"):
        mc.concept_flow(mc.load(tiny_folder("gemma4"), device="cpu"), "A cat ran", "A dog ran")
