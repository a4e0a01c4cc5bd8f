"""Steps that R-hat, ESS and MCSE share. All take arrays of shape (quantity, chain, draw)."""

import functools

import numpy as np

from demetropolis.core.arrays import Array

_MAX_CACHED_SIZE = 10**6  # draws; the cached table then takes at most 16 MB
_BLOM_OFFSET = 3 / 8  # rank r of n has the probability (r - 3/8) / (n + 1/4), as in R's posterior


def split_chains(x: Array) -> Array:
    """Split each chain in two, without the middle draw of an odd number."""
    half = x.shape[2] // 2
    return np.concatenate([x[..., :half], x[..., -half:]], axis=1)


def scale_to_unit_interval(x: Array) -> Array:
    """Map each quantity onto [0, 1], so that its moments neither overflow nor lose digits."""
    shifted = x - x.min(axis=(1, 2), keepdims=True)
    return np.asarray(shifted / shifted.max(axis=(1, 2), keepdims=True))


def sort_draws(x: Array) -> Array:
    """Sort the draws of all chains together: shape (quantity, chain * draw)."""
    return np.sort(x.reshape(len(x), -1), axis=1)


def compute_quantile(ordered: Array, probability: float) -> Array:
    """Return the interpolated quantile of each row of `ordered`, shape (quantity, 1, 1)."""
    index, weight = divmod(probability * (ordered.shape[1] - 1), 1)
    below, above = ordered[:, int(index)], ordered[:, int(index) + (weight > 0)]
    # Rounding must not move the quantile off a run of ties.
    value = np.where(below == above, below, (1 - weight) * below + weight * above)
    return value[:, None, None]


def compute_normal_scores(x: Array) -> Array:
    """Replace each draw by the normal quantile of its rank in all chains; ties share a rank."""
    size = x[0].size
    order = np.argsort(x.reshape(len(x), size), axis=1)
    order += size * np.arange(len(x))[:, None]
    order = order.ravel()
    scores = x.take(order)  # the sorted draws, overwritten below

    is_new = np.empty(x.size + 1, dtype=bool)
    is_new[1:-1] = scores[1:] != scores[:-1]
    is_new[::size] = True
    edges = np.flatnonzero(is_new)
    starts, ends = edges[:-1], edges[1:]

    table = _get_cached_score_table(size) if size < _MAX_CACHED_SIZE else _build_score_table(size)
    tied_scores = table.take(starts + ends - (starts // size * (2 * size) + 1))
    scores[order] = tied_scores.repeat(ends - starts)
    return scores.reshape(x.shape)


def _build_score_table(size: int) -> Array:
    """Return the scores of the ranks 1, 1.5, 2, ..., size. The upper half mirrors the lower."""
    from scipy.special import ndtri

    ranks = 1 + np.arange(size) / 2
    lower_half = ndtri((ranks - _BLOM_OFFSET) / (size + 1 - 2 * _BLOM_OFFSET))
    return np.concatenate([lower_half, -lower_half[-2::-1]])


_get_cached_score_table = functools.lru_cache(maxsize=1)(_build_score_table)


def fold_draws(x: Array) -> Array:
    """Return the distances from the median, whose means differ where the scales of `x` do."""
    return np.asarray(np.abs(x - compute_quantile(sort_draws(x), 0.5)))


def compute_variances(x: Array) -> tuple[Array, Array]:
    """Return the mean within-chain variance, and the variance estimate from all chains."""
    n = x.shape[2]
    means = x.mean(axis=2)
    centred = (x - means[:, :, None]).reshape(len(x), -1)
    within = np.vecdot(centred, centred) / centred.shape[1]
    return within * n / (n - 1), within + compute_sample_variance(means)


def compute_sample_variance(x: Array) -> Array:
    """Return the unbiased variance along the last axis, taken as 0 for a single value."""
    return np.asarray(x.var(axis=-1, ddof=min(1, x.shape[-1] - 1)))
