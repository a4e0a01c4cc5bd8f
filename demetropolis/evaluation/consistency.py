"""Checks that workers compute the same log density as the driver.

The driver evaluates a few of the workers' points again, a slow model's while the workers are busy
with later ones. After a disagreement it evaluates points twice, with the workers idle. If the
model is merely noisy, the three values are exchangeable, so the worker's is the outlier with
probability at most 1/2. The check ends at the first point where it is not, and raises an error
after `_MAX_WORKER_OUTLIERS` points where it is. Fewer points suffice if the workers repeat their
own values exactly.
"""

import collections
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from demetropolis.core.arrays import Array
from demetropolis.core.errors import WorkerError
from demetropolis.evaluation.backend import FailureCause
from demetropolis.evaluation.reference import Reference
from demetropolis.model import BatchResult, Model

_MAX_WORKER_OUTLIERS = 16  # a noisy model gets that far with probability at most 2**-16
# Noise repeats a value 3 times and then differs with probability p**3 * (1 - p) <= 0.106, and so
# at 5 points with probability below 2**-16.
_N_EXACT_REPEATS, _N_REPEATED_POINTS = 3, 5
_MAX_CONSECUTIVE_FAILURES = 2  # then the model presumably runs only on the workers; empirical
_HANG_FACTOR, _HANG_MARGIN_SECONDS = 3, 5.0  # applied to the workers' slowest call; empirical
_N_POINTS_AFTER_OUTLIER = 32  # they all miss a fault in 1/4 of the calls with probability 1e-4
# For single precision, and for rounding that depends on the batch or the BLAS threads; empirical.
_ABSOLUTE_TOLERANCE, _RELATIVE_TOLERANCE = 0.01, 1e-5
_REJECTED_POINT_WEIGHT = 0.25  # agreement on -inf says less than on a finite value; empirical
_MAX_STORED_POINTS = 32
_FIRST_PERIODIC_CHECK = 100  # evaluations
_MAX_FAST_SECONDS = 0.05  # an evaluation up to this long is repeated without overlap; empirical

_Evaluate = Callable[[Array], BatchResult]


class _Mismatch(NamedTuple):
    point: Array
    worker_value: float
    driver_value: float


class ConsistencyCheck:
    """Compares the workers' log densities with the driver's. Its evaluations are not counted.

    Args:
        model: The driver's model.
        reference: Evaluates `model` with the driver's state. It is closed between comparisons.
        n_points: The number of points to compare at first. One more is compared whenever the
            number of evaluations has doubled.

    Attributes:
        has_disagreed: Whether `check_while_idle` has a disagreement to settle.
    """

    def __init__(self, model: Model, reference: Reference, n_points: int):
        self._model, self._reference = model, reference
        self._max_call_seconds, self._n_consecutive_failures = 0.0, 0
        self._n_required: float = n_points
        self._n_evaluations = 0
        self._next_periodic_check: float = _FIRST_PERIODIC_CHECK
        # Only points at which a worker neither crashed nor timed out.
        self._unchecked: collections.deque[tuple[Array, float]] = collections.deque(
            maxlen=_MAX_STORED_POINTS
        )
        self._recent = self._unchecked.copy()
        self._is_fast, self.has_disagreed, self._has_ended = True, False, False
        self._mismatches: list[_Mismatch] = []

    def record_outcome(self, points: Array, outcome: BatchResult, seconds: float) -> None:
        """Keep a worker's `outcome` of `points`, shape `(n, d)`, which took `seconds`."""
        self._n_evaluations += len(points)
        if self._n_evaluations >= self._next_periodic_check:
            self._next_periodic_check = 2 * self._n_evaluations
            self._n_required = max(self._n_required, 1)
        if not self._is_active():
            self._unchecked.clear()
            return
        # A vectorized model may take as long for one point as for all.
        n_calls = 1 if self._model.vectorized else len(points)
        self._is_fast = seconds / n_calls <= _MAX_FAST_SECONDS
        unsafe_rows = {row for row, cause in outcome.failures if cause in tuple(FailureCause)}
        for row, point in enumerate(points[:_MAX_STORED_POINTS].copy()):
            if row not in unsafe_rows:
                self._unchecked.append((point, float(outcome.values[row])))
                self._recent.append(self._unchecked[-1])
        if not unsafe_rows:
            self._max_call_seconds = max(self._max_call_seconds, seconds / n_calls)

    def stop_periodic_checks(self) -> None:
        """Start no further comparisons, since the model might hang or crash the driver."""
        self._next_periodic_check = math.inf

    def check_while_busy(self) -> None:
        """Compare one point of a slow model, while the workers have other points to evaluate."""
        if self._is_active() and self._unchecked and not (self.has_disagreed or self._is_fast):
            self._screen_point()

    def check_while_idle(self, evaluate_on_workers: _Evaluate, can_overlap: bool) -> None:
        """Make the comparisons that are not deferred, and settle any disagreement.

        Args:
            evaluate_on_workers: Returns the outcome of points, and passes it to `record_outcome`.
            can_overlap: Whether `check_while_busy` will be called.

        Raises:
            WorkerError: The workers compute another log density.
        """
        while self._is_active() and self._unchecked:
            if self.has_disagreed:
                self._attribute_disagreement(evaluate_on_workers)
                if self.has_disagreed and self._is_active() and not self._unchecked:
                    evaluate_on_workers(np.array([point for point, _ in self._recent]))
            elif self._is_fast or not can_overlap:
                self._screen_point()
            else:
                return
        if not self._is_active():
            self.has_disagreed = False
            self._reference.close()

    def _is_active(self) -> bool:
        return self._n_required > 0 and not self._has_ended

    def _screen_point(self) -> None:
        point, worker_value = self._unchecked.pop()
        distance = _measure_distance(self._evaluate_point(point, worker_value), worker_value)
        if distance == 0:
            self._n_required -= 1 if worker_value > -math.inf else _REJECTED_POINT_WEIGHT
        elif not math.isnan(distance):
            self.has_disagreed = True
            self._unchecked.append((point, worker_value))

    def _attribute_disagreement(self, evaluate_on_workers: _Evaluate) -> None:
        point, worker_value = self._unchecked.pop()
        if worker_value == -math.inf:  # a transient failure must not start a long comparison
            worker_value = float(evaluate_on_workers(point[None]).values[0])
        first = self._evaluate_point(point, worker_value)
        if _measure_distance(first, worker_value) == 0:
            self._n_required -= 1
            self.has_disagreed = bool(self._mismatches) and self._n_required > 0
            return
        if math.isnan(first) or math.isnan(second := self._evaluate_point(point, worker_value)):
            return
        if not _is_outlier(worker_value, first, second):
            self._has_ended = True
            return
        self._mismatches.append(_Mismatch(point, worker_value, first))
        self._n_required = _N_POINTS_AFTER_OUTLIER
        if len(self._mismatches) == 1 and first == second:
            self._compare_repeatable_points(evaluate_on_workers)
        if len(self._mismatches) >= _MAX_WORKER_OUTLIERS:
            raise self._build_error(self._mismatches, evaluate_on_workers)

    def _compare_repeatable_points(self, evaluate_on_workers: _Evaluate) -> None:
        """Raise if the workers repeat their values at a few points, and the driver's all differ."""
        newest_first = reversed(self._recent)
        finite_first = sorted(newest_first, key=lambda pair: pair[1] == -math.inf)
        pairs = list(itertools.islice(itertools.cycle(finite_first), _N_REPEATED_POINTS))
        repeats = evaluate_on_workers(np.array([point for point, _ in pairs] * _N_EXACT_REPEATS))
        if repeats.values.tolist() != [value for _, value in pairs] * _N_EXACT_REPEATS:
            return
        mismatches = []
        for point, worker_value in pairs:
            mismatches.append(
                _Mismatch(point, worker_value, self._evaluate_point(point, worker_value))
            )
            if not _measure_distance(mismatches[-1].driver_value, worker_value) > 0:
                return
        raise self._build_error(mismatches, evaluate_on_workers)

    def _evaluate_point(self, point: Array, worker_value: float) -> float:
        """Return the driver's log density, or NaN if the evaluation failed only here."""
        max_seconds = _HANG_FACTOR * self._max_call_seconds + _HANG_MARGIN_SECONDS
        outcome = self._reference.evaluate_point(point, max_seconds)
        if outcome is None or (outcome.failures and worker_value > -math.inf):
            self._n_consecutive_failures += 1
            self._has_ended |= self._n_consecutive_failures >= _MAX_CONSECUTIVE_FAILURES
            return math.nan
        self._n_consecutive_failures = 0
        return float(outcome.values[0])

    def _build_error(
        self, mismatches: list[_Mismatch], evaluate_on_workers: _Evaluate
    ) -> WorkerError:
        point, worker_value, driver_value = mismatches[-1]
        value_alone = evaluate_on_workers(point[None]).values[0]
        if _is_outlier(worker_value, value_alone, driver_value):
            cause = (
                "The worker agrees when it runs alone, so concurrent evaluations share state: an "
                "object between threads, or a file between processes. Create it inside the "
                "function, for each call."
            )
        else:
            cause = (
                "The worker lacks state that this process has. It imports modules anew, so it "
                "does not see what the script sets in one, as in `simulator.offset = 5`. Set such "
                "state inside the model's function, or pass it as an argument."
            )
        return WorkerError(
            f"workers: at {self._model.layout.describe_point(point)} the log density is "
            f"{worker_value:.10g} on a worker, but {driver_value:.10g} in this process, and "
            f"{len(mismatches) - 1} more comparisons differ too. {cause}",
            point,
        )


def _measure_distance(a: float, b: float) -> float:
    """Return `abs(a - b)`, or 0 within the tolerance. NaN propagates."""
    is_close = math.isclose(a, b, rel_tol=_RELATIVE_TOLERANCE, abs_tol=_ABSOLUTE_TOLERANCE)
    return 0.0 if is_close else abs(a - b)


def _is_outlier(value: float, first: float, second: float) -> bool:
    """Return whether `value` is further from `first` and `second` than they are from each other."""
    distance = _measure_distance(first, second)
    return all(_measure_distance(value, other) > distance for other in (first, second))
