"""Degenerate draws, for which the diagnostics are undefined or misleading."""

import numpy as np
from numpy.typing import ArrayLike

from demetropolis.core.arrays import Array
from demetropolis.diagnostics.layout import MIN_DRAWS, is_nonconstant, reshape_by_quantity


def flaws(draws: ArrayLike) -> list[str | None]:
    """For each quantity, why its convergence cannot be assessed, or None if it can.

    A reason follows the quantity's name in a sentence: "has too few draws", "has non-finite
    values", "is constant" or "is stuck in chain 2". The chain named is the first that never
    moves, counted from 0. Trailing axes are flattened.
    """
    return [_describe_degeneracy(chains) for chains in reshape_by_quantity(draws)]


def _describe_degeneracy(chains: Array) -> str | None:
    if chains.shape[1] < MIN_DRAWS:
        return "has too few draws"
    chains = np.ascontiguousarray(chains)
    if not np.isfinite(chains).all():
        return "has non-finite values"
    moving = is_nonconstant(chains)
    if moving.all():
        return None
    return (
        f"is stuck in chain {moving.argmin()}" if is_nonconstant(chains.ravel()) else "is constant"
    )
