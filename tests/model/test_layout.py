import pickle

import attrs
import numpy as np
import pytest

from demetropolis.model import Integer, Layout, Model, Real

PARAMETERS = {
    "mu": Real(),
    "g": [9.81, np.nan],
    "m": Real(shape=(2, 2)),
    "solver": "rk4",
    "k (count)": Integer(0, 9),
}
LAYOUT = Model(lambda **p: 0.0, parameters=PARAMETERS).layout


def test_labels_keep_the_users_order():
    assert LAYOUT.labels == ("mu", "m[0, 0]", "m[0, 1]", "m[1, 0]", "m[1, 1]", "k (count)")
    assert list(LAYOUT.fixed) == ["g"]
    assert LAYOUT.named


def test_plain_model_has_one_vector():
    layout = Model(sum, 2).layout
    assert (layout.names, layout.labels, layout.named) == (("x",), ("x[0]", "x[1]"), False)


def test_unpack_keeps_leading_axes_and_pack_undoes_it():
    points = np.arange(36.0).reshape(2, 3, 6)
    values = LAYOUT.unpack_points(points)
    np.testing.assert_array_equal(values["m"][1, 0], [[19, 20], [21, 22]])
    assert values["k (count)"].dtype == np.int64
    np.testing.assert_array_equal(LAYOUT.pack_values(LAYOUT.unpack_points(points[1])), points[1])
    np.testing.assert_array_equal(
        LAYOUT.pack_values(LAYOUT.unpack_points(points[1, 0])), points[1, :1]
    )


def test_pack_repeats_single_values_and_ignores_fixed_ones():
    points = LAYOUT.pack_values({"mu": [1, 2], "m": 7, "k (count)": 3, "g": 0, "solver": "euler"})
    assert points.tolist() == [[1, 7, 7, 7, 7, 3], [2, 7, 7, 7, 7, 3]]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"mu": 0, "M": 0}, "no value for 'm' and unknown names 'M'"),
        ({"mu": 0, "m": [1, 2, 3]}, r"'m' has shape \(3,\)"),
        ({"mu": [1, 2, 3], "m": np.ones((4, 2, 2))}, "different numbers of points"),
        ({"mu": "one", "m": 0}, "'mu' must be numbers"),
    ],
)
def test_pack_refuses_invalid_values(values, message):
    with pytest.raises((TypeError, ValueError), match=message):
        LAYOUT.pack_values({"k (count)": 1} | values)


def test_columns_are_selected_by_name_label_or_index():
    assert LAYOUT.get_column_indices("m").tolist() == [1, 2, 3, 4]
    assert LAYOUT.get_column_indices([-1, "m[1, 0]", "m[0,1]", "mu"]).tolist() == [5, 3, 2, 0]
    assert LAYOUT.get_column_indices(np.array([2, 1])).tolist() == [2, 1]


@pytest.mark.parametrize(
    ("which", "message"),
    [("g", "is fixed"), ("nu", "Choose from mu"), (6, "0 to 5"), ([True], "by name")],
)
def test_columns_refuses_invalid_selection(which, message):
    with pytest.raises((TypeError, ValueError), match=message):
        LAYOUT.get_column_indices(which)


def test_unpack_refuses_the_wrong_width():
    with pytest.raises(ValueError, match="6 columns"):
        LAYOUT.unpack_points(np.zeros((2, 5)))


def test_layout_is_plain_data():
    assert pickle.loads(pickle.dumps(LAYOUT)) == LAYOUT
    assert Layout(**attrs.asdict(LAYOUT, recurse=False)) == LAYOUT
    assert attrs.evolve(LAYOUT, fixed={"g": np.zeros(2)}) != LAYOUT
