"""Compares the wall time to accurate draws with DIME's, on models that take 100 µs per evaluation.

    POSTERIORDB=path/to/posteriordb python -m benchmarks.suite.wall_time

Our time is that of the whole `dm.sample(model)` call, the median of three seeds. DIME's is its
number of evaluations in baseline_costs.json, times its time per evaluation as measured here.
"""

import dataclasses
import time
import warnings

import numpy as np

import demetropolis as dm
from benchmarks.suite.baselines import build_dime, compute_median_cost
from benchmarks.suite.targets import CORE_TARGETS

SECONDS_PER_EVALUATION = 100e-6
N_DIME_EVALUATIONS = 10_000
SEEDS = 1, 2, 3


def add_delay(log_density):
    """Return a version of `log_density` that takes at least `SECONDS_PER_EVALUATION`."""

    def evaluate_slowly(x):
        deadline = time.perf_counter() + SECONDS_PER_EVALUATION
        value = log_density(x)
        while time.perf_counter() < deadline:
            pass
        return value

    return evaluate_slowly


def measure_seconds(function, *arguments, **keywords):
    start_time = time.perf_counter()
    function(*arguments, **keywords)
    return time.perf_counter() - start_time


def main():
    warnings.simplefilter("ignore")
    ratios = []
    for name, build_target in CORE_TARGETS.items():
        target = build_target()
        target.draw_starts(np.random.default_rng(0), 1)  # compiles the density
        slow_target = dataclasses.replace(target, log_density=add_delay(target.log_density))
        model = dm.Model(slow_target.log_density, target.dimension)
        seconds = np.median(
            [measure_seconds(dm.sample, model, initial=target.draw_starts, rng=s) for s in SEEDS]
        )
        dime_seconds = measure_seconds(build_dime(slow_target, 1), N_DIME_EVALUATIONS)
        dime_seconds *= compute_median_cost(name, "dime") / N_DIME_EVALUATIONS
        ratios.append(dime_seconds / seconds)
        print(
            f"{name:20} {seconds:6.2f} s  DIME {dime_seconds:6.1f} s  {ratios[-1]:5.1f} times",
            flush=True,
        )
    print(f"Geometric mean {np.exp(np.mean(np.log(ratios))):.1f}, minimum {min(ratios):.1f}")


if __name__ == "__main__":
    main()
