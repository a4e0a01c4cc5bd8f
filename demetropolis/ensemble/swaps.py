"""Swaps between neighbouring rungs, and their statistics."""

import attrs
import numpy as np

from demetropolis.core.arrays import Array, Rng
from demetropolis.core.proposal import draw_acceptance
from demetropolis.ensemble.ensemble import Populations

_UP, _DOWN = 1, -1


@attrs.frozen(eq=False)
class SwapStatistics:
    """The record of the swaps on one ladder.

    Attributes:
        direction: The direction of each point, shape `(rung, chain)`: up from the cold rung, down
            from the hottest, or 0 until it has been in the cold rung.
        n_proposed: The number of swaps proposed for each pair of neighbours.
        n_accepted: The number of those that were accepted.
        round_trips: The number of trips from the cold rung to the hottest and back.
    """

    direction: Array
    n_proposed: Array
    n_accepted: Array
    round_trips: int = 0

    @classmethod
    def create_empty(cls, n_rungs: int, n_chains: int) -> "SwapStatistics":
        """Return the record of a new ladder."""
        return cls(
            np.zeros((n_rungs, n_chains), np.int8), np.zeros(n_rungs - 1), np.zeros(n_rungs - 1)
        )

    @property
    def rates(self) -> Array:
        """The fraction of swaps accepted, for each pair; NaN before the first proposal."""
        return np.asarray(self.n_accepted / np.where(self.n_proposed > 0, self.n_proposed, np.nan))

    def reset_counts(self, round_trips: int = 0) -> "SwapStatistics":
        """Return the same directions with zero swap counts, and the given `round_trips`."""
        return SwapStatistics(self.direction, 0 * self.n_proposed, 0 * self.n_accepted, round_trips)


def swap_neighbors(
    populations: Populations, statistics: SwapStatistics, generation: int, rng: Rng
) -> tuple[Populations, SwapStatistics]:
    """Propose swaps to the even or the odd pairs of rungs, by the parity of `generation`.

    Chain i swaps only with chain i of the next rung. That keeps the cold chains independent of
    each other, as R-hat and the effective sample size assume.
    """
    rungs, direction = list(populations), statistics.direction.copy()
    n_proposed, n_accepted = statistics.n_proposed.copy(), statistics.n_accepted.copy()
    for low in range(generation % 2, len(rungs) - 1, 2):
        cold, hot = rungs[low : low + 2]
        log_likelihood_difference = hot.state.likelihood - cold.state.likelihood
        is_swapped = draw_acceptance((cold.beta - hot.beta) * log_likelihood_difference, rng)
        n_proposed[low] += len(is_swapped)
        n_accepted[low] += np.count_nonzero(is_swapped)
        rungs[low] = attrs.evolve(cold, state=cold.state.where(is_swapped, hot.state))
        rungs[low + 1] = attrs.evolve(hot, state=hot.state.where(is_swapped, cold.state))
        pair = direction[low : low + 2]
        pair[:] = np.where(is_swapped, pair[::-1], pair)
    round_trips = statistics.round_trips + int(np.count_nonzero(direction[0] == _DOWN))
    direction[0] = _UP
    direction[-1, direction[-1] == _UP] = _DOWN
    return tuple(rungs), SwapStatistics(direction, n_proposed, n_accepted, round_trips)
