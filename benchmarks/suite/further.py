"""Targets with exact references, of kinds that the core set lacks. Not held out."""

import numpy as np
from scipy import special

from benchmarks.suite.targets import (
    N_REFERENCE_DRAWS,
    Target,
    build_correlated_gaussian,
    build_mixing_matrices,
    build_uniform_starts,
    index_by_name,
)


def _create_rng():
    return np.random.default_rng(11)


def _build_mixture(centres, scales, weights, start_distribution):
    """A mixture of Gaussians with diagonal covariances."""
    centres, weights = np.array(centres, float), np.array(weights)
    scales = np.broadcast_to(np.array(scales, float).reshape(len(centres), -1), centres.shape)
    constants = np.log(weights) - np.log(scales).sum(1)

    def compute_log_density(x):
        return np.logaddexp.reduce(constants - 0.5 * (((x - centres) / scales) ** 2).sum(1))

    rng = _create_rng()
    labels = rng.choice(len(weights), N_REFERENCE_DRAWS, p=weights)
    reference = centres[labels] + scales[labels] * rng.standard_normal(centres[labels].shape)
    return Target(
        centres.shape[1], compute_log_density, reference, start_distribution=start_distribution
    )


def build_narrow_mode(d=5):
    """Three modes. The narrow one has 30% of the mass, and under 1% of the starts lead to it."""
    centres = [[-4] * d, [4] * d, [6, -6, 6, -6, 6][:d]]
    return _build_mixture(
        centres, [1.0, 1.3, 0.3], [0.4, 0.3, 0.3], build_uniform_starts(-10, 10, d)
    )


def build_three_modes_in_25d():
    return _build_mixture(
        [[10] * 25, [5] * 25, [-5] * 25],
        [1, 1, 1],
        [3 / 6, 2 / 6, 1 / 6],
        build_uniform_starts(-10, 25, 25),
    )


def build_gaussian_in_200d(d=200):
    return build_correlated_gaussian(d)


def build_broad_and_narrow(d=6):
    return _build_mixture(
        [[-6] * d, [3] * d], [2.0, 1.0], [0.2, 0.8], build_uniform_starts(-10, 10, d)
    )


def build_funnel(d=10):
    """Neal's funnel, whose mode is far from its mass."""

    def compute_log_density(x):
        return -(x[0] ** 2) / 18 - (d - 1) * x[0] / 2 - 0.5 * np.exp(-x[0]) * (x[1:] @ x[1:])

    z = _create_rng().standard_normal((N_REFERENCE_DRAWS, d))
    return Target(
        d, compute_log_density, np.column_stack([3 * z[:, 0], z[:, 1:] * np.exp(1.5 * z[:, :1])])
    )


def _build_independent(log_marginal, draws, rotate, start_distribution=None):
    d = draws.shape[1]
    mix, unmix = build_mixing_matrices(d, 7) if rotate else (np.eye(d), np.eye(d))
    return Target(
        d,
        lambda x: log_marginal(unmix @ x).sum(),
        draws @ mix.T,
        start_distribution=start_distribution,
    )


def build_skewed(d=25):
    """Logs of gamma variables, as rates with few events give."""
    return _build_independent(
        lambda z: 2 * z - np.exp(z),
        np.log(_create_rng().gamma(2, size=(N_REFERENCE_DRAWS, d))),
        False,
    )


def build_skewed_and_mixed(d=20):
    return _build_independent(
        lambda z: 3 * z - np.exp(z),
        np.log(_create_rng().gamma(3, size=(N_REFERENCE_DRAWS, d))),
        True,
    )


def build_kinked(d=8):
    """Laplace marginals: a piecewise linear log density."""
    return _build_independent(
        lambda z: -np.abs(z), _create_rng().laplace(size=(N_REFERENCE_DRAWS, d)), True
    )


def _build_noisy(d, amplitude):
    mix, unmix = build_mixing_matrices(d, 8)

    def compute_log_density(x):
        return -0.5 * np.sum((unmix @ (x - 2)) ** 2) + amplitude * np.sin(1e9 * x.sum())

    return Target(
        d, compute_log_density, 2 + _create_rng().standard_normal((N_REFERENCE_DRAWS, d)) @ mix.T
    )


def build_solver_noise():
    return _build_noisy(12, 1e-3)


def build_heavy_noise():
    return _build_noisy(6, 0.5)


def build_wild_scales():
    return _build_mixture([[0, 0, 2.45e6, 1]], [[1e-9, 1e9, 1e-3, 1]], [1.0], None)


def build_ring(d=3):
    """A thin ring in the first two coordinates: a ridge of modes."""

    def compute_log_density(x):
        radius = np.hypot(x[0], x[1])
        return -0.5 * ((radius - 5) / 0.3) ** 2 - np.log(radius) - 0.5 * x[2:] @ x[2:]

    rng = _create_rng()
    radius, angle = (
        5 + 0.3 * rng.standard_normal(N_REFERENCE_DRAWS),
        rng.uniform(0, 2 * np.pi, N_REFERENCE_DRAWS),
    )
    plane = radius[:, None] * np.column_stack([np.cos(angle), np.sin(angle)])
    return Target(
        d,
        compute_log_density,
        np.hstack([plane, rng.standard_normal((N_REFERENCE_DRAWS, d - 2))]),
        start_distribution=build_uniform_starts(-6, 6, d),
    )


def build_cauchy(d=1):
    return _build_independent(
        lambda z: -np.log1p(z**2), _create_rng().standard_cauchy((N_REFERENCE_DRAWS, d)), False
    )


def build_flat_box(d=5):
    """Uniform on a box whose bounds are not declared."""
    reference = _create_rng().uniform(-1, 2, (N_REFERENCE_DRAWS, d))
    return Target(d, lambda x: 0.0 if x.min() > -1 and x.max() < 2 else -np.inf, reference)


def build_rough_two_modes(d=4):
    smooth = _build_mixture(
        [[-4] * d, [4] * d], [1.0, 0.7], [0.4, 0.6], build_uniform_starts(-8, 8, d)
    )
    return Target(
        d,
        lambda x: smooth.log_density(np.round(x, 1)),
        smooth.reference,
        start_distribution=smooth.start_distribution,
    )


def build_centred_schools():
    """The eight schools in their centred form, whose density has no maximum."""
    y = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
    error = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])

    def compute_log_density(x):
        theta, mu, tau = x[:8], x[8], np.exp(x[9])
        squares = np.sum(((y - theta) / error) ** 2) + np.sum(((theta - mu) / tau) ** 2)
        return -0.5 * (squares + mu**2 / 25) - 7 * x[9] - np.log1p(tau**2 / 25)

    rng = _create_rng()
    mu, tau = (
        5 * rng.standard_normal((20 * N_REFERENCE_DRAWS, 1)),
        5 * np.abs(rng.standard_cauchy((20 * N_REFERENCE_DRAWS, 1))),
    )
    variance = error**2 + tau**2
    weights = special.softmax(-0.5 * np.sum((y - mu) ** 2 / variance + np.log(variance), axis=1))
    rows = rng.choice(len(weights), N_REFERENCE_DRAWS, p=weights)
    mu, tau, shrinkage = mu[rows], tau[rows], (tau**2 / variance)[rows]
    theta = (
        mu
        + shrinkage * (y - mu)
        + np.sqrt(shrinkage) * error * rng.standard_normal((N_REFERENCE_DRAWS, 8))
    )
    return Target(10, compute_log_density, np.hstack([theta, mu, np.log(tau)]))


FURTHER_TARGETS = index_by_name(
    build_narrow_mode,
    build_three_modes_in_25d,
    build_gaussian_in_200d,
    build_broad_and_narrow,
    build_funnel,
    build_skewed,
    build_skewed_and_mixed,
    build_kinked,
    build_solver_noise,
    build_heavy_noise,
    build_wild_scales,
    build_ring,
    build_cauchy,
    build_flat_box,
    build_rough_two_modes,
    build_centred_schools,
)
