"""What the chains visit and propose during the adaptation windows."""

from collections.abc import Callable

import attrs
import numpy as np

from demetropolis.core.arrays import Array
from demetropolis.core.sampler import Sampler
from demetropolis.core.stage import Population, Warmup
from demetropolis.core.state import State

_MAX_JUMP = 1e60  # keeps squares finite on an improper posterior
_BLOCK_SIZE = 32  # generations that are joined into one array
# A history is thinned once it exceeds both of these sizes, and this many points per column.
_MIN_THINNED_GENERATIONS, _MIN_THINNED_POINTS, _POINTS_PER_COLUMN = 200, 8000, 60


@attrs.frozen(eq=False)
class EvaluatedPoints:
    """Unconstrained points, shape `(..., d)`, with their log densities, shape `(...)`."""

    points: Array
    log_density: Array

    def __len__(self) -> int:
        return len(self.points)

    def __getitem__(self, index: slice | Array) -> "EvaluatedPoints":
        return EvaluatedPoints(self.points[index], self.log_density[index])

    def flatten(self) -> "EvaluatedPoints":
        """Return the points with one leading axis."""
        d = self.points.shape[-1]
        return EvaluatedPoints(self.points.reshape(-1, d), self.log_density.reshape(-1))


@attrs.frozen(eq=False)
class WindowHistory:
    """The recorded generations of the recent windows.

    A generation is stored as one array `(2, chain, d + 1)`, which keeps a checkpoint small:
    the visited and the proposed points, each followed by its log density.

    Attributes:
        blocks: Earlier generations, several per array.
        recent: The latest generations.
        window_start: The index of the current window's first generation.
        stride: The number of generations per recorded one.
    """

    blocks: tuple[Array, ...] = ()
    recent: tuple[Array, ...] = ()
    window_start: int = 0
    stride: int = 1

    def __len__(self) -> int:
        return sum(map(len, self.blocks)) + len(self.recent)

    def append_generation(self, visited: State, proposed: State) -> "WindowHistory":
        """Return the history with one more generation."""
        row = np.empty((2, len(visited), visited.x.shape[1] + 1))
        for part, state in zip(row, (visited, proposed), strict=True):
            part[:, :-1], part[:, -1] = state.x, state.log_density
        if len(self.recent) < _BLOCK_SIZE:
            return WindowHistory(self.blocks, (*self.recent, row), self.window_start, self.stride)
        blocks = (*self.blocks, np.array(self.recent))
        return WindowHistory(blocks, (row,), self.window_start, self.stride)

    def _join_blocks(self) -> Array:
        return np.concatenate([*self.blocks, *([np.array(self.recent)] if self.recent else [])])

    def get_points(self, start: int = 0) -> tuple[EvaluatedPoints, EvaluatedPoints]:
        """Return the visited and the proposed points from index `start`: `(generation, chain)`."""
        visited, proposed = self._join_blocks()[start:].swapaxes(0, 1)
        return (
            EvaluatedPoints(visited[..., :-1], visited[..., -1]),
            EvaluatedPoints(proposed[..., :-1], proposed[..., -1]),
        )

    def limit_size(self) -> "WindowHistory":
        """Return the history without every other generation, if it has grown large."""
        rows = self._join_blocks()
        n, _, n_chains, n_columns = rows.shape
        max_points = max(_MIN_THINNED_POINTS, _POINTS_PER_COLUMN * n_columns)
        if n < _MIN_THINNED_GENERATIONS or n * n_chains < max_points:
            return self
        return WindowHistory((rows[::2].copy(),), (), (self.window_start + 1) // 2, 2 * self.stride)

    def replace_visited(self, replace: Callable[[Array], Array]) -> "WindowHistory":
        """Return the history with `replace` applied to the visited rows, shape `(n, d + 1)`.

        A row that it changes counts as proposed too.
        """
        rows = self._join_blocks()
        visited = rows[:, 0]
        new = replace(visited.reshape(-1, visited.shape[2])).reshape(visited.shape)
        rows = np.where((new != visited).any(2)[:, None, :, None], new[:, None], rows)
        return WindowHistory((rows,), (), self.window_start, self.stride)

    def start_window(self, n_discarded: int) -> "WindowHistory":
        """Return the history for the next window, without its first `n_discarded` generations."""
        kept = self._join_blocks()[n_discarded:].copy()
        return WindowHistory((kept,), (), len(kept), self.stride)


@attrs.frozen(eq=False)
class MoveCounters:
    """The performance of each move in the current window.

    Attributes:
        n_proposed: Shape `(move,)`.
        n_accepted: Shape `(move,)`.
        squared_jump_distance: Summed over all proposals, shape `(move, d)`.
    """

    n_proposed: Array
    n_accepted: Array
    squared_jump_distance: Array

    @classmethod
    def create_empty(cls, sampler: Sampler, population: Population) -> "MoveCounters":
        """Return the counters before any move."""
        n_moves, d = len(sampler.moves()), population.state.x.shape[1]
        return cls(np.zeros(n_moves), np.zeros(n_moves), np.zeros((n_moves, d)))

    def count_generation(self, warmup: Warmup) -> "MoveCounters":
        """Return the counters with `warmup.transitions` added."""
        n_proposed, n_accepted = self.n_proposed.copy(), self.n_accepted.copy()
        distance = self.squared_jump_distance.copy()
        for index, transition in warmup.transitions:
            start, end = (to_unconstrained(s, warmup).x for s in (transition.start, transition.end))
            n_proposed[index] += len(transition.accepted)
            n_accepted[index] += np.count_nonzero(transition.accepted)
            jumps = np.minimum(np.abs(end - start), _MAX_JUMP)
            distance[index] += np.add.reduce(jumps**2)
        return MoveCounters(n_proposed, n_accepted, distance)


def to_unconstrained(state: State, warmup: Warmup) -> State:
    """Return a move's state as the chains have it, whatever coordinates the move works in."""
    views = [state]
    while (outer := views[-1].outer) is not None:
        views.append(outer)
    return views[-2 if warmup.target.model.transformed else -1]
