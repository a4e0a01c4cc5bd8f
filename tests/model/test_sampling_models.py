"""Known answers for models with bounds, priors and integers, through `sample`."""

import attrs
import numpy as np
import pytest
from scipy import integrate, special, stats

import demetropolis as dm
from demetropolis import diagnostics

samplers = pytest.mark.parametrize(
    "sampler", [None, dm.dream_zs(search=None)], ids=["default", "dream_zs"]
)


def assert_mean(values, truth):
    """Within 4.5 standard errors, which are small enough for that to mean something."""
    values = np.asarray(values, float)
    error = diagnostics.mcse(values)
    assert np.all(error < 0.08 * values.std(axis=(0, 1)))
    assert np.all(np.abs(values.mean(axis=(0, 1)) - truth) < 4.5 * error)


def compute_flat_density(**parameters):
    return 0.0


@samplers
@pytest.mark.parametrize("prior", [stats.halfnorm(), dm.Real(lower=0, prior=stats.Normal())])
def test_half_normal_prior_is_recovered(sampler, prior):
    result = dm.sample(dm.Model(compute_flat_density, parameters={"s": prior}), sampler, rng=1)
    assert result.converged
    assert_mean(result["s"], np.sqrt(2 / np.pi))
    assert_mean(result["s"] ** 2, 1)


@samplers
@pytest.mark.slow
def test_truncated_correlated_pair_is_recovered(sampler):
    def log_density(x):
        return -(x[0] ** 2 - 1.8 * x[0] * x[1] + x[1] ** 2) / (2 * 0.19)

    result = dm.sample(dm.Model(log_density, bounds=[(0, 10)] * 2), sampler, rng=1)
    mean = 1.9 / (2 * np.sqrt(2 * np.pi)) / (0.25 + np.arcsin(0.9) / (2 * np.pi))
    assert mean == pytest.approx(0.885, abs=5e-4)
    assert result.converged
    assert_mean(result.draws, mean)


@samplers
def test_flat_likelihood_returns_each_prior(sampler):
    exact = {
        "normal": stats.norm(2.45e6, 1e-3),
        "gamma": stats.gamma(0.7, scale=50),
        "beta": stats.beta(0.5, 3),
        "box": stats.uniform(-3, 4),
        "cut": stats.truncnorm(-np.inf, -1),
        "count": stats.poisson(3),
    }
    parameters = exact | {"box": dm.Real(-3, 1), "cut": dm.Real(upper=-1, prior=stats.norm())}
    result = dm.sample(dm.Model(compute_flat_density, parameters=parameters), sampler, rng=1)
    assert result.converged
    for name, prior in exact.items():
        points = prior.ppf([0.1, 0.5, 0.9])
        assert_mean(result[name][..., None] <= points, prior.cdf(points))


@samplers
@pytest.mark.slow
def test_posterior_concentrated_at_bounds_is_recovered(sampler):
    model = dm.Model(lambda x: 1e4 * (x[0] - x[1]), bounds=[(0, 1), (5, None)])
    result = dm.sample(model, sampler, rng=1)
    gaps = 1e4 * (result.draws - [1, 5]) * [-1, 1]
    assert result.converged
    assert gaps.min() > 0
    assert_mean(gaps, 1)
    assert_mean(gaps < np.log(2), 0.5)


def build_count_model():
    """Two successes in k tries of chance p, and the exact posterior of k."""

    def log_likelihood(k, p):
        return np.log(special.comb(k, 2)) + 2 * np.log(p) + (k - 2) * np.log1p(-p)

    parameters = {"k": dm.Integer(2, 7), "p": stats.beta(3, 3)}
    mass = [
        integrate.quad(lambda p, k=k: stats.binom.pmf(2, k, p) * (p * (1 - p)) ** 2, 0, 1)[0]
        for k in range(2, 8)
    ]
    return dm.Model(log_likelihood, parameters=parameters, vectorized=True), mass / np.sum(mass)


def assert_enumeration(result, exact):
    assert result["k"].dtype.kind == "i"
    assert set(result.flat("k")) == set(range(2, 8))
    assert_mean(result["k"][..., None] == np.arange(2, 8), exact)


@samplers
def test_integer_posterior_matches_enumeration(sampler):
    model, exact = build_count_model()
    result = dm.sample(model, sampler, rng=1)
    assert result.converged
    assert_enumeration(result, exact)


@attrs.frozen
class NaturalWalk(dm.Proposal):
    space = "natural"

    def propose(self, x, donors, rng):
        return x + rng.standard_normal(x.shape) * [1.5, 0.2], 0.0


MOVES = {
    "differential evolution": dm.DifferentialEvolution,
    "live donors": lambda: dm.demc(search=None),
    "snooker": dm.Snooker,
    "subspace": dm.Subspace,
    "random walk": dm.RandomWalk,
    "adaptive Metropolis": dm.AdaptiveMetropolis,
    "independence": lambda: dm.Independence(),
    "Crank-Nicolson": lambda: dm.CrankNicolson(),
    "multiple try": lambda: dm.MultipleTry(dm.Snooker(), 3),
    "blocks": lambda: dm.Scheme([dm.Block(dm.DifferentialEvolution(), name) for name in "kp"]),
    "natural units": NaturalWalk,
}


@pytest.mark.filterwarnings("ignore::demetropolis.ConvergenceWarning")
@pytest.mark.parametrize("move", MOVES)
@pytest.mark.slow
def test_every_move_samples_integers_exactly(move):
    model, exact = build_count_model()
    result = dm.sample(model, MOVES[move](), 1000, warmup=300, n_chains=200, rng=1)
    assert_enumeration(result, exact)
