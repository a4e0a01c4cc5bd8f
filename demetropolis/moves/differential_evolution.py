"""The differential-evolution move, and the jitter and fallback that difference moves share."""

import math
from typing import Any

import attrs
import numpy as np

from demetropolis.core.arrays import Array, Rng
from demetropolis.core.donors import Donors
from demetropolis.core.proposal import Proposal, Proposed
from demetropolis.core.sampler import Phases
from demetropolis.core.state import State
from demetropolis.core.target import Target
from demetropolis.core.validation import validate_range
from demetropolis.moves.hyperparameters import (
    OPTIMAL_STEP_SCALE,
    Setting,
    draw_setting,
    to_gamma,
    to_setting,
)

# The default jitter only has to move the chains off a lattice, so it is small and occasional.
_DEFAULT_JITTER_SCALE, _DEFAULT_JITTER_PROBABILITY = 1e-6, 0.1

_RESCALE_PROBABILITY = 0.5  # per generation in which the chains are dispersed; empirical
_RESCALE_LOG_SD = 2.0  # empirical

# The log density of a Gaussian's draws has standard deviation sqrt(d / 2). Chains are dispersed
# if theirs span more than OFFSET + SLOPE * sqrt(d), which is far beyond that.
_DISPERSION_OFFSET, _DISPERSION_SLOPE = 20, 10


def to_noise(value: Any) -> Setting | None:
    """Convert `noise`. A distribution may include negative values: only the magnitude matters."""
    if value is None:
        return None
    return to_setting("noise", value, "at least 0", lambda v: (v >= 0) | (len(v) > 1))


def add_jitter(steps: Array, noise: Setting | None, donors: Donors, rng: Rng) -> None:
    """Add symmetric noise to `steps`, in place.

    The chains share a direction and each has its own signed length, which takes n + d random
    numbers instead of n times d. Given the direction, each chain's move is still symmetric.

    Args:
        steps: The proposed displacements, shape `(n, d)`.
        noise: The scale relative to `donors.spread`; None for the default.
        donors: The donors of the move.
        rng: The generator for the noise.
    """
    if noise is None and rng.random() >= _DEFAULT_JITTER_PROBABILITY:
        return
    n, d = steps.shape
    normal = rng.standard_normal(n + d)
    scale = draw_setting(_DEFAULT_JITTER_SCALE if noise is None else noise, rng, n)
    steps += (normal[:n, None] * scale).dot((normal[n:] * donors.spread)[None])


@attrs.frozen
class Rescale(Proposal):
    """The warm-up fallback of a `DifferenceMove`.

    In one random parameter, it multiplies a chain's distance from a donor by a log-normal factor
    with a random sign. The Hastings ratio is the magnitude of that factor.
    """

    n_donors = 1

    def propose(self, x: Array, donors: Donors, rng: Rng) -> Proposed:
        n, d = x.shape
        index = np.arange(n), rng.integers(d, size=n)
        anchor, log_factor = donors.pick(1)[0][index], _RESCALE_LOG_SD * rng.standard_normal(n)
        factor = np.exp(log_factor) * rng.choice([-1.0, 1.0], n)
        points = x.copy()
        points[index] = anchor + factor * (x[index] - anchor)
        return points, log_factor


class DifferenceMove(Proposal):
    """A move by differences of donors, which falls back on `Rescale` during warm-up.

    Differences have the scale of the donors in all parameters at once. They cannot shrink one
    parameter while another grows, nor recover a chain that is far from the others. So while the
    chains' log densities are dispersed, `Rescale` replaces `propose` in half of the warm-up
    generations. After warm-up, and under `MultipleTry`, the move is `propose` alone.
    """

    def phases(self, state: State, target: Target, donors: Donors, rng: Rng) -> Phases:
        use_fallback = (
            target.warming_up and _are_dispersed(state) and rng.random() < _RESCALE_PROBABILITY
        )
        return Proposal.phases(Rescale() if use_fallback else self, state, target, donors, rng)


def _are_dispersed(state: State) -> bool:
    """Return True if the log densities differ by much more than those of posterior draws.

    A single chain has nothing to compare with, and always counts as dispersed.
    """
    log_densities: list[float] = state.log_density.tolist()
    max_range = _DISPERSION_OFFSET + _DISPERSION_SLOPE * math.sqrt(state.x.shape[1])
    return len(log_densities) == 1 or max(log_densities) - min(log_densities) > max_range


@attrs.frozen
class DifferentialEvolution(DifferenceMove):
    """Adds a multiple of the difference of two donors (ter Braak 2006).

    Args:
        gamma: The multiple: a number or a distribution. By default `2.38 / sqrt(2 d)`.
        noise: The scale of the added noise, relative to the donors' standard deviation. By
            default 1e-6, in one generation in ten.
        jump: The probability of a generation with `gamma = 1`, which jumps between modes.
    """

    gamma: Setting | None = attrs.field(default=None, converter=to_gamma)
    noise: Setting | None = attrs.field(default=None, converter=to_noise)
    jump: float = attrs.field(default=0.1, validator=validate_range(0, 1))

    n_donors = 2

    def propose(self, x: Array, donors: Donors, rng: Rng) -> Proposed:
        n, d = x.shape
        pair = donors.pick(2)
        points = pair[0]
        points -= pair[1]
        if rng.random() >= self.jump:
            default_gamma = OPTIMAL_STEP_SCALE / math.sqrt(2 * d)
            points *= default_gamma if self.gamma is None else draw_setting(self.gamma, rng, n)
        add_jitter(points, self.noise, donors, rng)
        points += x
        return points, 0.0
