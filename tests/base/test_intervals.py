"""The interval covers the truth on samples like those that it is used on."""

import numpy as np
import pytest
from plain_intervals import jackknife_interval

from mindcraft_tl.base.statistics import interval, left_out_ratios


def test_against_scipy():
    values = np.random.default_rng(0).lognormal(size=(7, 3))
    ends = interval(values.mean(0), left_out_ratios(values, np.ones(7)), values[:, 0])
    np.testing.assert_allclose(ends.T, [jackknife_interval(np.mean, column, values[:, 0]) for column in values.T])


def sample(rng, count, spread):
    """Shares that are normal, skewed, and tied to the effect."""
    effects = rng.lognormal(0, spread, count)
    tied = 0.5 + 0.1 * np.log(effects) + rng.normal(0, 0.05, count)
    return effects, np.c_[rng.normal(0.8, 0.1, count), rng.beta(8, 2, count), tied] * effects[:, None]


@pytest.mark.parametrize("count", [2, 3, 5, 10, 40])
@pytest.mark.parametrize("spread", [0.3, 0.8])
def test_a_weighted_share_is_covered(count, spread):
    rng, truth, covered = np.random.default_rng(0), np.array([0.8, 0.8, 0.5 + 0.1 * spread**2]), []
    for _ in range(1_500):
        effects, amounts = sample(rng, count, spread)
        low, high = interval(amounts.sum(0) / effects.sum(), left_out_ratios(amounts, effects), effects)
        covered.append((low <= truth) & (truth <= high))
    assert np.mean(covered, 0).min() >= 0.93 and np.mean(covered) < 0.99


def test_none_where_one_observation_decides():
    for effects in ([2.0], [2.0, 0, 0], [5.0, -1, -1]):
        assert np.isnan(interval(1, left_out_ratios(effects, effects), effects)).all()
