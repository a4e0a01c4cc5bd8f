"""BFGS and CMA-ES on functions with known maxima."""

import numpy as np
import pytest

from demetropolis.optimize.bfgs import maximize_bfgs
from demetropolis.optimize.cma_es import maximize_cma_es
from demetropolis.optimize.local_search import OptimizerState


def find_no_basin(point, log_density):
    return None


def build_start(function, point):
    point = np.array(point, float)
    return OptimizerState(point, function(point[None])[0], np.eye(len(point)))


def compute_rosenbrock(x):
    return -100 * (x[:, 1] - x[:, 0] ** 2) ** 2 - (1 - x[:, 0]) ** 2


def compute_gaussian(x):
    return -0.5 * (((x - 5) / [1, 2, 0.5]) ** 2).sum(1)


def test_bfgs_follows_a_curved_ridge_to_its_maximum(run_search):
    start = build_start(compute_rosenbrock, [-1.2, 1])
    search = maximize_bfgs(start, np.ones(2), 1e-6, find_no_basin, tolerance=1e-8)
    end, points = run_search(search, compute_rosenbrock)
    np.testing.assert_allclose(end.point, 1, atol=1e-2)
    assert len(points) < 300


def test_bfgs_ends_in_a_known_basin(run_search):
    start = build_start(compute_gaussian, [0, 0, 0])
    search = maximize_bfgs(start, np.ones(3), 1e-5, lambda x, value: 7 if value > -10 else None)
    end, _ = run_search(search, compute_gaussian)
    assert end.basin_index == 7
    assert end.log_density > -10


def test_bfgs_differentiates_backward_at_a_boundary(run_search):
    def compute_truncated(x):
        return np.where(x[:, 0] <= 0, -0.5 * ((x + 3) ** 2).sum(1), -np.inf)

    search = maximize_bfgs(build_start(compute_truncated, [0, 0]), np.ones(2), 1e-5, find_no_basin)
    np.testing.assert_allclose(run_search(search, compute_truncated)[0].point, -3, atol=0.01)


def test_bfgs_ends_early_at_a_boundary_that_keeps_it_too_low(run_search):
    def compute_blocked(x):
        return np.where(x[:, 0] < 1, 1e3 * x[:, 0] - 1e6 - x[:, 1] ** 2, -np.inf)

    start, costs = build_start(compute_blocked, [0, 1]), {}
    for lowest in (-np.inf, -2e6, 0.0):
        search = maximize_bfgs(start, np.ones(2), 1e-5, find_no_basin, min_log_density=lowest)
        costs[lowest] = len(run_search(search, compute_blocked)[1])
    assert costs[-2e6] == costs[-np.inf] > 2 * costs[0.0]


@pytest.mark.parametrize(("stays_local", "expected"), [(True, 0.0), (False, 2.0)])
def test_local_bfgs_does_not_jump_over_a_narrow_mode(stays_local, expected, run_search):
    def compute_two_modes(x):
        return np.logaddexp(-0.5 * (x[:, 0] / 0.02) ** 2, -0.5 * ((x[:, 0] - 2) / 0.2) ** 2)

    start = build_start(compute_two_modes, [-0.15])
    search = maximize_bfgs(start, np.ones(1), 1e-5, find_no_basin, stays_local=stays_local)
    assert run_search(search, compute_two_modes)[0].point[0] == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("step", [1e-9, 0.5])
def test_cma_es_ends_at_the_posterior_scale(step, run_search):
    def compute_rounded(x):
        return step * np.round(compute_gaussian(x) / step)

    start = build_start(compute_rounded, [0, 0, 0])
    search = maximize_cma_es(start, find_no_basin, np.random.default_rng(1))
    end, _ = run_search(search, compute_rounded)
    assert compute_gaussian(end.point[None]) > -1.5
    ratios = np.linalg.norm(end.covariance_factor, axis=1) / [1, 2, 0.5]
    assert ((ratios > 1 / 4) & (ratios < 4)).all()


def test_cma_es_ends_in_a_known_basin(run_search):
    start = build_start(compute_gaussian, [0, 0, 0])
    search = maximize_cma_es(start, lambda x, v: 3 if v > -10 else None, np.random.default_rng(1))
    assert run_search(search, compute_gaussian)[0].basin_index == 3
