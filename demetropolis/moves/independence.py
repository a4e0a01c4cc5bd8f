"""Independent proposals from a fitted density."""

import math
from typing import NamedTuple

import attrs
import numpy as np

from demetropolis.core.arrays import Array, Rng
from demetropolis.core.donors import Donors
from demetropolis.core.proposal import Proposal, Proposed
from demetropolis.core.sampler import Phases
from demetropolis.core.state import State, Transition
from demetropolis.core.target import Target
from demetropolis.density.student_mixture import Shape
from demetropolis.moves.fitted import FittedProposal

# The fallback's gamma is log-uniform from MIN_FRACTION to 1 times SCALE / sqrt(d); empirical.
_FALLBACK_GAMMA_SCALE, _MIN_GAMMA_FRACTION = 2, 0.1


class Candidates(NamedTuple):
    """One selected candidate per chain. Nothing here depends on the chains' positions.

    A candidate's weight is the ratio of the surrogate density to the fitted density.

    Attributes:
        points: The selected candidates, shape `(n, d)`.
        log_surrogate: The surrogate log density at `points`, shape `(n,)`.
        log_total_weight: The log of the summed weights of all candidates, shape `(n,)`.
        log_other_weight: The same without the selected candidate.
    """

    points: Array
    log_surrogate: Array
    log_total_weight: Array
    log_other_weight: Array


def draw_candidates(shape: Shape, n: int, rng: Rng) -> Candidates:
    """Draw `shape.tries` candidates for each of `n` chains, and select one by its weight."""
    points = shape.draw(rng, shape.tries * n)
    return _select_candidates(points, *shape.log_densities(points), n, rng)


def _select_candidates(
    points: Array, log_fitted: Array, log_surrogate: Array, n: int, rng: Rng
) -> Candidates:
    """Select one of `points`, shape `(tries * n, d)`, per chain, given their two log densities."""
    log_surrogate, chains = log_surrogate.reshape(-1, n), np.arange(n)
    log_weights = log_surrogate - log_fitted.reshape(-1, n)
    selected = (log_weights + rng.gumbel(size=log_weights.shape)).argmax(0)
    log_total_weight = np.logaddexp.reduce(log_weights)
    log_weights[selected, chains] = -np.inf
    return Candidates(
        points[selected * n + chains],
        log_surrogate[selected, chains],
        log_total_weight,
        np.logaddexp.reduce(log_weights),
    )


def _compute_log_hastings(log_fitted: Array, log_surrogate: Array, candidates: Candidates) -> Array:
    """Return the log Hastings ratio, given the two log densities at the chains' points, `(n,)`."""
    log_reverse_weight = np.logaddexp(log_surrogate - log_fitted, candidates.log_other_weight)
    log_forward = log_surrogate - candidates.log_surrogate + candidates.log_total_weight
    log_hastings: Array = log_forward - log_reverse_weight
    return log_hastings


@attrs.frozen
class LocalDifference(Proposal):
    """The fallback of `Independence`: a symmetric step along the difference of two donors.

    The step size ranges over a factor of ten, because the posterior tends to be narrow where the
    fitted density underestimates it.
    """

    n_donors = 2

    def propose(self, x: Array, donors: Donors, rng: Rng) -> Proposed:
        (n, d), (first, second) = x.shape, donors.pick(2)
        gamma = _FALLBACK_GAMMA_SCALE / math.sqrt(d) * _MIN_GAMMA_FRACTION ** rng.random((n, 1))
        return x + gamma * (first - second), 0.0


_FALLBACK_MOVE = LocalDifference()


@attrs.frozen
class Independence(FittedProposal):
    """Proposes a draw from a fitted density, independently of the chain (Tierney 1994).

    If the density has a surrogate, several candidates are drawn and one is selected by it, which
    costs no evaluation. The Hastings ratio corrects for the selection as in multiple-try
    Metropolis (Liu, Liang and Wong 2000), so a poor surrogate costs efficiency, not exactness.

    Where the log ratio of the posterior to the surrogate exceeds `shape.ceiling` by e > 0, nearly
    every draw would be rejected. A chain there proposes a draw with probability exp(-e), and
    otherwise falls back on a step along a difference of donors. The acceptance ratio includes
    these probabilities. Under `MultipleTry` there is no fallback.

    Args:
        shape: The density; see `fit_shape`. By default it is fitted during warm-up.
    """

    @property
    def n_donors(self) -> int:
        has_no_fallback = self.shape is not None and self.shape.ceiling == math.inf
        return 0 if has_no_fallback else _FALLBACK_MOVE.n_donors

    has_candidates = True

    def draw_candidates(self, n_chains: int, rng: Rng) -> Array | None:
        if self.shape is None:
            return None
        with np.errstate(all="ignore"):
            return draw_candidates(self.shape, n_chains, rng).points

    def propose_from(self, shape: Shape, x: Array, rng: Rng) -> Proposed:
        # As `draw_candidates`, with the chains' points in the same call of `log_densities`.
        n = len(x)
        points = shape.draw(rng, shape.tries * n)
        log_fitted, log_surrogate = shape.log_densities(np.concatenate([points, x]))
        candidates = _select_candidates(points, log_fitted[:-n], log_surrogate[:-n], n, rng)
        log_hastings = _compute_log_hastings(log_fitted[-n:], log_surrogate[-n:], candidates)
        info = {
            "current_surrogate": log_surrogate[-n:],
            "proposed_surrogate": candidates.log_surrogate,
        }
        return candidates.points, log_hastings, info

    def phases(self, state: State, target: Target, donors: Donors, rng: Rng) -> Phases:
        if (shape := self.shape) is None or shape.ceiling == math.inf:
            return (yield from super().phases(state, target, donors, rng))
        points, log_hastings, info = self.checked_propose(state.x, donors, rng)
        current_excess = _compute_excess(shape, state, info["current_surrogate"])
        # Both are drawn before any fallback, so that no chain's state shifts another's numbers.
        fallback_threshold, acceptance_threshold = rng.standard_exponential((2, len(state)))
        uses_fallback = fallback_threshold < current_excess
        log_surrogate = info["proposed_surrogate"]
        if any_fallback := uses_fallback.any():
            points[uses_fallback] = _FALLBACK_MOVE.propose(state.x, donors, rng)[0][uses_fallback]
            log_surrogate[uses_fallback] = shape.log_densities(points[uses_fallback])[1]
        candidate = yield target.request(points)
        with np.errstate(all="ignore"):
            # The ratio of the probabilities of choosing the same kernel at the two points.
            proposed_excess = _compute_excess(shape, candidate, log_surrogate)
            log_ratio = log_hastings + current_excess - proposed_excess
            if any_fallback:
                fallback_ratio = np.expm1(-proposed_excess) / np.expm1(-current_excess)
                log_ratio[uses_fallback] = np.log(fallback_ratio)[uses_fallback]
            accepted = -acceptance_threshold < candidate.log_density - state.log_density + log_ratio
        end = state.where(accepted, candidate)
        return end, Transition(state, candidate, end, accepted, {})


def _compute_excess(shape: Shape, state: State, log_surrogate: Array) -> Array:
    """Return by how much the log importance weights of `state` exceed `shape.ceiling`, or 0."""
    excess: Array = np.maximum(state.log_density - log_surrogate - shape.ceiling, 0)
    return excess
