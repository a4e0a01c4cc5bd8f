"""Donors from the chains' own past."""

import math

import attrs
import numpy as np

from demetropolis.core.stage import ArchiveState
from demetropolis.core.state import State
from demetropolis.core.validation import validate_count, validate_flag

# The default capacity is the largest of these; empirical.
_MIN_CAPACITY, _CAPACITY_PER_PARAMETER, _CAPACITY_PER_CHAIN = 2000, 100, 10
_SEEDS_PER_PARAMETER = 10  # as in ter Braak and Vrugt (2008)

# A point is part of the initial transient if its log density is d + SLOPE * sqrt(d) + OFFSET
# below every chain's. A Gaussian's log density has standard deviation sqrt(d / 2).
_TRANSIENT_SLOPE, _TRANSIENT_OFFSET = 5, 5


@attrs.frozen
class Archive:
    """Past points of the chains, to take differences of (ter Braak and Vrugt 2008).

    During warm-up it drops early points whose log density is far below every chain's, so that
    wide starts do not stall the run; unless it grows, it keeps only the second half of the rest.
    When full, it drops every other generation and doubles its thinning.

    Args:
        thin: The generations between additions of all chains.
        capacity: The maximum number of points. By default the largest of 2,000, 100 per
            parameter and 10 per chain.
        seeds: The initial number of points. By default 10 per parameter.
        grow: Keep adding after warm-up, as the published algorithms do. The chain is then
            valid only in the limit.
        refill: When full during warm-up, overwrite the oldest points instead of thinning.
    """

    thin: int = attrs.field(default=10, validator=validate_count())
    capacity: int | None = attrs.field(
        default=None, validator=attrs.validators.optional(validate_count(2))
    )
    seeds: int | None = attrs.field(
        default=None, validator=attrs.validators.optional(validate_count(2))
    )
    grow: bool = attrs.field(default=False, validator=validate_flag)
    refill: bool = attrs.field(default=False, validator=validate_flag)

    def room(self, n_chains: int, dimension: int) -> int:
        """Return the capacity for `n_chains` chains and `dimension` parameters."""
        return self.capacity or max(
            _MIN_CAPACITY,
            _CAPACITY_PER_PARAMETER * dimension,
            _CAPACITY_PER_CHAIN * n_chains,
            2 * (self.seeds or 0),
        )

    def n_seeds(self, n_chains: int, dimension: int, n_donors: int) -> int:
        """Return the initial size; raise if it is too small for `dimension` or `n_donors`."""
        min_seeds, capacity = max(dimension + 1, n_donors), self.room(n_chains, dimension)
        if capacity < 2 * (min_seeds + n_chains):
            raise ValueError(
                f"Archive: a capacity of {capacity} is too small for {n_chains} chains, "
                f"{dimension} parameters and {n_donors} donors per move; "
                f"give at least {2 * (min_seeds + n_chains)}"
            )
        if self.seeds is not None and not min_seeds <= self.seeds <= capacity:
            raise ValueError(
                f"Archive: seeds must be from {min_seeds}, to span the parameters and supply "
                f"the donors, to the capacity, {capacity}; got {self.seeds}"
            )
        return self.seeds or min(
            max(_SEEDS_PER_PARAMETER * dimension, 2 * n_donors, n_chains), capacity // 2
        )

    def update(
        self, archive: ArchiveState, chains: State, generation: int, warming_up: bool
    ) -> ArchiveState:
        """Return `archive` after `generation`, with the points of `chains` added if due."""
        if generation % (self.thin << archive.halvings) or not (warming_up or self.grow):
            return archive
        n, d = chains.x.shape
        capacity, halvings = self.room(n, d), archive.halvings
        first = self._count_expired_points(archive, chains, generation) if warming_up else 0
        if warming_up and self.refill:
            first = max(first, len(archive.points) + n - capacity)
        points = np.concatenate([archive.points[first:], chains.x])
        log_density = np.concatenate([archive.log_density[first:], chains.log_density])
        if len(points) > capacity:
            # Drop whole generations, counted from the newest, so that every chain is represented.
            keep = np.arange(len(points))[::-1] // n % 2 == 0
            points, log_density, halvings = points[keep], log_density[keep], halvings + 1
        return ArchiveState(points, log_density, min(archive.floor, capacity // 2), halvings)

    def _count_expired_points(self, archive: ArchiveState, chains: State, generation: int) -> int:
        """Return how many of the oldest points of `archive` to drop during warm-up."""
        n, d = chains.x.shape
        odd = generation // (self.thin << archive.halvings) % 2
        # A growing archive dilutes its early points anyway, and may be the only record of a mode.
        n_old = 0 if self.grow else (n + odd) // 2
        # Only a prefix is dropped for its density, so that a broad mode of low density is kept
        # while the chains still visit it.
        max_deficit = d + _TRANSIENT_SLOPE * math.sqrt(d) + _TRANSIENT_OFFSET
        is_near = archive.log_density > chains.log_density.min() - max_deficit
        n_transient = int(is_near.argmax()) if is_near.any() else len(is_near)
        return max(0, min(max(n_old, n_transient), len(is_near) + n - archive.floor, len(is_near)))
