"""Runs on workers equal serial runs."""

import os
import shutil
import sys
import threading
import time
import warnings
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pytest

import demetropolis as dm
from demetropolis.evaluation.worker_dispatcher import open_workers

SHORT_RUN = {"until": 10, "warmup": 10, "rng": 1}
PARAMETERS = {"mu": dm.Real(), "sigma": dm.Real(lower=0)}
MODEL = dm.Model(
    lambda mu, sigma: (-0.5 * mu**2 - sigma, {"product": mu * sigma}), parameters=PARAMETERS
)
LOCAL_CLUSTER = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}


def test_default_run_is_equal_on_processes_and_threads(assert_equal_results):
    serial = dm.sample(MODEL, until=20, rng=1)
    assert_equal_results(dm.sample(MODEL, until=20, rng=1, workers=2), serial)
    with ThreadPoolExecutor(3) as threads:
        assert_equal_results(dm.sample(MODEL, until=20, rng=1, workers=threads), serial)
        assert threads.submit(abs, -1).result() == 1  # the executor stays open


@pytest.mark.parametrize("vectorized", [False, True])
def test_completion_order_does_not_change_the_draws(vectorized, assert_equal_results):
    lock, delays = threading.Lock(), np.random.default_rng(0)  # a lock cannot be pickled

    def compute_log_density(x):
        with lock:
            delay = delays.exponential(3e-4)
        time.sleep(delay)
        return np.where(x[..., 0] > 1, np.nan, -(x**2).sum(-1)), {"first": x[..., 0]}

    model = dm.Model(compute_log_density, 2, vectorized=vectorized)
    warnings.simplefilter("ignore", dm.ModelWarning)
    with ThreadPoolExecutor(4) as threads:
        parallel = dm.sample(
            model, dm.demc_zs(search=None), n_chains=24, workers=threads, **SHORT_RUN
        )
    serial = dm.sample(model, dm.demc_zs(search=None), n_chains=24, **SHORT_RUN)
    assert_equal_results(parallel, serial)
    np.testing.assert_array_equal(parallel.failures.point, serial.failures.point)


def test_processes_load_the_model_once_limit_threads_and_exit(tmp_path, monkeypatch, is_running):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "999")
    log_path = tmp_path / "pids"

    class Simulator:
        def __setstate__(self, state):
            with log_path.open("a") as file:
                print(os.getpid(), file=file)

        def __getstate__(self):
            return {"data": 1}

        def __call__(self, x):
            return -x @ x, {"pid": os.getpid(), "threads": int(os.environ["OPENBLAS_NUM_THREADS"])}

    threads_before = set(threading.enumerate())
    result = dm.sample(dm.Model(Simulator(), 2), dm.demc_zs(search=None), workers=2, **SHORT_RUN)
    pids = log_path.read_text().split()
    assert len(pids) == len(set(pids)) <= 2
    assert os.getpid() not in result["pid"]
    assert result["threads"].max() <= max(os.cpu_count() // 2, 1)
    assert not any(map(is_running, pids))
    assert set(threading.enumerate()) <= threads_before


def test_executor_workers_receive_the_model_about_once():
    has_payload = []

    class CountingExecutor(ProcessPoolExecutor):
        def submit(self, function, run_key, points, payload, timeout):
            has_payload.append(payload is not None)
            return super().submit(function, run_key, points, payload, timeout)

    model = dm.Model(lambda x: time.sleep(0.002) or x[0], 1)
    x = np.arange(100.0)[:, None]
    with CountingExecutor(2, get_context("spawn")) as pool, open_workers(model, pool) as call:
        for _ in range(5):
            np.testing.assert_array_equal(call(x).values, x[:, 0])
    # An executor cannot address a worker, so a delivery may reach one that has the model.
    assert 1 <= sum(has_payload) <= 20


@pytest.mark.parametrize(("seconds", "n_points"), [(0, 100), (0.03, 4)])
def test_fast_points_are_chunked_and_slow_points_are_not(seconds, n_points):
    sizes = []

    class CountingExecutor(ThreadPoolExecutor):
        def submit(self, function, run_key, points, *arguments):
            sizes.append(len(points))
            return super().submit(function, run_key, points, *arguments)

    model = dm.Model(lambda x: time.sleep(seconds) or x[0], 1)
    x = np.arange(float(n_points))[:, None]
    with CountingExecutor(2) as threads, open_workers(model, threads) as call:
        for _ in range(3):
            sizes.clear()
            np.testing.assert_array_equal(call(x).values, x[:, 0])
    assert (max(sizes) == 1) == bool(seconds)


def test_idle_workers_cause_a_warning(tmp_path):
    with ThreadPoolExecutor(8) as threads:
        with pytest.warns(UserWarning, match=r"Only 4 of the 8 workers.*The default sampler"):
            dm.sample(MODEL, dm.demc(search=None), n_chains=8, workers=threads, **SHORT_RUN)
        warnings.filterwarnings("error", "Only")
        options = {"n_chains": 16, "workers": threads, "checkpoint": tmp_path / "run.db"}
        for until in (5, 10):
            dm.sample(MODEL, dm.demc(search=None), until, warmup=5, **options)


@pytest.mark.parametrize("n_crashes", [1, 2])
def test_crashing_point_is_retried_once(tmp_path, n_crashes, assert_equal_results):
    serial = dm.sample(MODEL, dm.demc_zs(search=None), **SHORT_RUN)
    fatal_mu = serial.state.x[0, 0]

    def compute_log_density(mu, sigma):
        if mu == fatal_mu and (n := len(list(tmp_path.iterdir()))) < n_crashes:
            (tmp_path / str(n)).touch()
            os._exit(3)
        return -0.5 * mu**2 - sigma, {"product": mu * sigma}

    model = dm.Model(compute_log_density, parameters=PARAMETERS)
    if n_crashes == 1:
        result = dm.sample(model, dm.demc_zs(search=None), workers=2, **SHORT_RUN)
    else:
        with pytest.raises(dm.SamplingError, match=r"worker died.*exit code 3") as caught:
            dm.sample(model, dm.demc_zs(search=None), workers=2, **SHORT_RUN)
        assert caught.value.point[0] == fatal_mu
        result = dm.sample(model, until=10, initial=caught.value.result)
    assert len(list(tmp_path.iterdir())) == n_crashes
    assert_equal_results(result, serial)


def test_worker_that_dies_before_reading_a_large_model_is_reported(launch_script, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import os; os._exit(1)")
    source = """
        import os
        import numpy as np
        import demetropolis as dm
        from demetropolis.core.errors import WorkerError

        data = np.ones(10**6)  # more than a pipe holds
        os.environ["PYTHONPATH"] = os.getcwd()
        dm.sample(dm.Model(lambda x: -data[0] * x @ x, 2, reject=WorkerError), workers=2)
    """
    assert "A worker died before" in launch_script(source).communicate(timeout=120)[1]


def test_model_errors_keep_their_point_and_traceback():
    class UnpicklableError(Exception):
        def __init__(self, code, text):  # pickle calls this with one argument
            super().__init__(f"{code} {text}")

    def run_simulator(x):
        raise UnpicklableError(7, "diverged") if x[0] else KeyError("flow")

    with open_workers(dm.Model(run_simulator, 1), 2) as call:
        for value, error_type in ((0.0, KeyError), (1.0, RuntimeError)):
            with pytest.raises(Exception, match=r"flow|7 diverged") as caught:
                call(np.array([[value]]))
            assert caught.value.point == [value]
            assert isinstance(caught.value.original, error_type)
            notes = getattr(caught.value.original, "__notes__", [])
            assert "in run_simulator" in str([caught.value.original, notes])


def test_unpicklable_model_is_reported():
    lock = threading.Lock()
    with pytest.raises(dm.SamplingError, match="cannot be sent to other processes"):
        dm.sample(dm.Model(lambda x: float(lock.locked()), 1), workers=2)


def test_dask_gives_the_serial_draws_as_its_cluster_grows(wait_until, assert_equal_results):
    distributed = pytest.importorskip("distributed")

    class StatefulSimulator:
        def __call__(self, x):
            self.value = x[0]
            time.sleep(0.01)
            return self.value

    with (
        distributed.LocalCluster(n_workers=0, threads_per_worker=3, **LOCAL_CLUSTER) as cluster,
        cluster.get_client() as client,
    ):
        with open_workers(dm.Model(lambda x: np.random.default_rng().random(), 1), client) as call:
            assert call.backend.worker_count is None
            cluster.scale(1)
            assert len(set(call(np.zeros((6, 1))).values)) == 6
            wait_until(lambda: call.backend.worker_count == 3)
        with open_workers(dm.Model(StatefulSimulator(), 1), client) as call:
            call.backend.submit(np.zeros((1, 1)))  # uncollected tasks do not disturb a call
            x = np.arange(12.0)[:, None]
            np.testing.assert_array_equal(call(x).values, x[:, 0])
        result = dm.sample(MODEL, dm.dream_zs(search=None), workers=client, **SHORT_RUN)
    assert_equal_results(result, dm.sample(MODEL, dm.dream_zs(search=None), **SHORT_RUN))


def test_mpi_gives_the_serial_draws(launch_script, monkeypatch):
    pytest.importorskip("mpi4py")
    mpiexec = shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")
    if mpiexec is None:
        pytest.skip("needs mpiexec")
    monkeypatch.setenv("HYDRA_IFACE", "lo")
    source = """
        import os
        import numpy as np
        from mpi4py.futures import MPIPoolExecutor
        import demetropolis as dm

        if __name__ == "__main__":
            model = dm.Model(lambda x: (-x @ x, {"pid": os.getpid()}), 2)
            sampler = dm.dream_zs(search=None)
            with MPIPoolExecutor() as pool:
                parallel = dm.sample(model, sampler, 20, warmup=10, rng=1, workers=pool)
            serial = dm.sample(model, sampler, 20, warmup=10, rng=1)
            print(np.array_equal(parallel.draws, serial.draws), os.getpid() in parallel["pid"])
    """
    launcher = (mpiexec, "-n", "3", sys.executable, "-m", "mpi4py.futures")
    output, errors = launch_script(source, launcher=launcher).communicate(timeout=300)
    assert output.split() == ["True", "False"], errors
