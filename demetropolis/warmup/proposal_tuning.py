"""The tuning that `Scout` and `Rounds` apply to the sampler."""

import attrs
import numpy as np

from demetropolis.core.arrays import Array
from demetropolis.core.sampler import Sampler
from demetropolis.core.stage import ArchiveState, Population, Tuning
from demetropolis.density.student_mixture import Shape
from demetropolis.emulation.posterior import EmulatedPosterior
from demetropolis.moves.crank_nicolson import CrankNicolson
from demetropolis.moves.emulated_independence import EmulatedIndependence
from demetropolis.moves.fitted import FittedProposal
from demetropolis.moves.scheme import Scheme
from demetropolis.optimize.basins import ModeSearchState

NO_BASIN = -1


@attrs.frozen(eq=False)
class ProposalTuning(Tuning):
    """A density for the fitted moves that have none, and weights for the scheme's members.

    Attributes:
        density: None until there is one.
        move_weights: None leaves the scheme's own.
        step_size: The step of `CrankNicolson`; None leaves its own.
        search: The state of the mode search, if there is one.
        basin_indices: For each mode of `density`, its index in `search.basins`, or `NO_BASIN`.
        is_adaptive: Whether `Rounds` refits it.
        emulated: The emulators for the modes of `density`, until that is refitted.
    """

    density: Shape | None = None
    move_weights: Array | None = None
    step_size: float | None = None
    search: ModeSearchState | None = None
    basin_indices: tuple[int, ...] = ()
    is_adaptive: bool = False
    emulated: EmulatedPosterior | None = None

    @property
    def new_basin_indices(self) -> list[int]:
        """The significant basins for which `density` has no component."""
        found = self.search.significant_basin_indices if self.search else ()
        return [index for index in found if index not in self.basin_indices]

    def apply(self, sampler: Sampler) -> Sampler:
        sampler = sampler.with_moves(self._tune_move(move) for move in sampler.moves())
        if self.move_weights is not None and isinstance(sampler, Scheme):
            return attrs.evolve(sampler, weights=self.move_weights)
        return sampler

    def _tune_move(self, move: Sampler) -> Sampler:
        if isinstance(move, EmulatedIndependence) and self.emulated and self.density:
            move = move.with_emulators(self.density, self.emulated)
        if isinstance(move, FittedProposal) and move.shape is None:
            move = attrs.evolve(move, shape=self.density)
        if isinstance(move, CrankNicolson) and move.size is None:
            move = attrs.evolve(move, size=self.step_size)
        return move


def get_tuning(population: Population) -> ProposalTuning:
    """Return the population's tuning, or an empty one."""
    tuning = population.tuning
    return tuning if isinstance(tuning, ProposalTuning) else ProposalTuning()


def apply_tuning(
    population: Population, sampler: Sampler, tuning: ProposalTuning, donors: Array | None
) -> Population:
    """Return `population` with `tuning`, and with an archive of `donors` if there are enough."""
    # The fitted moves no longer need to fit a density of their own.
    pairs = zip(sampler.moves(), population.adaptive_states, strict=True)
    states = tuple(None if isinstance(move, FittedProposal) else state for move, state in pairs)
    archive = population.archive
    if archive is not None and donors is not None and len(donors) >= archive.floor:
        size = min(len(donors), max(len(archive.points), 2 * archive.floor))
        rows = np.arange(size) * len(donors) // size
        archive = ArchiveState(donors[rows], np.full(size, np.inf), archive.floor)
    return attrs.evolve(population, archive=archive, adaptive_states=states, tuning=tuning)
