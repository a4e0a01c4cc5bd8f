"""The evaluation log: its contents, its storage, and the memory of a run."""

import contextlib
import gc
import itertools
import pickle
import sqlite3
import time
import tracemalloc

import numpy as np
import pytest
from scipy import stats

import demetropolis as dm
from demetropolis.evaluation import evaluator, log_store
from demetropolis.evaluation.backend import Dispatcher
from demetropolis.evaluation.log_store import LogStore
from demetropolis.evaluation.log_view import select_records
from demetropolis.model import BatchResult

pytestmark = pytest.mark.filterwarnings("ignore::demetropolis.ModelWarning")

SHORT_RUN = {"sampler": dm.DifferentialEvolution(), "until": 30, "warmup": 10}


@pytest.fixture
def small_chunks(monkeypatch):
    """Makes short runs use many chunks, and the temporary file."""
    monkeypatch.setattr(log_store, "CHUNK_BYTES", 4000)
    monkeypatch.setattr(log_store, "MAX_MEMORY_BYTES", 2000)


def build_model(points=None, interrupted_call=None, has_derived=False):
    calls = itertools.count(1)

    def log_likelihood(a, b):
        if next(calls) == interrupted_call:
            raise KeyboardInterrupt
        if points is not None:
            points.append((a, b))
        if a > 1.5:
            raise ValueError(f"step size {a} is too large")
        value = np.nan if a < -1.5 else -0.5 * a**2 - b
        return (value, {"sum": a + b}) if has_derived else value

    parameters = {"a": stats.norm(0, 2), "b": dm.Real(0, 4)}
    return dm.Model(log_likelihood, parameters=parameters, reject=ValueError)


def assert_equal_logs(actual, expected):
    for name in ("points", "log_density", "log_likelihood", "status", "cause"):
        np.testing.assert_array_equal(getattr(actual, name), getattr(expected, name), name)


def test_log_has_every_call_with_its_value_and_cause(small_chunks):
    points = []
    model = build_model(points)
    result = dm.sample(model, **SHORT_RUN, rng=1)
    log, (a, b) = result.evaluations, np.transpose(points)
    assert len(log) == result.n_evaluations
    np.testing.assert_array_equal(log.points, points)
    np.testing.assert_allclose(log.log_likelihood, np.where(abs(a) > 1.5, -np.inf, -(a**2) / 2 - b))
    np.testing.assert_allclose(log.log_density, log.log_likelihood + model.log_prior(log.points))
    np.testing.assert_array_equal(log.status, np.where(abs(a) > 1.5, "failed", "ok"))
    assert set(log.cause[a < -1.5]) == {"NaN"}
    assert list(log.cause[a > 1.5]) == [
        f"ValueError: step size {x} is too large" for x in a[a > 1.5]
    ]
    np.testing.assert_array_equal(log[7:-30][3:].points, log.points[10:-30])
    counts = {group.cause[:3]: group.n_failures for group in result.failures.groups}
    assert counts == {"NaN": np.sum(a < -1.5), "Val": np.sum(a > 1.5)}


def test_durations_belong_to_their_points():
    def log_density(x):
        time.sleep(0.003 if x[0] > 1 else 0)
        return -0.5 * x @ x

    log = dm.sample(dm.Model(log_density, 1), **SHORT_RUN, rng=1).evaluations
    is_slow = log.points[:, 0] > 1
    assert np.median(log.seconds[~is_slow]) < 0.0029 < log.seconds[is_slow].min()


def test_dataframe_keeps_a_parameter_named_like_a_column():
    pytest.importorskip("pandas")
    model = dm.Model(lambda seconds: -seconds, parameters={"seconds": dm.Real(0, 1)})
    log = dm.sample(model, **SHORT_RUN, rng=1).evaluations
    table = log.to_dataframe()
    np.testing.assert_array_equal(table["seconds"], log.points[:, 0])
    np.testing.assert_array_equal(table["evaluation_seconds"], log.seconds)
    assert list(table["status"].unique()) == ["ok"]


@pytest.mark.parametrize("has_derived", [False, True])
def test_interrupted_run_logs_each_point_once(has_derived, tmp_path, small_chunks, monkeypatch):
    monkeypatch.setattr(Dispatcher, "_target_chunk_seconds", 0)  # as for a slow model
    monkeypatch.setattr("demetropolis.resume.check_model", lambda *arguments: None)
    options = {"until": dm.MaxEvaluations(700), "rng": 1}
    expected = dm.sample(build_model(has_derived=has_derived), **options)
    path, points = tmp_path / "run.db", []
    for interrupted_call in (3, 41, 2, 97, 150, 203):
        with contextlib.suppress(KeyboardInterrupt):
            dm.sample(
                build_model(points, interrupted_call, has_derived), **options, checkpoint=path
            )
        loaded = dm.load(path)
        assert loaded.n_evaluations == len(points)
        assert_equal_logs(loaded.evaluations, expected.evaluations[: len(points)])
        assert loaded.failures.count == np.sum(loaded.evaluations.status != "ok")
    result = dm.sample(build_model(points, None, has_derived), **options, checkpoint=path)
    np.testing.assert_array_equal(points, expected.evaluations.points)
    np.testing.assert_array_equal(result.draws, expected.draws)
    assert_equal_logs(dm.load(path).evaluations, expected.evaluations)
    path.unlink()
    assert_equal_logs(result.evaluations, expected.evaluations)


def test_log_survives_pickling_extension_and_combination(small_chunks):
    model = build_model()
    first = dm.sample(model, **SHORT_RUN, rng=1)
    uninterrupted = dm.sample(model, **SHORT_RUN | {"until": 50}, rng=1)
    for previous in (first, first, pickle.loads(pickle.dumps(first))):
        assert_equal_logs(
            dm.sample(model, until=50, initial=previous).evaluations, uninterrupted.evaluations
        )
        assert_equal_logs(previous.evaluations[:], uninterrupted.evaluations[: first.n_evaluations])
    second = dm.sample(model, **SHORT_RUN, rng=2)
    combined = pickle.loads(pickle.dumps(dm.combine([first, second]).thin(2)))
    assert_equal_logs(combined.evaluations[: first.n_evaluations], first.evaluations)
    assert_equal_logs(combined.evaluations[first.n_evaluations :], second.evaluations)
    n_grouped = sum(group.n_failures for group in combined.failures.groups)
    assert n_grouped == combined.failures.count == np.sum(combined.evaluations.status != "ok")


def test_stage_and_rule_see_the_same_records_after_resuming():
    class ReadingStage(dm.WarmupStage):
        def start(self, population, warmup):
            sums = []
            for _ in range(4):
                warmup.target(warmup.draw_starts(warmup.rng, 10))
                sums.append(float(warmup.target.evaluations.points.sum()))
            return population, tuple(sums)

        def report(self, state):
            return {"sums": state}

    def has_enough_records(run):
        assert len(run.evaluations) == run.n_evaluations
        return run.n_evaluations > 200

    sampler = dm.Ensemble(dm.DifferentialEvolution(), stages=[ReadingStage()])
    options = {"until": has_enough_records, "warmup": 5, "n_chains": 8, "rng": 1}
    expected = dm.sample(build_model(), sampler, **options)
    n_initial = expected.evaluations.points.sum(1).cumsum().round(6).tolist()
    interrupted_call = n_initial.index(round(expected.reports["sums"][2], 6)) + 5
    interrupted = dm.sample(build_model(None, interrupted_call), sampler, **options)
    assert "sums" not in interrupted.reports
    assert dm.sample(build_model(), **options, initial=interrupted).reports == expected.reports


def test_diverging_replay_keeps_the_unused_records(monkeypatch):
    monkeypatch.setattr(Dispatcher, "_target_chunk_seconds", 0)
    shifts = [0.0]

    class ShiftingStage(dm.WarmupStage):
        def start(self, population, warmup):
            for index in range(6):
                warmup.target(warmup.draw_starts(warmup.rng, 20) + shifts[0] * (index > 0))
            return population, 0

    sampler = dm.Ensemble(dm.DifferentialEvolution(), stages=[ShiftingStage()])
    interrupted = dm.sample(build_model(None, 95), sampler, 5, warmup=5, rng=1)
    shifts[0] = 1e-9
    result = dm.sample(build_model(), until=5, initial=interrupted)
    assert_equal_logs(result.evaluations[:94], interrupted.evaluations)
    assert len(result.evaluations) == result.n_evaluations
    assert result.failures.count == np.sum(result.evaluations.status != "ok")


def test_damaged_log_raises_when_read_and_the_run_still_resumes(tmp_path, small_chunks):
    path, model = tmp_path / "run.db", build_model()
    dm.sample(model, **SHORT_RUN, rng=1, checkpoint=path)
    with contextlib.closing(sqlite3.connect(path)) as connection, connection:
        query = "UPDATE evaluations SET data = zeroblob(length(data)) WHERE rowid = 3"
        connection.execute(query)
    loaded = dm.load(path)
    with pytest.raises(dm.CheckpointError, match="evaluation log"):
        _ = loaded.evaluations.points
    with pytest.raises(dm.CheckpointError, match="initial="):
        dm.sample(model, **SHORT_RUN, checkpoint=path)
    with pytest.warns(UserWarning, match="left out"):
        result = dm.sample(model, until=50, initial=loaded, checkpoint=tmp_path / "other.db")
    uninterrupted = dm.sample(model, **SHORT_RUN | {"until": 50}, rng=1)
    np.testing.assert_array_equal(result.draws, uninterrupted.draws)
    assert_equal_logs(
        dm.load(tmp_path / "other.db").evaluations[-200:], uninterrupted.evaluations[-200:]
    )


def test_loaded_log_refuses_a_replaced_file(tmp_path):
    path = tmp_path / "run.db"
    dm.sample(build_model(), **SHORT_RUN, rng=1, checkpoint=path)
    loaded = dm.load(path)
    path.unlink()
    dm.sample(build_model(), **SHORT_RUN, rng=2, checkpoint=path)
    with pytest.raises(dm.CheckpointError, match="replaced"):
        _ = loaded.evaluations.points


def test_outputs_are_stored_and_read_by_index(tmp_path, small_chunks):
    class ModelWithOutputs(dm.Model):
        def call(self, x):
            return super().call(x)._replace(outputs=x[:, :1] * np.arange(50))

    path, model = tmp_path / "run.db", ModelWithOutputs(lambda x: -x @ x, 2)
    result = dm.sample(model, **SHORT_RUN, rng=1, checkpoint=path)
    expected, indices = result.evaluations.points[:, :1] * np.arange(50), [90, 3, 4, -1, 3]
    for log in (result.evaluations, dm.load(path).evaluations):
        np.testing.assert_array_equal(log.read_outputs(), expected)
        np.testing.assert_array_equal(log.read_outputs(indices), expected[indices])


def test_full_temporary_directory_loses_no_record(small_chunks, monkeypatch):
    def raise_disk_full(**options):
        raise OSError("No space left on device")

    monkeypatch.setattr(log_store.tempfile, "TemporaryFile", raise_disk_full)
    with pytest.warns(UserWarning, match="TMPDIR"):
        result = dm.sample(build_model(), **SHORT_RUN, rng=1)
    assert len(result.evaluations.points) == result.n_evaluations


def test_unused_speculative_evaluations_are_counted_apart(tmp_path):
    path = tmp_path / "run.db"
    for until, expected in ((30, 7), (40, 14)):
        with dm.steps(build_model(), **SHORT_RUN | {"until": until}, checkpoint=path) as runs:
            runs._session._dispatcher.n_unused_evaluations = 7
            list(runs)
        result = dm.load(path)
        assert result.n_speculative_evaluations == expected
        assert len(result.evaluations) == result.n_evaluations
    assert "14 speculative evaluations" in repr(result.summary())


def measure_peak_bytes(function):
    gc.collect()
    tracemalloc.start()
    try:
        return function(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_store_memory_is_bounded():
    def fill_store():
        store = LogStore()
        for index in range(80):
            outcome = BatchResult(np.zeros(1), {}, (), 1, (), np.full((1, 100_000), index, float))
            store.append_batch(np.zeros((1, 2)), outcome, None)
        return select_records(dm.Model(sum, 2).layout, store, 80).read_outputs([70, 1])

    outputs, peak_bytes = measure_peak_bytes(fill_store)
    assert outputs[:, -1].tolist() == [70, 1]
    assert peak_bytes < 2.5 * log_store.MAX_MEMORY_BYTES  # the outputs have 64 MB


@pytest.mark.parametrize("vectorized", [False, True])
def test_search_keeps_no_derived_values(vectorized, monkeypatch):
    size = 10_000
    monkeypatch.setattr(evaluator, "_MAX_DERIVED_VALUES_PER_CHUNK", 4 * size)

    def log_density(x):
        return -0.5 * (x**2).sum(-1), {"curve": x[..., :1] * np.ones(size)}

    model = dm.Model(log_density, 12, vectorized=vectorized)
    plain_model = dm.Model(lambda x: log_density(x)[0], 12, vectorized=vectorized)
    for _ in range(2):  # the first run includes lazy imports
        with dm.steps(plain_model, rng=1) as runs:
            _, baseline_bytes = measure_peak_bytes(lambda: next(runs))
    with dm.steps(model, rng=1) as runs:
        run, peak_bytes = measure_peak_bytes(lambda: next(runs))
        with pytest.raises(KeyError, match="derived"):
            runs.result().best["curve"]
    assert run.n_evaluations > 1000
    assert peak_bytes - baseline_bytes < 400 * 8 * size


def test_long_step_keeps_no_points(monkeypatch):
    monkeypatch.setattr(log_store, "MAX_MEMORY_BYTES", 0)
    dimension, n_batches, batch_size = 50, 100, 400

    class LongStage(dm.WarmupStage):
        def start(self, population, warmup):
            def evaluate_batches():
                for _ in range(n_batches):
                    warmup.target(warmup.rng.standard_normal((batch_size, dimension)))

            return population, measure_peak_bytes(evaluate_batches)[1]

    model = dm.Model(lambda x: -0.5 * (x**2).sum(1), dimension, vectorized=True)
    with dm.steps(model, dm.Ensemble(dm.Snooker(), stages=[LongStage()]), rng=1) as runs:
        (peak_bytes,) = next(runs).state.stage_states.stages
    assert peak_bytes < 8 * dimension * n_batches * batch_size / 3
