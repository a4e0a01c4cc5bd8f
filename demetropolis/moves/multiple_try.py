"""Multiple-try Metropolis, for any proposal."""

from collections.abc import Mapping, Sequence

import attrs
import numpy as np

from demetropolis.core.arrays import Array, Rng, make_read_only_view
from demetropolis.core.donors import Donors
from demetropolis.core.proposal import Proposal, draw_acceptance
from demetropolis.core.sampler import Phases
from demetropolis.core.state import State, Transition
from demetropolis.core.target import Target
from demetropolis.core.validation import validate_count
from demetropolis.core.wrapper import Wrapper
from demetropolis.moves.block import Block


@attrs.frozen
class MultipleTry(Wrapper):
    """Proposes several points for each chain, and picks one (Liu, Liang and Wong 2000).

    A try's weight is its density times the square root of its Hastings ratio, which is exact for
    any proposal. A step costs `2 tries - 1` evaluations per chain, in two batches that all chains
    share, so it is useful where workers would otherwise be idle. Only a move's `propose` is
    called, so the fallback moves of the built-in proposals do not run.

    Args:
        sampler: A `Proposal`, or a `Scheme` or `Block` of proposals.
        tries: The candidates for each chain in a step.
    """

    tries: int = attrs.field(default=5, validator=validate_count())

    def __attrs_post_init__(self) -> None:
        for move in self.sampler.moves():
            while isinstance(move, Block):
                move = move.sampler
            if not isinstance(move, Proposal):
                raise TypeError(
                    f"MultipleTry: {move.label} is not a dm.Proposal; wrap only the proposals, "
                    "and combine them with the other samplers in a Scheme"
                )

    def phases(self, state: State, target: Target, donors: Donors, rng: Rng) -> Phases:
        inner = self.sampler
        if isinstance(inner, Proposal):
            return _run_multiple_try_step(inner, self.tries, state, target, donors, rng)
        if isinstance(inner, Block):
            block = attrs.evolve(inner, sampler=attrs.evolve(self, sampler=inner.sampler))
            return block.phases(state, target, donors, rng)
        return self._run_chosen_moves(state, target, donors, rng)

    def _run_chosen_moves(self, state: State, target: Target, donors: Donors, rng: Rng) -> Phases:
        """Run a scheme's moves for a sampler that calls this one; the engine runs them directly."""
        end, moves = state, self.sampler.moves()
        for index in self.choose(rng):
            donors.log_density = end.log_density
            move = attrs.evolve(self, sampler=moves[index])
            end, _ = yield from move.phases(end, target, donors, rng)
        return end, Transition(state, end, end, (end.x != state.x).any(1), {})


def _run_multiple_try_step(
    proposal: Proposal, tries: int, state: State, target: Target, donors: Donors, rng: Rng
) -> Phases:
    n, chains = len(state), np.arange(len(state))
    points, log_hastings, infos = _propose_tries(proposal, tries, state.x, donors, rng)
    candidates = yield target.request(points.reshape(tries * n, -1))
    log_weights = _compute_log_weights(candidates.log_density.reshape(tries, n), log_hastings)
    selected_tries = (log_weights + rng.gumbel(size=log_weights.shape)).argmax(0)
    selected = candidates.take(selected_tries * n + chains)
    forward = np.logaddexp.reduce(log_weights)
    backward = _compute_log_weights(state.log_density, -log_hastings[selected_tries, chains])
    # A chain whose tries all have zero weight rejects: drawing again would bias it.
    has_finite_weight = forward > -np.inf
    if tries > 1 and has_finite_weight.any():
        origin = state.where(has_finite_weight, selected)
        reference_donors = donors.for_rows(chains, origin.log_density)
        points, log_hastings, _ = _propose_tries(
            proposal, tries - 1, make_read_only_view(origin.x), reference_donors, rng
        )
        points[:, ~has_finite_weight] = np.nan  # costs no evaluation
        references = yield target.request(points.reshape((tries - 1) * n, -1))
        log_weights = _compute_log_weights(
            references.log_density.reshape(tries - 1, n), log_hastings
        )
        backward = np.logaddexp(backward, np.logaddexp.reduce(log_weights))
    accepted = draw_acceptance(forward - np.where(has_finite_weight, backward, 0.0), rng)
    end = state.where(accepted, selected)
    return end, Transition(state, selected, end, accepted, _select_info(infos, selected_tries))


def _propose_tries(
    proposal: Proposal, tries: int, x: Array, donors: Donors, rng: Rng
) -> tuple[Array, Array, list[Mapping[str, Array]]]:
    """Return points `(tries, n, d)`, log Hastings ratios `(tries, n)`, and the info of each try."""
    points, log_hastings, infos = np.empty((tries, *x.shape)), np.empty((tries, len(x))), []
    # One call per try: a proposal may share a random choice, such as DE's jump, among the rows of
    # a call, and the step is exact only if a chain's tries are independent.
    for index in range(tries):
        points[index], log_hastings[index], info = proposal.checked_propose(x, donors, rng)
        infos.append(info)
    return points, log_hastings, infos


def _compute_log_weights(log_density: Array, log_hastings: Array) -> Array:
    with np.errstate(invalid="ignore"):
        log_weights = log_density + log_hastings / 2
    return np.where(np.isfinite(log_weights), log_weights, -np.inf)


def _select_info(infos: Sequence[Mapping[str, Array]], selected_tries: Array) -> dict[str, Array]:
    """Return each chain's info from its selected try, with the keys that all those tries share."""
    used, indices = np.unique(selected_tries, return_inverse=True)
    infos = [infos[index] for index in used]
    shared = [key for key in infos[0] if all(key in info for info in infos)]
    chains = np.arange(len(selected_tries))
    return {key: np.stack([info[key] for info in infos])[indices, chains] for key in shared}
