import numpy as np
import pytest

import demetropolis as dm

pytestmark = pytest.mark.filterwarnings("ignore::demetropolis.ConvergenceWarning")

DE = dm.DifferentialEvolution()


def build_annealed_ensemble(*args, **options):
    return dm.Ensemble(DE, stages=[dm.Annealing(*args, **options)])


@pytest.mark.parametrize(
    ("ensemble", "expected"),
    [
        (build_annealed_ensemble([8, 4, 3]), [4, 3, 1, 1, 1, 1]),
        (
            build_annealed_ensemble(lambda fraction: 9 - 8 * fraction, generations=4),
            [7, 5, 3, 1, 1, 1],
        ),
        (build_annealed_ensemble(hottest=27), [9, 3, 1, 1, 1, 1]),
    ],
)
def test_temperature_follows_the_schedule(gaussian, ensemble, expected):
    runs = dm.steps(gaussian(2), ensemble, 1, warmup=6, rng=1)
    next_temperatures = [1 / run.state.populations[0].beta for run in runs if run.warming_up]
    assert next_temperatures == pytest.approx(expected)


@pytest.mark.parametrize("warmup", [None, 400, 4, lambda run: True, dm.MaxEvaluations(200)])
def test_no_hot_point_stays_in_the_archive(gaussian, warmup):
    hot, heated = set(), True
    for run in dm.steps(gaussian(3), build_annealed_ensemble(), 1, warmup=warmup, rng=1):
        cold = run.state.populations[0]
        if heated and run.warming_up:
            hot |= {point.tobytes() for point in cold.state.x}
        heated = cold.beta < 1
    assert cold.beta == 1
    assert len(cold.archive.points) >= 30
    assert not hot & {point.tobytes() for point in cold.archive.points}


def test_chains_leave_a_local_optimum(assert_mean):
    def log_density(x):
        return np.logaddexp(-0.5 * (x**2).sum(1), -60 - 0.5 * ((x - 20) ** 2).sum(1))

    model = dm.Model(log_density, 2, vectorized=True)
    starts = np.random.default_rng(0).normal(20, 1, (4, 2))
    result = dm.sample(model, build_annealed_ensemble(), 1000, initial=starts, rng=1)
    assert_mean(result.draws**2, 1)
    assert result.reports["annealing"] == {"hottest": 100, "generations": 400, "cooled": True}


def test_diverging_chains_are_reset(assert_mean):
    # A Student t with 5 degrees of freedom has no finite integral above a temperature of 6.
    model = dm.Model(lambda x: -3 * np.log1p(x[:, 0] ** 2 / 5), 1, vectorized=True)
    result = dm.sample(
        model, build_annealed_ensemble(generations=1500), 1000, rng=1, keep_warmup=True
    )
    assert np.abs(result.warmup.draws).max() < 1e7
    assert_mean(np.abs(result.draws) < 0.72669, 0.5)


@pytest.mark.parametrize("archive", [dm.Archive(), None])
def test_ladder_is_annealed_as_a_whole(gaussian, assert_mean, archive):
    ensemble = dm.Ensemble(DE, archive, dm.Tempering([1, 4]), [dm.Annealing(hottest=10)])
    runs = dm.steps(gaussian(2), ensemble, 500, warmup=300, rng=1)
    betas = np.array([[rung.beta for rung in run.state.populations] for run in runs])
    assert betas[:, 0] / betas[:, 1] == pytest.approx(4, rel=0.02)
    assert betas[-1].tolist() == [1, 0.25]
    assert_mean(runs.result().draws ** 2, 1)


def test_schedule_must_fit_into_the_warmup(gaussian):
    with pytest.raises(ValueError, match="hot for 50 generations, and warmup=20"):
        dm.sample(gaussian(2), build_annealed_ensemble(generations=50), 1, warmup=20)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"schedule": 100}, TypeError, "hottest="),
        ({"schedule": [0.1, 1]}, ValueError, "not their inverses"),
        ({"schedule": []}, ValueError, "got none"),
        ({"schedule": lambda fraction: fraction}, ValueError, "at least 1"),
        ({"schedule": [2], "hottest": 3}, ValueError, "omit hottest"),
        ({"schedule": [2], "generations": 3}, ValueError, "omit generations"),
        ({"hottest": 0.5}, ValueError, "hottest"),
    ],
)
def test_invalid_settings_are_refused(gaussian, options, error, message):
    with pytest.raises(error, match=message):
        dm.sample(gaussian(2), build_annealed_ensemble(**options), 1)
