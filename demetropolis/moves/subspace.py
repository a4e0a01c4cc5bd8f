"""DREAM's move: differences of several pairs, on a random subset of the parameters."""

from typing import Any

import attrs
import numpy as np

from demetropolis.core.arrays import Array, Rng
from demetropolis.core.donors import Donors
from demetropolis.core.proposal import Proposed
from demetropolis.core.sampler import AdaptiveState
from demetropolis.core.state import Transition
from demetropolis.core.validation import validate_range
from demetropolis.moves.differential_evolution import DifferenceMove, add_jitter, to_noise
from demetropolis.moves.hyperparameters import (
    OPTIMAL_STEP_SCALE,
    Quantiles,
    Setting,
    draw_setting,
    get_setting_values,
    to_gamma,
    to_setting,
)

# A longer list of crossover values, or a distribution, is adapted in three quantile levels.
_MAX_LEVELS, _N_QUANTILE_LEVELS = 12, 3
_UNIFORM_FRACTION = 0.1  # of the adapted probabilities, so that no level's falls to zero
_PRIOR_USES = 10.0  # pseudo-counts per level, each with unit distance; empirical
_MAX_PAIRS = 50  # excludes unbounded distributions; the default has at most 3
_SUM_TOLERANCE = 1e-6  # allows rounding in the given probabilities


def _to_pairs(value: Any) -> Setting:
    requirement = f"integers from 1 to {_MAX_PAIRS}"
    return to_setting("pairs", value, requirement, lambda v: v == v.round().clip(1, _MAX_PAIRS))


def _to_crossover(value: Any) -> Setting:
    return to_setting("crossover", value, "above 0 and at most 1", lambda v: (v > 0) & (v <= 1))


def _to_probabilities(value: Any) -> tuple[float, ...] | None:
    return None if value is None else tuple(map(float, value))


@attrs.frozen(eq=False)
class CrossoverStatistics(AdaptiveState):
    """The statistics from which the crossover probabilities are adapted.

    Attributes:
        n_proposed: The number of proposals per crossover level.
        squared_jump_distance: The sum of accepted squared jump distances per level, in donor
            variances.
    """

    n_proposed: Array
    squared_jump_distance: Array

    def update(self, transition: Transition) -> "CrossoverStatistics":
        if "level" not in transition.info:  # a jump, which uses no crossover
            return self
        level, size = transition.info["level"], len(self.n_proposed)
        distance = transition.info["distance"] * transition.accepted
        return CrossoverStatistics(
            self.n_proposed + np.bincount(level, minlength=size),
            self.squared_jump_distance + np.bincount(level, distance, size),
        )


@attrs.frozen
class Subspace(DifferenceMove):
    """Adds the summed differences of several pairs, on some parameters (Vrugt et al. 2009).

    Args:
        gamma: The multiple of the sum. By default `2.38 / sqrt(2 pairs d')`, for d' parameters.
        noise: The scale of the added noise, relative to the donors' standard deviation. By
            default 1e-6, in one generation in ten.
        crossover: The probability that a parameter moves; at least one always does.
        pairs: The number of pairs.
        jump: The probability of a generation with `gamma = 1`, one pair and all parameters.
        stretch: Each parameter's step is multiplied by a factor within `1 ± stretch`.
        probabilities: How often each level of `crossover` is used, lowest first; for a
            distribution, each third of it. By default adapted in warm-up, by the jump distance.
    """

    gamma: Setting | None = attrs.field(default=None, converter=to_gamma)
    noise: Setting | None = attrs.field(default=None, converter=to_noise)
    crossover: Setting = attrs.field(
        default=_to_crossover((1 / 3, 2 / 3, 1)), converter=_to_crossover
    )
    pairs: Setting = attrs.field(default=_to_pairs((1, 2, 3)), converter=_to_pairs)
    jump: float = attrs.field(default=0.2, validator=validate_range(0, 1))
    stretch: float = attrs.field(default=0.05, validator=validate_range(0, 1))
    probabilities: tuple[float, ...] | None = attrs.field(default=None, converter=_to_probabilities)

    def __attrs_post_init__(self) -> None:
        given = self.probabilities
        if given is not None and not (
            len(given) == self._n_levels
            and min(given) >= 0
            and abs(sum(given) - 1) < _SUM_TOLERANCE
        ):
            raise ValueError(
                f"Subspace: probabilities must be {self._n_levels} numbers, one for each level of "
                f"crossover, that are at least 0 and sum to 1; got {given}"
            )

    @property
    def n_donors(self) -> int:
        return 2 * int(get_setting_values(self.pairs)[-1])

    @property
    def _n_levels(self) -> int:
        size = len(get_setting_values(self.crossover))
        return size if size <= _MAX_LEVELS else _N_QUANTILE_LEVELS

    def propose(self, x: Array, donors: Donors, rng: Rng) -> Proposed:
        n, d = x.shape
        if rng.random() < self.jump:
            return x + self._draw_step(1, 1.0, donors, rng, n, d), 0.0
        options = get_setting_values(self.pairs)
        pairs = int(options[int(rng.random() * len(options))])
        level, crossover = self._draw_crossover(rng, n)
        uniforms = rng.random((n, d))
        is_updated = uniforms <= np.maximum(crossover, uniforms.min(1, keepdims=True))
        if self.gamma is None:
            gamma = OPTIMAL_STEP_SCALE / np.sqrt(2 * pairs * is_updated.sum(1, keepdims=True))
        else:
            gamma = draw_setting(self.gamma, rng, n)
        step = self._draw_step(pairs, gamma, donors, rng, n, d) * is_updated
        scaled = step / np.where(donors.spread > 0, donors.spread, np.inf)
        return x + step, 0.0, {"level": level, "distance": np.vecdot(scaled, scaled)}

    def _draw_crossover(self, rng: Rng, n: int) -> tuple[Array, Array | float]:
        """Return the level, shape `(n,)`, and the crossover probability of `n` chains."""
        if not isinstance(self.crossover, Quantiles):
            return np.zeros(n, np.intp), self.crossover
        size, uniforms = self._n_levels, rng.random((2, n))
        if self.probabilities is None:
            level = (uniforms[0] * size).astype(np.intp)
        else:
            level = np.add.accumulate(self.probabilities[:-1]).searchsorted(uniforms[0], "right")
        return level, self.crossover.get_values((level + uniforms[1]) / size)[:, None]

    def _draw_step(self, pairs: int, gamma: Any, donors: Donors, rng: Rng, n: int, d: int) -> Array:
        picked = donors.pick(2 * pairs)
        step: Array = np.add.reduce(picked[:pairs] - picked[pairs:])
        step *= gamma * (1 - self.stretch + 2 * self.stretch * rng.random((n, d)))
        add_jitter(step, self.noise, donors, rng)
        return step

    def initial_adaptive_state(self, x: Array) -> CrossoverStatistics | None:
        if self.probabilities is not None or self._n_levels == 1:
            return None
        return CrossoverStatistics(
            np.full(self._n_levels, _PRIOR_USES), np.full(self._n_levels, _PRIOR_USES)
        )

    def fix(self, adaptive_state: CrossoverStatistics) -> "Subspace":
        gain = adaptive_state.squared_jump_distance / adaptive_state.n_proposed
        probabilities = (1 - _UNIFORM_FRACTION) * gain / gain.sum() + _UNIFORM_FRACTION / len(gain)
        return attrs.evolve(self, probabilities=probabilities)
