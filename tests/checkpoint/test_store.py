"""Checksums, recovery from damage, large entries and unusual paths."""

import contextlib
import itertools
import runpy
import sqlite3
from pathlib import Path, PureWindowsPath

import numpy as np
import pytest

import demetropolis as dm
from demetropolis.checkpoint import store, tables

pytestmark = pytest.mark.filterwarnings("ignore::demetropolis.ConvergenceWarning")

DATA = np.linspace(0, 1, 2000)
MODEL = dm.Model(
    lambda mu, data: (-0.5 * np.mean((data - mu) ** 2), {"square": mu**2}),
    parameters={"mu": dm.Real(), "data": DATA},
)
ARGUMENTS = {"model": MODEL, "sampler": dm.RandomWalk(1), "warmup": 0, "rng": 1}


@pytest.fixture
def path(tmp_path):
    """A checkpoint whose chunks end at rows 1, 10, 20 and 30."""
    for until in (10, 20, 30):
        dm.sample(**ARGUMENTS, until=until, checkpoint=tmp_path / "run.db")
    return tmp_path / "run.db"


def execute_script(path, script):
    with contextlib.closing(sqlite3.connect(path)) as connection:
        connection.executescript(script)


def zero_entry(path, table, condition):
    execute_script(path, f"UPDATE {table} SET data = zeroblob(length(data)) WHERE {condition}")


def catch_load_error(path, message):
    """Also checks that a resumed run gets the same message, and leaves the file unchanged."""
    before = path.read_bytes()
    with pytest.raises(dm.CheckpointError, match=message):
        dm.sample(**ARGUMENTS, until=40, checkpoint=path)
    assert path.read_bytes() == before
    with pytest.raises(dm.CheckpointError, match=message) as caught:
        dm.load(path)
    return caught.value


def test_damaged_chunk_is_omitted_from_the_recovered_draws(path):
    expected = dm.load(path)
    zero_entry(path, "draws", "stop = 10")
    result = catch_load_error(path, "21 of its 30 draws per chain can still be read").result
    for name in ("mu", "square"):
        np.testing.assert_array_equal(result[name], np.delete(expected[name], np.s_[1:10], 1))
    assert not result.converged
    assert "damaged" in str(result.summary())


@pytest.mark.parametrize("name", ["state", "fixed"])
def test_draws_are_recovered_without_other_entries(path, name):
    expected = dm.load(path)
    zero_entry(path, "run", f"name = '{name}'")
    error = catch_load_error(path, f"'{name}' of table run has a wrong checksum.*30 of its 30")
    np.testing.assert_array_equal(error.result.draws, expected.draws)


def test_damaged_layout_leaves_no_result(path):
    execute_script(path, "UPDATE run SET value = replace(value, 'mu', 'nu') WHERE name = 'layout'")
    assert catch_load_error(path, "No draws can be read").result is None


def test_entry_of_an_earlier_commit_is_detected(path):
    execute_script(path, "CREATE TABLE old AS SELECT * FROM run WHERE name = 'state'")
    dm.sample(**ARGUMENTS, until=35, checkpoint=path)
    execute_script(path, "REPLACE INTO run SELECT * FROM old")
    catch_load_error(path, "from another commit")


def test_run_with_a_damaged_journal_resumes_from_the_recovered_result(tmp_path):
    path, calls = tmp_path / "run.db", itertools.count()

    class InterruptedWalk(dm.RandomWalk):
        def phases(self, *arguments):
            transition = yield from super().phases(*arguments)
            if next(calls) == 20:
                raise KeyboardInterrupt
            return transition

    arguments = ARGUMENTS | {"sampler": InterruptedWalk(1), "until": 40}
    assert dm.sample(**arguments, checkpoint=path).state.journal
    execute_script(path, "DELETE FROM journal")
    with pytest.raises(dm.CheckpointError, match="pass that result as initial=") as caught:
        dm.load(path)
    resumed = dm.sample(**arguments, initial=caught.value.result)
    np.testing.assert_array_equal(resumed.draws, dm.sample(**arguments).draws)


@pytest.mark.parametrize("part", ["free list", "column type", "schema syntax"])
def test_file_with_damaged_structure_is_loaded_but_not_extended(path, part):
    expected, data = dm.load(path), bytearray(path.read_bytes())
    if part == "free list":
        data[32:40] = (2).to_bytes(4) + (1).to_bytes(4)  # declares a table's root page to be free
    else:
        data[data.index(b"(position INT") + (10 if part == "column type" else 0)] ^= 1
    path.write_bytes(data)
    with pytest.raises(dm.CheckpointError, match="state can still be read"):
        dm.sample(**ARGUMENTS, until=40, checkpoint=path)
    assert path.read_bytes() == data
    np.testing.assert_array_equal(dm.load(path).draws, expected.draws)


def test_truncated_file_gives_its_first_draws(path, monkeypatch):
    monkeypatch.setattr(store, "_CHUNK_BYTES", 10_000)
    expected = dm.sample(**ARGUMENTS, until=1500, checkpoint=path)
    log_bytes = len(expected.evaluations) * (24 + 8 * expected.draws.shape[2])  # after the draws
    path.write_bytes(path.read_bytes()[: -30_000 - log_bytes])
    draws = catch_load_error(path, "of its 1,500 draws per chain").result.draws
    assert draws.shape[1] > 500
    np.testing.assert_array_equal(draws[:, :500], expected.draws[:, :500])


def test_header_that_claims_format_1_does_not_bypass_the_checksums(path):
    execute_script(path, "PRAGMA user_version = 1")
    catch_load_error(path, "is damaged")


def test_random_corruptions_give_original_data_or_checkpoint_error(tmp_path):
    benchmark = runpy.run_path(Path(__file__).parents[2] / "benchmarks" / "corruption.py")
    counts = benchmark["run_corruptions"](28, tmp_path)
    assert counts["failures"] == 0
    assert counts.total() == 2 * 28


def test_entry_larger_than_the_blob_limit_is_split(tmp_path, monkeypatch):
    connect, limit = sqlite3.connect, DATA.nbytes * 3 // 4

    def connect_with_limit(*arguments, **options):
        connection = connect(*arguments, **options)
        connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, limit)
        return connection

    monkeypatch.setattr(sqlite3, "connect", connect_with_limit)
    monkeypatch.setattr(tables, "_MAX_PART_BYTES", limit // 10)
    result = dm.sample(**ARGUMENTS, until=200, checkpoint=tmp_path / "run.db")
    loaded = dm.load(tmp_path / "run.db")
    np.testing.assert_array_equal(loaded.layout.fixed["data"], DATA)
    np.testing.assert_array_equal(loaded.draws, result.draws)


def test_unc_path_reaches_sqlite_as_a_plain_path(monkeypatch):
    calls, path = [], PureWindowsPath(r"\\server\share\run.db")
    monkeypatch.setattr(
        sqlite3, "connect", lambda name, *_, **options: calls.append((name, options))
    )
    tables.open_database(path, 0)
    ((name, options),) = calls
    assert name == path
    assert not options.get("uri")
