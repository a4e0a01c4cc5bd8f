"""Simulator problems that were written after the emulator was tuned. Do not tune to them.

Each builder returns a `SimulatorProblem`, and a function that returns reference draws.
"""

import math

import numpy as np
from scipy import optimize, stats

import demetropolis as dm
from benchmarks.suite.reference import build_bounded_target
from benchmarks.suite.simulator_models import SimulatorProblem
from benchmarks.suite.simulators import _draw_noise, compile_function
from benchmarks.suite.targets import index_by_name

N_EXACT_DRAWS = 20_000


def _add_gaussian_noise(simulate, bounds, truth, sd, seed):
    """Return the problem with an unknown, log-uniform `sd`, and its reference by SMC."""
    observed = simulate(np.array(truth, float))
    observed, n = observed + sd * _draw_noise(seed, len(observed)), len(observed)
    limits = sd / 30, sd * 30

    @compile_function
    def compute_log_likelihood(x):
        squares = np.sum((observed - simulate(x[:-1])) ** 2)
        return -np.inf if math.isnan(squares) else -0.5 * squares * math.exp(-2 * x[-1]) - n * x[-1]

    noise = dm.noise.Gaussian(stats.loguniform(*limits))
    problem = SimulatorProblem(simulate, bounds, observed, noise, log_columns=(len(bounds),))
    all_bounds = [*bounds, np.log(limits)]
    return problem, lambda: build_bounded_target(compute_log_likelihood, all_bounds).reference


def build_absorption():
    """A drug's concentration. The absorption and elimination rates can swap: two modes."""
    times = np.array([0.25, 0.5, 1, 1.5, 2, 3, 4, 6, 8, 12, 16, 24])

    @compile_function
    def simulate(x):
        uptake, loss, volume = np.exp(x)
        return uptake / volume * (np.exp(-loss * times) - np.exp(-uptake * times)) / (uptake - loss)

    return _add_gaussian_noise(simulate, [(-4, 2), (-4, 2), (-4, 2)], [0.2, -1.8, 0], 0.03, 21)


def build_spectrum():
    """Two overlapping lines, whose labels can swap, on a constant background."""
    axis = np.linspace(0, 10, 60)

    @compile_function
    def simulate(x):
        first, second = (axis - x[1]) / x[2], (axis - x[4]) / x[5]
        return x[0] / (1 + first**2) + x[3] / (1 + second**2) + x[6]

    line = [(0, 5), (0, 10), (0.1, 3)]
    bounds, truth = [*line, *line, (-1, 1)], [2, 4, 0.6, 1, 6, 1, 0]
    problem, draw_by_smc = _add_gaussian_noise(simulate, bounds, truth, 0.1, 22)

    def draw_reference():  # SMC weights the two modes poorly, and they are exactly symmetric
        draws = draw_by_smc()
        return np.vstack([draws, draws[:, [3, 4, 5, 0, 1, 2, 6, 7]]])

    return problem, draw_reference


def build_aliases():
    """A damped oscillation, sampled too slowly: three equal modes among side lobes."""
    times = np.arange(16.0)

    @compile_function
    def simulate(x):
        return x[0] * np.exp(-x[1] * times) * np.cos(x[2] * times)

    return _add_gaussian_noise(simulate, [(0, 5), (0, 1), (0, 9)], [2, 0.15, 1.1], 0.1, 23)


def build_saturation():
    """Michaelis-Menten kinetics far below saturation, and a solver that fails in a corner."""
    substrate = np.linspace(0.1, 2, 15)

    @compile_function
    def simulate(x):
        rate = x[0] * substrate / (x[1] + substrate) + x[2]
        return rate * np.nan if x[0] + 2 * x[1] > 120 else rate

    return _add_gaussian_noise(simulate, [(0, 100), (0, 50), (-1, 1)], [20, 8, 0], 0.15, 24)


def build_many_inputs(d=32):
    """Linear in a sheared copy of 32 inputs, so that the posterior is known."""
    rng = np.random.default_rng(25)
    matrix = rng.standard_normal((3 * d, d)) / np.sqrt(3 * d) * np.geomspace(2, 20, d)
    observed = rng.standard_normal(3 * d)

    def shear(x, sign=1):
        x = np.array(x)
        x[..., 1:8:2] += sign * x[..., 0:8:2] ** 2
        return x

    def draw_reference():
        mean, covariance = np.linalg.lstsq(matrix, observed)[0], np.linalg.inv(matrix.T @ matrix)
        return shear(rng.multivariate_normal(mean, covariance, N_EXACT_DRAWS), -1)

    noise = dm.noise.Gaussian(1.0)
    problem = SimulatorProblem(lambda x: matrix @ shear(x), [(-20, 20)] * d, observed, noise)
    return problem, draw_reference


def build_long_series(n=100_000):
    """Two decays in 100,000 outputs. The posterior is normal, to well within the tolerance."""
    times, truth = np.linspace(0, 10, n), np.array([2, 1.5, 1, 0.2])

    def simulate(x):
        return x[0] * np.exp(-x[1] * times) + x[2] * np.exp(-x[3] * times)

    observed = simulate(truth) + 0.1 * _draw_noise(26, n)

    def draw_reference():
        fit, rng = (
            optimize.least_squares(lambda x: simulate(x) - observed, truth),
            np.random.default_rng(0),
        )
        sd = np.sqrt(2 * fit.cost / rng.chisquare(n - 4, (N_EXACT_DRAWS, 1)))
        offsets = rng.multivariate_normal(np.zeros(4), np.linalg.inv(fit.jac.T @ fit.jac), len(sd))
        return np.hstack([fit.x + sd * offsets, sd])

    bounds, noise = (
        [(0, 5), (0.7, 5), (0, 5), (0, 0.7)],
        dm.noise.Gaussian(stats.loguniform(0.01, 1)),
    )
    return SimulatorProblem(simulate, bounds, observed, noise), draw_reference


def build_stochastic():
    """Logistic growth with a Monte Carlo error, from a seed that depends on the inputs."""
    times = np.arange(12.0)

    @compile_function
    def simulate(x):
        errors = np.sin(1e7 * (x[0] + 3 * x[1] + 7 * x[2]) * (1 + times) ** 1.5)
        return x[0] / (1 + (x[0] / x[2] - 1) * np.exp(-x[1] * times)) + 0.07 * errors

    return _add_gaussian_noise(simulate, [(2, 30), (0, 3), (0.1, 2)], [10, 0.7, 0.5], 0.4, 27)


def build_partly_chaotic():
    """A Ricker population. Half of the growth rates are chaotic, and the true one is not."""

    @compile_function
    def simulate(x):
        sizes = np.full(40, x[2])
        for year in range(39):
            sizes[year + 1] = sizes[year] * math.exp(x[0] * (1 - sizes[year] / x[1]))
        return sizes

    return _add_gaussian_noise(simulate, [(1.5, 4), (0.5, 2), (0.1, 1)], [2.3, 1, 0.3], 0.1, 28)


HELD_OUT_SIMULATORS = index_by_name(
    build_absorption,
    build_spectrum,
    build_aliases,
    build_saturation,
    build_many_inputs,
    build_long_series,
    build_stochastic,
    build_partly_chaotic,
)
