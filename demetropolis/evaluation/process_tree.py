"""Kills a worker together with the programs that it started, even after the driver has died.

This file is also the watchdog's script, and so imports nothing from the package.
"""

import contextlib
import os
import signal
import subprocess
import sys
import weakref
from typing import IO

import psutil

_watchdog_pipes: "weakref.WeakSet[IO[bytes]]" = weakref.WeakSet()


def kill_process_tree(pid: int) -> None:
    """Kill `pid`, its descendants and its process group.

    The group includes the orphans of a crashed worker. The descendants include programs that
    started a group of their own, as `mpiexec` does.
    """
    processes = []
    with contextlib.suppress(psutil.Error):
        root = psutil.Process(pid)
        processes = [root, *root.children(recursive=True)]
    if sys.platform != "win32":
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(pid, signal.SIGKILL)
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()


class Watchdog:
    """A process that kills the registered workers once the driver closes it or dies.

    A thread in the worker could not do that while compiled code holds the GIL.
    """

    def __init__(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", __file__],
            stdin=subprocess.PIPE,
            bufsize=0,
            env=os.environ | {"PYTHONPATH": os.path.dirname(os.path.dirname(psutil.__file__))},
            start_new_session=True,  # so that a signal to the driver's group does not reach it
        )
        assert self._process.stdin is not None
        _watchdog_pipes.add(self._process.stdin)

    def register_worker(self, pid: int) -> None:
        """Have the worker `pid` killed when the driver ends."""
        self._send_line(f"add {pid}")

    def unregister_worker(self, pid: int) -> None:
        """Forget `pid`, which the system may now reuse."""
        self._send_line(f"remove {pid}")

    def close(self) -> None:
        """Kill the registered workers, and wait for the watchdog to exit."""
        # An explicit command, because a fork by compiled code may hold the pipe open.
        self._process.communicate(b"exit 0\n")

    def _send_line(self, line: str) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError, ValueError):  # it has ended, or is closed
            self._process.stdin.write(f"{line}\n".encode())


def _close_watchdog_pipes() -> None:
    """In a fork of the driver, whose copies of the pipes would hide the driver's death."""
    for pipe in _watchdog_pipes:
        pipe.close()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_close_watchdog_pipes)


def _run_watchdog() -> None:
    pids: set[int] = set()
    for command, pid in map(str.split, sys.stdin):
        if command == "exit":
            break
        (pids.add if command == "add" else pids.discard)(int(pid))
    for worker_pid in pids:
        kill_process_tree(worker_pid)


if __name__ == "__main__":
    _run_watchdog()
