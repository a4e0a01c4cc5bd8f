"""The `Backend` protocol, with timeouts, crashes and child processes."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import pytest

import demetropolis as dm
from demetropolis.core.errors import ModelError, WorkerError
from demetropolis.evaluation import executor as executor_module
from demetropolis.evaluation.backend import FailureCause
from demetropolis.evaluation.processes import ProcessBackend
from demetropolis.evaluation.worker_dispatcher import open_workers

needs_posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX processes")


def submit_values(backend, *values):
    return backend.submit(np.array(values, float)[:, None])


def run_task(backend, *values):
    (result,) = backend.wait_for_results([submit_values(backend, *values)])
    return result.get_outcome()


@pytest.mark.parametrize("workers", [None, "threads", 2])
def test_tasks_stay_in_flight_until_collected_or_cancelled(workers):
    def compute_log_density(x):
        time.sleep(0.02)
        return 1 / float(x[0])

    with (
        ThreadPoolExecutor(2) as threads,
        open_workers(
            dm.Model(compute_log_density, 1), threads if workers == "threads" else workers
        ) as call,
    ):
        backend = call.backend
        early, failing, cancelled = (submit_values(backend, *x) for x in ([1, 2], [0], [4]))
        backend.cancel_tasks([cancelled])
        assert call(np.array([[8.0]])).values == [0.125]
        (result,) = backend.wait_for_results([early, cancelled])
        assert result.task_id == early
        assert result.get_outcome().values.tolist() == [1, 0.5]
        assert result.seconds >= 0.04
        assert backend.wait_for_results([early, cancelled]) == []
        (result,) = backend.wait_for_results([failing])
        with pytest.raises(ModelError, match="ZeroDivisionError"):
            result.get_outcome()


@needs_posix
def test_timeout_kills_child_programs_and_replaces_only_its_worker(
    tmp_path, wait_until, is_running
):
    def run_simulator(x):
        if x[0] < 0:
            for new_session in (False, True):
                program = subprocess.Popen(["sleep", "60"], start_new_session=new_session)
                (tmp_path / str(program.pid)).touch()
            program.wait()
        time.sleep(x[0])
        return float(os.getpid())

    def collect_pids(backend):
        task_ids = [submit_values(backend, 0.05) for _ in range(2)]
        return {backend.wait_for_results([i])[0].get_outcome().values[0] for i in task_ids}

    with contextlib.closing(ProcessBackend(dm.Model(run_simulator, 1), 2, timeout=0.5)) as backend:
        pids = set()
        wait_until(lambda: pids.update(collect_pids(backend)) or len(pids) == 2)
        task_id = submit_values(backend, -1)
        assert backend.wait_for_results([task_id], max_wait_seconds=0.01) == []
        (result,) = backend.wait_for_results([task_id])
        assert result.get_outcome().failures == ((0, FailureCause.TIMEOUT),)
        assert result.seconds >= 0.5
        assert sum(map(is_running, pids)) == 1
        programs = [path.name for path in tmp_path.iterdir()]
        assert len(programs) == 2
        wait_until(lambda: not any(map(is_running, programs)))


@pytest.mark.parametrize("use_threads", [False, True])
def test_timeout_applies_per_point_and_excludes_queueing(use_threads):
    model = dm.Model(lambda x: time.sleep(x[0]) or x[0], 1)
    with (
        ThreadPoolExecutor(1) as threads,
        open_workers(model, threads if use_threads else None, timeout=0.3) as call,
    ):
        task_ids = [submit_values(call.backend, *x) for x in ([0.01, 5, 0.02], [0.03])]
        first, second = (call.backend.wait_for_results([i])[0].get_outcome() for i in task_ids)
    assert first.values.tolist() == [0.01, -np.inf, 0.02]
    assert first.failures == ((1, FailureCause.TIMEOUT),)
    assert first.n_calls == 3
    assert second.values == [0.03]


def test_unresponsive_executor_task_is_abandoned(monkeypatch):
    class UnresponsiveExecutor(ThreadPoolExecutor):
        def submit(self, *arguments):
            future = Future()
            future.set_running_or_notify_cancel()
            return future

    monkeypatch.setattr(executor_module, "_STARTUP_SECONDS", 0)
    with open_workers(dm.Model(lambda x: 0.0, 1), UnresponsiveExecutor(1), timeout=0.01) as call:
        assert call(np.zeros((1, 1))).failures == ((0, FailureCause.TIMEOUT),)


@pytest.mark.parametrize("timeout", [0, -1, np.nan, "10", True])
def test_invalid_timeout_is_refused(timeout):
    with pytest.raises(ValueError, match="timeout must be a positive number"):
        ProcessBackend(dm.Model(lambda x: 0.0, 1), 1, timeout)


@needs_posix
@pytest.mark.parametrize("rejected_type", [WorkerError, RuntimeError])
def test_crash_is_attributed_to_its_point(tmp_path, wait_until, is_running, rejected_type):
    def run_simulator(x):
        if x[0] == 2:
            program = subprocess.Popen(["sleep", "60"], close_fds=False)  # holds our pipe open
            (tmp_path / str(program.pid)).touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return x[0]

    model = dm.Model(run_simulator, 1, reject=rejected_type)
    with contextlib.closing(ProcessBackend(model, 1)) as backend:
        if rejected_type is WorkerError:
            outcome = run_task(backend, 0, 1, 2)
            assert outcome.values.tolist() == [0, 1, -np.inf]
            assert outcome.failures == ((2, FailureCause.CRASHED),)
        else:
            with pytest.raises(WorkerError, match="signal 9") as caught:
                run_task(backend, 0, 1, 2)
            assert caught.value.point == [2]
        wait_until(lambda: not any(is_running(path.name) for path in tmp_path.iterdir()))


def test_cancelling_a_running_task_stops_its_worker(tmp_path, wait_until, is_running):
    model = dm.Model(lambda x: (tmp_path / str(os.getpid())).touch() or time.sleep(60), 1)
    with contextlib.closing(ProcessBackend(model, 1)) as backend:
        task_id = submit_values(backend, 0)
        wait_until(lambda: any(tmp_path.iterdir()))
        backend.cancel_tasks([task_id])
        wait_until(lambda: not is_running(next(tmp_path.iterdir()).name))


@needs_posix
@pytest.mark.parametrize("signal_name", ["SIGINT", "SIGKILL"])
def test_no_process_outlives_the_driver(launch_script, signal_name):
    source = """
        import ctypes, os, signal, subprocess, sys
        import demetropolis as dm

        PROGRAM = "import signal as s, time; print(s.getsignal(2) == s.SIG_IGN); time.sleep(300)"

        def run_simulator(x):
            subprocess.Popen([sys.executable, "-uc", PROGRAM])
            ctypes.PyDLL(None).sleep(300)  # holds the GIL

        signal.signal(signal.SIGINT, signal.default_int_handler)
        dm.sample(dm.Model(run_simulator, 1), dm.RandomWalk(1), workers=2)
    """
    process = launch_script(source)
    assert process.stdout.readline().startswith("False")
    os.killpg(process.pid, getattr(signal, signal_name))
    # The workers and their programs share the pipes, which close only when all have exited.
    process.communicate(timeout=60)
    assert process.returncode == -getattr(signal, signal_name)


def test_unclosed_backend_does_not_block_exit(launch_script):
    source = """
        import demetropolis as dm

        run = dm.steps(dm.Model(lambda x: -x @ x, 1), dm.RandomWalk(1), workers=2)
        next(run)
    """
    process = launch_script(source)
    assert process.communicate(timeout=60) == ("", "")
    assert process.returncode == 0


@needs_posix
@pytest.mark.parametrize("signal_name", ["SIGINT", "SIGUSR1"])
def test_signal_during_submission_is_deferred_and_cancels_the_task(signal_name):
    number, release, submitted = getattr(signal, signal_name), threading.Event(), []

    class SignallingExecutor(ThreadPoolExecutor):
        def submit(self, *arguments):
            future = super().submit(*arguments)
            signal.raise_signal(number)
            submitted.append(future)
            return future

    previous_handler = signal.signal(number, signal.default_int_handler)
    with SignallingExecutor(1) as threads:
        ThreadPoolExecutor.submit(threads, release.wait)
        try:
            with pytest.raises(KeyboardInterrupt):
                dm.sample(dm.Model(lambda x: 0.0, 1), dm.RandomWalk(1), workers=threads)
        finally:
            release.set()
            assert signal.signal(number, previous_handler) is signal.default_int_handler
    assert [future.cancelled() for future in submitted] == [True]
