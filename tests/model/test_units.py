"""Quantities of astropy and pint keep their scale, or are refused."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import demetropolis as dm
from demetropolis.core.errors import ModelError

X = np.array([[1.0], [2.0]])


@pytest.fixture(scope="module", params=["astropy", "pint"])
def units(request):
    if request.param == "astropy":
        return pytest.importorskip("astropy.units")
    return pytest.importorskip("pint").UnitRegistry()


@pytest.mark.parametrize("vectorized", [False, True])
def test_dimensionless_output_keeps_its_scale(units, vectorized):
    def compute_log_density(x):
        ratio = x[..., 0] * units.km / (1 * units.m)
        return -(ratio**2), {"ratio": ratio, "pair": [ratio, ratio]}

    outcome = dm.Model(compute_log_density, 1, vectorized=vectorized).call(X)
    assert_allclose(outcome.values, [-1e6, -4e6])
    assert_allclose(outcome.derived["ratio"], [1e3, 2e3])
    assert_allclose(np.unique(outcome.derived["pair"]), [1e3, 2e3])


def test_quantity_inside_data_array_keeps_its_scale():
    xarray, units = pytest.importorskip("xarray"), pytest.importorskip("pint").UnitRegistry()
    model = dm.Model(lambda x: xarray.DataArray(x[:, 0] * units("km/m")), 1, vectorized=True)
    assert_allclose(model.call(X).values, [1e3, 2e3])


def test_table_column_keeps_its_scale():
    table = pytest.importorskip("astropy.table")
    model = dm.Model(lambda x: table.Column(x[:, 0], unit="km/m"), 1, vectorized=True)
    assert_allclose(model.call(X).values, [1e3, 2e3])


@pytest.mark.parametrize("unit", ["m", "degree"])
def test_output_with_physical_unit_is_refused(units, unit):
    quantity = 2.0 * getattr(units, unit)
    with pytest.raises(ModelError, match=r"log density.*physical unit"):
        dm.Model(lambda x: quantity, 1).call(X)
    with pytest.raises(ModelError, match=r"'y' has a physical unit"):
        dm.Model(lambda x: (0.0, {"y": quantity}), 1).call(X)


def test_dimensionless_bounds_keep_their_scale(units):
    upper = 2 * units.km / (1 * units.m)
    assert dm.Real(0, upper).domain.upper == pytest.approx(2000)
    assert_allclose(dm.Model(sum, bounds=[(0, upper)]).to_natural([0.0]), [1000])


@pytest.mark.parametrize(
    "build",
    [
        lambda u: dm.Real(500 * u.m, 2 * u.km),
        lambda u: dm.Real(0, np.array([30, 90]) * u.degree),
        lambda u: dm.Integer(0, 5 * u.m),
        lambda u: dm.Real(prior=stats.norm(1 * u.km, scale=50 * u.m)),
        lambda u: dm.Model(sum, bounds=[(500 * u.m, 2 * u.km)]),
        lambda u: dm.Model(sum, bounds=np.array([[1, 2]]) * u.km),
        lambda u: dm.steps(dm.Model(sum, 2), initial=np.array([1, 2]) * u.km),
        lambda u: dm.steps(dm.Model(sum, 2), initial=[1 * u.km, 2 * u.m]),
        lambda u: dm.steps(dm.Model(sum, 2), initial={"x": 1 * u.km}),
    ],
)
def test_input_with_physical_unit_is_refused(units, build):
    with pytest.raises(ValueError, match=r"unit.*to_value"):
        build(units)
