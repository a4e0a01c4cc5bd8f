"""Tempering, stages, blocks and tries give the same draws however a run is spread or generation."""

import numpy as np
import pytest
from scipy import stats

import demetropolis as dm

pytestmark = pytest.mark.filterwarnings("ignore::demetropolis.ConvergenceWarning")


def log_likelihood(a, b):
    trap = -40 - 0.5 * (a - 30) ** 2
    return np.logaddexp(-0.5 * a**2, trap) - (b - 1) ** 2, {"sum": a + b}


MODEL = dm.Model(log_likelihood, parameters={"a": dm.Real(), "b": stats.expon()})
STARTS = [[30, 1], [0, 0.5], [1, 2], [-1, 1.5]]
BLOCKS = [dm.Block(dm.MultipleTry(dm.Subspace(), 2), "a"), dm.Block(dm.RandomWalk(), "b")]
ENSEMBLES = {
    "tempering": dm.Ensemble(dm.Snooker(), tempering=dm.Tempering(rungs=3)),
    "annealing": dm.Ensemble(dm.Subspace(), stages=[dm.Annealing(generations=80)]),
    "checks": dm.Ensemble(dm.RandomWalk(1.0), stages=[dm.OutlierCheck(), dm.StuckCheck()]),
    "blocks and tries": dm.Ensemble(dm.Scheme(BLOCKS, in_turn=True)),
}
# Hot, collecting the archive, after a check and a respacing, and in the sample
INTERRUPT_GENERATIONS = (50, 90, 135, 175)


def run_sampler(name, **options):
    options = {"initial": STARTS, "rng": 1} | options
    return dm.sample(MODEL, ENSEMBLES[name], 20, warmup=165, **options)


@pytest.fixture(scope="module", params=ENSEMBLES)
def uninterrupted(request):
    return request.param, run_sampler(request.param)


def assert_equal_runs(result, expected):
    np.testing.assert_array_equal(result.draws, expected.draws)
    np.testing.assert_array_equal(result["sum"], expected["sum"])
    np.testing.assert_equal(dict(result.reports), dict(expected.reports))
    assert result.n_evaluations == expected.n_evaluations


def interrupt_at(generation):
    def interrupt_run(run):
        if run.state.generation == generation:
            raise KeyboardInterrupt

    return interrupt_run


def test_workers_leave_the_draws_unchanged(uninterrupted):
    name, expected = uninterrupted
    assert_equal_runs(run_sampler(name, workers=2), expected)


def test_resuming_from_a_result_gives_the_same_draws(uninterrupted):
    name, expected = uninterrupted
    options = {}
    for generation in INTERRUPT_GENERATIONS:
        options = {
            "initial": run_sampler(name, callback=interrupt_at(generation), **options),
            "rng": None,
        }
        assert options["initial"].state.generation == generation
    assert_equal_runs(run_sampler(name, **options), expected)


def test_resuming_from_a_checkpoint_gives_the_same_draws(uninterrupted, tmp_path):
    name, expected = uninterrupted
    path = tmp_path / "run.db"
    for generation in INTERRUPT_GENERATIONS:
        assert (
            run_sampler(name, checkpoint=path, callback=interrupt_at(generation)).state.generation
            == generation
        )
    views = []
    assert_equal_runs(run_sampler(name, checkpoint=path, callback=views.append), expected)
    assert len(views) == 185 - INTERRUPT_GENERATIONS[-1]
