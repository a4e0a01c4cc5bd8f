"""Many small Student t components, which cover what a fitted density misses.

They are placed as in incremental mixture importance sampling (Raftery and Bao 2010): each at the
point of the highest importance weight, here with the target's curvature at that point.
"""

from collections.abc import Callable, Sequence

import attrs
import numpy as np

from demetropolis.core.arrays import Array, Rng
from demetropolis.density.bijectors import Affine
from demetropolis.density.student_mixture import Shape, compute_student_log_density
from demetropolis.emulation.derivatives import estimate_quadratic

# All values are empirical.
# The fraction of the candidates. In many dimensions, a few components cover little.
_LOCAL_FRACTION, _HIGH_DIMENSION_FRACTION, _MAX_LOW_DIMENSION = 0.4, 0.1, 16
_DEGREES_OF_FREEDOM, _DEGREES_OF_FREEDOM_PER_DIMENSION = 3, 0.5
_MAX_COMPONENTS, _MAX_MATRIX_ELEMENTS = 160, 20_000  # bound the time per point
_UNIFORM_FRACTION = 0.4  # of the weights, so that a component in a tail is drawn from
_LEARNING_RATE = 0.4
_TRUNCATED_FRACTION = 0.25  # of the square root of the number of importance weights
_CURVATURE_STEP = 0.02  # in standard deviations of the fitted density
_CHUNK_SIZE = 1 << 16  # values, which then stay in the CPU's cache


@attrs.frozen(eq=False)
class LocalMixture:
    """A mixture of M affine Student t densities in d dimensions. M may be 0.

    Attributes:
        centers: Shape `(M, d)`.
        inverse_factors: Whiten the offsets from the centers, shape `(M, d, d)`.
        log_jacobians: Their log determinants, shape `(M,)`.
        masses: The posterior mass that each accounts for, shape `(M,)`.
        modes: The mode of each, shape `(M,)`.
    """

    centers: Array
    inverse_factors: Array
    log_jacobians: Array
    masses: Array
    modes: Array

    @classmethod
    def create_empty(cls, d: int) -> "LocalMixture":
        """Return the mixture without components."""
        empty = np.empty(0)
        return cls(np.empty((0, d)), np.empty((0, d, d)), empty, empty, np.empty(0, np.intp))

    @classmethod
    def concatenate(cls, parts: Sequence["LocalMixture"]) -> "LocalMixture":
        """Return the components of `parts`, in order."""
        fields = zip(*(attrs.astuple(part, recurse=False) for part in parts), strict=True)
        return cls(*map(np.concatenate, fields))

    @property
    def weights(self) -> Array:
        """The mixture weights, which sum to 1."""
        masses = self.masses + np.finfo(float).tiny
        return np.asarray(
            (1 - _UNIFORM_FRACTION) * masses / masses.sum() + _UNIFORM_FRACTION / len(masses)
        )

    @property
    def degrees_of_freedom(self) -> float:
        """Those of every component."""
        return float(
            _DEGREES_OF_FREEDOM + _DEGREES_OF_FREEDOM_PER_DIMENSION * self.centers.shape[1]
        )

    def compute_log_components(self, x: Array) -> Array:
        """Return each component's unweighted log density at `x`, `(n, d)`; shape `(n, M)`."""
        (count, d), origin = self.centers.shape, self.centers[0]
        offsets = np.einsum("mij,mj->im", self.inverse_factors, origin - self.centers)
        matrix = np.vstack([self.inverse_factors.T.reshape(d, -1), offsets.reshape(1, -1)])
        design, squares = np.column_stack([x - origin, np.ones(len(x))]), np.empty((len(x), count))
        for start in range(0, len(x), size := 1 + _CHUNK_SIZE // (count * d)):
            whitened = (design[start : start + size] @ matrix).reshape(-1, d, count)
            squares[start : start + size] = np.einsum("nim,nim->nm", whitened, whitened)
        return compute_student_log_density(squares, d, self.degrees_of_freedom) + self.log_jacobians

    def draw_points(self, rng: Rng, n: int) -> Array:
        """Return `n` independent draws, shape `(n, d)`."""
        degrees_of_freedom = self.degrees_of_freedom
        indices = rng.choice(len(self.masses), n, p=self.weights)
        whitened = rng.standard_normal((n, self.centers.shape[1], 1))
        whitened *= np.sqrt(degrees_of_freedom / rng.chisquare(degrees_of_freedom, (n, 1, 1)))
        factors = np.linalg.inv(self.inverse_factors)
        return np.asarray(self.centers[indices] + (factors[indices] @ whitened)[..., 0])


@attrs.frozen(eq=False)
class CandidateDensity:
    """The mixture of a fitted density and its local components."""

    fitted: Shape
    local: LocalMixture

    @property
    def _local_fraction(self) -> float:
        if not len(self.local.masses):
            return 0.0
        is_low = self.fitted.dimension <= _MAX_LOW_DIMENSION
        return _LOCAL_FRACTION if is_low else _HIGH_DIMENSION_FRACTION

    def draw_points(self, rng: Rng, n: int) -> Array:
        """Return `n` independent draws, shape `(n, d)`."""
        points, is_local = (
            np.empty((n, self.fitted.dimension)),
            rng.random(n) < self._local_fraction,
        )
        points[~is_local] = self.fitted.draw(rng, n - int(is_local.sum()))
        if is_local.any():
            points[is_local] = self.local.draw_points(rng, int(is_local.sum()))
        return points

    def compute_log_terms(self, x: Array) -> Array:
        """Return the weighted terms at `x`: the fitted components, then the local; `(n, term)`."""
        terms = np.logaddexp.reduce(self.fitted.parts(x)[0], axis=1).T
        if not (fraction := self._local_fraction):
            return np.asarray(terms)
        local = self.local.compute_log_components(x) + np.log(fraction * self.local.weights)
        return np.hstack([terms + np.log1p(-fraction), np.where(local < np.inf, local, -np.inf)])

    def evaluate_points(self, x: Array) -> tuple[Array, Array]:
        """Return the log density at `x`, and the mode of the largest term; shape `(n,)` each."""
        terms = self.compute_log_terms(x)
        modes = np.append(
            [component.mode for component in self.fitted.components], self.local.modes
        )
        if modes.max() == 0:
            return _sum_log_terms(terms), np.zeros(len(x), np.intp)
        return _sum_log_terms(terms), modes[modes >= 0][terms[:, modes >= 0].argmax(1)]

    def update_masses(self, points: Array, log_density: Array) -> "CandidateDensity":
        """Learn the local masses from draws of this density, and drop the smallest components."""
        if not (count := len(self.local.masses)):
            return self
        terms = self.compute_log_terms(points)
        total = _sum_log_terms(terms)
        weights = compute_truncated_weights(log_density - total)
        masses = weights @ np.exp(terms[:, -count:] - total[:, None])
        masses = (1 - _LEARNING_RATE) * self.local.masses + _LEARNING_RATE * masses
        limit = min(_MAX_COMPONENTS, _MAX_MATRIX_ELEMENTS // points.shape[1] ** 2)
        fields = attrs.astuple(attrs.evolve(self.local, masses=masses), recurse=False)
        kept = np.argsort(-masses, kind="stable")[:limit]
        return CandidateDensity(self.fitted, LocalMixture(*(field[kept] for field in fields)))

    def cover_points(
        self,
        compute_log_density: Callable[[Array], Array],
        points: Array,
        log_density: Array,
        max_log_weight: float,
        max_count: int,
    ) -> "CandidateDensity":
        """Add up to `max_count` components, until no point has a log weight over `max_log_weight`.

        Args:
            compute_log_density: The target.
            points: Shape `(n, d)`.
            log_density: The target at `points`, shape `(n,)`.
            max_log_weight: The limit of log(target / this density).
            max_count: The largest number of new components.
        """
        log_proposal, parts = self.evaluate_points(points)[0], [self.local]
        weight = 1 / (len(self.local.masses) + max_count)
        whitening = self.fitted.components[0].whitening
        for _ in range(max_count):
            log_weights = log_density - log_proposal
            if not log_weights[row := log_weights.argmax()] > max_log_weight:
                break
            parts.append(_fit_component(compute_log_density, points[row], whitening, weight))
            log_new = parts[-1].compute_log_components(points)[:, 0]
            log_proposal = np.logaddexp(log_proposal, log_new + np.log(_LOCAL_FRACTION * weight))
            log_proposal[row] = np.inf
        return CandidateDensity(self.fitted, LocalMixture.concatenate(parts))


def _fit_component(
    compute_log_density: Callable[[Array], Array], point: Array, whitening: Affine, weight: float
) -> LocalMixture:
    """Return a component with the curvature at `point`, and at most as wide as `whitening`."""
    quadratic = estimate_quadratic(
        lambda offsets: compute_log_density(point + offsets @ whitening.covariance_factor.T),
        np.full(len(point), _CURVATURE_STEP),
    )
    curvatures, axes = np.linalg.eigh(quadratic.precision)
    curvatures = np.maximum(curvatures, 1.0)
    # A Newton step across a ridge, but hardly any along it.
    shift = axes @ (quadratic.gradient @ axes / curvatures * (1 - 1 / np.sqrt(curvatures)))
    candidates = point + np.outer([0, 0.5, 1], whitening.covariance_factor @ shift)
    return LocalMixture(
        candidates[[compute_log_density(candidates).argmax()]],
        ((axes * np.sqrt(curvatures)).T @ whitening.inverse_factor)[None],
        np.array([whitening.log_jacobian + np.log(curvatures).sum() / 2]),
        np.array([_LOCAL_FRACTION * weight]),
        np.zeros(1, np.intp),
    )


def _sum_log_terms(terms: Array) -> Array:
    largest = terms.max(1)
    return np.asarray(largest + np.log(np.exp(terms - largest[:, None]).sum(1)))


def compute_truncated_weights(log_weights: Array) -> Array:
    """Return normalized importance weights, with the largest few set equal."""
    limit = np.sort(log_weights)[-1 - int(_TRUNCATED_FRACTION * np.sqrt(len(log_weights)))]
    weights = np.exp(np.minimum(log_weights - limit, 0))
    return np.asarray(weights / weights.sum())
