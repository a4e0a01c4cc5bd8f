"""The `Backend` protocol, its serial implementation, and the blocking call over any backend."""

import enum
import itertools
import math
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from time import perf_counter
from typing import NamedTuple, Protocol

from demetropolis.core.arrays import Array
from demetropolis.core.errors import ModelError
from demetropolis.model import BatchResult, Model

# Takes the first row of a chunk, and the chunk's outcome.
Receiver = Callable[[int, BatchResult], None]

# A vectorized model gets variable batches in these sizes only, so that a JIT compiles rarely.
_VECTORIZED_CHUNK_SIZES = (1024, 256, 64, 16, 4, 1)
_MAX_SCALAR_CHUNK_SIZE = 64  # bounds the work lost if the model suddenly slows down; empirical
_COST_DECAY = 0.9  # per chunk; the slowest recent chunk sets the estimate; empirical
_MIN_SECONDS_PER_POINT = 1e-9  # keeps the estimate positive on a coarse clock


class FailureCause(enum.StrEnum):
    """Causes in `BatchResult.failures` that a backend reports. Compare them with `==`."""

    TIMEOUT = "timeout"
    CRASHED = "crashed"


class TaskResult(NamedTuple):
    """A finished task.

    Attributes:
        task_id: What `Backend.submit` returned.
        value: The outcome of the task's points, or the error that ended the task.
        seconds: The duration of the evaluation, without time spent in a queue.
    """

    task_id: int
    value: BatchResult | BaseException
    seconds: float

    def get_outcome(self) -> BatchResult:
        """Return the outcome, or raise the error. An unused result therefore raises nothing."""
        if isinstance(self.value, BaseException):
            raise self.value
        return self.value


class Backend(Protocol):
    """Where evaluations run. A task stays in flight until it is collected or cancelled."""

    @property
    def worker_count(self) -> int | None:
        """How many tasks can run concurrently; None if that is not known."""

    def submit(self, points: Array) -> int:
        """Queue constrained `points`, shape `(n, d)`, as one task, and return its id at once."""

    def wait_for_results(
        self, task_ids: Collection[int], max_wait_seconds: float = math.inf
    ) -> list[TaskResult]:
        """Wait for at least one of `task_ids`, and return those that have finished, each once.

        Args:
            task_ids: The tasks to collect. Results of other tasks are kept for a later call.
            max_wait_seconds: After this time, return an empty list.
        """

    def cancel_tasks(self, task_ids: Iterable[int]) -> None:
        """Discard these tasks and their results, and stop their evaluation where possible."""

    def close(self) -> None:
        """Cancel all tasks, and release the backend's processes."""


class SerialBackend:
    """Evaluates a task in the calling thread when its result is requested, however long it takes.

    Args:
        call: Maps points of shape `(n, d)` to their outcome, as `Model.call` does.
    """

    worker_count = 1

    def __init__(self, call: Callable[[Array], BatchResult]):
        self._call = call
        self._task_ids = itertools.count()
        self._queued: dict[int, Array] = {}

    def submit(self, points: Array) -> int:
        task_id = next(self._task_ids)
        self._queued[task_id] = points
        return task_id

    def wait_for_results(
        self, task_ids: Collection[int], max_wait_seconds: float = math.inf
    ) -> list[TaskResult]:
        task_id = next((queued for queued in self._queued if queued in task_ids), None)
        if task_id is None:
            return []
        start_time = perf_counter()
        try:
            outcome = self._call(self._queued.pop(task_id))
        except ModelError as error:
            return [TaskResult(task_id, error, perf_counter() - start_time)]
        return [TaskResult(task_id, outcome, perf_counter() - start_time)]

    def cancel_tasks(self, task_ids: Iterable[int]) -> None:
        for task_id in task_ids:
            self._queued.pop(task_id, None)

    def close(self) -> None:
        self._queued.clear()


class Dispatcher:
    """Splits batches into chunks that suit the model's cost, and waits for a backend's results.

    Call it as you would `model.call`.

    Args:
        model: The model to evaluate.
        call: Replaces `model.call` in this process.
        backend: By default a `SerialBackend`.

    Attributes:
        heartbeat: Called after each chunk, and periodically while workers are busy.
        max_unchunked_size: The largest batch that is too fast to gain from chunking; 0 with
            workers.
        max_chunk_size: Limits the chunks of variable batches, so that their output fits in memory.
        n_unused_evaluations: The speculative evaluations so far whose results were not requested.
    """

    _target_chunk_seconds = 0.025  # target seconds per chunk; empirical
    _heartbeat_interval = math.inf
    _max_tasks_in_flight: int | None = 1  # so that each chunk's size uses the latest timing

    def __init__(
        self,
        model: Model,
        call: Callable[[Array], BatchResult] | None = None,
        *,
        backend: Backend | None = None,
    ):
        self.model, self._call = model, call or model.call
        self.backend: Backend = backend or SerialBackend(self._call)
        self.heartbeat: Callable[[], None] = lambda: None
        self.max_unchunked_size = 0.0
        self.max_chunk_size = _VECTORIZED_CHUNK_SIZES[0]
        self.n_unused_evaluations = 0
        self._is_serial = isinstance(self.backend, SerialBackend)
        self._seconds_per_point = 0.0  # 0 until it is measured

    @property
    def concurrency(self) -> int:
        """The number of concurrent chunks to plan for."""
        return self.backend.worker_count or os.cpu_count() or 1

    def __call__(self, x: Array) -> BatchResult:
        """Return the outcome of constrained points `x`, shape `(n, d)`."""
        return collect_outcome(self.evaluate_chunks, x)

    def evaluate_chunk(self, x: Array) -> BatchResult:
        """Evaluate `x` in this process, without a task's overhead. See `max_unchunked_size`."""
        start_time = perf_counter()
        outcome = self._call(x)
        self._update_cost((perf_counter() - start_time) / len(x))
        return outcome

    def evaluate_chunks(
        self, x: Array, gaps: Sequence[range], is_fixed_size: bool, receive: Receiver
    ) -> None:
        """Evaluate rows of `x`, and block until all of them have been received.

        Args:
            x: Constrained points, shape `(n, d)`.
            gaps: The ranges of rows to evaluate.
            is_fixed_size: Whether batches of this size recur.
            receive: Called with each chunk's first row and outcome, in order of completion.
        """
        chunks = self._split_into_chunks(gaps, is_fixed_size)
        in_flight: dict[int, slice] = {}
        try:
            while True:
                for chunk in itertools.islice(chunks, self._max_tasks_in_flight):
                    in_flight[self.backend.submit(x[chunk])] = chunk
                if not in_flight:
                    return
                self._receive_results(x, in_flight, receive)
                self.heartbeat()
        finally:
            self.backend.cancel_tasks(in_flight)

    def close(self) -> None:
        """Close the backend."""
        self.backend.close()

    def _receive_results(self, x: Array, in_flight: dict[int, slice], receive: Receiver) -> None:
        results = self.backend.wait_for_results(in_flight, self._heartbeat_interval)
        # Errors come last, so that the outcomes that arrived with them are not lost.
        for result in sorted(results, key=lambda result: not isinstance(result.value, BatchResult)):
            chunk = in_flight.pop(result.task_id)
            self._accept_result(x[chunk], result)
            receive(chunk.start, result.get_outcome())

    def _accept_result(self, points: Array, result: TaskResult) -> None:
        self._update_cost(result.seconds / len(points))

    def _update_cost(self, seconds_per_point: float) -> None:
        decayed = _COST_DECAY * self._seconds_per_point
        self._seconds_per_point = max(seconds_per_point + _MIN_SECONDS_PER_POINT, decayed)
        if self._is_serial:
            self.max_unchunked_size = self._target_chunk_seconds / self._seconds_per_point

    def _split_into_chunks(self, gaps: Iterable[range], is_fixed_size: bool) -> Iterator[slice]:
        for gap in gaps:
            start, rows_per_worker = gap.start, math.ceil(len(gap) / self.concurrency)
            while start < gap.stop:
                max_size = min(rows_per_worker, gap.stop - start)
                size = self._choose_chunk_size(max_size, is_fixed_size)
                yield slice(start, start + size)
                start += size

    def _choose_chunk_size(self, max_size: int, is_fixed_size: bool) -> int:
        if self.model.vectorized and is_fixed_size:
            return max_size
        max_size = min(max_size, self.max_chunk_size)
        if self.model.vectorized:
            return next(size for size in _VECTORIZED_CHUNK_SIZES if size <= max_size)
        if not self._seconds_per_point:
            return 1
        target_size = max(int(self._target_chunk_seconds / self._seconds_per_point), 1)
        return min(max_size, target_size, _MAX_SCALAR_CHUNK_SIZE)


def collect_outcome(
    evaluate_chunks: Callable[[Array, Sequence[range], bool, Receiver], None], x: Array
) -> BatchResult:
    """Evaluate all rows of `x` with a method like `evaluate_chunks`, and join the chunks."""
    outcomes: dict[int, BatchResult] = {}
    evaluate_chunks(x, [range(len(x))], False, outcomes.__setitem__)
    return BatchResult.concatenate([outcomes[start] for start in sorted(outcomes)])
