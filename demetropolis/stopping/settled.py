"""The default end of warm-up."""

import attrs
import numpy as np

from demetropolis import diagnostics
from demetropolis.core.criterion import Verdict
from demetropolis.core.run import Run
from demetropolis.core.validation import validate_range
from demetropolis.stopping.rhat import LOOSE_RHAT, build_rank_rhat_finding
from demetropolis.stopping.series import Series
from demetropolis.stopping.statistical import Finding, StatisticalRule

# All empirical.
_BASE_ESS, _ESS_PER_PARAMETER = 50, 5
_ESS_WITHOUT_MODEL = 100  # for `assess`, which does not know the dimension
_BASE_THINNED_DRAWS, _THINNED_DRAWS_PER_QUANTITY = 1000, 25


@attrs.frozen
class Settled(StatisticalRule):
    """Ends warm-up when its second half is past the initial transient and can tune a sampler.

    That is R-hat below 1.1, and 50 effective draws with 5 more for each parameter, in every
    parameter and in the log density.
    """

    ess: float | None = attrs.field(  # by default from the dimension
        default=None, validator=attrs.validators.optional(validate_range(0, closed=False))
    )

    def judge(self, run: Run) -> Verdict:
        ess = self.ess or _BASE_ESS + _ESS_PER_PARAMETER * run.model.dimension
        return StatisticalRule.judge(attrs.evolve(self, ess=ess), run)

    def watched(self, run: Run) -> Series:
        series = self.condensed(super().watched(run))
        n_draws = series.values.shape[1]
        density = run.log_density[:, :: -series.stride][:, :n_draws][:, ::-1, None]
        # Like an integer, the log density may be constant: where the posterior is flat.
        return Series(
            np.concatenate([series.values, density], axis=2),
            [*series.names, "the log density"],
            np.append(series.integer, True),
            series.stride,
        )

    def condensed(self, series: Series) -> Series:
        n_draws = _BASE_THINNED_DRAWS + _THINNED_DRAWS_PER_QUANTITY * len(series.names)
        return series.thinned(n_draws, self.min_draws)

    def findings(self, series: Series) -> list[Finding]:
        size = diagnostics.ess_bulk(series.values)
        target = self.ess or _ESS_WITHOUT_MODEL
        return [
            build_rank_rhat_finding(series, diagnostics.rhat(series.values), LOOSE_RHAT),
            Finding("bulk ESS", size, f"above {target}", size / target, 0),
        ]
