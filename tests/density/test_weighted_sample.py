"""Weights, moments and subsamples."""

import numpy as np
import pytest

from demetropolis.density.weighted_sample import WeightedSample


def test_repeated_draws_are_merged():
    chain = np.append(np.arange(100.0), [99, 99])
    sample = WeightedSample.from_chains(chain[:, None, None], ess=1000)
    np.testing.assert_array_equal(sample.points[:, 0], np.arange(100))
    np.testing.assert_allclose(sample.weights, np.append(np.ones(99), 3) / 102)
    assert sample.ess == pytest.approx(102**2 / (99 + 9))


def test_weight_of_stuck_chain_is_truncated():
    chain = np.append(np.arange(999.0), np.full(1001, -1))
    sample = WeightedSample.from_chains(chain[:, None, None], ess=10)
    assert sample.weights[-1] / sample.weights[0] == pytest.approx(2000 / np.sqrt(10 * 1000))
    assert sample.ess == 10


def test_moments_are_weighted():
    sample = WeightedSample(np.array([[0.0, 0.0], [4.0, -8.0]]), np.array([0.75, 0.25]), 2)
    mean, covariance = sample.compute_mean_and_covariance()
    np.testing.assert_allclose(mean, [1, -2])
    np.testing.assert_allclose(covariance, [[3, -6], [-6, 12]])
    np.testing.assert_allclose(sample.compute_mean_and_sd()[1], np.sqrt([3, 12]))


def test_class_selection_filters_draws_and_evaluated_points():
    points, evaluated = np.array([[-1.0], [1.0], [2.0]]), np.array([[-5.0, 1.0], [5.0, -1.0]])
    sample = WeightedSample(points, np.array([0.6, 0.1, 0.3]), 100, evaluated)
    selected = sample.select_class(lambda x: x[:, 0] > 0, 1)
    np.testing.assert_allclose(selected.weights, [0.25, 0.75])
    np.testing.assert_array_equal(selected.evaluated_points, [[5, -1]])
    assert selected.ess == pytest.approx(40)
