"""Turns the `workers` argument into a backend, and supervises blocking calls on workers."""

import contextlib
import functools
import math
import numbers
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any

from demetropolis.core.arrays import Array
from demetropolis.core.errors import WorkerError
from demetropolis.evaluation.backend import Dispatcher, Receiver, TaskResult, collect_outcome
from demetropolis.evaluation.consistency import ConsistencyCheck
from demetropolis.evaluation.executor import ExecutorBackend
from demetropolis.evaluation.prefetching import PrefetchingDispatcher
from demetropolis.evaluation.processes import ProcessBackend, count_cores
from demetropolis.evaluation.reference import ForkedReference, InProcessReference, Reference
from demetropolis.model import BatchResult, Model

_HEARTBEAT_SECONDS = 1.0  # seconds between heartbeats while all workers are busy
_DASK_CHUNK_SECONDS = 0.2  # a task costs dask about 10 ms
# Missing state shows at almost any point. A race between threads shows at only some: 24 points
# miss one that affects a quarter of the calls with probability 0.001.
_N_CHECKED_POINTS_PROCESSES, _N_CHECKED_POINTS_EXECUTOR = 4, 24


@contextlib.contextmanager
def open_workers(model: Model, workers: Any, timeout: float | None = None) -> Iterator[Dispatcher]:
    """Yield `create_dispatcher(model, workers, timeout)`, and close it on exit."""
    with contextlib.closing(create_dispatcher(model, workers, timeout)) as dispatcher:
        yield dispatcher


def create_dispatcher(model: Model, workers: Any, timeout: float | None = None) -> Dispatcher:
    """Return the replacement for `model.call`. No process starts before its first call.

    Args:
        model: The model to evaluate.
        workers: As for `sample`.
        timeout: Seconds per evaluation. It needs a worker, so `workers=None` then starts one.
    """
    if isinstance(workers, Executor):
        backend = ExecutorBackend.from_executor(model, workers, timeout)
        is_in_process = isinstance(workers, ThreadPoolExecutor)
        return WorkerDispatcher(backend, _N_CHECKED_POINTS_EXECUTOR, is_in_process)
    if hasattr(workers, "get_executor") and hasattr(workers, "nthreads"):
        backend = ExecutorBackend.from_dask_client(model, workers, timeout)
        pool = WorkerDispatcher(backend, _N_CHECKED_POINTS_EXECUTOR)
        pool._target_chunk_seconds = _DASK_CHUNK_SECONDS
        return pool
    worker_count = _parse_worker_count(workers)
    if worker_count == 1 and timeout is None:
        return PrefetchingDispatcher(model) if model.vectorized else Dispatcher(model)
    return WorkerDispatcher(
        ProcessBackend(model, worker_count, timeout), _N_CHECKED_POINTS_PROCESSES
    )


def _parse_worker_count(workers: Any) -> int:
    if workers is None:
        return 1
    if isinstance(workers, bool) or not isinstance(workers, numbers.Integral):
        raise TypeError(
            "workers must be a number of processes, a concurrent.futures.Executor or a dask "
            f"Client; got {workers!r}"
        )
    if (count := int(workers)) < 1 and count != -1:
        raise ValueError(f"workers must be at least 1, or -1 for all cores; got {count}")
    return count_cores() if count == -1 else count


class WorkerDispatcher(PrefetchingDispatcher):
    """Blocking calls on workers, with a `ConsistencyCheck` of their results.

    Args:
        backend: The workers.
        n_checked_points: The number of points that the driver evaluates again at first.
        is_in_process: Whether the workers are threads of this process.
    """

    _max_tasks_in_flight = None

    def __init__(
        self,
        backend: ProcessBackend | ExecutorBackend,
        n_checked_points: int,
        is_in_process: bool = False,
    ):
        super().__init__(backend.model, backend=backend)
        self._workers, self._heartbeat_interval = backend, _HEARTBEAT_SECONDS
        n_checked_points = 1 if backend.worker_count == 1 else n_checked_points
        model, timeout = backend.model, backend.timeout
        self._reference: Reference = InProcessReference(model, timeout)
        # Threads expose the driver to the model anyway, and a fork would inherit their locks.
        if (timeout is not None or WorkerError in model.reject) and not is_in_process:
            self._reference = ForkedReference(model, timeout, lambda: self.heartbeat())
        self._check = ConsistencyCheck(model, self._reference, n_checked_points)
        self._max_generation_size = 0
        self._is_batch_new = False

    def evaluate_chunks(
        self, x: Array, gaps: Sequence[range], is_fixed_size: bool, receive: Receiver
    ) -> None:
        if is_fixed_size:
            self._max_generation_size = max(self._max_generation_size, len(x))
        self._is_batch_new = True
        super().evaluate_chunks(x, gaps, is_fixed_size, receive)
        if self._check.has_disagreed:
            self._drain_workers()
        self._check.check_while_idle(self._evaluate_for_check, self._allows_concurrency())

    def close(self) -> None:
        try:
            self._reference.close()
        finally:
            super().close()

    def warn_of_idle_workers(self, n_chains: int) -> bool:
        """Warn if generations of `n_chains` leave workers idle. Return False before the first."""
        worker_count, n_busy = self.backend.worker_count or 0, self._max_generation_size
        if self.queue.predictors:
            return True
        if 0 < n_busy < worker_count:
            warnings.warn(
                f"Only {n_busy} of the {worker_count} workers are busy in a generation of "
                f"{n_chains} chains, because this sampler's proposals depend on the last "
                "generation. The default sampler uses any number of workers.",
                stacklevel=2,
            )
        return n_busy > 0

    def _evaluate_for_check(self, x: Array) -> BatchResult:
        # Not from the queue, which would start other points too.
        return collect_outcome(functools.partial(Dispatcher.evaluate_chunks, self), x)

    def _allows_concurrency(self) -> bool:
        """Return False for a single worker, whose model need not support concurrent calls."""
        return self.backend.worker_count != 1

    def _receive_results(self, x: Array, in_flight: dict[int, slice], receive: Receiver) -> None:
        self._check_before_waiting(len(in_flight))
        super()._receive_results(x, in_flight, receive)

    def _await_results(self) -> None:
        self._check_before_waiting(len(self.queue.running))
        super()._await_results()

    def _check_before_waiting(self, n_tasks: int) -> None:
        # The driver's evaluation adds no wait if a worker has yet to begin one of its own.
        has_queued_tasks = n_tasks > (self.backend.worker_count or math.inf)
        if (self._is_batch_new or has_queued_tasks) and self._allows_concurrency():
            self._check.check_while_busy()
        self._is_batch_new = False

    def _accept_result(self, points: Array, result: TaskResult) -> None:
        super()._accept_result(points, result)
        if self._workers.has_lost_attempts:
            self._check.stop_periodic_checks()
        self._check.record_outcome(points, result.get_outcome(), result.seconds)
