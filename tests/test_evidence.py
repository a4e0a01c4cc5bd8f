"""The log evidence against exact values."""

import numpy as np
import pytest
from scipy import stats

import demetropolis as dm


def assert_close(evidence, exact):
    assert abs(evidence.value - exact) < min(3 * evidence.standard_error, 0.1)


@pytest.fixture(scope="module")
def regression():
    """A normal-inverse-gamma regression, whose data are marginally Student t."""
    rng = np.random.default_rng(0)
    design = rng.standard_normal((30, 3))
    y = design @ [1, -2, 0.5] + rng.standard_normal(30)

    def log_likelihood(beta, variance):
        squares = np.sum((y - design @ beta) ** 2) + beta @ beta
        return -0.5 * (squares / variance + 33 * np.log(2 * np.pi * variance))

    def compute_standardized(z, variance):
        beta = z * np.sqrt(variance)
        return log_likelihood(beta, variance) + 0.5 * (z @ z + 3 * np.log(2 * np.pi * variance))

    parameters = {"z": dm.Real(shape=3, prior=stats.norm()), "variance": stats.invgamma(3, scale=2)}
    scatter = 2 / 3 * (np.eye(30) + design @ design.T)
    return dm.Model(compute_standardized, parameters=parameters), stats.multivariate_t(
        None, scatter, 6
    ).logpdf(y)


@pytest.mark.parametrize("preset", [dm.auto, dm.demc_zs])
def test_conjugate_regression(regression, preset):
    model, exact = regression
    assert_close(dm.log_evidence(model, dm.sample(model, preset(), rng=1)), exact)


def test_two_modes():
    def log_likelihood(x):
        return np.logaddexp(-0.5 * np.sum((x + 5) ** 2), np.log(2) - 0.5 * np.sum((x - 5) ** 2))

    model = dm.Model(log_likelihood, parameters={"x": dm.Real(-15, 15, shape=10)})
    exact = np.log(3) + 5 * np.log(2 * np.pi) - 10 * np.log(30)
    assert_close(dm.log_evidence(model, dm.sample(model, rng=1)), exact)


def test_integer_parameter():
    model = dm.Model(lambda k: -0.3 * k, parameters={"k": dm.Integer(1, 12)})
    exact = np.log(np.mean(np.exp(-0.3 * np.arange(1, 13))))
    assert_close(dm.log_evidence(model, dm.sample(model, rng=1)), exact)


def test_workers_give_the_same_figures(regression):
    model, _ = regression
    result = dm.sample(model, rng=1)
    assert dm.log_evidence(model, result, workers=2) == dm.log_evidence(model, result)


def test_improper_prior_is_refused():
    model = dm.Model(lambda mu: -(mu**2), parameters={"mu": dm.Real()})
    with pytest.raises(ValueError, match="proper priors, and mu is flat"):
        dm.log_evidence(model, dm.sample(model, rng=1))


def test_another_models_result_is_refused(regression, gaussian):
    with pytest.raises(ValueError, match="other parameters"):
        dm.log_evidence(regression[0], dm.sample(gaussian(4), rng=1))
