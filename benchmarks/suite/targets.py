"""The core targets: eight posteriordb posteriors and seven synthetic densities.

Every target is defined on all of R^d (Jacobians included), so that every sampler sees the same
function. Log densities are compiled with numba, so that the sampler dominates the run time.
"""

import json
import os
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numba import njit
from scipy.special import expit

# A checkout of stan-dev/posteriordb.
POSTERIORDB = Path(os.environ.get("POSTERIORDB", "posteriordb"))
N_REFERENCE_DRAWS = 40_000


@dataclass(frozen=True)
class Target:
    """A density with reference draws.

    Attributes:
        dimension: The number of parameters, `d`.
        log_density: Maps a point, shape `(d,)`, to a float.
        reference: The quantities at draws from the target, shape `(n, n_quantities)`.
        compute_quantities: Maps points, shape `(n, d)`, to shape `(n, n_quantities)`.
        start_distribution: Maps `(rng, n)` to points, shape `(n, d)`; None is standard normal.
    """

    dimension: int
    log_density: Callable
    reference: np.ndarray
    compute_quantities: Callable = lambda x: x
    start_distribution: Callable | None = None

    def draw_starts(self, rng, n):
        """Return `n` starting points with a finite log density."""
        draw_candidates = self.start_distribution or (
            lambda rng, n: rng.standard_normal((n, self.dimension))
        )
        points = []
        while len(points) < n:
            points += [x for x in draw_candidates(rng, n) if np.isfinite(self.log_density(x))]
        return np.array(points[:n])


def index_by_name(*builders):
    """Return a dict from each target's name to its function `build_<name>`."""
    return {build.__name__.removeprefix("build_"): build for build in builders}


def _read_zipped_json(path):
    with zipfile.ZipFile(POSTERIORDB / "posterior_database" / path) as archive:
        return json.loads(archive.read(next(n for n in archive.namelist() if n[:2] != "__")))


def load_posterior(name):
    """Return the data set and the reference draws of the posteriordb posterior `name`."""
    data = _read_zipped_json(f"data/data/{name.split('-')[0]}.json.zip")
    chains = _read_zipped_json(f"reference_posteriors/draws/draws/{name}.json.zip")
    draws = np.concatenate([np.array(list(chain.values())).T for chain in chains])
    return {key: np.array(value, dtype=float) for key, value in data.items()}, draws


def build_regression(design, y, log_prior, reference):
    """Normal linear regression in (coefficients, log sigma)."""
    q, r = np.linalg.qr(design)
    qy = q.T @ y
    min_squares, n = float(np.sum((y - q @ qy) ** 2)), len(y)

    @njit(error_model="numpy")
    def compute_log_density(x):
        sigma = np.exp(x[-1])
        squares = min_squares + np.sum((qy - r @ x[:-1].copy()) ** 2)
        return -(n - 1) * x[-1] - 0.5 * squares / sigma**2 + log_prior(x[:-1], sigma)

    def compute_quantities(x):
        return np.column_stack([x[:, :-1], np.exp(x[:, -1])])

    return Target(design.shape[1] + 1, compute_log_density, reference, compute_quantities)


def build_kidiq():
    data, reference = load_posterior("kidiq-kidscore_interaction")
    school, iq = data["mom_hs"], data["mom_iq"]
    design = np.column_stack([np.ones_like(iq), school, iq, school * iq])
    compute_log_prior = njit(lambda beta, sigma: -np.log1p((sigma / 2.5) ** 2))
    return build_regression(design, data["kid_score"], compute_log_prior, reference)


def build_ar5():
    data, reference = load_posterior("arK-arK")
    y = data["y"]
    design = np.column_stack([np.ones(len(y) - 5)] + [y[5 - k : -k] for k in range(1, 6)])
    compute_log_prior = njit(
        lambda beta, sigma: -np.sum(beta**2) / 200 - np.log1p((sigma / 2.5) ** 2)
    )
    return build_regression(design, y[5:], compute_log_prior, reference)


def build_diamonds():
    data, reference = load_posterior("diamonds-diamonds")
    columns = data["X"][:, 1:]
    design = np.column_stack([columns - columns.mean(0), np.ones(len(columns))])

    @njit
    def compute_log_prior(beta, sigma):
        student_terms = np.log1p((beta[-1] - 8) ** 2 / 300) + np.log1p(sigma**2 / 300)
        return -0.5 * np.sum(beta[:-1] ** 2) - 2 * student_terms

    return build_regression(design, data["Y"], compute_log_prior, reference)


def build_eight_schools():
    data, reference = load_posterior("eight_schools-eight_schools_noncentered")
    y, error = data["y"], data["sigma"]

    @njit(error_model="numpy")
    def compute_log_density(x):
        z, mu, tau = x[:8], x[8], np.exp(x[9])
        fit = np.sum(((y - mu - tau * z) / error) ** 2)
        return -0.5 * (np.sum(z**2) + fit + mu**2 / 25) - np.log1p(tau**2 / 25) + x[9]

    def compute_quantities(x):
        mu, tau = x[:, 8:9], np.exp(x[:, 9:])
        return np.hstack([mu + tau * x[:, :8], mu, tau])

    return Target(10, compute_log_density, reference, compute_quantities)


def build_garch():
    data, reference = load_posterior("garch-garch11")
    y, initial_sd = data["y"], float(data["sigma1"])

    @njit(error_model="numpy")
    def compute_log_density(x):
        mu, base = x[0], np.exp(x[1])
        shock, persistence = 1 / (1 + np.exp(-x[2])), 1 / (1 + np.exp(-x[3]))
        total = x[1] + np.log(shock * (1 - shock) ** 2 * persistence * (1 - persistence))
        variance = initial_sd**2
        for value in y:
            total -= 0.5 * (np.log(variance) + (value - mu) ** 2 / variance)
            variance = base + shock * (value - mu) ** 2 + (1 - shock) * persistence * variance
        return total

    def compute_quantities(x):
        shock = expit(x[:, 2])
        return np.column_stack([x[:, 0], np.exp(x[:, 1]), shock, (1 - shock) * expit(x[:, 3])])

    return Target(4, compute_log_density, reference, compute_quantities)


def build_lynx_hare():
    """Lotka-Volterra, by Runge-Kutta on the log populations. Starts near the prior's centre."""
    data, reference = load_posterior("hudson_lynx_hare-lotka_volterra")
    observed = np.log(np.vstack([data["y_init"], data["y"]]))
    prior_mean, prior_sd = np.array([1, 0.05, 1, 0.05]), np.array([0.5, 0.05, 0.5, 0.05])

    @njit(error_model="numpy")
    def compute_log_density(x):
        a, b, c, d = np.exp(x[:4])
        u, v, h = x[4], x[5], 0.2
        squares_u = squares_v = 0.0
        for year in range(len(observed)):
            squares_u += (observed[year, 0] - u) ** 2
            squares_v += (observed[year, 1] - v) ** 2
            for _ in range(5):
                u1, v1 = a - b * np.exp(v), d * np.exp(u) - c
                u2, v2 = a - b * np.exp(v + h / 2 * v1), d * np.exp(u + h / 2 * u1) - c
                u3, v3 = a - b * np.exp(v + h / 2 * v2), d * np.exp(u + h / 2 * u2) - c
                u4, v4 = a - b * np.exp(v + h * v3), d * np.exp(u + h * u3) - c
                u += h / 6 * (u1 + 2 * u2 + 2 * u3 + u4)
                v += h / 6 * (v1 + 2 * v2 + 2 * v3 + v4)
        total = -0.5 * (squares_u * np.exp(-2 * x[6]) + squares_v * np.exp(-2 * x[7]))
        total -= len(observed) * (x[6] + x[7])
        total += np.sum(x[:4] - 0.5 * ((np.exp(x[:4]) - prior_mean) / prior_sd) ** 2)
        total -= 0.5 * (np.sum((x[4:6] - np.log(10)) ** 2) + np.sum((x[6:] + 1) ** 2))
        return total if np.isfinite(total) else -np.inf

    def draw_initial_points(rng, n):
        centre = np.log([1, 0.05, 1, 0.05, 10, 10, 0.37, 0.37])
        return centre + rng.standard_normal((n, 8)) * [0.5, 0.7, 0.5, 0.7, 1, 1, 1, 1]

    return Target(8, compute_log_density, reference, np.exp, draw_initial_points)


def build_ordered_mixture():
    data, reference = load_posterior("low_dim_gauss_mix-low_dim_gauss_mix")
    y = data["y"]

    @njit(error_model="numpy")
    def compute_log_density(x):
        low, high, s1, s2 = x[0], x[0] + np.exp(x[1]), np.exp(x[2]), np.exp(x[3])
        log_p, log_q = -np.log1p(np.exp(-x[4])), -np.log1p(np.exp(x[4]))
        total = x[1] + x[2] + x[3] + 5 * (log_p + log_q) - (low**2 + high**2 + s1**2 + s2**2) / 8
        for value in y:
            a = log_p - x[2] - 0.5 * ((value - low) / s1) ** 2
            b = log_q - x[3] - 0.5 * ((value - high) / s2) ** 2
            total += max(a, b) + (np.log1p(np.exp(-abs(a - b))) if abs(a - b) < 12 else 0.0)
        return total if np.isfinite(total) else -np.inf

    def compute_quantities(x):
        return np.column_stack(
            [x[:, 0], x[:, 0] + np.exp(x[:, 1]), np.exp(x[:, 2:4]), expit(x[:, 4])]
        )

    return Target(5, compute_log_density, reference, compute_quantities)


def build_poisson_gp():
    data, reference = load_posterior("gp_pois_regr-gp_pois_regr")
    counts, squared_distances = data["k"], (data["x"][:, None] - data["x"]) ** 2

    @njit(error_model="numpy")
    def compute_latent_values(x):
        cov = np.exp(2 * x[1] - 0.5 * squared_distances * np.exp(-2 * x[0])) + 1e-10 * np.eye(11)
        for j in range(11):  # Cholesky in place; NaN where cov is singular
            for i in range(j, 11):
                remainder = cov[i, j]
                for k in range(j):
                    remainder -= cov[i, k] * cov[j, k]
                cov[i, j] = np.sqrt(remainder) if i == j else remainder / cov[j, j]
        return np.tril(cov) @ x[2:].copy()

    @njit(error_model="numpy")
    def compute_log_density(x):
        f = compute_latent_values(x)
        total = 25 * x[0] - 4 * np.exp(x[0]) + x[1] - np.exp(2 * x[1]) / 8
        total += np.sum(counts * f - np.exp(f)) - 0.5 * np.sum(x[2:] ** 2)
        return total if np.isfinite(total) else -np.inf

    def compute_quantities(x):
        return np.hstack([np.exp(x[:, :2]), np.array([compute_latent_values(row) for row in x])])

    return Target(13, compute_log_density, reference, compute_quantities)


def _draw_normals(d):
    return np.random.default_rng(0).standard_normal((N_REFERENCE_DRAWS, d))


def build_uniform_starts(low, high, d):
    """Return a start distribution that is uniform on `[low, high]` in `d` dimensions."""
    return lambda rng, n: rng.uniform(low, high, (n, d))


def build_correlated_gaussian(d=50):
    """Variance j in dimension j, all correlations 0.5."""
    scale = np.sqrt(np.arange(1.0, d + 1))
    factor = np.linalg.cholesky((0.5 + 0.5 * np.eye(d)) * np.outer(scale, scale))
    whiten = np.ascontiguousarray(np.linalg.inv(factor))
    compute_log_density = njit(lambda x: -0.5 * np.sum((whiten @ x.copy()) ** 2))
    return Target(
        d,
        compute_log_density,
        _draw_normals(d) @ factor.T,
        start_distribution=build_uniform_starts(-5, 15, d),
    )


def build_student_t3(d=10):
    scale = np.sqrt(np.arange(1.0, d + 1))
    factor = np.linalg.cholesky((0.5 + 0.5 * np.eye(d)) * np.outer(scale, scale))
    whiten = np.ascontiguousarray(np.linalg.inv(factor))
    compute_log_density = njit(
        lambda x: -(d + 3) / 2 * np.log1p(np.sum((whiten @ x.copy()) ** 2) / 3)
    )
    radial_scale = np.sqrt(3 / np.random.default_rng(1).chisquare(3, (N_REFERENCE_DRAWS, 1)))
    return Target(
        d,
        compute_log_density,
        _draw_normals(d) @ factor.T * radial_scale,
        start_distribution=build_uniform_starts(-5, 15, d),
    )


def build_banana(d=8, twist=0.1):
    @njit
    def compute_log_density(x):
        residual = x[1] + twist * (x[0] ** 2 - 100)
        return -0.5 * (x[0] ** 2 / 100 + residual**2 + np.sum(x[2:] ** 2))

    reference = _draw_normals(d)
    reference[:, 0] *= 10
    reference[:, 1] -= twist * (reference[:, 0] ** 2 - 100)
    return Target(d, compute_log_density, reference)


def build_two_modes(d=10):
    """Unit normals at -5 and +5 in every dimension, with weights 1/3 and 2/3."""

    @njit
    def compute_log_density(x):
        return np.logaddexp(-0.5 * np.sum((x + 5) ** 2), np.log(2) - 0.5 * np.sum((x - 5) ** 2))

    side = np.where(np.random.default_rng(1).random((N_REFERENCE_DRAWS, 1)) < 1 / 3, -5, 5)
    return Target(
        d,
        compute_log_density,
        _draw_normals(d) + side,
        start_distribution=build_uniform_starts(-10, 10, d),
    )


def build_curved_ridge(d=6):
    """A hybrid Rosenbrock density: x0 is normal, and each later pair depends on its square."""

    @njit
    def compute_log_density(x):
        total = -0.5 * (x[0] - 1) ** 2 / 0.25
        for j in range(1, d):
            parent = x[0] if j % 2 else x[j - 1]
            total -= 0.5 * (x[j] - 0.5 * parent**2) ** 2 / 0.01
        return total

    reference = _draw_normals(d)
    reference[:, 0] = 1 + 0.5 * reference[:, 0]
    for j in range(1, d):
        reference[:, j] = 0.5 * reference[:, 0 if j % 2 else j - 1] ** 2 + 0.1 * reference[:, j]
    return Target(d, compute_log_density, reference)


def build_mixing_matrices(d, seed):
    """Return a random rotation with scales from 0.1 to 3, and its inverse."""
    rotation = np.linalg.qr(np.random.default_rng(seed).standard_normal((d, d)))[0]
    mix = rotation * np.geomspace(0.1, 3, d)
    return mix, np.ascontiguousarray(np.linalg.inv(mix))


def build_terraces(d=8, step=0.5):
    """A Gaussian made piecewise constant, as by thresholds: every gradient is zero."""
    mix, unmix = build_mixing_matrices(d, 2)
    compute_log_density = njit(
        lambda x: -0.5 * np.sum((step * np.floor(unmix @ (x - 3) / step)) ** 2)
    )
    rng, cells = np.random.default_rng(3), np.arange(-20, 21)
    mass = np.exp(-0.5 * (step * cells) ** 2)
    z = step * (
        rng.choice(cells, (N_REFERENCE_DRAWS, d), p=mass / mass.sum())
        + rng.random((N_REFERENCE_DRAWS, d))
    )
    return Target(d, compute_log_density, 3 + z @ mix.T)


def build_walled(d=6):
    """A Gaussian truncated by three oblique, undeclared constraints that meet at the mode."""
    mix, unmix = build_mixing_matrices(d, 4)

    @njit
    def compute_log_density(x):
        z = unmix @ x.copy()
        return -0.5 * np.sum(z**2) if z[:3].min() > 0 else -np.inf

    z = _draw_normals(d)
    z[:, :3] = np.abs(z[:, :3])
    return Target(d, compute_log_density, z @ mix.T)


CORE_TARGETS = index_by_name(
    build_kidiq,
    build_ar5,
    build_diamonds,
    build_eight_schools,
    build_garch,
    build_lynx_hare,
    build_ordered_mixture,
    build_poisson_gp,
    build_correlated_gaussian,
    build_student_t3,
    build_banana,
    build_two_modes,
    build_curved_ridge,
    build_terraces,
    build_walled,
)
