"""The stage that finds the modes of a `SimulatorModel` from its outputs, and trains emulators."""

import contextlib
from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np

from demetropolis.core.arrays import Array
from demetropolis.core.errors import OutOfBudget
from demetropolis.core.sampler import Sampler
from demetropolis.core.stage import Population, Warmup
from demetropolis.core.state import State
from demetropolis.core.validation import validate_count
from demetropolis.density.safe_fit import attempt_fit
from demetropolis.density.student_mixture import Shape
from demetropolis.emulation.likelihood import OutputLikelihood, Simulations
from demetropolis.emulation.posterior import EmulatedShape, combine_emulators
from demetropolis.emulation.search import SimulatorSearch
from demetropolis.emulation.smoothness import has_smooth_outputs
from demetropolis.emulation.training import EmulatedMode, EmulatorTraining
from demetropolis.model.simulator import SimulatorModel
from demetropolis.moves.emulated_independence import EmulatedIndependence
from demetropolis.moves.independence import draw_candidates
from demetropolis.moves.scheme import Scheme
from demetropolis.optimize.basins import ModeSearchState
from demetropolis.optimize.noise import estimate_noise_at_mode
from demetropolis.optimize.search_evaluator import SearchEvaluator
from demetropolis.warmup.mode_search import Scout, ScoutState, start_at_modes
from demetropolis.warmup.proposal_tuning import ProposalTuning, apply_tuning

# All values are empirical.
_MAX_INPUTS = 40
_N_SCALE_POINTS, _N_SMOOTHNESS_POINTS = 1000, 4
_MAX_EMULATORS = 8
_MIN_EMULATED_LOG_MASS_FRACTION = -5.0
_OTHER_MOVE_WEIGHT = 0.012  # of each move on the true model, beside `EmulatedIndependence`
_MAX_START_ERROR = 2.0  # in nats; a chain does not start where the emulator is higher than this


class _NotEmulated(Exception):
    """The outputs are of no use. The argument is the reason, for `result.reports`."""


@attrs.frozen
class Emulation(Scout):
    """The mode search for a `SimulatorModel`, which also trains an emulator of its outputs.

    It optimizes by Levenberg-Marquardt, and then trains one emulator per mode, in batches of 64
    calls, for `EmulatedIndependence`. It acts as a plain `Scout` for any other model, for integers
    or more than 40 inputs, and for outputs that are stochastic or cannot be emulated.

    Args:
        screened_simulations: The number of starting points that are evaluated once each. It takes
            the place of `screened_starts`, unless the stage acts as a plain `Scout`.
    """

    screened_simulations: int = attrs.field(default=1000, validator=validate_count())

    def start(self, population: Population, warmup: Warmup) -> tuple[Population, ScoutState]:
        try:
            run = _EmulationRun(self, warmup)
            with np.errstate(all="ignore"):  # far from a mode, the arithmetic may overflow
                return run.start_population(population)
        except _NotEmulated as error:
            population, state = Scout.start(self, population, warmup)
            return population, attrs.evolve(state, emulation={"fallback": str(error)})

    def report(self, state: ScoutState) -> Mapping[str, Any]:
        return {**Scout.report(self, state), "emulation": dict(state.emulation or {})}


class _EmulationRun:
    """One call of `Emulation.start`."""

    def __init__(self, stage: Emulation, warmup: Warmup):
        model = warmup.target.model
        if not isinstance(model, SimulatorModel):
            raise _NotEmulated("the model is not a SimulatorModel")
        if any(model.layout.integer):
            raise _NotEmulated("the model has integer parameters")
        if model.n_inputs > _MAX_INPUTS:
            raise _NotEmulated(f"the simulator has more than {_MAX_INPUTS} inputs")
        self._stage, self._warmup, self._likelihood = stage, warmup, OutputLikelihood(model)
        self._n_calls, self._has_budget = 0, True
        self._user_errstate: Any = np.geterr()

    def start_population(self, population: Population) -> tuple[Population, ScoutState]:
        """Return `population` on the modes, with the emulators if there was budget for them."""
        warmup, sampler = self._warmup, self._warmup.sampler
        search, optima = self._find_modes(population.state)
        report: dict[str, Any] = {"n_search_calls": self._n_calls}
        trained = None
        if any(isinstance(move, EmulatedIndependence) for move in sampler.moves()):
            trained = self._train_emulators(search, optima)
        if trained is None:
            state = ScoutState(search, emulation=report)
            return start_at_modes(population, search, warmup), state
        search, modes = trained
        emulated = [mode for mode in modes.values() if isinstance(mode, EmulatedMode)]
        masses = np.exp(search.log_mass_fractions[list(modes)])
        combined = attempt_fit(
            combine_emulators, self._likelihood, list(modes.values()), masses, warmup.rng
        )
        if combined is None:
            raise _NotEmulated("the emulated posterior cannot be normalized")
        density, posterior = combined
        report["n_training_calls"] = self._n_calls - report["n_search_calls"]
        report["errors"] = [mode.error for mode in emulated]
        shape = EmulatedShape.from_parts(density, posterior, self._likelihood)
        population = attrs.evolve(population, state=self._draw_chains(population.state, shape))
        weights = _compute_move_weights(sampler)
        tuning = ProposalTuning(density, weights, None, search, tuple(modes), emulated=posterior)
        donors = warmup.rng.permutation(np.vstack([mode.particles for mode in emulated]))
        return apply_tuning(population, sampler, tuning, donors), ScoutState(
            search, emulation=report
        )

    def _simulate_points(self, points: Array) -> Simulations:
        if not self._has_budget:
            raise OutOfBudget
        target, n_inputs = self._warmup.target, self._likelihood.n_inputs
        n_records = len(target.evaluations)
        try:
            with np.errstate(**self._user_errstate):
                state = target(points)
        except OutOfBudget:
            self._has_budget = False
            raise
        log = target.evaluations[n_records:]
        self._n_calls += len(log)
        outputs = np.full((len(points), self._likelihood.n_outputs), np.nan)
        # A point outside the support has no record.
        if len(log) and (logged := log.read_outputs()) is not None:
            rows = {inputs.tobytes(): row for row, inputs in enumerate(log.points[:, :n_inputs])}
            for index, inputs in enumerate(state.natural.x[:, :n_inputs]):
                if (row := rows.get(inputs.tobytes())) is not None:
                    outputs[index] = logged[row]
        log_density = np.where(np.isfinite(outputs).all(1), state.log_density, -np.inf)
        return Simulations(state.x, log_density, self._likelihood.to_responses(outputs))

    def _find_modes(self, chains: State) -> tuple[ModeSearchState, list[Simulations]]:
        """Return the state of the search, and the simulation at the center of each basin."""
        warmup, rng = self._warmup, self._warmup.rng
        starts = np.vstack([chains.x, warmup.draw_starts(rng, _N_SCALE_POINTS)])
        starts = starts[np.isfinite(starts).all(1)]
        scale = np.where(np.ptp(starts, axis=0) > 0, starts.std(0), 1.0)
        if not has_smooth_outputs(self._simulate_points, starts[:_N_SMOOTHNESS_POINTS], scale, rng):
            raise _NotEmulated("the outputs are stochastic or chaotic")
        finder = SimulatorSearch(
            self._likelihood, self._simulate_points, warmup.draw_starts, scale, rng
        )
        noise_sd = None
        with contextlib.suppress(OutOfBudget):
            finder.find_modes(
                chains.x, self._stage.screened_simulations, self._stage.multimodal_starts
            )
        if not finder.state.basins:
            if not self._has_budget:
                raise OutOfBudget
            raise _NotEmulated("no optimization of the outputs succeeded")
        is_cut_short = finder.state.n_starts >= self._stage.multimodal_starts
        if is_cut_short and len(finder.state.major_basins) > _MAX_EMULATORS:
            raise _NotEmulated("there are too many modes")
        mode = finder.state.dominant_basin.whitening
        with contextlib.suppress(OutOfBudget):  # for the optimizations that an audit may start
            probe = estimate_noise_at_mode(mode.centre, mode.covariance_factor, rng)
            noise_sd = SearchEvaluator(warmup.target, scale, rng).run_coroutine(probe)
        search = attrs.evolve(
            finder.state,
            noise_sd=noise_sd,
            n_evaluations=self._n_calls,
            budget_exhausted=not self._has_budget,
        )
        return search, finder.optima

    def _train_emulators(
        self, search: ModeSearchState, optima: list[Simulations]
    ) -> tuple[ModeSearchState, dict[int, EmulatedMode | Shape]] | None:
        """Train an emulator for each large basin that no earlier one covers.

        Returns:
            `search` without the covered basins, and by the index of each significant basin its
            emulator, or else its Gaussian approximation. None if there is no emulator.
        """
        likelihood, basins = self._likelihood, dict(enumerate(search.basins))
        is_large = search.log_mass_fractions > _MIN_EMULATED_LOG_MASS_FRACTION
        emulated: dict[int, EmulatedMode] = {}
        for index in search.significant_basin_indices:
            owners = (
                i for i, mode in emulated.items() if mode.covers_point(likelihood, optima[index])
            )
            if (owner := next(owners, None)) is not None:
                basins[owner] = basins[owner].merge_optimum(basins.pop(index))
            elif is_large[index] and self._has_budget and len(emulated) < _MAX_EMULATORS:
                training = EmulatorTraining(likelihood, self._simulate_points, self._warmup.rng)
                if (mode := training.train_emulator(basins[index], optima[index])) is not None:
                    emulated[index] = mode
                elif self._has_budget and not emulated:
                    raise _NotEmulated("the emulator remained inaccurate")
        if not emulated:
            return None
        search, original_indices = attrs.evolve(search, basins=tuple(basins.values())), list(basins)
        indices = {*search.significant_basin_indices, *map(original_indices.index, emulated)}
        return search, {
            index: emulated.get(original_indices[index]) or search.basins[index].build_density()
            for index in sorted(indices)
        }

    def _draw_chains(self, chains: State, shape: EmulatedShape) -> State:
        """Return chains at draws from the emulated posterior that the simulator confirms."""
        candidates = draw_candidates(shape, 2 * len(chains), self._warmup.rng)
        drawn = self._warmup.target(candidates.points)
        errors = candidates.log_surrogate + shape.posterior.log_evidence - drawn.log_density
        order = np.argsort(np.maximum(errors, _MAX_START_ERROR), kind="stable")
        selected = drawn.take(order[: len(chains)])
        return chains.where(selected.log_density > -np.inf, selected)


def _compute_move_weights(sampler: Sampler) -> Array | None:
    """Return the weights of a scheme that has `EmulatedIndependence` as a member; else None."""
    if not isinstance(sampler, Scheme) or sampler.in_turn:
        return None
    is_emulated = [isinstance(member, EmulatedIndependence) for member in sampler.members]
    return np.where(is_emulated, 1.0, _OTHER_MOVE_WEIGHT) if any(is_emulated) else None
