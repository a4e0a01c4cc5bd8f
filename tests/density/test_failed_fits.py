"""A fit that fails numerically leaves the previous density in place."""

import math

import numpy as np
import pytest

import demetropolis as dm
from demetropolis.density.bijectors import Affine
from demetropolis.density.fit import combine_modes, fit_surrogates, refit_density
from demetropolis.density.safe_fit import attempt_fit
from demetropolis.density.student_mixture import Component, Shape


@pytest.fixture
def chains():
    return np.random.default_rng(0).standard_normal((100, 4, 2))


@pytest.fixture
def previous(chains):
    return dm.fit_shape(chains.swapaxes(0, 1), 0)


def compute_log_density(points):
    return -0.5 * (points**2).sum(1) + 0.3 * np.sin(points[:, 0])


def assert_usable(density):
    draws = density.draw(np.random.default_rng(0), 50)
    assert np.isfinite(draws).all()
    assert (np.array(density.log_densities(draws)) > -1e300).all()


@pytest.mark.parametrize(
    "fit",
    [
        lambda: np.linalg.inv(np.zeros((2, 2))),
        lambda: math.sqrt(-1),
        lambda: math.exp(1e10),
        lambda: (Affine.from_factor(np.zeros(2), np.full((2, 2), np.inf)),),
        lambda: np.float64(0) / 0,
    ],
    ids=["singular", "domain", "overflow", "non-finite parameters", "nan"],
)
def test_numerical_failure_returns_none(fit):
    assert attempt_fit(fit) is None


def test_programming_error_propagates():
    with pytest.raises(TypeError):
        attempt_fit(len, 1)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_non_finite_draws_keep_previous_density(chains, previous, value):
    chains[7, 1, 0] = value
    assert refit_density(chains, previous, 0.05, True, np.random.default_rng(0)) is previous


@pytest.mark.parametrize("has_previous", [False, True])
@pytest.mark.parametrize(
    "corrupt",
    [
        lambda x: x * [1, 1e30],
        lambda x: x * 1e200,
        lambda x: x * 1e-200,
        lambda x: x[..., [0, 0]],
        lambda x: x[..., [0, 0]] * 1e30 + x,
        np.sign,
        lambda x: np.where(x > 2.5, 1e150, x),
    ],
    ids=["anisotropic", "huge", "tiny", "collinear", "ridge", "four points", "outliers"],
)
def test_degenerate_draws_give_usable_density(chains, previous, corrupt, has_previous):
    values = np.column_stack(
        [corrupt(chains).reshape(-1, 2), compute_log_density(chains.reshape(-1, 2))]
    )
    old = previous if has_previous else None
    density = refit_density(corrupt(chains), old, 0.05, True, np.random.default_rng(0), values)
    assert_usable(density if has_previous else density or previous)


@pytest.mark.parametrize("sentinel", [-1e3, -1e10, -1e300, np.nan])
def test_sentinel_log_density_is_equivalent_to_minus_infinity(chains, previous, sentinel):
    points = chains.reshape(-1, 2)

    def fit_with(outside_value):
        rng = np.random.default_rng(0)
        log_density = np.where(points[:, 0] > 1, outside_value, compute_log_density(points))
        density = refit_density(
            chains, previous, 0.05, False, rng, np.column_stack([points, log_density])
        )
        return fit_surrogates(density, points, log_density, math.log(2 * math.pi), rng)

    actual, expected = fit_with(sentinel), fit_with(-np.inf)
    assert actual.components[0].support_classifier is not None
    np.testing.assert_array_equal(actual.log_densities(points), expected.log_densities(points))


@pytest.mark.parametrize("typical", [np.nan, np.inf, -1e300, 1e300])
def test_surrogate_fit_survives_extreme_values(chains, previous, typical):
    points = chains.reshape(-1, 2)
    log_density = compute_log_density(points)
    points[:3, 0], log_density[3:5] = [np.nan, np.inf, 1e300], [np.inf, 1e300]
    assert_usable(fit_surrogates(previous, points, log_density, typical, np.random.default_rng(0)))


def test_modes_with_singular_joint_covariance_are_joined():
    frames = [Affine.from_factor(np.full(2, centre), np.eye(2)) for centre in (-1e200, 1e200)]
    modes = [Shape((Component((frame,), 5.0, frame),), np.ones(1)) for frame in frames]
    assert_usable(combine_modes(modes, np.ones(2), 0.05))


@pytest.mark.parametrize("step", ["fit_mode", "fit_log_ratio_surrogate"])
@pytest.mark.slow
def test_run_converges_although_every_fit_fails(step, monkeypatch, assert_mean):
    calls = []

    def raise_singular_matrix(*args):
        calls.append(args)
        raise np.linalg.LinAlgError("Singular matrix")

    monkeypatch.setattr(f"demetropolis.density.fit.{step}", raise_singular_matrix)
    # Logs of exponential variables: skewed, so that the Laplace approximation needs a refit.
    model = dm.Model(lambda x: (x - np.exp(x)).sum(1), 3, vectorized=True)
    result = dm.sample(model, rng=0, progress=False)
    assert calls
    assert result.converged
    assert_mean(result.draws, -np.euler_gamma)
