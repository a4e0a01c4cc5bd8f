"""Stopping rules as `sample` uses them."""

import itertools
import subprocess
import sys
import warnings

import attrs
import numpy as np
import pytest

import demetropolis as dm
from demetropolis import diagnostics as dg
from demetropolis.stopping.monitor import add_default_limit

pytestmark = pytest.mark.filterwarnings("ignore::demetropolis.ConvergenceWarning")

NORMAL = dm.Model(lambda x: -0.5 * (x * x).sum(1), dimension=2, vectorized=True)
WALK = dm.RandomWalk(1.7)
RULES = {
    "R-hat": dm.RHat(1.05),
    "bulk ESS": dm.ESS(200),
    "MCSE of the mean": dm.MCSE(0.07),
    "coverage": dm.Coverage(),
    "Geweke": dm.Geweke(),
    "tail ESS": dm.Converged(1.05, 200),
}


def run_sampler(until, warmup=0, model=NORMAL, sampler=WALK, **options):
    options = {"n_chains": 4, "rng": 1} | options
    return dm.sample(model, sampler, until, warmup=warmup, **options)


def count_draws(result):
    return result.draws.shape[1]


@attrs.frozen
class AlwaysRejected(dm.Proposal):
    def propose(self, x, donors, rng):
        return x + 1, -np.inf


@attrs.frozen
class Spy(dm.StatisticalRule):
    """Passes from `min_length` draws on, and records the lengths that it receives."""

    min_length: int
    seen: list = attrs.Factory(list)

    def condensed(self, series):
        return series

    def findings(self, series):
        _, n, size = series.values.shape
        if n not in self.seen:
            self.seen.append(n)
        return [
            dm.Finding("n", np.full(size, n), "more", np.full(size, (n + 0.5) / self.min_length))
        ]


@pytest.mark.parametrize(("statistic", "rule"), RULES.items())
def test_each_rule_ends_a_sample_without_a_warning(statistic, rule):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        result = run_sampler(rule, warmup=100)
    assert result.converged
    assert statistic in result.stop_reason
    assert "needs" not in result.stop_reason
    assert count_draws(result) >= rule.min_draws


@pytest.mark.parametrize(("statistic", "rule"), [*RULES.items(), ("R-hat", dm.Settled())])
@pytest.mark.parametrize("thin", [1, 3])
@pytest.mark.slow
def test_each_rule_ends_warmup_after_the_burn_in(statistic, rule, thin):
    result = run_sampler(20, rule, initial=np.full((4, 2), 40.0), keep_warmup=True, thin=thin)
    assert statistic in result.warmup.stop_reason
    assert count_draws(result) == 20
    assert np.abs(result.draws).max() < 6
    assert not result.converged  # what ended warm-up says nothing of the sample


def test_coverage_checks_the_whole_warmup():
    result = run_sampler(1, dm.Coverage(), initial=np.full((4, 2), 60.0), keep_warmup=True)
    assert dg.coverage(result.warmup.draws).min() >= 0.9


def test_other_rules_check_the_second_half_of_warmup():
    assert run_sampler(1, Spy(150, check_every=10)).n_warmup == 300


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_returned_draws_pass_although_a_thinned_series_was_checked(seed):
    x = run_sampler(None, warmup=200, sampler=dm.RandomWalk(0.7), rng=seed).draws
    assert x[..., 0].size > 10_000
    assert dg.rhat(x).max() < 1.01
    assert 1000 < min(dg.ess_bulk(x).min(), dg.ess_tail(x).min()) < 1300


def test_checks_are_few_and_overshoot_little():
    rule = Spy(5000)
    assert 5000 <= count_draws(run_sampler(rule)) <= 5000 * 1.02
    assert sum(rule.seen) < 10 * 5000


def test_check_every_sets_the_checked_iterations():
    rule = Spy(250, check_every=70)
    assert count_draws(run_sampler(rule)) == 280
    assert rule.seen == [140, 210, 280]


def test_and_waits_for_all_and_or_takes_the_first():
    a, b = Spy(150, check_every=10), Spy(300, check_every=10)
    assert count_draws(run_sampler(a & b)) == count_draws(run_sampler(b & a)) == 300
    assert count_draws(run_sampler(a | b)) == count_draws(run_sampler(b | a)) == 150
    assert count_draws(run_sampler(a & b | dm.MaxIterations(200))) == 200
    assert count_draws(run_sampler(a & dm.MaxIterations(217))) == 217
    assert run_sampler(0, a & b).n_warmup == 600
    assert run_sampler(0, a | b).n_warmup == 300


def test_and_needs_its_members_to_hold_at_once():
    result = run_sampler(dm.RHat(1.05) & dm.ESS(400))
    assert result.converged
    assert dg.rhat(result.draws).max() < 1.05
    assert dg.ess_bulk(result.draws).min() > 400
    assert "R-hat" in result.stop_reason
    assert "ESS" in result.stop_reason


def test_limit_inside_and_is_not_convergence():
    assert not run_sampler((Spy(9999) | dm.MaxIterations(120)) & Spy(100)).converged


def test_functions_and_subclasses_act_as_rules():
    def is_long_enough(run):
        return run.iteration >= 37

    class Enough(dm.StoppingCriterion):
        def should_stop(self, run):
            return is_long_enough(run)

    result = run_sampler(is_long_enough, warmup=Enough())
    assert (result.n_warmup, count_draws(result), result.converged) == (37, 37, False)
    assert result.stop_reason == "is_long_enough returned True at iteration 37"
    assert (
        count_draws(run_sampler(is_long_enough | dm.ESS()))
        == count_draws(run_sampler(dm.ESS() | is_long_enough))
        == 37
    )
    assert run_sampler(is_long_enough & Spy(100)).converged


def test_measures_replace_the_parameters_and_are_computed_once_per_draw():
    calls = []

    def compute_radius(x):
        calls.append(x.shape)
        return x @ x

    result = run_sampler(
        dm.RHat(1.05, measures=compute_radius) & dm.ESS(200, measures=[compute_radius]), thin=2
    )
    assert calls == [(2,)] * (4 * count_draws(result))
    assert "for compute_radius" in result.stop_reason
    assert dg.ess_bulk((result.draws**2).sum(2)) > 200


def test_measures_in_both_phases_are_computed_once_per_draw():
    calls = itertools.count()
    rule = dm.Coverage(measures={"pair": lambda x: (next(calls), x)[1]})
    result = run_sampler(rule, rule)
    assert next(calls) == 4 * (result.n_warmup + count_draws(result))
    assert "for pair[" in result.stop_reason


@pytest.mark.parametrize("measure", [lambda x: 1.0, lambda x: np.nan if x[0] > 1 else x[0]])
def test_degenerate_measure_never_passes(measure):
    result = run_sampler(dm.Coverage(measures=measure) | dm.MaxIterations(400))
    assert result.stop_reason == "reached the limit of 400 iterations"


@pytest.mark.parametrize("thin", [1, 7])
def test_limits_act_within_one_generation(thin):
    never = dm.ESS(1e6)
    assert count_draws(run_sampler(never | dm.MaxIterations(133), thin=thin)) == 133
    assert run_sampler(5, never | dm.MaxIterations(133), thin=thin).n_warmup == 133
    for until, warmup in [(never | dm.MaxEvaluations(1001), 0), (0, dm.MaxEvaluations(1001))]:
        assert 1001 <= run_sampler(until, warmup, thin=thin).n_evaluations < 1001 + 4
    result = run_sampler(never | dm.MaxEvaluations(1001), warmup=10**6, thin=thin)
    assert 1001 <= result.n_evaluations < 1001 + 4
    assert result.stop_reason == "reached the limit of 1,001 evaluations"
    assert not result.converged


@pytest.mark.parametrize("thin", [1, 7])
def test_time_limit_acts_within_one_generation(thin, monkeypatch):
    generations = []
    monkeypatch.setattr("time.monotonic", lambda: float(len(generations)))
    result = run_sampler(dm.ESS(1e6) | dm.MaxTime(45), callback=generations.append, thin=thin)
    assert len(generations) == 45
    assert result.stop_reason == "reached the time limit of 45 s"


@pytest.mark.parametrize("rule", [dm.RHat(), dm.Coverage() & (lambda run: False)])
@pytest.mark.slow
def test_every_run_ends(rule):
    model = dm.Model(lambda x: -(x[:, 0] ** 2), dimension=1, vectorized=True)
    with pytest.warns(dm.ConvergenceWarning, match="stuck in chain 0.*default limit"):
        result = run_sampler(rule, model=model, sampler=AlwaysRejected(), n_chains=80)
    assert count_draws(result) == 5000
    assert not result.converged


def test_every_warmup_ends():
    result = run_sampler(1, dm.Geweke(), sampler=AlwaysRejected(), n_chains=80, keep_warmup=True)
    assert result.warmup.stop_reason == "reached the default limit of 3,000 iterations"


def test_default_limit_exceeds_requested_lengths():
    def get_default_limit(rule):
        return add_default_limit(rule, 2, 4).members[-1].iterations

    assert get_default_limit(dm.ESS(50_000)) == 50 * get_default_limit(dm.ESS())
    assert get_default_limit(dm.ESS() & dm.MaxIterations(10**7)) > 10**7
    assert get_default_limit(dm.ESS(min_draws=10**7)) > 10**7
    bounded = dm.ESS() | dm.MaxTime(10**6)
    assert add_default_limit(bounded, 2, 4) is bounded


def test_fixed_length_run_is_checked_and_the_warning_names_the_worst_quantity():
    model = dm.Model(
        lambda a, slow: -0.5 * (a**2 + (slow / 300) ** 2),
        parameters={"a": dm.Real(), "slow": dm.Real()},
    )
    with pytest.warns(dm.ConvergenceWarning, match=r"R-hat [\d.]+ for slow.*initial=") as caught:
        result = run_sampler(300, model=model)
    assert not result.converged
    assert [warning.filename for warning in caught] == [__file__]
    assert run_sampler(4000).converged


def test_fixed_and_certain_integer_parameters_do_not_block_convergence():
    model = dm.Model(
        lambda a, g, k, j: -0.5 * (a - g) ** 2 - 200 * (k - 3) ** 2,
        parameters={"a": dm.Real(), "g": 9.81, "k": dm.Integer(1, 5), "j": dm.Integer(0, 2)},
    )
    result = run_sampler(
        dm.Converged(1.05, 200), warmup=500, model=model, sampler=dm.demc_zs(search=None)
    )
    assert result.converged
    assert (result["k"] == 3).all()
    assert set(result["j"].flat) == {0, 1, 2}


def test_integers_that_never_had_a_move_accepted_have_not_converged():
    model = dm.Model(lambda k: 0.0, parameters={"k": dm.Integer(1, 5)})
    result = run_sampler(
        dm.ESS() | dm.MaxIterations(300), model=model, sampler=AlwaysRejected(), initial=[[2]] * 4
    )
    assert not result.converged
    assert result.diagnosis == "k is constant"


@pytest.mark.parametrize("value", ["converged", dm.Converged, True])
def test_value_that_is_not_a_rule_is_refused(value):
    with pytest.raises(TypeError, match="until must be a count"):
        run_sampler(value)


def test_checking_draws_does_not_import_scipy_stats():
    code = (
        "import sys, numpy, demetropolis as dm\n"
        "from demetropolis.stopping.series import Series\n"
        "x = numpy.random.default_rng(0).normal(size=(4, 999, 1))\n"
        "for rule in dm.Converged(), dm.Geweke(), dm.MCSE():\n"
        "    rule.assess(Series(x, ['x'], numpy.array([False])))\n"
        "sys.exit('scipy.stats' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
