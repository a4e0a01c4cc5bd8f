"""Stop at a target effective sample size."""

import attrs

from demetropolis import diagnostics
from demetropolis.core.arrays import Array
from demetropolis.core.validation import validate_range
from demetropolis.stopping.series import Series
from demetropolis.stopping.statistical import DEFAULT_ESS, Finding, StatisticalRule

ESS_CONFIRMATION_MARGIN = 1.08  # `Finding.doubt` for an effective sample size; empirical


def compute_ess_findings(series: Series, target: float) -> list[Finding]:
    """Compute the bulk and tail ESS of `series`, and compare them with `target`."""
    bulk = diagnostics.ess_bulk(series.values, stride=series.stride)
    return build_ess_findings(
        bulk, diagnostics.ess_tail(series.values, stride=series.stride), target
    )


def build_ess_findings(bulk: Array, tail: Array, target: float) -> list[Finding]:
    """Compare the `bulk` and `tail` ESS, each of shape `(quantity,)`, with `target`."""
    return [
        Finding(
            f"{region} ESS",
            size,
            f"above {target:,g}",
            size / target,
            digits=0,
            doubt=ESS_CONFIRMATION_MARGIN,
        )
        for region, size in (("bulk", bulk), ("tail", tail))
    ]


@attrs.frozen
class ESS(StatisticalRule):
    """Stops at `target` bulk and tail effective draws, over all chains (Vehtari et al. 2021)."""

    target: float = attrs.field(default=DEFAULT_ESS, validator=validate_range(0, closed=False))

    @property
    def effective_draws(self) -> float:
        return self.target

    def findings(self, series: Series) -> list[Finding]:
        return compute_ess_findings(series, self.target)
