"""What backends with workers share: task bookkeeping, and blaming a timeout or crash on a point."""

import itertools
import math
import numbers
import pickle
import queue
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable
from time import monotonic
from typing import Any

import attrs
import numpy as np

from demetropolis.core.arrays import Array
from demetropolis.core.errors import ModelError, WorkerError
from demetropolis.evaluation.backend import FailureCause, TaskResult
from demetropolis.evaluation.worker import Reply, Status
from demetropolis.model import BatchResult, Model

_POLL_SECONDS = 0.25  # between calls of `_poll_attempts` while no reply arrives; empirical


@attrs.define(eq=False)
class Task:
    """Submitted points, and the outcomes received so far by first row."""

    task_id: int
    n_points: int
    outcomes: dict[int, BatchResult] = attrs.Factory(dict)
    seconds: float = 0.0
    is_cancelled: bool = False


@attrs.frozen(eq=False)
class Attempt:
    """One request to a worker, for the rows of `task` from `start` on."""

    task: Task
    start: int
    points: Array
    follows_crash: bool = False


class WorkerBackend(ABC):
    """The base of backends whose workers can hang or crash.

    If an attempt with several points times out or crashes, each point is attempted alone. A
    crash counts against a point only the second time, since a worker can be killed for other
    reasons. Repeated attempts are not counted in `BatchResult.n_calls`.

    Args:
        model: The model to evaluate.
        timeout: Seconds per evaluation, after which its point is rejected; None for no limit.

    Attributes:
        has_lost_attempts: Whether any attempt has timed out or crashed.
    """

    def __init__(self, model: Model, timeout: float | None):
        is_number = isinstance(timeout, numbers.Real) and not isinstance(timeout, bool)
        if timeout is not None and not (is_number and timeout > 0):
            raise ValueError(f"timeout must be a positive number of seconds; got {timeout!r}")
        self.model = model
        self.timeout = None if timeout is None or timeout == math.inf else float(timeout)
        self.has_lost_attempts = False
        self._task_ids = itertools.count()
        self._unfinished: dict[int, Task] = {}
        self._finished: dict[int, TaskResult] = {}
        # The only attribute that other threads write to.
        self._replies: queue.SimpleQueue[tuple[Attempt, Reply]] = queue.SimpleQueue()

    @abstractmethod
    def _start_attempt(self, attempt: Attempt) -> None:
        """Arrange, without blocking, for `attempt` and its reply to be put in `_replies`."""

    def _poll_attempts(self) -> None:  # noqa: B027
        """Do any periodic work for the attempts in flight."""

    def submit(self, points: Array) -> int:
        task = Task(next(self._task_ids), len(points))
        self._unfinished[task.task_id] = task
        self._start_attempt(Attempt(task, 0, np.array(points, float)))
        return task.task_id

    def wait_for_results(
        self, task_ids: Collection[int], max_wait_seconds: float = math.inf
    ) -> list[TaskResult]:
        deadline = monotonic() + max_wait_seconds
        while True:
            while not self._replies.empty():
                self._handle_reply(*self._replies.get())
            self._poll_attempts()
            if ready := [task_id for task_id in self._finished if task_id in task_ids]:
                return [self._finished.pop(task_id) for task_id in ready]
            remaining_seconds = deadline - monotonic()
            if remaining_seconds <= 0 or self._unfinished.keys().isdisjoint(task_ids):
                return []
            try:
                attempt, reply = self._replies.get(timeout=min(remaining_seconds, _POLL_SECONDS))
            except queue.Empty:
                continue
            self._handle_reply(attempt, reply)

    def cancel_tasks(self, task_ids: Iterable[int]) -> None:
        for task_id in task_ids:
            self._finished.pop(task_id, None)
            if task := self._unfinished.pop(task_id, None):
                task.is_cancelled = True

    def close(self) -> None:
        self.cancel_tasks([*self._unfinished, *self._finished])

    def _handle_reply(self, attempt: Attempt, reply: Reply) -> None:
        task = attempt.task
        if task.is_cancelled:
            return
        is_crash = reply.status is Status.CRASHED
        self.has_lost_attempts |= is_crash or reply.status is Status.TIMEOUT
        if (is_crash and not attempt.follows_crash) or (
            reply.status is Status.TIMEOUT and len(attempt.points) > 1
        ):
            for row, point in enumerate(attempt.points, attempt.start):
                self._start_attempt(Attempt(task, row, point[None], follows_crash=is_crash))
            return
        task.seconds += reply.seconds
        value = self._interpret_reply(attempt, reply)
        if isinstance(value, BaseException):
            self._finish_task(task, value)
            return
        task.outcomes[attempt.start] = value
        if len(task.outcomes) * len(attempt.points) == task.n_points:
            try:
                value = BatchResult.concatenate(
                    [task.outcomes[row] for row in sorted(task.outcomes)]
                )
            except ModelError as error:
                value = error
            self._finish_task(task, value)

    def _interpret_reply(self, attempt: Attempt, reply: Reply) -> BatchResult | BaseException:
        value: Any = reply.value
        if reply.status is Status.TIMEOUT:
            value = _build_rejection(FailureCause.TIMEOUT, reply.seconds)
        # Not issubclass: reject=(RuntimeError,) is meant for the model's own exceptions.
        elif reply.status is Status.CRASHED and WorkerError in self.model.reject:
            value = _build_rejection(FailureCause.CRASHED, reply.seconds)
        elif reply.status is Status.CRASHED:
            point = attempt.points[0]
            value = WorkerError(
                f"A worker died twice while evaluating one point ({reply.value}). Look for a crash "
                "in the model, or a lack of memory.\n"
                f"Point: {self.model.layout.describe_point(point)}\n"
                "To reject such points, pass reject=(dm.WorkerError,) to Model.",
                point,
            )
        elif isinstance(value, bytes):
            value = pickle.loads(value)
        assert isinstance(value, BatchResult | BaseException)
        return value

    def _finish_task(self, task: Task, value: BatchResult | BaseException) -> None:
        if isinstance(value, BaseException):
            self.cancel_tasks([task.task_id])  # its other attempts
        self._unfinished.pop(task.task_id, None)
        self._finished[task.task_id] = TaskResult(task.task_id, value, task.seconds)


def _build_rejection(cause: FailureCause, seconds: float) -> BatchResult:
    return BatchResult(np.array([-np.inf]), {}, ((0, cause.value),), 1, (seconds,))
