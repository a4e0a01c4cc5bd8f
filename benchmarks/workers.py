"""The speed-up of a whole default run on workers, by phase, without the time to start them.

    python -m benchmarks.workers [--targets NAME ...] [--workers N ...] [--clock CLOCK] [--seed N]

Each call takes a log-normal time with a mean of 0.2 s. The serial time is the sum of those times.
With `--clock simulated`, the default, nothing sleeps, and the driver's CPU time is added to the
clock. `--clock threads` sleeps on a thread pool. `--clock vectorized` counts the calls of the same
model in vectorized form instead.
"""

import argparse
import contextlib
import itertools
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import numpy as np

import demetropolis as dm
from benchmarks.simulated_workers import draw_duration, simulate_workers
from benchmarks.suite import reference
from benchmarks.suite.catalog import ALL_TARGETS

PHASES = "search", "warm-up", "sampling"
VECTORIZED_CALL_SECONDS = 0.003  # just long enough for prefetching


@contextlib.contextmanager
def open_clock(clock, log_density, dimension, worker_count):
    """Yield the model, the argument `workers`, and a function that returns the time."""
    if clock == "simulated":
        model = dm.Model(log_density, dimension)
        with simulate_workers(model, worker_count, charges_driver=True) as dispatcher:
            yield model, None, lambda: dispatcher.backend.now
        return

    def sleep_and_evaluate(x):
        time.sleep(draw_duration(x))
        return log_density(x)

    with ThreadPoolExecutor(worker_count) as threads:
        yield dm.Model(sleep_and_evaluate, dimension), threads, time.perf_counter


def run_serially(target, options):
    """Return the serial result, and the time at which each of its evaluations would end."""
    durations = []

    def record_duration(x):
        durations.append(draw_duration(x))
        return target.log_density(x)

    result = dm.sample(dm.Model(record_duration, target.dimension), **options)
    return result, np.cumsum([0, *durations])


def report_speedup(target, options, clock, worker_counts):
    serial, serial_times = run_serially(target, options)
    print(f"  {serial.n_evaluations:,} evaluations, {serial_times[-1]:,.0f} s in sequence")
    for worker_count in worker_counts:
        with open_clock(clock, target.log_density, target.dimension, worker_count) as opened:
            model, workers, get_time = opened
            marks = [(0, get_time())]
            with dm.steps(model, workers=workers, **options) as generations:
                marks += [(run.n_evaluations, get_time()) for run in generations]
                end_time = get_time()
            result = generations.result()
        assert np.array_equal(result.draws, serial.draws)
        n_warmup = max(result.state.phase.n_warmup, 1)
        ends = [marks[0], marks[1], marks[n_warmup], (result.n_evaluations, end_time)]
        phases = [
            f"{phase} {(serial_times[n] - serial_times[m]) / (stop - start):.1f}"
            for phase, ((m, start), (n, stop)) in zip(PHASES, itertools.pairwise(ends), strict=True)
            if n > m
        ]
        speedup = serial_times[-1] / (end_time - marks[0][1])
        unused = result.n_speculative_evaluations / result.n_evaluations
        print(
            f"  {worker_count} workers: {speedup:.1f} times faster ({', '.join(phases)}),",
            f"{unused:.1%} unused",
            flush=True,
        )


def report_vectorized_calls(target, options):
    for seconds, label in ((0, "without prefetching"), (VECTORIZED_CALL_SECONDS, "with it")):
        sizes = []

        def evaluate_batch(x, seconds=seconds, sizes=sizes):
            sizes.append(len(x))
            time.sleep(seconds)
            return np.array([target.log_density(point) for point in x])

        dm.sample(dm.Model(evaluate_batch, target.dimension, vectorized=True), **options)
        print(f"  {label}: {len(sizes):,} calls of {len(set(sizes))} sizes, {sum(sizes):,} points")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--targets", nargs="+", default=["catchment", "dose_response"])
    parser.add_argument("--workers", nargs="+", type=int, default=[8, 64, 256])
    parser.add_argument(
        "--clock", choices=["simulated", "threads", "vectorized"], default="simulated"
    )
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", dm.ConvergenceWarning)
    for name in arguments.targets:
        print(name)
        with patch.object(reference, "_draw_reference"):  # which is slow, and not needed here
            target = ALL_TARGETS[name]()
        options = {"initial": target.draw_starts, "rng": arguments.seed, "progress": False}
        if arguments.clock == "vectorized":
            report_vectorized_calls(target, options)
        else:
            report_speedup(target, options, arguments.clock, arguments.workers)


if __name__ == "__main__":
    main()
