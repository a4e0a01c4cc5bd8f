"""`ProcessBackend`: worker processes that belong to one run, and are replaced one by one."""

import atexit
import contextlib
import math
import os
import queue
import signal
import threading
from collections.abc import Callable
from time import monotonic, sleep
from typing import Any

from demetropolis.core.errors import WorkerError
from demetropolis.evaluation.payload import serialize_model
from demetropolis.evaluation.tasks import Attempt, WorkerBackend
from demetropolis.evaluation.worker import Reply, Status, serve_requests
from demetropolis.model import Model

_POLL_SECONDS = 0.05  # how soon a supervisor notices a cancellation; empirical
_EXIT_SECONDS = 30.0  # for an idle worker to flush its files and run its exit handlers
_CRASH_EXIT_SECONDS = 1.0  # for a worker that has closed its pipe to report its own exit code
_EXIT_POLL_SECONDS = 0.005  # a join would hold `_process_table_lock` for the whole wait
_THREAD_LIMIT_VARIABLES = (
    "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "BLIS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS", "NUMBA_NUM_THREADS", "NUMEXPR_NUM_THREADS",
)  # fmt: skip

# Starting a process polls all other children, which must not race with a join.
_process_table_lock = threading.Lock()


def count_cores() -> int:
    """Return the number of usable cores, given the CPU affinity and a container's quota."""
    import loky

    return int(loky.cpu_count())


class ProcessBackend(WorkerBackend):
    """Evaluates tasks in its own processes, which start with the first task.

    One supervisor thread per worker sends it attempts from a common queue, so the queue advances
    and timeouts hold while the driver does other work.

    Args:
        model: The model to evaluate.
        worker_count: The number of processes.
        timeout: Seconds per evaluation, after which the worker and its child processes are killed.
    """

    def __init__(self, model: Model, worker_count: int, timeout: float | None = None):
        super().__init__(model, timeout)
        self.worker_count = worker_count
        self._attempts: queue.SimpleQueue[Attempt | None] = queue.SimpleQueue()
        self._supervisors: list[threading.Thread] = []
        self._watchdog: Any = None
        self._is_closing, self._driver_pid = False, os.getpid()

    def close(self) -> None:
        super().close()
        if self._watchdog is None or os.getpid() != self._driver_pid:  # a fork owns no workers
            return
        atexit.unregister(self.close)
        self._is_closing = True
        try:
            self._attempts.put(None)
            for supervisor in self._supervisors:
                supervisor.join()
        finally:
            watchdog, self._watchdog = self._watchdog, None
            watchdog.close()

    def _start_attempt(self, attempt: Attempt) -> None:
        if self._watchdog is None:
            self._start_supervisors()
        self._attempts.put(attempt)

    def _start_supervisors(self) -> None:
        # This import registers an exit handler that waits for the workers. Ours must run first.
        import multiprocessing.util  # noqa: F401

        from demetropolis.evaluation.process_tree import Watchdog

        payload = self._serialize_model()
        self._attempts, self._supervisors, self._is_closing = queue.SimpleQueue(), [], False
        self._watchdog = Watchdog()
        atexit.register(self.close)
        for _ in range(self.worker_count):
            worker = _WorkerProcess(
                payload, self._create_process, self._watchdog, lambda: self._is_closing
            )
            supervisor = threading.Thread(target=self._supervise_worker, args=[worker], daemon=True)
            supervisor.start()
            self._supervisors.append(supervisor)

    def _serialize_model(self) -> bytes:
        return serialize_model(self.model)

    def _create_process(self, connection: Any) -> Any:
        """Return a process, not yet started, that serves the requests from `connection`."""
        from loky.backend import get_context  # its processes need no `__main__` guard

        environment = _limit_threads(self.worker_count)
        return get_context("loky").Process(
            target=serve_requests, args=[connection], env=environment
        )

    def _supervise_worker(self, worker: "_WorkerProcess") -> None:
        with contextlib.suppress(Exception):  # the first attempt tries again, and reports it
            worker.ensure_running()
        while (attempt := self._attempts.get()) is not None:
            if attempt.task.is_cancelled:
                continue
            try:
                worker.ensure_running()
                reply = worker.run_attempt(attempt, self.timeout or math.inf)
            except WorkerError as error:
                reply = Reply(Status.ERROR, error)
            except Exception as error:
                failure = WorkerError(f"A worker failed: {type(error).__name__}: {error}")
                reply = Reply(Status.ERROR, failure)
            self._replies.put((attempt, reply))
        self._attempts.put(None)  # for the next supervisor
        worker.shut_down()


class _WorkerProcess:
    """One worker and its replacements. Only its supervisor thread uses it.

    Args:
        payload: The serialized model.
        create_process: Returns a process that serves the requests from a connection.
        watchdog: The backend's `Watchdog`.
        is_closing: Returns whether the backend is being closed.
    """

    def __init__(
        self,
        payload: bytes,
        create_process: Callable[[Any], Any],
        watchdog: Any,
        is_closing: Callable[[], bool],
    ):
        self._payload, self._create_process = payload, create_process
        self._watchdog, self._is_closing = watchdog, is_closing
        self._process: Any = None
        self._connection: Any = None
        self._startup_seconds = 0.0

    def ensure_running(self) -> None:
        """Start a process if there is none, and wait until it has loaded the model."""
        if self._process is not None:
            return
        from loky.backend import get_context

        start_time, context = monotonic(), get_context("loky")
        with _process_table_lock:
            if self._is_closing():
                raise WorkerError("The workers have been closed.")
            self._connection, child_connection = context.Pipe()
            with child_connection:
                process = self._create_process(child_connection)
                process.start()
        self._process = process
        self._watchdog.register_worker(process.pid)
        reply = self._await_reply(
            lambda: self._connection.send_bytes(self._payload), lambda _: self._is_closing()
        )
        self._startup_seconds = monotonic() - start_time
        if reply.status is Status.ERROR:
            self._kill_process()
            raise WorkerError(
                f"A worker failed to load the model ({reply.value}). Check that it can import "
                "what the model needs."
            )
        if reply.status is not Status.OK:
            raise WorkerError(f"A worker died before it had loaded the model ({reply.value}).")

    def run_attempt(self, attempt: Attempt, timeout: float) -> Reply:
        """Evaluate `attempt`, and kill the process after `timeout` seconds."""

        def should_kill(seconds: float) -> bool:
            # A cancelled task may finish if that is faster than starting a new process.
            is_obsolete = attempt.task.is_cancelled and seconds > self._startup_seconds
            return seconds > timeout or is_obsolete or self._is_closing()

        return self._await_reply(lambda: self._connection.send(attempt.points), should_kill)

    def shut_down(self) -> None:
        """Let the idle process exit, and kill whatever it leaves running."""
        if self._process is None:
            return
        with contextlib.suppress(OSError):
            self._connection.send(None)
        self._wait_for_exit(_EXIT_SECONDS)
        self._kill_process()

    def _await_reply(self, send: Callable[[], None], should_kill: Callable[[float], bool]) -> Reply:
        """Call `send`, and wait for the reply until `should_kill(elapsed seconds)`."""
        start_time = monotonic()
        with contextlib.suppress(EOFError, OSError):
            send()
            # A child program can keep the pipe open after the worker's death.
            while not self._connection.poll(_POLL_SECONDS) and self._is_alive():
                if should_kill(seconds := monotonic() - start_time):
                    self._kill_process()
                    return Reply(Status.TIMEOUT, None, seconds)
            if self._connection.poll():
                reply: Reply = self._connection.recv()
                return reply
        seconds = monotonic() - start_time
        self._wait_for_exit(_CRASH_EXIT_SECONDS)
        return Reply(Status.CRASHED, _describe_exit(self._kill_process()), seconds)

    def _is_alive(self) -> bool:
        with _process_table_lock:
            return bool(self._process.is_alive())

    def _wait_for_exit(self, timeout: float) -> None:
        deadline = monotonic() + timeout
        while self._is_alive() and monotonic() < deadline:
            sleep(_EXIT_POLL_SECONDS)

    def _kill_process(self) -> int:
        """Kill the process with its child programs, and return its exit code."""
        from demetropolis.evaluation.process_tree import kill_process_tree

        kill_process_tree(self._process.pid)
        self._wait_for_exit(math.inf)
        process, self._process = self._process, None
        self._watchdog.unregister_worker(process.pid)
        self._connection.close()
        return int(process.exitcode)


def _describe_exit(exit_code: int) -> str:
    if exit_code < 0:
        return f"signal {-exit_code}, {signal.strsignal(-exit_code)}"
    return f"exit code {exit_code}"


def _limit_threads(worker_count: int) -> dict[str, str]:
    """Return variables that divide the cores among the workers, or keep a lower limit."""
    cores_per_worker = max(count_cores() // worker_count, 1)
    limits = {}
    for name in _THREAD_LIMIT_VARIABLES:
        requested = os.environ.get(name, "")
        is_lower = requested.isdecimal() and 0 < int(requested) < cores_per_worker
        limits[name] = requested if is_lower else str(cores_per_worker)
    return limits
