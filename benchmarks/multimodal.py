"""Mode weights under tempering and multiple tries, and which chains the warm-up checks reset.

Run as `python -m benchmarks.multimodal [tempering] [tries] [checks] [--seeds N]`.
"""

import argparse
import warnings

import numpy as np
from scipy import stats

import demetropolis as dm


def build_mixture(weights, means, sds):
    """Return the vectorized log density of spherical Gaussians centred on the diagonal."""
    weights, means, sds = (np.array(part, float)[:, None] for part in (weights, means, sds))

    def compute_log_density(x):
        squares = ((x - means[..., None]) ** 2).sum(2)
        terms = np.log(weights) - x.shape[1] * np.log(sds) - squares / (2 * sds**2)
        return np.logaddexp.reduce(terms)

    return compute_log_density


def compute_mode_weights(draws, means):
    """Return the fraction of `draws` that is nearest to each of `means`."""
    nearest = np.abs(draws.mean(-1)[..., None] - means).argmin(-1)
    return np.bincount(nearest.ravel(), minlength=len(means)) / nearest.size


def measure_tempering(n_seeds):
    """Two modes in 10-D, every chain started in the smaller; default settings."""
    model = dm.Model(
        build_mixture([1 / 3, 2 / 3], [-5, 5], [1, 1]),
        parameters={"x": dm.Real(shape=10, prior=stats.norm(0, 10))},
        vectorized=True,
    )
    ensemble = dm.Ensemble(dm.demc_zs().sampler, tempering=dm.Tempering())
    for seed in range(n_seeds or 4):
        result = dm.sample(
            model, ensemble, initial=lambda rng, n: rng.normal(-5, 1, (n, 10)), rng=seed
        )
        report = result.reports["tempering"]
        weight = compute_mode_weights(result.draws, [-5, 5])[1]
        print(
            f"tempering, seed {seed}: weight {weight:.3f} (0.667), "
            f"{len(report['temperatures'])} rungs, swap rates {min(report['swap_rates']):.2f} to "
            f"{max(report['swap_rates']):.2f}, {report['round_trips']} round trips, warm-up "
            f"{result.n_warmup:,}, {result.n_evaluations:,} evaluations, "
            f"converged {result.converged}",
            flush=True,
        )


def measure_tries(n_seeds):
    """Three modes in 25-D, with the starts spread evenly around them."""
    means = np.array([10, 5, -5])
    model = dm.Model(build_mixture([3 / 6, 2 / 6, 1 / 6], means, [1, 1, 1]), 25, vectorized=True)

    def draw_starts(rng, n):
        return rng.normal(means[np.arange(n) % 3, None], 3, (n, 25))

    for seed in range(n_seeds or 2):
        result = dm.sample(
            model, dm.mt_dream_zs(), 10_000, warmup=6000, n_chains=48, initial=draw_starts, rng=seed
        )
        weights = compute_mode_weights(result.draws, means)
        print(
            f"mt_dream_zs, seed {seed}: weights {weights.round(3)} "
            f"(0.5, 0.333, 0.167), {result.n_evaluations:,} evaluations",
            flush=True,
        )


def measure_checks(n_seeds):
    """Eight chains in 5-D, one of which starts in a second mode."""
    n_seeds = n_seeds or 20
    cases = {  # the second mode's mass, mean and sd; the first has mean 0 and sd 1
        "broad, 20% of the mass": (0.2, 150, 20),
        "narrow, 20% of the mass": (0.2, 30, 0.01),
        "negligible and low": (1e-12, 30, 1),
        "negligible, narrow and high": (1e-8, 30, 0.01),
    }
    stages = {
        "default checks": [dm.OutlierCheck(), dm.StuckCheck()],
        "published rule": [dm.OutlierCheck(negligible=None)],
    }
    for case, (mass, mean, sd) in cases.items():
        model = dm.Model(build_mixture([1 - mass, mass], [0, mean], [1, sd]), 5, vectorized=True)
        for name, warmup_stages in list(stages.items())[: 2 if sd > 1 else 1]:
            # No jumps between the modes, so that only a check can empty one.
            ensemble = dm.Ensemble(dm.DifferentialEvolution(jump=0), None, stages=warmup_stages)
            n_moved = 0
            for seed in range(n_seeds):
                initial = np.random.default_rng(seed).standard_normal((8, 5))
                initial[0] = mean + sd * initial[0]
                result = dm.sample(model, ensemble, 1, warmup=800, initial=initial, rng=seed)
                n_moved += any(report["moved"] for report in result.reports.values())
            print(f"{case}, {name}: a chain was moved in {n_moved} of {n_seeds} runs", flush=True)


if __name__ == "__main__":
    parts = {
        part.__name__.removeprefix("measure_"): part
        for part in (measure_tempering, measure_tries, measure_checks)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"some of {', '.join(parts)}; by default all")
    parser.add_argument("--seeds", type=int)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", dm.ConvergenceWarning)
    for name in arguments.parts or parts:
        parts[name](arguments.seeds)
