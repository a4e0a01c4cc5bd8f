"""`EvaluationLog`, the read-only view of a run's evaluations."""

import functools
import importlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from demetropolis.core.arrays import Array, make_read_only_view
from demetropolis.evaluation.log import get_status
from demetropolis.evaluation.log_store import LogChunk, LogStore
from demetropolis.model import Layout
from demetropolis.model.batch_result import join_outputs

_DATAFRAME_COLUMNS = ("log_density", "log_likelihood", "status", "cause", "seconds")


class Span(NamedTuple):
    """The records of `store` from `start` up to `stop`."""

    store: LogStore
    start: int
    stop: int


class EvaluationLog:
    """Every point that a run gave to the model, in the order in which it requested them.

    Each attribute is read when it is first used, and has one read-only row per record. A slice,
    such as `evaluations[-1000:]`, is a log of its own that reads only those records.
    """

    def __init__(self, layout: Layout, spans: Iterable[Span] = ()):
        self._layout = layout
        self._spans = tuple(span for span in spans if span.start < span.stop)

    @classmethod
    def concatenate(cls, logs: Iterable["EvaluationLog"]) -> "EvaluationLog":
        """Return the records of `logs`, which are of one model, one log after another."""
        logs = list(logs)
        return cls(logs[0]._layout, (span for log in logs for span in log._spans))

    def __len__(self) -> int:
        return sum(span.stop - span.start for span in self._spans)

    def __getitem__(self, rows: slice) -> "EvaluationLog":
        if not isinstance(rows, slice) or rows.step not in (None, 1):
            raise TypeError(
                f"an evaluation log takes a slice without a step; got {rows!r}. For other "
                "selections, index an attribute, as in evaluations.points[mask]"
            )
        (start, stop, _), spans = rows.indices(len(self)), []
        for store, first, end in self._spans:
            spans.append(Span(store, first + max(start, 0), min(first + stop, end)))
            start, stop = start - (end - first), stop - (end - first)
        return EvaluationLog(self._layout, spans)

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore_log, (self._layout, self._spans)

    def __repr__(self) -> str:
        return f"<EvaluationLog: {len(self):,} records>"

    @functools.cached_property
    def points(self) -> Array:
        """The points in the user's units, `(n, dimension)`."""
        return self._read_column(lambda chunk: chunk.points, float, self._layout.dimension)

    @functools.cached_property
    def log_density(self) -> Array:
        """The model's value plus the declared priors, `(n,)`; -inf unless the status is "ok"."""
        return self._read_column(lambda chunk: chunk.log_density, float)

    @functools.cached_property
    def log_likelihood(self) -> Array:
        """The model's own value, `(n,)`."""
        return self._read_column(lambda chunk: chunk.log_likelihood, float)

    @functools.cached_property
    def status(self) -> Array:
        """The strings "ok", "failed" (NaN or a rejected exception), "timeout" or "crashed"."""
        return self._read_column(
            lambda chunk: np.array(list(map(get_status, chunk.causes)))[chunk.cause_indices], "U7"
        )

    @functools.cached_property
    def cause(self) -> Array:
        """Strings: "NaN", the exception, "timeout" or "crashed"; empty if the status is "ok"."""
        return self._read_column(
            lambda chunk: np.array(chunk.causes, object)[chunk.cause_indices], object
        )

    @functools.cached_property
    def seconds(self) -> Array:
        """The durations, `(n,)`. The points of a vectorized call have equal shares of it."""
        return self._read_column(lambda chunk: chunk.seconds, float)

    def read_outputs(self, indices: ArrayLike | None = None) -> Array | None:
        """Return the arrays that the model recorded, `(len(indices), ...)`, or None if it has none.

        Args:
            indices: The records to read, as integers or a mask; by default all. A record without
                outputs gets NaN.
        """
        rows = np.arange(len(self))
        rows, order = np.unique(rows if indices is None else rows[np.asarray(indices)], False, True)
        parts = [
            (len(chunk), None if chunk.outputs is None else chunk.outputs.copy())
            for run in np.split(rows, np.flatnonzero(np.diff(rows) > 1) + 1)
            if len(run)
            for chunk in self[run[0] : run[-1] + 1]._iterate_chunks(with_outputs=True)
        ]
        outputs = join_outputs(parts)
        return None if outputs is None else outputs[order]

    def to_dataframe(self) -> Any:
        """Return a `pandas.DataFrame`: one column per parameter, then the other attributes.

        An attribute whose name is also a parameter's gets the prefix `evaluation_`.
        """
        columns = dict(zip(self._layout.labels, self.points.T, strict=True))
        for name in _DATAFRAME_COLUMNS:
            columns[f"evaluation_{name}" if name in columns else name] = getattr(self, name)
        return importlib.import_module("pandas").DataFrame(columns)

    def _iterate_chunks(self, with_outputs: bool = False) -> Iterator[LogChunk]:
        for store, start, stop in self._spans:
            yield from store.iterate_chunks(start, stop, with_outputs)

    def _read_column(self, select: Callable[[LogChunk], Array], dtype: Any, *shape: int) -> Array:
        column, start = np.empty((len(self), *shape), dtype), 0
        for chunk in self._iterate_chunks():
            column[start : start + len(chunk)] = select(chunk)
            start += len(chunk)
        return make_read_only_view(column)


def select_records(layout: Layout, store: LogStore | None, stop: int) -> EvaluationLog:
    """Return the view of the first `stop` records of `store`, or of all that it has."""
    spans = [] if store is None else [Span(store, 0, min(stop, store.n_records))]
    return EvaluationLog(layout, spans)


def _restore_log(layout: Layout, spans: Iterable[Span]) -> EvaluationLog:
    # A store that was pickled after its checkpoint had been deleted has fewer records.
    return EvaluationLog(layout, (s._replace(stop=min(s.stop, s.store.n_records)) for s in spans))
