"""The accuracy check: compares draws with a target's reference, using no sampler's diagnostics.

Draws are accurate if their ESS is at least `MIN_ESS` and their CDF error at most `MAX_CDF_ERROR`.
"""

import numpy as np
from scipy import fft, special, stats

MIN_ESS = 1000
MAX_CDF_ERROR = 0.07  # above the 99.9% quantile of the Kolmogorov-Smirnov distance at MIN_ESS
CDF_PROBABILITIES = np.linspace(0.02, 0.98, 49)
TAIL_PROBABILITIES = 0.05, 0.95
MAX_POINTS, MIN_THINNED_DRAWS = 40_000, 100  # thinning bounds the time of a check
MIN_DRAWS = 8  # per chain
MIN_AUTOCORRELATION_TIME = 0.2
BURN_IN_FRACTIONS = (0.1, 0.25, 0.5, 0.7, 0.85)
BISECTION_RANGE, BISECTION_TOLERANCE = 8, 1.08  # ratios of the upper to the lower bound


def _estimate_ess(x):
    """Return Geyer's initial monotone sequence estimate for `x`, `(quantity, chain, draw)`."""
    _, n_chains, n = x.shape
    means = x.mean(-1)
    size = fft.next_fast_len(2 * n)
    power = (np.abs(fft.rfft(x - means[..., None], size)) ** 2).mean(1)
    autocovariance = fft.irfft(power, size)[:, :n] / n
    pooled_variance = autocovariance[:, :1] + means.var(1, ddof=1, keepdims=True) + 1e-300
    rho = 1 - (autocovariance[:, :1] * n / (n - 1) - autocovariance) / pooled_variance
    rho[:, 0] = 1
    pair_sums = np.minimum.accumulate(rho[:, : n - 1 : 2] + rho[:, 1::2], axis=1)
    autocorrelation_time = 2 * np.clip(pair_sums, 0, None).sum(1) - 1
    return n_chains * n / np.maximum(autocorrelation_time, MIN_AUTOCORRELATION_TIME)


def measure_accuracy(target, draws):
    """Return the minimum bulk or tail ESS and the maximum CDF error of `(draw, chain, d)` draws."""
    n_chains = draws.shape[1]
    stride = min(len(draws) * n_chains // MAX_POINTS, len(draws) // MIN_THINNED_DRAWS)
    draws = draws[:: max(1, stride)]
    if len(draws) < MIN_DRAWS:
        return 0.0, 1.0
    half = len(draws) // 2
    with np.errstate(all="ignore"):
        values = target.compute_quantities(draws[-2 * half :].reshape(-1, target.dimension))
    ranks = (stats.rankdata(np.nan_to_num(values), axis=0) - 0.5) / len(values)
    split = ranks.reshape(2, half, n_chains, -1).transpose(3, 0, 2, 1)
    split = split.reshape(-1, 2 * n_chains, half)
    lower, upper = TAIL_PROBABILITIES
    series = special.ndtri(split), 1.0 * (split < lower), 1.0 * (split > upper)
    quantiles = np.quantile(target.reference, CDF_PROBABILITIES, axis=0)
    cdf_error = max(
        np.abs((values <= quantile).mean(0) - probability).max()
        for quantile, probability in zip(quantiles, CDF_PROBABILITIES, strict=True)
    )
    return float(min(_estimate_ess(x).min() for x in series)), float(cdf_error)


def is_accurate_after_burn_in(target, draws):
    """Return True if discarding one of `BURN_IN_FRACTIONS` leaves accurate draws."""
    scores = (measure_accuracy(target, draws[int(f * len(draws)) :]) for f in BURN_IN_FRACTIONS)
    return any(ess >= MIN_ESS and cdf_error <= MAX_CDF_ERROR for ess, cdf_error in scores)


def find_oracle_cost(target, draws, evaluations_per_step):
    """Return the evaluations in the shortest accurate prefix of `draws`; None if there is none."""
    if not is_accurate_after_burn_in(target, draws):
        return None
    low, high = max(MIN_DRAWS, len(draws) // BISECTION_RANGE), len(draws)
    while high > BISECTION_TOLERANCE * low + 1:
        middle = int((low * high) ** 0.5)
        if is_accurate_after_burn_in(target, draws[:middle]):
            high = middle
        else:
            low = max(middle, low + 1)
    return int(high * evaluations_per_step)
