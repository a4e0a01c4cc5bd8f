"""What a user is told when a run goes wrong."""

import attrs
import numpy as np
import pytest

import demetropolis as dm
from demetropolis.stopping.monitor import DefaultLimit

MODEL = dm.Model(lambda a, b: -0.5 * (a**2 + b**2), parameters={"a": dm.Real(), "b": dm.Real()})


def test_warning_names_a_warmup_cut_by_the_budget():
    with pytest.warns(dm.ConvergenceWarning, match="Warm-up was cut short"):
        dm.sample(MODEL, until=dm.Converged() | dm.MaxEvaluations(60), rng=1)


def test_warning_names_an_interrupt_in_warmup():
    def interrupt_run(run):
        raise KeyboardInterrupt

    with pytest.warns(dm.ConvergenceWarning, match=r"interrupted in warm-up, after \d+ evalu"):
        dm.sample(MODEL, dm.demc_zs(search=None), callback=interrupt_run, rng=1)


@pytest.mark.parametrize("initial", [None, [0.0, 0.0]])
def test_failures_that_leave_no_start_are_named(initial):
    model = dm.Model(lambda x: 1 / 0, dimension=2, reject=(Exception,))
    with pytest.raises(ValueError, match="first with ZeroDivisionError"):
        dm.sample(model, initial=initial, rng=1)


@pytest.mark.parametrize(("kind", "advised"), [(NameError, False), (RuntimeError, True)])
def test_rejecting_a_mistake_in_the_code_is_not_advised(kind, advised):
    def log_density(x):
        raise kind("oops")

    with pytest.raises(dm.SamplingError, match="oops") as caught:
        dm.sample(dm.Model(log_density, dimension=1), rng=1)
    assert ("reject=" in str(caught.value)) == advised


def test_error_in_a_measure_names_the_argument_shape():
    rule = dm.ESS(measures=lambda draw: draw["a"])
    with pytest.raises(IndexError, match=r"an array of shape \(2,\)"):
        dm.sample(MODEL, until=rule, rng=1)


def test_quantile_on_a_repeated_point_is_not_shown_as_exact():
    result = dm.sample(MODEL, rng=1)
    summary = attrs.evolve(result, draws=np.minimum(result.draws, 1.23456789)).summary()
    assert summary["a"]["95%"] == 1.23456789
    assert " 1.23 " in str(summary)


def test_best_point_is_accepted_as_initial():
    best = dm.sample(MODEL, rng=1).best
    by_point, by_best = (dm.sample(MODEL, initial=x, rng=2) for x in (best.point, best))
    np.testing.assert_array_equal(by_best.draws, by_point.draws)


def test_stop_cause_is_independent_of_the_wording():
    class Impostor(dm.StoppingCriterion):
        def should_stop(self, run):
            return run.iteration >= 5

        def reason(self, run):
            return "interrupted"

    with pytest.warns(dm.ConvergenceWarning, match="Not converged"):
        result = dm.sample(MODEL, dm.demc_zs(search=None), Impostor(), warmup=5, rng=1)
    assert result.stop_cause == "criterion"


def test_default_limit_has_its_own_cause_and_advice(monkeypatch):
    monkeypatch.setattr(
        "demetropolis.runtime.config.add_default_limit",
        lambda rule, *_, **__: rule | DefaultLimit(9),
    )
    with pytest.warns(dm.ConvergenceWarning, match="hardly mix"):
        result = dm.sample(MODEL, dm.demc_zs(search=None), warmup=5, rng=1)
    assert result.stop_cause == "default_limit"
