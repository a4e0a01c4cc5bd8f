"""Chooses starting points. Screening one costs one evaluation, and optimizing it hundreds."""

import itertools
from collections.abc import Callable, Iterator

import numpy as np

from demetropolis.core.arrays import Array, Rng
from demetropolis.optimize.basins import ModeSearchState
from demetropolis.optimize.excess import compute_excess
from demetropolis.optimize.local_search import LocalSearchRecord, StartPoint
from demetropolis.optimize.multistart import MultiStartOptimizer

StartDistribution = Callable[[Rng, int], Array]  # (rng, n) -> n unconstrained points

SCREENING_BATCH_SIZE = 250
_N_SELECTED, _MAX_SELECTIONS = 6, 3
_UNIMODAL_BATCH_SIZE, _MULTIMODAL_BATCH_SIZE = 16, 44  # points screened per four optimizations
_N_RECOMBINED = 4
_HIGH_FRACTION = 0.05  # of the starts, which are ranked by their distance; empirical
_MAX_EMPTY_BATCHES = 8
_EXTRAPOLATION_RANGE = -2, 0.5  # along the line from one mode (0) to another (1)


class ScreenedStarts:
    """Evaluates many starting points, and hands out the most promising of them.

    The selection is repeated when a selected start ends in a new basin, whose points may have
    hidden another's.

    Args:
        optimizer: Runs the optimizations from the selected starts.
        points: The unconstrained points to screen, shape `(m, d)`.
    """

    def __init__(self, optimizer: MultiStartOptimizer, points: Array):
        self._optimizer = optimizer
        self._unselected: list[StartPoint] = []
        for offset in range(0, len(points), SCREENING_BATCH_SIZE):
            batch = points[offset : offset + SCREENING_BATCH_SIZE]
            self._unselected += optimizer.evaluator.evaluate_starts(batch)
        self._selected: list[StartPoint] = []
        self._record_indices: list[int] = []
        self._n_selections = self._n_basins = 0

    @property
    def records(self) -> list[LocalSearchRecord]:
        """The optimizations from the starts that have been handed out."""
        return [self._optimizer.records[index] for index in self._record_indices]

    def get_next_start(self) -> StartPoint | None:
        """Return the start of the optimizer's next optimization; None if there is none for now."""
        if not self._selected and self._is_selection_due():
            self._n_selections += 1
            self._n_basins = len(self._optimizer.state.basins)
            self._selected = _select_starts(self._optimizer, self._unselected, _N_SELECTED)
            taken = {id(start.point) for start in self._selected}
            self._unselected = [each for each in self._unselected if id(each.point) not in taken]
        if not self._selected:
            return None
        self._record_indices.append(len(self._optimizer.records))
        return self._selected.pop(0)

    def _is_selection_due(self) -> bool:
        indices = (record.basin_index for record in self.records)
        has_new_basin = any(index is not None and index >= self._n_basins for index in indices)
        return not self._n_selections or (has_new_basin and self._n_selections < _MAX_SELECTIONS)


def generate_start_points(
    optimizer: MultiStartOptimizer, draw_starts: StartDistribution, rng: Rng
) -> Iterator[StartPoint]:
    """Yield new starting points, half of them unselected, until too few have any density."""
    n_empty_batches = 0
    while n_empty_batches < _MAX_EMPTY_BATCHES:
        if len((search := optimizer.state).significant_basin_indices) > 1:
            points = draw_starts(rng, _MULTIMODAL_BATCH_SIZE)
            points = np.vstack([points, _recombine_start_points(search, rng)])
        else:
            points = draw_starts(rng, _UNIMODAL_BATCH_SIZE)
        starts = optimizer.evaluator.evaluate_starts(points)
        n_empty_batches = 0 if starts else n_empty_batches + 1
        yield from starts[:2]
        yield from _select_starts(optimizer, starts[2:], 2)
        if optimizer.state.has_undiscovered_basins:
            mutants = _mutate_start_points(optimizer.state, points[:_N_RECOMBINED], rng)
            starts = optimizer.evaluator.evaluate_starts(mutants)
            yield from _select_starts(optimizer, starts, 1)


def _recombine_start_points(search: ModeSearchState, rng: Rng) -> Array:
    """Return points on the line through two modes, or with some coordinates from each.

    Aliases and symmetries repeat a mode at such points, however few starts lead there.
    """
    centers = np.array(
        [search.basins[i].whitening.centre for i in search.significant_basin_indices]
    )
    a, b = centers[np.argsort(rng.random((len(centers), _N_RECOMBINED)), axis=0)[:2]]
    weights = np.where(
        rng.random((_N_RECOMBINED, 1)) < 0.5,
        rng.uniform(*_EXTRAPOLATION_RANGE, (_N_RECOMBINED, 1)),
        rng.random(a.shape) < 0.5,
    )
    return np.asarray(a + weights * (b - a))


def _mutate_start_points(search: ModeSearchState, points: Array, rng: Rng) -> Array:
    """Return the dominant mode with half of its coordinates from each of `points`."""
    return np.where(rng.random(points.shape) < 0.5, search.dominant_basin.whitening.centre, points)


def _rank_high_starts(points: Array, log_density: Array, known: Array) -> Array:
    """Return the rows of `points`: the highest, then high ones far from `known` and each other.

    The very highest starts tend to lie in one basin, which need not be the best.
    """
    order = np.argsort(-log_density)
    n_high = max(1, int(_HIGH_FRACTION * len(order)))
    high, ranked = order[:n_high], [0]
    distances = np.linalg.norm(points[high, None] - known, axis=2).min(1, initial=np.inf)
    while len(ranked) < n_high:
        new_distances = np.linalg.norm(points[high] - points[high[ranked[-1]]], axis=1)
        distances = np.minimum(distances, new_distances)
        distances[ranked] = -1
        ranked.append(int(distances.argmax()))
    return np.concatenate([high[ranked], order[n_high:]])


def _select_starts(
    optimizer: MultiStartOptimizer, starts: list[StartPoint], count: int
) -> list[StartPoint]:
    """Return up to `count` starts outside the known basins: by excess and by density in turn."""
    if not starts:
        return []
    basins, model = optimizer.state.basins, optimizer.evaluator.target.model
    scale = optimizer.state.start_scale
    points = np.array([start.point for start in starts])
    log_density = np.array([start.log_density for start in starts])
    excess = compute_excess(basins, points, log_density, model)
    known = [basin.whitening.centre for basin in basins] + [
        r.start.point for r in optimizer.records
    ]
    diverse = _rank_high_starts(
        points / scale, log_density, np.reshape(known, (-1, len(scale))) / scale
    )
    rankings = np.array([np.argsort(-excess[0]), diverse, np.argsort(-excess[1])])
    ranked = (starts[index] for index in dict.fromkeys(rankings.T.ravel()))
    outside = (
        start._replace(is_selected=True)
        for start in ranked
        if not any(basin.contains_point(start.point, start.log_density, scale) for basin in basins)
    )
    return list(itertools.islice(outside, count))
