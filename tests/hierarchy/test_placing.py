"""Placing and misfits, against distances between means that are taken by hand."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from explained import assert_explained
from pictures import visible_texts
from planted_words import FRAMES, TAXONOMY, everyday, from_distances, reading_model
from scipy.spatial.distance import pdist
from transformers import AutoModelForCausalLM

import mindcraft_tl as mc
from mindcraft_tl.model import forward

TEMPLATES = ["a {} is", "my {}, so", "the {} has"]
WORDS = {"c": ["cat", "cot", "cut"], "d": ["dog", "dig"], "t": ["tax"]}


@pytest.mark.model
def test_a_word_goes_to_the_group_with_the_smallest_effect(model, tiny_folder):
    hf = AutoModelForCausalLM.from_pretrained(tiny_folder("llama"))

    @torch.no_grad()
    def effect(word, group):
        effects = []
        for template in TEMPLATES:
            logits = [hf(model.to_tokens(template.format(each))).logits[0, -1].double() for each in (word, *group)]
            own, others = logits[0], torch.stack(logits[1:])
            effects.append((own.softmax(-1) - others.softmax(-1).mean(0)) @ (own - others.mean(0)))
        return float(np.mean(effects))

    hierarchy = mc.concept_hierarchy(model, TEMPLATES, WORDS, layers=False)
    before = hierarchy.to_dict()
    new = ["dug", "cab", "big tax", "dug", "cat"]
    placed = hierarchy.place(model, new)
    frame = placed.to_frame()
    assert list(frame.columns[:4]) == ["word", "nearest", "category", "support"] and list(frame["word"]) == new
    for row in frame.itertuples():
        assert row.nearest == min(hierarchy.words, key=lambda other: effect(row.word, [other]))
        assert row.category == min(WORDS, key=lambda name: effect(row.word, WORDS[name]))
        assert row.distance == pytest.approx(effect(row.word, [row.nearest]), rel=1e-3, abs=1e-5)
    assert hierarchy.to_dict() == before and "A new word was run" in placed.methods()
    assert_explained(placed)


def test_planted_words_are_placed_drawn_and_run_once(monkeypatch):
    model = reading_model(1, 6)
    known = {word: path for word, path in TAXONOMY.items() if word[0] == "a" and word[2] != "3"}
    hierarchy = mc.concept_hierarchy(model, FRAMES, known)
    placed = hierarchy.place(model, ["ax3", "ay3", "bx1"])
    frame = placed.to_frame()
    assert list(frame["category"][:2]) == ["ax", "ay"] and list(frame["support"][:2]) == [1, 1]
    assert list(frame["far"]) == [False, False, True] and "“bx1” is far from everything" in placed.summary()
    assert sorted(text for text, _ in visible_texts(placed.plot()) if "←" in text) == ["← ax3", "← ay3"]

    prompts, run = [], forward._run_once
    monkeypatch.setattr(forward, "_run_once", lambda *args: prompts.extend(args[1].members) or run(*args))
    hierarchy.place(model, ["ax3", "ay3"])
    assert len(prompts) == 2 * len(FRAMES) + 2  # and the two that show the model to be the same


def test_without_categories_or_contexts_only_the_nearest_is_given():
    model = reading_model(1, 6)
    (row,) = mc.concept_hierarchy(model, FRAMES[0], ["ax1", "ax5", "by1"]).place(model, "ax2").to_frame().itertuples()
    assert (row.nearest, row.category) == ("ax1", None) and np.isnan(row.support)


def test_support_that_was_not_measured_is_not_called_strong():
    model = reading_model(1, 6)
    summary = mc.concept_hierarchy(model, FRAMES[0], TAXONOMY).place(model, list(TAXONOMY)[:6]).summary()
    assert "6 words were placed. With one context, support is not measured." in summary


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "from 1 to"),
        (__file__, "name of a file"),
        (["ax1", None], "None is no word"),
        ({"a": ["ax1"]}, "as a list"),
        (["a"] * 10_001, "10,000"),
    ],
)
def test_bad_words(words, message):
    model = reading_model(1, 6)
    with pytest.raises((ValueError, TypeError), match=message):
        mc.concept_hierarchy(model, FRAMES, ["ax1", "by1"]).place(model, words)


def test_another_model_or_method_is_refused(tiny_folder):
    model = reading_model(1, 6)
    with pytest.raises(ValueError, match="This hierarchy was made on"):
        mc.concept_hierarchy(model, FRAMES, TAXONOMY).place(mc.load(tiny_folder("llama")), "ax1")
    paper = mc.concept_hierarchy(model, FRAMES, TAXONOMY, "raw")
    for call in (lambda: paper.place(model, "ax1"), paper.misfits):
        with pytest.raises(ValueError, match="Only today's method='read'"):
            call()


def test_misfits_are_nearer_to_another_mean_than_to_that_of_the_rest_of_their_own():
    random = np.random.default_rng(0)
    words, groups = [f"w{number:02}" for number in range(21)], np.array([*range(4)] * 5 + [4])
    points = random.normal(size=(5, 3))[groups] + random.normal(0, 0.8, (21, 3)) + random.normal(0, 0.3, (6, 21, 3))
    each = [[pdist(context, "sqeuclidean")] for context in points]
    hierarchy = from_distances(
        words, each, categories={word: (f"g{g}",) for word, g in zip(words, groups, strict=True)}
    )

    expected = {}
    for place in range(20):
        others = [(groups == group) & (np.arange(21) != place) for group in range(5)]
        distances = [((points[:, place] - points[:, rest].mean(1)) ** 2).sum() for rest in others]
        if np.argmin(distances) != groups[place]:
            expected[words[place]] = f"g{np.argmin(distances)}", distances[groups[place]] / min(distances)
    found = hierarchy.misfits()
    frame = found.to_frame()
    assert list(frame.columns[:4]) == ["word", "category", "nearer", "support"] and 2 < len(expected) == len(frame)
    for row in frame.itertuples():
        assert row.nearer == expected[row.word][0] and row.ratio == pytest.approx(expected[row.word][1], rel=1e-4)
    assert frame["support"].is_monotonic_decreasing and frame["support"].min() < frame["support"].max() == 1
    assert "Not tested, for want of a category with another member: “w20”" in repr(found)
    assert_explained(found)


def test_a_word_under_the_wrong_category_is_found_with_no_model():
    hierarchy = everyday()
    assert hierarchy.misfits().to_frame().empty and "Each of the 30 words" in repr(hierarchy.misfits())
    wrong = hierarchy.categories | {"owl": hierarchy.categories["hammer"]}
    found = hierarchy.misfits(wrong)
    assert found.to_frame().iloc[0, :4].tolist() == ["owl", "tool", "bird", 1]
    assert "→ bird" in [text for text, _ in visible_texts(found.plot())]
    with pytest.raises(ValueError, match="need two categories"):
        replace(hierarchy, categories={}).misfits()
