"""The posteriors of `simulators.py`, as a simulator with observations and a noise model.

`python -m benchmarks.suite.simulator_models` checks that the two forms have equal densities.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from unittest import mock

import numpy as np
from scipy import stats

import demetropolis as dm
from benchmarks.suite import simulators
from benchmarks.suite.simulators import SIMULATOR_TARGETS
from benchmarks.suite.targets import index_by_name


@dataclass(frozen=True)
class SimulatorProblem:
    """A calibration problem.

    Attributes:
        simulate: Maps the input vector to outputs with the shape of `observed`.
        bounds: The limits of each input.
        observed: The observations.
        noise: The noise model.
        prior: The inputs' prior within `bounds`; None is flat.
        log_columns: The columns whose logarithm is the coordinate in `simulators.py`.
    """

    simulate: Callable
    bounds: list
    observed: np.ndarray
    noise: dm.noise.NoiseModel
    prior: object = None
    log_columns: tuple = ()

    def build_model(self, simulate=None):
        """Return the model, optionally with a wrapper of `self.simulate`."""
        simulate, (lower, upper) = simulate or self.simulate, np.array(self.bounds, float).T
        return dm.SimulatorModel(
            lambda x: simulate(np.array(x)),
            parameters={"x": dm.Real(lower, upper, prior=self.prior)},
            observed=self.observed,
            noise=self.noise,
        )

    def compute_quantities(self, points):
        """Map the model's natural points, `(n, d)`, to the columns of the reference draws."""
        quantities = np.array(points)
        quantities[:, self.log_columns] = np.log(quantities[:, self.log_columns])
        return quantities


def build_target(name):
    """Return the `Target` that judges draws of `SIMULATOR_PROBLEMS[name]`. It takes seconds."""
    problem = SIMULATOR_PROBLEMS[name]()
    return replace(SIMULATOR_TARGETS[name](), compute_quantities=problem.compute_quantities)


class JitterNoise(dm.noise.NoiseModel):
    """Normal errors with the variance `sd**2 + jitter**2`."""

    def compute_log_likelihood(self, simulated, observed, sd, jitter):
        variance = sd**2 + jitter**2
        return -0.5 * ((observed - simulated) ** 2 / variance + np.log(2 * np.pi * variance))

    def compute_scale(self, simulated, sd, jitter):
        return np.hypot(sd, jitter)

    def is_elementwise(self):
        return True


def build_epidemic():
    simulate_cases, counts = simulators.create_epidemic()
    rates = [(-2, 1.5), (-2.5, 0.5), (-2.5, 0.5)]
    noise = dm.noise.NegativeBinomial(stats.loguniform(1, math.exp(6)))
    bounds = [*rates, (-13, -5), (0.01, 1)]
    return SimulatorProblem(simulate_cases, bounds, counts, noise, log_columns=(5,))


def build_radial_velocity():
    simulate_velocity, measured = simulators.create_radial_velocity()
    angle_bounds = (0, 2 * np.pi)
    bounds = [(0.7, 5.5), (0, 30), (0, 0.7), angle_bounds, angle_bounds, (-10, 10)]
    noise = JitterNoise(sd=2.0, jitter=dm.Real(0, 10))
    return SimulatorProblem(simulate_velocity, bounds, measured, noise)


def build_transit():
    simulate_flux, measured = simulators.create_transit()
    bounds = [(-0.05, 0.05), (0.01, 0.3), (2, 20), *[(0, 1)] * 3, (0.99, 1.01)]
    noise = dm.noise.Gaussian(stats.loguniform(math.exp(-10), math.exp(-4)))
    return SimulatorProblem(simulate_flux, bounds, measured, noise, log_columns=(7,))


def build_catchment():
    simulate_runoff, measured = simulators.create_catchment()
    bounds = [(1, 500), (0.1, 2), (0.1, 0.99), (0.001, 0.1), (0.1, 0.99)]
    noise = dm.noise.Gaussian(sd=dm.Real(0.001, 1), relative_sd=dm.Real(0, 1))
    return SimulatorProblem(simulate_runoff, bounds, measured, noise)


def build_aquifer(d=24):
    simulate_heads, measured = simulators.create_aquifer(d)
    noise = dm.noise.Gaussian(0.01)
    return SimulatorProblem(simulate_heads, [(-6, 6)] * d, measured, noise, prior=stats.norm())


def build_dose_response():
    simulate_response, measured = simulators.create_dose_response()
    bounds = [(0, 50), (0, 300), (-3, 3), (0.1, 5)]
    noise = dm.noise.Gaussian(stats.loguniform(0.1, 30))
    return SimulatorProblem(simulate_response, bounds, measured, noise)


SIMULATOR_PROBLEMS = index_by_name(
    build_catchment,
    build_transit,
    build_dose_response,
    build_radial_velocity,
    build_aquifer,
    build_epidemic,
)


def measure_density_difference(name, n_points=50):
    """Return the largest relative difference of the two forms' log densities, up to a constant."""
    problem = SIMULATOR_PROBLEMS[name]()
    model = problem.build_model()
    with mock.patch("benchmarks.suite.simulators.build_bounded_target", lambda *pair: pair):
        compute_log_density, bounds = SIMULATOR_TARGETS[name]()
    points = model.draw(np.random.default_rng(0), n_points)
    quantities = problem.compute_quantities(points)
    assert np.all((quantities > np.array(bounds)[:, 0]) & (quantities < np.array(bounds)[:, 1]))
    log_jacobian = quantities[:, problem.log_columns].sum(axis=1)
    actual = model.call(points).values + model.log_prior(points) + log_jacobian
    expected = np.array([compute_log_density(point) for point in quantities])
    offset = (actual - expected)[expected.argmax()]
    return np.abs((actual - expected - offset) / expected).max()


if __name__ == "__main__":
    for problem_name in SIMULATOR_PROBLEMS:
        difference = measure_density_difference(problem_name)
        print(f"{problem_name:16} {difference:.1e}")
        assert difference < 1e-9
