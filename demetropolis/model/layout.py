"""Which columns of a point belong to which parameter."""

import math
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from itertools import compress
from typing import Any

import attrs
import numpy as np
from numpy.typing import ArrayLike

from demetropolis.core.arrays import Array
from demetropolis.model.conversion import to_plain_value
from demetropolis.model.series_record import SeriesRecord

# Results use these for their axes, so no parameter or derived quantity can.
AXIS_NAMES = ("chain", "draw")
_MAX_LISTED_ITEMS = 12  # keeps a message within about two lines


def _format_list(items: list[str]) -> str:
    return ", ".join(items[:_MAX_LISTED_ITEMS]) + (
        ", ..." if len(items) > _MAX_LISTED_ITEMS else ""
    )


def _are_arrays_equal(a: Mapping[str, Array], b: Mapping[str, Array]) -> bool:
    return a.keys() == b.keys() and all(np.array_equal(a[k], b[k], equal_nan=True) for k in a)


@attrs.frozen
class Layout:
    """The names and shapes of a model's parameters: plain data, usable without the model.

    Attributes:
        names: The free parameters, in the order of their columns.
        shapes: The shape of each.
        integer: Whether each is an integer.
        fixed: The numeric fixed values, which are not columns. Masks are not applied.
        named: Whether the model was given `parameters=`. If not, it has one vector, "x".
        other_fixed: The names of the fixed values that are not numeric.
        fixed_masks: For each fixed value with masked entries, where those are.
        observations: The observed series of a `SimulatorModel`, with their noise models.
    """

    names: tuple[str, ...]
    shapes: tuple[tuple[int, ...], ...]
    integer: tuple[bool, ...]
    fixed: dict[str, Array] = attrs.field(
        factory=dict, eq=attrs.cmp_using(eq=_are_arrays_equal), hash=False
    )
    named: bool = True
    other_fixed: tuple[str, ...] = ()
    fixed_masks: dict[str, Array] = attrs.field(
        factory=dict, eq=attrs.cmp_using(eq=_are_arrays_equal), hash=False
    )
    observations: tuple[SeriesRecord, ...] = attrs.field(default=(), eq=False, repr=False)

    @cached_property
    def slices(self) -> dict[str, slice]:
        """The columns of each parameter."""
        slices, start = {}, 0
        for name, shape in zip(self.names, self.shapes, strict=True):
            slices[name] = slice(start, start + math.prod(shape))
            start = slices[name].stop
        return slices

    @cached_property
    def declared(self) -> frozenset[str]:
        """The names of all parameters, free or fixed."""
        return frozenset((*self.names, *self.fixed, *self.other_fixed))

    @cached_property
    def dimension(self) -> int:
        """The number of columns in a point."""
        return sum(math.prod(shape) for shape in self.shapes)

    @cached_property
    def labels(self) -> tuple[str, ...]:
        """One label per column: "mu", "beta[0]", "m[0, 1]"."""
        return tuple(
            f"{name}{list(index)}" if index else name
            for name, shape in zip(self.names, self.shapes, strict=True)
            for index in np.ndindex(shape)
        )

    @cached_property
    def _columns_by_label(self) -> dict[str, int]:
        """Each column by its label, also without spaces between the indices."""
        compact = {label.replace(", ", ","): column for column, label in enumerate(self.labels)}
        return compact | {label: column for column, label in enumerate(self.labels)}

    def is_free(self, key: object) -> bool:
        """Whether `key` is the name of a free parameter or the label of a column."""
        return isinstance(key, str) and (key in self.slices or key in self._columns_by_label)

    def get_fixed_value(self, name: str) -> Array:
        """The numeric fixed value `name`, with NaN for its masked entries."""
        value = self.fixed[name]
        return (
            np.where(self.fixed_masks[name], np.nan, value) if name in self.fixed_masks else value
        )

    def check_points(self, points: Array) -> Array:
        """Return `points`, if its last axis has one entry per column."""
        if points.shape[-1:] != (self.dimension,):
            raise ValueError(
                f"points has shape {points.shape}, but its last axis must hold the model's "
                f"{self.dimension} columns."
            )
        return points

    def unpack_points(self, points: ArrayLike) -> dict[str, Array]:
        """Split `(..., d)` points by name. Real parameters may be views of `points`."""
        points = self.check_points(np.asarray(points))
        leading = points.shape[:-1]
        values = {}
        for name, shape, integer in zip(self.names, self.shapes, self.integer, strict=True):
            value = points[..., self.slices[name]].reshape(leading + shape)
            values[name] = value.astype(np.int64) if integer else value
        return values

    def pack_values(self, values: Mapping[str, Any]) -> Array:
        """Join `values`, by name ("beta") or by label ("beta[0]"), into `(n, d)` points.

        Each value is one point's (a number fills a whole array) or has a leading axis of n
        points. Values for fixed parameters are ignored.
        """
        self._check_keys(values)
        shapes = dict(zip(self.names, self.shapes, strict=True))
        parts = {
            key: _to_rows(key, value, shapes.get(key, ()))
            for key, value in values.items()
            if self.is_free(key)
        }
        counts = {name: len(part) for name, part in parts.items() if len(part) != 1}
        if len(set(counts.values())) > 1:
            raise ValueError(
                f"The parameters have different numbers of points: {counts}. Give each the same "
                "number, or one value for all points."
            )
        points = np.empty((max(counts.values(), default=1), self.dimension))
        for name, part in parts.items():
            points[:, self.get_column_indices(name)] = part
        return points

    def _check_keys(self, keys: Collection[str]) -> None:
        """Raise ValueError unless `keys` cover each column once, and name only parameters."""
        counts = np.bincount(
            self.get_column_indices(filter(self.is_free, keys)), minlength=self.dimension
        )
        missing: list[str] = []
        for name, columns in self.slices.items():
            labels = compress(self.labels[columns], counts[columns] == 0)
            missing += labels if counts[columns].any() else [name]
        offending_keys = {
            "no value for": missing,
            "two values for": list(compress(self.labels, counts > 1)),
            "unknown names": [k for k in keys if k not in self.declared and not self.is_free(k)],
        }
        problems = [
            f"{problem} {_format_list(list(map(repr, items)))}"
            for problem, items in offending_keys.items()
            if items
        ]
        if problems:
            raise ValueError(
                f"The points have {' and '.join(problems)}. Give one value for each free "
                f"parameter: {_format_list(list(self.names))}."
            )

    def get_column_indices(self, selection: str | int | Iterable[str | int]) -> Array:
        """The indices of the columns that names, labels or indices select, in the order given."""
        items = (
            selection
            if isinstance(selection, Iterable) and not isinstance(selection, str)
            else [selection]
        )
        return np.array([i for item in items for i in self._find_columns(item)], dtype=np.intp)

    def describe_point(self, point: Array) -> str:
        """One point as text, for messages."""
        pairs = zip(self.labels, point[: _MAX_LISTED_ITEMS + 1], strict=False)
        return _format_list([f"{label}={value:.10g}" for label, value in pairs])

    def _find_columns(self, item: object) -> Iterable[int]:
        if isinstance(item, str):
            return self._find_named_columns(item)
        if isinstance(item, bool) or not isinstance(item, int | np.integer):
            raise TypeError(f"Select parameters by name, label or column index, not by {item!r}.")
        if not -self.dimension <= item < self.dimension:
            raise ValueError(f"There is no column {item}: use 0 to {self.dimension - 1}.")
        return [int(item) % self.dimension]

    def _find_named_columns(self, name: str) -> Iterable[int]:
        if name in self.slices:
            return range(self.dimension)[self.slices[name]]
        for label in (name, name.replace(", ", ",")):
            if label in self._columns_by_label:
                return [self._columns_by_label[label]]
        cause = "is fixed, so it has no column" if name in self.declared else "is not a parameter"
        raise ValueError(f"{name!r} {cause}. Choose from {_format_list(list(self.labels))}.")


def _to_rows(name: str, value: Any, shape: tuple[int, ...]) -> Array:
    plain_value = to_plain_value(value, f"The value for {name!r}")
    try:
        array = np.asarray(plain_value).astype(float)  # an lmfit.Parameter refuses dtype=
    except (TypeError, ValueError) as error:
        raise TypeError(f"The value for {name!r} must be numbers, not {value!r}.") from error
    if array.shape in ((), shape):
        return array.reshape(1, -1)
    if array.shape[1:] == shape:
        return array.reshape(len(array), math.prod(shape))
    raise ValueError(
        f"The value for {name!r} has shape {array.shape}. Give shape {shape} for one point, or "
        "that with one leading axis for several."
    )
