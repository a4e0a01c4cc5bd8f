"""The schedule of the mode search: which starting points it uses, and when it ends."""

import contextlib
import itertools
from collections.abc import Callable, Iterator

import attrs
import numpy as np

from demetropolis.core.arrays import Array, Rng
from demetropolis.core.errors import OutOfBudget
from demetropolis.core.state import State
from demetropolis.core.target import Target
from demetropolis.optimize.basins import N_CONFIRMATIONS, ModeSearchState
from demetropolis.optimize.local_search import BasinFinder, StartPoint
from demetropolis.optimize.multistart import MultiStartOptimizer
from demetropolis.optimize.noise import estimate_noise, estimate_noise_at_mode
from demetropolis.optimize.search_evaluator import SearchEvaluator
from demetropolis.optimize.start_points import (
    SCREENING_BATCH_SIZE,
    ScreenedStarts,
    StartDistribution,
    generate_start_points,
)

# All values are empirical.
_N_FIRST_POINTS = 16
_NOISE_SEGMENT = 1e-5  # times the scale of the starting points
_PLATEAU_SCREENING_FACTOR = 50  # times `n_screened`, while every start has a sentinel value
_N_DIVERGENT_STARTS = 3  # after which the search ends, if none has found a basin
_N_CMA_ES_RESTARTS = 3
_MAX_START_FACTOR = 4  # times `n_starts`, while one mode holds all the mass
_MAX_RESUMED_STARTS = 16
_MAX_CONCURRENT = 32  # optimizations, whatever the number of workers, which must not change a run
_ARRIVAL_OPTIMISM = 2  # a factor on the expected confirmations, so that few starts are surplus
_MAX_START_MASS_EXCESS = 12  # in nats
# Allowances of evaluations per local optimization.
_CHEAP_COST, _MULTIMODAL_COST = 25, 40
_MIN_MULTIMODAL_STARTS = 10
_MAX_UNDISCOVERED_MASS = 0.01
_MAX_EXTENSION = 10  # times the multimodal limits, while the search still discovers mass


@attrs.frozen
class ModeFinder:
    """Runs or resumes one multi-start optimization.

    Attributes:
        target: Evaluates unconstrained points, and may raise `OutOfBudget`.
        draw_starts: The distribution of the starting points.
        rng: The only source of random numbers.
        n_starts: See `Scout.starts`.
        n_multimodal_starts: See `Scout.multimodal_starts`.
        n_screened: See `Scout.screened_starts`.
        max_concurrent: The number of local optimizations that run together while it is unknown
            whether they are needed. Those that the stopping rule is expected to require all do.
        find_sampled_basin: See `MultiStartOptimizer`.
    """

    target: Target
    draw_starts: StartDistribution
    rng: Rng
    n_starts: int
    n_multimodal_starts: int
    n_screened: int
    max_concurrent: int
    find_sampled_basin: BasinFinder | None = None

    def find_modes(self, chains: State) -> ModeSearchState:
        """Search from the points of `chains`, and from new starting points.

        Raises:
            OutOfBudget: The budget ended before the first basin was found.
        """
        drawn = self.target(self.draw_starts(self.rng, _N_FIRST_POINTS))
        first = State.concatenate([chains, drawn.take(np.flatnonzero(np.isfinite(drawn.x).all(1)))])
        scale = np.where(np.ptp(first.x, axis=0) > 0, first.x.std(0), 1.0)
        optimizer = self._create_optimizer(ModeSearchState((), scale, None))
        if not (starts := self._leave_plateau(optimizer, first)):
            return optimizer.state
        best = max(starts, key=lambda start: start.log_density)
        own = (start for start in starts[: len(chains)] if start is not best)
        screened_points = self.draw_starts(self.rng, self.n_screened)
        try:
            with optimizer.evaluator.prefetch_starts(screened_points):
                self._optimize_first_start(optimizer, best)
                get_start = _take_while(lambda: _lacks_first_basin(optimizer.state), own)
                optimizer.run_local_searches(get_start, 1)
                if optimizer.state.basins:
                    self._complete_search(optimizer, own, screened_points)
            if _is_gradient_search_unreliable(optimizer.state, first):
                self._restart_with_cma_es(optimizer, best)
        except OutOfBudget:
            if not optimizer.state.basins:
                raise
            optimizer.update_state(budget_exhausted=True)
        return _record_undiscovered_mass(optimizer.state)

    def resume_search(
        self, search: ModeSearchState, start: StartPoint | None, budget: float
    ) -> ModeSearchState:
        """Optimize from `start`, then from new points until the search has cost `budget` in all.

        A new significant basin calls for a complete search, whatever `budget` is.
        """
        optimizer = self._create_optimizer(search)
        max_starts = search.n_starts + _MAX_RESUMED_STARTS

        def can_afford_start() -> bool:
            now = optimizer.project_state()
            has_budget = now.n_evaluations + now.evaluations_per_start < budget
            return has_budget and now.n_starts < max_starts

        given, starts = iter([start]), self._generate_starts(optimizer)
        get_new_start = _take_while(can_afford_start, starts)
        with contextlib.suppress(OutOfBudget):
            optimizer.run_local_searches(
                lambda: next(given, None) or get_new_start(), _MAX_CONCURRENT
            )
        known = set(search.significant_basin_indices)
        if known.issuperset(optimizer.state.significant_basin_indices):
            return optimizer.state
        return self.finish_search(optimizer.state)

    def finish_search(self, search: ModeSearchState) -> ModeSearchState:
        """Continue `search` until its stopping rule holds, or the budget ends."""
        optimizer = self._create_optimizer(attrs.evolve(search, budget_exhausted=False))
        n_points = 0 if search.is_screened else self.n_screened
        points = self.draw_starts(self.rng, n_points) if n_points else np.empty((0, 0))
        try:
            self._complete_search(optimizer, iter(()), points)
        except OutOfBudget:
            optimizer.update_state(budget_exhausted=True)
        return _record_undiscovered_mass(optimizer.state)

    def _create_optimizer(self, search: ModeSearchState) -> MultiStartOptimizer:
        evaluator = SearchEvaluator(
            self.target, search.start_scale, self.rng, search.n_evaluations, search.sentinels
        )
        return MultiStartOptimizer(search, evaluator, self.rng, self.find_sampled_basin)

    def _generate_starts(self, optimizer: MultiStartOptimizer) -> Iterator[StartPoint]:
        return generate_start_points(optimizer, self.draw_starts, self.rng)

    def _leave_plateau(self, optimizer: MultiStartOptimizer, first: State) -> list[StartPoint]:
        """Return the first starts, or later ones if all of those have a sentinel value."""
        evaluator = optimizer.evaluator
        starts = first_starts = evaluator.filter_starts(first)
        if len(first_starts) > 1 and np.ptp(first.likelihood[first.log_density > -np.inf]) > 0:
            is_piecewise_constant = any(self.target.model.layout.integer)
            if is_piecewise_constant or not evaluator.sentinels:
                return starts
        while (plateau := evaluator.plateau_likelihood) is not None:
            if evaluator.n_evaluations >= _PLATEAU_SCREENING_FACTOR * self.n_screened:
                if evaluator.sentinels:  # so the plateau is the best of several levels
                    return first_starts
                optimizer.update_state(
                    objection=f"the log likelihood is {plateau:.6g} at all of "
                    f"{evaluator.n_evaluations:,} starting points, like a stand-in for -inf; "
                    "give initial= a point at which the model works"
                )
                return []
            starts = evaluator.evaluate_starts(self.draw_starts(self.rng, SCREENING_BATCH_SIZE))
        return starts

    def _optimize_first_start(self, optimizer: MultiStartOptimizer, start: StartPoint) -> None:
        """Optimize from `start` alone, so that later starts can use the noise and scales found."""
        run_coroutine, scale = optimizer.evaluator.run_coroutine, optimizer.state.start_scale
        is_continuous, noise_sd = not any(self.target.model.layout.integer), None
        if is_continuous:
            segment = _NOISE_SEGMENT * scale * self.rng.standard_normal(len(scale))
            noise_sd = run_coroutine(estimate_noise(start.point, segment, self.rng))
        optimizer.update_state(noise_sd=noise_sd)
        optimizer.run_local_searches(_take_while(lambda: True, iter([start])), 1)
        if is_continuous and noise_sd is None and optimizer.state.basins:
            # Rounded outputs add far more noise where the residuals are large.
            mode = optimizer.state.dominant_basin.whitening
            noise_sd = run_coroutine(
                estimate_noise_at_mode(mode.centre, mode.covariance_factor, self.rng)
            )
            optimizer.update_state(noise_sd=noise_sd)

    def _complete_search(
        self, optimizer: MultiStartOptimizer, own: Iterator[StartPoint], points: Array
    ) -> None:
        """Optimize from the best of `points`, from `own` and from new starts, until done."""
        screened = ScreenedStarts(optimizer, points)
        initial = optimizer.state

        def should_continue() -> bool:
            # The optimizations from screened starts are outside the rule's allowance.
            records = screened.records
            baseline = attrs.evolve(
                initial,
                n_evaluations=initial.n_evaluations + sum(each.n_evaluations for each in records),
                n_starts=initial.n_starts + len(records),
            )
            return self._needs_more_starts(optimizer, baseline)

        starts = itertools.chain(own, self._generate_starts(optimizer))
        get_new_start = _take_while(should_continue, starts)
        try:
            optimizer.run_local_searches(
                lambda: screened.get_next_start() or get_new_start(),
                max(self.max_concurrent, _MAX_CONCURRENT),
            )
        finally:
            optimizer.update_state(is_screened=not any(r.is_running for r in screened.records))

    def _needs_more_starts(self, optimizer: MultiStartOptimizer, initial: ModeSearchState) -> bool:
        """The stopping rule. Its allowance of evaluations counts from the state `initial`.

        From `max_concurrent` running optimizations on, it applies to their expected outcome.
        """
        n_running = optimizer.n_running if optimizer.n_running >= self.max_concurrent else 0
        search = optimizer.project_state() if n_running else optimizer.state
        spent, n_starts = search.n_evaluations - initial.n_evaluations, search.n_starts
        is_contested = len(search.major_basins) > 1 or _is_best_unconfirmed(search, n_running)
        if is_contested or search.has_undiscovered_basins:
            allowance = max(
                _MULTIMODAL_COST * self.n_multimodal_starts,
                _MIN_MULTIMODAL_STARTS * initial.evaluations_per_start,
            ) * (2 if is_contested and search.has_undiscovered_basins else 1)
            used = max(n_starts / self.n_multimodal_starts, spent / allowance)
            is_discovering = search.recently_discovered_mass > _MAX_UNDISCOVERED_MASS
            return used < (
                _MAX_EXTENSION if is_discovering and not search.is_mostly_singletons else 1
            )
        # An optimization that has ended in no basin is replaced. A basin that only one has reached
        # suggests others that none has (Good and Turing's estimate).
        n_lost = sum(not r.is_running and r.basin_index is None for r in optimizer.records)
        n_singletons = search.n_singleton_basins if len(search.basins) > 1 else 0
        required = self.n_starts * (min(len(search.basins), 2) + n_singletons / 2) + n_lost
        # The selected starts are no random sample, so they come on top.
        required += min(
            sum(record.start.is_selected for record in optimizer.records), self.n_starts / 2
        )
        required = min(required, _MAX_START_FACTOR * self.n_starts)
        return n_starts < required or spent < _CHEAP_COST * self.n_starts

    def _restart_with_cma_es(self, optimizer: MultiStartOptimizer, best: StartPoint) -> None:
        """Search for the broad modes, and drop the small optima that lie on them."""
        optimizer.disable_gradients()
        starts = itertools.chain([best], self._generate_starts(optimizer))
        max_starts = optimizer.state.n_starts + _N_CMA_ES_RESTARTS
        get_start = _take_while(lambda: optimizer.state.n_starts < max_starts, starts)
        optimizer.run_local_searches(get_start, 1)
        scale = optimizer.state.start_scale
        broad = [basin for basin in optimizer.state.basins if not basin.is_smooth]
        kept = [
            basin
            for basin in optimizer.state.basins
            if not basin.is_smooth
            or not any(
                each.contains_point(basin.whitening.centre, basin.log_density, scale)
                for each in broad
            )
        ]
        optimizer.update_state(basins=tuple(kept))


def _take_while(
    should_continue: Callable[[], bool], starts: Iterator[StartPoint]
) -> Callable[[], StartPoint | None]:
    """Return a function that gives the next of `starts` whenever `should_continue` holds."""
    return lambda: next(starts, None) if should_continue() else None


def _lacks_first_basin(search: ModeSearchState) -> bool:
    return not search.basins and search.n_starts < _N_DIVERGENT_STARTS


def _is_best_unconfirmed(search: ModeSearchState, n_running: int) -> bool:
    """Return True if so few starts reach the best of several basins that a better may exist."""
    if len(search.basins) < 2:
        return False
    n_arrivals = search.dominant_basin.mode.n_starts
    rate = _ARRIVAL_OPTIMISM * (n_arrivals + 1) / (search.n_starts - n_running + 1)
    return n_arrivals + rate * n_running < N_CONFIRMATIONS


def _is_gradient_search_unreliable(search: ModeSearchState, starts: State) -> bool:
    """Return True if gradients have led to noise or to spikes, and not to the mass."""
    if search.noise_sd is None or not search.basins:
        return False
    if search.is_mostly_singletons:
        return True
    # The starts are an importance sample, which seldom overstates the mass by much.
    z = (starts.x - starts.x.mean(0)) / search.start_scale
    log_mass = np.max(starts.log_density + np.vecdot(z, z) / 2) + np.log(search.start_scale).sum()
    return bool(log_mass > search.dominant_basin.log_mass + _MAX_START_MASS_EXCESS)


def _record_undiscovered_mass(search: ModeSearchState) -> ModeSearchState:
    """Return `search` with an objection if it ended while it still found modes of real mass."""
    mass, objection = search.recently_discovered_mass, None
    is_multimodal = len(search.major_basins) > N_CONFIRMATIONS
    if is_multimodal and mass > _MAX_UNDISCOVERED_MASS and not search.budget_exhausted:
        objection = (
            f"the mode search reached its limit after {search.n_starts:,} local optimizations, "
            f"whose later half still discovered {mass:.0%} of the mass; raise "
            "Scout(multimodal_starts=...)"
        )
    return attrs.evolve(search, objection=objection)
