import numpy as np
import pytest
from scipy import stats

import demetropolis as dm
from demetropolis.density.bijectors import Affine
from demetropolis.density.student_mixture import Component, Shape
from demetropolis.emulation.derivatives import Quadratic, estimate_quadratic
from demetropolis.emulation.local_mixture import CandidateDensity, LocalMixture
from demetropolis.emulation.particles import explore_density
from demetropolis.emulation.regression import RegressionProblem

pytestmark = pytest.mark.filterwarnings("ignore::demetropolis.ConvergenceWarning")


def compute_parabola(x):
    """The log density of a thin ridge, along which x[0] is standard normal."""
    return -0.5 * (x[:, 0] ** 2 + ((x[:, 1] - x[:, 0] ** 2) / 0.02) ** 2)


@pytest.fixture(scope="module")
def exploration():
    rng, laplace = np.random.default_rng(1), Affine.from_factor(np.zeros(2), np.diag([1, 0.02]))
    fitted = Shape((Component((laplace,), 60.0, laplace),), np.ones(1))
    density = CandidateDensity(fitted, LocalMixture.create_empty(2))
    first = explore_density(compute_parabola, fitted.draw(rng, 1000) * 0.1, density, False, rng)
    return explore_density(compute_parabola, first.snapshots[-1], first.fit_density(rng), True, rng)


def test_particles_spread_along_a_thin_ridge(exploration):
    assert stats.kstest(exploration.snapshots[-1, :, 0], "norm").statistic < 0.07


def test_candidate_density_is_that_of_its_draws(exploration):
    points = exploration.density.draw_points(np.random.default_rng(2), 20_000)
    weights = np.exp(compute_parabola(points) - exploration.density.evaluate_points(points)[0])
    assert weights.mean() == pytest.approx(2 * np.pi * 0.02, rel=0.05)


def test_quadratic_model_is_exact_for_a_quadratic():
    expected = Quadratic(np.array([1.0, -2.0]), np.array([[2.0, 0.5], [0.5, 1.0]]))
    actual = estimate_quadratic(expected.compute_gain, np.array([0.1, 3.0]))
    np.testing.assert_allclose(actual.precision, expected.precision)
    newton_step = np.linalg.solve(expected.precision, expected.gradient)
    np.testing.assert_allclose(actual.compute_step(100.0), newton_step)
    assert np.linalg.norm(actual.compute_step(0.5)) == pytest.approx(0.5)


def test_regression_finds_the_direction_that_matters():
    training, unseen = np.random.default_rng(1).standard_normal((2, 150, 6))
    problem = RegressionProblem(
        [training],
        [unseen],
        np.sin(training.sum(1, keepdims=True) / 2),
        np.ones(150),
        np.ones(150, bool),
    )
    regression = problem.fit_regression(problem.fit_regression(None).kernel)
    errors = regression.predict_targets(unseen)[:, 0] - np.sin(unseen.sum(1) / 2)
    assert np.median(np.abs(errors)) < 0.01
    assert regression.select_uncertain(np.vstack([training, np.full(6, 4.0)]), 1) == [150]


def test_search_finds_a_second_root_in_a_corner():
    boundary = 0.85  # the mean of 4 uniform inputs exceeds it with probability 0.005

    def simulate(x):
        return np.append(10 * ((x.mean() - boundary) ** 2 - 0.1**2), np.diff(x))

    model = dm.SimulatorModel(
        simulate,
        parameters={"x": dm.Real(0, 1, shape=4)},
        observed=np.zeros(4),
        noise=dm.noise.Gaussian(sd=0.002),
    )
    sampler = dm.demc_zs(search=dm.Emulation(screened_simulations=128))
    modes = dm.sample(model, sampler, 0, warmup=1, rng=1).modes
    assert sorted(mode.point.mean() for mode in modes[:2]) == pytest.approx([0.75, 0.95], abs=0.01)
