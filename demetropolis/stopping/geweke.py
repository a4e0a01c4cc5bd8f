"""Stop when each chain has the same mean at its start as at its end."""

import attrs
import numpy as np

from demetropolis import diagnostics
from demetropolis.core.arrays import Array
from demetropolis.core.validation import validate_count, validate_range
from demetropolis.diagnostics import MIN_DRAWS
from demetropolis.stopping.series import Series
from demetropolis.stopping.statistical import (
    MAX_PROGRESS,
    THINNED_DRAWS_PER_ESS,
    Finding,
    PerChainRule,
    is_at_dominant_integer,
)

_MIN_ESS_PER_CHAIN = 50  # leaves 5 effective draws in the default first window
_ESS_SAMPLE_SIZE, _ESS_SAMPLE_CHAINS = 2000, 16  # the subsample that estimates it; empirical
_MIN_FAILED_PROGRESS = 0.2  # limits how far a large score delays the next check


@attrs.frozen
class Geweke(PerChainRule):
    """Stops when Geweke's (1992) test finds no drift in any chain or quantity.

    The limit on |z| grows with the number of tests (Bonferroni): 1.96 for one, 3.23 for 40. A
    chain too short to show its own variance passes by chance, so the typical chain must also
    have 50 effective draws. The rule cannot detect chains that disagree.

    Args:
        alpha: The probability that stationary chains fail a check. Larger is stricter.
        first: The fraction of each chain in the early window.
        last: The fraction in the late window.
    """

    alpha: float = attrs.field(default=0.05, validator=validate_range(1e-6, 1, closed=False))
    first: float = attrs.field(
        default=0.1, validator=validate_range(0, 1, closed=False), kw_only=True
    )
    last: float = attrs.field(
        default=0.5, validator=validate_range(0, 1, closed=False), kw_only=True
    )
    min_draws: int = attrs.field(default=200, validator=validate_count(MIN_DRAWS), kw_only=True)

    def __attrs_post_init__(self) -> None:
        if self.first + self.last > 1:
            raise ValueError(
                f"Geweke: the windows overlap; first + last must be at most 1; "
                f"got {self.first} + {self.last}"
            )

    def findings(self, series: Series) -> list[Finding]:
        from scipy.special import ndtri

        ess = _estimate_ess_per_chain(series)
        findings = [
            Finding(
                "ESS per chain", ess, f"above {_MIN_ESS_PER_CHAIN}", ess / _MIN_ESS_PER_CHAIN, 0
            )
        ]
        if not (ess > _MIN_ESS_PER_CHAIN).all():
            return findings
        limit = -float(ndtri(self.alpha / (2 * len(series.values) * series.among)))
        z = np.abs(diagnostics.geweke(series.values, self.first, self.last))
        worst = np.where(is_at_dominant_integer(series), 0, z).max(0)
        # A score does not estimate the required length, and frequent checks would pass by chance.
        progress = limit / np.maximum(worst, 1 / MAX_PROGRESS) * np.where(worst < limit, 1, 0.5)
        progress[worst >= limit] = np.maximum(progress[worst >= limit], _MIN_FAILED_PROGRESS)
        return [Finding("Geweke's |z|", worst, f"below {limit:.2f}", progress, 2), *findings]


def _estimate_ess_per_chain(series: Series) -> Array:
    """Return the bulk ESS per chain, with each chain centred on its median: shape `(quantity,)`."""
    values = series.thinned(_ESS_SAMPLE_SIZE, THINNED_DRAWS_PER_ESS * _MIN_ESS_PER_CHAIN).values
    values = values[:: 1 + len(values) // _ESS_SAMPLE_CHAINS]
    centred = values - np.median(values, axis=1, keepdims=True)
    # NaN where these chains are constant at an integer's dominant value; z tests the others.
    ess: Array = diagnostics.ess_bulk(centred) / len(values)
    return np.nan_to_num(ess, nan=values.shape[1])
