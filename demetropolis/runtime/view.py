"""The `Run` that stopping rules and callbacks receive."""

import copy
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from demetropolis.core.arrays import Array, make_read_only_view
from demetropolis.core.sampler import Sampler
from demetropolis.ensemble.engine import Engine
from demetropolis.evaluation.log_view import EvaluationLog
from demetropolis.model import Model
from demetropolis.runtime.state import RunState
from demetropolis.runtime.trace import Trace, TraceChunk


class MeasureCache:
    """The values of the stopping rules' measures, computed once per draw."""

    def __init__(self) -> None:
        # By id: the function (which keeps the id in use), its first row, and its values.
        self._entries: dict[int, tuple[Any, int, Array]] = {}

    def compute_values(self, function: Callable[[Array], Any], rows: TraceChunk) -> Array:
        """Return `function` at each draw of `rows`, shape `(row, chain, ...)`."""
        empty = np.empty((0, rows.x.shape[1]))
        _, first_row, cached = self._entries.get(id(function), (function, rows.first, empty))
        cached = cached[rows.first - first_row :] if first_row <= rows.first else empty
        if len(new_draws := rows.x[len(cached) :]):
            values = _apply_measure(function, new_draws)
            cached = np.concatenate([cached, values]) if len(cached) else values.astype(float)
            self._entries[id(function)] = function, rows.first, cached
        return np.asarray(cached[: len(rows)])


def _apply_measure(function: Callable[[Array], Any], draws: Array) -> Array:
    try:
        values = np.array([[function(point) for point in chains] for chains in draws])
    except Exception as error:
        error.add_note(
            f"A measure is called with one draw: an array of shape {draws.shape[2:]} that "
            "holds the free parameters in their declared order."
        )
        raise
    if values.dtype.kind not in "biuf":
        raise TypeError(
            f"the measure {function!r} must return a number or an array of numbers; "
            f"it returned {values.flat[0]!r}"
        )
    return values


class RunView:
    """A run at one state. `Run` documents the attributes.

    It holds no reference to the driver: a cycle would keep the draws in memory until the garbage
    collector ran.
    """

    __slots__ = (
        "_engine", "_measure_cache", "_start_time", "_trace",
        "iteration", "n_evaluations", "state", "warming_up",
    )  # fmt: skip

    def __init__(
        self,
        state: RunState,
        engine: Engine,
        trace: Trace,
        measure_cache: MeasureCache,
        start_time: float,
    ):
        self._engine, self._trace, self._measure_cache = engine, trace, measure_cache
        self._start_time = start_time
        self.state = state
        self.n_evaluations = state.n_evaluations
        self.warming_up = state.phase.warming_up
        self.iteration = (
            state.generation if self.warming_up else state.n_rows - state.phase.first_row
        )

    def with_evaluation_count(self, n_evaluations: int) -> "RunView":
        """Return a copy with another `n_evaluations`, for checking a budget within a step."""
        view = copy.copy(self)
        view.n_evaluations = n_evaluations
        return view

    @property
    def _rows(self) -> TraceChunk:
        return self._trace.rows.slice_rows(self.state.phase.first_row, self.state.n_rows)

    @property
    def draws(self) -> Array:
        return self._rows.x.swapaxes(0, 1)

    @property
    def log_density(self) -> Array:
        return self._rows.log_density.T

    @property
    def evaluations(self) -> EvaluationLog:
        return self.state.get_evaluations(self.model.layout)

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._start_time

    @property
    def model(self) -> Model:
        return self._engine.model

    @property
    def sampler(self) -> Sampler:
        return self._engine.build_adapted_sampler(self.state.populations[0])

    def measured(self, measures: Sequence[Callable[[Array], Any]]) -> list[Array]:
        return [
            make_read_only_view(
                self._measure_cache.compute_values(function, self._rows).swapaxes(0, 1)
            )
            for function in measures
        ]
