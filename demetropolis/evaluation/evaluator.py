"""From unconstrained points to their state: transforms, priors, model calls and their records."""

import contextlib
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from demetropolis.core.arrays import Array
from demetropolis.core.errors import ModelError
from demetropolis.core.stage import Population
from demetropolis.core.state import State
from demetropolis.core.target import Target
from demetropolis.evaluation.backend import Dispatcher
from demetropolis.evaluation.journal import Journal, select_unlogged
from demetropolis.evaluation.log import (
    Failures,
    JournalTotals,
    ReferenceCollector,
    References,
)
from demetropolis.evaluation.log_store import LogStore
from demetropolis.evaluation.log_view import EvaluationLog, select_records
from demetropolis.evaluation.output_reuse import OutputReuse, ReusingTarget, can_reuse_outputs
from demetropolis.model import BatchResult, Model, SimulatorModel

_MAX_DERIVED_VALUES_PER_CHUNK = 2**20  # empirical: 8 MiB of floats
# Both empirical. They cannot depend on the workers, since a replayed step must repeat its requests.
_MAX_OUTPUT_VALUES_PER_REQUEST, _MIN_REQUEST_SIZE = 2**23, 64

DerivedShapes = dict[str, tuple[int, ...]]


def get_derived_shapes(derived: Mapping[str, Array]) -> DerivedShapes:
    """Return the shape of each derived quantity at one point, from arrays `(n, ...)`."""
    return {name: values.shape[1:] for name, values in derived.items()}


class EvaluatorRecords(NamedTuple):
    """The fields of `RunState` that follow `checks`, in its order. It documents them."""

    best: State | None = None
    references: References | None = None
    n_records: int = 0
    n_speculative_evaluations: int = 0
    log: LogStore | None = None


class Evaluator:
    """Evaluates batches and logs them. An interrupted step is replayed without calling the model.

    The keyword arguments restore the records of an earlier run.

    Args:
        model: The model.
        call: The backend, or a function that evaluates natural points, shape `(n, d)`.
        n_evaluations: The number of evaluations before the interrupted step.
        failures: Those of them that failed.
        best: The evaluation with the highest log density in natural coordinates, as one row.
        references: Evaluations that identify the model.
        n_speculative_evaluations: The number of unused speculative evaluations.
        journal: The log, and the evaluations of the interrupted step.
        journal_totals: The counts that include that step.
        journal_best: The best evaluation that includes that step, in natural coordinates.
        derived_shapes: The shapes that derived quantities must have. None accepts the first.
    """

    def __init__(
        self,
        model: Model,
        call: Callable[[Array], BatchResult],
        *,
        n_evaluations: int = 0,
        failures: Failures | None = None,
        best: State | None = None,
        references: References | None = None,
        n_speculative_evaluations: int = 0,
        journal: Journal | None = None,
        journal_totals: JournalTotals | None = None,
        journal_best: State | None = None,
        derived_shapes: DerivedShapes | None = None,
    ):
        self.model = model
        self._dispatcher = call if isinstance(call, Dispatcher) else Dispatcher(model, call)
        self.n_evaluations, self.failures = n_evaluations, failures or Failures()
        self.best, self.journal = best, journal or Journal(LogStore())
        self._best_log_density = -np.inf if best is None else best.natural.log_density.item()
        self._collector = ReferenceCollector(references, model.dimension)
        self._n_earlier_speculative = n_speculative_evaluations
        self._restored_totals = journal_totals or JournalTotals(n_evaluations, 0, self.failures)
        self._restored_best = journal_best
        # Evaluations that have been made, but whose request has not been answered yet.
        self._n_unanswered = self._restored_totals.n_evaluations - n_evaluations
        self._keeps_derived = True
        self._set_derived_shapes(derived_shapes)
        self._max_request_size = sys.maxsize
        if isinstance(model, SimulatorModel):
            n_rows = _MAX_OUTPUT_VALUES_PER_REQUEST // len(model.likelihood.observed)
            self._max_request_size = max(n_rows, _MIN_REQUEST_SIZE)
        self._reuse = OutputReuse(model) if can_reuse_outputs(model) else None

    @property
    def evaluations(self) -> EvaluationLog:
        """The records of the requests so far. A replayed step sees what its first attempt saw."""
        return select_records(self.model.layout, self.journal.log, self.journal.n_records)

    @property
    def n_total_evaluations(self) -> int:
        """The number of evaluations so far, including those of unanswered requests."""
        return self.n_evaluations + max(self._n_unanswered, 0)

    def get_records(self) -> EvaluatorRecords:
        """Return the records of the answered requests."""
        n_speculative = self._n_earlier_speculative + self._dispatcher.n_unused_evaluations
        journal, references = self.journal, self._collector.references
        return EvaluatorRecords(
            self.best, references, journal.n_records, n_speculative, journal.log
        )

    def build_target(self, evaluate: Callable[[Array], State], warming_up: bool) -> Target:
        """Return a target for `evaluate`, a function that calls this evaluator's `evaluate`."""
        if self._reuse is None:
            return Target(evaluate, self.model, warming_up, self)
        return ReusingTarget(evaluate, warming_up, self, self._reuse)

    @contextlib.contextmanager
    def omit_derived(self) -> Iterator[None]:
        """Within the block, discard the derived quantities of each chunk as it arrives."""
        previous, self._keeps_derived = self._keeps_derived, False
        try:
            yield
        finally:
            self._keeps_derived = previous

    def compute_journal_totals(self) -> JournalTotals:
        """Return the counts that include the step in progress."""
        failures, n_records = self.failures, self.journal.log.n_records
        for entry in select_unlogged(self.journal.entries, n_records):
            if entry.outcome.failures:
                failures = failures.add_batch(entry.points, entry.outcome)
        failures = max(failures, self._restored_totals.failures, key=lambda record: record.count)
        return JournalTotals(self.n_total_evaluations, n_records, failures)

    def find_journal_best(self) -> State | None:
        """Return the best evaluation with the step in progress, as a row in natural coordinates."""
        states = [state.natural for state in (self.best, self._restored_best) if state is not None]
        for entry in select_unlogged(self.journal.entries, self.journal.log.n_records):
            log_prior = 0.0 if entry.log_prior is None else entry.log_prior
            states.append(State(entry.points, entry.outcome.values + log_prior))
        best = max(states, key=lambda state: state.log_density.max(), default=None)
        if best is None or best.log_density.max() == -np.inf:
            return None
        rows = [best.log_density.argmax()]
        return State(best.x[rows], best.log_density[rows])

    def end_step(self, populations: Iterable[Population] = ()) -> None:
        """Clear the journal, once a state accounts for all of its evaluations.

        Args:
            populations: The chains of that state, whose outputs the next step may reuse.
        """
        if self._reuse is not None:
            self._reuse.end_step()
            for population in populations:
                self._reuse.add_chains(population.state)
        if self.journal.n_requests:
            if self.journal.is_replaying:
                self._end_replay()
            self.journal.end_step()

    def evaluate(self, points: Array, is_fixed_size: bool = True) -> State:
        """Return the state of `points`, and update `best`.

        Args:
            points: Unconstrained points, shape `(m, d)`.
            is_fixed_size: Whether batches of this size recur, so that a vectorized model gets it
                whole.
        """
        model = self.model
        z = np.array(points, float, order="C")
        if z.ndim != 2 or z.shape[1] != model.dimension:
            raise ValueError(f"target needs points of shape (m, {model.dimension}); got {z.shape}")
        if model.plain:
            finite = np.isfinite(z)
            in_support = None if np.count_nonzero(finite) == z.size else finite.all(1)
            log_density, derived = self._call_in_support(z, None, in_support, is_fixed_size)
            state = State(z, log_density, None, None, derived)
        else:
            state = self._evaluate_with_prior(z, is_fixed_size)
            log_density = state.natural.log_density
        if len(z) and log_density.item(row := log_density.argmax()) > self._best_log_density:
            # An index array copies the row, so that the batch can be freed.
            self.best, self._best_log_density = state.take(np.array([row])), log_density.item(row)
        return state

    def _evaluate_with_prior(self, z: Array, is_fixed_size: bool) -> State:
        model = self.model
        x, log_jacobian = model.constrain(z)
        log_prior = model.log_prior(x)
        in_support = log_prior > -np.inf
        all_in_support = np.count_nonzero(in_support) == len(z)
        values, derived = self._call_in_support(
            x, log_prior, None if all_in_support else in_support, is_fixed_size
        )
        natural = State(x, values + log_prior, None, values, derived)
        if not model.transformed:
            return natural
        if not all_in_support:
            log_jacobian = np.where(in_support, log_jacobian, 0.0)
        return State(z, natural.log_density + log_jacobian, natural)

    def _call_in_support(
        self, x: Array, log_prior: Array | None, in_support: Array | None, is_fixed_size: bool
    ) -> tuple[Array, dict[str, Array]]:
        """Return the model's output. Rows outside the mask `in_support` get -inf without a call."""
        if in_support is None and len(x):
            return self._call_or_reuse(x, is_fixed_size, log_prior)
        if in_support is None or not in_support.any():
            return np.full(len(x), -np.inf), {}
        log_prior = None if log_prior is None else log_prior[in_support]
        values, derived = self._call_or_reuse(x[in_support], False, log_prior)
        source_rows = np.maximum(np.cumsum(in_support) - 1, 0)
        derived = {name: array[source_rows] for name, array in derived.items()}
        return np.where(in_support, values[source_rows], -np.inf), derived

    def _call_or_reuse(
        self, x: Array, is_fixed_size: bool, log_prior: Array | None
    ) -> tuple[Array, dict[str, Array]]:
        """Return the model's output, with no call for rows that change only noise parameters."""
        if self._reuse is None:
            return self._call_in_requests(x, is_fixed_size, log_prior)[:2]

        def call_rows(rows: Array) -> BatchResult:
            priors = None if log_prior is None else log_prior[rows]
            return self._call_in_requests(x[rows], is_fixed_size and len(rows) == len(x), priors)

        needs_derived = self._keeps_derived and bool(self._derived_shapes)
        return self._reuse.evaluate_points(x, call_rows, lambda: self.evaluations, needs_derived)

    def _call_in_requests(
        self, x: Array, is_fixed_size: bool, log_prior: Array | None
    ) -> BatchResult:
        """As `call_model`, but the outputs of a large batch go to the log one part at a time."""
        if len(x) <= self._max_request_size:
            return self.call_model(x, is_fixed_size, log_prior)
        outcomes = []
        for start in range(0, len(x), self._max_request_size):
            rows = slice(start, start + self._max_request_size)
            priors = None if log_prior is None else log_prior[rows]
            outcomes.append(self.call_model(x[rows], False, priors)._replace(outputs=None))
        return BatchResult.concatenate(outcomes)

    def call_model(
        self, x: Array, is_fixed_size: bool = False, log_prior: Array | None = None
    ) -> BatchResult:
        """Return the model's own output, and record it. Every evaluation passes through here.

        Args:
            x: Natural points within the support of the prior, shape `(n, d)` with n > 0.
            is_fixed_size: As for `evaluate`.
            log_prior: The declared priors at `x`, shape `(n,)`, for the log; None for zeros.
        """
        journal = self.journal
        if (
            is_fixed_size
            and len(x) <= self._dispatcher.max_unchunked_size
            and not journal.is_replaying
        ):
            outcome = self._dispatcher.evaluate_chunk(x)
            if outcome.derived or self._derived_shapes != {} or outcome.n_calls != len(x):
                outcome = self._accept_chunk(x, outcome, log_prior, 0)
        else:
            outcome = self._call_in_chunks(x, is_fixed_size, log_prior)
            self._n_unanswered -= outcome.n_calls
        self.n_evaluations += outcome.n_calls
        journal.complete_request(x, outcome, log_prior)
        if outcome.failures:
            self.failures = self.failures.add_batch(x, outcome)
        self._collector.observe_batch(x, outcome, self.n_evaluations)
        return outcome

    def _call_in_chunks(
        self, x: Array, is_fixed_size: bool, log_prior: Array | None
    ) -> BatchResult:
        """Journal each chunk as it arrives, so that an interrupt loses only those in progress."""
        outcomes = self._replay_request(x) if self.journal.is_replaying else {}
        gaps, row = [], 0
        for start in (*sorted(outcomes), len(x)):
            if start > row:
                gaps.append(range(row, start))
            row = start + (len(outcomes[start].values) if start < len(x) else 0)

        def receive_chunk(start: int, outcome: BatchResult) -> None:
            rows = slice(start, start + len(outcome.values))
            priors = None if log_prior is None else log_prior[rows]
            outcomes[start] = self._accept_chunk(x[rows], outcome, priors, start)
            self._n_unanswered += outcome.n_calls

        self._dispatcher.evaluate_chunks(x, gaps, is_fixed_size, receive_chunk)
        return BatchResult.concatenate([outcomes[start] for start in sorted(outcomes)])

    def _accept_chunk(
        self, points: Array, outcome: BatchResult, log_prior: Array | None, start: int
    ) -> BatchResult:
        self._check_derived_shapes(points, outcome)
        if not self._keeps_derived:
            outcome = outcome._replace(derived={})
        self.journal.add_chunk(points, outcome, log_prior, start)
        return outcome

    def _replay_request(self, x: Array) -> dict[int, BatchResult]:
        """Return the chunks of this request that an earlier attempt at the step evaluated."""
        needs_derived = self._keeps_derived and bool(self._derived_shapes)
        outcomes = self.journal.replay_request(x, needs_derived)
        if outcomes is None:  # other hardware may round a step differently
            self._end_replay()
            return {}
        for start, outcome in outcomes.items():
            if self._keeps_derived:
                self._check_derived_shapes(x[start : start + len(outcome.values)], outcome)
            else:
                outcomes[start] = outcome._replace(derived={})
        return outcomes

    def _end_replay(self) -> None:
        """Count the evaluations of the interrupted step that it has not requested again."""
        self.failures = self.compute_journal_totals().failures
        self.n_evaluations, self._n_unanswered = self.n_total_evaluations, 0
        self.journal.end_replay()

    def _set_derived_shapes(self, shapes: DerivedShapes | None) -> None:
        self._derived_shapes = shapes
        if n_values := sum(map(math.prod, (shapes or {}).values())):
            self._dispatcher.max_chunk_size = max(_MAX_DERIVED_VALUES_PER_CHUNK // n_values, 1)

    def _check_derived_shapes(self, x: Array, outcome: BatchResult) -> None:
        expected, shapes = self._derived_shapes, get_derived_shapes(outcome.derived)
        if shapes == expected or not (finite := np.isfinite(outcome.values)).any():
            return
        if expected is not None:
            error = ValueError(
                f"The model returned derived quantities with shapes {expected or 'none'} at "
                f"first, and {shapes or 'none'} later. Return the same names and shapes wherever "
                "the log density is finite."
            )
            raise ModelError(str(error), x[finite][0], error, bad_output=True)
        self._set_derived_shapes(shapes)
