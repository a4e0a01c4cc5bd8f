"""From the shapes that users pass to the one that diagnostics work on, and back."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from demetropolis.core.arrays import Array

# A float or an array, by the shape of the draws, which a type checker cannot see.
Values: TypeAlias = Any

# With fewer, half a chain is too short for ESS to use any autocorrelation.
MIN_DRAWS = 12

# Quantities are processed in blocks of about this many values, to keep temporaries in the cache.
BLOCK_SIZE = 2**16
_PER_CHAIN_BLOCK_SIZE = 4 * BLOCK_SIZE  # empirical


def reshape_by_quantity(draws: ArrayLike) -> Array:
    """Return `draws` as floats of shape (quantity, chain, draw), trailing axes flattened."""
    array = np.asarray(draws)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"draws must be an array of real numbers; got dtype {array.dtype}")
    if array.ndim == 0:
        raise ValueError("draws must have shape (draws,), (chain, draw) or (chain, draw, ...)")
    array = np.atleast_2d(array.astype(float, copy=False))
    if len(array) == 0:
        raise ValueError(f"draws of shape {array.shape} have no chains")
    return array.reshape(*array.shape[:2], math.prod(array.shape[2:])).transpose(2, 0, 1)


def is_nonconstant(x: Array) -> Array:
    """Return whether each series along the last axis takes more than one value."""
    return np.asarray((x != x[..., :1]).any(axis=-1))


def apply_pooled(
    statistic: Callable[[Array], Any],
    draws: ArrayLike,
    *,
    allow_short: bool = False,
    n_outputs: int = 1,
) -> Values:
    """Apply `statistic` to the quantities for which it is defined; the others are NaN.

    Args:
        statistic: Maps shape (quantity, chain, draw) to (quantity,).
        draws: The user's array.
        allow_short: Whether `statistic` accepts fewer than `MIN_DRAWS` draws per chain.
        n_outputs: The number of arrays that `statistic` returns. Several give a list.
    """
    draws = np.asarray(draws)
    x = reshape_by_quantity(draws)
    n_quantities, n_chains, n_draws = x.shape
    values = np.full((n_outputs, n_quantities), np.nan)
    if n_draws >= (1 if allow_short else MIN_DRAWS):
        step = max(1, BLOCK_SIZE // (n_chains * n_draws))
        for start in range(0, n_quantities, step):
            block = np.ascontiguousarray(x[start : start + step])
            moving = is_nonconstant(block if n_draws > 1 else block.swapaxes(1, 2)).any(axis=1)
            is_valid = moving & np.isfinite(block).all(axis=(1, 2))
            if is_valid.any():
                with np.errstate(divide="ignore", invalid="ignore"):
                    block = block if is_valid.all() else block[is_valid]
                    values[:, start : start + step][:, is_valid] = statistic(block)
    shaped = [_unwrap_scalar(row.reshape(draws.shape[2:])) for row in values]
    return shaped if n_outputs > 1 else shaped[0]


def apply_per_chain(
    statistic: Callable[[Array], Any], draws: ArrayLike, length: int | None = None
) -> Values:
    """Apply `statistic` to each finite, non-constant chain of each quantity; the others are NaN.

    Args:
        statistic: Maps shape (series, draw) to (series,), or to (series, `length`).
        draws: The user's array.
        length: The number of values per series, which replace the draw axis.
    """
    draws = np.asarray(draws)
    x = reshape_by_quantity(draws)
    inner = () if length is None else (length,)
    values = np.full((x.shape[1], *inner, len(x)), np.nan)
    if x.shape[2] >= MIN_DRAWS:
        pairs = np.indices(x.shape[:2]).reshape(2, -1)
        step = max(1, _PER_CHAIN_BLOCK_SIZE // x.shape[2])
        for start in range(0, pairs.shape[1], step):
            quantity, chain = pairs[:, start : start + step]
            block = np.ascontiguousarray(x[quantity, chain])
            is_valid = is_nonconstant(block) & np.isfinite(block).all(axis=1)
            if is_valid.any():
                values[chain[is_valid], ..., quantity[is_valid]] = statistic(block[is_valid])
    chains = draws.shape[:1] if draws.ndim > 1 else ()
    return _unwrap_scalar(values.reshape((*chains, *inner, *draws.shape[2:])))


def _unwrap_scalar(values: Array) -> Values:
    return float(values) if values.ndim == 0 else values
