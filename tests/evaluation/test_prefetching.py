"""Evaluating ahead changes the time that a run takes, and nothing else."""

import math
import os
import runpy
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import demetropolis as dm

BENCHMARK = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "simulated_workers.py"))
simulate_workers, MEAN_SECONDS = BENCHMARK["simulate_workers"], BENCHMARK["MEAN_SECONDS"]

pytestmark = pytest.mark.filterwarnings("ignore::demetropolis.ConvergenceWarning", "error:Only")

PARAMETERS = {"a": dm.Real(), "b": dm.Real(0, 5)}
SLOW_CALL_SECONDS = 0.003  # just long enough for prefetching


def compute_log_density(a, b):
    return -0.5 * (a - b) ** 2 - b, {"product": a * b}


class WideNormal(dm.Proposal):
    """Independent proposals, declared through the public hook."""

    has_candidates = True

    def __init__(self, dimension):
        self.dimension = dimension

    def draw_candidates(self, n_chains, rng):
        return 1.5 * rng.standard_normal((n_chains, self.dimension))

    def propose(self, x, donors, rng):
        points = self.draw_candidates(len(x), rng)
        return points, ((points**2).sum(1) - (x**2).sum(1)) / (2 * 1.5**2)


class MisdeclaredNormal(WideNormal):
    """Declares other points than it proposes, with a first coordinate of 100."""

    def draw_candidates(self, n_chains, rng):
        return np.column_stack([np.full(n_chains, 100.0), rng.standard_normal(n_chains)])

    def propose(self, x, donors, rng):
        return WideNormal(2).propose(x, donors, rng)


MODEL = dm.Model(compute_log_density, parameters=PARAMETERS)
MIXED_MOVES = dm.Scheme([WideNormal(2), dm.DifferentialEvolution()], weights=[0.85, 0.15])
OPTIONS = {"warmup": 30, "rng": 1, "progress": False}


def assert_same_run(first, second):
    assert np.array_equal(first.draws, second.draws)
    assert np.array_equal(first.log_density, second.log_density)
    assert np.array_equal(first["product"], second["product"])
    assert first.n_evaluations == second.n_evaluations


def test_default_run_is_the_serial_one_and_uses_many_workers():
    serial = dm.sample(MODEL, rng=1, progress=False)
    with simulate_workers(MODEL, 64) as dispatcher:
        parallel = dm.sample(MODEL, rng=1, progress=False)
    assert_same_run(parallel, serial)
    backend, n_unused = dispatcher.backend, dispatcher.n_unused_evaluations
    assert backend.n_submitted == serial.n_evaluations + n_unused
    assert 0 < n_unused < 0.1 * serial.n_evaluations
    assert serial.n_evaluations * MEAN_SECONDS / backend.now > 12  # 4 chains alone give under 4


@pytest.mark.parametrize("tempering", [None, dm.Tempering([1, 3])])
def test_resumed_run_is_the_uninterrupted_one(tmp_path, tempering):
    ensemble, options = dm.Ensemble(MIXED_MOVES, tempering=tempering), OPTIONS
    serial = dm.sample(MODEL, ensemble, 150, **options)
    for until, worker_count in ((97, 32), (150, 7)):
        with simulate_workers(MODEL, worker_count):
            resumed = dm.sample(MODEL, ensemble, until, checkpoint=tmp_path / "run.db", **options)
    assert_same_run(resumed, serial)


def test_nothing_is_started_beyond_a_budget():
    for until in (dm.MaxEvaluations(600), dm.MaxIterations(120)):
        with simulate_workers(MODEL, 64) as dispatcher:
            result = dm.sample(MODEL, WideNormal(2), until, **OPTIONS)
        assert dispatcher.backend.n_submitted == result.n_evaluations
        assert result.n_evaluations * MEAN_SECONDS / dispatcher.backend.now > 4


@pytest.mark.parametrize("fault", ["raises", "hangs"])
def test_unused_point_does_not_affect_the_run(fault):
    def compute_or_raise(a, b):
        if a == 100 and fault == "raises":
            raise RuntimeError("diverged")
        return compute_log_density(a, b)

    def get_duration(point):
        return math.inf if point[0] == 100 and fault == "hangs" else 1.0

    model = dm.Model(compute_or_raise, parameters=PARAMETERS)
    with simulate_workers(model, 64, get_duration=get_duration) as dispatcher:
        result = dm.sample(model, MisdeclaredNormal(2), 100, **OPTIONS)
    assert_same_run(result, dm.sample(MODEL, WideNormal(2), 100, **OPTIONS))
    assert 0 < dispatcher.n_unused_evaluations < 0.1 * result.n_evaluations


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["crashes", "hangs"])
def test_pool_survives_an_unused_point(fault):
    def compute_or_fail(a, b):
        if a == 100:
            os._exit(3) if fault == "crashes" else time.sleep(600)
        time.sleep(SLOW_CALL_SECONDS)
        return compute_log_density(a, b)

    model, options = dm.Model(compute_or_fail, parameters=PARAMETERS), OPTIONS | {"warmup": 0}
    result = dm.sample(model, MisdeclaredNormal(2), 8, n_chains=1, workers=2, **options)
    assert_same_run(result, dm.sample(MODEL, WideNormal(2), 8, n_chains=1, **options))
    assert result.n_speculative_evaluations > 0


def test_model_that_may_crash_is_not_run_in_the_driver():
    calls = []

    def count_call(a, b):
        calls.append(a)
        return compute_log_density(a, b)

    model = dm.Model(count_call, parameters=PARAMETERS, reject=(dm.WorkerError,))
    with simulate_workers(model, 4) as dispatcher:
        dm.sample(model, WideNormal(2), 10, **OPTIONS)
    assert len(calls) == dispatcher.backend.n_submitted


def test_search_that_a_budget_interrupts_is_the_serial_one():
    def compute_two_modes(x):
        return np.logaddexp(-np.sum((x - 2) ** 4), -np.sum((x + 2) ** 2))

    model, until = dm.Model(compute_two_modes, 3), dm.MaxEvaluations(3000)
    serial = dm.sample(model, until=until, rng=1, progress=False)
    with simulate_workers(model, 64) as dispatcher:
        parallel = dm.sample(model, until=until, rng=1, progress=False)
    assert serial.state.stage_states.stages[0].search.budget_exhausted
    assert np.array_equal(parallel.draws, serial.draws)
    assert parallel.n_evaluations == serial.n_evaluations
    assert dispatcher.n_unused_evaluations < 0.1 * serial.n_evaluations


def test_error_of_a_prefetched_point_is_raised_in_its_own_generation():
    fatal_a = dm.sample(MODEL, WideNormal(2), 100, **OPTIONS).draws[0, -1, 0]

    def compute_or_raise(a, b):
        if a == fatal_a:
            raise RuntimeError("diverged")
        return compute_log_density(a, b)

    model = dm.Model(compute_or_raise, parameters=PARAMETERS)
    with pytest.raises(dm.SamplingError, match="diverged") as serial:
        dm.sample(model, WideNormal(2), 200, **OPTIONS)
    with simulate_workers(model, 64), pytest.raises(dm.SamplingError, match="diverged") as parallel:
        dm.sample(model, WideNormal(2), 200, **OPTIONS)
    assert np.array_equal(parallel.value.result.draws, serial.value.result.draws)


def test_duration_that_depends_on_a_parameter_does_not_bias_the_posterior():
    model = dm.Model(lambda x: -0.5 * x @ x, 1)
    with simulate_workers(model, 64, get_duration=lambda x: 100.0 if x[0] > 0 else 1.0):
        result = dm.sample(model, WideNormal(1), 400, **OPTIONS)
    assert np.array_equal(result.draws, dm.sample(model, WideNormal(1), 400, **OPTIONS).draws)
    assert abs((result.draws > 0).mean() - 0.5) < 0.06  # about 4 standard errors


def test_repeated_point_of_a_noisy_model_gets_new_noise():
    noise = np.random.default_rng(0)
    model = dm.Model(lambda k: 0.1 * noise.normal(), parameters={"k": dm.Integer(0, 1)})
    with simulate_workers(model, 16):
        result = dm.sample(model, WideNormal(1), 100, **OPTIONS)
    has_moved = np.diff(result.draws[:, :, 0]) != 0
    values = result.log_density[:, 1:][has_moved]
    assert len(np.unique(values)) == len(values) > 50


def test_serial_run_evaluates_only_what_it_uses():
    calls = []

    def count_call(a, b):
        calls.append(a)
        time.sleep(SLOW_CALL_SECONDS)
        return compute_log_density(a, b)

    result = dm.sample(dm.Model(count_call, parameters=PARAMETERS), MIXED_MOVES, 10, **OPTIONS)
    assert len(calls) == result.n_evaluations


def test_threads_run_more_points_than_there_are_chains():
    running, peaks = [], []

    def count_running(a, b):
        running.append(a)
        time.sleep(0.01)
        peaks.append(len(running))
        running.pop()
        return compute_log_density(a, b)

    model = dm.Model(count_running, parameters=PARAMETERS)
    with ThreadPoolExecutor(16) as threads:
        result = dm.sample(model, MIXED_MOVES, 100, workers=threads, **OPTIONS)
    assert_same_run(result, dm.sample(MODEL, MIXED_MOVES, 100, **OPTIONS))
    assert max(peaks) > 5  # the chains, and the driver's own check


@pytest.mark.filterwarnings("ignore::demetropolis.ModelWarning")
@pytest.mark.parametrize("fault", [None, "nan", "rejected", "unused"])
def test_vectorized_model_gets_large_batches_of_few_sizes(fault):
    def build_model(seconds, sizes):
        def compute_batch(a, b):
            sizes.append(len(a))
            time.sleep(seconds)
            if (a == 100).any() or (fault == "rejected" and (a > 4.5).any()):
                raise FloatingPointError
            log_density, derived = compute_log_density(a, b)
            return np.where((a > 3) & (fault == "nan"), np.nan, log_density), derived

        reject = (FloatingPointError,) if fault == "rejected" else ()
        return dm.Model(compute_batch, parameters=PARAMETERS, vectorized=True, reject=reject)

    sampler = MisdeclaredNormal(2) if fault == "unused" else WideNormal(2)
    fast_sizes, slow_sizes = [], []
    fast = dm.sample(build_model(0, fast_sizes), sampler, 200, **OPTIONS)
    slow = dm.sample(build_model(SLOW_CALL_SECONDS, slow_sizes), sampler, 200, **OPTIONS)
    assert_same_run(slow, fast)
    assert slow.state.failures.count == fast.state.failures.count
    assert set(slow_sizes) <= {2**power for power in range(11)}
    if fault in (None, "nan"):
        assert len(slow_sizes) < len(fast_sizes) / 3
