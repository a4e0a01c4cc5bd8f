"""A run that is stopped anywhere resumes with the draws of an uninterrupted one."""

import itertools
import pickle
import sys
import time

import attrs
import numpy as np
import pytest
from scipy import stats

import demetropolis as dm

UNTIL = dm.Converged() | dm.MaxIterations(8)


@pytest.fixture
def _skip_model_check(monkeypatch):
    """For tests that count calls: the check's evaluations do not belong to the run."""
    monkeypatch.setattr("demetropolis.resume.check_model", lambda *arguments: None)


def create_failing_callback(call, error, seconds=0.0):
    """Return a callback that raises `error` at call number `call`, and its call counter."""
    calls = itertools.count(1)

    def on_call():
        time.sleep(seconds)
        if next(calls) == call:
            raise error

    return on_call, calls


def run_with_interrupt(line, run_sampler):
    """Runs with Ctrl-C at the given line of the runtime's own code. Also counts those lines."""
    lines = itertools.count(1)

    def trace_lines(frame, event, argument):
        if not frame.f_globals.get("__name__", "").startswith("demetropolis.runtime."):
            return None
        if event == "line" and next(lines) == line:
            raise KeyboardInterrupt
        return trace_lines

    before = sys.gettrace()
    sys.settrace(trace_lines)
    try:
        return run_sampler(), next(lines)
    except KeyboardInterrupt:
        return None, line
    finally:
        sys.settrace(before)


@pytest.mark.slow
@pytest.mark.parametrize("keep_warmup", [False, True])
def test_run_resumes_after_an_interrupt_at_any_line(
    build_named_model, build_custom_ensemble, assert_equal_results, keep_warmup
):
    model, sampler = build_named_model(), build_custom_ensemble()

    def run_sampler():
        return dm.sample(model, sampler, UNTIL, rng=1, thin=2, keep_warmup=keep_warmup)

    expected, n_lines = run_with_interrupt(0, run_sampler)
    assert expected.n_warmup == 14  # 6, then 4 of a provisional sample, then 4 more
    parts = [
        run_with_interrupt(line, run_sampler)[0]
        for line in np.linspace(1, n_lines, 150).astype(int)
    ]
    parts = [part for part in parts if part is not None]
    assert len(parts) > 50
    for part in parts:
        assert_equal_results(dm.sample(model, until=UNTIL, initial=part), expected)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_checkpoint_resumes_after_an_interrupt_at_any_line(
    build_named_model, build_custom_ensemble, assert_equal_results, tmp_path, monkeypatch
):
    from demetropolis.checkpoint import writer

    monkeypatch.setattr(writer, "MIN_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(writer, "INTERVAL_PER_COMMIT_DURATION", 0)
    model, sampler, paths = (
        build_named_model(),
        build_custom_ensemble(2),
        (tmp_path / f"{i}.db" for i in itertools.count()),
    )
    expected = dm.sample(model, sampler, 2, rng=1)

    def run_sampler():
        return dm.sample(model, sampler, 2, rng=1, checkpoint=path)

    path = next(paths)
    n_lines = run_with_interrupt(0, run_sampler)[1]
    for line in np.linspace(1, n_lines, 15).astype(int):
        path = next(paths)
        run_with_interrupt(line, run_sampler)
        assert_equal_results(run_sampler(), expected)


def test_interrupt_warns_and_sets_the_stop_reason(build_named_model):
    on_call, _ = create_failing_callback(100, KeyboardInterrupt)
    with pytest.warns(dm.ConvergenceWarning, match="interrupted"):
        result = dm.sample(
            build_named_model(on_call), dm.demc_zs(search=None), 100, warmup=5, rng=1
        )
    assert result.stop_reason == "interrupted"
    assert 0 < result.draws.shape[1] < 100


@pytest.mark.parametrize("call", [20, 57])  # within a stage's large batch, and a generation
@pytest.mark.usefixtures("_skip_model_check")
def test_slow_model_evaluates_no_point_twice(
    build_named_model, build_custom_ensemble, assert_equal_results, call, monkeypatch
):
    monkeypatch.setattr("demetropolis.evaluation.backend.Dispatcher._target_chunk_seconds", 1e-4)
    on_call, calls = create_failing_callback(call, KeyboardInterrupt, seconds=2e-4)
    model = build_named_model(on_call)
    part = dm.sample(model, build_custom_ensemble(), 3, rng=1)
    assert part.n_evaluations == call - 1
    expected = dm.sample(model, until=3, initial=part)
    assert next(calls) - 1 == expected.n_evaluations + 1  # and the one that was cut short
    assert_equal_results(
        expected, dm.sample(build_named_model(), build_custom_ensemble(), 3, rng=1)
    )


@pytest.mark.usefixtures("_skip_model_check")
def test_step_survives_repeated_interrupts(
    build_named_model, build_custom_ensemble, assert_equal_results
):
    calls = itertools.count(1)

    def on_call():
        if next(calls) % 29 == 0:
            raise KeyboardInterrupt

    model = build_named_model(on_call)
    result = dm.sample(model, build_custom_ensemble(20), 5, rng=1)
    while result.stop_reason == "interrupted":
        result = dm.sample(model, until=5, initial=result)
    assert_equal_results(
        result, dm.sample(build_named_model(), build_custom_ensemble(20), 5, rng=1)
    )


def test_failed_run_resumes_with_the_fixed_model(build_named_model, assert_equal_results):
    on_call, _ = create_failing_callback(50, ZeroDivisionError)
    with pytest.raises(dm.SamplingError) as caught:
        dm.sample(build_named_model(on_call), dm.dream_zs(search=None), 30, warmup=5, rng=1)
    continued = dm.sample(build_named_model(), until=30, initial=caught.value.result)
    assert_equal_results(
        continued, dm.sample(build_named_model(), dm.dream_zs(search=None), 30, warmup=5, rng=1)
    )


@pytest.mark.parametrize("until", [40, dm.ESS(50), UNTIL, dm.MaxEvaluations(300)])
@pytest.mark.usefixtures("_skip_model_check")
def test_finished_run_is_returned_unchanged(build_named_model, assert_equal_results, until):
    on_call, calls = create_failing_callback(0, None)
    model = build_named_model(on_call)
    first = dm.sample(model, dm.demc_zs(search=None), until, warmup=20, rng=1)
    assert_equal_results(dm.sample(model, until=until, initial=first), first)
    assert next(calls) - 1 == first.n_evaluations


def test_raised_limit_keeps_the_schedule_of_checks(build_named_model, assert_equal_results):
    model, test = build_named_model(), dm.ESS(100)
    expected = dm.sample(
        model, dm.demc_zs(search=None), test | dm.MaxIterations(9000), warmup=50, rng=1
    )
    part = dm.sample(model, dm.demc_zs(search=None), test | dm.MaxIterations(133), warmup=50, rng=1)
    assert_equal_results(
        dm.sample(model, until=test | dm.MaxIterations(9000), initial=part), expected
    )


def test_keeping_warmup_changes_nothing_that_a_reopened_warmup_sees(
    build_named_model, build_custom_ensemble
):
    def record_progress(keep):
        runs = dm.steps(
            build_named_model(), build_custom_ensemble(), UNTIL, rng=1, keep_warmup=keep
        )
        return [(run.warming_up, run.draws.shape[1]) for run in runs]

    assert record_progress(True) == record_progress(False)


def test_pickled_result_resumes_with_its_sampler(build_named_model, assert_equal_results):
    part = pickle.loads(
        pickle.dumps(dm.sample(build_named_model(), dm.dream_zs(search=None), 5, warmup=9, rng=1))
    )
    expected = dm.sample(build_named_model(), dm.dream_zs(search=None), 20, warmup=9, rng=1)
    assert_equal_results(
        dm.sample(build_named_model(), dm.dream_zs(search=None), 20, initial=part), expected
    )
    with pytest.raises(ValueError, match="keep_adapting was False and is now True"):
        dm.sample(
            build_named_model(),
            attrs.evolve(dm.dream_zs(search=None), keep_adapting=True),
            20,
            initial=part,
        )


def test_result_does_not_resume_with_another_density(build_named_model):
    part = dm.sample(build_named_model(), dm.demc_zs(search=None), 5, warmup=5, rng=1)
    with pytest.raises(ValueError, match=r"log density at mu=.* was .* and is now"):
        dm.sample(build_named_model(shift=1), until=10, initial=part)


def test_budget_interrupts_update_and_review_but_not_finish(build_named_model):
    class Greedy(dm.WarmupStage):
        def update(self, memory, population, warmup):
            while True:
                warmup.target(population.state.x)

        def finish(self, memory, population, warmup):
            return attrs.evolve(population, state=warmup.target(population.state.x))

    ensemble = attrs.evolve(dm.demc_zs(), stages=[Greedy()])
    result = dm.sample(build_named_model(), ensemble, dm.MaxEvaluations(300), rng=1)
    # Within one generation. Counts skip, as a snooker move from its own anchor is not evaluated.
    assert result.n_evaluations in range(300, 303)
    assert result.draws.shape[1] in range(45, 51)

    class Reviewer(dm.WarmupStage):
        def ready(self, memory):
            return True

        def review(self, memory, population, warmup):
            return (memory or 0) + len(warmup.target(population.state.x))

        def report(self, memory):
            return {"reviewed": memory}

    ensemble = attrs.evolve(dm.demc_zs(), stages=[Reviewer()])
    result = dm.sample(
        build_named_model(), ensemble, dm.Converged() | dm.MaxEvaluations(303), rng=1
    )
    assert 60 < result.reports["reviewed"] <= 303 / 4  # as many as the chains, up to the half


def test_two_runs_from_one_generator_differ(build_named_model):
    rng = np.random.default_rng(1)
    a, b = (
        dm.sample(build_named_model(), dm.demc_zs(search=None), 5, warmup=0, rng=rng)
        for _ in range(2)
    )
    assert not np.array_equal(a.draws, b.draws)


@pytest.mark.parametrize(
    ("name", "value"),
    [("workers", 0), ("workers", "4"), ("workers", True), ("checkpoint", 3), ("thin", 0)],
)
def test_steps_checks_its_arguments_before_the_first_step(build_named_model, name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        dm.steps(build_named_model(), **{name: value})


class ExpensiveStart(dm.WarmupStage):
    """Needs 200 evaluations to start, and reports whether it did."""

    def start(self, population, warmup):
        return population, len(warmup.target(warmup.draw_starts(warmup.rng, 200)))

    def report(self, memory):
        return {"started": memory}


@pytest.mark.parametrize("tempering", [None, dm.Tempering([1, 3])])
@pytest.mark.parametrize("warmup", [None, 40])
@pytest.mark.parametrize("until", [20, dm.MaxEvaluations(1000)])
def test_resuming_starts_the_stages_that_the_budget_skipped(
    build_named_model, assert_equal_results, tmp_path, tempering, warmup, until
):
    def sample_until(rule):
        path = tmp_path / "run.db"
        return dm.sample(build_named_model(), sampler, rule, warmup=warmup, rng=1, checkpoint=path)

    sampler = attrs.evolve(dm.demc_zs(), stages=[ExpensiveStart()], tempering=tempering)
    first = sample_until(dm.MaxEvaluations(60))
    assert "started" not in first.reports
    assert_equal_results(sample_until(dm.MaxEvaluations(60)), first)
    second = sample_until(until)
    assert second.reports["started"] == 200
    assert second.n_warmup > first.n_warmup
    assert_equal_results(dm.load(tmp_path / "run.db"), second)


@pytest.mark.parametrize(("preset", "until"), [(dm.auto, None), (dm.demc_zs, dm.ESS(200))])
@pytest.mark.parametrize("budget", [10, 60, 300])
def test_run_stopped_by_a_small_budget_resumes_at_the_cost_of_a_new_one(
    preset, until, budget, assert_mean
):
    scales = np.array([0.01, 0.1, 10])
    model = dm.Model(lambda x: -0.5 * (((x - 3) / scales) ** 2).sum(1), 3, vectorized=True)
    first = dm.sample(model, preset(), dm.MaxEvaluations(budget), rng=1)
    resumed, new = (
        dm.sample(model, until=until, initial=first),
        dm.sample(model, preset(), until, rng=1),
    )
    assert resumed.converged
    assert_mean(resumed.draws[..., 0], 3)
    assert resumed.n_evaluations < 2 * new.n_evaluations + budget


@pytest.mark.parametrize("interrupted_call", [0, 20, 57, 200])
def test_best_is_the_best_evaluation_of_the_whole_run(
    build_custom_ensemble, tmp_path, interrupted_call, monkeypatch
):
    monkeypatch.setattr(
        "demetropolis.evaluation.backend.Dispatcher._target_chunk_seconds", 0
    )  # journals each point
    prior, log_densities, path = stats.expon(), [], tmp_path / "run.db"
    on_call, _ = create_failing_callback(interrupted_call, KeyboardInterrupt)

    def log_likelihood(a, b):
        on_call()
        log_densities.append(-(a**2) - (b - 2) ** 2 + prior.logpdf(b))
        return -(a**2) - (b - 2) ** 2

    model = dm.Model(log_likelihood, parameters={"a": dm.Real(), "b": prior})
    for until in (40, 50):
        result = dm.sample(model, build_custom_ensemble(), until, thin=2, rng=1, checkpoint=path)
        for view in (result, dm.load(path), result.drop(0)):
            assert view.best.log_density == pytest.approx(max(log_densities), abs=1e-12)
    np.testing.assert_allclose(model.to_natural(result.state.best.x[0]), result.best.point)
