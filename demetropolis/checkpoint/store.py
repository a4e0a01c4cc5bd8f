"""The checkpoint file, and the transactions that create and extend it."""

import contextlib
import itertools
import os
import uuid
from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs

from demetropolis.checkpoint.codec import decode_value, encode_value
from demetropolis.checkpoint.lock import hold_lock
from demetropolis.checkpoint.log_tables import append_records
from demetropolis.checkpoint.reader import read_checkpoint
from demetropolis.checkpoint.tables import (
    APPLICATION_ID,
    DRAWS,
    FORMAT,
    JOURNAL,
    RUN,
    TABLES,
    DamagedEntryError,
    combine_checksums,
    get_error_name,
    open_database,
    query_value,
)
from demetropolis.core.errors import CheckpointError
from demetropolis.evaluation.log import JournalEntry
from demetropolis.runtime.state import Snapshot
from demetropolis.runtime.trace import TraceChunk

if TYPE_CHECKING:
    from sqlite3 import Connection

_CHUNK_BYTES = 2**18  # empirical: damage costs few draws, and the overhead per chunk is small

# The batches of the journal in the file, each with its checksum.
_WrittenJournal = tuple[tuple[JournalEntry, int], ...]


class BusyError(CheckpointError):
    """Another process has locked the file temporarily."""


class CheckpointStore:
    """One checkpoint file. It is open only during a transaction, so there is nothing to close."""

    def __init__(self, path: Path):
        self.path = path
        self._writer_id = uuid.uuid4().hex
        self._read_commit_id: str | None = None
        self._written_journal: _WrittenJournal = ()
        self._n_commits = 0

    def has_contents(self) -> bool:
        """Return whether the file has contents. An empty one, as `mktemp` creates, has none."""
        return self.path.exists() and not (self.path.is_file() and self.path.stat().st_size == 0)

    def hold_lock(self) -> contextlib.AbstractContextManager[None]:
        """Exclude other writers for the block."""
        # On a separate file: a lock on the checkpoint itself would exclude readers too.
        return hold_lock(get_sibling_path(self.path, "lock"), self.path)

    def read_snapshot(self) -> Snapshot:
        """Return the last commit, after checking that the file is safe to extend."""
        snapshot, self._read_commit_id = read_checkpoint(self.path, for_writing=True)
        return snapshot

    def write_snapshot(self, snapshot: Snapshot, timeout_seconds: float) -> None:
        """Commit `snapshot`, or leave the file unchanged. Wait `timeout_seconds` for readers."""
        import sqlite3

        try:
            if self.has_contents():
                with open_database(self.path, timeout_seconds) as connection:
                    self._written_journal = self._extend_file(connection, snapshot)
            else:
                self._written_journal = self._create_file(snapshot)
        except (sqlite3.Error, OSError, DamagedEntryError) as error:
            message = f"{self.path} could not be written ({error}), and keeps its last commit."
            error_class = BusyError if get_error_name(error) == "BUSY" else CheckpointError
            raise error_class(message) from error

    def _create_file(self, snapshot: Snapshot) -> _WrittenJournal:
        """Build the file under another name, so that it is complete once it exists."""
        temporary_path = get_sibling_path(self.path, "being-created")
        temporary_path.unlink(missing_ok=True)
        for path in (temporary_path, self.path):
            # SQLite would apply the rollback journal of a deleted file to its successor.
            get_sibling_path(path, "journal").unlink(missing_ok=True)
        try:
            with open_database(temporary_path, 0) as connection:
                connection.execute("BEGIN")
                _create_tables(connection, snapshot)
                journal = self._write_commit(connection, snapshot, ())
            os.replace(temporary_path, self.path)
        finally:
            temporary_path.unlink(missing_ok=True)
        return journal

    def _extend_file(self, connection: "Connection", snapshot: Snapshot) -> _WrittenJournal:
        connection.execute("BEGIN EXCLUSIVE")
        if query_value(connection, "PRAGMA user_version") == 1:
            query = "SELECT value FROM run WHERE name = 'commit'"
            self._check_last_writer(decode_value(query_value(connection, query), b""))
            _create_tables(connection, snapshot)  # in this transaction, so the conversion is atomic
            return self._write_commit(connection, snapshot, ())
        self._check_last_writer(decode_value(*RUN.read_entry(connection, "commit")[0])["id"])
        # Within one step, the journal changes only at its end.
        pairs = zip(self._written_journal, snapshot.state.journal, strict=False)
        unchanged = itertools.takewhile(lambda pair: pair[0][0] is pair[1], pairs)
        return self._write_commit(connection, snapshot, tuple(written for written, _ in unchanged))

    def _check_last_writer(self, commit_id: str) -> None:
        """The lock file excludes other writers, but not every file system shares its locks."""
        if commit_id != self._read_commit_id and not commit_id.startswith(self._writer_id):
            raise CheckpointError(
                f"{self.path} is being written by another run, so this run no longer writes it."
            )

    def _write_commit(
        self, connection: "Connection", snapshot: Snapshot, kept_journal: _WrittenJournal
    ) -> _WrittenJournal:
        """Write what has changed, and end the transaction. `kept_journal` is already written."""
        state, rows = snapshot.state, snapshot.rows
        entries = {
            "state": attrs.evolve(state, journal=(), log=None),
            "rows": rows.slice_rows(rows.first, rows.first),
            "reports": snapshot.reports,
            "keep_warmup": snapshot.keep_warmup,
        }
        checksums = {name: _write_run_entry(connection, name, v) for name, v in entries.items()}
        journal = _write_journal(connection, state.journal, kept_journal)
        checksums["journal"] = combine_checksums(checksum for _, checksum in journal)
        _append_draws(connection, rows, state.n_rows)
        if state.log is not None:
            append_records(connection, state.log, state.totals.n_records)
        self._n_commits += 1
        commit = {
            "id": f"{self._writer_id}:{self._n_commits}",
            "checksums": checksums,
            "n_batches": len(journal),
            # Copies from the state, so that the draws can be read if that is damaged.
            "n_rows": state.n_rows,
            "first_sample_row": state.n_rows if state.phase.warming_up else state.phase.first_row,
            "n_evaluations": state.n_total_evaluations,
            "failures": state.totals.failures,
        }
        _write_run_entry(connection, "commit", commit)
        connection.execute("COMMIT")
        return journal


def get_sibling_path(path: Path, suffix: str) -> Path:
    """Return the path of an auxiliary file, named as SQLite names its rollback journal."""
    return path.with_name(f"{path.name}-{suffix}")


def _create_tables(connection: "Connection", snapshot: Snapshot) -> None:
    """Replace any tables by empty ones, and write the entries that never change."""
    connection.execute(f"PRAGMA application_id = {APPLICATION_ID}")
    connection.execute(f"PRAGMA user_version = {FORMAT}")
    for table in TABLES:
        connection.execute(f"DROP TABLE IF EXISTS {table.name}")
        connection.execute(table.schema)
    # Apart from the layout, so that damage to large data leaves the draws readable.
    _write_run_entry(connection, "layout", attrs.evolve(snapshot.layout, fixed={}, observations=()))
    _write_run_entry(connection, "labels", snapshot.labels)
    _write_run_entry(connection, "fixed", snapshot.layout.fixed)
    _write_run_entry(connection, "observations", snapshot.layout.observations)


def _write_run_entry(connection: "Connection", name: str, value: Any) -> int:
    # No run is resumed from its reports, so they may hold anything.
    return RUN.write_entry(connection, name, encode_value(value, name, name == "reports"))


def _write_journal(
    connection: "Connection", journal: tuple[JournalEntry, ...], kept: _WrittenJournal
) -> _WrittenJournal:
    connection.execute("DELETE FROM journal WHERE position >= ?", (len(kept),))
    return kept + tuple(
        (batch, JOURNAL.write_entry(connection, index, encode_value(batch, "journal")))
        for index, batch in enumerate(journal[len(kept) :], len(kept))
    )


def _append_draws(connection: "Connection", rows: TraceChunk, n_rows: int) -> None:
    n_written = query_value(connection, "SELECT max(stop) FROM draws") or 0
    chunk_size = _CHUNK_BYTES // rows.bytes_per_row + 1
    for start in range(max(n_written, rows.first), n_rows, chunk_size):
        chunk = rows.slice_rows(start, start + chunk_size)
        DRAWS.write_entry(connection, start + len(chunk), encode_value(chunk, "draws"))
