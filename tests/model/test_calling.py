import pickle

import numpy as np
import pytest

from demetropolis.core.errors import ModelError
from demetropolis.model import BatchResult, Integer, Model, Real

pytestmark = pytest.mark.filterwarnings("error")

X = np.array([[0.0, 1.0], [1.0, 2.0], [2.0, 3.0]])
scalar_and_vectorized = pytest.mark.parametrize("vectorized", [False, True])


def call_model(function, vectorized=False, x=X, **options):
    return Model(function, 2, vectorized=vectorized, **options).call(x)


class JaxArray:
    def __init__(self, data):
        self.data = np.array(data, dtype=np.float32)
        self.data.flags.writeable = False

    def __array__(self, dtype=None, copy=None):
        return self.data


class Tensor(JaxArray):
    requires_grad = on_gpu = True

    def detach(self):
        self.requires_grad = False
        return self

    def cpu(self):
        self.on_gpu = False
        return self

    def __array__(self, dtype=None, copy=None):
        if self.requires_grad or self.on_gpu:
            raise RuntimeError("detach it and move it first")
        return self.data


class CupyArray(JaxArray):
    __cuda_array_interface__ = None

    def get(self):
        return self.data

    def __array__(self, dtype=None, copy=None):
        raise TypeError("no implicit conversion")


@scalar_and_vectorized
@pytest.mark.parametrize(
    "wrap",
    [
        np.float64,
        np.float32,
        np.int32,
        np.array,
        lambda v: v.tolist(),
        lambda v: np.array(v)[..., None],
        lambda v: (v, {}),
        JaxArray,
        Tensor,
        CupyArray,
    ],
)
def test_supported_output_types_are_read(wrap, vectorized):
    outcome = call_model(lambda x: wrap(x[..., 1]), vectorized)
    assert outcome.values.tolist() == [1, 2, 3]
    assert outcome.values.dtype == np.float64
    assert outcome.values.flags.writeable
    assert outcome[1:4] == ({}, (), 3)


@scalar_and_vectorized
@pytest.mark.parametrize("wrap", [JaxArray, Tensor, CupyArray])
def test_derived_arrays_of_other_libraries_are_converted(wrap, vectorized):
    outcome = call_model(lambda x: (wrap(x[..., 0]), {"y": wrap(x)}), vectorized)
    np.testing.assert_array_equal(outcome.derived["y"], X)


@scalar_and_vectorized
def test_no_points_make_no_call(vectorized):
    outcome = call_model(lambda x: 1 / 0, vectorized, X[:0])
    assert (outcome.values.shape, outcome.n_calls) == ((0,), 0)


@scalar_and_vectorized
@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize("derived", [False, True])
def test_mutation_and_reused_buffers_corrupt_nothing(vectorized, named, derived):
    buffer = np.zeros(3 if vectorized else ())

    def log_density(x):
        buffer[...] = x[..., 1]
        x[...] = 99
        return (buffer, {"y": buffer}) if derived else buffer

    arguments = {"parameters": {"x": Real(shape=2)}} if named else {}
    x = X.copy()
    outcome = call_model(log_density, vectorized, x, **arguments)
    buffer[...] = -1
    np.testing.assert_array_equal(x, X)
    assert outcome.values.tolist() == [1, 2, 3]
    assert [y.tolist() for y in outcome.derived.values()] == [[1, 2, 3]] * derived


@scalar_and_vectorized
def test_keywords_keep_declared_order_and_types(vectorized):
    seen, solver = [], object()

    def log_density(**keywords):
        seen.append(keywords)
        return keywords["a b"]

    parameters = {"k": Integer(0, 9), "solver": solver, "a b": Real(), "m": Real(shape=(1, 2))}
    model = Model(log_density, parameters=parameters, vectorized=vectorized)
    assert model.call(np.arange(8.0).reshape(2, 4)).values.tolist() == [1, 5]
    last = seen[-1]
    assert list(last) == list(parameters)
    assert last["solver"] is solver
    if vectorized:
        assert (last["k"].tolist(), last["k"].dtype) == ([0, 4], np.int64)
        assert last["m"].tolist() == [[[2, 3]], [[6, 7]]]
    else:
        assert (last["k"], type(last["k"]), last["m"].tolist()) == (4, int, [[6, 7]])


@scalar_and_vectorized
@pytest.mark.parametrize(
    "wrap",
    [lambda v: v, lambda v: np.ma.array(np.fmin(v, 9), mask=np.isnan(v)), lambda v: (v, {"y": v})],
)
def test_nan_is_a_counted_rejection_and_minus_infinity_is_not(vectorized, wrap):
    table = np.array([-np.inf, np.nan, 5.0])
    outcome = call_model(lambda x: wrap(table[x[..., 0].astype(int)]), vectorized)
    assert outcome.values.tolist() == [-np.inf, -np.inf, 5]
    assert (outcome.failures, outcome.n_calls) == (((1, "NaN"),), 3)


def simulate_stiff_system(x):
    if np.any(x[..., 0] == 1):
        x[...] = 99
        raise OverflowError("too stiff")
    return x[..., 1], {"y": x}


@pytest.mark.parametrize(("vectorized", "n_calls"), [(False, 3), (True, 6)])
def test_listed_exceptions_reject_only_their_rows(vectorized, n_calls):
    outcome = call_model(simulate_stiff_system, vectorized, reject=ArithmeticError)
    assert outcome.values.tolist() == [1, -np.inf, 3]
    assert outcome.failures == ((1, "OverflowError: too stiff"),)
    np.testing.assert_array_equal(outcome.derived["y"], [X[0], [np.nan] * 2, X[2]])
    assert outcome.n_calls == n_calls
    assert (
        call_model(simulate_stiff_system, vectorized, X[1:2], reject=ArithmeticError).n_calls == 1
    )


@scalar_and_vectorized
def test_other_exceptions_carry_the_point(vectorized):
    with pytest.raises(ModelError, match=r"(?s)too stiff.*x\[0\]=.*reject=") as caught:
        call_model(simulate_stiff_system, vectorized, reject=KeyError)
    assert caught.value.__cause__ is caught.value.original
    error = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(error.original, OverflowError)
    assert not error.bad_output
    np.testing.assert_array_equal(error.point, X if vectorized else X[1])


@scalar_and_vectorized
def test_keyboard_interrupt_passes_through(vectorized):
    def log_density(x):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        call_model(log_density, vectorized, reject=Exception)


@pytest.mark.parametrize(
    ("vectorized", "output", "error_type", "message"),
    [
        (False, None, TypeError, "return statement"),
        (False, "1.5", TypeError, "not a real number"),
        (False, True, TypeError, "not a real number"),
        (False, 1j, TypeError, "real part"),
        (False, np.inf, ValueError, r"\+inf"),
        (False, np.ones(2), ValueError, "sum them.*vectorized=True"),
        (False, (1.0, 2.0), TypeError, "tuple"),
        (False, (1.0, {"x": 1}), ValueError, "Rename"),
        (False, (1.0, {"draw": 1}), ValueError, "Rename"),
        (False, (1.0, {1: 1}), TypeError, "string"),
        (False, (1.0, {"y": "text"}), TypeError, "derived quantity 'y'"),
        (False, (1.0, {"y": [[1], [1, 2]]}), TypeError, "derived quantity 'y'"),
        (True, None, TypeError, "return statement"),
        (True, 1.0, ValueError, "axis=-1"),
        (True, np.ones((3, 2)), ValueError, r"shape \(3, 2\) for 3 points"),
        (True, np.ones(3, complex), TypeError, "real part"),
        (True, np.array([np.nan, np.inf, 0]), ValueError, r"(?s)\+inf.*x\[0\]=1,"),
        (True, (np.ones(3), {"y": 1.0}), ValueError, "first axis of length 3"),
    ],
)
def test_bad_output_is_named_after_one_call_and_never_rejected(
    vectorized, output, error_type, message
):
    calls = []
    with pytest.raises(ModelError, match=message) as caught:
        call_model(lambda x: calls.append(x) or output, vectorized, reject=Exception)
    assert caught.value.bad_output
    assert type(caught.value.original) is error_type
    assert len(calls) == 1


@pytest.mark.parametrize("odd", [0.0, (0.0, {"z": 1}), (0.0, {"y": [1, 2]})])
def test_finite_rows_must_agree_on_derived_quantities(odd):
    def log_density(x):
        return odd if x[0] == 1 else (0.0, {"y": 1})

    with pytest.raises(ModelError, match="same names and shapes") as caught:
        call_model(log_density)
    np.testing.assert_array_equal(caught.value.point, X[1])
    with pytest.raises(ModelError, match="same names and shapes"):
        BatchResult.concatenate([call_model(log_density, x=row) for row in X[:, None]])


@scalar_and_vectorized
@pytest.mark.parametrize("value", [-np.inf, np.nan])
@pytest.mark.parametrize("extras", [(None,), ([],), (np.nan,), (0, "failed")])
def test_rejected_point_may_carry_any_placeholder(vectorized, value, extras):
    outcome = call_model(lambda x: (np.full(x.shape[:-1], value), *extras), vectorized)
    assert outcome.values.tolist() == [-np.inf] * 3
    assert len(outcome.failures) == (3 if np.isnan(value) else 0)


def test_vectorized_list_may_hold_placeholders_for_rejected_points():
    outcome = call_model(lambda x: ([0, -np.inf, 0], {"y": [x[0], None, x[2]]}), True)
    np.testing.assert_array_equal(outcome.derived["y"][::2], X[::2])


@pytest.mark.parametrize("rejection", [-np.inf, (-np.inf, {"n": None}), (-np.inf, None)])
def test_derived_dtypes_survive_rejected_rows(rejection):
    def log_density(x):
        mixed = np.int64(1) if x[0] else 0.5
        derived = {"n": np.int64(7), "flag": True, "floor": max(0, -x[1]), "mixed": mixed}
        return rejection if x[0] == 1 else (0.0, derived)

    derived = call_model(log_density).derived
    assert [array.dtype.kind for array in derived.values()] == ["i", "b", "f", "f"]
    assert derived["n"].tolist() == [7, 0, 7]
    np.testing.assert_array_equal(derived["mixed"], [0.5, np.nan, 1])


@scalar_and_vectorized
def test_chunks_join_to_the_whole(vectorized):
    unchunked = call_model(simulate_stiff_system, vectorized, reject=OverflowError)
    chunks = [
        call_model(simulate_stiff_system, vectorized, x, reject=OverflowError)
        for x in np.array_split(X, 4)
    ]
    joined = BatchResult.concatenate(chunks)
    np.testing.assert_equal(joined[:3], unchunked[:3])
    assert joined.n_calls == 3
