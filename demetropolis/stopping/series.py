"""The quantities that a statistical rule checks, with thinning and screening."""

from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from demetropolis.core.arrays import Array
from demetropolis.diagnostics.layout import is_nonconstant

# The screening of `worst_first`; the sizes are empirical.
_SCREEN_PROBABILITIES = np.array([0.05, 0.5, 0.95])  # those of bulk and tail ESS
_N_SCREEN_SEGMENTS = 32
_MAX_QUANTILE_CHAINS, _N_QUANTILE_DRAWS = 64, 400  # the subsample that estimates the quantiles
_MIN_INDICATOR_VARIANCE = 1e-12  # avoids 0 / 0 for a constant indicator


@attrs.frozen(eq=False)
class Series:
    """The values that a statistical rule checks.

    Attributes:
        values: `(chain, draw, quantity)`.
        names: One for each quantity.
        integer: Which quantities are declared integers, and so may be constant.
        stride: The thinning interval, relative to the run's draws.
        among: The total number of monitored quantities, of which these may be a subset.
    """

    values: Array
    names: Sequence[str]
    integer: Array
    stride: int = 1
    among: int = attrs.Factory(lambda self: len(self.names), takes_self=True)

    @classmethod
    def of_draws(cls, draws: Array, layout: Any, moving: bool = True) -> "Series":
        """Return the series of a model's parameters.

        Args:
            draws: The draws, shape `(chain, draw, dimension)`.
            layout: The model's `layout`.
            moving: Whether any proposal was accepted. If not, a constant integer counts as stuck.
        """
        sizes = [int(np.prod(shape)) for shape in layout.shapes]
        return cls(draws, layout.labels, np.repeat(layout.integer, sizes) & moving)

    def columns(self, which: Array) -> "Series":
        """Return the quantities with the indices `which`."""
        names = [self.names[index] for index in which]
        values = self.values[:, :, which]
        return Series(values, names, self.integer[which], self.stride, self.among)

    def later_half(self) -> "Series":
        """Return the second half of each chain."""
        return attrs.evolve(self, values=self.values[:, self.values.shape[1] // 2 :])

    def thinned(self, least: int, least_per_chain: int) -> "Series":
        """Thin evenly, to at least `least` draws in total and `least_per_chain` per chain."""
        n_chains, n_draws, _ = self.values.shape
        stride = max(1, min(n_chains * n_draws // least, n_draws // least_per_chain))
        values = self.values[:, (n_draws - 1) % stride :: stride]
        return attrs.evolve(self, values=values, stride=stride * self.stride)

    def still(self) -> Array:
        """Return which chains are constant, shape `(chain, quantity)`."""
        still = self.values[:, 0] == self.values[:, -1]
        chain, quantity = np.nonzero(still)
        still[chain, quantity] = ~is_nonconstant(self.values[chain, :, quantity])
        return np.asarray(still)

    @property
    def n_stretches(self) -> int:
        """The number of chain segments that `worst_first` compares."""
        n_chains, n_draws, _ = self.values.shape
        return int(n_chains * min(max(2, _N_SCREEN_SEGMENTS // n_chains), n_draws // 2))

    def worst_first(self) -> Array:
        """Order the quantities by how much chain segments differ in their centre or tails.

        It counts draws on each side of three quantiles, so that no outlier can hide a difference.
        """
        n_chains, n_draws, size = self.values.shape
        n_segments = self.n_stretches // n_chains
        length = n_draws // n_segments
        chain_stride = 1 + n_chains // _MAX_QUANTILE_CHAINS
        draw_stride = 1 + n_draws * min(n_chains, _MAX_QUANTILE_CHAINS) // _N_QUANTILE_DRAWS
        subsample = self.values[::chain_stride, ::draw_stride]
        ordered = np.sort(subsample.reshape(-1, size), axis=0)
        indices = (_SCREEN_PROBABILITIES * len(ordered)).astype(int)
        low, middle, high = ordered[indices, :, None, None]
        # With the draws last, which NumPy compares and counts several times faster.
        x = np.ascontiguousarray(self.values[:, : n_segments * length].transpose(2, 0, 1))
        x = x.reshape(size, -1, length)
        dispersion = np.zeros(size)
        for side in (x <= low, x <= middle, x < high):
            fractions = side.sum(2, dtype=np.int32).T / length
            mean_fraction = fractions.mean(0)
            variance = mean_fraction * (1 - mean_fraction) + _MIN_INDICATOR_VARIANCE
            dispersion = np.maximum(dispersion, fractions.var(0) / variance)
        return np.argsort(-dispersion, kind="stable")
