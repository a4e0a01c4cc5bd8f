"""Tracks this process's calls of external programs, so that none outlives its run."""

import atexit
import contextlib
import os
import subprocess
import threading
from collections.abc import Iterator
from pathlib import Path

import attrs

from demetropolis.external.scratch import ScratchSpace, remove_directory

_KILL_TIMEOUT_SECONDS = 1.0  # for a killed program to exit; empirical


@attrs.define(eq=False)
class ActiveCall:
    """A call in progress.

    Attributes:
        run_directory: Its working directory.
        process: The program, once it has started.
        is_kept: Whether `run_directory` stays after the call.
        is_ended: Whether `end_call` has run, perhaps in another thread.
    """

    run_directory: Path
    process: subprocess.Popen[bytes] | None = None
    is_kept: bool = False
    is_ended: bool = False
    pid: int = attrs.Factory(os.getpid)
    thread_id: int = attrs.Factory(threading.get_ident)

    def end_call(self) -> None:
        """Kill the program with its child processes, and remove the directory unless it is kept."""
        from demetropolis.evaluation.process_tree import kill_process_tree

        self.is_ended = True
        if self.process is not None and self.process.poll() is None:
            kill_process_tree(self.process.pid)
            # With a timeout: a signal handler may have interrupted a `wait` that holds its lock.
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(_KILL_TIMEOUT_SECONDS)
        if not self.is_kept:
            remove_directory(self.run_directory)


_scratch_spaces: set[ScratchSpace] = set()
_active_calls: set[ActiveCall] = set()


def register_scratch_space(space: ScratchSpace) -> None:
    """Have `space` cleaned now, at the end of each run, and when this process exits."""
    if space not in _scratch_spaces:
        _scratch_spaces.add(space)
        space.remove_abandoned_directories()  # such as that of the worker which this one replaces


@contextlib.contextmanager
def open_call(space: ScratchSpace) -> Iterator[ActiveCall]:
    """Yield a call with an empty run directory in `space`, and end it on exit."""
    register_scratch_space(space)
    call = ActiveCall(space.create_run_directory())
    try:
        _active_calls.add(call)
        yield call
    finally:
        call.end_call()
        _active_calls.discard(call)


@contextlib.contextmanager
def open_program_scope() -> Iterator[None]:
    """Count calls from zero within the block, and clean up after it. Close workers inside it."""
    thread_id = threading.get_ident()
    _clean_scratch_spaces()
    try:
        yield
    finally:
        # A termination signal closes a run from another thread, without unwinding its call.
        if threading.get_ident() != thread_id:
            _end_calls(thread_id)
        _clean_scratch_spaces()


def _end_calls(thread_id: int | None) -> None:
    """End the calls of the thread `thread_id`, or of all threads."""
    for call in list(_active_calls):
        if call.pid == os.getpid() and thread_id in (None, call.thread_id):
            call.end_call()


def _clean_scratch_spaces() -> None:
    for space in list(_scratch_spaces):
        space.remove_abandoned_directories()
        space.reset_counters()


@atexit.register
def _clean_at_exit() -> None:
    _end_calls(None)
    _clean_scratch_spaces()
