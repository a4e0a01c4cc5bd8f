"""Reads a checkpoint's last commit, and finds what is intact in a damaged one."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from demetropolis.checkpoint.codec import Encoded, decode_value
from demetropolis.checkpoint.log_tables import open_log
from demetropolis.checkpoint.migrate import decode_format_1
from demetropolis.checkpoint.tables import (
    APPLICATION_ID,
    DRAWS,
    FORMAT,
    JOURNAL,
    READ_TIMEOUT_SECONDS,
    RUN,
    TABLES,
    DamagedEntryError,
    combine_checksums,
    get_error_name,
    open_database,
    query_value,
)
from demetropolis.core.errors import CheckpointError
from demetropolis.evaluation.log import Failures, JournalEntry
from demetropolis.evaluation.log_store import LogStore
from demetropolis.model import Layout
from demetropolis.runtime.state import Snapshot
from demetropolis.runtime.trace import Trace, TraceChunk

if TYPE_CHECKING:
    from sqlite3 import Connection

# SQLite's result codes for a file that is inaccessible, but may well be intact.
_ACCESS_ERRORS = ("BUSY", "LOCKED", "CANTOPEN", "IOERR", "PERM", "READONLY")
_CONSTANT_ENTRIES = ("layout", "fixed", "observations", "labels")
_REPLACED_ENTRIES = ("state", "rows", "reports", "keep_warmup")


@attrs.frozen(eq=False)
class IntactDraws:
    """The draws after warm-up that match their checksums, in order, with the others omitted."""

    rows: TraceChunk
    layout: Layout
    n_evaluations: int
    failures: Failures


class DamagedCheckpointError(CheckpointError):
    """Part of a checkpoint is damaged.

    Attributes:
        intact: The run, if it can be resumed; else its intact draws; None if there are none.
    """

    intact: Snapshot | IntactDraws | None = None


def read_checkpoint(path: Path, for_writing: bool) -> tuple[Snapshot, str]:
    """Return the last commit of the file at `path`, and the id of that commit.

    Args:
        path: The absolute path of the file.
        for_writing: Whether to check SQLite's own structures too. A write to a file in which they
            are damaged could destroy intact data.

    Raises:
        CheckpointError: The file is inaccessible, is not a checkpoint, or has a newer format.
        DamagedCheckpointError: The file is damaged.
    """
    try:
        with open_database(path, READ_TIMEOUT_SECONDS) as connection:
            # Lets SQLite read the remaining pages of a truncated file.
            connection.execute("PRAGMA writable_schema = ON")
            connection.execute("BEGIN")
            if _read_format(connection, path) == 1:
                return _read_format_1(connection)
            return _Format2Reader(connection, path).read_commit(for_writing)
    except (CheckpointError, MemoryError):
        raise
    except Exception as error:
        if get_error_name(error) in _ACCESS_ERRORS:
            raise CheckpointError(f"{path} cannot be read: {error}") from error
        raise DamagedCheckpointError(
            f"{path} is not a demetropolis checkpoint, or is damaged ({error}). "
            "Nothing can be read from it."
        ) from error


def _read_format(connection: "Connection", path: Path) -> int:
    if query_value(connection, "PRAGMA application_id") != APPLICATION_ID:
        raise CheckpointError(f"{path} is not a demetropolis checkpoint")
    file_format: int = query_value(connection, "PRAGMA user_version")
    if file_format > FORMAT:
        raise CheckpointError(
            f"{path} has the newer format {file_format}, and this release reads up to format "
            f"{FORMAT}: upgrade demetropolis"
        )
    return file_format


def _check_structure(connection: "Connection") -> None:
    if (problem := query_value(connection, "PRAGMA integrity_check(1)")) != "ok":
        raise ValueError(f"SQLite's integrity check reports: {' '.join(problem.split())}")


def _read_format_1(connection: "Connection") -> tuple[Snapshot, str]:
    """Format 1 has no checksums. One transaction keeps a writer from converting it meanwhile."""
    _check_structure(connection)
    # With `*`, a format 2 file whose header is damaged has too many columns to unpack.
    entries = connection.execute("SELECT * FROM run")
    run = {name: decode_format_1(text, data) for name, text, data in entries}
    batches = connection.execute("SELECT value, data FROM journal ORDER BY position")
    journal = tuple(decode_format_1(*batch) for batch in batches)
    chunks = connection.execute("SELECT value, data FROM draws ORDER BY stop")
    n_rows = run["state"].n_rows
    rows = _join_chunks(run["rows"], n_rows, (decode_format_1(*chunk) for chunk in chunks))
    if (n_missing := n_rows - rows.first - len(rows)) > 0:
        raise ValueError(f"{n_missing:,} rows of table draws are missing")
    return _build_snapshot(run, rows, journal), run["commit"]


def _build_snapshot(
    run: Mapping[str, Any], rows: TraceChunk, journal: tuple[JournalEntry, ...]
) -> Snapshot:
    state = attrs.evolve(run["state"], journal=journal)
    return Snapshot(state, rows, run["layout"], run["labels"], run["reports"], run["keep_warmup"])


def _join_chunks(empty: TraceChunk, n_rows: int, chunks: Iterable[TraceChunk]) -> TraceChunk:
    """Concatenate the rows of `chunks` from `empty.first` up to `n_rows`, in `empty`'s dtypes."""
    rows, count = Trace(empty).resize_arrays(empty.first, empty.first, n_rows), 0
    for stored_chunk in chunks:
        if len(chunk := stored_chunk.slice_rows(empty.first, n_rows)):
            index = np.s_[count : count + len(chunk)]
            rows.x[index], rows.log_density[index] = chunk.x, chunk.log_density
            for name, values in rows.derived.items():
                # A resumed run may have begun to keep warm-up, whose earlier rows have none.
                values[index] = chunk.derived.get(name, np.nan)
            count += len(chunk)
    return rows.slice_rows(rows.first, rows.first + count)


class _Format2Reader:
    """Reads every entry that is intact, and collects the errors of the others."""

    def __init__(self, connection: "Connection", path: Path):
        self._connection, self._path = connection, path
        self._errors: list[str] = []
        self._run: dict[str, Any] = {}

    def read_commit(self, for_writing: bool) -> tuple[Snapshot, str]:
        """As `read_checkpoint`, within an open transaction."""
        run = self._run
        commit = decode_value(*RUN.read_entry(self._connection, "commit")[0])
        entries = self._read_run_entries(_REPLACED_ENTRIES, commit["checksums"])
        batches = self._read_journal(commit["n_batches"], commit["checksums"]["journal"])
        # The transaction blocks the writer. Decoding and reading what never changes do not need it.
        self._connection.rollback()
        entries |= self._read_run_entries(_CONSTANT_ENTRIES, {})
        run.update((name, decode_value(*entries.pop(name))) for name in list(entries))
        journal = tuple(decode_value(*batch) for batch in batches)
        if "layout" in run:
            data = {name: run[name] for name in ("fixed", "observations") if name in run}
            run["layout"] = attrs.evolve(run["layout"], **data)
        snapshot = None
        if len(run) == len(_CONSTANT_ENTRIES + _REPLACED_ENTRIES):
            rows = self._read_rows(run["rows"], commit["n_rows"])
            if rows.first + len(rows) == commit["n_rows"]:
                log = self._open_log(run["state"].totals.n_records, for_writing)
                run["state"] = attrs.evolve(run["state"], log=log)
                snapshot = _build_snapshot(run, rows, journal)
            else:
                self._errors.append("entries of table draws are missing")
        if for_writing:
            self._check_writability()
        if snapshot is None or self._errors:
            raise self._build_error(snapshot or self._read_intact_draws(commit), commit)
        return snapshot, commit["id"]

    @contextlib.contextmanager
    def _record_error(self) -> Iterator[None]:
        import sqlite3

        try:
            yield
        except (sqlite3.Error, ValueError, TypeError) as error:
            if get_error_name(error) in _ACCESS_ERRORS:
                raise
            self._errors.append(str(error))

    def _check_writability(self) -> None:
        # A new connection, which unlike the reader's does not tolerate a damaged schema.
        with self._record_error(), open_database(self._path, READ_TIMEOUT_SECONDS) as connection:
            _check_structure(connection)
            schemas = {sql for (sql,) in connection.execute("SELECT sql FROM sqlite_master")}
            if altered := [table.name for table in TABLES if table.schema not in schemas]:
                raise ValueError(f"the schema of table {altered[0]} is altered")

    def _read_run_entries(
        self, names: Iterable[str], expected_checksums: Mapping[str, int]
    ) -> dict[str, Encoded]:
        """Return those of the entries `names` that are intact."""
        entries = {}
        for name in names:
            with self._record_error():
                encoded, checksum = RUN.read_entry(self._connection, name)
                if checksum != expected_checksums.get(name, checksum):
                    raise DamagedEntryError(f"entry {name!r} of table run is from another commit")
                entries[name] = encoded
        return entries

    def _read_journal(self, n_batches: int, expected_checksum: int) -> list[Encoded]:
        """Return the journal, or an empty one if it is damaged."""
        with self._record_error():
            entries = [JOURNAL.read_entry(self._connection, index) for index in range(n_batches)]
            if combine_checksums(checksum for _, checksum in entries) != expected_checksum:
                raise DamagedEntryError("table journal is from another commit")
            return [encoded for encoded, _ in entries]
        return []

    def _open_log(self, n_records: int, for_writing: bool) -> LogStore:
        """Return the log, which is read lazily. Before the file is extended, all is verified."""
        log = LogStore()
        with self._record_error():
            log = open_log(self._connection, self._path, n_records)
            try:
                for _ in log.iterate_chunks(0, n_records if for_writing else 0, with_outputs=True):
                    pass
            except CheckpointError as error:
                raise (error.__cause__ or error) from None
        return log

    def _read_rows(self, empty: TraceChunk, n_rows: int) -> TraceChunk:
        return _join_chunks(empty, n_rows, self._iterate_chunks(empty.first, n_rows))

    def _iterate_chunks(self, start: int, n_rows: int) -> Iterator[TraceChunk]:
        """Yield the intact chunks that have rows from `start` up to `n_rows`."""
        query = "SELECT min(stop) FROM draws WHERE stop > ?"
        with self._record_error():
            while start < n_rows:
                stop = query_value(self._connection, query, start)
                if not isinstance(stop, int) or stop <= start:
                    raise DamagedEntryError(f"table draws has no entry after row {start}")
                with self._record_error():
                    yield decode_value(*DRAWS.read_entry(self._connection, stop)[0])
                start = stop

    def _read_intact_draws(self, commit: Mapping[str, Any]) -> IntactDraws | None:
        if "layout" not in self._run or "rows" not in self._run:
            return None
        empty = attrs.evolve(self._run["rows"], first=commit["first_sample_row"])
        if not (rows := self._read_rows(empty, commit["n_rows"])):
            return None
        return IntactDraws(rows, self._run["layout"], commit["n_evaluations"], commit["failures"])

    def _build_error(
        self, intact: Snapshot | IntactDraws | None, commit: Mapping[str, Any]
    ) -> DamagedCheckpointError:
        advice = "No draws can be read from it, and the run cannot be resumed."
        if isinstance(intact, Snapshot):
            advice = (
                "All draws and the sampler's state can still be read: dm.load returns them, or "
                "raises an error whose `result` holds them. To resume, pass that result as "
                "initial=, with another checkpoint path."
            )
        elif intact is not None:
            n_draws = commit["n_rows"] - commit["first_sample_row"]
            advice = (
                f"The run cannot be resumed, but {len(intact.rows):,} of its {n_draws:,} draws per "
                "chain can still be read: dm.load raises an error whose `result` holds them."
            )
        error = DamagedCheckpointError(f"{self._path} is damaged ({self._errors[0]}). {advice}")
        error.intact = intact
        return error
