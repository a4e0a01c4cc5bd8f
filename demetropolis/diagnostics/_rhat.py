"""R-hat: whether chains agree with each other."""

from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from demetropolis.core.arrays import Array
from demetropolis.diagnostics._transforms import (
    compute_normal_scores,
    compute_sample_variance,
    compute_variances,
    fold_draws,
    scale_to_unit_interval,
    split_chains,
)
from demetropolis.diagnostics.layout import Values, apply_pooled, reshape_by_quantity


def rhat(draws: ArrayLike, method: Literal["rank", "split", "classic"] = "rank") -> Values:
    """The potential scale reduction factor, which falls to 1 as the chains come to agree.

    - "rank" compares half chains by the ranks of the draws and of their distances from the
      median, and reports the worse. It detects differences of scale, and suits heavy tails.
    - "split" compares the means of half chains, so it detects a drift that all chains share.
    - "classic" compares the means of whole chains. A single chain is compared by halves.

    Gelman and Rubin (1992); Vehtari et al. (2021), doi:10.1214/20-BA1221.
    """
    methods = {
        "rank": _compute_rhat_from_draws,
        "split": _compute_split_rhat,
        "classic": _compute_classic_rhat,
    }
    if method not in methods:
        raise ValueError(f"method must be 'rank', 'split' or 'classic'; got {method!r}")
    return apply_pooled(methods[method], draws)


def rhat_nested(draws: ArrayLike, superchains: int | ArrayLike, *, rank: bool = False) -> Values:
    """R-hat between groups of chains, for chains that are short or depend on their group.

    `superchains` is a number of equal, consecutive groups, or a group's id for each chain.
    Groups given by id may differ in size, and each has the same weight. Chains are not split,
    and may be as short as one draw. With `rank`, it is the larger of the values for the ranks
    and for the folded ranks, as in `rhat`: that also detects unequal scales, and suits heavy tails.

    Margossian et al., doi:10.1214/24-BA1453.
    """
    draws = np.asarray(draws)
    groups = _build_group_masks(superchains, n_chains=reshape_by_quantity(draws).shape[1])

    def compute_nested(x: Array) -> Array:
        x = scale_to_unit_interval(x)
        means, chain_variances = x.mean(axis=2), compute_sample_variance(x)
        between = np.var([means[:, group].mean(axis=1) for group in groups], axis=0, ddof=1)
        within = [
            compute_sample_variance(means[:, g]) + chain_variances[:, g].mean(axis=1)
            for g in groups
        ]
        return np.asarray(np.sqrt(1 + between / np.mean(within, axis=0)))

    def compute_rank_nested(x: Array) -> Array:
        return np.asarray(
            np.fmax(*(compute_nested(compute_normal_scores(y)) for y in (x, fold_draws(x))))
        )

    return apply_pooled(compute_rank_nested if rank else compute_nested, draws, allow_short=True)


def _build_group_masks(superchains: int | ArrayLike, n_chains: int) -> list[Array]:
    ids = np.asarray(superchains)
    if ids.ndim == 0:
        if ids.dtype.kind not in "iu" or ids < 1 or n_chains % ids:
            raise ValueError(f"{n_chains} chains cannot form {superchains!r} equal superchains")
        ids = np.arange(n_chains) // (n_chains // ids)
    if ids.shape != (n_chains,):
        raise ValueError(f"superchains needs one id for each of {n_chains} chains: got {ids.shape}")
    groups = [ids == label for label in np.unique(ids)]
    if len(groups) < 2:
        raise ValueError("nested R-hat needs at least 2 superchains; use rhat() for one")
    return groups


def _compute_scale_reduction(x: Array) -> Array:
    within, overall = compute_variances(x)
    return np.asarray(np.sqrt(overall / within))


def _compute_split_rhat(x: Array) -> Array:
    return _compute_scale_reduction(split_chains(scale_to_unit_interval(x)))


def _compute_classic_rhat(x: Array) -> Array:
    return (
        _compute_scale_reduction(scale_to_unit_interval(x))
        if x.shape[1] > 1
        else _compute_split_rhat(x)
    )


def _compute_rhat_from_draws(x: Array) -> Array:
    return compute_rank_rhat(x, compute_normal_scores(split_chains(x)))


def compute_rank_rhat(x: Array, scores: Array) -> Array:
    """Return rank-normalised R-hat of `x`, given the normal `scores` of its half chains."""
    # Two equally frequent values fold to a constant, whose NaN fmax ignores.
    return np.asarray(
        np.fmax(
            _compute_scale_reduction(scores),
            _compute_scale_reduction(compute_normal_scores(split_chains(fold_draws(x)))),
        )
    )
