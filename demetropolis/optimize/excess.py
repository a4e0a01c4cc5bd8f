"""Ranks starting points by how little the known basins explain their log density."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from demetropolis.core.arrays import Array
from demetropolis.optimize.basins import Basin

_DERIVATIVE_STEP = 1e-4  # in unconstrained coordinates, for the transform's derivative
_MAX_DROP = 1e100  # keeps squares finite
_MAX_POINTS = 1000  # per regression, whose cost is cubic
# The kernel, for a response of unit variance. Both values are empirical.
_LENGTH_SCALE = 1.5  # times the square root of the dimension, in sds of the starting points
_NUGGET = 1e-4


def compute_excess(basins: Sequence[Basin], points: Array, log_density: Array, model: Any) -> Array:
    """Return how much higher each point is than the others and the known basins predict.

    The prediction is the leave-one-out mean of a Gaussian process, whose trend is given by the
    basins' Gaussians. Those are taken both in unconstrained and in natural coordinates, since the
    density may be close to Gaussian in either. A point of another basin is an outlier.

    Args:
        basins: The known basins.
        points: Unconstrained points, shape `(n, d)`.
        log_density: Their log densities, shape `(n,)`.
        model: Supplies the transform to natural coordinates.

    Returns:
        Standardized residuals, shape `(2, n)`: of the square root of the drop below the maximum,
        which suits polynomial tails of the log density, and of its log, which suits steeper ones.
    """
    if not basins:
        return np.zeros((2, len(points)))
    with np.errstate(all="ignore"):
        natural, log_jacobian = model.constrain(points)
        unconstrained = [_predict_unconstrained(basin, points) for basin in basins]
        constrained = [_predict_constrained(basin, points, natural, model) for basin in basins]
        values = np.array(
            [
                log_density - log_jacobian,
                np.max(unconstrained, 0) - log_jacobian,
                np.max(constrained, 0),
            ]
        )
        maximum = max(values[0].max(), *(basin.mode.log_density for basin in basins))
        drops = 1 + np.clip(np.nan_to_num(maximum - values), 0, _MAX_DROP)
    # The axes are (transform, observed or predicted, point).
    drops = np.array([np.sqrt(drops), np.log(drops)])
    blocks = np.array_split(np.arange(len(points)), 1 + (len(points) - 1) // _MAX_POINTS)
    return -np.hstack([_compute_residuals(points[rows], drops[..., rows]) for rows in blocks])


def _compute_residuals(points: Array, drops: Array) -> Array:
    """Return the leave-one-out residuals of `drops[:, 0]`, with the trend terms `drops[:, 1:]`."""
    from scipy import special

    n, d = points.shape
    # Uniform again, if the starting points are uniform between two bounds.
    inputs = _standardize_rows(special.ndtr(_standardize_rows(points.T))).T
    inputs /= _LENGTH_SCALE * np.sqrt(d)
    half_squares = np.vecdot(inputs, inputs) / 2
    kernel = np.exp(inputs @ inputs.T - half_squares - half_squares[:, None])
    trend = np.vstack([np.ones(n), _standardize_rows(drops[:, 1:].reshape(-1, n))])
    precision = np.linalg.inv(kernel + trend.T @ trend + _NUGGET * np.eye(n))
    return np.asarray(_standardize_rows(drops[:, 0]) @ precision / np.sqrt(precision.diagonal()))


def _standardize_rows(rows: Array) -> Array:
    sd = rows.std(1, keepdims=True)
    return np.asarray((rows - rows.mean(1, keepdims=True)) / np.where(sd > 0, sd, 1))


def _predict_unconstrained(basin: Basin, points: Array) -> Array:
    optima = (basin.whitening, *basin.secondary_optima)
    squares = [np.sum(optimum.forward(points)[0] ** 2, axis=1) for optimum in optima]
    return np.asarray(basin.log_density - np.min(squares, 0) / 2)


def _predict_constrained(basin: Basin, points: Array, natural: Array, model: Any) -> Array:
    """Return the log density in natural coordinates, with the transform linearized at the mode."""
    center = basin.whitening.centre
    below, middle, above = model.to_natural(center + _DERIVATIVE_STEP * np.array([[-1], [0], [1]]))
    offsets = (natural - middle) * (2 * _DERIVATIVE_STEP) / (above - below)
    offsets = np.where(np.isfinite(offsets), offsets, points - center)  # integers
    squares = np.sum(basin.whitening.forward(center + offsets)[0] ** 2, axis=1)
    return np.asarray(basin.mode.log_density - squares / 2)
