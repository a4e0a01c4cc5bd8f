"""Samplers that are built around another sampler."""

from collections.abc import Iterator, Sequence
from typing import Any

import attrs

from demetropolis.core.arrays import Array, Rng
from demetropolis.core.donors import Donors
from demetropolis.core.sampler import AdaptiveState, PhasedSampler, Phases, Sampler, phases_of
from demetropolis.core.state import State
from demetropolis.core.target import Coordinates, Target
from demetropolis.core.validation import validate_instance


@attrs.frozen
class Wrapper(PhasedSampler):
    """Passes adaptation through to `sampler`. Around a scheme, it wraps each move in turn."""

    sampler: Sampler = attrs.field(validator=validate_instance(Sampler))

    @property
    def space(self) -> str:
        return self.sampler.space

    @property
    def n_donors(self) -> int:
        return self.sampler.n_donors

    @property
    def label(self) -> str:
        return f"{type(self).__name__}({self.sampler.label})"

    def prepare(self, model: Any) -> Sampler:
        return attrs.evolve(self, sampler=self.sampler.prepare(model))

    def initial_adaptive_state(self, x: Array) -> AdaptiveState | None:
        return self.sampler.initial_adaptive_state(x)

    def fix(self, adaptive_state: Any) -> Sampler:
        return attrs.evolve(self, sampler=self.sampler.fix(adaptive_state))

    def moves(self) -> tuple[Sampler, ...]:
        return tuple(attrs.evolve(self, sampler=move) for move in self.sampler.moves())

    def choose(self, rng: Rng) -> Sequence[int]:
        return self.sampler.choose(rng)

    def with_moves(self, moves: Iterator[Any]) -> Sampler:
        return attrs.evolve(self, sampler=self.sampler.with_moves(m.sampler for m in moves))


def phases_through(
    coordinates: Coordinates,
    sampler: Sampler,
    state: State,
    target: Target,
    donors: Donors,
    rng: Rng,
    beta: float | None = None,
) -> Phases:
    """Run one step of `sampler` in other coordinates, as a step coroutine.

    Args:
        coordinates: The change of coordinates.
        sampler: The sampler that works in them.
        state: The chains, in the outer coordinates.
        target: The target, in the outer coordinates.
        donors: The donors, in the outer coordinates.
        rng: The only source of random numbers.
        beta: The inverse temperature, if `coordinates` changes that and not the points.
    """
    inner, view = coordinates.enter(state), target.through(coordinates, state, rng)
    if beta is None:
        donors = donors.converted(coordinates.inward, inner.log_density)
    else:
        view.beta, donors.log_density = beta, inner.log_density
    end, transition = yield from phases_of(sampler, inner, view, donors, rng)
    assert end.outer is not None
    return end.outer, transition
