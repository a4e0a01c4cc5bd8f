"""Advances a run from one state to the next, and from warm-up to sampling."""

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np

from demetropolis.core.arrays import Array, Rng
from demetropolis.core.criterion import StopCause, StoppingCriterion, Verdict
from demetropolis.core.errors import ImproperPosteriorError, OutOfBudget
from demetropolis.core.stage import Warmup
from demetropolis.core.state import State, Transition
from demetropolis.core.target import Target
from demetropolis.ensemble.engine import Engine
from demetropolis.ensemble.streams import RandomStreams
from demetropolis.evaluation.prefetching import PrefetchingDispatcher
from demetropolis.model import BatchResult
from demetropolis.runtime.audit_schedule import is_audit_due, select_audited_sample
from demetropolis.runtime.budget import WarmupBudget
from demetropolis.runtime.config import RunConfig, has_reached_default_limit
from demetropolis.runtime.fingerprint import digest_generator
from demetropolis.runtime.memory import check_row_counts, compute_max_rows
from demetropolis.runtime.prefetch import RunPrefetcher
from demetropolis.runtime.state import RunState, Snapshot, get_generator_state
from demetropolis.runtime.trace import Trace, TraceChunk
from demetropolis.runtime.view import MeasureCache, RunView
from demetropolis.stopping.limits import MaxIterations
from demetropolis.stopping.monitor import check_rule


class Driver:
    """Performs the steps of one run. The loop in `sampling.py` calls them in order.

    A step changes nothing but `self.state`, in one assignment at its end. So whenever an
    exception arrives, the run resumes bit for bit from `take_snapshot()`.

    Args:
        config: The settings of the run.
        call: Evaluates the model at natural points, shape `(n, d)`.
        snapshot: The state to start from, and the rows that it has recorded.
        rng: The generator of a new run. It is used in place, so that two runs from one generator
            differ. None restores the snapshot's.

    Attributes:
        heartbeat: Called after each step.
    """

    state: RunState

    def __init__(
        self,
        config: RunConfig,
        call: Callable[[Array], BatchResult],
        snapshot: Snapshot,
        rng: Rng | None = None,
    ):
        state = snapshot.state
        self.config = config
        self.engine = Engine(config.ensemble, config.model, config.n_chains)
        self.labels = tuple(move.label for move in self.engine.sampler.moves())
        self.heartbeat: Callable[[], None] = lambda: None
        self.budget = WarmupBudget(config.until, config.warmup, self.engine.stages)
        self._warmup_rule, self._sampling_rule = config.warmup_rule, config.sampling_rule
        self._provisional = config.provisional
        self._trace, self._measure_cache = Trace(snapshot.rows), MeasureCache()
        self._start_time = time.monotonic()
        self._rng = rng or state.restore_generator()
        self._evaluator = state.restore_evaluator(config.model, call)
        self._targets = {
            warming_up: self._evaluator.build_target(self._evaluator.evaluate, warming_up)
            for warming_up in (True, False)
        }
        self._prefetcher: RunPrefetcher | None = None
        if isinstance(call, PrefetchingDispatcher):
            parts = self.engine, self._evaluator, self.budget
            self._prefetcher = RunPrefetcher(call.queue, config, *parts)
        self._set_state(state.remove_journal())
        self._allocate_trace()

    # The steps of the loop.

    def initialize_run(self) -> None:
        """Initialize the chains, then each stage, then the ladder, unless that has been done."""
        if not self.state.populations:
            self._initialize_chains()
        while not self.state.phase.started:
            if not self._start_next_stage():
                self._start_ladder()

    def update_phase(self) -> None:
        """Reopen warm-up if a stage rejects the provisional sample; end it if it is complete."""
        phase = self.state.phase
        if not phase.warming_up and phase.provisional and self._do_stages_need_warmup():
            self.reopen_warmup()
        if self.state.phase.warming_up and (verdict := self._check_warmup()):
            self._end_warmup(verdict)

    def check_stopping(self) -> bool:
        """Apply the stopping rule and the memory limit. Return True if the run has ended."""
        if self.state.phase.verdict is not None:  # a stage has ended it
            return True
        verdict = None
        if not self.state.phase.warming_up:
            verdict, checks = check_rule(self._sampling_rule, self.run, self.state.checks)
            if verdict is not None:
                verdict = self._assign_cause(verdict, self._sampling_rule)
            elif checks is not self.state.checks:
                self._commit_step(checks=checks)
            if self.state.stage_states.stages and (verdict is not None or is_audit_due(self.state)):
                self._audit_sample(verdict is not None and verdict.converged)
                if self.state.phase.provisional and self._do_stages_need_warmup():
                    self.reopen_warmup()
                    return False
        if verdict is None and self.state.n_rows + 1 > self._max_row_count:
            reason = "more draws would not fit in memory; use a larger thin"
            verdict = Verdict(True, reason, cause=StopCause.MEMORY_LIMIT.value)
        if verdict is not None:
            self.stop_run(verdict)
        return verdict is not None

    def advance_generation(self) -> None:
        """Move every chain once, update the stages, and record the draws."""
        state, engine, evaluator = self.state, self.engine, self._evaluator
        phase, generation, n_rows = state.phase, state.generation + 1, state.n_rows
        populations, transitions = engine.advance_generation(
            state.populations, generation, self._targets[phase.warming_up], self._start_generation()
        )
        stage_states = state.stage_states
        if stage_states.ladder is not None or (
            stage_states.stages and (phase.warming_up or phase.provisional)
        ):
            try:
                warmup = self._build_warmup(generation, transitions)
                populations, stage_states = engine.stages.update_stages(
                    populations, stage_states, warmup
                )
            except OutOfBudget:
                pass
            except ImproperPosteriorError as error:
                verdict = Verdict(True, str(error), cause=StopCause.IMPROPER_POSTERIOR.value)
                phase = attrs.evolve(phase, verdict=verdict)
        if (generation - phase.n_warmup) % phase.thin == 0:
            self._trace.record_row(n_rows, populations[0].state.natural)
            n_rows += 1
        uses, accepted = list(state.uses), list(state.accepted)
        for index, transition in transitions:
            uses[index] += 1
            accepted[index] += int(np.count_nonzero(transition.accepted))
        # Positional arguments, because attrs.evolve is slow for a call in every generation.
        self._set_state(
            RunState(
                populations, stage_states, phase, generation, n_rows,
                get_generator_state(self._rng), evaluator.n_evaluations, evaluator.failures,
                tuple(uses), tuple(accepted), state.checks, *evaluator.get_records(),
            )
        )  # fmt: skip
        self.heartbeat()

    def stop_run(self, verdict: Verdict) -> None:
        """End the run between two generations, for the reason and cause in `verdict`."""
        state = self.state
        if self._prefetcher is not None:
            self._prefetcher.stop_prefetching()
        is_final = verdict.converged and not self.engine.stages.collect_objections(
            state.stage_states
        )
        provisional = state.phase.provisional and not is_final
        self._commit_step(phase=attrs.evolve(state.phase, verdict=verdict, provisional=provisional))

    def abort_step(self, verdict: Verdict) -> None:
        """End the run after an exception has left a step incomplete. Its journal is kept."""
        phase = attrs.evolve(self.state.phase, verdict=verdict)
        self.state = self._journal_state = attrs.evolve(self.state, phase=phase)

    def _start_generation(self) -> list[Rng]:
        """Return each population's generator for the next generation, and predict later ones."""
        state = self.state
        if not self.engine.has_candidates:
            return [self._rng] * len(state.populations)
        # Format 1 has no digest of the first generator. The current one changes only in stages.
        streams = RandomStreams(
            int(state.phase.generator_digest or digest_generator(self._rng), 16)
        )
        if self._prefetcher is not None:
            self._prefetcher.start_generation(self.run, streams)
        rungs = range(len(state.populations))
        return [streams.create_generator(state.generation + 1, rung) for rung in rungs]

    def _build_stage_target(self, is_warmup: bool, warming_up: bool) -> Target:
        """Return a target that raises `OutOfBudget`; see `WarmupBudget.limit_evaluations`."""
        evaluate = self.budget.limit_evaluations(self._evaluator, self.run, is_warmup)
        if self._prefetcher is not None:
            evaluate = self._prefetcher.wrap_evaluate(evaluate, self.run)
        return self._evaluator.build_target(evaluate, warming_up)

    # The state.

    def take_snapshot(self) -> Snapshot:
        """Return the state with the journal of the step in progress, and the rows in memory."""
        state, config = self.state, self.config
        if self._journal_state is state:
            state = state.add_journal(self._evaluator)
        return Snapshot(
            state,
            self._trace.rows.slice_rows(0, state.n_rows),
            config.model.layout,
            self.labels,
            self.engine.stages.collect_reports(state.stage_states),
            config.keep_warmup,
            config,
        )

    @property
    def n_evaluations(self) -> int:
        """The number of evaluations so far, including those of the step in progress."""
        return self._evaluator.n_total_evaluations

    def _commit_step(self, **changes: Any) -> None:
        """End a step that is not a generation, with `changes` to the fields of the state."""
        generator = get_generator_state(self._rng)
        self._set_state(self.state.update_records(self._evaluator, generator=generator, **changes))
        self.heartbeat()

    def _set_state(self, state: RunState) -> None:
        self.state = state
        self._evaluator.end_step(state.populations)
        # An interrupt can arrive before this line, when the journal still belongs to the old state.
        self._journal_state = state
        self.run = RunView(state, self.engine, self._trace, self._measure_cache, self._start_time)

    def _allocate_trace(self, chains: State | None = None) -> None:
        """Give the trace its own arrays for rows like `chains`, of the final size if known."""
        state, until, trace = self.state, self.config.until, self._trace
        first = max(trace.rows.first, 0 if self.config.keep_warmup else state.phase.first_row)
        if state.populations:
            chains = state.populations[0].state.natural
        empty, end = trace.rows if chains is None else TraceChunk.create_empty(chains), state.n_rows
        check_row_counts(self.config, empty)
        if isinstance(until, MaxIterations) and not state.phase.warming_up:
            end = state.phase.first_row + until.limit
        # Stages and rules read no derived quantities, so only rows that are returned hold them.
        is_returned = self.config.keep_warmup or not state.phase.warming_up
        rows = trace.resize_arrays(first, state.n_rows, end, empty.derived if is_returned else {})
        self._max_row_count = first + compute_max_rows(rows)

    # Initialization.

    def _initialize_chains(self) -> None:
        target = self._build_unlimited_target()
        cold = self.engine.initialize_population(self.config.starts, target, self._rng)
        self._allocate_trace(cold.state.natural)  # the derived quantities were unknown until now
        self._commit_step(populations=(cold,))

    def _start_next_stage(self) -> bool:
        """Start one stage. Return False if none is left, or if warm-up has no budget for it."""
        state, stages = self.state, self.engine.stages
        warmup = self._build_warmup(state.generation)
        if not stages.has_unstarted_stage(state.stage_states) or warmup.length == 0:
            return False
        try:
            populations, stage_states = stages.start_next_stage(
                state.populations, state.stage_states, warmup
            )
        except OutOfBudget:
            return False
        self._commit_step(populations=populations, stage_states=stage_states)
        return True

    def _start_ladder(self) -> None:
        """Start the ladder, if there is one, which completes the initialization."""
        state, stages = self.state, self.engine.stages
        warmup = self._build_unlimited_warmup()
        populations, stage_states = stages.start_ladder(
            state.populations, state.stage_states, warmup
        )
        phase = attrs.evolve(state.phase, started=True)
        if stages.has_unstarted_stage(stage_states) and warmup.length != 0:
            run = self.run.with_evaluation_count(self._evaluator.n_evaluations)
            phase = attrs.evolve(phase, budget_cutoff=float(self.config.until.spent(run)))
        self._commit_step(populations=populations, stage_states=stage_states, phase=phase)

    # Warm-up.

    def _build_warmup(
        self, generation: int, transitions: Sequence[tuple[int, Transition]] = ()
    ) -> Warmup:
        """Return the argument of the stages' hooks. Its target raises `OutOfBudget`."""
        rule, phase = self.config.warmup, self.state.phase
        return Warmup(
            self._build_stage_target(True, phase.warming_up),
            self._rng,
            self.engine.sampler,
            generation,
            rule.limit if isinstance(rule, MaxIterations) else None,
            self._provisional if phase.warming_up else phase.provisional,
            transitions,
            self.config.starts.draw_points,
            self.state.best,
        )

    def _build_unlimited_target(self) -> Target:
        """Return a target for work that the run requires, which no budget may interrupt."""
        evaluate = functools.partial(self._evaluator.evaluate, is_fixed_size=False)
        return self._evaluator.build_target(evaluate, True)

    def _build_unlimited_warmup(self) -> Warmup:
        warmup = self._build_warmup(self.state.generation)
        return attrs.evolve(warmup, target=self._build_unlimited_target())

    def _check_warmup(self) -> Verdict | None:
        """Return the reason and cause for which warm-up ends now, or None if it continues."""
        run, ready = self.run, self.engine.stages.check_readiness(self.state.stage_states)
        if self.config.warmup is None:
            if self.budget.is_exhausted(run):
                reason = "half of the run's budget was spent"
                return Verdict(True, reason, cause=StopCause.BUDGET.value)
            if ready:
                return Verdict(True, "its stages were ready", cause=StopCause.STAGES_READY.value)
        verdict, checks = check_rule(self._warmup_rule, run, self.state.checks, ready is not False)
        if checks is not self.state.checks:
            self._commit_step(checks=checks)
        if verdict is not None:
            return self._assign_cause(verdict, self._warmup_rule)
        if self.config.until.spent(run) >= 1:
            return Verdict(True, "the run's budget was spent", cause=StopCause.BUDGET.value)
        return None

    def _assign_cause(self, verdict: Verdict, rule: StoppingCriterion) -> Verdict:
        """Return the `verdict` of `rule`, marked if it is due to the default limit."""
        if verdict.converged or not has_reached_default_limit(rule, self.run):
            return verdict
        return attrs.evolve(verdict, cause=StopCause.DEFAULT_LIMIT.value)

    def _end_warmup(self, verdict: Verdict) -> None:
        state, warmup = self.state, self._build_unlimited_warmup()
        populations = self.engine.stages.finish_stages(
            state.populations, state.stage_states, warmup
        )
        phase = attrs.evolve(
            state.phase,
            warming_up=False,
            n_warmup=state.generation,
            first_row=state.n_rows,
            # Stages that a rule has overruled cannot reopen warm-up. Those that only ran out of
            # budget can, if the run resumes with a larger one.
            provisional=self._provisional and not self._do_stages_need_warmup(),
            warmup_reason=verdict.reason,
            warmup_cause=verdict.cause,
        )
        if verdict.cause == StopCause.BUDGET:
            phase = attrs.evolve(phase, budget_cutoff=float(self.config.until.spent(self.run)))
        zeros = (0,) * len(state.uses)
        self._commit_step(
            populations=populations, phase=phase, uses=zeros, accepted=zeros, checks={}
        )
        self._allocate_trace()

    def _audit_sample(self, is_converged: bool) -> None:
        """Let the stages examine the draws. The run's generator is left as it is."""
        state, rng = self.state, self.state.restore_generator()
        warmup = self._build_warmup(state.generation)
        warmup = attrs.evolve(warmup, target=self._build_stage_target(False, False), rng=rng)
        sample = select_audited_sample(self.run, is_converged, rng)
        stage_states = self.engine.stages.audit_sample(
            state.populations[0], state.stage_states, sample, warmup
        )
        self._commit_step(stage_states=stage_states)

    def _do_stages_need_warmup(self) -> bool:
        """Return True if a stage is not ready, and warm-up has budget left for it."""
        ready = self.engine.stages.check_readiness(self.state.stage_states)
        return ready is False and not self.budget.is_exhausted(self.run)

    def reopen_warmup(self, start_stages: bool = False) -> None:
        """Return to warm-up. The sample so far becomes part of it.

        Args:
            start_stages: Whether `initialize_run` is to start the stages that have not started.
                It then restarts the ladder, whose rungs are copies of the cold population.
        """
        state = self.state
        populations, stage_states = state.populations, state.stage_states
        phase = attrs.evolve(state.phase, warming_up=True, n_warmup=0, budget_cutoff=0.0)
        if start_stages:
            populations, stage_states = populations[:1], attrs.evolve(stage_states, ladder=None)
            phase = attrs.evolve(phase, started=False)
        self._commit_step(
            populations=populations, stage_states=stage_states, phase=phase, checks={}
        )
        self._allocate_trace()
