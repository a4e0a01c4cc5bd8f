"""Bijectors invert, report their Jacobians, and recover known structure."""

import numpy as np
import pytest
from scipy import stats

from demetropolis.density.bijectors import (
    Affine,
    MarginalPowerTransform,
    fit_affine,
    fit_power_transform,
    fit_rotation,
)
from demetropolis.density.triangular_fit import TriangularMapFitter
from tests.density.samples import build_sample, draw_nonlinear_points


def fit_triangular_map(sample):
    return TriangularMapFitter(sample).fit_map([2, 0, 1])


def fit_composed_affine(sample):
    shear = Affine.from_factor(np.ones(3), np.tril(np.ones((3, 3))))
    return fit_affine(sample).compose_with(shear).multiply_scale(3)


@pytest.mark.parametrize(
    "fit", [fit_affine, fit_composed_affine, fit_power_transform, fit_triangular_map]
)
def test_inverse_and_jacobian_match_forward_map(fit, rng):
    points = draw_nonlinear_points(rng, 2000)
    bijector, x = fit(build_sample(points)), points[:20]
    u, log_jacobian = bijector.forward(x)
    np.testing.assert_allclose(bijector.inverse(u), x, rtol=1e-8)
    steps = 1e-6 * points.std(0)
    columns = [bijector.forward(x + s)[0] - bijector.forward(x - s)[0] for s in np.diag(steps)]
    numerical = np.linalg.slogdet(np.stack(columns, axis=2) / (2 * steps))[1]
    np.testing.assert_allclose(np.broadcast_to(log_jacobian, 20), numerical, atol=1e-5)


def test_affine_fit_keeps_strong_correlation(rng):
    covariance = np.array([[1e6, 900], [900, 1]])
    factor = fit_affine(
        build_sample(rng.multivariate_normal([0, 0], covariance, 5000))
    ).covariance_factor
    np.testing.assert_allclose(factor @ factor.T, covariance, rtol=0.08)


def test_affine_fit_shrinks_noise_towards_target(rng):
    target = Affine.from_factor(np.zeros(30), np.linalg.cholesky(0.1 * np.eye(30) + 0.9))
    points = target.inverse(rng.standard_normal((40, 30)))
    relative = target.inverse_factor @ fit_affine(build_sample(points), target).covariance_factor
    assert np.linalg.cond(np.cov(target.forward(points)[0].T)) > 50
    assert np.linalg.cond(relative @ relative.T) < 5


def test_rotation_finds_skewed_direction(rng):
    direction = np.array([0.6, 0.8])
    sources = np.column_stack([rng.exponential(size=4000) - 1, rng.standard_normal(4000)])
    rotation = fit_rotation(build_sample(sources @ [direction, [-0.8, 0.6]]))
    assert np.abs(direction @ rotation.covariance_factor).max() > 0.99


def test_powers_that_sum_to_two_give_yeo_johnson_transform():
    x, zero, one = np.linspace(-4, 4, 17), np.zeros(1), np.ones(1)
    transform = MarginalPowerTransform(zero, one, 1.4 * one, 0.6 * one, zero, one)
    np.testing.assert_allclose(transform.forward(x[:, None])[0][:, 0], stats.yeojohnson(x, 0.6))


def test_power_transform_changes_only_skewed_marginals():
    quantiles = (np.arange(1000) + 0.5) / 1000
    points = np.column_stack([stats.norm.ppf(quantiles), stats.gamma(4).ppf(quantiles)])
    assert fit_power_transform(build_sample(points[:, :1])) is None
    transform = fit_power_transform(build_sample(points))
    assert transform.left_power[0] == transform.right_power[0] == 1
    assert abs(stats.skew(transform.forward(points)[0][:, 1])) < 0.15  # 1 before the transform
