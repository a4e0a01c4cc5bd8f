"""Held-out targets: no setting of the default sampler was tuned on them.

Those with data get their reference from a fine grid or from conjugacy, not from any sampler.
"""

import numpy as np
from scipy import special

from benchmarks.suite.targets import (
    N_REFERENCE_DRAWS,
    Target,
    build_mixing_matrices,
    build_uniform_starts,
    index_by_name,
)


def _build_from_grid(compute_log_densities, ranges, n_grid_points=110):
    """A 3-D target from a function of `(..., 3)` arrays; `ranges` must contain all its mass."""
    rng = np.random.default_rng(21)
    axes = [np.linspace(low, high, n_grid_points) for low, high in ranges]
    grid = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1)
    weights = special.softmax(np.array([compute_log_densities(plane) for plane in grid]))
    assert weights[1:-1, 1:-1, 1:-1].sum() > 0.998, f"ranges {ranges} exclude too much mass"
    cells = grid.reshape(-1, 3)[rng.choice(weights.size, N_REFERENCE_DRAWS, p=weights.ravel())]
    widths = np.array([axis[1] - axis[0] for axis in axes])
    reference = cells + widths * rng.uniform(-0.5, 0.5, (N_REFERENCE_DRAWS, 3))
    return Target(
        3, lambda x: float(np.nan_to_num(compute_log_densities(x), nan=-np.inf)), reference
    )


def build_enzyme_kinetics():
    """Michaelis-Menten rates at doses too low to saturate, so that only a ratio is well known."""
    dose = np.linspace(0.1, 1.5, 12)
    rate = 3 * dose / (2 + dose) + 0.1 * np.random.default_rng(1).standard_normal(12)

    def compute_log_densities(x):
        max_rate, half_saturation, sd = np.moveaxis(np.exp(x), -1, 0)[..., None]
        squares = np.sum(((rate - max_rate * dose / (half_saturation + dose)) / sd) ** 2, axis=-1)
        return -0.5 * squares - 12 * x[..., 2] - np.sum(x**2, axis=-1) / 4.5

    return _build_from_grid(compute_log_densities, [(-0.3, 4.8), (-1.5, 5), (-3.6, -0.8)], 150)


def build_change_point():
    """Counts whose rate changes at an unknown time: the likelihood is piecewise constant in it."""
    counts = np.random.default_rng(2).poisson(np.where(np.arange(60) < 25, 3.0, 1.3))
    totals = np.append(0, np.cumsum(counts))

    def compute_log_densities(x):
        day = np.clip(np.floor(30 + 15 * x[..., 2]), 0, 60).astype(int)
        before = totals[day] * x[..., 0] - day * np.exp(x[..., 0])
        after = (totals[-1] - totals[day]) * x[..., 1] - (60 - day) * np.exp(x[..., 1])
        return before + after - np.sum(x**2, axis=-1) / 2

    return _build_from_grid(
        compute_log_densities, [(0.2, 2), (-1.2, 1.2), (-2 + 1 / 60, 2 - 1 / 60)], 120
    )


def build_regression_with_few_data(d=15):
    """Conjugate, with hardly more data than coefficients, so their scale depends on the noise's."""
    rng = np.random.default_rng(3)
    design = rng.standard_normal((20, d - 1)) + rng.standard_normal((20, 1))
    y = design @ rng.standard_normal(d - 1) + rng.standard_normal(20)
    precision = design.T @ design + 0.1 * np.eye(d - 1)
    mean = np.linalg.solve(precision, design.T @ y)

    def compute_log_density(x):
        beta = x[:-1]
        squares = np.sum((y - design @ beta) ** 2) + 0.1 * beta @ beta + 2
        return -(20 + d - 1 + 2) * x[-1] - 0.5 * squares * np.exp(-2 * x[-1])

    variance = (2 + y @ y - mean @ precision @ mean) / rng.chisquare(22, (N_REFERENCE_DRAWS, 1))
    noise = rng.multivariate_normal(np.zeros(d - 1), np.linalg.inv(precision), N_REFERENCE_DRAWS)
    reference = np.hstack([mean + np.sqrt(variance) * noise, np.log(variance) / 2])
    return Target(d, compute_log_density, reference)


def build_compositions(d=11):
    """Log ratios of Dirichlet fractions, some of them close to 0."""
    counts = np.geomspace(0.7, 60, d + 1)
    logs = np.log(np.random.default_rng(4).gamma(counts, size=(N_REFERENCE_DRAWS, d + 1)))

    def compute_log_density(x):
        return counts[:-1] @ x - counts.sum() * np.logaddexp.reduce(np.append(x, 0))

    return Target(d, compute_log_density, logs[:, :-1] - logs[:, -1:])


def build_ordered_thresholds(d=6):
    """Normal variables under an undeclared ordering constraint."""
    reference = np.sort(np.random.default_rng(5).standard_normal((N_REFERENCE_DRAWS, d)), axis=1)

    def compute_log_density(x):
        return -0.5 * x @ x if np.all(np.diff(x) > 0) else -np.inf

    return Target(
        d,
        compute_log_density,
        reference,
        start_distribution=lambda rng, n: np.sort(rng.normal(0, 2, (n, d))),
    )


def build_heavy_modes_one_narrow(d=4):
    """Three Student-t modes. The narrow one has 30% of the mass, and few starts lead to it."""
    rng, degrees_of_freedom = np.random.default_rng(6), 30
    centres = np.array([[-5, -3, 0, 2], [4, 5, -2, -4], [7, -7, 7, 7]], float)
    scales, weights = np.array([1.2, 1.0, 0.3]), np.array([0.35, 0.35, 0.3])
    mix = np.linalg.qr(build_mixing_matrices(d, 9)[0])[0] * np.linspace(0.6, 1.4, d)
    unmix = np.linalg.inv(mix)

    def compute_log_density(x):
        squares = np.sum(((x - centres) @ unmix.T) ** 2, axis=1) / scales**2
        terms = np.log(weights / scales**d) - (degrees_of_freedom + d) / 2 * np.log1p(
            squares / degrees_of_freedom
        )
        return np.logaddexp.reduce(terms)

    labels = rng.choice(3, N_REFERENCE_DRAWS, p=weights)
    radial_scale = scales[labels] * np.sqrt(
        degrees_of_freedom / rng.chisquare(degrees_of_freedom, N_REFERENCE_DRAWS)
    )
    reference = (
        centres[labels]
        + radial_scale[:, None] * rng.standard_normal((N_REFERENCE_DRAWS, d)) @ mix.T
    )
    return Target(
        d, compute_log_density, reference, start_distribution=build_uniform_starts(-10, 10, d)
    )


HELD_OUT_TARGETS = index_by_name(
    build_enzyme_kinetics,
    build_change_point,
    build_regression_with_few_data,
    build_compositions,
    build_ordered_thresholds,
    build_heavy_modes_one_narrow,
)
