"""Measures the library's time and memory for simulator models.

`python -m benchmarks.simulator_overhead [N_OUTPUTS]` times the batched likelihoods, and then runs
the default sampler on a simulator with that many outputs (100,000 by default).
"""

import resource
import sys
import time

import numpy as np

import demetropolis as dm

N_ROWS, N_OBSERVATIONS = 5000, 730
PRIOR = dm.Real(0, 1)
NOISE_MODELS = {
    "Gaussian": dm.noise.Gaussian(PRIOR),
    "Gaussian, relative": dm.noise.Gaussian(PRIOR, PRIOR),
    "Gaussian, relative, AR(1)": dm.noise.Gaussian(PRIOR, PRIOR, PRIOR),
    "StudentT": dm.noise.StudentT(PRIOR, PRIOR),
    "LogNormal": dm.noise.LogNormal(PRIOR),
    "Poisson": dm.noise.Poisson(),
    "NegativeBinomial": dm.noise.NegativeBinomial(PRIOR),
}


def time_likelihoods():
    """Print the CPU time per output of each batched likelihood, and per point of `call`."""
    rng = np.random.default_rng(0)
    observed = 1.0 + rng.poisson(10, N_OBSERVATIONS)
    outputs = rng.uniform(5, 15, (N_ROWS, N_OBSERVATIONS))
    for name, noise in NOISE_MODELS.items():
        model = dm.SimulatorModel(
            lambda x: outputs[0], parameters={"x": PRIOR}, observed=observed, noise=noise
        )
        points = model.draw(rng, N_ROWS)
        model.call(points[:1])  # imports SciPy
        start_time = time.process_time()
        model.likelihood.compute_log_likelihood(outputs, points[:, 1:])
        batch_seconds = time.process_time() - start_time
        model.call(points)
        call_seconds = time.process_time() - start_time - batch_seconds
        print(
            f"{name:26}{1e9 * batch_seconds / outputs.size:6.1f} ns per output, batched;"
            f"{1e6 * call_seconds / N_ROWS:5.0f} µs per call"
        )


def measure_large_run(n_outputs):
    """Print the CPU time and peak memory of a default run with `n_outputs` observations."""
    times = np.linspace(0, 10, n_outputs)
    observed = 5 * np.exp(-0.4 * times) + np.random.default_rng(0).normal(0, 0.2, n_outputs)
    model = dm.SimulatorModel(
        lambda amount, rate: amount * np.exp(-rate * times),
        parameters={"amount": dm.Real(0, 20), "rate": dm.Real(0, 2)},
        observed=observed,
        noise=dm.noise.Gaussian(PRIOR),
    )
    start_time = time.process_time()
    result = dm.sample(model, rng=1, progress=False)
    seconds = time.process_time() - start_time
    peak_megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3  # kilobytes on Linux
    print(
        f"{result}: {seconds:.1f} s of CPU, {peak_megabytes:.0f} MB of memory, "
        f"{result.n_evaluations * observed.nbytes / 1e6:,.0f} MB of outputs"
    )


if __name__ == "__main__":
    time_likelihoods()
    measure_large_run(int(sys.argv[1]) if len(sys.argv) > 1 else 100_000)
