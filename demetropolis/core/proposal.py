"""Metropolis-Hastings samplers: propose, then accept or reject."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from demetropolis.core.arrays import Array, Rng
from demetropolis.core.donors import Donors
from demetropolis.core.sampler import PhasedSampler, Phases
from demetropolis.core.state import State, Transition
from demetropolis.core.target import Target

# Points and log Hastings ratios, and optionally per-chain arrays for the adaptive state.
Proposed: TypeAlias = tuple[Array, Array | float] | tuple[Array, Array | float, Mapping[str, Array]]


def draw_acceptance(log_ratio: Array, rng: Rng) -> Array:
    """Return `log u < log_ratio` for uniform u, shape `(n,)`. A NaN ratio therefore rejects."""
    accepted: Array = -rng.standard_exponential(len(log_ratio)) < log_ratio
    return accepted


def accept_or_reject(
    state: State, candidate: State, log_hastings: Array | float, info: Mapping[str, Array], rng: Rng
) -> tuple[State, Transition]:
    """Apply the Metropolis-Hastings rule, and return the new state and its transition.

    Args:
        state: The chains before the move.
        candidate: The evaluated proposals, one per chain.
        log_hastings: `log q(x | y) - log q(y | x)`, a scalar or shape `(n,)`.
        info: The per-chain arrays for `Transition.info`.
        rng: The generator for the acceptance test.
    """
    log_ratio = candidate.log_density - state.log_density
    if type(log_hastings) is not float or log_hastings:  # errstate is slow, so skip it for 0.0
        with np.errstate(invalid="ignore"):
            log_ratio += log_hastings
    accepted = draw_acceptance(log_ratio, rng)
    end = state.where(accepted, candidate)
    return end, Transition(state, candidate, end, accepted, info)


class Proposal(PhasedSampler):
    """A sampler whose step is Metropolis-Hastings. Only `propose` is required."""

    @abstractmethod
    def propose(self, x: Array, donors: Donors, rng: Rng) -> Proposed:
        """Return new points for the moving chains, and `log q(x | y) - log q(y | x)`.

        Args:
            x: The chains' points, `(n, d)`, read-only.
            donors: Points to take differences of.
            rng: The only source of random numbers.

        Returns:
            The points, `(n, d)`; the log Hastings ratio, a scalar or `(n,)`; and optionally a
            dict of per-chain arrays, which reaches the adaptive state as `transition.info`.
        """

    def checked_propose(
        self, x: Array, donors: Donors, rng: Rng
    ) -> tuple[Array, Array | float, Mapping[str, Array]]:
        """Call `propose`, validate its result, and return it as (points, log ratio, info)."""
        proposed: Any = self.propose(x, donors, rng)
        if not isinstance(proposed, tuple) or not 2 <= len(proposed) <= 3:
            raise TypeError(
                f"{self.label}.propose must return (points, log Hastings ratio), with a ratio of "
                f"0.0 for a symmetric move; it returned {type(proposed).__name__}"
            )
        points, log_ratio = np.asarray(proposed[0], float), proposed[1]
        if points.shape != x.shape:
            raise ValueError(
                f"{self.label}.propose returned points of shape {points.shape}; "
                f"it must return one for each moving chain, shape {x.shape}"
            )
        if type(log_ratio) is not float and (
            log_ratio is None or np.shape(log_ratio) not in ((), x.shape[:1])
        ):
            got = None if log_ratio is None else f"shape {np.shape(log_ratio)}"
            raise ValueError(
                f"{self.label}.propose returned a log Hastings ratio of {got}; "
                f"it must be a number or have shape {x.shape[:1]}"
            )
        if len(proposed) == 2:
            return points, log_ratio, {}
        if not isinstance(proposed[2], Mapping):
            raise TypeError(
                f"{self.label}.propose returned {type(proposed[2]).__name__} as its third item; "
                "it must be a dict of arrays with one row for each moving chain"
            )
        return points, log_ratio, proposed[2]

    def phases(self, state: State, target: Target, donors: Donors, rng: Rng) -> Phases:
        points, log_hastings, info = self.checked_propose(state.x, donors, rng)
        candidate = yield target.request(points)
        return accept_or_reject(state, candidate, log_hastings, info, rng)


class ChainProposal(Proposal):
    """A proposal written for one chain at a time, for moves that are awkward to batch."""

    @abstractmethod
    def propose_one(self, x: Array, donors: Any, rng: Rng) -> Any:
        """As `propose`, without the chain axis: `x` is `(d,)` and `donors.pick(k)` is `(k, d)`."""

    def propose(self, x: Array, donors: Donors, rng: Rng) -> Proposed:
        rows = [
            self.propose_one(x[row], _SingleChainDonors(donors, row), rng) for row in range(len(x))
        ]
        if not all(isinstance(row, tuple) and 2 <= len(row) <= 3 for row in rows):
            raise TypeError(f"{self.label}.propose_one must return (point, log Hastings ratio)")
        if invalid_shapes := {np.shape(row[0]) for row in rows} - {x.shape[1:]}:
            raise ValueError(
                f"{self.label}.propose_one returned a point of shape {invalid_shapes.pop()}; "
                f"it must have the shape of x, {x.shape[1:]}"
            )
        keys = rows[0][2] if len(rows[0]) == 3 else ()
        info = {key: np.array([row[2][key] for row in rows]) for key in keys}
        return np.array([row[0] for row in rows]), np.array([row[1] for row in rows]), info


class _SingleChainDonors:
    """`Donors` without the chain axis."""

    def __init__(self, donors: Donors, row: int):
        self._donors, self._row = donors, row
        self.chain, self.log_density = donors.chains[row], donors.log_density[row]

    def pick(self, k: int) -> Array:
        chain_donors = self._donors.for_rows(np.array([self._row]), np.array([self.log_density]))
        return chain_donors.pick(k)[:, 0]

    @property
    def spread(self) -> Array:
        return self._donors.spread
