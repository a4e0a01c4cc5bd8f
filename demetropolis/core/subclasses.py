"""Find classes by inheritance, so that a stored name is resolved without an import."""

from typing import Any


def find_subclasses(base: Any) -> list[Any]:
    """Return the direct and indirect subclasses of `base`, siblings in order of definition."""
    return [cls for child in base.__subclasses__() for cls in (child, *find_subclasses(child))]
