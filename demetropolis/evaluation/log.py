"""What a run records about its evaluations."""

import functools
import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import attrs
import numpy as np

from demetropolis.core.arrays import Array
from demetropolis.evaluation.backend import FailureCause
from demetropolis.model import BatchResult

# Empirical. Together they keep references from about the last 40% of a run, and update them
# about 40 times for each tenfold growth of the run.
_MAX_REFERENCES = 32
_MAX_EXCLUDED_POINTS = 4
_ROWS_PER_UPDATE = 4
_UPDATE_GROWTH = 1.06

_WORKER_CAUSES = frozenset(cause.value for cause in FailureCause)
_MAX_FAILURE_GROUPS, _MAX_CACHED_CAUSES = 8, 256  # empirical
# A path, a bracketed array, an address, or a number other than an exit code.
_VARIABLE_TEXT = re.compile(
    r"\S*[/\\]\S*|\[[^\]]*\d[^\]]*\]|0x[\da-f]+|(?<!code )(?<!\d)[-+]?\d[\d.]*(?:[eE][-+]?\d+)?"
)


def get_status(cause: str) -> str:
    """Return the status of an evaluation from the `cause` of its failure, which may be empty."""
    return cause if cause in _WORKER_CAUSES else "failed" if cause else "ok"


@functools.lru_cache(maxsize=_MAX_CACHED_CAUSES)
def build_cause_key(cause: str) -> str:
    """Return `cause` without numbers, paths and padding, which differ between points.

    Of several lines, the first and the last count: a program's output ends with its error.
    """
    name, _, message = cause.partition(": ")
    lines = message.strip().splitlines()
    text = _VARIABLE_TEXT.sub("#", " ".join(lines[:1] + lines[1:][-1:]))
    return f"{name}: {' '.join(text.split())}"


class FailureGroup(NamedTuple):
    """Failures whose causes are equal, apart from numbers and paths in their messages.

    Attributes:
        cause: What the first of them returned or raised, or "timeout" or "crashed".
        n_failures: Their number.
        point: The first one's point, in the user's units.
    """

    cause: str
    n_failures: int
    point: Array


@attrs.frozen(eq=False)
class Failures:
    """The evaluations that were rejected for NaN, a listed exception, a timeout or a crash.

    Attributes:
        count: Their number.
        cause: What the first of them returned or raised.
        point: The first one's point, in the user's units.
        groups: The first causes that occurred. Failures with further causes are only in `count`.
    """

    count: int = 0
    cause: str | None = None
    point: Array | None = None
    groups: tuple[FailureGroup, ...] = ()

    def add_batch(self, x: Array, outcome: BatchResult) -> "Failures":
        """Return this record with the failures of `outcome`, at the points `x`, added."""
        groups = [FailureGroup(cause, 1, x[row]) for row, cause in outcome.failures]
        return self._add_groups(len(groups), groups)

    def add_failures(self, other: "Failures") -> "Failures":
        """Return this record with the later failures `other` added."""
        return self._add_groups(other.count, other.groups) if self.count else other

    def _add_groups(self, count: int, groups: Sequence[FailureGroup]) -> "Failures":
        merged = {build_cause_key(group.cause): group for group in self.groups}
        for cause, n_failures, point in groups:
            if (old := merged.get(key := build_cause_key(cause))) is not None:
                merged[key] = FailureGroup(old.cause, old.n_failures + n_failures, old.point)
            elif len(merged) < _MAX_FAILURE_GROUPS or cause in _WORKER_CAUSES:
                merged[key] = FailureGroup(cause, n_failures, point.copy())
        first = self if self.count else next(iter(merged.values()))
        return Failures(self.count + count, first.cause, first.point, tuple(merged.values()))


@attrs.frozen(eq=False)
class JournalEntry:
    """An entry of the journal: one chunk of a request for evaluations.

    Attributes:
        points: Consecutive rows of the request, in the user's units, shape `(n, d)`.
        outcome: The model's output.
        request: The index of the request within its step.
        start: The row of the request at which `points` begin.
        log_prior: The declared priors at `points`, shape `(n,)`; None for zeros.
        first_record: The index of the request's first record in the log; -1 in format 1.
    """

    points: Array
    outcome: BatchResult
    request: int = 0
    start: int = 0
    log_prior: Array | None = None
    first_record: int = -1


@attrs.frozen(eq=False)
class JournalTotals:
    """A run's counts, including those of its interrupted step.

    Attributes:
        n_evaluations: The number of evaluations.
        n_records: The length of the log.
        failures: The failed evaluations.
    """

    n_evaluations: int
    n_records: int
    failures: Failures


@attrs.frozen(eq=False)
class References:
    """Evaluations that a resumed run repeats, to detect a changed model. Failures are left out.

    Attributes:
        points: In the user's units, oldest first, shape `(m, d)`. They are chosen regardless of
            value and acceptance, so that a noisy model's values are unbiased.
        values: The model's own values at `points`, shape `(m,)`.
        excluded_points: Points at which the model returned -inf, oldest first, shape `(k, d)`.
        n_excluded: The number of evaluations that returned -inf, as of the last update.
        n_evaluations: The number of evaluations at the last update.
    """

    points: Array
    values: Array
    excluded_points: Array
    n_excluded: int = 0
    n_evaluations: int = 0


class ReferenceCollector:
    """Updates `references` at geometrically growing intervals, at almost no cost per batch."""

    def __init__(self, references: References | None, dimension: int):
        empty = np.empty((0, dimension))
        self.references = references or References(empty, np.empty(0), empty)
        self._next_update = _UPDATE_GROWTH * self.references.n_evaluations
        self._n_excluded = self.references.n_excluded
        self._latest_excluded: Array | None = None

    def observe_batch(self, x: Array, outcome: BatchResult, n_evaluations: int) -> None:
        """Take note of the `outcome` at the points `x`, which made `n_evaluations` in all."""
        values = outcome.values
        if outcome.failures:
            failed_rows = [row for row, _ in outcome.failures]
            x, values = np.delete(x, failed_rows, axis=0), np.delete(values, failed_rows)
        if len(values) and values.item(row := values.argmin()) == -math.inf:
            if not self._n_excluded:
                self._next_update = 0
            self._n_excluded += int(np.count_nonzero(values == -math.inf))
            self._latest_excluded = x[row]
        if n_evaluations >= self._next_update:
            self._update_references(x[:_ROWS_PER_UPDATE], values[:_ROWS_PER_UPDATE], n_evaluations)

    def _update_references(self, x: Array, values: Array, n_evaluations: int) -> None:
        old, excluded_points = self.references, self.references.excluded_points
        if self._latest_excluded is not None:
            excluded_points = np.vstack([excluded_points, self._latest_excluded])
        self.references = References(
            np.concatenate([old.points, x])[-_MAX_REFERENCES:],
            np.concatenate([old.values, values])[-_MAX_REFERENCES:],
            excluded_points[-_MAX_EXCLUDED_POINTS:],
            self._n_excluded,
            n_evaluations,
        )
        self._next_update, self._latest_excluded = _UPDATE_GROWTH * n_evaluations, None
