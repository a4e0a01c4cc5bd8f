"""The statistical rules on chains whose properties are known."""

import numpy as np
import pytest

import demetropolis as dm
from demetropolis import diagnostics as dg

POOLED = [dm.Converged(), dm.RHat(), dm.ESS(), dm.MCSE()]
RULES = [*POOLED, dm.Coverage(), dm.Geweke(1e-4), dm.Settled()]


def parametrize_rules(rules):
    return pytest.mark.parametrize("rule", rules, ids=lambda rule: type(rule).__name__)


@parametrize_rules(RULES)
@pytest.mark.parametrize("shape", [(1, 4000, 1), (4, 3000, 5), (200, 1000, 2)])
def test_independent_draws_pass(rule, shape, draw_chains, build_series):
    verdict = rule.assess(build_series(draw_chains(shape)))
    assert verdict.stop, verdict.reason
    assert verdict.converged


@parametrize_rules(RULES)
@pytest.mark.parametrize(
    ("where", "value", "reason"),
    [
        (np.s_[:], 3.0, "q1 is constant"),
        (np.s_[2], 0.0, "q1 is stuck in chain 2"),
        (np.s_[3, 1000:], 0.0, "q1 is stuck in chain 3"),
        (np.s_[0, 2000:], np.nan, "q1 has non-finite values"),
        (np.s_[0, -1], np.inf, "q1 has non-finite values"),
    ],
)
def test_degenerate_quantity_is_named_and_never_passes(
    rule, where, value, reason, draw_chains, build_series
):
    x = draw_chains((4, 4000, 3))
    x[..., 1][where] = value
    assert rule.assess(build_series(x)) == dm.Verdict(False, reason)


def test_thinning_does_not_skip_a_nan_measure(draw_chains, build_series):
    for draw in range(3):
        x = draw_chains((4, 20_000, 1))
        x[1, draw] = np.nan
        assert "non-finite" in dm.ESS(measures=np.sum).assess(build_series(x)).reason


@parametrize_rules(RULES)
@pytest.mark.parametrize("n_draws", [0, 1, 99])
def test_too_few_draws_never_pass(rule, n_draws, build_series):
    verdict = rule.assess(build_series(np.random.default_rng(0).normal(size=(50, n_draws, 2))))
    assert not verdict.stop
    assert "too few draws" in verdict.reason


@parametrize_rules(RULES)
def test_drift_is_refused_and_named(rule, draw_chains, build_series):
    x = draw_chains((4, 3000, 30))
    x[..., 17] += np.linspace(0, 10, 3000)
    for brief in (False, True):
        verdict = rule.assess(build_series(x), brief)
        assert not verdict.stop
        assert "for q17" in verdict.reason
        assert "needs" in verdict.reason


@parametrize_rules([dm.Converged(), dm.RHat(), dm.ESS()])
@pytest.mark.parametrize("defect", ["shifted", "narrow"])
def test_screening_finds_one_unmixed_quantity_among_outliers(
    rule, defect, draw_chains, build_series
):
    x = draw_chains((4, 5000, 60), tau=3)
    x[0, :, 41] = x[0, :, 41] + 1 if defect == "shifted" else x[0, :, 41] / 4
    if defect == "narrow":
        x[1, :, 41] *= 3
    assert "q41" in rule.assess(build_series(np.exp(20 * x)), brief=True).reason
    assert not rule.assess(build_series(np.exp(20 * x))).stop


@parametrize_rules(RULES)
def test_integer_may_be_constant_or_rarely_move(rule, draw_chains, build_series):
    x = draw_chains((4, 4000, 3))
    x[..., 1:] = 5
    x[1:, 7::200, 2] = 6  # never in chain 0
    assert rule.assess(build_series(x, integer=[1, 2])).stop


@parametrize_rules(RULES)
def test_chains_stuck_at_different_integers_never_pass(rule, draw_chains, build_series):
    x = draw_chains((4, 3000, 2))
    x[..., 1] = np.array([[1], [1], [1], [2]])
    verdict = rule.assess(build_series(x, integer=[1]))
    assert not verdict.stop
    assert "q1" in verdict.reason


@parametrize_rules(RULES)
@pytest.mark.parametrize("frozen_values", [(2,), (1, 2, 3)])
@pytest.mark.parametrize("shape", [(4, 4000, 1), (200, 400, 1)])
def test_chains_frozen_at_integers_never_pass_among_chains_that_mix(
    rule, frozen_values, shape, build_series
):
    x = np.random.default_rng(0).integers(0, 5, shape).astype(float)
    assert rule.assess(build_series(x, integer=[0])).stop
    x[1 : 1 + len(frozen_values)] = np.reshape(frozen_values, (-1, 1, 1))
    assert rule.assess(build_series(x, integer=[0])) == dm.Verdict(False, "q0 is stuck in chain 1")


@parametrize_rules([dm.Converged(), dm.ESS(), dm.MCSE()])  # RHat thins too little for this
def test_integer_that_is_constant_only_in_thinned_draws_is_not_stuck(rule, build_series):
    x = (np.random.default_rng(0).random((400, 1000, 1)) < 0.12).astype(float)
    assert rule.condensed(build_series(x)).later_half().still().any()
    assert rule.assess(build_series(x, integer=[0])).stop


def test_geweke_keeps_its_level_however_many_tests(draw_chains, build_series):
    passed = [
        dm.Geweke().assess(build_series(draw_chains((8, 1500, 10), seed=s))).stop for s in range(60)
    ]
    # 80 tests at 1.96 would pass together 2% of the time. Here 3 of 60 should fail, sd 1.7.
    assert passed.count(False) <= 9


def test_geweke_has_codas_limit_for_one_test(draw_chains, build_series):
    x = draw_chains((1, 1000, 1))
    assert f"{abs(dg.geweke(x[0, :, 0])):.2f} for q0" in dm.Geweke().assess(build_series(x)).reason
    assert "below 1.96" in dm.Geweke().assess(build_series(x)).reason


def test_geweke_fails_chains_with_too_few_effective_draws(draw_chains, build_series):
    assert not any(
        dm.Geweke().assess(build_series(draw_chains((1, 300, 1), 200, seed))).stop
        for seed in range(40)
    )


def test_coverage_passes_at_its_threshold_exactly(build_series):
    x = np.tile([0.0, 1.0], 100)[None, :, None]
    x[0, :10] = 5
    assert dm.Coverage(0.9).assess(build_series(x)).stop
    x[0, 10] = 5
    assert (
        dm.Coverage(0.9).assess(build_series(x)).reason
        == "coverage 0.890 for q0 (needs at least 0.9)"
    )


def test_coverage_refuses_a_chain_that_has_only_just_begun_to_move(draw_chains, build_series):
    x = draw_chains((2, 400, 1))
    x[0, :250] = 0
    assert not dm.Coverage().assess(build_series(x)).stop


@pytest.mark.parametrize("statistic", ["mean", "sd", 0.05])
def test_absolute_mcse_uses_more_draws_than_the_default_thinning(
    statistic, draw_chains, build_series
):
    x = draw_chains((4, 50_000, 2), tau=2) * [1, 50]
    error = dg.mcse(x, statistic)[1]
    for factor, expected in [(1.3, True), (0.9, False)]:
        rule = dm.MCSE(factor * error, relative=False, statistic=statistic)
        assert rule.assess(build_series(x)).stop is expected


def check_all_draws(rule, x):
    match rule:
        case dm.RHat():
            return dg.rhat(x).max() < rule.threshold
        case dm.MCSE():
            return (dg.mcse(x) / x.std((0, 1))).max() < rule.tolerance
    enough = min(dg.ess_bulk(x).min(), dg.ess_tail(x).min()) > 1000
    return enough and (isinstance(rule, dm.ESS) or len(x) > 8 or dg.rhat(x).max() < 1.01)


@pytest.mark.parametrize(
    ("rule", "n_chains", "n_draws"),
    [
        (dm.Converged(), 4, 8300),
        (dm.Converged(), 48, 750),
        (dm.ESS(), 4, 8300),
        (dm.ESS(), 48, 750),
        (dm.MCSE(), 4, 9300),
        (dm.RHat(), 4, 3600),
        (dm.RHat(1.03), 48, 1100),
    ],
)
def test_near_the_threshold_a_thinned_pass_is_a_pass_of_all_draws(
    rule, n_chains, n_draws, draw_chains, build_series
):
    outcomes = []
    for seed in range(25):
        x = draw_chains((n_chains, n_draws, 2), tau=30, seed=seed)
        assert rule.condensed(build_series(x)).stride > 1
        outcomes.append((rule.assess(build_series(x)).stop, check_all_draws(rule, x)))
    assert (True, False) not in outcomes
    assert outcomes.count((True, True)) > outcomes.count((False, True)) / 2
    assert (False, False) in outcomes


@pytest.mark.parametrize(
    ("construct", "error", "message"),
    [
        (lambda: dm.RHat(1.0), ValueError, "RHat: threshold"),
        (lambda: dm.ESS(0), ValueError, "ESS: target"),
        (lambda: dm.MCSE(-1), ValueError, "MCSE: tolerance"),
        (lambda: dm.MCSE(statistic="median"), ValueError, "probability"),
        (lambda: dm.Coverage(90), ValueError, "Coverage: threshold"),
        (lambda: dm.Geweke(1.96), ValueError, "Geweke: alpha"),
        (lambda: dm.Geweke(first=0.6), ValueError, "overlap"),
        (lambda: dm.Converged(check_every=0), ValueError, "check_every"),
        (lambda: dm.Converged(min_draws=3), ValueError, "min_draws"),
        (lambda: dm.ESS(measures=[]), TypeError, "measures"),
        (lambda: dm.ESS(measures="mu"), TypeError, "measures"),
        (lambda: dm.ESS(measures=[(1, 2, 3)]), TypeError, "measures"),
        (lambda: dm.Settled(ess=-1), ValueError, "Settled: ess"),
        (lambda: dm.MaxIterations(1.5), ValueError, "limit"),
        (lambda: dm.MaxTime(0), ValueError, "seconds"),
        (lambda: dm.ESS() | 1000, TypeError, "MaxIterations"),
        (lambda: dm.ESS() and dm.RHat(), TypeError, "not with `and`"),
    ],
)
def test_invalid_settings_are_refused(construct, error, message):
    with pytest.raises(error, match=message):
        construct()


@parametrize_rules(POOLED)
def test_integer_value_that_thinning_skips_does_not_block(rule, draw_chains, build_series):
    x = draw_chains((4, 20_000, 2))
    x[..., 1] = 5
    x[2, -2, 1] = 6
    assert rule.assess(build_series(x, integer=[1])).stop
