"""The noise models against SciPy's distributions."""

import numpy as np
import pytest
from scipy import stats

import demetropolis as dm
from demetropolis.noise import Gaussian, Laplace, LogNormal, NegativeBinomial, Poisson, StudentT

SIMULATED = np.random.default_rng(0).uniform(0.5, 30, (3, 7))
COUNTS = np.array([0.0, 1, 2, 5, 9, 20, 41])

# A noise model, and the distribution that it must have for the simulated values `s`.
CASES = {
    "gaussian": (Gaussian(2.0), lambda s: stats.norm(s, 2)),
    "relative": (Gaussian(0.5, relative_sd=0.1), lambda s: stats.norm(s, 0.5 + 0.1 * s)),
    "student": (StudentT(0.5, 3, 0.1), lambda s: stats.t(3, s, 0.5 + 0.1 * s)),
    "student_near_normal": (StudentT(2, 1e14), lambda s: stats.norm(s, 2)),
    "laplace": (Laplace(0.5, 0.1), lambda s: stats.laplace(s, 0.5 + 0.1 * s)),
    "log_normal": (LogNormal(0.3), lambda s: stats.lognorm(0.3, scale=s)),
    "poisson": (Poisson(), stats.poisson),
    "negative_binomial": (NegativeBinomial(2.5), lambda s: stats.nbinom(2.5, 2.5 / (2.5 + s))),
    "near_poisson": (NegativeBinomial(1e14), stats.poisson),
}


@pytest.mark.parametrize("name", CASES)
def test_log_likelihood_equals_scipy(name):
    noise, build_distribution = CASES[name]
    distribution = build_distribution(SIMULATED)
    is_discrete = hasattr(distribution.dist, "logpmf")
    observed = COUNTS if is_discrete else COUNTS + 0.3
    expected = distribution.logpmf(observed) if is_discrete else distribution.logpdf(observed)
    np.testing.assert_allclose(noise.compute_log_likelihood(SIMULATED, observed), expected, 1e-9)
    np.testing.assert_allclose(noise.sum_log_likelihood(SIMULATED, observed), expected.sum(1), 1e-9)


@pytest.mark.parametrize("name", CASES)
def test_draws_follow_scipy_distribution(name):
    noise, build_distribution = CASES[name]
    draws = noise.draw_observations(np.full((20_000, 2), [3.0, 20.0]), np.random.default_rng(1))
    for column, simulated in zip(draws.T, (3.0, 20.0), strict=True):
        distribution = build_distribution(simulated)
        quantiles = distribution.ppf([0.02, 0.2, 0.5, 0.8, 0.98])
        fractions = (column[:, None] <= quantiles).mean(0)
        np.testing.assert_allclose(fractions, distribution.cdf(quantiles), atol=0.015)


@pytest.mark.parametrize("name", ["gaussian", "relative", "poisson", "negative_binomial"])
def test_scale_is_standard_deviation(name):
    noise, build_distribution = CASES[name]
    np.testing.assert_allclose(build_distribution(SIMULATED).std(), noise.compute_scale(SIMULATED))


def test_relative_scale_uses_magnitude_of_negative_outputs():
    actual = Gaussian(0.5, 0.1).compute_log_likelihood(-SIMULATED, -COUNTS)
    np.testing.assert_allclose(actual, stats.norm(SIMULATED, 0.5 + 0.1 * SIMULATED).logpdf(COUNTS))


@pytest.mark.parametrize("noise", [Poisson(), NegativeBinomial(3)], ids=repr)
def test_zero_mean_allows_only_zero_count(noise):
    with np.errstate(divide="ignore"):
        terms = noise.compute_log_likelihood(np.zeros((1, 2)), np.array([0.0, 1.0]))
    assert terms.tolist() == [[0.0, -np.inf]]


def compute_joint_density(simulated, observed, autocorrelation):
    steps = np.flatnonzero(~np.isnan(observed))
    scale = 0.5 + 0.1 * simulated[steps]
    covariance = np.outer(scale, scale) * autocorrelation ** np.abs(steps[:, None] - steps)
    return stats.multivariate_normal(simulated[steps], covariance).logpdf(observed[steps])


@pytest.mark.parametrize("missing", [[], [0], [2, 3], [0, 1, 4, 6]], ids=str)
def test_autocorrelated_terms_sum_to_multivariate_normal(missing):
    observed, autocorrelations = COUNTS.copy(), np.array([0.8, -0.6, 0.0])
    observed[missing] = np.nan
    actual = Gaussian(0.5, 0.1).sum_log_likelihood(
        SIMULATED, observed, autocorrelation=autocorrelations[:, None]
    )
    pairs = zip(SIMULATED, autocorrelations, strict=True)
    np.testing.assert_allclose(actual, [compute_joint_density(s, observed, a) for s, a in pairs])


def test_columns_are_separate_autoregressions():
    observed = np.column_stack([COUNTS, COUNTS[::-1]])
    observed[[0, 3], 0] = observed[[4, 5], 1] = np.nan
    noise = Gaussian(0.5, 0.1, autocorrelation=[0.7, -0.4])
    expected = compute_joint_density(SIMULATED[0], observed[:, 0], 0.7)
    expected += compute_joint_density(SIMULATED[1], observed[:, 1], -0.4)
    assert noise.sum_log_likelihood(SIMULATED[:2].T[None], observed) == pytest.approx([expected])


def test_autocorrelated_draws_have_stationary_covariance_across_gaps():
    steps = np.array([0, 1, 4, 5])
    draws = Gaussian(2, autocorrelation=0.7).draw_observations(
        np.zeros((40_000, 4)), np.random.default_rng(2), time_steps=steps
    )
    expected = 4 * 0.7 ** np.abs(steps[:, None] - steps)
    np.testing.assert_allclose(np.cov(draws.T), expected, atol=0.12)


def test_direct_call_needs_value_of_sampled_parameter():
    with pytest.raises(TypeError, match=r"sd is .* Pass its value"):
        Gaussian(dm.Real(0, 1)).compute_log_likelihood(SIMULATED, COUNTS)
