"""`Real` and `Integer`, and the checked form that they are reduced to."""

import math
from typing import Any

import attrs
import numpy as np
from numpy.typing import ArrayLike

from demetropolis.core.arrays import Array
from demetropolis.core.validation import check_count
from demetropolis.model.conversion import is_pandas, to_plain_value
from demetropolis.model.distributions import Distribution, Multivariate, wrap_distribution

# Beyond this, too few floats lie between neighbouring integers to weight them equally.
_MAX_INTEGER = 2**40
# The default sampler holds several d x d matrices, each of which takes 0.8 GB at this dimension.
MAX_DIMENSION = 10_000


@attrs.frozen(eq=False)
class Domain:
    """One parameter's bounds, broadcast to its shape and clipped to its prior's support."""

    lower: Array
    upper: Array
    integer: bool
    prior: Distribution | None

    @property
    def two_sided(self) -> Array:
        """Which elements have two finite bounds."""
        return np.asarray(np.isfinite(self.lower) & np.isfinite(self.upper))


@attrs.frozen(eq=False)
class Real:
    """A real parameter, or an array of them.

    Args:
        lower: The lower bound, which is open: a number, an array, or None for no bound.
        upper: The upper bound, likewise.
        shape: The parameter's shape. By default it follows the bounds and the prior.
        prior: A continuous scipy.stats distribution, which the bounds truncate. By default the
            prior is flat within the bounds.
    """

    lower: ArrayLike | None = None
    upper: ArrayLike | None = None
    shape: int | tuple[int, ...] = attrs.field(default=(), kw_only=True)
    prior: Any = attrs.field(default=None, kw_only=True)
    domain: Domain = attrs.field(init=False, repr=False)

    def __attrs_post_init__(self) -> None:
        object.__setattr__(self, "domain", _build_domain(self, integer=False))


@attrs.frozen(eq=False)
class Integer:
    """An integer parameter, or an array of them.

    Args:
        lower: The lowest value, which is included: an integer, an array, or None for no bound.
        upper: The highest value, likewise.
        shape: The parameter's shape. By default it follows the bounds and the prior.
        prior: A discrete scipy.stats distribution, which the bounds truncate. By default all
            values are equally likely.
    """

    lower: ArrayLike | None
    upper: ArrayLike | None
    shape: int | tuple[int, ...] = attrs.field(default=(), kw_only=True)
    prior: Any = attrs.field(default=None, kw_only=True)
    domain: Domain = attrs.field(init=False, repr=False)

    def __attrs_post_init__(self) -> None:
        object.__setattr__(self, "domain", _build_domain(self, integer=True))


def _build_domain(parameter: Real | Integer, integer: bool) -> Domain:
    _check_same_labels(parameter.lower, parameter.upper)
    lower = _read_bound("lower", parameter.lower, -np.inf, integer)
    upper = _read_bound("upper", parameter.upper, np.inf, integer)
    prior = None if parameter.prior is None else _read_prior(parameter.prior, integer)
    lowest, highest = (-np.inf, np.inf) if prior is None else prior.get_support()
    shape = _broadcast_shape(
        parameter.shape, lower=lower.shape, upper=upper.shape, prior=np.shape(lowest)
    )
    lower, upper = np.broadcast_to(lower, shape), np.broadcast_to(upper, shape)
    if empty_range := _describe_empty_range(lower, upper, integer):
        raise ValueError(
            f"lower must be below upper, but the bounds are {empty_range}. Swap them, or to fix a "
            "parameter, give its value under parameters=."
        )
    if isinstance(prior, Multivariate):
        _check_multivariate(prior, lower, upper)
    lower, upper = np.asarray(np.maximum(lower, lowest)), np.asarray(np.minimum(upper, highest))
    if prior is not None and (
        _describe_empty_range(lower, upper, integer)
        or not np.isfinite(prior.compute_log_mass(lower, upper)).all()
    ):
        raise ValueError(
            "The prior has no probability between lower and upper, or too little to compute. "
            "Widen the bounds, or move the prior."
        )
    return Domain(lower, upper, integer, prior)


def _check_same_labels(lower: Any, upper: Any) -> None:
    """Bounds are paired by position, which is wrong for pandas objects in different orders."""
    if not (is_pandas(lower) and is_pandas(upper)):
        return
    lower_labels, upper_labels = ([list(axis) for axis in end.axes] for end in (lower, upper))
    if lower_labels != upper_labels:
        raise ValueError(
            f"lower has the labels {lower_labels}, but upper has {upper_labels}. Give both the "
            "same labels in the same order."
        )


def _read_bound(name: str, value: Any, default: float, integer: bool) -> Array:
    plain_value = to_plain_value(value, name)
    try:
        entries = np.array(plain_value, dtype=object)
        entries[np.equal(entries, np.array(None))] = default
        bound = entries.astype(float)
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"{name} must be a number, an array or None, not {value!r}. A distribution goes "
            "under prior=."
        ) from error
    if np.isnan(bound).any():
        raise ValueError(f"{name} is NaN or masked. For no bound, use None.")
    if integer and np.any(bound != np.floor(bound)):
        raise ValueError(f"{name} of an Integer must be an integer, not {value!r}. Round it.")
    if integer and np.any(np.isfinite(bound) & (np.abs(bound) > _MAX_INTEGER)):
        raise ValueError(
            f"{name} of an Integer must be within 2**40 of zero, not {value!r}. Shift the "
            "parameter, use None for no bound, or use a Real."
        )
    return bound


def _read_prior(given: Any, integer: bool) -> Distribution:
    prior = wrap_distribution(given)
    if prior.discrete and not integer:
        raise TypeError("A Real cannot have a discrete prior. Use Integer(..., prior=...).")
    if integer and not prior.discrete:
        raise TypeError(
            "An Integer cannot have a continuous prior. Use a discrete one, such as "
            "stats.poisson(3), or use Real(..., prior=...)."
        )
    return prior


def _broadcast_shape(given: Any, **parts: tuple[int, ...]) -> tuple[int, ...]:
    items = given if isinstance(given, tuple | list) else (given,)
    try:
        sizes = tuple(check_count("shape", size) for size in items)
    except (TypeError, ValueError):
        raise ValueError(
            f"shape must be a positive integer or a tuple of them, not {given!r}."
        ) from None
    check_dimension(math.prod(sizes))
    try:
        shape = np.broadcast_shapes(sizes, *parts.values())
    except ValueError:
        shape = None
    if shape is None or (sizes and shape != sizes) or 0 in shape:
        found = ", ".join(f"{k} has shape {v}" for k, v in parts.items() if v)
        expected = f"shape={given!r}" if sizes else "one shape that is not empty"
        raise ValueError(f"The bounds and the prior must broadcast to {expected}, but {found}.")
    return shape


def check_dimension(dimension: int) -> None:
    """Raise ValueError if `dimension`, a number of free values, is above `MAX_DIMENSION`."""
    if dimension > MAX_DIMENSION:
        raise ValueError(
            f"{dimension:,} free values exceed the maximum dimension of {MAX_DIMENSION:,}. "
            "Reduce the number of parameters, or use a sampler with gradients."
        )


def _describe_empty_range(lower: Array, upper: Array, integer: bool) -> str:
    """The first pair of bounds with nothing between them, as text; "" if there is none."""
    empty = lower >= (upper + 1 if integer else upper)
    if not empty.any():
        return ""
    index = tuple(np.argwhere(empty)[0].tolist())
    return f"({lower[index]:g}, {upper[index]:g})" + (f" at index {list(index)}" if index else "")


def _check_multivariate(prior: Multivariate, lower: Array, upper: Array) -> None:
    if np.isfinite(lower).any() or np.isfinite(upper).any():
        raise ValueError(
            "A multivariate prior cannot be truncated by lower or upper. Keep the bounds, leave "
            "prior= out, and add its logpdf in your function."
        )
    if lower.shape[-1] != prior.source.dim:
        raise ValueError(
            f"shape must end in {prior.source.dim}, the dimension of the multivariate prior, but "
            f"is {lower.shape}."
        )
