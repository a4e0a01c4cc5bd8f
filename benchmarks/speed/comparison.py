"""`demc_zs` against other samplers, on a model whose evaluation time is negligible."""

import functools
import time

import demetropolis as dm
from benchmarks.speed import baselines
from benchmarks.speed.timing import (
    MEDIUM,
    SMALL,
    Size,
    build_normal_model,
    print_row,
    print_table_header,
    run_sampler,
)

# The size, whether the model is vectorized, and a short run's generations.
SETTINGS = [
    (MEDIUM, True, 2000),
    (MEDIUM, False, 2000),
    (SMALL, False, 2000),
    (Size(1024, 100), True, 100),
]


def _prepare_demc_zs(size, vectorized, generations):
    model = build_normal_model(size.dimension, vectorized)
    return functools.partial(
        run_sampler, model, dm.demc_zs(search=None), generations, size.n_chains
    )


def _format_setting(size, vectorized):
    return f"{size}, {'vectorized' if vectorized else 'scalar'}"


def print_emcee(clock):
    print_table_header(
        "demc_zs against emcee's DEMove",
        "µs per evaluation, for the whole call. The minimal loop is DE in ten lines of NumPy.",
        "Setting", "Generations", "demc_zs", "emcee", "Times faster", "Minimal loop",
    )  # fmt: skip
    for size, vectorized, short_length in SETTINGS:
        for length, n_repeats in (
            (clock.scale_length(short_length), 7),
            (clock.scale_length(10 * short_length), 2),
        ):
            calls = [
                f(size, vectorized, length)
                for f in (_prepare_demc_zs, baselines.prepare_emcee, baselines.prepare_minimal_loop)
            ]
            ours, theirs, minimal = (
                1e6 * seconds / (length * size.n_chains)
                for seconds in clock.time_calls(*calls, n_repeats=n_repeats)
            )
            print_row(
                _format_setting(size, vectorized),
                f"{length:,}",
                ours,
                theirs,
                theirs / ours,
                minimal,
            )


def print_baselines(clock):
    print_table_header(
        "Other samplers",
        "µs per evaluation, and in brackets the compile time of a first run in seconds. PyMC and "
        "NumPyro compile their own density, so scalar and vectorized are the same to them. PyMC "
        "finds most of its compiled code on disk, after the first run on a machine.",
        "Setting", "demc_zs", "bumps DREAM", "PyMC DEMetropolisZ", "NumPyro AIES",
    )  # fmt: skip
    preparers = [
        _prepare_demc_zs,
        baselines.prepare_bumps,
        baselines.prepare_pymc,
        baselines.prepare_numpyro,
    ]
    for prepare in preparers:
        prepare(Size(8, 2), True, 20)()  # excludes imports from the compile time
    for size, vectorized, short_length in SETTINGS:
        calls, lengths, first_run_seconds = [], [], []
        for prepare in preparers:
            length = (
                clock.scale_length(20_000) // size.n_chains + 1
                if prepare is baselines.prepare_pymc
                else None
            )
            lengths.append(length or clock.scale_length(short_length))
            start_time = time.perf_counter()  # a compiler may be another process
            calls.append(prepare(size, vectorized, lengths[-1]))
            calls[-1]()
            first_run_seconds.append(time.perf_counter() - start_time)
        cells = []
        for prepare, length, first_seconds, best in zip(
            preparers, lengths, first_run_seconds, clock.time_calls(*calls), strict=True
        ):
            compiles = prepare in (baselines.prepare_pymc, baselines.prepare_numpyro)
            extra = f" ({max(first_seconds - best, 0):.2f} s)" if compiles else ""
            cells.append(f"{1e6 * best / (length * size.n_chains):.3g}{extra}")
        print_row(_format_setting(size, vectorized), *cells)
