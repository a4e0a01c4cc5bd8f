"""The initial points of the chains and of the archive."""

from collections.abc import Callable
from typing import Any

import numpy as np

from demetropolis.core.arrays import Array, Rng
from demetropolis.core.state import State
from demetropolis.core.target import Target
from demetropolis.ensemble.scale_estimation import estimate_scales
from demetropolis.model import Model
from demetropolis.model.conversion import to_plain_value
from demetropolis.model.labelled import order_by_labels
from demetropolis.model.model import move_off_bounds

# These values are empirical.
_MAX_START_DRAWS = 2000  # in search of starts with a finite density
_MIN_RELATIVE_SCALE = 0.2  # of draws around given points, relative to their mean
_MIN_SINGULAR_VALUE_RATIO = 1e-5  # below this, standardized points count as lying in a plane
_MAX_JITTER_ATTEMPTS = 200
_JITTER_DECAY = 0.9  # per attempt, so the last displacement is about 1e-9 of the first
# Relative distances from a bound, tried in this order for a start that lies on it.
_BOUND_OFFSETS = tuple(1e-3**power for power in range(1, 17))
_MAX_LISTED_CHAINS = 10  # in an error message


class Initializer:
    """The user's `initial`: explicit points, or a function that draws them."""

    def __init__(self, model: Model, initial: Any):
        self._model = model
        self._function: Callable[[Rng, int], Any] = initial if callable(initial) else model.draw
        self._given_points = (
            None if initial is None or callable(initial) else self._read_points(initial)
        )

    @property
    def n_given_points(self) -> int | None:
        """The number of chains that the given points imply; one point implies none."""
        return (
            len(self._given_points)
            if self._given_points is not None and len(self._given_points) > 1
            else None
        )

    def _read_points(self, initial: Any) -> Array:
        d = self._model.dimension
        try:
            ordered = to_plain_value(order_by_labels(initial, self._model.layout), "A point")
        except (TypeError, ValueError) as error:
            raise type(error)(f"initial: {error}") from None
        try:
            points = np.array(ordered, float, ndmin=1)
        except (TypeError, ValueError):
            raise TypeError(
                "initial must be an (n, d) array, one point, a dict by name, a function "
                f"(rng, n) -> (n, d), or an earlier Result; got {initial!r}"
            ) from None
        shape = points.shape
        if points.ndim == 1:
            points = points[:, None] if d == 1 else points[None]
        if points.ndim != 2 or points.shape[1] != d or not len(points):
            raise ValueError(f"initial must give shape (n, {d}) or ({d},); got {shape}")
        return points

    def draw_points(self, rng: Rng, n: int) -> Array:
        """Draw unconstrained points `(n, d)` from the region that `initial` indicates."""
        if self._given_points is None:
            return self._draw_from_function(rng, n)
        given = self._to_unconstrained(self._given_points, rng)
        given = given[np.isfinite(given).all(1)]
        scales = np.maximum(2 * given.std(0), _MIN_RELATIVE_SCALE * np.abs(given.mean(0)))
        noise = np.where(scales > 0, scales, 1.0) * rng.standard_normal((n, len(scales)))
        points = given[rng.integers(len(given), size=n)] + noise
        if not self._model.plain:  # bounds and priors indicate a region too
            points[1::2] = self._draw_from_function(rng, n)[1::2]
        return points

    def _draw_from_function(self, rng: Rng, n: int) -> Array:
        points = self._read_points(self._function(rng, n))
        if len(points) != n:
            raise ValueError(f"initial(rng, {n}) must return {n} points; it returned {len(points)}")
        return self._to_unconstrained(points, rng)

    def _to_unconstrained(self, points: Array, rng: Rng) -> Array:
        points = move_off_bounds(self._model, points, _BOUND_OFFSETS[0])
        return self._model.to_unconstrained(points, rng) if self._model.transformed else points

    def initialize_chains(
        self, n_chains: int, n_seeds: int, live: bool, target: Target, rng: Rng
    ) -> tuple[State, Array]:
        """Initialize the chains, and the seeds of their archive.

        Differences cannot leave a plane that the donors lie in, so the donors are jittered until
        they span all parameters. Without donors no point is moved.

        Args:
            n_chains: The number of chains.
            n_seeds: The minimum number of seeds; 0 without an archive.
            live: Whether the chains are donors themselves.
            target: Evaluates unconstrained points.
            rng: The run's generator.

        Returns:
            The state of the chains, and the unconstrained seeds, shape `(m, d)`.
        """
        if self._given_points is None:
            chains = self._draw_chains(n_chains, target, rng)
            extra = (
                self.draw_points(rng, n_seeds - n_chains) if n_seeds > n_chains else chains.x[:0]
            )
        else:
            points = self._to_unconstrained(self._given_points, rng)
            chains, extra = (
                self._evaluate_given_points(points[:n_chains], target, rng),
                points[n_chains:],
            )
        n_distinct = len(chains)
        chains = chains.take(np.arange(n_chains) % n_distinct)
        if not (live or n_seeds):
            return chains, extra
        extra = extra[np.isfinite(extra).all(1)]
        donors = chains.x if live else np.concatenate([chains.x[:n_distinct], extra])
        repeated = np.ones(n_chains, bool)
        repeated[np.unique(chains.x, axis=0, return_index=True)[1]] = False
        is_degenerate = not _has_full_rank(donors)
        if is_degenerate or repeated.any() or len(donors) < n_seeds:
            scales = donors.std(0)
            if len(unknown := np.flatnonzero(np.ptp(donors, axis=0) == 0)):
                scales[unknown] = estimate_scales(target, chains.take(slice(1)), unknown)
            chains = _jitter_chains(
                chains, repeated | (live and is_degenerate), scales, target, rng
            )
            n_missing = max(n_seeds - len(donors), n_seeds if is_degenerate else 0)
            centres = donors[np.arange(n_missing) % len(donors)]
            extra = np.concatenate([extra, centres + scales * rng.standard_normal(centres.shape)])
        return chains, np.concatenate([extra, chains.x])

    def _evaluate_given_points(self, points: Array, target: Target, rng: Rng) -> State:
        distinct = points[:1] if (points == points[0]).all() else points
        chains = self._refine_bound_offsets(target(distinct), target, rng)
        if len(invalid := np.flatnonzero(chains.log_density == -np.inf)):
            assert self._given_points is not None
            raise ValueError(
                f"initial: the log density is not finite at the start of chain "
                f"{', chain '.join(map(str, invalid[:_MAX_LISTED_CHAINS]))} "
                f"(the first is {self._given_points[invalid[0]]}); "
                "start inside the bounds and the support, or leave initial out"
            )
        return chains

    def _refine_bound_offsets(self, chains: State, target: Target, rng: Rng) -> State:
        """Move the chains that were given on a bound towards it, while their density rises.

        The density includes the Jacobian, so it peaks at about the posterior's own distance from
        the bound, whatever the parameter's scale.
        """
        assert self._given_points is not None
        given = self._given_points[: len(chains)]
        on_bound = move_off_bounds(self._model, given, _BOUND_OFFSETS[0]) != given
        moving = (on_bound & np.isfinite(given)).any(axis=1)
        for offset in _BOUND_OFFSETS[1:]:
            if not moving.any():
                break
            closer = move_off_bounds(self._model, given[moving], offset)
            candidates = _evaluate_rows(self._to_unconstrained(closer, rng), moving, target)
            improved = moving & (candidates.log_density > chains.log_density)
            chains = chains.where(improved, candidates)
            moving = improved | (moving & (chains.log_density == -np.inf))
        return chains

    def _draw_chains(self, n_chains: int, target: Target, rng: Rng) -> State:
        """Up to `n_chains` starts with a finite density, and at least one."""
        found, n_found, n_drawn = [], 0, 0
        while n_found < n_chains and n_drawn < _MAX_START_DRAWS + 2 * n_chains:
            batch = target(self.draw_points(rng, n_chains))
            found.append(batch.take(batch.log_density > -np.inf))
            n_found, n_drawn = n_found + len(found[-1]), n_drawn + n_chains
        if not n_found:
            raise ValueError(
                f"the log density was not finite at any of {n_drawn} starting points, such as "
                f"{batch.natural.x[0]}; give initial=, bounds or priors that lie in its support"
            )
        return State.concatenate(found).take(slice(n_chains))


def _has_full_rank(points: Array) -> bool:
    """Whether the differences of `points`, `(n, d)`, span all d directions, in any units."""
    if len(points) <= points.shape[1] or not np.ptp(points, axis=0).all():
        return False
    singular_values = np.linalg.svd((points - points.mean(0)) / points.std(0), compute_uv=False)
    return bool(singular_values[-1] > _MIN_SINGULAR_VALUE_RATIO * singular_values[0])


def _evaluate_rows(points: Array, mask: Array, target: Target) -> State:
    """Evaluate one point per true entry of `mask`. The other rows of the state are arbitrary."""
    return target(points).take(np.maximum(np.cumsum(mask) - 1, 0))


def _jitter_chains(chains: State, moving: Array, scales: Array, target: Target, rng: Rng) -> State:
    """Displace the `moving` chains by about `scales`, `(d,)`, and less after each rejection."""
    for attempt in range(_MAX_JITTER_ATTEMPTS):
        if not moving.any():
            return chains
        rows = np.flatnonzero(moving)
        step_sizes = 0.5 * _JITTER_DECAY**attempt * scales
        noise = step_sizes * rng.standard_normal((len(rows), len(scales)))
        if attempt % 2:  # from a corner, hardly any direction but that of `scales` leads inside
            noise = np.copysign(noise, scales)
        candidates = _evaluate_rows(chains.x[rows] + noise, moving, target)
        succeeded = moving & (candidates.log_density > -np.inf)
        chains, moving = chains.where(succeeded, candidates), moving & ~succeeded
    raise ValueError(
        "initial: the starts coincide or lie in a plane, and no point near them has a finite log "
        "density; give starts that spread over all parameters"
    )
