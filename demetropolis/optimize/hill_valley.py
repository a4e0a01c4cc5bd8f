"""The hill-valley test: two optima are one mode if no valley separates them."""

from typing import Any

import numpy as np

from demetropolis.core.arrays import Array, Rng
from demetropolis.optimize.basins import Basin, ModeSearchState
from demetropolis.optimize.bfgs import maximize_bfgs
from demetropolis.optimize.integers import redraw_within_cells
from demetropolis.optimize.local_search import OptimizerState, SearchCoroutine
from demetropolis.optimize.noise import compute_gradient_step

# All values are empirical. Drops are in nats.
_SEGMENT_FRACTIONS = np.array([0.06, 0.2, 0.55, 0.8])
_INNER_ROWS = 1, 2  # of those fractions
_MAX_ROUGH_DROP, _MAX_ROUGH_DROP_PER_DIMENSION = 2, 0.25
_MAX_RIDGE_DIFFERENCE = 3  # between two optima on one ridge
_MAX_TYPICAL_DISTANCE = 3  # per dimension: each center is then a typical point of the other
_MAX_RIDGE_DROP = 1.5


def find_connected_basin(
    new: Basin, search: ModeSearchState, model: Any, rng: Rng
) -> SearchCoroutine[int | None]:
    """Return the index of the basin nearest to `new`, unless a valley separates the two."""
    if not search.basins:
        return None
    distances = [_compute_distance(new, basin) for basin in search.basins]
    nearest = search.basins[index := int(np.argmin(distances))]
    segment = nearest.whitening.centre - new.whitening.centre
    lower_optimum = min(new.log_density, nearest.log_density)
    difference = abs(new.log_density - nearest.log_density)
    if (
        distances[index] < _MAX_TYPICAL_DISTANCE * len(segment)
        and difference < _MAX_RIDGE_DIFFERENCE
    ):
        return index
    if not (new.is_smooth and nearest.is_smooth):
        center = new.whitening.centre
        return (
            None if (yield from has_valley(center, new.log_density, nearest, model, rng)) else index
        )
    points = new.whitening.centre + _SEGMENT_FRACTIONS[:, None] * segment
    log_density = yield points
    if difference > _MAX_RIDGE_DIFFERENCE or log_density.min() == -np.inf:
        return None
    # A curved ridge runs beside the segment, so maximize in the planes across the segment.
    normal = nearest.whitening.inverse_factor @ segment
    across = nearest.whitening.covariance_factor - np.outer(segment, normal) / (normal @ normal)

    def stop_on_ridge(point: Array, value: float) -> int | None:
        return index if value > lower_optimum - _MAX_RIDGE_DROP else None

    step = compute_gradient_step(search.noise_sd)
    for row in _INNER_ROWS:
        start = OptimizerState(points[row], float(log_density[row]), across)
        end = yield from maximize_bfgs(start, search.start_scale, step, stop_on_ridge)
        if end.basin_index is None:
            return None
    return index


def has_valley(
    point: Array, log_density: float, basin: Basin, model: Any, rng: Rng
) -> SearchCoroutine[bool]:
    """Return True if the density between `point` and `basin` dips by more than noise explains."""
    ends = np.array([point, basin.whitening.centre])
    if any(model.layout.integer):  # the centers of two cells can be joined through one corner
        ends = redraw_within_cells(ends, model, rng)[0]
    points = ends[0] + _SEGMENT_FRACTIONS[:, None] * (ends[1] - ends[0])
    between = yield points
    if any(model.layout.integer):  # so the position within a cell must not count
        between = between - model.log_jacobian(points) + model.log_jacobian(point)
    # A rough basin's log density is only the highest that was seen, noise included.
    tolerance = _MAX_ROUGH_DROP + _MAX_ROUGH_DROP_PER_DIMENSION * len(point)
    return bool(between.min() <= min(log_density, basin.log_density) - tolerance)


def _compute_distance(first: Basin, second: Basin) -> float:
    """Sum both Mahalanobis distances, or a wide basin would be the nearest to every other."""
    return float(
        np.sum(second.whitening.forward(first.whitening.centre)[0] ** 2)
        + np.sum(first.whitening.forward(second.whitening.centre)[0] ** 2)
    )
