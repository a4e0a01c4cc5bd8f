"""The run directories of one program, and the call counts that its workers share.

A worker that times out is killed and cannot remove its run directory. So a directory's name holds
the id of its process, and any process removes the directories of those that have ended.
"""

import contextlib
import functools
import hashlib
import os
import shutil
import socket
import stat
import tempfile
from pathlib import Path

import attrs

FAILURE_FILE = "demetropolis-failure.txt"  # marks a run directory as kept
_PREFIX = "demetropolis"


@attrs.frozen
class ScratchSpace:
    """The files of one program.

    Attributes:
        directory: The parent of the run directories.
        program_id: Equal in all processes that call this program for one script.
    """

    directory: Path
    program_id: str

    def create_run_directory(self) -> Path:
        """Create an empty directory that belongs to this process."""
        self.directory.mkdir(parents=True, exist_ok=True)
        prefix = f"{_PREFIX}-{_get_host_id()}-{os.getpid()}-"
        return Path(tempfile.mkdtemp(prefix=prefix, dir=self.directory))

    def remove_abandoned_directories(self) -> None:
        """Remove the run directories whose process has ended, except the kept ones."""
        import psutil

        for path in self.directory.glob(f"{_PREFIX}-{_get_host_id()}-*-*"):
            pid = path.name.split("-")[2]
            is_abandoned = pid.isdecimal() and not psutil.pid_exists(int(pid))
            if is_abandoned and not os.path.exists(path / FAILURE_FILE):
                remove_directory(path)

    def increment_counter(self, name: str, amount: int = 1) -> int:
        """Add `amount` to the counter `name`, atomically across processes, and return its value."""
        with self._get_counter_path(name).open("ab", buffering=0) as file:
            file.write(b"." * amount)
            return file.tell()

    def reset_counters(self, pattern: str = "*") -> None:
        """Delete the counters whose names match the glob `pattern`."""
        for path in self.directory.glob(self._get_counter_path(pattern).name):
            path.unlink(missing_ok=True)

    def _get_counter_path(self, name: str) -> Path:
        return self.directory / f".{_PREFIX}-{self.program_id}.{name}"


def compute_digest(*parts: object) -> str:
    """Return a short hexadecimal digest of the `repr` of `parts`."""
    return hashlib.blake2b(repr(parts).encode(), digest_size=6).hexdigest()


@functools.cache
def _get_host_id() -> str:
    """Identify the scope of process ids: the host and, on Linux, the container's namespace."""
    return compute_digest(
        socket.gethostname(), os.path.realpath("/proc/self/ns/pid").split(":")[1:]
    )


def grant_write_permission(path: str | Path) -> None:
    """Let the owner write to `path`."""
    os.chmod(path, os.stat(path).st_mode | stat.S_IWUSR)


def make_directories_writable(root: Path) -> None:
    """Let the owner create and delete files in `root` and in its subdirectories."""
    for directory, _, _ in os.walk(root):
        grant_write_permission(directory)


def remove_directory(path: Path) -> None:
    """Remove `path` with its contents. A failure to do so does not end a run."""
    if not path.is_symlink():
        with contextlib.suppress(OSError):
            make_directories_writable(path)
        shutil.rmtree(path, ignore_errors=True)
