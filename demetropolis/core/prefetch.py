"""The queue of points that a run expects to request, so that they can be evaluated ahead.

A prediction is only a hint. The run makes the same requests in the same order whatever was
predicted, and a request is answered from the queue only for a point that is equal bit for bit.
"""

import collections
import heapq
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import attrs
import numpy as np

from demetropolis.core.arrays import Array
from demetropolis.core.state import State
from demetropolis.core.target import Target

_MAX_UNUSED_FRACTION = 0.09  # of the run's evaluations; it leaves a margin below 10%
_REQUESTED = -math.inf  # the priority of a point that the run is waiting for


class PrefetchBudget(Protocol):
    """The limits of the run that the queue serves."""

    @property
    def n_evaluations(self) -> int:
        """The number of evaluations that the run has used."""

    def can_afford(self, n_points: int) -> bool:
        """Return True if the run's budget allows `n_points` more evaluations."""


@attrs.define(eq=False)
class Prediction:
    """One point of the queue. Its result answers one request, so that noise is never reused.

    Attributes:
        point: In constrained space, shape `(d,)`.
        log_prior: The log prior at `point`. At -inf there is nothing to evaluate.
        log_jacobian: That of the constraint transform.
        value: The model's log density. None until it is known, and if the model raised.
        result: What the dispatcher answers a request with. None until the task has ended.
        task_id: The backend's task; None until it has been submitted.
        is_requested: Whether the run has requested the point.
        is_discarded: Whether it has left the queue without a result being used.
    """

    point: Array
    log_prior: float = 0.0
    log_jacobian: float = 0.0
    value: float | None = None
    result: Any = None
    task_id: int | None = None
    is_requested: bool = False
    is_discarded: bool = False


class PrefetchQueue:
    """Predictors add and discard points; the dispatcher evaluates them and answers requests.

    Args:
        model: The model.

    Attributes:
        predictors: Called whenever results have arrived, to add further points.
        budget: None outside a run.
        capacity: The number of unfinished points that keeps the backend busy. It is 0 while
            prefetching would cost more time than it saves.
        n_pending: The predicted points that are neither requested nor discarded.
        n_queued: The points that have not been submitted.
        n_unused: The submitted points that have been discarded.
        n_requested: The size of the request in progress.
        running: The points of each task in flight.
    """

    def __init__(self, model: Any):
        self._model = model
        self.predictors: list[Callable[[], None]] = []
        self.budget: PrefetchBudget | None = None
        self.capacity = self.n_pending = self.n_queued = self.n_unused = self.n_requested = 0
        self.running: dict[int, list[Prediction]] = {}
        self._pending: dict[bytes, collections.deque[Prediction]] = {}
        self._heap: list[tuple[float, int, Prediction]] = []
        self._order = itertools.count()

    @property
    def n_unfinished(self) -> int:
        """The number of points that are queued or running."""
        return self.n_queued + sum(map(len, self.running.values()))

    @property
    def allowance(self) -> float:
        """How many more evaluations may go unused."""
        n_used = 0 if self.budget is None else self.budget.n_evaluations
        return _MAX_UNUSED_FRACTION * n_used - self.n_unused

    def can_afford(self, n_points: int) -> bool:
        """Return True if `n_points` more predictions stay within the run's budget."""
        n_ahead = self.n_requested + self.n_pending + n_points
        return self.budget is not None and self.budget.can_afford(n_ahead)

    def predict_points(self, points: Array, priority: float) -> list[Prediction]:
        """Queue unconstrained `points`, shape `(n, d)`. A lower `priority` is evaluated first."""
        with np.errstate(all="ignore"):
            natural, log_jacobian = self._model.constrain(points)
            log_prior = self._model.log_prior(natural)
        predictions = []
        for point, prior, jacobian in zip(natural, log_prior, log_jacobian, strict=True):
            if prior > -np.inf:
                prediction = Prediction(point, prior, jacobian)
                self._pending.setdefault(point.tobytes(), collections.deque()).append(prediction)
                self._push_prediction(prediction, priority)
                self.n_pending, self.n_queued = self.n_pending + 1, self.n_queued + 1
            else:
                prediction = Prediction(point, -np.inf, value=-np.inf, is_discarded=True)
            predictions.append(prediction)
        return predictions

    def build_state(self, points: Array, predictions: Sequence[Prediction | None]) -> State:
        """Return the state of unconstrained `points`, with -inf where no value is known."""
        natural, terms = np.array(points), np.zeros((3, len(points)))
        for row, prediction in enumerate(predictions):
            if prediction is None or prediction.value is None:
                terms[0, row] = -np.inf
            else:
                natural[row] = prediction.point
                terms[:, row] = prediction.value, prediction.log_prior, prediction.log_jacobian
        values, log_prior, log_jacobian = terms
        state = State(natural, values + log_prior, None, None if self._model.plain else values)
        if not self._model.transformed:
            return state
        return State(np.array(points), state.log_density + log_jacobian, state)

    def discard_predictions(self, predictions: Iterable[Prediction | None]) -> None:
        """Remove those of `predictions` that the run has not requested."""
        for prediction in predictions:
            if prediction is None or prediction.is_requested or prediction.is_discarded:
                continue
            self._remove_pending(prediction)
            self.n_unused += prediction.task_id is not None
            self.abandon_prediction(prediction)

    def clear(self) -> None:
        """Discard all predictions, and remove the predictors and the budget."""
        self.discard_predictions([entry for same in self._pending.values() for entry in same])
        self.predictors, self.budget, self._heap = [], None, []

    # For the dispatcher.

    def request_point(self, point: Array) -> Prediction:
        """Return the oldest prediction of the constrained `point`, or a new entry for it."""
        if same_point := self._pending.get(point.tobytes()):
            self._remove_pending(prediction := same_point[0])
        else:
            prediction, self.n_queued = Prediction(point), self.n_queued + 1
        prediction.is_requested = True
        if prediction.task_id is None:
            self._push_prediction(prediction, _REQUESTED)
        return prediction

    def abandon_prediction(self, prediction: Prediction) -> None:
        """Mark `prediction`, which is not pending, so that it is not evaluated any further."""
        prediction.is_discarded = True
        self.n_queued -= prediction.task_id is None

    def submit_next(self, n_points: int, submit: Callable[[Array], int]) -> None:
        """Pass the `n_points` most urgent queued points to `submit`, which returns a task id.

        If fewer are queued, the last one is repeated, and the repeats count as unused.
        """
        task: dict[Prediction, None] = {}  # a requested point can be in the heap twice
        n_repeats = max(n_points - self.n_queued, 0)
        while len(task) < n_points - n_repeats:
            prediction = heapq.heappop(self._heap)[2]
            if prediction.task_id is None and not prediction.is_discarded:
                task[prediction] = None
        task |= {Prediction(prediction.point, is_discarded=True): None for _ in range(n_repeats)}
        task_id = submit(np.array([prediction.point for prediction in task]))
        for prediction in task:
            prediction.task_id = task_id
        self.running[task_id] = list(task)
        self.n_queued -= n_points - n_repeats
        self.n_unused += n_repeats

    def _push_prediction(self, prediction: Prediction, priority: float) -> None:
        heapq.heappush(self._heap, (priority, next(self._order), prediction))

    def _remove_pending(self, prediction: Prediction) -> None:
        same_point = self._pending[key := prediction.point.tobytes()]
        same_point.remove(prediction)
        if not same_point:
            del self._pending[key]
        self.n_pending -= 1


@attrs.frozen
class PrefetchingEvaluate:
    """A target's `evaluate` function, with the queue that can answer its requests."""

    evaluate: Callable[[Array], State]
    queue: PrefetchQueue

    def __call__(self, points: Array) -> State:
        return self.evaluate(points)


def get_prefetch_queue(target: Target) -> PrefetchQueue | None:
    """Return the queue behind `target`; None in a run that does not prefetch."""
    return target.evaluate.queue if isinstance(target.evaluate, PrefetchingEvaluate) else None
