"""Sends the sampler to the mass that an audit has found missing."""

import attrs
import numpy as np

from demetropolis.core.arrays import Array, Rng
from demetropolis.core.stage import Population, Warmup
from demetropolis.density.fit import combine_modes, split_by_mode
from demetropolis.warmup.audit.auditor import AuditState
from demetropolis.warmup.proposal_tuning import NO_BASIN, ProposalTuning
from demetropolis.warmup.retuning import add_new_basins

# The estimated fraction is rough, so both parts are kept well represented; empirical.
_FRACTION_RANGE = 0.25, 0.5


def _get_fraction(audit: AuditState) -> float:
    return float(np.clip(audit.missing_fraction, *_FRACTION_RANGE))


def extend_density(tuning: ProposalTuning, audit: AuditState) -> ProposalTuning:
    """Return `tuning` with a component for each new basin, and for each region of `audit`."""
    tuning = add_new_basins(tuning)
    if tuning.density is None or not audit.densities:
        return tuning
    (modes, masses), n_new = split_by_mode(tuning.density), len(audit.densities)
    fraction = _get_fraction(audit)
    masses = np.append((1 - fraction) * masses, np.full(n_new, fraction / n_new))
    density = combine_modes([*modes, *audit.densities], masses, tuning.density.defence)
    # A region counts towards the mode that is nearest to it.
    centers = np.array([region.components[0].whitening.centre for region in audit.densities])
    indices = tuning.basin_indices or (NO_BASIN,) * len(modes)
    nearest = [indices[label] for label in tuning.density.modes_of(centers)]
    return attrs.evolve(tuning, density=density, basin_indices=(*indices, *nearest))


def mix_in_missing_points(rows: Array, audit: AuditState, rng: Rng) -> Array:
    """Return `rows`, shape `(n, d + 1)`, with some replaced by the audit's missing points."""
    assert audit.missing_points is not None
    missing = audit.missing_points[rng.integers(len(audit.missing_points), size=len(rows))]
    return np.where(rng.random((len(rows), 1)) < _get_fraction(audit), missing, rows)


def relocate_chains(population: Population, audit: AuditState, warmup: Warmup) -> Population:
    """Return `population` with its first chains at the audit's missing points."""
    assert audit.missing_points is not None
    chains = population.state
    n_moved = max(1, round(_get_fraction(audit) * len(chains)))
    moved = warmup.target(np.resize(audit.missing_points[:, :-1], (n_moved, chains.x.shape[1])))
    moved = moved.take(np.arange(len(chains)) % n_moved)
    is_moved = (np.arange(len(chains)) < n_moved) & (moved.log_density > -np.inf)
    return attrs.evolve(population, state=chains.where(is_moved, moved))
