"""Gaps whose shape is known, with the flaws of real ones: they level off, words differ in remoteness, and each word
has quirks that every context shares."""

import numpy as np
from scipy.spatial.distance import pdist, squareform

WIDTH = 30
TRUTH = {
    "tree": "tree",
    "clusters": "tree",
    "line": "line",
    "arc": "line",
    "ring": "ring",
    "noise": None,
    "quirks": None,
    "cloud": None,
}


def _branching(n_words, random, size=1.0):
    if n_words == 1:
        return size * random.normal(size=(1, WIDTH))
    first = np.clip(random.binomial(n_words, random.uniform(0.25, 0.5)), 1, n_words - 1)
    sides = [_branching(count, random, 0.75 * size) for count in (first, n_words - first)]
    return np.vstack(sides) + size * random.normal(size=WIDTH)


def _points(kind, n_words, random):
    steps = random.uniform(0.5, 1.5, n_words)
    along = steps.cumsum() / steps.sum()
    if kind == "tree":
        return _branching(n_words, random)
    if kind == "clusters":  # two or three, in a plane, so that they do lie on a line or a ring
        count = random.integers(2, 4)
        corners = np.array([[0, 0], [1, 0], [random.uniform(0, 2), random.uniform(0.8, 1.2)]])
        return corners[np.arange(n_words) % count] + random.normal(0, 0.04, (n_words, 2))
    if kind == "line":  # which may crowd towards one end, as numbers do
        return along[:, None] ** random.uniform(0.4, 1)
    if kind in ("arc", "ring"):
        angles = 2 * np.pi * along * (0.6 if kind == "arc" else 1)
        return np.c_[np.cos(angles), np.sin(angles) * random.uniform(0.75, 1)]
    if kind == "cloud":
        return random.normal(size=(n_words, 6))
    return random.normal(size=(n_words, WIDTH))


def planted_gaps(kind, n_words, noise, seed, n_contexts=10):
    """`[context, pair]`, and each word's true rank. `noise` is the size of the quirks, and of what each context adds,
    over that of the shape. "noise" is drawn anew in each context, and "quirks" and "cloud" only once."""
    random = np.random.default_rng([seed, n_words, list(TRUTH).index(kind)])
    ranks = random.permutation(n_words)
    points = _points(kind, n_words, random)[ranks]
    points /= np.sqrt(points.var(0).sum())
    quirks = random.normal(0, noise / np.sqrt(WIDTH), (n_words, WIDTH))
    ceiling = np.exp(random.uniform(0, 2.5))
    remoteness = random.exponential(0.15, n_words)
    gaps = []
    for _ in range(n_contexts):
        if kind == "noise":
            points = random.normal(0, 1 / np.sqrt(WIDTH), points.shape)
        own = quirks + random.normal(0, noise / np.sqrt(WIDTH), quirks.shape)
        levelled = ceiling * -np.expm1(-pdist(points, "sqeuclidean") / ceiling)
        gap = levelled + pdist(own, "sqeuclidean") + squareform(remoteness[:, None] + remoteness, checks=False)
        gaps.append(gap * random.lognormal(0, 0.3))
    return np.float32(gaps), ranks
