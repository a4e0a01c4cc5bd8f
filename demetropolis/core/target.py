"""The density as a sampler sees it, and changes of coordinates in front of it."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from demetropolis.core.arrays import Array, Rng
from demetropolis.core.state import State

# Unconstrained points to evaluate, and a map from their state to the requester's coordinates.
Request: TypeAlias = tuple[Array, Callable[[State], State]]


class Coordinates(ABC):
    """A change of coordinates or of density: a block, constrained space, or a temperature."""

    @abstractmethod
    def enter(self, state: State) -> State:
        """Return `state` in these coordinates, with `state` itself as its `outer`."""

    def inward(self, points: Array) -> Array:
        """Map outer `points`, with any leading axes, to these coordinates."""
        return points

    def outward(self, points: Array, origins: Callable[[], Array], rng: Rng) -> Array:
        """Invert `inward`. `origins()` returns the current outer point of each row's chain."""
        return points


class Target:
    """Evaluates points for a sampler: counts, tempers and distributes the evaluations.

    Attributes:
        model: The `Model` being sampled.
        warming_up: Whether this generation is part of warm-up.
        beta: The inverse temperature, which an exact conditional draw must allow for.
    """

    def __init__(
        self,
        evaluate: Callable[[Array], State],
        model: Any,
        warming_up: bool,
        evaluator: Any = None,
    ):
        self.evaluate, self._evaluator = evaluate, evaluator
        self.model = model
        self.warming_up = warming_up
        self.beta = 1.0

    def __call__(self, points: Array, rows: Array | None = None) -> State:
        """Return the state of `points`, `(m, d)`, at the cost of at most m evaluations.

        `rows` says which of the moving chains each point is for. Only a sampler inside a `Block`
        needs it, and only if the points are not one or more repeats of all those chains in order.
        """
        unconstrained, to_local_state = self.request(points, rows)
        return to_local_state(self.evaluate(unconstrained))

    @property
    def evaluations(self) -> Any:
        """The run's `EvaluationLog` up to the last call. It is the same after resuming."""
        return self._evaluator.evaluations

    def evaluate_without_derived(self, points: Array, rows: Array | None = None) -> State:
        """As a call, but without derived quantities, which then take no memory.

        A chain must not move to the state that this returns.
        """
        with self._evaluator.omit_derived() if self._evaluator else contextlib.nullcontext():
            return self(points, rows)

    def request(self, points: Array, rows: Array | None = None) -> Request:
        """Prepare a call without evaluating, so that several requests can share one batch."""
        return points, _return_unchanged

    def through(self, coordinates: Coordinates, state: State, rng: Rng) -> "Target":
        """Return this target in `coordinates`, for the chains that are at `state`."""
        return _TransformedTarget(self, coordinates, state, rng)


def _return_unchanged(state: State) -> State:
    return state


class _TransformedTarget(Target):
    def __init__(self, outer: Target, coordinates: Coordinates, state: State, rng: Rng):
        super().__init__(outer.evaluate, outer.model, outer.warming_up, outer._evaluator)
        self.beta = outer.beta
        self._outer, self._coordinates, self._x, self._rng = outer, coordinates, state.x, rng

    def request(self, points: Array, rows: Array | None = None) -> Request:
        def get_origins() -> Array:
            if rows is not None:
                return self._x[rows]
            n_repeats, remainder = divmod(len(points), len(self._x))
            if remainder:
                raise ValueError(
                    f"target got {len(points)} points for {len(self._x)} chains: "
                    "call target(points, rows) to say which chain each point is for"
                )
            return np.tile(self._x, (n_repeats, 1))

        outer_points = self._coordinates.outward(np.asarray(points, float), get_origins, self._rng)
        unconstrained, to_local_state = self._outer.request(outer_points, rows)
        return unconstrained, lambda state: self._coordinates.enter(to_local_state(state))
