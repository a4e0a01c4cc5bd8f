"""Simulated annealing during warm-up."""

import math
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import attrs
import numpy as np

from demetropolis.core.arrays import Array
from demetropolis.core.stage import ArchiveState, Population, Warmup, WarmupStage
from demetropolis.core.validation import validate_count, validate_range
from demetropolis.ensemble.divergence_guard import DivergenceGuard
from demetropolis.ensemble.tempering import parse_temperatures

Schedule: TypeAlias = tuple[float, ...] | Callable[[float], float]

# All empirical.
_MIN_DEFAULT_TEMPERATURE = 100.0
_BASE_GENERATIONS, _GENERATIONS_PER_PARAMETER = 200, 100  # the default length of the schedule
_MAX_COLLECTION_STRIDE = 10  # generations between the points of the new archive
_COLLECTION_MARGIN = 4  # the rest of a fixed warm-up offers this many times the points needed


def _validate_temperatures(temperatures: Any) -> Array:
    if (values := parse_temperatures(temperatures)) is None:
        raise TypeError(
            "Annealing: schedule must be a list of temperatures, one per generation, or a function "
            f"that returns one; got {temperatures!r}. To set the first only, give hottest="
        )
    if not len(values) or len(invalid := values[~(np.isfinite(values) & (values >= 1))]):
        raise ValueError(
            "Annealing: schedule must give finite temperatures of at least 1, and not their "
            f"inverses; got {invalid[0] if len(values) else 'none'}"
        )
    return values


def _to_schedule(value: Any) -> Schedule | None:
    return (
        value if value is None or callable(value) else tuple(_validate_temperatures(value).tolist())
    )


@attrs.frozen(eq=False)
class AnnealingState:
    """The state of annealing.

    Attributes:
        temperatures: One for each generation above temperature 1.
        initial_population: Restored if the chains diverge.
        divergence_guard: The range of its chains, for detecting divergence.
        n_generations: The number of generations so far.
        last_points: The chains' points when last above temperature 1, or when last collected.
        cold_points: The points collected at temperature 1; None once they are the archive.
        log_density: Their log densities.
    """

    temperatures: Array
    initial_population: Population
    divergence_guard: DivergenceGuard
    n_generations: int
    last_points: Array
    cold_points: Array | None
    log_density: Array


@attrs.frozen
class Annealing(WarmupStage):
    """Cools the chains from a high temperature to 1 during warm-up (Kirkpatrick et al. 1983).

    Hot chains escape local optima. As under `Tempering`, declared priors are not tempered. At
    temperature 1 the chains collect a new archive, so that no tempered point remains a donor.

    Args:
        schedule: The temperature of each generation, or a function that maps to it the fraction
            of the schedule that has passed, 0 to 1. By default it falls geometrically.
        hottest: The first temperature of the default schedule. By default high enough to
            flatten the differences between the starts' log likelihoods, and at least 100.
        generations: The length of the schedule. By default half of a warm-up of fixed length,
            else 200 generations and 100 more for each parameter.
    """

    schedule: Schedule | None = attrs.field(default=None, converter=_to_schedule)
    hottest: float | None = attrs.field(
        default=None, kw_only=True, validator=attrs.validators.optional(validate_range(1))
    )
    generations: int | None = attrs.field(
        default=None, kw_only=True, validator=attrs.validators.optional(validate_count())
    )

    def __attrs_post_init__(self) -> None:
        if self.schedule is not None and self.hottest is not None:
            raise ValueError("Annealing: a schedule sets the hottest temperature; omit hottest")
        if isinstance(self.schedule, tuple) and self.generations is not None:
            raise ValueError("Annealing: a listed schedule has its own length; omit generations")

    def _build_schedule(self, population: Population, length: int | None) -> Array:
        if isinstance(self.schedule, tuple):
            return np.array(self.schedule)
        d = population.state.x.shape[1]
        default_length = _BASE_GENERATIONS + _GENERATIONS_PER_PARAMETER * d
        n = self.generations or (default_length if length is None else length // 2)
        fractions = np.arange(n) / max(n, 1)
        if self.schedule is not None and n:
            return _validate_temperatures(
                [self.schedule(fraction) for fraction in fractions.tolist()]
            )
        likelihood = population.state.likelihood
        deficit_per_parameter = float(likelihood.max() - np.median(likelihood)) / d
        return np.asarray(
            (self.hottest or max(deficit_per_parameter, _MIN_DEFAULT_TEMPERATURE))
            ** (1 - fractions)
        )

    def start(self, population: Population, warmup: Warmup) -> tuple[Population, AnnealingState]:
        temperatures = self._build_schedule(population, warmup.length)
        n_hot = len(np.trim_zeros(temperatures - 1, "b"))
        if warmup.length is not None and n_hot >= warmup.length:
            raise ValueError(
                f"Annealing: the schedule is hot for {n_hot} generations, and warmup="
                f"{warmup.length} leaves none at temperature 1; increase warmup (for example to "
                f"{2 * n_hot}), omit it, or shorten the schedule"
            )
        state = population.state
        guard = DivergenceGuard.create_initial(state, warmup.target.model)
        stage_state = AnnealingState(
            temperatures[:n_hot], population, guard, 0, state.x, state.x[:0], np.empty(0)
        )
        return attrs.evolve(population, beta=_get_beta(stage_state)), stage_state

    def update(
        self, stage_state: AnnealingState, population: Population, warmup: Warmup
    ) -> tuple[Population, AnnealingState]:
        if stage_state.cold_points is None:
            return population, stage_state
        stage_state = attrs.evolve(stage_state, n_generations=stage_state.n_generations + 1)
        if stage_state.n_generations > len(stage_state.temperatures):
            return _collect_cold_points(stage_state, population, warmup)
        is_below_start = (
            population.state.likelihood.min()
            < stage_state.initial_population.state.likelihood.min()
        )
        if is_below_start and stage_state.divergence_guard.is_exceeded(
            population.state, population.beta
        ):
            population = attrs.evolve(stage_state.initial_population, tuning=population.tuning)
        stage_state = attrs.evolve(stage_state, last_points=population.state.x)
        return attrs.evolve(population, beta=_get_beta(stage_state)), stage_state

    def ready(self, stage_state: AnnealingState) -> bool | None:
        return None if stage_state.cold_points is None else False

    def finish(
        self, stage_state: AnnealingState, population: Population, warmup: Warmup
    ) -> Population:
        archive = population.archive
        if stage_state.cold_points is not None and archive is not None:
            # Warm-up ended early: fill the archive with seeds around the chains, at cold scale.
            x, n_missing = population.state.x, archive.floor - len(stage_state.cold_points)
            scale = archive.points.std(0) * math.sqrt(population.beta)
            noise = scale * warmup.rng.standard_normal((n_missing, x.shape[1]))
            seeds = x[np.arange(n_missing) % len(x)] + noise
            archive = ArchiveState.seeded(np.concatenate([seeds, stage_state.cold_points]))
        return attrs.evolve(population, beta=1.0, archive=archive)

    def report(self, stage_state: AnnealingState) -> Mapping[str, Any]:
        entry = {
            "hottest": float(stage_state.temperatures.max(initial=1.0)),
            "generations": min(stage_state.n_generations, len(stage_state.temperatures)),
            "cooled": stage_state.n_generations >= len(stage_state.temperatures),
        }
        return {"annealing": entry}


def _get_beta(stage_state: AnnealingState) -> float:
    hot = stage_state.n_generations < len(stage_state.temperatures)
    return float(1 / stage_state.temperatures[stage_state.n_generations]) if hot else 1.0


def _collect_cold_points(
    stage_state: AnnealingState, population: Population, warmup: Warmup
) -> tuple[Population, AnnealingState]:
    """Collect points at temperature 1, and make them the archive as soon as there are enough."""
    archive, state, n_hot = population.archive, population.state, len(stage_state.temperatures)
    if archive is None:
        return population, attrs.evolve(stage_state, cold_points=None)
    assert stage_state.cold_points is not None
    stride = _MAX_COLLECTION_STRIDE
    if warmup.length is not None:
        stride = min(
            stride, 1 + (warmup.length - n_hot) * len(state) // (_COLLECTION_MARGIN * archive.floor)
        )
    if (stage_state.n_generations - n_hot) % stride:
        return population, stage_state
    # A chain that has not moved since it was hot, or since its last entry, has nothing to add.
    has_moved = (state.x != stage_state.last_points).any(1)
    points = np.concatenate([stage_state.cold_points, state.x[has_moved]])
    log_density = np.concatenate([stage_state.log_density, state.log_density[has_moved]])
    if len(points) < archive.floor:
        return population, attrs.evolve(
            stage_state, last_points=state.x, cold_points=points, log_density=log_density
        )
    archive = ArchiveState(points, log_density, archive.floor)
    return attrs.evolve(population, archive=archive), attrs.evolve(stage_state, cold_points=None)
