"""The changes of coordinates that the engine applies to a move: temperature and constraints."""

from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from demetropolis.core.arrays import Array, Rng, make_read_only_view
from demetropolis.core.donors import Donors
from demetropolis.core.sampler import AdaptiveState, Phases, Sampler
from demetropolis.core.state import State
from demetropolis.core.target import Coordinates, Target
from demetropolis.core.validation import check_count
from demetropolis.core.wrapper import Wrapper, phases_through
from demetropolis.model import Model


@attrs.frozen
class TemperedCoordinates(Coordinates):
    """The likelihood raised to the power `beta`. Priors and Jacobians stay as they are."""

    beta: float

    def enter(self, state: State) -> State:
        likelihood = np.where(state.log_density > -np.inf, state.likelihood, 0.0)
        return State(state.x, state.log_density - likelihood + self.beta * likelihood, state)


@attrs.frozen
class ConstrainedMove(Wrapper, Coordinates):
    """Runs a move in constrained space, where the density has no Jacobian."""

    model: Model

    @property
    def label(self) -> str:
        return self.sampler.label

    @property
    def has_candidates(self) -> bool:
        return self.sampler.has_candidates

    def draw_candidates(self, n_chains: int, rng: Rng) -> Array | None:
        points = self.sampler.draw_candidates(n_chains, rng)
        return None if points is None else self.model.to_unconstrained(points, rng)

    def enter(self, state: State) -> State:
        with np.errstate(invalid="ignore"):
            log_density = state.log_density - self.model.log_jacobian(state.x)
        return State(state.natural.x, np.where(np.isnan(log_density), -np.inf, log_density), state)

    def inward(self, points: Array) -> Array:
        return self.model.to_natural(points)

    def outward(self, points: Array, origins: Callable[[], Array], rng: Rng) -> Array:
        return self.model.to_unconstrained(points, rng)

    def initial_adaptive_state(self, x: Array) -> AdaptiveState | None:
        return self.sampler.initial_adaptive_state(make_read_only_view(self.inward(x)))

    def phases(self, state: State, target: Target, donors: Donors, rng: Rng) -> Phases:
        return phases_through(self, self.sampler, state, target, donors, rng)


def wrap_for_space(move: Sampler, model: Any) -> Sampler:
    """Validate the declarations of `move`, and wrap it if it needs `model`'s constrained space."""
    check_count(f"{move.label}.n_donors", move.n_donors, 0)
    if move.space not in ("unconstrained", "natural"):
        raise ValueError(
            f'{move.label}.space must be "unconstrained" or "natural"; got {move.space!r}'
        )
    return ConstrainedMove(move, model) if move.space == "natural" and model.transformed else move
