"""Read observed series, and match a simulator's outputs to them by key, label and shape."""

import reprlib
import sys
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import attrs
import numpy as np

from demetropolis.core.arrays import Array, make_read_only_view
from demetropolis.model.conversion import is_data_array, is_pandas, to_numpy
from demetropolis.model.time_steps import describe_index

_DEFAULT_NAME = "observed"


@attrs.frozen(eq=False)
class ObservedSeries:
    """One series of observations.

    Attributes:
        name: Its key in `observed`, or else the name of a pandas Series, or else "observed".
        values: The observations, of any shape, with NaN for the missing ones.
        axes: The pandas index of each axis; empty if the observations have no labels.
        dimensions: For an xarray DataArray, each dimension's name with its index or None.
    """

    name: str
    values: Array
    axes: tuple[Any, ...] = ()
    dimensions: Mapping[Any, Any] = attrs.field(factory=dict)

    @cached_property
    def indices(self) -> Array:
        """The flat indices of the observations that are not missing, shape `(m,)`."""
        return np.flatnonzero(~np.isnan(self.values))

    def select_observed(self, values: Array) -> Array:
        """Flatten `values`, `(n, *shape)`, to `(n, m)` without the entries of missing ones."""
        flat = values.reshape(len(values), self.values.size)
        return flat if len(self.indices) == flat.shape[1] else flat.take(self.indices, axis=1)

    def restore_shape(self, values: Array, fill_value: Any = np.nan) -> Array:
        """Invert `select_observed`, with `fill_value` at the missing observations."""
        if len(self.indices) < self.values.size:
            filled = np.empty((len(values), self.values.size))
            filled[:] = fill_value
            filled[:, self.indices] = values
            values = filled
        return values.reshape(len(values), *self.values.shape)

    def align_values(self, value: Any, description: str) -> Array:
        """Convert `value` to a float array, after matching its labels to those of the series.

        Args:
            value: An array of any library. For a DataFrame's columns, it may be a dict.
            description: Names `value` at the start of an error message.
        """
        if type(value) is np.ndarray:
            return _to_float_array(value, description)
        if is_data_array(value) and not self.dimensions.keys().isdisjoint(value.dims):
            return _to_float_array(self._align_dimensions(value, description), description)
        if len(self.axes) == 2 and isinstance(value, Mapping):
            check_keys(value, list(self.axes[1]), description)
            column = ObservedSeries(self.name, self.values[:, 0], self.axes[:1])
            columns = [column.align_values(value[key], description) for key in self.axes[1]]
            if len({values.shape for values in columns}) > 1:
                raise ValueError(f"{description} has columns of different lengths.")
            return np.stack(columns, axis=-1)
        value = _to_pandas(value) if self.axes else value
        if self.axes and is_pandas(value):
            if value.ndim == len(self.axes) == 2 and not value.columns.equals(self.axes[1]):
                check_keys(value, list(self.axes[1]), description)
                value = value[self.axes[1]]
            if value.ndim < len(self.axes) and set(value.index) == set(self.axes[1]):
                return _to_float_array(value[self.axes[1]], description)  # one value per column
            _check_index(value.index, self.axes[0], description)
            if value.ndim < len(self.axes):
                return _to_float_array(value, description)[:, None]
        return _to_float_array(value, description)

    def _align_dimensions(self, value: Any, description: str) -> Any:
        """Return the DataArray `value` with the series' dimensions last, and in their order."""
        for axis, (name, expected) in enumerate(self.dimensions.items()):
            if expected is not None and name in value.indexes:
                if axis and expected.is_unique and set(value.indexes[name]) == set(expected):
                    value = value.sel({name: expected})  # as for the columns of a DataFrame
                _check_index(value.indexes[name], expected, f"{description}, along {name!r},")
        absent_names = [name for name in self.dimensions if name not in value.dims]
        if absent_names and not self.dimensions.keys() >= set(value.dims):
            raise ValueError(
                f"{description} has the dimensions {value.dims}, but the observations have "
                f"{tuple(self.dimensions)}. Rename them, or use .to_numpy() to match by position."
            )
        return value.expand_dims(absent_names).transpose(..., *self.dimensions)


def read_observed(observed: Any, is_keyed: bool) -> tuple[ObservedSeries, ...]:
    """Read the argument `observed`: one series, or if `is_keyed`, one for each of its keys."""
    if not is_keyed:
        name = None if is_data_frame(observed) else getattr(observed, "name", None)
        return (_read_series(name if isinstance(name, str) and name else _DEFAULT_NAME, observed),)
    if not len(keys := list(observed.keys())):
        raise ValueError("observed has no series. Give at least one.")
    for key in keys:
        if not isinstance(key, str) or not key or keys.count(key) > 1:
            raise ValueError(f"The keys of observed must be distinct strings, but one is {key!r}.")
    return tuple(_read_series(key, observed[key]) for key in keys)


def _read_series(name: str, value: Any) -> ObservedSeries:
    description = f"The observed series {name!r}"
    if name in ("chain", "draw"):
        raise ValueError(f"{description} has the name of an axis of the results. Rename it.")
    values = _to_float_array(value, description).copy()
    if np.isinf(values).any():
        raise ValueError(f"{description} has an infinite value. Mark a missing one with NaN.")
    if np.isnan(values).all():
        raise ValueError(f"{description} has no value that is not missing. Leave it out.")
    axes, dimensions = tuple(value.axes) if is_pandas(value) else (), {}
    if is_data_array(value):
        dimensions = {dimension: value.indexes.get(dimension) for dimension in value.dims}
        axes = tuple(map(value.get_index, value.dims)) if value.indexes else ()
    return ObservedSeries(name, make_read_only_view(values), axes, dimensions)


def check_keys(mapping: Any, expected: list[Any], description: str) -> None:
    """Raise ValueError unless `mapping`, a dict or a DataFrame, has the keys `expected`."""
    keys = list(mapping.keys())
    if len(keys) != len(expected) or set(keys) != set(expected):
        problems = [f"lacks {key!r}" for key in expected if key not in keys]
        problems += [f"has the unknown key {key!r}" for key in keys if key not in expected]
        raise ValueError(
            f"{description} {' and '.join(problems) or 'has duplicate keys'}. Its keys must be "
            f"those of observed: {reprlib.repr(expected)}."
        )


def is_data_frame(value: Any) -> bool:
    """Whether `value` is a pandas DataFrame."""
    return is_pandas(value) and value.ndim == 2


def _to_pandas(value: Any) -> Any:
    """Convert an xarray DataArray with coordinates to pandas, and return others unchanged."""
    is_convertible = is_data_array(value) and value.indexes and value.ndim <= 2
    return value.to_pandas() if is_convertible else value


def _check_index(index: Any, expected: Any, description: str) -> None:
    if index.equals(expected):
        return
    is_float = len(index) == len(expected) and "f" in (index.dtype.kind, expected.dtype.kind)
    is_numeric = {index.dtype.kind, expected.dtype.kind} <= set("iuf")
    # Computed times differ from those in a file by rounding.
    if not (is_float and is_numeric and np.allclose(index, expected, rtol=1e-12, atol=0)):
        raise ValueError(
            f"{description} has the index {describe_index(index)}, but the observations have "
            f"{describe_index(expected)}. Select their rows with .loc[observed.index], or use "
            ".to_numpy() to match by position."
        )


def _to_float_array(value: Any, description: str) -> Array:
    """Convert `value` to floats, which may share its memory. Masked, None and NA become NaN."""
    if type(value) is np.ndarray and value.dtype.kind == "f":
        return value.astype(float, copy=False)
    plain = value.to_numpy() if is_pandas(value) else value
    array = None if value is None else to_numpy(plain, description)
    pandas = sys.modules.get("pandas")  # its NA and NaT exist only if it has been imported
    if array is not None and array.dtype.kind == "O" and pandas:
        array = np.where(pandas.isna(array), np.nan, array)
    reason = f"it is {reprlib.repr(value)}"
    if array is not None and array.dtype.kind in "biufO":
        try:
            return array.astype(float, copy=False)
        except (TypeError, ValueError) as error:
            reason = f"an entry is not ({error})"  # it names the entry, such as '<0.5'
    raise TypeError(f"{description} must be an array of real numbers, but {reason}.")
