"""R-hat with both effective sample sizes, for callers that want all three."""

from typing import NamedTuple

from numpy.typing import ArrayLike

from demetropolis.core.arrays import Array
from demetropolis.diagnostics._ess import compute_ess, compute_tail_ess
from demetropolis.diagnostics._rhat import compute_rank_rhat
from demetropolis.diagnostics._transforms import compute_normal_scores, split_chains
from demetropolis.diagnostics.layout import Values, apply_pooled


class RankDiagnostics(NamedTuple):
    """The values of the diagnostics of these names."""

    rhat: Values
    ess_bulk: Values
    ess_tail: Values


def compute_rank_diagnostics(draws: ArrayLike, *, stride: int = 1) -> RankDiagnostics:
    """Compute R-hat, bulk ESS and tail ESS, ranking `draws` once: that is the slowest step."""

    def compute_statistics(x: Array) -> tuple[Array, ...]:
        scores = compute_normal_scores(split_chains(x))
        return (
            compute_rank_rhat(x, scores),
            compute_ess(scores, stride),
            compute_tail_ess(x, stride),
        )

    return RankDiagnostics(*apply_pooled(compute_statistics, draws, n_outputs=3))
