"""The weighted sample to which densities are fitted."""

from collections.abc import Callable

import attrs
import numpy as np

from demetropolis.core.arrays import Array

TINY = 1e-300  # near the smallest normal float; guards divisions by zero
_MIN_RESPONSIBILITY = 1e-3  # empirical; points below it cost time and hardly affect a fit
# Weights are truncated at 1 / sqrt(factor * n), a tighter form of the rule of Ionides (2008).
_WEIGHT_TRUNCATION_FACTOR = 10


@attrs.frozen(eq=False)
class WeightedSample:
    """Weighted draws, optionally with points at which the target was evaluated.

    Attributes:
        points: The draws, shape `(n, d)`.
        weights: Their weights, shape `(n,)`, which sum to 1.
        ess: The effective sample size.
        evaluated_points: Any points, rejected proposals included, shape `(m, d + 1)`; the last
            column is the target's log density.
    """

    points: Array
    weights: Array
    ess: float
    evaluated_points: Array | None = None

    @classmethod
    def from_chains(
        cls, chains: Array, ess: float, evaluated_points: Array | None = None
    ) -> "WeightedSample":
        """Merge each run of repeated draws in `chains`, `(generation, chain, d)`, into one point.

        The effective sample size is the smaller of `ess` and that of the weights.
        """
        draws = chains.swapaxes(0, 1).reshape(-1, chains.shape[2])
        run_starts = np.flatnonzero(np.append(True, (draws[1:] != draws[:-1]).any(1)))
        weights = np.diff(run_starts, append=len(draws)) / len(draws)
        # A long run marks a point where the previous fit was too low, and must not dominate.
        weights = np.minimum(weights, 1 / np.sqrt(_WEIGHT_TRUNCATION_FACTOR * len(weights)))
        weights /= weights.sum()
        return cls(draws[run_starts], weights, min(ess, 1 / (weights @ weights)), evaluated_points)

    def apply_responsibilities(self, responsibilities: Array) -> "WeightedSample":
        """Return the subsample of one component, given its `responsibilities`, shape `(n,)`."""
        kept = responsibilities > _MIN_RESPONSIBILITY
        weights = (self.weights * responsibilities)[kept]
        fraction = weights.sum()
        return WeightedSample(self.points[kept], weights / max(fraction, TINY), self.ess * fraction)

    def select_class(self, classify: Callable[[Array], Array], label: int) -> "WeightedSample":
        """Return the draws and evaluated points to which `classify(points)` assigns `label`."""
        evaluated = self.evaluated_points
        if evaluated is not None:
            evaluated = evaluated[classify(evaluated[:, :-1]) == label]
        selected = self.apply_responsibilities(1.0 * (classify(self.points) == label))
        return attrs.evolve(selected, evaluated_points=evaluated)

    def replace_points(self, points: Array) -> "WeightedSample":
        """Return a sample of `points` with the same weights, and no evaluated points."""
        return WeightedSample(points, self.weights, self.ess)

    def compute_mean_and_covariance(self) -> tuple[Array, Array]:
        """Return the mean, shape `(d,)`, and the covariance, shape `(d, d)`."""
        mean = self.weights @ self.points
        centred = self.points - mean
        return mean, (centred.T * self.weights) @ centred

    def compute_mean_and_sd(self) -> tuple[Array, Array]:
        """Return the mean and the standard deviation of each coordinate, shape `(d,)` each."""
        mean = self.weights @ self.points
        return mean, np.sqrt(self.weights @ (self.points - mean) ** 2)
