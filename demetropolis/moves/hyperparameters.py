"""Settings that are a number, a few equally likely numbers, or a distribution."""

import numbers
from collections.abc import Callable
from typing import Any, TypeAlias

import attrs
import numpy as np

from demetropolis.core.arrays import Array, Rng

_TABLE_SIZE = 3072  # 3 * 2**10, so that halves and thirds of the table are exact

# Divided by sqrt(d), the optimal random-walk step on a Gaussian, in standard deviations (Gelman,
# Roberts and Gilks 1996).
OPTIMAL_STEP_SCALE = 2.38


@attrs.frozen
class Quantiles:
    """A distribution as equally likely values: 30 times faster to draw from than scipy's."""

    values: Array = attrs.field(eq=attrs.cmp_using(np.array_equal), hash=False)

    def __repr__(self) -> str:
        return f"Quantiles({len(self.values)} from {self.values[0]:.3g} to {self.values[-1]:.3g})"

    def get_values(self, probabilities: Array) -> Array:
        """Return the quantiles at `probabilities`, each in [0, 1)."""
        return self.values.take((probabilities * len(self.values)).astype(np.intp), mode="clip")


Setting: TypeAlias = float | Quantiles


def draw_setting(setting: Setting, rng: Rng, n: int) -> Array | float:
    """Draw `setting` for `n` chains: a number if it is constant, else shape `(n, 1)`."""
    return setting.get_values(rng.random((n, 1))) if isinstance(setting, Quantiles) else setting


def get_setting_values(setting: Setting) -> Array:
    """Return every value that `setting` can take, in increasing order."""
    return setting.values if isinstance(setting, Quantiles) else np.array([setting])


def tabulate_uniform(low: float, high: float) -> Quantiles:
    """Return the uniform distribution from `low` to `high`, without importing scipy.stats."""
    return Quantiles(low + (high - low) * _compute_midpoints())


def _compute_midpoints() -> Array:
    return (np.arange(_TABLE_SIZE) + 0.5) / _TABLE_SIZE


def to_setting(
    name: str, value: Any, requirement: str, is_valid: Callable[[Array], Array]
) -> Setting:
    """Convert and validate a hyperparameter.

    Args:
        name: Its name in error messages.
        value: A number, a list of equally likely numbers, or a scipy.stats distribution.
        requirement: The condition in words, such as "positive".
        is_valid: The condition, applied elementwise to all possible values.
    """
    if isinstance(value, Quantiles):
        return value
    values = _tabulate_values(name, value)
    if not (np.isfinite(values).all() and is_valid(values).all()):
        low, high = values.min(), values.max()
        got = f"{low:g}" if low == high else f"values from {low:g} to {high:g}"
        raise ValueError(f"{name} must be {requirement}; got {got}")
    return float(values[0]) if len(values) == 1 else Quantiles(values)


def _tabulate_values(name: str, value: Any) -> Array:
    quantile = getattr(value, "ppf", None) or getattr(value, "icdf", None)
    try:
        if quantile is not None:
            values = quantile(_compute_midpoints())
        elif isinstance(value, numbers.Real | list | tuple | range | np.ndarray) and not isinstance(
            value, bool
        ):
            values = np.sort(np.array(value, float, ndmin=1))
        else:
            values = np.empty(0)
    except (TypeError, ValueError):
        values = np.empty(0)
    if values.ndim != 1 or not len(values):
        raise TypeError(
            f"{name} must be a number, a list of numbers, or a scipy.stats distribution of one "
            f"variable with its parameters given; got {value!r}"
        )
    return np.asarray(values, float)


def to_positive_setting(name: str, value: Any) -> Setting:
    """Convert `value` to a setting whose values are all positive."""
    return to_setting(name, value, "positive", lambda values: values > 0)


def to_gamma(value: Any) -> Setting | None:
    """Convert `gamma`. None selects the default for the dimension."""
    return None if value is None else to_positive_setting("gamma", value)
