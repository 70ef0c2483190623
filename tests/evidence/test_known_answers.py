"""A few prompts of benchmarks/known.py, and the instruments that it trusts."""

from importlib import import_module
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.stats import spearmanr

import mindcraft_tl as mc
from mindcraft_tl.base.pairs import PromptPair
from mindcraft_tl.model.setup import Setup
from mindcraft_tl.trees.effects import READ

PAIRS = [
    PromptPair.swapped("A cat sat on", mc.Swap("cat", "dog"), ("c", "d")),
    PromptPair.swapped("A cat sat on", mc.Swap("cat", "hen"), ("c", "h")),
    PromptPair.swapped("It is red, so", mc.Swap("red", "icy"), ("r", "i")),
]
BY_OUTPUT = ["causal", "causal, answers", "read", "read, answers"]


@pytest.fixture(scope="module")
def known():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
        return import_module("known")


@pytest.fixture(scope="module", params=[("gpt2", True), ("llama", True), ("llama", False)], ids=str)
def planted(request, known, tiny_folder):
    name, packed = request.param
    return known.planted(tiny_folder(name), packed)


@pytest.mark.parametrize(("index", "published"), [(0, [7, 8]), (1, [9, 10]), (2, [5, 6, 7, 8, 9])])
def test_the_causal_and_the_read_layer_are_published_ones(known, gpt2, index, published):
    task = known.written_tasks()[index]
    assert len(set(task.pairs)) >= 50 and list(task.truth) == published
    found = known.blocks_named(Setup(gpt2), task.pairs[:1], BY_OUTPUT)
    assert found.solved.all() and found[BY_OUTPUT].isin(published).all(axis=None)


def test_the_public_prompts_come_with_answers(known, shared):
    tasks = known.public_tasks(shared / "data" / "patching")
    assert [task.pairs[0].answers for task in tasks] == [("55", "04"), (" has", " have"), (" do", " does")]


@pytest.mark.parametrize("layer", [0, 1, 3])
def test_both_name_the_planted_layer_if_only_the_last_token_reads(known, planted, layer):
    pairs = PAIRS[:1] if planted[2].hooked else PAIRS
    found = known.measure_planted(*planted, pairs, layer, True, BY_OUTPUT)
    assert len(found) == len(pairs) and (found[BY_OUTPUT] == layer).all(axis=None)


@pytest.mark.parametrize("layer", [0, 2])
def test_the_word_is_read_and_left_at_the_planted_layer_whoever_reads_it(known, planted, layer):
    setup = planted[2]
    found = known.measure_planted(*planted, PAIRS[:1], layer, False, BY_OUTPUT)
    assert (found.causal >= layer).all() and (found[["read", "read, answers"]] == layer).all(axis=None)
    read = READ.measure(setup, READ.encode(setup, PAIRS[:1]))
    assert read.shares[0].tolist() == pytest.approx([0] * layer + [1] * (4 - layer), abs=1e-2)
    flow = mc.concept_flow(setup.model, PAIRS[0].text, PAIRS[0].counterfactual, rows="roles")
    assert flow.swapped_shares.tolist() == pytest.approx([1] * layer + [0] * (4 - layer), abs=1e-2)
    assert flow.leaves == layer


@pytest.mark.parametrize(("site", "lag"), [("attn.hook_v", 1), ("attn.hook_z", 0), ("hook_mlp_out", 0)])
def test_a_methods_lag_leads_from_its_first_difference_to_the_planted_layer(known, planted, site, lag):
    _, plant, setup = planted
    ((plant.word, plant.last),) = known.by_word(setup, PAIRS[:1])
    plant.layers, plant.direct = {1}, False
    method = mc.Method("any difference", site=site, tau=1 - 1e-6)
    assert method.lag == lag and method.layers(setup, PAIRS[:2]) == [1 + lag] * 2


def test_a_word_that_no_layer_reads_has_no_effect(known, planted):
    _, plant, setup = planted
    ((plant.word, plant.last),) = known.by_word(setup, PAIRS[:1])
    plant.layers = ()
    assert known.blocks_named(setup, PAIRS[:1])[list(known.METHODS)].isna().all(axis=None)


@pytest.mark.parametrize(("layers", "fault"), [({0, 1}, "before"), ({2}, "does not carry"), ({1, 3}, "after")])
def test_a_faulty_plant_is_caught(known, planted, layers, fault):
    hf, plant, setup = planted
    ((plant.word, plant.last),) = known.by_word(setup, PAIRS[:1])
    plant.layers, plant.direct = layers, False
    with pytest.raises(AssertionError, match=fault):
        known.check(hf, plant.word, 1, *setup.tokens(PAIRS[0].prompts))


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
