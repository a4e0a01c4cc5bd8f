"""The base of moves that follow a density fitted to the posterior."""

from abc import abstractmethod

import attrs
import numpy as np

from demetropolis.core.arrays import Array, Rng
from demetropolis.core.donors import Donors
from demetropolis.core.proposal import Proposal, Proposed
from demetropolis.core.sampler import AdaptiveState
from demetropolis.core.state import Transition
from demetropolis.core.validation import validate_instance
from demetropolis.density.fit import refit_density
from demetropolis.density.student_mixture import Shape
from demetropolis.moves.differential_evolution import DifferentialEvolution

_FALLBACK_MOVE = DifferentialEvolution()
_MAX_STORED_GENERATIONS = 256  # per fit; bounds its memory and time
_DEFENSIVE_WEIGHT = 0.1  # empirical

# The first fit has DRAWS * (d + 3) draws, from at least MIN generations; empirical.
_FIRST_FIT_DRAWS, _MIN_FIRST_INTERVAL = 30, 20


@attrs.frozen(eq=False)
class DensityAdaptationState(AdaptiveState):
    """Refits a density to the chains' recent points, at doubling intervals.

    Attributes:
        density: The last fitted density; None before the first fit.
        interval: The number of generations from the last fit to the next.
        n_generations: The number of those that have passed.
        recent_points: Evenly spaced generations since the last fit, each of shape `(n, d)`.
    """

    density: Shape | None
    interval: int
    n_generations: int = 0
    recent_points: tuple[Array, ...] = ()

    def update(self, transition: Transition) -> "DensityAdaptationState":
        count, recent = self.n_generations + 1, self.recent_points
        if count % -(-self.interval // _MAX_STORED_GENERATIONS) == 0:
            recent = (*recent, transition.after)
        if count < self.interval:
            return DensityAdaptationState(self.density, self.interval, count, recent)
        rng = np.random.default_rng(count)
        shape = refit_density(np.array(recent), self.density, _DEFENSIVE_WEIGHT, True, rng)
        return DensityAdaptationState(shape, 2 * self.interval)


@attrs.frozen
class FittedProposal(Proposal):
    """A move that needs a fitted density, a `Shape`.

    `Scout` and `Rounds` supply theirs. Without either, or a `shape` from the user, it fits its own
    during warm-up, and falls back on `DifferentialEvolution` until the first fit.
    """

    shape: Shape | None = attrs.field(
        default=None, validator=validate_instance(Shape, optional=True), repr=False
    )

    @property
    def n_donors(self) -> int:
        return _FALLBACK_MOVE.n_donors if self.shape is None else 0

    @abstractmethod
    def propose_from(self, shape: Shape, x: Array, rng: Rng) -> Proposed:
        """As `propose`, given the fitted density `shape`."""

    def propose(self, x: Array, donors: Donors, rng: Rng) -> Proposed:
        if self.shape is None:
            return _FALLBACK_MOVE.propose(x, donors, rng)
        if self.shape.dimension != x.shape[1]:
            raise ValueError(
                f"{self.label}: shape has {self.shape.dimension} dimensions, "
                f"and the move has {x.shape[1]}"
            )
        with np.errstate(all="ignore"):  # a proposal that overflows is rejected
            return self.propose_from(self.shape, x, rng)

    def initial_adaptive_state(self, x: Array) -> DensityAdaptationState | None:
        n, d = x.shape
        interval = max(_MIN_FIRST_INTERVAL, _FIRST_FIT_DRAWS * (d + 3) // n)
        return None if self.shape else DensityAdaptationState(None, interval)

    def fix(self, adaptive_state: DensityAdaptationState) -> "FittedProposal":
        return attrs.evolve(self, shape=adaptive_state.density)
