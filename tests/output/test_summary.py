import math
from types import SimpleNamespace
from xml.etree import ElementTree

import attrs
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import demetropolis as dm
from demetropolis import diagnostics
from demetropolis.output.summary import format_estimate

pytestmark = pytest.mark.filterwarnings("ignore::demetropolis.ConvergenceWarning")


def log_likelihood(mu, beta, k):
    derived = {"<b>&": 2 * mu, "grid": mu * np.ones((50, 60)), "tenth": 0.1, "huge": np.inf}
    return (np.nan if beta[0] > 0.9 else 0.0), derived


PARAMETERS = {"mu": stats.norm(5, 2), "beta": dm.Real(0, 1, shape=2), "k": dm.Integer(1, 5)}
MODEL = dm.Model(log_likelihood, parameters=PARAMETERS)


@pytest.fixture(scope="module")
def result():
    with pytest.warns(dm.ModelWarning):
        return dm.sample(MODEL, dm.demc_zs(search=None), 100, warmup=200, thin=5, rng=1)


def test_statistics_match_reference_values(result):
    summary, mu = result.summary(), result["mu"]
    assert summary.labels == ("mu", "beta[0]", "beta[1]", "k", "<b>&", "tenth", "huge")
    assert summary["mu"] == pytest.approx(
        {
            "mean": mu.mean(),
            "sd": mu.std(ddof=1),
            **dict(zip(["5%", "50%", "95%"], np.quantile(mu, [0.05, 0.5, 0.95]), strict=True)),
            "mcse": diagnostics.mcse(mu),
            "ess_bulk": diagnostics.ess_bulk(mu),
            "ess_tail": diagnostics.ess_tail(mu),
            "rhat": diagnostics.rhat(mu),
        }
    )
    assert summary.to_dict()["k"]["mean"] == summary.columns["mean"][3]
    assert summary.errors["95%"][0] == diagnostics.mcse(mu, 0.95)
    assert (summary["tenth"]["mean"], summary["tenth"]["sd"]) == (0.1, 0)
    assert summary["huge"]["mean"] == summary["huge"]["50%"] == np.inf
    assert list(summary) == list(summary.to_dict())


@pytest.mark.parametrize("unit", [1e-200, 1e200])
def test_statistics_scale_with_units(result, unit):
    summary = attrs.evolve(result, derived={"scaled": unit * result["mu"]}).summary()
    for column in ("mean", "sd", "95%", "mcse"):
        assert summary["scaled"][column] / unit == pytest.approx(summary["mu"][column])


def test_text_is_aligned_and_tells_how_the_run_went(result):
    summary = result.summary()
    text = str(summary)
    table = text.split("\n\n")[0].splitlines()
    assert len({len(line) for line in table}) == 1
    assert table[1].split()[:2] == [
        "mu",
        format_estimate(summary["mu"]["mean"], summary["mu"]["mcse"]),
    ]
    assert f"NOT CONVERGED: {result.diagnosis}" in text
    assert f"{result.n_evaluations:,} evaluations, {result.failures.count} failed" in text
    assert "summary(['grid'])" in text
    for move in result.moves:
        assert f"{move.acceptance_rate:.1%}" in text.partition(move.name)[2].splitlines()[0]


def test_html_escapes_names(result):
    page = ElementTree.fromstring(
        f"<div>{result.summary()._repr_html_()}</div>".replace("<br>", "<br/>")
    )
    assert page.find(".//b") is None
    assert "<b>&" in [cell.text for cell in page.iter("th")]


def test_rows_and_quantiles_are_selectable(result):
    summary = result.summary(["grid[1,2]", "beta", 0], quantiles=[0.025])
    assert summary.labels == ("grid[1, 2]", "beta[0]", "beta[1]", "mu")
    assert summary["grid[1, 2]"] == summary["mu"]
    assert summary["mu"]["2.5%"] == np.quantile(result["mu"], 0.025)
    assert "5%" not in result.summary(quantiles=()).columns


def test_large_derived_quantity_is_truncated(result):
    summary = result.thin(5).summary("grid")
    assert len(summary.labels) == len(summary.columns["rhat"]) == 3000
    assert "2,750 more rows" in str(summary)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"names": "nu"}, "'nu' is not a parameter.*derived quantities are <b>&, grid"),
        ({"names": "grid[50, 0]"}, r"only grid\[0, 0\] to grid\[49, 59\]"),
        ({"names": []}, "empty"),
        ({"quantiles": [5, 95]}, "between 0 and 1"),
    ],
)
def test_invalid_arguments_are_refused(result, options, message):
    with pytest.raises(ValueError, match=message):
        result.summary(**options)


def test_modes_are_listed_if_there_are_several(result):
    modes = [
        SimpleNamespace(point=np.array([mu, 0.5, 0.25, 3]), log_density=-mu, weight=w, n_starts=n)
        for mu, w, n in [(1.5, 0.2, 7), (8.5, 0.8, 9)]
    ]
    lines = str(attrs.evolve(result, reports={"modes": modes}).summary()).splitlines()
    for row in (["weight", "0.8", "0.2"], ["starts", "9", "7"], ["mu", "8.5", "1.5"]):
        assert row in [line.split() for line in lines]
    assert "weight" not in str(attrs.evolve(result, reports={"modes": modes[:1]}).summary())
    modes[0].weight = 1e-30
    assert "mode" not in str(attrs.evolve(result, reports={"modes": modes}).summary())


@pytest.mark.filterwarnings("error::RuntimeWarning", "ignore::demetropolis.ModelWarning")
@pytest.mark.parametrize("n_draws", [0, 1, 5, 50])
def test_single_short_chain_is_summarised(n_draws):
    result = dm.sample(MODEL, dm.RandomWalk(), n_draws, warmup=10, n_chains=1, rng=1)
    summary = result.summary()
    assert math.isnan(summary["mu"]["mean"]) == (n_draws == 0)
    assert math.isnan(summary["mu"]["rhat"]) == (n_draws < diagnostics.MIN_DRAWS)
    assert f"1 chain of {n_draws} draw" in str(summary)
    assert "nan" not in summary._repr_html_()


@pytest.mark.parametrize(
    ("value", "error", "text"),
    [
        (1.23456, 0.004, "1.235"),
        (1.23456, 0.0099, "1.23"),
        (1234.56, 30, "1230"),
        (-0.001, 0.03, "0.00"),
        (2450000.000123, 2e-5, "2450000.00012"),
        (1.2345e-12, 3e-14, "1.23e-12"),
        (9.999e-12, 3e-14, "1.000e-11"),
        (6.0221e23, 1e21, "6.02e+23"),
        (7.0, 0, "7"),
        (1.23456, math.nan, "1.235"),
        (math.nan, math.nan, "-"),
        (-math.inf, math.nan, "-inf"),
    ],
)
def test_estimate_is_rounded_to_its_error(value, error, text):
    assert format_estimate(value, error) == text


@settings(derandomize=True, deadline=None)
@given(st.floats(-1e300, 1e300), st.floats(1e-300, 1e300))
def test_rounding_loses_less_than_the_error(value, error):
    assert abs(float(format_estimate(value, error)) - value) <= max(0.6 * error, 1e-14 * abs(value))
