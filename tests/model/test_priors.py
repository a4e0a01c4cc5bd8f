import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from demetropolis.model import Integer, Model, Real
from demetropolis.model.families import KERNELS, build_closed_form

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def build_named_model(**parameters):
    return Model(lambda **p: 0.0, parameters=parameters)


def compute_reference(prior, x):
    return prior.logpmf(x) if isinstance(prior.dist, stats.rv_discrete) else prior.logpdf(x)


def build_family_member(family, a, b, loc, scale):
    """A distribution of the family, from any two positive numbers."""
    generic, p, n = getattr(stats, family), a / (a + b), int(b) + 1
    shapes = {
        "truncnorm": (a - 5, a - 5 + b),
        "loguniform": (a, a + b),
        "reciprocal": (a, a + b),
        "randint": (-n, n),
        "bernoulli": (p,),
        "geom": (p,),
        "binom": (n, p),
        "nbinom": (b, p),
    }.get(family, (a, b)[: generic.numargs])
    if isinstance(generic, stats.rv_discrete):
        return generic(*shapes, loc=int(loc))
    return generic(*shapes, loc, scale=scale)


@pytest.mark.parametrize("family", KERNELS)
@settings(max_examples=8, derandomize=True, deadline=None, database=None)
@given(a=st.floats(0.5, 30), b=st.floats(0.5, 30), loc=st.floats(-9, 9), scale=st.floats(0.01, 99))
def test_closed_forms_match_scipy(family, a, b, loc, scale):
    prior = build_family_member(family, a, b, loc, scale)
    model = build_named_model(a=prior)
    declared = Integer if model.layout.integer[0] else Real
    assert build_closed_form(declared(None, None, prior=prior).domain) is not None
    x = np.append(prior.ppf([0.001, 0.2, 0.5, 0.9, 0.999]), np.add(prior.support(), [-1, 1]))
    with np.errstate(invalid="ignore"):
        expected = np.where(np.isfinite(x), compute_reference(prior, x), -np.inf)
    np.testing.assert_allclose(model.log_prior(x[:, None]), expected, rtol=1e-9, atol=1e-9)


def test_families_interleaved_with_arrays_and_fallbacks():
    priors = [
        stats.gamma(a=[2, 3], scale=2),
        stats.norm(1e9, 1e-3),
        stats.gumbel_r([[1], [2]], [1, 2, 3]),
        stats.gamma(5),
        stats.poisson(mu=[1, 40]),
        stats.t(np.inf),
        stats.binom(3, 1.0),
        stats.norm([[0, 1]], 3),
        stats.zipf(3),
    ]
    model = build_named_model(**{str(i): prior for i, prior in enumerate(priors)})
    x = model.draw(np.random.default_rng(0), 6)
    values = model.layout.unpack_points(x).values()
    expected = sum(
        compute_reference(prior, value).reshape(6, -1).sum(axis=1)
        for prior, value in zip(priors, values, strict=True)
    )
    x[2, 3], expected[2] = np.nan, -np.inf
    x[4, 10], expected[4] = 1.5, -np.inf
    np.testing.assert_allclose(model.log_prior(x), expected)


def test_subclass_keeps_its_own_density():
    class Wide(type(stats.norm)):
        def _logpdf(self, x):
            return stats.norm.logpdf(x, 0, 2)

    model = build_named_model(a=Wide(name="norm")())
    assert model.log_prior([[3.0]]) == pytest.approx(stats.norm.logpdf(3, 0, 2))


NEWER_GAMMA = stats.make_distribution(stats.gamma)
EQUIVALENTS = [
    (stats.Normal(), stats.norm()),
    (stats.Normal(mu=2, sigma=3), stats.norm(2, 3)),
    (stats.Uniform(a=2, b=5), stats.uniform(2, 3)),
    (2 * NEWER_GAMMA(a=3), stats.gamma(3, scale=2)),
    (Real(1, prior=NEWER_GAMMA(a=1)), stats.expon(1)),
    (Real(-1, 2, prior=stats.norm()), stats.truncnorm(-1, 2)),
    (Real(20, prior=stats.norm()), stats.truncnorm(20, np.inf)),
    (Real(None, -20, prior=stats.norm()), stats.truncnorm(-np.inf, -20)),
    (Real(-5, prior=stats.expon()), stats.expon()),
    (Real(2, 5), stats.uniform(2, 3)),
]


@pytest.mark.parametrize(("declared", "exact"), EQUIVALENTS)
def test_continuous_priors_match_scipy(declared, exact):
    model = build_named_model(a=declared)
    x = model.draw(np.random.default_rng(0), 2000)
    np.testing.assert_allclose(model.log_prior(x), exact.logpdf(x[:, 0]), atol=1e-9)
    assert stats.kstest(x[:, 0], exact.cdf).pvalue > 1e-3 / len(EQUIVALENTS)


DISCRETE = [
    (Integer(2, 5), np.ones(4)),
    (Integer(2, 5, prior=stats.poisson(4)), stats.poisson.pmf([2, 3, 4, 5], 4)),
    (Integer(2, 5, prior=stats.poisson(1)), stats.poisson.pmf([2, 3, 4, 5], 1)),
    (stats.rv_discrete(values=([2, 3, 4, 5], [0.1, 0.2, 0.3, 0.4]))(), np.arange(1, 5)),
]
if hasattr(stats, "Binomial"):
    binomial = Integer(2, None, prior=stats.Binomial(n=5, p=0.5))
    DISCRETE.append((binomial, np.array([10, 10, 5, 1])))


@pytest.mark.parametrize(("declared", "weights"), DISCRETE)
def test_densities_and_draws_of_integers_include_both_ends(declared, weights):
    model = build_named_model(k=declared)
    p = weights / weights.sum()
    np.testing.assert_allclose(np.exp(model.log_prior(np.arange(1, 7)[:, None])), [0, *p, 0])
    draws = model.draw(np.random.default_rng(0), 4000)
    assert stats.chisquare((draws == [2, 3, 4, 5]).sum(axis=0), 4000 * p).pvalue > 1e-3


def test_array_bounds_truncate_each_element():
    model = build_named_model(a=Real([0, None], shape=(3, 2), prior=stats.norm()))
    x = model.draw(np.random.default_rng(0), 5)
    np.testing.assert_allclose(model.log_prior(x), stats.norm.logpdf(x).sum(1) + 3 * np.log(2))


@pytest.mark.parametrize("n", [1, 4])
@pytest.mark.parametrize("d", [1, 3])
@pytest.mark.parametrize("family", [stats.multivariate_normal, stats.multivariate_t])
def test_multivariate_priors_cover_the_last_axis(family, d, n):
    prior = family(np.arange(d), np.eye(d) + 1)
    model = build_named_model(a=Real(shape=(2, d), prior=prior))
    x = model.draw(np.random.default_rng(0), n)
    expected = [prior.logpdf(row[:d]) + prior.logpdf(row[d:]) for row in x]
    np.testing.assert_allclose(model.log_prior(x), expected)


def test_only_two_sided_named_bounds_are_normalised():
    assert Model(sum, bounds=[(0, 4)]).log_prior([[1]]) == 0
    model = build_named_model(a=Real(0, [4, None]), b=Real())
    assert model.log_prior([[1, 1, 1]]) == pytest.approx(-np.log(4))


def test_draws_without_priors_follow_bounds():
    x = Model(sum, bounds=[(None, None), (1, None), (2, 5)]).draw(np.random.default_rng(0), 2000)
    for column, exact in enumerate([stats.norm(), stats.lognorm(1, 1), stats.uniform(2, 3)]):
        assert stats.kstest(x[:, column], exact.cdf).pvalue > 1e-3


def test_draws_that_underflow_are_replaced():
    model = build_named_model(a=Real(shape=30, prior=stats.gamma(0.001)))
    assert (model.draw(np.random.default_rng(0), 8) > 0).all()


def test_random_variable_priors_give_independent_elements():
    x = build_named_model(a=Real(shape=2, prior=NEWER_GAMMA(a=3))).draw(
        np.random.default_rng(0), 1000
    )
    assert abs(np.corrcoef(x.T)[0, 1]) < 4 / np.sqrt(1000)
