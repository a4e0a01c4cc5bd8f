"""Parallel tempering, on a ladder that is given or tunes itself."""

import math
import numbers
import sys
from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np

from demetropolis.core.arrays import Array
from demetropolis.core.stage import ArchiveState, Population, Warmup
from demetropolis.core.validation import validate_count
from demetropolis.ensemble import spacing
from demetropolis.ensemble.divergence_guard import DivergenceGuard
from demetropolis.ensemble.ensemble import Populations
from demetropolis.ensemble.swaps import SwapStatistics, swap_neighbors

_DEFAULT_MAX_TEMPERATURE = 1000.0  # if some prior is improper; empirical
_INITIAL_OFFSET = 0.01  # assumes a prior ten times as wide as the posterior
_N_PRIOR_DRAWS = 200  # estimate the prior's standard deviation to about 5%

# The adaptation windows, which double in length; empirical.
_BASE_WINDOW, _WINDOW_PER_PARAMETER = 100, 10  # the generations of the first
_MIN_ROUND_TRIPS_PER_CHAIN = 3  # before warm-up may end
_MAX_WINDOW_GROWTH = 64  # relative to the first; warm-up then stops waiting for round trips
_MAX_RESPACING_FRACTION = 0.75  # of a fixed warm-up; new rungs need the rest to fill their archives


def parse_temperatures(value: Any) -> Array | None:
    """Return `value` as a 1-D float array, or None if it is anything else."""
    try:
        values = np.array(value, float)
    except (TypeError, ValueError):
        return None
    return values if values.ndim == 1 else None


def _to_temperatures(value: Any) -> tuple[float, ...] | None:
    if value is None:
        return None
    if (values := parse_temperatures(value)) is None:
        raise TypeError(
            f"Tempering: temperatures must be a list such as [1, 3, 9]; got {value!r}. "
            "For a ladder that tunes itself, give rungs=, hottest= or nothing"
        )
    if len(values) < 2 or values[0] != 1 or not (values[1:] > values[:-1]).all():
        raise ValueError(
            "Tempering: temperatures must be two or more that rise from 1, such as [1, 3, 9], "
            f"and not their inverses; got {value!r}"
        )
    return tuple(values.tolist())


@attrs.frozen(eq=False)
class LadderState:
    """The state of parallel tempering.

    Attributes:
        betas: The inverse temperatures, from 1 downwards.
        swaps: The statistics of the swaps.
        divergence_guard: The range of the cold chains, for detecting divergence.
        first_window_length: The length of the first adaptation window, in generations.
        window_length: The length of the current window; each is twice the one before.
        n_generations: The generations so far in the current window.
        log_deficit_sum: The log of the hottest rung's log-likelihood deficit against the cold
            rung, summed over the second half of the window.
        tuned: Whether the last window left the ladder unchanged.
        warming_up: The phase that `swaps` covers.
    """

    betas: Array
    swaps: SwapStatistics
    divergence_guard: DivergenceGuard
    first_window_length: int
    window_length: int
    n_generations: int = 0
    log_deficit_sum: float = 0.0
    tuned: bool = False
    warming_up: bool = True


@attrs.frozen
class Tempering:
    """Parallel tempering: hot chains cross between modes, and swap points (Syed et al. 2022).

    Pass it as `Ensemble(tempering=...)`. The rung at temperature T samples the prior times the
    likelihood to the power 1 / T, with as many chains as the cold one, and its own donors and
    adaptive states. Without declared priors the model's whole value is tempered. Only the cold
    chains are returned; `result.reports["tempering"]` has the temperatures, the swap rates
    between neighbours, and the round trips.

    Args:
        temperatures: A fixed ladder, rising from 1. By default warm-up chooses the rungs.
        rungs: The number of rungs of a tuned ladder, the cold one included. By default as many as
            make about 40% of swaps succeed, and at most 64.
        hottest: The maximum temperature of a tuned ladder. By default infinity (the prior) if
            every parameter has a proper prior or two bounds; else 1,000, or less if chains diverge.
    """

    temperatures: tuple[float, ...] | None = attrs.field(default=None, converter=_to_temperatures)
    rungs: int | None = attrs.field(
        default=None, kw_only=True, validator=attrs.validators.optional(validate_count(2))
    )
    hottest: float | None = attrs.field(default=None, kw_only=True)

    def __attrs_post_init__(self) -> None:
        if self.hottest is not None:
            if not isinstance(self.hottest, numbers.Real):
                raise TypeError(f"Tempering: hottest must be a number; got {self.hottest!r}")
            if not self.hottest > 1:
                raise ValueError(f"Tempering: hottest must be above 1; got {self.hottest}")
        if self.temperatures is not None and (self.rungs or self.hottest):
            raise ValueError(
                "Tempering: temperatures fix the whole ladder; omit them, or rungs and hottest"
            )

    def start(self, cold: Population, warmup: Warmup) -> tuple[Populations, LadderState]:
        """Return all rungs, each a copy of `cold` with a wider archive, and the initial state."""
        model, (n_chains, d) = warmup.target.model, cold.state.x.shape
        guard = DivergenceGuard.create_initial(cold.state, model)
        top = self.temperatures[-1] if self.temperatures else self.hottest
        if len(guard.columns) and top == math.inf:
            raise ValueError(
                "Tempering: an infinite temperature samples the prior, and that of "
                f"{model.layout.labels[guard.columns[0]]} is flat over an infinite range; give it "
                "a prior or two bounds, or use a finite temperature"
            )
        if self.temperatures:
            betas = 1 / np.array(self.temperatures)
        else:
            beta = 1 / (top or (_DEFAULT_MAX_TEMPERATURE if len(guard.columns) else math.inf))
            betas = spacing.build_initial_ladder(
                beta, 0 if beta else _INITIAL_OFFSET, d, self.rungs
            )
        prior_draws = model.to_unconstrained(model.draw(warmup.rng, _N_PRIOR_DRAWS), warmup.rng)
        prior_sd = np.nanstd(prior_draws, axis=0)
        prior_sd[guard.columns] = np.inf
        hot = [
            _create_rung(cold, beta * cold.beta, _widen_archive(cold.archive, beta, prior_sd))
            for beta in betas[1:]
        ]
        length = _BASE_WINDOW + _WINDOW_PER_PARAMETER * d
        ladder = LadderState(
            betas, SwapStatistics.create_empty(len(betas), n_chains), guard, length, length
        )
        return (cold, *hot), ladder

    def update(
        self, ladder: LadderState, populations: Populations, warmup: Warmup
    ) -> tuple[Populations, LadderState]:
        """Swap after every generation, and tune the ladder during warm-up."""
        warming_up, swaps, cold = warmup.target.warming_up, ladder.swaps, populations[0]
        if warming_up != ladder.warming_up:
            swaps = swaps.reset_counts()
        populations, swaps = swap_neighbors(populations, swaps, warmup.generation, warmup.rng)
        ladder = attrs.evolve(ladder, swaps=swaps, warming_up=warming_up)
        if populations[1].beta != ladder.betas[1] * cold.beta:  # a stage anneals the whole ladder
            populations = tuple(
                attrs.evolve(rung, beta=float(beta * cold.beta))
                for rung, beta in zip(populations, ladder.betas, strict=True)
            )
        if not warming_up or cold.beta != 1:
            return populations, ladder
        if (
            self.temperatures is None
            and self.hottest is None
            and len(ladder.divergence_guard.columns)
        ):
            populations, ladder = self._lower_max_temperature(ladder, populations)
        return self._tune_ladder(ladder, populations, warmup)

    def _lower_max_temperature(
        self, ladder: LadderState, populations: Populations
    ) -> tuple[Populations, LadderState]:
        """Lower the maximum temperature below that of the first rung that diverges."""
        cold = populations[0]
        ladder = attrs.evolve(
            ladder, divergence_guard=ladder.divergence_guard.include_state(cold.state)
        )
        for index, rung in enumerate(populations):
            if ladder.divergence_guard.is_exceeded(rung.state, rung.beta):
                top = min(2 * rung.beta, math.sqrt(rung.beta))
                betas = spacing.build_initial_ladder(top, 0, cold.state.x.shape[1], self.rungs)
                return _assign_to_rungs(
                    betas, populations[:index], attrs.evolve(ladder, n_generations=0)
                )
        return populations, ladder

    def _tune_ladder(
        self, ladder: LadderState, populations: Populations, warmup: Warmup
    ) -> tuple[Populations, LadderState]:
        """Record one generation of an adaptation window, and respace the rungs at its end."""
        n_generations, swaps = ladder.n_generations + 1, ladder.swaps
        n_burn_in = ladder.window_length // 2
        deficit = populations[0].state.likelihood.max() - populations[-1].state.likelihood
        log_deficit_sum = ladder.log_deficit_sum + float(np.log1p(np.abs(deficit)).mean())
        if n_generations == n_burn_in:
            swaps, log_deficit_sum = swaps.reset_counts(swaps.round_trips), 0.0
        if n_generations < ladder.window_length:
            return populations, attrs.evolve(
                ladder, n_generations=n_generations, swaps=swaps, log_deficit_sum=log_deficit_sum
            )
        betas = None
        last_respacing = _MAX_RESPACING_FRACTION * (warmup.length or math.inf)
        if self.temperatures is None and warmup.generation <= last_respacing:
            d = populations[0].state.x.shape[1]
            mean_log_deficit = log_deficit_sum / (n_generations - n_burn_in)
            offset = 0 if ladder.betas[-1] else d / 2 * math.exp(-mean_log_deficit)
            betas = spacing.respace_ladder(ladder.betas, 1 - swaps.rates, offset, d, self.rungs)
        ladder = attrs.evolve(
            ladder, window_length=2 * ladder.window_length, n_generations=0, tuned=True
        )
        return (
            (populations, ladder) if betas is None else _assign_to_rungs(betas, populations, ladder)
        )

    def ready(self, ladder: LadderState) -> bool | None:
        """Return False, to extend warm-up, until the ladder is tuned and has had round trips.

        Until then the cold chains may agree only because no point of a hot rung has reached them.
        """
        has_round_trips = (
            ladder.swaps.round_trips >= _MIN_ROUND_TRIPS_PER_CHAIN * ladder.swaps.direction.shape[1]
        )
        is_overdue = ladder.window_length >= _MAX_WINDOW_GROWTH * ladder.first_window_length
        is_ready = not ladder.warming_up or is_overdue or (ladder.tuned and has_round_trips)
        return None if is_ready else False

    def report(self, ladder: LadderState) -> Mapping[str, Any]:
        """Return the temperatures, and the swap statistics of the current phase."""
        entry = {
            "temperatures": [1 / beta if beta else math.inf for beta in ladder.betas.tolist()],
            "swap_rates": ladder.swaps.rates.tolist(),
            "round_trips": ladder.swaps.round_trips,
        }
        return {"tempering": entry}


def _create_rung(source: Population, beta: float, archive: ArchiveState | None) -> Population:
    # No tuning: a density fitted to the cold chains is too narrow for a hot rung.
    return Population(source.state, archive, source.adaptive_states, float(beta))


def _widen_archive(
    archive: ArchiveState | None, beta: float, prior_sd: Array
) -> ArchiveState | None:
    """Scale `archive` as a Gaussian scales at `beta`, but at most to `prior_sd`, shape `(d,)`."""
    if archive is None:
        return None
    centre, sd = archive.points.mean(0), archive.points.std(0)
    max_factor = np.maximum(prior_sd / np.where(sd > 0, sd, 1.0), 1.0)
    factor = np.minimum(max_factor, beta**-0.5) if beta else max_factor
    seeds = ArchiveState.seeded(centre + factor * (archive.points - centre))
    return attrs.evolve(seeds, floor=archive.floor)


def _assign_to_rungs(
    betas: Array, populations: Populations, ladder: LadderState
) -> tuple[Populations, LadderState]:
    """Return a ladder at `betas`, each rung initialized from the nearest of `populations`."""
    old = np.array([rung.beta for rung in populations])
    hot = []
    for beta in betas[1:]:
        distance = np.abs(old - beta) / (old + beta + sys.float_info.min)
        source = populations[int(np.argmin(distance))]
        hot.append(_create_rung(source, beta, source.archive))
    swaps = SwapStatistics.create_empty(len(betas), len(populations[0].state))
    return (populations[0], *hot), attrs.evolve(ladder, betas=betas, swaps=swaps, tuned=False)
