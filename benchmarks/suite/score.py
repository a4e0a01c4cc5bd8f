"""Counts the evaluations that `dm.sample(model)` needs for accurate draws, against the baselines.

    POSTERIORDB=path/to/posteriordb python -m benchmarks.suite.score [TARGET ...]
        [--set core] [--seeds 1-20] [--processes 4]

The cost of a run is its number of evaluations, scaled up if its ESS is below 1,000. A run is wrong
if it reports convergence and its CDF error exceeds 0.07.
"""

import argparse
import functools
import itertools
import multiprocessing
import os
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import numpy as np

import demetropolis as dm
from benchmarks.suite.accuracy import MAX_CDF_ERROR, MIN_ESS, measure_accuracy
from benchmarks.suite.baselines import BASELINE_COSTS, compute_median_cost
from benchmarks.suite.catalog import ALL_TARGETS, TARGET_SETS

COLUMNS = (
    "Target", "d", "Median", "Maximum", "Best baseline", "Ratio", "Maximum CDF error", "Wrong",
    "Unconverged", "µs per evaluation",
)  # fmt: skip


class RunScore(NamedTuple):
    dimension: int
    cost: float
    cdf_error: float
    converged: bool
    cpu_seconds_per_evaluation: float


@functools.cache
def build_compiled_target(name):
    """Build the target once per process, and compile its density outside the timed run."""
    target = ALL_TARGETS[name]()
    target.draw_starts(np.random.default_rng(0), 1)
    return target


def score_run(name, seed):
    """Run the default sampler on the target `name`, and return its `RunScore`."""
    with warnings.catch_warnings(action="ignore"):
        target = build_compiled_target(name)
        model = dm.Model(target.log_density, dimension=target.dimension)
        start_time = time.process_time()
        result = dm.sample(model, initial=target.draw_starts, rng=seed, progress=False)
        seconds = (time.process_time() - start_time) / result.n_evaluations
    ess, cdf_error = measure_accuracy(target, result.draws.swapaxes(0, 1))
    cost = result.n_evaluations * max(1.0, MIN_ESS / max(ess, 1.0))
    return RunScore(target.dimension, cost, cdf_error, result.converged, seconds)


def print_target_row(name, scores):
    """Print one table row; return the best baseline's cost over ours, or None without baselines."""
    dimensions, costs, cdf_errors, converged, seconds = map(np.array, zip(*scores, strict=True))
    ratio, comparison = None, " | "
    if name in BASELINE_COSTS:
        cost, baseline = min((compute_median_cost(name, b), b) for b in BASELINE_COSTS[name])
        ratio = cost / np.median(costs)
        comparison = f"{cost:,.0f} ({baseline}) | {ratio:.1f}"
    n_wrong = np.sum(converged & (cdf_errors > MAX_CDF_ERROR))
    print(
        f"| {name} | {dimensions[0]} | {np.median(costs):,.0f} | {costs.max():,.0f} "
        f"| {comparison} | {cdf_errors.max():.3f} | {n_wrong} | {np.sum(~converged)} "
        f"| {1e6 * np.median(seconds):.0f} |",
        flush=True,
    )
    return ratio


def parse_seeds(text):
    """Return the seeds in a list of integers and inclusive ranges, such as `1-3,7`."""
    seeds = []
    for item in text.split(","):
        first, _, last = item.partition("-")
        if not (seed_range := range(int(first), int(last or first) + 1)):
            raise argparse.ArgumentTypeError(f"the range {item} is empty")
        seeds += seed_range
    return seeds


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("targets", nargs="*", help="names from any set; by default all of --set")
    parser.add_argument("--set", choices=TARGET_SETS, default="core")
    parser.add_argument("--seeds", type=parse_seeds, default="1-3", help="such as 1-20 or 4,7")
    parser.add_argument("--processes", type=int, default=1, help="the number of concurrent runs")
    arguments = parser.parse_args()
    names, seeds = arguments.targets or list(TARGET_SETS[arguments.set]), arguments.seeds
    if unknown := [name for name in names if name not in ALL_TARGETS]:
        parser.error(f"unknown target {unknown[0]!r}; choose from {', '.join(ALL_TARGETS)}")

    # The spawned processes inherit this. Idle BLAS threads would count as CPU time.
    os.environ |= dict.fromkeys(["OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS"], "1")
    print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
    with ProcessPoolExecutor(arguments.processes, multiprocessing.get_context("spawn")) as executor:
        scores = executor.map(score_run, *zip(*itertools.product(names, seeds), strict=True))
        ratios = [print_target_row(name, itertools.islice(scores, len(seeds))) for name in names]
    if ratios := [ratio for ratio in ratios if ratio is not None]:
        print(f"\nGeometric mean {np.exp(np.mean(np.log(ratios))):.1f}, minimum {min(ratios):.1f}")


if __name__ == "__main__":
    main()
