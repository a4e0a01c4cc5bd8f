"""Whole runs of the default sampler on simulator models with known posteriors."""

import pickle

import attrs
import numpy as np
import pytest
from scipy import stats

import demetropolis as dm
from demetropolis.emulation import particles, training
from demetropolis.testing import check_sampler

TIMES = np.linspace(0, 1, 12)
DESIGN = np.column_stack([np.ones(12), TIMES])
OBSERVED = DESIGN @ [1.0, -0.5] + 0.1 * np.random.default_rng(0).standard_normal(12)
COVARIANCE = np.linalg.inv(DESIGN.T @ DESIGN / 0.1**2 + np.eye(2))
MEAN = COVARIANCE @ DESIGN.T @ OBSERVED / 0.1**2

pytestmark = pytest.mark.filterwarnings("ignore::demetropolis.ConvergenceWarning")


@pytest.fixture(autouse=True)
def _use_few_particles(monkeypatch):
    monkeypatch.setattr(training, "N_PARTICLES", 300)
    monkeypatch.setattr(particles, "_MAX_CYCLES", 4)


def build_line(distort=lambda x, outputs: outputs, **parameters):
    return dm.SimulatorModel(
        lambda x, **_: distort(x, DESIGN @ x),
        parameters={"x": dm.Real(shape=2, prior=stats.norm()), **parameters},
        observed=OBSERVED,
        noise=dm.noise.Gaussian(sd=0.1),
    )


def assert_line_posterior(result, assert_mean):
    assert result.converged
    assert_mean(result.draws, MEAN)
    assert_mean((result.draws - MEAN) ** 2, COVARIANCE.diagonal())


def test_default_sampler_needs_few_calls(assert_mean):
    result = dm.sample(build_line(), rng=1)
    assert_line_posterior(result, assert_mean)
    assert result.reports["emulation"]["errors"][0] < 0.01
    assert result.n_evaluations < 3000
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(result)).draws, result.draws)


def test_unbounded_inputs_far_from_the_starts_are_found(assert_mean):
    units = np.array([1e6, 1e-6])
    model = dm.SimulatorModel(
        lambda x: DESIGN @ (x / units),
        parameters={"x": dm.Real(shape=2)},
        observed=OBSERVED,
        noise=dm.noise.Gaussian(sd=0.1),
    )
    result = dm.sample(model, rng=1)
    assert_mean(result.draws / units, np.linalg.lstsq(DESIGN, OBSERVED)[0])
    assert result.n_evaluations < 3000


def test_failed_calls_and_rounded_outputs_are_tolerated(assert_mean):
    def distort(x, outputs):
        return outputs.round(4) * (np.nan if x.sum() * 1e9 % 1 < 0.05 else 1)

    with pytest.warns(UserWarning, match="failed"):
        result = dm.sample(build_line(distort), rng=1)
    assert_line_posterior(result, assert_mean)
    assert result.n_evaluations < 3500


def test_mirrored_modes_get_their_prior_weights(assert_mean):
    model = dm.SimulatorModel(
        lambda a, b: a**2 + b * TIMES,
        parameters={"a": stats.norm(0.5, 1), "b": stats.norm()},
        observed=OBSERVED,
        noise=dm.noise.Gaussian(sd=stats.loguniform(0.01, 1)),
    )
    result = dm.sample(model, rng=1)
    a = result.draws[..., 0]
    assert result.converged
    assert len(result.reports["emulation"]["errors"]) == 2
    assert_mean((a > 0) - 1 / (1 + np.exp(-np.abs(a))), 0.0)


def test_many_outputs_get_a_quadratic_likelihood(assert_mean):
    observed = 2 + np.random.default_rng(0).standard_normal(4000)
    model = dm.SimulatorModel(
        lambda level: np.full(4000, level),
        parameters={"level": dm.Real(-10, 10)},
        observed=observed,
        noise=dm.noise.Gaussian(sd=stats.loguniform(0.1, 10)),
    )
    result = dm.sample(model, rng=1)
    assert_mean(result.draws, [observed.mean(), observed.std(ddof=1)])
    assert result.reports["emulation"]["errors"][0] < 0.1


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (build_line(lambda x, y: y + 0.01 * np.sin(1e9 * x[0] * TIMES)), "stochastic or chaotic"),
        (build_line(k=dm.Integer(0, 1)), "integer"),
        (dm.Model(lambda x: -0.5 * x @ x, 2), "not a SimulatorModel"),
    ],
)
def test_plain_search_runs_where_emulation_cannot_pay(model, reason):
    search = dm.Emulation(starts=2, screened_starts=8)
    result = dm.sample(model, dm.emulated(search=search), 5, warmup=5, rng=1)
    assert reason in result.reports["emulation"]["fallback"]
    assert result.modes


@pytest.mark.slow
def test_run_resumes_bit_for_bit_from_training_and_sampling(tmp_path, assert_equal_results):
    calls = []

    def interrupt(x, outputs):
        calls.append(x)
        if len(calls) in (450, 700):
            raise KeyboardInterrupt
        return outputs

    options = {"until": 100, "warmup": 5, "rng": 1}
    expected = dm.sample(build_line(), **options)
    results = [
        dm.sample(build_line(interrupt), checkpoint=tmp_path / "run.db", **options)
        for _ in range(3)
    ]
    assert [result.stop_reason for result in results[:2]] == ["interrupted"] * 2
    assert_equal_results(results[2], expected)


@pytest.mark.parametrize("limit", [300, 800, 1100])
def test_budget_is_kept_in_search_and_training(limit):
    result = dm.sample(build_line(), until=dm.Converged() | dm.MaxEvaluations(limit), rng=1)
    assert not result.converged
    assert result.n_evaluations <= limit + 4


@pytest.mark.slow
def test_emulator_of_another_posterior_leaves_the_target_unchanged():
    model = dm.SimulatorModel(
        lambda x: np.array([x[0], x[1] + 0.3 * x[0] ** 2]),
        parameters={"x": dm.Real(shape=2, prior=stats.norm(0, 5))},
        observed=[0.0, 1.0],
        noise=dm.noise.Gaussian(sd=0.8),
    )
    move = dm.sample(model, until=5, warmup=1, rng=1).sampler.members[0]
    shape = attrs.evolve(move.shape, tries=4, ceiling=2.0)
    check_sampler(attrs.evolve(move, shape=shape), 2, donors="archive", generations=15)
