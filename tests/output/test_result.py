import pickle
from types import SimpleNamespace

import attrs
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import stats

import demetropolis as dm

pytestmark = pytest.mark.filterwarnings("ignore::demetropolis.ConvergenceWarning")


def log_likelihood(mu, beta, k, g):
    return -0.5 * (k - 3) ** 2, {"curve": mu * np.arange(4)}


MODEL = dm.Model(
    log_likelihood,
    parameters={"mu": stats.norm(), "beta": dm.Real(0, 1, shape=2), "k": dm.Integer(1, 5), "g": 9},
)


@pytest.fixture(scope="module")
def result():
    return dm.sample(MODEL, dm.demc_zs(search=None), rng=1, keep_warmup=True)


def test_quantities_are_indexed_by_name(result):
    assert result.names == ("mu", "beta", "k", "curve")
    assert all(name in result for name in (*result.names, "g"))
    assert "nu" not in result
    with pytest.raises(KeyError, match="mu, beta, k, curve"):
        result["nu"]
    for name in (*result.names, "g"):
        assert not result[name].flags.writeable


def test_flat_puts_one_chain_after_another(result):
    assert_array_equal(result.flat(), np.concatenate(result.draws))
    for name in result.names:
        assert_array_equal(result.flat(name), np.concatenate(result[name]))


def test_best_includes_the_priors_and_is_in_natural_units(result):
    best = result.best
    assert best.log_density >= max(result.log_density.max(), result.warmup.log_density.max())
    assert best.log_density == pytest.approx(stats.norm.logpdf(best["mu"]) - np.log(5))
    assert best["k"] == 3
    assert_array_equal(best.point, [best["mu"], *best["beta"], 3])


def test_mode_can_be_the_best_point(result):
    mode = SimpleNamespace(point=np.array([0, 0.5, 0.5, 3]), log_density=1.0)
    found = attrs.evolve(result, reports={"modes": [mode]})
    assert result.modes == ()
    assert found.modes == (mode,)
    assert_array_equal(found.best.point, mode.point)


def test_default_sampler_reports_modes_in_natural_units():
    def log_density(x):
        return np.logaddexp(*(-0.5 * ((x[0] - centre) / 5) ** 2 for centre in (200, 700)))

    found = dm.sample(dm.Model(log_density, bounds=[(0, 1000)]), rng=1)
    assert sorted(mode.point[0] for mode in found.modes) == pytest.approx([200, 700], abs=1)
    for point in (*found.modes, found.best):
        assert point.log_density == pytest.approx(log_density(point.point), abs=1e-9)
    assert "2 modes were found" in str(found.summary())


def test_drop_and_thin_keep_everything_aligned(result):
    cut = result.drop(10).thin(3)
    assert_array_equal(cut.draws, result.draws[:, 12::3])
    assert_array_equal(cut.log_density, result.log_density[:, 12::3])
    assert_array_equal(cut["curve"], result["curve"][:, 12::3])
    assert cut.n_evaluations == result.n_evaluations


def test_thinning_afterwards_keeps_the_draws_that_thin_would():
    unthinned = dm.sample(MODEL, dm.demc_zs(search=None), 60, warmup=10, rng=1)
    thinned = dm.sample(MODEL, dm.demc_zs(search=None), 15, warmup=10, thin=4, rng=1)
    assert_array_equal(unthinned.thin(4).draws, thinned.draws)


def test_cut_result_is_reassessed(result):
    assert result.converged
    short = result.drop(result.draws.shape[1] - 200)
    assert not short.converged
    assert "ESS" in short.diagnosis

    model = dm.Model(lambda x: -0.5 * x[:, 0] ** 2, 1, vectorized=True)
    far = 2000 + np.arange(4.0)[:, None]
    nonstationary = dm.sample(model, dm.RandomWalk(2.4), 8000, warmup=0, initial=far, rng=1)
    assert not nonstationary.converged
    assert nonstationary.drop(4000).converged


def test_cut_result_cannot_resume(result):
    with pytest.raises(ValueError, match=r"cannot resume.*result.draws\[:, -1\]"):
        dm.sample(MODEL, initial=result.thin(2))


@pytest.mark.parametrize(
    ("method", "value", "message"),
    [("drop", -1, "at least 0"), ("drop", 0.5, "integer"), ("drop", 1e9, "only"), ("thin", 0, "1")],
)
def test_invalid_drop_and_thin_are_refused(result, method, value, message):
    with pytest.raises(ValueError, match=message):
        getattr(result, method)(value)


def test_result_without_draws_is_usable():
    empty = dm.sample(MODEL, dm.demc_zs(search=None), 0, warmup=5, rng=1)
    assert empty.flat().shape == empty.flat("curve").shape == (0, 4)
    assert empty.drop(0).best.log_density >= empty.state.log_density.max()
    assert not empty.thin(2).converged
    with pytest.raises(ValueError, match="no draws"):
        _ = attrs.evolve(empty.drop(0), best_evaluations=()).best


def test_result_survives_pickling(result):
    assert str(pickle.loads(pickle.dumps(result)).summary()) == str(result.summary())


def test_cut_runs_are_still_judged_against_each_other():
    both = dm.combine(
        [dm.sample(MODEL, dm.demc_zs(search=None), 150, warmup=50, rng=seed) for seed in (1, 2)]
    )
    assert "nested R-hat" in both.diagnosis
    assert both.drop(0).diagnosis == both.diagnosis
