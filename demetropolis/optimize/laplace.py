"""The Gaussian that matches the curvature of the log density, by finite differences."""

import attrs
import numpy as np

from demetropolis.core.arrays import Array
from demetropolis.optimize.local_search import OptimizerState, SearchCoroutine

# Step sizes of the finite differences. All values in this module are empirical.
_MAX_RESIZES = 14
_MIN_RELATIVE_DIFFERENCE = 1e-10  # of the log density, to exceed its rounding error
_LINEAR_DIFFERENCE_FACTOR = 1e3
_ACCEPTED_RATIO_RANGE = 0.05, 20  # of a second difference to the expected one
_RESIZE_RANGE = 1e-4, 30
_MIN_CURVATURE_FRACTION = 1e-6  # of the first difference
_HESSIAN_ENTRIES_PER_BATCH = 4000
_MIN_EIGENVALUE = 1e-8  # of the Hessian scaled to a unit diagonal

# Tests of whether a point is a smooth local maximum.
_MAX_AXIS_OFFSET_SQUARED = 8  # in variances, summed over the axes
_MIN_SADDLE_EIGENVALUE = -0.3
_PROBE_DISTANCE = 1.5  # in standard deviations: where the Gaussian is compared with the density
_EXPECTED_DROP = _PROBE_DISTANCE**2 / 2
_MAX_PROBE_GAIN = 0.5  # in nats
_KINK_DROP_RATIO = 0.15  # of the expected drop
_FLAT_DROP_RATIO, _MIN_DROP_RATIO, _STEEP_DROP_RATIO = 0.3, 0.02, 30
_QUARTIC_EXPONENT = -0.25
_MIN_WIDTH_FACTOR = 1e-3


@attrs.frozen(eq=False)
class QuadraticModel:
    """A second-order expansion of the log density.

    Attributes:
        covariance_factor: A square root of the inverse Hessian, from its absolute eigenvalues.
        newton_step: The step to the maximum, in columns of `covariance_factor`.
        min_eigenvalue: Of the negative Hessian scaled to a unit diagonal; negative at a saddle.
    """

    covariance_factor: Array
    newton_step: Array
    min_eigenvalue: float


def _evaluate_both_sides(state: OptimizerState, steps: Array) -> SearchCoroutine[Array]:
    """Return the change in log density at plus and minus each column of `steps`: `(2, column)`."""
    log_density = yield np.concatenate([state.point + steps.T, state.point - steps.T])
    return (log_density - state.log_density).reshape(2, -1)


def find_step_sizes(
    state: OptimizerState, finite_difference_step: float
) -> SearchCoroutine[tuple[Array, Array]]:
    """Rescale each column of the covariance factor to `finite_difference_step` local sds.

    Returns:
        The steps as columns, and the changes in log density on both sides, shape `(2, d)`.
    """
    d = len(state.point)
    steps, differences = finite_difference_step * state.covariance_factor, np.empty((2, d))
    expected = max(finite_difference_step**2, _MIN_RELATIVE_DIFFERENCE * abs(state.log_density))
    pending, (low, high) = np.arange(d), _ACCEPTED_RATIO_RANGE
    for attempt in range(_MAX_RESIZES):
        differences[:, pending] = yield from _evaluate_both_sides(state, steps[:, pending])
        # Where the log density is linear no step shows curvature, so a large change suffices too.
        linear_ratio = np.abs(differences).max(0) / (_LINEAR_DIFFERENCE_FACTOR * expected)
        ratio = np.maximum(np.abs(differences.sum(0)) / expected, np.minimum(linear_ratio, 1))
        pending = np.flatnonzero(np.isfinite(ratio) & ((ratio < low) | (ratio > high)))
        if not len(pending) or attempt == _MAX_RESIZES - 1:
            break
        steps[:, pending] *= np.clip(ratio[pending] ** -0.5, *_RESIZE_RANGE)
    return steps, differences


def estimate_axis_scales(
    state: OptimizerState, finite_difference_step: float
) -> SearchCoroutine[OptimizerState]:
    """Return `state` with a diagonal covariance from the curvature along each parameter."""
    factor = np.diag(np.linalg.norm(state.covariance_factor, axis=1))
    steps, differences = yield from find_step_sizes(
        attrs.evolve(state, covariance_factor=factor), finite_difference_step
    )
    curvature = np.maximum(
        np.abs(differences.sum(0)), _MIN_CURVATURE_FRACTION * np.abs(differences).max(0)
    )
    is_usable = np.isfinite(curvature) & (curvature > 0)
    factor = np.where(is_usable, steps / np.sqrt(curvature), factor)
    return OptimizerState(state.point, state.log_density, factor)


def estimate_quadratic_model(
    state: OptimizerState, steps: Array, differences: Array
) -> SearchCoroutine[QuadraticModel | None]:
    """Complete the output of `find_step_sizes` with d (d - 1) / 2 cross terms.

    Returns:
        None if one of the points has no density.
    """
    d, curvature = len(state.point), -differences.sum(0)
    hessian, pairs = np.diag(curvature), np.transpose(np.triu_indices(d, 1))
    for batch in np.array_split(pairs, 1 + d * d // _HESSIAN_ENTRIES_PER_BATCH):
        if len(batch):
            i, j = batch.T
            joint = (yield state.point + steps.T[i] + steps.T[j]) - state.log_density
            hessian[i, j] = hessian[j, i] = differences[0, i] + differences[0, j] - joint
    if not np.isfinite(hessian).all():
        return None
    scale = np.sqrt(np.abs(curvature))
    values, vectors = np.linalg.eigh(hessian / np.outer(scale, scale))
    axes = vectors / scale[:, None] / np.sqrt(np.maximum(np.abs(values), _MIN_EIGENVALUE))
    return QuadraticModel(steps @ axes, (differences[0] - differences[1]) / 2 @ axes, values[0])


def fit_laplace(
    state: OptimizerState, finite_difference_step: float
) -> SearchCoroutine[tuple[OptimizerState, bool]]:
    """Return the Laplace approximation at `state`, and whether that is a smooth local maximum.

    If it is not, the returned state is the best one to resume the optimization from, or `state`
    itself if gradients are of no use there.
    """
    steps, differences = yield from find_step_sizes(state, finite_difference_step)
    if not (np.isfinite(differences).all() and differences.sum(0).all()):
        return state, False
    curvature, gradient = np.abs(differences.sum(0)), (differences[0] - differences[1]) / 2
    if np.sum(gradient**2 / curvature) > _MAX_AXIS_OFFSET_SQUARED:  # too far for the cross terms
        return attrs.evolve(state, covariance_factor=steps / np.sqrt(curvature)), False
    if (model := (yield from estimate_quadratic_model(state, steps, differences))) is None:
        return state, False
    return (yield from _validate_model(state, model))


def _validate_model(
    state: OptimizerState, model: QuadraticModel
) -> SearchCoroutine[tuple[OptimizerState, bool]]:
    """Compare `model` with the density further out, since a kink or a flat maximum misleads it."""
    point, log_density = state.point, state.log_density
    factor, offset = model.covariance_factor, model.newton_step
    differences = yield from _evaluate_both_sides(state, _PROBE_DISTANCE * factor)
    if differences.max() > _MAX_PROBE_GAIN:
        side, column = np.unravel_index(differences.argmax(), differences.shape)
        better = point + (1 - 2 * side) * _PROBE_DISTANCE * factor[:, column]
        return OptimizerState(better, log_density + float(differences.max()), factor), False
    if (differences.min(0) > -_KINK_DROP_RATIO * _EXPECTED_DROP).any():
        return state, False
    # On the flatter side, without the gradient of an optimizer that ended early: 1 for a Gaussian.
    linear_part = np.outer([_PROBE_DISTANCE, -_PROBE_DISTANCE], offset)
    ratio = -(differences - linear_part).max(0) / _EXPECTED_DROP
    width = np.where(ratio < _FLAT_DROP_RATIO, 1 / np.maximum(ratio, _MIN_DROP_RATIO), 1.0)
    width = np.where(ratio > _STEEP_DROP_RATIO, np.maximum(ratio, 1) ** _QUARTIC_EXPONENT, width)
    factor = factor * np.clip(width, _MIN_WIDTH_FACTOR, None)
    # The gradient must be small at the corrected width too, or the point lies on a long slope.
    if (
        np.sum((offset * np.maximum(width, 1)) ** 2) > 1
        or model.min_eigenvalue < _MIN_SADDLE_EIGENVALUE
    ):
        return OptimizerState(point, log_density, factor), False
    center = point + factor @ (offset / np.maximum(width, 1) ** 2)
    at_center = float((yield center[None])[0])
    best = center if at_center > log_density else point
    return OptimizerState(best, max(at_center, log_density), factor), True
