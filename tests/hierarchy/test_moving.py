"""Moved splits against whole `transformers` passes, and on a model whose splits are known to be directions."""

from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import plain
import pytest
import tiny
import torch
from explained import assert_explained
from matplotlib import rc_context
from pictures import assert_legible
from planted_words import FRAMES, TAXONOMY, reading_model

import mindcraft_tl as mc
from mindcraft_tl.hierarchy.moving import draw_sample, split_direction, two_sets
from mindcraft_tl.steering.check import with_random

CONTEXTS = ["a {} is", "my {}, so", "{} or {} is"]
A, B = ["cat", "cot", "cut", "cab"], ["dog", "dig", "big tax", "bat"]
WORDS = [*A, *B, "hen", "ox"]
EXAMPLES = {"a": ("cat", "cot", "cut", "cab", "cub"), "b": ("hen",), "c": ("dog", "dig", "big tax"), "d": ("ox", "cat")}


@pytest.fixture(scope="module")
def llama(tiny_folder):
    return mc.load(tiny_folder("llama"), device="cpu")


@pytest.fixture(scope="module")
def hierarchy(llama):
    return mc.concept_hierarchy(llama, CONTEXTS, WORDS, layers=False)


@pytest.fixture(scope="module")
def labelled(llama):
    return replace(mc.concept_hierarchy(llama, CONTEXTS, list(EXAMPLES), layers=False), examples=EXAMPLES)


class Plain:
    """The definitions, with a whole pass for each prompt and edit. A side is a list of leaves, each a list of texts."""

    def __init__(self, hf):
        self.hf = hf
        self.unedited = cache(self.run)

    @torch.no_grad()
    def run(self, text, block, vector=0):
        """Logits by context, and the mean state at the text's last byte, which is a token."""
        logits, states = [], []
        for context in CONTEXTS:
            parts = context.split("{}")
            ends = [len(text.join(parts[:slot])) + len(text) for slot in range(1, len(parts))]

            def push(module, inputs, stream, ends=ends):
                states.append(stream[0, ends].mean(0))
                stream[0, ends] += vector

            tokens = [0, *tiny.tokenizer().encode(text.join(parts), add_special_tokens=False)]
            with plain.blocks(self.hf)[block].register_forward_hook(push):
                logits.append(self.hf(torch.tensor([tokens])).logits[0, -1].double())
        return torch.stack(logits), torch.stack(states).mean(0)

    @staticmethod
    def difference(sides, value, keep=lambda text: True):
        means = []
        for side in sides:
            leaves = [[value(text) for text in leaf if keep(text)] for leaf in side]
            means.append(torch.stack([torch.stack(leaf).mean(0) for leaf in leaves if leaf]).mean(0))
        return means[1] - means[0]

    def direction(self, sides, block, without=None):
        return self.difference(sides, lambda text: self.unedited(text, block)[1], lambda text: text != without)

    def edited(self, sides, block, draw=0):
        """The logits of each text of `sides`, by its side."""
        logits = {}, {}
        for side, sign, by_text in zip(sides, (1, -1), logits, strict=True):
            for text in (text for leaf in side for text in leaf):
                vector = with_random(self.direction(sides, block, text)[None], 2, 0)[draw, 0]
                by_text[text] = self.run(text, block, sign * vector)[0]
        return logits

    def left(self, sides, edited, keep=lambda text: True):
        """`edited` is by the sides that are measured."""
        metric = self.difference(sides, lambda text: self.unedited(text, 0)[0].softmax(-1))
        tagged = [
            [[(text, by_text) for text in leaf if keep(text)] for leaf in side]
            for side, by_text in zip(sides, edited, strict=True)
        ]
        before = self.difference(tagged, lambda item: self.unedited(item[0], 0)[0])
        after = self.difference(tagged, lambda item: item[1].get(item[0], self.unedited(item[0], 0)[0]))
        return float((metric * after).sum() / (metric * before).sum())


@pytest.fixture(scope="module")
def whole(tiny_folder):
    return Plain(tiny.plain_model(tiny_folder("llama")))


def as_leaves(*sides):
    return [[[word] for word in side] for side in sides]


@pytest.mark.model
@pytest.mark.parametrize("hooks", [[], [("blocks.0.hook_resid_pre", lambda x, hook: x)]])
def test_moved_random_and_kept_equal_whole_passes(model, whole, hooks):
    hierarchy = mc.concept_hierarchy(model, CONTEXTS, WORDS, layers=False, fwd_hooks=hooks)
    check = mc.split_check(model, hierarchy, (A, B), 1, fwd_hooks=hooks)
    sides = as_leaves(A, B)
    edits = [whole.edited(sides, 1, draw) for draw in range(3)]
    moved = [(1 - whole.left(sides, edited)) / 2 for edited in edits]
    np.testing.assert_allclose([check.moved[0], check.random[0]], [moved[0], np.mean(moved[1:])], atol=1e-4)
    both = edits[0][0] | edits[0][1]
    kept = [whole.left(as_leaves(*split.sides), (both, both)) for split in hierarchy.splits]
    np.testing.assert_allclose(check.kept[0], [*kept, 1 - 2 * moved[0]], atol=1e-3)
    assert abs(moved[0]) > 0.005 and np.ptp(kept) > 0.01


def test_the_block_is_chosen_on_words_that_are_not_scored(llama, hierarchy, whole):
    blocks = set()
    for seed in range(4):
        check = mc.split_check(llama, hierarchy, (A, B), seed=seed)
        scored, others = set(check.scored.texts), set(check.chosen_on)
        assert scored.isdisjoint(others) and scored | others >= {*A, *B}
        alone = as_leaves(others & set(A), others & set(B))
        assert check.after_block == np.argmin([whole.left(alone, whole.edited(alone, block)) for block in range(3)])
        blocks.add(check.after_block)
    assert len(blocks) > 1
    sides = as_leaves(A, B)
    left = [whole.left(sides, whole.edited(sides, block), scored.__contains__) for block in range(3)]
    np.testing.assert_allclose(check.curves[0, 0], (1 - np.array(left)) / 2, atol=1e-4)


def test_labels_count_equally_and_the_moved_text_is_held_out(llama, labelled, whole):
    split = ["a", "b"], ["c", "d"]
    sides = [[EXAMPLES[label] for label in side] for side in split]
    check = mc.split_check(llama, labelled, split, 0)
    assert check.moved[0] == pytest.approx((1 - whole.left(sides, whole.edited(sides, 0))) / 2, abs=1e-4)
    assert "11 of 11 examples" in check.notes[0] and "every label equally" in check.methods()
    direction = split_direction(llama, labelled, split)
    np.testing.assert_allclose(direction.after_blocks[2], whole.direction(sides, 2), atol=1e-4)


def test_a_sample_is_bounded_seeded_and_weights_leaves_equally(hierarchy):
    examples = {word: tuple(f"{word} {number}" for number in range(300)) for word in WORDS}
    many = replace(hierarchy, examples=examples)
    fine, coarse = two_sets(many, ("cat", "cot")), two_sets(many, (WORDS[:9], "ox"))
    first, again, other = (draw_sample(many, [fine, coarse], 4, seed) for seed in (0, 0, 1))
    assert len(first) == 16 and list(first.texts) == list(again.texts) != list(other.texts)
    contrast = first.contrast(coarse)
    assert contrast[first.holds(fine.first)].sum() == pytest.approx(-1 / 9)
    assert contrast[first.holds(coarse.first)].sum() == pytest.approx(-1)


@pytest.fixture(scope="module")
def planted():
    """Block 2 reads the coarse trait, and block 5 the fine one."""
    model = reading_model(2, 5)
    return model, mc.concept_hierarchy(model, FRAMES, TAXONOMY, layers=False)


def test_a_planted_split_changes_sides_until_it_has_been_read(planted):
    check = mc.split_check(*planted)
    assert check.blocks == (0, 1, 2, 4, 5, 6) and check.after_block < 2
    expected = [[1, 1, 0, 0, 0, 0], [1, 1, 1, 1, 0, 0], [1, 1, 1, 1, 0, 0]]
    np.testing.assert_allclose(check.curves[:, 0], expected, atol=0.03)
    np.testing.assert_allclose(check.kept[1, :3], [1, -1, 1], atol=0.05)
    assert check.to_frame()["selective"].tolist()[1:] == [True, True]
    assert "works for 3 of 3" in check.summary() and "selectivity was not tested" in check.summary()
    assert "the edit does not work" in mc.split_check(*planted, 0, after_block=3).summary()
    assert_explained(check)
    assert_legible(check.plot())
    with rc_context({"figure.figsize": (3.3, 3)}):
        assert_legible(check.plot())


def test_the_summary_says_when_an_edit_is_not_selective(planted):
    check = mc.split_check(*planted, splits=1, after_block=0)
    assert "It is selective" in check.summary()
    kept = check.kept.clone()
    kept[0, 0] = 0.7
    assert "not selective: the most changed split above it keeps 70 %" in replace(check, kept=kept).summary()


def test_two_sets_of_ones_own_are_measured_too(planted):
    """The tree's root holds more words than `coarse`, so that is a split of its own."""
    fine = ["ax1", "ax2"], ["ay1", "ay2"]
    coarse = fine[0] + fine[1], ["bx1", "by1"]
    check = mc.split_check(*planted, [coarse, fine, planted[1].splits[1].sides], 0)
    assert check.to_frame()["split"].tolist() == ["A", "B", "1"] and check.labels[-2:] == ["A", "B"]
    assert check.relations[:2, -2:].tolist() == [["across", "below"], ["above", "across"]]
    np.testing.assert_allclose(check.kept[1, -2:], [1, -1], atol=0.05)


def test_a_splits_direction_is_an_ordinary_one(llama, hierarchy, whole, tmp_path):
    split = hierarchy.splits[0]
    direction = split_direction(llama, hierarchy, 0)
    for block in range(4):
        expected = whole.direction(as_leaves(*split.sides), block)
        np.testing.assert_allclose(direction.after_blocks[block], expected, atol=1e-4)
    np.testing.assert_allclose(direction.residual[1:], direction.after_blocks[:-1], atol=1e-6)
    for same in (split, split.sides, hierarchy.between(*split.sides)):
        assert split_direction(llama, hierarchy, same).value.equal(direction.value)
    direction.save(tmp_path / "split.mcdirection")
    loaded = mc.Direction.load(tmp_path / "split.mcdirection")
    assert repr(loaded) == repr(direction) and "at the word's last token" in loaded.notes[0]
    assert "name it as pos" in mc.steer(llama, loaded, "a cat is", 1, 1, max_new_tokens=1).summary()
    with pytest.raises(ValueError, match="split_check"):
        mc.steering_check(llama, loaded, "a cat is", "a dog is")
    assert_explained(loaded)
    assert_legible(loaded.plot())


def test_format_version_2_of_a_direction_still_loads(llama, hierarchy):
    old = mc.Direction.load(Path(__file__).parents[1] / "files/direction-v2.mcdirection")
    fresh = split_direction(llama, hierarchy, (A, B))
    assert old.sides == fresh.sides
    np.testing.assert_allclose(old.after_blocks, fresh.after_blocks, atol=1e-4)


def test_bad_input(llama, hierarchy, tiny_folder):
    for options, error, message in [
        ({"splits": [A, B]}, TypeError, "tuple of two lists"),
        ({"splits": "cat"}, TypeError, "tuple of two lists"),
        ({"splits": (A, ["dgo", "dig"])}, ValueError, "Did you mean"),
        ({"splits": (A, A)}, ValueError, "no word in both"),
        ({"splits": (A, "dog")}, ValueError, "single text"),
        ({"splits": (A[:2], B[:2])}, ValueError, "Give after_block"),
        ({"splits": []}, ValueError, "from 1 to 16"),
        ({"splits": (0, 99)}, ValueError, "split=99"),
        ({"after_block": 3}, ValueError, "from 0 to 2"),
        ({"n_random": 0}, ValueError, "n_random"),
        ({"fwd_hooks": [("blocks.0.hook_resid_post", lambda x, hook: 3 * x)]}, ValueError, "does not reproduce"),
    ]:
        with pytest.raises(error, match=message):
            mc.split_check(llama, hierarchy, **options)
    with pytest.raises(ValueError, match="Pass the model"):
        split_direction(mc.load(tiny_folder("gpt2"), device="cpu"), hierarchy, 0)
    with pytest.raises(TypeError, match="Expected a hierarchy"):
        mc.split_check(llama, WORDS)
    with pytest.raises(ValueError, match="more words"):
        mc.split_check(llama, mc.concept_hierarchy(llama, "a {} is", A[:3], layers=False))
