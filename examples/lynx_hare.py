"""Fits the Lotka-Volterra equations to yearly counts of hare and lynx pelts.

Set POSTERIORDB to a checkout of stan-dev/posteriordb to use the Hudson's Bay Company's data for
1900 to 1920; without it the counts are simulated. The priors are those of posteriordb's model
`lotka_volterra`, by Bob Carpenter.
"""

import json
import os
import zipfile
from math import exp
from pathlib import Path

import numpy as np
from scipy import stats

import demetropolis as dm

YEARS, STEPS_PER_YEAR = 20, 2


def simulate_log_populations(birth, predation, death, feeding, start):
    """Return the log populations, `(year, species)`, by the classical Runge-Kutta method."""
    a, b, c, d, h = float(birth), float(predation), float(death), float(feeding), 1 / STEPS_PER_YEAR
    u, v = np.log(start).tolist()
    trajectory = [(u, v)]
    for _ in range(YEARS * STEPS_PER_YEAR):
        u1, v1 = a - b * exp(v), d * exp(u) - c
        u2, v2 = a - b * exp(v + h / 2 * v1), d * exp(u + h / 2 * u1) - c
        u3, v3 = a - b * exp(v + h / 2 * v2), d * exp(u + h / 2 * u2) - c
        u4, v4 = a - b * exp(v + h * v3), d * exp(u + h * u3) - c
        u += h / 6 * (u1 + 2 * u2 + 2 * u3 + u4)
        v += h / 6 * (v1 + 2 * v2 + 2 * v3 + v4)
        trajectory.append((u, v))
    return np.array(trajectory[::STEPS_PER_YEAR])


def load_log_pelts():
    """Return the log thousands of pelts, `(year, species)`, and a description of their source."""
    if checkout := os.environ.get("POSTERIORDB"):
        path = Path(checkout, "posterior_database/data/data/hudson_lynx_hare.json.zip")
        with zipfile.ZipFile(path) as archive:
            data = json.loads(archive.read("hudson_lynx_hare.json"))
        return np.log([data["y_init"], *data["y"]]), "the Hudson's Bay Company's counts"
    truth = simulate_log_populations(0.55, 0.028, 0.8, 0.024, [34, 6])
    noise = np.random.default_rng(1900).normal(0, 0.25, truth.shape)
    return truth + noise, "counts simulated with rates 0.55, 0.028, 0.8 and 0.024"


log_pelts, source = load_log_pelts()


def log_likelihood(sigma, **dynamics):
    residuals = (log_pelts - simulate_log_populations(**dynamics)) / sigma
    return -0.5 * np.vdot(residuals, residuals) - len(log_pelts) * np.log(sigma).sum()


model = dm.Model(
    log_likelihood,
    parameters={
        "birth": dm.Real(lower=0, prior=stats.norm(1, 0.5)),
        "predation": dm.Real(lower=0, prior=stats.norm(0.05, 0.05)),
        "death": dm.Real(lower=0, prior=stats.norm(1, 0.5)),
        "feeding": dm.Real(lower=0, prior=stats.norm(0.05, 0.05)),
        "start": dm.Real(shape=2, prior=stats.lognorm(1, scale=10)),
        "sigma": dm.Real(shape=2, prior=stats.lognorm(1, scale=exp(-1))),
    },
    reject=OverflowError,  # the solver overflows at some rates that the priors allow
)

if __name__ == "__main__":
    print(f"Fitting {source}")
    result = dm.sample(model, rng=1)
    print(result.summary())
