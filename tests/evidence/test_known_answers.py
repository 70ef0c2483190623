"""A few prompts of benchmarks/known.py, and the instruments that it trusts."""

from dataclasses import replace
from importlib import import_module
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.stats import spearmanr

import mindcraft_tl as mc
from mindcraft_tl.model.engine.setup import Setup
from mindcraft_tl.trees.traces import TextPair

PAIRS = [
    TextPair.compared("A cat sat on", "A dog sat on", answers=("c", "d")),
    TextPair.compared("A cat sat on", "A hen sat on", answers=("c", "h")),
    TextPair.compared("It is red, so", "It is wet, so", answers=("r", "w")),
]


@pytest.fixture(scope="module")
def known():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
        return import_module("known")


@pytest.fixture(scope="module", params=["gpt2", "llama"])
def planted(request, known, tiny_folder):
    return known.planted(tiny_folder(request.param))


@pytest.mark.parametrize(("index", "published"), [(0, [7, 8]), (1, [9, 10]), (2, [5, 6, 7, 8, 9])])
def test_the_causal_layer_is_a_published_one(known, gpt2, index, published):
    task = known.written_tasks()[index]
    assert len(set(task.pairs)) >= 50 and list(task.truth) == published
    found = known.blocks_named(Setup(gpt2), task.pairs[:2])
    assert found.solved.all() and found[["causal", known.ANSWERED]].isin(published).all(axis=None)


def test_the_public_prompts_come_with_answers(known, shared):
    tasks = known.public_tasks(shared / "data" / "patching")
    assert [task.pairs[0].answers for task in tasks] == [("55", "04"), (" has", " have"), (" do", " does")]


@pytest.mark.parametrize("layer", range(4))
def test_the_causal_layer_is_the_planted_one(known, planted, layer):
    found = known.measure_planted(*planted, PAIRS, layer, direct=True)
    assert len(found) == len(PAIRS) and (found[["causal", known.ANSWERED]] == layer).all(axis=None)
    assert (found.span_start == layer).all() and (found.span_end == layer).all()


@pytest.mark.parametrize("layer", [0, 2])
def test_the_effect_leaves_the_word_at_the_planted_layer_whoever_reads_it(known, planted, layer):
    setup = planted[2]
    assert (known.measure_planted(*planted, PAIRS[:1], layer, direct=False).causal >= layer).all()
    flow = mc.concept_flow(setup.model, PAIRS[0].text, PAIRS[0].counterfactual, rows="roles")
    assert flow.swapped_shares.tolist() == pytest.approx([1] * layer + [0] * (4 - layer), abs=1e-2)
    assert flow.leaves == layer


@pytest.mark.parametrize(("site", "lag"), [("attn.hook_v", 1), ("attn.hook_z", 0), ("hook_mlp_out", 0)])
def test_a_methods_lag_leads_from_its_first_difference_to_the_planted_layer(planted, site, lag):
    _, plant, setup = planted
    end = setup.token_before("A cat sat on", 5) + len(setup.tokens(["A cat sat on"])[0]) + 1
    plant.word, plant.layers, plant.reader = range(end - 3, end), {1}, None
    method = mc.Method("any difference", site=site, tau=1 - 1e-6)
    assert method.lag == lag and method.layers(setup, PAIRS[:2]) == [1 + lag] * 2


def test_a_word_that_no_layer_reads_has_no_effect(known, planted):
    _, plant, setup = planted
    ((plant.word, _),) = known.by_word(known.CAUSAL.contrasts(setup, PAIRS[:1]))
    plant.layers = ()
    assert known.blocks_named(setup, PAIRS[:1])[list(known.METHODS)].isna().all(axis=None)


@pytest.mark.parametrize(("layers", "fault"), [({0, 1}, "before"), ({2}, "does not carry"), ({1, 3}, "after")])
def test_a_faulty_plant_is_caught(known, planted, layers, fault):
    hf, plant, setup = planted
    (contrast,) = known.CAUSAL.contrasts(setup, [replace(PAIRS[0], answers=None)])
    ((plant.word, _),) = known.by_word([contrast])
    plant.layers, plant.reader = layers, None
    with pytest.raises(AssertionError, match=fault):
        known.check(hf, plant.word, 1, contrast.text, contrast.counterfactual)


def test_the_partial_correlation_is_the_textbooks(known):
    random = np.random.default_rng(0)
    distance = random.integers(12, size=200)
    table = np.column_stack([*(distance + random.integers(6, size=(2, 200))), distance])
    (_, xy, xz), (_, _, yz), _ = spearmanr(table)[0]
    assert xy > 0.7 and known.partial_rho(table[:, :2]) == pytest.approx(xy)
    assert known.partial_rho(table) == pytest.approx((xy - xz * yz) / np.sqrt((1 - xz**2) * (1 - yz**2)))


def test_naming_no_layer_does_not_count_as_steady(known):
    blocks = pd.DataFrame({"": [7, 7, None], "a": [7, 8, None], "b": [None, 9, None]}, dtype=float)
    assert known.steadiness(blocks) == {"same behind a prefix": "25", "within one": "50"}
