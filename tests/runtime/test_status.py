"""The status lines, overdue evaluations, and the status in the bar and in the command."""

import logging
import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import demetropolis as dm
from demetropolis.checkpoint import writer
from demetropolis.cli import main
from demetropolis.evaluation import backend
from demetropolis.runtime import reporter as reporter_module
from demetropolis.runtime.reporter import StatusReporter
from demetropolis.runtime.status import format_duration


class FakeClock:
    """The time of the status reports. `advance_time` runs one tick of their timer thread."""

    seconds = 0.0
    reporter = None

    def advance_time(self, seconds=1.0):
        self.seconds += seconds
        self.reporter.report_if_due()


@pytest.fixture
def clock(monkeypatch):
    clock, original_init = FakeClock(), StatusReporter.__init__

    def record_reporter(reporter, *arguments):
        original_init(reporter, *arguments)
        clock.reporter = reporter

    monkeypatch.setattr(StatusReporter, "__init__", record_reporter)
    monkeypatch.setattr(StatusReporter, "_run_timer", lambda *arguments: None)
    monkeypatch.setattr(reporter_module, "monotonic", lambda: clock.seconds)
    monkeypatch.setattr(reporter_module, "perf_counter", lambda: 0.0)
    monkeypatch.setattr(backend, "perf_counter", lambda: clock.seconds)
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    return clock


@pytest.fixture
def rare_updates(monkeypatch):
    """Makes a run of thousands of one-second evaluations quick."""
    monkeypatch.setattr(reporter_module, "get_redraw_interval", lambda: 10)
    monkeypatch.setattr(reporter_module, "_UPDATE_INTERVAL_SECONDS", 10)


@pytest.fixture
def without_handlers(monkeypatch):
    monkeypatch.setattr(logging.getLogger("demetropolis"), "propagate", False)


def sample_briefly(model, until=40, **options):
    return dm.sample(model, dm.demc_zs(search=None), until, warmup=10, rng=1, **options)


@pytest.mark.usefixtures("rare_updates")
def test_log_follows_every_phase_and_keeps_draws(
    build_named_model, clock, caplog, capsys, assert_equal_results
):
    caplog.set_level(logging.INFO, "demetropolis")
    result = dm.sample(build_named_model(clock.advance_time), rng=1)
    *statuses, last = [record.status for record in caplog.records]
    assert {status.phase for status in statuses} == {"search", "warm-up", "sampling", "audit"}
    assert capsys.readouterr().err == ""
    assert last.n_evaluations == result.n_evaluations
    assert last.best_log_density == result.best.log_density
    columns = result.summary(["mu", "sigma"]).columns
    assert last.ess == pytest.approx(min(*columns["ess_bulk"], *columns["ess_tail"]), rel=0.2)
    assert caplog.messages[-1].startswith("ended after")

    search = [status for status in statuses if status.phase == "search"][-1]
    assert search.n_evaluations >= 50
    assert search.best_log_density < 0
    assert search.is_lower_bound
    assert search.remaining_seconds == pytest.approx(1000)  # one evaluation per effective draw
    forecasts = [s.elapsed_seconds + s.remaining_seconds for s in statuses if (s.ess or 0) > 300]
    assert forecasts
    assert forecasts == pytest.approx([clock.seconds] * len(forecasts), rel=0.5)
    assert_equal_results(result, dm.sample(build_named_model(), rng=1, progress=False))


@pytest.mark.parametrize("until", [100, dm.MaxEvaluations(400)])
def test_remaining_time_of_a_limit_is_exact(build_named_model, clock, caplog, until):
    caplog.set_level(logging.INFO, "demetropolis")
    sample_briefly(build_named_model(clock.advance_time), until)
    status = caplog.records[-2].status
    assert not status.is_lower_bound
    assert status.elapsed_seconds + status.remaining_seconds == pytest.approx(clock.seconds, abs=5)


@pytest.mark.usefixtures("without_handlers")
def test_batch_job_gets_timestamped_lines_after_a_minute(build_named_model, clock, capsys):
    sample_briefly(build_named_model(lambda: clock.advance_time(0.1)))
    assert capsys.readouterr().err == ""
    clock.seconds = 0.0
    sample_briefly(build_named_model(clock.advance_time))
    lines = capsys.readouterr().err.splitlines()
    timestamp = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d demetropolis "
    headings = [re.match(f"{timestamp}(.*?): ", line)[1] for line in lines]
    assert headings[:2] == ["sampling after 60 s", "sampling after 2.0 min"]
    assert len(headings) == 3
    assert re.search(r"\d+ evaluations, best log density .*, ESS \d+, about \d+ s left", lines[1])


@pytest.mark.usefixtures("without_handlers")
def test_lines_can_be_turned_off(build_named_model, clock, capsys, caplog):
    sample_briefly(build_named_model(clock.advance_time), progress=False)
    caplog.set_level(logging.ERROR, "demetropolis")
    sample_briefly(build_named_model(clock.advance_time))
    assert capsys.readouterr().err == ""


@pytest.mark.usefixtures("without_handlers")
def test_missing_stderr_does_not_end_a_run(build_named_model, clock, monkeypatch):
    monkeypatch.setattr(sys, "stderr", None)
    assert sample_briefly(build_named_model(clock.advance_time)).draws.shape[1] == 40


def create_hanging_model(build_named_model, clock):
    """Return a model whose 30th call lasts 250 s."""
    calls = iter(range(1, 10**6))

    def wait_in_call():
        for _ in range(250 if next(calls) == 30 else 1):
            clock.advance_time()

    return build_named_model(wait_in_call)


def test_overdue_serial_evaluation_is_reported_as_its_age_doubles(build_named_model, clock, caplog):
    sample_briefly(create_hanging_model(build_named_model, clock))
    pattern = r"overdue: an evaluation has run for (.*) at mu ?=.* up to 1 s; pass timeout="
    ages = [re.match(pattern, message)[1] for message in caplog.messages]
    assert ages == ["60 s", "2.0 min", "4.0 min"]


def test_uniformly_slow_model_and_slow_callback_are_not_overdue(build_named_model, clock, caplog):
    def wait_five_minutes(run=None):
        for _ in range(5):
            clock.advance_time(60)

    sample_briefly(build_named_model(wait_five_minutes), 2)
    sample_briefly(build_named_model(), 2, callback=wait_five_minutes)
    assert caplog.messages == []


def test_hanging_worker_is_reported_with_the_utilization(clock, caplog):
    release = threading.Event()

    def compute_log_density(x):
        if x[0] == 7:
            assert release.wait(60)
        return -0.5 * x[0] ** 2

    def advance_while_hanging():
        if steps._session.driver.n_evaluations == 2 and not release.is_set():
            for _ in range(60):
                clock.advance_time(2)
            release.set()

    caplog.set_level(logging.INFO, "demetropolis")
    with ThreadPoolExecutor(4) as executor:
        model, initial = dm.Model(compute_log_density, 1), [[7], [0], [1]]
        with dm.steps(model, dm.demc_zs(search=None), initial=initial, workers=executor) as steps:
            steps._session._listeners.append(advance_while_hanging)
            next(steps)
    assert "overdue: an evaluation has run for 60 s on a worker" in caplog.text
    assert re.search(r"search after 60 s: .* workers 25% busy", caplog.text)


def test_timer_thread_reports_while_the_model_blocks(build_named_model, caplog, monkeypatch):
    monkeypatch.setattr(reporter_module, "SAMPLE_INTERVAL_SECONDS", 0.001)
    caplog.set_level(logging.INFO, "demetropolis")
    has_logged = threading.Event()
    monkeypatch.setattr(caplog.handler, "flush", has_logged.set)
    sample_briefly(build_named_model(lambda: has_logged.wait(60)))
    assert caplog.records[0].threadName == "demetropolis-status"
    assert caplog.records[0].status.n_evaluations == 0
    assert "demetropolis-status" not in [thread.name for thread in threading.enumerate()]


@pytest.mark.usefixtures("rare_updates")
def test_bar_shows_the_search_without_a_percentage(build_named_model, clock, capsys):
    dm.sample(
        build_named_model(clock.advance_time), dm.demc_zs(), 5, warmup=2, rng=1, progress=True
    )
    last_line = [line for line in capsys.readouterr().err.split("\r") if "search" in line][-1]
    assert re.match(r"search \d\d:\d\d, [\d,]+ evaluations, best -\d.*, >\d+ s left", last_line)


def test_summary_shows_the_status_during_the_search(
    build_named_model, clock, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr(writer, "MIN_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(writer, "INTERVAL_PER_COMMIT_DURATION", 0)
    path = tmp_path / "run.db"

    def summarize_then_interrupt():
        clock.advance_time()
        if clock.seconds == 21:
            assert main(["summary", str(path)]) == 0
            raise KeyboardInterrupt

    dm.sample(build_named_model(summarize_then_interrupt), rng=1, checkpoint=path, progress=False)
    _, status, best_point = capsys.readouterr().out.splitlines()
    assert re.match(r"search after 20 s: 20 evaluations, best .*, at least 17 min left", status)
    assert best_point.startswith("Best point: mu")


@pytest.mark.parametrize(
    ("seconds", "expected"), [(0, "0 s"), (119, "119 s"), (150, "2.5 min"), (90_000, "25 h")]
)
def test_duration_has_a_legible_unit(seconds, expected):
    assert format_duration(seconds) == expected


def test_status_gives_the_cause_while_all_evaluations_fail(tmp_path, capsys):
    calls = []

    def fail_then_interrupt(x):
        calls.append(x)
        raise KeyboardInterrupt if len(calls) > 20 else ArithmeticError("no forcing data")

    model = dm.Model(fail_then_interrupt, 1, reject=ArithmeticError)
    with pytest.raises(KeyboardInterrupt):
        dm.sample(model, checkpoint=tmp_path / "run.db")
    assert main(["summary", str(tmp_path / "run.db")]) == 0
    assert "the first failure was ArithmeticError: no forcing data" in capsys.readouterr().out
