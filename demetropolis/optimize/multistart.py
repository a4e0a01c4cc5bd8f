"""Runs local optimizations from several starting points, and groups their ends into basins."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import numpy as np

from demetropolis.core.arrays import Array, Rng
from demetropolis.density.bijectors import Affine
from demetropolis.density.safe_fit import attempt_fit
from demetropolis.optimize.basins import Basin, Mode, ModeSearchState
from demetropolis.optimize.bfgs import maximize_bfgs
from demetropolis.optimize.cma_es import maximize_cma_es
from demetropolis.optimize.hill_valley import find_connected_basin, has_valley
from demetropolis.optimize.integers import widen_to_cells
from demetropolis.optimize.laplace import estimate_axis_scales, fit_laplace
from demetropolis.optimize.local_search import (
    BasinFinder,
    LocalSearchRecord,
    OptimizerState,
    SearchCoroutine,
    StartPoint,
)
from demetropolis.optimize.noise import (
    compute_gradient_step,
    compute_hessian_step,
    estimate_noise_at_mode,
)
from demetropolis.optimize.search_evaluator import SearchEvaluator

# All values are empirical.
_MAX_STORED_ITERATES = 500
_MAX_ITERATE_DROP = 4.5  # optimizers follow ridges, so a lower iterate is far out in a tail
_MAX_LAPLACE_ATTEMPTS = 3
# The widest basins, relative to the starting points. CMA-ES diverges more slowly than BFGS.
_MAX_SMOOTH_SCALE, _MAX_ROUGH_SCALE = 1e40, 1e15
_POPULATION_SCALE = 0.5  # of the starting points' scale
_SELECTED_POPULATION_SCALE = 0.05  # the same at most, for a start that was selected
_NOISE_UNDERESTIMATE = 3  # a factor that calls for larger finite-difference steps
_NEGLIGIBLE_NOISE_SD = 1e-5
_POPULATION_DISTANCE_FRACTION = 0.25  # of the distance to the dominant basin


class MultiStartOptimizer:
    """Extends a `ModeSearchState`, which it replaces as each local optimization ends.

    Args:
        state: The search so far.
        evaluator: Evaluates and counts its points.
        rng: The only source of random numbers.
        find_sampled_basin: Recognizes points that chains already sample, which may be far from the
            center of their basin.

    Attributes:
        records: The local optimizations that this object has started, in order.
        n_running: How many of them have yet to end.
    """

    def __init__(
        self,
        state: ModeSearchState,
        evaluator: SearchEvaluator,
        rng: Rng,
        find_sampled_basin: BasinFinder | None = None,
    ):
        self._find_sampled_basin = find_sampled_basin
        self._state, self.evaluator, self._rng = state, evaluator, rng
        self._model = evaluator.target.model
        self.records: list[LocalSearchRecord] = []
        self.n_running = 0
        self._pending_hessians: list[OptimizerState] = []
        iterates = state.high_density_iterates
        self._iterates: list[Array] = [] if iterates is None else list(iterates)

    @property
    def state(self) -> ModeSearchState:
        """The state of the search so far."""
        evaluator = self.evaluator
        return attrs.evolve(
            self._state, n_evaluations=evaluator.n_evaluations, sentinels=evaluator.sentinels
        )

    def update_state(self, **changes: Any) -> None:
        """Replace fields of the state."""
        self._state = attrs.evolve(self._state, **changes)

    def project_state(self) -> ModeSearchState:
        """Return the state with the expected cost of the running optimizations added."""
        state, costs = self.state, [r.n_evaluations for r in self.records if not r.is_running]
        cost = sum(costs) / len(costs) if costs else state.evaluations_per_start
        return attrs.evolve(state, n_evaluations=state.n_evaluations + int(self.n_running * cost))

    def run_local_searches(
        self, get_next_start: Callable[[], StartPoint | None], max_concurrent: int
    ) -> None:
        """Optimize from what `get_next_start` returns, until it gives None while nothing runs.

        It is called after each batch, as long as fewer than `max_concurrent` are running.
        """

        def create_searches() -> Iterator[SearchCoroutine[None] | None]:
            while True:
                start = get_next_start()
                yield start and self._track_local_search(start)

        try:
            self.evaluator.run_coroutines(create_searches(), max_concurrent)
        finally:  # those that the budget has interrupted do not count
            self.update_state(n_starts=self._state.n_starts - self.n_running)
            self.n_running = 0
        if self._iterates and self._state.basins:
            iterates = np.array(self._iterates)
            threshold = self._state.dominant_basin.log_density - _MAX_ITERATE_DROP
            iterates = iterates[iterates[:, -1] > threshold]
            iterates = iterates[:: 1 + len(iterates) // _MAX_STORED_ITERATES]
            self.update_state(high_density_iterates=iterates)

    def disable_gradients(self) -> None:
        """Leave all further local optimizations to CMA-ES."""
        self.update_state(noise_sd=None)

    def _find_basin_index(self, point: Array, log_density: float) -> int | None:
        self._iterates.append(np.append(point, log_density))
        return self._look_up_basin(point, log_density)

    def _look_up_basin(self, point: Array, log_density: float) -> int | None:
        uses_gradients = self._state.noise_sd is not None
        for index, basin in enumerate(self._state.basins):
            # CMA-ES searches for the broad mode on which small smooth optima may lie.
            if (uses_gradients or not basin.is_smooth) and basin.contains_point(
                point, log_density, self._state.start_scale
            ):
                return index
        find_sampled_basin = self._find_sampled_basin
        return None if find_sampled_basin is None else find_sampled_basin(point, log_density)

    def _create_start(self, start: StartPoint, for_cma_es: bool) -> OptimizerState:
        """Start from the dominant basin's covariance: other modes tend to share its scales."""
        state = self._state
        dominant = state.dominant_basin if state.basins else None
        if dominant is None or (for_cma_es and dominant.is_smooth and state.noise_sd is None):
            factor = np.diag(state.start_scale * (_POPULATION_SCALE if for_cma_es else 1.0))
        elif for_cma_es:
            distance = np.sqrt(np.mean(dominant.whitening.forward(start.point)[0] ** 2))
            factor = dominant.whitening.covariance_factor * max(
                _POPULATION_DISTANCE_FRACTION * distance, 1.0
            )
        else:
            factor = dominant.whitening.covariance_factor
        if for_cma_es and start.is_selected:
            # A wide population ends in the widest basin, wherever it starts.
            scale = np.sqrt(np.mean(np.sum(factor**2, axis=1) / state.start_scale**2))
            factor = factor * min(_SELECTED_POPULATION_SCALE / scale, 1.0)
        return OptimizerState(start.point, start.log_density, factor)

    def _track_local_search(self, start: StartPoint) -> SearchCoroutine[None]:
        self.records.append(record := LocalSearchRecord(start))
        self.n_running += 1
        self.update_state(n_starts=self._state.n_starts + 1)
        search = self._run_local_search(start)
        try:
            points = next(search)
            while True:
                record.n_evaluations += len(points)
                points = search.send((yield points))
        except StopIteration as stop:
            record.is_running, record.basin_index = False, stop.value
            self.n_running -= 1

    def _run_local_search(self, start: StartPoint) -> SearchCoroutine[int | None]:
        """Optimize from `start`, and return the index of the basin that was reached, if any."""
        if self._state.noise_sd is None:
            return (yield from self._search_without_gradients(start))
        is_first = not self._state.basins
        optimum, is_smooth = yield from self._maximize_with_gradients(start)
        if is_smooth:
            return (yield from self._record_optimum(optimum, is_smooth=True))
        if is_first:
            # The maximum may lie on a boundary or in a spike, far from the mass.
            index = yield from self._search_without_gradients(start)
            if not (yield from self._is_plausible_maximum(optimum)):
                self.disable_gradients()
            return index
        if self._state.is_negligible(optimum.log_density):
            return None
        start = StartPoint(optimum.point, optimum.log_density, is_selected=True)
        return (yield from self._search_without_gradients(start))

    def _search_without_gradients(self, start: StartPoint) -> SearchCoroutine[int | None]:
        end = yield from self._maximize_without_gradients(
            self._create_start(start, for_cma_es=True)
        )
        return (yield from self._record_optimum(end, is_smooth=False))

    def _is_plausible_maximum(self, optimum: OptimizerState) -> SearchCoroutine[bool]:
        """Return True if BFGS ended in the first basin's core, or on a lower mode."""
        if not self._state.basins:
            return False
        basin, point, log_density = self._state.basins[0], optimum.point, optimum.log_density
        if basin.contains_point(point, log_density, self._state.start_scale):
            return True
        if log_density > basin.log_density:  # as in the neck of a funnel
            return False
        return (yield from has_valley(point, log_density, basin, self._model, self._rng))

    def _record_optimum(self, end: OptimizerState, is_smooth: bool) -> SearchCoroutine[int | None]:
        """Count `end` for a known basin, or add a new one. Return that basin's index."""
        if end.basin_index is not None:
            return self._update_basin(end.basin_index, Basin.count_arrival)
        if any(self._model.layout.integer):
            end = widen_to_cells(end, self._model, self._rng)
        if (basin := self._create_basin(end, is_smooth)) is None:
            return None
        index = yield from find_connected_basin(basin, self._state, self._model, self._rng)
        if index is None and is_smooth:  # a concurrent optimization may have found it since
            index = self._find_basin_index(end.point, end.log_density)
        if index is None:
            self.update_state(basins=(*self._state.basins, basin))
            return len(self._state.basins) - 1
        return self._update_basin(index, lambda known: known.merge_optimum(basin))

    def _update_basin(self, index: int, update: Callable[[Basin], Basin]) -> int:
        basins = list(self._state.basins)
        basins[index] = update(basins[index])
        self.update_state(basins=tuple(basins))
        return index

    def _run_optimizer(
        self, maximize: Callable[[BasinFinder], SearchCoroutine[OptimizerState]]
    ) -> SearchCoroutine[OptimizerState]:
        """Run `maximize`, which depends on nothing but the known basins, and a replica of it."""
        return self.evaluator.run_with_replica(
            maximize(self._find_basin_index), maximize(self._look_up_basin)
        )

    def _maximize_without_gradients(self, start: OptimizerState) -> SearchCoroutine[OptimizerState]:
        """Run CMA-ES. It continues through a known basin's core if a valley separates the two."""
        excluded: set[int | None] = set()

        def create_optimizer(find_index: BasinFinder, seed: int) -> SearchCoroutine[OptimizerState]:
            def find_other_index(point: Array, log_density: float) -> int | None:
                index = find_index(point, log_density)
                return None if index in excluded else index

            return maximize_cma_es(start, find_other_index, np.random.default_rng(seed))

        while True:
            seed = int(self._rng.integers(2**63))
            end = yield from self._run_optimizer(functools.partial(create_optimizer, seed=seed))
            if end.basin_index is None:
                return end
            basin = self._state.basins[end.basin_index]
            point, log_density = end.point, end.log_density
            if not (
                basin.contains_point(point, log_density, self._state.start_scale)
                and basin.is_unexpectedly_high(point, log_density)
                and (yield from has_valley(point, log_density, basin, self._model, self._rng))
            ):
                return end
            excluded.add(end.basin_index)
            start = attrs.evolve(end, basin_index=None)

    def _maximize_with_gradients(
        self, start: StartPoint
    ) -> SearchCoroutine[tuple[OptimizerState, bool]]:
        """Return the end of BFGS with its Laplace approximation, and whether that is valid."""
        current = self._create_start(start, for_cma_es=False)
        if not self._state.basins:
            step = compute_hessian_step(self._state.noise_sd)
            current = yield from estimate_axis_scales(current, step)
        for _ in range(_MAX_LAPLACE_ATTEMPTS):
            step = compute_gradient_step(self._state.noise_sd)
            maximize = functools.partial(
                maximize_bfgs, current, self._state.start_scale, step,
                stays_local=start.is_selected, min_log_density=self._state.min_log_density,
            )  # fmt: skip
            optimum = yield from self._run_optimizer(maximize)
            # A concurrent optimization may be evaluating the Hessian of the same optimum.
            while any(abs(optimum.log_density - o.log_density) < 1 for o in self._pending_hessians):
                yield optimum.point[None][:0]
            if (index := self._find_basin_index(optimum.point, optimum.log_density)) is not None:
                return attrs.evolve(optimum, basin_index=index), True
            self._pending_hessians.append(optimum)
            current, is_smooth = yield from self._fit_laplace_above_noise(optimum)
            self._pending_hessians.remove(optimum)
            if is_smooth or current is optimum:
                return current, is_smooth
        return current, False

    def _fit_laplace_above_noise(
        self, optimum: OptimizerState
    ) -> SearchCoroutine[tuple[OptimizerState, bool]]:
        """As `fit_laplace`, unless the noise at `optimum` shows that it may be spurious."""
        assumed_sd, factor = self._state.noise_sd, optimum.covariance_factor
        noise_sd = yield from estimate_noise_at_mode(optimum.point, factor, self._rng)
        if noise_sd is None or assumed_sd is None:
            return optimum, False
        if noise_sd > max(_NOISE_UNDERESTIMATE * assumed_sd, _NEGLIGIBLE_NOISE_SD):
            self.update_state(noise_sd=noise_sd)
            return attrs.evolve(optimum), False  # a copy, from which BFGS resumes
        return (yield from fit_laplace(optimum, compute_hessian_step(assumed_sd)))

    def _create_basin(self, end: OptimizerState, is_smooth: bool) -> Basin | None:
        """Return None for an optimization that diverged, as on an improper posterior."""
        whitening = attempt_fit(Affine.from_factor, end.point, end.covariance_factor)
        max_ratio = _MAX_SMOOTH_SCALE if is_smooth else _MAX_ROUGH_SCALE
        max_scale = max_ratio * self._state.start_scale[:, None]
        if whitening is None or not (np.abs(whitening.covariance_factor) < max_scale).all():
            return None
        natural, log_jacobian = self._model.constrain(end.point)
        mode = Mode(natural, end.log_density - float(log_jacobian), 0.0, 1)
        n_ended = self._state.n_starts - self.n_running + 1
        return Basin(whitening, end.log_density, is_smooth, mode, (), n_ended)
