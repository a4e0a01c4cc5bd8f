"""Finds each parameter's step size, whatever its units, for walks that have no donors."""

import attrs
import numpy as np

from demetropolis.core.arrays import Array, Rng
from demetropolis.core.donors import Donors
from demetropolis.core.proposal import Proposal, Proposed
from demetropolis.core.state import Transition

# The two factors balance at an acceptance rate of 1/3, which a Gaussian has at about 3.5 sd.
_GROWTH_FACTOR, _SHRINK_FACTOR = 4.0, 0.5
_STEP_IN_SD = 3.5
_MIN_TRANSIENT_GAIN = 8.0  # a stationary chain rarely gains this much log density in one step
_MIN_OUTCOME_COUNT = 2  # acceptances, and rejections, per parameter since the last such gain
_MAX_STALLED_SWEEPS = 100  # ends the search if the density is flat in some parameter
_MAX_STEP = 1e100  # its square must not overflow


@attrs.frozen(eq=False)
class StepSearch(Proposal):
    """Moves one parameter at a time, with a step size per chain that grows on acceptance.

    A walk in all parameters at once is limited by the narrowest one, which its acceptance rate
    does not identify. A step keeps its sign until it is rejected (Gustafson 1998), which shortens
    the initial transient.

    Attributes:
        steps: The signed step sizes, shape `(n, d)`.
        outcome_counts: Rejections and acceptances since the chain's last large gain in log density,
            shape `(2, n, d)`.
        n_generations: The number of generations so far.
        last_gain_generation: `n_generations` at the last large gain of any chain.
    """

    steps: Array
    outcome_counts: Array
    n_generations: int = 0
    last_gain_generation: int = 0

    @classmethod
    def create_initial(cls, x: Array) -> "StepSearch":
        """Start from the standard deviation of `x`, shape `(n, d)`, or from 1 where that is 0."""
        sd = np.where(np.ptp(x, axis=0) > 0, x.std(0), 1.0)
        return cls(np.tile(_STEP_IN_SD * sd, (len(x), 1)), np.zeros((2, *x.shape), int))

    def propose(self, x: Array, donors: Donors, rng: Rng) -> Proposed:
        axis, chains = self.n_generations % x.shape[1], donors.chains % len(self.steps)
        points = x.copy()
        points[:, axis] += self.steps[chains, axis] * np.abs(rng.standard_normal(len(x)))
        return points, 0.0, {"searching": chains}

    def record_transition(self, transition: Transition) -> "StepSearch":
        """Return the search after `transition`, which it must have proposed."""
        axis, chains = self.n_generations % self.steps.shape[1], transition.info["searching"]
        steps, outcome_counts = self.steps.copy(), self.outcome_counts.copy()
        steps[chains, axis] *= np.where(transition.accepted, _GROWTH_FACTOR, -_SHRINK_FACTOR)
        outcome_counts[transition.accepted.astype(np.intp), chains, axis] += 1
        gain = transition.end.log_density - transition.start.log_density
        improved_chains = chains[(gain > _MIN_TRANSIENT_GAIN) & ~self._is_bracketed[chains]]
        outcome_counts[:, improved_chains] = 0
        steps = np.copysign(np.abs(steps).clip(1 / _MAX_STEP, _MAX_STEP), steps)
        last_gain_generation = (
            self.n_generations if len(improved_chains) else self.last_gain_generation
        )
        return StepSearch(steps, outcome_counts, self.n_generations + 1, last_gain_generation)

    @property
    def _is_bracketed(self) -> Array:
        return np.asarray(self.outcome_counts.min((0, 2)) >= _MIN_OUTCOME_COUNT)

    @property
    def finished(self) -> bool:
        """Whether every chain has bracketed all its step sizes, or the search has stalled."""
        n_stalled_sweeps = (self.n_generations - self.last_gain_generation) / self.steps.shape[1]
        return bool(self._is_bracketed.all()) or n_stalled_sweeps >= _MAX_STALLED_SWEEPS

    @property
    def scales(self) -> Array:
        """Estimates of the conditional standard deviations, shape `(d,)`."""
        return np.asarray(np.exp(np.log(np.abs(self.steps)).mean(0)) / _STEP_IN_SD)
