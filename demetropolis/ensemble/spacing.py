"""The spacing of a ladder, for equal swap rates between neighbours (Syed et al. 2022).

Rungs are inverse temperatures, from 1 downwards. They are interpolated in `log(beta + offset)`,
where the offset is the beta below which the prior dominates. A Gaussian's rungs are evenly
spaced on that scale.
"""

import math

import numpy as np

from demetropolis.core.arrays import Array

_MAX_RUNGS = 64  # bounds the cost of a generation
_SATURATED_REJECTION_RATE = 0.97  # above this, the rate no longer measures the barrier
_TARGET_REJECTION_RATE = 0.6  # empirical
_MIN_BARRIER = 1e-3  # keeps the cumulative barrier strictly increasing

# A ladder is kept unless its largest barrier, or its number of rungs, exceeds the ideal by these
# factors; empirical.
_MAX_BARRIER_RATIO, _MAX_RUNG_RATIO = 1.4, 1.2


def _compute_barrier(rejection_rate: float) -> float:
    """Return the barrier between two rungs, which unlike `rejection_rate` is additive."""
    from scipy.special import ndtri

    rate = min(rejection_rate, _SATURATED_REJECTION_RATE)
    return math.sqrt(2 / math.pi) * float(ndtri((1 + rate) / 2))


def _compute_gaussian_barrier_slope(dimension: int) -> float:
    return math.sqrt(dimension / (2 * math.pi))


def _count_rungs(barrier: float) -> int:
    return min(max(round(barrier / _compute_barrier(_TARGET_REJECTION_RATE)), 1) + 1, _MAX_RUNGS)


def _to_betas(log_betas: Array, offset: float, min_beta: float) -> Array:
    return np.concatenate([[1.0], np.exp(log_betas[1:-1]) - offset, [min_beta]])


def build_initial_ladder(
    min_beta: float, offset: float, dimension: int, n_rungs: int | None
) -> Array:
    """Return the betas from 1 to `min_beta` that suit a Gaussian; see `respace_ladder`."""
    top, bottom = math.log(1 + offset), math.log(min_beta + offset)
    n_rungs = n_rungs or _count_rungs((top - bottom) * _compute_gaussian_barrier_slope(dimension))
    return _to_betas(np.linspace(top, bottom, n_rungs), offset, min_beta)


def respace_ladder(
    betas: Array, rejection_rate: Array, offset: float, dimension: int, n_rungs: int | None
) -> Array | None:
    """Return better betas between the same ends, or None if `betas` are adequate.

    Args:
        betas: The inverse temperatures, from 1 downwards.
        rejection_rate: The rate of rejected swaps for each pair of neighbours.
        offset: The beta below which the prior dominates.
        dimension: The number of parameters.
        n_rungs: The required number of rungs; None chooses it from the total barrier.
    """
    log_betas = np.log(betas + offset)
    barriers = np.array([_compute_barrier(rate) for rate in rejection_rate]) + _MIN_BARRIER
    gaussian_barriers = -np.diff(log_betas) * _compute_gaussian_barrier_slope(dimension)
    barriers = np.where(
        rejection_rate < _SATURATED_REJECTION_RATE,
        barriers,
        np.maximum(barriers, gaussian_barriers),
    )
    # Chains in their initial transient swap rarely, so the number of rungs at most doubles.
    n_rungs = n_rungs or min(_count_rungs(barriers.sum()), 2 * len(betas))
    ideal_barrier = max(barriers.sum() / (n_rungs - 1), _compute_barrier(_TARGET_REJECTION_RATE))
    is_even = barriers.max() < _MAX_BARRIER_RATIO * ideal_barrier
    if is_even and len(betas) <= _MAX_RUNG_RATIO * n_rungs + 0.5:
        return None
    cumulative = np.concatenate([[0.0], barriers.cumsum()])
    targets = np.linspace(0, cumulative[-1], n_rungs)
    return _to_betas(np.interp(targets, cumulative, log_betas), offset, betas[-1])
