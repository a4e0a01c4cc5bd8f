"""Independent runs as one result."""

import functools
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import attrs
import numpy as np

from demetropolis import diagnostics
from demetropolis.core.arrays import Array, make_read_only_view
from demetropolis.core.errors import ConvergenceWarning
from demetropolis.evaluation.log import Failures
from demetropolis.evaluation.log_view import EvaluationLog
from demetropolis.model.series_record import find_series_difference
from demetropolis.output.result import MoveStatistics, Result, apply_objection
from demetropolis.stopping.converged import Converged
from demetropolis.stopping.ess import compute_ess_findings
from demetropolis.stopping.rhat import build_rhat_finding
from demetropolis.stopping.series import Series
from demetropolis.stopping.statistical import Finding

# For detecting a repeated run. Both values are empirical.
_MAX_COMPARED_DRAWS = 1000
_MAX_CHANCE_MOVES = 10  # chains with no more moves than this may be equal by chance


@attrs.frozen(kw_only=True)
class _RunsAgree(Converged):
    """`Converged`, between runs in place of chains. `runs` says which run each chain is from."""

    runs: tuple[int, ...]

    def findings(self, series: Series) -> list[Finding]:
        nested = diagnostics.rhat_nested(series.values, self.runs, rank=True)
        return [
            build_rhat_finding("nested R-hat", nested, self.rhat),
            *compute_ess_findings(series, self.ess),
        ]


def combine(results: Iterable[Result]) -> Result:
    """Joins independent runs of one model along the chain axis.

    The chains of one run share their donors, so separate runs are the stronger test.
    The result has converged if nested R-hat (Margossian et al. 2024), with each run as a
    superchain, is below 1.01, and bulk and tail ESS are above 1,000.

    Runs may differ in sampler and in their number of chains. Those longer than the shortest are
    thinned evenly to its length, with a warning. The results given are left as they are, and
    keep their warm-up draws and their state: the combined one cannot be resumed.

    Args:
        results: The runs, each made with a seed of its own. A single run is returned as it is.

    Raises:
        ValueError: The runs differ in their parameters or derived quantities, or one is empty or
            repeats another.
    """
    runs = _check_results(results)
    if len(runs) == 1:
        return runs[0]
    lengths = [run.draws.shape[1] for run in runs]
    length, reason = min(lengths), f"combined {len(runs)} runs"
    if n_discarded := sum(len(run.draws) * (run.draws.shape[1] - length) for run in runs):
        reason += f", thinned evenly to {length:,} draws per chain"
        warnings.warn(
            f"The runs have {length:,} to {max(lengths):,} draws per chain. The longer ones were "
            f"thinned evenly to {length:,}, which leaves out {n_discarded:,} draws. To keep all, "
            f"first extend each with sample(model, until={max(lengths)}, initial=run).",
            stacklevel=2,
        )

    def concatenate_thinned(arrays: Iterable[Array]) -> Array:
        kept = [x[:, np.arange(1, length + 1) * x.shape[1] // length - 1] for x in arrays]
        return make_read_only_view(np.concatenate(kept))

    first, draws = runs[0], concatenate_thinned(run.draws for run in runs)
    rule = _RunsAgree(runs=tuple(i for i, run in enumerate(runs) for _ in run.draws))
    moving = all(run.acceptance_rate != 0 for run in runs)
    reports: dict[str, Any] = {f"run {i}": run.reports for i, run in enumerate(runs) if run.reports}
    for index, run in enumerate(runs):
        if "objection" in run.reports:
            reports["objection"] = f"in run {index}, {run.reports['objection']}"
    verdict = apply_objection(rule.assess(Series.of_draws(draws, first.layout, moving)), reports)
    if not verdict.converged:
        warnings.warn(
            f"Not converged: {verdict.reason}. Extend the runs with sample(model, initial=run). "
            "If each converged alone, they found different modes or are of different models: "
            "look at plot_trace(), and do not trust the modes' weights.",
            ConvergenceWarning,
            stacklevel=2,
        )
    return Result(
        draws=draws,
        log_density=concatenate_thinned(run.log_density for run in runs),
        derived={
            name: concatenate_thinned(run.derived[name] for run in runs) for name in first.derived
        },
        layout=first.layout,
        converged=verdict.converged,
        diagnosis=verdict.reason,
        stop_reason=reason,
        judged_by=rule,
        best_evaluations=tuple(best for run in runs for best in run.best_evaluations),
        n_evaluations=sum(run.n_evaluations for run in runs),
        failures=functools.reduce(Failures.add_failures, (run.failures for run in runs)),
        evaluations=EvaluationLog.concatenate(run.evaluations for run in runs),
        n_speculative_evaluations=sum(run.n_speculative_evaluations for run in runs),
        n_warmup=max(run.n_warmup for run in runs),
        moves=_pool_move_statistics(runs),
        reports=reports,
    )


def _check_results(results: Iterable[Result]) -> list[Result]:
    if not isinstance(results, Iterable):
        raise TypeError(
            f"results must be a list of results, as in combine([a, b]); got {results!r}"
        )
    runs = list(results)
    if not runs:
        raise ValueError("results is empty: give the results of two or more runs")
    for index, run in enumerate(runs):
        name = f"results[{index}]"
        if not isinstance(run, Result):
            raise TypeError(f"{name} must be a dm.Result, from sample() or load(); got {run!r}")
        if difference := _describe_model_difference(run, runs[0]):
            raise ValueError(f"{name} is of another model than results[0]: {difference}")
        if not run.draws.shape[1]:
            raise ValueError(f"{name} has no draws ({run.stop_reason}): extend it or leave it out")
        for other, other_run in enumerate(runs[:index]):
            if _has_common_chain(run.draws, other_run.draws):
                raise ValueError(
                    f"{name} repeats the draws of results[{other}], so the two are not "
                    "independent: give each run its own rng, and of a resumed run only the last"
                )
    return runs


def _describe_model_difference(run: Result, first: Result) -> str | None:
    actual, expected = _describe_model(run), _describe_model(first)
    for part in actual:
        if actual[part] != expected[part]:
            return f"its {part} are {actual[part]}, not {expected[part]}"
    for name in run.layout.fixed:
        value, first_value = (result.layout.get_fixed_value(name) for result in (run, first))
        if not np.array_equal(value, first_value, equal_nan=True):
            return f"it fixes {name!r} at {value}, not {first_value}"
    if run.layout.observations and first.layout.observations:
        return find_series_difference(first.layout.observations, run.layout.observations)
    return None


def _describe_model(run: Result) -> dict[str, object]:
    layout = run.layout
    return {
        "parameters and their shapes": list(zip(layout.names, layout.shapes, strict=True)),
        "integers": [name for name, i in zip(layout.names, layout.integer, strict=True) if i],
        "fixed parameters": sorted([*layout.fixed, *layout.other_fixed]),
        "numeric fixed parameters": sorted(layout.fixed),
        "derived quantities": {name: values.shape[2:] for name, values in run.derived.items()},
    }


def _has_common_chain(a: Array, b: Array) -> bool:
    """Whether the first chain of `a` is also in `b`; both are `(chain, draw, dimension)`."""
    length = min(a.shape[1], b.shape[1], _MAX_COMPARED_DRAWS)
    chain = a[0, :length]
    n_moves = (chain[1:] != chain[:-1]).any(axis=1).sum()
    return bool(n_moves > _MAX_CHANCE_MOVES and (b[:, :length] == chain).all(axis=(1, 2)).any())


def _pool_move_statistics(runs: Sequence[Result]) -> tuple[MoveStatistics, ...]:
    """One entry for each name, with the acceptance rate over all its proposals."""
    totals: dict[str, Array] = {}
    for run in runs:
        for move in run.moves:
            n_proposals = move.uses * len(run.draws)
            counts = np.array(
                [move.uses, n_proposals, n_proposals and n_proposals * move.acceptance_rate]
            )
            totals[move.name] = totals.get(move.name, 0) + counts
    return tuple(
        MoveStatistics(
            name, int(uses), float(n_accepted / n_proposals) if n_proposals else float("nan")
        )
        for name, (uses, n_proposals, n_accepted) in totals.items()
    )
