"""Builds a `Result` from a snapshot of a run, and warns about its problems."""

import warnings
from typing import Any

from demetropolis.core.criterion import StopCause, Verdict
from demetropolis.core.errors import ConvergenceWarning, ModelWarning
from demetropolis.core.sampler import Sampler
from demetropolis.output.failure_report import describe_failures
from demetropolis.output.result import MoveStatistics, Result, apply_objection
from demetropolis.runtime.driver import Driver
from demetropolis.runtime.state import Snapshot
from demetropolis.runtime.trace import TraceChunk
from demetropolis.stopping.converged import Converged
from demetropolis.stopping.series import Series

_MIN_ACCEPTANCE_RATE = 0.01  # empirical: below it, a longer run is unlikely to converge


def build_driver_result(driver: Driver, reason: str, cause: StopCause) -> Result:
    """Return the driver's run so far. `reason` and `cause` apply if no rule has ended it."""
    snapshot = driver.take_snapshot()
    sampler = driver.engine.build_adapted_sampler(snapshot.state.populations[0])
    return build_result(snapshot, reason, cause, sampler)


def build_result(
    snapshot: Snapshot,
    reason: str = "the run has not ended",
    cause: StopCause = StopCause.UNFINISHED,
    sampler: Sampler | None = None,
) -> Result:
    """Return the result of a run, from memory or from a checkpoint.

    Args:
        snapshot: The run.
        reason: The stop reason, if no rule has ended the run.
        cause: The stop cause, if no rule has ended the run.
        sampler: The adapted sampler, if the run's settings are available.
    """
    state, rows, phase = snapshot.state, snapshot.rows, snapshot.state.phase
    first_row = state.n_rows if phase.warming_up else phase.first_row
    unfinished, evaluations = Verdict(False, reason, cause=cause.value), snapshot.evaluations

    def wrap_rows(part: TraceChunk, ending: Verdict, convergence: Verdict, **fields: Any) -> Result:
        return Result(
            draws=part.x.swapaxes(0, 1),
            log_density=part.log_density.T,
            derived={name: values.swapaxes(0, 1) for name, values in part.derived.items()},
            layout=snapshot.layout,
            converged=convergence.converged,
            diagnosis=convergence.reason,
            stop_reason=ending.reason,
            stop_cause=ending.cause,
            n_evaluations=state.n_total_evaluations,
            failures=state.totals.failures,
            evaluations=evaluations,
            n_speculative_evaluations=state.n_speculative_evaluations,
            n_warmup=state.generation if phase.warming_up else phase.n_warmup,
            **fields,
        )

    warmup, sample = None, rows.slice_rows(first_row, state.n_rows)
    if not len(sample) and state.populations:  # `rows` may lack the derived quantities
        sample = TraceChunk.create_empty(state.populations[0].state.natural)
    if snapshot.keep_warmup:
        ended = Verdict(True, phase.warmup_reason, cause=phase.warmup_cause)
        warmup = wrap_rows(
            rows.slice_rows(0, first_row),
            unfinished if phase.warming_up else ended,
            Verdict(False, "these are warm-up draws"),
        )
    n_chains, counts = (
        rows.x.shape[1],
        zip(snapshot.labels, state.uses, state.accepted, strict=True),
    )
    return wrap_rows(
        sample,
        phase.verdict or unfinished,
        apply_objection(_assess_convergence(snapshot, sample), snapshot.reports),
        warmup=warmup,
        moves=tuple(
            MoveStatistics(name, uses, accepted / (uses * n_chains) if uses else float("nan"))
            for name, uses, accepted in counts
        ),
        reports=snapshot.reports,
        sampler=sampler,
        state=state if state.populations else None,
        continuation=snapshot,
        best_evaluations=tuple(
            best.natural for best in (state.best, state.journal_best) if best is not None
        ),
    )


def _assess_convergence(snapshot: Snapshot, sample: TraceChunk) -> Verdict:
    """Return the verdict that ended the run if it decides convergence, else `Converged()`'s."""
    state, verdict = snapshot.state, snapshot.state.phase.verdict
    if verdict is not None and (verdict.converged or verdict.cause == StopCause.IMPROPER_POSTERIOR):
        return verdict
    series = Series.of_draws(sample.x.swapaxes(0, 1), snapshot.layout, any(state.accepted))
    return Converged().assess(series)


def warn_about_result(result: Result, stacklevel: int) -> None:
    """Warn about failed evaluations, and about draws that are interrupted or unconverged."""
    failures = result.failures
    if failures.count:
        lines = [
            f"{failures.count:,} of {result.n_evaluations:,} evaluations failed and were rejected. "
            "The draws are from the posterior without the points where the model fails.",
            *describe_failures(failures, result.failure_region, result.layout),
        ]
        message = "\n".join(lines)
        warnings.warn(message, ModelWarning, stacklevel + 1)
    if result.stop_cause == StopCause.INTERRUPTED:
        progress = f"with {result.draws.shape[1]:,} draws per chain: {result.diagnosis}"
        if result.state is not None and result.state.phase.warming_up:
            progress = f"in warm-up, after {result.n_evaluations:,} evaluations"
        message = (
            f"The run was interrupted {progress}. To resume, pass the result as initial=, "
            "or run the script again if it has a checkpoint."
        )
        warnings.warn(message, ConvergenceWarning, stacklevel + 1)
    elif not result.converged:
        message = f"Not converged: {result.diagnosis}. "
        if result.stop_cause != StopCause.IMPROPER_POSTERIOR:  # whose reason is the diagnosis
            message += f"Stop reason: {result.stop_reason}. "
        warnings.warn(message + _choose_advice(result), ConvergenceWarning, stacklevel + 1)


def _choose_advice(result: Result) -> str:
    """Return the next step for an unconverged `result`."""
    phase = None if result.state is None else result.state.phase
    if result.stop_cause == StopCause.IMPROPER_POSTERIOR:
        return "More draws will not help: give each unidentified parameter a prior or two bounds."
    if result.stop_cause == StopCause.MEMORY_LIMIT:
        return "Start a thinned run where this one ended, with initial=result.state.x."
    if phase is not None and phase.warmup_cause == StopCause.BUDGET:
        return (
            "Warm-up was cut short by the budget. Resume with sample(model, initial=result), "
            "which completes it and runs until convergence."
        )
    if phase is not None and not phase.provisional and "objection" in result.reports:
        return (
            "Warm-up was cut short, and resuming would keep the untuned sampler. Start a new run "
            "with a longer warm-up."
        )
    if (
        result.stop_cause == StopCause.DEFAULT_LIMIT
        or result.acceptance_rate < _MIN_ACCEPTANCE_RATE
    ):
        return (
            "The chains hardly mix: look at result.plot_trace() for separate modes or parameters "
            "that the data leave free, and try other starts, tighter priors, or dm.Tempering."
        )
    return "Resume with sample(model, initial=result), which runs until convergence."
