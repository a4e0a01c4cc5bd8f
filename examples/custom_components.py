"""A stopping rule, a random walk and an adaptive Metropolis of your own, mixed in one scheme."""

import attrs
import numpy as np

import demetropolis as dm


@attrs.frozen
class DrawLimit(dm.StoppingCriterion):
    """Stops at `limit` draws per chain."""

    limit: int

    def should_stop(self, run):
        return run.iteration >= self.limit


@attrs.frozen(eq=False)
class Walk(dm.Proposal):
    """Adds Gaussian noise with the covariance `covariance_factor @ covariance_factor.T`."""

    covariance_factor: np.ndarray

    def propose(self, x, donors, rng):
        return x + rng.standard_normal(
            x.shape
        ) @ self.covariance_factor.T, 0.0  # symmetric: no Hastings term


@attrs.frozen(eq=False)
class RunningMoments(dm.AdaptiveState):
    """The mean and covariance of all points so far."""

    count: int
    mean: np.ndarray
    covariance: np.ndarray

    def update(self, transition):
        x = transition.after
        count = self.count + len(x)
        mean = self.mean + (x - self.mean).sum(0) / count
        scatter = self.count * self.covariance + (x - self.mean).T @ (x - mean)
        return RunningMoments(count, mean, scatter / count)


@attrs.frozen(eq=False)
class AdaptiveWalk(Walk):
    """Starts as a `Walk`, and adapts its covariance in warm-up (Haario et al. 2001)."""

    def initial_adaptive_state(self, x):
        # The initial covariance counts as ten points, which keeps the covariance positive definite.
        return RunningMoments(10, x.mean(0), self.covariance_factor @ self.covariance_factor.T)

    def fix(self, adaptive_state):
        covariance = adaptive_state.covariance
        return Walk(np.linalg.cholesky(2.38**2 / len(covariance) * covariance))


covariance = np.array([[1.0, 1.6], [1.6, 4.0]])
precision = np.linalg.inv(covariance)
model = dm.Model(lambda x: -0.5 * x @ precision @ x, dimension=2)
scheme = dm.Scheme([Walk(0.3 * np.eye(2)), AdaptiveWalk(0.1 * np.eye(2))], weights=[0.3, 0.7])

if __name__ == "__main__":
    dm.testing.check_sampler(scheme, dimensions=[2])  # raises if it does not preserve the target

    result = dm.sample(model, scheme, DrawLimit(5000), warmup=10_000, n_chains=6, rng=1)
    print(result.summary())
    for move in result.moves:
        print(f"{move.name}: {move.uses} generations, {move.acceptance_rate:.0%} accepted")
    covariance_factor = result.sampler.members[1].covariance_factor
    print(
        "Adapted covariance:",
        (covariance_factor @ covariance_factor.T * 2 / 2.38**2).round(2).tolist(),
    )
    print("True covariance:   ", covariance.tolist())
