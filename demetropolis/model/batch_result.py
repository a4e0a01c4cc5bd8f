"""The result of a batch of evaluations, and the concatenation of such results."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from demetropolis.core.arrays import Array
from demetropolis.core.errors import ModelError


class BatchResult(NamedTuple):
    """The model's output for n points.

    Attributes:
        values: The log densities, `(n,)`. NaN and rejected exceptions have become -inf.
        derived: Derived quantities by name, each `(n, ...)`. Rows at -inf hold nothing of use,
            and if all rows are at -inf there are no names either.
        failures: `(row, cause)` for each NaN or rejected exception.
        n_calls: How many points the function was given: n, unless a batch was retried.
        seconds: The duration of each evaluation; empty if unknown. The points of a vectorized
            call have equal shares of its duration.
        outputs: One array per point for the evaluation log, `(n, ...)`, or None.
    """

    values: Array
    derived: dict[str, Array]
    failures: tuple[tuple[int, str], ...]
    n_calls: int
    seconds: tuple[float, ...] = ()
    outputs: Array | None = None

    @classmethod
    def concatenate(cls, outcomes: Sequence["BatchResult"]) -> "BatchResult":
        """Join the outcomes of consecutive chunks of one batch.

        Raises:
            ModelError: The chunks disagree on the names or shapes of the derived quantities.
        """
        if len(outcomes) == 1:
            return outcomes[0]
        values = np.concatenate([outcome.values for outcome in outcomes] or [np.empty(0)])
        failures: list[tuple[int, str]] = []
        parts, start = [], 0
        has_derived = any(outcome.derived for outcome in outcomes)
        for outcome in outcomes:
            failures += [(start + row, cause) for row, cause in outcome.failures]
            if has_derived and np.isfinite(outcome.values).any():
                parts.append((start, outcome.derived))
            start += len(outcome.values)
        n_calls = sum(outcome.n_calls for outcome in outcomes)
        seconds: list[float] = []
        for outcome in outcomes:
            seconds += outcome.seconds or [np.nan] * len(outcome.values)
        derived = join_derived(parts, len(values))
        outputs = join_outputs([(len(outcome.values), outcome.outputs) for outcome in outcomes])
        return cls(values, derived, tuple(failures), n_calls, tuple(seconds), outputs)


def join_outputs(parts: Sequence[tuple[int, Array | None]]) -> Array | None:
    """Concatenate `(row count, outputs)` pairs. Rows without outputs get NaN, unless all are."""
    example = next((outputs for _, outputs in parts if outputs is not None), None)
    if example is None:
        return None
    shape, dtype = example.shape[1:], example.dtype
    return np.concatenate(
        [np.full((n, *shape), np.nan, dtype) if rows is None else rows for n, rows in parts]
    )


def build_output_error(error: Exception, point: Any, location: str = "") -> ModelError:
    """Wrap `error`, which describes invalid output at `point`; `location` ends the message."""
    return ModelError(f"{error}{location}", point, error, bad_output=True)


def join_derived(
    parts: list[tuple[int, dict[str, Array]]], n: int, points: Array | None = None
) -> dict[str, Array]:
    """Gather derived quantities into arrays of `n` rows. Rows in no part get NaN or 0.

    Args:
        parts: `(first row, derived quantities)` for each chunk with a finite log density.
        n: The number of rows.
        points: The evaluated points, shape `(n, d)`, for the error if shapes differ.
    """
    reference = max((derived for _, derived in parts), key=len, default={})
    shapes = _get_shapes(reference)
    for start, derived in parts:
        if _get_shapes(derived) != shapes:
            error = ValueError(
                f"The model returned derived quantities with shapes {shapes} at one point, but "
                f"{_get_shapes(derived) or 'none'} at another. Return the same names and shapes "
                "wherever the log density is finite."
            )
            raise build_output_error(error, None if points is None else points[start].copy())
    joined = {}
    for name, shape in shapes.items():
        dtype = np.result_type(*{derived[name].dtype for _, derived in parts})
        array = np.full((n, *shape), np.nan if dtype.kind == "f" else 0, dtype=dtype)
        for start, derived in parts:
            array[start : start + len(derived[name])] = derived[name]
        joined[name] = array
    return joined


def _get_shapes(derived: dict[str, Array]) -> dict[str, tuple[int, ...]]:
    return {name: array.shape[1:] for name, array in derived.items()}
