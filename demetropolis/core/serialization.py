"""Record classes: those whose instances consist of named fields only."""

import dataclasses
from typing import Any

import attrs


def get_field_names(cls: Any) -> tuple[str, ...] | None:
    """Return the fields of an attrs class, a dataclass or a named tuple; else None."""
    if attrs.has(cls):
        return tuple(field.name for field in attrs.fields(cls))
    if dataclasses.is_dataclass(cls):
        return tuple(field.name for field in dataclasses.fields(cls))
    return getattr(cls, "_fields", None) if issubclass(cls, tuple) else None
