"""The overhead of each sampler, kind of model and run option."""

import contextlib
import functools
import io
import itertools
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from scipy import stats

import demetropolis as dm
from benchmarks.speed.timing import (
    LARGE,
    SIZES,
    Size,
    build_normal_model,
    compute_log_densities,
    compute_log_density,
    print_row,
    print_table_header,
    run_sampler,
)

FAMILIES = [
    stats.norm(0, 10),
    stats.halfnorm(),
    stats.lognorm(0.5),
    stats.uniform(0, 5),
    stats.loguniform(0.1, 10),
    stats.expon(),
    stats.gamma(2),
    stats.beta(2, 5),
    stats.t(4),
    stats.halfcauchy(),
]


class CustomWalk(dm.Proposal):
    def propose(self, x, donors, rng):
        return x + rng.standard_normal(x.shape) / x.shape[1] ** 0.5, 0.0


class CustomChainWalk(dm.ChainProposal):
    def propose_one(self, x, donors, rng):
        return x + rng.standard_normal(len(x)) / len(x) ** 0.5, 0.0


def _build_samplers(d):
    de = dm.DifferentialEvolution()
    blocks = [dm.Block(de, range(d // 2)), dm.Block(de, range(d // 2, d))]
    return {
        "DifferentialEvolution": de,
        "Snooker": dm.Snooker(),
        "Subspace": dm.Subspace(),
        "RandomWalk": dm.RandomWalk(),
        "AdaptiveMetropolis": dm.AdaptiveMetropolis(),
        "A user's Proposal": CustomWalk(),
        "A user's ChainProposal": CustomChainWalk(),
        "Gamma from a distribution": dm.DifferentialEvolution(gamma=stats.uniform(0.1, 0.5)),
        "Nested schemes": dm.Scheme([dm.Scheme([de, dm.Snooker()]), dm.RandomWalk()]),
        "Two blocks in turn": dm.Scheme(blocks, in_turn=True),
        "MultipleTry": dm.MultipleTry(de),
        "demc": dm.demc(search=None),
        "demc_zs": dm.demc_zs(search=None),
        "dream": dm.dream(search=None),
        "dream_zs": dm.dream_zs(search=None),
        "mt_dream_zs": dm.mt_dream_zs(search=None),
        "Tempering, 4 rungs": dm.Ensemble(de, tempering=dm.Tempering(rungs=4)),
        "Annealing": dm.Ensemble(de, stages=[dm.Annealing()]),
        "StuckCheck": dm.Ensemble(de, stages=[dm.StuckCheck()]),
    }


def _measure_microseconds(clock, run, **options):
    """Return the microseconds per evaluation of the call `run`."""
    counts = []
    (seconds,) = clock.time_calls(lambda: counts.append(run().n_evaluations), **options)
    return 1e6 * seconds / counts[0]


def _prepare_short_run(clock, size, model, sampler, **options):
    """Return a call that runs equally many generations of warm-up and of sampling."""
    length = clock.scale_length(50 if size == LARGE else 300)
    return functools.partial(
        run_sampler, model, sampler, length, size.n_chains, warmup=length, **options
    )


def print_samplers(clock):
    sizes = Size(12, 3), *SIZES[1:]  # the fewest live chains that DREAM takes
    print_table_header(
        "Samplers", "µs per evaluation; half of each run is warm-up.", "Sampler", *sizes
    )
    by_size = {size: _build_samplers(size.dimension) for size in sizes}
    for name in by_size[LARGE]:
        runs = [
            _prepare_short_run(clock, s, build_normal_model(s.dimension), by_size[s][name])
            for s in sizes
        ]
        print_row(name, *(_measure_microseconds(clock, run) for run in runs))

    print_table_header(
        "The default sampler",
        "`dm.sample(model)` to its end, on heavy tails with scales from 0.01 to 100.",
        "Dimension", "Evaluations", "Seconds", "µs per evaluation",
    )  # fmt: skip
    for d in (3,) if clock.quick else (3, 10, 30):
        scales = np.logspace(-2, 2, d)
        model = dm.Model(
            lambda x, scales=scales: -4 * np.log1p((x / scales) ** 2 / 7).sum(1), d, vectorized=True
        )
        start_time = time.process_time()
        count = dm.sample(model, rng=1, progress=False).n_evaluations
        seconds = time.process_time() - start_time
        print_row(d, f"{count:,}", seconds, 1e6 * seconds / count)


def _compute_flat_likelihood(p0, **others):
    return np.zeros(len(p0))


def _build_named_model(priors, function=_compute_flat_likelihood, vectorized=True):
    parameters = {f"p{index}": prior for index, prior in enumerate(priors)}
    return dm.Model(function, parameters=parameters, vectorized=vectorized)


def _build_models(d):
    families = list(itertools.islice(itertools.cycle(FAMILIES), d))
    batched = functools.partial(dm.Model, dimension=d, vectorized=True)
    return {
        "Vectorized": build_normal_model(d),
        "Scalar": build_normal_model(d, vectorized=False),
        "One bound each": batched(compute_log_densities, bounds=(0, None)),
        "Two bounds each": batched(compute_log_densities, bounds=(-1, 2)),
        "Integers": _build_named_model([dm.Integer(0, 20)] * d),
        "Named priors, vectorized": _build_named_model(families),
        "Named priors, scalar": _build_named_model(families, lambda **_: 0.0, vectorized=False),
        "One array with a prior": _build_named_model([dm.Real(shape=d, prior=stats.norm())]),
        "Derived quantities, vectorized": batched(
            lambda x: (compute_log_densities(x), {"twice": 2 * x})
        ),
        "Derived quantities, scalar": dm.Model(
            lambda x: (compute_log_density(x), {"twice": 2 * x}), d
        ),
        "NaN on one side": batched(
            lambda x: np.where(x[:, 0] > 1, np.nan, compute_log_densities(x))
        ),
    }


def print_models(clock):
    print_table_header("Models", "µs per evaluation under demc_zs.", "Model", *SIZES)
    by_size = {size: _build_models(size.dimension) for size in SIZES}
    for name in by_size[LARGE]:
        runs = [
            _prepare_short_run(clock, size, by_size[size][name], dm.demc_zs(search=None))
            for size in SIZES
        ]
        print_row(name, *(_measure_microseconds(clock, run) for run in runs))


def print_priors(clock):
    print_table_header(
        "Ten priors",
        "µs per generation, with the transforms of bounded priors.",
        "Priors", "Chains", "Added to a generation", "SciPy's logpdf alone",
    )  # fmt: skip
    cases = {
        "Normals": [stats.norm(index, 1 + index) for index in range(10)],
        "Common families": FAMILIES,
        "Evaluated by SciPy": [stats.gumbel_r(index) for index in range(10)],
    }
    length, move = clock.scale_length(500), dm.DifferentialEvolution()
    for (name, distributions), n_chains in itertools.product(cases.items(), (4, 32)):
        model, flat_model = _build_named_model(distributions), _build_named_model([dm.Real()] * 10)
        pairs = list(
            zip(distributions, model.draw(np.random.default_rng(0), n_chains).T, strict=True)
        )
        with_priors, without_priors, scipy_seconds = clock.time_calls(
            *(
                functools.partial(run_sampler, m, move, length, n_chains)
                for m in (model, flat_model)
            ),
            lambda pairs=pairs: [prior.logpdf(column) for prior, column in pairs * length],
        )
        print_row(
            name,
            n_chains,
            1e6 * (with_priors - without_priors) / length,
            1e6 * scipy_seconds / length,
        )


def print_options(clock):
    print_table_header(
        "Options of a run",
        "µs per evaluation under demc_zs, on a scalar model. This is wall time, since disks and "
        "workers make the caller wait, and it includes opening the file or starting the pool. "
        "`python -m benchmarks.workers` measures what workers gain on a slow model.",
        "Option", *SIZES,
    )  # fmt: skip
    with tempfile.TemporaryDirectory() as directory, ThreadPoolExecutor(2) as threads:
        paths = (Path(directory, f"{index}.db") for index in itertools.count())
        cases = {
            "None": dict,
            "callback": lambda: {"callback": lambda run: run.draws},
            "progress": lambda: {"progress": True},
            "keep_warmup": lambda: {"keep_warmup": True},
            "thin=5": lambda: {"thin": 5},
            "checkpoint": lambda: {"checkpoint": next(paths)},
            "workers, 2 threads": lambda: {"workers": threads},
            "workers, 2 processes": lambda: {"workers": 2},
        }
        for name, options in cases.items():
            runs = [functools.partial(_run_without_stderr, clock, size, options) for size in SIZES]
            print_row(
                name,
                *(
                    _measure_microseconds(clock, r, n_repeats=2, timer=time.perf_counter)
                    for r in runs
                ),
            )


def _run_without_stderr(clock, size, options):
    with contextlib.redirect_stderr(io.StringIO()):
        model = build_normal_model(size.dimension, vectorized=False)
        return _prepare_short_run(clock, size, model, dm.demc_zs(search=None), **options())()
