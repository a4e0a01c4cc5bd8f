"""Sentinel values, isolated failures, noise and the ranking of starting points."""

import numpy as np
import pytest

import demetropolis as dm
from demetropolis.density.bijectors import Affine
from demetropolis.evaluation.evaluator import Evaluator
from demetropolis.optimize.basins import Basin, Mode
from demetropolis.optimize.excess import compute_excess
from demetropolis.optimize.noise import estimate_noise
from demetropolis.optimize.search_evaluator import SearchEvaluator


def build_evaluator(function):
    model = dm.Model(function, 1, vectorized=True)
    target = dm.Target(Evaluator(model, model.call).evaluate, model, True)
    return SearchEvaluator(target, np.ones(1), np.random.default_rng(0))


def request_points(points):
    return (yield np.array(points, float)[:, None])


def test_shared_negligible_value_becomes_a_sentinel():
    evaluator = build_evaluator(lambda x: np.where(x[:, 0] > 0, -x[:, 0], -1e10))
    starts = evaluator.evaluate_starts(np.array([[-3.0], [-2], [-1], [1]]))
    assert [start.point[0] for start in starts] == [1]
    assert evaluator.compute_log_density(np.array([[-9.0]])) == -np.inf


def test_shared_best_value_is_a_plateau_only_if_its_density_underflows():
    for value, expected in ((-1e10, -1e10), (-5.0, None)):
        evaluator = build_evaluator(lambda x, value=value: np.full(len(x), value))
        assert len(evaluator.evaluate_starts(np.arange(4.0)[:, None])) == 4
        assert evaluator.plateau_likelihood == expected


def test_isolated_failure_is_interpolated_and_a_boundary_is_not():
    def compute_log_density(x):
        return np.where((x[:, 0] == 2) | (x[:, 0] < 0), np.nan, -(x[:, 0] ** 2))

    values = build_evaluator(compute_log_density).run_coroutine(request_points([1, 2, -1]))
    np.testing.assert_allclose(values, [-1, -4, -np.inf])


def test_interpolation_at_a_boundary_costs_few_evaluations():
    evaluator = build_evaluator(lambda x: np.full(len(x), -np.inf))
    for _ in range(100):
        evaluator.run_coroutine(request_points(range(10)))
    assert evaluator.n_evaluations < 1050


@pytest.mark.parametrize("sd", [0.0, 1e-4])
def test_noise_is_measured_within_its_sampling_error(sd, run_search):
    rng = np.random.default_rng(0)
    search = estimate_noise(np.ones(2), np.full(2, 1e-3), rng)
    estimate, _ = run_search(search, lambda x: -(x**2).sum(1) + sd * rng.standard_normal(len(x)))
    assert sd / 4 <= estimate <= 2.5 * sd  # chi-squared with 5 degrees of freedom


def test_start_of_another_basin_ranks_first_beside_a_curved_mode():
    model = dm.Model(lambda x: 0.0, 3)
    points = np.random.default_rng(0).uniform(-10, 10, (500, 3))
    log_density = -0.5 * (
        (points[:, 1] + 0.2 * points[:, 0] ** 2) ** 2 + (points[:, ::2] ** 2).sum(1)
    )
    row = np.argsort(log_density)[250]
    log_density[row] /= 2  # still below a quarter of the starts
    basin = Basin(Affine.from_factor(np.zeros(3), np.eye(3)), 0, True, Mode(np.zeros(3), 0, 1, 1))
    assert compute_excess([basin], points, log_density, model)[0].argmax() == row
