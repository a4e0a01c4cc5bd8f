"""Estimates of the mass of one chain's mode, relative to the mode of a reference chain.

A mode's log mass is its mean log density plus its entropy. Every approximation of an entropy
favours the flagged chain's mode.
"""

import math
import sys

import attrs
import numpy as np

from demetropolis.core.arrays import Array
from demetropolis.core.target import Target

_MIN_VARIANCE_RATIO = 1e-14  # below this, a covariance is singular to rounding

# Detection of a chain that has not yet explored its mode; empirical.
_UNEXPLORED_LOG_VOLUME = math.log(100)  # allowed for each direction in which it still diffuses
_LAGS_PER_SEGMENT = 16  # it diffuses if it is still correlated after this fraction of its segment
_MAX_ACCEPTANCE_RATIO = 1.3  # to the reference chain; above it, its steps are too short

# Finite-difference steps shrink by FACTOR until the log density falls by at most 1 in total.
_STEP_REDUCTION_FACTOR, _MAX_STEP_REDUCTIONS = 4.0, 24  # down to 1e-14 of the reference's scale


@attrs.frozen(eq=False)
class ChainSegment:
    """One chain's recent draws, in unconstrained space.

    Attributes:
        x: Evenly spaced points, `(m, d)`.
        log_density: Their log densities, `(m,)`.
        acceptance_rate: The fraction of generations in which the chain moved.
    """

    x: Array
    log_density: Array
    acceptance_rate: float


@attrs.frozen(eq=False)
class ModeEstimate:
    """A mode, estimated from a chain that mixes well.

    Attributes:
        segment: That chain's draws.
        covariance_factor: A square root of their covariance, `(d, d)`.
        log_mass: Its log mass, less that of a Gaussian of this covariance whose mean log density
            is 0.
    """

    segment: ChainSegment
    covariance_factor: Array
    log_mass: float

    @classmethod
    def from_segment(cls, segment: ChainSegment) -> "ModeEstimate | None":
        """Estimate the mode from `segment`; None if its points do not span all parameters."""
        distinct = np.unique(segment.x, axis=0)
        m, d = distinct.shape
        if m <= 2 * d or not (sd := segment.x.std(0)).all():
            return None
        variances, axes = np.linalg.eigh(
            np.atleast_2d(np.cov((segment.x - segment.x.mean(0)).T / sd[:, None]))
        )
        if variances[0] < _MIN_VARIANCE_RATIO * variances[-1]:
            return None
        covariance_factor = sd[:, None] * axes * np.sqrt(variances)
        negentropy = _estimate_negentropy(
            np.linalg.solve(covariance_factor, (distinct - distinct.mean(0)).T).T
        )
        return cls(segment, covariance_factor, float(segment.log_density.mean()) - negentropy)


def _estimate_negentropy(whitened: Array) -> float:
    """Return a Gaussian's entropy minus that of `whitened`, distinct points of shape `(m, d)`.

    It is positive for a curved mode, or a chain that visits several. The estimate is from
    nearest neighbours (Kozachenko and Leonenko 1987).
    """
    from scipy.spatial import KDTree

    m, d = whitened.shape
    distances = KDTree(whitened).query(whitened, k=2)[0][:, 1]  # the nearest is the point itself
    log_ball_volume = d / 2 * math.log(math.pi) - math.lgamma(d / 2 + 1)
    mean_log_distance = np.log(np.maximum(distances, sys.float_info.min)).mean()
    entropy = d * mean_log_distance + log_ball_volume + math.log(m - 1)
    return max(0.0, d / 2 * math.log(2 * math.pi * math.e) - float(entropy) - np.euler_gamma)


def bound_log_mass_ratio(segment: ChainSegment, reference: ModeEstimate) -> float:
    """Return a high estimate of the log mass around `segment`, minus that of `reference`."""
    m, d = segment.x.shape
    early, late = segment.log_density[: m // 2].mean(), segment.log_density[m // 2 :].mean()
    if late - early > 1 + math.sqrt(d / 2):  # still in its transient, to an unknown maximum
        return math.inf
    whitened = np.linalg.solve(reference.covariance_factor, (segment.x - segment.x.mean(0)).T).T
    variances, axes = np.linalg.eigh(whitened.T @ whitened / m)
    # Directions in which it seems narrower are ignored: the chain may only be slow.
    wider = variances > 1
    projected, lag = whitened @ axes[:, wider], m // _LAGS_PER_SEGMENT
    n_unexplored = np.count_nonzero(
        ((projected[lag:] - projected[:-lag]) ** 2).mean(0) < variances[wider]
    )
    if (
        n_unexplored
        and segment.acceptance_rate > _MAX_ACCEPTANCE_RATIO * reference.segment.acceptance_rate
    ):
        return math.inf
    entropy = 0.5 * np.log(variances[wider]).sum() + _UNEXPLORED_LOG_VOLUME * n_unexplored
    return float(max(early, late) + entropy - reference.log_mass)


def estimate_laplace_log_mass_ratio(
    segment: ChainSegment, reference: ModeEstimate, target: Target
) -> float | None:
    """Return the log mass around the last point of `segment`, minus that of `reference`.

    This is for a chain that rarely moves. It uses Laplace's method, with about d² evaluations of
    `target`, and returns None if the density there is not approximately Gaussian.
    """
    x, log_density, d = segment.x[-1], segment.log_density[-1], segment.x.shape[1]

    def evaluate_differences(steps: Array) -> Array:
        evaluated = target(np.concatenate([x + steps, x - steps]))
        return np.asarray(evaluated.log_density.reshape(2, -1) - log_density)

    sizes, differences, too_wide = (
        np.full(d, _STEP_REDUCTION_FACTOR),
        np.empty((2, d)),
        np.arange(d),
    )
    for _ in range(_MAX_STEP_REDUCTIONS):
        sizes[too_wide] /= _STEP_REDUCTION_FACTOR
        differences[:, too_wide] = evaluate_differences(
            sizes[too_wide, None] * reference.covariance_factor.T[too_wide]
        )
        if not len(too_wide := too_wide[differences[:, too_wide].sum(0) < -1]):
            break
    else:
        return None
    steps, gradient, diagonal = (
        sizes[:, None] * reference.covariance_factor.T,
        (differences[0] - differences[1]) / 2,
        -differences.sum(0),
    )
    curvature, (i, j) = np.diag(diagonal), np.triu_indices(d, 1)
    if d > 1:
        pair_curvature = -evaluate_differences(steps[i] + steps[j]).sum(0)
        curvature[i, j] = curvature[j, i] = (pair_curvature - diagonal[i] - diagonal[j]) / 2
    if not np.isfinite(curvature).all() or (eigenvalues := np.linalg.eigvalsh(curvature))[0] <= 0:
        return None
    peak = log_density + gradient @ np.linalg.solve(curvature, gradient) / 2
    return float(
        peak - d / 2 + np.log(sizes).sum() - np.log(eigenvalues).sum() / 2 - reference.log_mass
    )
