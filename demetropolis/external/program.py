"""`ExternalProgram`: a function that runs an executable in a fresh directory."""

import inspect
import logging
import multiprocessing
import os
import shutil
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from demetropolis.core.deadline import evaluation_deadline
from demetropolis.core.program_errors import ProgramError, ProgramSetupError
from demetropolis.core.signals import TERMINATION_SIGNALS, defer_signals
from demetropolis.external.calls import ActiveCall, open_call, register_scratch_space
from demetropolis.external.command import read_command, resolve_command
from demetropolis.external.scratch import (
    FAILURE_FILE,
    ScratchSpace,
    compute_digest,
    grant_write_permission,
    make_directories_writable,
)
from demetropolis.external.stale_output import StaleOutputCheck, read_file_versions

PathArgument = str | os.PathLike[str]

_MAX_KEPT_DIRECTORIES = 5
_N_INITIAL_CALLS = 20  # they all fail with probability 0.003 if 3/4 of the starting region does
_MAX_TAIL_BYTES, _MAX_TAIL_LINES = 1000, 10  # of the output in a failure's message
_DEADLINE_MARGIN_SECONDS = 0.2  # so that the backend reports the timeout first; empirical
_STDOUT_FILE, _STDERR_FILE = "stdout.txt", "stderr.txt"
_CALL_COUNTER, _FAILURE_COUNTER, _INITIAL_FAILURE_COUNTER = "calls", "failures", "initial-failures"

_logger = logging.getLogger("demetropolis")
# A process that is being started holds this one's open files, and an executable cannot run while
# it is open for writing. So no thread starts a program while another copies an executable.
_start_lock = threading.Lock()


class ExternalProgram:
    """A function that writes input files, runs an executable, and reads its output.

    Each call has a fresh run directory, which is the program's working directory and receives its
    `stdout.txt` and `stderr.txt`. A non-zero exit code, an exception in `read_output`, or output
    that comes only from old files of the template raises `ProgramError`, which a `Model` counts as
    a rejection. The directories of a run's first 5 failures are kept, and all others are removed.
    If the first 20 calls all fail, the run ends.

    Args:
        command: The executable and its arguments. No shell interprets them. The executable, and a
            script among the arguments, may be in the template, in the current directory, or beside
            the calling script. Other paths are relative to the run directory.
        write_input: Called as `write_input(run_directory, **parameters)`, with a `Path`.
        read_output: Called as `read_output(run_directory)`. The call returns its value.
        template_directory: Its contents are copied to each run directory first. It is relative to
            the current directory, or else to the calling script.
        stdin_file: A file in the run directory that the program gets as its standard input.
            By default that input is empty.
        scratch_directory: Where run directories are created. By default the temporary directory.

    Example:
        >>> simulate = dm.ExternalProgram(
        ...     ["./model", "input.txt"],
        ...     write_input=lambda directory, rate: (directory / "input.txt").write_text(f"{rate}"),
        ...     read_output=lambda directory: np.loadtxt(directory / "output.txt"),
        ... )
    """

    def __init__(
        self,
        command: Sequence[PathArgument | float] | PathArgument,
        *,
        write_input: Callable[..., Any],
        read_output: Callable[[Path], Any],
        template_directory: PathArgument | None = None,
        stdin_file: PathArgument | None = None,
        scratch_directory: PathArgument | None = None,
    ):
        for name, function in {"write_input": write_input, "read_output": read_output}.items():
            if not callable(function):
                raise TypeError(f"{name} must be a function of the run directory; got {function!r}")
        self._command, self._stdin_file = read_command(command), stdin_file
        self._write_input, self._read_output = write_input, read_output
        # Paths are fixed now: the working directory may change, and a worker may have another.
        frame: Any = inspect.currentframe()
        script = Path(frame.f_back.f_globals.get("__file__") or "unnamed").absolute()
        self._base_directories = tuple(dict.fromkeys([Path.cwd(), script.parent]))
        self._template = _find_template(template_directory, self._base_directories)
        self._stale_check = self._template and StaleOutputCheck(self._template, read_output)
        scratch = Path(scratch_directory or tempfile.gettempdir()).expanduser().resolve()
        if self._template is not None and scratch.is_relative_to(self._template):
            raise ValueError(
                f"scratch_directory ({scratch}) must be outside template_directory "
                f"({self._template}), which is copied into it"
            )
        # Workers inherit this random key, so one that imports the program anew gets the same id.
        script_key = bytes(multiprocessing.current_process().authkey)
        names = [getattr(function, "__qualname__", "") for function in (write_input, read_output)]
        program_id = compute_digest(script_key, self._command, self._template, names)
        self._scratch = ScratchSpace(scratch, program_id)
        register_scratch_space(self._scratch)

    def __repr__(self) -> str:
        return f"ExternalProgram({list(self._command)!r})"

    def __call__(self, /, *arguments: Any, **parameters: Any) -> Any:
        """Run the program once, and return the value of `read_output`.

        `write_input` receives `arguments` and `parameters`, with NumPy scalars as Python's, whose
        `repr` is a plain number.

        Raises:
            ProgramError: The program failed, or its output is unreadable.
            ProgramSetupError: The program cannot be started, or its first calls all failed.
        """
        with open_call(self._scratch) as call:
            # Numbered at the start, because failures tend to finish before successes.
            is_initial = self._scratch.increment_counter(_CALL_COUNTER) <= _N_INITIAL_CALLS
            directory = call.run_directory
            if self._template is not None:
                _copy_template(self._template, directory)
            copied = read_file_versions(directory)
            keywords = {name: _to_python_scalar(value) for name, value in parameters.items()}
            self._write_input(directory, *map(_to_python_scalar, arguments), **keywords)
            if exit_code := self._run_command(call):
                raise self._record_failure(call, _describe_exit(exit_code), is_initial)
            try:
                output = self._read_output(directory)
            except (NameError, ImportError, MemoryError):
                raise  # no output file causes these
            except Exception as error:
                problem = f"left unreadable output ({type(error).__name__}: {error})"
                raise self._record_failure(call, problem, is_initial) from error
            if self._stale_check and self._stale_check.is_stale(directory, copied, output):
                problem = "wrote no output, so read_output read an old file of the template"
                raise self._record_failure(call, problem, is_initial)
            if self._scratch.increment_counter(_INITIAL_FAILURE_COUNTER, 0):
                self._scratch.reset_counters(_INITIAL_FAILURE_COUNTER)
            return output

    def _run_command(self, call: ActiveCall) -> int:
        """Run the program in the directory of `call`, and return its exit code."""
        directory = call.run_directory
        command = resolve_command(self._command, directory, self._base_directories)
        stdin_path = directory / self._stdin_file if self._stdin_file else os.devnull
        try:
            with (
                # An interrupt inside `Popen` would leave a process that `call` does not know.
                defer_signals(signal.SIGINT, *TERMINATION_SIGNALS),
                open(stdin_path, "rb") as stdin,
                open(directory / _STDOUT_FILE, "wb") as stdout,
                open(directory / _STDERR_FILE, "wb") as stderr,
                _start_lock,
            ):
                call.process = subprocess.Popen(
                    command, stdin=stdin, stdout=stdout, stderr=stderr, cwd=directory,
                    env=os.environ | {"PWD": str(directory)},
                )  # fmt: skip
        except OSError as error:
            raise ProgramSetupError(f"{self._command[0]} could not be started: {error}") from error
        deadline = evaluation_deadline.get()
        exit_code = call.process.wait(
            None if deadline is None else deadline + _DEADLINE_MARGIN_SECONDS - time.monotonic()
        )
        if exit_code == -signal.SIGINT or call.is_ended:
            raise KeyboardInterrupt  # Ctrl-C reaches the program, but not a waiting thread
        return exit_code

    def _record_failure(self, call: ActiveCall, problem: str, is_initial: bool) -> Exception:
        """Count the failure, keep one of the first directories, and return the error to raise."""
        directory, scratch = call.run_directory, self._scratch
        message = f"{Path(self._command[0]).name} {problem}{_describe_output(directory)}"
        # Without the directory's random name, equal failures have equal messages.
        message = message.replace(f"{directory}{os.sep}", "").replace(str(directory), ".")
        n_initial_failures = scratch.increment_counter(_INITIAL_FAILURE_COUNTER, int(is_initial))
        is_last_initial = is_initial and n_initial_failures == _N_INITIAL_CALLS
        location = ""
        if scratch.increment_counter(_FAILURE_COUNTER) <= _MAX_KEPT_DIRECTORIES or is_last_initial:
            (directory / FAILURE_FILE).write_text(f"{message}\n", "utf-8", "replace")
            call.is_kept, location = True, f"\nIts run directory is kept: {directory}"
        if n_initial_failures >= _N_INITIAL_CALLS:
            return ProgramSetupError(
                f"The first {_N_INITIAL_CALLS} calls all failed. In the last, {message}{location}\n"
                "If the program works for other parameter values, give those as initial=."
            )
        if call.is_kept:
            _logger.warning("%s%s", message, location)
        return ProgramError(message)


def _find_template(path: PathArgument | None, base_directories: Sequence[Path]) -> Path | None:
    if path is None:
        return None
    candidates = dict.fromkeys(base / Path(path).expanduser() for base in base_directories)
    for candidate in candidates:
        if candidate.is_dir():
            return candidate.resolve()
    raise NotADirectoryError(
        f"template_directory: there is no directory {' or '.join(map(str, candidates))}"
    )


def _copy_template(template: Path, run_directory: Path) -> None:
    """Copy the targets of links too, so that no call can write to a shared file."""
    mode = run_directory.stat().st_mode
    shutil.copytree(
        template, run_directory, copy_function=_copy_file, dirs_exist_ok=True,
        ignore=_find_dangling_links,
    )  # fmt: skip
    run_directory.chmod(mode)  # copytree gave it the template's
    make_directories_writable(run_directory)


def _find_dangling_links(directory: str, names: list[str]) -> list[str]:
    return [name for name in names if not os.path.exists(os.path.join(directory, name))]


def _copy_file(source: str, destination: str) -> None:
    if os.access(source, os.X_OK):
        with _start_lock:
            shutil.copy2(source, destination)
    else:
        shutil.copy2(source, destination)
    grant_write_permission(destination)


def _to_python_scalar(value: Any) -> Any:
    return value.item() if isinstance(value, np.number) else value


def _describe_exit(exit_code: int) -> str:
    if exit_code < 0:
        return f"was killed by signal {-exit_code} ({signal.strsignal(-exit_code)})"
    return f"exited with code {exit_code}"


def _describe_output(run_directory: Path) -> str:
    """Return the end of stderr or, if that is empty, of stdout, where many programs report."""
    for path in (run_directory / _STDERR_FILE, run_directory / _STDOUT_FILE):
        if not path.exists():  # the program has deleted it
            continue
        with path.open("rb") as file:
            file.seek(max(path.stat().st_size - _MAX_TAIL_BYTES, 0))
            lines = file.read(_MAX_TAIL_BYTES).decode(errors="replace").strip().splitlines()
        if lines:
            # Failures are grouped by their first and last line, so the first holds no other output.
            separator = "\n" if len(lines) > 1 else " "
            return f"; {path.stem} ends with:{separator}" + "\n".join(lines[-_MAX_TAIL_LINES:])
    return ""
