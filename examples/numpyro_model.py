"""Samples a NumPyro model through its log density. Needs `pip install numpyro`.

The density includes the priors and takes the variables in the constrained space, so the parameters
need only their shapes and bounds. JAX evaluates all chains in one compiled call.
"""

import jax
import numpy as np
import numpyro
from numpyro import distributions
from numpyro.infer.util import log_density

import demetropolis as dm

numpyro.enable_x64()

# The eight schools of Rubin (1981).
effects = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
errors = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])


def define_model():
    mu = numpyro.sample("mu", distributions.Normal(0, 5))
    tau = numpyro.sample("tau", distributions.HalfCauchy(5))
    offsets = numpyro.sample("offsets", distributions.Normal().expand([8]))
    theta = numpyro.deterministic("theta", mu + tau * offsets)
    numpyro.sample("effects", distributions.Normal(theta, errors), obs=effects)


@jax.jit
@jax.vmap
def compute_log_densities(**point):
    value, trace = log_density(define_model, (), {}, point)
    return value, {"theta": trace["theta"]["value"]}


parameters = {"mu": dm.Real(), "tau": dm.Real(lower=0), "offsets": dm.Real(shape=8)}
result = dm.sample(dm.Model(compute_log_densities, parameters=parameters, vectorized=True), rng=1)
print(result.summary(["mu", "tau", "theta"]))
