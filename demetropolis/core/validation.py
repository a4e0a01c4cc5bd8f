"""Validation of settings, as attrs validators and as functions."""

import math
import numbers
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from demetropolis.core.arrays import Array

Validator: TypeAlias = Callable[[Any, Any, Any], None]


def check_count(name: str, value: Any, least: int = 1) -> int:
    """Return `value` as an int of at least `least`. An integral float, such as 1e4, is valid."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be an integer; got {value!r}")
    number = float(value)
    if not (number.is_integer() and number >= least):
        raise ValueError(f"{name} must be an integer of at least {least}; got {value!r}")
    return int(number)


def validate_count(minimum: int = 1) -> Validator:
    """Return a validator for an integer of at least `minimum`, which stores it as an int."""

    def validate_field(instance: Any, field: Any, value: Any) -> None:
        checked = check_count(f"{type(instance).__name__}: {field.name}", value, minimum)
        object.__setattr__(instance, field.name, checked)

    return validate_field


def validate_range(low: float, high: float = math.inf, *, closed: bool = True) -> Validator:
    """Return a validator for a finite number from `low` to `high`, inclusive if `closed`."""

    def validate_field(instance: Any, field: Any, value: Any) -> None:
        name = f"{type(instance).__name__}: {field.name}"
        if not isinstance(value, numbers.Real):
            raise TypeError(f"{name} must be a number; got {value!r}")
        number = float(value)
        if not (
            math.isfinite(number) and (low <= number <= high if closed else low < number < high)
        ):
            left, right = "[]" if closed else "()"
            raise ValueError(
                f"{name} must be finite and in {left}{low}, {high}{right}; got {value}"
            )

    return validate_field


def validate_flag(instance: Any, field: Any, value: Any) -> None:
    """Require True or False, so that a string such as "no" does not count as True."""
    if value not in (True, False):
        name = f"{type(instance).__name__}: {field.name}"
        raise TypeError(f"{name} must be True or False; got {value!r}")


def to_floats(value: Any) -> Array:
    """Return `value` as an array with at least one axis, or `[nan]` if it is not numeric."""
    try:
        return np.array(value, float, ndmin=1)
    except (TypeError, ValueError):
        return np.array([np.nan])


def check_instance(name: str, value: Any, cls: type) -> None:
    """Raise `TypeError` unless `value` is a `cls`, with a hint for missing parentheses."""
    if not isinstance(value, cls):
        is_uncalled = callable(value) and hasattr(value, "__name__")
        hint = f"; did you mean {value.__name__}()?" if is_uncalled else ""
        if isinstance(getattr(value, "sampler", None), cls):
            hint = "; did you mean its .sampler?"
        raise TypeError(f"{name} must be a dm.{cls.__name__}; got {value!r}{hint}")


def validate_instance(cls: type, optional: bool = False) -> Validator:
    """Return a validator for an instance of `cls`, or for None too if `optional`."""

    def validate_field(instance: Any, field: Any, value: Any) -> None:
        if value is not None or not optional:
            check_instance(f"{type(instance).__name__}: {field.name}", value, cls)

    return validate_field
