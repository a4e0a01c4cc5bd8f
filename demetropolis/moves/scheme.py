"""Weighted mixtures and sequences of samplers."""

import bisect
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import numpy as np

from demetropolis.core.arrays import Rng
from demetropolis.core.batching import run_coroutine
from demetropolis.core.donors import Donors
from demetropolis.core.sampler import Sampler, phases_of
from demetropolis.core.state import State
from demetropolis.core.target import Target
from demetropolis.core.validation import check_instance, to_floats, validate_flag


def _to_members(members: Any) -> tuple[Sampler, ...]:
    if not isinstance(members, Sequence) or not members:
        raise ValueError(f"Scheme: members must be a list of one or more samplers; got {members!r}")
    for index, member in enumerate(members):
        check_instance(f"Scheme: members[{index}]", member, Sampler)
    return tuple(members)


def _to_weights(weights: Any) -> tuple[float, ...] | None:
    if weights is None:
        return None
    values = to_floats(weights)
    if values.ndim != 1 or not (np.isfinite(values).all() and (values >= 0).all() and values.any()):
        raise ValueError(
            f"Scheme: weights must be finite, not negative, and not all zero; got {weights!r}"
        )
    return tuple(values.tolist())


@attrs.frozen
class Scheme(Sampler):
    """Draws one of its members for each generation, or runs them all in turn.

    Schemes nest, and every member keeps its own adaptive state.

    Args:
        members: Any samplers.
        weights: How often each is drawn, in any unit. By default equally often.
        in_turn: Run every member in each generation, in order, as a Gibbs sweep does.
    """

    members: tuple[Sampler, ...] = attrs.field(converter=_to_members)
    weights: tuple[float, ...] | None = attrs.field(default=None, converter=_to_weights)
    in_turn: bool = attrs.field(default=False, validator=validate_flag, kw_only=True)

    def __attrs_post_init__(self) -> None:
        if self.weights is not None and len(self.weights) != len(self.members):
            raise ValueError(
                f"Scheme: {len(self.weights)} weights for {len(self.members)} members; "
                "give one weight for each member"
            )
        if self.weights is not None and self.in_turn:
            raise ValueError(
                "Scheme: members that run in turn take no weights; omit weights or in_turn"
            )

    @functools.cached_property
    def _cumulative_probabilities(self) -> list[float]:
        weights = self.weights or [1.0] * len(self.members)
        totals = list(itertools.accumulate(weight / max(weights) for weight in weights))
        return [total / totals[-1] for total in totals[:-1]]

    @functools.cached_property
    def _offsets(self) -> list[int]:
        return [0, *itertools.accumulate(len(member.moves()) for member in self.members)]

    @property
    def n_donors(self) -> int:
        return max(member.n_donors for member in self.members)

    def prepare(self, model: Any) -> "Scheme":
        return attrs.evolve(self, members=[member.prepare(model) for member in self.members])

    def moves(self) -> tuple[Sampler, ...]:
        return tuple(move for member in self.members for move in member.moves())

    def choose(self, rng: Rng) -> Sequence[int]:
        if self.in_turn:
            members = zip(self._offsets, self.members, strict=False)
            return [offset + move for offset, member in members for move in member.choose(rng)]
        index = bisect.bisect_right(self._cumulative_probabilities, rng.random())
        offset = self._offsets[index]
        return [offset + move for move in self.members[index].choose(rng)]

    def with_moves(self, moves: Iterator[Sampler]) -> "Scheme":
        return attrs.evolve(self, members=[member.with_moves(moves) for member in self.members])

    def step(self, state: State, target: Target, donors: Donors, rng: Rng) -> State:
        # The engine runs the moves directly; this is for samplers that call a scheme.
        moves = self.moves()
        for index in self.choose(rng):
            donors.log_density = state.log_density
            state = run_coroutine(phases_of(moves[index], state, target, donors, rng), target)[0]
        return state
