"""Call the user's function on a batch of points and check its output. This is the hot path."""

import reprlib
from collections.abc import Callable, Iterator, Mapping
from math import inf
from time import perf_counter
from typing import Any

import numpy as np

from demetropolis.core.arrays import Array
from demetropolis.core.errors import ModelError
from demetropolis.core.program_errors import ProgramError, ProgramSetupError
from demetropolis.model.batch_result import BatchResult, build_output_error, join_derived
from demetropolis.model.conversion import to_numpy
from demetropolis.model.fixed import unwrap_fixed
from demetropolis.model.layout import AXIS_NAMES, Layout

_FLOAT = np.dtype(float)
_NAN_CAUSE = "NaN"
_PLUS_INFINITY = (
    "The model returned +inf, which a chain could never leave. Look for a wrong sign, an overflow "
    "or a scale of zero; to reject a point, return -inf."
)


class Caller:
    """Passes copies of the points to the function, and checks and copies its output.

    Args:
        function: The user's function.
        layout: The names, shapes and columns of its parameters.
        parameters: The `parameters` of `Model`; None if `function` takes one vector.
        reject: The exceptions that reject a point.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        layout: Layout,
        parameters: Mapping[str, Any] | None,
        reject: tuple[type[Exception], ...],
    ):
        self._function = function
        self._layout = layout
        self._reject: tuple[type[Exception], ...] = (*reject, ProgramError)
        # Free parameters keep an entry here, so that keywords arrive in the user's order.
        self._keywords = {
            name: None if name in layout.slices else unwrap_fixed(value)
            for name, value in (parameters or {}).items()
        }
        self._reserved_names = layout.declared.union(AXIS_NAMES)

    def call_scalar(self, x: Array) -> BatchResult:
        """Call a scalar function once per row of `x`, shape `(n, d)`."""
        function, named = self._function, self._layout.named
        values: list[float] = []
        failures: list[tuple[int, str]] = []
        derived: dict[int, dict[str, Array]] = {}
        arguments: Any = self._generate_keywords(x) if named else x.copy()
        seconds: list[float] = []
        for argument in arguments:
            start_time = perf_counter()
            try:
                value = function(**argument) if named else function(argument)
            except self._reject as error:
                failures.append((len(values), _describe_exception(error)))
                value = -inf
            except Exception as error:
                raise self._build_exception_error(error, x[len(values)]) from error
            seconds.append(perf_counter() - start_time)
            # NaN fails this comparison too. Anything but a float is read at once, since the
            # next call may reuse its memory.
            if not (isinstance(value, float) and value < inf):
                row = len(values)
                value, quantities = self._read_row(value, x[row])
                if value != value:
                    failures.append((row, _NAN_CAUSE))
                    value = -inf
                elif quantities:
                    derived[row] = quantities
            values.append(value)
        joined = {}
        if derived:
            parts = [(i, derived.get(i, {})) for i, value in enumerate(values) if value > -inf]
            joined = join_derived(parts, len(x), x)
        return BatchResult(
            np.array(values, _FLOAT), joined, tuple(failures), len(values), tuple(seconds)
        )

    def call_vectorized(self, x: Array) -> BatchResult:
        """Call a vectorized function once on `x`, shape `(n, d)`."""
        n = len(x)
        if not n:
            return BatchResult.concatenate([])
        start_time = perf_counter()
        try:
            if self._keywords:
                output = self._function(**self._keywords | self._layout.unpack_points(x.copy()))
            else:
                output = self._function(x.copy())
        except self._reject as error:
            return self._find_failures(x, error, perf_counter() - start_time)
        except Exception as error:
            raise self._build_exception_error(error, x) from error
        seconds = ((perf_counter() - start_time) / n,) * n
        if (
            type(output) is np.ndarray
            and output.dtype is _FLOAT
            and output.shape == (n,)
            and output.item(output.argmax()) < inf  # argmax picks any NaN, and is faster than max
        ):
            return BatchResult(output.copy(), {}, (), n, seconds)
        return self._build_batch_outcome(output, x)._replace(seconds=seconds)

    def _generate_keywords(self, x: Array) -> Iterator[dict[str, Any]]:
        # Reals stay NumPy floats, which give NaN or inf where Python's would raise.
        columns = [
            value.tolist() if value.ndim == 1 and value.dtype.kind == "i" else value
            for value in self._layout.unpack_points(x.copy()).values()
        ]
        for row in zip(*columns, strict=True):
            keywords = self._keywords.copy()
            keywords.update(zip(self._layout.names, row, strict=True))
            yield keywords

    def _read_row(self, output: Any, point: Array) -> tuple[float, dict[str, Array]]:
        try:
            value, extras = _split_output(output)
            value = _read_scalar(value)
            if value == inf:
                raise ValueError(_PLUS_INFINITY)
            if not value > -inf:  # at a rejected point, `extras` may hold any placeholder
                return value, {}
            return value, read_derived(_get_derived(output, extras), self._reserved_names, None)
        except (TypeError, ValueError) as error:
            raise self._build_output_error(error, point) from None

    def _build_batch_outcome(self, output: Any, x: Array) -> BatchResult:
        n = len(x)
        try:
            values, extras = _split_output(output)
            values = _read_batch(values, n)
            quantities = {}
            if extras and (is_finite := np.isfinite(values)).any():
                derived = replace_placeholders(_get_derived(output, extras), is_finite)
                quantities = read_derived(derived, self._reserved_names, n)
        except (TypeError, ValueError) as error:
            raise self._build_output_error(error, x) from None
        if values[values.argmax()] < inf:
            return BatchResult(values, quantities, (), n)
        failed = np.flatnonzero(np.isnan(values))
        values[failed] = -inf
        if values.max() == inf:
            raise self._build_output_error(ValueError(_PLUS_INFINITY), x[values.argmax()])
        return BatchResult(
            values, quantities, tuple((row, _NAN_CAUSE) for row in failed.tolist()), n
        )

    def _find_failures(self, x: Array, error: Exception, seconds: float) -> BatchResult:
        """Retry the batch `x` row by row, after it raised the rejected exception `error`."""
        if len(x) == 1:
            return BatchResult(
                np.array([-inf]), {}, ((0, _describe_exception(error)),), 1, (seconds,)
            )
        outcome = BatchResult.concatenate([self.call_vectorized(row) for row in x[:, None]])
        return outcome._replace(n_calls=outcome.n_calls + len(x))

    def _build_exception_error(self, error: Exception, point: Array) -> ModelError:
        message = f"The model raised {_describe_exception(error)}{self._describe_location(point)}"
        # Rejecting a mistake in the code would only hide it.
        mistakes = TypeError | NameError | AttributeError | ImportError | ProgramSetupError
        if not isinstance(error, mistakes):
            message += (
                "\nIf such points should just be rejected, "
                f"pass reject=({type(error).__name__},) to Model."
            )
        return ModelError(message, point.copy(), error)

    def _build_output_error(self, error: Exception, point: Array) -> ModelError:
        return build_output_error(error, point.copy(), self._describe_location(point))

    def _describe_location(self, point: Array) -> str:
        if point.ndim == 1:
            return f"\nPoint: {self._layout.describe_point(point)}"
        return f"\nFirst of a batch of {len(point)}: {self._layout.describe_point(point[0])}"


def _describe_exception(error: Exception) -> str:
    name = type(error).__name__
    return f"{name}: {error}" if str(error) else name


def _split_output(output: Any) -> tuple[Any, tuple[Any, ...]]:
    """Split `output` into the log density and the items that follow it, all unchecked."""
    return (output[0], output[1:]) if isinstance(output, tuple) and output else (output, ())


def _get_derived(output: Any, extras: tuple[Any, ...]) -> Mapping[Any, Any]:
    """The derived quantities in `extras`, the items of `output` that follow the log density."""
    if not extras:
        return {}
    if len(extras) == 1 and (extras[0] is None or isinstance(extras[0], Mapping)):
        return extras[0] or {}
    raise TypeError(
        f"The model returned the tuple {reprlib.repr(output)}. Return the log density alone, or "
        'with derived quantities as (log_density, {"name": value}).'
    )


def replace_placeholders(derived: Mapping[Any, Any], is_finite: Array) -> Mapping[Any, Any]:
    """In each list with one item per point, replace the rejected points' items by a valid one."""
    if is_finite.all():
        return derived
    rows = np.where(is_finite, np.arange(len(is_finite)), is_finite.argmax())
    return {
        name: [value[row] for row in rows]
        if isinstance(value, list) and len(value) == len(rows)
        else value
        for name, value in derived.items()
    }


def _read_scalar(value: Any) -> float:
    """Convert `value` to the log density of one point."""
    if isinstance(value, float):
        return value
    array = _to_log_density_array(value)
    if array.size != 1:
        raise ValueError(
            f"The model returned an array of shape {array.shape} for one point, not one number. "
            "If these are terms of the log density, sum them. If the function takes a batch of "
            "points, pass vectorized=True."
        )
    return float(array.item())


def _read_batch(value: Any, n: int) -> Array:
    """Copy `value` into the log densities of `n` points, shape `(n,)`."""
    array = _to_log_density_array(value)
    # SciPy's multivariate densities squeeze a batch of one to a number.
    if array.shape not in ((n,), (n, 1)) and not (n == 1 and array.ndim == 0):
        raise ValueError(
            f"The vectorized model returned shape {array.shape} for {n} points, not ({n},). Sum "
            "terms over every axis but the first, as in .sum(axis=-1). If the function takes one "
            "point at a time, leave vectorized=True out."
        )
    return array.astype(float).reshape(n)


def read_derived(
    derived: Mapping[Any, Any], reserved_names: frozenset[str], n: int | None
) -> dict[str, Array]:
    """Check the derived quantities, and copy them into arrays of shape `(n, ...)`.

    Args:
        derived: The values that the function returned, by name.
        reserved_names: The names of the parameters and of the result's axes.
        n: The batch size; None for one point, whose arrays get a leading axis of length 1.
    """
    arrays = {}
    for name, value in derived.items():
        if not isinstance(name, str):
            raise TypeError(f"The model named a derived quantity {name!r}. Use a string.")
        if name in reserved_names:
            raise ValueError(
                f"The model returned a derived quantity named {name!r}, which is already the name "
                "of a parameter or of an axis of the results. Rename it."
            )
        array = to_numpy(value, f"The derived quantity {name!r}")
        if array is None or array.dtype.kind not in "biuf":
            raise TypeError(
                f"The model returned {reprlib.repr(value)} for the derived quantity {name!r}. "
                "Return a real number or an array of them."
            )
        if n is None:
            array = array[None]
        elif array.shape[:1] != (n,):
            raise ValueError(
                f"The vectorized model returned shape {array.shape} for the derived quantity "
                f"{name!r} of {n} points. Give it a first axis of length {n}."
            )
        # A Python int may be a float at the next point, as with max(0, x).
        keeps_dtype = array.dtype.kind == "b" or (
            array.dtype.kind != "f" and hasattr(value, "dtype")
        )
        arrays[name] = array.astype(array.dtype if keeps_dtype else float)
    return arrays


def _to_log_density_array(value: Any) -> Array:
    array = to_numpy(value, "The log density that the model returned")
    if array is not None and array.dtype.kind in "iuf":
        return array
    if value is None:
        hint = "Check that every path through the function ends in a return statement."
    elif array is not None and array.dtype.kind == "c":
        hint = "Look for a root or power of a negative number, or take the real part."
    else:
        hint = "Return the log density as a float, or -inf to reject a point."
    raise TypeError(f"The model returned {reprlib.repr(value)}, not a real number. {hint}")
