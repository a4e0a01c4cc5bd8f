"""Term selection, and the fit of triangular maps to draws and to log density values."""

import numpy as np
import pytest
from scipy import stats

from demetropolis.density.conditional_regression import ConditionalRegression
from demetropolis.density.student_mixture import Component
from demetropolis.density.term_selection import select_terms
from demetropolis.density.triangular_fit import TriangularMapFitter
from demetropolis.density.triangular_map import compute_degrees, evaluate_terms
from demetropolis.density.triangular_refine import refine_triangular_map
from tests.density.samples import build_sample, draw_nonlinear_points


def test_terms_are_products_of_features():
    terms = np.array([(-1, -1, -1), (1, -1, -1), (0, 0, 1), (2, -1, -1)]).T
    np.testing.assert_array_equal(evaluate_terms(np.array([[2, 3, 5, 7]]), terms), [[1, 3, 12, 5]])
    np.testing.assert_array_equal(compute_degrees(terms, 2), [0, 1, 3, 2])


@pytest.mark.parametrize(
    ("penalty", "max_terms", "expected"),
    [(69, 4, [0, 2, 1]), (70, 4, [0, 2]), (0, 2, [0, 2]), (0, 4, [0, 2, 1]), (171, 4, [0])],
)
def test_term_is_selected_when_likelihood_gain_exceeds_penalty(penalty, max_terms, expected):
    # Column 3 duplicates column 2. The residual variance falls from 11 to 2 to 1, so the gains
    # are 100 * log(5.5) = 170.5 and 100 * log(2) = 69.3.
    columns = np.array([[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 1, 0], [0, 0, 1, 0], [0, 1, 3, 1.0]])
    penalties = np.append(np.full(4, penalty), np.inf)
    assert select_terms(columns @ columns.T, 4, [0], penalties, 100, max_terms) == expected


def test_conditional_regression_recovers_mean_and_log_scale(rng):
    z = rng.standard_normal((5000, 3))
    z[:, 2] = 0.7 * z[:, 0] ** 2 + np.exp(0.5 * z[:, 1] - 1) * z[:, 2]
    regression = ConditionalRegression(build_sample(z))
    fit = regression.refit_with_precision_weights(2, frozenset({0, 1}))
    # The low penalty on linear terms admits some with negligible coefficients.
    is_square = (regression.terms[:, fit.mean_terms].T == [0, 0, -1]).all(1)
    assert is_square.any()
    assert regression.terms[:, fit.scale_terms[1:]].T.tolist() == [[1, -1, -1]]
    np.testing.assert_allclose(fit.mean, 0.7 * is_square, atol=0.02)
    np.testing.assert_allclose(fit.log_scale, [-1, 0.5], atol=0.04)


def test_fitter_finds_order_and_normalizes_conditionals(rng):
    points = draw_nonlinear_points(rng, 2000)
    fitter = TriangularMapFitter(build_sample(points))
    order = fitter.select_orders()[0]
    assert order[0] == 2
    u = fitter.fit_map(order).forward(points)[0]
    assert stats.kstest(u[:, 0], "norm").pvalue > 1e-3
    assert stats.kstest(u[:, 1], "norm").pvalue > 1e-3


def test_refinement_extrapolates_banana_from_central_points(rng):
    def compute_log_density(x):
        return stats.norm.logpdf(x[:, 0], 0, 10) + stats.norm.logpdf(x[:, 1], 0.1 * x[:, 0] ** 2)

    first = rng.uniform(-4, 6, 300)
    points = np.column_stack([first, 0.1 * first**2 + rng.standard_normal(300)])
    initial = TriangularMapFitter(build_sample(points)).fit_coefficients([0, 1])
    bijectors = refine_triangular_map(initial, points, compute_log_density(points))
    tail_points = np.array([[-25.0, 62.5], [20.0, 41.0]])
    u, log_jacobian = Component(bijectors, 100.0, None).forward(tail_points)
    np.testing.assert_allclose(
        stats.norm.logpdf(u).sum(1) + log_jacobian, compute_log_density(tail_points), atol=0.2
    )
    assert refine_triangular_map(initial, points[:8], compute_log_density(points[:8])) is None
