"""Maximizes a smooth log density by BFGS, with finite differences."""

import math

import numpy as np

from demetropolis.core.arrays import Array
from demetropolis.optimize.local_search import BasinFinder, OptimizerState, SearchCoroutine

# All values are empirical, unless a reason is given.
_GAIN_TOLERANCE = 0.003  # in nats: a smaller predicted gain does not repay another gradient
_LAST_GAIN_FACTOR = 10  # times the tolerance, which the last step's gain must be below too
_BASE_ITERATIONS, _ITERATIONS_PER_DIMENSION = 60, 8
_ROUNDING_STEP = 3e-8  # twice the square root of the machine epsilon
_MIN_TRUST_RADIUS, _MIN_LOCAL_TRUST_RADIUS = 2.0, 0.05  # in sds of the starting points
_TRUST_RADIUS_GROWTH = 3  # times the last step
_MIN_CURVATURE_COSINE = 1e-8  # between the step and the change in gradient
_MAX_VARIANCE_INFLATION = 10.0  # per iteration
_MAX_LINE_SEARCH_STEPS = 25
_N_CAUTIOUS_BACKTRACKS = 3
_CAUTIOUS_BACKTRACK, _FAST_BACKTRACK = 0.1, 0.003  # the smallest factors on the step length
_MIN_EXPANSION, _MAX_EXPANSION = 2, 4
_VERTEX_RANGE = 0.7, 1.3  # times the step length: the parabola agrees with the step
_MIN_LINEAR_GAIN = 1e-5  # in nats
_MAX_BLOCKED_ITERATIONS = 3  # in a row, at a boundary and without useful gain


def maximize_bfgs(
    start: OptimizerState,
    start_scale: Array,
    finite_difference_step: float,
    find_basin_index: BasinFinder,
    tolerance: float = _GAIN_TOLERANCE,
    stays_local: bool = False,
    min_log_density: float = -math.inf,
) -> SearchCoroutine[OptimizerState]:
    """Return the local maximum that BFGS reaches from `start`.

    Differences are taken along the columns of the covariance factor, so they follow the scales
    as those are learnt.

    Args:
        start: The first point, with the first estimate of the covariance.
        start_scale: The scale of the starting points, shape `(d,)`. No step is much longer than
            this or than the step before, since a simulator may fail on extreme parameters.
        finite_difference_step: As a fraction of a column of the covariance factor.
        find_basin_index: Ends the optimization early, at a point of a known basin.
        tolerance: The predicted gain in nats below which the optimization ends.
        stays_local: Whether to begin with short steps, which do not jump over a narrow mode.
        min_log_density: The lowest optimum of interest. The optimization ends once a boundary
            has shortened its steps so much that it would not get there.
    """
    x, log_density, factor = start.point, start.log_density, start.covariance_factor
    min_radius = _MIN_LOCAL_TRUST_RADIUS if stays_local else _MIN_TRUST_RADIUS
    trust_radius, step, gradient, gain = min_radius, None, np.empty(0), math.inf
    max_iterations, n_blocked = _BASE_ITERATIONS + _ITERATIONS_PER_DIMENSION * len(x), 0
    for _ in range(max_iterations):
        if (basin_index := find_basin_index(x, log_density)) is not None:
            return OptimizerState(x, log_density, factor, basin_index)
        previous_gradient = gradient
        gradient = yield from _estimate_gradient(x, log_density, factor, finite_difference_step)
        if step is not None:
            factor, gradient = _update_factor(factor, step, previous_gradient, gradient)
        derivative = float(gradient @ gradient)  # along the quasi-Newton direction
        has_converged = derivative < 2 * tolerance and gain < _LAST_GAIN_FACTOR * tolerance
        if has_converged or not 0 < derivative < math.inf:
            break
        direction = factor @ gradient
        length = float(np.sqrt(np.mean((direction / start_scale) ** 2)))
        t, new_log_density, is_blocked = yield from _search_line(
            x, log_density, direction, derivative, min(1.0, trust_radius / length)
        )
        if t == 0:
            break
        x, step = x + t * direction, t * gradient
        gain, log_density = new_log_density - log_density, new_log_density
        is_slow = log_density + max_iterations * gain < min_log_density
        if (n_blocked := n_blocked + 1 if is_blocked and is_slow else 0) == _MAX_BLOCKED_ITERATIONS:
            break
        trust_radius = max(min_radius, _TRUST_RADIUS_GROWTH * t * length)
    return OptimizerState(x, log_density, factor)


def _estimate_gradient(
    x: Array, log_density: float, factor: Array, min_step: float
) -> SearchCoroutine[Array]:
    """Return the derivatives along the columns of `factor`; backward ones at a boundary."""
    # A difference must exceed the rounding error of the log density itself.
    h = max(min_step, _ROUNDING_STEP * math.sqrt(abs(log_density)))
    gradient = ((yield x + h * factor.T) - log_density) / h
    if (is_outside := ~np.isfinite(gradient)).any():
        gradient[is_outside] = (log_density - (yield x - h * factor.T[is_outside])) / h
        gradient[~np.isfinite(gradient)] = 0
    return np.asarray(gradient)


def _update_factor(
    factor: Array, step: Array, previous_gradient: Array, gradient: Array
) -> tuple[Array, Array]:
    """Return the BFGS update in product form, and `gradient` along the new columns.

    The product form keeps the covariance positive definite.
    """
    change = previous_gradient - gradient
    curvature, squared_step = float(step @ change), float(step @ step)
    if not curvature > _MIN_CURVATURE_COSINE * math.sqrt(squared_step * float(change @ change)):
        return factor, gradient
    # BFGS shrinks a covariance that is too large quickly, and inflates one too small slowly.
    inflation = math.sqrt(
        min(max(curvature / float(change @ change), 1.0), _MAX_VARIANCE_INFLATION)
    )
    row = step / math.sqrt(curvature * squared_step) - inflation * change / curvature
    return (
        inflation * factor + np.outer(factor @ step, row),
        inflation * gradient + row * (step @ gradient),
    )


def _search_line(
    x: Array, log_density: float, direction: Array, derivative: float, t: float
) -> SearchCoroutine[tuple[float, float, bool]]:
    """Return the best multiple of `direction` by parabolic interpolation, and its log density.

    The third value says whether a point without density was met. A point costs 1 / d of a
    gradient, so the search continues until the parabola agrees.
    """
    best_t, best_value, is_blocked = 0.0, log_density, False
    for attempt in range(_MAX_LINE_SEARCH_STEPS):
        value = float((yield (x + t * direction)[None])[0])
        is_blocked |= value == -math.inf
        if value > best_value:
            best_t, best_value = t, value
        elif best_t:
            break
        shortfall = log_density + derivative * t - value
        vertex = derivative * t * t / (2 * shortfall) if shortfall > 0 else math.inf
        if not best_t:
            backtrack = _CAUTIOUS_BACKTRACK if attempt < _N_CAUTIOUS_BACKTRACKS else _FAST_BACKTRACK
            t = min(max(vertex, t * backtrack), 0.5 * t)
        elif _VERTEX_RANGE[0] * t < vertex < _VERTEX_RANGE[1] * t:
            break
        else:
            t = min(max(vertex, _MIN_EXPANSION * t), _MAX_EXPANSION * t) if vertex > t else vertex
        if not best_t and derivative * t < _MIN_LINEAR_GAIN:
            break
    return best_t, best_value, is_blocked
