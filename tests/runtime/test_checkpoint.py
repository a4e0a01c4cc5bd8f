"""Resuming from a file, and refusing to."""

import contextlib
import itertools
import sqlite3
import sys
import warnings

import attrs
import numpy as np
import pytest

import demetropolis as dm
from demetropolis.checkpoint import store, writer


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a run?#.db"


@pytest.fixture
def _commit_always(monkeypatch):
    monkeypatch.setattr(writer, "MIN_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(writer, "INTERVAL_PER_COMMIT_DURATION", 0)


def execute_statement(path, statement):
    with contextlib.closing(sqlite3.connect(path)) as file, file:
        return file.execute(statement).fetchall()


SAMPLERS = {
    "auto": dm.auto,
    "demc": dm.demc,
    "dream": dm.dream,
    "dream_zs": dm.dream_zs,
    "mt_dream_zs": dm.mt_dream_zs,
    "adaptive": dm.AdaptiveMetropolis,
    "block": lambda: dm.Scheme([dm.Block(dm.RandomWalk(), [name]) for name in ("mu", "sigma")]),
    "tempering": lambda: attrs.evolve(dm.demc_zs(search=None), tempering=dm.Tempering()),
    "annealing": lambda: attrs.evolve(dm.demc_zs(), stages=[dm.Annealing()]),
}


@pytest.mark.parametrize("name", SAMPLERS)
def test_every_sampler_resumes_bit_for_bit(build_named_model, assert_equal_results, path, name):
    def build_arguments():
        return {
            "model": build_named_model(),
            "sampler": SAMPLERS[name](),
            "warmup": 60,
            "rng": 1,
            "thin": 2,
        }

    expected = dm.sample(**build_arguments(), until=20, keep_warmup=True)
    for n_generations in (1, 30, 40):
        with dm.steps(**build_arguments(), until=20, keep_warmup=True, checkpoint=path) as runs:
            list(itertools.islice(runs, n_generations))
    dm.sample(**build_arguments(), until=10, checkpoint=path)
    assert_equal_results(expected, dm.sample(**build_arguments(), until=20, checkpoint=path))
    assert_equal_results(expected, dm.load(path))
    assert repr(dm.load(path).reports) == repr(expected.reports)
    assert list(path.parent.iterdir()) == [path]


def test_default_run_resumes_after_interrupts_in_the_model(
    build_named_model, assert_equal_results, path
):
    calls = itertools.count(1)

    def on_call():
        if next(calls) in (3, 20, 60, 150, 400, 900):
            raise KeyboardInterrupt

    expected, result = dm.sample(build_named_model(), rng=1), None
    while result is None or result.stop_reason == "interrupted":
        with contextlib.suppress(KeyboardInterrupt):
            result = dm.sample(build_named_model(on_call), rng=1, checkpoint=path)
    assert_equal_results(result, expected)


def test_local_classes_resume_and_load(
    build_named_model, build_custom_ensemble, assert_equal_results, path
):
    until = dm.Converged() | dm.MaxIterations(8)
    expected = dm.sample(build_named_model(), build_custom_ensemble(), until, rng=1)
    for _ in range(7):
        runs = dm.steps(build_named_model(), build_custom_ensemble(), until, rng=1, checkpoint=path)
        list(itertools.islice(runs, 3))
        del runs  # which commits, and frees the file
    loaded = dm.load(path)
    assert loaded.reports["notes"].updates == 10
    assert_equal_results(
        dm.sample(build_named_model(), build_custom_ensemble(), until, initial=loaded), expected
    )
    assert_equal_results(
        dm.sample(build_named_model(), build_custom_ensemble(), until, checkpoint=path), expected
    )


@pytest.mark.parametrize("bits", ["MT19937", "Philox", "SFC64", "PCG64DXSM"])
def test_any_generator_resumes(build_named_model, assert_equal_results, path, bits):
    def run_sampler(until, **more):
        return dm.sample(
            build_named_model(),
            dm.demc_zs(search=None),
            until,
            warmup=3,
            rng=getattr(np.random, bits)(1),
            **more,
        )

    run_sampler(5, checkpoint=path)
    assert_equal_results(run_sampler(10, checkpoint=path), run_sampler(10))


def test_result_resumes_into_a_new_checkpoint(build_named_model, assert_equal_results, path):
    part = dm.sample(build_named_model(), dm.demc_zs(search=None), 5, warmup=5, rng=1)
    assert_equal_results(
        dm.sample(build_named_model(), until=9, initial=part, checkpoint=path), dm.load(path)
    )


def test_interrupted_initialization_is_journaled(build_named_model, assert_equal_results, path):
    calls = itertools.count(1)

    def on_call():
        if next(calls) == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        dm.sample(
            build_named_model(on_call), dm.demc_zs(search=None), 5, warmup=5, rng=1, checkpoint=path
        )
    assert dm.load(path).n_evaluations == 1
    assert dm.load(path).draws.shape == (3, 0, 2)
    resumed = dm.sample(build_named_model(), dm.demc_zs(search=None), 5, warmup=5, checkpoint=path)
    assert_equal_results(
        resumed, dm.sample(build_named_model(), dm.demc_zs(search=None), 5, warmup=5, rng=1)
    )


def test_immediate_model_error_leaves_no_file(path):
    with pytest.raises(dm.SamplingError):
        dm.sample(dm.Model(lambda x: 1 / 0, 2), checkpoint=path)
    assert not list(path.parent.iterdir())


@pytest.mark.usefixtures("_commit_always")
def test_commits_append(build_named_model, build_custom_ensemble, path, monkeypatch):
    sizes = {"draws": 0, "journal": 0}
    encode = store.encode_value

    def encode_and_count(value, name, *more):
        if name in sizes:
            sizes[name] += len(value) if name == "draws" else len(value.points)
        return encode(value, name, *more)

    monkeypatch.setattr(store, "encode_value", encode_and_count)
    monkeypatch.setattr("demetropolis.evaluation.backend.Dispatcher._target_chunk_seconds", 0)
    result = dm.sample(
        build_named_model(), build_custom_ensemble(), 10, warmup=5, rng=1, checkpoint=path
    )
    assert sizes == {"draws": 15, "journal": result.n_evaluations}
    assert execute_statement(path, "SELECT count(*) FROM journal") == [(0,)]


@pytest.mark.usefixtures("_commit_always")
def test_reader_sees_each_commit_and_does_not_block_the_run(build_named_model, path, monkeypatch):
    monkeypatch.setattr(writer, "_PERIODIC_TIMEOUT_SECONDS", 0)
    with dm.steps(
        build_named_model(), dm.demc_zs(search=None), 9, warmup=0, rng=1, checkpoint=path
    ) as runs:
        for run in itertools.islice(runs, 3):
            np.testing.assert_array_equal(dm.load(path).draws, run.draws)
        with contextlib.closing(sqlite3.connect(path)) as reader:
            reader.execute("BEGIN")
            reader.execute("SELECT * FROM draws").fetchall()
            list(itertools.islice(runs, 3))
        assert dm.load(path).draws.shape[1] == 3
        run = next(runs)
        np.testing.assert_array_equal(dm.load(path).draws, run.draws)


def test_rows_span_chunks_and_widen(assert_equal_results, path, monkeypatch):
    monkeypatch.setattr(store, "_CHUNK_BYTES", 200)
    calls = itertools.count()
    model = dm.Model(lambda x: (-x @ x, {"v": np.int8(1) if next(calls) < 30 else 0.5}), 2)
    dm.sample(model, dm.demc_zs(search=None), 4, warmup=0, rng=1, checkpoint=path)
    result = dm.sample(model, dm.demc_zs(search=None), 40, warmup=0, rng=1, checkpoint=path)
    assert set(result["v"].flat) == {1, 0.5}
    assert_equal_results(dm.load(path), result)


def build_model(function=lambda a, b, g: -(a**2) - b * g, **changes):
    return dm.Model(function, parameters={"a": dm.Real(), "b": dm.Real(0), "g": 2} | changes)


@pytest.mark.parametrize(
    ("change", "named_as"),
    [
        ({"model": dm.Model(lambda x: 0.0, 2)}, r"parameters was a, b and is now x\[2\]"),
        ({"model": build_model(a=dm.Real(shape=2))}, r"is now a\[2\], b"),
        ({"model": build_model(g=3)}, "fixed value g was 2 and is now 3"),
        ({"model": build_model(b=dm.Real(-1))}, "bounds"),
        ({"model": build_model(lambda a, b, g: -(a**2) - b * g + 0.01)}, "log density at a="),
        ({"model": build_model(lambda a, b, g: -np.inf)}, "is now -inf"),
        ({"model": build_model(lambda a, b, g: (-(a**2) - b * g, {"c": a}))}, "derived quantities"),
        ({"sampler": dm.RandomWalk(0.6)}, "scale was 0.5 and is now 0.6"),
        ({"sampler": dm.Snooker()}, "was RandomWalk and is now Snooker"),
        ({"n_chains": 5}, "n_chains was 4 and is now 5"),
        ({"thin": 2}, "thin was 1 and is now 2"),
        ({"warmup": 6}, "was 5 and is now 6"),
    ],
)
def test_different_run_is_refused_and_file_is_unchanged(path, change, named_as):
    arguments = {
        "model": build_model(),
        "sampler": dm.RandomWalk(0.5),
        "until": 5,
        "warmup": 5,
        "rng": 1,
    }
    dm.sample(**arguments, checkpoint=path)
    before = path.read_bytes()
    with pytest.raises(dm.CheckpointError, match=named_as) as caught:
        dm.sample(**arguments | change, checkpoint=path)
    assert caught.value.result is None
    assert path.read_bytes() == before


def test_changed_prior_is_refused(path):
    from scipy import stats

    dm.sample(
        build_model(a=stats.norm(0, 1)), dm.demc_zs(search=None), 5, warmup=5, checkpoint=path
    )
    with pytest.raises(dm.CheckpointError, match="priors"):
        dm.sample(
            build_model(a=stats.norm(0, 2)), dm.demc_zs(search=None), 5, warmup=5, checkpoint=path
        )


SEED_KINDS = {
    "integer": int,
    "list": lambda seed: [7, seed],
    "array": lambda seed: np.array([7, seed]),
    "spawned sequence": lambda seed: np.random.SeedSequence(7).spawn(3)[seed],
    "generator": np.random.default_rng,
    "jumped bit generator": lambda seed: np.random.MT19937(7).jumped(seed),
}


@pytest.mark.parametrize("kind", SEED_KINDS)
def test_different_seed_warns_and_same_seed_does_not(path, kind):
    def sample_with(rng):
        return dm.sample(
            build_model(), dm.demc_zs(search=None), 5, warmup=5, rng=rng, checkpoint=path
        )

    first = sample_with(SEED_KINDS[kind](1))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*another seed")
        sample_with(SEED_KINDS[kind](1))
        sample_with(None)
    with pytest.warns(UserWarning, match="another seed"):
        second = sample_with(SEED_KINDS[kind](2))
    np.testing.assert_array_equal(first.draws, second.draws)


def test_noisy_model_resumes_unless_changed(path):
    noise = np.random.default_rng(0)

    def run_sampler(until, offset=0):
        model = dm.Model(lambda x: -x @ x + noise.normal(offset, 1), 2)
        return dm.sample(model, dm.demc_zs(search=None), until, warmup=5, rng=1, checkpoint=path)

    for until in range(10, 200, 10):
        assert run_sampler(until).draws.shape[1] == until
    with pytest.raises(dm.CheckpointError, match="with noise of"):
        run_sampler(300, offset=100)


def test_model_that_mostly_returns_minus_infinity_resumes(path):
    noise = np.random.default_rng(0)
    model = dm.Model(lambda x: -x @ x if noise.random() < 0.1 else -np.inf, 2)
    for until in range(5, 50, 5):
        assert (
            dm.sample(model, dm.demc_zs(search=None), until, warmup=0, checkpoint=path).n_warmup
            == 0
        )


@pytest.mark.parametrize("kind", ["text", "database", "newer", "cut", "gap"])
def test_unusable_file_is_never_overwritten(path, kind):
    arguments = {
        "model": build_model(),
        "sampler": dm.demc_zs(search=None),
        "until": 500,
        "warmup": 0,
    }
    if kind == "text":
        path.write_text("my thesis\n" * 100)
    elif kind == "database":
        execute_statement(path, "CREATE TABLE run (name)")
    else:
        dm.sample(**arguments, checkpoint=path)
        if kind == "cut":
            path.write_bytes(path.read_bytes()[:9000])
        else:
            execute_statement(
                path, "PRAGMA user_version = 3" if kind == "newer" else "DELETE FROM draws"
            )
    before = path.read_bytes()
    message = "newer format 3" if kind == "newer" else "not a demetropolis checkpoint|is damaged"
    with pytest.raises(dm.CheckpointError, match=message):
        dm.sample(**arguments, checkpoint=path)
    with pytest.raises(dm.CheckpointError, match=message):
        dm.load(path)
    assert path.read_bytes() == before


def test_invalid_paths_are_refused_before_any_evaluation(tmp_path):
    model = dm.Model(lambda x: pytest.fail("nothing should be evaluated"), 1)
    with pytest.raises(dm.CheckpointError, match="directory exists"):
        dm.sample(model, checkpoint=tmp_path / "missing" / "run.db")
    with pytest.raises(dm.CheckpointError, match="is a directory"):
        dm.sample(model, checkpoint=tmp_path)
    with pytest.raises(FileNotFoundError):
        dm.load(tmp_path / "run.db")
    assert not list(tmp_path.iterdir())


def test_empty_file_is_used_as_a_new_checkpoint(path):
    path.touch()
    dm.sample(build_model(), dm.demc_zs(search=None), 5, warmup=0, checkpoint=path)
    assert dm.load(path).draws.shape == (3, 5, 2)


def test_unserializable_state_is_refused_before_any_evaluation(path):
    class Opaque(dm.AdaptiveState):
        def update(self, transition):
            return self

    class Learner(dm.RandomWalk):
        def initial_adaptive_state(self, x):
            return Opaque()

    model = dm.Model(lambda x: pytest.fail("nothing should be evaluated"), 1)
    with pytest.raises(dm.CheckpointError, match="Opaque, which cannot be stored"):
        dm.sample(model, Learner(), checkpoint=path)
    assert not path.exists()


@pytest.mark.usefixtures("_commit_always")
def test_second_writer_is_refused_even_without_shared_locks(path):
    arguments = {
        "model": build_model(),
        "sampler": dm.demc_zs(search=None),
        "warmup": 0,
        "checkpoint": path,
    }
    with dm.steps(**arguments, until=9) as first:
        next(first)
        with pytest.raises(dm.CheckpointError, match="another run is writing"):
            dm.sample(**arguments, until=5)
        store.get_sibling_path(path, "lock").unlink()
        second = dm.sample(**arguments, until=5)
        with pytest.raises(dm.CheckpointError, match="written by another run"):
            next(first)
    np.testing.assert_array_equal(dm.load(path).draws, second.draws)


def test_file_deleted_during_a_run_is_recreated(build_named_model, assert_equal_results, path):
    def delete_file(run):
        if run.iteration == 3:
            path.unlink()

    result = dm.sample(
        build_named_model(),
        dm.demc_zs(search=None),
        9,
        warmup=0,
        checkpoint=path,
        callback=delete_file,
    )
    assert_equal_results(dm.load(path), result)


@contextlib.contextmanager
def limit_file_size(n_bytes):
    """No file of this process may grow beyond `n_bytes`, as on a full disk."""
    import resource

    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (n_bytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.skipif(sys.platform == "win32", reason="needs setrlimit")
def test_full_disk_keeps_the_last_commit_and_returns_the_result(
    gaussian, assert_equal_results, path, monkeypatch
):
    arguments = {"model": gaussian(20), "sampler": dm.RandomWalk(0.5), "warmup": 0, "rng": 1}
    expected = dm.sample(**arguments, until=400)
    monkeypatch.setattr(writer, "MIN_INTERVAL_SECONDS", 1e9)
    with pytest.warns(UserWarning, match="only in memory"), limit_file_size(100_000):
        assert_equal_results(dm.sample(**arguments, until=400, checkpoint=path), expected)
    monkeypatch.setattr(writer, "MIN_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(writer, "INTERVAL_PER_COMMIT_DURATION", 0)
    with pytest.raises(dm.CheckpointError, match="last commit") as caught, limit_file_size(100_000):
        dm.sample(**arguments, until=400, checkpoint=path)
    np.testing.assert_array_equal(dm.load(path).draws, caught.value.result.draws[:, :-1])
    monkeypatch.undo()
    assert_equal_results(dm.sample(**arguments, until=400, checkpoint=path), expected)
