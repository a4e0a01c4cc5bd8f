"""One call of `sample` or `steps`: a driver with its workers, checkpoint and status reports."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from demetropolis.checkpoint.store import CheckpointStore
from demetropolis.checkpoint.writer import CheckpointWriter, resolve_path
from demetropolis.core.arrays import Rng
from demetropolis.core.signals import handle_termination
from demetropolis.evaluation.worker_dispatcher import WorkerDispatcher, create_dispatcher
from demetropolis.external.calls import open_program_scope
from demetropolis.resume import resume_checkpoint, resume_result
from demetropolis.runtime.budget import TimeLimitExceeded, check_time_limit
from demetropolis.runtime.config import RunConfig
from demetropolis.runtime.driver import Driver
from demetropolis.runtime.reporter import StatusReporter
from demetropolis.runtime.state import Snapshot


class Session:
    """Validates its arguments at once, and acquires no resource before `open_run`.

    Args:
        config: The settings of the run.
        snapshot: The state to start from, unless the checkpoint holds the run already.
        rng: The generator of a new run. None if `snapshot` is from an earlier result.
        workers: As for `sample`.
        timeout: As for `sample`.
        checkpoint: As for `sample`.
        progress: As for `sample`.
        is_seeded: Whether the user chose the seed, and is warned if the checkpoint has another.
    """

    def __init__(
        self,
        config: RunConfig,
        snapshot: Snapshot,
        rng: Rng | None,
        *,
        workers: Any,
        timeout: float | None,
        checkpoint: Any,
        progress: bool | None,
        is_seeded: bool,
    ):
        self._store = (
            None if checkpoint is None else CheckpointStore(resolve_path("checkpoint", checkpoint))
        )
        self._dispatcher = create_dispatcher(config.model, workers, timeout)
        self._progress, self._is_seeded = progress, is_seeded
        self._previous_snapshot = snapshot if rng is None else None
        self._listeners: list[Callable[[], None]] = []
        self.driver = Driver(config, self._dispatcher, snapshot, rng)
        self._is_verified = False  # whether an earlier run has passed its checks

    @property
    def started(self) -> bool:
        """Whether the chains have their starting points, and so there is a result."""
        return self._is_verified and bool(self.driver.state.populations)

    @contextlib.contextmanager
    def open_run(self) -> Iterator[Driver]:
        """Yield the driver. Commit and release all resources however the run ends."""
        with contextlib.ExitStack() as stack:
            stack.callback(self._listeners.clear)  # they refer to the driver, which refers to them
            resources = stack.enter_context(contextlib.ExitStack())
            if self._store is not None:
                resources.enter_context(self._store.hold_lock())
            resources.enter_context(open_program_scope())
            resources.callback(self._dispatcher.close)
            if self._store is not None and self._store.has_contents():
                config, phase = self.driver.config, self.driver.state.phase
                requested = phase if self._is_seeded else None
                self.driver = resume_checkpoint(self._store, config, self._dispatcher, requested)
            elif self._previous_snapshot is not None:
                resume_result(self.driver, self._previous_snapshot, self._dispatcher)
            self._previous_snapshot = None  # the driver has its own copy of the rows
            self._is_verified = True
            reporter = StatusReporter(self.driver, self._dispatcher, self._progress)
            self._listeners.append(reporter.update_if_due)
            if self._store is not None:
                stack.enter_context(self._commit_on_exit(self._store, reporter, resources.close))
            stack.enter_context(reporter.open_reports())
            if isinstance(self._dispatcher, WorkerDispatcher):
                self._listeners.append(_create_idle_worker_check(self._dispatcher, self.driver))
            self.driver.heartbeat = self._dispatcher.heartbeat = _combine_listeners(self._listeners)
            if isinstance(self._dispatcher, WorkerDispatcher):
                stack.enter_context(_enforce_time_limit(self._dispatcher, self.driver))
            try:
                yield self.driver
            except ValueError as error:
                self._explain_failed_starts(error)
                raise

    def _explain_failed_starts(self, error: ValueError) -> None:
        """Add the failures to `error`: without a result, `reject=` would hide their cause."""
        if not self.started and (causes := self.driver.take_snapshot().state.list_journal_causes()):
            error.add_note(f"The model failed at {len(causes):,} of them, first with {causes[0]}.")

    @contextlib.contextmanager
    def _commit_on_exit(
        self, store: CheckpointStore, reporter: StatusReporter, release: Callable[[], None]
    ) -> Iterator[None]:
        checkpoint = CheckpointWriter(store, self.driver, lambda: reporter.status)
        self._listeners.append(checkpoint.commit_if_due)
        with handle_termination(checkpoint.commit_at_exit, release):
            try:
                yield
            except BaseException as error:
                # A first attempt that fails at once must not leave a file in the way of the next.
                if self.started or not isinstance(error, Exception):
                    checkpoint.commit_at_exit()
                raise
            checkpoint.commit_at_exit()


@contextlib.contextmanager
def _enforce_time_limit(dispatcher: WorkerDispatcher, driver: Driver) -> Iterator[None]:
    """Abort a step that still waits for workers after a time limit in `until` has passed."""
    heartbeat = dispatcher.heartbeat
    dispatcher.heartbeat = _combine_listeners(
        [heartbeat, lambda: check_time_limit(driver.config.until, driver.run)]
    )
    try:
        yield
    except TimeLimitExceeded as error:
        driver.abort_step(error.verdict)
        raise
    finally:
        dispatcher.heartbeat = heartbeat


def _combine_listeners(listeners: list[Callable[[], None]]) -> Callable[[], None]:
    def call_listeners() -> None:
        for listener in listeners:
            listener()

    return call_listeners


def _create_idle_worker_check(pool: WorkerDispatcher, driver: Driver) -> Callable[[], None]:
    """Return a listener that checks once, after a generation has shown the batch size."""
    first_generation, done = driver.state.generation, False

    def check_idle_workers() -> None:
        nonlocal done
        if not done and driver.state.generation > first_generation:
            done = pool.warn_of_idle_workers(driver.config.n_chains)

    return check_idle_workers
