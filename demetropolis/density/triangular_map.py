"""A triangular (autoregressive) bijector, which removes curvature and varying scale.

In some order of the standardized coordinates `z`, it maps `z[j]` to
`(z[j] - mean[j]) / exp(log_scale[j])`, where both are sparse polynomials in the features of the
earlier coordinates. The `2 * d` features are the coordinates and their smooth absolute values.
"""

import functools
from typing import NamedTuple

import attrs
import numpy as np

from demetropolis.core.arrays import Array
from demetropolis.density.bijectors import Affine

# A term is the product of three factors, each given by the index of a feature.
Term = tuple[int, int, int]
NO_FACTOR = -1  # the index of the factor 1
CONSTANT_TERM: Term = (NO_FACTOR, NO_FACTOR, NO_FACTOR)

_MAX_LOG_SCALE = 20.0  # empirical; prevents overflow far from the data


class _InverseStep(NamedTuple):
    """The nonlinear terms of one coordinate, arranged for `TriangularMap.inverse`."""

    column: int
    terms: Array
    absolute_columns: Array  # the coordinates whose smooth absolute values the terms need
    mean_coefficients: Array
    log_scale_coefficients: Array | None
    direction: Array  # the change in every coordinate per unit change in this one's residual


@attrs.frozen(eq=False)
class TriangularMap:
    """A triangular map, with its linear part separated for speed.

    Attributes:
        standardization: The standardization, from `x` to `z`.
        linear: The linear part of the map from `z` to `u`.
        terms: The factors of the remaining terms, shape `(3, n_terms)`.
        mean_coefficients: Their coefficients in each coordinate's mean, shape `(n_terms, d)`.
        log_scale_coefficients: Their coefficients in each coordinate's log scale, shape `(n_terms,
            d)`.
        nonlinear_columns: The coordinates that have any of these terms, in the order of the map.
    """

    standardization: Affine
    linear: Affine
    terms: Array
    mean_coefficients: Array
    log_scale_coefficients: Array
    nonlinear_columns: tuple[int, ...]

    def forward(self, x: Array) -> tuple[Array, Array]:
        z, standard_log_jacobian = self.standardization.forward(x)
        residual, linear_log_jacobian = self.linear.forward(z)
        design = evaluate_terms(compute_features(z), self.terms)
        log_scale = _clip_log_scale(design @ self.log_scale_coefficients)
        u = (residual - design @ self.mean_coefficients) * np.exp(-log_scale)
        return u, standard_log_jacobian + linear_log_jacobian - log_scale.sum(1)

    def inverse(self, u: Array) -> Array:
        # Invert the linear part, then correct the nonlinear coordinates in order.
        n, d = u.shape
        features = np.ones((2 * d + 1, n))  # the last row is for NO_FACTOR
        z, absolute = features[:d], features[d:-1]
        z[:] = self.linear.inverse(u).T
        for step in self._inverse_steps:
            absolute[step.absolute_columns] = _compute_smooth_absolute(z[step.absolute_columns])
            design = np.multiply.reduce(features[step.terms])
            correction = step.mean_coefficients @ design
            if step.log_scale_coefficients is not None:
                log_scale = _clip_log_scale(step.log_scale_coefficients @ design)
                correction += u[:, step.column] * np.expm1(log_scale)
            z += step.direction * correction
        return self.standardization.inverse(z.T)

    @functools.cached_property
    def _inverse_steps(self) -> list[_InverseStep]:
        """Cached, since `inverse` runs in every generation."""
        steps, d = [], self.mean_coefficients.shape[1]
        for j in self.nonlinear_columns:
            used = np.flatnonzero(
                np.logical_or(self.mean_coefficients[:, j], self.log_scale_coefficients[:, j])
            )
            terms, log_scale_coefficients = (
                self.terms[:, used],
                self.log_scale_coefficients[used, j],
            )
            steps.append(
                _InverseStep(
                    j,
                    terms,
                    np.unique(terms[terms >= d]) - d,
                    self.mean_coefficients[used, j],
                    log_scale_coefficients if log_scale_coefficients.any() else None,
                    self.linear.covariance_factor[:, j, None],
                )
            )
        return steps


def _clip_log_scale(log_scale: Array) -> Array:
    return np.asarray(np.minimum(np.maximum(log_scale, -_MAX_LOG_SCALE), _MAX_LOG_SCALE))


def compute_degrees(terms: Array, d: int) -> Array:
    """Return the degree of each of `terms`, `(3, n_terms)`; an absolute value has degree 2."""
    return np.asarray((terms >= 0).sum(0) + (terms >= d).sum(0))


def compute_features(z: Array) -> Array:
    """Return the coordinates `z`, `(n, d)`, then their smooth absolute values: `(n, 2 * d)`."""
    return np.concatenate([z, _compute_smooth_absolute(z)], axis=1)


def _compute_smooth_absolute(z: Array) -> Array:
    """Quadratic near 0 and linear in the tails, where it extrapolates more safely than a square."""
    return np.asarray(np.sqrt(1 + z * z) - 1)


def evaluate_terms(features: Array, terms: Array) -> Array:
    """Return the design matrix `(n, n_terms)` of `terms`, `(3, n_terms)`, at `features`."""
    padded = np.ones((features.shape[1] + 1, len(features)))
    padded[:-1] = features.T
    products: Array = padded[terms[0]]
    products *= padded[terms[1]]
    products *= padded[terms[2]]
    return products.T


@attrs.frozen(eq=False)
class TriangularCoefficients:
    """A triangular map in the form in which it is fitted.

    Attributes:
        standardization: The map from `x` to `z`.
        order: The coordinates, from the first to the last.
        terms: Shape `(3, n_terms)`. Term 0 is constant, and terms 1 to `2 * d` are the features.
        mean: The terms' coefficients in each coordinate's mean, shape `(n_terms, d)`.
        log_scale: Their coefficients in each coordinate's log scale, shape `(n_terms, d)`.
    """

    standardization: Affine
    order: list[int]
    terms: Array
    mean: Array
    log_scale: Array

    def find_allowed_terms(self) -> Array:
        """Return a mask `(n_terms, d)` of the terms whose factors all precede each coordinate."""
        rank = np.argsort(self.order)
        last_rank = np.concatenate([rank, rank, [-1]])[self.terms].max(0)
        return np.asarray(last_rank[:, None] < rank)

    def build_map(self, design: Array) -> TriangularMap:
        """Return the bijector, given the `design` matrix at typical points, `(n, n_terms)`."""
        # The linear part absorbs the mean log scale, so that only deviations from it are clipped.
        d, mean_log_scale = len(self.order), design.mean(0) @ self.log_scale
        log_scale, shift = self.log_scale.copy(), self.mean * np.exp(-mean_log_scale)
        log_scale[0] = np.where(log_scale[1:].any(0), log_scale[0] - mean_log_scale, 0)
        inverse_factor = np.diag(np.exp(-mean_log_scale)) - shift[1 : 1 + d].T
        ordered, factor = np.ix_(self.order, self.order), np.empty((d, d))
        factor[ordered] = np.tril(np.linalg.inv(inverse_factor[ordered]))
        linear = Affine(factor @ shift[0], factor, inverse_factor, -float(mean_log_scale.sum()))
        shift[: 1 + d] = 0
        is_active = (shift != 0) | (log_scale != 0)
        used = is_active.any(1)
        nonlinear_columns = tuple(j for j in self.order if is_active[:, j].any())
        return TriangularMap(
            self.standardization,
            linear,
            self.terms[:, used],
            shift[used],
            log_scale[used],
            nonlinear_columns,
        )
