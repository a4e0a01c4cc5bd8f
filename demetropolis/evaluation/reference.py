"""Evaluates single points with the driver's own state, for comparison with the workers."""

import os
import sys
from collections.abc import Callable
from time import monotonic
from typing import Any, Protocol

from demetropolis.core.arrays import Array
from demetropolis.core.errors import ModelError
from demetropolis.evaluation.processes import ProcessBackend
from demetropolis.evaluation.worker import call_with_timeout, serve_requests
from demetropolis.model import BatchResult, Model

_HEARTBEAT_SECONDS = 0.5  # between heartbeats while the forked process evaluates; empirical


class Reference(Protocol):
    """A model that has the state of the driver's modules."""

    def evaluate_point(self, point: Array, max_seconds: float) -> BatchResult | None:
        """Return the outcome of `point`, `(d,)`, or None if it raised, crashed or timed out.

        `max_seconds` is the time after which the evaluation is presumably hanging.
        """

    def close(self) -> None:
        """Release any process. A later evaluation starts another."""


class InProcessReference:
    """Evaluates in the driver. After `timeout` seconds, if given, the evaluation is abandoned."""

    def __init__(self, model: Model, timeout: float | None):
        self._model, self._timeout = model, timeout

    def evaluate_point(self, point: Array, max_seconds: float) -> BatchResult | None:
        try:
            return call_with_timeout(lambda: self._model.call(point[None]), self._timeout)
        except ModelError:
            return None

    def close(self) -> None:
        pass


class ForkedReference:
    """Evaluates in a fork of the driver, so that a model which crashes or hangs cannot end the run.

    One process serves consecutive points: a fork per point would repeat a noisy model's noise.
    `max_seconds` also bounds the wait for a library whose threads did not survive the fork.

    Args:
        model: The driver's model.
        timeout: Seconds per evaluation, or None.
        heartbeat: Called periodically during an evaluation.
    """

    def __init__(self, model: Model, timeout: float | None, heartbeat: Callable[[], None]):
        self._backend, self._heartbeat = _ForkBackend(model, 1, timeout), heartbeat

    def evaluate_point(self, point: Array, max_seconds: float) -> BatchResult | None:
        if sys.platform == "win32":  # it cannot fork
            return None
        task_ids, deadline = [self._backend.submit(point[None])], monotonic() + max_seconds
        try:
            while (remaining_seconds := deadline - monotonic()) > 0:
                wait_seconds = min(remaining_seconds, _HEARTBEAT_SECONDS)
                for result in self._backend.wait_for_results(task_ids, wait_seconds):
                    return result.value if isinstance(result.value, BatchResult) else None
                self._heartbeat()
        finally:
            self._backend.cancel_tasks(task_ids)
        return None

    def close(self) -> None:
        self._backend.close()


class _ForkBackend(ProcessBackend):
    """Its workers inherit the model, with all other state of this process."""

    def _serialize_model(self) -> bytes:
        return b""

    def _create_process(self, connection: Any) -> Any:
        import multiprocessing

        context = multiprocessing.get_context("fork")
        return context.Process(target=_serve_inherited_model, args=[connection, self.model])


def _serve_inherited_model(connection: Any, model: Model) -> None:
    try:
        serve_requests(connection, model)
    finally:
        os._exit(0)  # the exit handlers are the driver's
