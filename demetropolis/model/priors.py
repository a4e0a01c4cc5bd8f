"""The joint prior of all parameters: its support, its density and draws from it."""

import numpy as np

from demetropolis.core.arrays import Array, Rng
from demetropolis.model.families import ClosedForms, build_closed_form
from demetropolis.model.layout import Layout
from demetropolis.model.parameters import Domain
from demetropolis.model.transforms import Transform

_MAX_REDRAWS = 100  # a column that is valid half of the time fails with probability 2**-100


class JointPrior:
    """The product of the parameters' priors, in natural units."""

    def __init__(self, layout: Layout, domains: list[Domain]):
        lower = np.concatenate([domain.lower.ravel() for domain in domains])
        upper = np.concatenate([domain.upper.ravel() for domain in domains])
        integer = np.concatenate([np.full(d.lower.size, d.integer) for d in domains])
        self.transform = Transform(lower, upper, integer)
        # Widened for integers, so that one strict comparison serves both kinds.
        self._open_lower, self._open_upper = lower - integer, upper + integer
        self.has_bounds = bool(np.isfinite([lower, upper]).any())
        self._integers = np.flatnonzero(integer)
        self._parts = list(zip(layout.slices.values(), domains, strict=True))
        self._constant = -sum(map(_compute_log_normalizer, domains)) if layout.named else 0.0

        terms, self._scipy_priors = [], []
        for name, domain in zip(layout.names, domains, strict=True):
            if (term := build_closed_form(domain)) is not None:
                terms.append((layout.get_column_indices(name), term))
            elif domain.prior is not None:
                self._scipy_priors.append((layout.slices[name], domain.lower.shape, domain.prior))
        self._closed_forms = ClosedForms(terms) if terms else None

    def compute_log_density(self, x: Array) -> Array:
        """The log prior of each row of `x`, shape `(n, d)`; -inf outside the support."""
        inside = self._is_within_bounds(x)
        if self._integers.size:
            values = x.take(self._integers, axis=1)
            inside[:, self._integers] &= values == np.floor(values)
        valid = inside.all(axis=1)
        if self._closed_forms is None and not self._scipy_priors:
            return np.where(valid, self._constant, -np.inf)
        total = np.full(len(x), self._constant)
        with np.errstate(all="ignore"):
            if self._closed_forms is not None:
                total += self._closed_forms.compute_log_density(x)
            if self._scipy_priors and valid.any():
                total[valid] += self._compute_scipy_log_density(x[valid])
        # Rounding can put a point on a pole of its density, just inside a bound.
        return np.where(valid & (total < np.inf), total, -np.inf)

    def draw_points(self, rng: Rng, n: int) -> Array:
        """Draw `(n, d)` points from the priors, else the bounds, else a standard normal."""
        x = self._draw_once(rng, n)
        # Vague priors underflow: gamma(0.001) gives exactly 0 half of the time. With many such
        # columns, redrawing whole rows would never end.
        for _ in range(_MAX_REDRAWS):
            inside = self._is_within_bounds(x)
            if inside.all():
                break
            x = np.where(inside, x, self._draw_once(rng, n))
        return x

    def _is_within_bounds(self, x: Array) -> Array:
        inside: Array = (x > self._open_lower) & (x < self._open_upper)
        return inside

    def _compute_scipy_log_density(self, x: Array) -> Array:
        n = len(x)
        total = np.zeros(n)
        for columns, shape, prior in self._scipy_priors:
            total += (
                prior.compute_log_density(x[:, columns].reshape(n, *shape))
                .reshape(n, -1)
                .sum(axis=1)
            )
        return total

    def _draw_once(self, rng: Rng, n: int) -> Array:
        # Between two bounds, the transform makes these uniform.
        offsets = self.transform.start_offsets
        x, _ = self.transform.constrain(offsets + rng.standard_normal((n, len(offsets))))
        for columns, domain in self._parts:
            if domain.prior is not None:
                with np.errstate(all="ignore"):
                    draws = domain.prior.draw_values(rng, n, domain.lower, domain.upper)
                x[:, columns] = draws.reshape(n, domain.lower.size)
        return x


def _compute_log_normalizer(domain: Domain) -> float:
    """The log of the prior's mass within the bounds, or of their width if it is flat."""
    if domain.prior is not None:
        return float(domain.prior.compute_log_mass(domain.lower, domain.upper).sum())
    lower, upper = domain.lower[domain.two_sided], domain.upper[domain.two_sided] + domain.integer
    return float(np.sum(np.log(upper / 2 - lower / 2) + np.log(2)))  # the width can overflow
