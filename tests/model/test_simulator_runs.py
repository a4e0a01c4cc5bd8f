"""Runs of a `SimulatorModel`: posteriors, reuse of outputs, resuming, and export."""

import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from arviz_stats.base import array_stats
from scipy import stats

import demetropolis as dm
from demetropolis.evaluation import evaluator
from demetropolis.noise import Gaussian, Laplace, NoiseModel, Poisson
from demetropolis.output import observations

TIMES = np.linspace(0.2, 2, 10)
DATES = pd.date_range("2021-01-01", periods=10, name="date")
OBSERVED = 2 * TIMES + np.random.default_rng(0).normal(0, 0.5, 10)
OBSERVED[[3, 4]] = np.nan
IS_OBSERVED = ~np.isnan(OBSERVED)
NOISE = Gaussian(dm.Real(0.1, 3))
LOO_TOLERANCE = 4 * 0.067  # the standard deviation of the estimate from 1,000 exact draws
BLOCKS = [dm.Block(dm.RandomWalk(), name) for name in ("slope", "noise_sd")]


class Simulator:
    """A line with a random offset of standard deviation `sd`, which records its inputs."""

    def __init__(self, sd=0.0, interrupt_at=None):
        self.slopes, self.sd, self.interrupt_at = [], sd, interrupt_at
        self.rng = np.random.default_rng(1)

    def __call__(self, slope):
        if len(self.slopes) == self.interrupt_at:
            self.interrupt_at = None
            raise KeyboardInterrupt
        self.slopes.append(slope)
        offset = self.sd * self.rng.normal()
        return slope * TIMES + offset, {"last": slope * TIMES[-1] + offset}


def build_model(simulate=None, observed=OBSERVED, noise=NOISE, slope=dm.Real(-5, 5)):  # noqa: B008
    return dm.SimulatorModel(
        simulate or Simulator(), parameters={"slope": slope}, observed=observed, noise=noise
    )


def run_blocks(model, until=40, **options):
    sampler = dm.Ensemble(dm.Scheme(BLOCKS, in_turn=True))
    defaults = {"n_chains": 4, "warmup": 20, "rng": 1, "progress": False}
    return dm.sample(model, sampler=sampler, until=until, **defaults | options)


def compute_exact_means(simulator_sd):
    """Return the posterior means of slope and noise_sd by quadrature."""
    slopes, sds = np.linspace(-1, 5, 301), np.linspace(0.1, 3, 146)
    residuals = (OBSERVED - slopes[:, None] * TIMES)[:, IS_OBSERVED]
    covariances = [sd**2 * np.eye(IS_OBSERVED.sum()) + simulator_sd**2 for sd in sds]
    weights = np.array([stats.multivariate_normal(cov=c).pdf(residuals) for c in covariances])
    return weights.sum(0) @ slopes / weights.sum(), weights.sum(1) @ sds / weights.sum()


pytestmark = pytest.mark.filterwarnings("ignore::demetropolis.ConvergenceWarning")


@pytest.mark.slow
@pytest.mark.parametrize("simulator_sd", [0.0, 0.4])
def test_noise_block_needs_no_calls_and_is_exact(simulator_sd):
    simulator = Simulator(simulator_sd)
    result = run_blocks(build_model(simulator), until=500, warmup=100, n_chains=8)
    assert result.n_evaluations == len(simulator.slopes) == len(set(simulator.slopes))
    for name, expected in zip(result.layout.names, compute_exact_means(simulator_sd), strict=True):
        mcse = dm.diagnostics.mcse(result[name])
        assert abs(result[name].mean() - expected) < 4 * mcse
    # The draws keep the outputs and derived quantities that their chains accepted.
    offsets = result["last"] - result["slope"] * TIMES[-1]
    simulated = result["slope"][..., None] * TIMES + offsets[..., None]
    terms = stats.norm.logpdf(OBSERVED, simulated, result["noise_sd"][..., None])[..., IS_OBSERVED]
    np.testing.assert_allclose(result.log_density, terms.sum(-1) - np.log(10 * 2.9))
    np.testing.assert_allclose(result.to_xarray()["log_likelihood"]["observed"], terms)


def test_reuse_leaves_draws_as_those_of_plain_model():
    model = build_model()
    plain = dm.Model(model.function, parameters=model.parameters)
    result, expected = run_blocks(model), run_blocks(plain)
    np.testing.assert_array_equal(result.draws, expected.draws)
    np.testing.assert_array_equal(result["last"], expected["last"])
    assert result.n_evaluations < 0.6 * expected.n_evaluations


def test_subspace_move_of_noise_alone_needs_no_call():
    options = {"sampler": dm.Subspace(), "warmup": 20, "until": 50, "rng": 1, "progress": False}
    result = dm.sample(build_model(), keep_warmup=True, **options)
    points, visited = result.evaluations.points, [*result.warmup.flat(), *result.flat()]
    repeats = np.delete(points, np.unique(points[:, 0], return_index=True)[1], axis=0)
    # Equal donors give a step of zero, and a chain's own point is simulated again.
    assert set(map(tuple, repeats)) <= set(map(tuple, visited))


def test_integer_inputs_are_always_simulated():
    simulator = Simulator(0.4)
    model = build_model(simulator, slope=dm.Integer(1, 3))
    plain = dm.Model(build_model(Simulator(0.4)).function, parameters=model.parameters)
    np.testing.assert_array_equal(run_blocks(model).draws, run_blocks(plain).draws)


@pytest.mark.slow
@pytest.mark.parametrize("sampler", [None, dm.Scheme(BLOCKS)], ids=["default", "blocks"])
def test_workers_and_timeout_leave_draws_and_outputs_unchanged(sampler):
    options = {"sampler": sampler, "until": 40, "rng": 1, "progress": False}
    expected = dm.sample(build_model(lambda slope: slope * TIMES), **options)
    result = dm.sample(build_model(lambda slope: slope * TIMES), workers=2, timeout=60, **options)
    np.testing.assert_array_equal(result.draws, expected.draws)
    assert result.n_evaluations == expected.n_evaluations
    outputs = result.evaluations.read_outputs()
    np.testing.assert_array_equal(outputs, result.evaluations.points[:, :1] * TIMES[IS_OBSERVED])


@pytest.mark.parametrize("interrupt_at", [30, 101, 202])
def test_interrupted_run_resumes_exactly_with_no_repeated_call(interrupt_at, tmp_path):
    expected, path = run_blocks(build_model()), tmp_path / "run.db"
    interrupted = run_blocks(build_model(Simulator(interrupt_at=interrupt_at)), checkpoint=path)
    assert interrupted.stop_cause == "interrupted"
    result = run_blocks(build_model(), checkpoint=path)
    np.testing.assert_array_equal(result.draws, expected.draws)
    np.testing.assert_array_equal(result["last"], expected["last"])
    assert result.n_evaluations == expected.n_evaluations
    logs = result.evaluations, dm.load(path).evaluations
    for log in logs:
        np.testing.assert_array_equal(log.read_outputs(), expected.evaluations.read_outputs())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"observed": OBSERVED + 1e-6 * TIMES}, "observations of the series 'observed'"),
        ({"observed": np.where(TIMES > 1.9, np.nan, OBSERVED)}, "observations of the series"),
        ({"noise": Laplace(dm.Real(0.1, 3))}, "was Gaussian and is now Laplace"),
        ({"noise": Gaussian(dm.Real(0.1, 3), relative_sd=1e-7)}, "relative_sd has changed"),
    ],
)
def test_changed_observations_or_noise_refuse_to_resume(changes, message, tmp_path):
    path = tmp_path / "run.db"
    result = run_blocks(build_model(), until=5, checkpoint=path)
    with pytest.raises(dm.CheckpointError, match=message):
        run_blocks(build_model(**changes), checkpoint=path)
    with pytest.raises(ValueError, match=message):
        dm.sample(build_model(**changes), initial=result, progress=False)
    with pytest.raises(ValueError, match=message):
        dm.combine([result, run_blocks(build_model(**changes), until=5, rng=2)])


def test_memory_is_bounded_with_many_outputs(tmp_path):
    grid = np.linspace(0, 1, 100_000)
    model = build_model(lambda slope: slope * grid, observed=2 * grid + np.sin(1e5 * grid))
    tracemalloc.start()
    result = run_blocks(model, until=30, checkpoint=tmp_path / "run.db")
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 50e6 < result.n_evaluations * grid.nbytes / 2


class ProbingStage(dm.WarmupStage):
    """Evaluates one large batch, and reports the outputs that the log then has."""

    def start(self, population, warmup):
        warmup.target(warmup.rng.normal(size=(50, 2)))
        return population, warmup.target.evaluations[-50:].read_outputs()

    def update(self, memory, population, warmup):
        return population, memory

    def report(self, memory):
        return {"outputs": memory}


def test_large_batch_is_logged_in_parts_that_stage_reads_after_resuming(tmp_path, monkeypatch):
    def run_stage(simulator, **options):
        sampler = dm.Ensemble(dm.RandomWalk(), stages=[ProbingStage()])
        options |= {"n_chains": 4, "warmup": 3, "until": 3, "rng": 1, "progress": False}
        return dm.sample(build_model(simulator), sampler=sampler, **options)

    expected, path = run_stage(Simulator()), tmp_path / "run.db"
    monkeypatch.setattr(evaluator, "_MAX_OUTPUT_VALUES_PER_REQUEST", 0)
    monkeypatch.setattr(evaluator, "_MIN_REQUEST_SIZE", 8)
    interrupted = run_stage(Simulator(interrupt_at=40), checkpoint=path)
    is_logged = [
        e.first_record < interrupted.state.totals.n_records for e in interrupted.state.journal
    ]
    assert any(is_logged)
    assert is_logged == [entry.outcome.outputs is None for entry in interrupted.state.journal]
    result = run_stage(Simulator(), checkpoint=path)
    assert result.reports["outputs"].shape == (50, 8)
    np.testing.assert_array_equal(result.reports["outputs"], expected.reports["outputs"])
    np.testing.assert_array_equal(result["last"], expected["last"])
    assert result.n_evaluations == expected.n_evaluations


def test_export_is_equal_after_loading_and_pickling_and_calls_nothing(tmp_path):
    simulator, path = Simulator(), tmp_path / "run.db"
    noise = Gaussian(dm.Real(0.1, 3), autocorrelation=0.5)
    model = build_model(simulator, pd.Series(OBSERVED, DATES, name="flow"), noise)
    result = run_blocks(model, checkpoint=path)
    tree = result.to_xarray()
    assert len(simulator.slopes) == result.n_evaluations
    assert tree["observed_data"]["flow"].to_series().to_dict() == model.observed.dropna().to_dict()
    assert tree["posterior_predictive"]["flow"].dims == ("chain", "draw", "date")
    totals = tree["log_likelihood"]["flow"].sum("date")
    np.testing.assert_allclose(totals, result.log_density + np.log(10 * 2.9))
    for copy in (dm.load(path), pickle.loads(pickle.dumps(result))):
        assert copy.to_xarray().equals(tree)
    thinned = result.thin(4).to_xarray()["log_likelihood"]["flow"]
    np.testing.assert_array_equal(thinned, tree["log_likelihood"]["flow"][:, 3::4])
    combined = dm.combine([run_blocks(model, rng=2), result]).to_xarray()
    np.testing.assert_array_equal(combined["log_likelihood"]["flow"][4:].sum("date"), totals)


def test_export_labels_several_series_and_tables(tmp_path):
    table = pd.DataFrame({"a": OBSERVED, "b": 2 * TIMES}, DATES).rename_axis(columns="site")
    model = build_model(
        lambda slope: {"level": np.outer(TIMES, [slope, slope]), "count": [slope**2] * 3},
        observed={"level": table, "count": [4, np.nan, 5]},
        noise={"level": Gaussian(0.5), "count": Poisson()},
    )
    result = dm.sample(model, sampler=dm.RandomWalk(), warmup=20, until=20, rng=1, progress=False)
    tree = result.to_xarray(dims={"count": "year"}, coords={"year": [2001, 2002, 2003]})
    observed, terms = tree["observed_data"], tree["log_likelihood"]
    assert observed["count"].to_series().to_dict() == {2001: 4, 2003: 5}
    labels = zip(observed["level_date"].values, observed["level_site"].values, strict=True)
    assert [table.loc[label] for label in labels] == observed["level"].values.tolist()
    expected = stats.poisson.logpmf([4, 5], result["slope"][..., None] ** 2)
    np.testing.assert_allclose(terms["count"], expected)
    pytest.importorskip("h5netcdf")
    tree.to_netcdf(tmp_path / "run.nc", engine="h5netcdf")


@pytest.fixture(scope="module")
def conjugate_result():
    model = build_model(noise=Gaussian(0.5), slope=stats.norm(0, 3))
    return dm.sample(model, rng=1, progress=False)


def test_replicated_observations_follow_exact_predictive_distribution(conjugate_result):
    times, values = TIMES[IS_OBSERVED], OBSERVED[IS_OBSERVED]
    variance = 1 / (times @ times / 0.25 + 1 / 9)
    replicated = conjugate_result.to_xarray()["posterior_predictive"]["observed"]
    mean = variance * (times @ values) / 0.25 * times
    scores = (replicated.values - mean) / np.sqrt(0.25 + variance * times**2)
    np.testing.assert_allclose(scores.mean((0, 1)), 0, atol=0.13)
    np.testing.assert_allclose(scores.std((0, 1)), 1, atol=0.1)


def compute_exact_loo(sd):
    times, values = TIMES[IS_OBSERVED], OBSERVED[IS_OBSERVED]
    variances = 1 / ((times @ times - times**2) / sd**2 + 1 / 9)
    means = variances * (times @ values - times * values) / sd**2
    return stats.norm.logpdf(values, means * times, np.sqrt(sd**2 + variances * times**2)).sum()


def test_pointwise_terms_give_exact_leave_one_out_score(conjugate_result):
    terms = conjugate_result.to_xarray()["log_likelihood"]["observed"].values
    elpd = array_stats.loo(terms, chain_axis=0, draw_axis=1)[0].sum()
    assert elpd == pytest.approx(compute_exact_loo(0.5), abs=LOO_TOLERANCE)


@pytest.mark.slow
def test_arviz_loo_and_compare_need_no_arguments(conjugate_result):
    arviz = pytest.importorskip("arviz")
    wide = dm.sample(build_model(noise=Gaussian(2), slope=stats.norm(0, 3)), rng=1, progress=False)
    table = arviz.compare({"wide": wide.to_arviz(), "right": conjugate_result.to_arviz()})
    assert list(table.index) == ["right", "wide"]
    scores = table["elpd_loo" if "elpd_loo" in table else "elpd"]
    np.testing.assert_allclose(
        scores, [compute_exact_loo(0.5), compute_exact_loo(2)], atol=LOO_TOLERANCE
    )


def test_export_of_loaded_run_uses_only_a_class_that_reproduces_it(tmp_path):
    class Cauchy(NoiseModel):
        def compute_log_likelihood(self, simulated, observed, sd):
            return stats.cauchy.logpdf(observed, simulated, sd)

    path = tmp_path / "run.db"
    result = run_blocks(build_model(noise=Cauchy(sd=dm.Real(0.1, 3))), until=5, checkpoint=path)
    tree = dm.load(path).to_xarray()
    assert "log_likelihood" in tree
    assert "posterior_predictive" not in tree
    assert tree.equals(result.to_xarray())
    Cauchy.compute_log_likelihood = lambda self, simulated, observed, sd: -simulated
    with pytest.warns(UserWarning, match="does not reproduce"):
        assert "log_likelihood" not in dm.load(path).to_xarray()
    Cauchy.__qualname__ = "Renamed"
    with pytest.warns(UserWarning, match="Cauchy is not defined"):
        assert "observed_data" in dm.load(path).to_xarray()


def test_export_that_is_too_large_advises_thinning(conjugate_result, monkeypatch):
    monkeypatch.setattr(observations, "MAX_GROUP_BYTES", conjugate_result.log_density.size * 22)
    with pytest.warns(UserWarning, match=r"result\.thin\(3\)"):
        assert "log_likelihood" not in conjugate_result.to_xarray()
    assert "log_likelihood" in conjugate_result.thin(3).to_xarray()
