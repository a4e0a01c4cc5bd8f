"""Fits a Student t mixture to chains, mode by mode, and its surrogates to evaluated points.

A numerical failure never propagates from here: the previous density is returned instead.
"""

from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from demetropolis.core.arrays import Array, Rng
from demetropolis.density.bijectors import Affine
from demetropolis.density.model_selection import TrainingData, fit_mode
from demetropolis.density.safe_fit import attempt_fit
from demetropolis.density.student_mixture import DEFAULT_DEFENSIVE_WEIGHT, Component, Shape
from demetropolis.density.support_classifier import SupportClassifier, fit_support_classifier
from demetropolis.density.surrogate import fit_log_ratio_surrogate
from demetropolis.density.weighted_sample import WeightedSample
from demetropolis.diagnostics import ess_bulk

# All values in this module are empirical.

# Thinning, which bounds the time of a fit.
_MAX_POINTS = 3000
_MIN_POINTS_PER_DIMENSION = 20
_MIN_THINNED_GENERATIONS = 12

# The split into training and validation data, by time.
_TRAINING_FRACTION = 0.75
_MIN_TRAINING_GENERATIONS = 3
_EVALUATED_POINTS_PER_VALIDATION_POINT = 5
_MAX_EVALUATED_VALIDATION_POINTS = 400
_MIN_TRAINING_POINTS, _MIN_VALIDATION_POINTS = 11, 4  # for a mode to be refitted
_MAX_LOW_DIMENSION = 30  # above it, the validation draws need one effective draw per dimension

# Mixture weights of the modes, and the global component.
_UNIFORM_WEIGHT = 0.03  # divided equally among the modes, whatever their mass
_OCCUPANCY_WEIGHT, _PREVIOUS_MASS_WEIGHT = 0.8, 0.2
_GLOBAL_SCALE = 1.5
_GLOBAL_DEGREES_OF_FREEDOM = 2.0

# A log density this many nats below the draws' counts as -inf, since models often return a
# constant such as -1e10 outside the support.
_OUTSIDE_SUPPORT_DROP = 500.0

# Surrogates.
_MIN_LOG_RESPONSIBILITY = -2.5  # of a component, at the points that train its surrogate
_N_NORMALIZATION_DRAWS = 1000
_CANDIDATES_PER_RELATIVE_VARIANCE = 100  # of the ratio of the surrogate density to the mixture
_MIN_CANDIDATES, _MAX_CANDIDATES = 2, 32


def fit_shape(draws: Array, rng: Any = None) -> Shape:
    """Fit a normalized density to draws in unconstrained space.

    The candidates are a Student t, alone or under marginal power transforms or a triangular map,
    and mixtures of up to 12 components. The best on held-out draws is refitted to all draws.

    Args:
        draws: Finite values, shape `(chain, draw, dimension)`.
        rng: A seed or a `numpy.random.Generator`.
    """
    draws = np.asarray(draws, float)
    if draws.ndim != 3 or not np.isfinite(draws).all():
        raise ValueError(
            f"draws must be finite, of shape (chain, draw, dimension); got {draws.shape}"
        )
    generator = np.random.default_rng(rng)
    density = refit_density(draws.swapaxes(0, 1), None, DEFAULT_DEFENSIVE_WEIGHT, True, generator)
    if density is None:
        raise ValueError(
            f"cannot fit a density to draws of shape {draws.shape}: there are too few draws per "
            "chain, a parameter never moves, or a variance is outside the floating-point range"
        )
    return density


def combine_modes(modes: Sequence[Shape], masses: Array, defensive_weight: float) -> Shape:
    """Combine the densities of separate modes, and add a global heavy-tailed component.

    Args:
        modes: The density of each mode. Its surrogates are dropped.
        masses: The modes' unnormalized posterior masses, shape `(len(modes),)`.
        defensive_weight: The weight of each component's defensive copy, and twice the weight of
            the global component.
    """
    mode_weights = (1 - _UNIFORM_WEIGHT) * masses / masses.sum() + _UNIFORM_WEIGHT / len(masses)
    whitenings = [mode.components[0].whitening for mode in modes]
    pooled = attempt_fit(_pool_moments, whitenings, mode_weights)
    pooled = pooled or whitenings[int(mode_weights.argmax())]
    components = [
        attrs.evolve(component, mode=index, surrogate=None, support_classifier=None)
        for index, mode in enumerate(modes)
        for component in mode.components
    ]
    components.append(
        Component((pooled.multiply_scale(_GLOBAL_SCALE),), _GLOBAL_DEGREES_OF_FREEDOM, pooled, -1)
    )
    weights = np.concatenate(
        [weight * mode.weights for weight, mode in zip(mode_weights, modes, strict=True)]
    )
    global_weight = defensive_weight / 2
    weights = np.append((1 - global_weight) * weights, global_weight)
    return Shape(tuple(components), weights, defensive_weight)


def _pool_moments(whitenings: Sequence[Affine], weights: Array) -> Affine:
    """Return the whitening map of a mixture, from those of its components and their `weights`."""
    centre = weights @ np.array([whitening.centre for whitening in whitenings])
    factors = [
        np.sqrt(weight) * np.column_stack([whitening.covariance_factor, whitening.centre - centre])
        for weight, whitening in zip(weights, whitenings, strict=True)
    ]
    # QR avoids forming the covariance, which would square the condition number.
    return Affine.from_factor(centre, np.linalg.qr(np.hstack(factors).T).R.T)


def split_by_mode(density: Shape) -> tuple[list[Shape], Array]:
    """Split a result of `combine_modes` into the modes' densities and their normalized weights."""
    labels = np.array([component.mode for component in density.components])
    modes, masses = [], np.bincount(labels[labels >= 0], density.weights[labels >= 0])
    for mode, mass in enumerate(masses):
        indices = np.flatnonzero(labels == mode)
        components = tuple(density.components[index] for index in indices)
        modes.append(Shape(components, density.weights[indices] / mass))
    return modes, masses / masses.sum()


def refit_density(
    chains: Array,
    previous: Shape | None,
    defensive_weight: float,
    include_mixtures: bool,
    rng: Rng,
    evaluated_points: Array | None = None,
) -> Shape | None:
    """Fit a density to `chains`; return `previous` if they are too few or the fit fails.

    Args:
        chains: Draws in unconstrained space, shape `(generation, chain, d)`.
        previous: The current density, which assigns the draws to modes; None for one mode.
        defensive_weight: As in `combine_modes`.
        include_mixtures: Whether a mode may have several components.
        rng: The generator that initializes mixtures.
        evaluated_points: Any points in chronological order, shape `(m, d + 1)`; the last column
            is the target's log density.
    """
    if not np.isfinite(chains).all():
        return previous
    if evaluated_points is not None:
        evaluated_points = _drop_points_outside_support(evaluated_points)

    def fit_density() -> Shape | None:
        if (data := _split_training_data(chains, evaluated_points)) is None:
            return None
        if previous is None:
            mode = fit_mode(data, None, include_mixtures, rng)
            return combine_modes([mode], np.ones(1), defensive_weight)
        return combine_modes(*_refit_modes(data, previous, include_mixtures, rng), defensive_weight)

    return attempt_fit(fit_density) or previous


def _drop_points_outside_support(evaluated_points: Array) -> Array:
    finite: Array = evaluated_points[np.isfinite(evaluated_points).all(1)]
    threshold = finite[:, -1].max(initial=-np.inf) - _OUTSIDE_SUPPORT_DROP
    return np.asarray(finite[finite[:, -1] >= threshold])


def _split_training_data(chains: Array, evaluated_points: Array | None) -> TrainingData | None:
    """Thin `chains` and split them by time; return None if they are too short or constant."""
    n_generations, n_chains, d = chains.shape
    max_points = max(_MAX_POINTS, _MIN_POINTS_PER_DIMENSION * d)
    stride = min(n_generations * n_chains // max_points, n_generations // _MIN_THINNED_GENERATIONS)
    chains = chains[:: max(1, stride)]
    n_training = int(len(chains) * _TRAINING_FRACTION)
    training, validation = chains[:n_training], chains[n_training:]
    if n_training < _MIN_TRAINING_GENERATIONS or not np.ptp(training, axis=(0, 1)).all():
        return None
    # Small steps reveal curvature and scale long before the chains mix. The sample size for
    # fitting is therefore the geometric mean of the ESS and the number of distinct points.
    median_ess = float(np.median(np.nan_to_num(ess_bulk(chains.swapaxes(0, 1)), nan=n_chains)))
    n_distinct = np.count_nonzero((chains[1:] != chains[:-1]).any(2)) + n_chains
    ess = float(np.sqrt(min(median_ess, n_distinct) * n_distinct))
    evaluated_training, evaluated_validation = _split_evaluated_points(evaluated_points)
    return TrainingData(
        WeightedSample.from_chains(chains, ess, evaluated_points),
        WeightedSample.from_chains(training, _TRAINING_FRACTION * ess, evaluated_training),
        WeightedSample.from_chains(
            validation, (1 - _TRAINING_FRACTION) * ess, evaluated_validation
        ),
        # In many dimensions, any overfit to unmixed chains predicts their next draws well.
        validation_weight=min(median_ess / max(d - _MAX_LOW_DIMENSION, 1), 1.0),
    )


def _split_evaluated_points(evaluated_points: Array | None) -> tuple[Array | None, Array | None]:
    """Return the earlier points for training, and the later ones for validation."""
    if evaluated_points is None:
        return None, None
    n = len(evaluated_points)
    n_validation = min(
        n // _EVALUATED_POINTS_PER_VALIDATION_POINT, _MAX_EVALUATED_VALIDATION_POINTS
    )
    return evaluated_points[: n - n_validation], evaluated_points[n - n_validation :]


def _refit_modes(
    data: TrainingData, previous: Shape, include_mixtures: bool, rng: Rng
) -> tuple[list[Shape], Array]:
    """Refit each mode of `previous` that has enough draws; return the modes and their masses."""
    modes, masses = split_by_mode(previous)
    for index, mode in enumerate(modes):
        mode_data = data.select_class(previous.modes_of, index)
        if (
            len(mode_data.training.points) >= _MIN_TRAINING_POINTS
            and len(mode_data.validation.points) >= _MIN_VALIDATION_POINTS
        ):
            modes[index] = fit_mode(mode_data, mode, include_mixtures, rng)
    occupancy = np.bincount(previous.modes_of(data.full.points), data.full.weights, len(modes))
    return modes, _OCCUPANCY_WEIGHT * occupancy + _PREVIOUS_MASS_WEIGHT * masses


def fit_surrogates(
    density: Shape, points: Array, log_density: Array, typical_log_ratio: float, rng: Rng
) -> Shape:
    """Return `density` with surrogates and support classifiers, or unchanged if the fit fails.

    Args:
        density: A result of `combine_modes` or `refit_density`.
        points: Any evaluated points in chronological order, shape `(n, d)`.
        log_density: The target's log density at `points`, shape `(n,)`. NaN, -inf and values far
            below the draws' mark points outside the support.
        typical_log_ratio: The median of log(target / density) over posterior draws.
        rng: The random number generator.
    """
    usable = np.isfinite(points).all(1) & (log_density != np.inf)

    def fit_and_normalize() -> Shape | None:
        components = _fit_surrogates_by_component(
            density, points[usable], log_density[usable], typical_log_ratio, rng
        )
        if all(component.surrogate is None for component in components):
            return None
        return _normalize_surrogates(density, components, rng)

    return attempt_fit(fit_and_normalize) or density


def _fit_surrogates_by_component(
    density: Shape, points: Array, log_density: Array, typical_log_ratio: float, rng: Rng
) -> tuple[Component, ...]:
    """Fit a surrogate for each component but the global one, and a classifier for each mode."""
    log_terms, standardized = density.parts(points)
    fitted_log_density = density.log_density(points)
    log_ratio = log_density - fitted_log_density - typical_log_ratio
    is_inside = log_ratio > -_OUTSIDE_SUPPORT_DROP
    labels = density.modes_of(points)
    components = list(density.components)
    classifiers: dict[int, SupportClassifier | None] = {}
    for index, component in enumerate(components):
        if (mode := component.mode) < 0:
            continue
        if mode not in classifiers:
            in_mode = labels == mode
            classifiers[mode] = fit_support_classifier(
                component.whitening, points[in_mode], ~is_inside[in_mode], rng
            )
        is_responsible = log_terms[index, 0] > fitted_log_density + _MIN_LOG_RESPONSIBILITY
        rows = np.flatnonzero(is_responsible & is_inside)[-_MAX_POINTS:]
        surrogate = fit_log_ratio_surrogate(standardized[index][rows], log_ratio[rows])
        components[index] = attrs.evolve(
            component, surrogate=surrogate, support_classifier=classifiers[mode]
        )
    return tuple(components)


def _normalize_surrogates(density: Shape, components: tuple[Component, ...], rng: Rng) -> Shape:
    """Return `density` with these `components`, offset so that their corrections average 1.

    The terms without a surrogate then keep their weight. The number of candidates grows with the
    variance of the corrections.
    """
    unnormalized = Shape(components, density.weights, density.defence, _MIN_CANDIDATES)
    plain, corrected = unnormalized.log_densities(density.draw(rng, _N_NORMALIZATION_DRAWS))
    corrections = np.exp(corrected - plain)
    offset = -float(np.log(corrections.mean()))
    components = tuple(
        attrs.evolve(c, surrogate=c.surrogate and attrs.evolve(c.surrogate, offset=offset))
        for c in components
    )
    required = _CANDIDATES_PER_RELATIVE_VARIANCE * corrections.var() / corrections.mean() ** 2
    n_candidates = int(np.clip(required, _MIN_CANDIDATES, _MAX_CANDIDATES))
    return Shape(components, density.weights, density.defence, n_candidates)
