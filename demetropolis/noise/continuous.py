"""Noise models for real-valued observations."""

import math
import numbers
from collections.abc import Mapping
from typing import Any, ClassVar

import attrs
import numpy as np

from demetropolis.core.arrays import Array, Rng
from demetropolis.noise.autoregression import compute_innovations, draw_process
from demetropolis.noise.base import NoiseModel, check_values, get_parameter

_LOG_SQRT_TWO_PI = 0.5 * math.log(2 * math.pi)
_SCALE_BOUNDS = {"sd": (0, math.inf), "relative_sd": (0, math.inf)}


class _AdditiveNoise(NoiseModel):
    """Errors with the scale `sd + relative_sd * abs(simulated)`."""

    parameter_bounds: ClassVar[Mapping[str, tuple[float, float]]] = _SCALE_BOUNDS

    def compute_scale(self, simulated: Array, **parameters: Any) -> Array:
        """Return `sd + relative_sd * abs(simulated)`."""
        sd, relative_sd = (get_parameter(self, name, parameters) for name in _SCALE_BOUNDS)
        return sd + relative_sd * np.abs(simulated) if np.count_nonzero(relative_sd) else sd

    def check_data(self, observed: Array, **fixed: Array) -> None:
        """As in `NoiseModel`, but one of `sd` and `relative_sd` may be 0."""
        scales = {name: fixed.pop(name) for name in _SCALE_BOUNDS if name in fixed}
        for name, value in scales.items():
            check_values(name, value, np.isfinite(value) & (value >= 0), "finite and not negative")
        if len(scales) == len(_SCALE_BOUNDS):
            is_positive = scales["sd"] + scales["relative_sd"] > 0
            check_values("sd", scales["sd"], is_positive, "positive where relative_sd is 0")
        super().check_data(observed, **fixed)


@attrs.define(eq=False, slots=False)
class Gaussian(_AdditiveNoise):
    """Normal errors with the standard deviation `sd + relative_sd * abs(simulated)`.

    Args:
        sd: The constant part of the standard deviation.
        relative_sd: The part that is proportional to the simulated value.
        autocorrelation: The correlation of consecutive standardized residuals, which form a
            stationary AR(1) process along the first axis of the series. Across a gap of k steps
            it is `autocorrelation**k`. Each term of the log likelihood is then conditional on the
            previous observation.
    """

    parameter_bounds: ClassVar = _SCALE_BOUNDS | {"autocorrelation": (-1, 1)}

    sd: Any
    relative_sd: Any = 0
    autocorrelation: Any = 0

    def compute_log_likelihood(
        self, simulated: Array, observed: Array, time_steps: Array | None = None, **parameters: Any
    ) -> Array:
        """Return the log density of each observation."""
        scale = self.compute_scale(simulated, **parameters)
        residuals = np.subtract(observed, simulated) / scale
        autocorrelation = get_parameter(self, "autocorrelation", parameters)
        if np.count_nonzero(autocorrelation) and np.ndim(observed):
            is_observed = ~np.isnan(observed)
            residuals, variance = compute_innovations(
                residuals, is_observed, autocorrelation, time_steps
            )
            root = np.sqrt(variance)
            residuals, scale = residuals / root, scale * root
        return np.asarray(-0.5 * residuals**2 - (np.log(scale) + _LOG_SQRT_TWO_PI))

    def sum_log_likelihood(self, simulated: Array, observed: Array, **parameters: Any) -> Array:
        """Return the joint log likelihood; for independent errors, in fewer passes over memory."""
        is_correlated = np.count_nonzero(get_parameter(self, "autocorrelation", parameters))
        if is_correlated or observed.ndim != 1 or math.isnan(observed.sum()):
            return super().sum_log_likelihood(simulated, observed, **parameters)
        return _sum_normal_terms(observed - simulated, self.compute_scale(simulated, **parameters))

    def draw_observations(
        self, simulated: Array, rng: Rng, time_steps: Array | None = None, **parameters: Any
    ) -> Array:
        """Draw one observation for each entry of `simulated`."""
        autocorrelation = get_parameter(self, "autocorrelation", parameters)
        if np.count_nonzero(autocorrelation):
            errors = draw_process(rng, np.shape(simulated), autocorrelation, time_steps)
        else:
            errors = rng.standard_normal(np.shape(simulated))
        return np.asarray(simulated + self.compute_scale(simulated, **parameters) * errors)

    def is_elementwise(self) -> bool:
        """True if `autocorrelation` is fixed at 0."""
        return not self.requires_time_steps()

    def requires_time_steps(self) -> bool:
        """True unless `autocorrelation` is fixed at 0."""
        return not isinstance(self.autocorrelation, numbers.Real) or bool(self.autocorrelation)


@attrs.define(eq=False, slots=False)
class StudentT(_AdditiveNoise):
    """Student's t errors with the scale `sd + relative_sd * abs(simulated)`.

    Args:
        sd: The constant part of the scale, as in `scipy.stats.t`.
        degrees_of_freedom: The lower it is, the heavier the tails.
        relative_sd: The part that is proportional to the simulated value.
    """

    parameter_bounds: ClassVar = _SCALE_BOUNDS | {"degrees_of_freedom": (0, math.inf)}

    sd: Any
    degrees_of_freedom: Any
    relative_sd: Any = 0

    def compute_log_likelihood(self, simulated: Array, observed: Array, **parameters: Any) -> Array:
        """Return the log density of each observation."""
        from scipy.special import betaln

        degrees = get_parameter(self, "degrees_of_freedom", parameters)
        width = self.compute_scale(simulated, **parameters) * np.sqrt(degrees)
        log_kernel = (
            -0.5 * (degrees + 1) * np.log1p((np.subtract(observed, simulated) / width) ** 2)
        )
        return np.asarray(log_kernel - (np.log(width) + betaln(0.5, 0.5 * degrees)))

    def draw_observations(self, simulated: Array, rng: Rng, **parameters: Any) -> Array:
        """Draw one observation for each entry of `simulated`."""
        degrees = get_parameter(self, "degrees_of_freedom", parameters)
        errors = rng.standard_t(degrees, np.shape(simulated))
        return np.asarray(simulated + self.compute_scale(simulated, **parameters) * errors)

    def is_elementwise(self) -> bool:
        """True: the errors are independent."""
        return True


@attrs.define(eq=False, slots=False)
class Laplace(_AdditiveNoise):
    """Laplace errors with the scale `sd + relative_sd * abs(simulated)`.

    Args:
        sd: The constant part of the scale, as in `scipy.stats.laplace`.
        relative_sd: The part that is proportional to the simulated value.
    """

    sd: Any
    relative_sd: Any = 0

    def compute_log_likelihood(self, simulated: Array, observed: Array, **parameters: Any) -> Array:
        """Return the log density of each observation."""
        scale = self.compute_scale(simulated, **parameters)
        return np.asarray(np.abs(np.subtract(observed, simulated)) / -scale - np.log(2 * scale))

    def draw_observations(self, simulated: Array, rng: Rng, **parameters: Any) -> Array:
        """Draw one observation for each entry of `simulated`."""
        errors = rng.laplace(size=np.shape(simulated))
        return np.asarray(simulated + self.compute_scale(simulated, **parameters) * errors)

    def is_elementwise(self) -> bool:
        """True: the errors are independent."""
        return True


@attrs.define(eq=False, slots=False)
class LogNormal(NoiseModel):
    """Positive observations whose median is the simulated value.

    Args:
        sd: The standard deviation of the logarithm of an observation.
    """

    parameter_bounds: ClassVar = {"sd": (0, math.inf)}
    requires_positive_outputs: ClassVar = True

    sd: Any

    def compute_log_likelihood(self, simulated: Array, observed: Array, **parameters: Any) -> Array:
        """Return the log density of each observation."""
        sd, log_observed = get_parameter(self, "sd", parameters), np.log(observed)
        residuals = (log_observed - np.log(simulated)) / sd
        return np.asarray(-0.5 * residuals**2 - (np.log(sd) + _LOG_SQRT_TWO_PI) - log_observed)

    def draw_observations(self, simulated: Array, rng: Rng, **parameters: Any) -> Array:
        """Draw one observation for each entry of `simulated`."""
        sd = get_parameter(self, "sd", parameters)
        return np.asarray(simulated * np.exp(sd * rng.standard_normal(np.shape(simulated))))

    def compute_scale(self, simulated: Array, **parameters: Any) -> Array:
        """Return `sd * simulated`."""
        return np.asarray(get_parameter(self, "sd", parameters) * simulated)

    def is_elementwise(self) -> bool:
        """True: the errors are independent."""
        return True

    def check_data(self, observed: Array, **fixed: Array) -> None:
        """Also require positive observations."""
        requirement = "positive for LogNormal noise (a missing one is NaN)"
        check_values("observations", observed, observed > 0, requirement)
        super().check_data(observed, **fixed)


def _sum_normal_terms(errors: Array, scale: Array) -> Array:
    """Sum normal log densities over the columns of `errors`, `(n, m)`, which is overwritten."""
    n_columns = errors.shape[1]
    if scale.shape[-1:] in ((), (1,)):
        scale = scale.reshape(-1)
        squares, log_scales = np.einsum("ij,ij->i", errors, errors), n_columns * np.log(scale)
        squares = squares / scale / scale
    else:
        errors /= scale
        squares, log_scales = np.einsum("ij,ij->i", errors, errors), np.log(scale).sum(axis=-1)
    return np.asarray(-0.5 * squares - log_scales - n_columns * _LOG_SQRT_TWO_PI)
