"""The contract of every diagnostic: shapes, invariance to units, and NaN for degenerate draws."""

import subprocess
import sys
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from demetropolis import diagnostics as dg

pytestmark = pytest.mark.filterwarnings("error")

POOLED = {
    "rhat": dg.rhat,
    "rhat_split": partial(dg.rhat, method="split"),
    "rhat_classic": partial(dg.rhat, method="classic"),
    "ess_bulk": dg.ess_bulk,
    "ess_tail": dg.ess_tail,
    "mcse_mean": dg.mcse,
    "mcse_sd": partial(dg.mcse, statistic="sd"),
    "mcse_median": partial(dg.mcse, statistic=0.5),
}
PER_CHAIN = {"coverage": dg.coverage, "geweke": dg.geweke}
SERIES = {"coverage_curve": dg.coverage_curve, "geweke_series": lambda x: dg.geweke_series(x, 3).z}
ANY_CHAINS = POOLED | PER_CHAIN | SERIES
ALL = ANY_CHAINS | {"rhat_nested": partial(dg.rhat_nested, superchains=[0, 0, 1, 1, 1])}


def draw_normal(*shape):
    return np.random.default_rng(0).standard_normal(shape)


@pytest.mark.parametrize("name", ALL)
def test_trailing_axes_are_computed_separately(name):
    draws = draw_normal(5, 201, 2, 3)
    batched = ALL[name](draws)
    for i, j in np.ndindex(2, 3):
        assert_allclose(batched[..., i, j], ALL[name](draws[..., i, j]), strict=True)


def test_results_do_not_depend_on_blocking():
    draws = draw_normal(5, 3000, 13)
    draws[..., 6] = 0
    assert_allclose(dg.ess_bulk(draws), [dg.ess_bulk(draws[..., k]) for k in range(13)])


@pytest.mark.parametrize("name", POOLED)
def test_single_chain_gives_a_float(name):
    chain = draw_normal(200)
    value = POOLED[name](list(chain))
    assert type(value) is float
    assert value > 0
    assert value == POOLED[name](chain[None])


@pytest.mark.parametrize("name", PER_CHAIN | SERIES)
def test_chains_are_computed_separately(name):
    draws = draw_normal(3, 200)
    draws[1] = 0.1
    values = ALL[name](draws)
    assert_array_equal(values, [ALL[name](chain) for chain in draws], strict=True)
    assert np.isnan(values[1]).all()
    assert np.isfinite(values[[0, 2]]).all()


@pytest.mark.parametrize(
    ("mean", "sd"), [(0, 1e-9), (0, 1e9), (2.45e6, 1e-3), (0, 1e-200), (0, 1e200)]
)
@pytest.mark.parametrize("name", ALL)
def test_units_do_not_matter(name, mean, sd):
    # An odd total. With an even one, rounding decides whether the two middle draws tie in their
    # distance from the median, which moves the fifth decimal of rank R-hat, in R as well.
    draws = draw_normal(5, 301, 2)
    unit = sd if name.startswith("mcse") else 1
    # At 2.45e6, floats resolve only 5e-7 of this standard deviation.
    tolerance = 1e-5 if mean else 1e-9
    assert_allclose(ALL[name](mean + sd * draws) / unit, ALL[name](draws), tolerance, tolerance)


@pytest.mark.parametrize("name", ALL)
def test_degenerate_quantity_does_not_affect_the_others(name):
    draws = draw_normal(5, 200, 6)
    draws[..., 1] = 0.1
    draws[..., 2] = np.arange(5)[:, None] / 10
    draws[:, 7, 3:] = np.nan, np.inf, -np.inf
    before = draws.copy()
    values = ALL[name](draws)
    assert_allclose(values[..., 0], ALL[name](draws[..., 0]))
    assert np.isnan(values[..., 1:]).all()
    assert_array_equal(draws, before)


@pytest.mark.parametrize("n", [0, 1, 2, dg.MIN_DRAWS - 1])
@pytest.mark.parametrize("name", ANY_CHAINS)
def test_too_few_draws_give_nan(name, n):
    values = ALL[name](draw_normal(5, n, 3))
    assert values.shape[-1] == 3
    assert np.isnan(values).all()


@pytest.mark.parametrize("name", POOLED)
def test_min_draws_give_finite_values(name):
    assert np.isfinite(POOLED[name](draw_normal(2, dg.MIN_DRAWS, 20))).all()


@pytest.mark.parametrize("name", ALL)
def test_invalid_draws_are_refused(name):
    with pytest.raises(ValueError, match="must have shape"):
        ALL[name](1.0)
    with pytest.raises(ValueError, match="no chains"):
        ALL[name](np.empty((0, 100)))
    with pytest.raises(TypeError, match="real numbers"):
        ALL[name](["a", "b"])


def test_flaws_gives_the_reasons():
    draws = draw_normal(5, 50, 5)
    draws[..., 1] = 3
    draws[2:, :, 2] = 3
    draws[0, 0, 3] = np.nan
    draws[..., 4] = np.arange(5)[:, None]
    assert dg.flaws(draws) == [
        None,
        "is constant",
        "is stuck in chain 2",
        "has non-finite values",
        "is stuck in chain 0",
    ]
    assert dg.flaws(draws[:, : dg.MIN_DRAWS - 1]) == ["has too few draws"] * 5
    assert dg.flaws(draws[0, :, 0]) == [None]


def test_importing_loads_no_heavy_package():
    code = (
        "import sys, demetropolis.diagnostics, demetropolis.output.diagnostic_plots;"
        "print(sorted({'scipy', 'arviz_stats', 'matplotlib'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
