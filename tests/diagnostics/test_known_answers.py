"""R-hat, ESS, MCSE and Geweke's score on draws whose answers are known."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from demetropolis import diagnostics as dg

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("p", [0.02, 0.3, 0.98])
def test_tail_ess_equals_bulk_ess_for_bernoulli_draws(rng, p):
    draws = rng.random((4, 1000, 3)) < p
    assert_allclose(dg.ess_tail(draws), dg.ess_bulk(draws))
    assert_allclose(dg.rhat(draws), dg.rhat(draws, "split"))
    assert (dg.rhat(draws) < 1.01).all()


def test_balanced_bernoulli_draws_have_defined_diagnostics(rng):
    draws = rng.permutation(np.arange(4000) % 2).reshape(4, 1000)
    assert dg.rhat(draws) == pytest.approx(dg.rhat(draws, "split"))
    assert dg.ess_tail(draws) == pytest.approx(dg.ess_bulk(draws))
    assert dg.mcse(draws, "sd") == 0


def test_tail_ess_detects_a_slowly_mixing_maximum(rng):
    fast = rng.integers(2, size=(4, 1000))
    at_top = np.repeat(rng.random((4, 20)) < 0.3, 50, axis=1)
    assert dg.ess_tail(np.where(at_top, 2, fast)) == pytest.approx(dg.ess_bulk(at_top))


@pytest.mark.parametrize("statistic", ["mean", "sd", 0.25])
def test_mcse_predicts_the_scatter_between_runs(rng, statistic):
    runs = 400
    draws = rng.standard_normal((2, 250, runs)).repeat(2, axis=1)
    estimate = {"mean": np.mean, "sd": np.std, 0.25: lambda x, axis: np.quantile(x, 0.25, axis)}
    scatter = estimate[statistic](draws, axis=(0, 1)).std()
    assert dg.mcse(draws, statistic).mean() == pytest.approx(scatter, rel=4 / np.sqrt(2 * runs))


def test_classic_rhat_of_a_single_chain_compares_its_halves(rng):
    chain = rng.standard_normal(200).cumsum()
    assert dg.rhat(chain, "classic") == dg.rhat(chain, "split")


def test_nested_rhat_accepts_single_draws():
    # Group means 1 and 5 have variance 8, and each group has variance 2.
    draws = np.array([[0], [2], [4], [6]])
    assert dg.rhat_nested(draws, 2) == pytest.approx(np.sqrt(1 + 8 / 2))
    assert dg.rhat_nested(draws[[0, 2, 1, 3]], list("abab")) == pytest.approx(np.sqrt(1 + 8 / 2))


def test_nested_rhat_weights_unequal_groups_equally():
    # Chain means 1, 3 and 8, each chain with variance 2: B = 18 and W = ((2 + 2) + 2) / 2.
    assert dg.rhat_nested([[0, 2], [2, 4], [7, 9]], [0, 0, 1]) == pytest.approx(np.sqrt(1 + 18 / 3))


def test_geweke_fails_a_straight_line():
    assert dg.geweke(np.arange(500) * 1e-12) < -1e6


def test_geweke_refuses_a_short_window_and_a_chain_that_gets_stuck(rng):
    chain = rng.standard_normal(500)
    assert np.isnan(dg.geweke(chain[:50]))
    chain[200:] = chain[:50].mean()
    assert np.isnan(dg.geweke(chain))


@pytest.mark.parametrize(
    ("function", "settings", "message"),
    [
        (dg.rhat, {"method": "folded"}, "'rank', 'split' or 'classic'"),
        (dg.rhat_nested, {"superchains": 3}, "4 chains cannot form 3"),
        (dg.rhat_nested, {"superchains": 0}, "cannot form 0"),
        (dg.rhat_nested, {"superchains": 1}, "at least 2 superchains"),
        (dg.rhat_nested, {"superchains": [0, 1]}, "one id for each of 4"),
        (dg.mcse, {"statistic": "median"}, "probability between 0 and 1"),
        (dg.mcse, {"statistic": 95}, "probability between 0 and 1"),
        (dg.geweke, {"first": 0.6}, "sum of at most 1"),
        (dg.geweke_series, {"bins": 0}, "bins must be"),
        (dg.coverage_marks, {"low": 10, "high": 90}, "low < high <= 1"),
    ],
)
def test_invalid_settings_are_named(rng, function, settings, message):
    with pytest.raises(ValueError, match=message):
        function(rng.standard_normal((4, 100)), **settings)
