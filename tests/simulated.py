"""Simulated studies whose true shares and differences are known."""

import numpy as np
from scipy.stats import norm

from mindcraft_tl.studies.groups import Sample, compare_samples, differences, survival

LAYERS, SPREAD = 12, 3.0


def draw(rng, means, per_cluster=1, confounded=False):
    """A group for each (clusters, mean). A layer is a floored normal, half of whose variance its cluster shares."""
    groups = np.repeat([f"g{at}" for at in range(len(means))], [n * per_cluster for n, _ in means])
    centres = np.repeat([mean for _, mean in means], [n * per_cluster for n, _ in means]).astype(float)
    clusters = np.arange(len(groups)) // per_cluster
    distances = rng.integers(1, 5, len(groups)) + confounded * (groups == "g0")
    noise = (rng.normal(size=len(groups))[clusters] + rng.normal(size=len(groups))) * SPREAD / 2**0.5
    layers = np.floor(centres + noise + confounded * 3 * np.log(distances / 3)).clip(0, LAYERS).astype(int)
    return Sample(layers, distances, groups.astype(object), clusters, LAYERS, [])


def true_shares(mean):
    return norm.sf(np.arange(1, LAYERS + 1), mean, SPREAD)


def share_coverage(rng, runs, clusters, mean, per_cluster=1):
    """For each layer, how often the interval holds the true share."""
    frames = (survival(draw(rng, [(clusters, mean)], per_cluster)).to_frame() for _ in range(runs))
    truth = true_shares(mean)
    return np.mean([(f.low.to_numpy(float) <= truth) & (truth <= f.high.to_numpy(float)) for f in frames], 0)


def rejections(rng, runs, means, **design):
    """How often any two groups are found to differ."""
    frames = (differences(draw(rng, means, **design), None).to_frame() for _ in range(runs))
    return np.mean([(frame.p_adjusted < 0.05).any() for frame in frames])


def difference_coverage(rng, runs, means, **design):
    truth = true_shares(means[0][1]).sum() - true_shares(means[1][1]).sum()
    rows = (differences(draw(rng, means, **design), None).to_frame().iloc[0] for _ in range(runs))
    return np.mean([row.low <= truth <= row.high for row in rows])


def paired_rejections(rng, runs, means, **design):
    frames = (compare_samples(*(draw(rng, means, **design) for _ in "ab"), []).to_frame() for _ in range(runs))
    return np.mean([(frame.p_adjusted < 0.05).any() for frame in frames])
