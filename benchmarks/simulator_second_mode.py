"""Measures how often `Emulation` finds a second mode to which few starts lead.

    python -m benchmarks.simulator_second_mode [RUNS] [SCREENED]

Each simulator has 2 to 8 inputs in [0, 1], and one combination of its outputs has two roots. In a
"corner", that is a smooth function of the sum of the inputs, whose second root few starts reach.
In a "slab", it changes only within a narrow range of one input, and gives no sign of it elsewhere.
"""

import sys
import warnings

import numpy as np

import demetropolis as dm

BASIN_FRACTIONS = 0.005, 0.02
N_OUTPUTS, NOISE_SD = 30, 0.002


def build_case(kind, fraction, seed):
    """Return the model, and a function that tells whether inputs are in the rare basin."""
    rng = np.random.default_rng(seed)
    d = int(rng.integers(2, 9))
    mixing = rng.standard_normal((N_OUTPUTS, d))
    boundary = np.quantile(rng.random((20_000, d)).mean(1), 1 - fraction)
    offset, center = (1 - boundary) / 2, rng.uniform(0.6, 0.9)

    def simulate(x):
        if kind == "corner":
            first, others = 10 * ((x.mean() - boundary) ** 2 - offset**2), np.diff(x)
        else:
            bump = np.exp(-((3 * (x[0] - center) / fraction) ** 2))
            first, others = (x[0] - 0.3) * (1 - bump), x[1:] - 0.4
        return mixing @ np.append(first, others + 0.3 * others**2)

    model = dm.SimulatorModel(
        simulate,
        parameters={"x": dm.Real(0, 1, shape=d)},
        observed=NOISE_SD * rng.standard_normal(N_OUTPUTS),
        noise=dm.noise.Gaussian(sd=NOISE_SD),
    )
    return model, lambda x: x.mean() > boundary if kind == "corner" else x[0] > 0.5


def search_modes(kind, fraction, seed, n_screened):
    """Return whether the rare mode was found, and the number of calls."""
    model, is_rare = build_case(kind, fraction, seed)
    sampler = dm.demc_zs(search=dm.Emulation(screened_simulations=n_screened))
    result = dm.sample(model, sampler, 0, warmup=1, rng=seed, progress=False)
    highest = max(mode.log_density for mode in result.modes)
    rare = [mode for mode in result.modes if is_rare(mode.point)]
    return any(mode.log_density > highest - 5 for mode in rare), result.n_evaluations


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    run_count, n_screened = map(int, [*sys.argv[1:], *("40", "1000")[len(sys.argv) - 1 :]])
    for kind in ("corner", "slab"):
        for fraction in BASIN_FRACTIONS:
            runs = [search_modes(kind, fraction, seed, n_screened) for seed in range(run_count)]
            found, calls = zip(*runs, strict=True)
            print(
                f"{kind} {fraction:.1%}: {sum(found)} of {run_count}, {np.median(calls):.0f} calls"
            )
