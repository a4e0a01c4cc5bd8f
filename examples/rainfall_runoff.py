"""Calibrates a rainfall-runoff model, and draws a band for the flow that it predicts.

The catchment is a soil bucket that spills into a fast store when full, and drains into a slow
store only above its field capacity. These thresholds make the likelihood non-smooth. The simulated
flow is returned as a derived quantity, so the band costs no further runs of the model.
"""

import numpy as np
from matplotlib import pyplot
from scipy import stats

import demetropolis as dm

N_DAYS = 120
rng = np.random.default_rng(0)
rain = (rng.random(N_DAYS) < 0.35) * rng.exponential(12, N_DAYS)  # mm per day


def simulate_flow(capacity, field_capacity, drainage, fast, slow):
    """Return the daily flow in mm."""
    soil, fast_store, slow_store, flow = 0.5 * capacity, 0.0, 20.0, []
    for rainfall in rain.tolist():
        soil += rainfall - 2.5 * soil / capacity  # less evaporation
        spill = max(soil - capacity, 0.0)
        recharge = drainage * max(soil - spill - field_capacity * capacity, 0.0)
        soil -= spill + recharge
        fast_store, slow_store = fast_store + spill, slow_store + recharge
        flow.append(fast * fast_store + slow * slow_store)
        fast_store, slow_store = (1 - fast) * fast_store, (1 - slow) * slow_store
    return np.array(flow)


truth = {"capacity": 60, "field_capacity": 0.6, "drainage": 0.1, "fast": 0.5, "slow": 0.05}
observed = simulate_flow(**truth) * rng.lognormal(0, 0.15, N_DAYS)


def log_likelihood(noise, **catchment):
    flow = simulate_flow(**{name: float(value) for name, value in catchment.items()})
    residuals = np.log(observed / flow) / noise
    return -0.5 * residuals @ residuals - N_DAYS * np.log(noise), {"flow": flow}


priors = {
    "capacity": stats.uniform(20, 130),
    "field_capacity": stats.beta(4, 4),
    "drainage": stats.loguniform(0.01, 0.5),
    "fast": stats.uniform(0.2, 0.7),
    "slow": stats.loguniform(0.005, 0.2),
    "noise": stats.halfnorm(scale=0.5),
}

model = dm.Model(log_likelihood, parameters=priors)
result = dm.sample(model, rng=1)
print(result.summary())
flows, noise = result.flat("flow"), result.flat("noise")

low, high = np.quantile(flows * rng.lognormal(0, noise[:, None], flows.shape), [0.05, 0.95], axis=0)
print(f"\nTrue values: {truth}")
print(f"The 90% band contains {np.mean((low < observed) & (observed < high)):.0%} of the days.")

figure, axes = pyplot.subplots(figsize=(9, 4), layout="constrained")
axes.fill_between(range(N_DAYS), low, high, alpha=0.3, label="90% predictive band")
axes.plot(np.median(flows, axis=0), label="median")
axes.plot(observed, "k.", markersize=4, label="observed")
axes.set(xlabel="day", ylabel="flow (mm)", yscale="log")
axes.legend()
figure.savefig("rainfall_runoff.png")
