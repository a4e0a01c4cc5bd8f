"""Checkpoints of the first release open with every stored field, and can be extended."""

import contextlib
import json
import re
import runpy
import shutil
import sqlite3
from pathlib import Path

import numpy as np
import pytest

import demetropolis as dm
from demetropolis.checkpoint import migrate, store
from demetropolis.checkpoint.codec import decode_value, encode_value
from demetropolis.checkpoint.registry import UnresolvedRecord, iterate_record_classes
from demetropolis.core.serialization import get_field_names
from demetropolis.warmup.mode_search import ScoutState

pytestmark = pytest.mark.filterwarnings("ignore::demetropolis.ConvergenceWarning")

DEFINITIONS = runpy.run_path(Path(__file__).with_name("write_format_1.py"))
FIXTURE_DIRECTORY, RUNS = DEFINITIONS["FIXTURE_DIRECTORY"], DEFINITIONS["RUNS"]
N_FORMAT_1_CLASSES = 37

# The stored fields that a `convert_fields` changes or drops. Each needs a test of its own.
CONVERTED_FIELDS = {
    "Phase.schedules",
    "Phase.settings",
    "Round.errand",
    "Round.home",
    "Round.n_errands",
    "Round.verdict",
}


@pytest.fixture(params=RUNS)
def name(request):
    return request.param


def copy_fixture(name, directory):
    return shutil.copy(FIXTURE_DIRECTORY / f"{name}.db", directory)


def read_expected_values(name):
    return json.loads((FIXTURE_DIRECTORY / f"{name}.json").read_text())


def execute_query(path, query):
    with contextlib.closing(sqlite3.connect(path)) as connection:
        return connection.execute(query).fetchall()


def read_entries(path):
    tables = ("run", "draws", "journal")
    return execute_query(path, " UNION ALL ".join(f"SELECT value, data FROM {t}" for t in tables))


def assert_fields_arrived(stored, migrated, path):
    """Compares a value that has placeholders for all records with its migrated form."""
    if isinstance(migrated, ScoutState):
        migrated = migrated.search
    if isinstance(stored, UnresolvedRecord):
        migration = migrate.get_migration(stored.class_name)
        assert type(migrated).__name__ == (migration.new_name or stored.class_name), path
        for field, value in stored.fields.items():
            if f"{stored.class_name}.{field}" not in CONVERTED_FIELDS:
                new_value = getattr(migrated, migration.renamed_fields.get(field, field))
                assert_fields_arrived(value, new_value, f"{path}.{field}")
    elif isinstance(stored, dict):
        assert_fields_arrived(list(stored.items()), list(migrated.items()), path)
    elif isinstance(stored, tuple | list):
        for index, pair in enumerate(zip(stored, migrated, strict=True)):
            assert_fields_arrived(*pair, f"{path}[{index}]")
    else:
        assert encode_value(migrated, path) == encode_value(stored, path), path


def test_fixtures_cover_every_format_1_class(tmp_path):
    texts = [text for name in RUNS for text, _ in read_entries(copy_fixture(name, tmp_path))]
    assert len(set(re.findall(r'"class":"(\w+)"', "".join(texts)))) == N_FORMAT_1_CLASSES


def test_load_returns_the_released_values(name, tmp_path):
    result, expected = dm.load(copy_fixture(name, tmp_path)), read_expected_values(name)
    assert {key: result[key].tolist() for key in result.names} == expected["quantities"]
    assert result.log_density.tolist() == expected["log_density"]
    assert (None if result.warmup is None else result.warmup.draws.tolist()) == expected["warmup"]
    assert result.n_evaluations == expected["n_evaluations"]
    assert result.acceptance_rate == pytest.approx(expected["acceptance_rate"], nan_ok=True)
    assert UnresolvedRecord not in iterate_record_classes(result.state)


def test_every_stored_field_arrives_and_survives_reencoding(name, tmp_path):
    for text, data in read_entries(copy_fixture(name, tmp_path)):
        migrated = migrate.decode_format_1(text, data)
        stored = decode_value(
            text, data, build_record=lambda name, fields: UnresolvedRecord("", name, fields)
        )
        assert_fields_arrived(stored, migrated, name)
        encoded = encode_value(migrated, name)
        assert encode_value(decode_value(*encoded), name) == encoded


def test_window_status_is_translated(tmp_path):
    result = dm.load(copy_fixture("auto", tmp_path))
    assert result.state.stage_states.stages[1].status == "unchecked"  # stored as "untried"


def test_stored_settings_name_existing_classes_and_fields(name, tmp_path):
    """A path that no longer exists would silently not be compared."""
    settings = dm.load(copy_fixture(name, tmp_path)).state.phase.settings
    records = {}
    pending = [object]
    while pending:
        cls = pending.pop()
        pending += type.__subclasses__(cls)
        if str(cls.__module__).startswith("demetropolis."):
            records.setdefault(cls.__name__, set()).update(get_field_names(cls) or ())
    for path in settings:
        parent, _, field = path.rpartition(".")
        if field.isidentifier() and parent in settings:
            assert field in records[settings[parent]], path


def test_default_rules_keep_their_schedule_of_checks(tmp_path):
    stored = dm.load(copy_fixture("auto_provisional", tmp_path)).state.phase.schedules
    with dm.steps(**RUNS["auto_provisional"].build_arguments()) as runs:
        assert next(runs).state.phase.schedules == stored


def test_extension_keeps_the_draws_and_the_kernel(name, tmp_path, assert_mean):
    path, run = copy_fixture(name, tmp_path), RUNS[name]
    before = dm.load(path)
    until = DEFINITIONS["N_EXTENDED_DRAWS"]
    result = dm.sample(**run.build_arguments(), until=until, checkpoint=path)
    assert execute_query(path, "PRAGMA user_version") == [(store.FORMAT,)]
    np.testing.assert_array_equal(dm.load(path).draws, result.draws)
    assert_mean(result.draws[..., 0], run.mean)
    phase = before.state.phase
    if not phase.warming_up and not phase.provisional:
        np.testing.assert_array_equal(result.draws[:, : before.draws.shape[1]], before.draws)
        # About 4 standard errors of a difference of two rates, from 3,000 proposals or more each.
        expected = read_expected_values(name)["extended_acceptance_rate"]
        assert result.acceptance_rate == pytest.approx(expected, abs=0.05)


def test_failed_conversion_leaves_the_format_1_file(tmp_path, monkeypatch):
    path = copy_fixture("demc", tmp_path)
    before = read_entries(path)

    def fail_at_draws(value, path, *arguments):
        if path == "draws":
            raise OSError("No space left on device")
        return encode_value(value, path, *arguments)

    monkeypatch.setattr(store, "encode_value", fail_at_draws)
    with pytest.raises(dm.CheckpointError, match="last commit"):
        dm.sample(**RUNS["demc"].build_arguments(), until=30, checkpoint=path)
    assert execute_query(path, "PRAGMA user_version") == [(1,)]
    assert read_entries(path) == before


def test_migration_converts_then_adds_then_renames(monkeypatch):
    migration = migrate.ClassMigration(
        convert_fields=lambda fields: {"generation": fields["pair"][0], "row": fields["pair"][1]},
        added_fields={"source": 3},
        renamed_fields={"row": "chain"},
        new_name="Example",
    )
    monkeypatch.setitem(migrate.MIGRATIONS, "Old", migration)
    monkeypatch.setattr(migrate, "build_registered_instance", lambda *arguments: arguments)
    migrated = migrate.decode_format_1(
        *encode_value(UnresolvedRecord(None, "Old", {"pair": (1, 2)}), "value")
    )
    assert migrated == ("Example", {"generation": 1, "chain": 2, "source": 3})


def test_settings_are_renamed_by_the_class_that_owns_the_field(monkeypatch):
    migration = migrate.ClassMigration(renamed_fields={"size": "step"}, new_name="New")
    monkeypatch.setitem(migrate.MIGRATIONS, "Old", migration)
    settings = {"s": "2 items", "s[0]": "Old", "s[0].size": "Other", "s[0].size.size": "1"}
    settings |= {"s[0].sizes": "'Old'", "s[1]": "Other", "s[1].size": "2"}
    expected = {"s": "2 items", "s[0]": "New", "s[0].step": "Other", "s[0].step.size": "1"}
    expected |= {"s[0].sizes": "'Old'", "s[1]": "Other", "s[1].size": "2"}
    assert migrate.migrate_settings(settings) == expected
