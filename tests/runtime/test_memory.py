"""Draws stay within memory."""

import re
import tracemalloc

import numpy as np
import pytest

import demetropolis as dm
from demetropolis.runtime import memory


@pytest.fixture
def _limit_memory_to_500_rows(monkeypatch):
    monkeypatch.setattr(
        memory, "get_memory_limit", lambda: 500 * 3 * 3 * 8 / memory._TRACE_FRACTION + 1
    )


def test_impossible_run_is_refused_before_any_evaluation():
    model = dm.Model(lambda x: pytest.fail("nothing should be evaluated"), 999)
    with pytest.raises(ValueError, match=r"would take 24,000,000\.0 GB.*thin="):
        dm.steps(model, dm.demc_zs(search=None), 10**12)


@pytest.mark.usefixtures("_limit_memory_to_500_rows")
@pytest.mark.parametrize("keep_warmup", [False, True])
def test_suggested_thinning_fits_in_memory(gaussian, keep_warmup):
    arguments = {"warmup": 400, "keep_warmup": keep_warmup}
    with pytest.raises(ValueError, match="would take") as caught:
        dm.sample(gaussian(2), dm.demc_zs(search=None), 1000, **arguments)
    thin, until = map(int, re.search(r"thin=(\d+) with until=(\d+)", str(caught.value)).groups())
    assert (
        dm.sample(gaussian(2), dm.demc_zs(search=None), until, thin=thin, **arguments).draws.shape[
            1
        ]
        == until
    )


@pytest.mark.usefixtures("_limit_memory_to_500_rows")
def test_derived_quantities_count_towards_limit():
    model = dm.Model(lambda x: (-x @ x, {"field": np.zeros(100)}), 2)
    with pytest.raises(ValueError, match="would take"):
        dm.sample(model, dm.demc_zs(search=None), 100, warmup=0)


@pytest.mark.usefixtures("_limit_memory_to_500_rows")
def test_open_ended_run_stops_at_limit_and_resumes(gaussian, assert_equal_results, monkeypatch):
    model, until = gaussian(2), lambda run: run.iteration >= 600
    with pytest.warns(dm.ConvergenceWarning, match="would not fit in memory"):
        part = dm.sample(model, dm.demc_zs(search=None), until, warmup=300, rng=1)
    assert part.draws.shape[1] == 500
    monkeypatch.undo()
    expected = dm.sample(model, dm.demc_zs(search=None), until, warmup=300, rng=1)
    assert_equal_results(dm.sample(model, until=until, initial=part), expected)


@pytest.mark.parametrize(
    ("membership", "limit_file"),
    [
        ("0::/job/step", "job/memory.max"),
        ("0::/job/step", "job/memory.high"),
        ("5:cpu:/other\n4:memory:/job/step", "memory/job/memory.limit_in_bytes"),
    ],
)
def test_limit_of_ancestor_cgroup_is_respected(tmp_path, monkeypatch, membership, limit_file):
    contents = {"membership": membership, "job/step/memory.max": "max", limit_file: "123456"}
    for name, text in contents.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(memory, "_CGROUP_MEMBERSHIP_FILE", tmp_path / "membership")
    monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path)
    assert memory.get_memory_limit() == 123456


def build_curve_model(curve_size):
    def compute_log_density(x):
        return -0.5 * x @ x, {"curve": np.full(curve_size, x[0]), "sign": int(x[0] > 0)}

    return dm.Model(compute_log_density, 2)


def test_peak_memory_stays_near_draws_after_long_warmup():
    dm.sample(build_curve_model(2), dm.demc_zs(search=None), 50, warmup=500)  # lazy imports
    tracemalloc.start()
    try:
        result = dm.sample(build_curve_model(20_000), dm.demc_zs(search=None), 50, warmup=500)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    np.testing.assert_array_equal(result["curve"][..., -1], result.draws[..., 0])
    assert peak_bytes < 1.5 * result["curve"].nbytes


@pytest.mark.usefixtures("_limit_memory_to_500_rows")
def test_derived_quantities_do_not_limit_length_of_warmup():
    result = dm.sample(build_curve_model(20), dm.demc_zs(search=None), 50, warmup=400)
    assert (result.n_warmup, result["curve"].shape) == (400, (3, 50, 20))


@pytest.mark.parametrize("keep_warmup", [False, True])
def test_warmup_without_derived_values_resumes(tmp_path, keep_warmup):
    path, arguments = tmp_path / "run.db", (build_curve_model(3), dm.demc_zs(search=None), 20)
    expected = dm.sample(*arguments, warmup=30, rng=1, keep_warmup=True)
    with dm.steps(*arguments, warmup=30, rng=1, checkpoint=path) as generations:
        next(run for run in generations if run.iteration == 10)
    assert dm.load(path)["curve"].shape == (3, 0, 3)
    resumed = dm.sample(*arguments, warmup=30, checkpoint=path, keep_warmup=keep_warmup)
    for result in (resumed, dm.load(path)):
        np.testing.assert_equal(dict(result.derived), dict(expected.derived))
        if keep_warmup:
            np.testing.assert_array_equal(result.warmup.draws, expected.warmup.draws)
            assert np.isnan(result.warmup["sign"][:, :10]).all()
            np.testing.assert_equal(result.warmup["sign"][:, 10:], expected.warmup["sign"][:, 10:])
