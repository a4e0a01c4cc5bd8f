"""The recorded generations, in arrays that grow geometrically."""

import math
from collections.abc import Mapping

import attrs
import numpy as np

from demetropolis.core.arrays import Array, make_read_only_view
from demetropolis.core.state import State

_GROWTH = 1.4  # old and new array together stay below 2.5 times the rows held
_MIN_NEW_ROWS = 64  # empirical: avoids many small reallocations at the start


@attrs.frozen(eq=False)
class TraceChunk:
    """Consecutive rows of a trace. Each array is `(row, chain, ...)`, in the user's units.

    `derived` is empty during a warm-up whose rows are not returned.
    """

    first: int
    x: Array
    log_density: Array
    derived: Mapping[str, Array]

    @classmethod
    def create_empty(cls, state: State) -> "TraceChunk":
        """Return no rows, with the shapes and dtypes of the chains in `state`."""
        derived = {name: values[None][:0] for name, values in (state.derived or {}).items()}
        return cls(0, state.x[None][:0], state.log_density[None][:0], derived)

    def __len__(self) -> int:
        return len(self.x)

    @property
    def bytes_per_row(self) -> int:
        """The memory that one row takes."""
        arrays = (self.x, self.log_density, *self.derived.values())
        return sum(array.itemsize * math.prod(array.shape[1:]) for array in arrays)

    def slice_rows(self, start: int, stop: int) -> "TraceChunk":
        """Return read-only views of the rows from `start` to `stop`, as far as they are held."""
        start = max(start, self.first)
        rows = slice(start - self.first, max(stop - self.first, 0))
        derived = {name: make_read_only_view(values[rows]) for name, values in self.derived.items()}
        return TraceChunk(
            start,
            make_read_only_view(self.x[rows]),
            make_read_only_view(self.log_density[rows]),
            derived,
        )


class Trace:
    """Rows are numbered from the start of the run, and are never rewritten once committed."""

    def __init__(self, rows: TraceChunk):
        self.rows = rows  # its arrays may be longer than what has been recorded

    def record_row(self, row: int, state: State) -> None:
        """Write `state`, the chains in the user's units, to `row`."""
        rows = self.rows
        index = row - rows.first
        if index >= len(rows.x):
            rows = self.resize_arrays(
                rows.first, row, rows.first + int(_GROWTH * index) + _MIN_NEW_ROWS
            )
        rows.x[index] = state.x
        rows.log_density[index] = state.log_density
        if rows.derived and state.derived:
            for name, values in state.derived.items():
                if not np.can_cast(values.dtype, rows.derived[name].dtype):
                    # A model may return 0 at first and 0.5 later.
                    wider = rows.derived[name].astype(np.result_type(values, rows.derived[name]))
                    rows = self.rows = attrs.evolve(rows, derived={**rows.derived, name: wider})
                rows.derived[name][index] = values

    def resize_arrays(
        self, first: int, n_rows: int, end: int, derived: Mapping[str, Array] | None = None
    ) -> TraceChunk:
        """Copy the rows from `first` to `n_rows` into new arrays that extend to row `end`.

        Args:
            first: The first row to keep.
            n_rows: The number of rows recorded since the start of the run.
            end: The row at which the new arrays end, if that is above `n_rows`.
            derived: The quantities to hold from now on, each as an array without rows. By default
                the same as before. Rows that were recorded without a quantity get NaN.
        """
        kept = self.rows.slice_rows(first, n_rows)
        if derived is not None:
            columns = {
                name: kept.derived.get(name, _build_missing_values(empty, len(kept)))
                for name, empty in derived.items()
            }
            kept = attrs.evolve(kept, derived=columns)

        def reallocate_array(old: Array) -> Array:
            new = np.empty((max(end, n_rows) - kept.first, *old.shape[1:]), old.dtype)
            new[: len(old)] = old
            return new

        derived = {name: reallocate_array(values) for name, values in kept.derived.items()}
        self.rows = TraceChunk(
            kept.first, reallocate_array(kept.x), reallocate_array(kept.log_density), derived
        )
        return self.rows


def _build_missing_values(empty: Array, row_count: int) -> Array:
    """Return a view of `row_count` rows of NaN, shaped like the rows of `empty`."""
    if not row_count:
        return empty
    nan = np.array(np.nan, np.promote_types(empty.dtype, np.float32))
    return np.broadcast_to(nan, (row_count, *empty.shape[1:]))
