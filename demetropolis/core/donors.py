"""The points that differential-evolution moves take differences of."""

import functools
from collections.abc import Callable

import attrs
import numpy as np

from demetropolis.core.arrays import Array, Rng, make_read_only_view

_SPREAD_SAMPLE_SIZE = 128  # a standard deviation from this many normal points is within about 6%
_SPREAD_SAMPLE_INDICES = np.arange(_SPREAD_SAMPLE_SIZE)


@attrs.frozen(eq=False, slots=False)
class DonorSet:
    """A set of donors.

    Attributes:
        points: The donors in unconstrained space, shape `(m, d)`.
        convert: Maps points to the move's coordinates, if those differ.
    """

    points: Array
    convert: Callable[[Array], Array] | None = None

    @functools.cached_property
    def spread(self) -> Array:
        """The standard deviation of an evenly spaced sample of the points, shape `(d,)`."""
        sample = self.points
        if len(sample) > _SPREAD_SAMPLE_SIZE:
            sample = sample.take(_SPREAD_SAMPLE_INDICES * len(sample) // _SPREAD_SAMPLE_SIZE, 0)
        if self.convert is not None:
            sample = self.convert(sample)
        centred = sample - np.add.reduce(sample) / len(sample)
        return make_read_only_view(np.sqrt(np.add.reduce(centred * centred) / len(sample)))


@functools.lru_cache(64)
def _count_remaining_donors(size: int, k: int, n: int) -> Array:
    """Return how many of `size` donors remain before each of `k` picks, for `n` chains.

    The shape is `(k, n)`, because a product that broadcasts takes three times as long.
    """
    if not 0 < k <= size:
        raise ValueError(
            f"donors.pick({k}) needs {k} donors, and there are {size}: "
            f"declare n_donors = {k} on the sampler, so that the run is set up for it"
        )
    return np.arange(size, size - k, -1.0).repeat(n).reshape(k, n)


class Donors:
    """The donors available to a move, and information about the moving chains.

    Attributes:
        chains: The indices of the moving chains, `(n,)`.
        log_density: Their log densities, as the move's own `State` has them.
    """

    __slots__ = ("_pool", "_rng", "chains", "log_density")

    def __init__(self, pool: DonorSet, chains: Array, log_density: Array, rng: Rng):
        self._pool = pool
        self._rng = rng
        self.chains = chains
        self.log_density = log_density

    def pick(self, k: int) -> Array:
        """Return `k` distinct donors per moving chain, in random order, shape `(k, n, d)`."""
        pool, n = self._pool, len(self.chains)
        uniforms = self._rng.random((k, n))
        uniforms *= _count_remaining_donors(len(pool.points), k, n)
        index = uniforms.astype(np.intp)
        # Each row indexes the donors that earlier rows did not pick, so skip the picked ones.
        for row in range(k - 2, -1, -1):
            later_rows = index[row + 1 :] if row < k - 2 else index[-1]  # 1-D is faster
            later_rows += later_rows >= index[row]
        points = pool.points.take(index, 0)
        return points if pool.convert is None else pool.convert(points)

    @property
    def spread(self) -> Array:
        """The donors' standard deviation per parameter, shape `(d,)`."""
        return self._pool.spread

    def for_rows(self, rows: Array, log_density: Array) -> "Donors":
        """Return the same donors for the moving chains `rows`, at points with `log_density`."""
        return Donors(self._pool, self.chains[rows], log_density, self._rng)

    def converted(self, convert: Callable[[Array], Array], log_density: Array) -> "Donors":
        """Return the same donors mapped by `convert`, with `log_density` in those coordinates."""
        first = self._pool.convert
        composed = convert if first is None else lambda points: convert(first(points))
        return Donors(DonorSet(self._pool.points, composed), self.chains, log_density, self._rng)
