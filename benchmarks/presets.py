"""The published presets on real posteriors, and on two modes of unequal weight.

    POSTERIORDB=path/to/posteriordb python -m benchmarks.presets [--seeds 5] [--targets garch ...]

Prints a Markdown table, and exits with 1 if any run is unconverged or inaccurate.
"""

import argparse
import statistics
import sys
import warnings

import numpy as np

import demetropolis as dm
from benchmarks.suite.accuracy import MAX_CDF_ERROR, measure_accuracy
from benchmarks.suite.targets import CORE_TARGETS

POSTERIORS = ("kidiq", "ar5", "eight_schools", "garch", "lynx_hare")
MAX_WEIGHT_ERROR = 0.05


def run_preset(target, preset, seed, n_chains=None):
    model = dm.Model(target.log_density, target.dimension)
    until = dm.RHat(1.01) & dm.ESS(2000)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the table says what did not converge
        return dm.sample(
            model, preset(), until, n_chains=n_chains, initial=target.draw_starts, rng=seed,
            progress=False,
        )  # fmt: skip


def compute_cdf_error(target, result):
    return measure_accuracy(target, result.draws.swapaxes(0, 1))[1]


def compute_weight_error(target, result):
    return abs(np.mean(result.draws.mean(2) > 0) - 2 / 3)


def list_cases(name):
    """Return each table row's preset, number of chains, error function and maximum error."""
    if name == "two_modes":
        return [(dm.dream_zs, 16, compute_weight_error, MAX_WEIGHT_ERROR)]
    return [
        (preset, None, compute_cdf_error, MAX_CDF_ERROR) for preset in (dm.dream_zs, dm.demc_zs)
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--targets", nargs="+", default=[*POSTERIORS, "two_modes"])
    options = parser.parse_args()
    print(
        "| target | preset | accurate | maximum error | median evaluations |\n|---|---|---|---|---|"
    )
    has_failure = False
    for name in options.targets:
        target = CORE_TARGETS[name]()
        for preset, n_chains, compute_error, limit in list_cases(name):
            errors, costs, n_accurate = [], [], 0
            for seed in range(options.seeds):
                result = run_preset(target, preset, seed, n_chains)
                errors.append(compute_error(target, result))
                costs.append(result.n_evaluations)
                n_accurate += result.converged and errors[-1] <= limit
            has_failure |= n_accurate < options.seeds
            print(
                f"| {name} | {preset.__name__} | {n_accurate} of {options.seeds} | "
                f"{max(errors):.3f} | {statistics.median(costs):,.0f} |",
                flush=True,
            )
    return int(has_failure)


if __name__ == "__main__":
    sys.exit(main())
