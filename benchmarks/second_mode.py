"""Measures how often the search finds a narrow second mode while all other starts agree.

    python -m benchmarks.second_mode [RUNS]

Each target has a main mode and a narrow Gaussian with half of the mass, at random centers in
[-10, 10]^d with d from 2 to 10. A start counts as leading to the narrow mode if that mode's
density is the higher one all along the line from the start to its center.
"""

import itertools
import sys
import warnings

import numpy as np

import demetropolis as dm

BASIN_FRACTION_RANGES = ((0.0005, 0.002), (0.002, 0.005), (0.005, 0.01), (0.01, 0.03))
DEGREES_OF_FREEDOM = 30
N_STARTS, N_SEGMENT_POINTS = 20_000, 8


def compute_gaussian(z):
    return -0.5 * (z**2).sum(1)


def compute_student(z):
    return -(DEGREES_OF_FREEDOM + z.shape[1]) / 2 * np.log1p((z**2).sum(1) / DEGREES_OF_FREEDOM)


def compute_banana(z):
    return compute_gaussian(np.column_stack([z[:, 0], z[:, 1] + 0.2 * z[:, 0] ** 2, z[:, 2:]]))


MAIN_MODES = {"Gaussian": compute_gaussian, "Student t": compute_student, "curved": compute_banana}


def build_case(compute_main, seed):
    """Return the model, the narrow mode's center, and the fraction of starts in its basin."""
    rng = np.random.default_rng(seed)
    d, sd = int(rng.integers(2, 11)), rng.uniform(0.05, 0.6)
    main_center, center = rng.uniform(-6, 6, (2, d))
    whitening = np.linalg.qr(rng.standard_normal((d, d)))[0] * rng.uniform(0.7, 1.4, d)
    log_peak = np.linalg.slogdet(whitening)[1]

    def compute_log_terms(x):
        narrow = compute_gaussian((x - center) / sd) - d * np.log(sd)
        return compute_main((x - main_center) @ whitening) + log_peak, narrow

    model = dm.Model(
        lambda x: np.logaddexp(*compute_log_terms(x)), bounds=[(-10, 10)] * d, vectorized=True
    )
    starts = rng.uniform(-10, 10, (N_STARTS, d))
    for _ in range(N_SEGMENT_POINTS):
        starts = center + 0.75 * (starts[np.less(*compute_log_terms(starts))] - center)
    return model, center, len(starts) / N_STARTS


def is_mode_found(model, center, seed):
    # One start suffices for the stage that follows a discovery, which is not measured here.
    sampler = dm.Ensemble(dm.auto().sampler, stages=[dm.Scout(multimodal_starts=1)], n_chains=4)
    modes = dm.sample(model, sampler, 0, warmup=1, rng=seed, progress=False).modes
    return any(np.linalg.norm(mode.point - center) < 0.5 for mode in modes)


def count_detections(compute_main, run_count):
    """Return the number of detections in `run_count` runs, for each range of basin fractions."""
    found = [[] for _ in BASIN_FRACTION_RANGES]
    for seed in itertools.count():
        model, center, fraction = build_case(compute_main, seed)
        for runs, (low, high) in zip(found, BASIN_FRACTION_RANGES, strict=True):
            if low <= fraction < high and len(runs) < run_count:
                runs.append(is_mode_found(model, center, seed))
        if min(map(len, found)) == run_count:
            return [sum(runs) for runs in found]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    run_count = int(sys.argv[1]) if len(sys.argv) > 1 else 100
    print("| Main mode |", " | ".join(f"{a:.2%} to {b:.2%}" for a, b in BASIN_FRACTION_RANGES), "|")
    for name, compute_main in MAIN_MODES.items():
        counts = count_detections(compute_main, run_count)
        print(f"| {name} |", " | ".join(f"{count} of {run_count}" for count in counts), "|")
