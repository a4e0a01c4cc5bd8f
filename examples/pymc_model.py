"""Samples a PyMC model through its log density. Needs `pip install pymc`.

PyMC's density takes each bounded variable in unconstrained form, such as `tau_log__`, and includes
the Jacobian. So those are the parameters, and the variables as declared are derived quantities.
"""

import numpy as np
import pymc as pm

import demetropolis as dm

# The eight schools of Rubin (1981).
effects = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
errors = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])

with pm.Model() as schools:
    mu = pm.Normal("mu", 0, 5)
    tau = pm.HalfCauchy("tau", 5)
    offsets = pm.Normal("offsets", shape=8)
    theta = pm.Deterministic("theta", mu + tau * offsets)
    pm.Normal("effects", theta, errors, observed=effects)

outputs = [schools.logp(), *schools.replace_rvs_by_values([tau, theta])]
compiled = schools.compile_fn(outputs, inputs=schools.value_vars)


def log_density(**point):
    value, tau, theta = compiled({name: np.asarray(x) for name, x in point.items()})
    return value, {"tau": tau, "theta": theta}


parameters = {value.name: dm.Real(shape=value.type.shape) for value in schools.value_vars}
result = dm.sample(dm.Model(log_density, parameters=parameters), rng=1)
print(result.summary(["mu", "tau", "theta"]))
