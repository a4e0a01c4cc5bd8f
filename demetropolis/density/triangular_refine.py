"""Refines a triangular map by robust least squares on the target's log density values.

A fit to draws is no wider than the draws, so it misses tails that the chains have not reached. A
fit to log density values extrapolates correctly wherever the target keeps its functional form.

The parameters are one table of shape `(2 * n_terms + 2, d)`. Its rows are the coefficients of the
means, those of the log scales, and the logs of the left and right powers of a final marginal power
transform. An entry is an index into the flattened table.
"""

import math

import attrs
import numpy as np

from demetropolis.core.arrays import Array
from demetropolis.density.bijectors import MarginalPowerTransform
from demetropolis.density.term_selection import select_terms
from demetropolis.density.triangular_map import (
    TriangularCoefficients,
    TriangularMap,
    compute_degrees,
    compute_features,
    evaluate_terms,
)
from demetropolis.density.weighted_sample import TINY

# All values in this module are empirical. Residuals are in nats.
_LOG_POWER_RANGE = math.log(0.3), math.log(2.5)

# Term selection.
_MAX_PARAMETERS = 600
_SELECTION_STEPS = (2, 5, 8)  # the steps between them fit the current terms
_MAX_CANDIDATE_ENTRIES = 80
_N_EXTRA_ENTRIES = 4  # a step adds at most this many, and two per dimension
_NEGLIGIBLE_SQUARED_RESIDUAL = 1e-3  # does not justify another term

# The Huber loss.
_HUBER_DELTA_PER_MAD = 3  # times the median absolute residual
_MIN_HUBER_DELTA = 1e-3
_CONVERGED_HUBER_DELTA = 0.01

# Levenberg-Marquardt.
_MAX_STEPS, _MAX_DAMPING_TRIALS = 12, 5
_INITIAL_DAMPING, _MIN_DAMPING_AFTER_FAILURE = 1e-4, 1e-3
_DAMPING_DECREASE, _DAMPING_INCREASE = 10, 20
_RELATIVE_JITTER = 1e-9  # keeps the Gram matrix positive definite


def refine_triangular_map(
    initial: TriangularCoefficients, points: Array, log_density: Array
) -> tuple[TriangularMap, MarginalPowerTransform] | None:
    """Fit the map by Levenberg-Marquardt steps, adding terms between them.

    Args:
        initial: A fit to draws, which gives the order and the initial coefficients.
        points: Any evaluated points, shape `(n, d)`.
        log_density: The target's unnormalized log density at `points`, shape `(n,)`.

    Returns:
        Two bijectors, which in this order map the target to about a standard normal; or None if
        there are fewer than two points per initial parameter.
    """
    z = initial.standardization.forward(points)[0]
    n, d = z.shape
    problem = _Problem(z, evaluate_terms(compute_features(z), initial.terms), log_density)
    table = np.vstack([initial.mean, initial.log_scale, np.zeros((2, d))])
    n_terms, penalty = len(initial.mean), _compute_penalties(initial, n)
    is_free = table != 0
    is_free[: 1 + d] = initial.find_allowed_terms()[: 1 + d]  # the linear part of the means
    is_free[n_terms] = True  # the constant log scales
    max_parameters = min(_MAX_PARAMETERS, n // 2)
    if is_free.sum() > max_parameters:
        return None

    fit, damping = problem.evaluate_table(table), _INITIAL_DAMPING
    for step in range(_MAX_STEPS):
        median_residual = float(np.median(np.abs(fit.residual)))
        huber_delta = _HUBER_DELTA_PER_MAD * median_residual + _MIN_HUBER_DELTA
        weights = huber_delta / np.maximum(np.abs(fit.residual), huber_delta)
        entries = np.flatnonzero(is_free)
        selected = list(range(len(entries)))
        if step in _SELECTION_STEPS:
            entries = np.append(entries, problem.screen_entries(fit, weights, is_free, penalty))
        gram = problem.compute_gram(fit, weights, entries)
        if len(entries) > len(selected):
            max_selected = min(max_parameters, len(selected) + 2 * d + _N_EXTRA_ENTRIES)
            penalties = np.append(penalty.flat[entries], np.inf)
            selected = select_terms(gram, len(entries), selected, penalties, n, max_selected)
            is_free.flat[entries[selected]] = True
        equations = gram[np.ix_(selected, selected)], gram[selected, -1]
        fit, damping = problem.take_step(fit, entries[selected], equations, damping, huber_delta)
        if huber_delta < _CONVERGED_HUBER_DELTA:
            break

    refined = attrs.evolve(initial, mean=fit.table[:n_terms], log_scale=fit.table[n_terms:-2])
    left_power, right_power = np.exp(fit.table[-2:])
    zeros, ones = np.zeros(d), np.ones(d)
    marginals = MarginalPowerTransform(zeros, ones, left_power, right_power, zeros, ones)
    return refined.build_map(problem.design), marginals


def _compute_penalties(coefficients: TriangularCoefficients, n: int) -> Array:
    """Return the BIC-type penalty of each table entry for `n` points; inf if it must stay 0."""
    d = len(coefficients.order)
    degrees = compute_degrees(coefficients.terms, d)[:, None]
    multiples = np.where(coefficients.find_allowed_terms(), np.maximum(degrees - 1, 1), np.inf)
    mean_penalty = 2 * math.log(n) * multiples
    # The log scale is linear in the features.
    scale_penalty = np.where(np.arange(len(degrees))[:, None] <= 2 * d, mean_penalty, np.inf)
    return np.vstack([mean_penalty, scale_penalty, np.full((2, d), math.log(n))])


@attrs.frozen(eq=False)
class _Fit:
    """The model at one table of parameters.

    Attributes:
        table: The parameters.
        residual: The target's log density minus the model's, centred on its median, shape `(n,)`.
        gradients: The derivatives of the model's log density with respect to each coordinate's
            mean, log scale, log left power and log right power, shape `(4, n, d)`.
    """

    table: Array
    residual: Array
    gradients: Array

    def compute_huber_loss(self, delta: float) -> float:
        """Return twice the Huber loss of the residuals, with threshold `delta`."""
        magnitude = np.abs(self.residual)
        losses = np.where(magnitude < delta, magnitude**2, 2 * delta * magnitude - delta**2)
        return float(np.sum(losses))


@attrs.frozen(eq=False)
class _Problem:
    """The least-squares problem.

    Attributes:
        z: The standardized points, shape `(n, d)`.
        design: The terms' values at `z`, shape `(n, n_terms)`.
        log_density: The target's log density, shape `(n,)`.
    """

    z: Array
    design: Array
    log_density: Array

    def evaluate_table(self, table: Array) -> _Fit:
        """Return the residuals and gradients for these parameters."""
        n_terms = self.design.shape[1]
        log_scale = self.design @ table[n_terms:-2]
        inverse_scale = np.exp(-log_scale)
        r = (self.z - self.design @ table[:n_terms]) * inverse_scale
        # The power transform gives |u| = ((1 + |r|)**power - 1) / power, and u is standard normal.
        is_left, log_base = r < 0, np.log1p(np.abs(r))
        power = np.where(is_left, np.exp(table[-2]), np.exp(table[-1]))
        raised = np.exp(power * log_base)
        abs_u = (raised - 1) / power
        model = np.sum((power - 1) * log_base - abs_u * abs_u / 2 - log_scale, axis=1)
        decay = (abs_u * raised - power + 1) / (1 + np.abs(r))  # -d(model) / d|r|
        by_mean = np.where(is_left, -decay, decay) * inverse_scale
        by_log_scale = decay * np.abs(r) - 1
        by_log_power = power * log_base - abs_u * (log_base * raised - abs_u)
        gradients = [by_mean, by_log_scale, by_log_power * is_left, by_log_power * ~is_left]
        residual = self.log_density - model
        return _Fit(table, residual - np.median(residual), np.array(gradients))

    def screen_entries(self, fit: _Fit, weights: Array, is_free: Array, penalty: Array) -> Array:
        """Return the fixed entries with the largest ratios of score statistic to `penalty`."""
        designs = (self.design, self.design, self.design[:, :1], self.design[:, :1])
        pairs = list(zip(designs, fit.gradients, strict=True))
        score = np.vstack([(x.T * (weights * fit.residual)) @ gradient for x, gradient in pairs])
        information = np.vstack([(x.T**2 * weights) @ gradient**2 for x, gradient in pairs])
        priority = np.where(is_free, 0, score**2 / (information + TINY) / penalty).ravel()
        best = np.argsort(-priority)[:_MAX_CANDIDATE_ENTRIES]
        return np.asarray(best[priority[best] > 0])

    def compute_gram(self, fit: _Fit, weights: Array, entries: Array) -> Array:
        """Return the weighted Gram matrix of the derivatives by `entries`, then the residual."""
        (n, d), n_terms = self.z.shape, self.design.shape[1]
        rows, coordinates = np.divmod(entries, d)
        is_coefficient = rows < 2 * n_terms
        gradient_index = np.where(is_coefficient, rows // n_terms, rows - 2 * n_terms + 2)
        term = np.where(is_coefficient, rows % n_terms, 0)
        jacobian = fit.gradients[gradient_index, :, coordinates] * self.design.T[term]
        sqrt_weights = np.sqrt(weights)
        columns = np.vstack([jacobian, fit.residual]) * sqrt_weights
        # Centring eliminates the target's unknown normalizing constant.
        columns -= np.outer(columns @ sqrt_weights, sqrt_weights) / weights.sum()
        gram: Array = columns @ columns.T
        gram[-1, -1] += _NEGLIGIBLE_SQUARED_RESIDUAL * n
        gram[np.diag_indices(len(entries))] *= 1 + _RELATIVE_JITTER
        return gram

    def take_step(
        self,
        fit: _Fit,
        entries: Array,
        equations: tuple[Array, Array],
        damping: float,
        huber_delta: float,
    ) -> tuple[_Fit, float]:
        """Solve the normal `equations` for `entries`, raising `damping` until the loss falls.

        Returns:
            The new fit, or `fit` if no trial improved on it, and the next damping.
        """
        matrix, right_hand_side = equations
        for _ in range(_MAX_DAMPING_TRIALS):
            table = fit.table.copy()
            damped = matrix + damping * np.diag(matrix.diagonal())
            table.flat[entries] += np.linalg.solve(damped, right_hand_side)
            table[-2:] = np.clip(table[-2:], *_LOG_POWER_RANGE)
            trial = self.evaluate_table(table)
            if trial.compute_huber_loss(huber_delta) < fit.compute_huber_loss(huber_delta):
                return trial, damping / _DAMPING_DECREASE
            damping = max(_DAMPING_INCREASE * damping, _MIN_DAMPING_AFTER_FAILURE)
        return fit, damping
