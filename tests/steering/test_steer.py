"""Directions from lists, their files, and steered text against a plain loop on `transformers`."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import plain_heads
import pytest
import tiny
import torch
from explained import assert_explained
from pictures import assert_legible, by_gid
from plain_heads import plain_llama  # noqa: F401

import mindcraft_tl as mc
from mindcraft_tl.base.storage import write_result
from mindcraft_tl.steering.check import with_random
from tests.model.test_hooks import state

pytestmark = pytest.mark.model
SAD, GLAD, TEXT = ["I am sad", "So dull", "No."], ["I am glad!", "What fun!"], "The day is"
GREEDY = {"max_new_tokens": 6, "do_sample": False, "stop_at_eos": False, "verbose": False, "output_logits": True}


@torch.no_grad()
def plain_writing(hf, tokens, block, vector, places, count=6):
    """Greedy, with a whole pass for each token. `vector` is added to the output of `block` at `places`."""

    def push(module, inputs, stream):
        stream[:, [place for place in places if place < stream.shape[1]]] += vector

    handle, steps = hf.model.layers[block].register_forward_hook(push), []
    for _ in range(count):
        steps.append(hf(tokens, use_cache=False).logits[0, -1])
        tokens = torch.cat([tokens, steps[-1].argmax().view(1, 1)], 1)
    handle.remove()
    return tokens[0, -count:], torch.stack(steps).log_softmax(-1)


def test_two_lists_give_the_difference_of_their_means(model, llama_hf):
    def mean(texts):
        return np.mean([plain_heads.states(llama_hf, text)[:, -1] for text in texts], axis=0)

    direction = mc.concept_direction(model, SAD, GLAD)
    np.testing.assert_allclose(direction.after_blocks, mean(GLAD) - mean(SAD), atol=1e-4)
    np.testing.assert_allclose(direction.residual[1:], direction.after_blocks[:-1], atol=1e-6)
    frame = direction.to_frame()
    assert frame["residual_consistency"].isna().all() and frame["after_block"].tolist() == [-1, 0, 1, 2]
    assert "layer" not in direction.table() and "from 3 prompts to 2" in repr(direction)
    chats = [[[{"role": "user", "content": text}] for text in side] for side in (SAD, GLAD)]
    spoken = mc.concept_direction(model, *chats)
    typed = [[f"[{text}]>" for text in side] for side in (SAD, GLAD)]
    np.testing.assert_allclose(spoken.after_blocks, mean(typed[1]) - mean(typed[0]), atol=1e-4)
    assert "chat template" in spoken.notes[0]


def test_lists_that_spell_out_a_swap_equal_it(model):
    texts, others = (["a cat sat", "my cat ran"], ["a dog sat", "my dog ran"])
    swapped, listed = mc.concept_direction(model, texts, ("cat", "dog")), mc.concept_direction(model, texts, others)
    assert listed.to_frame().equals(swapped.to_frame()) and listed.swap is None
    checks = (
        mc.steering_check(model, swapped, "the {} is"),
        mc.steering_check(model, listed, "the cat is", "the dog is"),
    )
    assert checks[0].to_frame().equals(checks[1].to_frame())


PLACES = [  # TEXT has 11 tokens
    (-1, range(10, 16)),
    (5, [5]),
    (-3, [8]),
    ([2, -1], [2, *range(10, 16)]),
    (slice(None), range(16)),
    (slice(-4, None), range(7, 16)),
    (slice(3, -2), range(3, 9)),
    (slice(12, 14), [12, 13]),
]


def test_hooks_act_at_the_same_tokens_with_and_without_a_cache(model, llama_hf):
    direction, tokens = mc.concept_direction(model, SAD, GLAD), model.to_tokens(TEXT)
    for pos, places in PLACES:
        written, expected = plain_writing(llama_hf, tokens, 1, 3 * direction.after_blocks[1], places)
        hooks = [direction.add(2, 3, pos=pos), direction.add(after_block=1, strength=3, pos=pos)]
        for hook, cache in ((hooks[0], True), (hooks[0], False), (hooks[1], True)):
            with model.hooks(fwd_hooks=[hook]):
                out = model.generate(tokens, use_past_kv_cache=cache, **GREEDY)
            np.testing.assert_allclose(torch.cat(out.logits).log_softmax(-1), expected, atol=2e-4)
            assert out.sequences[0, -6:].equal(written)


@pytest.mark.parametrize("space", ["residual", "value"])
def test_a_padded_batch_and_a_stream_give_one_text_too(model, space):
    hook = mc.concept_direction(model, SAD, GLAD).remove(after_block=1, space=space, pos=[-3, -1])
    with model.hooks(fwd_hooks=[hook]):
        a, b = (model.generate([TEXT, "It is"], use_past_kv_cache=cache, **GREEDY) for cache in (True, False))
        options = {"do_sample": False, "stop_at_eos": False, "verbose": False, "max_tokens_per_yield": 99}
        streams = [
            model.generate_stream(model.to_tokens(TEXT), 6, use_past_kv_cache=c, **options) for c in (True, False)
        ]
        assert torch.cat(list(streams[0]), 1).equal(torch.cat(list(streams[1]), 1))
    np.testing.assert_allclose(torch.stack(a.logits), torch.stack(b.logits), atol=2e-4)
    assert not np.allclose(a.logits[-1], model.generate([TEXT, "It is"], **GREEDY).logits[-1], atol=1e-3)


@torch.no_grad()
def test_a_hook_does_not_remember_an_earlier_prompt(model, llama_hf):
    direction, tokens = mc.concept_direction(model, SAD, GLAD), model.to_tokens(TEXT)
    hook = direction.add(after_block=1)
    with model.hooks(fwd_hooks=[hook]):
        model.generate(tokens[:, :-3], **GREEDY)
        model(tokens[:, :-1])
        found = model(tokens)[0, -1].log_softmax(-1)
    expected = plain_writing(llama_hf, tokens, 1, direction.after_blocks[1], [10], count=1)[1][0]
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize("hooks", [[], [("blocks.0.hook_resid_pre", lambda x, hook: x)]])
def test_texts_and_their_fluency_against_a_plain_loop(model, llama_hf, hooks):
    direction, tokens = mc.concept_direction(model, SAD, GLAD), model.to_tokens(TEXT)
    frame = mc.steer(model, direction, ["Hi", TEXT], 2, [3, -1], max_new_tokens=6, seed=5, fwd_hooks=hooks).to_frame()
    vectors = with_random(direction.after_blocks[2][None], 1, 5)[:, 0]
    rows = frame[frame["prompt"] == 1].set_index("strength")
    assert rows.index.tolist() == [-1, 0, 3] and rows["steered"].nunique() == 3
    for strength, row in rows.iterrows():
        for vector, text, prefix in zip(vectors, ("steered", "random"), ("", "random_"), strict=True):
            written, _ = plain_writing(llama_hf, tokens, 2, strength * vector, range(10, 16))
            with torch.no_grad():
                logits = llama_hf(torch.cat([tokens[0], written])[None]).logits[0, 10:-1]
            assert row[text] == tiny.tokenizer().decode(written)
            surprise = torch.nn.functional.cross_entropy(logits, written)
            assert row[f"{prefix}perplexity"] == pytest.approx(float(surprise.exp()), rel=1e-3)
            assert row[f"{prefix}repeats"] == 1 - len(written.unfold(0, 3, 1).unique(dim=0)) / 4


def test_sampling_is_seeded_shares_its_luck_and_leaves_no_trace(load_tiny):
    model = load_tiny("gpt2").train()  # has dropout
    direction = mc.concept_direction(model, SAD, GLAD)
    model(TEXT)  # on 3.9, a Bridge's first pass installs hooks of its own
    before, generator = state(model), torch.get_rng_state()
    first, again, other = (
        mc.steer(model, direction, TEXT, 1, strengths, max_new_tokens=6, temperature=1, seed=seed).to_frame()
        for strengths, seed in (([1e-6, 4], 0), (4, 0), (4, 1))
    )
    assert first.iloc[[0, 2]].reset_index(drop=True).equals(again) and not other["steered"].equals(again["steered"])
    assert first["steered"][0] == first["steered"][1] == first["random"][1]
    assert state(model) == before and torch.get_rng_state().equal(generator)


def test_a_text_ends_at_a_stop_token_and_is_shown_as_text(tiny_folder):
    model = mc.load(tiny_folder("llama"), device="cpu")
    direction = mc.concept_direction(model, SAD, GLAD)
    plain = model.generate(model.to_tokens("<b>$x$"), **GREEDY).sequences[0, -6:].tolist()
    model.original_model.generation_config.eos_token_id = [1, plain[0]]
    result = mc.steer(model, direction, "<b>$x$", 2, [8], max_new_tokens=6)
    frame, page = result.to_frame(), result._repr_mimebundle_()["text/html"]
    assert frame["steered"][0] == "" != frame["steered"][1] and frame["perplexity"].isna().tolist() == [True, False]
    assert "&lt;b&gt;$x$" in page and "nothing written" in page and "after block 2, counted from 0" in repr(result)
    marked_up = replace(result, _rows=frame.assign(steered="<b>hot</b>"))
    assert "&lt;b&gt;hot" in marked_up._repr_mimebundle_()["text/html"]
    assert_explained(result)
    assert_legible(result.plot())


def test_a_word_as_pos_is_its_last_token_in_each_prompt(model, llama_hf):
    direction, ends = mc.concept_direction(model, SAD, GLAD), {TEXT: 7, "A day or so": 5}
    result = mc.steer(model, direction, list(ends), 0, 9, max_new_tokens=6, pos="day")
    for (text, end), written in zip(ends.items(), result.to_frame()["steered"][1::2], strict=True):
        expected, _ = plain_writing(llama_hf, model.to_tokens(text), 0, 9 * direction.after_blocks[0], [end])
        assert written == tiny.tokenizer().decode(expected)
    assert "the last token of “day”" in result.methods() and "changed 2 of 2" in result.summary()
    for prompts, message in [([TEXT, "The Day"], "Did you mean 'Day'"), ("day by day", r"pos=\[3, 10\]")]:
        with pytest.raises(ValueError, match=message):
            mc.steer(model, direction, prompts, 0, pos="day")


def test_a_score_is_tabled_drawn_and_summed_up(model):
    direction, prompts = mc.concept_direction(model, SAD, GLAD), [f"Day {number}" for number in range(6)]
    result = mc.steer(model, direction, prompts, 1, [2], max_new_tokens=3, score=lambda text: sum(map(ord, text)))
    frame = result.to_frame()
    for text, score in (("steered", "score"), ("random", "random_score")):
        assert frame[score].tolist() == [sum(map(ord, written)) for written in frame[text]]
        (line,) = by_gid(result.plot(), score)
        np.testing.assert_allclose(line.get_ydata(), [frame[score][::2].mean(), frame[score][1::2].mean()])
    assert_explained(result)
    assert_legible(result.plot())

    def summary(gains, perplexity=5):
        rows = frame.assign(perplexity=[5, perplexity] * 6, repeats=0, random_score=0, score=np.repeat(gains, 2))
        return replace(result, _rows=rows).summary()

    assert "does differ from" in summary([5, 6, 5, 4, 6, 5]) and "cannot be told" in summary([5, -6, 5, -4, 6, -5])
    assert "does not change the score" in summary([0] * 6) and "breaks at strength 2" in summary([1] * 6, 99)
    for score, error in ((3, TypeError), (str, ValueError), (lambda text: np.nan, ValueError)):
        with pytest.raises(error, match="score"):
            mc.steer(model, direction, TEXT, 1, 1, max_new_tokens=1, score=score)


def test_line_breaks_and_indentation_are_shown(model):
    result = mc.steer(model, mc.concept_direction(model, SAD, GLAD), TEXT, 1, 1, max_new_tokens=1)
    code = replace(result, _rows=result.to_frame().assign(steered="if a:\n\tb\n\n  c\x1b"))
    assert "    if a:\n        b\n\n      c\\x1b\n" in repr(code)
    assert 'pre-wrap">if a:\n    b\n\n  c\\x1b<' in code._repr_mimebundle_()["text/html"]


def test_the_check_counts_after_block_and_can_say_no(model):
    direction = mc.concept_direction(model, SAD[:1], GLAD[:1])
    check = mc.steering_check(model, direction, SAD[:1], GLAD[:1])
    assert check.plot().axes[0].lines[0].get_xdata().tolist() == check.table()["after_block"].tolist() == [-1, 0, 1, 2]
    assert "layer" not in check.table() and "1 of which built the direction" in check.methods()
    working = replace(check, steered=torch.tensor([0, 0.2, 0.9, 0.3]), random=torch.zeros(1, 4))
    assert "steers the next token. At best, after block 1, it brings about 90 %" in working.summary()
    assert "does not steer" in replace(working, random=torch.ones(1, 4)).summary()
    assert direction.add(after_block=-1)[0] == direction.add(0)[0]


def test_a_flows_layer_is_where_steering_works(gpt2):
    texts = ["The capital of France is", "The capital of Italy is"]
    layer = mc.concept_flow(gpt2, *texts, answers=(" Paris", " Rome")).arrives
    direction = mc.concept_direction(gpt2, texts[:1], texts[1:])
    shares = mc.steering_check(gpt2, direction, *texts, n_random=1).to_frame().set_index("after_block")["steered"]
    assert shares[layer - 1] < 0.5 < shares[layer]


def test_saving_and_loading(tiny_folder, tmp_path):
    model, path = mc.load(tiny_folder("llama"), device="cpu"), tmp_path / "a.mcdirection"
    chat = [{"role": "user", "content": "a cat, a cat"}]
    for given in ((SAD, GLAD), (chat, mc.Swap("cat", "dog", occurrence=1))):
        (direction := mc.concept_direction(model, *given)).save(path)
        loaded = mc.Direction.load(path)
        assert (
            repr(loaded) == repr(direction) and loaded.sides == direction.sides and loaded.value.equal(direction.value)
        )
        texts = [mc.steer(model, each, "Hi", 3, 2, max_new_tokens=2).to_frame() for each in (loaded, direction)]
        assert texts[0].equals(texts[1])
    path.write_bytes(path.read_bytes()[:-1] + b"!")
    write_result(tmp_path / "new", "concept direction", 3, "{}", {"other": torch.zeros(1)})
    write_result(tmp_path / "bare", "concept direction", 1, "{}", {"other": torch.zeros(1)})
    for name, message in [(path.name, "checksum"), ("new", "Upgrade"), ("bare", "incomplete")]:
        with pytest.raises(ValueError, match=message):
            mc.Direction.load(tmp_path / name)


def test_format_version_1_still_loads(tiny_folder):
    old = mc.Direction.load(Path(__file__).parents[1] / "files/direction-v1.mcdirection")
    fresh = mc.concept_direction(mc.load(tiny_folder("llama"), device="cpu"), ["a {} sat", "my {} ran"], "cat/dog")
    assert old.sides == fresh.sides
    np.testing.assert_allclose(old.after_blocks, fresh.after_blocks, atol=1e-4)


def test_bad_input(tiny_folder):
    model, other = (mc.load(tiny_folder(name), device="cpu") for name in ("llama", "gpt2"))
    direction = mc.concept_direction(model, SAD, GLAD)
    for call, error, message in [
        (lambda: mc.concept_direction(model, "a {} sat", ["cat", "dog"]), ValueError, "looks like a pair"),
        (lambda: mc.concept_direction(model, "a cat sat", ["cat/dog"]), ValueError, "looks like a pair"),
        (lambda: mc.concept_direction(model, SAD, ("a", "b", "c")), ValueError, "as a list"),
        (lambda: mc.concept_direction(model, SAD, SAD[::-1]), ValueError, "same prompts"),
        (lambda: mc.concept_direction(model, SAD, []), ValueError, "there are 0"),
        (lambda: mc.concept_direction(model, SAD, iter(lambda: "a", None)), ValueError, "10,000"),
        (lambda: mc.concept_direction(model, SAD, [{"role": "user", "content": "a"}]), ValueError, "chat=True"),
        (lambda: direction.add(), TypeError, "either layer"),
        (lambda: direction.add(1, after_block=1), TypeError, "either layer"),
        (lambda: direction.add(after_block=3, space="value"), ValueError, "from -1 to 2"),
        (lambda: direction.add(1, pos="last"), TypeError, "pos must be"),
        (lambda: model.run_with_hooks("abc", fwd_hooks=[direction.add(1, pos=4)]), ValueError, "prompt has 4 tokens"),
        (lambda: mc.steering_check(model, direction, TEXT), ValueError, "counterfactuals="),
        (lambda: mc.steering_check(model, direction, SAD, GLAD), ValueError, "3 contexts and 2"),
        (lambda: mc.steer(other, direction, TEXT, 1), ValueError, "Pass the model that made it"),
        (lambda: mc.steer(model, direction.residual, TEXT, 1), TypeError, "Expected a direction"),
        (lambda: mc.steer(model, direction, TEXT, None), TypeError, "after_block"),
        (lambda: mc.steer(model, direction, TEXT, 4), ValueError, "after_block=4 is out of range"),
        (lambda: mc.steer(model, direction, TEXT, 1, [0]), ValueError, "other than 0"),
        (lambda: mc.steer(model, direction, TEXT, 1, [float("nan")]), ValueError, "finite"),
        (lambda: mc.steer(model, direction, TEXT, 1, temperature=-1), ValueError, "temperature"),
        (lambda: mc.steer(model, direction, TEXT, 1, max_new_tokens=250), ValueError, "context window"),
    ]:
        with pytest.raises(error, match=message):
            call()
