"""Evaluates points for the mode search, which must not be misled by a model's failures."""

import contextlib
import math
import sys
from collections.abc import Iterable, Iterator
from typing import TypeVar

import numpy as np

from demetropolis.core.arrays import Array, Rng
from demetropolis.core.batching import Coroutine, run_coroutines_batched
from demetropolis.core.prefetch import get_prefetch_queue
from demetropolis.core.state import State
from demetropolis.core.target import Target
from demetropolis.optimize.local_search import SearchCoroutine, StartPoint
from demetropolis.optimize.replica import Replica

T = TypeVar("T")

_LOG_UNDERFLOW = math.log(sys.float_info.min)  # a density ratio below it rounds to about zero
_MIN_TIES = 3  # among the starting points of one batch
# Starting points are prefetched only if losing all of them would cost a tenth of the budget.
_BUDGET_PER_PREFETCHED_START = 10
# The interpolation of failed points. All values are empirical.
_INTERPOLATION_STEP = 1e-5  # times the scale of the starting points
_N_INTERPOLATION_ATTEMPTS = 2
_N_FREE_INTERPOLATIONS, _INTERPOLATIONS_PER_SUCCESS, _INTERPOLATIONS_PER_POINT = 8, 3, 0.01


class SearchEvaluator:
    """Evaluates and counts points. Sentinel values become -inf, and isolated failures are filled.

    Args:
        target: Evaluates unconstrained points.
        start_scale: The scale of the starting points, shape `(d,)`.
        rng: The generator for the directions of interpolation.
        n_evaluations: The number of points that the search has evaluated so far.
        sentinels: The log likelihoods that are known to stand in for -inf.
    """

    def __init__(
        self,
        target: Target,
        start_scale: Array,
        rng: Rng,
        n_evaluations: int = 0,
        sentinels: tuple[float, ...] = (),
    ):
        self.target, self.n_evaluations, self.sentinels = target, n_evaluations, sentinels
        self._start_scale, self._rng = start_scale, rng
        self._tied_likelihoods, self._max_likelihood = set(sentinels), -math.inf
        self._queue = get_prefetch_queue(target)
        self._n_interpolations_left = float(_N_FREE_INTERPOLATIONS)

    @property
    def plateau_likelihood(self) -> float | None:
        """The best log likelihood of all starts, if it looks like a sentinel itself."""
        best, others = self._max_likelihood, self._tied_likelihoods - {*self.sentinels}
        return best if best < _LOG_UNDERFLOW and others == {best} else None

    def evaluate_starts(self, points: Array) -> list[StartPoint]:
        """Return those of `points`, shape `(m, d)`, that have any density."""
        return self.filter_starts(self._evaluate_points(points))

    def filter_starts(self, state: State) -> list[StartPoint]:
        """Return the rows of `state` that have any density, and look for sentinels among them.

        A sentinel is a log likelihood that several starts share, and that is negligible beside
        the best. Users of other samplers return such constants in place of -inf.
        """
        likelihood = state.likelihood[state.log_density > -np.inf]
        values, counts = np.unique(likelihood, return_counts=True)
        self._tied_likelihoods.update(values[counts >= _MIN_TIES].tolist())
        self._max_likelihood = float(likelihood.max(initial=self._max_likelihood))
        threshold = self._max_likelihood + _LOG_UNDERFLOW
        found = {value for value in self._tied_likelihoods if value < threshold}
        self.sentinels = tuple(sorted(found.union(self.sentinels)))
        pairs = zip(state.x, self._mask_sentinels(state), strict=True)
        return [StartPoint(x, float(value)) for x, value in pairs if value > -np.inf]

    def compute_log_density(self, points: Array) -> Array:
        """Return the log density at `points`, shape `(m, d)`, without any interpolation."""
        return self._mask_sentinels(self._evaluate_points(points))

    @contextlib.contextmanager
    def prefetch_starts(self, points: Array) -> Iterator[None]:
        """Let idle workers evaluate `points`, shape `(m, d)`, which the block will request."""
        queue, predictions = self._queue, []
        n_required = _BUDGET_PER_PREFETCHED_START * len(points)
        if queue is not None and queue.capacity and queue.can_afford(n_required):
            predictions = queue.predict_points(points, math.inf)
        try:
            yield
        finally:
            if queue is not None:
                queue.discard_predictions(predictions)

    def run_with_replica(
        self, search: SearchCoroutine[T], copy: SearchCoroutine[T]
    ) -> SearchCoroutine[T]:
        """Delegate to `search`, while workers evaluate ahead what `copy` of it requests."""
        if (queue := self._queue) is None:
            return (yield from search)
        replica, predictors = Replica(copy, queue, self._read_reply), queue.predictors
        predictors.append(replica.predict_points)
        try:
            points = next(search)
            while True:
                log_density = yield points
                replica.record_reply(log_density)
                points = search.send(log_density)
        except StopIteration as stop:
            result: T = stop.value
            return result
        finally:
            predictors.remove(replica.predict_points)
            replica.close()

    def run_coroutines(
        self, searches: Iterable[SearchCoroutine[T] | None], max_concurrent: int
    ) -> list[T]:
        """Run `searches` with shared batches; see `run_coroutines_batched`."""
        coroutines = (None if each is None else self._adapt_coroutine(each) for each in searches)
        return run_coroutines_batched(coroutines, self._evaluate_with_interpolation, max_concurrent)

    def run_coroutine(self, search: SearchCoroutine[T]) -> T:
        """Run one search to its end."""
        return self.run_coroutines([search], 1)[0]

    @staticmethod
    def _adapt_coroutine(search: SearchCoroutine[T]) -> Coroutine[T]:
        log_density = None
        while True:
            try:
                with np.errstate(all="ignore"):  # far from the mode, its arithmetic may overflow
                    points = next(search) if log_density is None else search.send(log_density)
            except StopIteration as stop:
                result: T = stop.value
                return result
            log_density = yield points, lambda state: state.log_density

    def _evaluate_points(self, points: Array) -> State:
        state = self.target.evaluate_without_derived(points)
        self.n_evaluations += len(points)
        return state

    def _mask_sentinels(self, state: State) -> Array:
        if not self.sentinels:
            return state.log_density
        return np.where(np.isin(state.likelihood, self.sentinels), -np.inf, state.log_density)

    def _find_failures(self, state: State, log_density: Array) -> Array:
        """Return which rows of `state` have a `log_density` of -inf within the prior's support."""
        is_failure: Array = log_density == -np.inf
        if is_failure.any():
            is_failure &= self.target.model.log_prior(state.natural.x) > -np.inf
        return is_failure

    def _read_reply(self, state: State) -> Array | None:
        """Return the log densities of `state`, unless they may be interpolated."""
        log_density = self._mask_sentinels(state)
        return None if self._find_failures(state, log_density).any() else log_density

    def _evaluate_with_interpolation(self, points: Array) -> State:
        """Give each failed point the mean of two close neighbors on opposite sides.

        That is exact to first order at an isolated failure of a simulator, which would otherwise
        look like a boundary of the support. At a true boundary it fails, and is then seldom tried.
        """
        state = self._evaluate_points(points)
        log_density = self._mask_sentinels(state).copy()
        self._n_interpolations_left += _INTERPOLATIONS_PER_POINT * len(points)
        for _ in range(_N_INTERPOLATION_ATTEMPTS):
            rows = np.flatnonzero(self._find_failures(state, log_density))
            rows = rows[: int(self._n_interpolations_left)]
            if not len(rows):
                break
            steps = self._rng.standard_normal((len(rows), len(self._start_scale)))
            steps *= _INTERPOLATION_STEP * self._start_scale
            sides = self.compute_log_density(
                np.vstack([points[rows] + steps, points[rows] - steps])
            )
            log_density[rows] = (sides / 2).reshape(2, -1).sum(0)
            n_successes = int(np.count_nonzero(log_density[rows] > -np.inf))
            self._n_interpolations_left += _INTERPOLATIONS_PER_SUCCESS * n_successes - len(rows)
        return State(points, log_density)
