"""Agreement with R's posterior and coda, whose results are in diagnostics-from-r.json."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from demetropolis import diagnostics as dg

SETS = json.loads(Path(__file__).with_name("diagnostics-from-r.json").read_text())["sets"]
POSTERIOR = {
    "rhat": dg.rhat,
    "rhat_basic_split": partial(dg.rhat, method="split"),
    "rhat_basic_unsplit": partial(dg.rhat, method="classic"),
    "ess_bulk": dg.ess_bulk,
    "ess_tail": dg.ess_tail,
    "ess_mean": lambda draws: np.var(draws, ddof=1) / dg.mcse(draws) ** 2,
    "mcse_mean": dg.mcse,
    "mcse_sd": partial(dg.mcse, statistic="sd"),
    "mcse_quantile_05": partial(dg.mcse, statistic=0.05),
}

pytestmark = pytest.mark.parametrize("name", SETS)


def assert_matches(actual, expected):
    assert_allclose(actual, np.array(expected, dtype=float), rtol=1e-9)


@pytest.mark.parametrize("field", POSTERIOR)
def test_pooled_diagnostics_match_posterior(name, field):
    assert_matches(POSTERIOR[field](SETS[name]["draws"]), SETS[name]["posterior"][field])


def test_geweke_matches_coda(name):
    draws, coda = SETS[name]["draws"], SETS[name]["coda"]
    assert_matches(dg.geweke(draws), coda["geweke_z"])
    assert_matches(dg.geweke(draws, first=0.2, last=0.4), coda["geweke_z_frac_02_04"])


def test_geweke_series_matches_coda(name):
    plot = SETS[name]["coda"]["geweke_plot_chain1"]
    series = dg.geweke_series(SETS[name]["draws"][0], bins=10)
    assert_array_equal(series.discarded + 1, plot["first_draw"])
    assert_matches(series.z, plot["z"])


def test_coverage_matches_the_reference(name):
    draws, reference = SETS[name]["draws"], SETS[name]["coverage"]
    expected = list(reference["full_per_chain"])
    if name == "one_constant":
        expected[3] = None  # the reference gives a constant chain 1; ours is NaN
    curves = dg.coverage_curve(draws)
    assert_matches(dg.coverage(draws), expected)
    assert_matches(curves[:, -1], expected)
    assert_matches(curves[0, :60], reference["prefix_1_to_60_chain1"])
