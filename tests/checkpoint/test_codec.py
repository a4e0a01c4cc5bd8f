"""Values survive encoding unchanged, and decoding runs no code that a file names."""

import dataclasses
import json
import sys
from pathlib import Path
from typing import NamedTuple

import attrs
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import demetropolis as dm
from demetropolis.checkpoint.codec import decode_value, encode_value
from demetropolis.checkpoint.registry import REGISTERED_CLASSES, find_user_class
from demetropolis.core.serialization import get_field_names

KEYS = st.none() | st.booleans() | st.integers() | st.text()
DTYPES = st.sampled_from(["?", "i1", "u8", "f4", "f8", "c16"]).map(np.dtype)
LEAVES = (
    KEYS
    | st.floats()
    | st.complex_numbers()
    | DTYPES.flatmap(arrays.from_dtype)
    | arrays.arrays(DTYPES, arrays.array_shapes(min_dims=0, min_side=0, max_side=3))
)


@given(st.recursive(LEAVES, lambda s: st.lists(s) | st.tuples(s, s) | st.dictionaries(KEYS, s)))
def test_values_keep_their_types_and_digits(value):
    with np.printoptions(floatmode="unique"):
        assert repr(decode_value(*encode_value(value, "value"))) == repr(value)


@pytest.mark.parametrize("axes", [(0, 1, 2), (2, 1, 0), (1, 2, 0)])
def test_arrays_keep_their_order_in_memory(axes):
    array = np.arange(24.0).reshape(2, 3, 4).transpose(axes)
    array.setflags(write=False)
    copy = decode_value(*encode_value(array, "array"))
    np.testing.assert_array_equal(copy, array)
    assert copy.strides == array.strides
    assert not copy.flags.writeable


def test_user_records_are_built_without_their_converters():
    @dataclasses.dataclass(frozen=True)
    class Inner:
        count: int

    class Pair(NamedTuple):
        left: Inner
        right: frozenset

    @attrs.frozen
    class Outer:
        _doubled: int = attrs.field(converter=lambda value: 2 * value)
        pair: Pair

    value = Outer(1, Pair(Inner(3), frozenset([4])))
    assert decode_value(*encode_value(value, "value"), find_user_class) == value
    placeholder = decode_value(*encode_value(value, "value"))
    assert placeholder.pair.left.count == 3
    assert encode_value(placeholder, "value") == encode_value(value, "value")


@pytest.mark.parametrize("value", [len, object(), np.array([None]), np.random.default_rng(0)])
def test_code_and_objects_are_refused_with_their_path(value):
    with pytest.raises(TypeError, match=r"memory\['key'\]\[0\] is a"):
        encode_value({"key": [value]}, "memory")
    assert decode_value(*encode_value(value, "report", lenient=True)) == repr(value)


def build_record_text(module, name, **fields):
    return json.dumps({"record": {"module": module, "class": name, "fields": fields}})


def test_registered_names_and_fields_are_pinned():
    """A change needs an entry in checkpoint/migrate.py, and then in stored_classes.txt."""
    lines = Path(__file__).with_name("stored_classes.txt").read_text().splitlines()
    expected = {line.split(":")[0]: set(line.split()[1:]) for line in lines}
    assert {name: set(get_field_names(cls)) for name, cls in REGISTERED_CLASSES.items()} == expected


def test_unknown_or_missing_field_of_a_registered_class_is_an_error():
    fields = attrs.asdict(dm.Verdict(True, "why"))
    with pytest.raises(ValueError, match=r"unknown fields \['extra'\]"):
        decode_value(build_record_text(None, "Verdict", **fields, extra=1), b"")
    del fields["converged"]
    with pytest.raises(ValueError, match=r"missing fields \['converged'\]"):
        decode_value(build_record_text(None, "Verdict", **fields), b"")


def test_unregistered_class_of_the_package_is_neither_written_nor_read():
    cls = attrs.make_class("Unregistered", ["value"])
    cls.__module__ = "demetropolis.warmup.example"
    with pytest.raises(TypeError, match=r"memory\[0\] is a Unregistered.*REGISTERED_CLASSES"):
        encode_value([cls(1)], "memory")
    with pytest.raises(ValueError, match="'Unregistered' is not registered"):
        decode_value(build_record_text(None, "Unregistered", value=1), b"")


def test_public_class_in_a_users_state_is_stored_like_a_users_class():
    move = dm.RandomWalk(0.5)
    text, data = encode_value(move, "memory")
    assert decode_value(text, data, find_user_class) == move
    format_1_text = text.replace(f'"{dm.RandomWalk.__module__}"', "null")
    assert (
        decode_value(*encode_value(decode_value(format_1_text, data), "memory"), find_user_class)
        == move
    )


def test_stored_module_name_is_not_imported(tmp_path, monkeypatch):
    (tmp_path / "absent_classes.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    text = build_record_text("absent_classes", "Absent", value=1)
    assert decode_value(text, b"", find_user_class).fields == {"value": 1}
    assert "absent_classes" not in sys.modules


def test_object_array_is_not_decoded():
    text, data = encode_value(np.zeros(1), "array")
    with pytest.raises(ValueError, match="array of object"):
        decode_value(text.replace("<f8", "|O"), data)
