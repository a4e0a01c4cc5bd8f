"""The default rule: the chains agree, and there are enough effective draws."""

import attrs
import numpy as np

from demetropolis import diagnostics
from demetropolis.core.validation import validate_range
from demetropolis.diagnostics.ranked import compute_rank_diagnostics
from demetropolis.stopping.ess import build_ess_findings
from demetropolis.stopping.rhat import (
    DEFAULT_RHAT,
    LOOSE_RHAT,
    build_rank_rhat_finding,
    build_rhat_finding,
    estimate_required_ess,
    thin_for_rhat,
)
from demetropolis.stopping.series import Series
from demetropolis.stopping.statistical import DEFAULT_ESS, Finding, StatisticalRule

_N_SUPERCHAINS = 8  # at about 100 effective draws each, these fit within the default ESS


@attrs.frozen
class Converged(StatisticalRule):
    """Stops when R-hat is below `rhat`, with `ess` bulk and tail effective draws.

    R-hat below 1.01 takes about 100 effective draws from every chain. So more than 8 chains are
    compared in 8 groups, by nested R-hat (Margossian et al. 2024), and the threshold between
    single chains widens in proportion to their number, up to 1.1.
    """

    rhat: float = attrs.field(default=DEFAULT_RHAT, validator=validate_range(1, closed=False))
    ess: float = attrs.field(default=DEFAULT_ESS, validator=validate_range(0, closed=False))

    @property
    def effective_draws(self) -> float:
        return max(self.ess, estimate_required_ess(self.rhat))

    def _compute_chain_threshold(self, n_chains: int) -> float:
        return max(self.rhat, min(1 + (self.rhat - 1) * n_chains / _N_SUPERCHAINS, LOOSE_RHAT))

    def condensed(self, series: Series) -> Series:
        return thin_for_rhat(
            series, self._compute_chain_threshold(len(series.values)), self.effective_draws
        )

    def findings(self, series: Series) -> list[Finding]:
        n_chains = len(series.values)
        rhat, bulk, tail = compute_rank_diagnostics(series.values, stride=series.stride)
        findings = [build_rank_rhat_finding(series, rhat, self._compute_chain_threshold(n_chains))]
        if n_chains > _N_SUPERCHAINS:
            groups = np.arange(n_chains) * _N_SUPERCHAINS // n_chains
            nested = diagnostics.rhat_nested(series.values, groups)
            findings.append(build_rhat_finding("nested R-hat", nested, self.rhat))
        return [*findings, *build_ess_findings(bulk, tail, self.ess)]
