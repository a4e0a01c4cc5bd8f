"""Estimates how much of a run remains, from its stopping rules and its rate so far."""

from typing import NamedTuple

import attrs

from demetropolis.core.criterion import AllOf, Combination, StoppingCriterion, Verdict
from demetropolis.runtime.config import RunConfig
from demetropolis.runtime.status import RunStatus
from demetropolis.runtime.view import RunView
from demetropolis.stopping.monitor import get_latest_failed_check
from demetropolis.stopping.statistical import StatisticalRule

_MAX_UNFINISHED_FRACTION = 0.99  # a statistical rule has not passed until it says so


class _Position(NamedTuple):
    """How far a run was at `seconds`."""

    seconds: float
    n_evaluations: int
    iteration: int
    budget_fraction: float


class Forecaster:
    """Extrapolates the rate of the current phase to the end of the run.

    Args:
        config: The settings of the run.
    """

    def __init__(self, config: RunConfig):
        self._config = config
        self._phase_key: tuple[bool, bool, int] | None = None
        self._phase_start = _Position(0.0, 0, 0, 0.0)
        self._last_check: Verdict | None = None
        self._last_check_iteration = 0

    def add_forecast(self, status: RunStatus, run: RunView, seconds: float) -> RunStatus:
        """Return `status` with `fraction_done` and `remaining_seconds`, for `run` at `seconds`."""
        if status.stop_reason is not None:
            return attrs.evolve(status, fraction_done=1.0)
        phase, run = run.state.phase, run.with_evaluation_count(status.n_evaluations)
        now = _Position(seconds, run.n_evaluations, run.iteration, self._config.until.spent(run))
        if (phase_key := (phase.started, phase.warming_up, phase.first_row)) != self._phase_key:
            self._phase_key, self._phase_start = phase_key, now
        change = _Position._make(a - b for a, b in zip(now, self._phase_start, strict=True))
        length = self._estimate_phase_length(run, status.ess) if phase.started else None

        # Each way for the run to end: what remains, its change so far, and whether it is a bound.
        endings = [(1 - now.budget_fraction, change.budget_fraction, False)]
        if run.warming_up:
            n_generations = max((length or 0) - run.iteration, 0)
            if n_evaluations := self._count_min_sampling_evaluations():
                n_evaluations += n_generations * self._config.n_chains
                endings.append((n_evaluations, change.n_evaluations, True))
        elif length is not None:
            endings.append((length - run.iteration, change.iteration, False))
        remaining_seconds, is_lower_bound = min(
            (
                (max(remaining, 0) / progress * change.seconds, is_bound)
                for remaining, progress, is_bound in endings
                if progress > 0
            ),
            default=(None, False),
        )
        fractions = [now.budget_fraction] if now.budget_fraction else []
        if length:
            fractions.append(run.iteration / length)
        return attrs.evolve(
            status,
            fraction_done=min(max(fractions), 1.0) if fractions else None,
            remaining_seconds=remaining_seconds,
            is_lower_bound=is_lower_bound,
        )

    def _estimate_phase_length(self, run: RunView, ess: float | None) -> float | None:
        """Return the iteration at which the current phase is expected to end, if it is known."""
        rule = self._config.warmup if run.warming_up else self._config.until
        if rule is None:
            return None
        if (check := get_latest_failed_check(run.state.checks)) is not self._last_check:
            self._last_check, self._last_check_iteration = check, run.iteration
        lengths = [] if rule.max_iterations is None else [float(rule.max_iterations)]
        if check is not None and check.progress:
            required_ess = _get_required_ess(rule)
            lengths.append(
                max(
                    self._last_check_iteration / check.progress,
                    run.iteration * required_ess / ess if ess else required_ess / len(run.draws),
                    run.iteration / _MAX_UNFINISHED_FRACTION,
                )
            )
        return min(lengths, default=None)

    def _count_min_sampling_evaluations(self) -> float:
        """Return the cost of the sample if each evaluation gave an effective draw; 0 if unknown."""
        config = self._config
        costs = [
            _get_required_ess(config.until),
            (config.until.max_iterations or 0) * config.n_chains * config.thin,
        ]
        return min((cost for cost in costs if cost), default=0)


def _get_required_ess(rule: StoppingCriterion) -> float:
    """Return the effective draws that the statistical members of `rule` need; 0 if it has none."""
    if isinstance(rule, Combination):
        counts = [_get_required_ess(member) for member in rule.members]
        return (max if isinstance(rule, AllOf) else min)(filter(None, counts), default=0)
    return rule.effective_draws if isinstance(rule, StatisticalRule) else 0
