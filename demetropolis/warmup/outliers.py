"""Warm-up checks that reset chains that are trapped in modes of negligible mass."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import attrs
import numpy as np

from demetropolis.core.arrays import Array
from demetropolis.core.stage import Population, Warmup, WarmupStage
from demetropolis.core.validation import Validator, validate_range
from demetropolis.warmup.mode_mass import (
    ChainSegment,
    ModeEstimate,
    bound_log_mass_ratio,
    estimate_laplace_log_mass_ratio,
)

_N_INTERQUARTILE_RANGES = 2  # as in Vrugt et al. (2009)

# All empirical.
_STUCK_RATE_FRACTION = 0.1  # of the acceptance rate of a chain that mixes well
_N_REFERENCE_CHAINS = 4  # about how many a flagged chain is compared with
_MIN_RECORDS, _RECORDS_PER_PARAMETER = 128, 4  # the size of a window
_WINDOW_GROWTH = 1.5

_validate_optional_fraction: Validator = attrs.validators.optional(
    validate_range(0, 1, closed=False)
)


@attrs.frozen
class ChainReset:
    """After `generation`, `chain` was moved to a recent point of the chain `source`."""

    generation: int
    chain: int
    source: int


@attrs.frozen(eq=False)
class ChainCheckState:
    """The chains' draws since the last check, and the results of all checks.

    Attributes:
        last_points: The chains' latest points.
        move_counts: The number of generations in this window in which each chain moved.
        stride: The generations between records. It grows by half from window to window.
        n_generations: The generations in this window.
        records: The chains' points and log densities.
        resets: The resets so far.
        retained: The flagged chains that the last check retained.
    """

    last_points: Array
    move_counts: Array
    stride: int = 1
    n_generations: int = 0
    records: tuple[tuple[Array, Array], ...] = ()
    resets: tuple[ChainReset, ...] = ()
    retained: tuple[int, ...] = ()

    def start_next(self, x: Array, **changes: Any) -> "ChainCheckState":
        """Return an empty window for chains at `x`, with `changes` to the other fields."""
        return attrs.evolve(
            self,
            last_points=x,
            move_counts=0 * self.move_counts,
            n_generations=0,
            records=(),
            **changes,
        )


@attrs.frozen
class _ChainCheck(WarmupStage, ABC):
    """Flags chains in windows of growing length, and resets those in modes of negligible mass."""

    _report_name: ClassVar[str]

    negligible: float | None = attrs.field(
        default=1e-3, kw_only=True, validator=_validate_optional_fraction
    )

    @abstractmethod
    def _flag_chains(self, mean_log_density: Array, acceptance_rates: Array) -> Array:
        """Return which chains are flagged. The arguments and the result have shape `(n,)`."""

    def start(self, population: Population, warmup: Warmup) -> tuple[Population, ChainCheckState]:
        return population, ChainCheckState(population.state.x, np.zeros(len(population.state), int))

    def update(
        self, stage_state: ChainCheckState, population: Population, warmup: Warmup
    ) -> tuple[Population, ChainCheckState]:
        state = population.state
        if population.beta != 1:  # annealed chains say nothing about the posterior's modes
            return population, stage_state.start_next(state.x)
        n_generations, records = stage_state.n_generations + 1, stage_state.records
        if n_generations % stage_state.stride == 0:
            records += ((state.x, state.log_density),)
        move_counts = stage_state.move_counts + (state.x != stage_state.last_points).any(1)
        stage_state = attrs.evolve(
            stage_state,
            last_points=state.x,
            move_counts=move_counts,
            n_generations=n_generations,
            records=records,
        )
        if len(records) < max(_MIN_RECORDS, _RECORDS_PER_PARAMETER * state.x.shape[1]):
            return population, stage_state
        return self._check_window(stage_state, population, warmup)

    def _check_window(
        self, stage_state: ChainCheckState, population: Population, warmup: Warmup
    ) -> tuple[Population, ChainCheckState]:
        x, log_density = (np.stack(part, 1) for part in zip(*stage_state.records, strict=True))
        mean_log_density = log_density.mean(1)
        acceptance_rates = stage_state.move_counts / stage_state.n_generations
        segments = [
            ChainSegment(*chain) for chain in zip(x, log_density, acceptance_rates, strict=True)
        ]
        is_flagged = self._flag_chains(mean_log_density, acceptance_rates)
        unflagged = [int(chain) for chain in np.argsort(-mean_log_density) if not is_flagged[chain]]
        estimate_mode = functools.cache(lambda chain: ModeEstimate.from_segment(segments[chain]))
        state, resets, retained = population.state, [], []
        for chain in np.flatnonzero(is_flagged).tolist():
            source = self._find_source_chain(segments[chain], unflagged, estimate_mode, warmup)
            if source is None:
                retained.append(chain)
                continue
            # A past point, since live donors that coincide have no difference to give.
            point = warmup.target(x[source, warmup.rng.integers(x.shape[1], size=1)])
            replace = (np.arange(len(state)) == chain) & (point.log_density > -np.inf)
            state = state.where(replace, point.take(np.zeros(len(state), int)))
            resets.append(ChainReset(warmup.generation, chain, source))
        return attrs.evolve(population, state=state), stage_state.start_next(
            state.x,
            stride=math.ceil(_WINDOW_GROWTH * stage_state.stride),
            resets=(*stage_state.resets, *resets),
            retained=tuple(retained),
        )

    def _find_source_chain(
        self,
        segment: ChainSegment,
        unflagged: list[int],
        estimate_mode: Callable[[int], ModeEstimate | None],
        warmup: Warmup,
    ) -> int | None:
        """Return the chain to reset a flagged one from, or None if its mode may have real mass.

        Args:
            segment: The flagged chain's draws.
            unflagged: The other chains, by decreasing mean log density.
            estimate_mode: Returns the mode of one of those.
            warmup: The target and the generator.
        """
        if self.negligible is None:
            return int(warmup.rng.choice(unflagged)) if unflagged else None
        for chain in unflagged[:: max(1, len(unflagged) // _N_REFERENCE_CHAINS)]:
            if (mode := estimate_mode(chain)) is None:
                continue
            if segment.acceptance_rate < _STUCK_RATE_FRACTION * mode.segment.acceptance_rate:
                # Its draws do not describe its mode. The Laplace fit is expensive, so it decides.
                ratio = estimate_laplace_log_mass_ratio(segment, mode, warmup.target)
                if ratio is not None:
                    return chain if ratio < math.log(self.negligible) else None
            if bound_log_mass_ratio(segment, mode) < math.log(self.negligible):
                return chain
        return None

    def report(self, stage_state: ChainCheckState) -> Mapping[str, Any]:
        moved = [attrs.asdict(reset) for reset in stage_state.resets]
        return {self._report_name: {"moved": moved, "spared": list(stage_state.retained)}}


@attrs.frozen
class OutlierCheck(_ChainCheck):
    """Moves chains of low density to the others, during warm-up (Vrugt et al. 2009).

    DREAM's rule flags a chain whose mean log density is two interquartile ranges below the
    chains' lower quartile. A broad mode has low density too, so a flagged chain is moved only if
    its mode's mass, density times volume, is negligible. With that safeguard every chain far below
    the best is flagged, which also works with three chains, or with half of them trapped.

    `result.reports["outlier_check"]` lists the chains that were `moved` and `spared`.

    Args:
        negligible: The mass, relative to another chain's mode, below which a mode is abandoned.
            None gives the published rule, which deletes broad modes.
    """

    _report_name: ClassVar[str] = "outlier_check"

    def _flag_chains(self, mean_log_density: Array, acceptance_rates: Array) -> Array:
        low, high = np.quantile(mean_log_density, [0.25, 0.75])
        threshold = low - _N_INTERQUARTILE_RANGES * (high - low)
        if self.negligible is not None:
            threshold = max(threshold, mean_log_density.max() + math.log(self.negligible))
        return np.asarray(mean_log_density < threshold)


@attrs.frozen
class StuckCheck(_ChainCheck):
    """Moves chains that rarely accept to the others, during warm-up.

    A chain in a narrow mode rarely accepts either, so it is moved only if its mode's mass is
    negligible. `result.reports["stuck_check"]` lists the chains that were `moved` and `spared`.

    Args:
        share: A chain is flagged if its acceptance rate is below this fraction of the upper
            quartile of the chains' rates.
        negligible: The mass, relative to another chain's mode, below which a mode is abandoned.
            None moves every flagged chain.
    """

    _report_name: ClassVar[str] = "stuck_check"

    share: float = attrs.field(
        default=_STUCK_RATE_FRACTION, validator=validate_range(0, 1, closed=False)
    )

    def _flag_chains(self, mean_log_density: Array, acceptance_rates: Array) -> Array:
        return np.asarray(acceptance_rates < self.share * np.quantile(acceptance_rates, 0.75))
