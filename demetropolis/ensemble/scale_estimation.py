"""Estimate the scale of each parameter from the log density alone."""

import numpy as np

from demetropolis.core.arrays import Array
from demetropolis.core.state import State
from demetropolis.core.target import Target

# These values are empirical.
_MAX_ITERATIONS = 24  # enough to expand or shrink a step by 30 orders of magnitude
_INITIAL_RELATIVE_STEP = 0.1
_MIN_CHANGE, _MAX_CHANGE = 0.1, 4  # in the log density, for a step to be accepted
_EXPANSION_BASE = 4.0  # an unbracketed step changes by its first, second, then third power


def estimate_scales(target: Target, point: State, axes: Array) -> Array:
    """Find by bisection, for each axis, a step that changes the log density by about 1.

    Args:
        target: Evaluates unconstrained points.
        point: The state of one chain, from which the steps are taken.
        axes: The indices of k columns.

    Returns:
        The steps, shape `(k,)`. At a boundary of the support, their signs point inwards.
    """
    x, log_density = point.x[0], point.log_density[0]
    steps = np.where(x[axes] != 0, _INITIAL_RELATIVE_STEP * np.abs(x[axes]), 1.0)
    too_short, too_long = np.zeros(len(axes)), np.full(len(axes), np.inf)
    searching, signs = np.arange(len(axes)), np.ones(len(axes))
    for attempt in range(_MAX_ITERATIONS):
        offsets = np.zeros((len(searching), len(x)))
        offsets[np.arange(len(searching)), axes[searching]] = steps[searching]
        values = target(np.concatenate([x + offsets, x - offsets])).log_density
        # The smaller change counts, since the other side may be outside the support.
        changes = np.abs(values - log_density).reshape(2, -1)
        change, signs[searching] = changes.min(0), 1 - 2 * changes.argmin(0)
        short, long = searching[change < _MIN_CHANGE], searching[change > _MAX_CHANGE]
        too_short[short], too_long[long] = steps[short], steps[long]
        searching = np.union1d(short, long)
        bracketed = too_long[searching] < 2 * too_short[searching]
        steps[searching[bracketed]] = too_short[searching[bracketed]]
        searching = searching[~bracketed]
        if not len(searching):
            break
        low, high = too_short[searching], too_long[searching]
        factor = _EXPANSION_BASE ** min(attempt + 1, 3)
        with np.errstate(invalid="ignore"):
            middle = np.sqrt(low * high)
        steps[searching] = np.where(
            low == 0, high / factor, np.where(high == np.inf, low * factor, middle)
        )
    # An axis along which nothing ever changed says nothing about its scale.
    steps[searching[too_long[searching] == np.inf]] = 1.0
    return signs * steps
