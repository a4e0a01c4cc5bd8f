"""A mixture of two normals, whose posterior has two modes of exactly equal weight.

Swapping the components' labels leaves the likelihood unchanged. A sampler that stays in one mode
reports one labelling; a correct one spends half of its draws in each.
"""

import numpy as np
from scipy import stats

import demetropolis as dm

rng = np.random.default_rng(0)
data = np.concatenate([rng.normal(-2, 0.5, 60), rng.normal(2, 1, 140)])


def log_likelihood(weight, mean, sd):
    residuals = (data[:, None] - mean) / sd
    terms = np.log([weight, 1 - weight]) - np.log(sd) - 0.5 * residuals**2
    return np.logaddexp(*terms.T).sum(), {"in_order": mean[0] < mean[1]}


parameters = {
    "weight": stats.beta(2, 2),
    "mean": dm.Real(shape=2, prior=stats.norm(0, 3)),
    "sd": dm.Real(shape=2, prior=stats.lognorm(0.7)),
}
result = dm.sample(dm.Model(log_likelihood, parameters=parameters), rng=1)
summary = result.summary()
print(summary)

order = summary["in_order"]
print(f"\nWeight of mean[0] < mean[1]: {order['mean']:.3f} ± {order['mcse']:.3f} (exactly 0.5)")
print("The means, sorted in each draw:", np.sort(result.flat("mean")).mean(axis=0).round(2))
result.plot_corner().savefig("label_switching.png")
