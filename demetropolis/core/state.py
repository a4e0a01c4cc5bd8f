"""Evaluated points, and the record of one step between them."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from demetropolis.core.arrays import Array

_get_x, _get_log_density, _get_derived_mapping = map(
    operator.attrgetter, ("x", "log_density", "derived")
)


@attrs.frozen(eq=False)
class State:
    """Evaluated points, one row per chain.

    Get new states from `target(points)` and from the methods below, so that each point keeps its
    likelihood and derived quantities.

    Attributes:
        x: The points, `(n, d)`, in the coordinates of the sampler that holds this state.
        log_density: That sampler's target, including temperature and Jacobians, `(n,)`.
        outer: The same points before the last change of coordinates; None in constrained space.
        log_likelihood: The part that temperature scales, where that is not the whole density.
        derived: The derived quantities that the model returned, by name.
    """

    x: Array
    log_density: Array
    outer: "State | None" = None
    log_likelihood: Array | None = None
    derived: Mapping[str, Array] | None = None

    def __attrs_post_init__(self) -> None:
        # By position, which takes half the time of write=False.
        self.x.setflags(False)  # type: ignore[call-arg]
        self.log_density.setflags(False)  # type: ignore[call-arg]

    def __len__(self) -> int:
        return len(self.log_density)

    @property
    def natural(self) -> "State":
        """The same points in constrained space, untempered and without Jacobians."""
        return self if self.outer is None else self.outer.natural

    @property
    def likelihood(self) -> Array:
        """The log likelihood: the model's own value, without the declared priors."""
        natural = self.natural
        return natural.log_density if natural.log_likelihood is None else natural.log_likelihood

    def take(self, rows: Array | slice) -> "State":
        """Return the state of `rows`."""
        return _map_arrays(operator.itemgetter(rows), (self,))

    def where(self, replace: Array, other: "State") -> "State":
        """Return this state, with the rows of `other` where `replace` is true."""
        if self.outer is None and self.log_likelihood is None and not self.derived:
            # The hot path of a plain model. On large arrays np.where takes twice as long.
            rows, x, log_density = replace.nonzero()[0], self.x.copy(), self.log_density.copy()
            x[rows], log_density[rows] = other.x.take(rows, 0), other.log_density[rows]
            return State(x, log_density)
        return _map_arrays(lambda a, b: np.where(replace, b.T, a.T).T, (self, other))

    @staticmethod
    def concatenate(states: Sequence["State"]) -> "State":
        """Return the rows of `states`, in order."""
        return _map_arrays(lambda *arrays: np.concatenate(arrays), states)


def _map_arrays(function: Callable[..., Array], states: Sequence[Any]) -> State:
    """Apply `function` to the corresponding arrays of `states`, in all their coordinates."""
    first = states[0]
    x, log_density = function(*map(_get_x, states)), function(*map(_get_log_density, states))
    if first.outer is not None:
        return State(x, log_density, _map_arrays(function, [s.outer for s in states]))
    likelihood = derived = None
    if first.log_likelihood is not None:
        likelihood = function(*[s.log_likelihood for s in states])
    if templates := next(filter(None, map(_get_derived_mapping, states)), None):
        derived = {
            name: function(*[_get_derived(s, name, template) for s in states])
            for name, template in templates.items()
        }
    return State(x, log_density, None, likelihood, derived)


def _get_derived(state: State, name: str, template: Array) -> Array:
    """Return the quantity `name`, or zeros for a batch whose points were all rejected."""
    if state.derived:
        return state.derived[name]
    return np.zeros((len(state), *template.shape[1:]), template.dtype)


@attrs.frozen(eq=False)
class Transition:
    """The record of one move, in the coordinates that the move works in.

    Attributes:
        start: The state before the move.
        candidate: The state that was proposed.
        end: The state after the move.
        accepted: Which chains accepted their candidate, `(n,)`.
        info: The per-chain arrays that `propose` returned as its third item.
    """

    start: State
    candidate: State
    end: State
    accepted: Array
    info: Mapping[str, Array]

    @property
    def before(self) -> Array:
        """The points before the move, `(n, d)`."""
        return self.start.x

    @property
    def proposed(self) -> Array:
        """The points that were proposed, `(n, d)`."""
        return self.candidate.x

    @property
    def after(self) -> Array:
        """The points after the move, `(n, d)`."""
        return self.end.x

    @staticmethod
    def concatenate(parts: Sequence["Transition"]) -> "Transition":
        """Join the transitions of groups of chains, keeping the `info` keys that all share."""
        shared = [key for key in parts[0].info if all(key in part.info for part in parts)]
        return Transition(
            State.concatenate([part.start for part in parts]),
            State.concatenate([part.candidate for part in parts]),
            State.concatenate([part.end for part in parts]),
            np.concatenate([part.accepted for part in parts]),
            {key: np.concatenate([part.info[key] for part in parts]) for key in shared},
        )
