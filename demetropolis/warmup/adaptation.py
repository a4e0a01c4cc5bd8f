"""The stage that refits the sampler in windows, until one is efficient enough to be the sample."""

import math
from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np

from demetropolis.core.stage import AuditedSample, Population, Warmup, WarmupStage
from demetropolis.core.validation import validate_instance, validate_range
from demetropolis.warmup import window_diagnostics
from demetropolis.warmup.audit.auditor import AuditState, audit_sample, describe_incomplete_search
from demetropolis.warmup.audit.repair import extend_density, mix_in_missing_points, relocate_chains
from demetropolis.warmup.divergence import check_divergence
from demetropolis.warmup.mode_search import Scout
from demetropolis.warmup.proposal_tuning import NO_BASIN, ProposalTuning, apply_tuning, get_tuning
from demetropolis.warmup.retuning import compute_next_tuning
from demetropolis.warmup.window import (
    EvaluatedPoints,
    MoveCounters,
    WindowHistory,
    to_unconstrained,
)

UNCHECKED, ACCEPTED, REFIT = "unchecked", "accepted", "refit"

# The schedule of windows. All values in this module are empirical.
_MIN_GENERATIONS = 16
_BASE_WINDOW_POINTS, _WINDOW_POINTS_PER_DIMENSION = 160, 20
_CHECK_GROWTH = 1.25
_DISCARDED_FRACTION = 1 / 3  # of the history at each refit, which the poorest kernels made
_WINDOW_FRACTION = 0.75  # the next window's length, relative to the kept history
_MAX_SHORT_WINDOWS = 80
_MAX_TRUNCATED_TAIL_WINDOWS = 24

# When a refit is expected to save evaluations.
_MIN_EVALUATIONS_PER_ESS = 1.8  # no refit does much better
_MIN_EFFICIENCY_GAIN = 1.3  # over the last two windows, below which refits have stalled
_COST_RATIO, _STALLED_COST_RATIO = 0.8, 1.6  # of the remaining cost to the cost so far
_ACCEPTED_HYSTERESIS = 1.3
# A refit discards the emulators. It seldom does better, and one slow stretch is no reason for it.
_MIN_EMULATED_EFFICIENCY, _MIN_EMULATED_GOALS = 0.04, 6

_SEARCH_FRACTION = 0.06  # of the windows' evaluations, for resuming the search
_MAX_UNSAMPLED_MASS = 0.01
_MIN_DISTINCT_DONORS_PER_DIMENSION = 3
_MIN_REPORTED_GENERATIONS = 12


@attrs.frozen(eq=False)
class WindowState:
    """State of the windowed adaptation. Lengths are in generations.

    Attributes:
        tuning: The current window's, with the latest state of the search.
        history: The points of the recent windows.
        counters: The performance of the moves in this window.
        min_length: The length before which the window is not refitted.
        next_check: The length at which it is next checked.
        n_search_evaluations: What the mode search had cost before the first window.
        provisional: Whether a window can be the sample before it has been checked.
        length: The window's length so far.
        n_previous_generations: The length of all windows before it.
        ess_per_evaluation: The efficiency of each of those.
        status: `UNCHECKED`, `ACCEPTED` or `REFIT`.
        has_truncated_tail: Whether the last check found one.
        audit: The outcome of the last audit of this window.
    """

    tuning: ProposalTuning
    history: WindowHistory
    counters: MoveCounters
    min_length: int
    next_check: int
    n_search_evaluations: int
    provisional: bool
    length: int = 0
    n_previous_generations: int = 0
    ess_per_evaluation: tuple[float, ...] = ()
    status: str = UNCHECKED
    has_truncated_tail: bool = False
    audit: AuditState = attrs.field(factory=AuditState)


@attrs.frozen
class Rounds(WarmupStage):
    """Windowed adaptation of the fitted density, the scheme's weights and the archive.

    The kernel is fixed within a window. So a window that will reach `goal` for about the
    evaluations spent so far becomes the sample. Warm-up reopens if it proves slower, or if the
    audit finds mass that its draws lack.

    Args:
        goal: The effective sample size that the run is expected to need.
        scout: Resumes the mode search with 6% of the evaluations, first from proposals of high
            importance weight. It acts only after a `Scout` among the stages.
    """

    goal: float = attrs.field(default=1000, validator=validate_range(0, closed=False))
    scout: Scout | None = attrs.field(
        default=Scout(), validator=validate_instance(Scout, optional=True)
    )

    def start(self, population: Population, warmup: Warmup) -> tuple[Population, WindowState]:
        tuning = attrs.evolve(get_tuning(population), is_adaptive=True)
        length = _compute_min_length(population)
        window = WindowState(
            tuning,
            WindowHistory(),
            MoveCounters.create_empty(warmup.sampler, population),
            min_length=length,
            next_check=length,
            n_search_evaluations=tuning.search.n_evaluations if tuning.search else 0,
            provisional=warmup.provisional,
        )
        return apply_tuning(population, warmup.sampler, tuning, None), window

    def review(self, window: WindowState, population: Population, warmup: Warmup) -> WindowState:
        length, history = window.length + 1, window.history
        if length % history.stride == 0:
            proposed = to_unconstrained(warmup.transitions[-1][1].candidate, warmup)
            history = history.append_generation(population.state, proposed)
        counters = window.counters.count_generation(warmup)
        window = attrs.evolve(
            window,
            length=length,
            history=history,
            counters=counters,
            provisional=warmup.provisional,
        )
        if length < window.next_check:
            return window
        next_check = math.ceil(_CHECK_GROWTH * length)
        window = attrs.evolve(window, history=history.limit_size(), next_check=next_check)
        return window if window.status == REFIT else self._check_window(window, warmup)

    def update(
        self, window: WindowState, population: Population, warmup: Warmup
    ) -> tuple[Population, WindowState]:
        window = self.review(window, population, warmup)
        if window.audit.needs_repair:
            population = relocate_chains(population, window.audit, warmup)
        elif window.status != REFIT or (
            window.length < window.min_length and not window.tuning.new_basin_indices
        ):
            return population, window
        window = self._start_next_window(window, population, warmup)
        donors = window.history.get_points()[0].flatten().points
        # An archive of a few distinct points would confine the chains to their plane.
        spans = len(np.unique(donors[:, 0])) > _MIN_DISTINCT_DONORS_PER_DIMENSION * donors.shape[1]
        population = apply_tuning(
            population, warmup.sampler, window.tuning, donors if spans else None
        )
        return population, window

    def audit(
        self, window: WindowState, sample: AuditedSample, population: Population, warmup: Warmup
    ) -> WindowState:
        return self._audit_window(window, sample, warmup)

    def ready(self, window: WindowState) -> bool:
        if window.provisional:
            return window.status != REFIT
        # A sample that cannot be reopened needs a kernel that has passed an audit.
        return window.status == ACCEPTED and window.audit.n_generations > 0

    def count_stable_generations(self, window: WindowState) -> float:
        if window.tuning.emulated is not None and window.status != REFIT:
            return math.inf
        next_check = 0 if window.status == REFIT else window.next_check
        return max(next_check, window.min_length) - window.length

    def objection(self, window: WindowState) -> str | None:
        tuning = window.tuning
        if window.audit.objection is not None:
            return window.audit.objection
        if tuning.search is not None:
            mass = np.exp(tuning.search.log_mass_fractions[tuning.new_basin_indices]).sum()
            if mass > _MAX_UNSAMPLED_MASS:
                return f"the chains have yet to sample a mode with about {mass:.0%} of the mass"
            if (objection := describe_incomplete_search(tuning.search)) is not None:
                return objection
        if window.has_truncated_tail:
            return "the chains do not enter a narrow region of high density, such as a funnel"
        return None

    def report(self, window: WindowState) -> Mapping[str, Any]:
        tuning, history = window.tuning, window.history
        report: dict[str, Any] = {"rounds": len(window.ess_per_evaluation) + 1}
        if tuning.search is not None:
            weights = np.exp(tuning.search.log_mass_fractions)
            has_draws = len(history) > history.window_start + _MIN_REPORTED_GENERATIONS
            if tuning.density is not None and tuning.basin_indices and has_draws:
                draws = history.get_points(history.window_start)[0].flatten()
                labels = tuning.density.modes_of(draws.points)
                indices = np.array(tuning.basin_indices)[labels]
                weights = np.bincount(indices[indices != NO_BASIN], None, len(weights)) / len(
                    labels
                )
            report["modes"] = tuning.search.list_modes(weights)
        return report

    def _start_next_window(
        self, window: WindowState, population: Population, warmup: Warmup
    ) -> WindowState:
        """Refit the tuning, and reset the counters."""
        old, audit = window.history, window.audit
        tuning = attrs.evolve(window.tuning, emulated=None)
        n_discarded = int(len(old) * _DISCARDED_FRACTION)
        # Chains that are not yet stationary need many short windows, not a few long ones.
        if len(window.ess_per_evaluation) < _MAX_SHORT_WINDOWS and (
            window_diagnostics.is_nonstationary(
                window.tuning.density, old.get_points(old.window_start)[0]
            )
        ):
            n_discarded = max(n_discarded, old.window_start)
        if audit.needs_repair:
            tuning = extend_density(tuning, audit)
            old = old.replace_visited(lambda rows: mix_in_missing_points(rows, audit, warmup.rng))
        history = old.start_window(n_discarded)
        tuning = compute_next_tuning(
            tuning,
            history.get_points()[0],
            old.get_points()[1].flatten(),
            window.counters,
            window.ess_per_evaluation[-1],
            warmup,
        )
        min_length = int(len(history) * history.stride * _WINDOW_FRACTION)
        min_length = max(_compute_min_length(population), min_length)
        # However long the window is planned to be, check it before it can have reached the goal.
        first_check = max(
            math.ceil(self.goal / len(population.state)), _MIN_GENERATIONS * history.stride
        )
        return attrs.evolve(
            window,
            tuning=tuning,
            history=history,
            counters=MoveCounters.create_empty(warmup.sampler, population),
            min_length=min_length,
            next_check=min(min_length, first_check),
            length=0,
            n_previous_generations=window.n_previous_generations + window.length,
            status=UNCHECKED,
            has_truncated_tail=False,
            audit=audit.reset_for_new_sample(),
        )

    def _check_window(self, window: WindowState, warmup: Warmup) -> WindowState:
        """Decide whether the window can be the sample, or must be refitted."""
        visited, proposed = window.history.get_points(window.history.window_start)
        check_divergence(visited.flatten().points, warmup)
        n_chains = visited.points.shape[1]
        n_evaluations = (window.n_previous_generations + window.length) * n_chains
        ess = window_diagnostics.estimate_window_ess(visited.points, self.goal)
        efficiency = ess / (window.length * n_chains)
        if window.tuning.emulated is None:
            window = self._resume_search(window, visited, proposed, n_evaluations, warmup)
            is_slow = _needs_refit_anyway(window, warmup) or self._is_refit_cheaper(
                window, ess, efficiency, n_evaluations
            )
            has_truncated_tail = _has_truncated_tail(window, visited, warmup)
        else:
            is_long = n_evaluations >= _MIN_EMULATED_GOALS * self.goal
            is_slow = is_long and efficiency < _MIN_EMULATED_EFFICIENCY
            has_truncated_tail = False
        if (
            window.tuning.new_basin_indices
            or has_truncated_tail
            or (is_slow and window.length >= window.min_length)
        ):
            window = attrs.evolve(
                window,
                status=REFIT,
                has_truncated_tail=has_truncated_tail,
                ess_per_evaluation=(*window.ess_per_evaluation, efficiency),
            )
        elif is_slow:
            window = attrs.evolve(window, next_check=min(window.next_check, window.min_length))
        else:
            window = attrs.evolve(window, status=ACCEPTED)
        if window.provisional:
            return window
        # The driver audits the sample, but by then it is too late for a repair.
        is_final = window.status == ACCEPTED and window.counters.n_proposed.sum() >= self.goal
        points, log_density = visited.points.swapaxes(0, 1), visited.log_density.T
        sample = AuditedSample(points, log_density, window.length, bool(is_final))
        return self._audit_window(window, sample, warmup)

    def _audit_window(
        self, window: WindowState, sample: AuditedSample, warmup: Warmup
    ) -> WindowState:
        """Audit `sample`, and mark the window for a refit if it lacks mass."""
        scout = self.scout
        finder = None if scout is None else scout.create_finder(len(sample.points), warmup)
        proposed = window.history.get_points()[1].flatten() if len(window.history) else None
        audit, tuning = audit_sample(window.audit, window.tuning, sample, proposed, finder, warmup)
        window = attrs.evolve(window, audit=audit, tuning=tuning)
        if window.status == REFIT or not (audit.needs_repair or _has_new_major_basin(tuning)):
            return window
        ess = window_diagnostics.estimate_window_ess(sample.points.swapaxes(0, 1), self.goal)
        efficiency = ess / (max(window.length, 1) * len(sample.points))
        return attrs.evolve(
            window, status=REFIT, ess_per_evaluation=(*window.ess_per_evaluation, efficiency)
        )

    def _is_refit_cheaper(
        self, window: WindowState, ess: float, efficiency: float, n_evaluations: int
    ) -> bool:
        """Return True if finishing this window would cost about more than all windows so far."""
        last_two = window.ess_per_evaluation[-2:]
        # Once refits have stopped helping, another is unlikely to repay the draws that it discards.
        has_stalled = len(last_two) == 2 and efficiency < _MIN_EFFICIENCY_GAIN * max(last_two)
        cost_ratio = _STALLED_COST_RATIO if has_stalled else _COST_RATIO
        cost_ratio *= _ACCEPTED_HYSTERESIS if window.status == ACCEPTED else 1.0
        remaining_cost = (self.goal - ess) / efficiency
        return remaining_cost > max(
            _MIN_EVALUATIONS_PER_ESS * self.goal, cost_ratio * n_evaluations
        )

    def _resume_search(
        self,
        window: WindowState,
        visited: EvaluatedPoints,
        proposed: EvaluatedPoints,
        n_evaluations: int,
        warmup: Warmup,
    ) -> WindowState:
        tuning, search = window.tuning, window.tuning.search
        if self.scout is None or search is None or tuning.density is None:
            return window
        if search.budget_exhausted or not search.basins:  # the audit completes the search
            return window
        start = window_diagnostics.find_high_weight_proposal(tuning.density, visited, proposed)
        budget = window.n_search_evaluations + int(_SEARCH_FRACTION * n_evaluations)
        find_basin = window_diagnostics.build_basin_finder(tuning, visited)
        finder = self.scout.create_finder(visited.points.shape[1], warmup, find_basin)
        search = finder.resume_search(
            search, start if search.n_evaluations < budget else None, budget
        )
        return attrs.evolve(window, tuning=attrs.evolve(tuning, search=search))


def _has_new_major_basin(tuning: ProposalTuning) -> bool:
    return tuning.search is not None and any(
        tuning.search.basins[index] in tuning.search.major_basins
        for index in tuning.new_basin_indices
    )


def _needs_refit_anyway(window: WindowState, warmup: Warmup) -> bool:
    """Return True in a warm-up of fixed length, or if the first guess would become final."""
    return warmup.length is not None or not (window.provisional or window.ess_per_evaluation)


def _has_truncated_tail(window: WindowState, visited: EvaluatedPoints, warmup: Warmup) -> bool:
    tuning = window.tuning
    return (
        tuning.density is not None
        and len(tuning.basin_indices) <= 1
        and len(window.ess_per_evaluation) < _MAX_TRUNCATED_TAIL_WINDOWS
        and window_diagnostics.detect_truncated_tail(tuning.density, visited, warmup.rng)
    )


def _compute_min_length(population: Population) -> int:
    """Return the number of generations that a first fit needs."""
    n_chains, d = population.state.x.shape
    n_points = _BASE_WINDOW_POINTS + _WINDOW_POINTS_PER_DIMENSION * d
    return max(_MIN_GENERATIONS, math.ceil(n_points / n_chains))
