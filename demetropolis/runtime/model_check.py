"""Detects a changed model before a run resumes, by repeating stored evaluations.

A deterministic model that is unchanged costs one batch of a few points. A value that differs is
then repeated, to tell a change from noise. A noisy model gets a permutation test.
"""

import math
import time
import warnings
from collections.abc import Callable

import numpy as np

from demetropolis.core.arrays import Array
from demetropolis.core.errors import ModelWarning
from demetropolis.evaluation.backend import Dispatcher
from demetropolis.evaluation.evaluator import Evaluator, get_derived_shapes
from demetropolis.evaluation.log import References
from demetropolis.model import BatchResult, Model
from demetropolis.model.series_record import find_series_difference
from demetropolis.runtime.probes import MIN_PROBES, Probe, select_probes
from demetropolis.runtime.state import RunState, Snapshot

# Tolerances, for a solver that rounds differently on another machine. All are empirical.
_TOLERANCE_NATS = 1e-3
_DEPTH_TOLERANCE = 1e-4  # relative to a value's distance below the highest one
_DOUBLE_TOLERANCE = 1e-12  # relative to the value: rounding in a long sum
_SINGLE_TOLERANCE = 5e-7  # the same in single precision: about 4 units in the last place
_DERIVED_TOLERANCE = 1e-5  # relative to the largest magnitude among a quantity's stored values

# Numbers of evaluations. All are empirical.
_MIN_REPEATS, _MAX_SLOW_REPEATS, _MAX_REPEATS = 3, 32, 256
_OPTIONAL_SECONDS = 10.0  # evaluations beyond the minimum are made if they take less than this

_MISSED_RANDOMNESS = 0.01  # the accepted probability that repeats miss a random -inf
_RARE_EXCLUSION = 0.01  # a -inf that is rarer than this may be a transient failure
_NOISE_REPEATS = 8  # finite values that estimate the noise at one point
_NOISE_WIDTH = 12  # standard deviations; Student's t with 7 degrees exceeds it once in 100,000
_MIN_REFERENCES = 8  # fewer cannot reach `_SIGNIFICANT`
_PERMUTATION_REPEATS = (2, 4)  # per reference; the second round only if the first is suspicious
_SUSPICIOUS, _SIGNIFICANT = 0.1, 1e-5  # bounds on the p-value


class MismatchError(Exception):
    """The earlier run cannot resume. The message names the difference."""


def check_priors(state: RunState, model: Model) -> None:
    """Raise `MismatchError` if the bounds or priors differ at the stored points. No model call."""
    if state.populations:
        chains = state.populations[0].state
        natural = chains.natural
        if not np.allclose(model.to_natural(chains.x), natural.x, rtol=1e-9, atol=0):
            raise MismatchError("the bounds of the parameters have changed")
        log_density = model.log_prior(natural.x) + natural.likelihood
        if not np.allclose(log_density, natural.log_density, _DOUBLE_TOLERANCE, _TOLERANCE_NATS):
            raise MismatchError("the priors or the bounds of the parameters have changed")


def check_model(snapshot: Snapshot, dispatcher: Dispatcher) -> None:
    """Repeat evaluations of `snapshot` through `dispatcher`. They do not count towards the run.

    Raises:
        MismatchError: The model's observations, log density or derived quantities have changed.
    """
    series = snapshot.layout.observations, dispatcher.model.layout.observations
    if difference := find_series_difference(*series):
        raise MismatchError(difference)
    if probes := select_probes(snapshot, dispatcher.model):
        points = np.array([probe.point for probe in probes])
        if (dispatcher.model.log_prior(points) == -np.inf).any():
            raise MismatchError("the priors or the bounds of the parameters have changed")
        _ModelCheck(probes, snapshot.state.references, dispatcher).compare_probes()


class _ModelCheck:
    """One comparison of the stored `probes` with the model behind `dispatcher`."""

    def __init__(self, probes: list[Probe], references: References | None, dispatcher: Dispatcher):
        self._probes, self._references = probes, references
        self._evaluator, self._layout = (
            Evaluator(dispatcher.model, dispatcher),
            dispatcher.model.layout,
        )
        self._n_workers, self._seconds_per_point = dispatcher.concurrency, 0.0
        self._is_noisy = False
        self._highest = max(probe.value for probe in probes)
        # The first probe's value is exactly as the model returned it.
        with np.errstate(over="ignore"):
            is_single = float(np.float32(probes[0].value)) == probes[0].value
        self._rounding = _SINGLE_TOLERANCE if is_single else _DOUBLE_TOLERANCE
        # The fraction of evaluations that returned -inf; None if the file does not record it.
        self._excluded_fraction = None
        if references is not None and references.n_evaluations:
            self._excluded_fraction = references.n_excluded / references.n_evaluations

    def compare_probes(self) -> None:
        """Evaluate the probes, and examine the first discrepancy of each kind."""
        outcome = self._evaluate_probes()
        pairs = list(zip(self._probes, outcome.values.tolist(), strict=False))
        finite = [(probe, value) for probe, value in pairs if probe.value > -math.inf]
        changed = [p for p, value in finite if value > -math.inf and not self._is_close(p, value)]
        excluded = [p for p, value in finite if value == -math.inf]
        included = [p for p, value in pairs if p.value == -math.inf and value > -math.inf]
        if changed:
            self._examine_changed_value(changed[0])
        if excluded:
            self._examine_excluded_point(excluded[0])
        if self._is_noisy:
            self._compare_noisy_references()
        self._compare_derived(outcome)
        if included:
            self._examine_included_point(min(included, key=lambda probe: probe.has_failed))

    def _evaluate_points(self, points: Array) -> BatchResult:
        start_time = time.monotonic()
        outcome = self._evaluator.call_model(points)
        self._evaluator.end_step()
        self._seconds_per_point = (time.monotonic() - start_time) / len(points)
        return outcome

    def _is_affordable(self, n_points: int) -> bool:
        return n_points * self._seconds_per_point < _OPTIONAL_SECONDS

    def _evaluate_probes(self) -> BatchResult:
        """Evaluate as many probes as there are workers, and the others if the model is fast."""
        points = np.array([probe.point for probe in self._probes])
        n_required = max(MIN_PROBES, self._n_workers)
        outcomes = [self._evaluate_points(points[:n_required])]
        if len(others := points[n_required:]) and self._is_affordable(len(others)):
            outcomes.append(self._evaluate_points(others))
        return BatchResult.concatenate(outcomes)

    def _repeat_until(
        self, probe: Probe, is_done: Callable[[BatchResult], bool], limit: int
    ) -> BatchResult:
        """Evaluate `probe` in doubling batches until `is_done`, or `limit` times if it is slow."""
        if self._is_affordable(_MAX_REPEATS):
            limit = _MAX_REPEATS
        outcome = BatchResult.concatenate([])
        while (n_done := len(outcome.values)) < limit and not (n_done and is_done(outcome)):
            n_new = min(max(n_done, _MIN_REPEATS, self._n_workers), limit - n_done)
            batch = self._evaluate_points(np.tile(probe.point, (n_new, 1)))
            outcome = BatchResult.concatenate([outcome, batch])
        return outcome

    def _compute_tolerance(self, value: float) -> float:
        depth = max(self._highest - value, 0.0)
        return _TOLERANCE_NATS + _DEPTH_TOLERANCE * depth + self._rounding * abs(value)

    def _is_close(self, probe: Probe, value: float) -> bool:
        return abs(value - probe.value) <= self._compute_tolerance(probe.value)

    def _describe_change(self, probe: Probe, value: float) -> str:
        return (
            f"the model's log density at {self._layout.describe_point(probe.point)} was "
            f"{probe.value:.12g} and is now {value:.12g}"
        )

    def _examine_changed_value(self, probe: Probe) -> None:
        """Accept a finite value that differs only if noise explains it."""

        def has_variation(outcome: BatchResult) -> bool:
            return len(set(outcome.values.tolist())) > 1

        def has_enough_values(outcome: BatchResult) -> bool:
            return bool(np.count_nonzero(outcome.values > -np.inf) >= _NOISE_REPEATS)

        outcome = self._repeat_until(probe, has_variation, _MIN_REPEATS)
        if not has_variation(outcome) and outcome.values[0] > -np.inf:
            if self._is_close(probe, outcome.values[0]):  # then the first repeat was the odd one
                return
            self._require_stored_value(probe, self._describe_change(probe, outcome.values[0]))
            return
        values = self._repeat_until(probe, has_enough_values, _MAX_REPEATS).values
        if len(values := values[values > -np.inf]) > 1:
            mean, sd = values.mean(), values.std(ddof=1)
            width = _NOISE_WIDTH * sd + self._compute_tolerance(probe.value)
            # A chain stays where the noise was high, which biases it by about the variance.
            if not -width <= probe.value - mean <= width + 2 * sd**2:
                change = f"{self._describe_change(probe, mean)}, with noise of {sd:.2g}"
                self._require_stored_value(probe, change)
        self._is_noisy = True

    def _require_stored_value(self, probe: Probe, change: str) -> None:
        """Raise `MismatchError(change)` unless a repeat gives the stored value: discrete noise."""

        def has_stored_value(outcome: BatchResult) -> bool:
            return any(self._is_close(probe, value) for value in outcome.values)

        if not has_stored_value(self._repeat_until(probe, has_stored_value, _MIN_REPEATS)):
            raise MismatchError(change)
        self._is_noisy = True

    def _compare_noisy_references(self) -> None:
        """Test whether the stored values are exchangeable with new ones at the same points."""
        references = self._references
        if references is None or len(references.values) < _MIN_REFERENCES:
            return
        points, values = references.points, references.values[:, None]
        in_support = self._evaluator.model.log_prior(points) > -np.inf
        points, values = points[in_support], values[in_support]
        for n_repeats in _PERMUTATION_REPEATS:
            outcome = self._evaluate_points(np.repeat(points, n_repeats, axis=0))
            values = np.hstack([values, outcome.values.reshape(len(points), n_repeats)])
            if (p_value := bound_exchangeability_p_value(values)) > _SUSPICIOUS:
                return
        if p_value < _SIGNIFICANT:
            raise MismatchError(
                f"the model's log density at {len(points)} stored points differs from its earlier "
                f"values by more than its noise (p < {p_value:.0e})"
            )

    def _examine_excluded_point(self, probe: Probe) -> None:
        """Accept a new -inf only if it is random, as in ABC or a transient failure."""
        fraction = self._excluded_fraction
        limit = _MAX_SLOW_REPEATS if fraction is None else _count_repeats(fraction, _MAX_REPEATS)
        outcome = self._repeat_until(probe, lambda new: new.values.max() > -np.inf, limit)
        # In ABC a point in the tail is seldom finite, but a chain's point shows the randomness.
        if outcome.values.max() == -np.inf and not self._has_random_exclusions(limit):
            raise MismatchError(self._describe_change(probe, -math.inf))
        self._is_noisy |= self._excluded_fraction != 0  # else the evaluation merely failed

    def _has_random_exclusions(self, limit: int) -> bool:
        """Return True if up to `limit` repeats of the first probe are -inf only sometimes."""

        def is_mixed(outcome: BatchResult) -> bool:
            return bool(outcome.values.min() == -np.inf < outcome.values.max())

        return self._excluded_fraction != 0 and is_mixed(
            self._repeat_until(self._probes[0], is_mixed, limit)
        )

    def _examine_included_point(self, probe: Probe) -> None:
        """Accept a finite value in place of -inf only if that -inf may have been random."""
        fraction = self._excluded_fraction
        # Format 1 has only the journal's -inf, and no rate.
        is_rare = fraction is not None and fraction < _RARE_EXCLUSION
        if not probe.has_failed:
            limit = _MIN_REPEATS if is_rare else _count_repeats(1 - (fraction or 0.5))
            outcome = self._repeat_until(probe, lambda new: new.values.min() == -np.inf, limit)
            if outcome.values.min() == -np.inf:
                return
            if not is_rare:
                raise MismatchError(self._describe_change(probe, outcome.values[0]))
        # Repeats cannot tell a changed model from a rare crash, which must not prevent resuming.
        warnings.warn(
            f"The model {'failed' if probe.has_failed else 'returned -inf'} at "
            f"{self._layout.describe_point(probe.point)} earlier in this run, and now returns a "
            "finite value. The run resumes. If the model has changed, start a new run: the draws "
            "so far exclude such points.",
            ModelWarning,
            stacklevel=2,
        )

    def _compare_derived(self, outcome: BatchResult) -> None:
        """Compare shapes and values. `outcome` has a row for each of the first probes."""
        probes = {
            row: (probe, probe.derived)
            for row, probe in enumerate(self._probes[: len(outcome.values)])
            if probe.derived is not None and min(probe.value, outcome.values[row]) > -np.inf
        }
        if not probes:
            return
        old = {name: values.shape for name, values in probes[min(probes)][1].items()}
        if old != (new := get_derived_shapes(outcome.derived)):
            raise MismatchError(
                f"the derived quantities had the shapes {old or 'none'} "
                f"and now have {new or 'none'}"
            )
        for name, values in outcome.derived.items():
            stored = np.array([derived[name] for _, derived in probes.values()], float)
            tolerance = _DERIVED_TOLERANCE * np.abs(stored[np.isfinite(stored)]).max(initial=0)
            for (row, (probe, _)), expected in zip(probes.items(), stored, strict=True):
                if not np.allclose(values[row], expected, 0, tolerance, equal_nan=True):
                    self._examine_derived(probe, name, expected, values[row])
                    break

    def _examine_derived(self, probe: Probe, name: str, stored: Array, current: Array) -> None:
        """Accept a derived quantity that differs only if it is random."""

        def get_values(outcome: BatchResult) -> Array:
            finite = outcome.values > -np.inf
            return np.array([current, *(outcome.derived[name][finite] if finite.any() else ())])

        def has_variation(outcome: BatchResult) -> bool:
            return not all(np.array_equal(v, current, equal_nan=True) for v in get_values(outcome))

        outcome = self._repeat_until(probe, has_variation, _MIN_REPEATS)
        if len(get_values(outcome)) > 1 and not has_variation(outcome):
            with np.errstate(invalid="ignore"):  # inf - inf
                index = np.nan_to_num(np.abs(current - stored)).argmax()
            raise MismatchError(
                f"the derived quantity {name!r} at {self._layout.describe_point(probe.point)} was "
                f"{stored.flat[index]:.8g} and is now {float(current.flat[index]):.8g}"
            )


def _count_repeats(probability: float, limit: int = _MAX_SLOW_REPEATS) -> int:
    """Return the number of repeats that an outcome of this `probability` is unlikely to fill."""
    if not 0 < probability < 1:
        return limit if probability else _MIN_REPEATS
    return min(max(math.ceil(math.log(_MISSED_RANDOMNESS, probability)), _MIN_REPEATS), limit)


def bound_exchangeability_p_value(values: Array) -> float:
    """Bound the p-value of the hypothesis that column 0 is exchangeable with the others.

    The statistic sums a score over the rows: the residual from the row's mean, its negative, or its
    square. Chernoff's bound on its permutation distribution holds for any noise, however skewed,
    and however it differs between rows.

    Args:
        values: One row per point, one column per evaluation; -inf is allowed.
    """
    finite = values > -np.inf
    lowest = np.where(finite, values, np.inf).min(1, keepdims=True)
    # -inf counts as one nat below the row's lowest finite value.
    offsets = np.where(finite, values - lowest, -1.0)
    residuals = offsets - offsets.mean(1, keepdims=True)
    variances = residuals.var(1, keepdims=True)
    # Standardized, so that no row dominates; the pooled term keeps larger residuals larger.
    residuals /= np.sqrt(variances + np.median(variances) + _TOLERANCE_NATS**2)
    scores = np.stack([residuals, -residuals, residuals**2])
    exponents = np.geomspace(0.05, 20, 40)[:, None, None, None]  # any grid gives a valid bound
    log_moments = np.logaddexp.reduce(exponents * (scores - scores[..., :1]), axis=-1)
    log_bounds = (log_moments - math.log(values.shape[1])).sum(-1)
    return min(1.0, len(scores) * math.exp(log_bounds.min()))
