"""Signals commit a run, and forked children neither commit nor keep our handlers."""

import multiprocessing
import os
import runpy
import signal
import socket
import sys
import textwrap
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import pytest

import demetropolis as dm
from demetropolis.checkpoint import store

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")

# The model hangs from generation 20 on, so that only a prompt reaction ends the process.
HANGING_SCRIPT = """
    import ctypes, os, signal, sys, time
    import attrs
    import demetropolis as dm

    @attrs.frozen
    class Count(dm.AdaptiveState):
        value: int

        def update(self, transition):
            return Count(self.value + 1)

    class Counting(dm.RandomWalk):
        def initial_adaptive_state(self, x):
            return Count(0)

        def fix(self, adaptive_state):
            return dm.RandomWalk(1 + 1 / (1 + adaptive_state.value))

    def log_density(x):
        if os.path.exists("hang"):
            os.write(1, b"hanging\\n")
            if sys.argv[1] == "compiled":
                # Locking a default mutex twice blocks in C, without the GIL, through any signal.
                mutex = ctypes.create_string_buffer(256)
                library = ctypes.CDLL(None)
                library.pthread_mutex_init(mutex, None)
                library.pthread_mutex_lock(mutex)
                library.pthread_mutex_lock(mutex)
            while True:
                try:
                    time.sleep(0.05)
                except Exception:
                    pass
        return -x @ x

    def start_hanging(run):
        if run.state.generation == 20 and sys.argv[1] != "resume":
            open("hang", "w").close()

    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    if sys.argv[1] == "handler":
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
    workers = int(sys.argv[2])
    arguments = dict(model=dm.Model(log_density, 2), sampler=Counting(), until=30, warmup=5, rng=1)
    result = dm.sample(**arguments, checkpoint="run.db", callback=start_hanging, workers=workers)
    print(result.stop_reason, result.draws.shape[1])
    if sys.argv[1] == "resume":
        print((result.draws == dm.sample(**arguments).draws).all())
"""


@pytest.mark.parametrize(
    ("number", "mode", "workers", "status"),
    [
        ("SIGINT", "plain", 1, 0),
        ("SIGINT", "plain", 2, 0),
        ("SIGTERM", "plain", 1, -15),
        ("SIGTERM", "plain", 2, -15),
        ("SIGTERM", "handler", 1, 7),
        ("SIGHUP", "plain", 1, -1),
        ("SIGTERM", "compiled", 1, 128 + 15),
    ],
)
def test_signal_commits_and_leaves_no_process(
    launch_script, tmp_path, number, mode, workers, status
):
    process = launch_script(HANGING_SCRIPT, mode, workers)
    assert process.stdout.readline() == "hanging\n"
    if mode == "compiled":
        time.sleep(0.2)  # lets it enter the call
    (os.killpg if number == "SIGINT" else os.kill)(process.pid, getattr(signal, number))
    # Workers share the pipes, which therefore close only when all of them have ended.
    output, errors = process.communicate(timeout=120)
    assert process.returncode == status, errors
    assert "Traceback" not in errors
    assert "leaked" not in errors
    assert ("interrupted 15" in output) == (number == "SIGINT")
    assert dm.load(tmp_path / "run.db").draws.shape == (4, 15, 2)  # without the script's classes
    assert not (tmp_path / "run.db-lock").exists()


def test_killed_run_leaves_no_worker_and_no_lock(launch_script, tmp_path):
    process = launch_script(HANGING_SCRIPT, "plain", 2)
    assert process.stdout.readline() == "hanging\n"
    model = dm.Model(lambda x: -x @ x, 2)
    with pytest.raises(dm.CheckpointError, match="another run is writing"):
        dm.sample(model, checkpoint=tmp_path / "run.db")
    process.kill()
    process.communicate(timeout=120)
    (tmp_path / "hang").unlink()
    output, errors = launch_script(HANGING_SCRIPT, "resume", 1).communicate(timeout=120)
    assert output.endswith("30\nTrue\n"), errors


def test_sigterm_is_deferred_during_a_commit_and_then_calls_the_user_handler(
    build_named_model, assert_equal_results, tmp_path, monkeypatch
):
    path, write_entry, observed = tmp_path / "run.db", store._write_run_entry, []

    def signal_and_write(connection, name, value):
        if name == "state":
            monkeypatch.undo()
            signal.raise_signal(signal.SIGTERM)
        return write_entry(connection, name, value)

    def handle_signal(*_):
        observed.append(dm.load(path).n_evaluations)

    monkeypatch.setattr(store, "_write_run_entry", signal_and_write)
    previous = signal.signal(signal.SIGTERM, handle_signal)
    try:
        result = dm.sample(
            build_named_model(), dm.demc_zs(search=None), 5, warmup=5, rng=1, checkpoint=path
        )
    finally:
        assert signal.signal(signal.SIGTERM, previous) is handle_signal
    assert observed == [3]
    assert_equal_results(dm.load(path), result)


def test_completed_points_are_committed_while_workers_are_busy(tmp_path, monkeypatch):
    monkeypatch.setattr("demetropolis.checkpoint.writer.MIN_INTERVAL_SECONDS", 0.3)
    monkeypatch.setattr("demetropolis.evaluation.worker_dispatcher._HEARTBEAT_SECONDS", 0.05)
    path, observed = tmp_path / "run.db", []

    def log_density(x):
        if x[0] == 3 and not observed:  # the check of the workers evaluates it again
            for _ in range(1000):
                if path.exists() and dm.load(path).n_evaluations == 3:
                    observed.append(True)
                    break
                time.sleep(0.02)
        return -x @ x

    with ThreadPoolExecutor(4) as threads:
        dm.sample(
            dm.Model(log_density, 1), dm.RandomWalk(1), 1, warmup=0, initial=[0, 1, 2, 3],
            workers=threads, checkpoint=path,
        )  # fmt: skip
    assert observed


FORKING_SCRIPT = """
    import multiprocessing, os, signal, sys, time
    import demetropolis as dm

    def fork_children(run):
        if run.iteration != 10:
            return
        before = open("run.db", "rb").read()
        for delay in (0, 0, 0, 0.1):
            child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))
            child.start()
            time.sleep(delay)
            child.terminate()
            child.join(30)
            assert child.exitcode == -signal.SIGTERM
        if os.fork() == 0:
            sys.exit()  # unwinds through `sample`
        os.wait()
        assert os.path.exists("run.db-lock")
        assert open("run.db", "rb").read() == before

    model = dm.Model(lambda x: -x @ x, 2)
    sampler = dm.demc_zs(search=None)
    dm.sample(model, sampler, 30, warmup=5, checkpoint="run.db", callback=fork_children)
"""


def test_forked_child_touches_neither_checkpoint_nor_lock(launch_script, tmp_path):
    process = launch_script(FORKING_SCRIPT)
    _, errors = process.communicate(timeout=120)
    assert process.returncode == 0, errors
    assert dm.load(tmp_path / "run.db").draws.shape[1] == 30


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_forked_executor_workers_get_the_original_handlers(gaussian, tmp_path):
    numbers = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP]
    expected = [signal.getsignal(number) for number in numbers]
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as executor:
        options = {"warmup": 0, "workers": executor, "checkpoint": tmp_path / "run.db"}
        dm.sample(gaussian(1), dm.RandomWalk(1), 2, **options)
        assert list(executor.map(signal.getsignal, numbers)) == expected
        assert executor.submit(signal.set_wakeup_fd, -1).result() == -1
        assert executor.submit(signal.pthread_sigmask, signal.SIG_BLOCK, []).result() == set()


def test_overlapping_runs_forward_signals_and_restore_the_process_state(gaussian, tmp_path):
    receiver, sender = socket.socketpair()
    sender.setblocking(False)
    receiver.settimeout(30)
    previous = signal.signal(signal.SIGTERM, handler := lambda *_: None)
    previous_fd, previous_threads = signal.set_wakeup_fd(sender.fileno()), threading.enumerate()
    paths = [tmp_path / "first.db", tmp_path / "second.db"]
    runs = [dm.steps(gaussian(1), dm.RandomWalk(1), 9, warmup=0, checkpoint=p) for p in paths]
    try:
        for run in 3 * runs:
            next(run)
        signal.raise_signal(signal.SIGTERM)
        assert [dm.load(path).draws.shape[1] for path in paths] == [3, 3]
        assert receiver.recv(1) == bytes([signal.SIGTERM])
    finally:
        for run in runs:  # not in reverse order
            run.close()
        restored = signal.signal(signal.SIGTERM, previous), signal.set_wakeup_fd(previous_fd)
    with receiver, sender:
        assert restored == (handler, sender.fileno())
    for thread in set(threading.enumerate()) - set(previous_threads):
        thread.join(30)
        assert not thread.is_alive()


def test_documented_job_script_commits_and_requeues(launch_script, tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "long-runs.md").read_text()
    job = page.split("```bash\n")[1].split("```")[0]
    (tmp_path / "calibrate.py").write_text(textwrap.dedent(HANGING_SCRIPT))
    mock_commands = f"""
        scontrol() {{ echo "scontrol $*"; }}
        python() {{ exec "{sys.executable}" "$1" plain 1; }}
    """
    monkeypatch.setenv("SLURM_JOB_ID", "42")
    process = launch_script(mock_commands + job, launcher=("bash",))
    assert process.stdout.readline() == "hanging\n"
    process.send_signal(signal.SIGUSR1)
    assert process.communicate(timeout=120)[0] == "scontrol requeue 42\n"
    assert dm.load(tmp_path / "run.db").draws.shape == (4, 15, 2)


@pytest.mark.slow
def test_run_resumes_bit_for_bit_after_random_kills(tmp_path):
    kills = runpy.run_path(Path(__file__).parents[2] / "benchmarks" / "kills.py")
    counts = kills["kill_and_resume"](4, tmp_path)
    assert counts["kills"] == 4
    assert counts["runs equal to the uninterrupted one"] == counts["runs"] > 0
    assert counts["failed reads"] == 0
