"""Effective sample size (ESS)."""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike

from demetropolis.core.arrays import Array
from demetropolis.diagnostics._transforms import (
    compute_normal_scores,
    compute_quantile,
    compute_sample_variance,
    sort_draws,
    split_chains,
)
from demetropolis.diagnostics.layout import BLOCK_SIZE, Values, apply_pooled

_N_DIRECT_LAGS = 48  # enough for most thinned chains, and much cheaper than an FFT of all lags
_TAIL_PROBABILITIES = (0.05, 0.95)  # as in Vehtari et al. (2021)


def ess_bulk(draws: ArrayLike, *, stride: int = 1) -> Values:
    """The effective sample size of all chains together, for the centre of the distribution.

    If `draws` are every `stride`-th of longer chains, it estimates what those would give.

    Vehtari et al. (2021), doi:10.1214/20-BA1221.
    """
    return apply_pooled(
        lambda x: compute_ess(compute_normal_scores(split_chains(x)), stride), draws
    )


def ess_tail(draws: ArrayLike, *, stride: int = 1) -> Values:
    """The smaller of the effective sample sizes for the 5% and the 95% quantile.

    Where such a quantile is the largest value of a discrete quantity, R's posterior gives NA.
    Here it is the effective sample size for the probability of that value. `stride` is as in
    `ess_bulk`.

    Vehtari et al. (2021), doi:10.1214/20-BA1221.
    """
    return apply_pooled(lambda x: compute_tail_ess(x, stride), draws)


def compute_tail_ess(x: Array, stride: int) -> Array:
    """Return `ess_tail` of `x`, which has shape (quantity, chain, draw)."""
    ordered = sort_draws(x)
    lower, upper = (compute_quantile_ess(x, ordered, p, stride) for p in _TAIL_PROBABILITIES)
    return np.asarray(np.minimum(lower, upper))


def compute_quantile_ess(x: Array, ordered: Array, probability: float, stride: int = 1) -> Array:
    """Return the ESS for the quantile at `probability`; `ordered` is `sort_draws(x)`."""
    # Stay below the largest value, or the indicator would be constant.
    limit = np.minimum(
        compute_quantile(ordered, probability), np.nextafter(compute_quantile(ordered, 1), -np.inf)
    )
    return compute_ess(split_chains(x <= limit).astype(float), stride)


def compute_ess(x: Array, stride: int = 1) -> Array:
    """Return the ESS for the mean of `x`, (quantity, chain, draw), by Geyer's monotone sequence."""
    n_quantities, n_chains, n = x.shape
    means = x.mean(axis=2)
    centred, between = x - means[:, :, None], compute_sample_variance(means)
    # The sum ends at the first pair of lags that is not positive, or else near the last lag.
    all_lags = n // 2 * 2 - 2
    for n_lags in (_N_DIRECT_LAGS, all_lags) if all_lags > 2 * _N_DIRECT_LAGS else (all_lags,):
        covariance = _compute_mean_autocovariance(centred, n_lags)
        overall = covariance[:, 0] + between
        # Bessel's factor lowers every correlation by 1 / n, which must be the unthinned length.
        within = covariance[:, :1] * (n / (n - 1 / stride))
        correlation = 1 - (within - covariance) / overall[:, None]
        correlation[:, 0] = 1
        even = correlation[:, ::2]
        pairs = even + correlation[:, 1::2]
        counted = np.logical_and.accumulate(pairs > 0, axis=1)
        if not counted[:, -1].any():
            break
    counted[:, -1] = False
    total = np.sum(np.minimum.accumulate(pairs, axis=1), axis=1, where=counted)

    end = np.arange(n_quantities), counted.sum(axis=1)
    remainder = np.where(pairs[end] < 0, np.maximum(even[end], 0), even[end])
    size = n_chains * n
    autocorrelation_time = np.maximum(2 * total - 1 + remainder, 1 / math.log10(size))
    return np.where(overall > 0, size / autocorrelation_time, np.nan)


def _compute_mean_autocovariance(centred: Array, n_lags: int) -> Array:
    """Return the autocovariance of `centred`, averaged over chains: shape (quantity, `n_lags`)."""
    n_quantities, n_chains, n = centred.shape
    if n_lags <= _N_DIRECT_LAGS:
        # All chains end to end, with zeros between them so that no lag joins two.
        joined = np.zeros((n_quantities, n_chains, n + n_lags))
        joined[..., :n] = centred
        joined = joined.reshape(n_quantities, -1)
        shifted = sliding_window_view(joined, joined.shape[1] - n_lags + 1, axis=1)
        return np.asarray(np.vecdot(shifted, shifted[:, :1]) / (n_chains * n))
    # At least 2n, so that lags do not wrap round, and with small factors only, for speed.
    unit = 2 ** max(n.bit_length() - 3, 0)
    padded = unit * math.ceil(2 * n / unit)
    power = np.zeros((n_quantities, padded // 2 + 1))
    step = max(1, BLOCK_SIZE // n)  # the spectra take four times the memory of their chains
    for first in range(0, n_chains, step):
        spectrum = np.fft.rfft(centred[:, first : first + step], padded)
        power += (spectrum.real**2 + spectrum.imag**2).sum(axis=1)
    return np.asarray(np.fft.irfft(power, padded)[:, :n_lags] / (n_chains * n))
