"""Kills the default run with SIGKILL at random moments, while a reader polls its checkpoint.

    python -m benchmarks.kills [--kills 100]

The run commits far more often than it would by default, so that many kills land in a commit.
"""

import argparse
import collections
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from pathlib import Path

import numpy as np

import demetropolis as dm
from demetropolis.checkpoint import writer
from demetropolis.evaluation.backend import Dispatcher

UNTIL = dm.ESS(200)
POLL_SECONDS = 0.02
MAX_KILL_DELAY_SECONDS = 0.02  # spreads the kills over evaluations and commits


def run_sampler(seed, path=None, on_call=lambda: None):
    """The default sampler on a bounded, correlated model with a derived quantity."""

    def log_density(mu, sigma):
        on_call()
        return -0.5 * ((mu[0] - sigma) ** 2 + (mu[1] - mu[0]) ** 2) - sigma, {"sum": mu.sum()}

    model = dm.Model(log_density, parameters={"mu": dm.Real(shape=2), "sigma": dm.Real(lower=0)})
    return dm.sample(model, until=UNTIL, rng=seed, checkpoint=path, keep_warmup=True)


def run_child(seed, path, n_calls):
    """Runs the sampler, and after `n_calls` evaluations tells the parent to kill it."""
    writer.MIN_INTERVAL_SECONDS, writer.INTERVAL_PER_COMMIT_DURATION = 0.0, 1.0
    Dispatcher._target_chunk_seconds = 0  # point by point, as for a slow model
    calls = iter(range(n_calls))

    def notify_parent():
        if next(calls, None) == n_calls - 1:
            print("now", flush=True)

    run_sampler(seed, path, notify_parent)


def are_results_equal(a, b):
    """Whether two results are the same, bit for bit."""
    pairs = [(a.draws, b.draws), (a.log_density, b.log_density), (a["sum"], b["sum"])]
    pairs += [(a.warmup.draws, b.warmup.draws), (a.n_evaluations, b.n_evaluations)]
    return all(np.array_equal(*pair) for pair in pairs) and a.stop_reason == b.stop_reason


def load_and_check(path, expected, counts):
    """The file's result, which must be the beginning of the uninterrupted run."""
    try:
        result = dm.load(path)
        loaded, all_draws = (np.hstack([r.warmup.draws, r.draws]) for r in (result, expected))
        np.testing.assert_array_equal(loaded, all_draws[:, : loaded.shape[1]])
    except FileNotFoundError:
        return None
    except Exception as error:
        print(f"failed read: {error!r}", file=sys.stderr)
        counts["failed reads"] += 1
        return None
    counts["reads"] += 1
    return result


def kill_child(seed, path, n_calls, expected, rng, counts):
    """Kills one process, unless it finishes first. Returns whether it was killed."""
    command = [sys.executable, __file__, "--child", str(seed), str(path), str(n_calls)]
    stop = threading.Event()

    def poll_checkpoint():
        while not stop.wait(POLL_SECONDS):
            load_and_check(path, expected, counts)

    reader = threading.Thread(target=poll_checkpoint)
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        reader.start()
        process.stdout.readline()
        time.sleep(rng.uniform(0, MAX_KILL_DELAY_SECONDS))
        stop.set()
        process.kill()
    # A poll that is in progress may have cleared the journal, so this count is a lower bound.
    in_commit = Path(f"{path}-journal").exists() or Path(f"{path}-being-created").exists()
    reader.join()
    if process.returncode > 0:
        raise RuntimeError("a resumed run failed")
    if process.returncode == 0:
        return False
    result = load_and_check(path, expected, counts)
    state = result and result.state
    counts["kills"] += 1
    counts["kills within a commit"] += in_commit
    counts["kills in warm-up"] += not state or state.phase.warming_up
    counts["kills before the first generation"] += not state or not state.generation
    return True


def kill_and_resume(n_kills, directory, kills_per_run=5):
    """Returns the count of each outcome."""
    rng, counts = np.random.default_rng(0), collections.Counter({"failed reads": 0})
    while counts["kills"] < n_kills:
        seed = counts["runs"]
        expected, path = run_sampler(seed), Path(directory, f"{seed}.db")
        n = min(kills_per_run, n_kills - counts["kills"])
        kill_calls = np.sort(rng.uniform(0, expected.n_evaluations, n))
        for n_calls in np.diff(kill_calls, prepend=0):
            if not kill_child(seed, path, int(n_calls) + 1, expected, rng, counts):
                break
        counts["runs"] += 1
        is_equal = all(
            are_results_equal(r, expected) for r in (run_sampler(seed, path), dm.load(path))
        )
        counts["runs equal to the uninterrupted one"] += is_equal
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--child", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    warnings.simplefilter("ignore", dm.ConvergenceWarning)
    if options.child:
        seed, path, n_calls = options.child
        return run_child(int(seed), path, int(n_calls))
    with tempfile.TemporaryDirectory() as directory:
        counts = kill_and_resume(options.kills, directory)
    for name, count in sorted(counts.items()):
        print(f"{name}: {count}")
    return (
        counts["failed reads"] > 0 or counts["runs equal to the uninterrupted one"] < counts["runs"]
    )


if __name__ == "__main__":
    sys.exit(main())
