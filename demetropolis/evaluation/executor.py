"""`ExecutorBackend`: evaluations on the user's `Executor` or dask cluster."""

import functools
import math
import os
import uuid
from collections.abc import Callable, Iterable
from concurrent.futures import BrokenExecutor, Executor, Future
from time import monotonic
from typing import Any

from demetropolis.core import signals
from demetropolis.core.errors import WorkerError
from demetropolis.evaluation.payload import serialize_model
from demetropolis.evaluation.tasks import Attempt, WorkerBackend
from demetropolis.evaluation.worker import LOCAL_MODELS, Reply, Status, run_executor_task
from demetropolis.model import Model

_STARTUP_SECONDS = 60.0  # allowed for a worker to start and load the model; empirical
_DASK_COUNT_SECONDS = 1.0  # between requests for the size of a dask cluster


class ExecutorBackend(WorkerBackend):
    """Evaluates tasks on an executor, which stays open.

    An executor cannot address its workers, so a task only names the model, and is sent again with
    the model if its worker lacks it.

    Args:
        model: The model to evaluate.
        executor: Runs the tasks.
        count_workers: Returns the current number of workers; None or 0 if that is not known.
        timeout: Seconds per evaluation, after which it is abandoned, but not stopped.
        crash_errors: What a future raises if its task killed a worker and the executor survives.
    """

    def __init__(
        self,
        model: Model,
        executor: Executor,
        count_workers: Callable[[], int | None],
        timeout: float | None = None,
        crash_errors: tuple[type[Exception], ...] = (),
    ):
        super().__init__(model, timeout)
        self._executor, self._count_workers = executor, count_workers
        self._crash_errors = crash_errors
        self._run_key, self._handled_signals = uuid.uuid4().hex, signals.get_handled_signals()
        self._futures: dict[Attempt, Future[Reply]] = {}
        self._start_times: dict[Attempt, float] = {}
        # At most one attempt per worker carries the model at a time. Others that need it are
        # deferred until one of those returns, and are then sent without it.
        self._attempts_with_model: set[Attempt] = set()
        self._deferred_attempts: list[Attempt] = []
        self._n_deliveries = 0
        self._n_deliveries_at_submission: dict[Attempt, int] = {}

    @classmethod
    def from_executor(
        cls, model: Model, executor: Executor, timeout: float | None = None
    ) -> "ExecutorBackend":
        """Use `executor`, with the size that mpi4py or the standard library records."""
        count = getattr(executor, "num_workers", None) or getattr(executor, "_max_workers", None)
        return cls(model, executor, lambda: count, timeout)

    @classmethod
    def from_dask_client(
        cls, model: Model, client: Any, timeout: float | None = None
    ) -> "ExecutorBackend":
        """Use the cluster of `client`, whose workers may come and go."""
        from distributed import KilledWorker

        count, count_time = 0, -math.inf

        def count_workers() -> int:
            nonlocal count, count_time
            if not count or monotonic() - count_time > _DASK_COUNT_SECONDS:
                try:
                    count, count_time = sum(client.nthreads().values()), monotonic()
                except Exception as error:
                    raise _wrap_executor_error(error) from error
            return count

        # By default dask merges equal calls, which would repeat a noisy model's noise.
        return cls(model, client.get_executor(pure=False), count_workers, timeout, (KilledWorker,))

    @property
    def worker_count(self) -> int | None:
        return self._count_workers() or None

    @functools.cached_property
    def _payload(self) -> bytes:
        return serialize_model(self.model)

    def cancel_tasks(self, task_ids: Iterable[int]) -> None:
        super().cancel_tasks(task_ids)
        for attempt, future in list(self._futures.items()):
            if attempt.task.is_cancelled:
                future.cancel()

    def close(self) -> None:
        super().close()
        LOCAL_MODELS.pop((os.getpid(), self._run_key), None)

    def _start_attempt(self, attempt: Attempt) -> None:
        if attempt.task.is_cancelled:
            return
        LOCAL_MODELS[os.getpid(), self._run_key] = self.model
        payload = self._payload if attempt in self._attempts_with_model else None
        arguments = self._run_key, attempt.points, payload, self.timeout
        # Ctrl-C in here could leave a lock held, or a future that `close` does not know.
        with signals.defer_signals(*self._handled_signals):
            try:
                future = self._executor.submit(run_executor_task, *arguments)
            except Exception as error:
                raise _wrap_executor_error(error) from error
            self._futures[attempt] = future
            self._n_deliveries_at_submission[attempt] = self._n_deliveries
            future.add_done_callback(
                lambda done: self._replies.put((attempt, self._read_reply(done)))
            )

    def _read_reply(self, future: Future[Reply]) -> Reply:
        try:
            return future.result()
        except self._crash_errors as error:
            return Reply(Status.CRASHED, type(error).__name__)
        except KeyboardInterrupt as error:
            return Reply(Status.ERROR, error)
        except BaseException as error:
            return Reply(Status.ERROR, _wrap_executor_error(error))

    def _handle_reply(self, attempt: Attempt, reply: Reply) -> None:
        if self._futures.pop(attempt, None) is None:
            return  # it was abandoned
        self._start_times.pop(attempt, None)
        n_deliveries_at_submission = self._n_deliveries_at_submission.pop(attempt)
        if reply.status is Status.MODEL_MISSING:
            if n_deliveries_at_submission < self._n_deliveries:
                self._start_attempt(attempt)
            else:
                self._deferred_attempts.append(attempt)
            return
        super()._handle_reply(attempt, reply)
        if attempt in self._attempts_with_model:
            self._attempts_with_model.remove(attempt)
            self._n_deliveries += 1
            deferred_attempts, self._deferred_attempts = self._deferred_attempts, []
            for deferred in deferred_attempts:
                self._start_attempt(deferred)

    def _poll_attempts(self) -> None:
        while self._deferred_attempts and self._can_send_model():
            attempt = self._deferred_attempts.pop(0)
            if not attempt.task.is_cancelled:
                self._attempts_with_model.add(attempt)
                self._start_attempt(attempt)
        if self.timeout is not None:
            self._abandon_overdue_attempts(self.timeout)

    def _can_send_model(self) -> bool:
        return len(self._attempts_with_model) < (self.worker_count or os.cpu_count() or 1)

    def _abandon_overdue_attempts(self, timeout: float) -> None:
        """Time out the attempts whose worker cannot, because compiled code holds its GIL."""
        for attempt, future in list(self._futures.items()):
            if future.running():
                seconds = monotonic() - self._start_times.setdefault(attempt, monotonic())
                # A process pool marks a future as running up to two tasks ahead of its start.
                if seconds > 3 * timeout + _STARTUP_SECONDS:
                    self._handle_reply(attempt, Reply(Status.TIMEOUT, None, seconds))


def _wrap_executor_error(error: BaseException) -> WorkerError:
    if isinstance(error, BrokenExecutor):
        advice = "A worker died: look for a crash in the model, or a lack of memory."
    else:
        advice = "A worker failed: check that it is alive and can import what the model needs."
    wrapped = WorkerError(f"{advice} {type(error).__name__}: {error}")
    wrapped.__cause__ = error
    return wrapped
