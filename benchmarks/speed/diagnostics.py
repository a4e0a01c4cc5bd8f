"""The time of convergence checks during a run, and of diagnostics and export after it."""

import functools
import time
from unittest import mock

import demetropolis as dm
from benchmarks.speed.timing import (
    MEDIUM,
    Size,
    build_normal_model,
    print_row,
    print_table_header,
    run_sampler,
)
from demetropolis import diagnostics

_RULES = {
    "Converged()": dm.Converged(),
    "RHat()": dm.RHat(),
    "ESS()": dm.ESS(),
    "MCSE()": dm.MCSE(),
    "Coverage()": dm.Coverage(),
    "Geweke()": dm.Geweke(),
    "RHat() & ESS()": dm.RHat() & dm.ESS(),
    "Converged(1.002, 10_000)": dm.Converged(1.002, 10_000),
    "A count of 3,000": 3000,
}


def _measure_check_fraction(clock, size, until):
    check_seconds, assess = [], dm.StatisticalRule.assess

    def assess_with_timer(*arguments, **options):
        start_time = time.process_time()
        decision = assess(*arguments, **options)
        check_seconds.append(time.process_time() - start_time)
        return decision

    if clock.quick and not isinstance(until, int):
        until |= dm.MaxIterations(300)
    with mock.patch.object(dm.StatisticalRule, "assess", assess_with_timer):
        run = functools.partial(
            run_sampler,
            build_normal_model(size.dimension),
            dm.demc_zs(search=None),
            until,
            size.n_chains,
        )
        (seconds,) = clock.time_calls(run, n_repeats=1)
    return f"{sum(check_seconds) / seconds:.1%} of {seconds:.2f} s"


def print_rules(clock):
    sizes = Size(4, 3), Size(4, 10), MEDIUM, Size(32, 30), Size(4, 50)
    print_table_header(
        "Stopping rules",
        "The fraction of a demc_zs run that is spent in convergence checks, on a model whose "
        "evaluation time is negligible.",
        "Rule", *sizes,
    )  # fmt: skip
    _measure_check_fraction(clock, MEDIUM, 200)  # excludes the one-time costs of a first check
    for name, until in _RULES.items():
        # The strictest rule would take a gigabyte of draws in 50 dimensions.
        rule_sizes = sizes[:-1] if getattr(until, "ess", 0) > 1000 else sizes
        cells = [_measure_check_fraction(clock, size, until) for size in rule_sizes]
        print_row(name, *cells, *[""] * (len(sizes) - len(rule_sizes)))


def print_results(clock):
    shapes = [(4, clock.scale_length(n), d) for n, d in ((1000, 3), (10_000, 10), (100_000, 10))]
    print_table_header(
        "Diagnostics, summary and export",
        "Milliseconds, by (chain, draw, dimension).",
        "Call",
        *shapes,
    )
    runs = [
        run_sampler(build_normal_model(d), dm.demc_zs(search=None), n, chains)
        for chains, n, d in shapes
    ]
    names = "rhat", "ess_bulk", "ess_tail", "mcse", "coverage", "coverage_curve", "geweke"
    calls = {
        f"diagnostics.{name}": lambda result, name=name: getattr(diagnostics, name)(result.draws)
        for name in (*names, "geweke_series")
    } | {
        "diagnostics.rhat_nested": lambda result: diagnostics.rhat_nested(result.draws, 2),
        "summary": lambda result: str(result.summary()),
        "drop": lambda result: result.drop(10),
        "flat": lambda result: result.flat(),
        "to_xarray": lambda result: result.to_xarray(),
        "to_arviz": lambda result: result.to_arviz(),
    }
    for name, call in calls.items():
        seconds = clock.time_calls(
            *(functools.partial(call, result) for result in runs), n_repeats=2
        )
        print_row(name, *(1e3 * value for value in seconds))
    others = [
        run_sampler(build_normal_model(d), dm.demc_zs(search=None), n, chains, rng=2)
        for chains, n, d in shapes
    ]
    combine_calls = [functools.partial(dm.combine, pair) for pair in zip(runs, others, strict=True)]
    print_row("combine", *(1e3 * value for value in clock.time_calls(*combine_calls, n_repeats=2)))
