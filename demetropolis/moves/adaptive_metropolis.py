"""The adaptive Metropolis move."""

import attrs

from demetropolis.core.arrays import Array
from demetropolis.core.sampler import AdaptiveState
from demetropolis.moves.random_walk import Covariance, Moments, RandomWalk, StepSearchState
from demetropolis.moves.step_search import StepSearch


@attrs.frozen
class AdaptiveMetropolis(RandomWalk):
    """A random walk that learns the posterior's covariance in warm-up (Haario et al. 2001).

    It pools all chains, down-weights the early generations, and adapts its step size towards the
    optimal acceptance rate. After warm-up it is a `RandomWalk`.

    Args:
        scale: A factor on every step: a number or a distribution.
        covariance: An initial estimate. By default estimated one parameter at a time.
    """

    def initial_adaptive_state(self, x: Array) -> AdaptiveState:
        if self.covariance is None:
            return StepSearchState(StepSearch.create_initial(x), adapt_correlations=True)
        return Moments.create_initial(x, Covariance(self._get_covariance_factor(x.shape[1])).matrix)
