"""Select scalar quantities by name from a result's parameters and derived quantities."""

import math
from collections.abc import Iterable
from typing import TypeAlias

import numpy as np

from demetropolis.core.arrays import Array
from demetropolis.output.protocol import ResultLike

# Names ("beta"), labels ("beta[0]") or column indices, of parameters or derived quantities.
Names: TypeAlias = str | int | Iterable[str | int] | None


def select_quantities(result: ResultLike, names: Names) -> tuple[Array, list[str]]:
    """The values, `(chain, draw, k)`, and their k labels. None selects all free parameters."""
    if names is None:
        return result.draws, list(result.layout.labels)
    items = names if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    parts = [_select_item(result, item) for item in items]
    if not parts:
        raise ValueError(f"names is empty. Leave it out, or choose from {', '.join(result.names)}.")
    values = np.concatenate([values for values, _ in parts], axis=2, dtype=float)
    return values, [label for _, labels in parts for label in labels]


def _select_item(result: ResultLike, item: str | int) -> tuple[Array, list[str]]:
    if isinstance(item, str):
        if item in result.derived:
            return _flatten_elements(item, result.derived[item])
        if (name := item.rpartition("[")[0]) in result.derived:
            return _select_element(item, *_flatten_elements(name, result.derived[name]))
    try:
        columns = result.layout.get_column_indices([item])
    except ValueError as error:
        derived = f" The derived quantities are {', '.join(result.derived)}."
        raise ValueError(f"names: {error}{derived if result.derived else ''}") from None
    return result.draws[..., columns], [result.layout.labels[column] for column in columns]


def _flatten_elements(name: str, values: Array) -> tuple[Array, list[str]]:
    shape = values.shape[2:]
    labels = [f"{name}{list(index)}" if index else name for index in np.ndindex(shape)]
    return values.reshape(*values.shape[:2], math.prod(shape)), labels


def _select_element(requested: str, values: Array, labels: list[str]) -> tuple[Array, list[str]]:
    for column, label in enumerate(labels):
        if label.replace(" ", "") == requested.replace(" ", ""):
            return values[..., column, None], [label]
    span = " to ".join(dict.fromkeys(labels[:1] + labels[-1:]))
    raise ValueError(f"names: there is no {requested!r}, only {span}.")
