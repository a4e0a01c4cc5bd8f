"""The map between unconstrained coordinates and the constrained (natural) space."""

import copy
import math

import numpy as np

from demetropolis.core.arrays import Array, Rng

_SQRT_HALF = math.sqrt(0.5)

# A transform measures x relative to its bounds. If they are further from zero than these empirical
# distances, a posterior of width 0.1 near zero is lost to rounding, or is too small to be found.
_MAX_DISTANCE_ONE_BOUND = 1e9
_MAX_DISTANCE_TWO_BOUNDS = 1e15
# Larger than any physical quantity in common units, so such a bound stands for infinity.
_PLACEHOLDER_BOUND = 1e60


def _count_bounds(lower: Array, upper: Array) -> Array:
    return np.asarray(np.isfinite(lower).astype(int) + np.isfinite(upper))


def _build_maps(lower: Array, upper: Array) -> "list[_LogMap | _ProbitMap]":
    n_bounds = _count_bounds(lower, upper)
    masks = (_LogMap, n_bounds == 1), (_ProbitMap, n_bounds == 2)
    return [cls(mask, lower, upper) for cls, mask in masks if mask.any()]


def _drop_distant_bounds(lower: Array, upper: Array) -> tuple[Array, Array]:
    """Replace by infinity each bound that is too far from zero to transform from."""
    lower, upper = (
        np.where((lower <= -_PLACEHOLDER_BOUND) & (upper > -_PLACEHOLDER_BOUND), -np.inf, lower),
        np.where((upper >= _PLACEHOLDER_BOUND) & (lower < _PLACEHOLDER_BOUND), np.inf, upper),
    )
    two_sided = np.isfinite(lower) & np.isfinite(upper)
    distance = np.minimum(-lower, upper)  # negative if zero is outside the bounds
    is_distant = distance > np.where(two_sided, _MAX_DISTANCE_TWO_BOUNDS, _MAX_DISTANCE_ONE_BOUND)
    return np.where(is_distant, -np.inf, lower), np.where(is_distant, np.inf, upper)


def _build_column_index(mask: Array) -> slice | Array:
    """Index the true entries of `mask`: by a slice if contiguous, which is much faster."""
    index = np.flatnonzero(mask)
    return slice(index[0], index[-1] + 1) if index[-1] - index[0] == len(index) - 1 else index


class _LogMap:
    """Columns with one bound: z is the log of the distance from it."""

    def __init__(self, mask: Array, lower: Array, upper: Array):
        self.columns = _build_column_index(mask)
        above = np.isfinite(lower[mask])
        self.bound = np.where(above, lower[mask], upper[mask])
        self.sign = np.where(above, 1.0, -1.0)
        self.ones = np.ones(len(above))

    def apply_forward(self, z: Array) -> Array:
        x: Array = self.bound + self.sign * np.exp(z)
        return x

    def compute_log_jacobian(self, z: Array) -> Array:
        total: Array = z @ self.ones  # faster than sum() on small arrays
        return total

    def apply_inverse(self, x: Array) -> Array:
        z: Array = np.log(self.sign * (x - self.bound))
        return z


class _ProbitMap:
    """Columns with two bounds: z is standard normal when x is uniform.

    x is measured from the nearest of the lower bound, the middle and the upper bound, so that
    it keeps its digits near all three.
    """

    def __init__(self, mask: Array, lower: Array, upper: Array):
        self.columns = _build_column_index(mask)
        self.lower, self.upper = lower[mask], upper[mask]
        # Halved first, since the full width can overflow.
        self.middle = self.lower / 2 + self.upper / 2
        self.radius = self.upper / 2 - self.lower / 2
        self.log_peak = float(np.sum(np.log(self.radius) + 0.5 * math.log(2 / math.pi)))
        self.halves = np.full(len(self.lower), 0.5)

    def apply_forward(self, z: Array) -> Array:
        from scipy import special

        t = z * _SQRT_HALF
        tail = special.erfc(np.abs(t))
        gap = self.radius * tail
        outer = np.where(t < 0, self.lower + gap, self.upper - gap)
        x: Array = np.where(tail > 0.5, self.middle + self.radius * special.erf(t), outer)
        return x

    def compute_log_jacobian(self, z: Array) -> Array:
        total: Array = self.log_peak - (z * z) @ self.halves
        return total

    def apply_inverse(self, x: Array) -> Array:
        from scipy import special

        offset = (x - self.middle) / self.radius
        tail = np.minimum(x - self.lower, self.upper - x) / self.radius
        outer = np.copysign(special.ndtri(tail / 2), offset)
        z: Array = np.where(tail > 0.5, special.erfinv(offset) / _SQRT_HALF, outer)
        return z


class Transform:
    """Maps every column at once, for points with any leading axes.

    An integer k is the floor of a real in [lower, upper + 1). The target is flat over each
    cell, and cells have width 1, so any move that is right for reals is right for integers.

    A bound that is very far from zero, such as -1e20, gets no transform. The prior enforces it
    by rejection, which is exact too.

    Attributes:
        is_identity: Whether no column is transformed or rounded.
        start_offsets: The mean of z for default starts, shape `(d,)`. It is 0, except beyond a
            single bound so large that a distance of 1 from it would be lost to rounding.
    """

    def __init__(self, lower: Array, upper: Array, integer: Array):
        self._lower, self._upper = lower, upper + integer
        lower, upper = _drop_distant_bounds(self._lower, self._upper)
        n_bounds = _count_bounds(lower, upper)
        self._maps = _build_maps(lower, upper)
        self._has_two_bounds = n_bounds == 2
        self._is_real = ~integer
        magnitude = np.abs(np.where(np.isfinite(lower), lower, upper))
        is_large = (n_bounds == 1) & (magnitude > _MAX_DISTANCE_ONE_BOUND)
        self.start_offsets = np.log(np.where(is_large, magnitude, 1.0))
        self._integers = _build_column_index(integer) if integer.any() else None
        self.is_identity = not self._maps and self._integers is None

    def include_distant_bounds(self) -> "Transform":
        """Return a copy that maps every finite bound, however distant."""
        transform = copy.copy(self)
        transform._maps = _build_maps(self._lower, self._upper)
        transform.is_identity = self.is_identity and not transform._maps
        return transform

    def constrain(self, z: Array) -> tuple[Array, Array]:
        """Map `z`, shape `(..., d)`, to natural points and log Jacobians, shape `(...)`."""
        log_jacobian = np.zeros(z.shape[:-1])
        if self.is_identity:
            return z, log_jacobian
        x = z.copy()
        with np.errstate(all="ignore"):
            for part in self._maps:
                columns = z[..., part.columns]
                x[..., part.columns] = part.apply_forward(columns)
                log_jacobian += part.compute_log_jacobian(columns)
        if self._integers is not None:
            x[..., self._integers] = np.floor(x[..., self._integers])
        return x, log_jacobian

    def to_unconstrained(self, x: Array, rng: Rng) -> Array:
        """Invert `constrain` for `x`, with NaN outside the support. `rng` dithers integers."""
        z = x.copy()
        if self._integers is not None:
            cells = np.rint(z[..., self._integers])
            z[..., self._integers] = cells + rng.random(cells.shape)
        z[(z <= self._lower) | (z >= self._upper)] = np.nan
        with np.errstate(all="ignore"):
            for part in self._maps:
                z[..., part.columns] = part.apply_inverse(z[..., part.columns])
        z[np.isinf(z)] = np.nan
        return z

    def move_off_bounds(self, x: Array, fraction: float) -> Array:
        """Move each real value that equals a bound inside it, since the bounds are open.

        Args:
            x: Natural points, shape `(n, d)`.
            fraction: The distance to move, relative to the width between two bounds, or else to
                the larger of 1 and the bound's magnitude.
        """
        lower, upper = self._lower, self._upper
        with np.errstate(all="ignore"):
            width = np.where(self._has_two_bounds, upper - lower, np.maximum(np.abs(x), 1.0))
            above = np.maximum(x + fraction * width, np.nextafter(x, np.inf))
            below = np.minimum(x - fraction * width, np.nextafter(x, -np.inf))
        is_movable = self._is_real & np.isfinite(x)
        return np.select([is_movable & (x == lower), is_movable & (x == upper)], [above, below], x)
