"""Diagnostics of one adaptation window. Its points have the axes `(generation, chain)`."""

import numpy as np

from demetropolis import diagnostics
from demetropolis.core.arrays import Array, Rng
from demetropolis.density.student_mixture import Shape
from demetropolis.optimize.local_search import BasinFinder, StartPoint
from demetropolis.warmup.proposal_tuning import NO_BASIN, ProposalTuning
from demetropolis.warmup.window import EvaluatedPoints

# All values are empirical.
_TINY = 1e-300
_SLOW_PARAMETER_QUANTILE = 0.1
_JUMP_ESS_DISCOUNT = 0.85
_FULL_TRUST_FACTOR = 1.5  # times the target ESS, from which the usual estimator is used alone
_MAX_DRIFT, _MAX_DRIFT_PER_ROOT_DIMENSION = 3, 1.5  # of the median log density, in nats
_MAX_MEDIAN_DEVIATION = 2.5  # in standard deviations of the fitted density
_MIN_PROPOSAL_EXCESS, _MAX_COVERED_EXCESS = 3.0, 2.0  # in log importance weight
_N_RECENT_GENERATIONS = 500
_N_PROPOSAL_DRAWS = 2000
_EDGE_QUANTILE, _TAIL_QUANTILE = 0.99, 0.95
_MAX_MASS_BEYOND_EDGE = 0.03  # three times the 1% that a matching density would have
_MIN_LOG_DENSITY_EXCESS = 3.0


def estimate_window_ess(points: Array, target_ess: float) -> float:
    """Return the effective sample size of the worst parameter of `points`.

    The usual estimator is noisy and too low on short chains. There, the jump distances and the
    holding times are more accurate, though they cannot detect slow drifts. So the usual
    estimator takes over as the window approaches `target_ess`.
    """
    n, n_chains, _ = points.shape
    jumps = np.diff(points, axis=0)
    arrivals = np.flatnonzero(np.vstack([np.ones(n_chains, bool), jumps.any(2)]).T)
    holding_times = np.diff(arrivals, append=n * n_chains)
    relative_jumps = (jumps**2).mean((0, 1)) / (2 * points.var((0, 1)) + _TINY)
    decorrelation = np.quantile(relative_jumps, _SLOW_PARAMETER_QUANTILE)  # 1 - autocorrelation
    ess_per_draw = min(
        holding_times.sum() / (holding_times @ holding_times),
        decorrelation / max(2 - decorrelation, 1),
    )
    jump_ess = max(_JUMP_ESS_DISCOUNT * n * n_chains * ess_per_draw, 1.0)
    chains = points.swapaxes(0, 1)
    usual_ess = np.minimum(diagnostics.ess_bulk(chains), diagnostics.ess_tail(chains))
    weight = min(jump_ess / (_FULL_TRUST_FACTOR * target_ess), 1.0)
    return float(jump_ess ** (1 - weight) * np.nan_to_num(usual_ess, nan=1.0).min() ** weight)


def is_nonstationary(density: Shape | None, visited: EvaluatedPoints) -> bool:
    """Return True if the log density drifts, or the chains spread far beyond `density`."""
    middle = (len(visited) + 1) // 2
    early, late = visited[:middle].flatten(), visited[middle:].flatten()
    drift = abs(np.median(late.log_density) - np.median(early.log_density))
    if drift > _MAX_DRIFT + _MAX_DRIFT_PER_ROOT_DIMENSION * np.sqrt(late.points.shape[1]):
        return True
    if density is None:
        return False
    whitened = density.components[-1].whitening.forward(late.points)[0]
    return bool(np.median(np.abs(whitened), axis=0).max() > _MAX_MEDIAN_DEVIATION)


def find_high_weight_proposal(
    density: Shape, visited: EvaluatedPoints, proposed: EvaluatedPoints
) -> StartPoint | None:
    """Return the proposal with the highest importance weight, if that is far above the median."""
    visited, proposed = (each[-_N_RECENT_GENERATIONS:].flatten() for each in (visited, proposed))
    typical = np.median(visited.log_density - density.log_densities(visited.points)[1])
    excess = proposed.log_density - density.log_densities(proposed.points)[1] - typical
    best = int(excess.argmax())
    if excess[best] > _MIN_PROPOSAL_EXCESS:
        return StartPoint(proposed.points[best], float(proposed.log_density[best]), True)
    return None


def build_basin_finder(tuning: ProposalTuning, visited: EvaluatedPoints) -> BasinFinder | None:
    """Return a test for points as high as `visited` that the fitted density covers."""
    if (density := tuning.density) is None or not tuning.basin_indices:
        return None
    visited = visited[-_N_RECENT_GENERATIONS:].flatten()
    typical = np.median(visited.log_density - density.log_density(visited.points))
    lowest = visited.log_density.min()

    def find_sampled_basin(point: Array, log_density: float) -> int | None:
        if log_density < lowest:
            return None
        if abs(log_density - density.log_density(point[None])[0] - typical) > _MAX_COVERED_EXCESS:
            return None
        index = tuning.basin_indices[density.modes_of(point[None])[0]]
        return None if index == NO_BASIN else index

    return find_sampled_basin


def detect_truncated_tail(density: Shape, visited: EvaluatedPoints, rng: Rng) -> bool:
    """Return True if a marginal of `visited` ends where the log density is highest.

    This indicates steps that are too large to enter a narrow region, such as a funnel's neck.

    Args:
        density: The fitted proposal density.
        visited: The window's draws.
        rng: The generator for draws from `density`.
    """
    visited = visited.flatten()
    points, log_density = visited.points, visited.log_density
    proposals = density.draw(rng, _N_PROPOSAL_DRAWS)
    threshold = np.median(log_density) + max(_MIN_LOG_DENSITY_EXCESS, np.sqrt(points.shape[1]))
    for sign in (1, -1):
        edge, tail_start = np.quantile(sign * points, [_EDGE_QUANTILE, _TAIL_QUANTILE], axis=0)
        mass_beyond_edge = (sign * proposals > edge).mean(axis=0)
        for column in np.flatnonzero(mass_beyond_edge > _MAX_MASS_BEYOND_EDGE):
            in_tail = sign * points[:, column] >= tail_start[column]
            if np.median(log_density[in_tail]) > threshold:
                return True
    return False
