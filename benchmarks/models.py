"""Known answers for bounds, priors and integers, over many seeds: `python -m benchmarks.models`."""

import numpy as np
from scipy import stats

import demetropolis as dm

N_SEEDS = 20
SAMPLERS = {"default": dm.auto, "dream_zs": dm.dream_zs}
COUNTS = np.arange(1, 7)


def compute_pair_log_density(x):
    return -(x[0] ** 2 - 1.8 * x[0] * x[1] + x[1] ** 2) / (2 * 0.19)


# By name: a model, and the exact mean of its first parameter.
CASES = {
    "half-normal prior": (
        dm.Model(lambda s: 0.0, parameters={"s": stats.halfnorm()}),
        np.sqrt(2 / np.pi),
    ),
    "pair with correlation 0.9, truncated to [0, 10]²": (
        dm.Model(compute_pair_log_density, bounds=[(0, 10)] * 2),
        1.9 / (2 * np.sqrt(2 * np.pi)) / (0.25 + np.arcsin(0.9) / (2 * np.pi)),
    ),
    "flat likelihood, beta(0.5, 3) prior": (
        dm.Model(lambda p: 0.0, parameters={"p": stats.beta(0.5, 3)}),
        1 / 7,
    ),
    "exp(-10⁴ x) on [0, 1]": (dm.Model(lambda x: -1e4 * x[0], bounds=[(0, 1)]), 1e-4),
    "integer from 1 to 6, with weight k": (
        dm.Model(lambda k: np.log(k), parameters={"k": dm.Integer(1, 6)}),
        np.average(COUNTS, weights=COUNTS),
    ),
}


def collect_batch_sizes(sampler):
    """Return the batch sizes that a model receives when proposals often round onto a bound."""
    sizes = set()

    def compute_log_likelihood(p, m):
        sizes.add(len(p))
        return -0.5 * np.sum(m**2, axis=1)

    parameters = {"p": stats.beta(0.1, 0.1), "m": dm.Real(shape=3)}
    model = dm.Model(compute_log_likelihood, parameters=parameters, vectorized=True)
    dm.sample(model, sampler, rng=0, progress=False)
    return sorted(sizes)


def main():
    print(f"| Target | Exact mean | {' | '.join(SAMPLERS)} |\n|---|---|---|---|")
    for name, (model, exact) in CASES.items():
        cells = []
        for preset in SAMPLERS.values():
            runs = (dm.sample(model, preset(), rng=seed, progress=False) for seed in range(N_SEEDS))
            means = [run.draws[..., 0].mean() for run in runs]
            cells.append(f"{np.mean(means):.4g} ± {stats.sem(means):.1g}")
        print(f"| {name} | {exact:.4g} | {' | '.join(cells)} |")
    for name, preset in SAMPLERS.items():
        print(f"Batch sizes, {name}: {collect_batch_sizes(preset())}")


if __name__ == "__main__":
    main()
