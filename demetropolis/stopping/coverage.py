"""Stop when each chain's second half covers the range of its first."""

import attrs
import numpy as np

from demetropolis import diagnostics
from demetropolis.core.run import Run
from demetropolis.core.validation import validate_range
from demetropolis.stopping.series import Series
from demetropolis.stopping.statistical import Finding, PerChainRule, is_at_dominant_integer

_EPSILON = 1e-12  # lets a tie with the threshold pass, and avoids division by zero


@attrs.frozen
class Coverage(PerChainRule):
    """Stops when `threshold` of each chain's first half lies within the range of its second.

    It is a rough test of burn-in, and cannot detect chains that disagree. It checks the whole
    phase, in warm-up too. After Canon, El Sayah and Héam (2018), arXiv:1803.08121.
    """

    threshold: float = attrs.field(default=0.9, validator=validate_range(0, 1, closed=False))

    def watched(self, run: Run) -> Series:
        return self.all_series(run)

    def findings(self, series: Series) -> list[Finding]:
        coverage = diagnostics.coverage(series.values)
        # A chain that is constant in either half can have a coverage of 1.
        early = attrs.evolve(series, values=series.values[:, : series.values.shape[1] // 2])
        coverage[(early.still() & ~series.integer) | series.later_half().still()] = 0
        worst = np.where(is_at_dominant_integer(series), 1, coverage).min(0)
        # The uncovered draws are mostly burn-in, whose fraction falls as 1 / length.
        progress = (1 - self.threshold + _EPSILON) / np.maximum(1 - worst, _EPSILON)
        return [Finding("coverage", worst, f"at least {self.threshold:g}", progress)]
