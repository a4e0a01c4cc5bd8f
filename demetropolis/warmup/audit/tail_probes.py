"""Measures the mass beyond the end of a marginal, by continuing along its ridge."""

import attrs
import numpy as np

from demetropolis.core.arrays import Array, Rng
from demetropolis.density.bijectors import Affine, fit_affine
from demetropolis.density.safe_fit import attempt_fit
from demetropolis.density.student_mixture import Component, Shape
from demetropolis.density.weighted_sample import WeightedSample
from demetropolis.optimize.local_search import SearchCoroutine
from demetropolis.warmup.audit.reference import Reference
from demetropolis.warmup.audit.regions import MissingMass, compute_masses
from demetropolis.warmup.window import EvaluatedPoints

# All values are empirical. The comments give those of a normal marginal.
_TAIL_QUANTILES = 0.8, 0.97, 0.998
_MIN_SPACING_RATIO = 0.5  # of the outer to the inner interval between those quantiles: 0.96
_MIN_TAIL_DROP = 1.0  # of the mean log density of the outer 3%, below that of all draws: 2.1
_N_STANDARD_ERRORS = 2
_MIN_TAIL_POINTS = 30
_N_POINTS, _MAX_STEPS = 24, 8
_FIRST_STEP, _STEP_GROWTH = 0.4, 1.3  # relative to the range of the tail's draws
_RESIDUAL_INFLATION = 1.1
_DEGREES_OF_FREEDOM = 15.0
_CONTINUATION_FRACTION = 0.2  # of the threshold: a step that finds less mass is the last


@attrs.frozen(eq=False)
class Tail:
    """One end of one marginal.

    Attributes:
        points: The distinct draws of the outer fifth, shape `(n, d)`.
        column: The index of the parameter.
        sign: 1 for the upper end, and -1 for the lower.
        suspicion: Positive if it ends more abruptly, or at a higher density, than is usual.
    """

    points: Array
    column: int
    sign: int
    suspicion: float


def find_suspicious_tails(draws: EvaluatedPoints) -> list[Tail]:
    """Return the tails of `draws`, from one mode, that end where the density is still high."""
    tails = []
    drops = draws.log_density.mean() - draws.log_density
    for sign in (1, -1):
        values = sign * draws.points
        inner, middle, outer = np.quantile(values, _TAIL_QUANTILES, axis=0)
        is_outer = values >= middle
        standard_error = drops.std() / np.sqrt(is_outer.sum(0))
        drop = drops @ is_outer / is_outer.sum(0) + _N_STANDARD_ERRORS * standard_error
        spacing_ratio = (outer - middle) / np.where(middle > inner, middle - inner, np.inf)
        suspicion = np.maximum(1 - spacing_ratio / _MIN_SPACING_RATIO, 1 - drop / _MIN_TAIL_DROP)
        for column in np.flatnonzero(suspicion > 0):
            points = np.unique(draws.points[values[:, column] >= inner[column]], axis=0)
            if len(points) >= _MIN_TAIL_POINTS:
                tails.append(Tail(points, int(column), sign, float(suspicion[column])))
    return tails


def measure_tail(
    tail: Tail, description: str, reference: Reference, threshold: float, rng: Rng
) -> SearchCoroutine[MissingMass]:
    """Estimate the mass beyond the last draw of `tail`, in slabs of growing thickness.

    Each slab is importance sampled from a quadratic extrapolation of the points before it.

    Args:
        tail: Where to begin.
        description: For the result.
        reference: The draws.
        threshold: The mass that counts as missing.
        rng: The generator for the points.
    """
    known, d = tail.points, tail.points.shape[1]
    edge = float(np.max(tail.sign * known[:, tail.column]))
    thickness = _FIRST_STEP * float(np.ptp(known[:, tail.column]))
    points, log_density, masses = np.empty((0, d)), np.empty(0), np.empty(0)
    for _ in range(_MAX_STEPS):
        if (slab := attempt_fit(_extrapolate_tail, known, tail, edge, thickness, rng)) is None:
            break
        new_points, log_proposal = slab
        values = yield new_points
        new_masses = compute_masses(values, log_proposal, reference)
        points, log_density = np.vstack([points, new_points]), np.append(log_density, values)
        masses = np.append(masses, new_masses)
        if new_masses.sum() < _CONTINUATION_FRACTION * threshold:
            break
        resampled = new_points[
            rng.choice(_N_POINTS, len(known) // 2, p=new_masses / new_masses.sum())
        ]
        known = np.vstack([known[rng.permutation(len(known))[len(resampled) :]], resampled])
        edge, thickness = edge + thickness, _STEP_GROWTH * thickness
    if len(masses):  # a single outlier is not evidence
        masses = np.minimum(masses, np.sort(masses)[-2])
    return MissingMass(EvaluatedPoints(points, log_density), masses, description)


def _extrapolate_tail(
    known: Array, tail: Tail, edge: float, thickness: float, rng: Rng
) -> tuple[Array, Array]:
    """Return points in the slab beyond `edge`, and the log density of their proposal."""
    positions = edge + thickness * rng.random(_N_POINTS)
    points = np.empty((_N_POINTS, known.shape[1]))
    points[:, tail.column] = tail.sign * positions
    log_proposal = np.full(_N_POINTS, -np.log(thickness))
    if known.shape[1] > 1:
        others = np.arange(known.shape[1]) != tail.column
        design = np.vander((tail.sign * known[:, tail.column] - edge) / thickness, 3)
        coefficients = np.linalg.lstsq(design, known[:, others])[0]
        residuals, n = known[:, others] - design @ coefficients, len(known)
        gaussian: Affine = fit_affine(WeightedSample(residuals, np.full(n, 1 / n), n))
        gaussian = gaussian.multiply_scale(_RESIDUAL_INFLATION)
        density = Shape((Component((gaussian,), _DEGREES_OF_FREEDOM, gaussian),), np.ones(1))
        noise = density.draw(rng, _N_POINTS)
        points[:, others] = np.vander((positions - edge) / thickness, 3) @ coefficients + noise
        log_proposal += density.log_density(noise)
    return points, log_proposal
