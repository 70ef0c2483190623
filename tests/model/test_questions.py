"""What is measured is what was asked: spaces, sets of answers, foils, and patches taken together."""

import plain_shares
import pytest
import tiny
import torch

import mindcraft_tl as mc
from mindcraft_tl.base.pairs import PromptPair
from mindcraft_tl.model import sites
from mindcraft_tl.model.effect import measure_effects, measure_shares
from mindcraft_tl.model.read import ask
from mindcraft_tl.model.setup import Setup
from mindcraft_tl.model.sites import RESID_OUT
from mindcraft_tl.model.trial import Patch

FRANCE = mc.Swap("France", "Italy")


@pytest.mark.parametrize("end", ["", " ", "   ", "\u00a0"])
@pytest.mark.parametrize("lead", [" ", "  ", "\u00a0"])
def test_spacing_asks_one_question(end, lead, gpt2):
    typed = PromptPair.swapped(
        f"The capital of France is{end}", FRANCE, (f"{lead}Paris ", f"{'' if end else lead}Rome")
    )
    (asked,) = ask(Setup(gpt2), [typed])
    assert (asked.text, asked.answers, asked.after) == ("The capital of France is", (" Paris", " Rome"), 3)


def test_a_closing_space_stays_only_where_it_is_meant(gpt2, monkeypatch):
    setup = Setup(gpt2)
    pairs = [PromptPair.swapped("France is ", FRANCE), PromptPair("It is", "It is "), PromptPair("a:\n  ", "b:\n  ")]
    assert [pair.counterfactual for pair in ask(setup, pairs)] == ["Italy is", "It is ", "b:\n  "]
    space = torch.eye(gpt2.cfg.d_vocab, 1).roll(gpt2.to_single_token(" ")).T.repeat(2, 1)
    monkeypatch.setattr("mindcraft_tl.model.read.predict", lambda *_: space)
    assert ask(setup, pairs[:1])[0].counterfactual == "Italy is "


def test_sets_are_summed_once_and_a_foil_asks_less(gpt2):
    setup, text = Setup(gpt2), "When Tom and Anna left, Anna gave it to"
    other = "When Sue and Tom left, Jim gave it to"
    answers = [(" Tom", " Anna"), (" Tom", mc.Foil(" Anna")), (" Tom", [" Anna", " Anna Smith", " Sue"])]
    pairs = ask(setup, [PromptPair(text, other, each) for each in answers])
    plain, foiled, summed = (effect for effect, _ in measure_effects(setup, pairs))
    assert (plain.solved, foiled.solved) == (False, True) and plain.size == foiled.size
    with torch.no_grad():
        chances = gpt2(text)[0, -1].softmax(-1)
    tom, anna, sue = (gpt2.to_single_token(name) for name in (" Tom", " Anna", " Sue"))
    assert float(summed.answers[0, 1].exp()) == pytest.approx(float(chances[anna] + chances[sue]), rel=1e-3)
    assert foiled.predicted == (chances.argmax() == tom) and plain.predicted is False


@pytest.mark.parametrize(
    ("answers", "message"), [(("a" * 10**7, "b"), "10,000,000 characters"), ((" a", "\u00a0a"), "Both answers are")]
)
def test_bad_answers(answers, message, gpt2):
    with pytest.raises(ValueError, match=message):
        ask(Setup(gpt2), [PromptPair("x y", "x z", answers)])


@pytest.mark.model
@pytest.mark.parametrize("streams", [[], [1, 2]])
def test_patches_of_several_layers_together(streams, model, tiny_folder):
    setup, hf = Setup(model), tiny.plain_model(tiny_folder("llama"))
    (pair,) = ask(setup, [PromptPair("a cat is", "a dog is", ("xy", "z"))])
    word, late = range(3, 6), range(6, 8)
    patches = [
        Patch(sites.HEAD_OUT, 2, late, late, 1),
        Patch(sites.HEAD_OUT, 0, word, word, 3),
        Patch(sites.MLP_OUT, 1, word, word),
    ]
    patches += [Patch(RESID_OUT, layer, range(5 + layer, 6 + layer), range(5 + layer, 6 + layer)) for layer in streams]
    ((_, shares),) = measure_shares(setup, [pair], [[patches]])

    answers = [tuple(model.tokenizer.encode(each, add_special_tokens=False)) for each in pair.answers]
    reference, blocks = plain_shares.Reference(hf, *pair.tokens, answers), hf.model.layers
    theirs = reference.clean(pair.tokens[1])[1]

    def put(key, rows, columns=slice(None)):
        def change(values):
            values[0, rows, columns] = theirs[key][rows, columns]

        return change

    for layer, rows, columns in ((2, slice(6, 8), slice(12, 24)), (0, slice(3, 6), slice(36, 48))):
        change = put(("heads", layer), rows, columns)
        blocks[layer].self_attn.o_proj.register_forward_pre_hook(lambda _, args, change=change: change(args[0]))
    blocks[1].mlp.register_forward_hook(lambda _, args, out: put(("mlp", 1), slice(3, 6))(out))
    for n in streams:
        blocks[n].register_forward_hook(lambda _, args, out, n=n: put(("stream", n), 5 + n)(out))
    patched = reference.metric(lambda ending: plain_shares.run(hf, (*pair.tokens[0], *ending))[0])
    assert float(shares) == pytest.approx((patched - reference.base) / reference.effect, abs=1e-3)


def test_noise_from_a_private_generator_is_refused(model):
    noise = torch.Generator().manual_seed(0)
    hook = "blocks.0.hook_resid_pre", lambda x, hook: x + torch.randn(x.shape, generator=noise)
    setup = Setup(model, fwd_hooks=[hook])
    with pytest.raises(ValueError, match="in one run and .* in the next"):
        measure_shares(setup, ask(setup, [PromptPair("a cat is", "a dog is", ("x", "y"))]), [[]])
