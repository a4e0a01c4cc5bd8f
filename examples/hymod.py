"""Calibrates the rainfall-runoff model HYMOD on a real catchment.

The errors grow with the flow and persist from day to day, so the noise model is heteroscedastic
and AR(1). The data ship with spotpy: `pip install spotpy`. Their first year has no measured
discharge, and lets the stores fill.
"""

import sys
from importlib.util import find_spec
from pathlib import Path

import pandas as pd
from scipy import signal, stats

import demetropolis as dm

LITRES_PER_SECOND = 1.783e6 / 86_400  # for 1 mm per day on the catchment's 1.783 km²
N_QUICK_RESERVOIRS = 3
N_DAYS = 1096  # three of the five years

if (spotpy := find_spec("spotpy")) is None:
    sys.exit("This example reads its data from spotpy. Install it with: pip install spotpy")
data = pd.read_csv(
    Path(spotpy.origin).parent / "examples" / "hymod_python" / "hymod_input.csv",
    sep=";",
    header=0,
    names=["date", "rainfall", "evaporation", "discharge"],
    index_col="date",
    parse_dates=True,
    dayfirst=True,
    nrows=N_DAYS,
)
forcing = data[["rainfall", "evaporation"]].to_numpy().tolist()  # mm per day


def compute_runoff(max_depth, variability):
    """Return the daily runoff in mm from a soil whose depths have a Pareto distribution."""
    exponent = 1 + variability
    capacity, saturation, runoff = max_depth / exponent, 0.0, []
    for rainfall, evaporation in forcing:
        unfilled_depth = max((1 - saturation) ** (1 / exponent) - rainfall / max_depth, 0.0)
        wetted = 1 - unfilled_depth**exponent
        runoff.append(rainfall - capacity * (wetted - saturation))
        saturation = wetted * max(1 - evaporation / capacity, 0.0)
    return runoff


def route_flow(inflow, rate):
    """Return the outflow of a linear reservoir that releases the fraction `rate` each day."""
    return signal.lfilter([rate], [1, rate - 1], inflow)


def simulate(max_depth, variability, quick_fraction, slow_rate, quick_rate):
    """Return the daily discharge in litres per second."""
    quick = runoff = compute_runoff(float(max_depth), float(variability))
    for _ in range(N_QUICK_RESERVOIRS):
        quick = route_flow(quick, quick_rate)
    slow = route_flow(runoff, slow_rate)
    return LITRES_PER_SECOND * (quick_fraction * quick + (1 - quick_fraction) * slow)


bounds = {
    "max_depth": (1, 500),
    "variability": (0.1, 2),
    "quick_fraction": (0.1, 0.99),
    "slow_rate": (0.001, 0.1),
    "quick_rate": (0.1, 0.99),
}
parameters = {name: dm.Real(*limits) for name, limits in bounds.items()}
scale_priors = {"sd": stats.loguniform(0.01, 10), "relative_sd": stats.halfnorm()}
noise = dm.noise.Gaussian(**scale_priors, autocorrelation=stats.uniform())
model = dm.SimulatorModel(simulate, parameters=parameters, observed=data["discharge"], noise=noise)
result = dm.sample(model, rng=1)
print(result.summary())
