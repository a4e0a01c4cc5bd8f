"""The regression of log density ratios, and the classifier of the support."""

import numpy as np

from demetropolis.density.bijectors import Affine
from demetropolis.density.support_classifier import fit_support_classifier
from demetropolis.density.surrogate import fit_log_ratio_surrogate

IDENTITY = Affine.from_factor(np.zeros(3), np.eye(3))


def test_surrogate_recovers_cubic_and_ignores_noise(rng):
    u, test_points = rng.standard_normal((400, 3)), rng.uniform(-1.5, 1.5, (200, 3))

    def compute_cubic(u):
        return 0.3 * u[:, 0] * u[:, 1] ** 2 - 0.1 * u[:, 2] ** 3

    surrogate = fit_log_ratio_surrogate(u, compute_cubic(u))
    expected = np.logaddexp(compute_cubic(test_points), surrogate.lower_bound)
    np.testing.assert_allclose(surrogate(test_points), expected, atol=0.05)
    assert fit_log_ratio_surrogate(u, 0.5 * rng.standard_normal(400))(test_points).std() < 0.15


def test_surrogate_is_bounded_far_from_training_points(rng):
    u = rng.standard_normal((200, 1))
    low, high = fit_log_ratio_surrogate(u, u[:, 0])(np.array([[-1e9], [1e9]]))
    assert np.log(0.04) <= low < 0 < high <= u.max() + 0.4


def test_classifier_finds_oblique_boundaries(rng):
    def is_outside(x):
        return (x[:, 0] + x[:, 1] < -0.5) | (x[:, 2] > 1)

    points, test_points = rng.standard_normal((2, 1000, 3))
    classifier = fit_support_classifier(IDENTITY, points, is_outside(points), rng)
    assert np.mean((classifier(test_points) < np.log(0.5)) == is_outside(test_points)) > 0.95


def test_too_few_points_give_no_fit(rng):
    points = rng.standard_normal((39, 3))
    assert fit_log_ratio_surrogate(points, points[:, 0]) is None
    assert fit_support_classifier(IDENTITY, points, np.arange(39) < 11, rng) is None
