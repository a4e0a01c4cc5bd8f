"""The marginal likelihood, by bridge sampling."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from demetropolis.core.arrays import Array, Rng
from demetropolis.core.criterion import StopCause
from demetropolis.core.errors import ModelError, SamplingError
from demetropolis.core.stage import AuditedSample
from demetropolis.core.validation import check_count, check_instance
from demetropolis.density.fit import fit_shape, refit_density, split_by_mode
from demetropolis.density.student_mixture import Shape
from demetropolis.diagnostics import ess_bulk, rhat
from demetropolis.evaluation.evaluator import Evaluator
from demetropolis.evaluation.worker_dispatcher import open_workers
from demetropolis.model import Model
from demetropolis.output.result import Result
from demetropolis.warmup.audit.auditor import find_objection
from demetropolis.warmup.proposal_tuning import get_tuning

_MIN_DRAWS_PER_CHAIN = 50
_MAX_DRAWS = 20_000
_MAX_RHAT = 1.1  # the conventional limit for chains that sample the same distribution
_MAX_STANDARD_ERROR = 0.5  # in nats; above it the estimate of the error is unreliable too
_MAX_ITERATIONS, _TOLERANCE = 500, 1e-8


class Evidence(NamedTuple):
    """A log marginal likelihood, and its Monte Carlo standard error."""

    value: float
    standard_error: float


def log_evidence(
    model: Model,
    result: Result,
    *,
    n_evaluations: int = 2000,
    workers: Any = None,
    timeout: float | None = None,
    rng: Any = 0,
) -> Evidence:
    """The log of the integral of the model's density, by bridge sampling (Meng and Wong 1996).

    A mixture is fitted to the first half of each chain, and bridged to the second half. The
    standard error follows Frühwirth-Schnatter (2004). It cannot allow for a mode that the draws
    lack. The model's function must keep all constants that differ between the models compared;
    under `dimension=` or `bounds=`, that includes the prior's.

    Args:
        model: The model that was sampled. Priors declared in `parameters=` must be proper.
        result: Its draws, from any sampler.
        n_evaluations: How many new points to evaluate. The draws are not evaluated again.
            An unconverged `result` is first audited for missing mass, which takes more.
        workers: As in `sample`.
        timeout: As in `sample`.
        rng: As in `sample`.

    Raises:
        ValueError: There is evidence that the draws lack mass, its chains disagree, or the
            standard error is above 0.5.
    """
    check_instance("model", model, Model)
    check_instance("result", result, Result)
    n_evaluations = check_count("n_evaluations", n_evaluations, 100)
    if model.improper:
        raise ValueError(
            f"the evidence needs proper priors, and {', '.join(model.improper)} is flat over an "
            "infinite range; give it a prior or two bounds"
        )
    if result.layout != model.layout:
        raise ValueError("result has other parameters than model; pass the model that was sampled")
    _check_draws(result)
    generator, (n_chains, n_draws, d) = np.random.default_rng(rng), result.draws.shape
    stride = max(1, min(n_chains * n_draws // _MAX_DRAWS, n_draws // _MIN_DRAWS_PER_CHAIN))
    points = model.to_unconstrained(result.draws[:, ::stride], generator)
    log_density = result.log_density[:, ::stride] + model.log_jacobian(points)
    half = points.shape[1] // 2
    density = _fit_proposal(points[:, :half], result, generator)
    log_proposal = density.log_density(points[:, half:].reshape(-1, d)).reshape(n_chains, -1)
    new_points = density.draw(generator, n_evaluations)
    try:
        with open_workers(model, workers, timeout) as call:
            evaluator = Evaluator(model, call)
            with evaluator.omit_derived():
                if not result.converged:  # so it may have ended before its audit
                    sample = AuditedSample(points, log_density, n_draws, True)
                    _check_missing_mass(sample, result, evaluator, generator)
                evaluated = evaluator.evaluate(new_points, is_fixed_size=False)
    except ModelError as error:
        raise SamplingError(str(error), error.point, result) from error.original
    new_log_weights = evaluated.log_density - density.log_density(new_points)
    evidence = _solve_bridge(log_density[:, half:] - log_proposal, new_log_weights)
    if not evidence.standard_error < _MAX_STANDARD_ERROR:
        raise ValueError(
            f"the evidence has a standard error of {evidence.standard_error:.2g}, since no fitted "
            f"density overlaps the posterior enough; raise n_evaluations={n_evaluations}"
        )
    return evidence


def _check_draws(result: Result) -> None:
    """Raise if the draws of `result` are too few, or are known to lack part of the mass."""
    if (n_draws := result.draws.shape[1]) < _MIN_DRAWS_PER_CHAIN:
        raise ValueError(
            f"result has {n_draws} draws per chain; the evidence needs {_MIN_DRAWS_PER_CHAIN}"
        )
    if not result.converged and (
        "objection" in result.reports
        or result.stop_cause == StopCause.IMPROPER_POSTERIOR
        or (rhat(result.draws) > _MAX_RHAT).any()
    ):
        raise ValueError(f"the evidence from result would be wrong: {result.diagnosis}")


def _check_missing_mass(
    sample: AuditedSample, result: Result, evaluator: Evaluator, rng: Rng
) -> None:
    """Raise if `result` has a mode search, and an audit finds mass that `sample` lacks."""
    if result.state is None or (tuning := get_tuning(result.state.populations[0])).search is None:
        return
    evaluate = functools.partial(evaluator.evaluate, is_fixed_size=False)
    target = evaluator.build_target(evaluate, False)
    if objection := find_objection(sample, tuning, target, result.state.best, rng):
        raise ValueError(f"the evidence from result would be wrong: {objection}")


def _fit_proposal(points: Array, result: Result, rng: Rng) -> Shape:
    """Fit a density to `points`, `(chain, draw, d)`: mode by mode, if the run found several."""
    tuned = None if result.state is None else get_tuning(result.state.populations[0]).density
    if tuned is None or len(split_by_mode(tuned)[0]) == 1:
        return fit_shape(points, rng)
    return refit_density(points.swapaxes(0, 1), tuned, tuned.defence, True, rng) or tuned


def _estimate_ess(chains: Array) -> float:
    return float(np.nan_to_num(ess_bulk(chains), nan=chains.size))


def _solve_bridge(draw_log_weights: Array, new_log_weights: Array) -> Evidence:
    """Iterate Meng and Wong's fixed point, from log(posterior / proposal) at two samples.

    Args:
        draw_log_weights: At the posterior's draws, shape `(chain, draw)`.
        new_log_weights: At independent draws from the proposal, shape `(n,)`.
    """
    if new_log_weights.max() == -np.inf:
        raise ValueError(
            "the model has no density near these draws; pass the model that was sampled"
        )
    # The optimal bridge weights each sample by its effective size.
    log_odds = math.log(len(new_log_weights) / _estimate_ess(draw_log_weights))
    value = float(np.median(draw_log_weights))
    for _ in range(_MAX_ITERATIONS):
        numerator = np.exp(
            new_log_weights - value - np.logaddexp(new_log_weights - value, log_odds)
        )
        denominator = np.exp(-np.logaddexp(draw_log_weights - value, log_odds))
        step = math.log(numerator.mean() / denominator.mean())
        value += step
        if abs(step) < _TOLERANCE:
            break
    variance = numerator.var() / numerator.mean() ** 2 / len(numerator)
    variance += denominator.var() / denominator.mean() ** 2 / _estimate_ess(denominator)
    return Evidence(value, math.sqrt(variance))
