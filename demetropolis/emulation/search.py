"""The mode search for a simulator: screening, then Levenberg-Marquardt from many starts."""

import itertools
from typing import Any

import attrs
import numpy as np

from demetropolis.core.arrays import Array, Rng
from demetropolis.core.batching import Coroutine, run_coroutines_batched
from demetropolis.density.bijectors import Affine
from demetropolis.density.safe_fit import attempt_fit
from demetropolis.emulation.least_squares import LeastSquares, Optimum
from demetropolis.emulation.likelihood import OutputLikelihood, Simulate, Simulations
from demetropolis.emulation.screening import ScreenedPoints
from demetropolis.optimize.basins import Basin, Mode, ModeSearchState
from demetropolis.optimize.start_points import StartDistribution

# All values are empirical.
BATCH_SIZE = 64
_N_FIRST_STARTS, _MAX_CONCURRENT = 7, 32
_MAX_CANDIDATE_SEARCHES = 3
_START_OFFSET = 1e-6  # relative to the scale of the starting points
_PARENT_PROBABILITY, _MUTATION_PROBABILITY = 0.5, 0.2
_MIN_MUTATION_WEIGHT = 0.05  # added to each input's relative standard deviation
_MUTANTS_PER_PAIR, _MAX_MUTANTS, _RIVAL_DROP = 3, 32, 30
_MIN_MUTANTS_OF_BEST = 24
_MUTANTS_PER_INERT_INPUT, _MAX_INERT_INPUTS = 8, 2
_MIN_INERT_SD = 0.5  # of an input given the others, relative to the scale of the starting points
_SCREENED_PER_START = 2
_MAX_UNSEEN_FRACTION = 0.05  # of the starts, that lead to an optimum which has not been found
_TOLERANCE, _RELATIVE_TOLERANCE = 0.2, 0.01  # in nats, and of the distance below the best optimum
_SAME_OPTIMUM_DISTANCE = 0.4  # between responses, relative to their residuals
_CORE_MARGIN, _MIN_DROP_RATIO = 3, 0.4  # see `_find_basin`
_MAX_OFFSET = 0.3  # relative to the scale of the starting points
_MAX_SD_FACTOR = 3  # of a basin's Gaussian, relative to the prior
_RIDGE_MARGIN = 9  # in squared standard deviations, beyond one per dimension
_RIDGE_WIDTH = 0.15  # the least standard deviation of a basin, relative to its largest


class SimulatorSearch:
    """Finds the modes of one posterior.

    Args:
        likelihood: Scores responses.
        simulate: Calls the simulator.
        draw_starts: The distribution of the starting points.
        scale: Their scale, shape `(d,)`.
        rng: The only source of random numbers.

    Attributes:
        state: The search so far.
        optima: For each basin, the simulation at its center.
    """

    def __init__(
        self,
        likelihood: OutputLikelihood,
        simulate: Simulate,
        draw_starts: StartDistribution,
        scale: Array,
        rng: Rng,
    ):
        self._likelihood, self._simulate, self._draw_starts = likelihood, simulate, draw_starts
        self._rng, self._best_log_density = rng, -np.inf
        max_sd = _MAX_SD_FACTOR * np.fmax(likelihood.estimate_prior_scale(rng), scale)
        self._optimizer = LeastSquares(
            likelihood, scale, max_sd, self._find_nearby_basin, self._get_tolerance
        )
        self._screened = ScreenedPoints(self._optimizer)
        self._n_screened, self._n_required_starts = 0, _N_FIRST_STARTS
        self._n_selected = self._n_mutants = self._n_examined_basins = (
            self._n_candidate_searches
        ) = 0
        self._candidates: list[Array] = []
        self._distinct: list[int] = []  # indices of basins, the highest first
        self.state = ModeSearchState((), scale, None, is_screened=True)
        self.optima: list[Simulations] = []

    def find_modes(self, chains: Array, n_screened: int, max_starts: int) -> None:
        """Search until a further optimum is unlikely, or `max_starts` have been optimized.

        With w distinct optima from n starts, the expected fraction of starts that lead to another
        is about w (w + 1) / n**2 (Boender and Rinnooy Kan 1987).

        Args:
            chains: The chains' starting points, which are screened first; shape `(m, d)`.
            n_screened: The least number of starting points to evaluate.
            max_starts: The limit of the number of local optimizations.
        """
        self._screen_points(n_screened, chains)
        # The scheduler asks for a further optimization before each batch, so all of them overlap.
        optimizations: Any = map(self._start_optimization, itertools.repeat(max_starts))
        simulate: Any = self._simulate
        run_coroutines_batched(optimizations, simulate, _MAX_CONCURRENT)

    def _start_optimization(self, max_starts: int) -> Coroutine[None] | None:
        """Return the next local optimization, or None if no further one is required yet."""
        if self.state.n_starts >= max_starts or not len(self._screened.points):
            return None
        self._update_candidates()
        if self._candidates:
            start = self._candidates.pop()[None]
        elif self._n_selected < self._n_required_starts:
            self._screen_points(_SCREENED_PER_START * self._n_selected)
            self._n_selected += 1
            screened = self._screened
            start = screened.take_isolated() if self._n_selected % 2 else screened.take_highest()
        elif self._n_mutants < self._count_required_mutants():
            self._n_mutants += 1
            start = self._mutate_optimum()
        else:
            return None
        self.state = attrs.evolve(self.state, n_starts=self.state.n_starts + 1)
        return self._run_optimization(start if len(start) else self._draw_starts(self._rng, 1))

    def _update_candidates(self) -> None:
        """Look for starts in other modes, whenever a mode with much mass has been found."""
        state = self.state
        if (
            len(state.basins) == self._n_examined_basins
            or self._n_candidate_searches == _MAX_CANDIDATE_SEARCHES
        ):
            return
        known = set(range(self._n_examined_basins))
        self._n_examined_basins = len(state.basins)
        major = [index for index in self._distinct if state.basins[index] in state.major_basins]
        if not known.issuperset(major):
            self._n_candidate_searches += 1
            optima = Simulations.concatenate([self.optima[index] for index in major])
            candidates = attempt_fit(self._screened.find_candidate_starts, optima)
            self._candidates = [] if candidates is None else list(candidates)
            self._candidates += list(
                self._screened.take_unexplained([state.basins[i] for i in major])
            )

    def _count_required_mutants(self) -> int:
        """Return a number that grows with the signs of further optima.

        Those are pairs of optima that fit almost equally well, and inputs that have no effect at
        the best of several: it may lie on a plateau.
        """
        if len(basins := [self.state.basins[index] for index in self._distinct]) < 2:
            return 0
        count = sum(basin.log_density > basins[0].log_density - _RIVAL_DROP for basin in basins)
        precisions = np.linalg.norm(basins[0].whitening.inverse_factor, axis=0)
        is_inert = _MIN_INERT_SD * self.state.start_scale * precisions < 1
        n_inert = min(int(is_inert[: self._likelihood.n_inputs].sum()), _MAX_INERT_INPUTS)
        n_pairs = count * (count - 1) // 2
        return min(_MUTANTS_PER_PAIR * n_pairs + _MUTANTS_PER_INERT_INPUT * n_inert, _MAX_MUTANTS)

    def _mutate_optimum(self) -> Array:
        """Return one of the best optima with a few inputs drawn anew, shape `(1, d)`.

        Local optima tend to differ in the parameters that they determine least, such as a rate
        that is too fast to matter.
        """
        rank = int(self._rng.geometric(_PARENT_PROBABILITY)) - 1
        index = self._distinct[rank % len(self._distinct)]
        point, n_inputs = self.optima[index].points.copy(), self._likelihood.n_inputs
        sd = np.linalg.norm(self.state.basins[index].whitening.covariance_factor, axis=1)
        count = 1 + self._rng.binomial(n_inputs - 1, _MUTATION_PROBABILITY)
        weights = (sd / self.state.start_scale)[:n_inputs] + _MIN_MUTATION_WEIGHT
        columns = self._rng.choice(n_inputs, count, False, weights / weights.sum())
        drawn = self._draw_starts(self._rng, 2)[:, columns]  # the further of the two is used
        point[0, columns] = drawn[np.abs(drawn - point[0, columns]).argmax(0), np.arange(count)]
        return point

    def _screen_points(self, total: int, first: Array | None = None) -> None:
        """Evaluate whole batches of starting points, up to `total`, beginning with `first`."""
        while self._n_screened < total:
            points = self._draw_starts(self._rng, BATCH_SIZE)
            if first is not None and not self._n_screened:
                points[: len(first)] = first[:BATCH_SIZE]
            self._n_screened += BATCH_SIZE
            self._screened.add_batch(self._simulate(points))

    def _run_optimization(self, point: Array) -> Coroutine[None]:
        # With the very inputs of a screened point, the evaluator would not return the outputs.
        point = point + _START_OFFSET * self.state.start_scale
        start: Any = yield point, lambda simulations: simulations
        if start.value == -np.inf:
            return None
        optimization, reply = self._optimizer.maximize(start), None
        while True:
            try:
                points = next(optimization) if reply is None else optimization.send(reply)
            except StopIteration as stop:
                return self._record_optimum(stop.value)
            reply = yield points, lambda simulations: simulations

    def _find_basin(self, point: Array, log_density: float) -> int | None:
        """Return the basin whose Gaussian has `point` in its bulk, at no higher a density."""
        for index, basin in enumerate(self.state.basins):
            expected, drop = basin.compute_expected_drop(point), basin.log_density - log_density
            if expected < len(point) + _CORE_MARGIN and drop > _MIN_DROP_RATIO * expected - 1:
                return index
        return None

    def _find_nearby_basin(self, point: Array, log_density: float) -> int | None:
        """As `_find_basin`, near the center only: on a plateau, a Gaussian covers other optima."""
        if (index := self._find_basin(point, log_density)) is None:
            return None
        offsets = (point - self.state.basins[index].whitening.centre) / self.state.start_scale
        return index if np.abs(offsets[: self._likelihood.n_inputs]).max() < _MAX_OFFSET else None

    def _get_tolerance(self, log_density: float) -> float:
        self._best_log_density = max(self._best_log_density, log_density)
        return _TOLERANCE + _RELATIVE_TOLERANCE * (self._best_log_density - log_density)

    def _record_optimum(self, optimum: Optimum) -> None:
        end, basins = optimum.simulation, list(self.state.basins)
        index, n_known = optimum.basin_index, len(basins)
        if index is None:
            index = self._find_basin(end.points[0], end.value)
        if index is not None:
            basins[index] = basins[index].count_arrival()
        elif whitening := attempt_fit(Affine.from_factor, end.points[0], optimum.covariance_factor):
            natural, log_jacobian = self._likelihood.model.constrain(end.points[0])
            mode = Mode(natural, end.value - float(log_jacobian), 0.0, 1)
            basins.append(Basin(whitening, end.value, True, mode, (), self.state.n_starts))
            self.optima.append(end)
        self.state = attrs.evolve(self.state, basins=tuple(basins))
        if len(basins) > n_known:
            self._count_distinct_optimum(n_known)

    def _count_distinct_optimum(self, index: int) -> None:
        """Count the new basin `index`, unless it repeats a ridge with mass, or a fit without."""
        basins, is_significant = self.state.basins, index in self.state.significant_basin_indices
        is_same = self._are_on_one_ridge if is_significant else self._has_same_fit
        if not any(is_same(index, other) for other in self._distinct):
            self._distinct.append(index)
            self._distinct.sort(key=lambda other: -basins[other].log_density)
            if self._distinct[0] == index:  # the earlier mutants had other parents
                self._n_mutants = min(self._n_mutants, _MAX_MUTANTS - _MIN_MUTANTS_OF_BEST)
        count = len(self._distinct)
        self._n_required_starts = int(np.sqrt(count * (count + 1) / _MAX_UNSEEN_FRACTION))

    def _are_on_one_ridge(self, index: int, other: int) -> bool:
        return self._is_on_ridge(index, other) and self._is_on_ridge(other, index)

    def _is_on_ridge(self, index: int, other: int) -> bool:
        scale, ridge = self.state.start_scale, self.state.basins[other].whitening
        axes, sd, _ = np.linalg.svd(ridge.covariance_factor / scale[:, None])
        offset = (self.state.basins[index].whitening.centre - ridge.centre) / scale @ axes
        whitened = offset / np.maximum(sd, _RIDGE_WIDTH * sd[0])
        return bool(whitened @ whitened < len(scale) + _RIDGE_MARGIN)

    def _has_same_fit(self, index: int, other: int) -> bool:
        first, second = self.optima[index].responses[0], self.optima[other].responses[0]
        residuals = first - self._likelihood.observed_responses
        distance = np.linalg.norm(first - second)
        return bool(distance < _SAME_OPTIMUM_DISTANCE * np.linalg.norm(residuals))
