"""Tells failures that cut off part of the posterior from far tails and from scattered points.

Only evaluations close to the posterior's bulk are compared, and they are selected without regard
to their own status. If failures are scattered, they are then a random subset of those. A region is
reported if a test rejects that, and if draws lie next to it.
"""

import math

import attrs
import numpy as np

from demetropolis.core.arrays import Array
from demetropolis.evaluation.log_view import EvaluationLog
from demetropolis.model import Layout

# All empirical.
_MAX_READ_RECORDS, _MAX_READ_VALUES = 20_000, 2_000_000
_MAX_COMPARED_RECORDS, _BLOCK_SIZE = 3000, 256
_MIN_DRAWS, _DRAWS_PER_DIMENSION = 100, 10  # the second, for a full covariance
_MIN_FAILURES = 5
_TAIL_FRACTION = 0.005  # of the draws, outside the bulk
_MIN_ADJACENT_FRACTION = 0.01  # of the draws, within `_MARGIN_SD` of a region
_MARGIN_SD = 0.25
_N_EDGES = 17  # quantiles of the failures that may bound an interval
_LOG_SIGNIFICANCE = math.log(1e-5)


@attrs.frozen(eq=False)
class FailureRegion:
    """A part of the posterior's bulk in which the model fails, so that the draws lack it.

    Attributes:
        point: A typical failed point in it, in the user's units.
        label: The parameter that separates it best; None if no single one does.
        lower: The lower end of that parameter's interval; -inf if the region extends to the tail.
        upper: Its upper end, or inf.
        description: The same in words, with the failure rates.
    """

    point: Array
    label: str | None
    lower: float
    upper: float
    description: str


def find_failure_region(
    evaluations: EvaluationLog, draws: Array, log_density: Array, layout: Layout
) -> FailureRegion | None:
    """Return the region where the latest `evaluations` fail, if it has posterior mass.

    Args:
        evaluations: The run's log.
        draws: The sample, shape `(chain, draw, d)`.
        log_density: Its log densities, shape `(chain, draw)`.
        layout: The names of the parameters.
    """
    n_records = min(_MAX_READ_RECORDS, _MAX_READ_VALUES // layout.dimension)
    recent = evaluations[-n_records:]
    if log_density.size < _MIN_DRAWS or np.count_nonzero(recent.status != "ok") < _MIN_FAILURES:
        return None
    stride = math.ceil(log_density.size / n_records)
    sample = draws[:, ::stride].reshape(-1, layout.dimension)
    with np.errstate(all="ignore"):  # far points overflow, and are not selected
        rows, whitened = _select_bulk(recent, sample, np.quantile(log_density, _TAIL_FRACTION))
    points, has_failed = recent.points[rows], recent.status[rows] != "ok"
    if np.count_nonzero(has_failed) < _MIN_FAILURES:
        return None
    return _find_interval(points, has_failed, sample, layout) or _find_cluster(
        points, whitened, has_failed, layout
    )


def _select_bulk(log: EvaluationLog, sample: Array, min_log_density: float) -> tuple[Array, Array]:
    """Return the rows (and z-scores) in the sample's ellipsoid whose nearest success is high."""
    center, scale = sample.mean(0), np.where(np.ptp(sample, axis=0) > 0, sample.std(0), 1.0)
    offsets, draws = (log.points - center) / scale, (sample - center) / scale
    if len(sample) >= _DRAWS_PER_DIMENSION * sample.shape[1]:
        variances, axes = np.linalg.eigh(draws.T @ draws / len(draws))
        axes /= np.sqrt(np.maximum(variances, np.finfo(float).eps))
        offsets, draws = offsets @ axes, draws @ axes
    radius = np.quantile(np.linalg.norm(draws, axis=1), 1 - _TAIL_FRACTION)
    rows = np.flatnonzero(np.linalg.norm(offsets, axis=1) <= radius)
    rows = rows[:: len(rows) // _MAX_COMPARED_RECORDS + 1]
    neighbors = rows[_find_neighbors(offsets[rows], log.status[rows] == "ok")]
    rows = rows[log.log_density[neighbors] >= min_log_density]
    return rows, offsets[rows]


def _find_neighbors(points: Array, is_candidate: Array) -> Array:
    """Return the index of each point's nearest candidate other than itself."""
    neighbors = np.empty(len(points), int)
    norms = np.where(is_candidate, (points**2).sum(1), np.inf)
    for start in range(0, len(points), _BLOCK_SIZE):
        distances = norms - 2 * points[start : start + _BLOCK_SIZE] @ points.T
        np.fill_diagonal(distances[:, start:], np.inf)
        neighbors[start : start + _BLOCK_SIZE] = distances.argmin(1)
    return neighbors


def _bound_log_p_value(n_failed: Array, n_trials: Array, rate: float) -> Array:
    """Return Chernoff's bound on the log probability of at least `n_failed` at this `rate`."""
    observed = np.clip(n_failed / n_trials, rate, np.nextafter(1, 0))
    divergence = observed * np.log(observed / rate)
    divergence += (1 - observed) * np.log((1 - observed) / (1 - rate))
    return np.asarray(-n_trials * divergence)


def _find_interval(
    points: Array, has_failed: Array, sample: Array, layout: Layout
) -> FailureRegion | None:
    """Return the interval of one parameter with the most significant excess of failures."""
    if has_failed.all():
        return None
    first, last = np.triu_indices(_N_EDGES)
    best = _LOG_SIGNIFICANCE - math.log(len(first) * layout.dimension), -1, 0.0, 0.0
    for column, values in enumerate(points.T):
        edges = np.quantile(values[has_failed], np.linspace(0, 1, _N_EDGES), method="nearest")
        lower, upper = edges[first], edges[last]
        n_failed, n_trials = (_count_between(v, lower, upper) for v in (values[has_failed], values))
        # The failures at the ends define the interval, so they are no evidence for it.
        log_p = _bound_log_p_value(n_failed - 2, np.maximum(n_trials - 2, 1), has_failed.mean())
        if log_p[index := log_p.argmin()] < best[0]:
            best = log_p[index], column, float(lower[index]), float(upper[index])
    _, column, low, high = best
    if column < 0:
        return None
    values, draws = points[:, column], sample[:, column]
    margin = _MARGIN_SD * draws.std()
    if np.mean((low - margin <= draws) & (draws <= high + margin)) < _MIN_ADJACENT_FRACTION:
        return None
    label, where = layout.labels[column], f"{low:.4g} <= {layout.labels[column]} <= {high:.4g}"
    if np.mean(draws > high) < _TAIL_FRACTION:
        high, where = math.inf, f"{label} >= {low:.4g}"
    elif np.mean(draws < low) < _TAIL_FRACTION:
        low, where = -math.inf, f"{label} <= {high:.4g}"
    is_inside = (low <= values) & (values <= high)
    rate_outside = has_failed[~is_inside].sum() / max(np.count_nonzero(~is_inside), 1)
    failed_points = points[is_inside & has_failed]
    point = failed_points[np.argsort(failed_points[:, column])[len(failed_points) // 2]]
    description = (
        f"where {where}, {has_failed[is_inside].mean():.0%} of the evaluations near the draws "
        f"failed, against {rate_outside:.0%} elsewhere"
    )
    return FailureRegion(point, label, low, high, description)


def _count_between(values: Array, lower: Array, upper: Array) -> Array:
    ordered = np.sort(values)
    return np.asarray(np.searchsorted(ordered, upper, "right") - np.searchsorted(ordered, lower))


def _find_cluster(
    points: Array, whitened: Array, has_failed: Array, layout: Layout
) -> FailureRegion | None:
    """Return a region of any shape, if the nearest neighbors of failures fail too often."""
    neighbors = _find_neighbors(whitened, np.ones(len(points), bool))
    is_clustered = has_failed & has_failed[neighbors]
    rate, n_clustered = float(has_failed.mean()), is_clustered.sum()
    if rate == 1 or n_clustered < _MIN_ADJACENT_FRACTION * len(points):
        return None
    # Halved, since mutual neighbors count twice.
    if _bound_log_p_value(n_clustered / 2, has_failed.sum() / 2, rate) > _LOG_SIGNIFICANCE:
        return None
    offsets = whitened[is_clustered] - whitened[is_clustered].mean(0)
    point = points[is_clustered][np.linalg.norm(offsets, axis=1).argmin()]
    description = (
        f"{rate:.0%} of the evaluations near the draws failed, in clusters such as the one at "
        f"{layout.describe_point(point)}"
    )
    return FailureRegion(point, None, -math.inf, math.inf, description)
