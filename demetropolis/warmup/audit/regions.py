"""Measures the mass of a suspected region by importance sampling."""

from collections.abc import Iterable

import attrs
import numpy as np

from demetropolis.core.arrays import Array, Rng
from demetropolis.density.bijectors import Affine
from demetropolis.density.safe_fit import attempt_fit
from demetropolis.density.student_mixture import Component, Shape
from demetropolis.optimize.laplace import estimate_quadratic_model, find_step_sizes
from demetropolis.optimize.local_search import OptimizerState, SearchCoroutine
from demetropolis.warmup.audit.reference import Reference
from demetropolis.warmup.window import EvaluatedPoints

# All values are empirical.
_N_PILOT_POINTS = 24
_N_POINTS, _N_POINTS_PER_DIMENSION, _MAX_POINTS = 40, 4, 200
_N_ADAPTATIONS = 3
_NEGLIGIBLE_MASS = 1e-6  # in the pilot sample, which may underestimate by orders of magnitude
_DEGREES_OF_FREEDOM = 15.0
_MAX_LOG_MASS = 200.0  # keeps sums of masses finite
_PRIOR_POINTS = 4  # the weight of the last Gaussian in an adaptation
_MAX_HESSIAN_DIMENSION = 40  # above it, cross terms cost too many evaluations


@attrs.frozen(eq=False)
class MissingMass:
    """An importance sample of mass that the draws lack.

    Attributes:
        evaluated: Its points.
        masses: The mass that each stands for, relative to the mass that the draws cover.
        description: Where it lies, for the objection.
        density: A proposal density for it, unless the refit of a known mode should cover it.
    """

    evaluated: EvaluatedPoints
    masses: Array
    description: str
    density: Shape | None = None

    @property
    def total(self) -> float:
        """The sum of `masses`."""
        return float(self.masses.sum())


def sum_masses(regions: Iterable[MissingMass]) -> float:
    """Return the total mass of `regions`."""
    return sum(region.total for region in regions)


def compute_masses(log_density: Array, log_proposal: Array, reference: Reference) -> Array:
    """Return the mass that each point of an importance sample stands for."""
    log_masses = log_density - log_proposal - reference.log_mass - np.log(len(log_density))
    return np.asarray(np.exp(np.minimum(np.nan_to_num(log_masses, nan=-np.inf), _MAX_LOG_MASS)))


def measure_region(
    gaussian: Affine, description: str, reference: Reference, threshold: float, rng: Rng
) -> SearchCoroutine[MissingMass]:
    """Estimate the missing mass near `gaussian`, which is adapted to it in a few steps.

    Each estimate is from new points, and so is unbiased.

    Args:
        gaussian: A first guess at the region.
        description: For the result.
        reference: The draws.
        threshold: A mass that needs no further adaptation.
        rng: The generator for the points.
    """
    d, n_points = len(gaussian.centre), _N_PILOT_POINTS
    for step in range(_N_ADAPTATIONS + 1):
        density = Shape((Component((gaussian,), _DEGREES_OF_FREEDOM, gaussian),), np.ones(1))
        points = density.draw(rng, n_points)
        evaluated = EvaluatedPoints(points, (yield points))
        masses = compute_masses(evaluated.log_density, density.log_density(points), reference)
        masses = reference.select_missing_mass(evaluated, masses)
        found = MissingMass(evaluated, masses, description, density)
        if found.total < _NEGLIGIBLE_MASS * 100**step or (step and found.total > threshold):
            break
        gaussian = _adapt_gaussian(gaussian, points, masses)
        n_points = min(_N_POINTS + _N_POINTS_PER_DIMENSION * d, _MAX_POINTS)
    return found


def _adapt_gaussian(gaussian: Affine, points: Array, masses: Array) -> Affine:
    """Move the center and rescale the axes, by as much as the effective sample size supports."""
    weights = np.sqrt(masses) / np.sqrt(masses).sum()  # flattened, so that no one point decides
    ess = 1 / (weights @ weights)
    rate = ess / (ess + _PRIOR_POINTS + np.sqrt(points.shape[1]))
    whitened = gaussian.forward(points)[0]
    mean = weights @ whitened
    variance = 1 - rate + rate * (weights @ (whitened - rate * mean) ** 2)
    return gaussian.compose_with(Affine.from_factor(rate * mean, np.diag(np.sqrt(variance))))


def fit_local_gaussians(start: OptimizerState, step: float) -> SearchCoroutine[list[Affine]]:
    """Return Gaussians with the curvature at `start`: centered by a Newton step, and on `start`.

    The first is exact for a Gaussian component of any scale, and the second suits a ridge.

    Args:
        start: The point, and a first guess at the scales.
        step: Of the finite differences, in local standard deviations.
    """
    steps, differences = yield from find_step_sizes(start, step)
    curvature = np.abs(differences.sum(0))
    is_usable = np.isfinite(curvature) & (curvature > 0)
    factor = steps / np.sqrt(np.where(is_usable, curvature, 1.0))
    newton_step = np.where(is_usable, (differences[0] - differences[1]) / 2 / np.sqrt(curvature), 0)
    if is_usable.all() and len(steps) <= _MAX_HESSIAN_DIMENSION:
        model = yield from estimate_quadratic_model(start, steps, differences)
        if model is not None and model.min_eigenvalue > 0:
            factor, newton_step = model.covariance_factor, model.newton_step
    centers = [start.point + factor @ newton_step, start.point][
        : 1 + (newton_step @ newton_step > 1)
    ]
    return [
        gaussian
        for center in centers
        if (gaussian := attempt_fit(Affine.from_factor, center, factor))
    ]
