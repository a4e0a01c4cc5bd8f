"""`Fixed`, and the detection of values that were probably not meant to be fixed."""

import inspect
import numbers
import reprlib
from collections.abc import Mapping
from typing import Any

import attrs

from demetropolis.model.conversion import has_unit, is_pandas

# An object with all the attributes of one entry describes a free parameter in another library.
_PARAMETER_ATTRIBUTES = (
    ("vary", "min", "max"),  # lmfit
    ("minbound", "maxbound"),  # spotpy
    ("bounds", "fixed"),  # astropy.modeling
    ("lb", "ub"),  # scipy.optimize.Bounds
    ("left", "right", "closed"),  # pandas.Interval
    ("nominal_value", "std_dev"),  # uncertainties
)
_DISTRIBUTION_METHODS = (
    "logpdf", "log_pdf", "logpmf", "log_prob", "ln_prob", "logp", "pdf", "pmf", "cdf", "ppf", "rvs",
)  # fmt: skip
_DECLARATION_KEYS = (
    {"min", "max"}, {"lower", "upper"}, {"low", "high"}, {"lo", "hi"}, {"lb", "ub"},
    {"bounds"}, {"prior"},
)  # fmt: skip


@attrs.frozen(eq=False)
class Fixed:
    """A value under `parameters` that is passed to the function as it is, and is not sampled.

    Most values are fixed without it. It is required for one that looks like bounds or like a
    distribution, such as `Fixed((0, 10))`.

    Args:
        value: Any object.
    """

    value: Any


def unwrap_fixed(value: Any) -> Any:
    """The object that the function receives for the fixed `value`."""
    return value.value if isinstance(value, Fixed) else value


def check_unambiguous(value: Any) -> None:
    """Raise TypeError if the bare `value` may have been meant as a free parameter."""
    if _looks_like_bounds(value):
        resemblance, advice = "bounds", "write dm.Real(lower, upper)"
    elif any(_has_attribute(value, name) for name in _DISTRIBUTION_METHODS):
        resemblance = "a distribution, but is not one that can be a prior"
        advice = "give a scipy.stats distribution, or dm.Real() with the log prior in the function"
    elif _looks_like_declaration(value):
        resemblance, advice = "a parameter declaration", "write dm.Real(lower, upper, prior=...)"
    else:
        return
    text = " ".join(reprlib.repr(value).split())  # a Series has several lines
    raise TypeError(
        f"{text} looks like {resemblance}. To sample the parameter, {advice}. To "
        "pass this value to the function as it is, write dm.Fixed(value)."
    )


def _looks_like_bounds(value: Any) -> bool:
    if not isinstance(value, tuple | list):
        return isinstance(value, slice) and _is_interval((value.start, value.stop))
    return _is_interval(value) or (len(value) > 0 and all(map(_is_interval, value)))


def _is_interval(value: Any) -> bool:
    """Whether `value` is a tuple or list of two increasing numbers, with None for no bound."""
    if not isinstance(value, tuple | list) or len(value) != 2:
        return False
    ends = [end for end in value if end is not None]
    if not all(isinstance(end, numbers.Real) or _is_scalar_quantity(end) for end in ends):
        return False
    return len(ends) < 2 or any(map(has_unit, ends)) or bool(ends[0] < ends[1])


def _is_scalar_quantity(value: Any) -> bool:
    return has_unit(value) and not getattr(value, "shape", ())


def _looks_like_declaration(value: Any) -> bool:
    if isinstance(value, Mapping) or (is_pandas(value) and value.ndim == 1):
        return any(all(key in value for key in keys) for keys in _DECLARATION_KEYS)
    return any(all(_has_attribute(value, n) for n in names) for names in _PARAMETER_ATTRIBUTES)


def _has_attribute(value: Any, name: str) -> bool:
    """Unlike `hasattr`, this runs none of the object's code, and ignores a DataFrame's columns."""
    return inspect.getattr_static(value, name, attrs.NOTHING) is not attrs.NOTHING
