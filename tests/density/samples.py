"""Samples for the tests of density estimation."""

import numpy as np
from scipy import stats

from demetropolis.density.weighted_sample import WeightedSample


def build_sample(points):
    """Treat `points` as independent draws."""
    return WeightedSample(points, np.full(len(points), 1 / len(points)), len(points))


def draw_nonlinear_points(rng, n):
    """Column 2 is skewed. Column 0 is a banana on it, and column 1 a funnel."""
    z = rng.standard_normal((n, 3))
    parent = np.log(stats.gamma(4).ppf(stats.norm.cdf(z[:, 0])))
    return np.column_stack([3 * parent**2 + 0.2 * z[:, 1], 1e6 * np.exp(parent) * z[:, 2], parent])
