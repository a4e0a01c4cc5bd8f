"""The noise in a log density, and the finite-difference steps that it permits."""

import math

import numpy as np

from demetropolis.core.arrays import Array, Rng
from demetropolis.optimize.local_search import SearchCoroutine

_N_POINTS, _DEGREE = 9, 3  # the noise is the residual of a cubic along a short segment
_MAX_FAILURES = 1
_MODE_SEGMENT = 0.01  # in posterior sds: long enough to change rounded outputs; empirical
_RELATIVE_ROUNDING_ERROR = 1e-14
_MAX_NOISE_SD = 3e-3  # in nats, for which finite differences still work; empirical
# Steps in posterior sds: a lower limit, and a multiple of the square root of the noise.
_MIN_GRADIENT_STEP, _GRADIENT_NOISE_FACTOR = 1e-5, 2
_MIN_HESSIAN_STEP, _HESSIAN_NOISE_FACTOR = 0.05, 12


def estimate_noise(point: Array, half_segment: Array, rng: Rng) -> SearchCoroutine[float | None]:
    """Return the sd of the noise near `point`; None if finite differences cannot work there.

    Args:
        point: In unconstrained coordinates, shape `(d,)`.
        half_segment: The points lie within plus or minus this vector of `point`.
        rng: The generator for their positions.
    """
    offsets = rng.uniform(-1, 1, _N_POINTS)  # even spacing could resonate with a solver's grid
    values = yield point + np.outer(offsets, half_segment)
    offsets, values = offsets[np.isfinite(values)], values[np.isfinite(values)]
    if len(values) < _N_POINTS - _MAX_FAILURES or np.ptp(values) == 0:
        return None
    differences = values - values[0]
    residuals = differences - np.polyval(np.polyfit(offsets, differences, _DEGREE), offsets)
    noise_sd = math.sqrt(residuals @ residuals / (len(values) - _DEGREE - 1))
    noise_sd -= _RELATIVE_ROUNDING_ERROR * abs(values[0])
    return max(noise_sd, 0.0) if noise_sd < _MAX_NOISE_SD else None


def estimate_noise_at_mode(point: Array, factor: Array, rng: Rng) -> SearchCoroutine[float | None]:
    """As `estimate_noise`, in a random direction, for a mode with the covariance `factor`."""
    direction = factor @ rng.standard_normal(len(point)) / math.sqrt(len(point))
    return estimate_noise(point, _MODE_SEGMENT * direction, rng)


def compute_gradient_step(noise_sd: float | None) -> float:
    """Return the step for first differences, in posterior standard deviations."""
    return max(_MIN_GRADIENT_STEP, _GRADIENT_NOISE_FACTOR * math.sqrt(noise_sd or 0.0))


def compute_hessian_step(noise_sd: float | None) -> float:
    """Return the step for second differences, in posterior standard deviations."""
    return max(_MIN_HESSIAN_STEP, _HESSIAN_NOISE_FACTOR * math.sqrt(noise_sd or 0.0))
