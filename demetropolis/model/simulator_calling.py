"""Call a simulator on a batch of points, and apply the likelihood to its outputs."""

from collections.abc import Callable, Mapping
from time import perf_counter
from typing import Any

import numpy as np

from demetropolis.core.arrays import Array
from demetropolis.model.batch_result import BatchResult
from demetropolis.model.calling import (
    Caller,
    read_derived,
    replace_placeholders,
)
from demetropolis.model.layout import Layout
from demetropolis.model.likelihood import Likelihood


class SimulatorCaller(Caller):
    """A `Caller` whose function returns outputs. Points have the noise parameters too.

    Args:
        simulate: The user's simulator.
        input_layout: The simulator's own parameters, which are the first columns of a point.
        parameters: The `parameters` of `SimulatorModel`.
        reject: The exceptions that reject a point.
        likelihood: Turns outputs and noise parameters into a log likelihood.
        noise_names: The names of the sampled noise parameters.
    """

    def __init__(
        self,
        simulate: Callable[..., Any],
        input_layout: Layout,
        parameters: Mapping[str, Any],
        reject: tuple[type[Exception], ...],
        likelihood: Likelihood,
        noise_names: tuple[str, ...],
    ):
        super().__init__(simulate, input_layout, parameters, reject)
        self._likelihood, self._n_inputs = likelihood, input_layout.dimension
        self._reserved_names = self._reserved_names.union(noise_names)

    def call_scalar(self, x: Array) -> BatchResult:
        """Call a scalar simulator once per row of `x`, shape `(n, d)`."""
        arguments = zip(self._generate_keywords(x[:, : self._n_inputs]), x, strict=True)
        return BatchResult.concatenate([self._call_once(*pair) for pair in arguments])

    def call_vectorized(self, x: Array) -> BatchResult:
        """Call a vectorized simulator once on `x`, shape `(n, d)`."""
        if not len(x):
            return BatchResult.concatenate([])
        inputs = self._layout.unpack_points(x[:, : self._n_inputs].copy())
        return self._call_once(self._keywords | inputs, x)

    def evaluate_outputs(self, x: Array, outputs: Array) -> BatchResult:
        """Return the result for points `x`, `(n, d)`, whose `outputs`, `(n, m)`, are known."""
        try:
            totals = self._likelihood.compute_series_totals(outputs, x[:, self._n_inputs :])
        except ValueError as error:
            raise self._build_output_error(error, x[0]) from error
        values = np.array(sum(totals[1:], totals[0]), float)
        failures = []
        if not np.isfinite(values).all():
            for row in np.flatnonzero(~np.isfinite(values)).tolist():
                if cause := self._describe_failure(outputs[row], [total[row] for total in totals]):
                    failures.append((row, cause))
                values[row] = -np.inf
        return BatchResult(values, {}, tuple(failures), 0, (), outputs)

    def _call_once(self, keywords: dict[str, Any], point: Array) -> BatchResult:
        """Call the simulator for `point`: shape `(d,)`, or `(n, d)` if it is vectorized."""
        x, n = (point[None], None) if point.ndim == 1 else (point, len(point))
        start_time = perf_counter()
        try:
            returned = self._function(**keywords)
        except self._reject as error:
            return self._find_failures(x, error, perf_counter() - start_time)
        except Exception as error:
            raise self._build_exception_error(error, point) from error
        seconds = ((perf_counter() - start_time) / len(x),) * len(x)
        returned, derived = split_derived(returned)
        try:
            if (
                isinstance(returned, float | np.floating)
                and not np.isfinite(returned)
                and len(x) == 1
            ):
                # One number in place of all outputs rejects the point, as it does for `Model`.
                failures = () if returned == -np.inf else ((0, "NaN"),)
                return BatchResult(np.array([-np.inf]), {}, failures, 1, seconds)
            outputs = self._likelihood.flatten_outputs(returned, n)
        except (TypeError, ValueError) as error:
            raise self._build_output_error(error, point) from None
        result = self.evaluate_outputs(x, outputs)
        if derived and (is_finite := np.isfinite(result.values)).any():
            try:
                derived = replace_placeholders(derived, is_finite)
                result = result._replace(derived=read_derived(derived, self._reserved_names, n))
            except (TypeError, ValueError) as error:
                raise self._build_output_error(error, point) from None
        return result._replace(n_calls=len(x), seconds=seconds)

    def _describe_failure(self, outputs: Array, totals: list[float]) -> str:
        """Why the log likelihood of `outputs`, `(m,)`, is undefined; "" if it is merely -inf."""
        likelihood = self._likelihood
        for (name, columns), total in zip(likelihood.output_slices.items(), totals, strict=True):
            values = outputs[columns]
            if not np.isfinite(values).all():
                return f"{'NaN' if np.isnan(values).any() else 'inf'} in the output {name!r}"
            if (values[likelihood.positive_outputs[columns]] < 0).any():
                return f"a negative value in the output {name!r}"
            if not total < np.inf:
                return f"a log likelihood of {total} for the series {name!r}"
        return ""


def split_derived(returned: Any) -> tuple[Any, Mapping[Any, Any]]:
    """Split what a simulator returned into its outputs and its derived quantities."""
    is_pair = isinstance(returned, tuple) and len(returned) == 2
    if is_pair and (returned[1] is None or isinstance(returned[1], Mapping)):
        return returned[0], returned[1] or {}
    return returned, {}
