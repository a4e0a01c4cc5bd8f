"""Probes a mode at much wider and much narrower scales than those of its draws."""

from typing import Any

import numpy as np

from demetropolis.core.arrays import Array, Rng
from demetropolis.optimize.basins import Basin, ModeSearchState
from demetropolis.optimize.bfgs import maximize_bfgs
from demetropolis.optimize.integers import get_integer_columns
from demetropolis.optimize.local_search import OptimizerState, SearchCoroutine
from demetropolis.optimize.noise import compute_gradient_step

# Multiples of the draws' standard deviation. All values are empirical.
_RAY_SCALES = 4.0 ** np.array([-3, -2, -1, 1, 2, 3, 4, 5, 6])
_AXIS_SCALES = 8.0 ** np.array([1, 2, 3])
_ALWAYS_PROBED_SCALE = 64  # in natural coordinates; further only within the starts' range
_START_RANGE = 3  # in standard deviations of the starting points
_MAX_PRIOR_DROP = 200  # in nats, below the draws' lowest
_N_RAYS = 2
# A rough basin has neither the center nor the curvature of its maximum, so it needs more steps.
_N_SMOOTH_POLISHING_STEPS, _N_ROUGH_POLISHING_STEPS = 3, 8


def build_scale_probes(draws: Array, start_scale: Array, model: Any, rng: Rng) -> Array:
    """Return points along random rays and along each parameter, from the center of `draws`.

    Rays find a component of another scale in all parameters, and axes find one in only some.

    Args:
        draws: Unconstrained draws from one mode, shape `(n, d)`.
        start_scale: The scale of the starting points, shape `(d,)`.
        model: Supplies the transform and the priors.
        rng: The generator for the directions.
    """
    center, sd, (n, d) = np.median(draws, axis=0), draws.std(0), draws.shape
    rays = (draws[rng.integers(n, size=_N_RAYS)] - center) * _RAY_SCALES[:, None, None]
    axes = np.diag(sd * rng.choice([-1, 1], d)) * _AXIS_SCALES[:, None, None]
    offsets = np.vstack([rays.reshape(-1, d), axes.reshape(-1, d)])
    # A simulator may fail or hang on extreme parameters.
    natural, probes = model.to_natural(draws), model.to_natural(center + offsets)
    with np.errstate(all="ignore"):
        distances = np.abs(probes - np.median(natural, axis=0))
        is_near = distances <= _ALWAYS_PROBED_SCALE * natural.std(0)
    is_moderate = (is_near | (np.abs(offsets) <= _START_RANGE * start_scale)).all(1)
    min_log_prior = model.log_prior(natural).min() - _MAX_PRIOR_DROP
    is_plausible = model.log_prior(probes[is_moderate]) > min_log_prior
    return np.asarray(center + offsets[is_moderate][is_plausible])


def polish_maximum(basin: Basin, search: ModeSearchState, model: Any) -> SearchCoroutine[Array]:
    """Return the maximum of the density in natural coordinates, to many digits.

    A spike that shares its center with a wider component is too small for a random probe to hit.
    The Jacobian displaces the maximum in unconstrained coordinates from that center. A basin
    that is rough due to integers or a boundary may be smooth there. Integers keep their values.
    """
    n_steps = 0
    max_steps = _N_SMOOTH_POLISHING_STEPS if basin.is_smooth else _N_ROUGH_POLISHING_STEPS

    def stop_after_steps(point: Array, log_density: float) -> int | None:
        nonlocal n_steps
        n_steps += 1
        return 0 if n_steps > max_steps else None

    center, log_density = basin.whitening.centre, basin.mode.log_density
    if not basin.is_smooth:  # its value is that of another point
        log_density = float((yield center[None])[0] - model.log_jacobian(center))
        if not np.isfinite(log_density):
            return np.asarray(center)
    reals = np.setdiff1d(np.arange(len(center)), get_integer_columns(model))
    factor = np.zeros((len(center), len(reals)))
    factor[reals] = np.linalg.qr(basin.whitening.covariance_factor[reals].T).R.T
    start = OptimizerState(center, log_density, factor)
    step = compute_gradient_step(search.noise_sd)
    optimizer = maximize_bfgs(start, search.start_scale, step, stop_after_steps, tolerance=step**2)
    try:
        points = next(optimizer)
        while True:
            points = optimizer.send((yield points) - model.log_jacobian(points))
    except StopIteration as stop:
        return np.asarray(stop.value.point)
