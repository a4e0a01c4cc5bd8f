"""The evaluation log in a checkpoint: appended at each commit, and read one chunk at a time."""

import functools
from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs

from demetropolis.checkpoint.codec import decode_value, encode_value
from demetropolis.checkpoint.tables import (
    EVALUATIONS,
    OUTPUTS,
    READ_TIMEOUT_SECONDS,
    DamagedEntryError,
    Table,
    open_database,
    query_value,
)
from demetropolis.core.errors import CheckpointError
from demetropolis.evaluation.log_store import LogChunk, LogStore, Segment

if TYPE_CHECKING:
    from sqlite3 import Connection


def append_records(connection: "Connection", log: LogStore, n_records: int) -> None:
    """Make the tables hold the first `n_records` records of `log`."""
    for table in (EVALUATIONS, OUTPUTS):
        connection.execute(f"DELETE FROM {table.name} WHERE stop > ?", (n_records,))
    stop = query_value(connection, "SELECT max(stop) FROM evaluations") or 0
    for chunk in log.iterate_chunks(stop, n_records, with_outputs=True):
        stop, outputs_checksum = stop + len(chunk), None
        if chunk.outputs is not None:
            encoded = encode_value(chunk.outputs, "outputs")
            outputs_checksum = OUTPUTS.write_entry(connection, stop, encoded)
        entry = attrs.evolve(chunk, outputs=None), outputs_checksum
        EVALUATIONS.write_entry(connection, stop, encode_value(entry, "evaluations"))


def open_log(connection: "Connection", path: Path, n_records: int) -> LogStore:
    """Return the first `n_records` records of the file at `path`, without reading them.

    Raises:
        DamagedEntryError: The table's keys do not cover these records.
    """
    query = "SELECT stop, checksum FROM evaluations WHERE stop <= ? AND part = 0 ORDER BY stop"
    segments, start = [], 0
    for stop, checksum in connection.execute(query, (n_records,)).fetchall():
        if not isinstance(stop, int) or stop <= start:
            break
        read_chunk = functools.partial(_read_chunk, path, start, stop, checksum)
        segments.append(Segment(stop - start, read_chunk, is_external=True))
        start = stop
    if start != n_records:
        raise DamagedEntryError(f"table evaluations has no entry after record {start}")
    return LogStore(segments)


def _read_chunk(path: Path, start: int, stop: int, checksum: int, with_outputs: bool) -> LogChunk:
    import sqlite3

    def read_value(table: Table, expected_checksum: int) -> Any:
        encoded, actual_checksum = table.read_entry(connection, stop)
        if actual_checksum != expected_checksum:
            raise DamagedEntryError(f"entry {stop} of table {table.name} is from another run")
        return decode_value(*encoded)

    try:
        path.stat()  # SQLite would create a missing file
        with open_database(path, READ_TIMEOUT_SECONDS) as connection:
            connection.execute("PRAGMA writable_schema = ON")  # tolerates a truncated file
            entry: tuple[LogChunk, int | None] = read_value(EVALUATIONS, checksum)
            chunk, outputs_checksum = entry
            if len(chunk) != stop - start:
                raise DamagedEntryError(f"table evaluations has no entry after record {start}")
            if with_outputs and outputs_checksum is not None:
                return attrs.evolve(chunk, outputs=read_value(OUTPUTS, outputs_checksum))
            return chunk
    except (sqlite3.Error, OSError, ValueError, TypeError) as error:
        raise CheckpointError(
            f"Records {start:,} to {stop - 1:,} of the evaluation log cannot be read from {path}, "
            f"which is damaged or has been moved or replaced ({error})."
        ) from error
