"""Detects stochastic and chaotic simulators, whose outputs have no useful derivatives."""

import numpy as np

from demetropolis.core.arrays import Array, Rng
from demetropolis.emulation.likelihood import Simulate

# All values are empirical.
_STEPS = np.array([1e-2, 1e-4])  # in scales of the starts: above rounding, and below oscillations
_MAX_CURVATURE_RATIO = 0.3  # of the second difference to the first; independent noise gives 1.7


def has_smooth_outputs(simulate: Simulate, points: Array, scale: Array, rng: Rng) -> bool:
    """Return True if the responses are about linear on short segments through most of `points`.

    Args:
        simulate: Calls the simulator.
        points: Unconstrained points, shape `(m, d)`.
        scale: The scale of the starting points, shape `(d,)`.
        rng: The generator for the directions.
    """
    directions = scale * rng.choice([-1, 1], points.shape) / np.sqrt(len(scale))
    offsets = np.concatenate([[0], _STEPS, -_STEPS])[:, None, None] * directions
    simulations = simulate((points + offsets).reshape(-1, len(scale)))
    responses = simulations.responses.reshape(*offsets.shape[:2], -1)
    forward, backward = np.split(responses[1:] - responses[0], 2)
    second, first = (np.linalg.norm(forward + sign * backward, axis=2) for sign in (1, -1))
    ratios = np.fmin.reduce(second / first)  # NaN for failed calls, and on a plateau
    return bool(np.sum(ratios < _MAX_CURVATURE_RATIO) >= np.sum(ratios >= _MAX_CURVATURE_RATIO))
