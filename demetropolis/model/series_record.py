"""An observed series and its noise model as plain data, which results and checkpoints hold."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import attrs
import numpy as np

from demetropolis.core.arrays import Array
from demetropolis.core.serialization import get_field_names
from demetropolis.core.subclasses import find_subclasses
from demetropolis.model.observations import ObservedSeries
from demetropolis.model.series_likelihood import SeriesLikelihood
from demetropolis.noise import NoiseModel

_ROUNDING = 1e-9  # relative: data that were computed differ in their last bits between machines


@attrs.frozen(eq=False, slots=False)
class SeriesRecord:
    """What export and resuming need to know about one series, without the model.

    Attributes:
        name: The name of the series.
        values: The observations, with NaN for the missing ones.
        axes: The name, possibly empty, and the labels of each pandas axis.
        noise_module: The module that defines the noise model's class.
        noise_class: The qualified name of that class.
        noise_attributes: Those attributes of the noise model that are plain data.
        fixed: Those of `SeriesLikelihood.fixed` that are plain data.
        sampled_shapes: As in `SeriesLikelihood`.
        is_flat: As in `SeriesLikelihood`.
    """

    name: str
    values: Array
    axes: tuple[tuple[str, Array], ...]
    noise_module: str
    noise_class: str
    noise_attributes: dict[str, Any]
    fixed: dict[str, Any]
    sampled_shapes: dict[str, tuple[int, ...]]
    is_flat: bool

    @classmethod
    def from_likelihood(cls, part: SeriesLikelihood) -> "SeriesRecord":
        """Return the record of `part`."""
        series, noise, noise_class = part.series, part.noise, type(part.noise)
        names = (*(get_field_names(noise_class) or ()), *vars(noise))
        record = cls(
            series.name,
            series.values,
            tuple((str(axis.name or ""), _convert_labels(axis)) for axis in series.axes),
            noise_class.__module__,
            noise_class.__qualname__,
            _select_plain_data({name: getattr(noise, name) for name in names}),
            _select_plain_data(part.fixed),
            part.sampled_shapes,
            part.is_flat,
        )
        vars(record)["likelihood"] = part
        return record

    def __reduce__(self) -> tuple[Any, ...]:
        # Without `likelihood`, whose noise model may be of a local class.
        return SeriesRecord, tuple(
            getattr(self, field.name) for field in attrs.fields(SeriesRecord)
        )

    @cached_property
    def likelihood(self) -> SeriesLikelihood:
        """The likelihood, from a class that is already defined. Nothing is imported.

        Raises:
            LookupError: The class of the noise model is not defined.
        """
        classes = [c for c in find_subclasses(NoiseModel) if c.__qualname__ == self.noise_class]
        if not classes:
            raise LookupError(f"the class {self.noise_class} is not defined; import it first")
        # The newest, since a notebook may have defined it twice. A script may have become a module.
        cls = max(reversed(classes), key=lambda c: c.__module__ == self.noise_module)
        noise = object.__new__(cls)
        for name, value in self.noise_attributes.items():
            object.__setattr__(noise, name, value)
        series = ObservedSeries(self.name, self.values)
        return SeriesLikelihood(series, noise, self.fixed, self.sampled_shapes, self.is_flat)


def find_series_difference(old: Sequence[SeriesRecord], new: Sequence[SeriesRecord]) -> str | None:
    """Describe the first difference in the observations or the noise models, if there is one."""
    old_names, new_names = ([record.name for record in records] for records in (old, new))
    # The name of a single series is only a label.
    if old_names != new_names and not len(old) == len(new) == 1:
        return f"the observed series were {old_names or 'none'} and are now {new_names or 'none'}"
    for first, second in zip(old, new, strict=True):
        if not _are_equal(first.values, second.values):
            return f"the observations of the series {second.name!r} have changed"
        description = f"the noise model of the series {second.name!r}"
        if first.noise_class != second.noise_class:
            return f"{description} was {first.noise_class} and is now {second.noise_class}"
        for name in first.fixed | second.fixed:
            if not _are_equal(first.fixed.get(name), second.fixed.get(name)):
                return f"{name} has changed in {description}"
    return None


def _are_equal(first: Any, second: Any) -> bool:
    if isinstance(first, str | None) or isinstance(second, str | None):
        return type(first) is type(second) and first == second
    return np.shape(first) == np.shape(second) and np.allclose(
        first, second, rtol=_ROUNDING, atol=0, equal_nan=True
    )


def _select_plain_data(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the items that are strings, None, numbers, or arrays or sequences of numbers."""
    return {name: value for name, value in values.items() if _is_plain_data(value)}


def _is_plain_data(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(type(item) in (bool, int, float, np.float64) for item in value)
    if type(value) is np.ndarray or isinstance(value, np.generic):
        return bool(value.dtype.kind in "biuf")
    return value is None or type(value) in (bool, int, float, str)


def _convert_labels(index: Any) -> Array:
    """Convert a pandas index to numbers, times (in UTC if it has a time zone) or strings."""
    labels = np.array(index.tz_convert(None) if getattr(index, "tz", None) else index)
    return labels if labels.dtype.kind in "biufmM" else np.array([str(label) for label in index])
