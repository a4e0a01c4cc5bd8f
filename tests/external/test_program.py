"""`ExternalProgram`: single calls, and runs."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest

import demetropolis as dm

pytestmark = [
    pytest.mark.skipif(sys.platform == "win32", reason="the programs are shell scripts"),
    pytest.mark.filterwarnings("ignore::demetropolis.ConvergenceWarning"),
    pytest.mark.filterwarnings("ignore::demetropolis.ModelWarning"),
]

COPY_INPUT = "cat input.txt > output.txt"
FAIL_IF_NEGATIVE = f"if grep -q ^- input.txt; then echo diverged >&2; exit 3; fi; {COPY_INPUT}"


def write_script(path, body):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


@pytest.fixture
def create_program(tmp_path, monkeypatch):
    """Return a function that creates a program, whose template has the script `model`."""
    monkeypatch.chdir(tmp_path)

    def create_script_program(body=COPY_INPUT, command=("./model",), **options):
        write_script(tmp_path / "setup" / "model", body)
        defaults = {
            "write_input": lambda directory, x: (directory / "input.txt").write_text(repr(x)),
            "read_output": lambda directory: float((directory / "output.txt").read_text()),
            "template_directory": "setup",
            "scratch_directory": "scratch",
        }
        return dm.ExternalProgram(command, **defaults | options)

    return create_script_program


def list_run_directories(tmp_path):
    return [path for path in (tmp_path / "scratch").iterdir() if path.is_dir()]


def sample_program(program, until=5, **options):
    model = dm.Model(lambda x: -0.5 * program(x=x) ** 2, parameters={"x": dm.Real(-3, 3)})
    return dm.sample(model, dm.demc_zs(search=None), until, warmup=0, rng=1, **options)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def have_ended(pid_file):
    pids = set(map(int, pid_file.read_text().split()))
    processes = psutil.process_iter(["status"])
    return all(p.info["status"] == psutil.STATUS_ZOMBIE for p in processes if p.pid in pids)


def test_old_output_in_template_is_a_failure_unless_it_is_rewritten(create_program, tmp_path):
    program = create_program(f"echo start > log.txt; grep -q ^- input.txt || {COPY_INPUT}")
    for name in ("input.txt", "output.txt", "log.txt"):
        (tmp_path / "setup" / name).write_text("1.0")
    for x in (-2.0, 1.0, 2.0, -1.0):
        if x > 0:
            assert program(x=x) == x
            continue
        with pytest.raises(dm.ProgramError, match="old file of the template"):
            program(x=x)
    assert all(
        (path / "log.txt").read_text() == "start\n" for path in list_run_directories(tmp_path)
    )


def test_output_that_is_rewritten_in_part_is_a_failure(create_program, tmp_path):
    def read_output(directory):
        return [float((directory / name).read_text()) for name in ("area", "flow", "level")]

    body = "cat input.txt > flow; grep -q ^- input.txt || cat input.txt > level"
    program = create_program(body, read_output=read_output)
    for name in ("area", "flow", "level"):
        (tmp_path / "setup" / name).write_text("7")
    assert program(x=2.0) == [7, 2, 2]
    with pytest.raises(dm.ProgramError, match="old file of the template"):
        program(x=-2.0)


def test_output_that_is_not_in_a_file_is_accepted(create_program):
    assert create_program("true", read_output=lambda directory: 1.0)(x=0.0) == 1.0


def test_each_call_has_a_fresh_directory_that_is_removed(create_program, tmp_path):
    program = create_program(f"test ! -e output.txt && {COPY_INPUT}")
    assert [program(x=np.float64(0.1)), program(2.5)] == [0.1, 2.5]
    assert list_run_directories(tmp_path) == []
    assert os.listdir(tmp_path / "setup") == ["model"]


def test_arguments_are_not_interpreted(create_program, tmp_path):
    (tmp_path / "output.txt").touch()
    arguments = ["$HOME", "a b; c", "*", "{x}", "~", "'é\"", "%s", "output.txt", "./output.txt"]
    program = create_program(
        "printf '%s\\n' \"$@\"",
        ["./model", *arguments, 3],
        read_output=lambda directory: (directory / "stdout.txt").read_text("utf-8").splitlines(),
    )
    assert program(x=1) == [*arguments, "3"]


@pytest.mark.parametrize(
    "command",
    [
        "./model", ["model"], [Path("./model")], ["./outside"], ["outside"], ["bin/tool"],
        ["sh", "model"], ["sh", "outside.sh"], ["env", "./outside"],
    ],
    ids=str,
)  # fmt: skip
def test_relative_paths_survive_a_changed_directory(create_program, tmp_path, monkeypatch, command):
    for name in ("outside", "outside.sh", "bin/tool"):
        write_script(tmp_path / name, COPY_INPUT)
    program = create_program(command=command)
    monkeypatch.chdir(tmp_path / "bin")
    assert program(x=1.5) == 1.5


def test_linked_and_read_only_template_files_are_private_copies(create_program, tmp_path):
    program, shared = create_program(), tmp_path / "shared.txt"
    shared.write_text("original")
    shared.chmod(0o444)
    (tmp_path / "setup" / "input.txt").symlink_to("../shared.txt")
    (tmp_path / "setup" / "dangling").symlink_to("missing")
    (tmp_path / "setup").chmod(0o555)
    assert program(x=2.0) == 2.0
    assert shared.read_text() == "original"
    assert list_run_directories(tmp_path) == []


def test_stdin_is_empty_or_the_named_file(create_program):
    assert create_program(f"cat; {COPY_INPUT}")(x=1.0) == 1.0
    assert create_program("cat > output.txt", stdin_file="input.txt")(x=4.0) == 4.0


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("seq 200000; seq 300000 >&2; exit 3", r"(?s)code 3; stderr ends with:\n299991\n.*300000$"),
        ("echo STOP 7; exit 1", "stdout ends with: STOP 7$"),
        ("printf '\\377' >&2; kill -KILL $$", "killed by signal 9"),
        ("echo no output >&2", r"FileNotFoundError: .* 'output.txt'\); stderr ends with: no out"),
        ("echo '****' > output.txt", r"unreadable output \(ValueError"),
    ],
)
def test_failure_is_described_and_its_directory_kept(
    create_program, tmp_path, caplog, body, message
):
    with pytest.raises(dm.ProgramError, match=message):
        create_program(body)(x=1.0)
    [directory] = list_run_directories(tmp_path)
    assert (directory / "input.txt").read_text() == "1.0"
    assert str(directory) in caplog.text


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"command": "./model input.txt"}, TypeError, "list of arguments"),
        ({"command": []}, TypeError, "non-empty"),
        ({"read_output": "output.txt"}, TypeError, "read_output"),
        ({"template_directory": "missing"}, NotADirectoryError, "missing"),
        ({"template_directory": "."}, ValueError, "outside template_directory"),
    ],
)
def test_invalid_arguments_are_named(create_program, options, error, message):
    with pytest.raises(error, match=message):
        create_program(**options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"command": ["./missing"]}, "'./missing' was not found"),
        ({"command": ["./input.txt"]}, "not executable"),
        ({"stdin_file": "missing.txt"}, "missing.txt"),
        ({"write_input": lambda directory, x: {}["rate"]}, "KeyError: 'rate'"),
    ],
)
def test_setup_error_ends_the_run_at_once(create_program, tmp_path, options, message):
    with pytest.raises(dm.SamplingError, match=message):
        sample_program(create_program(**options))
    assert os.listdir(tmp_path / "scratch") == []


@pytest.mark.parametrize("workers", [None, 2])
def test_run_ends_if_its_first_calls_all_fail(create_program, tmp_path, workers):
    program = create_program(f"echo >> {tmp_path}/calls; echo no licence >&2; exit 1")
    with pytest.raises(dm.SamplingError, match=r"first 20 calls all failed.*no licence") as caught:
        sample_program(program, workers=workers)
    assert "reject=" not in str(caught.value)
    assert 20 <= len((tmp_path / "calls").read_text()) <= 28


def test_fast_failures_do_not_end_a_run_while_an_earlier_call_is_running(create_program, tmp_path):
    started, release = tmp_path / "started", tmp_path / "release"
    wait = f"touch {started}; until test -e {release}; do sleep 0.02; done"
    program = create_program(f"{FAIL_IF_NEGATIVE}; {wait}")
    with ThreadPoolExecutor(1) as executor:
        slow_call = executor.submit(program, x=1.0)
        try:
            wait_until(started.exists)
            for _ in range(25):
                with pytest.raises(dm.ProgramError):
                    program(x=-1.0)
        finally:
            release.touch()
    assert slow_call.result() == 1.0


def test_failures_are_rejected_and_five_directories_kept_on_any_workers(create_program, tmp_path):
    results = []
    with ThreadPoolExecutor(3) as threads:
        for index, workers in enumerate([None, 2, threads]):
            program = create_program(FAIL_IF_NEGATIVE, scratch_directory=f"scratch{index}")
            results.append(sample_program(program, 20, workers=workers))
            assert len(os.listdir(f"scratch{index}")) == 5
    for result in results:
        np.testing.assert_array_equal(result.draws, results[0].draws)
        assert result.draws.min() > 0
        assert result.failures.count > 10
        assert "exited with code 3; stderr ends with: diverged" in result.failures.cause


@pytest.mark.parametrize("uses_threads", [False, True])
def test_timeout_leaves_no_directory_or_process(create_program, tmp_path, uses_threads):
    pids = tmp_path / "pids"
    hang_once = f"if test ! -e {pids}; then sleep 600 & echo $! >> {pids}; wait; fi"
    program = create_program(f"{hang_once}; {COPY_INPUT}")
    with ThreadPoolExecutor(1) as threads:
        result = sample_program(program, workers=threads if uses_threads else None, timeout=1)
    assert result.failures.cause == "timeout"
    wait_until(lambda: have_ended(pids) and not list_run_directories(tmp_path))


SCRIPT = """
import demetropolis as dm
program = dm.ExternalProgram(
    ["./model"], write_input=lambda directory, x: None, read_output=print,
    template_directory="setup", scratch_directory="../scratch",
)
dm.sample(dm.Model(program, 1), workers={workers}, checkpoint="run.db")
"""


@pytest.mark.parametrize(
    ("number", "workers"), [("SIGINT", None), ("SIGINT", 2), ("SIGTERM", None)]
)
def test_interrupt_leaves_no_directory_or_process(tmp_path, number, workers):
    pids = tmp_path / "pids"
    write_script(tmp_path / "setup" / "model", f"sleep 600 & echo $! >> {pids}; wait")
    (tmp_path / "script.py").write_text(SCRIPT.format(workers=workers))
    (tmp_path / "elsewhere").mkdir()
    with subprocess.Popen(
        [sys.executable, "../script.py"],
        cwd=tmp_path / "elsewhere",
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            wait_until(lambda: pids.exists() and pids.read_text())
            process.send_signal(getattr(signal, number))
            process.wait(60)
        finally:
            process.kill()
    assert os.listdir(tmp_path / "scratch") == []
    wait_until(lambda: have_ended(pids))


def test_program_is_the_simulator_of_a_simulator_model(create_program):
    program = create_program(
        FAIL_IF_NEGATIVE,
        read_output=lambda directory: np.loadtxt(directory / "output.txt", ndmin=1),
    )
    model = dm.SimulatorModel(
        program, parameters={"x": dm.Real(-3, 3)}, observed=[0.5], noise=dm.noise.Gaussian(sd=1)
    )
    result = dm.sample(model, dm.demc_zs(search=None), 10, warmup=0, rng=1)
    assert result.draws.min() > 0
    assert "diverged" in result.failures.cause


def test_interrupt_during_process_creation_leaves_no_process(create_program, monkeypatch):
    program, processes = create_program("exec sleep 600"), []

    class InterruptedPopen(subprocess.Popen):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            processes.append(self)
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(subprocess, "Popen", InterruptedPopen)
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            program(x=1.0)
        processes[0].wait(30)
        assert not psutil.pid_exists(processes[0].pid)
    finally:
        signal.signal(signal.SIGINT, previous_handler)
        processes[0].kill()
