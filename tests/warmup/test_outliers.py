import math

import numpy as np
import pytest

import demetropolis as dm
from demetropolis.warmup.mode_mass import (
    ChainSegment,
    ModeEstimate,
    estimate_laplace_log_mass_ratio,
)

pytestmark = pytest.mark.filterwarnings("ignore::demetropolis.ConvergenceWarning")

D = 3
BOTH = [dm.OutlierCheck(), dm.StuckCheck()]


def run_two_modes(
    stages, mass, mean, sd, n_trapped=1, n_chains=8, archive=None, seed=1, warmup=400, until=1
):
    """A standard normal and a second mode, in which the first chains start."""

    def log_density(x):
        second = math.log(mass / sd**D) - 0.5 * (((x - mean) / sd) ** 2).sum(1)
        return np.logaddexp(math.log(1 - mass) - 0.5 * (x**2).sum(1), second)

    starts = np.random.default_rng(seed).standard_normal((n_chains, D))
    starts[:n_trapped] = mean + sd * starts[:n_trapped]
    # Neither jumps nor donors between the modes can take a chain across.
    sampler = dm.RandomWalk(1.2) if archive else dm.DifferentialEvolution(gamma=0.6, jump=0)
    ensemble = dm.Ensemble(sampler, archive, stages=stages)
    model = dm.Model(log_density, D, vectorized=True)
    return dm.sample(model, ensemble, until, warmup=warmup, initial=starts, rng=seed)


def get_moved_chains(result):
    return sorted(move["chain"] for report in result.reports.values() for move in report["moved"])


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("mean", "sd"), [(300, 30), (1e6, 1e4), (30, 0.01)])
@pytest.mark.slow
def test_mode_with_real_mass_survives(mean, sd, seed):
    result = run_two_modes(BOTH, 0.2, mean, sd, seed=seed)
    assert get_moved_chains(result) == []
    assert result.draws[0].mean() > mean / 2


def test_published_rule_deletes_a_broad_mode():
    assert 0 in get_moved_chains(run_two_modes([dm.OutlierCheck(negligible=None)], 0.2, 300, 30))


def test_retained_flagged_chain_is_reported():
    assert run_two_modes(BOTH, 0.2, 300, 30).reports["outlier_check"] == {
        "moved": [],
        "spared": [0],
    }


@pytest.mark.parametrize(("n_trapped", "n_chains"), [(1, 3), (2, 4), (5, 8)])
def test_chains_on_a_negligible_optimum_are_reset(n_trapped, n_chains):
    result = run_two_modes([dm.OutlierCheck()], 1e-12, 30, 1, n_trapped, n_chains, dm.Archive())
    assert get_moved_chains(result) == list(range(n_trapped))
    assert np.abs(result.draws).max() < 6


@pytest.mark.parametrize("sd", [0.01, 1e-4])
def test_chain_on_a_high_spike_without_mass_is_reset(sd):
    result = run_two_modes([dm.StuckCheck()], 1e-5, 30, sd)
    assert get_moved_chains(result) == [0]
    assert np.abs(result.draws).max() < 6


def test_chains_are_not_reset_after_warmup():
    result = run_two_modes(BOTH, 1e-12, 30, 1, archive=dm.Archive(), warmup=10, until=400)
    assert get_moved_chains(result) == []
    assert result.draws[0].min() > 20


def test_mass_of_a_chain_in_two_modes_excludes_the_gap():
    rng = np.random.default_rng(1)
    x = rng.standard_normal((400, 1)) + 1e4 * rng.integers(2, size=(400, 1))
    mode = ModeEstimate.from_segment(ChainSegment(x, np.zeros(400), 0.3))
    assert mode.log_mass + math.log(abs(mode.covariance_factor[0, 0])) == pytest.approx(
        math.log(2), abs=0.3
    )


def test_curvature_measures_a_correlated_gaussian_exactly():
    covariance_factor = 1e-3 * np.linalg.cholesky(0.99 + 0.01 * np.eye(D))

    def evaluate_target(x):
        return dm.State(x, -0.5 * (np.linalg.solve(covariance_factor, x.T) ** 2).sum(0))

    x = (covariance_factor @ np.ones(D))[None]
    segment = ChainSegment(x, evaluate_target(x).log_density, 0.0)
    ratio = estimate_laplace_log_mass_ratio(
        segment, ModeEstimate(segment, np.eye(D), -D / 2), evaluate_target
    )
    assert ratio == pytest.approx(np.linalg.slogdet(covariance_factor)[1])


@pytest.mark.parametrize(
    "construct", [lambda: dm.OutlierCheck(negligible=0), lambda: dm.StuckCheck(share=2)]
)
def test_invalid_settings_are_refused(construct):
    with pytest.raises(ValueError, match=r"Check: \w+ must be finite and in \(0, 1\)"):
        construct()
