"""Stop when the chains agree."""

import attrs
import numpy as np

from demetropolis import diagnostics
from demetropolis.core.arrays import Array
from demetropolis.core.validation import validate_range
from demetropolis.stopping.series import Series
from demetropolis.stopping.statistical import (
    DEFAULT_ESS,
    MAX_PROGRESS,
    MIN_THINNED_DRAWS_PER_CHAIN,
    THINNED_DRAWS_PER_ESS,
    Finding,
    StatisticalRule,
    count_thinned_draws,
)

DEFAULT_RHAT = 1.01  # recommended by Vehtari et al. (2021)
LOOSE_RHAT = 1.1  # the traditional threshold, which only excludes gross disagreement
_ESS_PER_INVERSE_EXCESS = 10  # R-hat below 1 + e takes about 10 / e effective draws; empirical

# `Finding.doubt` for R-hat is BASE + NOISE / sqrt(n_chains); empirical.
_CONFIRMATION_BASE, _CONFIRMATION_NOISE = 1.02, 0.5
_RHAT_DIGITS = 4


def estimate_required_ess(threshold: float) -> float:
    """Return about how many effective draws bring R-hat below `threshold`."""
    return _ESS_PER_INVERSE_EXCESS / (threshold - 1)


def build_rhat_finding(statistic: str, values: Array, threshold: float) -> Finding:
    """Compare R-hat `values` with `threshold`. Their excess over 1 falls about as 1 / length."""
    progress = (threshold - 1) / np.maximum(values - 1, 1 / MAX_PROGRESS)
    return Finding(statistic, values, f"below {threshold:g}", progress, _RHAT_DIGITS)


def build_rank_rhat_finding(series: Series, rhat: Array, threshold: float) -> Finding:
    """Compare `rhat` of `series` with `threshold`, after correcting it for the thinning."""
    half = series.values.shape[1] // 2
    squared = rhat**2 + (1 - 1 / series.stride) / half
    finding = build_rhat_finding("R-hat", np.sqrt(squared), threshold)
    margin = _CONFIRMATION_BASE + _CONFIRMATION_NOISE / len(series.values) ** 0.5
    return attrs.evolve(finding, doubt=margin)


def thin_for_rhat(series: Series, threshold: float, effective_draws: float) -> Series:
    """Thin `series` so that it can show `effective_draws`, and R-hat can resolve `threshold`."""
    per_chain = max(round(THINNED_DRAWS_PER_ESS / (threshold - 1)), MIN_THINNED_DRAWS_PER_CHAIN)
    return series.thinned(count_thinned_draws(effective_draws), per_chain)


@attrs.frozen
class RHat(StatisticalRule):
    """Stops when rank-normalised split R-hat is below `threshold` (Vehtari et al. 2021)."""

    threshold: float = attrs.field(default=DEFAULT_RHAT, validator=validate_range(1, closed=False))

    @property
    def effective_draws(self) -> float:
        return max(DEFAULT_ESS, estimate_required_ess(self.threshold))

    def condensed(self, series: Series) -> Series:
        return thin_for_rhat(series, self.threshold, self.effective_draws)

    def findings(self, series: Series) -> list[Finding]:
        return [build_rank_rhat_finding(series, diagnostics.rhat(series.values), self.threshold)]
