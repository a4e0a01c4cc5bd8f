import numpy as np
import pytest

from demetropolis import diagnostics
from demetropolis.diagnostics import _ess
from demetropolis.diagnostics.ranked import compute_rank_diagnostics


def draw_autoregression(shape, correlation):
    draws = np.random.default_rng(0).standard_normal(shape)
    for index in range(1, shape[1]):
        draws[:, index] += correlation * draws[:, index - 1]
    return draws


@pytest.mark.parametrize("shape", [(4, 301), (3, 200, 2, 2), (2, 5, 3)])
def test_joint_result_equals_the_three_diagnostics(shape):
    draws = draw_autoregression(shape, 0.5)
    if len(shape) == 4:
        draws[:, :, 0, 1] = 1.0
    batched = compute_rank_diagnostics(draws, stride=3)
    np.testing.assert_array_equal(batched.rhat, diagnostics.rhat(draws))
    np.testing.assert_array_equal(batched.ess_bulk, diagnostics.ess_bulk(draws, stride=3))
    np.testing.assert_array_equal(batched.ess_tail, diagnostics.ess_tail(draws, stride=3))


@pytest.mark.parametrize("correlation", [-0.5, 0.0, 0.8, 0.9, 0.99])
def test_summing_a_few_lags_first_changes_no_effective_size(correlation, monkeypatch):
    draws = draw_autoregression((4, 2000), correlation)
    direct = diagnostics.ess_bulk(draws)
    monkeypatch.setattr(_ess, "_N_DIRECT_LAGS", 2)  # too few, so all lags come from the FFT
    monkeypatch.setattr(_ess, "BLOCK_SIZE", 1)  # chain by chain
    assert diagnostics.ess_bulk(draws) == pytest.approx(direct, rel=1e-10)
