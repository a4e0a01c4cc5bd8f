"""A move on some of the parameters."""

from collections.abc import Callable, Iterable
from typing import Any

import attrs

from demetropolis.core.arrays import Array, Rng, make_read_only_view
from demetropolis.core.donors import Donors
from demetropolis.core.sampler import AdaptiveState, Phases, Sampler, phases_of
from demetropolis.core.state import State
from demetropolis.core.target import Coordinates, Target
from demetropolis.core.wrapper import Wrapper, phases_through


def _to_parameters(value: Any) -> tuple[str | int, ...]:
    items = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    items = [item.item() if getattr(item, "ndim", None) == 0 else item for item in items]
    if any(type(item) not in (str, int) for item in items):
        raise TypeError(f"Block: parameters must be names or column indices; got {value!r}")
    if not items:
        raise ValueError("Block: parameters is empty; give at least one name or column index")
    return tuple(items)


@attrs.frozen
class _BlockCoordinates(Coordinates):
    """The selected `columns` of the points; the others keep each chain's current values."""

    columns: tuple[int, ...]

    def enter(self, state: State) -> State:
        return State(self.inward(state.x), state.log_density, state)

    def inward(self, points: Array) -> Array:
        return points.take(self.columns, -1)

    def outward(self, points: Array, origins: Callable[[], Array], rng: Rng) -> Array:
        if points.ndim != 2 or points.shape[1] != len(self.columns):
            raise ValueError(
                f"inside this Block, target needs points of shape (m, {len(self.columns)}), with "
                f"the block's parameters only; got {points.shape}"
            )
        all_columns = origins().copy()
        all_columns[:, self.columns] = points
        return all_columns


@attrs.frozen
class Block(Wrapper):
    """Runs a sampler on some parameters, given the others (Metropolis within Gibbs).

    The sampler's points, donors and adaptive state have the block's columns only, in the order
    given here. A `step` that needs the other parameters finds them in `state.natural.x`. Put
    blocks in a `Scheme`, so that every parameter is moved by one of them.

    Args:
        sampler: Any sampler. Each move of a scheme is confined to the block.
        parameters: Names ("beta"), labels ("beta[2]") or column indices; one or a list. They
            refer to the model, also in a block within a block.
    """

    parameters: tuple[str | int, ...] = attrs.field(converter=_to_parameters)
    _columns: tuple[int, ...] = attrs.field(default=(), kw_only=True, repr=False, eq=False)

    @property
    def label(self) -> str:
        return f"Block({self.sampler.label}: {', '.join(map(str, self.parameters))})"

    def prepare(self, model: Any) -> "Block":
        try:
            columns = tuple(model.layout.get_column_indices(self.parameters).tolist())
        except ValueError as error:
            raise ValueError(f"Block: parameters: {error}") from None
        if len(set(columns)) < len(columns):
            duplicate = model.layout.labels[max(columns, key=columns.count)]
            raise ValueError(f"Block: parameters selects {duplicate} twice; give each one once")
        sampler = self.sampler.prepare(model)
        for move in sampler.moves():
            if (inner := _find_outermost_block(move)) and not set(inner._columns) <= set(columns):
                raise ValueError(
                    f"Block: {inner.label} has parameters outside the enclosing block, "
                    f"{list(self.parameters)}; make them separate members of a Scheme"
                )
        return attrs.evolve(self, sampler=sampler, columns=columns)

    def initial_adaptive_state(self, x: Array) -> AdaptiveState | None:
        if not _find_outermost_block(self.sampler):
            x = make_read_only_view(_BlockCoordinates(self._columns).inward(x))
        return self.sampler.initial_adaptive_state(x)

    def phases(self, state: State, target: Target, donors: Donors, rng: Rng) -> Phases:
        if not self._columns:  # called by a user's sampler, which need not pass `prepare` on
            return self.prepare(target.model).phases(state, target, donors, rng)
        if _find_outermost_block(self.sampler):  # its columns are a subset, and index the model
            return phases_of(self.sampler, state, target, donors, rng)
        return phases_through(
            _BlockCoordinates(self._columns), self.sampler, state, target, donors, rng
        )


def _find_outermost_block(move: Sampler) -> Block | None:
    """Return the outermost `Block` among the wrappers of `move`, or None."""
    while isinstance(move, Wrapper) and not isinstance(move, Block):
        move = move.sampler
    return move if isinstance(move, Block) else None
