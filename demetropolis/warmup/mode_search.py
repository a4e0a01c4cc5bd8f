"""The stage that searches for the posterior's modes before any chain moves."""

from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np

from demetropolis.core.stage import AuditedSample, Population, Warmup, WarmupStage
from demetropolis.core.state import State
from demetropolis.core.validation import validate_count
from demetropolis.density.fit import combine_modes
from demetropolis.density.student_mixture import Shape
from demetropolis.optimize.basins import ModeSearchState
from demetropolis.optimize.local_search import BasinFinder
from demetropolis.optimize.mode_finder import ModeFinder
from demetropolis.warmup.audit.auditor import AuditState, audit_sample, describe_incomplete_search
from demetropolis.warmup.audit.repair import extend_density, mix_in_missing_points, relocate_chains
from demetropolis.warmup.proposal_tuning import ProposalTuning, apply_tuning, get_tuning
from demetropolis.warmup.retuning import DEFENSIVE_WEIGHT

_CANDIDATES_PER_CHAIN, _EXTRA_CANDIDATES = 2, 24  # for the chains' new points; empirical


@attrs.frozen(eq=False)
class ScoutState:
    """State of `Scout`.

    Attributes:
        search: The state of the mode search.
        audit: The outcome of the last audit.
        is_superseded: Whether `Rounds` has taken over the search and the audit.
        emulation: The report of `Emulation`.
    """

    search: ModeSearchState
    audit: AuditState = attrs.field(factory=AuditState)
    is_superseded: bool = False
    emulation: Mapping[str, Any] | None = None


@attrs.frozen
class Scout(WarmupStage):
    """Multi-start optimization, which puts the chains, archive and fitted moves on the modes.

    A smooth density is optimized by BFGS with finite differences, and a rough one by CMA-ES. An
    optimization ends early once it enters a known basin. Unless `Rounds` follows, this stage also
    audits the sample for missing mass.

    Args:
        starts: The number of local optimizations while they all end on one mode. There are more
            if they are cheap. Lower optima double it, and rarely reached ones up to quadruple it.
        multimodal_starts: Their number while two modes hold real mass, or while fewer than five
            have reached the best of several. They get 40 evaluations each on average, or what ten
            cost; twice that if new optima keep appearing too, and up to ten times while those hold
            real mass.
        screened_starts: The number of starting points that are evaluated once each, to optimize
            from those that the known modes explain least. The default includes one from a basin
            of 0.5% of the starts with probability 0.993.
    """

    starts: int = attrs.field(default=12, validator=validate_count())
    multimodal_starts: int = attrs.field(default=400, validator=validate_count())
    screened_starts: int = attrs.field(default=1000, validator=validate_count())

    def create_finder(
        self, n_chains: int, warmup: Warmup, find_sampled_basin: BasinFinder | None = None
    ) -> ModeFinder:
        """Return the search with these settings, in batches that suit `n_chains`."""
        return ModeFinder(
            warmup.target,
            warmup.draw_starts,
            warmup.rng,
            self.starts,
            self.multimodal_starts,
            self.screened_starts,
            max(2, n_chains),
            find_sampled_basin,
        )

    def start(self, population: Population, warmup: Warmup) -> tuple[Population, ScoutState]:
        search = self.create_finder(len(population.state), warmup).find_modes(population.state)
        return start_at_modes(population, search, warmup), ScoutState(search)

    def update(
        self, state: ScoutState, population: Population, warmup: Warmup
    ) -> tuple[Population, ScoutState]:
        state = self.review(state, population, warmup)
        if state.audit.needs_repair:
            population = _repair_population(population, state, warmup)
        if state.audit.n_generations:
            state = attrs.evolve(state, audit=state.audit.reset_for_new_sample())
        return population, state

    def review(self, state: ScoutState, population: Population, warmup: Warmup) -> ScoutState:
        if get_tuning(population).is_adaptive and not state.is_superseded:
            return attrs.evolve(state, is_superseded=True)
        return state

    def audit(
        self, state: ScoutState, sample: AuditedSample, population: Population, warmup: Warmup
    ) -> ScoutState:
        if (state := self.review(state, population, warmup)).is_superseded:
            return state
        finder = self.create_finder(len(population.state), warmup)
        tuning = attrs.evolve(get_tuning(population), search=state.search)
        audit, tuning = audit_sample(state.audit, tuning, sample, None, finder, warmup)
        return attrs.evolve(state, search=tuning.search or state.search, audit=audit)

    def ready(self, state: ScoutState) -> bool | None:
        return False if state.audit.needs_repair else None

    def objection(self, state: ScoutState) -> str | None:
        if state.is_superseded:
            return None
        return state.audit.objection or describe_incomplete_search(state.search)

    def report(self, state: ScoutState) -> Mapping[str, Any]:
        return {"modes": state.search.list_modes()}


def start_at_modes(population: Population, search: ModeSearchState, warmup: Warmup) -> Population:
    """Return `population` with its chains, archive and fitted moves on the basins of `search`."""
    tuning, donors = ProposalTuning(search=search), None
    if indices := search.significant_basin_indices:
        masses = np.exp(search.log_mass_fractions[list(indices)])
        modes = [search.basins[index].build_density() for index in indices]
        density = combine_modes(modes, masses, DEFENSIVE_WEIGHT)
        tuning = attrs.evolve(tuning, density=density, basin_indices=indices)
        chains = _resample_chains(population.state, density, warmup)
        population = attrs.evolve(population, state=chains)
        if population.archive is not None:
            donors = density.draw(warmup.rng, 2 * population.archive.floor)
    return apply_tuning(population, warmup.sampler, tuning, donors)


def _resample_chains(chains: State, density: Shape, warmup: Warmup) -> State:
    """Return chains at importance-resampled draws from `density`. One that gets none stays."""
    n_chains, rng = len(chains), warmup.rng
    drawn = warmup.target(density.draw(rng, _CANDIDATES_PER_CHAIN * n_chains + _EXTRA_CANDIDATES))
    keys = drawn.log_density - density.log_density(drawn.x) + rng.gumbel(size=len(drawn))
    selected = drawn.take(np.argsort(-keys)[:n_chains])
    return chains.where(selected.log_density > -np.inf, selected)


def _repair_population(population: Population, state: ScoutState, warmup: Warmup) -> Population:
    """Move some of the chains and of the archive to the mass that the audit found missing."""
    tuning = extend_density(attrs.evolve(get_tuning(population), search=state.search), state.audit)
    donors = None
    if (archive := population.archive) is not None:
        rows = np.column_stack([archive.points, archive.log_density])
        donors = mix_in_missing_points(rows, state.audit, warmup.rng)[:, :-1]
    population = relocate_chains(population, state.audit, warmup)
    return apply_tuning(population, warmup.sampler, tuning, donors)
