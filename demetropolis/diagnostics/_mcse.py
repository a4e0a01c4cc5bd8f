"""Monte Carlo standard errors."""

from numbers import Real
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from demetropolis.core.arrays import Array
from demetropolis.diagnostics._ess import compute_ess, compute_quantile_ess
from demetropolis.diagnostics._transforms import scale_to_unit_interval, sort_draws, split_chains
from demetropolis.diagnostics.layout import Values, apply_pooled

# The normal distribution function at -1 and 1, rounded as in R's posterior.
_ONE_SIGMA = (0.1586553, 0.8413447)


def mcse(
    draws: ArrayLike, statistic: Literal["mean", "sd"] | float = "mean", *, stride: int = 1
) -> Values:
    """The Monte Carlo standard error of a statistic of all chains, in the units of the draws.

    `statistic` is "mean", "sd", or the probability of a quantile: 0.5 for the median. `stride`
    is as in `ess_bulk`.

    Vehtari et al. (2021), doi:10.1214/20-BA1221.
    """
    if statistic in ("mean", "sd"):
        compute_error = _compute_mean_error if statistic == "mean" else _compute_sd_error
        return apply_pooled(
            lambda x: compute_error(scale_to_unit_interval(x), stride) * np.ptp(x, axis=(1, 2)),
            draws,
        )
    if not (isinstance(statistic, Real) and 0 < (probability := float(statistic)) < 1):
        raise ValueError(
            f"statistic must be 'mean', 'sd' or a probability between 0 and 1; got {statistic!r}"
        )
    return apply_pooled(lambda x: _compute_quantile_error(x, probability, stride), draws)


def _compute_mean_error(x: Array, stride: int) -> Array:
    return np.asarray(x.std(axis=(1, 2), ddof=1) / np.sqrt(compute_ess(split_chains(x), stride)))


def _compute_sd_error(x: Array, stride: int) -> Array:
    squares = (x - x.mean(axis=(1, 2), keepdims=True)) ** 2
    variance = squares.var(axis=(1, 2))
    error = np.sqrt(
        variance / (4 * squares.mean(axis=(1, 2)) * compute_ess(split_chains(squares), stride))
    )
    # Two equally frequent values have constant squares, which have no effective size.
    return np.where(variance > 0, error, 0.0)


def _compute_quantile_error(x: Array, probability: float, stride: int) -> Array:
    from scipy.special import betaincinv

    ordered = sort_draws(x)
    size = ordered.shape[1]
    ess = compute_quantile_ess(x, ordered, probability, stride)
    low, high = (
        np.nan_to_num(
            betaincinv(ess * probability + 1, ess * (1 - probability) + 1, bound_probability)
        )
        for bound_probability in _ONE_SIGMA
    )
    ranks = np.clip([np.floor(low * size), np.ceil(high * size)], 1, size).astype(int)
    lower, upper = ordered[np.arange(len(x)), ranks - 1]
    return np.where(np.isnan(ess), np.nan, (upper - lower) / 2)
