"""Bind a noise model to one observed series: its checked fixed values and its sampled columns."""

from typing import Any

import numpy as np

from demetropolis.core.arrays import make_read_only_view
from demetropolis.model.declaration import is_declaration, read_domain
from demetropolis.model.fixed import unwrap_fixed
from demetropolis.model.observations import ObservedSeries
from demetropolis.model.parameters import Domain, Integer, Real
from demetropolis.model.series_likelihood import SeriesLikelihood, select_keywords
from demetropolis.model.time_steps import compute_time_steps
from demetropolis.noise.base import TIME_STEPS, NoiseModel


def bind_noise(series: ObservedSeries, noise: Any) -> tuple[SeriesLikelihood, dict[str, Any]]:
    """Return the likelihood of `series`, and the declaration of each sampled noise parameter.

    Raises:
        TypeError, ValueError: `noise` or the observations are invalid. The message names `series`.
    """
    try:
        return _bind_noise(series, noise)
    except (TypeError, ValueError) as error:
        cls = TypeError if isinstance(error, TypeError) else ValueError
        raise cls(f"The noise model of the series {series.name!r}: {error}") from error


def _bind_noise(series: ObservedSeries, noise: Any) -> tuple[SeriesLikelihood, dict[str, Any]]:
    if not isinstance(noise, NoiseModel):
        raise TypeError(
            f"expected an instance of NoiseModel, such as dm.noise.Gaussian(sd=1.0); got {noise!r}."
        )
    arguments, is_flat = noise.get_arguments(), noise.is_elementwise()
    for name, value in vars(noise).items():
        if name not in arguments and name[0] != "_" and is_declaration(value):
            raise TypeError(f"{name} has a prior, but compute_log_likelihood does not take it.")
    declarations, shapes, fixed, checked = {}, {}, {}, {}
    for name, value in arguments.items():
        bounds = noise.parameter_bounds.get(name)
        try:
            domain = read_domain(value)
            if domain is not None:
                declarations[name] = _truncate_domain(domain, bounds) if bounds else value
        except (TypeError, ValueError) as error:
            raise type(error)(f"{name}: {error}") from None
        if domain is not None:
            shapes[name] = domain.lower.shape
            _check_broadcast(name, shapes[name], series)
        elif bounds or (is_flat and np.ndim(unwrap_fixed(value))):
            array = series.align_values(unwrap_fixed(value), name).copy()
            _check_broadcast(name, array.shape, series)
            flat = np.broadcast_to(array, series.values.shape).take(series.indices)
            flat = flat if array.ndim else array
            fixed[name] = make_read_only_view(flat if is_flat else array)
            if bounds:
                checked[name] = flat
        else:
            fixed[name] = unwrap_fixed(value)
    noise.check_data(series.values.take(series.indices), **checked)
    if not is_flat and series.values.ndim and noise.requires_time_steps():
        steps = compute_time_steps(series.axes[0]) if series.axes else np.arange(len(series.values))
        fixed |= select_keywords({TIME_STEPS: steps}, noise.compute_log_likelihood)
    return SeriesLikelihood(series, noise, fixed, shapes, is_flat), declarations


def _truncate_domain(domain: Domain, bounds: tuple[float, float]) -> Real | Integer:
    """Restrict `domain` to the open interval `bounds`."""
    lower, upper = bounds
    if domain.integer:
        lower, upper = np.floor(lower) + 1, np.ceil(upper) - 1
    lower_ends, upper_ends = np.maximum(domain.lower, lower), np.minimum(domain.upper, upper)
    if np.any(lower_ends >= upper_ends + domain.integer):
        raise ValueError(f"its prior allows no value above {bounds[0]:g} and below {bounds[1]:g}.")
    prior = None if domain.prior is None else domain.prior.source
    return (Integer if domain.integer else Real)(lower_ends, upper_ends, prior=prior)


def _check_broadcast(name: str, shape: tuple[int, ...], series: ObservedSeries) -> None:
    expected = series.values.shape
    sizes = zip(shape[::-1], expected[::-1], strict=False)
    if len(shape) > len(expected) or any(size not in (1, other) for size, other in sizes):
        raise ValueError(
            f"{name} has shape {shape}, which does not broadcast to the shape {expected} of the "
            "observations."
        )
