"""The base of every transition, and of what it learns during warm-up."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from demetropolis.core.arrays import Array, Rng
from demetropolis.core.batching import run_coroutine
from demetropolis.core.donors import Donors
from demetropolis.core.state import State, Transition
from demetropolis.core.target import Request, Target

# A step as a coroutine: it yields each batch of points, and returns the state and the transition.
Phases: TypeAlias = Generator[Request, State, tuple[State, Transition]]


if TYPE_CHECKING:
    _overridable_property = property
else:

    class _overridable_property:
        """A property that an instance attribute can override: `self.n_donors = 2`."""

        def __init__(self, getter):
            self._getter, self.__doc__ = getter, getter.__doc__

        def __get__(self, instance, owner=None):
            return self if instance is None else self._getter(instance)


class AdaptiveState(ABC):
    """What a sampler has learnt so far. Make it a frozen attrs class of numbers and arrays."""

    @abstractmethod
    def update(self, transition: Transition) -> "AdaptiveState":
        """The next state, after a generation in which its sampler moved the chains."""


class Sampler(ABC):
    """Any transition of the chains that leaves the target unchanged. Only `step` is required."""

    @_overridable_property
    def space(self) -> str:
        """The coordinates to work in: "unconstrained", or "natural" for the user's units."""
        return "unconstrained"

    @_overridable_property
    def n_donors(self) -> int:
        """The maximum number of donors that the sampler picks for one chain."""
        return 0

    @_overridable_property
    def label(self) -> str:
        """What the result calls this sampler."""
        return type(self).__name__

    @_overridable_property
    def has_candidates(self) -> bool:
        """Whether `draw_candidates` gives the points of a step, so that they can be prefetched."""
        return False

    def draw_candidates(self, n_chains: int, rng: Rng) -> Array | None:
        """The points that a step will evaluate first, if they do not depend on the chains.

        Workers then evaluate them generations ahead. A wrong answer costs time and unused
        evaluations, and never changes the draws.

        Args:
            n_chains: The number of moving chains.
            rng: In the state in which the step will receive it. Draw from it as the step does.

        Returns:
            The points, `(n_chains, d)`, or None if they depend on the chains after all.
        """
        return None

    @abstractmethod
    def step(self, state: State, target: Target, donors: Donors, rng: Rng) -> State:
        """The chains' next state: `target(points)`, or a choice between such and `state`."""

    def step_warmup(self, state: State, target: Target, donors: Donors, rng: Rng) -> State:
        """The step to take during warm-up."""
        return self.step(state, target, donors, rng)

    def prepare(self, model: Any) -> "Sampler":
        """The sampler to run on `model`; raises if there is none. Called once, at the start."""
        return self

    def initial_adaptive_state(self, x: Array) -> AdaptiveState | None:
        """Where learning starts, given the starting points; None if there is nothing to learn."""
        return None

    def fix(self, adaptive_state: Any) -> "Sampler":
        """The sampler to use, given what has been learnt so far."""
        return self

    # A sampler that chooses among others overrides these three, as `Scheme` does.

    def moves(self) -> "tuple[Sampler, ...]":
        """The samplers to choose among. Each keeps its own adaptive state and statistics."""
        return (self,)

    def choose(self, rng: Rng) -> Sequence[int]:
        """Which of `moves()` run in this generation, in order."""
        return (0,)

    def with_moves(self, moves: "Iterator[Sampler]") -> "Sampler":
        """This sampler with each of its moves replaced by the next of `moves`."""
        return next(moves)


class PhasedSampler(Sampler):
    """A sampler that yields its batches, so that several groups of chains can share each one."""

    @abstractmethod
    def phases(self, state: State, target: Target, donors: Donors, rng: Rng) -> Phases:
        """The step as a generator: write `(yield target.request(points))` for `target(points)`."""

    def step(self, state: State, target: Target, donors: Donors, rng: Rng) -> State:
        return run_coroutine(self.phases(state, target, donors, rng), target)[0]


def phases_of(sampler: Sampler, state: State, target: Target, donors: Donors, rng: Rng) -> Phases:
    """The step of any sampler as phases, which is how one sampler runs another."""
    cls: Any = type(sampler)
    # A subclass that overrides `step` or `step_warmup` expects that method to run, not `phases`.
    if cls.step is PhasedSampler.step and (
        cls.step_warmup is Sampler.step_warmup or not target.warming_up
    ):
        phases: Phases = cls.phases(sampler, state, target, donors, rng)
        return phases
    return _wrap_step(sampler, state, target, donors, rng)


def _wrap_step(sampler: Sampler, state: State, target: Target, donors: Donors, rng: Rng) -> Phases:
    """Run `sampler.step` as a coroutine that yields nothing, and validate its result."""
    yield from ()
    step = sampler.step_warmup if target.warming_up else sampler.step
    end = step(state, target, donors, rng)
    if not (
        isinstance(end, State) and end.x.shape == state.x.shape and _have_same_structure(end, state)
    ):
        got = f"one of shape {end.x.shape}" if isinstance(end, State) else type(end).__name__
        raise TypeError(
            f"{sampler.label}.step must return a State of shape {state.x.shape} that comes from "
            f"target(points) or state.where(...); it returned {got}"
        )
    if not np.isfinite(end.log_density).all():
        raise ValueError(
            f"{sampler.label}.step moved a chain to a point of zero density, "
            f"{end.natural.x[~np.isfinite(end.log_density)][0]}: keep such a chain where it was"
        )
    return end, Transition(state, end, end, (end.x != state.x).any(1), {})


def _have_same_structure(a: State, b: State) -> bool:
    """Return True if both states have the same chain of coordinates and optional fields."""
    if a.outer is not None and b.outer is not None:
        return _have_same_structure(a.outer, b.outer)
    return (
        a.outer is b.outer
        and (a.log_likelihood is None) == (b.log_likelihood is None)
        and bool(a.derived) == bool(b.derived)
    )
