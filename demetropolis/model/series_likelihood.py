"""The likelihood of one series, as a function of flat outputs and noise parameters."""

import inspect
import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import attrs
import numpy as np

from demetropolis.core.arrays import Array, Rng, make_read_only_view
from demetropolis.model.observations import ObservedSeries
from demetropolis.noise import NoiseModel


@attrs.frozen(eq=False)
class SeriesLikelihood:
    """The likelihood of one series.

    In the methods, `outputs` has shape `(n, m)`, without the missing observations, and
    `noise_values` has shape `(n, k)`, with the columns of this series' sampled parameters.

    Attributes:
        series: The observations.
        noise: The noise model.
        fixed: The fixed parameters of `noise`, by keyword.
        sampled_shapes: The shape of each sampled parameter, by keyword, in the order of columns.
        is_flat: Whether `noise` gets flat arrays without the missing observations.
    """

    series: ObservedSeries
    noise: NoiseModel
    fixed: dict[str, Any]
    sampled_shapes: dict[str, tuple[int, ...]]
    is_flat: bool

    @cached_property
    def n_parameters(self) -> int:
        """The number of sampled columns, k."""
        return sum(map(math.prod, self.sampled_shapes.values()))

    @cached_property
    def _observed(self) -> Array:
        values = self.series.values
        return make_read_only_view(values.take(self.series.indices) if self.is_flat else values)

    def sum_log_likelihood(self, outputs: Array, noise_values: Array) -> Array:
        """Return the joint log likelihood, shape `(n,)`."""
        simulated, parameters = self._build_arguments(outputs, noise_values)
        try:
            return self.noise.sum_log_likelihood(simulated, self._observed, **parameters)
        except Exception as error:
            raise ValueError(
                f"The noise model of the series {self.series.name!r} raised "
                f"{type(error).__name__}: {error}"
            ) from error

    def compute_terms(self, outputs: Array, noise_values: Array) -> Array:
        """Return the log likelihood of each observation, shape `(n, m)`."""
        simulated, parameters = self._build_arguments(outputs, noise_values)
        terms = self.noise.compute_log_likelihood(simulated, self._observed, **parameters)
        return self._flatten_values(terms, simulated)

    def compute_scale(self, outputs: Array, noise_values: Array) -> Array:
        """Return the typical error of each observation, shape `(n, m)`."""
        simulated, parameters = self._build_arguments(outputs, noise_values)
        method = self.noise.compute_scale
        return self._flatten_values(
            method(simulated, **select_keywords(parameters, method)), simulated
        )

    def draw_observations(self, outputs: Array, noise_values: Array, rng: Rng) -> Array:
        """Draw replicated observations, shape `(n, m)`."""
        simulated, parameters = self._build_arguments(outputs, noise_values)
        method = self.noise.draw_observations
        draws = method(simulated, rng, **select_keywords(parameters, method))
        return self._flatten_values(draws, simulated)

    def _build_arguments(self, outputs: Array, noise_values: Array) -> tuple[Array, dict[str, Any]]:
        parameters, start, n = dict(self.fixed), 0, len(noise_values)
        series_shape = self.series.values.shape
        for name, shape in self.sampled_shapes.items():
            value = noise_values[:, start : (start := start + math.prod(shape))].copy()
            if shape or not self.is_flat:
                value = value.reshape(n, *(1,) * (len(series_shape) - len(shape)), *shape)
            if shape and self.is_flat:
                value = self.series.select_observed(np.broadcast_to(value, (n, *series_shape)))
            parameters[name] = value
        if not self.is_flat:
            # Any output is a valid placeholder, whereas NaN makes some generators raise.
            outputs = self.series.restore_shape(outputs, fill_value=outputs[:, :1])
        return make_read_only_view(outputs), parameters

    def _flatten_values(self, values: Array, simulated: Array) -> Array:
        values = np.broadcast_to(values, simulated.shape)
        return values if self.is_flat else self.series.select_observed(values)


def select_keywords(parameters: dict[str, Any], method: Callable[..., Any]) -> dict[str, Any]:
    """Return the items of `parameters` that `method` accepts as keywords."""
    keywords = inspect.signature(method).parameters
    if any(keyword.kind is keyword.VAR_KEYWORD for keyword in keywords.values()):
        return parameters
    return {name: value for name, value in parameters.items() if name in keywords}
