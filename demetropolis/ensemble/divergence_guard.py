"""Detects tempered chains that diverge because their density has no finite integral."""

import math

import attrs
import numpy as np

from demetropolis.core.arrays import Array
from demetropolis.core.state import State
from demetropolis.model import Model

_MAX_DISTANCE_RATIO = 1000.0  # relative to a Gaussian's range at that temperature; empirical


def find_improper_columns(model: Model) -> Array:
    """Return the columns of `model` that have neither a proper prior nor two bounds."""
    if model.layout.named:
        return model.layout.get_column_indices(model.improper)
    ends = model.to_natural(np.full((2, model.dimension), [[-np.inf], [np.inf]]))
    return np.flatnonzero(~np.isfinite(ends).all(0))


@attrs.frozen(eq=False)
class DivergenceGuard:
    """The range of the cold chains in the columns with an improper prior.

    It is measured in constrained space, since those are the values that overflow in the model.

    Attributes:
        columns: The indices of those columns, shape `(k,)`.
        centre: The mean of the starting points, shape `(k,)`.
        max_distance: The largest distance of a cold chain from `centre` so far, shape `(k,)`.
    """

    columns: Array
    centre: Array
    max_distance: Array

    @classmethod
    def create_initial(cls, state: State, model: Model) -> "DivergenceGuard":
        """Return the range of chains of `model` that start at `state`."""
        columns = find_improper_columns(model)
        centre = state.natural.x[:, columns].mean(0)
        return cls(columns, centre, np.zeros(len(columns))).include_state(state)

    def include_state(self, state: State) -> "DivergenceGuard":
        """Return the range extended by the cold chains at `state`."""
        return DivergenceGuard(
            self.columns, self.centre, np.maximum(self.max_distance, self._compute_distance(state))
        )

    def is_exceeded(self, state: State, beta: float) -> bool:
        """Return True if a chain of `state` is too far out for the inverse temperature `beta`."""
        is_too_far = (
            self._compute_distance(state) * (math.sqrt(beta) / _MAX_DISTANCE_RATIO)
            > self.max_distance
        )
        return bool((is_too_far & (self.max_distance > 0)).any())

    def _compute_distance(self, state: State) -> Array:
        distance: Array = np.abs(state.natural.x[:, self.columns] - self.centre).max(0)
        return distance
