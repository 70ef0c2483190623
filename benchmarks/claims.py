"""The MindCraft paper's claims, measured on the held-out pairs with the paper's method. For docs/claims.md.

python benchmarks/claims.py   about ten minutes on two cores
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from methods import PAIRS, layers
from scipy.stats import binomtest, spearmanr
from timing import ALL_MODELS, print_table

import mindcraft_tl as mc
from mindcraft_tl.evidence.statistics import ranks_of

Trees = Sequence[mc.ConceptTree]
Rows = Iterator[tuple[str, str]]


def share(flags: Any) -> str:
    return f"{np.mean(np.asarray(flags)):.0%}"


def rho(a: Any, b: Any) -> str:
    return f"{spearmanr(np.ravel(a), np.ravel(b))[0]:.2f}"


def propagation(model: Any, trees: Trees) -> Rows:
    results, end = [mc.propagation(model, tree) for tree in trees], trees[0].n_layers
    fall = 1 - torch.cat([result.value_cosine for result in results])
    depth = fall.argmax(1) / (end - 1)
    yield "value cosine: median relative depth of its lowest point", f"{depth.median():.2f}"
    yield "value cosine: lowest in the middle third", share((depth >= 1 / 3) & (depth <= 2 / 3))
    yield "value cosine: half of the fall regained by the last layer", share(fall[:, -1] < fall.amax(1) / 2)
    settled = torch.cat([result.difference_cosine for result in results])
    thirds = [part.nanmean(1) for part in settled.tensor_split(3, dim=1)]
    yield "cosine of successive δH, by third of the depth", ", ".join(f"{third.nanmean():.2f}" for third in thirds)
    yield "the same, higher in the last third than the first", share(thirds[2] > thirds[0])
    scores = zip(torch.cat([tree.scores for tree in trees]), layers(trees).ravel(), strict=True)
    yield "branches back above τ one layer later", share([row[n + 1] >= 0.9 for row, n in scores if n + 1 < end])


def highlight(model: Any, trees: Trees) -> Rows:
    frame = pd.concat(mc.highlight(model, tree).to_frame() for tree in trees).fillna(
        {"branch_layer": trees[0].n_layers}
    )
    ranks = {name: group.branch_layer.to_numpy(int) for name, group in frame.groupby("condition")}
    for other in ("plain", "control"):
        earlier, later = (ranks["highlighted"] < ranks[other]).sum(), (ranks["highlighted"] > ranks[other]).sum()
        p = binomtest(earlier, earlier + later).pvalue
        yield f"highlighted against {other}: earlier / later", f"{earlier} / {later} (p = {p:.2g})"


def settings(model: Any, trees: Trees) -> Rows:
    changes = [{}, {"method": "raw", "tau": 0.9}, {"method": "raw"}, {"k": 1}, {"k": 100}, {"tau": 0.7}, {"tau": 0.99}]
    for change in changes:
        ranks = layers(trees, **change)
        found = ranks[ranks < trees[0].n_layers]
        yield f"{change or 'default'}: branch, distinct layers", f"{len(found) / ranks.size:.0%}, {len(set(found))}"


def relations(model: Any, trees: Trees) -> Rows:
    yield "layer with embedding distance", str(mc.embedding_distance(model, trees).overall)
    yield "layer with sharpness", str(mc.sharpness(trees).overall)
    yield "the same, stable", str(mc.sharpness([tree.rescore(method="stable") for tree in trees]).overall)
    yield "ρ of layer with distance from the end", rho(layers(trees), [[*t.distances_from_end.values()] for t in trees])


def checks(model: Any, trees: Trees) -> Rows:
    causal = pd.concat(mc.causal_check(model, tree).to_frame() for tree in trees)
    yield "median share carried at the branch", f"{causal.carried_at_branch.median():.0%}"
    results, end = [mc.controls(model, tree, n=6, n_bases=5) for tree in trees], trees[0].n_layers
    yield "mean percentile among other swaps", f"{np.mean([[*each.percentiles.values()] for each in results]):.0f}"
    drawn = np.array([ranks_of(own, end) for each in results for own in each.basis_layers.values()])
    yield (
        "ρ of layer with that on a random basis",
        f"{np.mean([spearmanr(layers(trees).ravel(), d)[0] for d in drawn.T]):.2f}",
    )
    yield "ρ between two random bases", rho(drawn[:, 0], drawn[:, 1])


def main() -> None:
    columns, ranks = {}, []
    for name in ALL_MODELS[::2]:
        model = mc.load(name, device="cpu")
        trees = [mc.concept_tree(model, text, pairs) for text, pairs in PAIRS["held out"].items()]
        parts = (propagation, highlight, settings, relations, checks)
        columns[name] = dict(row for part in parts for row in part(model, trees))
        ranks.append(layers(trees))
    print_table(pd.DataFrame(columns).reset_index(names="measure").to_dict("records"))
    print(f"\nρ between the two models' layers: {rho(*ranks)}")


if __name__ == "__main__":
    main()
