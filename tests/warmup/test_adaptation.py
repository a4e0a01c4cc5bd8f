"""Adaptation windows: when they become the sample, when warm-up reopens, and what stays fixed."""

import attrs
import numpy as np
import pytest

import demetropolis as dm

pytestmark = pytest.mark.filterwarnings("ignore::demetropolis.ConvergenceWarning")

BANANA = dm.Model(lambda x: -0.5 * (x[0] ** 2 / 100 + (x[1] + 0.1 * x[0] ** 2) ** 2), 2)


def test_efficient_first_window_becomes_the_sample(gaussian):
    result = dm.sample(gaussian(2), rng=1)
    assert result.converged
    assert result.n_warmup == 0


def test_returned_draws_come_from_one_fixed_kernel_and_archive():
    seen = []

    def record_kernel(run):
        cold = run.state.populations[0]
        seen.append((run.warming_up, cold.tuning, cold.archive))

    result = dm.sample(BANANA, rng=1, callback=record_kernel, keep_warmup=True)
    n_draws = result.draws.shape[1]
    assert result.reports["rounds"] > 1
    assert result.warmup.draws.shape[1] + n_draws == len(seen)
    assert set(seen[-n_draws:]) == {seen[-1]}
    assert all(move.weight > 0 for move in result.modes)
    assert result.sampler.weights[2] > 0.02  # differential evolution keeps some weight


def test_sample_of_fixed_length_never_becomes_warmup():
    phases = [run.warming_up for run in dm.steps(BANANA, until=300, rng=1)]
    assert phases == sorted(phases, reverse=True)
    assert phases.count(False) == 300


def test_run_resumes_bit_for_bit():
    whole = dm.sample(BANANA, until=200, rng=1)
    continued = dm.sample(BANANA, until=200, initial=dm.sample(BANANA, until=100, rng=1))
    np.testing.assert_array_equal(continued.draws, whole.draws)


def test_mode_that_is_found_late_reopens_warmup(assert_mean):
    def compute_two_modes(x):
        return np.logaddexp(-0.5 * np.sum((x + 8) ** 2), -0.5 * np.sum((x - 8) ** 2))

    late = []

    def draw_starts(rng, n):
        return rng.normal(8 if late else -8, 1, (n, 2))

    def record_phase(run):
        late.append(run.warming_up)

    result = dm.sample(
        dm.Model(compute_two_modes, 2),
        until=dm.ESS(4000),
        initial=draw_starts,
        rng=1,
        callback=record_phase,
    )
    assert not late[0]
    assert any(late)
    assert len(result.modes) == 2
    assert_mean(result.draws[..., 0] > 0, 0.5)


def test_adaptation_converges_without_a_mode_search(gaussian, assert_mean):
    ensemble = attrs.evolve(dm.auto(), stages=[dm.Rounds()])
    result = dm.sample(gaussian(3, mean=40.0, sd=0.01), ensemble, rng=1)
    assert result.converged
    assert_mean(((result.draws - 40) / 0.01) ** 2, 1)


def test_rounds_tune_a_scheme_with_a_block(gaussian, assert_mean):
    scheme = dm.Scheme([dm.Block(dm.RandomWalk(), [0]), dm.Independence()])
    result = dm.sample(gaussian(3), dm.Ensemble(scheme, stages=[dm.Scout(), dm.Rounds()]), rng=1)
    assert result.sampler.weights[1] > result.sampler.weights[0]
    assert_mean(result.draws**2, 1)
