"""The default sampler on a budget: it keeps the modes that it found, or says that it has not."""

import attrs
import numpy as np
import pytest

import demetropolis as dm

pytestmark = pytest.mark.filterwarnings("ignore::demetropolis.ConvergenceWarning")

TWO = dm.Model(
    lambda x: np.logaddexp(-0.5 * np.sum((x + 8) ** 2), -0.5 * np.sum((x - 8) ** 2)),
    dimension=6,
)


def draw_uniform_starts(rng, n):
    return rng.uniform(-12, 12, (n, 6))


def limit_evaluations(budget):
    return dm.Converged() | dm.MaxEvaluations(budget)


def test_search_that_the_budget_interrupts_keeps_its_modes_and_prevents_convergence(assert_mean):
    result = dm.sample(TWO, until=limit_evaluations(5000), initial=draw_uniform_starts, rng=1)
    assert not result.converged
    assert "before the search for modes was complete" in result.diagnosis
    assert len(result.modes) == 2
    assert_mean(result.draws[..., 0] > 0, 0.5)


def test_larger_budget_finishes_the_search(assert_mean):
    short = dm.sample(TWO, until=limit_evaluations(800), initial=draw_uniform_starts, rng=1)
    result = dm.sample(TWO, initial=short)
    assert not short.converged
    assert result.converged
    assert (
        result.state.stage_states.stages[1].tuning.search.n_starts >= dm.Scout().multimodal_starts
    )
    assert_mean(result.draws[..., 0] > 0, 0.5)


def test_late_mode_is_sampled_though_its_search_used_up_the_warmup_budget(assert_mean):
    sampling = []

    def draw_starts(rng, n):
        return rng.normal(8 if sampling else -8, 1, (n, 6))

    result = dm.sample(
        TWO, until=limit_evaluations(6000), initial=draw_starts, rng=1, callback=sampling.append
    )
    assert not result.converged
    assert "search for modes" in result.diagnosis
    assert_mean(result.draws[..., 0] > 0, 0.5)


@attrs.frozen
class ObjectingStage(dm.WarmupStage):
    """Objects to the draws from `since` evaluations on, until a generation of warm-up."""

    since: int

    def start(self, population, warmup):
        return population, "satisfied"

    def update(self, memory, population, warmup):
        return population, "repaired" if memory == "objecting" else memory

    def review(self, memory, population, warmup):
        due = warmup.generation * len(population.state) >= self.since
        return "objecting" if memory == "satisfied" and due else memory

    def ready(self, memory):
        return memory != "objecting"

    def objection(self, memory):
        return "something is missing" if memory == "objecting" else None


def sample_with_objection(model, since, budget, **options):
    ensemble = dm.Ensemble(dm.DifferentialEvolution(), stages=[ObjectingStage(since)], n_chains=4)
    return dm.sample(model, ensemble, dm.ESS(1e6) | dm.MaxEvaluations(budget), rng=1, **options)


def test_objection_reopens_warm_up_past_half_of_the_budget(gaussian):
    result = sample_with_objection(gaussian(1), 1400, 2000)
    assert result.n_warmup == 351
    assert "objection" not in result.reports


def test_objection_that_comes_too_late_denies_convergence_until_it_is_met(gaussian, tmp_path):
    model = gaussian(1)
    with pytest.warns(dm.ConvergenceWarning, match="something is missing"):
        result = sample_with_objection(model, 19_000, 20_000, checkpoint=tmp_path / "run.db")
    assert attrs.evolve(result, reports={}).thin(1).converged  # the draws themselves look fine
    views = result, result.thin(1), dm.load(tmp_path / "run.db")
    for view in (*views, dm.combine([result, dm.sample(model, until=4999, rng=2)])):
        assert not view.converged
        assert "something is missing" in view.diagnosis
    assert dm.sample(model, initial=result).converged
