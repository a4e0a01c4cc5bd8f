"""Polynomial ridge regression of log(target / fitted density) on evaluated points.

Log density values are far more informative than draws: a few hundred, rejected proposals
included, determine a skewness that thousands of draws would estimate only roughly.
"""

import itertools
import math

import attrs
import numpy as np

from demetropolis.core.arrays import Array
from demetropolis.density.triangular_map import CONSTANT_TERM, NO_FACTOR, Term, evaluate_terms

# All values in this module are empirical. Log ratios are in nats, relative to the typical one.

# The basis and the terms.
_MAX_COORDINATE = 4.5  # in standard deviations; the polynomial is constant beyond it
_MAX_HERMITE_DEGREE = 4
_MAX_TERMS, _MAX_TERMS_PER_POINT = 450, 0.55
_MAX_TRIPLE_DIMENSION = 20  # for products of three different coordinates
_SPARSE_MODEL_DIVISOR = 5  # a second candidate has this many times fewer interactions
# Priority of an interaction by its total degree, since lower degrees matter more often.
_QUADRATIC_PRIORITY, _CUBIC_PRIORITY, _QUARTIC_PRIORITY = 4, 1.5, 0.5
_MAX_SCREENING_RESIDUAL = 2

# The regression.
_MIN_POINTS = 40
_VALIDATION_STRIDE = 5
_LOG_RATIO_RANGE = -30, 8
_LINEARIZATION_RANGE = -4, 10
_SOFT_FLOOR = 0.1  # errors count little where the density ratio is below this
_MAX_SQUARED_ERROR = 9
_RIDGE_STRENGTHS = (0.03, 1, 8, 60, 500, 1e4)  # for a term of the reference degree
_RIDGE_GROWTH_PER_DEGREE, _RIDGE_REFERENCE_DEGREE = 3.0, 3
_INTERCEPT_RIDGE = 1e-9
_N_GAUSS_NEWTON_STEPS = 2

# Bounds on the predictions. A chain would stick where the surrogate is wrongly low, so the lower
# bound on the ratio grows with the validation error.
_UPPER_BOUND_MARGIN = 0.3  # above the second largest observed log ratio
_LOWER_BOUND_PER_RMSE, _LOWER_BOUND_RANGE = 0.6, (0.04, 0.4)


@attrs.frozen(eq=False)
class LogRatioSurrogate:
    """A surrogate of log(target / fitted density), in a component's standardized coordinates.

    Attributes:
        terms: The three factors of each term, as indices of basis columns, shape `(3, n_terms)`.
        coefficients: Shape `(n_terms,)`.
        upper_bound: The upper bound on the polynomial.
        lower_bound: The soft lower bound on the polynomial.
        offset: The constant that is added after bounding.
    """

    terms: Array
    coefficients: Array
    upper_bound: float
    lower_bound: float
    offset: float = 0.0

    def __call__(self, u: Array) -> Array:
        """Return the predicted log ratio at the standardized points `u`, shape `(n, d)`."""
        values = evaluate_terms(_evaluate_basis(u), self.terms) @ self.coefficients
        return np.asarray(
            np.logaddexp(np.minimum(values, self.upper_bound), self.lower_bound) + self.offset
        )


def fit_log_ratio_surrogate(u: Array, log_ratio: Array) -> LogRatioSurrogate | None:
    """Fit the surrogate, selecting its terms and ridge penalty on held-out points.

    Returns None if the points are too few.

    Args:
        u: Standardized points, shape `(n, d)`.
        log_ratio: log(target / fitted density) at `u`, shifted so that typical values are near 0.
    """
    n, d = u.shape
    if n < _MIN_POINTS:
        return None
    regression = _Regression(u, log_ratio)
    n_columns = regression.basis.shape[1]
    additive = [CONSTANT_TERM, *((column, NO_FACTOR, NO_FACTOR) for column in range(n_columns))]
    fits = [regression.fit_terms([CONSTANT_TERM]), regression.fit_terms(additive)]
    max_interactions = min(int(_MAX_TERMS_PER_POINT * n), _MAX_TERMS) - len(additive)
    if d > 1 and max_interactions > 0:
        interactions = regression.rank_interactions(fits[1].prediction)[:max_interactions]
        sizes = {len(interactions), len(interactions) // _SPARSE_MODEL_DIVISOR} - {0}
        fits += [regression.fit_terms(additive + interactions[:size]) for size in sorted(sizes)]
    return regression.refit_all_points(min(fits, key=lambda fit: fit.validation_error))


@attrs.frozen(eq=False)
class _RidgeFit:
    """A fit to the training points. `design` and `prediction` have a row for every point."""

    terms: Array
    design: Array
    ridge: Array
    prediction: Array
    validation_error: float


class _Regression:
    """The regression of `log_ratio` on polynomials in `u`, with a fixed validation set."""

    def __init__(self, u: Array, log_ratio: Array):
        n, self.d = u.shape
        self.basis = _evaluate_basis(u)
        self.response = np.clip(log_ratio, *_LOG_RATIO_RANGE)
        self.is_validation = np.arange(n) % _VALIDATION_STRIDE == 0
        self.upper_bound = float(np.sort(self.response)[-2]) + _UPPER_BOUND_MARGIN

    def fit_terms(self, term_list: list[Term]) -> _RidgeFit:
        """Fit these terms, of which the first is constant, with the best ridge strength."""
        terms, is_training = np.array(term_list).T, ~self.is_validation
        design = evaluate_terms(self.basis, terms)
        factor_degrees = np.minimum(terms // self.d + 1, _MAX_HERMITE_DEGREE)
        degrees = np.where(terms == NO_FACTOR, 0, factor_degrees).sum(0)
        unit_ridge = (
            _RIDGE_GROWTH_PER_DEGREE**degrees / _RIDGE_GROWTH_PER_DEGREE**_RIDGE_REFERENCE_DEGREE
        )
        unit_ridge[0] = _INTERCEPT_RIDGE
        response = self.response[is_training]
        equations = _build_normal_equations(design[is_training], response, response)
        strengths = _RIDGE_STRENGTHS if len(term_list) > 1 else _RIDGE_STRENGTHS[:1]
        ridges = [strength * unit_ridge for strength in strengths]
        solutions = [_solve_ridge(equations, ridge) for ridge in ridges]
        errors = [self._compute_validation_error(design, solution) for solution in solutions]
        best = int(np.argmin(errors))
        return _RidgeFit(terms, design, ridges[best], design @ solutions[best], errors[best])

    def _compute_validation_error(self, design: Array, coefficients: Array) -> float:
        predicted = np.minimum(design[self.is_validation] @ coefficients, self.upper_bound)
        error = _apply_soft_floor(predicted) - _apply_soft_floor(self.response[self.is_validation])
        return float(np.mean(np.minimum(error**2, _MAX_SQUARED_ERROR)))

    def rank_interactions(self, prediction: Array) -> list[Term]:
        """Sort the interactions by their covariance with the training residual of `prediction`."""
        residual = _apply_soft_floor(self.response) - _apply_soft_floor(prediction)
        residual = np.clip(residual, -_MAX_SCREENING_RESIDUAL, _MAX_SCREENING_RESIDUAL)
        residual *= ~self.is_validation
        d, scores = self.d, {}
        for left_start, right_start, priority in (
            (0, 0, _QUADRATIC_PRIORITY),
            (d, 0, _CUBIC_PRIORITY),
            (d, d, _QUARTIC_PRIORITY),
        ):
            left, right = (self.basis[:, start : start + d] for start in (left_start, right_start))
            table = priority * np.abs((left.T * residual) @ right)
            is_symmetric = left_start == right_start
            for i, j in (itertools.combinations if is_symmetric else itertools.permutations)(
                range(d), 2
            ):
                scores[left_start + i, right_start + j, NO_FACTOR] = table[i, j]
        if d <= _MAX_TRIPLE_DIMENSION:
            linear = self.basis[:, :d]
            table = np.abs([(linear.T * (residual * column)) @ linear for column in linear.T])
            scores |= {triple: table[triple] for triple in itertools.combinations(range(d), 3)}
        return sorted(scores, key=scores.__getitem__, reverse=True)

    def refit_all_points(self, fit: _RidgeFit) -> LogRatioSurrogate:
        """Return the surrogate with the terms and penalty of `fit`, fitted to every point."""
        prediction = fit.prediction
        for _ in range(_N_GAUSS_NEWTON_STEPS):
            equations = _build_normal_equations(fit.design, self.response, prediction)
            coefficients = _solve_ridge(equations, fit.ridge)
            prediction = fit.design @ coefficients
        min_ratio = np.clip(_LOWER_BOUND_PER_RMSE * fit.validation_error**0.5, *_LOWER_BOUND_RANGE)
        return LogRatioSurrogate(
            fit.terms, coefficients, self.upper_bound, float(np.log(min_ratio))
        )


def _evaluate_basis(u: Array) -> Array:
    """Return orthonormal Hermite polynomials and two radial functions, shape `(n, 4 * d + 2)`.

    Column `(k - 1) * d + j` has degree `k` in coordinate `j`.
    """
    v = np.minimum(np.maximum(u, -_MAX_COORDINATE), _MAX_COORDINATE)
    square, d = v * v, u.shape[1]
    quadratic = (square - 1) / math.factorial(2) ** 0.5
    cubic = v * (square - 3) / math.factorial(3) ** 0.5
    quartic = (square * (square - 6) + 3) / math.factorial(4) ** 0.5
    # For normal points this has a mean of about 0 and a variance of about 1.
    log_radius = np.log((square.sum(1, keepdims=True) + 1) / (d + 1)) * np.sqrt(d / 2)
    return np.hstack([v, quadratic, cubic, quartic, log_radius, log_radius**2 / 2])


def _apply_soft_floor(log_ratio: Array) -> Array:
    return np.asarray(np.logaddexp(log_ratio, np.log(_SOFT_FLOOR)))


def _build_normal_equations(
    design: Array, response: Array, prediction: Array
) -> tuple[Array, Array]:
    """Return the matrix and right-hand side of a Gauss-Newton step from `prediction`.

    The loss is Huber's, on the difference of `response` and `prediction` after the soft floor.
    """
    prediction = np.clip(prediction, *_LINEARIZATION_RANGE)
    derivative = np.exp(prediction - _apply_soft_floor(prediction))
    residual = _apply_soft_floor(response) - _apply_soft_floor(prediction)
    sqrt_weights = np.sqrt(1 / np.maximum(np.abs(residual), 1))
    jacobian = design * (derivative * sqrt_weights)[:, None]
    return jacobian.T @ jacobian, jacobian.T @ (sqrt_weights * (derivative * prediction + residual))


def _solve_ridge(equations: tuple[Array, Array], ridge: Array) -> Array:
    return np.linalg.solve(equations[0] + np.diag(ridge), equations[1])
