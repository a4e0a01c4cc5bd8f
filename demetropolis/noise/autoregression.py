"""A stationary AR(1) process with unit variance, observed with gaps."""

import numpy as np

from demetropolis.core.arrays import Array, Rng


def compute_innovations(
    residuals: Array, is_observed: Array, autocorrelation: Array, time_steps: Array | None
) -> tuple[Array, Array]:
    """Condition each residual on the last observed one before it, along the first axis of `shape`.

    Args:
        residuals: Standardized residuals, shape `(..., *shape)`.
        is_observed: Which entries are not missing, shape `shape`.
        autocorrelation: The correlation at a lag of one step, broadcastable to `residuals`.
        time_steps: The step of each row, shape `(shape[0],)`; None for consecutive rows.

    Returns:
        The residuals minus their conditional means, and the conditional variances.
    """
    shape, n_rows = is_observed.shape, len(is_observed)
    table = is_observed.reshape(n_rows, -1)
    steps = np.arange(n_rows) if time_steps is None else np.asarray(time_steps)
    previous_rows = np.full(table.shape, -1)
    rows = np.where(table, np.arange(n_rows)[:, None], -1)
    np.maximum.accumulate(rows[:-1], axis=0, out=previous_rows[1:])
    has_previous = table & (previous_rows >= 0)
    # An entry with no predecessor refers to itself, with a coefficient of 0.
    previous_rows = np.where(has_previous, previous_rows, np.arange(n_rows)[:, None])
    lags = (steps[:, None] - steps[previous_rows]).reshape(shape)
    coefficients = np.asarray(autocorrelation * has_previous.reshape(shape))
    if (is_gap := lags > 1).any():
        coefficients[..., is_gap] **= lags[is_gap]
    indices = (previous_rows * table.shape[1] + np.arange(table.shape[1])).reshape(shape)
    batch_shape = residuals.shape[: residuals.ndim - len(shape)]
    previous = residuals.reshape(*batch_shape, table.size).take(indices, axis=-1)
    return residuals - coefficients * previous, (1 - coefficients) * (1 + coefficients)


def draw_process(
    rng: Rng, shape: tuple[int, ...], autocorrelation: Array, time_steps: Array | None
) -> Array:
    """Draw the process along axis 1 of `shape`, or along its only axis."""
    values = rng.standard_normal(shape)
    axis = min(1, len(shape) - 1)
    rows = np.moveaxis(values, axis, 0)
    correlations = np.moveaxis(np.broadcast_to(autocorrelation, shape), axis, 0)
    lags = np.diff(np.arange(len(rows)) if time_steps is None else time_steps)
    for row, lag in enumerate(lags, start=1):
        coefficient = correlations[row] ** lag
        rows[row] = coefficient * rows[row - 1] + np.sqrt(1 - coefficient**2) * rows[row]
    return values
