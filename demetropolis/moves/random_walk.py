"""Gaussian random walks, with a given or an adapted covariance."""

import math
from typing import Any

import attrs
import numpy as np

from demetropolis.core.arrays import Array, Rng
from demetropolis.core.donors import Donors
from demetropolis.core.proposal import Proposal, Proposed
from demetropolis.core.sampler import AdaptiveState, Phases
from demetropolis.core.state import State, Transition
from demetropolis.core.target import Target
from demetropolis.core.validation import to_floats
from demetropolis.moves.hyperparameters import (
    OPTIMAL_STEP_SCALE,
    Setting,
    draw_setting,
    to_positive_setting,
)
from demetropolis.moves.step_search import StepSearch

_FACTORIZATION_INTERVAL = 10  # generations between Cholesky factorizations
_CORRELATION_RIDGE = 1e-12  # keeps the factorization defined under rounding
_INITIAL_DRAWS_PER_PARAMETER = 10  # delays the replacement of the initial covariance; empirical

# The target acceptance rate is LIMIT + EXCESS / d. That approximates the optimum on a Gaussian,
# which falls from 0.44 for d = 1 to 0.234 (Gelman, Roberts and Gilks 1996).
_ACCEPTANCE_LIMIT, _ACCEPTANCE_EXCESS = 0.234, 0.2

# The stochastic approximation of the log step size has gain GAIN / count**DECAY; empirical.
_SCALE_GAIN, _SCALE_GAIN_DECAY = 2, 0.4
_MAX_LOG_SCALE = 2.0  # bounds the step size where every proposal is accepted


@attrs.frozen
class Covariance:
    """A covariance as its factor: standard deviations `(d,)`, or a Cholesky factor `(d, d)`."""

    factor: Array = attrs.field(eq=attrs.cmp_using(np.array_equal), hash=False)

    @property
    def matrix(self) -> Array:
        """The covariance itself, `(d, d)`."""
        return np.diag(self.factor**2) if self.factor.ndim == 1 else self.factor @ self.factor.T


def _to_covariance(value: Any) -> Covariance | None:
    if value is None or isinstance(value, Covariance):
        return value
    matrix = to_floats(value)
    if matrix.ndim == 1 and np.all((matrix > 0) & np.isfinite(matrix)):
        return Covariance(np.sqrt(matrix))
    is_square = matrix.ndim == 2 and len(matrix) == len(matrix.T) and np.isfinite(matrix).all()
    if is_square and np.allclose(matrix, matrix.T, atol=0):
        try:
            return Covariance(np.linalg.cholesky(matrix))
        except np.linalg.LinAlgError:
            pass
    raise ValueError(
        "covariance must be a symmetric, positive definite matrix, or a positive variance for "
        f"each parameter; got {value!r}"
    )


def _to_scale(value: Any) -> Setting | None:
    if isinstance(value, list | tuple | np.ndarray) and np.size(value) > 1:
        raise TypeError(
            "scale must be one number or a distribution; "
            "for one step size per parameter, pass their squares as covariance="
        )
    return None if value is None else to_positive_setting("scale", value)


@attrs.frozen(eq=False)
class Moments(AdaptiveState):
    """The chains' recent mean and covariance, and a step size that follows the acceptance rate.

    Generation t has a weight proportional to t squared, so the initial transient decays quickly.

    Attributes:
        n_generations: The number of generations so far.
        mean: The weighted mean, shape `(d,)`.
        covariance: The weighted covariance, shape `(d, d)`, or only the variances, shape `(d,)`.
        covariance_factor: The last computed factor of `covariance`.
        log_scale: The log of the multiplier on `covariance_factor`.
    """

    n_generations: int
    mean: Array
    covariance: Array
    covariance_factor: Array
    log_scale: float

    @classmethod
    def create_initial(cls, x: Array, covariance: Array) -> "Moments":
        """Return the state for chains at `x`, from an initial `covariance` or variances."""
        return cls(
            0,
            x.mean(0),
            covariance,
            _factorize_covariance(covariance),
            math.log(_compute_optimal_step(x.shape[1])),
        )

    def update(self, transition: Transition) -> "Moments":
        x, count = transition.after, self.n_generations + 1
        n, d = x.shape
        weight = 3 / (count + 3 + _INITIAL_DRAWS_PER_PARAMETER * d / n)
        centred = x - self.mean
        scatter = centred.T @ centred if self.covariance.ndim == 2 else (centred**2).sum(0)
        covariance = (1 - weight) * (self.covariance + weight / n * scatter)
        target_rate = _ACCEPTANCE_LIMIT + _ACCEPTANCE_EXCESS / d
        acceptance_error = np.count_nonzero(transition.accepted) / n - target_rate
        log_scale = self.log_scale + _SCALE_GAIN * acceptance_error / count**_SCALE_GAIN_DECAY
        return Moments(
            count,
            self.mean + weight / n * centred.sum(0),
            covariance,
            self.covariance_factor
            if count % _FACTORIZATION_INTERVAL
            else _factorize_covariance(covariance),
            min(log_scale, _MAX_LOG_SCALE),
        )


@attrs.frozen(eq=False)
class StepSearchState(AdaptiveState):
    """Precedes `Moments`, which cannot recover from scales that are wrong by orders of magnitude.

    Attributes:
        search: The step-size search.
        adapt_correlations: Whether `Moments` then adapts the full covariance, or only the
            variances.
    """

    search: StepSearch
    adapt_correlations: bool

    def update(self, transition: Transition) -> "StepSearchState | Moments":
        search = self.search
        if "searching" in transition.info:  # absent after warm-up, and under MultipleTry
            search = search.record_transition(transition)
            if not search.finished:
                return StepSearchState(search, self.adapt_correlations)
        variances = search.scales**2
        covariance = np.diag(variances) if self.adapt_correlations else variances
        return Moments.create_initial(transition.after, covariance)


def _compute_optimal_step(d: int) -> float:
    """Return the optimal step on a `d`-dimensional Gaussian, in standard deviations."""
    return OPTIMAL_STEP_SCALE / math.sqrt(d)


def _factorize_covariance(covariance: Array) -> Array:
    if covariance.ndim == 1:
        return np.sqrt(covariance)
    # The ridge is added to the correlations, so that it does not depend on the units.
    sd = np.sqrt(covariance.diagonal())
    factor: Array = np.linalg.cholesky(
        covariance / np.outer(sd, sd) + _CORRELATION_RIDGE * np.eye(len(sd))
    )
    return sd[:, None] * factor


@attrs.frozen
class RandomWalk(Proposal):
    """Adds Gaussian noise (Metropolis et al. 1953).

    With neither setting, warm-up adapts a step size for each parameter. With either, nothing is
    adapted, and the step is `scale` times a draw from `covariance`.

    Args:
        scale: A number or a distribution.
        covariance: A matrix, one variance per parameter, or one variance for all.
    """

    scale: Setting | None = attrs.field(default=None, converter=_to_scale)
    covariance: Covariance | None = attrs.field(default=None, converter=_to_covariance)

    def propose(self, x: Array, donors: Donors, rng: Rng) -> Proposed:
        n, d = x.shape
        step = rng.standard_normal((n, d))
        if self.covariance is not None:
            factor = self._get_covariance_factor(d)
            step = step * factor if factor.ndim == 1 else step @ factor.T
        if self.scale is not None:
            step *= draw_setting(self.scale, rng, n)
        return x + step, 0.0

    def _get_covariance_factor(self, d: int) -> Array:
        assert self.covariance is not None
        if self.covariance.factor.shape == (1,):
            return self.covariance.factor.repeat(d)
        if len(self.covariance.factor) != d:
            raise ValueError(
                f"{self.label}: covariance is for {len(self.covariance.factor)} parameters, "
                f"and the move has {d}"
            )
        return self.covariance.factor

    def initial_adaptive_state(self, x: Array) -> AdaptiveState | None:
        if self.scale is not None or self.covariance is not None:
            return None
        return StepSearchState(StepSearch.create_initial(x), adapt_correlations=False)

    def fix(self, adaptive_state: Moments | StepSearchState) -> "RandomWalk":
        if isinstance(adaptive_state, Moments):
            factor = math.exp(adaptive_state.log_scale) * adaptive_state.covariance_factor
            return RandomWalk(self.scale, Covariance(factor))
        search = adaptive_state.search
        factor = _compute_optimal_step(search.steps.shape[1]) * search.scales
        return _SearchingWalk(self.scale, Covariance(factor), search=search)


@attrs.frozen
class _SearchingWalk(RandomWalk):
    """Runs the step-size search during warm-up, and then a random walk with its estimates."""

    search: StepSearch = attrs.field(kw_only=True, eq=False, repr=False)

    @property
    def label(self) -> str:
        return "RandomWalk"

    def phases(self, state: State, target: Target, donors: Donors, rng: Rng) -> Phases:
        move = self.search if target.warming_up else self
        return Proposal.phases(move, state, target, donors, rng)
