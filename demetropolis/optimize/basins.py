"""The modes that the search has found."""

import attrs
import numpy as np

from demetropolis.core.arrays import Array
from demetropolis.density.bijectors import Affine
from demetropolis.density.student_mixture import Component, Shape

# All values are empirical.
_MIN_LOG_MASS_FRACTION = -12.0  # so low because a Laplace approximation can be several nats off
_MAJOR_LOG_MASS_FRACTION = -7.0  # about 0.1%
_MAX_MINOR_BASINS = 24  # significant basins that are not major
_MAX_SECONDARY_OPTIMA = 24
N_CONFIRMATIONS = 5  # local optimizations that must reach a basin for it to be trusted
_MANY_SINGLETONS = 5
_MIN_SINGLETON_FRACTION = 0.05  # of the local optimizations
_SMOOTH_DEGREES_OF_FREEDOM, _ROUGH_DEGREES_OF_FREEDOM = 60.0, 15.0
_MIN_LOG_MASS_GAIN = 2  # for which a new estimate of a rough basin replaces the old one
# A drop in log density matches a smooth basin's Gaussian to this many nats, plus 1% up to 1 nat,
# plus 0.01%.
_MATCH_TOLERANCE, _NEAR_RELATIVE_TOLERANCE, _FAR_RELATIVE_TOLERANCE = 0.1, 0.01, 1e-4
# The core of a basin: expected drops below this many nats per dimension, plus a margin.
_SMOOTH_CORE_DROP, _ROUGH_CORE_DROP, _CORE_MARGIN = 1.5, 3, 5
_MIN_DROP_RATIO = 0.4  # a point of the core that is higher than this may be on another mode
_ROUGH_DROP_SLACK = 0.25  # of the core's drop
_MAX_ROUGH_DROP_FRACTION = 0.5  # a lower point of the core may lie between two modes
_NEGLIGIBLE_DROP, _NEGLIGIBLE_DROP_PER_DIMENSION = 30, 5  # in nats, below the highest basin
_MAX_ROUGH_GAIN = 5.0  # in nats above a rough basin's best value, which is not its maximum


@attrs.frozen(eq=False)
class Mode:
    """A local maximum of the posterior, as `result.modes` lists it.

    Attributes:
        point: Its location, in the user's units.
        log_density: The log density there.
        weight: Its fraction of the posterior mass.
        n_starts: How many local optimizations reached it. Few suggests that others like it were
            missed.
    """

    point: Array
    log_density: float
    weight: float
    n_starts: int


@attrs.frozen(eq=False)
class Basin:
    """A mode as the search knows it, in unconstrained coordinates.

    Attributes:
        whitening: The Gaussian approximation.
        log_density: At its center.
        is_smooth: Whether it is a Laplace approximation, and not the result of CMA-ES.
        mode: What `result.modes` lists for it.
        secondary_optima: Gaussians at other optima on the same ridge.
        discovery_index: The number of local optimizations that had ended when it was found.
    """

    whitening: Affine
    log_density: float
    is_smooth: bool
    mode: Mode
    secondary_optima: tuple[Affine, ...] = ()
    discovery_index: int = 0

    @property
    def log_mass(self) -> float:
        """By the Gaussian approximation, up to a constant that all basins share."""
        return self.log_density - self.whitening.log_jacobian

    def build_density(self) -> Shape:
        """Return a first density to propose from."""
        degrees_of_freedom = (
            _SMOOTH_DEGREES_OF_FREEDOM if self.is_smooth else _ROUGH_DEGREES_OF_FREEDOM
        )
        optima: tuple[Affine, ...] = (self.whitening, *self.secondary_optima)
        components = tuple(
            Component((optimum,), degrees_of_freedom, self.whitening) for optimum in optima
        )
        return Shape(components, np.full(len(optima), 1 / len(optima)))

    def compute_expected_drop(self, point: Array) -> float:
        """Return how far below the maximum the nearest Gaussian expects `point` to be."""
        whitened = (each.forward(point)[0] for each in (self.whitening, *self.secondary_optima))
        return min(float(u @ u) for u in whitened) / 2

    def contains_point(self, point: Array, log_density: float, start_scale: Array) -> bool:
        """Return True if a local optimization from `point` would clearly end in this basin.

        Args:
            point: In unconstrained coordinates, shape `(d,)`.
            log_density: The log density at `point`.
            start_scale: The scale of the starting points, shape `(d,)`.
        """
        drop, expected = self.log_density - log_density, self.compute_expected_drop(point)
        if not self.is_smooth:
            d = len(point)
            core: float = _ROUGH_CORE_DROP * d + _CORE_MARGIN
            max_drop = _MAX_ROUGH_DROP_FRACTION * core
            # A core that holds most starts would hold other modes too.
            start_drop = np.sum((self.whitening.inverse_factor * start_scale) ** 2) / 2
            core = min(core, max(start_drop / 2, d / 2 + np.sqrt(2 * d) + 1))
            min_drop = max(_MIN_DROP_RATIO * expected - _ROUGH_DROP_SLACK * core, -_MAX_ROUGH_GAIN)
            return expected < core and min_drop < drop < min(max_drop, core)
        tolerance = _MATCH_TOLERANCE + min(_NEAR_RELATIVE_TOLERANCE * expected, 1)
        if abs(drop - expected) < tolerance + _FAR_RELATIVE_TOLERANCE * expected:
            return True
        core = _SMOOTH_CORE_DROP * len(point) + _CORE_MARGIN
        return expected < core and drop > _MIN_DROP_RATIO * expected - 1

    def is_unexpectedly_high(self, point: Array, log_density: float) -> bool:
        """Return True if `point` is so high for its distance that it may be on another mode."""
        return self.log_density - log_density < _MIN_DROP_RATIO * self.compute_expected_drop(point)

    def count_arrival(self) -> "Basin":
        """Return the basin with one more local optimization counted."""
        return attrs.evolve(self, mode=attrs.evolve(self.mode, n_starts=self.mode.n_starts + 1))

    def merge_optimum(self, other: "Basin") -> "Basin":
        """Return the basin with the end of another local optimization on the same mode."""
        if self.is_smooth and other.is_smooth:
            optima = self.secondary_optima
            if self.compute_expected_drop(other.whitening.centre) > 1:
                optima = (*optima, other.whitening)[:_MAX_SECONDARY_OPTIMA]
            return attrs.evolve(self, secondary_optima=optima).count_arrival()
        if other.log_mass < self.log_mass + _MIN_LOG_MASS_GAIN:
            return self.count_arrival()
        mode = attrs.evolve(other.mode, n_starts=self.mode.n_starts + 1)
        return attrs.evolve(other, mode=mode, discovery_index=self.discovery_index)


@attrs.frozen(eq=False)
class ModeSearchState:
    """State of the multi-start optimization.

    Attributes:
        basins: The basins found, in order of discovery.
        start_scale: Standard deviation of the starting points, shape `(d,)`.
        noise_sd: Noise in the log density; None disables finite differences.
        n_starts: Number of local optimizations started.
        n_evaluations: Number of points that the search evaluated.
        high_density_iterates: Iterates with a log density close to the dominant mode's,
            shape `(m, d + 1)`; the last column is the log density.
        budget_exhausted: Whether `OutOfBudget` interrupted the search.
        is_screened: Whether the wide screening of starting points has been completed.
        sentinels: Log likelihoods that stand in for -inf, such as -1e10.
        objection: Why the search cannot be trusted although it has ended, if that is so.
    """

    basins: tuple[Basin, ...]
    start_scale: Array
    noise_sd: float | None
    n_starts: int = 0
    n_evaluations: int = 0
    high_density_iterates: Array | None = None
    budget_exhausted: bool = False
    is_screened: bool = False
    sentinels: tuple[float, ...] = ()
    objection: str | None = None

    @property
    def evaluations_per_start(self) -> float:
        """The mean cost of a local optimization."""
        return self.n_evaluations / max(self.n_starts, 1)

    @property
    def n_singleton_basins(self) -> int:
        """The number of basins that just one local optimization has reached."""
        return sum(basin.mode.n_starts == 1 for basin in self.basins)

    @property
    def is_mostly_singletons(self) -> bool:
        """Whether most local optimizations end in a basin of their own, as on a rough density."""
        count = self.n_singleton_basins
        return count >= _MANY_SINGLETONS and count > self.n_starts / 2

    @property
    def has_undiscovered_basins(self) -> bool:
        """Whether there are many true modes, and the search still finds new ones."""
        threshold = max(_MANY_SINGLETONS, _MIN_SINGLETON_FRACTION * self.n_starts)
        return self.n_singleton_basins >= threshold and not self.is_mostly_singletons

    @property
    def log_mass_fractions(self) -> Array:
        """The log of each basin's fraction of the mass."""
        log_masses = np.array([basin.log_mass for basin in self.basins])
        return np.asarray(log_masses - np.logaddexp.reduce(log_masses, initial=-np.inf))

    @property
    def major_basins(self) -> list[Basin]:
        """The basins with more than about 0.1% of the mass."""
        is_major = self.log_mass_fractions > _MAJOR_LOG_MASS_FRACTION
        return [self.basins[index] for index in np.flatnonzero(is_major)]

    @property
    def recently_discovered_mass(self) -> float:
        """The fraction of the mass that the later half of the local optimizations discovered.

        It estimates the mass that as many further optimizations would discover.
        """
        is_recent = [2 * basin.discovery_index > self.n_starts for basin in self.basins]
        return float(np.exp(self.log_mass_fractions) @ is_recent)

    @property
    def significant_basin_indices(self) -> tuple[int, ...]:
        """The basins whose mass may not be negligible, the most massive first."""
        fractions = self.log_mass_fractions
        order = np.argsort(-fractions)[: len(self.major_basins) + _MAX_MINOR_BASINS]
        return tuple(int(index) for index in order if fractions[index] > _MIN_LOG_MASS_FRACTION)

    @property
    def dominant_basin(self) -> Basin:
        """The basin with the most mass. There must be one."""
        return self.basins[self.significant_basin_indices[0]]

    @property
    def min_log_density(self) -> float:
        """An optimum below this is too far below the highest to have mass."""
        highest = max((basin.log_density for basin in self.basins), default=-np.inf)
        return highest - _NEGLIGIBLE_DROP - _NEGLIGIBLE_DROP_PER_DIMENSION * len(self.start_scale)

    def is_negligible(self, log_density: float) -> bool:
        """Return True if an optimum at `log_density` is below `min_log_density`."""
        return log_density < self.min_log_density

    def list_modes(self, weights: Array | None = None) -> tuple[Mode, ...]:
        """Return the modes by decreasing `weights`, which default to the approximate masses.

        Two kinds of basin without mass are left out: a spike above the dominant mode, such as the
        neck of a funnel, and a rough one that few starts reached, since CMA-ES stalls on slopes.
        """
        weights = np.exp(self.log_mass_fractions) if weights is None else weights
        return tuple(
            attrs.evolve(self.basins[index].mode, weight=float(weights[index]))
            for index in np.argsort(-weights, kind="stable")
            if weights[index] > np.exp(_MAJOR_LOG_MASS_FRACTION)
            or self._is_lower_optimum(self.basins[index])
        )

    def _is_lower_optimum(self, basin: Basin) -> bool:
        if basin.log_density > self.dominant_basin.log_density:
            return False
        is_confirmed = basin.mode.n_starts >= N_CONFIRMATIONS
        return basin.is_smooth or (is_confirmed and not self.is_negligible(basin.log_density))
