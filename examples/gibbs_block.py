"""A Gibbs step of your own for the noise, and differential evolution for the rest.

A decay curve is fitted to noisy data. Given the curve, the noise's precision has a gamma
distribution, so it is drawn exactly. The curve's parameters are not conjugate, and move by DE.
"""

import attrs
import numpy as np
from scipy import stats

import demetropolis as dm

SHAPE, RATE = 2.0, 0.1  # of the precision's gamma prior

times = np.linspace(0, 10, 40)
observed = 5 * np.exp(-0.4 * times) + np.random.default_rng(0).normal(0, 0.2, len(times))


def log_likelihood(amplitude, decay, precision):
    squares = np.sum((observed - amplitude * np.exp(-decay * times)) ** 2)
    return 0.5 * (len(times) * np.log(precision) - precision * squares), {"squares": squares}


model = dm.Model(
    log_likelihood,
    parameters={
        "amplitude": dm.Real(0, 20),
        "decay": dm.Real(0, 2),
        "precision": stats.gamma(SHAPE, scale=1 / RATE),
    },
)


@attrs.frozen
class DrawPrecision(dm.Sampler):
    space = "natural"  # points are in the constrained space

    def step(self, state, target, donors, rng):
        # The sum of squares is stored with each chain's point, as a derived quantity.
        squares = state.natural.derived["squares"]
        # target.beta is 1 unless the run is tempered or annealed.
        shape = SHAPE + target.beta * len(times) / 2
        rate = RATE + target.beta * squares / 2
        return target(rng.gamma(shape, 1 / rate)[:, None])


scheme = dm.Scheme(
    [
        dm.Block(DrawPrecision(), "precision"),
        dm.Block(dm.DifferentialEvolution(), ["amplitude", "decay"]),
    ],
    in_turn=True,
)

if __name__ == "__main__":
    result = dm.sample(model, scheme, rng=1)
    print(result.summary())
