"""Detects a call whose output comes from an old file in the template.

A template is often a directory in which the program has run before, and many programs exit with
code 0 after an error. The old output would then pass for that of the new parameters.
"""

import contextlib
import filecmp
import pickle
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

# By relative path, each file's modification time in nanoseconds and its size.
FileVersions = dict[Path, tuple[int, int]]


def read_file_versions(directory: Path) -> FileVersions:
    """Return the version of each file in `directory` and its subdirectories."""
    statuses = ((path, path.lstat()) for path in directory.rglob("*") if not path.is_dir())
    return {path.relative_to(directory): (s.st_mtime_ns, s.st_size) for path, s in statuses}


class StaleOutputCheck:
    """Reads a call's output again without the files that the call wrote.

    That is skipped once a call that wrote no other files has passed. Files that earlier calls
    rewrote are known to be outputs, so a call that rewrites only some of them is detected too.

    Args:
        template: The template directory.
        read_output: As for `ExternalProgram`.
    """

    def __init__(self, template: Path, read_output: Callable[[Path], Any]):
        self._template, self._read_output = template, read_output
        self._sufficient_files: set[Path] | None = None
        self._rewritten_files: set[Path] = set()

    def is_stale(self, directory: Path, copied: FileVersions, output: Any) -> bool:
        """Return whether `output` was read from an old output file of the template.

        Args:
            directory: The run directory, after the program has ended.
            copied: Its files just after the template was copied.
            output: What `read_output` returned.
        """
        current = read_file_versions(directory)
        written = {path for path, version in current.items() if copied.get(path) != version}
        unchanged = current.keys() - written
        self._rewritten_files |= written & copied.keys()
        if (skipped := unchanged & self._rewritten_files) and self._is_required(directory, skipped):
            return True
        if self._sufficient_files is not None and written >= self._sufficient_files:
            return False
        if unchanged and self._is_reproduced(directory, written, output):
            # A file system's clock may be too coarse to show a rewrite.
            names = list(map(str, unchanged))
            _, different, unreadable = filecmp.cmpfiles(directory, self._template, names, False)
            rewritten = set(map(Path, different + unreadable))
            if rewritten and not self._is_reproduced(directory, written | rewritten, output):
                return False
            if not self._is_reproduced(directory, current, output):  # it does read the directory
                return True
        self._sufficient_files = written
        return False

    def _is_required(self, directory: Path, files: Iterable[Path]) -> bool:
        with contextlib.suppress(Exception), _hide_files(directory, files):
            self._read_output(directory)
            return False
        return True

    def _is_reproduced(self, directory: Path, hidden_files: Iterable[Path], output: Any) -> bool:
        with contextlib.suppress(Exception), _hide_files(directory, hidden_files):
            return pickle.dumps(output) == pickle.dumps(self._read_output(directory))
        return False


@contextlib.contextmanager
def _hide_files(directory: Path, paths: Iterable[Path]) -> Iterator[None]:
    """Move the files at the relative `paths` into a subdirectory for the block."""
    with tempfile.TemporaryDirectory(dir=directory) as hidden, contextlib.ExitStack() as stack:
        for index, path in enumerate(paths):
            moved_path = (directory / path).rename(Path(hidden, str(index)))
            stack.callback(moved_path.replace, directory / path)
        yield
