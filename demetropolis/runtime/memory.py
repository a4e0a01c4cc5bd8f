"""Keep a run's draws within the memory that this process may use."""

import contextlib
import math
import os
import sys
from pathlib import Path

import attrs

from demetropolis.runtime.config import RunConfig
from demetropolis.runtime.trace import TraceChunk
from demetropolis.stopping.limits import MaxIterations

_TRACE_FRACTION = 0.4  # growing the trace and resuming a run each hold the draws twice
_MIN_BYTES_IN_GB = 1e8  # smaller sizes would be shown as 0.0 GB

_CGROUP_MEMBERSHIP_FILE = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")
# By controller, which is "" in cgroup v2. Above memory.high, the kernel throttles the process.
_CGROUP_LIMIT_NAMES = {"": ("memory.max", "memory.high"), "memory": ("memory.limit_in_bytes",)}


def get_memory_limit() -> float:
    """The physical memory in bytes, or less under a cgroup limit or a `ulimit`."""
    if sys.platform == "win32":
        return math.inf
    import resource

    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    limits.append(resource.getrlimit(resource.RLIMIT_AS)[0])
    for file in _list_cgroup_limit_files():
        with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
            limits.append(int(file.read_text()))
    return min(limit for limit in limits if limit > 0)


def _list_cgroup_limit_files() -> list[Path]:
    """The files that may hold a limit, for this process's cgroups and all their ancestors."""
    files = []
    with contextlib.suppress(OSError):
        for line in _CGROUP_MEMBERSHIP_FILE.read_text().splitlines():
            _, controller, group = line.split(":", 2)
            path = Path(group.lstrip("/"))
            files += [
                _CGROUP_ROOT / controller / directory / name
                for directory in (path, *path.parents)
                for name in _CGROUP_LIMIT_NAMES.get(controller, ())
            ]
    return files


def compute_max_rows(rows: TraceChunk) -> float:
    """Return the number of rows like `rows` that fit in memory."""
    return _TRACE_FRACTION * get_memory_limit() / rows.bytes_per_row


def check_row_counts(config: RunConfig, rows: TraceChunk) -> None:
    """Raise `ValueError` if `config` requires more rows like `rows` than fit in memory."""
    n_warmup, n_draws = (
        rule.limit if isinstance(rule, MaxIterations) else 0
        for rule in (config.warmup, config.until)
    )
    n_warmup //= config.thin
    phases = [(n_warmup + n_draws, rows)]
    if not config.keep_warmup:
        phases = [(n_warmup, attrs.evolve(rows, derived={})), (n_draws, rows)]
    n_required, rows = max(phases, key=lambda phase: phase[0] * phase[1].bytes_per_row)
    if n_required > (max_rows := compute_max_rows(rows)):
        factor = math.ceil(n_required / max(int(max_rows), 1))
        until = f" with until={max(n_draws // factor, 1)}" if n_draws else ""
        raise ValueError(
            f"{n_required:,} draws of {config.n_chains} chains would take "
            f"{_format_size(n_required * rows.bytes_per_row)}, but only "
            f"{_format_size(max_rows * rows.bytes_per_row)} of memory is available for draws. "
            f"Use thin={config.thin * factor}{until}, which runs the same generations."
        )


def _format_size(n_bytes: float) -> str:
    return f"{n_bytes / 1e9:,.1f} GB" if n_bytes >= _MIN_BYTES_IN_GB else f"{n_bytes / 1e6:.2f} MB"
