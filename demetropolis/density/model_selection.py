"""Candidate density models for one mode, and the selection among them on held-out data."""

import functools
from collections.abc import Callable, Iterator, Sequence

import attrs
import numpy as np

from demetropolis.core.arrays import Array, Rng
from demetropolis.density.bijectors import (
    Affine,
    Bijector,
    fit_affine,
    fit_power_transform,
    fit_rotation,
    transform_sample,
)
from demetropolis.density.mixture_em import fit_mixture
from demetropolis.density.safe_fit import attempt_fit
from demetropolis.density.student_mixture import Component, Shape, compute_student_log_density
from demetropolis.density.triangular_fit import TriangularMapFitter
from demetropolis.density.triangular_refine import refine_triangular_map
from demetropolis.density.weighted_sample import WeightedSample

# All values in this module are empirical.

# Student t fits.
_DEGREES_OF_FREEDOM_GRID = (1.0, 1.6, 2.5, 3.5, 5.0, 8.0, 13.0, 25.0, 60.0)
_DEFAULT_DEGREES_OF_FREEDOM = 5.0  # for robust weights, and when no candidate can be fitted
_REFINED_DEGREES_OF_FREEDOM = 100.0  # `refine_triangular_map` fits a normal base density
_N_SCALE_ITERATIONS = 6
_N_ROBUST_ITERATIONS = 3
_MIN_VARIANCE = 1e-12

# The data that each candidate needs.
_MIN_COPULA_ESS = 20
_MIN_TRIANGULAR_ESS = 10  # in addition to one per dimension
_MAX_TRIANGULAR_DIMENSION = 60
_MAX_REFINEMENT_POINTS = 1500
_MIXTURE_SIZES = (2, 5, 12)
_MIN_COMPONENT_ESS = 5  # in addition to one per parameter of a component
_MAX_NONLINEAR_MIXTURE_SIZE, _MAX_NONLINEAR_MIXTURE_DIMENSION = 5, 10

# Selection. Scores are in nats per point.
_MIN_EVALUATED_VALIDATION_POINTS = 6
# A density that reproduces the target's values is right even where it is far wider than the draws.
_EXACT_FIT_DEVIATION, _EXACT_FIT_BONUS = 0.1, 6.0
_REFIT_BONUS = 0.03  # the refit has more data than the scored fit, so it wins a near tie
_MAX_SCORE_LOSS = 1.0  # a refit that scores this far below its training fit has failed

CandidateModel = Callable[[WeightedSample], Shape | None]


@attrs.frozen(eq=False)
class TrainingData:
    """A sample and its split by time.

    Attributes:
        full: All the data.
        training: The earlier part, to which the candidates are fitted.
        validation: The later part, on which they are scored.
        validation_weight: From 0 to 1, how far the validation draws count as independent of the
            training draws.
    """

    full: WeightedSample
    training: WeightedSample
    validation: WeightedSample
    validation_weight: float = 1.0

    def select_class(self, classify: Callable[[Array], Array], label: int) -> "TrainingData":
        """Return the data to which `classify(points)` assigns `label`."""
        return TrainingData(
            self.full.select_class(classify, label),
            self.training.select_class(classify, label),
            self.validation.select_class(classify, label),
            self.validation_weight,
        )


def fit_mode(data: TrainingData, previous: Shape | None, include_mixtures: bool, rng: Rng) -> Shape:
    """Select the candidate model with the best validation score, and refit it to all the data.

    Args:
        data: The draws and evaluated points of one mode.
        previous: The mode's current density, which is returned if no candidate is better.
        include_mixtures: Whether mixtures are among the candidates.
        rng: The generator that initializes mixtures.
    """
    whitening = fit_affine(data.training) if previous is None else previous.components[0].whitening
    scored: list[tuple[float, CandidateModel]] = []
    for candidate in _Candidates(whitening, rng).iterate_models(data.training, include_mixtures):
        if (density := attempt_fit(candidate, data.training)) is not None:
            scored.append((score_density(density, data), candidate))
    for score, candidate in sorted(scored, key=lambda pair: -pair[0]):
        if previous is not None and not score + _REFIT_BONUS > score_density(previous, data):
            break
        density = attempt_fit(candidate, data.full)
        if density is not None and score_density(density, data) > score - _MAX_SCORE_LOSS:
            return density
    return previous or _build_density([whitening], _DEFAULT_DEGREES_OF_FREEDOM, whitening)


def score_density(density: Shape, data: TrainingData) -> float:
    """Return the validation score of `density`; higher is better.

    It is the mean log density of the validation draws, minus the mean absolute deviation of
    log(target / density) at the evaluated points. The first term penalizes mass where the target
    has none. The second, unlike the first, does not reward tails that end where the draws end.
    """
    validation, evaluated = data.validation, data.validation.evaluated_points
    score = float(validation.weights @ density.log_density(validation.points))
    if evaluated is not None and len(evaluated) >= _MIN_EVALUATED_VALIDATION_POINTS:
        residual = evaluated[:, -1] - density.log_density(evaluated[:, :-1])
        deviation = float(np.mean(np.abs(residual - np.median(residual))))
        score = data.validation_weight * score - deviation
        score += _EXACT_FIT_BONUS * max(1 - deviation / _EXACT_FIT_DEVIATION, 0)
    return float(np.nan_to_num(score, nan=-np.inf))


class _Candidates:
    """The candidate models. Each `fit_` method maps a sample to a density.

    Args:
        initial_whitening: The estimate towards which covariances are shrunk.
        rng: The generator that initializes mixtures.
    """

    def __init__(self, initial_whitening: Affine, rng: Rng):
        self._initial_whitening, self._rng = initial_whitening, rng
        # Several candidates share the regressions on one sample.
        self._get_fitter = functools.cache(TriangularMapFitter)

    def iterate_models(
        self, sample: WeightedSample, include_mixtures: bool
    ) -> Iterator[CandidateModel]:
        """Yield the models for which `sample` is large enough, the simplest first."""
        d = sample.points.shape[1]
        yield from (self.fit_location_and_scale, self.fit_elliptical)
        # The other models ignore the initial whitening, so they need more data to improve on it.
        if sample.ess > max(_MIN_COPULA_ESS, d):
            yield self.fit_copula
        if d <= _MAX_TRIANGULAR_DIMENSION and sample.ess > _MIN_TRIANGULAR_ESS + d:
            yield from self._iterate_triangular_models(sample)
        for size in _MIXTURE_SIZES if include_mixtures else ():
            if sample.ess > size * (_MIN_COMPONENT_ESS + d * (d + 3) / 2):
                yield functools.partial(self.fit_components, size, False)
                if (
                    1 < d <= _MAX_NONLINEAR_MIXTURE_DIMENSION
                    and size <= _MAX_NONLINEAR_MIXTURE_SIZE
                ):
                    yield functools.partial(self.fit_components, size, True)

    def _iterate_triangular_models(self, sample: WeightedSample) -> Iterator[CandidateModel]:
        orders = attempt_fit(lambda: self._get_fitter(sample).select_orders())
        if orders is None:
            return
        yield from (functools.partial(self.fit_triangular, orders[0]), self.fit_rotated_marginals)
        if sample.evaluated_points is not None:
            d = sample.points.shape[1]  # one dimension has only one order
            yield from (functools.partial(self.fit_refined, order) for order in orders[:d])

    def fit_location_and_scale(self, sample: WeightedSample) -> Shape:
        """Fit a Student t whose covariance is a multiple of the initial one."""
        whitening = attrs.evolve(self._initial_whitening, centre=sample.weights @ sample.points)
        return _fit_base_density([whitening], sample, whitening)

    def fit_elliptical(self, sample: WeightedSample) -> Shape:
        """Fit a Student t with a robust centre and scatter matrix."""
        whitening = _fit_robust_affine(sample, self._initial_whitening)
        return _fit_base_density([whitening], sample, whitening)

    def fit_copula(self, sample: WeightedSample) -> Shape:
        """Fit marginal power transforms, then a Student t."""
        marginals = fit_power_transform(sample)
        transformed = sample if marginals is None else transform_sample(marginals, sample)
        bijectors = [marginals, fit_affine(transformed)]
        return _fit_base_density(bijectors, sample, self._fit_whitening(sample))

    def fit_rotated_marginals(self, sample: WeightedSample) -> Shape:
        """Fit power transforms along the independent components."""
        whitening = self._fit_whitening(sample)
        rotated = whitening.compose_with(fit_rotation(transform_sample(whitening, sample)))
        marginals = fit_power_transform(transform_sample(rotated, sample))
        return _fit_base_density([rotated, marginals], sample, whitening)

    def fit_triangular(self, order: list[int], sample: WeightedSample) -> Shape:
        """Fit a triangular map with this `order` of coordinates, then power transforms."""
        triangular = self._get_fitter(sample).fit_map(order)
        marginals = fit_power_transform(transform_sample(triangular, sample))
        return _fit_base_density([triangular, marginals], sample, self._fit_whitening(sample))

    def fit_refined(self, order: list[int], sample: WeightedSample) -> Shape | None:
        """Fit a triangular map to the evaluated points; return None if they are too few."""
        assert sample.evaluated_points is not None
        initial = self._get_fitter(sample).fit_coefficients(order)
        evaluated = sample.evaluated_points[-_MAX_REFINEMENT_POINTS:]
        bijectors = refine_triangular_map(initial, evaluated[:, :-1], evaluated[:, -1])
        if bijectors is None:
            return None
        return _build_density(bijectors, _REFINED_DEGREES_OF_FREEDOM, self._fit_whitening(sample))

    def fit_components(self, n_components: int, nonlinear: bool, sample: WeightedSample) -> Shape:
        """Fit a mixture, with a triangular map for each component if `nonlinear`."""
        return fit_mixture(sample, self._fit_whitening(sample), n_components, nonlinear, self._rng)

    def _fit_whitening(self, sample: WeightedSample) -> Affine:
        return fit_affine(sample, self._initial_whitening)


def _build_density(
    bijectors: Sequence[Bijector], degrees_of_freedom: float, whitening: Affine
) -> Shape:
    return Shape((Component(tuple(bijectors), degrees_of_freedom, whitening),), np.ones(1))


def _fit_base_density(
    bijectors: Sequence[Bijector | None], sample: WeightedSample, whitening: Affine
) -> Shape:
    """Fit a spherical Student t to the image of `sample` under `bijectors`, skipping None."""
    chain = [bijector for bijector in bijectors if bijector is not None]
    for bijector in chain:
        sample = transform_sample(bijector, sample)
    degrees_of_freedom, variance = fit_spherical_student(sample)
    d = sample.points.shape[1]
    scaling = Affine.from_factor(np.zeros(d), np.sqrt(variance) * np.eye(d))
    if isinstance(chain[-1], Affine):
        chain[-1] = chain[-1].compose_with(scaling)
    else:
        chain.append(scaling)
    return _build_density(chain, degrees_of_freedom, whitening)


def fit_spherical_student(sample: WeightedSample) -> tuple[float, float]:
    """Return the degrees of freedom and squared scale of a Student t centred at 0.

    Both maximize the likelihood: the first over a grid, the second by fixed-point iteration.
    """
    squared_norms, d = np.vecdot(sample.points, sample.points), sample.points.shape[1]
    fits = []
    for degrees_of_freedom in _DEGREES_OF_FREEDOM_GRID:
        variance = float(np.median(squared_norms)) / d + _MIN_VARIANCE
        for _ in range(_N_SCALE_ITERATIONS):
            robust_weights = sample.weights / (degrees_of_freedom + squared_norms / variance)
            variance = (robust_weights @ squared_norms) / (d * robust_weights.sum())
        pointwise = compute_student_log_density(squared_norms, d, degrees_of_freedom, variance**0.5)
        fits.append((sample.weights @ pointwise, degrees_of_freedom, variance))
    return max(fits)[1:]


def _fit_robust_affine(sample: WeightedSample, shrinkage_target: Affine) -> Affine:
    """Estimate the centre and scatter of a Student t by iterative reweighting."""
    whitening = shrinkage_target
    for _ in range(_N_ROBUST_ITERATIONS):
        u = whitening.forward(sample.points)[0]
        squared_norms = np.vecdot(u, u)
        relative = squared_norms / (np.median(squared_norms) + _MIN_VARIANCE)
        robust_weights = sample.weights / (_DEFAULT_DEGREES_OF_FREEDOM / u.shape[1] + relative)
        reweighted = attrs.evolve(sample, weights=robust_weights / robust_weights.sum())
        whitening = fit_affine(reweighted, shrinkage_target)
    return whitening
