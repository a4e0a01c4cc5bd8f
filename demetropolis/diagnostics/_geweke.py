"""Geweke's test: whether a chain has the same mean at its start as at its end."""

import math
from numbers import Integral
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from demetropolis.core.arrays import Array
from demetropolis.diagnostics.layout import (
    Values,
    apply_per_chain,
    is_nonconstant,
    reshape_by_quantity,
)

_MIN_WINDOW_DRAWS = 10  # fewer do not estimate a window's variance; empirical
_INDEX_TOLERANCE = 1e-5  # relative; as in R's time-series windows, which coda uses
_LINEARITY_TOLERANCE = 1.5e-8  # coda's, here relative to the standard deviation of the series
_MAX_ORDER_PER_DECADE = 10  # the autoregression's order is at most this times log10(n), as in R


class GewekeSeries(NamedTuple):
    """Geweke's scores `z`, shaped like the draws with bins for draws, by the number `discarded`."""

    discarded: Array
    z: Array


def geweke(draws: ArrayLike, first: float = 0.1, last: float = 0.5) -> Values:
    """For each chain, the z-score between the means of its `first` and its `last` part.

    It is about standard normal for a stationary chain. The result is a float for (draws,), and
    otherwise of shape (chain, ...). It is NaN if a part has fewer than 10 draws, or if the
    chain never moves in the last part.

    Geweke (1992), in Bayesian Statistics 4. Windows and variances follow R's coda, except that
    the result does not depend on the units.
    """
    _check_fractions(first, last)
    return apply_per_chain(lambda x: _compute_scores(x, first, last), draws)


def geweke_series(
    draws: ArrayLike, bins: int = 20, first: float = 0.1, last: float = 0.5
) -> GewekeSeries:
    """The `geweke` score as ever more of each chain is discarded, up to half, in `bins` steps.

    These are the points of coda's `geweke.plot`. Burn-in ends about where they settle within
    1.96 of zero.
    """
    _check_fractions(first, last)
    if not isinstance(bins, Integral) or bins < 1:
        raise ValueError(f"bins must be a positive integer; got {bins!r}")
    draws = np.asarray(draws)
    starts = np.linspace(1, (reshape_by_quantity(draws).shape[2] + 1) / 2, bins)
    # coda counts from 1, and rounds up unless a start is nearly an integer.
    nearest = np.round(starts)
    starts = np.where(
        np.abs(starts - nearest) <= _INDEX_TOLERANCE * starts, nearest, np.ceil(starts)
    )
    discarded = np.maximum(starts.astype(int) - 1, 0)

    def compute_series(x: Array) -> Array:
        return np.transpose([_compute_scores(x[:, n:], first, last) for n in discarded])

    return GewekeSeries(discarded, apply_per_chain(compute_series, draws, bins))


def _check_fractions(first: float, last: float) -> None:
    if not (first > 0 and last > 0 and first + last <= 1):
        raise ValueError(
            f"first and last must be positive, with a sum of at most 1; got {first} and {last}"
        )


def _compute_scores(x: Array, first: float, last: float) -> Array:
    """Return the z-score of each row of `x`, which has shape (series, draw)."""
    n = x.shape[1]
    early = x[:, : math.ceil(1 + first * (n - 1))]
    late = x[:, math.floor(n - last * (n - 1)) - 1 :]
    if min(early.shape[1], late.shape[1]) < _MIN_WINDOW_DRAWS:
        return np.full(len(x), np.nan)
    with np.errstate(divide="ignore", invalid="ignore"):
        scale = np.ptp(x, axis=1, keepdims=True)
        parts = [(part - x[:, -1:]) / scale for part in (early, late)]
        variance = sum(_estimate_spectrum_at_zero(part) / part.shape[1] for part in parts)
        z = (parts[0].mean(axis=1) - parts[1].mean(axis=1)) / np.sqrt(variance)
    return np.where(is_nonconstant(late), z, np.nan)


def _estimate_spectrum_at_zero(series: Array) -> Array:
    """Return each row's spectral density at 0, by the Yule-Walker fit with the best AIC."""
    n = series.shape[1]
    x = series - series.mean(axis=1, keepdims=True)
    max_order = min(n - 2, int(_MAX_ORDER_PER_DECADE * math.log10(n)))
    covariance = np.array([np.vecdot(x[:, k:], x[:, : n - k]) for k in range(max_order + 1)]) / n

    # The Levinson-Durbin recursion gives each order's fit from the one before.
    weights, noise, partials = np.zeros((3, *covariance.shape))
    noise[0] = covariance[0]
    for order in range(1, max_order + 1):
        previous_weights = weights[: order - 1]
        predicted = np.vecdot(previous_weights.T, covariance[order - 1 : 0 : -1].T)
        partial = (covariance[order] - predicted) / noise[order - 1]
        previous_weights -= partial * previous_weights[::-1]
        weights[order - 1] = partial
        partials[order] = partial
        noise[order] = noise[order - 1] * (1 - partial * partial)
    remainder = np.cumprod(1 - partials, axis=0)  # 1 less the sum of each order's weights
    orders = np.arange(max_order + 1)[:, None]
    best = np.argmin(n * np.log(noise) + 2 * orders, axis=0), np.arange(len(x))
    density = noise[best] * n / ((n - best[0] - 1) * remainder[best] ** 2)
    return np.where(is_nonconstant(series) & ~_is_linear(x), density, 0.0)


def _is_linear(centred: Array) -> Array:
    time = np.arange(centred.shape[1]) - (centred.shape[1] - 1) / 2
    residuals = centred - np.outer(centred @ time / (time @ time), time)
    threshold = _LINEARITY_TOLERANCE**2 * np.vecdot(centred, centred)
    return np.asarray(np.vecdot(residuals, residuals) <= threshold)
