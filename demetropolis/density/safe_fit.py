"""The one place where a numerical failure of a fit is caught."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar

import attrs
import numpy as np

_Arguments = ParamSpec("_Arguments")
_Fitted = TypeVar("_Fitted")


def attempt_fit(
    fit: Callable[_Arguments, _Fitted], *args: _Arguments.args, **kwargs: _Arguments.kwargs
) -> _Fitted | None:
    """Return `fit(*args, **kwargs)`, or None if it fails numerically.

    Degenerate, huge or non-finite data cause a singular matrix or a domain error (both are
    `ValueError`), an overflow, or a result with non-finite parameters. A fitted density only
    proposes points, so the caller can always continue with the previous one.
    """
    try:
        with np.errstate(all="ignore"):
            fitted = fit(*args, **kwargs)
    except (ValueError, ArithmeticError):
        return None
    return fitted if _has_valid_parameters(fitted) else None


def _has_valid_parameters(value: object) -> bool:
    """Return True if every array in `value` is finite and no scalar is NaN."""
    if attrs.has(type(value)):
        value = attrs.astuple(value, recurse=False)  # type: ignore[arg-type]
    if isinstance(value, tuple):
        return all(map(_has_valid_parameters, value))
    if isinstance(value, np.ndarray):
        return bool(np.isfinite(value).all())
    # An infinite scalar is legitimate: a threshold that is not set, or the worst possible score.
    return not (isinstance(value, float) and np.isnan(value))
