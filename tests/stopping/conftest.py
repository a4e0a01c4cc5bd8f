import numpy as np
import pytest
from scipy.signal import lfilter

from demetropolis.stopping.series import Series


@pytest.fixture
def draw_chains():
    """Makes stationary standard normal chains with autocorrelation time `tau`."""

    def draw_autoregression(shape, tau=1, seed=0):
        rho = (tau - 1) / (tau + 1)
        noise = np.random.default_rng(seed).standard_normal(shape)
        noise[:, 1:] *= np.sqrt(1 - rho**2)
        return lfilter([1], [1, -rho], noise, axis=1)

    return draw_autoregression


@pytest.fixture
def build_series():
    """Makes a `Series` of quantities q0, q1, ..."""

    def build_from_values(values, integer=()):
        indices = np.arange(values.shape[2])
        return Series(values, [f"q{i}" for i in indices], np.isin(indices, integer))

    return build_from_values
