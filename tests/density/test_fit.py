"""Fitting to chains: model selection, modes and surrogates."""

import numpy as np
import pytest
from scipy import stats

import demetropolis as dm
from demetropolis.density.bijectors import Affine
from demetropolis.density.fit import combine_modes, fit_surrogates, refit_density, split_by_mode
from demetropolis.density.model_selection import fit_spherical_student
from demetropolis.density.student_mixture import Component, Shape
from tests.density.samples import build_sample


def build_student(centre, degrees_of_freedom=60.0):
    whitening = Affine.from_factor(np.array(centre, float), np.eye(len(centre)))
    return Shape((Component((whitening,), degrees_of_freedom, whitening),), np.ones(1))


def test_spherical_student_fit_recovers_parameters(rng):
    points = stats.multivariate_t(np.zeros(3), 4 * np.eye(3), df=5).rvs(5000, random_state=rng)
    degrees_of_freedom, variance = fit_spherical_student(build_sample(points))
    assert degrees_of_freedom == 5
    assert variance == pytest.approx(4, rel=0.07)


def test_fitted_density_is_close_to_banana(rng):
    z = rng.standard_normal((2, 2000, 2))
    training, held_out = np.stack([z[..., 0], z[..., 1] + 2 * z[..., 0] ** 2], axis=-1)
    density = dm.fit_shape(training.reshape(4, -1, 2), rng)
    divergence = np.mean(stats.norm.logpdf(z[1]).sum(1) - density.log_density(held_out))
    assert divergence < 0.1  # the best normal density has 1.1


def test_global_component_has_pooled_moments():
    density = combine_modes([build_student([-3, 0]), build_student([3, 0])], np.ones(2), 0.1)
    pooled = density.components[-1].whitening
    np.testing.assert_allclose(density.weights, [0.475, 0.475, 0.05])
    np.testing.assert_allclose(pooled.centre, 0, atol=1e-12)
    np.testing.assert_allclose(
        pooled.covariance_factor @ pooled.covariance_factor.T, np.diag([10, 1]), atol=1e-12
    )


def test_splitting_by_mode_returns_smoothed_masses():
    density = combine_modes([build_student([-3]), build_student([3])], np.array([8.0, 0.0]), 0.1)
    modes, masses = split_by_mode(density)
    np.testing.assert_allclose(masses, [0.985, 0.015])
    assert [mode.components[0].whitening.centre[0] for mode in modes] == [-3, 3]


def test_refit_updates_each_mode_separately(rng):
    previous = combine_modes([build_student([-10, 0]), build_student([10, 0])], np.ones(2), 0.05)
    centres = np.array([[-9.0, 1.0]] * 3 + [[12.0, -1.0]])
    chains = centres + 0.5 * rng.standard_normal((300, 4, 2))
    modes, masses = split_by_mode(refit_density(chains, previous, 0.05, False, rng))
    fitted_centres = [mode.components[0].whitening.centre for mode in modes]
    np.testing.assert_allclose(fitted_centres, centres[2:], atol=0.12)
    assert masses[0] == pytest.approx(0.97 * (0.8 * 0.75 + 0.2 * 0.5) + 0.015)


def test_surrogate_density_is_closer_to_target(rng):
    density, target = combine_modes([build_student([0])], np.ones(1), 0.05), stats.norm(0.4, 0.8)
    points, draws = density.draw(rng, 500), target.rvs((500, 1), random_state=rng)
    corrected = fit_surrogates(density, points, target.logpdf(points[:, 0]), 0.0, rng)
    plain_error, surrogate_error = target.logpdf(draws[:, 0]) - corrected.log_densities(draws)
    assert surrogate_error.std() < plain_error.std() / 2


def test_constant_chains_keep_previous_density(rng):
    previous = dm.fit_shape(rng.standard_normal((4, 100, 2)), rng)
    assert refit_density(np.ones((50, 4, 2)), previous, 0.05, True, rng) is previous


@pytest.mark.parametrize(
    ("draws", "message"),
    [(np.ones((9, 2)), "chain, draw, dimension"), (np.ones((4, 50, 2)), "never moves")],
)
def test_unusable_draws_are_refused(draws, message):
    with pytest.raises(ValueError, match=message):
        dm.fit_shape(draws)
