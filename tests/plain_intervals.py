"""The documented interval, for one number at a time, from SciPy's own statistics."""

import numpy as np
from scipy import stats


def jackknife_interval(statistic, rows, sizes=None):
    """`statistic` makes one number of any of the `rows`."""
    rows, n = np.asarray(rows, float), len(rows)
    estimate = statistic(rows)
    pseudo = np.array([n * estimate - (n - 1) * statistic(np.delete(rows, index, 0)) for index in range(n)])
    if np.ptp(pseudo) < 1e-9:
        return estimate, estimate
    unevenness = 0 if sizes is None else stats.variation(np.abs(sizes)) ** 2
    error = stats.sem(pseudo) * np.sqrt(1 + (1 + 20 * unevenness) / n)
    t = stats.t.ppf(0.975, n - 1)
    more = min(2 * abs(stats.skew(pseudo)) * (2 * t**2 + 1) / (6 * np.sqrt(n)), t)
    below, above = (t, t + more) if stats.skew(pseudo) > 0 else (t + more, t)
    return estimate - below * error, estimate + above * error


def ratio_interval(amounts, effects):
    """Of Σ amounts / Σ effects; NaN if one pair decides the sign of the second."""
    amounts, effects = np.asarray(amounts, float), np.asarray(effects, float)
    if ((effects.sum() - effects) * effects.sum() <= 0).any():
        return np.nan, np.nan
    return jackknife_interval(lambda rows: rows[:, 0].sum() / rows[:, 1].sum(), np.c_[amounts, effects], effects)
