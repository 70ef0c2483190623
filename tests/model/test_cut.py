"""The third verb, against whole `transformers` passes. The tiny tokenizer has a token for each byte."""

import re

import plain_cuts
import pytest
import tiny
import torch

import mindcraft_tl as mc
from mindcraft_tl.base.pairs import PromptPair
from mindcraft_tl.model.cut import cut, measure_reading, reading_heads
from mindcraft_tl.model.fast import twin as layouts
from mindcraft_tl.model.read import ask
from mindcraft_tl.model.setup import Setup

pytestmark = pytest.mark.model
TEXT, SWAP = "a cat and a cat, so it", mc.Swap("cat", "horse")
ANSWERS = [None, ("x", "y"), (" sat", (" ran", "!", "?"))]


def by_hand(hf, setup, pair):
    """The arguments of the plain computation: the word is its bytes and the space before them."""
    prompts = setup.tokens(pair.prompts)
    shown = ["".join("#" if token < 2 else setup.model.tokenizer.decode([token]) for token in each) for each in prompts]
    hidden = [[pos for match in re.finditer(" ?cat| ?horse", each) for pos in range(*match.span())] for each in shown]
    sets = [[each] if isinstance(each, str) else each for each in pair.answers or ()]
    answers = [[setup.model.tokenizer.encode(one, add_special_tokens=False) for one in each] for each in sets]
    return hf, *prompts, hidden, answers or None


def check(setup, hf, answers=ANSWERS, text=TEXT):
    pairs = ask(setup, [PromptPair.swapped(text, SWAP, each) for each in answers])
    for pair, (effect, found) in zip(pairs, measure_reading(setup, pairs), strict=True):
        expected = plain_cuts.distances(*by_hand(hf, setup, pair))
        assert max(expected) - min(expected) > 0.01, "the cuts should differ"
        assert found.tolist() == pytest.approx(expected, abs=1e-3)
        assert effect.size == pytest.approx(expected[-1], abs=1e-3)


@pytest.mark.parametrize("name", ["gpt2", "llama", "mistral-window"])
def test_distances_on_both_classes(name, load_tiny, tiny_folder):
    check(Setup(load_tiny(name)), tiny.plain_model(tiny_folder(name)))


@pytest.mark.parametrize(
    "name",
    ["neox", "gemma2", "gemma2-window", "phi3", "llama-dynamic", "bloom", "gptj", "opt", "falcon", "mpt", "gpt-oss"],
)
def test_distances_across_families(name, tiny_folder):
    check(Setup(mc.load(tiny_folder(name), device="cpu")), tiny.plain_model(tiny_folder(name)), [None])


def test_a_word_that_opens_the_text_and_a_chat_template(model, tiny_folder):
    hf = tiny.plain_model(tiny_folder("llama"))
    check(Setup(model, prepend_bos=True), hf, [None], "cat is a")
    check(Setup(model, chat=True), hf, [None], "I saw a cat")


def test_small_passes_give_the_same(model, tiny_folder, monkeypatch):
    monkeypatch.setattr(layouts, "TOKEN_BUDGET", 12)
    check(Setup(model), tiny.plain_model(tiny_folder("llama")))


def test_hooks_act_in_every_cut(model, tiny_folder):
    hf = tiny.plain_model(tiny_folder("llama"))
    hf.model.layers[1].mlp.register_forward_hook(lambda module, args, out: out * 3)
    check(Setup(model, fwd_hooks=[("blocks.1.hook_mlp_out", lambda out, hook: out * 3)]), hf)


@pytest.mark.parametrize("answers", ANSWERS[:2])
def test_one_head_at_a_time(answers, model, tiny_folder):
    setup, hf = Setup(model), tiny.plain_model(tiny_folder("llama"))
    (pair,) = ask(setup, [PromptPair.swapped(TEXT, SWAP, answers)])
    ((effect, lost),), (*given, tokens) = reading_heads(setup, [pair], [0, 2]), by_hand(hf, setup, pair)
    left = [[plain_cuts.distance(*given, [layer], tokens, head) for head in range(4)] for layer in (0, 2)]
    assert lost.abs().max() > 0.01
    torch.testing.assert_close(effect.size - lost, torch.tensor(left), atol=1e-3, rtol=0)


@pytest.mark.parametrize(("name", "width"), [("llama", 48), ("gemma2", 264)])
def test_weights_and_features_give_the_distances(name, width, tiny_folder):
    setup, hf = Setup(mc.load(tiny_folder(name), device="cpu")), tiny.plain_model(tiny_folder(name))
    _, text, other, hidden, _ = by_hand(hf, setup, PromptPair.swapped(TEXT, SWAP))
    outputs = cut(setup, [text, other], hidden, range(4))
    p, q = outputs.weights(outputs[6:].logits().softmax(-1)).double()
    assert len(p) == width
    found = outputs.features().double().view(4, 2, -1).diff(dim=1)[:, 0] @ (q - p)
    assert found.tolist() == pytest.approx(plain_cuts.distances(hf, text, other, hidden), abs=1e-3)


@pytest.mark.parametrize("name", ["lfm2", "jamba", "falcon-h1"])
def test_another_route_is_refused_by_name(name, tiny_folder):
    with pytest.raises(ValueError, match=f"{name.replace('-', '_')} model.*another route"):
        cut(Setup(mc.load(tiny_folder(name), device="cpu")), [(0, 5, 6)], [[1]], [0])


def test_an_unknown_route_is_found_by_trying(tiny_folder):
    model = mc.load(tiny_folder("olmo"), device="cpu")
    model.blocks[1].mlp.original_component.act_fn = torch.nn.Softmax(dim=1)  # over positions
    with pytest.raises(ValueError, match="another route"):
        cut(Setup(model), [(0, 5, 6)], [[1]], [0])


def test_a_closing_word_has_no_reader(model):
    setup = Setup(model)
    with pytest.raises(ValueError, match="'cat' ends the prompt.*Add a few words"):
        measure_reading(setup, ask(setup, [PromptPair.swapped("I saw a cat ", SWAP)]))
