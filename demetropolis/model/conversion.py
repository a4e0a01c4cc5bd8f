"""Convert the arrays of other libraries to NumPy, without dropping a mask or a unit."""

import reprlib
from typing import Any

import numpy as np

from demetropolis.core.arrays import Array

_PLAIN_SCALAR_TYPES = frozenset({float, int, bool, np.float64, type(None)})


def to_numpy(value: Any, description: str) -> Array | None:
    """Convert `value` as `to_plain_value` does, then to an array that may share its memory.

    Returns:
        The array, or None if `value` is not an array, such as a ragged list.
    """
    value = to_plain_value(value, description)
    try:
        return np.asarray(value)
    except (TypeError, ValueError, RuntimeError):
        return None


def to_plain_value(value: Any, description: str) -> Any:
    """Remove from `value` all that `np.asarray` would misread or refuse.

    Arrays are moved to the CPU, masked entries become NaN, and dimensionless quantities are
    multiplied by their scale (1 km/m is 1000). The same applies within lists and tuples.

    Args:
        value: A number, an array of any library, or nested sequences of them.
        description: Names `value` at the start of an error message.

    Raises:
        ValueError: `value` has a physical unit.
    """
    cls = type(value)
    if cls is np.ndarray or cls in _PLAIN_SCALAR_TYPES:
        return value
    if isinstance(value, list | tuple):
        if _PLAIN_SCALAR_TYPES.issuperset(map(type, value)):
            return value
        return [to_plain_value(item, description) for item in value]
    if hasattr(cls, "detach"):  # PyTorch
        return value.detach().cpu()
    if hasattr(cls, "__cuda_array_interface__") and hasattr(cls, "get"):  # CuPy
        return value.get()
    if is_data_array(value):  # it wraps another array
        return to_plain_value(value.data, description)
    if hasattr(cls, "filled"):
        value = np.ma.filled(value.astype(float), np.nan)
    return _to_dimensionless(value, description) if has_unit(value) else value


def has_unit(value: Any) -> bool:
    """Whether `value` is a pint quantity, or an astropy quantity or table column with a unit."""
    cls = type(value)
    return hasattr(cls, "m_as") or (hasattr(cls, "unit") and hasattr(value.unit, "is_equivalent"))


def _to_dimensionless(quantity: Any, description: str) -> Any:
    if hasattr(type(quantity), "m_as"):
        # Not `dimensionless`, which also holds for angles and would turn degrees into radians.
        if quantity.unitless:
            return to_plain_value(quantity.m_as(""), description)
    elif quantity.unit.is_equivalent(""):
        return quantity.unit.to("", np.asarray(quantity))
    raise ValueError(
        f"{description} has a physical unit: {reprlib.repr(quantity)}. Parameters and results are "
        "plain numbers, so convert it to the unit that you intend, with .to_value(unit) in "
        "astropy or .m_as(unit) in pint."
    )


def is_pandas(value: Any) -> bool:
    """Whether `value` is a pandas Series or DataFrame."""
    return hasattr(type(value), "iloc") and hasattr(type(value), "axes")


def is_data_array(value: Any) -> bool:
    """Whether `value` is an xarray DataArray."""
    return hasattr(type(value), "coords") and hasattr(type(value), "get_axis_num")
