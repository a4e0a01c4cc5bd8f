import pickle
import subprocess
import sys

import attrs
import cloudpickle
import numpy as np
import pytest
from scipy import optimize, stats

from demetropolis.model import Integer, Model, Real


def compute_flat_density(*args, **keywords):
    return 0.0


def build_named_model(**parameters):
    return Model(compute_flat_density, parameters=parameters)


@pytest.mark.parametrize(
    ("arguments", "plain", "transformed", "has_prior", "improper"),
    [
        ({"dimension": 2}, True, False, False, ()),
        ({"bounds": [(None, np.inf)]}, True, False, False, ()),
        ({"bounds": [(0, 1), (0, None)]}, False, True, False, ()),
        ({"parameters": {"a": Real(), "g": 1}}, True, False, False, ("a",)),
        ({"parameters": {"a": Real(0)}}, False, True, False, ("a",)),
        ({"parameters": {"a": Real(0, 1)}}, False, True, True, ()),
        ({"parameters": {"a": Real(0, [1, None])}}, False, True, True, ("a",)),
        ({"parameters": {"a": stats.norm(), "b": Real()}}, False, False, True, ("b",)),
        ({"parameters": {"a": stats.expon()}}, False, True, True, ()),
        ({"parameters": {"a": Integer(None, None)}}, False, True, False, ("a",)),
    ],
)
def test_flags_describe_bounds_and_priors(arguments, plain, transformed, has_prior, improper):
    model = Model(compute_flat_density, **arguments)
    assert (model.plain, model.transformed) == (plain, transformed)
    assert (model.has_prior, model.improper) == (has_prior, improper)


def test_shapes_follow_bounds_and_priors():
    model = build_named_model(
        a=stats.norm([0, 1], [[1], [2], [3]]),
        b=Real([0, 1]),
        c=stats.multivariate_normal(np.zeros(3)),
        d=Real(shape=(4, 2), prior=stats.Normal(mu=[0, 1], sigma=1)),
        e=stats.poisson([1, 2]),
    )
    assert model.layout.shapes == ((3, 2), (2,), (3,), (4, 2), (2,))
    assert model.layout.integer == (False, False, False, False, True)
    assert model.dimension == 21


def test_one_pair_of_bounds_serves_every_dimension():
    model = Model(compute_flat_density, 3, bounds=(0, 1))
    assert model.log_prior([[0.5, 0.5, 0.5], [0.5, 0.5, 2]]).tolist() == [0, -np.inf]


@pytest.mark.parametrize(
    ("build", "error_type", "message"),
    [
        (lambda: Model(compute_flat_density), TypeError, "dimension=, bounds= or parameters="),
        (lambda: Model(3, 2), TypeError, "function must be a callable"),
        (lambda: Model(compute_flat_density, 0), ValueError, "dimension must be a positive"),
        (lambda: Model(compute_flat_density, [(0, 1)]), TypeError, "under bounds="),
        (lambda: Model(compute_flat_density, 3, bounds=[(0, 1)]), ValueError, "dimension is 3"),
        (lambda: Model(compute_flat_density, bounds=(0, 1)), ValueError, "pair for each"),
        (lambda: Model(compute_flat_density, bounds=[(0, 1), (2,)]), ValueError, "pair for each"),
        (
            lambda: Model(compute_flat_density, bounds=[(0, 1), (2, 1)]),
            ValueError,
            r"bounds: .* index \[1\]",
        ),
        (
            lambda: Model(compute_flat_density, bounds=[(0, "a")]),
            TypeError,
            "upper must be a number",
        ),
        (
            lambda: Model(compute_flat_density, bounds=[(0, 1)], parameters={}),
            TypeError,
            "not both",
        ),
        (lambda: Model(compute_flat_density, 1, vectorized="no"), TypeError, "True or False"),
        (
            lambda: Model(compute_flat_density, 1, reject=ValueError()),
            TypeError,
            "reject must hold",
        ),
        (
            lambda: Model(compute_flat_density, 1, reject=[KeyboardInterrupt]),
            TypeError,
            "reject must hold",
        ),
        (lambda: Model(lambda a, b: 0, 2), TypeError, "called with one array"),
        (lambda: Model(lambda x: 0, parameters={"a": Real()}), TypeError, r"keywords \['a'\]"),
        (lambda: Model(compute_flat_density, parameters=["a"]), TypeError, "must be a dict"),
        (lambda: Model(compute_flat_density, parameters={1: Real()}), TypeError, "strings"),
        (lambda: build_named_model(a=1.0), ValueError, "nothing to sample"),
        (lambda: build_named_model(chain=Real()), ValueError, "Rename"),
        (lambda: build_named_model(a=Real(shape=1), **{"a[0]": Real()}), ValueError, "two columns"),
        (lambda: build_named_model(a=Real), TypeError, "Call the class"),
        (lambda: build_named_model(a=[stats.norm(), stats.norm()]), TypeError, "list of priors"),
        (lambda: build_named_model(a=stats.norm), TypeError, r"parameters\['a'\].*not frozen"),
        (lambda: build_named_model(a=stats.Normal), TypeError, "not frozen"),
        (lambda: build_named_model(a=stats.multivariate_normal), TypeError, "not frozen"),
        (lambda: build_named_model(a=stats.dirichlet([1, 1])), TypeError, "dirichlet cannot"),
        (lambda: build_named_model(a=stats.norm(0, -1)), ValueError, "invalid"),
        (lambda: build_named_model(a=stats.vonmises(1)), ValueError, "vonmises_line"),
        (lambda: build_named_model(a=stats.poisson(1, loc=0.5)), ValueError, "not integers"),
        (lambda: Real(1, 1), ValueError, "lower must be below upper"),
        (lambda: Real(np.nan), ValueError, "lower is NaN"),
        (lambda: Real(stats.norm()), TypeError, "under prior="),
        (lambda: Real(shape=0), ValueError, "shape must be"),
        (lambda: Real([0, 1], shape=3), ValueError, "broadcast to shape=3"),
        (lambda: Real([0, 1], [2, 3, 4]), ValueError, "upper has shape"),
        (lambda: Real(prior=compute_flat_density), TypeError, "scipy.stats distribution"),
        (lambda: Real(prior=stats.poisson(1)), TypeError, "Use Integer"),
        (lambda: Real(None, -1, prior=stats.expon()), ValueError, "no probability"),
        (lambda: Real(100, prior=stats.norm()), ValueError, "too little"),
        (lambda: Real(0, prior=stats.multivariate_normal([0, 0])), ValueError, "truncated"),
        (lambda: Real(shape=3, prior=stats.multivariate_t([0])), ValueError, "must end in 1"),
        (
            lambda: Real(prior=stats.multivariate_normal(cov=np.ones((2, 2)), allow_singular=True)),
            ValueError,
            "singular",
        ),
        (lambda: Integer(0.5, 3), ValueError, "must be an integer"),
        (lambda: Integer(3, 2), ValueError, "lower must be below"),
        (lambda: Integer(0, 2**63), ValueError, r"2\*\*40"),
        (lambda: Integer(0, 3, prior=stats.norm()), TypeError, "continuous prior"),
    ],
)
def test_bad_input_is_refused(build, error_type, message):
    with pytest.raises(error_type, match=message):
        build()


@pytest.mark.parametrize(
    ("bounds", "dimension"),
    [(optimize.Bounds([0, 0], [1, np.inf]), None), (optimize.Bounds(0, [1, np.inf]), 2)],
)
def test_scipy_bounds_equal_pairs(bounds, dimension):
    model = Model(sum, dimension, bounds=bounds)
    z = np.array([[-1.0, 2.0]])
    expected = Model(sum, bounds=[(0, 1), (0, None)]).to_natural(z)
    np.testing.assert_array_equal(model.to_natural(z), expected)


def test_scalar_scipy_bounds_apply_to_every_dimension():
    model = Model(sum, 3, bounds=optimize.Bounds(0, 1))
    assert model.log_prior([[0.5, 0.5, 0.5], [0.5, 0.5, 2]]).tolist() == [0, -np.inf]


@pytest.mark.parametrize(
    "build",
    [
        lambda: Model(sum, 10**12),
        lambda: Model(sum, 10**12, bounds=(0, 1)),
        lambda: Model(sum, bounds=[(0, 1)] * 10_001),
        lambda: Real(shape=(10**6, 10**6)),
        lambda: build_named_model(a=Real(shape=10_000), b=Real()),
    ],
)
def test_dimension_above_limit_is_refused_before_allocation(build):
    with pytest.raises(ValueError, match="maximum dimension of 10,000"):
        build()


def test_dimension_at_limit_is_accepted_as_float():
    assert Model(sum, 1e4).dimension == 10_000


def test_model_is_frozen_and_can_be_evolved():
    model = build_named_model(a=Real(0, 1))
    with pytest.raises(attrs.exceptions.FrozenInstanceError):
        model.vectorized = True
    assert attrs.evolve(model, reject=KeyError).reject == (KeyError,)


def test_pickled_model_gives_the_same_numbers():
    normal = stats.Normal(mu=3, sigma=2)
    model = Model(
        lambda **p: p["a"] * p["g"],
        parameters={
            "a": normal,
            "b": stats.truncate(normal, 0, 9),
            "c": stats.Mixture([normal, stats.Normal()]),
            "d": stats.make_distribution(stats.gamma)(a=2),
            "e": stats.gumbel_r(),
            "k": Integer(0, 3),
            "g": 2.0,
        },
    )
    copy = pickle.loads(cloudpickle.dumps(model))
    x = model.draw(np.random.default_rng(0), 3)
    np.testing.assert_array_equal(copy.draw(np.random.default_rng(0), 3), x)
    np.testing.assert_array_equal(copy.log_prior(x), model.log_prior(x))
    np.testing.assert_array_equal(copy.call(x).values, 2 * x[:, 0])
    assert copy.layout == model.layout


def test_models_without_priors_leave_scipy_stats_alone():
    script = """
import sys
import numpy as np
from demetropolis.model import Integer, Model, Real
Model(sum, 2).call(np.zeros((1, 2)))
assert "scipy" not in sys.modules
rng = np.random.default_rng(0)
model = Model(lambda **p: 0.0, parameters={"a": Real(0, 1), "k": Integer(0, 4), "g": "text"})
model.log_prior(model.to_natural(model.to_unconstrained(model.draw(rng, 2), rng)))
assert "scipy.stats" not in sys.modules
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
