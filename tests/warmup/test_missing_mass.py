"""Default runs on targets where chains can converge without part of the mass."""

import numpy as np
import pytest
from scipy import stats

import demetropolis as dm

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::demetropolis.ConvergenceWarning"),
]


def build_mixture(centers, sds):
    centers, sds = np.array(centers, float), np.array(sds, float)
    d = centers.shape[1]

    def compute_log_density(x):
        squares = ((x[:, None] - centers) ** 2).sum(2)
        return np.logaddexp.reduce(-0.5 * squares / sds**2 - d * np.log(sds), axis=1)

    return dm.Model(compute_log_density, bounds=[(-10, 10)] * d, vectorized=True)


def sample_to_convergence(model, sampler=None, **options):
    result = dm.sample(model, sampler, rng=1, **options)
    assert result.converged
    return result


def assert_evidence(model, result, n_modes):
    evidence, d = dm.log_evidence(model, result), model.dimension
    error = evidence.value - np.log(n_modes) - d / 2 * np.log(2 * np.pi)
    assert abs(error) < min(4 * evidence.standard_error, 0.2)


def test_second_mode_is_found_while_other_starts_agree(assert_mean):
    model = build_mixture([[-3] * 4, [4] * 4], [1, 0.25])
    result = sample_to_convergence(model)
    assert_mean(result.draws[..., 0] > 2, 0.5)
    assert_evidence(model, result, 2)


@pytest.mark.parametrize("until", [None, 3000])
def test_spike_and_slab_are_both_sampled(until, assert_mean):
    model = build_mixture(np.ones((2, 4)), [1, 0.005])
    result = sample_to_convergence(model, until=until)
    assert_mean((result.draws - 1) ** 2, 0.5)
    assert_evidence(model, result, 2)


def test_every_one_of_thirty_modes_is_sampled(assert_mean):
    centers = np.stack(np.meshgrid(np.arange(6), np.arange(5)), -1).reshape(-1, 2) * 3.0 - 7
    model = build_mixture(centers, [0.1] * 30)
    result = sample_to_convergence(model)
    nearest = np.linalg.norm(result.draws[:, :, None] - centers, axis=-1).argmin(-1)
    assert_mean(nearest[..., None] == np.arange(30), 1 / 30)
    assert len(result.modes) == 30
    assert_evidence(model, result, 30)


def test_long_curved_ridge_is_sampled_to_its_ends(assert_mean):
    def compute_log_density(x):
        residual = x[:, 1] + 0.1 * x[:, 0] ** 2 - 5
        return -0.5 * ((x[:, 0] / 60) ** 2 + residual**2 + (x[:, 2:] ** 2).sum(1))

    result = sample_to_convergence(dm.Model(compute_log_density, 12, vectorized=True))
    assert_mean(np.abs(result.draws[..., 0]) > 60, 2 * stats.norm.cdf(-1))


def test_mirrored_binary_vector_has_both_modes(assert_mean):
    model = dm.Model(
        lambda bits: -10.0 * np.minimum(bits.sum(1), 6 - bits.sum(1)),
        parameters={"bits": dm.Integer(0, 1, shape=6)},
        vectorized=True,
    )
    result = sample_to_convergence(model)
    assert_mean(result.draws, 0.5)
    assert len(result.modes) == 2


@pytest.mark.parametrize("sentinel", [-1e10, -1e300])
def test_sentinel_acts_as_minus_infinity(sentinel, assert_mean):
    def compute_log_density(x):
        is_inside = np.abs(x - 0.2).max(1) < 0.025
        return np.where(is_inside, -0.5 * (((x - 0.2) / 0.005) ** 2).sum(1), sentinel)

    model = dm.Model(compute_log_density, bounds=[(0, 1)] * 2, vectorized=True)
    result = sample_to_convergence(model)
    assert_mean(result.draws, 0.2)
    assert len(result.modes) == 1


@pytest.mark.parametrize("budget", [3000, 100_000])
def test_sentinel_at_every_start_is_not_converged(budget):
    model = dm.Model(lambda x: np.full(len(x), -1e10), bounds=[(0, 1)], vectorized=True)
    sampler = dm.auto(search=dm.Scout(screened_starts=100))
    result = dm.sample(model, sampler, dm.ESS(100) | dm.MaxEvaluations(budget), rng=1)
    assert not result.converged
    assert ("-1e+10" if budget > 5000 else "budget") in result.diagnosis


@pytest.mark.parametrize("budget", [1900, 2100, 2300])
def test_search_that_the_budget_interrupted_is_completed_on_resume(budget):
    model = dm.Model(lambda x: -0.5 * (x**2).sum(1), 2, vectorized=True)
    first = dm.sample(model, until=dm.Converged() | dm.MaxEvaluations(budget), rng=1)
    assert not first.converged
    assert dm.sample(model, initial=first).converged


def test_rounded_outputs_and_scattered_failures_give_one_mode(assert_mean):
    def compute_log_density(x):
        if x.sum() * 1e11 % 1000 < 40:
            return np.nan
        return -0.5 * np.sum(((np.round(x, 4) - 3) / 0.1) ** 2)

    with pytest.warns(dm.ModelWarning):
        result = sample_to_convergence(dm.Model(compute_log_density, bounds=[(0, 10)] * 4))
    assert len(result.modes) == 1
    assert_mean(((result.draws - 3) / 0.1) ** 2, 1)


def test_best_evaluation_on_another_mode_reopens_warmup(assert_mean):
    class EvaluateOnce(dm.WarmupStage):
        def start(self, population, warmup):
            warmup.target(np.full((1, 3), 500.0))
            return population, None

    def compute_log_density(x):
        return np.logaddexp(-0.5 * x @ x, 10 - 0.5 * np.sum((x - 500) ** 2))

    sampler = dm.Ensemble(dm.auto().sampler, stages=[EvaluateOnce(), dm.Scout(), dm.Rounds()])
    result = sample_to_convergence(dm.Model(compute_log_density, 3), sampler)
    assert_mean(result.draws, 500)


def test_preset_samples_both_of_two_modes(assert_mean):
    result = sample_to_convergence(build_mixture([[-4] * 2, [4] * 2], [0.5] * 2), dm.demc_zs())
    assert_mean(result.draws[..., 0] > 0, 0.5)


def test_kernel_that_cannot_reach_a_known_mode_is_not_converged():
    model = build_mixture([[-4] * 2, [4] * 2], [0.5] * 2)
    sampler = dm.Ensemble(dm.RandomWalk(0.1), stages=[dm.Scout(multimodal_starts=20)], n_chains=1)
    result = dm.sample(model, sampler, 6000, warmup=10, rng=1)
    assert not result.converged
    assert "in the mode at" in result.diagnosis
    with pytest.raises(ValueError, match="in the mode at"):
        dm.log_evidence(model, result)


def test_evidence_refuses_a_short_sample_that_lacks_a_spike():
    model = build_mixture(np.full((2, 4), -2), [1, 1e-4])  # too narrow for a chain to enter
    result = dm.sample(model, dm.demc_zs(), 800, rng=1)
    with pytest.raises(ValueError, match="the draws lack"):
        dm.log_evidence(model, result)


def test_funnel_lists_one_mode():
    def compute_log_density(x):
        return -(x[:, 0] ** 2) / 18 - 0.5 * (x[:, 1:] ** 2).sum(1) * np.exp(-x[:, 0]) - 2 * x[:, 0]

    with np.errstate(all="ignore"):
        assert (
            len(sample_to_convergence(dm.Model(compute_log_density, 5, vectorized=True)).modes) == 1
        )


@pytest.mark.parametrize(
    ("log_density", "names"),
    [
        (lambda x: -0.5 * x[0] ** 2, "in x[1],"),
        (lambda x: x[0] - x[1] ** 2, "in x[0],"),
        (lambda x: -0.5 * (x[0] - x[1]) ** 2, "in x[0], x[1],"),
    ],
)
def test_improper_posterior_ends_early_and_names_the_parameter(log_density, names):
    until = dm.Converged() | dm.MaxEvaluations(200_000)
    result = dm.sample(dm.Model(log_density, 2), until=until, rng=1)
    assert not result.converged
    assert result.stop_cause == "improper_posterior"
    assert names in result.diagnosis
    assert result.n_evaluations < 20_000


def test_proper_posterior_far_wider_than_its_starts_converges(assert_mean):
    result = sample_to_convergence(dm.Model(lambda x: -0.5 * (x[0] ** 2 + (x[1] / 1e25) ** 2), 2))
    assert_mean((result.draws / [1, 1e25]) ** 2, 1)
