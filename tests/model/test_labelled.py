"""Labelled points are matched to parameters by name."""

import collections

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import demetropolis as dm

pd = pytest.importorskip("pandas")
pytestmark = pytest.mark.filterwarnings("ignore::demetropolis.ConvergenceWarning")

MODEL = dm.Model(lambda **values: 0.0, parameters={"a": dm.Real(), "b": dm.Real(0), "g": 9.81})
TABLE = pd.DataFrame({"b": [10.0, 20.0, 30.0], "a": [-1.0, -2.0, -3.0]})
EXPECTED = TABLE[["a", "b"]].to_numpy()
Point = collections.namedtuple("Point", ["b", "a"])


def get_starts(initial, model=MODEL):
    return dm.sample(model, dm.RandomWalk(), 0, warmup=0, n_chains=3, initial=initial).state.x


def to_data_array(table):
    return pytest.importorskip("xarray").DataArray(table)


def to_astropy_table(table):
    return pytest.importorskip("astropy.table").Table.from_pandas(table)


@pytest.mark.parametrize("as_function", [False, True])
@pytest.mark.parametrize(
    "convert",
    [
        lambda table: table,
        lambda table: table.T,
        lambda table: table.assign(lp=0.0, note="text", g=1.0),
        lambda table: table.set_axis([1, 0], axis=1),
        lambda table: table.to_dict("records"),
        lambda table: table.to_records(index=False),
        lambda table: list(table.itertuples()),
        lambda table: [row for _, row in table.iterrows()],
        to_data_array,
        to_astropy_table,
    ],
)
def test_tables_are_read_by_label(convert, as_function):
    points = convert(TABLE)
    assert_allclose(get_starts((lambda rng, n: points) if as_function else points), EXPECTED)


@pytest.mark.parametrize(
    "select_point",
    [
        lambda table: table.iloc[0],
        lambda table: Point(*table.iloc[0]),
        lambda table: table.to_records()[0],
        lambda table: pytest.importorskip("lmfit").create_params(**table.iloc[0]),
        lambda table: to_data_array(table)[0],
        lambda table: to_astropy_table(table)[0],
    ],
)
def test_single_points_are_read_by_label(select_point):
    point = select_point(TABLE)
    assert_allclose(get_starts(point), EXPECTED[[0, 0, 0]])
    assert_array_equal(MODEL.to_unconstrained(point, None), [-1, np.log(10)], strict=True)


def test_best_point_of_reordered_model_is_read_by_name():
    other = dm.Model(lambda b, a: 0.0, parameters={"b": dm.Real(5, 6), "a": dm.Real(-2, -1)})
    best = dm.sample(other, dm.RandomWalk(), 2, warmup=0).best
    assert_allclose(get_starts(best)[0], [best["a"], best["b"]])


def test_element_labels_are_read():
    model = dm.Model(lambda m, s: 0.0, parameters={"m": dm.Real(shape=(1, 2)), "s": dm.Real()})
    assert get_starts(pd.Series({"s": 3, "m[0,1]": 2, "m[0, 0]": 1}), model)[0].tolist() == [
        1,
        2,
        3,
    ]
    assert get_starts(pd.Series({"x[1]": 2, "x[0]": 1}), dm.Model(sum, 2))[0].tolist() == [1, 2]


@pytest.mark.parametrize("columns", [["p", "q"], ["x", "y"], [0, 1], [5, 7]])
def test_unnamed_model_reads_other_labels_by_position(columns):
    assert_allclose(get_starts(TABLE.set_axis(columns, axis=1), dm.Model(sum, 2)), TABLE)


def test_column_of_one_parameter_gives_one_start_per_row():
    model = dm.Model(lambda a: 0.0, parameters={"a": dm.Real()})
    assert_allclose(get_starts(TABLE["a"], model), TABLE[["a"]])


@pytest.mark.parametrize(
    ("columns", "message"),
    [(["B", "a"], "no value for 'b'"), (["p", "q"], "by position"), (["a", "a"], "duplicate")],
)
def test_mismatched_labels_are_refused(columns, message):
    with pytest.raises(ValueError, match=f"initial: .*{message}"):
        get_starts(TABLE.set_axis(columns, axis=1))


def test_bounds_with_different_label_orders_are_refused():
    with pytest.raises(ValueError, match="same labels in the same order"):
        dm.Real(pd.Series({"p": 0, "q": 1}), pd.Series({"q": 5, "p": 9}))
