"""The head scan against one patched pass for each head."""

from contextlib import nullcontext

import numpy as np
import plain_heads
import pytest
import tiny
import torch

import mindcraft_tl as mc
from mindcraft_tl.heads.prompts import as_prompts
from mindcraft_tl.model import patch as run_trials
from mindcraft_tl.model.fast import twin as layouts
from mindcraft_tl.model.setup import Setup
from tests.model.test_hooks import by_position, state

pytestmark = pytest.mark.model
CLEAN, CORRUPT = torch.randint(2, 258, (2, 2, 12), generator=torch.Generator().manual_seed(0))
ANSWER = torch.tensor([40, 77])


def assert_exact(model, folder, patch_at, read_at):
    base, patched = plain_heads.patched(tiny.plain_model(folder), CLEAN, CORRUPT, ANSWER, patch_at, read_at)
    expected = (patched - base[:, None]).mean(0).reshape(4, 4)
    assert expected.abs().max() > 1e-3
    found = mc.scan_heads(model, CLEAN, CORRUPT, ANSWER, patch_at, read_at, "logprob")
    np.testing.assert_allclose(found, expected, atol=1e-5)
    return (patched.exp() - base.exp()[:, None]).mean(0).reshape(4, 4)


@pytest.mark.parametrize("name", tiny.ARCHITECTURES)
def test_every_architecture(tiny_folder, name):
    assert_exact(mc.load(tiny_folder(name), device="cpu"), tiny_folder(name), -2, -1)


@pytest.mark.parametrize(
    ("name", "patch_at", "read_at"),
    [
        ("llama", -1, -1),
        ("llama", 0, 11),
        ("gpt2", 3, -4),
        ("mistral", 1, -1),
        ("mistral-window", 4, 6),
        ("qwen2", -2, -2),
    ],
)
def test_positions_and_probabilities_on_both_classes(load_tiny, tiny_folder, name, patch_at, read_at):
    model = load_tiny(name)
    expected = assert_exact(model, tiny_folder(name), patch_at, read_at)
    np.testing.assert_allclose(mc.scan_heads(model, CLEAN, CORRUPT, ANSWER, patch_at, read_at), expected, atol=2e-7)


def test_a_small_budget_bounds_each_pass_and_changes_nothing(model, tiny_folder, monkeypatch):
    sizes, real = [], run_trials.run_pass
    monkeypatch.setattr(layouts, "TOKEN_BUDGET", 10)
    monkeypatch.setattr(run_trials, "run_pass", lambda *args: sizes.append(len(args[1].tokens[0])) or real(*args))
    assert_exact(model, tiny_folder("llama"), -2, -1)
    assert sizes == [12 + 10, 12 + 10, 12 + 4] * 2


def test_gpt2(gpt2):
    clean, corrupt = gpt2.to_tokens(" red cat fog pin red cat"), gpt2.to_tokens(" one two six ten red cat")
    answer, heads = torch.tensor([gpt2.to_single_token(" fog")]), [(0, 1), (4, 11), (5, 1), (7, 7), (10, 7), (11, 3)]
    exact = tiny.plain_model("openai-community/gpt2").double()  # in float32 it is itself off by 3e-5
    base, patched = plain_heads.patched(exact, clean, corrupt, answer, -2, -1, heads)
    found = mc.scan_heads(gpt2, clean, corrupt, answer, metric="logprob")
    np.testing.assert_allclose([found[head] for head in heads], (patched - base)[0], atol=3e-5)


def by_hand(model, hooks):
    expected = torch.zeros(4, 4)
    with torch.no_grad(), model.hooks(fwd_hooks=hooks):
        cache = model.run_with_cache(CLEAN[:1])[1]
        for layer, head in np.ndindex(4, 4):

            def patch(z, hook, head=head, layer=layer):
                z[0, -3, head] = cache[f"blocks.{layer}.attn.hook_z"][0, -3, head]

            logits = model.run_with_hooks(CORRUPT[:1], fwd_hooks=[(f"blocks.{layer}.attn.hook_z", patch)])
            expected[layer, head] = (logits.log_softmax(-1) - model(CORRUPT[:1]).log_softmax(-1))[0, -2, ANSWER[0]]
    return expected


@pytest.mark.parametrize("attached", [False, True])
def test_hooks_act_as_in_run_with_hooks(model, attached):
    hook, inputs = ("blocks.1.hook_resid_pre", by_position), (CLEAN[:1], CORRUPT[:1], ANSWER[:1], -3, -2, "logprob")
    expected = by_hand(model, [hook])
    assert not torch.allclose(mc.scan_heads(model, *inputs), expected, atol=1e-4)
    if attached:
        model.add_hook(*hook)
    before = state(model)
    np.testing.assert_allclose(mc.scan_heads(model, *inputs, fwd_hooks=[] if attached else [hook]), expected, atol=1e-5)
    assert state(model) == before


def test_folded_weights(tiny_folder):
    model = mc.load(tiny_folder("gpt2"), device="cpu")
    model.enable_compatibility_mode(disable_warnings=True)
    found = mc.scan_heads(model, CLEAN[:1], CORRUPT[:1], ANSWER[:1], -3, -2, "logprob")
    np.testing.assert_allclose(found, by_hand(model, []), atol=1e-5)


def test_no_change_in_is_no_change_out_and_the_model_is_left_as_found(load_tiny):
    model = load_tiny("gpt2").train()  # has dropout
    before = model(CLEAN).shape, state(model)  # on 3.9, a Bridge's first pass installs hooks of its own
    assert mc.scan_heads(model, CLEAN, CLEAN, ANSWER, metric="logprob").abs().max() < 1e-5
    assert (model(CLEAN).shape, state(model)) == before
    assert not any(block._forward_pre_hooks for block in model.blocks)


def test_half_precision_is_unembedded_in_float32(tiny_folder):
    from mindcraft_tl.model.outputs import Outputs

    model = mc.load(tiny_folder("llama"), "bfloat16", "cpu")
    with torch.no_grad():
        normed = model.run_with_cache(CLEAN)[1]["ln_final.hook_out"][:, 4]
        logits = Outputs(model, "unembed.hook_in", normed).logits()
        np.testing.assert_allclose(logits, normed.float() @ model.W_U.float(), atol=1e-5)
    exact = mc.scan_heads(mc.load(tiny_folder("llama"), device="cpu"), CLEAN, CORRUPT, ANSWER, -1, -1, "logprob")
    np.testing.assert_allclose(mc.scan_heads(model, CLEAN, CORRUPT, ANSWER, -1, -1, "logprob"), exact, atol=0.05)


def test_a_layer_without_heads_is_refused(tiny_folder, monkeypatch):
    model = mc.load(tiny_folder("llama"), device="cpu")
    hooks = {name: point for name, point in model.hook_dict.items() if name != "blocks.2.attn.hook_z"}
    monkeypatch.setattr(type(model), "hook_dict", hooks)
    for call in (lambda: mc.scan_heads(model, CLEAN, CORRUPT, ANSWER), lambda: mc.lens(model, [(0, 0)])):
        with pytest.raises(ValueError, match=r"no attention heads in layers \[2\]"):
            call()


def test_bad_input(model):
    good = {"clean": CLEAN, "corrupt": CORRUPT, "answer": ANSWER}
    for change, error, message in [
        ({"clean": "a text"}, ValueError, "1 clean prompts, 2 corrupt"),
        ({"clean": CLEAN.tolist()}, TypeError, "token ids"),
        ({"clean": CLEAN.float()}, TypeError, "float32"),
        ({"clean": CLEAN[None]}, ValueError, r"\[example, pos\]"),
        ({"clean": CLEAN[:0]}, ValueError, "empty"),
        ({"corrupt": CORRUPT[:, 1:], "patch_at": 11}, ValueError, "patch_at=11 is out of range"),
        ({"answer": ["no", "x"]}, ValueError, "'no' is not one token"),
        ({"answer": ANSWER[:1]}, ValueError, "one answer"),
        ({"answer": torch.tensor([3, -1])}, ValueError, "token -1, outside the vocabulary"),
        ({"clean": CLEAN.repeat(1, 30)}, ValueError, "context window"),
        ({"patch_at": 12}, ValueError, "patch_at=12 is out of range"),
        ({"read_at": -3}, ValueError, "comes before"),
        ({"metric": "logit"}, ValueError, "Unknown metric"),
        ({"fwd_hooks": [("blocks.0.hook_resid_post", lambda x, hook: x * torch.nan)]}, ValueError, "NaN"),
    ]:
        with pytest.raises(error, match=message):
            mc.scan_heads(model, **good | change)


@pytest.mark.parametrize("side", ["right", "left"])
def test_prompts_of_any_lengths_are_scanned_without_padding(model, side):
    clean, corrupt, answers = ["a long red kite, a", "so a"], ["a long tan boat, a", "to be a"], ["k", "x"]
    alone = [
        mc.scan_heads(model, model.to_tokens(a), model.to_tokens(b), torch.tensor([model.to_single_token(c)]))
        for a, b, c in zip(clean, corrupt, answers, strict=True)
    ]
    expected = torch.stack(alone).mean(0)
    assert expected.abs().max() > 1e-5
    torch.testing.assert_close(mc.scan_heads(model, clean, corrupt, answers), expected, atol=1e-8, rtol=1e-3)
    model.tokenizer.padding_side = side
    padded = model.to_tokens(clean), model.to_tokens(corrupt)
    torch.testing.assert_close(mc.scan_heads(model, *padded, answers), expected, atol=1e-8, rtol=1e-3)
    with pytest.warns(UserWarning, match="Every row of clean ends in") if side == "right" else nullcontext():
        cut = mc.scan_heads(model, padded[0][1:], corrupt[1], answers[1])
    torch.testing.assert_close(cut, alone[1], atol=1e-8, rtol=1e-3)


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("bos", [True, False])
def test_padding_that_is_also_the_bos_token(gpt2, side, bos):
    texts, setup = ["The tide turned at six", "Ebb"], Setup(gpt2, bos)
    assert as_prompts(setup, "clean", gpt2.to_tokens(texts, prepend_bos=bos, padding_side=side)) == setup.tokens(texts)


def test_conversations(model):
    chats = [[{"role": "system", "content": "Hi"}, {"role": "user", "content": word}] for word in ("kite", "a boat")]
    typed = ["<s>[Hi][kite]>", "<s>[Hi][a boat]>"]
    expected = mc.scan_heads(model, *typed, "k", metric="logprob")
    assert expected.abs().max() > 1e-3 and mc.scan_heads(model, *chats, "k", metric="logprob").equal(expected)
    both = [mc.scan_heads(model, each, each[::-1], ["k", "b"]) for each in (chats, typed)]
    assert both[0].equal(both[1])
