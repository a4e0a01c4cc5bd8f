"""The mixture's density, draws and Crank-Nicolson step, and its fit by EM."""

import numpy as np
import pytest
from scipy import stats

import demetropolis as dm
from demetropolis.density.bijectors import Affine, fit_affine
from demetropolis.density.mixture_em import fit_mixture
from demetropolis.density.student_mixture import Component, Shape
from tests.density.samples import build_sample

# Weight, degrees of freedom, centre and scale of each component, then of its defensive copy.
TERMS = [(0.27, 10, -4, 1), (0.03, 3, -4, 1.2), (0.63, 2.5, 3, 2), (0.07, 1.5, 3, 2.4)]


@pytest.fixture
def mixture():
    left, right = (
        Affine.from_factor(np.array([-4.0]), np.eye(1)),
        Affine.from_factor(np.array([3.0]), 2 * np.eye(1)),
    )
    components = Component((left,), 10.0, left, mode=0), Component((right,), 2.5, right, mode=1)
    return Shape(components, np.array([0.3, 0.7]), 0.1)


def compute_cdf(x):
    return sum(weight * stats.t.cdf(x, *parameters) for weight, *parameters in TERMS)


def test_log_density_matches_scipy(mixture):
    x = np.linspace(-50, 50, 21)
    expected = sum(weight * stats.t.pdf(x, *parameters) for weight, *parameters in TERMS)
    np.testing.assert_allclose(mixture.log_density(x[:, None]), np.log(expected))


def test_draws_and_crank_nicolson_steps_follow_density(mixture, rng):
    initial = x = mixture.draw(rng, 10_000)
    for _ in range(5):
        x = mixture.nudge(x, 0.5, rng)[0]
    assert (x != initial).all()
    assert stats.kstest(initial[:, 0], compute_cdf).pvalue > 1e-3
    assert stats.kstest(x[:, 0], compute_cdf).pvalue > 1e-3


def test_points_are_assigned_to_most_probable_mode(mixture):
    # The second mode has the heavier tails.
    assert mixture.modes_of(np.array([[-4.0], [3.0], [-1000.0]])).tolist() == [0, 1, 1]


def test_em_fits_separated_clusters(rng):
    centres = np.repeat([[-6.0, 0.0], [6.0, 2.0]], [500, 1500], axis=0)
    sample = build_sample(centres + rng.standard_normal((2000, 2)))
    density = fit_mixture(sample, fit_affine(sample), 5, False, rng)
    noise = rng.standard_normal((2000, 2))
    expected = stats.norm.logpdf(noise).sum(1) + np.log(np.where(centres[:, 0] < 0, 0.25, 0.75))
    assert np.mean(density.draw(rng, 20_000)[:, 0] < 0) == pytest.approx(0.25, abs=0.015)
    assert np.mean(expected - density.log_density(centres + noise)) < 0.15  # one normal has 1.1


@pytest.mark.parametrize("model", ["selected", "nonlinear mixture"])
@pytest.mark.slow
def test_fitted_density_is_normalized_and_matches_draws(model, rng):
    angle = rng.uniform(0, 5, 2000)
    points = np.column_stack([np.cos(angle), np.sin(angle)]) + 0.15 * rng.standard_normal((2000, 2))
    sample = build_sample(points)
    if model == "selected":
        density = dm.fit_shape(points.reshape(4, -1, 2), rng)
    else:
        density = fit_mixture(sample, fit_affine(sample), 3, True, rng)
    edges = np.linspace(-1.5, 1.5, 601)
    midpoints = (edges[1:] + edges[:-1]) / 2
    grid = np.stack(np.meshgrid(midpoints, midpoints, indexing="ij"), axis=-1).reshape(-1, 2)
    masses = np.exp(density.log_density(grid)).reshape(6, 100, 6, 100).sum((1, 3)) * 0.005**2
    counts = np.histogram2d(*density.draw(rng, 40_000).T, bins=edges[::100])[0]
    assert masses.sum() > 0.9
    assert np.abs((counts - 40_000 * masses) / np.sqrt(40_000 * masses + 1)).max() < 4.5
