"""Counts wrong answers on targets where chains can converge without part of the mass.

    python -m benchmarks.missing_mass [TARGET ...] [--seeds 1-20]

A run is wrong if it reports convergence, and a marginal CDF or that of the log density differs from
that of exact draws by more than 0.1.
"""

import argparse
import collections
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import stats

import demetropolis as dm
from benchmarks.suite.score import parse_seeds

MAX_CDF_ERROR = 0.1
N_EXACT_DRAWS = 20_000


class Case(NamedTuple):
    model: dm.Model
    exact_draws: np.ndarray
    build_sampler: Callable = dm.auto
    budget: int = 150_000


def build_mixture(centers, sds, weights=None, rotate=False, step=None, **options):
    """Return Gaussians in [-10, 10]^d. `step` rounds the log density, as a text output would."""
    rng, centers = np.random.default_rng(0), np.array(centers, float)
    (k, d), weights = centers.shape, np.array(weights or [1] * len(centers), float)
    factors = np.array([np.diag(np.broadcast_to(sd, d)) for sd in sds], float)
    if rotate:
        factors = np.linalg.qr(rng.standard_normal((k, d, d)))[0] @ factors
    inverses = np.linalg.inv(factors)
    log_peaks = np.log(weights) - np.linalg.slogdet(factors)[1]

    def compute_log_density(x):
        whitened = np.einsum("kij,nkj->nki", inverses, x[:, None] - centers)
        values = np.logaddexp.reduce(log_peaks - 0.5 * (whitened**2).sum(2), axis=1)
        return values if step is None else step * np.round(values / step)

    labels = rng.choice(k, N_EXACT_DRAWS, p=weights / weights.sum())
    noise = np.einsum("nij,nj->ni", factors[labels], rng.standard_normal((N_EXACT_DRAWS, d)))
    model = dm.Model(compute_log_density, bounds=[(-10, 10)] * d, vectorized=True)
    return Case(model, centers[labels] + noise, **options)


def build_ridge(d, sd, compute_crest):
    """Return a normal x[0] with `sd`, and an x[1] within 1 of `compute_crest(x[0])`."""

    def compute_log_density(x):
        residual = x[:, 1] - compute_crest(x[:, 0])
        return -0.5 * ((x[:, 0] / sd) ** 2 + residual**2 + (x[:, 2:] ** 2).sum(1))

    draws = np.random.default_rng(0).standard_normal((N_EXACT_DRAWS, d))
    draws[:, 0] *= sd
    draws[:, 1] += compute_crest(draws[:, 0])
    return Case(dm.Model(compute_log_density, d, vectorized=True), draws)


def build_sentinel(sentinel, d, half_width):
    """Return a narrow Gaussian in a small box, outside which the model returns `sentinel`."""
    sd = half_width / 5

    def compute_log_density(x):
        is_inside = np.abs(x - 0.3).max(1) < half_width
        return np.where(is_inside, -0.5 * (((x - 0.3) / sd) ** 2).sum(1), sentinel)

    draws = np.random.default_rng(0).normal(0.3, sd, (N_EXACT_DRAWS, d))
    return Case(dm.Model(compute_log_density, bounds=[(0, 1)] * d, vectorized=True), draws)


def build_binary_patterns(patterns, penalty):
    """Return binary vectors that lose `penalty` nats per bit by which they miss a pattern."""
    rng, patterns = np.random.default_rng(0), np.array(patterns)

    def compute_log_density(bits):
        return np.logaddexp.reduce(-penalty * (bits[:, None] != patterns).sum(2), axis=1)

    parameters = {"bits": dm.Integer(0, 1, shape=patterns.shape[1])}
    draws = patterns[rng.integers(len(patterns), size=N_EXACT_DRAWS)]
    flips = rng.random(draws.shape) < 1 / (1 + np.exp(penalty))
    return Case(
        dm.Model(compute_log_density, parameters=parameters, vectorized=True), draws ^ flips
    )


def draw_centers(count, d):
    return np.random.default_rng(count).uniform(-8, 8, (count, d))


CASES = {
    "second_mode_3d": lambda: build_mixture([[2] * 3, [-5] * 3], [1, 0.15], [2, 1]),
    "second_mode_rotated": lambda: build_mixture(
        [[-2] * 6, [5] * 6], [np.geomspace(0.7, 1.5, 6), 0.35], rotate=True
    ),
    "second_mode_rounded": lambda: build_mixture([[-3] * 3, [4] * 3], [1, 0.2], step=0.1),
    "parabola_4d": lambda: build_ridge(4, 200, lambda x: 0.05 * x**2),
    "parabola_16d": lambda: build_ridge(16, 60, lambda x: 5 - 0.1 * x**2),
    "hyperbola_3d": lambda: build_ridge(3, 80, lambda x: 2 * np.hypot(x, 3)),
    "spike_8d": lambda: build_mixture(np.zeros((2, 8)), [1, 0.03]),
    "spike_off_center": lambda: build_mixture(np.full((2, 3), 4), [1, 0.001], [2, 1]),
    "spike_in_three_of_six": lambda: build_mixture(np.ones((2, 6)), [1, [0.005] * 3 + [1] * 3]),
    "sixty_modes": lambda: build_mixture(draw_centers(60, 3), [0.08] * 60),
    "budget_in_search": lambda: build_mixture(draw_centers(20, 6), [0.3] * 20, budget=5000),
    "mirrored_bits": lambda: build_binary_patterns([[0, 1] * 4, [1, 0] * 4], 12.0),
    "three_bit_patterns": lambda: build_binary_patterns(np.repeat(np.eye(3, dtype=int), 5, 1), 8.0),
    "sentinel_9999": lambda: build_sentinel(-9999.0, 4, 0.07),
    "sentinel_1e100": lambda: build_sentinel(-1e100, 2, 0.2),
    "demc_two_modes": lambda: build_mixture(
        [[-4] * 3, [4] * 3], [0.5, 0.5], build_sampler=dm.demc, budget=60_000
    ),
    "mt_dream_zs_two_modes": lambda: build_mixture(
        [[-3] * 4, [3] * 4], [0.6, 0.6], build_sampler=dm.mt_dream_zs, budget=60_000
    ),
}


def run_case(case, seed):
    """Return "right", "wrong" or "unconverged", and the number of evaluations."""
    until = dm.Converged() | dm.MaxEvaluations(case.budget)
    result = dm.sample(case.model, case.build_sampler(), until, rng=seed, progress=False)
    if not result.converged:
        return "unconverged", result.n_evaluations
    samples = result.flat(), case.exact_draws
    columns = [np.column_stack([x, case.model.call(x * 1.0).values]) for x in samples]
    error = stats.ks_2samp(*columns, method="asymp").statistic.max()
    return "right" if error < MAX_CDF_ERROR else "wrong", result.n_evaluations


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", default=list(CASES))
    parser.add_argument("--seeds", type=parse_seeds, default="1-5")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    print("| Target | Median evaluations | Right | Wrong | Unconverged |\n|---|---|---|---|---|")
    for name in arguments.targets:
        case = CASES[name]()
        outcomes, costs = zip(*(run_case(case, seed) for seed in arguments.seeds), strict=True)
        counts = collections.Counter(outcomes)
        cells = " | ".join(str(counts[outcome]) for outcome in ("right", "wrong", "unconverged"))
        print(f"| {name} | {np.median(costs):,.0f} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
