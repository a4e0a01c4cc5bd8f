"""Noise models for counts."""

import math
from typing import Any, ClassVar

import attrs
import numpy as np

from demetropolis.core.arrays import Array, Rng
from demetropolis.noise.base import NoiseModel, check_values, get_parameter

# Above this, a difference of two log-gamma values has a rounding error of more than 1e-9.
_MAX_GAMMALN_DISPERSION = 1e6


class _CountNoise(NoiseModel):
    """Counts whose mean is the simulated value."""

    requires_positive_outputs: ClassVar[bool] = True
    # An ODE solver undershoots 0 by about its absolute tolerance, which is 1e-6 in `solve_ivp`.
    negative_output_tolerance: ClassVar[float] = 1e-5

    def check_data(self, observed: Array, **fixed: Array) -> None:
        """Also require observations that are non-negative integers."""
        is_count = (observed >= 0) & (observed == np.floor(observed))
        requirement = (
            f"non-negative integers for {type(self).__name__} noise (a missing one is NaN)"
        )
        check_values("observations", observed, is_count, requirement)
        super().check_data(observed, **fixed)


@attrs.define(eq=False, slots=False)
class Poisson(_CountNoise):
    """Counts whose mean and variance are the simulated value."""

    def compute_log_likelihood(self, simulated: Array, observed: Array, **parameters: Any) -> Array:
        """Return the log probability of each count."""
        from scipy.special import gammaln

        log_power = _compute_log_power(simulated, observed)
        return np.asarray(log_power - simulated - gammaln(np.add(observed, 1)))

    def draw_observations(self, simulated: Array, rng: Rng, **parameters: Any) -> Array:
        """Draw one count for each entry of `simulated`."""
        return np.asarray(rng.poisson(simulated))

    def compute_scale(self, simulated: Array, **parameters: Any) -> Array:
        """Return the standard deviation of a count."""
        return np.asarray(np.sqrt(simulated))

    def is_elementwise(self) -> bool:
        """True: the counts are independent."""
        return True


@attrs.define(eq=False, slots=False)
class NegativeBinomial(_CountNoise):
    """Overdispersed counts whose mean is the simulated value.

    Args:
        dispersion: The variance is `mean + mean**2 / dispersion`, so a large value gives `Poisson`.
    """

    parameter_bounds: ClassVar = {"dispersion": (0, math.inf)}

    dispersion: Any

    def compute_log_likelihood(self, simulated: Array, observed: Array, **parameters: Any) -> Array:
        """Return the log probability of each count."""
        from scipy.special import betaln, gammaln

        dispersion, counts = get_parameter(self, "dispersion", parameters), np.asarray(observed)
        total, ratio = counts + dispersion, simulated / dispersion
        log_coefficient = gammaln(total) - gammaln(dispersion) - gammaln(counts + 1)
        if (is_large := dispersion > _MAX_GAMMALN_DISPERSION).any():
            precise = -np.log(total) - betaln(dispersion, counts + 1)
            log_coefficient = np.where(is_large, precise, log_coefficient)
        log_kernel = _compute_log_power(ratio, counts) - total * np.log1p(ratio)
        return np.asarray(log_coefficient + log_kernel)

    def draw_observations(self, simulated: Array, rng: Rng, **parameters: Any) -> Array:
        """Draw one count for each entry of `simulated`, as a gamma mixture of Poisson counts."""
        dispersion = get_parameter(self, "dispersion", parameters)
        return np.asarray(rng.poisson(rng.gamma(dispersion, simulated / dispersion)))

    def compute_scale(self, simulated: Array, **parameters: Any) -> Array:
        """Return the standard deviation of a count."""
        dispersion = get_parameter(self, "dispersion", parameters)
        return np.asarray(np.sqrt(simulated * (1 + simulated / dispersion)))

    def is_elementwise(self) -> bool:
        """True: the counts are independent."""
        return True


def _compute_log_power(base: Array, exponent: Array) -> Array:
    """Return `log(base**exponent)`: 0 if both are 0, and NaN for any negative `base`."""
    is_one = np.equal(base, 0) & np.equal(exponent, 0)
    return np.asarray(exponent * np.log(base + is_one))
