"""Keeps a run's `RunStatus` up to date, and passes it to the progress bar and the log."""

import contextlib
import logging
import sys
import threading
from collections.abc import Iterator
from time import monotonic, perf_counter, strftime

import attrs

from demetropolis.evaluation.backend import Dispatcher
from demetropolis.runtime.activity import SAMPLE_INTERVAL_SECONDS, ActivitySampler, is_auditing
from demetropolis.runtime.driver import Driver
from demetropolis.runtime.forecast import Forecaster
from demetropolis.runtime.progress import ProgressBar, get_redraw_interval, is_interactive
from demetropolis.runtime.status import PhaseName, RunStatus, build_status, estimate_ess

# Lines are a tenth of the elapsed time apart, within these limits: about 150 lines a day.
_MIN_LINE_SECONDS, _MAX_LINE_SECONDS, _LINE_INTERVAL_FRACTION = 60.0, 600.0, 0.1
_NOMINAL_UPDATE_SECONDS = 0.002  # slower updates are spaced in proportion to their cost
_UPDATE_INTERVAL_SECONDS, _MAX_UPDATE_INTERVAL_SECONDS = 1.0, 10.0  # without a bar; empirical
_ESS_UPDATE_GROWTH = 1.05  # of the number of draws; empirical

_logger = logging.getLogger("demetropolis")


class StatusReporter:
    """Reports on the run of `driver`.

    The driver's thread calls `update_if_due`, which alone reads the run's state. A timer thread
    calls `report_if_due`, so that lines appear while an evaluation blocks the driver.

    Args:
        driver: The run.
        dispatcher: Runs its evaluations.
        progress: As for `sample`.

    Attributes:
        status: The latest status.
    """

    def __init__(self, driver: Driver, dispatcher: Dispatcher, progress: bool | None):
        self._driver, self._dispatcher = driver, dispatcher
        self._sampler, self._forecaster = ActivitySampler(dispatcher), Forecaster(driver.config)
        self._has_bar = is_interactive() if progress is None else progress
        self._bar: ProgressBar | None = None
        self._is_batch_job = progress is None and not self._has_bar
        self._start_time = self._next_update_time = monotonic()
        self._next_line_seconds = _MIN_LINE_SECONDS
        self._ess: float | None = None
        self._ess_rows = range(0)  # the rows from which `_ess` was computed
        self._thread_id = threading.get_ident()
        self.status = RunStatus(phase=PhaseName.SEARCH.value, n_evaluations=0)
        self._reported_phase: str | None = None

    @contextlib.contextmanager
    def open_reports(self) -> Iterator[None]:
        """Run the timer thread within the block, and report the last status after it."""
        stop_event = threading.Event()
        timer = threading.Thread(
            target=self._run_timer, args=[stop_event], name="demetropolis-status", daemon=True
        )
        self._bar = ProgressBar() if self._has_bar else None
        try:
            self.update_if_due()
            timer.start()
            yield
        finally:
            stop_event.set()
            # The garbage collector may close a run in any thread.
            if timer.is_alive() and timer is not threading.current_thread():
                timer.join()
            if self._bar or _is_logging_configured(logging.INFO) or self._uses_stderr():
                self._ess_rows = range(0)
                self._update_status()
                self._write_status_line(self.status)
            if self._bar is not None:
                self._bar.close()

    def update_if_due(self) -> None:
        """Update `status` and the bar, unless that has just been done."""
        if (now := monotonic()) >= self._next_update_time:
            self._sampler.worker_count = self._dispatcher.concurrency
            start_time = perf_counter()
            self._update_status()
            slowdown = max((perf_counter() - start_time) / _NOMINAL_UPDATE_SECONDS, 1)
            interval = get_redraw_interval() if self._has_bar else _UPDATE_INTERVAL_SECONDS
            self._next_update_time = now + min(slowdown * interval, _MAX_UPDATE_INTERVAL_SECONDS)

    def report_if_due(self) -> None:
        """Report overdue evaluations, and the status if a line is due or the phase is new."""
        now = monotonic()
        for message in self._sampler.take_sample(self._thread_id, now):
            self._write_line(logging.WARNING, message)
        status, elapsed_seconds = self._add_activity(self.status), now - self._start_time
        if elapsed_seconds >= self._next_line_seconds:
            interval = min(_LINE_INTERVAL_FRACTION * elapsed_seconds, _MAX_LINE_SECONDS)
            self._next_line_seconds = elapsed_seconds + max(interval, _MIN_LINE_SECONDS)
        elif status.phase == self._reported_phase:
            return
        self._reported_phase = status.phase
        self._write_status_line(status)

    def _run_timer(self, stop_event: threading.Event) -> None:
        while not stop_event.wait(SAMPLE_INTERVAL_SECONDS):
            self.report_if_due()

    def _update_status(self) -> None:
        self._thread_id = threading.get_ident()  # `steps` may be advanced by any thread
        snapshot = self._driver.take_snapshot()
        state, ess_rows = snapshot.state, self._ess_rows
        rows = range(0) if state.phase.warming_up else range(state.phase.first_row, state.n_rows)
        if rows.start != ess_rows.start or not 0 < len(rows) < _ESS_UPDATE_GROWTH * len(ess_rows):
            self._ess, self._ess_rows = estimate_ess(snapshot), rows
        status = build_status(snapshot, self._ess)
        status = self._forecaster.add_forecast(status, self._driver.run, monotonic())
        self.status = self._add_activity(status)
        if self._bar is not None:
            self._bar.show_status(self.status)

    def _add_activity(self, status: RunStatus) -> RunStatus:
        """Return `status` with the fields that change while the driver is blocked."""
        return attrs.evolve(
            status,
            phase=PhaseName.AUDIT.value if is_auditing(self._thread_id) else status.phase,
            elapsed_seconds=monotonic() - self._start_time,
            utilization=self._sampler.utilization,
        )

    def _uses_stderr(self) -> bool:
        return self._is_batch_job and monotonic() - self._start_time >= _MIN_LINE_SECONDS

    def _write_status_line(self, status: RunStatus) -> None:
        self._write_line(logging.INFO, status.format_line(), status)

    def _write_line(self, log_level: int, message: str, status: RunStatus | None = None) -> None:
        """Log `message` or, if the application has not configured that, show it by default."""
        if _is_logging_configured(log_level):
            _logger.log(log_level, "%s", message, extra={"status": status})
            return
        line = f"{strftime('%Y-%m-%d %H:%M:%S')} demetropolis {message}"
        if self._bar is not None and log_level >= logging.WARNING:
            self._bar.write_line(line)
        elif self._uses_stderr():
            # A missing, closed or full stream must not end the run.
            with contextlib.suppress(AttributeError, OSError, ValueError):
                sys.stderr.write(f"{line}\n")
                sys.stderr.flush()


def _is_logging_configured(log_level: int) -> bool:
    """Return True if the application handles `log_level`, or has set our logger's level."""
    if _logger.isEnabledFor(log_level):
        return _logger.hasHandlers()
    return _logger.level != logging.NOTSET
