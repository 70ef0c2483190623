"""Ablation and patching against the same edits on plain `transformers`."""

import numpy as np
import plain_heads
import pytest
import tiny
import torch
from plain_heads import plain_llama  # noqa: F401

import mindcraft_tl as mc
from tests.model.engine.test_hooks import state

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
    hooks = mc.ablate_heads(model, HEADS, REFERENCE)
    means = torch.cat([plain_heads.run(hf, model.to_tokens(text))[1][:, 0, 1:] for text in REFERENCE], 1).mean(1)
    expected = plain_heads.run(hf, tokens, editing(slice(1, None), means))[0]
    np.testing.assert_allclose(log_probs(model, tokens, hooks), expected, atol=2e-5)
    assert not np.allclose(bare, expected, atol=1e-2) and state(model) == before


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


def test_generating_with_a_cache_equals_one_pass_over_the_result(either_order):
    model = either_order
    tokens, options = model.to_tokens(TEXT), {"do_sample": False, "stop_at_eos": False, "verbose": False}
    heads = list(np.ndindex(4, 4))
    ablation = mc.ablate_heads(model, heads, REFERENCE)
    patch = [mc.patch_heads(model, heads, REFERENCE[1], [3, 9], [at, 5]) for at in (-1, tokens.shape[1] - 1)]
    for generating, whole in ((ablation, ablation), patch):
        steps = []
        with model.hooks(fwd_hooks=[*generating, ("blocks.3.hook_resid_post", lambda x, hook, to=steps: to.append(x))]):
            written = model.generate(tokens, max_new_tokens=6, use_past_kv_cache=True, **options)
        with torch.no_grad(), model.hooks(fwd_hooks=whole):
            expected = model.run_with_cache(written[:, :-1])[1]["blocks.3.hook_resid_post"]
        assert steps[-1].shape[1] == 1
        np.testing.assert_allclose(torch.cat(steps, 1), expected, atol=1e-4)


def test_ablation_spares_the_first_real_token_under_left_padding(either_order):
    model = either_order
    tokens, hooks = model.to_tokens(TEXT), mc.ablate_heads(model, HEADS, REFERENCE)
    padded = torch.cat([torch.ones(1, 3, dtype=torch.long), tokens], 1)
    found = log_probs(model, padded, hooks, attention_mask=(padded != 1).long())[:, 3:]
    np.testing.assert_allclose(found, log_probs(model, tokens, hooks), atol=1e-4)


def test_hooks_that_read_the_mask_leave_nothing_on_either_model(tiny_folder):
    model, other = (mc.load(tiny_folder("gptj"), device="cpu") for _ in range(2))
    hooks, attention = mc.ablate_heads(model, HEADS, REFERENCE), model.blocks[0].attn.original_component
    log_probs(model, TEXT, hooks)
    with pytest.raises(ValueError, match="made for another model"):
        log_probs(other, TEXT, hooks)
    assert not attention._forward_pre_hooks and not mc.concept_tree(model, TEXT, "red/big").run.hooked


def test_conversations_and_padded_rows_are_the_prompts_they_hold(model):
    chat, typed = [{"role": "system", "content": "Hi"}, {"role": "user", "content": "kite"}], "<s>[Hi][kite]>"
    for make, given, same in [
        (mc.ablate_heads, chat, typed),
        (mc.ablate_heads, [chat, TEXT], [typed, TEXT]),
        (mc.ablate_heads, model.to_tokens(REFERENCE), REFERENCE),
        (mc.patch_heads, chat, typed),
    ]:
        assert log_probs(model, TEXT, make(model, HEADS, given)).equal(log_probs(model, TEXT, make(model, HEADS, same)))


def test_a_tree_takes_the_hooks(model):
    hooks = mc.ablate_heads(model, [(0, head) for head in range(4)], REFERENCE)
    bare, ablated = (mc.concept_tree(model, TEXT, "red/big", "raw", fwd_hooks=each).scores for each in ([], hooks))
    assert bare[0, 1] < 0.999 and ablated[0, 1] == pytest.approx(1)  # nothing reaches the last token through layer 0


def test_bad_input(model):
    for call, error, message in [
        (lambda: mc.ablate_heads(model, [(4, 0)]), ValueError, "layer=4 is out of range"),
        (lambda: mc.ablate_heads(model, HEADS, []), ValueError, "no mean"),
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
