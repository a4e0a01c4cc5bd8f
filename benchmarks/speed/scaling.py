"""Time and memory as functions of the size of a run, and the import time."""

import functools
import itertools
import os
import subprocess
import sys
import tempfile
import tracemalloc
from pathlib import Path

import demetropolis as dm
from benchmarks.speed.timing import build_normal_model, print_row, print_table_header, run_sampler

MODEL = build_normal_model(10)

_FIRST_CALLS = """
import time, warnings, numpy
warnings.simplefilter("ignore")
times = [time.process_time()]
import demetropolis as dm
times.append(time.process_time())
for _ in range(2):
    dm.sample(dm.Model(lambda x: -x @ x, 2), dm.demc_zs(search=None), 100, warmup=100, rng=1)
    times.append(time.process_time())
imported, first, second = numpy.diff(times)
print(imported, first - second)
"""


def _run_normal_model(length, n_chains=32, sampler=dm.demc_zs, **options):
    return run_sampler(MODEL, sampler(search=None), length, n_chains, **options)


def print_scaling(clock):
    print_table_header(
        "Ten times the size",
        "Seconds, by default on 32 chains in 10-D.",
        "Scaled quantity", "Base", "Ten times", "Ratio",
    )  # fmt: skip
    n, short = clock.scale_length(2000), clock.scale_length(300)
    with tempfile.TemporaryDirectory() as directory:
        paths = (Path(directory, f"{index}.db") for index in itertools.count())
        saved = {factor: next(paths) for factor in (1, 10)}
        results = {
            factor: _run_normal_model(factor * n, checkpoint=path) for factor, path in saved.items()
        }
        cases = {
            f"Draws, from {n:,}": lambda k: _run_normal_model(k * n),
            "Draws, ended by a function": lambda k: _run_normal_model(
                lambda run: run.iteration >= k * n
            ),
            "Warm-up, dream_zs": lambda k: _run_normal_model(
                0, sampler=dm.dream_zs, warmup=k * n // 2
            ),
            "Warm-up, dream": lambda k: _run_normal_model(0, sampler=dm.dream, warmup=k * short),
            "Chains, from 32": lambda k: _run_normal_model(n, 32 * k),
            "Chains, from 320": lambda k: _run_normal_model(short, 320 * k),
            "Live chains, from 320": lambda k: _run_normal_model(short, 320 * k, dm.demc),
            "Draws with a checkpoint": lambda k: _run_normal_model(k * n, checkpoint=next(paths)),
            "Loading a checkpoint": lambda k: dm.load(saved[k]),
            "Resuming from a finished checkpoint": lambda k: _run_normal_model(
                k * n, checkpoint=saved[k]
            ),
            "Resuming from a result, for 100 draws": lambda k: dm.sample(
                MODEL, until=k * n + 100, initial=results[k], progress=False
            ),
        }
        for name, case in cases.items():
            base, large = clock.time_calls(*(functools.partial(case, factor) for factor in (1, 10)))
            print_row(name, base, large, large / base)


def print_memory(clock):
    print_table_header(
        "Peak memory",
        "MB that Python and NumPy allocate, against the draws and log densities returned.",
        "Run", "Kept", "Peak", "Ratio",
    )  # fmt: skip
    n = clock.scale_length(1000)
    _run_normal_model(n)  # excludes the imports of a first run
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "run.db")
        cases = {
            "32 chains, 2,000 draws": lambda: _run_normal_model(2 * n),
            "32 chains, 20,000 draws": lambda: _run_normal_model(20 * n),
            "320 chains, 2,000 draws": lambda: _run_normal_model(2 * n, 320),
            "the same, ended by a function": lambda: _run_normal_model(
                lambda run: run.iteration >= 2 * n, 320
            ),
            "the same, after 2,000 of warm-up": lambda: _run_normal_model(2 * n, 320, warmup=2 * n),
            "the same, with a checkpoint": lambda: _run_normal_model(2 * n, 320, checkpoint=path),
            "loading that checkpoint": lambda: dm.load(path),
            "32 chains, until ESS(10_000)": lambda: _run_normal_model(dm.ESS(10 * n)),
        }
        for name, case in cases.items():
            tracemalloc.start()
            result = case()
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            kept = result.draws.nbytes + result.log_density.nbytes
            print_row(name, kept / 1e6, peak / 1e6, peak / kept)


def print_imports(clock):
    print_table_header(
        "Import",
        "Seconds in a new process, from cached bytecode. NumPy's import is excluded.",
        "import demetropolis", "Extra time of a first run",
    )  # fmt: skip
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"PYTHONPYCACHEPREFIX": cache, "PYTHONDONTWRITEBYTECODE": ""}
        command = [sys.executable, "-c", _FIRST_CALLS]
        outputs = [
            subprocess.check_output(command, env=environment).split()
            for _ in range(2 if clock.quick else 8)
        ]
    print_row(*(min(map(float, column)) for column in zip(*outputs[1:], strict=True)))
