"""`RunStatus`: the record that the progress bar, the log and `demetropolis summary` show."""

import enum
import math
from typing import Any

import attrs
import numpy as np

from demetropolis import diagnostics
from demetropolis.runtime.state import Snapshot
from demetropolis.stopping.monitor import get_latest_failed_check
from demetropolis.stopping.series import Series

# These values are empirical. They bound the cost of the ESS, which is only shown.
_MIN_ESS_DRAWS = 20  # per chain
_N_THINNED_DRAWS = 5000
_N_ESS_QUANTITIES = 3  # those that mix worst

STATUS_REPORT = "status"  # the key of `RunStatus.get_timings()` in a checkpoint's reports
_TIME_UNITS = (("d", 86_400), ("h", 3600), ("min", 60))


class PhaseName(enum.StrEnum):
    """What a run is doing. The search includes the evaluation of the starting points."""

    SEARCH = "search"
    WARMUP = "warm-up"
    SAMPLING = "sampling"
    AUDIT = "audit"


@attrs.frozen(kw_only=True)
class RunStatus:
    """A run at one moment. A value that is not known is None.

    Attributes:
        phase: The value of a `PhaseName`.
        n_evaluations: The number of evaluations, including those of the step in progress.
        n_failures: How many of them failed.
        failure_cause: The cause of the first failure, while no evaluation has been finite.
        best_log_density: The highest log density of any evaluation, in the user's units.
        ess: An estimate of the smallest bulk or tail ESS of the sample.
        acceptance_rate: The fraction of this phase's proposals that were accepted.
        unmet_criterion: Why the last check of the stopping rule failed.
        stop_reason: Why the run has ended.
        elapsed_seconds: The time since this call of `sample` began.
        utilization: The fraction of the workers that were busy, on average over the last minute.
        fraction_done: The estimated fraction of this phase, or of a budget, that has been run.
        remaining_seconds: The estimated time to the end of the run.
        is_lower_bound: Whether `remaining_seconds` omits a search or warm-up of unknown length.
    """

    phase: str
    n_evaluations: int
    n_failures: int = 0
    failure_cause: str | None = None
    best_log_density: float | None = None
    ess: float | None = None
    acceptance_rate: float | None = None
    unmet_criterion: str | None = None
    stop_reason: str | None = None
    elapsed_seconds: float | None = None
    utilization: float | None = None
    fraction_done: float | None = None
    remaining_seconds: float | None = None
    is_lower_bound: bool = False

    def get_timings(self) -> dict[str, Any]:
        """Return the fields that only the running process can measure, for a checkpoint."""
        names = "elapsed_seconds", "utilization", "remaining_seconds", "is_lower_bound"
        timings = {name: getattr(self, name) for name in names}
        return timings | {"phase": self.phase} if self.phase == PhaseName.AUDIT else timings

    def list_details(self, is_brief: bool = False) -> list[str]:
        """Return the known values as text, most important first. `is_brief` shortens the labels."""
        details = [f"{self.n_evaluations:,} evaluation{'' if self.n_evaluations == 1 else 's'}"]
        if self.n_failures:
            details[0] += f" ({self.n_failures:,} failed)"
        if self.best_log_density is not None:
            label = "best" if is_brief else "best log density"
            digits = ",.1f" if abs(self.best_log_density) < 1e9 else ".3g"
            details.append(f"{label} {self.best_log_density:{digits}}")
        if self.ess is not None:
            details.append(f"ESS {self.ess:,.0f}")
        if self.remaining_seconds is not None:
            duration = format_duration(self.remaining_seconds)
            brief, full = (">", "at least ") if self.is_lower_bound else ("~", "about ")
            details.append(f"{brief if is_brief else full}{duration} left")
        if self.utilization is not None:
            details.append(f"{'' if is_brief else 'workers '}{self.utilization:.0%} busy")
        if self.acceptance_rate is not None:
            details.append(f"{self.acceptance_rate:.0%} accepted")
        return details

    def format_line(self) -> str:
        """Return the status as one line of a log."""
        heading = "ended" if self.stop_reason else self.phase
        if self.elapsed_seconds is not None:
            heading += f" after {format_duration(self.elapsed_seconds)}"
        reason = self.stop_reason or self.unmet_criterion
        if not reason and self.failure_cause:
            reason = f"the first failure was {' '.join(self.failure_cause.split())}"
        return f"{heading}: {', '.join(self.list_details())}{f'; {reason}' if reason else ''}"


def build_status(snapshot: Snapshot, ess: float | None) -> RunStatus:
    """Return the part of the status that `snapshot` determines, with `ess` from `estimate_ess`."""
    state, phase = snapshot.state, snapshot.state.phase
    phase_name = PhaseName.WARMUP if phase.warming_up else PhaseName.SAMPLING
    best_states = [best for best in (state.best, state.journal_best) if best is not None]
    n_proposals = sum(state.uses) * snapshot.rows.x.shape[1]
    failed_check = get_latest_failed_check(state.checks)
    return RunStatus(
        phase=(phase_name if phase.started else PhaseName.SEARCH).value,
        n_evaluations=state.n_total_evaluations,
        n_failures=state.totals.failures.count,
        failure_cause=None if best_states else state.totals.failures.cause,
        best_log_density=max((b.natural.log_density.item() for b in best_states), default=None),
        ess=ess,
        acceptance_rate=sum(state.accepted) / n_proposals if n_proposals else None,
        unmet_criterion=None if failed_check is None or phase.verdict else failed_check.reason,
        stop_reason=None if phase.verdict is None else phase.verdict.reason,
    )


def estimate_ess(snapshot: Snapshot) -> float | None:
    """Return the smallest bulk or tail ESS of the sample; None in warm-up, or for too few draws."""
    state = snapshot.state
    if state.phase.warming_up or state.n_rows - state.phase.first_row < _MIN_ESS_DRAWS:
        return None
    draws = snapshot.rows.slice_rows(state.phase.first_row, state.n_rows).x.swapaxes(0, 1)
    series = Series.of_draws(draws, snapshot.layout).thinned(_N_THINNED_DRAWS, _MIN_ESS_DRAWS)
    values = series.columns(series.worst_first()[:_N_ESS_QUANTITIES]).values
    sizes = np.concatenate(
        [
            diagnostics.ess_bulk(values, stride=series.stride),
            diagnostics.ess_tail(values, stride=series.stride),
        ],
        axis=None,
    )
    return min(filter(math.isfinite, sizes.tolist()), default=None)


def format_duration(seconds: float) -> str:
    """Return `seconds` in the largest unit of which it has at least two, as in "2.5 h"."""
    for unit, unit_seconds in _TIME_UNITS:
        if (count := seconds / unit_seconds) >= 2:
            return f"{count:,.{1 if count < 10 else 0}f} {unit}"
    return f"{seconds:.0f} s"
