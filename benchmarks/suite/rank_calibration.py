"""Simulation-based calibration of the default sampler (Talts et al. 2018).

    python -m benchmarks.suite.rank_calibration [RUNS] [simulator]

Parameters are drawn from their priors and data from a logistic growth curve. If the sampler is
correct, the true value's rank among the posterior's draws is uniform.
"""

import sys

import numpy as np
from scipy import stats

import demetropolis as dm

PRIORS = {
    "capacity": stats.lognorm(0.7, scale=10),
    "rate": stats.lognorm(0.6, scale=0.7),
    "start": stats.uniform(0.1, 1.9),
    "sd": stats.lognorm(0.5, scale=0.5),
}
TIMES = np.arange(8.0)
N_BINS = 10


def simulate_growth(capacity, rate, start):
    return capacity / (1 + (capacity / start - 1) * np.exp(-rate * TIMES))


def compute_ranks(seed, is_simulator):
    """Return the true values' fractional ranks, whether the run converged, and its cost."""
    rng = np.random.default_rng(seed)
    truth = np.array([prior.rvs(random_state=rng) for prior in PRIORS.values()])
    data = simulate_growth(*truth[:3]) + truth[3] * rng.standard_normal(len(TIMES))

    def compute_log_likelihood(capacity, rate, start, sd):
        residuals = (data - simulate_growth(capacity, rate, start)) / sd
        return -0.5 * np.sum(residuals**2) - len(data) * np.log(sd)

    model = dm.Model(compute_log_likelihood, parameters=PRIORS)
    if is_simulator:
        inputs = {name: prior for name, prior in PRIORS.items() if name != "sd"}
        noise = dm.noise.Gaussian(PRIORS["sd"])
        model = dm.SimulatorModel(simulate_growth, parameters=inputs, observed=data, noise=noise)
    result = dm.sample(model, rng=rng, progress=False)
    return (result.draws < truth).mean((0, 1)), result.converged, result.n_evaluations


if __name__ == "__main__":
    np.seterr(all="ignore")
    run_count = int(sys.argv[1]) if sys.argv[1:] else 300
    runs = [compute_ranks(seed, "simulator" in sys.argv) for seed in range(run_count)]
    ranks, converged, costs = map(np.array, zip(*runs, strict=True))
    print(f"{converged.sum()} of {len(runs)} converged; median {np.median(costs):,.0f} evaluations")
    for name, column in zip(PRIORS, ranks.T, strict=True):
        counts = np.histogram(column, N_BINS, (0, 1))[0]
        print(f"{name:9} {counts}  chi-squared p = {stats.chisquare(counts).pvalue:.2f}")
