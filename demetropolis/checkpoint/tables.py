"""The checkpoint's SQLite tables, as maps from a key to an encoded value with a checksum."""

import contextlib
import zlib
from collections.abc import Iterable
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

import attrs

from demetropolis.checkpoint.codec import Encoded

if TYPE_CHECKING:
    from sqlite3 import Connection

FORMAT = 2
APPLICATION_ID = 0x44454D43  # "DEMC"
READ_TIMEOUT_SECONDS = 120.0  # empirical: longer than a large commit on a slow disk
_MAX_PART_BYTES = 2**24  # well below SQLite's limit of 10**9 bytes per row


class DamagedEntryError(ValueError):
    """An entry is missing, or does not match its checksum."""


@attrs.frozen
class Table:
    """A table of entries. An entry is one row, or several if its array bytes exceed one blob.

    Attributes:
        name: The name of the table.
        key_column: The name of the column that identifies an entry.
        key_type: The SQL type of that column.
    """

    name: str
    key_column: str
    key_type: str

    @property
    def schema(self) -> str:
        """The statement that creates the table."""
        return (
            f"CREATE TABLE {self.name} ({self.key_column} {self.key_type} NOT NULL, "
            "part INTEGER NOT NULL, checksum INTEGER NOT NULL, value TEXT NOT NULL, "
            f"data BLOB NOT NULL, PRIMARY KEY ({self.key_column}, part))"
        )

    def write_entry(self, connection: "Connection", key: str | int, encoded: Encoded) -> int:
        """Insert or replace the entry `key`, and return its checksum."""
        text, data = encoded
        checksum, view = self._compute_checksum(key, text.encode(), data), memoryview(data)
        connection.execute(f"DELETE FROM {self.name} WHERE {self.key_column} = ?", (key,))
        for part, start in enumerate(range(0, max(len(data), 1), _MAX_PART_BYTES)):
            row = key, part, checksum, "" if part else text, view[start : start + _MAX_PART_BYTES]
            connection.execute(f"INSERT INTO {self.name} VALUES (?, ?, ?, ?, ?)", row)
        return checksum

    def read_entry(self, connection: "Connection", key: str | int) -> tuple[Encoded, int]:
        """Return the entry `key` and its checksum.

        Raises:
            DamagedEntryError: The entry is missing, or does not match its checksum.
        """
        parts = connection.execute(
            f"SELECT checksum, CAST(value AS BLOB), data FROM {self.name} "
            f"WHERE {self.key_column} = ? ORDER BY part",
            (key,),
        ).fetchall()
        if not parts:
            raise DamagedEntryError(f"entry {key!r} of table {self.name} is missing")
        checksum, text, _ = parts[0]
        data = b"".join(data for _, _, data in parts)
        if checksum != self._compute_checksum(key, text, data):
            raise DamagedEntryError(f"entry {key!r} of table {self.name} has a wrong checksum")
        return (text.decode(), data), checksum

    def _compute_checksum(self, key: str | int, text: bytes, data: bytes) -> int:
        return zlib.crc32(data, zlib.crc32(f"{self.name}/{key}/".encode() + text))


RUN = Table("run", "name", "TEXT")
DRAWS = Table("draws", "stop", "INTEGER")
JOURNAL = Table("journal", "position", "INTEGER")
EVALUATIONS = Table("evaluations", "stop", "INTEGER")
OUTPUTS = Table("outputs", "stop", "INTEGER")
TABLES = (RUN, DRAWS, JOURNAL, EVALUATIONS, OUTPUTS)


def combine_checksums(checksums: Iterable[int]) -> int:
    """Return one checksum for a sequence of entries."""
    return zlib.crc32(",".join(map(str, checksums)).encode())


def open_database(path: PurePath, timeout_seconds: float) -> "contextlib.closing[Connection]":
    """Open the file at the absolute `path`, waiting up to `timeout_seconds` for each lock."""
    import sqlite3

    # A plain path, since SQLite refuses the URI of a UNC path. Never read-only, since the first
    # connection after a killed writer must roll its transaction back.
    return contextlib.closing(
        sqlite3.connect(
            path, timeout=timeout_seconds, isolation_level=None, check_same_thread=False
        )
    )


def query_value(connection: "Connection", query: str, *parameters: Any) -> Any:
    """Return the first column of the first row of `query`."""
    return connection.execute(query, parameters).fetchall()[0][0]


def get_error_name(error: BaseException) -> str:
    """Return SQLite's primary result code for `error`, such as "BUSY"; else an empty string."""
    return str(getattr(error, "sqlite_errorname", "_")).split("_")[1]
