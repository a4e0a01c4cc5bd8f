"""Steps on a cheap surrogate, which the model then accepts or rejects."""

from typing import Any

import attrs
import numpy as np

from demetropolis.core.arrays import Array, Rng
from demetropolis.core.batching import run_coroutine
from demetropolis.core.donors import Donors
from demetropolis.core.proposal import Proposal, draw_acceptance
from demetropolis.core.sampler import Phases, Sampler, phases_of
from demetropolis.core.state import State, Transition
from demetropolis.core.target import Request, Target
from demetropolis.core.validation import validate_count, validate_instance
from demetropolis.core.wrapper import Wrapper
from demetropolis.model import Model
from demetropolis.moves.block import Block
from demetropolis.moves.multiple_try import MultipleTry

_DIRECT_PROBABILITY = 0.05  # of a step that ignores the surrogate; empirical


@attrs.frozen
class DelayedAcceptance(Wrapper):
    """Runs a sampler on a cheap surrogate, and lets the model accept or reject where it ends.

    The model is called only for the chains that have moved (Liu 2001; Christen and Fox 2005). The
    draws follow the model exactly, so a poor surrogate only costs evaluations. One step in 20 runs
    on the model itself, which reaches the regions that the surrogate wrongly excludes.

    Args:
        sampler: A `Proposal`, or a `Scheme`, `Block`, `MultipleTry` or `DelayedAcceptance` of
            proposals.
        surrogate: A `Model` with the same parameters, such as a coarse grid's. It runs in the
            main process, and `n_evaluations` does not count it.
        n_steps: The number of steps on the surrogate per step on the model.
    """

    surrogate: Model = attrs.field(validator=validate_instance(Model), eq=False, repr=False)
    n_steps: int = attrs.field(default=1, validator=validate_count())

    def __attrs_post_init__(self) -> None:
        for move in self.sampler.moves():
            while isinstance(move, Block | MultipleTry | DelayedAcceptance):
                move = move.sampler
            if not isinstance(move, Proposal):
                raise TypeError(
                    f"DelayedAcceptance: {move.label} is not a dm.Proposal, so its steps may not "
                    "be reversible; wrap only the proposals, and put the rest beside them in a "
                    "Scheme"
                )

    def prepare(self, model: Any) -> Sampler:
        expected, labels = model.layout.labels, self.surrogate.layout.labels
        if list(labels) != list(expected):
            raise ValueError(
                f"DelayedAcceptance: surrogate has the parameters {', '.join(labels)}; it needs "
                f"the model's, in the same order: {', '.join(expected)}"
            )
        return attrs.evolve(self, sampler=self.sampler.prepare(model))

    def phases(self, state: State, target: Target, donors: Donors, rng: Rng) -> Phases:
        if isinstance(block := self.sampler, Block):  # its adaptive state needs its coordinates
            outside = attrs.evolve(block, sampler=attrs.evolve(self, sampler=block.sampler))
            return outside.phases(state, target, donors, rng)
        if rng.random() < _DIRECT_PROBABILITY:
            return phases_of(self.sampler, state, target, donors, rng)
        return self._run_delayed_step(state, target, donors, rng)

    def _run_delayed_step(self, state: State, target: Target, donors: Donors, rng: Rng) -> Phases:
        cheap_target = _SurrogateTarget(target, self.surrogate)
        start = end = cheap_target(state.x)
        # A chain that the surrogate excludes proposes from a density of zero, and then stays.
        with np.errstate(invalid="ignore"):
            for _ in range(self.n_steps):
                donors.log_density = end.log_density
                step = phases_of(self.sampler, end, cheap_target, donors, rng)
                end, transition = run_coroutine(step, cheap_target)
            log_hastings = start.log_density - end.log_density
        has_moved = (end.x != start.x).any(1) & np.isfinite(log_hastings)
        candidate = state
        if has_moved.any():
            evaluated = yield target.request(end.x[has_moved], np.flatnonzero(has_moved))
            candidate = state.where(
                has_moved, evaluated.take(np.maximum(has_moved.cumsum() - 1, 0))
            )
        log_ratio = candidate.log_density - state.log_density + np.where(has_moved, log_hastings, 0)
        accepted = has_moved & draw_acceptance(log_ratio, rng)
        end = state.where(accepted, candidate)
        return end, Transition(state, candidate, end, accepted, transition.info)


class _SurrogateTarget(Target):
    """Evaluates `surrogate`, in the coordinates and at the temperature of `target`."""

    def __init__(self, target: Target, surrogate: Model):
        # Steps that are special to warm-up need not be reversible.
        super().__init__(self._evaluate_surrogate, target.model, False)
        self.beta, self._target, self._surrogate = target.beta, target, surrogate

    def request(self, points: Array, rows: Array | None = None) -> Request:
        return self._target.request(points, rows)

    def _evaluate_surrogate(self, points: Array) -> State:
        points = np.array(points, float)
        x, log_jacobian = self.model.constrain(points)
        log_prior, values = self._surrogate.log_prior(x), np.full(len(x), -np.inf)
        in_support = (log_prior > -np.inf) & (self.model.log_prior(x) > -np.inf)
        if in_support.any():
            values[in_support] = self._surrogate.call(x[in_support]).values
        natural = State(x, values + log_prior, None, values)
        if not self.model.transformed:
            return natural
        return State(points, natural.log_density + np.where(in_support, log_jacobian, 0.0), natural)
