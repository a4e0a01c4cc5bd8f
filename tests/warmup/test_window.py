"""The window diagnostics and the retuning, on draws with known properties."""

import numpy as np
import pytest
from scipy import signal

import demetropolis as dm
from demetropolis.warmup import retuning, window_diagnostics
from demetropolis.warmup.window import EvaluatedPoints, MoveCounters


def evaluate_normal(points):
    return EvaluatedPoints(points, -0.5 * (points**2).sum(-1))


@pytest.fixture(scope="module")
def visited():
    return evaluate_normal(np.random.default_rng(0).standard_normal((500, 4, 2)))


@pytest.fixture(scope="module")
def density(visited):
    return dm.fit_shape(visited.points.swapaxes(0, 1), rng=0)


@pytest.mark.parametrize("correlation", [0.0, 0.8])
def test_window_ess_matches_an_autoregressive_chain(correlation, visited):
    points = signal.lfilter([1], [1, -correlation], visited.points, axis=0)
    expected = 2000 * (1 - correlation) / (1 + correlation)
    assert window_diagnostics.estimate_window_ess(points, 1000) == pytest.approx(expected, rel=0.3)


def test_drift_and_spread_are_nonstationary(visited, density):
    drifting = EvaluatedPoints(visited.points, visited.log_density + np.arange(500)[:, None] / 10)
    assert not window_diagnostics.is_nonstationary(density, visited)
    assert window_diagnostics.is_nonstationary(None, drifting)
    spread = EvaluatedPoints(10 * visited.points, visited.log_density)
    assert window_diagnostics.is_nonstationary(density, spread)


def test_only_a_proposal_of_high_weight_is_returned(visited, density):
    assert window_diagnostics.find_high_weight_proposal(density, visited, visited) is None
    proposed = EvaluatedPoints(np.full((1, 1, 2), 9.0), np.zeros((1, 1)))
    start = window_diagnostics.find_high_weight_proposal(density, visited, proposed)
    np.testing.assert_array_equal(start.point, [9, 9])


def test_tail_that_ends_at_the_highest_density_is_truncated(visited, density):
    rng, points = np.random.default_rng(0), visited.points.copy()
    assert not window_diagnostics.detect_truncated_tail(density, visited, rng)
    points[..., 0] = np.abs(points[..., 0] + 1) - 1
    truncated = EvaluatedPoints(points, -10 * points[..., 0])
    assert window_diagnostics.detect_truncated_tail(density, truncated, rng)


def test_acceptance_rate_is_the_mean_over_all_pairs():
    log_weights = np.random.default_rng(0).standard_normal(50)
    proposal = np.exp(-log_weights) / np.exp(-log_weights).sum()
    acceptance = np.minimum(np.exp(log_weights - log_weights[:, None]), 1)
    expected = (acceptance @ proposal).mean()
    assert retuning.estimate_acceptance_rate(log_weights) == pytest.approx(expected)


def test_moves_are_weighted_by_jump_distance_and_none_is_dropped():
    sampler = dm.Scheme([dm.DifferentialEvolution(), dm.Snooker(), dm.RandomWalk()])
    counters = MoveCounters(np.full(3, 100.0), np.zeros(3), np.array([[200.0], [100], [0]]))
    weights = retuning.compute_move_weights(sampler, counters, np.ones(1), acceptance=1.0)
    np.testing.assert_allclose(weights, [0.8, 0.2, 0.025], rtol=1e-4)


def test_step_size_moves_towards_the_target_acceptance_rate():
    sizes = [
        retuning.compute_step_size(
            0.2, dm.CrankNicolson(), MoveCounters(np.array([100]), np.array([n]), np.zeros((1, 2)))
        )
        for n in (5, 35, 90)
    ]
    assert sizes[0] < sizes[1] == pytest.approx(0.2)
    assert sizes[2] > 0.2
