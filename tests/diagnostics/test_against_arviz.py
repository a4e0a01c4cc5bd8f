"""Agreement with arviz-stats, on shapes and statistics that the results from R do not cover."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from demetropolis import diagnostics as dg

AXES = {"chain_axis": 0, "draw_axis": 1}


@pytest.fixture(scope="module")
def arviz():
    return pytest.importorskip("arviz_stats.base").array_stats


# Half chains of even length: on odd ones ArviZ can sum one more pair of lags than R does.
@pytest.fixture(params=[(2, 52), (6, 336), (32, 100)], ids=str)
def draws(request):
    noise = np.random.default_rng(0).standard_normal((*request.param, 2))
    return np.concatenate([noise, noise.cumsum(axis=1)], axis=2)


def test_rhat_and_ess_match_arviz(arviz, draws):
    assert_allclose(dg.rhat(draws), arviz.rhat(draws, **AXES))
    assert_allclose(dg.ess_bulk(draws), arviz.ess(draws, **AXES))
    assert_allclose(dg.ess_tail(draws), arviz.ess(draws, method="tail", prob=(0.05, 0.95), **AXES))


def test_mcse_of_a_quantile_matches_arviz(arviz, draws):
    assert_allclose(dg.mcse(draws, 0.7), arviz.mcse(draws, method="quantile", prob=0.7, **AXES))


def test_nested_rhat_matches_arviz(arviz, draws):
    ids = np.arange(len(draws)) % 2
    expected = arviz.rhat_nested(draws, ids, method="identity", **AXES)
    assert_allclose(dg.rhat_nested(draws, ids), expected)
