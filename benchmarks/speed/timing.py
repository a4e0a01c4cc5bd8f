"""The clock, table printing, run sizes and standard normal model that all sections use."""

import math
import time
from typing import NamedTuple

import numpy as np

import demetropolis as dm


class Size(NamedTuple):
    """The number of chains and the dimension of a run."""

    n_chains: int
    dimension: int

    def __str__(self):
        return f"{self.n_chains:,} chains, {self.dimension}-D"

    def draw_starts(self):
        """Return one exact draw from the standard normal model for each chain."""
        return np.random.default_rng(0).standard_normal(self)


SIZES = SMALL, MEDIUM, LARGE = Size(8, 3), Size(32, 10), Size(320, 100)


class Clock(NamedTuple):
    """Times calls. If `quick`, runs are shortened and timed once."""

    quick: bool

    def scale_length(self, generations):
        """Return `generations`, reduced in quick mode."""
        return max(generations // 50, 20) if self.quick else generations

    def time_calls(self, *calls, n_repeats=3, timer=time.process_time):
        """Return each call's minimum seconds. Calls are interleaved, so all see the same load."""
        min_seconds = [math.inf] * len(calls)
        for _ in range(1 if self.quick else n_repeats):
            for index, call in enumerate(calls):
                start_time = timer()
                call()
                min_seconds[index] = min(min_seconds[index], timer() - start_time)
        return min_seconds


def compute_log_density(x):
    return -0.5 * x.dot(x)


def compute_log_densities(x):
    return -0.5 * np.vecdot(x, x)


def build_normal_model(dimension, vectorized=True):
    """Return a standard normal model, whose evaluation time is negligible."""
    return dm.Model(
        compute_log_densities if vectorized else compute_log_density,
        dimension,
        vectorized=vectorized,
    )


def run_sampler(model, sampler, until, n_chains, **options):
    """Call `dm.sample`, including its final convergence check, by default without warm-up."""
    options = {"warmup": 0, "rng": 1, "progress": False} | options
    return dm.sample(model, sampler, until, n_chains=n_chains, **options)


def print_table_header(title, note, *columns):
    """Print a section title, a note and the header of a table."""
    print(f"\n## {title}\n\n{note}\n")
    print_row(*columns)
    print("|---" * len(columns) + "|")


def print_row(*cells):
    """Print a row; floats get three significant digits, or all that come before the point."""
    texts = [_format_number(cell) if isinstance(cell, float) else str(cell) for cell in cells]
    print(f"| {' | '.join(texts)} |", flush=True)


def _format_number(value):
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:#.3g}"
