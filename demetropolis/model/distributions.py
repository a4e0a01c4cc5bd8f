"""One interface over the kinds of scipy.stats distribution that can be priors."""

import pickle
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from demetropolis.core.arrays import Array, Rng
from demetropolis.model.conversion import has_unit
from demetropolis.model.scipy_compat import (
    DistributionType,
    classify_distribution,
    convert_to_frozen,
    get_covariance_rank,
    pickle_distribution,
)


def is_distribution(value: object) -> bool:
    """Whether `value` is any scipy.stats distribution, usable as a prior or not."""
    return classify_distribution(value) is not None


@attrs.frozen(eq=False)
class Univariate:
    """Independent elements, each with a distribution of one variable.

    Attributes:
        source: The scipy.stats object.
        is_random_variable: Whether it has the interface of `stats.Normal`, not of `stats.norm`.
        discrete: Whether its values are integers.
    """

    source: Any
    is_random_variable: bool
    discrete: bool

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle_univariate, (
            pickle_distribution(self.source),
            self.is_random_variable,
            self.discrete,
        )

    def _get_method(self, frozen_name: str, variable_name: str) -> Callable[..., Array]:
        name = variable_name if self.is_random_variable else frozen_name
        method: Callable[..., Array] = getattr(self.source, name)
        return method

    def get_support(self) -> list[Array]:
        """The lowest and highest values, in the shape of the distribution's parameters."""
        ends = [np.asarray(end, dtype=float) for end in self.source.support()]
        return list(np.broadcast_arrays(*ends))

    def compute_log_density(self, x: Array) -> Array:
        """The log density, or log probability, of each element."""
        return np.asarray(self.source.logpmf(x) if self.discrete else self.source.logpdf(x))

    def compute_log_mass(self, lower: Array, upper: Array) -> Array:
        """The log probability that each element lies within its bounds."""
        if not self._is_truncated(lower, upper):
            return np.zeros(lower.shape)
        _, start, stop = self._compute_quantile_range(lower, upper)
        with np.errstate(divide="ignore"):
            return np.asarray(np.log(np.abs(stop - start)))

    def draw_values(self, rng: Rng, n: int, lower: Array, upper: Array) -> Array:
        """Draw values of shape `(n, *lower.shape)` between `lower` and `upper`."""
        size = (n, *lower.shape)
        # A random variable's sample() cannot broadcast its own shape to a larger one.
        if not self.is_random_variable and not self._is_truncated(lower, upper):
            draws = np.asarray(self.source.rvs(size=size, random_state=rng))
            if not np.isnan(draws).any():  # as they are for t with df=inf
                return draws
        in_upper_tail, start, stop = self._compute_quantile_range(lower, upper)
        q = start + (stop - start) * rng.random(size)
        draws = self._get_method("ppf", "icdf")(q)
        return (
            np.where(in_upper_tail, self._get_method("isf", "iccdf")(q), draws)
            if in_upper_tail.any()
            else draws
        )

    def get_family(self) -> tuple[str, tuple[Any, ...], Any, Any] | None:
        """The name in scipy.stats, shape parameters, location and scale, if it has them."""
        from scipy import stats

        if self.is_random_variable:
            return None
        generic = self.source.dist
        # A subclass may keep its parent's name and change the density.
        is_original = type(generic) is type(getattr(stats, generic.name, None))
        if not is_original:
            return None
        names = generic.shapes.replace(",", " ").split() if generic.shapes else []
        given = dict(zip([*names, "loc", "scale"], self.source.args, strict=False))
        given |= self.source.kwds
        shapes = tuple(given[name] for name in names)
        return generic.name, shapes, given.get("loc", 0.0), given.get("scale", 1.0)

    def _is_truncated(self, lower: Array, upper: Array) -> bool:
        lowest, highest = self.get_support()
        return bool(np.any(lower > lowest) or np.any(upper < highest))

    def _compute_quantile_range(self, lower: Array, upper: Array) -> tuple[Array, Array, Array]:
        """The CDF at both bounds; in the upper tail, the more precise survival function."""
        below = lower - 1 if self.discrete else lower
        cdf, sf = self.source.cdf, self._get_method("sf", "ccdf")
        start = cdf(below)
        in_upper_tail = np.asarray(start > 0.5)
        return (
            in_upper_tail,
            np.where(in_upper_tail, sf(below), start),
            np.where(in_upper_tail, sf(upper), cdf(upper)),
        )


def _unpickle_univariate(source: bytes, is_random_variable: bool, discrete: bool) -> Univariate:
    return Univariate(pickle.loads(source), is_random_variable, discrete)


@attrs.frozen(eq=False)
class Multivariate:
    """A normal or t distribution over a parameter's last axis, never truncated."""

    source: Any
    discrete = False

    def get_support(self) -> list[Array]:
        """The whole line, for each component."""
        return [np.full(self.source.dim, end) for end in (-np.inf, np.inf)]

    def compute_log_density(self, x: Array) -> Array:
        """The log density of each vector."""
        return np.reshape(self.source.logpdf(x.reshape(-1, self.source.dim)), x.shape[:-1])

    def compute_log_mass(self, lower: Array, upper: Array) -> Array:
        """Zero, since it is never truncated."""
        return np.zeros(lower.shape)

    def draw_values(self, rng: Rng, n: int, lower: Array, upper: Array) -> Array:
        """Draw values of shape `(n, *lower.shape)`."""
        count = n * lower.size // self.source.dim
        return np.reshape(self.source.rvs(size=count, random_state=rng), (n, *lower.shape))

    def get_family(self) -> None:
        """None: the closed forms are for single columns."""


Distribution = Univariate | Multivariate


def wrap_distribution(prior: Any) -> Distribution:
    """Wrap the scipy.stats distribution `prior`, or raise if it cannot be a prior."""
    kind = classify_distribution(prior)
    if kind is None:
        raise TypeError(
            f"prior must be a scipy.stats distribution, such as stats.norm(0, 1), not {prior!r}. "
            "Add any other prior to the log density that your function returns."
        )
    if kind is DistributionType.UNFROZEN:
        raise TypeError(
            "The prior is not frozen: call it with its parameters, as in stats.norm(0, 1), or "
            "with () if it takes none."
        )
    if kind in (DistributionType.MULTIVARIATE_ELLIPTICAL, DistributionType.MULTIVARIATE_OTHER):
        return _wrap_multivariate(prior, kind)
    if kind in (DistributionType.FROZEN_CONTINUOUS, DistributionType.FROZEN_DISCRETE):
        _check_no_units(prior)
        distribution = Univariate(prior, False, kind is DistributionType.FROZEN_DISCRETE)
    elif (frozen := convert_to_frozen(prior)) is not None:  # which has a closed form
        distribution = Univariate(frozen, False, False)
    else:
        distribution = Univariate(prior, True, kind is DistributionType.RANDOM_VARIABLE_DISCRETE)
    _check_support(distribution)
    return distribution


def _wrap_multivariate(prior: Any, kind: DistributionType) -> Multivariate:
    if kind is DistributionType.MULTIVARIATE_OTHER:
        raise TypeError(
            f"{type(prior).__name__.removesuffix('_frozen')} cannot be a prior: of the "
            "multivariate distributions, only multivariate_normal and multivariate_t can. "
            "Declare the free elements with Real(shape=...) and add their log prior in your "
            "function."
        )
    if get_covariance_rank(prior) < prior.dim:
        raise ValueError(
            "The prior's covariance is singular, so it has no density. Use fewer parameters, "
            "and compute the others from them in your function."
        )
    return Multivariate(prior)


def _check_no_units(prior: Any) -> None:
    if any(map(has_unit, (*prior.args, *prior.kwds.values()))):
        raise ValueError(
            "The prior has an argument with a unit, which SciPy ignores. Convert its arguments to "
            "plain numbers in one unit, with .to_value(unit) in astropy or .m_as(unit) in pint."
        )


def _check_support(distribution: Univariate) -> None:
    with np.errstate(invalid="ignore"):
        ends = np.array(distribution.get_support())
    if np.isnan(ends).any():
        raise ValueError(
            "The prior's parameters are invalid, so SciPy gives it no support. Check that scales "
            "and shape parameters are positive, and that none is NaN."
        )
    generic = getattr(distribution.source, "dist", None)
    if getattr(generic, "name", None) == "vonmises":
        raise ValueError(
            "stats.vonmises repeats along the whole line, so chains would drift without end. "
            "Use stats.vonmises_line, which covers one turn."
        )
    if distribution.discrete:
        values = np.append(ends, getattr(generic, "xk", []))
        if np.any(values != np.floor(values)):
            raise ValueError(
                "The discrete prior has values that are not integers. Put a prior on an index, "
                "and look the value up in your function."
            )
