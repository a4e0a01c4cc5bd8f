"""The lock that allows one writer per checkpoint."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from demetropolis.checkpoint.tables import get_error_name, open_database
from demetropolis.core.errors import CheckpointError


@contextlib.contextmanager
def hold_lock(lock_path: Path, checkpoint_path: Path) -> Iterator[None]:
    """Hold a lock on `lock_path`, which the operating system releases if this process dies.

    Raises:
        CheckpointError: Another run is writing `checkpoint_path`, or its directory is not writable.
    """
    import sqlite3

    owner_pid = os.getpid()
    with contextlib.ExitStack() as stack:
        try:
            connection = stack.enter_context(open_database(lock_path, 0))
            connection.execute("PRAGMA journal_mode = OFF")
            connection.execute("BEGIN EXCLUSIVE")
        except sqlite3.Error as error:
            if get_error_name(error) == "BUSY":
                raise CheckpointError(
                    f"checkpoint: another run is writing {checkpoint_path}. Give each run its own "
                    "file; dm.load can read one that is in use."
                ) from None
            raise CheckpointError(
                f"checkpoint: {lock_path} cannot be created ({error}). "
                "Check that the directory exists and is writable."
            ) from error
        try:
            yield
        finally:
            connection.close()
            if os.getpid() == owner_pid:  # a forked child that exits unwinds this block too
                with contextlib.suppress(OSError):
                    lock_path.unlink()
