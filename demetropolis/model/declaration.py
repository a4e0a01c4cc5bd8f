"""Read and check the arguments of `Model`."""

import inspect
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from demetropolis.core.arrays import Array
from demetropolis.core.validation import check_count
from demetropolis.model.conversion import to_plain_value
from demetropolis.model.distributions import is_distribution, wrap_distribution
from demetropolis.model.fixed import Fixed, check_unambiguous, unwrap_fixed
from demetropolis.model.layout import AXIS_NAMES, Layout
from demetropolis.model.parameters import Domain, Integer, Real, check_dimension


def read_parameters(dimension: Any, bounds: Any, parameters: Any) -> tuple[Layout, list[Domain]]:
    """Build the layout and the free parameters' domains from these arguments of `Model`."""
    dimension = None if dimension is None else _read_dimension(dimension)
    if parameters is None:
        domain = _read_vector_domain(dimension, bounds)
        layout, domains = Layout(("x",), (domain.lower.shape,), (False,), named=False), [domain]
    elif bounds is None:
        layout, domains = _read_named_parameters(parameters)
    else:
        raise TypeError(
            "Give bounds= or parameters=, not both. Under parameters=, bounds are written "
            "Real(lower, upper)."
        )
    if dimension is not None and dimension != layout.dimension:
        raise ValueError(
            f"dimension is {dimension}, but {'parameters' if layout.named else 'bounds'} "
            f"describes {layout.dimension} columns. Leave dimension out."
        )
    return layout, domains


def _read_dimension(value: Any) -> int:
    try:
        dimension = check_count("dimension", value)
    except (TypeError, ValueError) as error:
        raise type(error)(
            f"dimension must be a positive integer, not {value!r}. Bounds go under bounds=, "
            "and named parameters under parameters=."
        ) from None
    check_dimension(dimension)
    return dimension


def _read_vector_domain(dimension: int | None, bounds: Any) -> Domain:
    if bounds is None:
        if dimension is None:
            raise TypeError(
                "Model needs to know its parameters: give dimension=, bounds= or parameters=."
            )
        return Real(shape=dimension).domain
    if hasattr(bounds, "lb") and hasattr(bounds, "ub"):  # scipy.optimize.Bounds
        bounds = np.column_stack([bounds.lb, bounds.ub])
        bounds = bounds[0] if len(bounds) == 1 and dimension is not None else bounds
    pairs = np.array(to_plain_value(bounds, "bounds"), dtype=object)
    if pairs.shape == (2,) and dimension is not None and all(np.ndim(end) == 0 for end in pairs):
        pairs = np.tile(pairs, (dimension, 1))
    if pairs.ndim != 2 or pairs.shape[1] != 2:
        raise ValueError(
            "bounds must hold one (lower, upper) pair for each parameter, such as "
            f"[(0, 1), (0, None)], or be one pair beside dimension=, but is {bounds!r}. "
            "Bounds by name go under parameters=, as Real(lower, upper)."
        )
    check_dimension(len(pairs))
    try:
        return Real(pairs[:, 0], pairs[:, 1]).domain
    except (TypeError, ValueError) as error:
        raise type(error)(f"bounds: {error}") from None


def _read_named_parameters(parameters: Any) -> tuple[Layout, list[Domain]]:
    if not isinstance(parameters, Mapping):
        raise TypeError(
            "parameters must be a dict from names to priors, Real, Integer or fixed values, "
            f"not {parameters!r}."
        )
    free, fixed, masks, other_fixed = {}, {}, {}, []
    for name, value in parameters.items():
        _check_name(name)
        try:
            domain = read_domain(value)
        except (TypeError, ValueError) as error:
            raise type(error)(f"parameters[{name!r}]: {error}") from None
        if domain is not None:
            free[name] = domain
        elif (array := _to_numeric_array(unwrap_fixed(value))) is not None:
            fixed[name] = array
            if (mask := np.ma.getmask(np.ma.asarray(unwrap_fixed(value)))).any():
                masks[name] = np.array(mask)
        else:
            other_fixed.append(name)
    if not free:
        raise ValueError(
            "parameters has nothing to sample, since every value in it counts as fixed. Give at "
            "least one a scipy.stats prior, Real(lower, upper) or Integer(lower, upper)."
        )
    domains = list(free.values())
    shapes = tuple(domain.lower.shape for domain in domains)
    integer = tuple(domain.integer for domain in domains)
    check_dimension(sum(domain.lower.size for domain in domains))
    layout = Layout(
        tuple(free), shapes, integer, fixed, other_fixed=tuple(other_fixed), fixed_masks=masks
    )
    label, count = Counter(layout.labels).most_common(1)[0]
    if count > 1:
        raise ValueError(f"parameters gives two columns the label {label!r}. Rename one.")
    return layout, domains


def _check_name(name: object) -> None:
    if not isinstance(name, str) or not name:
        raise TypeError(f"The names in parameters must be non-empty strings, not {name!r}.")
    if name in AXIS_NAMES:
        raise ValueError(f"parameters cannot use {name!r}, an axis of the results. Rename it.")


def read_domain(value: Any) -> Domain | None:
    """The domain that a `value` of `parameters` declares; None for a fixed value."""
    if isinstance(value, Real | Integer):
        return value.domain
    if isinstance(value, Fixed):
        return None
    if value is Real or value is Integer or value is Fixed:
        raise TypeError(f"Call the class: write {value.__name__}(...) with its arguments.")
    if is_distribution(value):
        cls = Integer if wrap_distribution(value).discrete else Real
        return cls(None, None, prior=value).domain
    if isinstance(value, list | tuple) and any(map(is_declaration, value)):
        raise TypeError(
            "A list of priors or parameters is not a vector parameter. Use arrays, as in "
            "stats.norm([0, 1], [1, 2]) or Real([0, 1], [5, 6]), or give each its own name. "
            "To pass the list to the function as it is, write dm.Fixed(value)."
        )
    if isinstance(value, Mapping) and any(map(is_declaration, value.values())):
        raise TypeError(
            "Parameters cannot be nested: give each Real or prior in this dict its own name under "
            "parameters. To pass the dict to the function as it is, write dm.Fixed(value)."
        )
    check_unambiguous(value)
    return None


def is_declaration(value: Any) -> bool:
    """Whether `value` declares a free parameter."""
    return isinstance(value, Real | Integer) or is_distribution(value)


def _to_numeric_array(value: object) -> Array | None:
    if not isinstance(value, int | float | list | tuple | np.ndarray | np.generic):
        return None
    try:
        array = np.array(value)
    except (TypeError, ValueError, RuntimeError):  # ragged, or not on the CPU
        return None
    return array if array.dtype.kind in "biuf" else None


def read_reject(reject: Any) -> tuple[type[Exception], ...]:
    """The exceptions to reject, as a tuple."""
    classes = tuple(reject) if isinstance(reject, tuple | list | set) else (reject,)
    if not all(isinstance(c, type) and issubclass(c, Exception) for c in classes):
        raise TypeError(
            f"reject must hold subclasses of Exception, as in reject=(ValueError,), not {reject!r}."
        )
    return classes


def check_function(function: Any, keywords: Iterable[str] | None) -> None:
    """Raise TypeError unless `function` takes `keywords`, or one array if that is None."""
    if not callable(function):
        raise TypeError(f"function must be a callable that gives a log density, not {function!r}.")
    try:
        # A decorator may take other arguments than the function that it wraps.
        signature = inspect.signature(function, follow_wrapped=False)
    except (TypeError, ValueError):  # compiled functions may have none
        return
    try:
        if keywords is None:
            signature.bind(None)
        else:
            signature.bind(**dict.fromkeys(keywords))
    except TypeError as error:
        expected = (
            "one array. Name its arguments under parameters=, or bind data with functools.partial"
            if keywords is None
            else f"the keywords {list(keywords)}. Make its arguments match parameters="
        )
        raise TypeError(
            f"function has arguments {list(signature.parameters)} ({error}), but will be called "
            f"with {expected}."
        ) from None
