"""Expectation-maximization for a mixture within one mode, such as a ring or a long ridge."""

from collections.abc import Callable

import numpy as np

from demetropolis.core.arrays import Array, Rng
from demetropolis.density.bijectors import Affine, Bijector, transform_sample
from demetropolis.density.student_mixture import Component, Shape
from demetropolis.density.triangular_fit import TriangularMapFitter
from demetropolis.density.weighted_sample import WeightedSample

# All values in this module are empirical. Distances and variances are in whitened coordinates.
_N_EM_ITERATIONS = 12
_DEGREES_OF_FREEDOM = 15.0
_SCALE_INFLATION = 1.1  # so that neighbouring components overlap and the outermost extend further
_MIN_COMPONENT_WEIGHT = 1e-3
_MIN_PRIOR_VARIANCE = 0.01
_MIN_NONLINEAR_ESS = 10  # in addition to two per dimension
_MIN_SQUARED_DISTANCE, _MAX_SQUARED_DISTANCE = 1e-12, 1e6  # in k-means++ seeding


def fit_mixture(
    sample: WeightedSample, whitening: Affine, max_components: int, nonlinear: bool, rng: Rng
) -> Shape:
    """Fit a normal mixture by EM, and return it with Student t components.

    Args:
        sample: The draws of one mode.
        whitening: The whitening map of `sample`.
        max_components: The initial number of components. Those with negligible weight are dropped.
        nonlinear: Whether a final iteration fits a triangular map for each component.
        rng: The generator for the initial centres.
    """
    sample = transform_sample(whitening, sample)
    responsibilities = _initialize_responsibilities(sample, max_components, rng)
    schedule = [_fit_affine_component] * _N_EM_ITERATIONS + [_fit_triangular_component] * nonlinear
    for fit_component in schedule:
        bijectors, weights, responsibilities = _run_em_step(sample, responsibilities, fit_component)
    d = sample.points.shape[1]
    inflation = Affine.from_factor(np.zeros(d), _SCALE_INFLATION * np.eye(d))
    components = tuple(
        Component((whitening, bijector, inflation), _DEGREES_OF_FREEDOM, whitening)
        for bijector in bijectors
    )
    return Shape(components, weights)


def _initialize_responsibilities(sample: WeightedSample, n_components: int, rng: Rng) -> Array:
    """Assign each point to the nearest k-means++ centre; the shape is `(n_components, n)`."""
    u = sample.points
    squared_distances = np.full((1, len(u)), _MAX_SQUARED_DISTANCE)
    for _ in range(n_components):
        weights = sample.weights * (squared_distances.min(0) + _MIN_SQUARED_DISTANCE)
        offset = u - u[rng.choice(len(u), p=weights / weights.sum())]
        squared_distances = np.vstack([squared_distances, np.vecdot(offset, offset)])
    return np.asarray(np.eye(n_components)[squared_distances[1:].argmin(0)].T)


def _run_em_step(
    sample: WeightedSample,
    responsibilities: Array,
    fit_component: Callable[[WeightedSample], Bijector],
) -> tuple[list[Bijector], Array, Array]:
    """Run an M step and an E step; return the bijectors, weights and new responsibilities."""
    subsamples = [
        sample.apply_responsibilities(row)
        for row in responsibilities
        if row @ sample.weights > _MIN_COMPONENT_WEIGHT
    ]
    bijectors = [fit_component(subsample) for subsample in subsamples]
    weights = np.array([subsample.ess for subsample in subsamples])
    images = [bijector.forward(sample.points) for bijector in bijectors]
    log_terms = np.array([log_jacobian - np.vecdot(u, u) / 2 for u, log_jacobian in images])
    log_terms += np.log(weights)[:, None]
    return bijectors, weights / weights.sum(), np.exp(log_terms - np.logaddexp.reduce(log_terms))


def _fit_affine_component(sample: WeightedSample) -> Bijector:
    mean, covariance = sample.compute_mean_and_covariance()
    # A spherical prior keeps a component with few points from collapsing.
    d = len(mean)
    prior_variance = np.trace(covariance) / d + _MIN_PRIOR_VARIANCE
    prior = prior_variance * np.eye(d) * d / (d + sample.ess**2)
    return Affine.from_factor(mean, np.linalg.cholesky(covariance + prior))


def _fit_triangular_component(sample: WeightedSample) -> Bijector:
    n, d = sample.points.shape
    if min(sample.ess, n) < _MIN_NONLINEAR_ESS + 2 * d:
        return _fit_affine_component(sample)
    fitter = TriangularMapFitter(sample)
    return fitter.fit_map(fitter.select_orders()[0])
