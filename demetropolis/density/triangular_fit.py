"""Fits a triangular map to draws: the order of the coordinates, then one regression for each."""

import math

import numpy as np

from demetropolis.density.bijectors import fit_standardization, transform_sample
from demetropolis.density.conditional_regression import (
    LINEAR_TERM_PENALTY,
    ConditionalFit,
    ConditionalRegression,
)
from demetropolis.density.triangular_map import NO_FACTOR, TriangularCoefficients, TriangularMap
from demetropolis.density.weighted_sample import WeightedSample


class TriangularMapFitter:
    """Fits triangular maps to one `sample` by penalized maximum likelihood."""

    def __init__(self, sample: WeightedSample):
        self._d = sample.points.shape[1]
        self._standardization = fit_standardization(sample)
        self._regression = ConditionalRegression(transform_sample(self._standardization, sample))

    def select_orders(self) -> list[list[int]]:
        """Return the best order of the coordinates, and the best with other nonlinear ones."""
        greedy, identity = self._find_greedy_order(), list(range(self._d))
        orders = [greedy, identity, identity[::-1], self._move_common_parent_first(greedy)]
        best, *others = sorted(
            orders, key=lambda order: -sum(fit.score for fit in self._fit_conditionals(order))
        )
        nonlinear = self._find_nonlinear_columns(best)
        distinct = (order for order in others if self._find_nonlinear_columns(order) != nonlinear)
        return [best, next(distinct, best[::-1])]

    def fit_coefficients(self, order: list[int]) -> TriangularCoefficients:
        """Regress each coordinate on those that precede it in `order`."""
        terms = self._regression.terms
        mean, log_scale = np.zeros((2, terms.shape[1], self._d))
        for index, j in enumerate(order):
            fit = self._regression.refit_with_precision_weights(j, frozenset(order[:index]))
            mean[fit.mean_terms, j], log_scale[fit.scale_terms, j] = fit.mean, fit.log_scale
        return TriangularCoefficients(self._standardization, order, terms, mean, log_scale)

    def fit_map(self, order: list[int]) -> TriangularMap:
        """Return the bijector for this `order` of the coordinates."""
        return self.fit_coefficients(order).build_map(self._regression.design)

    def _fit_conditionals(self, order: list[int]) -> list[ConditionalFit]:
        return [
            self._regression.fit_conditional(j, frozenset(order[:index]))
            for index, j in enumerate(order)
        ]

    def _find_nonlinear_columns(self, order: list[int]) -> set[int]:
        fits = zip(order, self._fit_conditionals(order), strict=True)
        return {j for j, fit in fits if fit.list_nonlinear_terms(self._d)}

    def _find_greedy_order(self) -> list[int]:
        """Fill the order from its end, with the coordinate that gains most from nonlinear terms."""
        remaining = list(range(self._d))
        suffix: list[int] = []
        gains: dict[int, tuple[float, set[int]]] = {}
        while len(remaining) > 1:
            terms = [0, *(1 + j for j in remaining)]
            precisions = np.linalg.pinv(self._regression.gram[terms][:, terms]).diagonal()[1:]
            for j, precision in zip(remaining, precisions, strict=True):
                if j not in gains:
                    gains[j] = self._compute_nonlinear_gain(
                        j, frozenset(remaining) - {j}, precision
                    )
            last = max(remaining, key=lambda j: gains[j][0])
            if gains[last][0] == -math.inf:
                break
            remaining.remove(last)
            suffix.insert(0, last)
            # Only the gains that depended on the removed coordinate are recomputed.
            gains = {j: gain for j, gain in gains.items() if last not in gain[1]}
        return remaining + suffix

    def _compute_nonlinear_gain(
        self, column: int, parents: frozenset[int], linear_precision: float
    ) -> tuple[float, set[int]]:
        """Compare the fit of `column` on `parents` with a linear one of this residual precision.

        Returns:
            The gain in score, which is -inf without nonlinear terms, and the coordinates in them.
        """
        regression = self._regression
        fit = regression.fit_conditional(column, parents)
        terms = fit.list_nonlinear_terms(self._d)
        linear_score = regression.ess * math.log(linear_precision)
        linear_score -= LINEAR_TERM_PENALTY * len(fit.mean_terms)
        coordinates = {i % self._d for i in regression.terms[:, terms].flat if i != NO_FACTOR}
        return fit.score - linear_score if terms else -math.inf, coordinates

    def _move_common_parent_first(self, order: list[int]) -> list[int]:
        """Start `order` with the coordinate most correlated with the others' squares."""
        z = self._regression.design[:, 1 : 1 + self._d]
        coskewness = (z.T * self._regression.weights) @ z**2 * (1 - np.eye(self._d))
        parent = int((coskewness**2).sum(1).argmax())
        return [parent, *(j for j in order if j != parent)]
