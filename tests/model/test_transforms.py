import numpy as np
import pytest
from scipy import stats

from demetropolis.model import Integer, Model, Real

pytestmark = pytest.mark.filterwarnings("error")

MIXED = Model(sum, bounds=[(0, 1), (2, None), (None, None), (-7, 3), (None, -1)])


def build_named_model(**parameters):
    return Model(lambda **p: 0.0, parameters=parameters)


def test_round_trip_with_leading_axes_draws_nothing():
    rng = np.random.default_rng(0)
    z = rng.standard_normal((4, 7, 5))
    state = rng.bit_generator.state
    x, log_jacobian = MIXED.constrain(z)
    np.testing.assert_allclose(MIXED.to_unconstrained(x, rng), z, atol=1e-11)
    assert rng.bit_generator.state == state
    np.testing.assert_array_equal(MIXED.to_natural(z[1, 2]), x[1, 2])
    assert MIXED.log_jacobian(z[1, 2]) == pytest.approx(log_jacobian[1, 2])


def test_jacobian_matches_finite_differences():
    z = np.random.default_rng(0).standard_normal((50, 5))
    derivatives = (MIXED.to_natural(z + 1e-5) - MIXED.to_natural(z - 1e-5)) / 2e-5
    np.testing.assert_allclose(
        MIXED.log_jacobian(z), np.log(abs(derivatives)).sum(axis=1), atol=1e-6
    )


@pytest.mark.parametrize("parameter", [Real(-3, 8), Real(1e300, 1.7e308), Integer(1, 6)])
def test_flat_prior_is_a_standard_normal(parameter):
    model = build_named_model(a=parameter)
    z = np.linspace(-6, 6, 101)[:, None]
    x, log_jacobian = model.constrain(z)
    np.testing.assert_allclose(model.log_prior(x) + log_jacobian, stats.norm.logpdf(z[:, 0]))


@pytest.mark.parametrize(
    ("bounds", "centre", "step"),
    [
        ((-1e12, 1e12), 5.0, 1e-6),
        ((0, 1e12), 1.0, 1e-6),
        ((-1e12, 0), -1.0, 1e-6),
        ((0, 1), 1e-200, 1e-206),
    ],
)
def test_transform_is_precise_near_bounds_and_midpoint(bounds, centre, step):
    model = Model(sum, bounds=[bounds])
    x = centre + step * np.arange(10.0)[:, None]
    back = model.to_natural(model.to_unconstrained(x, None))
    np.testing.assert_allclose(back, x, rtol=0, atol=1e-3 * step)


@pytest.mark.parametrize("z", [800, -800, 1e300, -1e300, np.inf, -np.inf, np.nan])
@pytest.mark.parametrize("parameter", [Real(1, 2), Real(1), Real(None, 1), stats.beta(0.5, 0.5)])
def test_saturated_transform_is_outside_the_support(parameter, z):
    model = build_named_model(a=parameter)
    assert model.log_prior(model.to_natural([[z]])) == -np.inf


@pytest.mark.parametrize(
    ("column", "value"),
    [(0, 0), (0, 1), (0, 1.1), (0, -9), (1, 2), (1, 1), (2, np.inf), (3, np.nan), (4, 0)],
)
def test_points_outside_come_back_as_nan(column, value):
    x = np.array([[0.5, 3, 0, 0, -2]] * 2)
    x[1, column] = value
    assert np.isnan(MIXED.to_unconstrained(x, None)).any(axis=1).tolist() == [False, True]
    assert MIXED.log_prior(x).tolist() == [0, -np.inf]


def test_integers_are_rounded_and_spread_evenly_over_their_cells():
    model = build_named_model(k=Integer(1, 4))
    rng = np.random.default_rng(0)
    z = model.to_unconstrained(np.tile([[0.7], [2], [3.4], [4]], (500, 1)), rng)
    assert model.to_natural(z)[:, 0].tolist() == [1, 2, 3, 4] * 500
    cell_positions = 4 * stats.norm.cdf(z[:, 0]) % 1
    assert stats.kstest(cell_positions, "uniform").pvalue > 1e-3
    assert np.isnan(model.to_unconstrained([[0], [5]], rng)).all()


@pytest.mark.parametrize(
    "prior", [stats.binom(4, 0.3), stats.poisson(2, loc=-1), stats.dlaplace(1), stats.randint(2, 3)]
)
def test_each_integer_gets_its_prior_mass_in_unconstrained_coordinates(prior):
    model = build_named_model(k=prior)
    z, step = np.linspace(-12, 12, 240_001, retstep=True)
    x, log_jacobian = model.constrain(z[:, None])
    mass = np.exp(model.log_prior(x) + log_jacobian) * step
    values = np.arange(-3, 7)
    actual = [mass[x[:, 0] == k].sum() for k in values]
    # The grid misplaces each end of a cell by at most one step.
    np.testing.assert_allclose(actual, prior.pmf(values), atol=2 * mass.max())


@pytest.mark.parametrize(
    "bounds", [(-1e10, None), (None, 1e20), (-1e20, 1e20), (-1e30, 1e20), (0, 1e300), (-1e308, 5)]
)
def test_distant_bounds_keep_precision_and_starts_near_zero(bounds):
    model = Model(sum, bounds=[bounds])
    x = 3 + 1e-9 * np.arange(10.0)[:, None]
    np.testing.assert_allclose(model.to_natural(model.to_unconstrained(x, None)), x, rtol=1e-14)
    assert np.abs(model.draw(np.random.default_rng(0), 100)).max() < 100


def test_distant_bound_is_still_enforced():
    model = Model(lambda x: 0.0, bounds=[(-1e20, None)])
    assert not model.plain
    assert model.log_prior([[-2e20], [-0.5e20]]).tolist() == [-np.inf, 0]
    assert np.isnan(model.to_unconstrained([[-2e20]], None)).all()


@pytest.mark.parametrize("bounds", [(1e20, None), (None, -1e20), (1e70, 1e80)])
def test_starts_beyond_large_bound_are_distinct_and_inside(bounds):
    model = Model(sum, bounds=[bounds])
    x = model.draw(np.random.default_rng(0), 100)
    assert np.isfinite(model.log_prior(x)).all()
    assert len(np.unique(x)) == 100
