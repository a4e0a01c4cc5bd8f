import math

import attrs
import numpy as np
import pytest
from scipy import stats

import demetropolis as dm

pytestmark = pytest.mark.filterwarnings("ignore::demetropolis.ConvergenceWarning")

DE = dm.DifferentialEvolution()


def build_tempered_ensemble(*args, sampler=DE, **options):
    return dm.Ensemble(sampler, tempering=dm.Tempering(*args, **options))


def sample_rungs(model, ensemble, n, **options):
    """The draws of every rung, `(rung, chain, draw, dimension)`."""
    seen = [
        [rung.state.natural.x for rung in run.state.populations]
        for run in dm.steps(model, ensemble, n, rng=1, **options)
        if not run.warming_up
    ]
    return np.transpose(seen, (1, 2, 0, 3))


def build_normal_prior_model(log_likelihood, d, sd):
    parameters = {"x": dm.Real(shape=d, prior=stats.norm(0, sd))}
    return dm.Model(log_likelihood, parameters=parameters, vectorized=True)


@pytest.mark.parametrize("archive", [dm.Archive(), None])
def test_hot_rung_has_its_variance_with_snooker(gaussian, assert_mean, archive):
    ensemble = dm.Ensemble(dm.Snooker(), archive, dm.Tempering([1, 4]))
    cold, hot = sample_rungs(gaussian(5), ensemble, 500, warmup=300, n_chains=40)
    assert_mean((cold**2).mean(2), 1)
    assert_mean((hot**2).mean(2), 4)


def test_only_the_likelihood_is_tempered(assert_mean):
    model = dm.Model(
        lambda rate: 8 * np.log(rate) - 4 * rate,
        parameters={"rate": stats.gamma(2)},
        vectorized=True,
    )
    draws = sample_rungs(
        model, build_tempered_ensemble([1, 4, math.inf]), 400, warmup=200, n_chains=20
    )
    for rung, mean in zip(draws, [10 / 5, 4 / 2, 2], strict=True):
        assert_mean(rung, mean)
    for rung, variance in zip(draws, [10 / 25, 4 / 4, 2], strict=True):
        assert_mean((rung - 2) ** 2, variance)


def test_swaps_keep_derived_quantities_and_densities_with_their_points():
    model = dm.Model(lambda x: (-x @ x, {"total": x.sum()}), bounds=[(0, 3), (None, None)])
    result = dm.sample(model, build_tempered_ensemble([1, 2, 4]), 50, warmup=10, rng=1)
    np.testing.assert_allclose(result["total"], result.draws.sum(2))
    np.testing.assert_allclose(result.log_density, -(result.draws**2).sum(2))


def test_all_rungs_share_one_batch():
    sizes = []

    def log_density(x):
        sizes.append(len(x))
        return -0.5 * (x**2).sum(1)

    model = dm.Model(log_density, 2, vectorized=True)
    result = dm.sample(model, build_tempered_ensemble([1, 2, 4]), 10, warmup=0, n_chains=5, rng=1)
    assert sizes[-10:] == [15] * 10
    assert result.draws.shape == (5, 10, 2)


def test_default_ladder_finds_a_mode_that_no_chain_started_in(assert_mean):
    def log_likelihood(x):
        small, large = (-0.5 * ((x - mean) ** 2).sum(1) for mean in (-5, 5))
        return np.logaddexp(small, large + math.log(2))

    starts = np.random.default_rng(0).normal(-5, 1, (4, 3))
    model = build_normal_prior_model(log_likelihood, 3, 10)
    result = dm.sample(model, build_tempered_ensemble(), 2500, initial=starts, rng=1)
    assert_mean(result.draws[..., 0] > 0, 2 / 3)
    report = result.reports["tempering"]
    assert report["temperatures"][-1] == math.inf
    assert report["round_trips"] > 50


@pytest.mark.parametrize("sd", [1, 1e4])
@pytest.mark.slow
def test_ladder_adapts_to_the_prior(sd):
    model = build_normal_prior_model(lambda x: -0.5 * (x**2).sum(1), 2, sd)
    result = dm.sample(model, build_tempered_ensemble(), 300, rng=1)
    report = result.reports["tempering"]
    # Between prior and posterior lies a barrier of log(1 + sd²) / 2, in two dimensions.
    assert 1 <= len(report["swap_rates"]) <= 1 + math.log(1 + sd**2)
    assert min(report["swap_rates"]) > 0.15


def test_flat_likelihood_needs_two_rungs_and_always_swaps():
    result = dm.sample(
        build_normal_prior_model(lambda x: 0 * x[:, 0], 2, 1), build_tempered_ensemble(), 100, rng=1
    )
    report = result.reports["tempering"]
    assert report == {"temperatures": [1, math.inf], "swap_rates": [1], "round_trips": 4 * 50}


def test_rungs_without_a_finite_integral_are_removed(assert_mean):
    data = np.random.default_rng(0).standard_normal(20)

    def log_likelihood(mu, sigma):  # Python's floats raise where they overflow
        squares = float(((data - mu) ** 2).sum())
        return -len(data) * math.log(sigma) - squares / (2 * float(sigma) ** 2)

    model = dm.Model(log_likelihood, parameters={"mu": dm.Real(), "sigma": dm.Real(lower=0)})
    result = dm.sample(model, build_tempered_ensemble(), 1000, rng=1)
    assert result.reports["tempering"]["temperatures"][-1] < 10  # improper from 10 upwards
    assert_mean(result["sigma"] ** 2, data.var() * 20 / 16)


@pytest.mark.parametrize("warmup", [0, 3, 400])
def test_fixed_warmup_keeps_its_length_and_the_ladder_is_then_constant(gaussian, warmup):
    ladders = set()

    def record_ladder(run):
        if not run.warming_up:
            ladders.add(tuple(rung.beta for rung in run.state.populations))

    ensemble = build_tempered_ensemble(rungs=3, hottest=50)
    result = dm.sample(gaussian(2), ensemble, 300, warmup=warmup, rng=1, callback=record_ladder)
    assert result.n_warmup == warmup
    ((cold, _, hottest),) = ladders
    assert (cold, hottest) == (1, 1 / 50)


def test_default_sampler_can_be_tempered(assert_mean):
    model = build_normal_prior_model(lambda x: -0.5 * ((x - 1) ** 2).sum(1), 2, 1)
    result = dm.sample(model, attrs.evolve(dm.auto(), tempering=dm.Tempering()), rng=1)
    assert result.converged
    assert_mean(result.draws, 0.5)


@pytest.mark.parametrize(
    ("construct", "error", "message"),
    [
        (lambda: dm.Tempering(8), TypeError, "rungs="),
        (lambda: dm.Tempering([1, 0.5]), ValueError, "not their inverses"),
        (lambda: dm.Tempering([2, 4]), ValueError, "rise from 1"),
        (lambda: dm.Tempering([1, math.nan]), ValueError, "rise from 1"),
        (lambda: dm.Tempering([1, 2], rungs=2), ValueError, "fix the whole ladder"),
        (lambda: dm.Tempering(rungs=1), ValueError, "rungs"),
        (lambda: dm.Tempering(hottest=1), ValueError, "above 1"),
        (lambda: dm.Ensemble(DE, tempering=dm.Tempering), TypeError, r"dm\.Tempering\(\)"),
        (lambda: dm.Ensemble(DE, tempering=[1, 2]), TypeError, "tempering must be"),
        (lambda: dm.Ensemble(DE, tempering=dm.Annealing()), TypeError, "goes in stages"),
        (lambda: dm.Ensemble(DE, stages=[dm.Tempering()]), TypeError, "as tempering="),
    ],
)
def test_invalid_settings_are_refused(construct, error, message):
    with pytest.raises(error, match=message):
        construct()


def test_infinite_temperature_needs_a_proper_prior(gaussian):
    with pytest.raises(ValueError, match=r"x\[0\] is flat over an infinite range"):
        dm.sample(gaussian(2), build_tempered_ensemble([1, math.inf]), 1)
