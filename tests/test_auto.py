"""`dm.sample(model)` on hard shapes with known answers, within a count of evaluations."""

import numpy as np
import pytest
from scipy import stats

import demetropolis as dm


def build_uniform_starts(d):
    return lambda rng, n: rng.uniform(-10, 10, (n, d))


def assert_standard_normal(z, assert_mean):
    """By five quantiles of each column of `(chain, draw, column)`."""
    fractions = np.array([0.03, 0.25, 0.5, 0.75, 0.97])
    assert_mean(z[..., None] < stats.norm.ppf(fractions), np.tile(fractions, z.shape[2]))


def standardize_banana(x):
    return np.stack([x[..., 0] / 10, x[..., 1] + 0.1 * x[..., 0] ** 2, x[..., 2]], axis=-1)


def standardize_funnel(x):
    return np.concatenate([x[..., :1] / 3, x[..., 1:] * np.exp(-x[..., :1] / 2)], axis=-1)


# A log density, its dimension, a map to standard normals, and a generous count of evaluations.
CASES = {
    "one dimension": (lambda x: -0.5 * (x[0] - 3) ** 2, 1, lambda x: x - 3, 5000),
    "banana": (lambda x: -0.5 * np.sum(standardize_banana(x) ** 2), 3, standardize_banana, 15_000),
    "funnel": (
        lambda x: -0.5 * np.sum(standardize_funnel(x) ** 2) - 2.5 * x[0],
        6,
        standardize_funnel,
        50_000,
    ),
    "skewed in 20-D": (
        lambda x: np.sum(2 * x - np.exp(x)),
        20,
        lambda x: stats.norm.ppf(stats.loggamma(2).cdf(x)),
        25_000,
    ),
    "Cauchy": (
        lambda x: -np.log1p(x[0] ** 2),
        1,
        lambda x: stats.norm.ppf(stats.cauchy.cdf(x)),
        25_000,
    ),
    "walls": (
        lambda x: -0.5 * x @ x if x.min() > 0 else -np.inf,
        3,
        lambda x: stats.norm.ppf(stats.halfnorm.cdf(x)),
        20_000,
    ),
    "solver noise": (lambda x: -0.5 * x @ x + 0.3 * np.sin(1e9 * x.sum()), 5, lambda x: x, 20_000),
}


@pytest.mark.filterwarnings("ignore:overflow encountered:RuntimeWarning:.*test_auto")
@pytest.mark.parametrize("case", CASES)
def test_default_sampler_converges_within_budget(case, assert_mean):
    log_density, d, to_normal, budget = CASES[case]
    result = dm.sample(dm.Model(log_density, d), rng=1)
    assert result.converged
    assert result.n_evaluations < budget
    assert dm.diagnostics.ess_tail(result.draws).min() > 1000
    assert_standard_normal(to_normal(result.draws), assert_mean)


def test_narrow_mode_that_few_starts_lead_to_is_found(assert_mean):
    centres = np.array([[-4] * 5, [4] * 5, [6, -6, 6, -6, 6]])
    scales, weights = np.array([1.0, 1.3, 0.4]), np.array([0.4, 0.3, 0.3])

    def log_density(x):
        squares = np.sum((x - centres) ** 2, axis=1) / scales**2
        return np.logaddexp.reduce(np.log(weights / scales**5) - squares / 2)

    result = dm.sample(dm.Model(log_density, 5), initial=build_uniform_starts(5), rng=1)
    nearest = np.linalg.norm(result.draws[:, :, None] - centres, axis=-1).argmin(-1)
    assert_mean(nearest[..., None] == np.arange(3), weights)
    starts = sorted(mode.n_starts for mode in result.modes)
    assert len(starts) == 3
    assert starts[0] < 0.05 * sum(starts)


def test_neck_of_a_centred_hierarchy_is_not_missed(assert_mean):
    """With no data on the groups the answer is the prior, and the density has no maximum."""

    def log_density(x):
        groups, mean, log_sd = x[:6], x[6], x[7]
        squares = np.sum((groups - mean) ** 2) * np.exp(-2 * log_sd) + mean**2 / 25
        return -0.5 * squares - 5 * log_sd - 0.5 * np.exp(2 * log_sd)

    with np.errstate(all="ignore"):
        result = dm.sample(dm.Model(log_density, 8), rng=1)
    assert result.converged
    fractions = np.array([0.1, 0.5, 0.9])
    assert_mean(np.exp(result.draws[..., 7:]) < stats.halfnorm.ppf(fractions), fractions)


def test_scalar_and_vectorized_models_give_the_same_draws():
    scalar = dm.sample(dm.Model(lambda x: -(abs(x[0]) ** 3) - x[1] ** 2, 2), rng=1)
    together = dm.Model(lambda xs: [-(abs(x[0]) ** 3) - x[1] ** 2 for x in xs], 2, vectorized=True)
    np.testing.assert_array_equal(dm.sample(together, rng=1).draws, scalar.draws)


def test_refits_do_not_degrade_a_good_first_density_in_many_dimensions(assert_mean):
    d, count = 80, 12
    unmix = np.eye(d) + 0.3 * np.random.default_rng(0).standard_normal((d, d)) / d**0.5 + 0.05

    def log_density(x):
        z = x @ unmix.T
        return np.sum(count * z - np.exp(z), axis=1)

    model = dm.Model(log_density, d, vectorized=True)
    result = dm.sample(model, until=dm.Converged() | dm.MaxEvaluations(100_000), rng=1)
    assert result.converged
    assert_mean(np.exp(result.draws @ unmix.T), count)
