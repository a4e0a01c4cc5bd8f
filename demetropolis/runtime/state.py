"""All that a run needs in order to resume, as immutable data."""

from collections.abc import Callable, Mapping
from typing import Any

import attrs
import numpy as np

from demetropolis.core.arrays import Array, Rng
from demetropolis.core.criterion import Verdict
from demetropolis.core.state import State
from demetropolis.core.subclasses import find_subclasses
from demetropolis.ensemble.ensemble import Populations
from demetropolis.ensemble.stages import StageStates
from demetropolis.evaluation.evaluator import Evaluator, get_derived_shapes
from demetropolis.evaluation.journal import Journal, select_unlogged
from demetropolis.evaluation.log import Failures, JournalEntry, JournalTotals, References
from demetropolis.evaluation.log_store import LogStore
from demetropolis.evaluation.log_view import EvaluationLog, select_records
from demetropolis.model import BatchResult, Layout, Model
from demetropolis.runtime.config import RunConfig
from demetropolis.runtime.trace import TraceChunk
from demetropolis.stopping.monitor import CheckSchedule


@attrs.frozen(eq=False)
class Phase:
    """The part of a run's state that changes only when the phase does.

    Attributes:
        thin: The number of generations per recorded row.
        seed: The state of the generator's seed sequence, which its spawned children depend on.
        generator_digest: A digest of the generator's initial state; empty in format 1.
        started: Whether the stages and the ladder have been initialized.
        warming_up: Whether the run is in warm-up.
        n_warmup: The number of warm-up generations, once warm-up has ended.
        first_row: The row of the trace at which the sample begins. A reopened warm-up begins
            there too, so that it sees the same draws whether or not older ones were kept.
        provisional: Whether a stage may reopen warm-up.
        warmup_reason: Why warm-up ended, in words.
        warmup_cause: Why warm-up ended, as the value of a `StopCause`; empty until it has.
        budget_cutoff: The fraction of the budget in `until` that was spent when that budget
            interrupted warm-up or the start of a stage; 0 if it has not.
        verdict: What ended the run, once something has.
        settings: The model's parameters and the sampler's settings as text, by path.
        defaults: The default settings of the release that started the run, as text: by the name
            of a class or preset, then by relative path.
        schedules: For each phase, a digest of the rule that `checks` belongs to.
    """

    thin: int
    seed: Mapping[str, Any] | None
    generator_digest: str = ""
    started: bool = False
    warming_up: bool = True
    n_warmup: int = 0
    first_row: int = 0
    provisional: bool = False
    warmup_reason: str = ""
    warmup_cause: str = ""
    budget_cutoff: float = 0.0
    verdict: Verdict | None = None
    settings: Mapping[str, str] = attrs.field(factory=dict, repr=False)
    defaults: Mapping[str, Mapping[str, str]] = attrs.field(factory=dict, repr=False)
    schedules: Mapping[str, str] = attrs.field(factory=dict, repr=False)


@attrs.frozen(eq=False)
class RunState:
    """A run between two of its steps.

    Attributes:
        populations: The cold population, then any hotter ones. Empty until they are initialized.
        stage_states: The states of the stages and the ladder.
        phase: The current phase.
        generation: The number of generations so far, warm-up included.
        n_rows: The number of recorded generations, warm-up included.
        generator: The bit generator's state, and the number of children that it has spawned.
        n_evaluations: The number of evaluations that this state accounts for.
        failures: Those of them that failed.
        uses: For each move, the number of generations of the current phase in which it ran.
        accepted: For each move, the number of its proposals that cold chains accepted.
        checks: The stopping rule's schedule.
        best: The evaluation with the highest `natural.log_density`, accepted or not, as one row
            in unconstrained coordinates. None until there is one.
        references: Evaluations by which a resumed run detects a changed model.
        n_records: The number of records of `log` that this state accounts for.
        n_speculative_evaluations: The speculative evaluations that were not used.
        log: The run's evaluation log, which later steps append to. None in format 1.
        journal: What `log` lacks of an interrupted step. The step is repeated from this state, and
            takes its values from both instead of calling the model.
        journal_totals: The counts that include the interrupted step.
        journal_best: The best evaluation including that step, as one row in natural coordinates.
            It is kept out of `best`, which the repeated step must find unchanged.
    """

    populations: Populations
    stage_states: StageStates
    phase: Phase
    generation: int
    n_rows: int
    generator: tuple[Mapping[str, Any], int]
    n_evaluations: int
    failures: Failures
    uses: tuple[int, ...]
    accepted: tuple[int, ...]
    checks: CheckSchedule
    best: State | None = None
    references: References | None = None
    n_records: int = 0
    n_speculative_evaluations: int = 0
    log: LogStore | None = None
    journal: tuple[JournalEntry, ...] = ()
    journal_totals: JournalTotals | None = None
    journal_best: State | None = None

    @property
    def x(self) -> Array:
        """The cold chains' points in the user's units, `(chain, dimension)`."""
        return self.populations[0].state.natural.x

    @property
    def log_density(self) -> Array:
        """Their log densities, `(chain,)`."""
        return self.populations[0].state.natural.log_density

    @property
    def totals(self) -> JournalTotals:
        """The counts so far, including those of an interrupted step."""
        if self.journal_totals is not None:
            return self.journal_totals
        n_journaled = sum(entry.outcome.n_calls for entry in self.journal)  # format 1
        return JournalTotals(self.n_evaluations + n_journaled, self.n_records, self.failures)

    @property
    def n_total_evaluations(self) -> int:
        """The number of evaluations so far, including those of an interrupted step."""
        return self.totals.n_evaluations

    def get_evaluations(self, layout: Layout) -> EvaluationLog:
        """Return the records that this state accounts for, of a model with this `layout`."""
        return select_records(layout, self.log, self.n_records)

    def update_records(self, evaluator: Evaluator, **changes: Any) -> "RunState":
        """Return this state with `changes`, and accounting for all of `evaluator`'s requests."""
        records = evaluator.get_records()._asdict() | changes
        return attrs.evolve(
            self, n_evaluations=evaluator.n_evaluations, failures=evaluator.failures, **records
        )

    def add_journal(self, evaluator: Evaluator) -> "RunState":
        """Return this state with the journal of the step that `evaluator` has begun since."""
        return attrs.evolve(
            self,
            n_speculative_evaluations=evaluator.get_records().n_speculative_evaluations,
            log=evaluator.journal.log,
            journal=evaluator.journal.entries,
            journal_totals=evaluator.compute_journal_totals(),
            journal_best=evaluator.find_journal_best(),
        )

    def remove_journal(self) -> "RunState":
        """Return this state as it was before its interrupted step began."""
        return attrs.evolve(self, journal=(), journal_totals=None, journal_best=None)

    def list_journal_causes(self) -> list[str]:
        """Return the cause of each failed evaluation of the interrupted step."""
        chunks = (self.log or LogStore()).iterate_chunks(
            self.n_records, self.totals.n_records, False
        )
        return [chunk.causes[index] for chunk in chunks for index in chunk.cause_indices if index]

    def restore_generator(self) -> Rng:
        """Return a new generator that continues the run's random stream exactly."""
        state, n_spawned = self.generator
        seed = self.phase.seed and {**self.phase.seed, "n_children_spawned": n_spawned}
        classes: dict[str, Any] = {c.__name__: c for c in find_subclasses(np.random.BitGenerator)}
        bit_generator = classes[state["bit_generator"]](np.random.SeedSequence(**seed or {}))
        bit_generator.state = state
        return np.random.Generator(bit_generator)

    def restore_evaluator(self, model: Model, call: Callable[[Array], BatchResult]) -> Evaluator:
        """Return an evaluator of `model`, through `call`, that continues the run's records."""
        derived_shapes = None
        if self.populations:
            derived_shapes = get_derived_shapes(self.populations[0].state.natural.derived or {})
        log = (self.log or LogStore()).copy_records(self.totals.n_records)
        journal = Journal(log, self.n_records, self.journal)
        if log.n_records < self.totals.n_records:  # its checkpoint is damaged or gone
            journal = Journal(log, log.n_records)
        return Evaluator(
            model,
            call,
            n_evaluations=self.n_evaluations,
            failures=self.failures,
            best=self.best,
            references=self.references,
            n_speculative_evaluations=self.n_speculative_evaluations,
            journal=journal,
            journal_totals=self.totals,
            journal_best=self.journal_best,
            derived_shapes=derived_shapes,
        )


@attrs.frozen(eq=False)
class Snapshot:
    """A run at one moment: enough to build a `Result` and, with the model, to resume.

    Attributes:
        state: The state, with the journal of any step in progress.
        rows: The recorded generations that are still held.
        layout: The names and shapes of the parameters.
        labels: The label of each move.
        reports: The reports of the stages and the ladder.
        keep_warmup: Whether the result includes the warm-up draws.
        config: The settings of the run. None after pickling, and for a run from a checkpoint.
    """

    state: RunState
    rows: TraceChunk
    layout: Layout
    labels: tuple[str, ...]
    reports: Mapping[str, Any]
    keep_warmup: bool
    config: RunConfig | None = None

    @property
    def evaluations(self) -> EvaluationLog:
        """All records, followed by the finished evaluations of an incomplete request."""
        state, unlogged = self.state, LogStore()
        for entry in select_unlogged(state.journal, state.totals.n_records):
            unlogged.append_batch(entry.points, entry.outcome, entry.log_prior)
        parts = (state.log, state.totals.n_records), (unlogged, unlogged.n_records)
        return EvaluationLog.concatenate(select_records(self.layout, *part) for part in parts)

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickled result must not need the model, which may be a closure or very large.
        fields = self.state, self.rows, self.layout, self.labels, self.reports, self.keep_warmup
        return Snapshot, fields


def get_seed_state(rng: Rng) -> Mapping[str, Any] | None:
    """Return the generator's seed sequence as data; None if it was made from a `RandomState`."""
    return getattr(rng.bit_generator.seed_seq, "state", None)


def get_generator_state(rng: Rng) -> tuple[Mapping[str, Any], int]:
    """Return the mutable part of a generator. Spawning leaves `bit_generator.state` unchanged."""
    bit_generator = rng.bit_generator
    return bit_generator.state, getattr(bit_generator.seed_seq, "n_children_spawned", 0)
