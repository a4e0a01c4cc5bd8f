"""Small simulators from several fields, with flat priors. Not held out.

Each `create_` function returns a simulator and its observations. They have no exact answer, so
the reference is a long run of `reference.py`.
"""

import math

import numpy as np
from numba import njit

from benchmarks.suite.reference import build_bounded_target
from benchmarks.suite.targets import index_by_name

compile_function = njit(error_model="numpy")


def _draw_noise(seed, n):
    return np.random.default_rng(seed).standard_normal(n)


def create_epidemic():
    """SEIR with under-reporting. The cases identify the growth rate, but not the three rates."""

    @compile_function
    def simulate_cases(x):
        contact, onset, recovery, infectious = np.exp(x[:4])
        susceptible, exposed, daily = 1 - infectious, 0.0, np.zeros(60)
        for step in range(120):
            infected = -susceptible * math.expm1(-contact * infectious / 2)
            new_cases = -exposed * math.expm1(-onset / 2)
            susceptible -= infected
            exposed += infected - new_cases
            infectious += new_cases + infectious * math.expm1(-recovery / 2)
            daily[step // 2] += new_cases
        return 1e5 * x[4] * daily + 1e-6

    truth = simulate_cases(np.array([*np.log([1.1, 0.4, 0.3, 1e-4]), 0.3]))
    counts = np.random.default_rng(1).negative_binomial(20, 20 / (20 + truth))
    return simulate_cases, counts


def build_epidemic():
    simulate_cases, counts = create_epidemic()

    @compile_function
    def compute_log_likelihood(x):
        k, total = math.exp(x[5]), 0.0
        for y, mean in zip(counts, simulate_cases(x)):  # noqa: B905  (numba has no strict=)
            total += math.lgamma(y + k) - math.lgamma(k)
            total += k * math.log(k / (k + mean)) + y * math.log(mean / (k + mean))
        return total

    rates = [(-2, 1.5), (-2.5, 0.5), (-2.5, 0.5)]
    return build_bounded_target(compute_log_likelihood, [*rates, (-13, -5), (0.01, 1), (0, 6)])


def create_radial_velocity():
    """One planet, with a period anywhere from 2 to 245 days: dozens of local optima."""
    times = np.sort(np.random.default_rng(2).uniform(-100, 100, 35))

    @compile_function
    def simulate_velocity(x):
        log_period, amplitude, e, argument, phase, offset = x[:6]
        mean = anomaly = 2 * np.pi * times / math.exp(log_period) + phase
        for _ in range(5):
            anomaly = anomaly - (anomaly - e * np.sin(anomaly) - mean) / (1 - e * np.cos(anomaly))
        true_anomaly = 2 * np.arctan(math.sqrt((1 + e) / (1 - e)) * np.tan(anomaly / 2))
        return amplitude * (np.cos(true_anomaly + argument) + e * math.cos(argument)) + offset

    measured = simulate_velocity(np.array([np.log(23), 8, 0.15, 1, 2, 1])) + 2.5 * _draw_noise(
        3, 35
    )
    return simulate_velocity, measured


def build_radial_velocity():
    simulate_velocity, measured = create_radial_velocity()

    @compile_function
    def compute_log_likelihood(x):
        variance = 4 + x[6] ** 2
        return -0.5 * np.sum((measured - simulate_velocity(x)) ** 2 / variance + math.log(variance))

    angle_bounds = (0, 2 * np.pi)
    bounds = [(0.7, 5.5), (0, 30), (0, 0.7), angle_bounds, angle_bounds, (-10, 10), (0, 10)]
    return build_bounded_target(compute_log_likelihood, bounds)


def create_transit():
    """A small planet's light curve, where size, impact parameter and limb darkening trade off."""
    times = np.linspace(-0.12, 0.12, 120)

    @compile_function
    def simulate_flux(x):
        mid_time, radius, orbit, impact, q1, q2, baseline_flux = x[:7]
        u1, u2 = 2 * math.sqrt(q1) * q2, math.sqrt(q1) * (1 - 2 * q2)
        distance = np.hypot(impact, orbit * np.pi / 2 * (times - mid_time))
        overlap = np.clip((1 + radius - distance) / (2 * radius), 0, 1)
        limb = 1 - np.sqrt(1 - np.minimum(distance, 1 - radius / 2) ** 2)
        brightness = (1 - u1 * limb - u2 * limb**2) / (1 - u1 / 3 - u2 / 6)
        return baseline_flux * (1 - radius**2 * overlap**2 * (3 - 2 * overlap) * brightness)

    measured = simulate_flux(np.array([0.003, 0.1, 9, 0.4, 0.4, 0.3, 1])) + 5e-4 * _draw_noise(
        4, 120
    )
    return simulate_flux, measured


def build_transit():
    simulate_flux, measured = create_transit()

    @compile_function
    def compute_log_likelihood(x):
        return -0.5 * np.sum((measured - simulate_flux(x)) ** 2) * math.exp(-2 * x[7]) - 120 * x[7]

    bounds = [(-0.05, 0.05), (0.01, 0.3), (2, 20), *[(0, 1)] * 3, (0.99, 1.01), (-10, -4)]
    return build_bounded_target(compute_log_likelihood, bounds)


def create_catchment():
    """A year of a HYMOD-like model: a soil store that feeds one slow and three quick reservoirs."""
    rng = np.random.default_rng(5)
    rain = rng.gamma(0.7, 12, 365) * (rng.random(365) < 0.35)
    evaporation = 2.5 + 2 * np.sin(np.arange(365) / 58)

    @compile_function
    def simulate_runoff(x):
        max_depth, power, split, slow_rate, quick_rate = x[0], 1 + x[1], x[2], x[3], x[4]
        capacity = max_depth / power
        soil, slow, quick, flow = capacity / 2, 0.0, np.zeros(3), np.empty(365)
        for day in range(365):
            excess = 0.0
            if rain[day] > 0:
                deficit = max(1 - soil / capacity, 0) ** (1 / power) - rain[day] / max_depth
                new_soil = capacity * (1 - max(deficit, 0) ** power)
                excess, soil = max(rain[day] - new_soil + soil, 0), new_soil
            soil = max(soil - evaporation[day] * soil / capacity, 0)
            slow += (1 - split) * excess
            outflow = split * excess
            for store in range(3):
                quick[store] += outflow
                outflow = quick_rate * quick[store]
                quick[store] -= outflow
            flow[day] = outflow + slow_rate * slow
            slow -= slow_rate * slow
        return flow

    truth = simulate_runoff(np.array([250, 0.6, 0.7, 0.03, 0.5]))
    measured = truth + (0.1 + 0.2 * truth) * rng.standard_normal(365)
    return simulate_runoff, measured


def build_catchment():
    simulate_runoff, measured = create_catchment()

    @compile_function
    def compute_log_likelihood(x):
        flow = simulate_runoff(x)
        sd = x[5] + x[6] * flow
        return -np.sum(0.5 * ((measured - flow) / sd) ** 2 + np.log(sd))

    bounds = [(1, 500), (0.1, 2), (0.1, 0.99), (0.001, 0.1), (0.1, 0.99), (0.001, 1), (0, 1)]
    return build_bounded_target(compute_log_likelihood, bounds)


def create_aquifer(d):
    """Heads in nine wells, from a field of log conductivities with more parameters than wells."""
    terms = np.arange(1, d + 1)
    basis = 1.4 * np.cos(np.pi * np.outer((np.arange(50) + 0.5) / 50, terms)) / terms

    @compile_function
    def simulate_heads(x):
        resistance = np.cumsum(np.exp(-basis @ x))
        return resistance[4:49:5] / resistance[-1]

    measured = simulate_heads(_draw_noise(9, d)) + 0.01 * _draw_noise(10, 9)
    return simulate_heads, measured


def build_aquifer(d=24):
    simulate_heads, measured = create_aquifer(d)

    @compile_function
    def compute_log_density(x):
        return -0.5 * (np.sum(((measured - simulate_heads(x)) / 0.01) ** 2) + x @ x)

    return build_bounded_target(compute_log_density, [(-6, 6)] * d)


def create_dose_response():
    """A Hill curve whose plateau the doses do not reach."""
    doses = np.repeat(np.linspace(-2, 1, 6), 3)

    @compile_function
    def simulate_response(x):
        return x[0] + (x[1] - x[0]) / (1 + 10 ** (x[3] * (x[2] - doses)))

    measured = simulate_response(np.array([10, 90, 0.8, 1])) + 5 * _draw_noise(14, 18)
    return simulate_response, measured


def build_dose_response():
    simulate_response, measured = create_dose_response()

    @compile_function
    def compute_log_density(x):
        return -0.5 * np.sum(((measured - simulate_response(x)) / x[4]) ** 2) - 19 * math.log(x[4])

    return build_bounded_target(
        compute_log_density, [(0, 50), (0, 300), (-3, 3), (0.1, 5), (0.1, 30)]
    )


SIMULATOR_TARGETS = index_by_name(
    build_catchment,
    build_transit,
    build_dose_response,
    build_radial_velocity,
    build_aquifer,
    build_epidemic,
)
