"""Read points that carry labels, so that their values are matched by name and not by position."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from demetropolis.core.arrays import Array
from demetropolis.model.conversion import is_data_array, is_pandas
from demetropolis.model.layout import Layout


def order_by_labels(points: Any, layout: Layout) -> Any:
    """Put labelled `points` into the column order of `layout`, and return others unchanged.

    Args:
        points: A mapping, a pandas or xarray object, a table, a structured array, a named tuple,
            a `BestPoint`, a SciPy `OptimizeResult`, or a list with one of these per point.
        layout: The model's parameters.

    Returns:
        For labelled points, an array of shape `(n, d)`, or `(d,)` for a single point.

    Raises:
        ValueError: The labels do not give a value for each free parameter.
    """
    if isinstance(points, Mapping):
        is_optimize_result = hasattr(points, "x") and hasattr(points, "success")
        return points["x"] if is_optimize_result else _pack_values(points, layout)
    if (values := _read_labelled_values(points, layout)) is not None:
        return _pack_values(values, layout)
    if isinstance(points, list | tuple) and not all(map(np.isscalar, points)):
        rows = [order_by_labels(row, layout) for row in points]
        if any(row is not original for row, original in zip(rows, points, strict=True)):
            return np.vstack(rows)
    return points


def _pack_values(values: Mapping[str, Any], layout: Layout) -> Array:
    """`layout.pack_values`, but with shape `(d,)` if no value has a leading axis."""
    points = layout.pack_values(values)
    shapes = dict(zip(layout.names, layout.shapes, strict=True))
    free_keys = filter(layout.is_free, values)
    has_leading_axis = any(np.ndim(values[key]) > len(shapes.get(key, ())) for key in free_keys)
    return points if has_leading_axis else points[0]


def _read_labelled_values(points: Any, layout: Layout) -> dict[str, Any] | None:
    """The parameters' values by name or label; None if `points` is to be read by position."""
    if is_data_array(points) and points.ndim in (1, 2):
        return _read_labelled_values(points.to_pandas(), layout)
    if isinstance(getattr(points, "values", None), Mapping):  # a `BestPoint`, maybe another model's
        if points.values.keys().isdisjoint(layout.names):
            return None
        return _select_parameters(dict(points.values), layout)
    if is_pandas(points):
        return _read_pandas_values(points, layout)
    if hasattr(type(points), "_asdict"):
        return _select_parameters(points._asdict(), layout)
    names = getattr(getattr(points, "dtype", None), "names", None) or getattr(points, "columns", ())
    return _select_parameters({name: points[name] for name in names}, layout)


def _read_pandas_values(points: Any, layout: Layout) -> dict[str, Any] | None:
    if points.ndim == 2 and not _has_parameter(points.columns, layout):
        points = points.T if _has_parameter(points.index, layout) else points
    keys = points.axes[-1]
    if keys.has_duplicates and _has_parameter(keys[keys.duplicated()], layout):
        raise ValueError(f"The points have duplicate labels: {list(keys[keys.duplicated()])}.")
    if len(keys) == layout.dimension and set(keys) == set(range(layout.dimension)):
        return {layout.labels[int(key)]: value for key, value in points.items()}  # column indices
    return _select_parameters(dict(points.items()), layout)


def _has_parameter(keys: Any, layout: Layout) -> bool:
    return any(layout.is_free(key) for key in keys)


def _select_parameters(values: dict[Any, Any], layout: Layout) -> dict[str, Any] | None:
    """Drop other columns, such as a log density, since a table seldom holds parameters alone."""
    if _has_parameter(values, layout):
        selected = {key: value for key, value in values.items() if layout.is_free(key)}
        # Among the columns "x", "y" and "z", the first is not the vector of an unnamed model.
        if layout.named or "x" not in selected or len(values) != layout.dimension:
            return selected
    elif layout.named and any(isinstance(key, str) for key in values):
        raise ValueError(
            f"The points have the labels {list(values)}, but the parameters are "
            f"{list(layout.names)}. Rename them, or pass a plain array to match by position."
        )
    # An unnamed model has no names to match.
    if any(isinstance(key, str) for key in values) and len(values) == layout.dimension:
        return dict(zip(layout.labels, values.values(), strict=True))
    return None
