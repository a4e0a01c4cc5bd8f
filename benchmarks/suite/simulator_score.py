"""Scores the default sampler on simulator models: calls, accuracy and CPU time.

    python -m benchmarks.suite.simulator_score [NAME ...] [--seeds FIRST LAST] [--plain]

The cost of a run is its number of calls, scaled up if it has fewer than 1,000 effective draws.
"""

import argparse
import functools
import tempfile
import time
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np

import demetropolis as dm
from benchmarks.suite import accuracy
from benchmarks.suite.held_out_simulators import HELD_OUT_SIMULATORS
from benchmarks.suite.simulator_models import SIMULATOR_PROBLEMS, build_target

MAX_CALLS = 150_000


def build_case(name, cache_directory):
    """Return the problem `name`, and its reference draws, which are cached."""
    if name in HELD_OUT_SIMULATORS:
        problem, draw_reference = HELD_OUT_SIMULATORS[name]()
    else:
        problem, draw_reference = SIMULATOR_PROBLEMS[name](), lambda: build_target(name).reference
    if not (path := cache_directory / f"{name}.npy").exists():
        cache_directory.mkdir(parents=True, exist_ok=True)
        np.save(path, draw_reference())
    return problem, np.load(path)


def score_run(problem, reference, sampler, seed):
    """Return the run's cost, its CPU seconds, and "", "unconverged" or "WRONG"."""
    until, start_time = dm.Converged() | dm.MaxEvaluations(MAX_CALLS), time.process_time()
    result = dm.sample(problem.build_model(), sampler, until, rng=seed, progress=False)
    seconds = time.process_time() - start_time
    if not result.converged:
        return MAX_CALLS, seconds, "unconverged"
    target = SimpleNamespace(
        dimension=reference.shape[1],
        compute_quantities=problem.compute_quantities,
        reference=reference,
    )
    ess, error = accuracy.measure_accuracy(target, result.draws.swapaxes(0, 1))
    cost = result.n_evaluations * max(1.0, accuracy.MIN_ESS / max(ess, 1.0))
    return cost, seconds, "WRONG" if error > accuracy.MAX_CDF_ERROR else ""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*SIMULATOR_PROBLEMS, *HELD_OUT_SIMULATORS])
    parser.add_argument("--seeds", nargs=2, type=int, default=[1, 5])
    parser.add_argument("--plain", action="store_true", help="use dm.auto(), without an emulator")
    parser.add_argument("--cache", type=Path, default=Path(tempfile.gettempdir(), "dm-references"))
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    sampler, (first, last) = dm.auto() if arguments.plain else None, arguments.seeds
    for name in arguments.names:
        run = functools.partial(score_run, *build_case(name, arguments.cache), sampler)
        costs, seconds, statuses = zip(*map(run, range(first, last + 1)), strict=True)
        print(
            f"{name:16} median {np.median(costs):7,.0f}  max {max(costs):7,.0f}  "
            f"CPU median {np.median(seconds):5.1f} s  max {max(seconds):5.1f} s",
            *(f"{status} (seed {first + i})" for i, status in enumerate(statuses) if status),
            flush=True,
        )


if __name__ == "__main__":
    main()
