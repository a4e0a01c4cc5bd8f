"""The Laplace approximation by finite differences."""

import numpy as np
import pytest

from demetropolis.optimize.laplace import estimate_axis_scales, fit_laplace
from demetropolis.optimize.local_search import OptimizerState


@pytest.mark.parametrize("offset", [0.0, 0.5, 0.8])
def test_start_beside_the_maximum_gives_the_same_gaussian(offset, run_search):
    start = OptimizerState(np.array([offset]), -0.5 * offset**2, np.eye(1))
    (end, is_smooth), _ = run_search(fit_laplace(start, 0.05), lambda x: -0.5 * x[:, 0] ** 2)
    assert is_smooth
    np.testing.assert_allclose([end.point[0], abs(end.covariance_factor[0, 0])], [0, 1], atol=1e-6)


def test_correlated_covariance_is_exact(run_search):
    covariance = np.array([[4.0, 1.9], [1.9, 1.0]])
    precision = np.linalg.inv(covariance)
    search = fit_laplace(OptimizerState(np.zeros(2), 0.0, np.eye(2)), 0.05)
    (end, _), _ = run_search(search, lambda x: -0.5 * np.vecdot(x @ precision, x))
    np.testing.assert_allclose(end.covariance_factor @ end.covariance_factor.T, covariance)


def test_kink_is_not_a_smooth_maximum(run_search):
    search = fit_laplace(OptimizerState(np.zeros(2), 0.0, np.eye(2)), 0.05)
    (_, is_smooth), _ = run_search(search, lambda x: -np.abs(x).sum(1))
    assert not is_smooth


def test_axis_scales_are_found_in_any_units(run_search):
    sd = np.array([1e-8, 1, 1e8])
    search = estimate_axis_scales(OptimizerState(np.zeros(3), 0.0, np.eye(3)), 0.05)
    end, _ = run_search(search, lambda x: -0.5 * ((x / sd) ** 2).sum(1))
    np.testing.assert_allclose(end.covariance_factor.diagonal(), sd)
