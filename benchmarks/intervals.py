"""How often the 95 % intervals cover the truth, in samples from real measurements on GPT-2.

    ./run exec python benchmarks/intervals.py

Each population is a pool of model-written prompts or contexts, and its own value is the truth. Samples are drawn with
replacement, and a repeat counts as a new observation. Only the samples that get an interval are counted.
"""

import json
from collections.abc import Callable, Iterator
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from timing import print_table

import mindcraft_tl as mc
from mindcraft_tl.evidence.compare.trees import mean_interval
from mindcraft_tl.flow.map import Averager
from mindcraft_tl.hierarchy.branching import Branching, _grown
from mindcraft_tl.hierarchy.reading import with_layers

HERE = Path(__file__).parent
SIZES, RUNS = (2, 3, 5, 10, 20, 50), 1_000
WORDS = ["cat", "dog", "horse", "cow", "oak", "pine", "rose", "tulip", "car", "bus", "hammer", "knife"]
STARTS = [
    "The",
    "I saw the",
    "Yesterday my",
    "There was one",
    "She painted the",
    "Every",
    "We spoke of the",
    "That old",
]
ENDS = ["is a", "was near the", "and", "has some", "in the", "that we", "can be", "looked very"]
Trial = Callable[[np.ndarray], list[bool]]  # from a sample's indices to whether each of its intervals covers


def covering(low: Any, high: Any, truth: Any) -> list[bool]:
    low, high, truth = (np.atleast_1d(np.asarray(each, float)) for each in (low, high, truth))
    return list(((low <= truth) & (truth <= high))[~np.isnan(low)])


def of_pairs(name: str, whole: Averager, shares: torch.Tensor) -> Iterator[tuple[str, int, Trial]]:
    shares = shares.flatten(1)
    shares = shares[:, shares.nan_to_num().std(0) > 2e-3]  # a share that is the same in all pairs is always covered

    def sample(rows: np.ndarray) -> Averager:
        return Averager(whole.effects[rows], np.ones(len(rows), bool), whole.floor, whole.divergences)

    yield (
        f"{name}: shares",
        len(shares),
        lambda rows: covering(*sample(rows).interval(shares[rows]), whole.mean(shares)),
    )
    yield f"{name}: effect", len(shares), lambda rows: covering(*sample(rows).effect_interval(), whole.effect)


def of_hierarchies(model: Any) -> Iterator[tuple[str, int, Trial]]:
    contexts = [f"{start} {{}} {end}" for start, end in product(STARTS, ENDS)]
    read = mc.concept_hierarchy(model, contexts, WORDS)

    def depths(rows: np.ndarray) -> list[bool]:
        covered = []
        for split in read.splits:
            sampled = with_layers(split, read.measurement.curves[rows, split.number], 0.5, 0)
            if sampled.depth_interval is not split.depth_interval:
                covered += covering(*sampled.depth_interval, split.depth)
        return covered

    yield "hierarchy: depth", len(contexts), depths
    paper: Any = mc.concept_hierarchy(model, contexts, WORDS, "paper").measurement

    def layers(rows: np.ndarray) -> list[bool]:
        each = paper.each[rows]
        grown = _grown(paper.gaps[rows], each)
        sampled = Branching(method=paper.method, words=paper.words, n_layers=12, mean=each.mean(0), each=each, **grown)
        covered = []
        for number, parting in enumerate(sampled.partings()):
            if parting.interval:
                found = *parting.interval, paper.between(*sampled.tree.sides(number)).layer
                covered += covering(*(12 if layer is None else layer for layer in found))
        return covered

    yield "paper's hierarchy: layer", len(contexts), layers


def populations(model: Any) -> Iterator[tuple[str, int, Trial]]:
    rows = [json.loads(line) for line in (HERE / "known_prompts.jsonl").read_text().splitlines()]
    rows = [row for row in rows if row["group"] == "repeated name"]
    texts, others = [row["text"] for row in rows], [mc.Text(row["counterfactual"]) for row in rows]
    answers = [(row["answer"], row["counterfactual_answer"]) for row in rows]
    check = mc.circuit_check(model, ["7.3", "7.9", "8.6", "8.10"], texts, others, answers, n_random=0)
    yield from of_pairs("circuit", check.averager, torch.cat(list(check.each.values()), 1))
    flow = mc.concept_flow(model, texts, others, answers, rows="roles")
    yield from of_pairs("flow with answers", flow.averager, flow.each["shares"])

    swaps = json.loads((HERE / "pairs.json").read_text())["held out"]
    pairs = [(text, swap) for text, listed in swaps.items() for swap in listed.split()]
    flow = mc.concept_flow(model, [text for text, _ in pairs], [swap for _, swap in pairs], rows="roles")
    yield from of_pairs("flow without answers", flow.averager, flow.each["shares"])

    moves = []
    for text, listed in swaps.items():
        read, causal = (mc.concept_tree(model, text, listed, method).branch_layers for method in ("read", "causal"))
        moves += [causal[pair] - read[pair] for pair in read if None not in (read[pair], causal[pair])]
    yield "two trees", len(moves), lambda rows: covering(*mean_interval(np.take(moves, rows)), np.mean(moves))
    yield from of_hierarchies(model)


def main() -> None:
    table, rng = [], np.random.default_rng(0)
    for name, size, trial in populations(mc.load("openai-community/gpt2")):
        row = {"% covered, by sample size": name}
        for count in SIZES:
            runs = RUNS // 10 if name.startswith("paper") else RUNS
            covered = [hit for _ in range(runs) for hit in trial(rng.integers(size, size=count))]
            row[str(count)] = f"{100 * np.mean(covered):.1f}" if covered else "none"
        table.append(row)
    print_table(table)


if __name__ == "__main__":
    main()
