"""Evaluates a change of noise parameters alone from logged outputs, without the simulator.

Outputs are reused only from a chain's current state, or from an evaluation of the same step. For a
stochastic simulator that is Metropolis within Gibbs on (parameters, outputs), which is exact
(Andrieu and Roberts 2009), whereas a cache by inputs would freeze its noise. The decisions depend
only on the step's requests, so they are the same on any backend and after resuming.
"""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, TypeGuard

import attrs
import numpy as np

from demetropolis.core.arrays import Array, Rng
from demetropolis.core.state import State
from demetropolis.core.target import Coordinates, Target
from demetropolis.evaluation.log_view import EvaluationLog
from demetropolis.model import BatchResult, Model, SimulatorModel
from demetropolis.model.batch_result import join_derived

_MAX_REMEMBERED_RECORDS = 2**14  # empirical; a point that is forgotten costs a search of the log


@attrs.frozen(eq=False)
class _Source:
    """An evaluated point whose outputs can be reused.

    Attributes:
        point: In natural coordinates, shape `(d,)`.
        value: Its log likelihood, which is finite.
        derived: Its derived quantities, each `(1, ...)`; empty if they were omitted.
    """

    point: Array
    value: float
    derived: dict[str, Array]

    @property
    def key(self) -> tuple[bytes, float]:
        """Identifies the evaluation, also among repeats of a stochastic simulator."""
        return self.point.tobytes(), self.value


class OutputReuse:
    """The outputs that the current step may reuse.

    Args:
        model: A model for which `can_reuse_outputs` is True.
    """

    def __init__(self, model: SimulatorModel):
        self.model = model
        self._chains: list[State] = []  # not yet in `_sources`
        self._sources: dict[bytes, dict[tuple[bytes, float], _Source]] = {}  # by inputs, then key
        self._requested_points: set[bytes] = set()
        self._record_indices: OrderedDict[tuple[bytes, float], int] = OrderedDict()

    def add_chains(self, state: State) -> None:
        """Allow reuse of the outputs at `state`, the current points of some chains."""
        self._chains.append(state.natural)

    def end_step(self) -> None:
        """Forget the sources of the step."""
        self._chains, self._sources, self._requested_points = [], {}, set()

    def evaluate_points(
        self,
        x: Array,
        call_rows: Callable[[Array], BatchResult],
        get_log: Callable[[], EvaluationLog],
        needs_derived: bool,
    ) -> tuple[Array, dict[str, Array]]:
        """Return the log likelihoods and derived quantities of natural points `x`, `(n, d)`.

        Args:
            x: Points within the support of the prior.
            call_rows: Calls the simulator for the given row indices of `x`, and logs them in order.
            get_log: Returns the records of the requests that have been answered.
            needs_derived: Whether the caller needs derived quantities.
        """
        while self._chains:
            chains = self._chains.pop(0)
            for source in _build_sources(chains.x, chains.likelihood, chains.derived or {}):
                self._add_source(source)
        values = np.empty(len(x))
        parts: list[tuple[int, dict[str, Array]]] = []

        def call_simulator(rows: list[int]) -> BatchResult:
            outcome = call_rows(np.array(rows))
            values[rows], first_record = outcome.values, len(get_log()) - len(rows)
            sources = _build_sources(x[rows], outcome.values, outcome.derived)
            finite_rows = np.flatnonzero(outcome.values > -np.inf).tolist()
            for index, source in zip(finite_rows, sources, strict=True):
                self._add_source(source)
                self._remember_record(source.key, first_record + index)
                parts.append((rows[index], source.derived))
            return outcome

        new_rows, other_rows = self._split_rows(x)
        if new_rows:
            outcome = call_simulator(new_rows)
            if not other_rows:
                return outcome.values, outcome.derived
        found, outputs = self._find_outputs(x, other_rows, get_log(), needs_derived)
        if found:
            values[list(found)] = self.model.evaluate_outputs(x[list(found)], outputs).values
        for row, (source, record_index) in found.items():
            self._remember_record((x[row].tobytes(), values.item(row)), record_index)
            parts.append((row, source.derived))
        if unknown_rows := [row for row in other_rows if row not in found]:
            call_simulator(unknown_rows)
        has_derived = all(derived for _, derived in parts)  # else they have been omitted
        return values, join_derived(parts, len(x)) if has_derived else {}

    def _split_rows(self, x: Array) -> tuple[list[int], list[int]]:
        """Return the rows that need a call, and those whose inputs are known or in the former."""
        new_rows: list[int] = []
        other_rows: list[int] = []
        new_inputs = set()
        for row, point in enumerate(x):
            inputs, whole = point[: self.model.n_inputs].tobytes(), point.tobytes()
            # A repeated point is called again: that is how a run measures a simulator's noise.
            is_known = inputs in self._sources or inputs in new_inputs
            is_reusable = is_known and whole not in self._requested_points
            (other_rows if is_reusable else new_rows).append(row)
            new_inputs.add(inputs)
            self._requested_points.add(whole)
        return new_rows, other_rows

    def _add_source(self, source: _Source) -> None:
        inputs = source.point[: self.model.n_inputs].tobytes()
        self._sources.setdefault(inputs, {})[source.key] = source
        self._requested_points.add(source.key[0])

    def _remember_record(self, key: tuple[bytes, float], record_index: int) -> None:
        self._record_indices[key] = record_index
        self._record_indices.move_to_end(key)
        if len(self._record_indices) > _MAX_REMEMBERED_RECORDS:
            self._record_indices.popitem(last=False)

    def _find_outputs(
        self, x: Array, rows: list[int], log: EvaluationLog, needs_derived: bool
    ) -> tuple[dict[int, tuple[_Source, int]], Array]:
        """Return a source and its record for each of `rows` that has one, and their outputs."""
        found = {}
        for row in rows:
            sources = self._sources.get(x[row, : self.model.n_inputs].tobytes(), {}).values()
            if usable := [source for source in sources if source.derived or not needs_derived]:
                indices = sorted({self._find_record(source, log) for source in sources})
                if indices[0] >= 0 and _have_equal_outputs(indices, log):
                    found[row] = usable[0], indices[0]
        outputs = log.read_outputs([index for _, index in found.values()]) if found else None
        return ({}, np.empty(0)) if outputs is None else (found, outputs)

    def _find_record(self, source: _Source, log: EvaluationLog) -> int:
        """Return the index of the record whose outputs gave `source`; -1 if it has been lost."""
        if (index := self._record_indices.get(source.key)) is None:
            n_inputs, index = self.model.n_inputs, -1
            is_match = (log.points[:, :n_inputs] == source.point[:n_inputs]).all(axis=1)
            matches = np.flatnonzero(is_match & (log.log_likelihood > -np.inf))
            if (outputs := log.read_outputs(matches)) is not None:
                points = np.tile(source.point, (len(matches), 1))
                errors = np.abs(self.model.evaluate_outputs(points, outputs).values - source.value)
                index = int(matches[errors.argmin()])
        self._remember_record(source.key, index)
        return index


class ReusingTarget(Target):
    """Reports to `reuse` the chains of each block or other change of coordinates."""

    def __init__(
        self,
        evaluate: Callable[[Array], State],
        warming_up: bool,
        evaluator: Any,
        reuse: OutputReuse,
    ):
        super().__init__(evaluate, reuse.model, warming_up, evaluator)
        self._reuse = reuse

    def through(self, coordinates: Coordinates, state: State, rng: Rng) -> Target:
        self._reuse.add_chains(state)
        return super().through(coordinates, state, rng)


def can_reuse_outputs(model: Model) -> TypeGuard[SimulatorModel]:
    """Whether `model` has noise parameters, and inputs that identify one call of its simulator.

    Equal integers do not: a chain could return to outputs that it has rejected or left.
    """
    if not isinstance(model, SimulatorModel) or model.n_inputs == model.dimension:
        return False
    columns = zip(model.layout.slices.values(), model.layout.integer, strict=True)
    return not any(is_integer and part.start < model.n_inputs for part, is_integer in columns)


def _have_equal_outputs(indices: list[int], log: EvaluationLog) -> bool:
    """Whether the records `indices` agree, which repeats of a stochastic simulator do not."""
    outputs = log.read_outputs(indices) if len(indices) > 1 else None
    return outputs is None or bool((outputs == outputs[0]).all())


def _build_sources(x: Array, values: Array, derived: Mapping[str, Array]) -> list[_Source]:
    """Return a source for each row of `x` whose log likelihood in `values` is finite."""
    return [
        _Source(x[row], value, {name: array[row, None] for name, array in derived.items()})
        for row, value in enumerate(values.tolist())
        if value > -np.inf
    ]
