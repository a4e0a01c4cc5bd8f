"""Closed forms for common priors, because one call of SciPy's `logpdf` costs about 60 µs."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from demetropolis.core.arrays import Array
from demetropolis.model.parameters import Domain


def _compute_log_factorial(k: Array) -> Any:
    from scipy import special

    return special.gammaln(k + 1)


def _compute_lognormal_kernel(y: Array, s: Array) -> Any:
    log_y = np.log(y)
    return -log_y - 0.5 * (log_y / s) ** 2


def _compute_logistic_kernel(y: Array) -> Any:
    negative_abs = -np.abs(y)
    return negative_abs - 2 * np.log1p(np.exp(negative_abs))


def _compute_binomial_kernel(k: Array, n: Array, p: Array) -> Any:
    return k * np.log(p / (1 - p)) - _compute_log_factorial(k) - _compute_log_factorial(n - k)


# By name in scipy.stats: the log density at y = (x - loc) / scale, given the shape parameters,
# inside the support and up to a constant. SciPy supplies the constant.
KERNELS: dict[str, Callable[..., Any]] = {
    "norm": lambda y: -0.5 * y * y,
    "halfnorm": lambda y: -0.5 * y * y,
    "truncnorm": lambda y, a, b: -0.5 * y * y,
    "lognorm": _compute_lognormal_kernel,
    "uniform": lambda y: 0.0,
    "loguniform": lambda y, a, b: -np.log(y),
    "reciprocal": lambda y, a, b: -np.log(y),
    "expon": lambda y: -y,
    "gamma": lambda y, a: (a - 1) * np.log(y) - y,
    "invgamma": lambda y, a: (-1 - a) * np.log(y) - 1 / y,
    "chi2": lambda y, df: (df / 2 - 1) * np.log(y) - y / 2,
    "weibull_min": lambda y, c: (c - 1) * np.log(y) - y**c,
    "pareto": lambda y, b: (-1 - b) * np.log(y),
    "beta": lambda y, a, b: (a - 1) * np.log(y) + (b - 1) * np.log1p(-y),
    "t": lambda y, df: -0.5 * (df + 1) * np.log1p(y * y / df),
    "cauchy": lambda y: -np.log1p(y * y),
    "halfcauchy": lambda y: -np.log1p(y * y),
    "laplace": lambda y: -np.abs(y),
    "logistic": _compute_logistic_kernel,
    "randint": lambda k, low, high: 0.0,
    "bernoulli": lambda k, p: k * np.log(p / (1 - p)),
    "binom": _compute_binomial_kernel,
    "geom": lambda k, p: k * np.log1p(-p),
    "nbinom": lambda k, n, p: (
        k * np.log1p(-p) + _compute_log_factorial(k + n - 1) - _compute_log_factorial(k)
    ),
    "poisson": lambda k, mu: k * np.log(mu) - _compute_log_factorial(k),
}


class ClosedFormTerm(NamedTuple):
    """One parameter's prior in closed form."""

    family: str
    settings: Array  # rows: location, scale, then the shape parameters; one column per element
    constant: float


def build_closed_form(domain: Domain) -> ClosedFormTerm | None:
    """The closed form of a parameter's prior, before truncation, if it has one."""
    family = None if domain.prior is None else domain.prior.get_family()
    if family is None or family[0] not in KERNELS:
        return None
    from scipy import stats

    name, shapes, loc, scale = family
    settings = np.array(
        [np.broadcast_to(v, domain.lower.shape).ravel() for v in (loc, scale, *shapes)], dtype=float
    )
    generic, shape_rows = getattr(stats, name), settings[2:]
    log_density = generic.logpmf if domain.integer else generic.logpdf
    with np.errstate(all="ignore"):
        # Compared where the kernels are small, so that the difference loses no digits.
        y = np.clip(0.5 if name == "beta" else 1.0, *generic.support(*shape_rows))
        differences = log_density(y, *shape_rows) - KERNELS[name](y, *shape_rows)
        constant = float(np.sum(differences - np.log(settings[1])))
    # Limiting cases, such as t with df=inf or binom with p=1, are left to SciPy.
    return ClosedFormTerm(name, settings, constant) if np.isfinite(constant) else None


class ClosedForms:
    """The sum of many terms, with one kernel call per family."""

    def __init__(self, terms: list[tuple[Array, ClosedFormTerm]]):
        """`terms` pairs each term with the indices of its columns."""
        terms = sorted(terms, key=lambda pair: pair[1].family)
        self._columns = np.concatenate([columns for columns, _ in terms])
        self._loc, self._scale = np.hstack([term.settings[:2] for _, term in terms])[..., None]
        self._constant = sum(term.constant for _, term in terms)
        self._families = []
        start = 0
        for family in dict.fromkeys(term.family for _, term in terms):
            settings = np.hstack([term.settings for _, term in terms if term.family == family])
            stop = start + settings.shape[1]
            # Numbers are much faster than arrays that must broadcast.
            shapes = settings[2:, 0].tolist() if stop - start == 1 else list(settings[2:, :, None])
            self._families.append((family, slice(start, stop), shapes))
            start = stop

    def compute_log_density(self, x: Array) -> Array:
        """The sum for each row of `x`. Outside the support it is arbitrary, and may warn."""
        # Transposed, so that each family's values are contiguous.
        y = (x.T.take(self._columns, axis=0) - self._loc) / self._scale
        for family, rows, shapes in self._families:
            y[rows] = KERNELS[family](y[rows], *shapes)
        total: Array = np.add.reduce(y) + self._constant
        return total
