"""Sparse heteroscedastic normal regression of one coordinate of a sample on others."""

import itertools
import math

import attrs
import numpy as np

from demetropolis.core.arrays import Array
from demetropolis.density.term_selection import select_terms
from demetropolis.density.triangular_map import (
    CONSTANT_TERM,
    NO_FACTOR,
    Term,
    compute_degrees,
    compute_features,
    evaluate_terms,
)
from demetropolis.density.weighted_sample import WeightedSample

# All values in this module are empirical. Penalties are in units of twice the log likelihood.

# The mean.
LINEAR_TERM_PENALTY = 4.0
_MAX_PAIRS = 120
_MIN_ESS_PER_TERM = 3
_MIN_SQUARED_RESIDUAL = 1e-20

# The log scale.
_MAX_SCALE_TERMS = 5
_MIN_FEATURE_VARIANCE = 1e-6
# The variance of a squared standardized residual is 2 under normality. Its estimate is used within
# this range, since heavy tails would otherwise be mistaken for a varying scale.
_SQUARED_RESIDUAL_VARIANCE_RANGE = 2, 6
_MAX_FISHER_STEPS = 8
_MAX_LOG_SCALE_STEP = 2
_LOG_SCALE_TOLERANCE = 0.03


@attrs.frozen(eq=False)
class ConditionalFit:
    """The normal distribution of one coordinate, given its parents.

    Attributes:
        mean_terms: The indices of the terms in the mean. The first is the constant.
        mean: Their coefficients.
        scale_terms: The indices of the terms in the log scale. The first is the constant.
        log_scale: Their coefficients.
        score: Twice the log likelihood, up to a constant, minus the penalties of the terms.
    """

    mean_terms: list[int]
    mean: Array
    scale_terms: list[int]
    log_scale: Array
    score: float

    def list_nonlinear_terms(self, d: int) -> list[int]:
        """Return the terms that a homoscedastic linear regression in `d` dimensions lacks."""
        return [term for term in self.mean_terms if term > d] + self.scale_terms[1:]


class ConditionalRegression:
    """The regressions within one standardized `sample`, with terms selected by extended BIC.

    Attributes:
        terms: Shape `(3, n_terms)`: the constant, the `2 * d` features, then squares, cubes and
            products of pairs.
        design: The terms' values, shape `(n, n_terms)`.
        gram: The weighted inner products of the terms, shape `(n_terms, n_terms)`.
    """

    def __init__(self, sample: WeightedSample):
        self.weights, self.ess, self.d = sample.weights, sample.ess, sample.points.shape[1]
        terms = _list_candidate_terms(sample)
        self.terms = np.array(terms).T
        self.design = np.asfortranarray(evaluate_terms(compute_features(sample.points), self.terms))
        self.gram = (self.design.T * self.weights) @ self.design
        # Polynomials extrapolate badly, so a higher degree needs stronger evidence.
        self._bic_penalty = bic = math.log(self.ess) + math.log(len(terms))
        penalty_by_degree = np.array([0.0, LINEAR_TERM_PENALTY, bic, 2 * bic])
        self._penalty = penalty_by_degree[compute_degrees(self.terms, self.d)]
        self._n_scale_terms = 2 * self.d + 1  # the log scale is linear in the features
        self._cache: dict[tuple[int, frozenset[int]], ConditionalFit] = {}

    def fit_conditional(self, column: int, parents: frozenset[int]) -> ConditionalFit:
        """Return the best fit so far of coordinate `column` on the coordinates `parents`."""
        if (column, parents) not in self._cache:
            self._cache[column, parents] = self._fit_mean_and_scale(column, parents, self.gram)
        return self._cache[column, parents]

    def refit_with_precision_weights(self, column: int, parents: frozenset[int]) -> ConditionalFit:
        """Improve on `fit_conditional` by weighted least squares, if the fitted scale varies."""
        fit = self.fit_conditional(column, parents)
        if len(fit.scale_terms) > 1:
            weights = self.weights * np.exp(-2 * self.design[:, fit.scale_terms] @ fit.log_scale)
            gram = (self.design.T * weights) @ self.design
            if (weighted_fit := self._fit_mean_and_scale(column, parents, gram)).score > fit.score:
                fit = self._cache[column, parents] = weighted_fit
        return fit

    def _fit_mean_and_scale(
        self, column: int, parents: frozenset[int], gram: Array
    ) -> ConditionalFit:
        is_allowed, response = self._find_allowed_terms(parents), 1 + column
        max_terms = min(int(is_allowed.sum()), 1 + int(self.ess / _MIN_ESS_PER_TERM))
        penalty = np.where(is_allowed, self._penalty, np.inf)
        terms = select_terms(gram, response, [0], penalty, self.ess, max_terms)
        mean = np.linalg.solve(gram[terms][:, terms], gram[terms, response])
        residual = self.design[:, response] - self.design[:, terms] @ mean
        candidates = np.flatnonzero(is_allowed[: self._n_scale_terms])[1:]
        scale_terms, log_scale, score = self._fit_log_scale(
            residual**2 + _MIN_SQUARED_RESIDUAL, candidates
        )
        score -= self._penalty[terms].sum()
        return ConditionalFit(terms, mean, scale_terms, log_scale, score)

    def _find_allowed_terms(self, parents: frozenset[int]) -> Array:
        """Return a mask of the terms whose factors are all features of `parents`."""
        is_usable = np.zeros(2 * self.d + 1, bool)
        is_usable[[*parents, *(self.d + j for j in parents), NO_FACTOR]] = True
        return np.asarray(is_usable[self.terms].all(0))

    def _fit_log_scale(self, squares: Array, candidates: Array) -> tuple[list[int], Array, float]:
        """Select terms for the log scale from `candidates`, given the squared residuals.

        Returns:
            The selected terms, their coefficients, and twice the log likelihood minus penalties.
        """
        selected, log_variance = [0], math.log(self.weights @ squares)
        coefficients, best_score = np.array([log_variance / 2]), -self.ess * log_variance
        scaled_squares = squares * math.exp(-log_variance)
        while len(candidates) and len(selected) < _MAX_SCALE_TERMS:
            statistics = self._compute_score_statistics(selected, candidates, scaled_squares)
            if statistics.max() < self._bic_penalty:
                break
            trial = [*selected, int(candidates[statistics.argmax()])]
            trial_coefficients, trial_squares, score = self._run_fisher_scoring(
                trial, np.append(coefficients, 0), squares, scaled_squares
            )
            score -= self._bic_penalty * len(selected)
            if not score > best_score:
                break
            selected, coefficients = trial, trial_coefficients
            scaled_squares, best_score = trial_squares, score
            candidates = candidates[candidates != trial[-1]]
        return selected, coefficients, best_score

    def _compute_score_statistics(
        self, selected: list[int], candidates: Array, scaled_squares: Array
    ) -> Array:
        """Return the Breusch-Pagan statistic for adding each candidate to the `selected` terms."""
        inverse = np.linalg.inv(self.gram[selected][:, selected])
        cross = self.gram[selected][:, candidates]
        variance = self.gram.diagonal()[candidates] - np.sum(cross * (inverse @ cross), axis=0)
        excess = scaled_squares - 1
        gradient = ((self.weights * excess) @ self.design[:, : self._n_scale_terms])[candidates]
        lower, upper = _SQUARED_RESIDUAL_VARIANCE_RANGE
        dispersion = min(max(self.weights @ excess**2, lower), upper)
        information = dispersion * np.maximum(variance, _MIN_FEATURE_VARIANCE)
        statistics: Array = self.ess * gradient**2 / information
        statistics[candidates > self.d] /= 2  # an absolute value needs twice the evidence
        return statistics

    def _run_fisher_scoring(
        self, terms: list[int], coefficients: Array, squares: Array, scaled_squares: Array
    ) -> tuple[Array, Array, float]:
        """Maximize the likelihood over the `coefficients` of these log scale `terms`.

        Returns:
            The coefficients, `squares` over the fitted variances, and twice the log likelihood.
        """
        design, inverse = self.design[:, terms], np.linalg.pinv(self.gram[terms][:, terms])
        for _ in range(_MAX_FISHER_STEPS):
            step = inverse @ ((self.weights * (scaled_squares - 1)) @ design) / 2
            max_change = np.abs(design @ step).max()
            coefficients = coefficients + step / max(1, max_change / _MAX_LOG_SCALE_STEP)
            scaled_squares = squares * np.exp(-2 * design @ coefficients)
            if max_change < _LOG_SCALE_TOLERANCE:
                break
        score = self.ess * (1 - self.weights @ (scaled_squares + 2 * design @ coefficients))
        return coefficients, scaled_squares, score


def _list_candidate_terms(sample: WeightedSample) -> list[Term]:
    d = sample.points.shape[1]
    return [
        CONSTANT_TERM,
        *((i, NO_FACTOR, NO_FACTOR) for i in range(2 * d)),
        *((i, i, NO_FACTOR) for i in range(d)),
        *((i, i, i) for i in range(d)),
        *((i, j, NO_FACTOR) for i, j in _screen_pairs(sample)),
    ]


def _screen_pairs(sample: WeightedSample) -> list[tuple[int, int]]:
    """Return all pairs of coordinates or, if too many, those with the largest third moments."""
    z = sample.points
    pairs = list(itertools.combinations(range(z.shape[1]), 2))
    if len(pairs) <= _MAX_PAIRS:
        return pairs
    precision = np.linalg.pinv(sample.compute_mean_and_covariance()[1])
    residuals = z @ precision / np.sqrt(precision.diagonal())
    moments = np.max([np.abs((z.T * (sample.weights * r)) @ z) for r in residuals.T], axis=0)
    return sorted(pairs, key=lambda pair: -moments[pair])[:_MAX_PAIRS]
