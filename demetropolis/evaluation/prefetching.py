"""The dispatcher that evaluates predicted points ahead, and answers requests from their results."""

import collections
import itertools
import math
import statistics
from collections.abc import Sequence
from time import monotonic
from typing import NamedTuple

import numpy as np

from demetropolis.core.arrays import Array
from demetropolis.core.prefetch import Prediction, PrefetchQueue
from demetropolis.evaluation.backend import Backend, Dispatcher, Receiver, TaskResult
from demetropolis.model import BatchResult, Model

# Prefetching costs about a millisecond per generation and a task per point, so it needs calls
# that take this fraction of a chunk's target duration; empirical.
_MIN_CALL_FRACTION = 0.1
_N_TIMED_CALLS = 16
_TASKS_PER_WORKER = 1.25  # the surplus keeps workers busy while the driver computes; empirical
_VECTORIZED_CAPACITY = 256  # points per call and worker; empirical
_MAX_REPEATS = 4  # of a point, to bring a batch up to the next size; empirical
_MAX_DRAIN_CALLS = 20  # typical durations, after which a running task is taken to hang


class _Row(NamedTuple):
    """The result of a point: its task, and its row in that."""

    task: TaskResult
    row: int


class PrefetchingDispatcher(Dispatcher):
    """Fills idle workers, or the batches of a vectorized model, from a `PrefetchQueue`.

    The error of a predicted point is raised only if the run requests that point. A predicted point
    that is discarded is cancelled.

    Args:
        model: The model to evaluate.
        backend: By default a `SerialBackend`, which suits a vectorized model only.

    Attributes:
        queue: The predicted points.
    """

    def __init__(self, model: Model, *, backend: Backend | None = None):
        self.queue = PrefetchQueue(model)
        super().__init__(model, backend=backend)
        self._call_seconds: collections.deque[float] = collections.deque(maxlen=_N_TIMED_CALLS)
        self._min_call_seconds = math.inf
        self._batch_sizes: set[int] = set()
        self._has_failed_batch = False

    @property
    def n_unused_evaluations(self) -> int:
        return self.queue.n_unused

    @n_unused_evaluations.setter
    def n_unused_evaluations(self, count: int) -> None:
        self.queue.n_unused = count

    def evaluate_chunks(
        self, x: Array, gaps: Sequence[range], is_fixed_size: bool, receive: Receiver
    ) -> None:
        queue = self.queue
        is_predicting = queue.n_pending or (queue.capacity and queue.predictors)
        if not (is_predicting and self._answer_from_queue(x, gaps, receive)):
            self._cancel_discarded_tasks()
            super().evaluate_chunks(x, gaps, is_fixed_size, receive)

    def close(self) -> None:
        self.queue.clear()
        self._cancel_discarded_tasks()
        super().close()

    def _accept_result(self, points: Array, result: TaskResult) -> None:
        super()._accept_result(points, result)
        seconds = result.seconds / (1 if self.model.vectorized else len(points))
        self._call_seconds.append(seconds)
        if len(points) in self._batch_sizes:  # the first call of a size may include compilation
            self._min_call_seconds = min(self._min_call_seconds, seconds)
        self._batch_sizes.add(len(points))
        self.queue.capacity = self._compute_capacity()
        is_untimed = self.model.vectorized and self._min_call_seconds == math.inf
        if self.queue.capacity or is_untimed:  # `evaluate_chunk` would bypass the queue and timer
            self.max_unchunked_size = 0.0

    def _compute_capacity(self) -> int:
        """Return the number of unfinished points to aim for; 0 if prefetching does not pay."""
        min_seconds = _MIN_CALL_FRACTION * self._target_chunk_seconds
        if self._has_failed_batch:
            return 0
        if self.model.vectorized:  # the fastest call is the overhead that a larger batch saves
            is_slow = min_seconds <= self._min_call_seconds < math.inf
            return _VECTORIZED_CAPACITY * self.concurrency if is_slow else 0
        is_slow = statistics.median(self._call_seconds) >= min_seconds
        has_workers = self.concurrency > 1
        return math.ceil(_TASKS_PER_WORKER * self.concurrency) if is_slow and has_workers else 0

    def _answer_from_queue(self, x: Array, gaps: Sequence[range], receive: Receiver) -> bool:
        """Evaluate the `gaps` of `x`. Return False, having received none, if a batch failed."""
        queue = self.queue
        self._collect_results(0.0)
        self._run_predictors()
        waiting = {row: queue.request_point(x[row]) for gap in gaps for row in gap}
        queue.n_requested = len(waiting)
        try:
            while True:
                self._submit_tasks(sum(entry.task_id is None for entry in waiting.values()))
                self._deliver_results(waiting, receive)
                if not waiting:
                    return True
                self._await_results()
                if self._has_failed_batch:
                    queue.n_unused += sum(entry.task_id is not None for entry in waiting.values())
                    queue.clear()
                    queue.capacity = 0
                    return False
                self._run_predictors()
                self.heartbeat()
        finally:
            queue.n_requested = 0
            for prediction in waiting.values():
                queue.abandon_prediction(prediction)
            self._cancel_discarded_tasks()

    def _run_predictors(self) -> None:
        if self.queue.capacity:
            for predict in self.queue.predictors:
                predict()
        self._cancel_discarded_tasks()

    def _submit_tasks(self, n_requested: int) -> None:
        """Submit the `n_requested` queued points that the run waits for, and predicted ones."""
        queue = self.queue
        if not self.model.vectorized:
            n_free = queue.capacity - len(queue.running)
            for _ in range(min(queue.n_queued, max(n_requested, n_free))):
                queue.submit_next(1, self.backend.submit)
        elif n_requested and (n_idle := self.concurrency - len(queue.running)) > 0:
            max_size = min(math.ceil(queue.n_queued / n_idle), self.max_chunk_size)
            size = 1 << (max_size.bit_length() - 1)  # few sizes, so that a JIT compiles rarely
            if size < n_requested and self._can_pad_batch(2 * size):
                size *= 2
            for _ in range(max(min(n_idle, queue.n_queued // size), 1)):
                queue.submit_next(size, self.backend.submit)

    def _can_pad_batch(self, size: int) -> bool:
        """Return True if repeats may fill the queued points up to `size`, to save a call."""
        queue, n_repeats = self.queue, size - self.queue.n_queued
        return (
            0 < n_repeats <= min(_MAX_REPEATS, queue.allowance)
            and size <= self.max_chunk_size
            and queue.can_afford(n_repeats)
        )

    def _await_results(self) -> None:
        self._collect_results(self._heartbeat_interval)

    def _collect_results(self, max_wait_seconds: float) -> None:
        running = self.queue.running
        for task in self.backend.wait_for_results(running, max_wait_seconds) if running else ():
            predictions, outcome = running.pop(task.task_id), task.value
            n_retried = (
                outcome.n_calls - len(predictions) if isinstance(outcome, BatchResult) else 0
            )
            # What a failed batch costs, and whether it raises, must not depend on predicted rows.
            if self.model.vectorized and (n_retried or not isinstance(outcome, BatchResult)):
                self._has_failed_batch = True
                self.queue.n_unused += n_retried
            for row, prediction in enumerate(predictions):
                prediction.result = _Row(task, row)
                if isinstance(outcome, BatchResult):
                    prediction.value = outcome.values.item(row)

    def _deliver_results(self, waiting: dict[int, Prediction], receive: Receiver) -> None:
        """Pass the finished rows of `waiting` to `receive`, and remove them."""
        finished = [(row, entry) for row, entry in waiting.items() if entry.result is not None]
        if self.model.vectorized and len(finished) < len(waiting):
            return  # the rest may yet fail, and the request is then evaluated as a whole
        # Errors come last, so that the outcomes that arrived with them are not lost.
        finished.sort(key=lambda item: item[1].value is None)
        # A chunk is consecutive both in the request and in its task.
        chunks = itertools.groupby(
            enumerate(finished),
            lambda item: (
                item[1][1].task_id,
                item[1][0] - item[0],
                item[1][1].result.row - item[0],
            ),
        )
        for _, items in chunks:
            rows = [row for _, (row, _) in items]
            task, first = waiting[rows[0]].result
            points = [waiting.pop(row).point for row in rows]
            outcome = _slice_outcome(task.get_outcome(), first, first + len(rows))
            self._accept_result(np.array(points), task._replace(value=outcome))
            receive(rows[0], outcome)

    def _cancel_discarded_tasks(self) -> None:
        running = self.queue.running
        task_ids = [i for i, task in running.items() if all(entry.is_discarded for entry in task)]
        for task_id in task_ids:
            del running[task_id]
        if task_ids:
            self.backend.cancel_tasks(task_ids)

    def _drain_workers(self) -> None:
        """Wait for the predicted points that are running, unless they hang."""
        if self.queue.running:
            deadline = monotonic() + _MAX_DRAIN_CALLS * statistics.median(self._call_seconds)
            while self.queue.running and (remaining_seconds := deadline - monotonic()) > 0:
                self._collect_results(min(remaining_seconds, self._heartbeat_interval))
                self.heartbeat()


def _slice_outcome(outcome: BatchResult, start: int, stop: int) -> BatchResult:
    """Return the rows from `start` to `stop` of an `outcome` that was not retried."""
    if stop - start == len(outcome.values):
        return outcome
    values = outcome.values[start:stop]
    derived = outcome.derived if (values > -math.inf).any() else {}
    return outcome._replace(
        values=values,
        derived={name: array[start:stop] for name, array in derived.items()},
        failures=tuple((row - start, why) for row, why in outcome.failures if start <= row < stop),
        n_calls=stop - start,
        seconds=outcome.seconds[start:stop],
        outputs=None if outcome.outputs is None else outcome.outputs[start:stop],
    )
