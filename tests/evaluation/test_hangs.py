"""Runs whose simulator hangs or crashes, from `sample` to the result."""

import os
import signal
import subprocess
import time
import zlib

import numpy as np
import psutil
import pytest

import demetropolis as dm

pytestmark = [
    pytest.mark.filterwarnings("ignore::demetropolis.ModelWarning"),
    pytest.mark.skipif(os.name != "posix", reason="uses sleep and SIGKILL"),
]


def build_unreliable_model(directory, hang_rate, crash_rate):
    """Returns N(1, 1), which hangs in a child program or crashes at scattered points."""

    def log_density(x):
        (directory / str(os.getpid())).touch()
        uniform = zlib.crc32(x.tobytes()) / 2**32
        if uniform < hang_rate:
            program = subprocess.Popen(["sleep", "600"])
            (directory / str(program.pid)).touch()
            program.wait()
        if uniform > 1 - crash_rate:
            os.kill(os.getpid(), signal.SIGKILL)
        return -0.5 * (x[0] - 1) ** 2

    directory.mkdir(exist_ok=True)
    return dm.Model(log_density, 1, reject=(dm.WorkerError,))


def list_surviving_processes(directory):
    pids = {int(path.name) for path in directory.iterdir()} - {os.getpid()}
    processes = psutil.process_iter(["status"])
    return [p for p in processes if p.pid in pids and p.info["status"] != psutil.STATUS_ZOMBIE]


def build_failing_model(rate):
    """Returns the same model with NaN in place of each hang and crash, each at this `rate`."""

    def log_density(x):
        is_failure = not rate <= zlib.crc32(x.tobytes()) / 2**32 <= 1 - rate
        return np.nan if is_failure else -0.5 * (x[0] - 1) ** 2

    return dm.Model(log_density, 1)


def test_run_with_scattered_failures_converges(assert_mean):
    result = dm.sample(build_failing_model(0.01), rng=1)
    assert result.converged
    assert_mean(np.dstack([result.draws, (result.draws - 1) ** 2]), [1, 1])
    assert result.failure_region is None


@pytest.mark.slow
def test_hangs_and_crashes_act_as_failures_and_leave_no_process(tmp_path, assert_equal_results):
    """A whole run would spend minutes on restarting workers, so this compares its beginning."""
    options = {"until": dm.MaxEvaluations(300), "rng": 1}
    model = build_unreliable_model(tmp_path, 0.01, 0.01)
    with pytest.warns(dm.ModelWarning, match="(?s)timed out.*crashed|crashed.*timed out"):
        result = dm.sample(model, **options, workers=2, timeout=0.5)
    assert_equal_results(result, dm.sample(build_failing_model(0.01), **options))
    log = result.evaluations
    assert np.all(log.seconds[log.status == "timeout"] >= 0.49)
    assert not list_surviving_processes(tmp_path)


@pytest.mark.slow
def test_timeouts_and_crashes_are_replayed_and_not_checked_again(tmp_path):
    def log_density(x):
        if x[0] in (5, 6):
            with (tmp_path / "calls").open("a") as file:
                file.write(f"{x[0]:g}")
            time.sleep(600) if x[0] == 5 else os.kill(os.getpid(), signal.SIGKILL)
        return -0.5 * x @ x

    interrupts = [KeyboardInterrupt]

    class ProbingStage(dm.WarmupStage):
        def start(self, population, warmup):
            for value in (5.0, 6.0):
                warmup.target([[value]])
            if interrupts:
                raise interrupts.pop()
            return population, 0

    model = dm.Model(log_density, 1, reject=(dm.WorkerError,))
    sampler = dm.Ensemble(dm.DifferentialEvolution(), stages=[ProbingStage()])
    options = {"warmup": 2, "rng": 1, "timeout": 0.5, "checkpoint": tmp_path / "run.db"}
    for until in (3, 3, 6):  # interrupted; replayed; extended
        result = dm.sample(model, sampler, until, **options)
        assert [s for s in result.evaluations.status if s != "ok"] == ["timeout", "crashed"]
    assert result.draws.shape[1] == 6
    assert (tmp_path / "calls").read_text() == "566"  # a crash counts the second time
    assert "1 timed out; the first at" in repr(result.summary())


def test_time_limit_holds_while_a_worker_hangs(tmp_path, assert_equal_results):
    marker, pids = tmp_path / "hang", tmp_path / "pids"
    pids.mkdir()
    driver_pid = os.getpid()

    def log_density(x):
        if marker.exists() and os.getpid() != driver_pid:
            (pids / str(os.getpid())).touch()
            time.sleep(600)
        return -0.5 * x @ x

    class LimitAfterHang(dm.StoppingCriterion):
        """`MaxTime` from generation 5 on, so that a slow start of the workers does not matter."""

        def should_stop(self, run):
            return False

        def spent(self, run):
            return dm.MaxTime(0.1).spent(run) if run.iteration == 5 else 0.0

    def start_hang(run):
        if run.iteration == 5:
            marker.touch()

    model, options = dm.Model(log_density, 1), {"warmup": 0, "rng": 1}
    sampler, path = dm.DifferentialEvolution(), tmp_path / "run.db"
    result = dm.sample(
        model, sampler, LimitAfterHang(), **options, workers=2, callback=start_hang, checkpoint=path
    )
    assert "time limit" in result.stop_reason == dm.load(path).stop_reason
    assert result.draws.shape[1] == 5
    assert not list_surviving_processes(pids)
    resumed = dm.sample(model, sampler, 20, **options, checkpoint=path)
    assert_equal_results(resumed, dm.sample(model, sampler, 20, **options))


def test_time_limit_before_any_starting_point_raises():
    model = dm.Model(lambda x: time.sleep(600), 1)
    with pytest.raises(dm.SamplingError, match="timeout="):
        dm.sample(model, until=dm.MaxTime(0.1), workers=2)


def test_log_evidence_validates_its_timeout(gaussian):
    result = dm.sample(gaussian(1), dm.DifferentialEvolution(), 60, warmup=20, rng=1)
    with pytest.raises(ValueError, match="timeout must be"):
        dm.log_evidence(gaussian(1), result, timeout=-1)
