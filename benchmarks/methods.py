"""How well each method's branching layer survives changes that should not matter, on the held-out pairs.

    python benchmarks/methods.py            about ten minutes on two cores
    python benchmarks/methods.py --tuning   on the pairs that the stable score was chosen on

An inseparable pair ranks after the last layer, and "keeps its layer" if it stays inseparable.
"""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
import typer
from scipy.stats import bootstrap, spearmanr
from timing import ALL_MODELS, print_table

import mindcraft_tl as mc
from mindcraft_tl.model.read import predict
from mindcraft_tl.model.setup import Setup

PAIRS = json.loads(Path(__file__).with_name("pairs.json").read_text())
PREFIX = "Read this. "


def layers(trees: Sequence[mc.ConceptTree], **settings: object) -> np.ndarray:
    """[text, pair]"""
    frames = (tree.rescore(**settings).to_frame() for tree in trees)
    return np.array([frame.branch_layer.fillna(trees[0].n_layers).to_numpy(int) for frame in frames])


def measure(name: str, texts: dict[str, str]) -> Iterator[dict[str, str]]:
    model = mc.load(name, device="cpu")
    plain = [mc.concept_tree(model, text, pairs) for text, pairs in texts.items()]
    prefixed = [mc.concept_tree(model, PREFIX + text, pairs) for text, pairs in texts.items()]
    outputs = [predict(Setup(model), tree.tokens) for tree in plain]
    kl = torch.cat([(out[1:].exp() * (out[1:] - out[0])).sum(-1) for out in outputs]).numpy()
    model = mc.load(name, dtype="bfloat16", device="cpu")
    rounded = [mc.concept_tree(model, text, pairs) for text, pairs in texts.items()]

    for method in ("paper", "raw", "stable"):
        base = layers(plain, method=method)
        branched = base[base < plain[0].n_layers]
        kept = (layers(rounded, method=method) == base).mean(1)
        low, high = bootstrap((kept,), np.mean, method="percentile", random_state=0).confidence_interval
        same_k = (layers(plain, method=method, k=9) == base) & (layers(plain, method=method, k=11) == base)
        yield {
            "model": name.split("/")[1],
            "method": method,
            "branch": f"{len(branched) / base.size:.0%}",
            "distinct layers": str(len(set(branched))),
            "same in bfloat16": f"{kept.mean():.0%} ({low:.0%} to {high:.0%})",
            "same under k ± 1": f"{same_k.mean():.0%}",
            "ρ under a prefix": f"{spearmanr(base.ravel(), layers(prefixed, method=method).ravel())[0]:.3f}",
            "ρ with output KL": f"{spearmanr(base.ravel(), kl)[0]:.3f}",
        }


def main(tuning: bool = False) -> None:
    print_table([row for name in ALL_MODELS for row in measure(name, PAIRS["tuning" if tuning else "held out"])])


if __name__ == "__main__":
    typer.run(main)
