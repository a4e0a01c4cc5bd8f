"""A classifier of the target's support, trained on proposals inside and outside it."""

import attrs
import numpy as np

from demetropolis.core.arrays import Array, Rng
from demetropolis.density.bijectors import Affine

# All values in this module are empirical. Lengths are in whitened coordinates.
_MIN_LOG_PROBABILITY = np.log(0.02)  # some proposals still cross a boundary, in case it is wrong

# Training data.
_MAX_POINTS = 1200
_MIN_POINTS_PER_CLASS = 12
_MAX_COORDINATE = 20

# The half-spaces: two per dimension and some extra, each initially 3 standard deviations away.
_N_EXTRA_HALF_SPACES, _MAX_HALF_SPACES = 4, 40
_OUTSIDE_POINTS_PER_HALF_SPACE = 4
_INITIAL_SLOPE, _INITIAL_OFFSET = 2, 6
_NORM_EPSILON = 1e-6

# The loss. Excluding a point of the support is the worse error, since a chain would stick there.
_INSIDE_CLASS_WEIGHT = np.float32(3)
_MAX_LOGIT = 25
_SMOOTHED_CERTAINTY = 1.0001  # replaces 1 in 1 - probability, which bounds the gradient
_GROUP_LASSO_PENALTY, _GROUP_LASSO_SMOOTHING = 0.2, 0.1

# Adam (Kingma and Ba 2015). The rates are 1 - beta1 and 1 - beta2.
_N_ADAM_STEPS = 200
_LEARNING_RATE = 0.5
_FIRST_MOMENT_RATE, _SECOND_MOMENT_RATE = 0.1, 0.05
_ADAM_EPSILON = 1e-3


@attrs.frozen(eq=False)
class SupportClassifier:
    """A support classifier: the product of logistic functions, one for each of `k` half-spaces.

    Attributes:
        whitening: The whitening map that is applied first.
        normals: The outward normals, shape `(d, k)`. A longer normal gives a sharper boundary.
        offsets: The half-space `i` is `u @ normals[:, i] < offsets[i]`.
    """

    whitening: Affine
    normals: Array
    offsets: Array

    def __call__(self, x: Array) -> Array:
        """Return the log probability, bounded below, that each row of `x` is in the support."""
        logits = self.whitening.forward(x)[0] @ self.normals - self.offsets
        return np.asarray(np.maximum(-np.logaddexp(0, logits).sum(1), _MIN_LOG_PROBABILITY))


def fit_support_classifier(
    whitening: Affine, points: Array, is_outside: Array, rng: Rng
) -> SupportClassifier | None:
    """Fit by penalized maximum likelihood; return None if either class has too few points.

    Args:
        whitening: The whitening map of the mode.
        points: Evaluated points in chronological order, shape `(n, d)`. The latest are used.
        is_outside: Whether each point is outside the support, shape `(n,)`.
        rng: The generator for the initial half-spaces.
    """
    u, is_outside = whitening.forward(points[-_MAX_POINTS:])[0], is_outside[-_MAX_POINTS:]
    if not _MIN_POINTS_PER_CLASS <= is_outside.sum() <= len(u) - _MIN_POINTS_PER_CLASS:
        return None
    clipped = np.clip(u, -_MAX_COORDINATE, _MAX_COORDINATE)
    design = np.column_stack([clipped, -np.ones(len(u))]).astype(np.float32)
    coefficients = _initialize_coefficients(design, is_outside, rng)
    first_moment, second_moment = np.zeros((2, *coefficients.shape), np.float32)
    for step in range(1, _N_ADAM_STEPS + 1):
        gradient = _compute_loss_gradient(coefficients, design, is_outside)
        first_moment += _FIRST_MOMENT_RATE * (gradient - first_moment)
        second_moment += max(_SECOND_MOMENT_RATE, 1 / step) * (gradient * gradient - second_moment)
        coefficients -= _LEARNING_RATE * first_moment / (np.sqrt(second_moment) + _ADAM_EPSILON)
    return SupportClassifier(
        whitening, coefficients[:-1].astype(float), coefficients[-1].astype(float)
    )


def _initialize_coefficients(design: Array, is_outside: Array, rng: Rng) -> Array:
    """Return `(d + 1, k)` coefficients: normals towards random outside points, then the offsets."""
    d = design.shape[1] - 1
    n_half_spaces = min(
        2 * d + _N_EXTRA_HALF_SPACES,
        int(is_outside.sum()) // _OUTSIDE_POINTS_PER_HALF_SPACE,
        _MAX_HALF_SPACES,
    )
    directions = design[rng.choice(np.flatnonzero(is_outside), n_half_spaces, replace=False), :-1].T
    normals = _INITIAL_SLOPE * directions / (np.linalg.norm(directions, axis=0) + _NORM_EPSILON)
    return np.vstack([normals, np.full(n_half_spaces, _INITIAL_OFFSET, np.float32)])


def _compute_loss_gradient(coefficients: Array, design: Array, is_outside: Array) -> Array:
    """Return the gradient of the weighted cross-entropy plus a group lasso on the normals."""
    odds = np.exp(np.clip(design @ coefficients, -_MAX_LOGIT, _MAX_LOGIT))
    inside_probability = np.exp(-np.log1p(odds).sum(1))
    # The derivative of each point's loss with respect to -log(inside_probability).
    derivative = np.where(
        is_outside,
        -inside_probability / (_SMOOTHED_CERTAINTY - inside_probability),
        _INSIDE_CLASS_WEIGHT,
    )
    gradient: Array = design.T @ (derivative[:, None] * odds / (1 + odds))
    normals = coefficients[:-1]
    smoothed_norms = np.linalg.norm(normals, axis=0) + _GROUP_LASSO_SMOOTHING
    gradient[:-1] += _GROUP_LASSO_PENALTY * normals / smoothed_norms
    return gradient
