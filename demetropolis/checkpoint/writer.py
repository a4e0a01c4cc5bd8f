"""Decides when a run is committed: on a timer, at every exit, and on a termination signal."""

import os
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import attrs

from demetropolis.checkpoint.codec import encode_value
from demetropolis.checkpoint.store import BusyError, CheckpointStore
from demetropolis.core.errors import CheckpointError
from demetropolis.core.signals import TERMINATION_SIGNALS, defer_signals
from demetropolis.runtime.driver import Driver
from demetropolis.runtime.initial_state import create_example_adaptive_states
from demetropolis.runtime.status import STATUS_REPORT, RunStatus

__all__ = ["CheckpointError", "CheckpointWriter", "resolve_path"]

MIN_INTERVAL_SECONDS = 5.0  # minimum seconds between commits; empirical
# The minimum interval, in durations of the last commit: commits take at most 2% of a run.
INTERVAL_PER_COMMIT_DURATION = 50.0
_MAX_INTERVAL_SECONDS = 120.0  # bounds the work that a kill loses on a slow disk
_PERIODIC_TIMEOUT_SECONDS = 1.0  # a periodic commit's wait for readers; the next one can catch up
_FINAL_TIMEOUT_SECONDS = 20.0  # the same at an exit; within SLURM's default 30 s notice


def resolve_path(name: str, path: Any) -> Path:
    """Return the argument `name` as an absolute path: a simulator may change the directory."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f'{name} must be the path of a file, such as "run.db"; got {path!r}')
    if (resolved := Path(path).expanduser().resolve()).is_dir():
        raise CheckpointError(f"{name}: {resolved} is a directory; give the path of a file")
    return resolved


class _StateParts(NamedTuple):
    """Which parts of a run's state exist so far."""

    has_chains: bool = False
    n_stages: int = 0
    has_generation: bool = False


class CheckpointWriter:
    """Commits the run of `driver` to `store`, from the process that created it only.

    Until the run has ended, each commit includes the timings of `get_status()` as a report.
    """

    def __init__(self, store: CheckpointStore, driver: Driver, get_status: Callable[[], RunStatus]):
        self._store, self._driver, self._get_status = store, driver, get_status
        self._owner_pid = os.getpid()
        self._next_commit_time = time.monotonic() + MIN_INTERVAL_SECONDS
        self._committed_version: tuple[Any, int] | None = None
        self._committed_parts = _StateParts()
        self._has_failed = False
        try:
            encode_value(
                create_example_adaptive_states(driver.config), "the adaptive state of move"
            )
        except TypeError as error:
            raise _build_encoding_error(error) from None

    def commit_if_due(self) -> None:
        """Commit if the interval has passed, or the state has a new part."""
        # Each part is committed when it first appears, so that a full disk or a class that cannot
        # be stored is reported at once.
        if time.monotonic() >= self._next_commit_time or self._has_new_parts():
            self._commit_periodically()

    def _has_new_parts(self) -> bool:
        parts = self._committed_parts
        return not parts.has_generation and parts != self._get_state_parts()

    def _get_state_parts(self) -> _StateParts:
        state = self._driver.state
        return _StateParts(
            bool(state.populations), len(state.stage_states.stages), state.generation > 0
        )

    def _commit_periodically(self) -> None:
        start_time = time.monotonic()
        self._committed_parts = self._get_state_parts()
        try:
            self._commit_run(_PERIODIC_TIMEOUT_SECONDS)
        except BusyError:
            pass  # the next commit catches up
        except CheckpointError:
            self._has_failed = True
            raise
        now = time.monotonic()
        interval = max(
            MIN_INTERVAL_SECONDS,
            min(INTERVAL_PER_COMMIT_DURATION * (now - start_time), _MAX_INTERVAL_SECONDS),
        )
        self._next_commit_time = now + interval

    def commit_at_exit(self) -> None:
        """Commit at an exit. A failure is a warning, so that it does not replace the result."""
        if self._has_failed:
            return
        try:
            try:
                self._commit_run(_FINAL_TIMEOUT_SECONDS)
            except KeyboardInterrupt:
                self._commit_run(_FINAL_TIMEOUT_SECONDS)
                raise
        except CheckpointError as error:
            warnings.warn(f"{error} The later draws are only in memory.", stacklevel=2)

    def _commit_run(self, timeout_seconds: float) -> None:
        if os.getpid() != self._owner_pid:  # a forked child has a stale copy of the run
            return
        driver = self._driver
        with defer_signals(*TERMINATION_SIGNALS):
            version = driver.state, driver.n_evaluations
            if version == self._committed_version:
                return
            snapshot = driver.take_snapshot()
            if snapshot.state.phase.verdict is None:
                timings = {STATUS_REPORT: self._get_status().get_timings()}
                snapshot = attrs.evolve(snapshot, reports={**snapshot.reports, **timings})
            try:
                self._store.write_snapshot(snapshot, timeout_seconds)
            except TypeError as error:
                raise _build_encoding_error(error) from None
            self._committed_version = version


def _build_encoding_error(error: TypeError) -> CheckpointError:
    return CheckpointError(
        f"checkpoint: {error}, which cannot be stored. Make adaptive states and the memories of "
        "stages attrs classes of numbers, strings, tuples and arrays."
    )
