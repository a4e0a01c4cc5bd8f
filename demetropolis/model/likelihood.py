"""`Likelihood`: all observed series and their noise models, on flat arrays."""

import reprlib
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import attrs
import numpy as np

from demetropolis.core.arrays import Array, Rng, make_read_only_view
from demetropolis.model.noise_binding import bind_noise
from demetropolis.model.observations import check_keys, is_data_frame, read_observed
from demetropolis.model.series_likelihood import SeriesLikelihood

_SINGLE_SERIES_PREFIX = "noise"
_BLOCK_SIZE = 2**15  # values per block, so that temporary arrays stay in the CPU cache; empirical


@attrs.frozen(eq=False)
class Likelihood:
    """The likelihood of a `SimulatorModel`, as a function of outputs and noise parameters.

    In the methods, `outputs` has shape `(n, m)`: a column for each observation that is not
    missing, series by series. `noise_values` has shape `(n, k)`: the last k columns of a point.

    Attributes:
        parts: The likelihood of each series.
        is_keyed: Whether the simulator returns its series by key.
        is_table: Whether the series are the columns of a DataFrame, so that an array will do too.
    """

    parts: tuple[SeriesLikelihood, ...]
    is_keyed: bool
    is_table: bool = False

    @cached_property
    def observed(self) -> Array:
        """The observations that are not missing, shape `(m,)`."""
        values = [part.series.values.take(part.series.indices) for part in self.parts]
        return make_read_only_view(np.concatenate(values))

    @cached_property
    def output_slices(self) -> dict[str, slice]:
        """The columns of `outputs` that belong to each series."""
        return self._build_slices([len(part.series.indices) for part in self.parts])

    @cached_property
    def noise_slices(self) -> dict[str, slice]:
        """The columns of `noise_values` that belong to each series."""
        return self._build_slices([part.n_parameters for part in self.parts])

    @cached_property
    def positive_outputs(self) -> Array:
        """Which outputs must not be negative, shape `(m,)`."""
        flags = [part.noise.requires_positive_outputs for part in self.parts]
        return np.repeat(flags, [len(part.series.indices) for part in self.parts])

    def compute_log_likelihood(self, outputs: Array, noise_values: Array) -> Array:
        """Return the log likelihood, shape `(n,)`; -inf where it is undefined."""
        total, n_rows = np.empty(len(outputs)), max(1, _BLOCK_SIZE // outputs.shape[1])
        for start in range(0, len(outputs), n_rows):
            rows = slice(start, start + n_rows)
            total[rows] = sum(self.compute_series_totals(outputs[rows], noise_values[rows]))
        return np.where(total < np.inf, total, -np.inf)

    def compute_series_totals(self, outputs: Array, noise_values: Array) -> list[Array]:
        """Return the log likelihood of each series, shape `(n,)`; NaN where it is undefined."""
        with np.errstate(all="ignore"):
            return [
                part.sum_log_likelihood(*a) for part, a in self.split_columns(outputs, noise_values)
            ]

    def compute_pointwise(self, outputs: Array, noise_values: Array) -> Array:
        """Return the log likelihood of each observation, shape `(n, m)`."""
        with np.errstate(all="ignore"):
            return np.hstack(
                [part.compute_terms(*a) for part, a in self.split_columns(outputs, noise_values)]
            )

    def compute_noise_scale(self, outputs: Array, noise_values: Array) -> Array:
        """Return the typical error of each observation, in the outputs' units, shape `(n, m)`."""
        return np.hstack(
            [part.compute_scale(*a) for part, a in self.split_columns(outputs, noise_values)]
        )

    def draw_observations(self, outputs: Array, noise_values: Array, rng: Rng) -> Array:
        """Draw replicated observations, shape `(n, m)`."""
        arguments = self.split_columns(outputs, noise_values)
        return np.hstack([part.draw_observations(*a, rng) for part, a in arguments])

    def flatten_outputs(self, returned: Any, n: int | None = None) -> Array:
        """Check what the simulator returned, and copy it into `outputs`.

        Args:
            returned: The simulator's outputs, without derived quantities.
            n: The batch size of a vectorized simulator; None for one point, which gives one row.

        Raises:
            TypeError, ValueError: A key, shape, index or type is wrong.
        """
        columns = []
        for part, value in zip(self.parts, self._split_series(returned), strict=True):
            series = part.series
            description = f"The simulator's output for the series {series.name!r}"
            if n is not None and isinstance(value, list | tuple) and series.axes:
                value = [series.align_values(row, description) for row in value]
            elif n is not None and is_data_frame(value) and len(series.axes) == 1:
                value = [series.align_values(row, description) for _, row in value.iterrows()]
            array = series.align_values(value, description)
            expected = series.values.shape if n is None else (n, *series.values.shape)
            if series.axes and (*array.shape, 1) == expected:  # a table with one column
                array = array[..., None]
            if array.shape != expected:
                raise ValueError(
                    f"{description} has shape {array.shape}, not {expected}. Return one value for "
                    "each observation, missing ones included"
                    + ("." if n is None else f", for each of the {n} points along the first axis.")
                )
            if tolerance := part.noise.negative_output_tolerance:
                array = np.where((array < 0) & (array >= -tolerance), 0.0, array)
            columns.append(series.select_observed(array[None] if n is None else array))
        return np.concatenate(columns, axis=1)

    def _split_series(self, returned: Any) -> list[Any]:
        if not self.is_keyed:
            return [returned]
        names = list(self.output_slices)
        if self.is_table and type(returned) is np.ndarray and returned.shape[-1:] == (len(names),):
            return list(np.moveaxis(returned, -1, 0))
        if not (isinstance(returned, Mapping) or is_data_frame(returned)):
            raise TypeError(
                f"The simulator returned {reprlib.repr(returned)}, but observed has the series "
                f"{names}. Return a dict or a DataFrame with these keys."
            )
        check_keys(returned, names, "The simulator's output")
        return [returned[name] for name in names]

    def split_columns(
        self, outputs: Array, noise_values: Array
    ) -> Iterator[tuple[SeriesLikelihood, tuple[Array, Array]]]:
        """Yield each series' likelihood, with its columns of `outputs` and `noise_values`."""
        for part in self.parts:
            name = part.series.name
            columns = outputs[:, self.output_slices[name]], noise_values[:, self.noise_slices[name]]
            yield part, columns

    def _build_slices(self, sizes: list[int]) -> dict[str, slice]:
        stops = np.cumsum(sizes).tolist()
        return {
            part.series.name: slice(stop - size, stop)
            for part, size, stop in zip(self.parts, sizes, stops, strict=True)
        }


def build_likelihood(observed: Any, noise: Any) -> tuple[Likelihood, dict[str, Any]]:
    """Return the likelihood for these arguments of `SimulatorModel`, and its sampled parameters."""
    has_noise_keys = isinstance(noise, Mapping)
    is_keyed = isinstance(observed, Mapping) or (has_noise_keys and is_data_frame(observed))
    all_series = read_observed(observed, is_keyed)
    if has_noise_keys and not is_keyed:
        raise TypeError(
            f"noise has the keys {list(noise)}, but observed is the one series "
            f"{all_series[0].name!r}. Give one noise model, or make observed a dict."
        )
    if has_noise_keys:
        check_keys(noise, [series.name for series in all_series], "noise")
    parts, parameters = [], {}
    for series in all_series:
        part, declarations = bind_noise(series, noise[series.name] if has_noise_keys else noise)
        parts.append(part)
        for keyword, declaration in declarations.items():
            name = f"{series.name if is_keyed else _SINGLE_SERIES_PREFIX}_{keyword}"
            if name in parameters:
                raise ValueError(
                    f"Two noise parameters are named {name!r}. Rename the series {series.name!r}."
                )
            parameters[name] = declaration
    return Likelihood(tuple(parts), is_keyed, is_keyed and is_data_frame(observed)), parameters
