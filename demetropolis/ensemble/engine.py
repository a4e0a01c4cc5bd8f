"""Advances an ensemble from one generation to the next."""

import math
from collections.abc import Generator, Sequence
from typing import Any, NamedTuple

import numpy as np

from demetropolis.core.arrays import Array, Rng, make_read_only_view
from demetropolis.core.batching import run_coroutine, run_coroutines_batched
from demetropolis.core.donors import Donors, DonorSet
from demetropolis.core.proposal import Proposal
from demetropolis.core.sampler import AdaptiveState, Phases, Sampler, phases_of
from demetropolis.core.stage import ArchiveState, Population, Tuning
from demetropolis.core.state import State, Transition
from demetropolis.core.target import Request, Target
from demetropolis.core.validation import check_instance
from demetropolis.core.wrapper import phases_through
from demetropolis.ensemble.coordinates import ConstrainedMove, TemperedCoordinates, wrap_for_space
from demetropolis.ensemble.ensemble import Ensemble, Populations
from demetropolis.ensemble.initialization import Initializer
from demetropolis.ensemble.stages import StageRunner
from demetropolis.model import Model


class Preview(NamedTuple):
    """What is known of one population's generation before it runs.

    Attributes:
        candidates: The unconstrained points that its first move declares, shape `(n, d)`, if any.
        can_run_ahead: Whether it is one proposal, which is cheap enough to run on predicted states.
        uses_donors: Whether that move may pick donors.
    """

    candidates: Array | None
    can_run_ahead: bool
    uses_donors: bool


class _Kernel:
    """Caches what follows from one population's tuning, adaptive states and archive."""

    def __init__(self, sampler: Sampler, model: Model, tuning: Tuning | None):
        self.tuning = tuning
        self.sampler = sampler if tuning is None else tuning.apply(sampler)
        self.moves = [wrap_for_space(move, model) for move in self.sampler.moves()]
        self._adapted_moves: list[tuple[Any, Sampler]] = [(None, move) for move in self.moves]
        self._pool = DonorSet(np.empty(0))

    def get_adapted_move(self, index: int, population: Population) -> Sampler:
        adaptive_state = population.adaptive_states[index]
        if adaptive_state is not self._adapted_moves[index][0]:
            move = self.moves[index]
            adapted = move if adaptive_state is None else move.fix(adaptive_state)
            if not isinstance(adapted, Sampler):
                check_instance(f"what {move.label}.fix returns", adapted, Sampler)
            self._adapted_moves[index] = adaptive_state, adapted
        return self._adapted_moves[index][1]

    def get_donor_pool(self, points: Array) -> DonorSet:
        if points is not self._pool.points:
            self._pool = DonorSet(points)
        return self._pool


class Engine:
    """Runs an ensemble on a model. It holds only caches: all state is passed in and returned."""

    def __init__(self, ensemble: Ensemble, model: Model, n_chains: int):
        self.ensemble, self.model, self.n_chains = ensemble, model, n_chains
        self.stages = StageRunner(ensemble)
        self.sampler = ensemble.sampler.prepare(model)
        self._live = ensemble.live
        self._kernels: dict[int, _Kernel] = {}
        self._untuned_moves = _Kernel(self.sampler, model, None).moves
        self.has_candidates = any(move.has_candidates for move in self._untuned_moves)
        self._chains = make_read_only_view(np.arange(n_chains))
        self._n_seeds, archive = 0, ensemble.archive
        if archive is not None and (needed := self.sampler.n_donors):
            self._n_seeds = archive.n_seeds(n_chains, model.dimension, needed)

    def initialize_population(self, starts: Initializer, target: Target, rng: Rng) -> Population:
        """Return the cold population at its starting points."""
        chains, seeds = starts.initialize_chains(
            self.n_chains, self._n_seeds, self._live, target, rng
        )
        archive = None
        if self._n_seeds and self.ensemble.archive is not None:
            capacity = self.ensemble.archive.room(*chains.x.shape)
            archive = ArchiveState.seeded(seeds[:: -(-len(seeds) // capacity)])
        adaptive_states = tuple(
            move.initial_adaptive_state(chains.x) for move in self._untuned_moves
        )
        return Population(chains, archive, adaptive_states)

    def _get_kernel(self, rung: int, population: Population) -> _Kernel:
        kernel = self._kernels.get(rung)
        if kernel is None or kernel.tuning is not population.tuning:
            kernel = self._kernels[rung] = _Kernel(self.sampler, self.model, population.tuning)
        return kernel

    def build_adapted_sampler(self, cold: Population) -> Sampler:
        """Return the sampler with the cold population's tuning and adaptive states applied."""
        kernel = self._get_kernel(0, cold)
        moves = [kernel.get_adapted_move(index, cold) for index in range(len(kernel.moves))]
        return kernel.sampler.with_moves(
            m.sampler if isinstance(m, ConstrainedMove) else m for m in moves
        )

    def advance_generation(
        self, populations: Populations, generation: int, target: Target, rngs: Sequence[Rng]
    ) -> tuple[Populations, list[tuple[int, Transition]]]:
        """Return the populations after `generation`, and each move's transition of the cold one.

        `rngs` has a generator for each population, which may all be the same one.
        """
        if len(populations) == 1:
            cold, transitions = run_coroutine(
                self._advance_population(0, populations[0], generation, target, rngs[0]), target
            )
            return (cold,), transitions
        steps = [
            self._advance_population(rung, population, generation, target, rngs[rung])
            for rung, population in enumerate(populations)
        ]
        outcomes = run_coroutines_batched(steps, target.evaluate)
        return tuple(population for population, _ in outcomes), outcomes[0][1]

    def preview_generation(self, rung: int, population: Population, rng: Rng) -> Preview:
        """Return what is known of a generation in advance, given its generator `rng`."""
        kernel = self._get_kernel(rung, population)
        first, *others = kernel.sampler.choose(rng)
        move = kernel.get_adapted_move(first, population)
        if self._live and move.n_donors:
            return Preview(None, False, True)
        candidates = move.draw_candidates(self.n_chains, rng) if move.has_candidates else None
        if candidates is not None and np.shape(candidates) != population.state.x.shape:
            raise ValueError(
                f"{move.label}.draw_candidates returned points of shape {np.shape(candidates)}; "
                f"it must return one for each chain, shape {population.state.x.shape}"
            )
        inner = move.sampler if isinstance(move, ConstrainedMove) else move
        # Other steps may do anything. Candidates alone need no prediction of the chains.
        can_run_ahead = isinstance(inner, Proposal) and not others
        is_needed = any(each.n_donors or not each.has_candidates for each in kernel.moves)
        return Preview(candidates, can_run_ahead and is_needed, move.n_donors > 0)

    def is_adapting(self, population: Population, warming_up: bool) -> bool:
        """Return True if an adaptive state may change the moves after every generation."""
        has_states = any(state is not None for state in population.adaptive_states)
        return has_states and (warming_up or self.ensemble.keep_adapting)

    def find_archive_update(self, cold: Population, generation: int, warming_up: bool) -> float:
        """Return the first generation after `generation` that ends with a new archive, or inf."""
        archive = self.ensemble.archive
        if archive is None or cold.archive is None or not (warming_up or archive.grow):
            return math.inf
        interval = archive.thin << cold.archive.halvings
        return (generation // interval + 1) * interval

    def _advance_population(
        self, rung: int, population: Population, generation: int, target: Target, rng: Rng
    ) -> Generator[Request, State, tuple[Population, list[tuple[int, Transition]]]]:
        """Run one generation of one population, as a coroutine."""
        kernel, beta = self._get_kernel(rung, population), population.beta
        state, archive, adaptive_states = (
            population.state,
            population.archive,
            population.adaptive_states,
        )
        transitions = []
        for index in kernel.sampler.choose(rng):
            move = kernel.get_adapted_move(index, population)
            if self._live and move.n_donors:
                state, transition = yield from self._step_in_halves(move, state, beta, target, rng)
            else:
                pool = _NO_DONORS if archive is None else kernel.get_donor_pool(archive.points)
                donors = Donors(pool, self._chains, state.log_density, rng)
                state, transition = yield from _create_step(move, state, beta, target, donors, rng)
            transitions.append((index, transition))
            if adaptive_states[index] is not None and (
                target.warming_up or self.ensemble.keep_adapting
            ):
                adaptive_states = _update_adaptive_state(adaptive_states, index, transition)
        if archive is not None and self.ensemble.archive is not None:
            archive = self.ensemble.archive.update(archive, state, generation, target.warming_up)
        return Population(state, archive, adaptive_states, beta, population.tuning), transitions

    def _step_in_halves(
        self, move: Sampler, state: State, beta: float, target: Target, rng: Rng
    ) -> Phases:
        """Move each half of the chains in turn, with the other half as its donors."""
        rows = slice(self.n_chains // 2), slice(self.n_chains // 2, None)
        halves, parts = [state.take(half) for half in rows], []
        for side in (0, 1):
            moving, chains = halves[side], self._chains[rows[side]]
            donors = Donors(DonorSet(halves[1 - side].x), chains, moving.log_density, rng)
            halves[side], part = yield from _create_step(move, moving, beta, target, donors, rng)
            parts.append(part)
        transition = Transition.concatenate(parts)
        # A move in other coordinates reports its transition in those.
        same = all(part.end is half for part, half in zip(parts, halves, strict=True))
        return transition.end if same else State.concatenate(halves), transition


class _NoDonors(DonorSet):
    @property
    def spread(self) -> Array:
        raise ValueError("donors.spread needs donors: declare n_donors = 2 on the sampler")


_NO_DONORS = _NoDonors(np.empty((0, 0)))


def _create_step(
    move: Sampler, state: State, beta: float, target: Target, donors: Donors, rng: Rng
) -> Phases:
    if beta == 1:
        return phases_of(move, state, target, donors, rng)
    return phases_through(TemperedCoordinates(beta), move, state, target, donors, rng, beta)


def _update_adaptive_state(
    adaptive_states: tuple[AdaptiveState | None, ...], index: int, transition: Transition
) -> tuple[AdaptiveState | None, ...]:
    old = adaptive_states[index]
    assert old is not None
    if (new := old.update(transition)) is None:
        raise TypeError(f"{type(old).__name__}.update must return the next adaptive state")
    return (*adaptive_states[:index], new, *adaptive_states[index + 1 :])
