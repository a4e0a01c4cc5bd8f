"""Stop when the estimates are precise enough."""

import math
from numbers import Real
from typing import Any, Literal

import attrs
import numpy as np

from demetropolis import diagnostics
from demetropolis.core.validation import validate_flag, validate_range
from demetropolis.stopping.ess import ESS_CONFIRMATION_MARGIN
from demetropolis.stopping.series import Series
from demetropolis.stopping.statistical import (
    DEFAULT_ESS,
    MAX_PROGRESS,
    MIN_THINNED_DRAWS_PER_CHAIN,
    THINNED_DRAWS_PER_ESS,
    Finding,
    StatisticalRule,
)

_MIN_BULK_ESS = 100  # below this, the error estimate itself is unreliable
_CONFIRMATION_MARGIN = 1.5  # for errors that depend on more than the ESS; empirical


def _check_statistic(rule: Any, field: Any, value: Any) -> None:
    if value not in ("mean", "sd") and not (isinstance(value, Real) and 0 < float(value) < 1):
        raise ValueError(
            f"MCSE: statistic must be 'mean', 'sd' or a probability between 0 and 1; got {value!r}"
        )


@attrs.frozen
class MCSE(StatisticalRule):
    """Stops when every Monte Carlo standard error is below `tolerance` (Vehtari et al. 2021).

    Args:
        tolerance: As a fraction of each quantity's standard deviation: 0.03 on the mean takes
            about 1,100 effective draws.
        relative: If False, `tolerance` is in the quantities' own units.
        statistic: "mean", "sd", or the probability of a quantile.
    """

    tolerance: float = attrs.field(default=0.03, validator=validate_range(0, closed=False))
    relative: bool = attrs.field(default=True, validator=validate_flag, kw_only=True)
    statistic: Literal["mean", "sd"] | float = attrs.field(
        default="mean", validator=_check_statistic, kw_only=True
    )

    @property
    def effective_draws(self) -> float:
        return self.tolerance**-2 if self.relative else DEFAULT_ESS

    @property
    def _depends_on_ess_alone(self) -> bool:
        return self.relative and self.statistic == "mean"

    def condensed(self, series: Series) -> Series:
        # A thinned series cannot show a smaller error than as many independent draws. That error
        # depends on units and tails, so it is measured on shuffled draws.
        thinned = super().condensed(series)
        if thinned.stride == series.stride or self._depends_on_ess_alone:
            return thinned
        n_chains, n_draws, size = thinned.values.shape
        shuffled = np.random.default_rng(0).permutation(thinned.values.reshape(-1, size))
        progress = self.findings(attrs.evolve(thinned, values=shuffled[None], stride=1))[0].progress
        min_progress = max(float(np.nan_to_num(progress, nan=np.inf).min()), 1 / MAX_PROGRESS)
        growth = max(THINNED_DRAWS_PER_ESS / min_progress, 1)
        return series.thinned(int(n_chains * n_draws * growth), MIN_THINNED_DRAWS_PER_CHAIN)

    def wide_pass(self, series: Series) -> float:
        # Otherwise the quantity that mixes worst need not be the one with the largest error.
        return super().wide_pass(series) if self._depends_on_ess_alone else math.inf

    def findings(self, series: Series) -> list[Finding]:
        error = diagnostics.mcse(series.values, self.statistic, stride=series.stride)
        statistic = (
            self.statistic if isinstance(self.statistic, str) else f"{self.statistic:g} quantile"
        )
        with np.errstate(all="ignore"):
            if self.relative:
                error = error / series.values.std(axis=(0, 1), ddof=1)
            progress = np.minimum((self.tolerance / error) ** 2, MAX_PROGRESS)
        name = f"{'relative ' if self.relative else ''}MCSE of the {statistic}"
        digits = max(2 - math.floor(math.log10(self.tolerance)), 0)
        margin = ESS_CONFIRMATION_MARGIN if self._depends_on_ess_alone else _CONFIRMATION_MARGIN
        findings = [Finding(name, error, f"below {self.tolerance:g}", progress, digits, margin)]
        # An error is itself an estimate, and far too small until the chains have mixed.
        size = diagnostics.ess_bulk(series.values)
        ess_finding = Finding("bulk ESS", size, f"above {_MIN_BULK_ESS}", size / _MIN_BULK_ESS, 0)
        return [*findings, ess_finding]
