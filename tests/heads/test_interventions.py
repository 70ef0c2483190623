"""Ablation and patching against the same edits on plain `transformers`."""

from functools import partial

import numpy as np
import plain_heads
import pytest
import tiny
import torch
from plain_heads import plain_llama  # noqa: F401

import mindcraft_tl as mc
from tests.model.test_hooks import state

pytestmark = pytest.mark.model
HEADS, TEXT, REFERENCE = [(2, 3), (0, 1), (2, 0)], "a red kite", ["some words", "and a few more of them"]


@torch.no_grad()
def log_probs(model, tokens, hooks, **options):
    return model.run_with_hooks(tokens, fwd_hooks=hooks, **options).log_softmax(-1)


def editing(targets, values):
    def edit(at, z):
        for layer, head in HEADS:
            if layer == at:
                z[:, targets, head] = values[layer, ..., head, :]

    return edit


@pytest.mark.parametrize("name", ["llama", "gpt2", "mistral-window"])
def test_ablation(load_tiny, tiny_folder, name):
    model, hf = load_tiny(name).eval(), tiny.plain_model(tiny_folder(name))
    tokens = torch.cat([model.to_tokens(text) for text in (TEXT, TEXT[::-1])])
    bare = log_probs(model, tokens, [])  # on 3.9, a Bridge's first pass installs hooks of its own
    before = state(model)
    hooks = mc.ablate_heads(model, HEADS, REFERENCE, mean="overall")
    means = torch.cat([plain_heads.run(hf, model.to_tokens(text))[1][:, 0, 1:] for text in REFERENCE], 1).mean(1)
    expected = plain_heads.run(hf, tokens, editing(slice(1, None), means))[0]
    np.testing.assert_allclose(log_probs(model, tokens, hooks), expected, atol=2e-5)
    assert not np.allclose(bare, expected, atol=1e-2) and state(model) == before


LINED_UP = ["a big kite", "a tan kite", "a red hawk"]


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_a_reference_that_lines_up_gives_its_mean_at_each_word(load_tiny, tiny_folder, name):
    model, hf = load_tiny(name).eval(), tiny.plain_model(tiny_folder(name))
    tokens, stranger = model.to_tokens(TEXT), model.to_tokens("one, two!?")
    z = {text: plain_heads.run(hf, model.to_tokens(text))[1][:, 0] for text in LINED_UP + REFERENCE}
    by_word = torch.stack([z[text] for text in LINED_UP]).mean(0)
    overall = torch.cat([each[:, 1:] for each in z.values()], 1).mean(1)
    expected = plain_heads.run(hf, tokens, editing(slice(None), by_word))[0]
    flat = plain_heads.run(hf, torch.cat([tokens, stranger]), editing(slice(1, None), overall))[0]
    hooks = mc.ablate_heads(model, HEADS, list(z))
    np.testing.assert_allclose(log_probs(model, tokens, hooks), expected, atol=2e-5)
    assert hooks.used == {"word": 1, "overall": 0} and not np.allclose(expected, flat[:1], atol=1e-2)
    assert "1 prompt had the mean at each word, over 3 reference prompts" in repr(hooks)
    as_before = mc.ablate_heads(model, HEADS, list(z), mean="overall")
    np.testing.assert_allclose(log_probs(model, tokens, as_before), flat[:1], atol=2e-5)
    assert "1 prompt had one mean for all positions" in repr(as_before)
    with pytest.raises(ValueError, match="No reference prompt lines up"):
        log_probs(model, torch.cat([tokens, stranger]), hooks)


def test_words_of_other_lengths_line_up_at_their_ends_in_a_padded_batch(model, llama_hf):
    reference = ["a scarlet kite", "a ox kite", "a very old kite"]
    counterparts = [[0, 1, *range(6, 15)], [0, 1, 2, 2, 3, 4, *range(5, 10)], [0, 1, *range(7, 16)]]
    z = [plain_heads.run(llama_hf, model.to_tokens(text))[1][:, 0] for text in reference]
    means = torch.stack([each[:, places] for each, places in zip(z, counterparts, strict=True)]).mean(0)
    tokens, hooks = model.to_tokens(TEXT), mc.ablate_heads(model, HEADS, reference)
    expected = plain_heads.run(llama_hf, tokens, editing(slice(None), means))[0][0]
    padded = torch.cat([torch.nn.functional.pad(tokens, sides, value=1) for sides in ((3, 0), (0, 3))])
    found = log_probs(model, padded, hooks, attention_mask=(padded != 1).long())
    np.testing.assert_allclose(torch.stack([found[0, 3:], found[1, :-3]]), expected.expand(2, -1, -1), atol=1e-4)
    assert hooks.used == {"word": 1, "overall": 0}


def test_generated_tokens_get_the_overall_mean_with_or_without_a_cache(model, llama_hf):
    tokens, hooks = model.to_tokens(TEXT), mc.ablate_heads(model, HEADS, LINED_UP)
    z = plain_heads.run(llama_hf, model.to_tokens(LINED_UP))[1]
    means = torch.cat([z.mean(1), z[:, :, 1:].mean((1, 2))[:, None].expand(-1, 5, -1, -1)], 1)
    for cache in (True, False):
        with model.hooks(fwd_hooks=hooks):
            options = {"do_sample": False, "stop_at_eos": False, "verbose": False, "output_logits": True}
            out = model.generate(tokens, max_new_tokens=6, use_past_kv_cache=cache, **options)
        expected = plain_heads.run(llama_hf, out.sequences[:, :-1], editing(slice(None), means))[0][:, -6:]
        np.testing.assert_allclose(torch.stack(out.logits, 1).log_softmax(-1), expected, atol=1e-4)


def test_a_reference_too_large_to_keep_says_so(tiny_folder, monkeypatch):
    model = mc.load(tiny_folder("llama"), device="cpu")
    monkeypatch.setattr("mindcraft_tl.heads.interventions.MAX_KEPT", 100)
    assert "one for all positions but the first" in repr(mc.ablate_heads(model, HEADS, LINED_UP, mean="overall"))
    with pytest.raises(ValueError, match="too large"):
        mc.ablate_heads(model, HEADS, LINED_UP)


@pytest.mark.parametrize(("source_at", "target_at"), [(-1, None), (2, -3), ([1, -1], [7, 4])])
def test_patching(model, llama_hf, source_at, target_at):
    source, tokens = model.to_tokens(REFERENCE[1]), model.to_tokens(TEXT)
    values = plain_heads.run(llama_hf, source)[1][:, 0, source_at]
    expected = plain_heads.run(llama_hf, tokens, editing(target_at or source_at, values))[0]
    for given in (REFERENCE[1], source, source[0]):
        hooks = mc.patch_heads(model, HEADS, given, source_at, target_at)
        np.testing.assert_allclose(log_probs(model, tokens, hooks), expected, atol=2e-5)
    assert not np.allclose(log_probs(model, tokens, []), expected, atol=1e-2)


@pytest.fixture(params=["llama", "gptj", "opt", pytest.param("hooked", marks=tiny.needs_hooked)])
def either_order(request, tiny_folder):
    """On GPT-J and OPT, the pattern fires after `hook_z`."""
    if request.param == "hooked":
        return tiny.hooked_model(tiny_folder("llama"))
    return mc.load(tiny_folder(request.param), device="cpu")


def test_generating_with_or_without_a_cache_equals_one_pass_over_the_result(either_order):
    model = either_order
    tokens, options = model.to_tokens(TEXT), {"do_sample": False, "stop_at_eos": False, "verbose": False}
    heads = list(np.ndindex(4, 4))
    ablation = mc.ablate_heads(model, heads, REFERENCE, mean="overall")
    patch = [mc.patch_heads(model, heads, REFERENCE[1], [3, 9], [at, 5]) for at in (-1, tokens.shape[1] - 1)]
    for generating, whole in ((ablation, ablation), patch):
        steps = []
        with model.hooks(fwd_hooks=[*generating, ("blocks.3.hook_resid_post", lambda x, hook, to=steps: to.append(x))]):
            written = model.generate(tokens, max_new_tokens=6, use_past_kv_cache=True, **options)
        with torch.no_grad(), model.hooks(fwd_hooks=whole):
            expected = model.run_with_cache(written[:, :-1])[1]["blocks.3.hook_resid_post"]
        assert steps[-1].shape[1] == 1
        np.testing.assert_allclose(torch.cat(steps, 1), expected, atol=1e-4)
        with model.hooks(fwd_hooks=[*generating, ("blocks.3.hook_resid_post", lambda x, hook, to=steps: to.append(x))]):
            model.generate(tokens, max_new_tokens=6, use_past_kv_cache=False, **options)
        np.testing.assert_allclose(steps[-1], expected, atol=1e-4)


def test_ablation_spares_the_first_real_token_under_left_padding(either_order):
    model = either_order
    tokens, hooks = model.to_tokens(TEXT), mc.ablate_heads(model, HEADS, REFERENCE, mean="overall")
    padded = torch.cat([torch.ones(1, 3, dtype=torch.long), tokens], 1)
    found = log_probs(model, padded, hooks, attention_mask=(padded != 1).long())[:, 3:]
    np.testing.assert_allclose(found, log_probs(model, tokens, hooks), atol=1e-4)


def test_hooks_that_read_the_mask_leave_nothing_on_either_model(tiny_folder):
    model, other = (mc.load(tiny_folder("gptj"), device="cpu") for _ in range(2))
    hooks, attention = mc.ablate_heads(model, HEADS, REFERENCE, mean="overall"), model.blocks[0].attn.original_component
    log_probs(model, TEXT, hooks)
    with pytest.raises(ValueError, match="made for another model"):
        log_probs(other, TEXT, hooks)
    assert not attention._forward_pre_hooks and not mc.concept_tree(model, TEXT, "red/big").run.hooked


def test_conversations_and_padded_rows_are_the_prompts_they_hold(model):
    chat, typed = [{"role": "system", "content": "Hi"}, {"role": "user", "content": "kite"}], "<s>[Hi][kite]>"
    overall = partial(mc.ablate_heads, mean="overall")
    for make, given, same in [
        (overall, chat, typed),
        (mc.ablate_heads, [chat, TEXT], [typed, TEXT]),
        (overall, model.to_tokens(REFERENCE), REFERENCE),
        (mc.patch_heads, chat, typed),
    ]:
        assert log_probs(model, TEXT, make(model, HEADS, given)).equal(log_probs(model, TEXT, make(model, HEADS, same)))


def test_a_tree_takes_the_hooks(model):
    hooks = mc.ablate_heads(model, [(0, head) for head in range(4)], REFERENCE, mean="overall")
    bare, ablated = (mc.concept_tree(model, TEXT, "red/big", "raw", fwd_hooks=each).scores for each in ([], hooks))
    assert bare[0, 1] < 0.999 and ablated[0, 1] == pytest.approx(1)  # nothing reaches the last token through layer 0


def test_bad_input(model):
    for call, error, message in [
        (lambda: mc.ablate_heads(model, [(4, 0)]), ValueError, "layer=4 is out of range"),
        (lambda: mc.ablate_heads(model, HEADS, []), ValueError, "no mean"),
        (lambda: mc.ablate_heads(model, HEADS, mean="word"), ValueError, "Pass reference="),
        (lambda: mc.ablate_heads(model, HEADS, TEXT, mean="position"), ValueError, "not 'position'"),
        (lambda: mc.ablate_heads(model, HEADS, [3]), TypeError, "token ids"),
        (lambda: mc.patch_heads(model, HEADS, "abc", 4), ValueError, "source_at=4 is out of range"),
        (lambda: mc.patch_heads(model, HEADS, "abc", [1, 2], 1), ValueError, "target of its own"),
        (lambda: mc.patch_heads(model, HEADS, torch.full((2, 3), 5)), ValueError, r"\[pos\]"),
        (lambda: log_probs(model, "abc", mc.patch_heads(model, HEADS, TEXT, 9)), ValueError, "prompt has 4 tokens"),
        (lambda: log_probs(model, "abc", mc.patch_heads(model, HEADS, TEXT, [1, 2], [3, -1])), ValueError, "twice"),
        (lambda: log_probs(model, "abc", mc.patch_heads(model, HEADS, TEXT)[1:]), ValueError, "whole list"),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_heads_may_be_given_by_name(model):
    named, numbered = (mc.patch_heads(model, heads, TEXT) for heads in (["2.3", "a0.h1", "L2H0"], HEADS))
    assert log_probs(model, "abc", named).equal(log_probs(model, "abc", numbered))
    for heads, message in (
        ([2.3], "neither"),
        (["m0"], "whole number"),
        (["2-3"], "names no head"),
        (["2.30"], "no head"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            mc.patch_heads(model, heads, TEXT)


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("pos", [-1, 2, [1, -2], slice(2, None), slice(-3, -1)])
def test_positions_count_in_each_prompt_of_a_padded_batch(model, side, pos):
    direction, texts = mc.concept_direction(model, ["so sad"], ["so glad"]), ["a cat", "one much longer text", "a hen!"]
    hooks = [direction.add(after_block=1, strength=3, pos=pos)]
    if not isinstance(pos, slice):
        hooks += mc.patch_heads(model, HEADS, REFERENCE[1], pos, pos)
    model.tokenizer.padding_side = side
    tokens = model.to_tokens(texts)
    masked = log_probs(model, tokens, hooks, attention_mask=(tokens != model.tokenizer.pad_token_id).long())
    for batch in (
        log_probs(model, texts, hooks),
        masked,
        *([log_probs(model, tokens, hooks)] if side == "right" else []),
    ):
        for text, row in zip(texts, batch, strict=True):
            (alone,) = log_probs(model, text, hooks)
            np.testing.assert_allclose(row[: len(alone)] if side == "right" else row[-len(alone) :], alone, atol=1e-4)


def test_padding_that_is_the_end_of_text_token(gpt2):
    hook = mc.concept_direction(gpt2, ["It was awful"], ["It was lovely"]).add(after_block=8, strength=2)
    for texts in (["The hotel was", "I must say that the old hotel was"], ["a b<|endoftext|>", "c d<|endoftext|>"]):
        (alone,) = log_probs(gpt2, texts[0], [hook])
        np.testing.assert_allclose(log_probs(gpt2, texts, [hook])[0, : len(alone)], alone, atol=2e-3)


@pytest.mark.parametrize("mask", [[0, 0, 1], torch.tensor([False, True]), torch.tensor([[0, 1], [1, 0]])])
def test_a_mask_is_no_list_of_positions(model, mask):
    with pytest.raises(ValueError, match="looks like a mask"):
        mc.concept_direction(model, ["so sad"], ["so glad"]).add(1, pos=mask)
