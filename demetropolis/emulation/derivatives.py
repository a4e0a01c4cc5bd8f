"""Quadratic models of functions that are cheap to evaluate, and their trust-region steps."""

from collections.abc import Callable

import attrs
import numpy as np

from demetropolis.core.arrays import Array

_GRADIENT_STEP = 1e-3  # relative to the step of the second differences
_MIN_RELATIVE_CURVATURE = 1e-14  # smaller eigenvalues are rounding errors
_N_BISECTIONS = 30


@attrs.frozen(eq=False)
class Quadratic:
    """The concave function `gradient @ step - step @ precision @ step / 2`."""

    gradient: Array
    precision: Array

    def compute_gain(self, steps: Array) -> Array:
        """Return the value at `steps`, shape `(..., k)`."""
        return np.asarray(steps @ self.gradient - np.vecdot(steps @ self.precision, steps) / 2)

    def compute_step(self, radius: float) -> Array:
        """Return the maximum among the steps whose length is at most `radius`."""
        curvatures, axes = np.linalg.eigh(self.precision)
        curvatures, slopes = np.abs(curvatures) + np.finfo(float).tiny, self.gradient @ axes
        high = np.linalg.norm(slopes) / radius
        low = _MIN_RELATIVE_CURVATURE * high
        for _ in range(_N_BISECTIONS):
            middle = np.sqrt(low) * np.sqrt(high)
            step = slopes / (curvatures + middle)
            low, high = (middle, high) if step @ step > radius**2 else (low, middle)
        return np.asarray(axes @ (slopes / (curvatures + high)))


def estimate_quadratic(function: Callable[[Array], Array], steps: Array) -> Quadratic:
    """Return the finite-difference model of `function` at the origin.

    Negative curvatures change sign, and a difference that is not finite counts as zero.

    Args:
        function: Maps offsets, shape `(m, k)`, to values, shape `(m,)`.
        steps: The step of the second differences along each axis, shape `(k,)`.
    """
    k, axes = len(steps), np.diag(steps)
    rows, columns = np.triu_indices(k, 1)
    offsets = np.vstack([_GRADIENT_STEP * axes, axes, axes[rows] + axes[columns]])
    values = function(np.vstack([np.zeros(k), offsets, -offsets]))
    forward, backward = values[1:].reshape(2, -1) - values[0]
    slopes = (forward - backward)[:k] / (2 * _GRADIENT_STEP * steps)
    diagonal, pairs = np.split(-(forward + backward)[k:], [k])
    second = np.diag(diagonal)
    second[rows, columns] = second[columns, rows] = (pairs - diagonal[rows] - diagonal[columns]) / 2
    curvatures, vectors = np.linalg.eigh(np.where(np.isfinite(second), second, 0.0))
    precision = (vectors * np.abs(curvatures)) @ vectors.T / np.outer(steps, steps)
    return Quadratic(np.where(np.isfinite(slopes), slopes, 0.0), precision)
