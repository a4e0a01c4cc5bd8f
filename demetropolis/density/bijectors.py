"""Affine and marginal power bijectors, which bring a sample closer to a standard normal."""

from typing import Protocol

import attrs
import numpy as np

from demetropolis.core.arrays import Array
from demetropolis.density.weighted_sample import TINY, WeightedSample

# Numerical guards for `fit_affine`, in the coordinates that the shrinkage target whitens.
_MIN_VARIANCE = 1e-6  # chains that hardly moved are no evidence of a narrower posterior
_MIN_SHRINKAGE = 1e-9
_MIN_EIGENVALUE = 1e-12

# Empirical settings of `fit_rotation`.
_N_ICA_ITERATIONS = 25
_ICA_DAMPING = 1e-3  # keeps an axis in position when no direction is skewed

# Empirical settings of `fit_power_transform`. Penalties are in nats of log likelihood.
_POWER_GRID = np.array([0.3, 0.45, 0.6, 0.72, 0.85, 1.0, 1.17, 1.36, 1.6, 1.9, 2.3, 2.8])
_TRANSFORM_PENALTY = 3.0  # for any powers other than 1
_LOG_POWER_PENALTY = 2.0  # times the sum of the squared log powers


class Bijector(Protocol):
    """A differentiable, invertible map."""

    def forward(self, x: Array) -> tuple[Array, Array | float]:
        """Return the images of `x`, shape `(n, d)`, and the log Jacobian determinant at each."""

    def inverse(self, u: Array) -> Array:
        """Return the preimages of `u`, shape `(n, d)`."""


def transform_sample(bijector: Bijector, sample: WeightedSample) -> WeightedSample:
    """Return the image of `sample` under `bijector`."""
    return sample.replace_points(bijector.forward(sample.points)[0])


@attrs.frozen(eq=False)
class Affine:
    """The whitening map from `x = centre + root @ u` to `u`.

    Attributes:
        centre: The mean, shape `(d,)`.
        covariance_factor: Any square root of the covariance, shape `(d, d)`.
        inverse_factor: Its inverse.
        log_jacobian: The log determinant of `inverse_factor`.
    """

    centre: Array
    covariance_factor: Array
    inverse_factor: Array
    log_jacobian: float

    @classmethod
    def from_factor(cls, centre: Array, root: Array) -> "Affine":
        """Build the map from the mean `centre` and any square root of the covariance."""
        # Scaling the rows first keeps the inverse accurate when parameters differ in units.
        sd = np.linalg.norm(root, axis=1)
        correlation_factor = root / sd[:, None]
        log_determinant = np.linalg.slogdet(correlation_factor)[1] + np.log(sd).sum()
        return cls(centre, root, np.linalg.inv(correlation_factor) / sd, -float(log_determinant))

    def forward(self, x: Array) -> tuple[Array, float]:
        return (x - self.centre) @ self.inverse_factor.T, self.log_jacobian

    def inverse(self, u: Array) -> Array:
        return np.asarray(self.centre + u @ self.covariance_factor.T)

    def compose_with(self, second: "Affine") -> "Affine":
        """Return the single map that applies this one and then `second`."""
        return Affine(
            self.inverse(second.centre),
            self.covariance_factor @ second.covariance_factor,
            second.inverse_factor @ self.inverse_factor,
            self.log_jacobian + second.log_jacobian,
        )

    def multiply_scale(self, factor: float) -> "Affine":
        """Return the map for `factor` times the standard deviations."""
        log_jacobian = self.log_jacobian - len(self.centre) * float(np.log(factor))
        return Affine(
            self.centre, self.covariance_factor * factor, self.inverse_factor / factor, log_jacobian
        )


def fit_standardization(sample: WeightedSample) -> Affine:
    """Return the map that gives each coordinate of `sample` mean 0 and variance 1."""
    mean, sd = sample.compute_mean_and_sd()
    return Affine.from_factor(mean, np.diag(sd))


def fit_affine(sample: WeightedSample, shrinkage_target: Affine | None = None) -> Affine:
    """Return the whitening map of `sample`, with its correlations shrunk towards a target.

    The shrinkage intensity is the fraction of the departure from the target that sampling noise
    explains (Ledoit and Wolf 2004), so a short chain does not spoil a good target in many
    dimensions.

    Args:
        sample: The draws.
        shrinkage_target: An earlier estimate of the whitening map; None for no correlations.
    """
    shrinkage_target = shrinkage_target or fit_standardization(sample)
    sample = transform_sample(shrinkage_target, sample)
    mean, covariance = sample.compute_mean_and_covariance()
    d = len(mean)
    sd = np.sqrt(np.maximum(covariance.diagonal(), _MIN_VARIANCE))
    off_diagonal = covariance / np.outer(sd, sd) * (1 - np.eye(d))
    squared_norm = np.sum(off_diagonal**2)
    squares = ((sample.points - mean) / sd) ** 2
    fourth_moments = sample.weights @ (squares.sum(1) ** 2 - (squares**2).sum(1))
    sampling_variance = max(fourth_moments - squared_norm, 0) / sample.ess
    shrinkage = np.clip(sampling_variance / (squared_norm + TINY), _MIN_SHRINKAGE, 1)
    # The symmetric square root keeps each axis as close as possible to the target's.
    eigenvalues, eigenvectors = np.linalg.eigh(np.eye(d) + (1 - shrinkage) * off_diagonal)
    factor = (eigenvectors * np.sqrt(np.maximum(eigenvalues, _MIN_EIGENVALUE))) @ eigenvectors.T
    return shrinkage_target.compose_with(Affine.from_factor(mean, sd[:, None] * factor))


def fit_rotation(sample: WeightedSample) -> Affine:
    """Return the rotation that aligns the skewness of a whitened `sample` with the axes.

    This is independent component analysis by fixed-point iteration (Hyvärinen 1999).
    """
    u, axes = sample.points, np.eye(sample.points.shape[1])
    for _ in range(_N_ICA_ITERATIONS):
        gradient = (u.T * sample.weights) @ (u @ axes) ** 2
        # Weighting by skewness lets the skewed axes determine the orthogonalization.
        skewness = np.sum(gradient * axes, axis=0)
        left, _, right = np.linalg.svd(gradient * skewness + _ICA_DAMPING * axes)
        axes = left @ right
    return Affine(np.zeros(len(axes)), axes, axes.T, 0.0)


@attrs.frozen(eq=False)
class MarginalPowerTransform:
    """A marginal power transform, with a separate power on each side of the mean.

    A standardized coordinate `z` maps to `sign(z) * ((1 + |z|)**power - 1) / power`, which is
    standardized again. With powers that sum to 2 this is the transform of Yeo and Johnson (2000).
    Every attribute has shape `(d,)`.

    Attributes:
        centre: The mean before the transform.
        scale: The standard deviation before the transform.
        left_power: The power for `z < 0`.
        right_power: The power for `z >= 0`.
        transformed_centre: The mean after the transform.
        transformed_scale: The standard deviation after the transform.
    """

    centre: Array
    scale: Array
    left_power: Array
    right_power: Array
    transformed_centre: Array
    transformed_scale: Array

    def forward(self, x: Array) -> tuple[Array, Array]:
        z = (x - self.centre) / self.scale
        power, log_base = np.where(z < 0, self.left_power, self.right_power), np.log1p(np.abs(z))
        transformed = np.copysign(np.expm1(power * log_base) / power, z)
        log_jacobian = (
            np.vecdot(power - 1, log_base) - np.log(self.scale * self.transformed_scale).sum()
        )
        return (transformed - self.transformed_centre) / self.transformed_scale, log_jacobian

    def inverse(self, u: Array) -> Array:
        transformed = self.transformed_centre + u * self.transformed_scale
        power = np.where(transformed < 0, self.left_power, self.right_power)
        z = np.copysign(np.expm1(np.log1p(power * np.abs(transformed)) / power), transformed)
        return np.asarray(self.centre + z * self.scale)


def fit_power_transform(sample: WeightedSample) -> MarginalPowerTransform | None:
    """Select each marginal's two powers from a grid, by penalized normal likelihood.

    Returns None if every selected power is 1.
    """
    centre, scale = sample.compute_mean_and_sd()
    z = (sample.points - centre) / scale
    d, n_powers = z.shape[1], len(_POWER_GRID)
    log_base, powers = np.log1p(np.abs(z)), _POWER_GRID[:, None]
    # Each side contributes separately to the moments. Axes: (side, power, coordinate).
    side_weights = np.stack([z < 0, z >= 0]) * sample.weights[:, None]
    first_moments, second_moments = np.empty((2, 2, n_powers, d))
    for index, power in enumerate(_POWER_GRID):
        magnitude = np.expm1(power * log_base) / power
        first_moments[:, index] = np.einsum("snd,nd->sd", side_weights, magnitude)
        second_moments[:, index] = np.einsum("snd,nd->sd", side_weights, magnitude * magnitude)
    log_jacobian = (powers - 1) * np.einsum("snd,nd->sd", side_weights, log_base)[:, None]
    # Axes from here: (left power, right power, coordinate).
    mean = first_moments[1][None] - first_moments[0][:, None]
    variance = second_moments[1][None] + second_moments[0][:, None] - mean**2
    score = sample.ess * (log_jacobian[1][None] + log_jacobian[0][:, None] - np.log(variance) / 2)
    nonlinearity = np.log(powers[:, None]) ** 2 + np.log(powers[None]) ** 2
    score -= _TRANSFORM_PENALTY * (nonlinearity > 0) + _LOG_POWER_PENALTY * nonlinearity
    left, right = np.divmod(score.reshape(-1, d).argmax(0), n_powers)
    if not nonlinearity[left, right].any():
        return None
    best = left, right, np.arange(d)
    return MarginalPowerTransform(
        centre, scale, _POWER_GRID[left], _POWER_GRID[right], mean[best], np.sqrt(variance[best])
    )
