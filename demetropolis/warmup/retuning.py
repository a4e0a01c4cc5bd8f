"""Computes the next window's tuning from the history of the last windows."""

import attrs
import numpy as np

from demetropolis.core.arrays import Array
from demetropolis.core.sampler import Sampler
from demetropolis.core.stage import Warmup
from demetropolis.density.fit import combine_modes, fit_surrogates, refit_density, split_by_mode
from demetropolis.moves.crank_nicolson import CrankNicolson
from demetropolis.moves.independence import Independence
from demetropolis.moves.scheme import Scheme
from demetropolis.optimize.integers import redraw_within_cells
from demetropolis.warmup.proposal_tuning import NO_BASIN, ProposalTuning
from demetropolis.warmup.window import EvaluatedPoints, MoveCounters

# All values are empirical. Efficiencies are effective draws per evaluation.
DEFENSIVE_WEIGHT = 0.04
_POOR_FIT_DEFENSIVE_WEIGHT = 0.08  # costs little, since most proposals are rejected anyway
_POOR_FIT_EFFICIENCY, _MIXTURE_EFFICIENCY = 0.15, 0.25
_LOW_DRAW_QUANTILE, _MAX_FITTED_DROP = 0.01, 4  # lower proposals are left out of the fit
_MAX_GENERATIONS = 500  # on which importance weights are computed
_LOG_WEIGHT_MARGIN = 1.5  # from the median to the threshold, where a fifth of draws are accepted
_MIN_KNOWN_FRACTION = 0.01  # of the mass, which the modes fitted so far keep beside new basins

_MIN_MOVE_WEIGHT = 0.025  # so that no move is lost for good
_LOCAL_MOVE_FACTOR = 3  # local steps free a chain from where the fitted density is too low
_GOOD_ACCEPTANCE = 0.7  # below it, the minimum weights double
_PRIOR_PROPOSALS, _MIN_RELATIVE_JUMP = 8, 1e-6
_MAX_GAIN_GROWTH, _MAX_GAIN_INCREMENT = 3, 0.1

_TARGET_ACCEPTANCE = 0.35  # of CrankNicolson
_PRIOR_STEPS, _STEP_SIZE_EXPONENT, _STEP_SIZE_RANGE = 4, 0.7, (0.02, 0.7)


def compute_next_tuning(
    tuning: ProposalTuning,
    visited: EvaluatedPoints,
    proposed: EvaluatedPoints,
    counters: MoveCounters,
    ess_per_evaluation: float,
    warmup: Warmup,
) -> ProposalTuning:
    """Return `tuning` with a refitted density, new move weights and a new step size.

    Args:
        tuning: The last window's.
        visited: The draws to fit, with the axes `(generation, chain)`.
        proposed: Any evaluated points, oldest first, with one leading axis.
        counters: The performance of the moves in the last window.
        ess_per_evaluation: The efficiency of the last window.
        warmup: Supplies the sampler and the generator.
    """
    if any(warmup.target.model.layout.integer):
        visited = _redraw_integers(visited, warmup)
    is_poor = ess_per_evaluation <= _POOR_FIT_EFFICIENCY
    proposed = proposed[np.flatnonzero(np.isfinite(proposed.points).all(1))]
    lowest = np.quantile(visited.log_density, _LOW_DRAW_QUANTILE) - _MAX_FITTED_DROP
    plausible = proposed[proposed.log_density > lowest]
    density = refit_density(
        visited.points,
        tuning.density,
        _POOR_FIT_DEFENSIVE_WEIGHT if is_poor else DEFENSIVE_WEIGHT,
        ess_per_evaluation < _MIXTURE_EFFICIENCY,
        warmup.rng,
        np.column_stack([plausible.points, plausible.log_density]),
    )
    if density is None:
        return tuning
    tuning = add_new_basins(attrs.evolve(tuning, density=density))
    assert tuning.density is not None
    draws = visited[:: 1 + len(visited) // _MAX_GENERATIONS].flatten()
    typical = float(np.median(draws.log_density - tuning.density.log_density(draws.points)))
    density = fit_surrogates(
        tuning.density, proposed.points, proposed.log_density, typical, warmup.rng
    )
    log_weights = draws.log_density - density.log_densities(draws.points)[1]
    variances = np.sum(density.components[-1].whitening.covariance_factor ** 2, axis=1)
    acceptance = estimate_acceptance_rate(log_weights)
    return attrs.evolve(
        tuning,
        density=attrs.evolve(density, ceiling=float(np.median(log_weights)) + _LOG_WEIGHT_MARGIN),
        move_weights=compute_move_weights(warmup.sampler, counters, variances, acceptance),
        step_size=compute_step_size(tuning.step_size, warmup.sampler, counters),
    )


def _redraw_integers(visited: EvaluatedPoints, warmup: Warmup) -> EvaluatedPoints:
    """Return `visited` spread over their integer cells. A repeated point stays repeated."""
    points, change = redraw_within_cells(visited.points, warmup.target.model, warmup.rng)
    has_moved = np.diff(visited.points, axis=0, prepend=np.nan).any(2)
    arrivals = np.maximum.accumulate(has_moved * np.arange(len(points))[:, None])
    index = arrivals, np.arange(points.shape[1])
    return EvaluatedPoints(points[index], (visited.log_density + change)[index])


def add_new_basins(tuning: ProposalTuning) -> ProposalTuning:
    """Return `tuning` with a component for each basin that was found since the last fit."""
    search, density = tuning.search, tuning.density
    if search is None or density is None or not (new := tuning.new_basin_indices):
        return tuning
    modes, masses = split_by_mode(density)
    fractions = np.exp(search.log_mass_fractions)
    indices = tuning.basin_indices or (NO_BASIN,) * len(modes)
    known_fraction = max(fractions[list({*indices} - {NO_BASIN})].sum(), _MIN_KNOWN_FRACTION)
    masses = np.append(masses * known_fraction, fractions[new])
    modes += [search.basins[index].build_density() for index in new]
    density = combine_modes(modes, masses, density.defence)
    return attrs.evolve(tuning, density=density, basin_indices=(*indices, *new))


def estimate_acceptance_rate(log_weights: Array) -> float:
    """Return that of independence proposals, from log(posterior / proposal) at posterior draws."""
    inverse = np.sort(np.exp(log_weights.min() - log_weights))
    n = len(inverse)
    return float(inverse @ (2 * np.arange(n, 0, -1) - 1) / (n * inverse.sum()))


def compute_move_weights(
    sampler: Sampler, counters: MoveCounters, variances: Array, acceptance: float
) -> Array | None:
    """Weight the members of a scheme by their squared jump distance per proposal.

    Args:
        sampler: Anything but a weighted `Scheme` gives None.
        counters: The performance of its moves.
        variances: Of the posterior, shape `(d,)`. The jumps relative to them are averaged
            geometrically, so that the slow parameters count most.
        acceptance: The expected acceptance rate of `Independence` in the next window.
    """
    if not isinstance(sampler, Scheme) or sampler.in_turn:
        return None
    offsets = np.cumsum([0, *(len(member.moves()) for member in sampler.members[:-1])])
    n_proposed = np.add.reduceat(counters.n_proposed, offsets)[:, None] + _PRIOR_PROPOSALS
    jumps = np.add.reduceat(counters.squared_jump_distance, offsets) / n_proposed
    gains = np.exp(np.log(jumps / variances + _MIN_RELATIVE_JUMP).mean(1))
    for index, member in enumerate(sampler.members):
        # Its counters are for the last density, and the new one may be far better.
        if isinstance(member, Independence):
            limit = _MAX_GAIN_GROWTH * gains[index] + _MAX_GAIN_INCREMENT
            gains[index] = max(gains[index], min(2 * acceptance**2, limit))
    factors = [_LOCAL_MOVE_FACTOR if isinstance(m, CrankNicolson) else 1 for m in sampler.members]
    min_weights = _MIN_MOVE_WEIGHT * np.array(factors) * (1 if acceptance > _GOOD_ACCEPTANCE else 2)
    return np.asarray(np.maximum(gains**2 / np.sum(gains**2), min_weights))


def compute_step_size(
    step_size: float | None, sampler: Sampler, counters: MoveCounters
) -> float | None:
    """Return the `step_size` of `CrankNicolson`, moved towards its target acceptance rate."""
    for index, move in enumerate(sampler.moves()):
        if isinstance(move, CrankNicolson):
            n_accepted = counters.n_accepted[index] + _PRIOR_STEPS * _TARGET_ACCEPTANCE
            rate = n_accepted / (counters.n_proposed[index] + _PRIOR_STEPS)
            size = step_size or move.size_for(counters.squared_jump_distance.shape[1])
            size *= (rate / _TARGET_ACCEPTANCE) ** _STEP_SIZE_EXPONENT
            return float(np.clip(size, *_STEP_SIZE_RANGE))
    return None
