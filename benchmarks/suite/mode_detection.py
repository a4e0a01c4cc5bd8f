"""Measures the detection rate of a narrow third mode, by the fraction of starts in its basin.

    python -m benchmarks.suite.mode_detection

Each target is three Gaussians with random centres, in 3, 5 or 8 dimensions. The narrow one has 30%
of the mass.
"""

import warnings

import numpy as np

import demetropolis as dm
from benchmarks.suite.targets import build_uniform_starts

BASIN_FRACTION_EDGES = (1e-4, 1e-3, 1e-2)
RUNS_PER_BIN = 100


def build_case(seed):
    """Return the model, the narrow mode's centre, and the fraction of starts in its basin.

    The fraction is 0, which excludes the case, if the two broad modes overlap.
    """
    rng, d = np.random.default_rng(seed), (3, 5, 8)[seed % 3]
    centres = np.vstack([rng.uniform(-6, 6, (2, d)), rng.uniform(-8, 8, (1, d))])
    sd = np.array([1, 1.3, rng.uniform(0.1, 0.4)])
    log_peaks = np.log([0.4, 0.3, 0.3]) - d * np.log(sd)

    def compute_log_terms(x):
        return log_peaks - 0.5 * np.sum((x[:, None] - centres) ** 2, axis=2) / sd**2

    model = dm.Model(
        lambda x: np.logaddexp.reduce(compute_log_terms(x), axis=1), d, vectorized=True
    )
    are_separated = np.linalg.norm(centres[0] - centres[1]) > 7
    starts = build_uniform_starts(-10, 10, d)(rng, 100_000)
    return model, centres[2], are_separated * np.mean(compute_log_terms(starts).argmax(1) == 2)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    sampler = dm.Ensemble(dm.auto().sampler, stages=[dm.Scout()], n_chains=4)
    found, seed = [[] for _ in BASIN_FRACTION_EDGES[1:]], 1000
    while min(map(len, found)) < RUNS_PER_BIN:
        model, centre, basin_fraction = build_case(seed := seed + 1)
        bin_index = np.searchsorted(BASIN_FRACTION_EDGES, basin_fraction) - 1
        if 0 <= bin_index < len(found) and len(found[bin_index]) < RUNS_PER_BIN:
            starts = build_uniform_starts(-10, 10, model.dimension)
            modes = dm.sample(model, sampler, 0, warmup=1, initial=starts, rng=seed).modes
            found[bin_index].append(
                any(np.linalg.norm(mode.point - centre) < 0.5 for mode in modes)
            )
    for low, high, detections in zip(
        BASIN_FRACTION_EDGES, BASIN_FRACTION_EDGES[1:], found, strict=False
    ):
        print(
            f"{low:.2%} to {high:.2%} of the starts: found in {sum(detections)} of {RUNS_PER_BIN}"
        )
