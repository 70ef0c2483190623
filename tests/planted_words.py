"""A hierarchy with no model, from words that are points: three levels of groups, seen through noise."""

from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
from scipy.spatial.distance import pdist

import mindcraft_tl as mc
from mindcraft_tl.hierarchy.growing import draw_weights, grow
from mindcraft_tl.hierarchy.measured import Arrays

EVERYDAY = Path(__file__).parents[1] / "nbs/tutorials/everyday.mchier"


@cache
def everyday():
    return mc.ConceptHierarchy.load(EVERYDAY)


def planted(words, sizes=(1.0, 0.7, 0.3), starts=(2, 2, 2), noise=0.2, n_contexts=6, n_layers=12):
    """Level k moves a word by `sizes[k]`, over the six layers from `starts[k]`."""
    words, random = tuple(sorted(words)), np.random.default_rng(0)
    n = len(words)
    groups = [np.arange(n) * count // n for count in (2, max(4, n // 12), n)]
    places = [size * random.normal(size=(n, 100))[group] / 10 for size, group in zip(sizes, groups, strict=True)]
    ramps = [np.clip((np.arange(n_layers) - start) / 6, 0, 1)[:, None] for start in starts]
    seen = ([each + noise * random.normal(size=(n, 100)) / 10 for each in places] for _ in range(n_contexts))
    each = np.float32([sum(r * pdist(p, "sqeuclidean") for r, p in zip(ramps, own, strict=True)) for own in seen])
    base, lengths = everyday(), np.ones(n, int)
    return replace(
        base,
        words=words,
        categories={word: (f"realm {a}", f"class {b}") for word, a, b, _ in zip(words, *groups, strict=True)},
        contexts=base.contexts[:n_contexts],
        labels=(),
        arrays=Arrays(each.mean(0), lengths, each),
        growth=grow(base.rule, each, n_layers, lengths, draw_weights(n_contexts)[:41]),
    )
