"""A mixture of transformed Student t densities that approximates the posterior."""

import math

import attrs
import numpy as np

from demetropolis.core.arrays import Array, Rng
from demetropolis.density.bijectors import Affine, Bijector
from demetropolis.density.support_classifier import SupportClassifier
from demetropolis.density.surrogate import LogRatioSurrogate

# Empirical settings of the defensive (heavy-tailed) copy of each component.
DEFAULT_DEFENSIVE_WEIGHT = 0.05
_DEFENSIVE_SCALE = 1.2
_DEFENSIVE_FREEDOM_RATIO = 0.6  # of its degrees of freedom to the component's
_MAX_DEFENSIVE_FREEDOM = 3.0

# A surrogate is expensive, and is skipped where its component is this many nats below the mixture.
_NEGLIGIBLE_LOG_RESPONSIBILITY = 12
_MIN_LOG_DENSITY = -1e300  # replaces NaN and -inf where a bijector overflows


def compute_student_log_density(
    squared_norms: Array, d: int, degrees_of_freedom: float, scale: float = 1.0
) -> Array:
    """Return the log density of a spherical Student t at points with these `squared_norms`."""
    denominator = degrees_of_freedom * scale**2
    constant = math.lgamma((degrees_of_freedom + d) / 2) - math.lgamma(degrees_of_freedom / 2)
    constant -= d / 2 * math.log(math.pi * denominator)
    return constant - (degrees_of_freedom + d) / 2 * np.log1p(squared_norms / denominator)


@attrs.frozen(eq=False)
class Component:
    """The density of a point whose image under a chain of bijectors is a spherical Student t.

    Attributes:
        bijectors: The bijectors from unconstrained to standardized coordinates, in order.
        degrees_of_freedom: The degrees of freedom.
        whitening: The whitening map of its mode: an estimate of the mean and the covariance.
        mode: The index of its mode; -1 for the global component, which covers all modes.
        surrogate: The surrogate of log(posterior / mixture) near this component, if one is fitted.
        support_classifier: The classifier of the support near this component, if one is fitted.
    """

    bijectors: tuple[Bijector, ...]
    degrees_of_freedom: float
    whitening: Affine
    mode: int = 0
    surrogate: LogRatioSurrogate | None = None
    support_classifier: SupportClassifier | None = None

    @property
    def defensive_degrees_of_freedom(self) -> float:
        """The degrees of freedom of its defensive copy."""
        return min(_MAX_DEFENSIVE_FREEDOM, _DEFENSIVE_FREEDOM_RATIO * self.degrees_of_freedom)

    def forward(self, x: Array) -> tuple[Array, Array | float]:
        """Return the standardized images of `x`, shape `(n, d)`, and the log Jacobian at each."""
        total: Array | float = 0.0
        for bijector in self.bijectors:
            x, log_jacobian = bijector.forward(x)
            total = total + log_jacobian
        return x, total

    def inverse(self, u: Array) -> Array:
        """Return the preimages of the standardized points `u`, shape `(n, d)`."""
        for bijector in reversed(self.bijectors):
            u = bijector.inverse(u)
        return u


@attrs.frozen(eq=False)
class Shape:
    """A normalized mixture of transformed Student t densities, in unconstrained space.

    Create one with `fit_shape`. Each component is mixed with a defensive copy that has heavier
    tails (Hesterberg 1995), which limits the importance weights in a tail that the fit missed.

    Attributes:
        components: The mixture components.
        weights: The mixture weights, which sum to 1.
        defence: The weight of the defensive copy within each component.
        tries: The number of candidates among which `Independence` selects by the surrogate
            density; 1 if there are no surrogates.
        ceiling: The value of log(posterior / surrogate density) above which independence
            proposals are rarely accepted; inf if it is unknown.
    """

    components: tuple[Component, ...]
    weights: Array
    defence: float = DEFAULT_DEFENSIVE_WEIGHT
    tries: int = 1
    ceiling: float = math.inf

    @property
    def dimension(self) -> int:
        """The number of coordinates."""
        return len(self.components[0].whitening.centre)

    def parts(self, x: Array) -> tuple[Array, list[Array]]:
        """Evaluate every term of the mixture at the points `x`, shape `(n, d)`.

        Returns:
            The weighted log densities of each component and of its defensive copy, shape
            `(component, 2, n)`, and each component's standardized points, shape `(n, d)`.
        """
        n, d = x.shape
        log_terms, standardized = np.empty((len(self.components), 2, n)), []
        with np.errstate(all="ignore"):
            for pair, component, weight in zip(
                log_terms, self.components, self.weights, strict=True
            ):
                u, log_jacobian = component.forward(x)
                squared_norms = np.vecdot(u, u)
                main = compute_student_log_density(squared_norms, d, component.degrees_of_freedom)
                defensive = compute_student_log_density(
                    squared_norms, d, component.defensive_degrees_of_freedom, _DEFENSIVE_SCALE
                )
                pair[0] = main + math.log1p(-self.defence)
                pair[1] = defensive + math.log(self.defence)
                pair += log_jacobian + math.log(weight)
                standardized.append(u)
        return np.fmax(log_terms, _MIN_LOG_DENSITY), standardized

    def log_density(self, x: Array) -> Array:
        """Return the log density at the points `x`, shape `(n, d)`."""
        return _sum_log_terms(self.parts(x)[0])

    def log_densities(self, x: Array) -> tuple[Array, Array]:
        """Return the log density and the surrogate log density at `x`, shape `(n, d)`.

        The second includes the components' surrogates and support classifiers. It is closer to
        the posterior's log density, and is not exactly normalized.
        """
        log_terms, standardized = self.parts(x)
        log_density = _sum_log_terms(log_terms)
        if self.tries == 1:
            return log_density, log_density
        for pair, u, component in zip(log_terms, standardized, self.components, strict=True):
            if component.surrogate is None:
                continue
            if (relevant := pair[0] > log_density - _NEGLIGIBLE_LOG_RESPONSIBILITY).any():
                pair[0, relevant] += component.surrogate(u[relevant])
                if component.support_classifier is not None:
                    pair[0, relevant] += component.support_classifier(x[relevant])
        return log_density, _sum_log_terms(log_terms)

    def draw(self, rng: Rng, n: int) -> Array:
        """Return `n` independent draws, shape `(n, d)`."""
        indices = np.add.accumulate(self.weights[:-1]).searchsorted(rng.random(n), "right")
        degrees_of_freedom, scale = self._get_parameters(indices, rng.random(n) < self.defence)
        sd = scale * np.sqrt(degrees_of_freedom / rng.chisquare(degrees_of_freedom))
        u = sd[:, None] * rng.standard_normal((n, self.dimension))
        return self._invert_bijectors(u, indices)

    def nudge(self, x: Array, step: Array | float, rng: Rng) -> tuple[Array, Array]:
        """Propose by a preconditioned Crank-Nicolson step that is reversible for this density.

        The mixture term and the Student t's latent variance are drawn given `x`. The step is then
        autoregressive in that term's standardized coordinates.

        Args:
            x: The current points, shape `(n, d)`.
            step: The step size in (0, 1], a scalar or shape `(n, 1)`.
            rng: The random number generator.

        Returns:
            The proposals, shape `(n, d)`, and the log density at `x`, shape `(n,)`.
        """
        n, d = x.shape
        log_terms, standardized = self.parts(x)
        # The Gumbel-max trick selects a term in proportion to its responsibility.
        terms = (log_terms.reshape(-1, n) + rng.gumbel(size=(2 * len(log_terms), n))).argmax(0)
        indices, is_defensive = np.divmod(terms, 2)
        u = np.array(standardized)[indices, np.arange(n)]
        degrees_of_freedom, scale = self._get_parameters(indices, is_defensive == 1)
        sum_of_squares = degrees_of_freedom * scale**2 + np.vecdot(u, u)
        variance = sum_of_squares / rng.chisquare(degrees_of_freedom + d)
        noise = np.sqrt(variance)[:, None] * rng.standard_normal((n, d))
        proposals = self._invert_bijectors(np.sqrt(1 - step**2) * u + step * noise, indices)
        return proposals, _sum_log_terms(log_terms)

    def modes_of(self, x: Array) -> Array:
        """Return the mode of the most probable component at each point of `x`, shape `(n, d)`."""
        labels = np.array([component.mode for component in self.components])
        if labels.max() == 0 or not len(x):
            return np.zeros(len(x), np.intp)
        by_component = np.logaddexp.reduce(self.parts(x)[0], axis=1)
        return np.asarray(labels[labels >= 0][by_component[labels >= 0].argmax(0)])

    def _get_parameters(self, indices: Array, is_defensive: Array) -> tuple[Array, Array]:
        """Return the degrees of freedom and the scale of each selected mixture term."""
        table = np.array(
            [(c.degrees_of_freedom, c.defensive_degrees_of_freedom) for c in self.components]
        )
        scale = np.where(is_defensive, _DEFENSIVE_SCALE, 1.0)
        return table[indices, is_defensive.astype(np.intp)], scale

    def _invert_bijectors(self, u: Array, indices: Array) -> Array:
        """Map each row of `u` to unconstrained space, through the component at its index."""
        x = np.empty_like(u)
        with np.errstate(all="ignore"):
            for index, component in enumerate(self.components):
                if len(rows := np.flatnonzero(indices == index)):
                    x[rows] = component.inverse(u[rows])
        return x


def _sum_log_terms(log_terms: Array) -> Array:
    return np.asarray(np.logaddexp.reduce(log_terms.reshape(-1, log_terms.shape[2])))
