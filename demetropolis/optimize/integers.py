"""An integer is a cell of the unconstrained space, within which the density is known exactly."""

import math
from typing import Any

import numpy as np

from demetropolis.core.arrays import Array, Rng
from demetropolis.optimize.local_search import OptimizerState

_POINTS_PER_DIMENSION, _MIN_POINTS = 50, 500  # for the moments of a Gaussian; empirical


def get_integer_columns(model: Any) -> Array:
    """Return the indices of the model's integer coordinates."""
    sizes = [math.prod(shape) for shape in model.layout.shapes]
    return np.flatnonzero(np.repeat(model.layout.integer, sizes))


def redraw_within_cells(points: Array, model: Any, rng: Rng) -> tuple[Array, Array]:
    """Redraw the integer coordinates of `points`, shape `(..., d)`, without changing any integer.

    This is an exact Gibbs step, and costs no evaluation.

    Returns:
        The points, and the change in their log densities.
    """
    columns, redrawn = get_integer_columns(model), points.copy()
    new = model.to_unconstrained(model.to_natural(points), rng)[..., columns]
    redrawn[..., columns] = np.where(np.isfinite(new), new, points[..., columns])
    return redrawn, model.log_jacobian(redrawn) - model.log_jacobian(points)


def widen_to_cells(optimum: OptimizerState, model: Any, rng: Rng) -> OptimizerState:
    """Return the Gaussian that covers whole cells. An optimizer ends in a corner of one."""
    d = len(optimum.point)
    n_points = max(_MIN_POINTS, _POINTS_PER_DIMENSION * d)
    points = optimum.point + rng.standard_normal((n_points, d)) @ optimum.covariance_factor.T
    points = redraw_within_cells(points, model, rng)[0]
    factor = np.linalg.qr(points - points.mean(0)).R.T / math.sqrt(n_points)
    center = redraw_within_cells(np.tile(optimum.point, (n_points, 1)), model, rng)[0].mean(0)
    change = model.log_jacobian(center) - model.log_jacobian(optimum.point)
    return OptimizerState(center, optimum.log_density + float(change), factor)
