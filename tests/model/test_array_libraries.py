"""Vectorized models written in JAX and PyTorch, where those are installed."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import demetropolis as dm

PARAMETERS = {"s": dm.Real(lower=0), "m": dm.Real(shape=2)}


def assert_correct_posterior(result):
    summary = result.summary()
    assert result.converged
    for label, expected in {"s": 1, "m[0]": 3, "m[1]": 3}.items():
        assert abs(summary[label]["mean"] - expected) < 4.5 * summary[label]["mcse"]
    assert type(result["twice"]) is np.ndarray
    assert_allclose(result["twice"], 2 * result["m"], rtol=1e-6)


def test_jax_compiles_rarely():
    jax = pytest.importorskip("jax")
    compiled = []

    @jax.jit
    def log_density(s, m):
        compiled.append(s.shape)
        return -s - 0.5 * ((m - 3) ** 2).sum(axis=1), {"twice": 2 * m}

    assert_correct_posterior(
        dm.sample(dm.Model(log_density, parameters=PARAMETERS, vectorized=True), rng=1)
    )
    assert len(compiled) <= 8


@pytest.mark.filterwarnings("error::UserWarning")  # PyTorch warns of read-only arrays
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_pytorch_tensors_with_gradients_are_read(dtype):
    torch = pytest.importorskip("torch")
    centre = torch.tensor(3.0, requires_grad=True)

    def log_density(s, m):
        s, m = (torch.from_numpy(x).to(getattr(torch, dtype)) for x in (s, m))
        return -s - 0.5 * ((m - centre) ** 2).sum(dim=1), {"twice": 2 * m}

    assert_correct_posterior(
        dm.sample(dm.Model(log_density, parameters=PARAMETERS, vectorized=True), rng=1)
    )
