"""Fits a decay curve to noisy measurements, with nothing to tune."""

import numpy as np
from scipy import stats

import demetropolis as dm

times = np.linspace(0, 10, 40)
measured = 5 * np.exp(-0.4 * times) + np.random.default_rng(0).normal(0, 0.2, times.size)


def simulate(amount, rate):
    return amount * np.exp(-rate * times)  # your simulator goes here


model = dm.SimulatorModel(
    simulate,
    parameters={"amount": stats.uniform(0, 20), "rate": stats.lognorm(1)},
    observed=measured,
    noise=dm.noise.Gaussian(sd=stats.halfnorm(scale=1)),
)

result = dm.sample(model, rng=1)
print(result.summary())
print("The data were simulated with amount 5, rate 0.4 and noise_sd 0.2.")
