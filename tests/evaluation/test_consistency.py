"""Workers that compute another function are detected, and noisy models are not refused."""

import importlib
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import demetropolis as dm
from demetropolis.core.errors import WorkerError
from demetropolis.evaluation import consistency, worker_dispatcher
from demetropolis.evaluation.worker_dispatcher import open_workers

POINTS = np.linspace(-1, 1, 4)[:, None]


def is_driver_thread():
    return threading.current_thread() is threading.main_thread()


def evaluate_batches(model, n_batches, n_threads=4):
    with ThreadPoolExecutor(n_threads) as threads, open_workers(model, threads) as call:
        return [call(POINTS + index / 100) for index in range(n_batches)]


def test_module_state_that_workers_lack_raises(tmp_path, monkeypatch):
    (tmp_path / "offset_simulator.py").write_text("offset = 0.0")
    monkeypatch.syspath_prepend(tmp_path)
    simulator = importlib.import_module("offset_simulator")
    simulator.offset = 5.0
    model = dm.Model(lambda x: -0.5 * (x[0] + simulator.offset) ** 2, 1)
    with pytest.raises(dm.SamplingError, match="worker lacks state"):
        dm.sample(model, rng=1, workers=2)


@pytest.mark.parametrize("max_fast_seconds", [0, 1], ids=["slow", "fast"])
def test_stateful_model_in_a_thread_pool_raises(monkeypatch, max_fast_seconds):
    monkeypatch.setattr(consistency, "_MAX_FAST_SECONDS", max_fast_seconds)
    state = {}

    def compute_log_density(x):
        state["x"] = x[0]
        time.sleep(0.002)
        return state["x"]

    with pytest.raises(WorkerError, match="concurrent evaluations share state"):
        evaluate_batches(dm.Model(compute_log_density, 1), 30)
    for index, outcome in enumerate(evaluate_batches(dm.Model(compute_log_density, 1), 3, 1)):
        np.testing.assert_array_equal(outcome.values, POINTS[:, 0] + index / 100)


@pytest.mark.parametrize("difference", [-np.inf, 0.1, 1000.0])
def test_difference_on_workers_raises(difference):
    model = dm.Model(lambda x: x[0] + (0 if is_driver_thread() else difference), 1)
    with pytest.raises(WorkerError, match="worker lacks state"):
        evaluate_batches(model, 1)


def test_difference_far_above_the_noise_raises():
    rng = np.random.default_rng(0)
    model = dm.Model(lambda x: rng.uniform() + (0 if is_driver_thread() else 10), 1)
    with pytest.raises(WorkerError, match="worker lacks state"):
        evaluate_batches(model, 1)


@pytest.mark.parametrize(
    "draw_noise",
    [
        lambda rng: rng.normal(),
        lambda rng: rng.standard_cauchy(),
        lambda rng: 0.01 * rng.normal(),
        lambda rng: float(rng.poisson(0.3)),
        lambda rng: 0.0 if rng.random() < 0.1 else -np.inf,
        lambda rng: np.nan if rng.random() < 0.1 else 0.0,
    ],
    ids=["normal", "cauchy", "near_tolerance", "count", "abc", "random_failure"],
)
def test_noisy_model_is_accepted(draw_noise):
    rng = np.random.default_rng(0)
    for _ in range(10):
        outcomes = evaluate_batches(dm.Model(lambda x: x[0] + draw_noise(rng), 1), 8)
        assert sum(outcome.n_calls for outcome in outcomes) == 8 * len(POINTS)


@pytest.mark.parametrize("reject", [(), FileNotFoundError])
def test_model_that_runs_only_on_workers_is_accepted(reject):
    def compute_log_density(x):
        if is_driver_thread():
            raise FileNotFoundError("simulator")
        return x[0]

    outcomes = evaluate_batches(dm.Model(compute_log_density, 1, reject=reject), 3)
    np.testing.assert_array_equal(outcomes[0].values, POINTS[:, 0])


def test_slow_model_is_checked_only_while_workers_are_busy(monkeypatch):
    monkeypatch.setattr(consistency, "_MAX_FAST_SECONDS", 0)
    driver_points = []
    # The second batch completes only if the driver evaluates at the same time as all workers.
    barrier = threading.Barrier(len(POINTS) + 1, timeout=30)

    def compute_log_density(x):
        if is_driver_thread():
            driver_points.append(x[0])
        if is_driver_thread() or x[0] not in POINTS:
            barrier.wait()
        return x[0]

    evaluate_batches(dm.Model(compute_log_density, 1), 2)
    assert len(driver_points) == 1


def test_difference_that_appears_later_raises():
    model = dm.Model(lambda x: x[0] + float(x[0] > 1 and not is_driver_thread()), 1)
    with ThreadPoolExecutor(2) as threads, open_workers(model, threads) as call:
        call(np.zeros((40, 1)))
        with pytest.raises(WorkerError, match="worker lacks state"):
            call(np.full((100, 1), 2.0))


def test_model_that_has_crashed_is_no_longer_evaluated_in_the_driver(tmp_path):
    driver_pid, driver_points, marker_path = os.getpid(), [], tmp_path / "crashed"

    def compute_log_density(x):
        if os.getpid() == driver_pid:
            driver_points.append(x[0])
        elif x[0] < 0 and not marker_path.exists():
            marker_path.touch()
            os._exit(1)
        return x[0]

    with open_workers(dm.Model(compute_log_density, 1), 2) as call:
        call(np.zeros((8, 1)))
        call(np.array([[-1.0]]))
        call(np.ones((300, 1)))
    assert set(driver_points) == {0}


def test_deterministic_difference_is_reported_after_few_driver_evaluations():
    driver_points = []

    def compute_log_density(x):
        if is_driver_thread():
            driver_points.append(x[0])
        return x[0] + is_driver_thread()

    with pytest.raises(WorkerError, match="worker lacks state"):
        evaluate_batches(dm.Model(compute_log_density, 1), 1)
    assert len(driver_points) <= 8


@pytest.mark.parametrize("fails_in_driver", [False, True])
def test_transient_failure_does_not_lengthen_the_check(fails_in_driver):
    driver_points, failures = [], [np.nan]

    def compute_log_density(x):
        if is_driver_thread():
            driver_points.append(x[0])
        should_fail = failures and x[0] == 1 and is_driver_thread() == fails_in_driver
        return failures.pop() if should_fail else x[0]

    evaluate_batches(dm.Model(compute_log_density, 1), 20)
    assert not failures
    assert len(driver_points) <= worker_dispatcher._N_CHECKED_POINTS_EXECUTOR + 1


@pytest.fixture
def driver_state(tmp_path, monkeypatch):
    """A module whose `is_driver` is True in this process and its forks, and False in workers."""
    (tmp_path / "driver_state.py").write_text("is_driver = False")
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("driver_state")
    module.is_driver = True
    yield module
    del sys.modules["driver_state"]


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
@pytest.mark.parametrize("failure", ["crash", "hang"])
def test_failure_during_the_check_spares_the_driver(
    tmp_path, driver_state, wait_until, is_running, failure
):
    pid_path = tmp_path / "pid"

    def compute_log_density(x):
        if driver_state.is_driver and not pid_path.exists():
            program = subprocess.Popen(["sleep", "600"])
            pid_path.write_text(str(program.pid))
            program.wait() if failure == "hang" else os.kill(os.getpid(), signal.SIGKILL)
        return x[0] + driver_state.is_driver

    reject, timeout = ((), 0.5) if failure == "hang" else (WorkerError, 60)
    # The check goes on after the failure, and still sees the driver's state.
    with (
        pytest.raises(WorkerError, match="worker lacks state"),
        open_workers(dm.Model(compute_log_density, 1, reject=reject), 1, timeout) as call,
    ):
        call(POINTS)
    wait_until(lambda: not is_running(pid_path.read_text()))


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
def test_killed_driver_leaves_no_process_of_the_check(launch_script, wait_until, is_running):
    driver = launch_script(
        """
        import os, time
        import demetropolis as dm

        def compute_log_density(x):
            if hasattr(dm, "is_driver"):
                print(os.getpid(), flush=True)
                time.sleep(600)
            return 0.0

        dm.is_driver = True
        dm.sample(dm.Model(compute_log_density, 1), timeout=600)
        """
    )
    forked_pid = int(driver.stdout.readline())
    assert forked_pid != driver.pid
    pids = [child.pid for child in psutil.Process(driver.pid).children()]
    driver.kill()
    wait_until(lambda: not any(map(is_running, pids)))
