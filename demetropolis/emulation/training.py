"""Trains the emulator of one mode, on batches of calls where the emulated posterior has mass."""

import itertools

import attrs
import numpy as np

from demetropolis.core.arrays import Array, Rng
from demetropolis.core.errors import OutOfBudget
from demetropolis.density.safe_fit import attempt_fit
from demetropolis.emulation.emulator import Emulator, fit_emulator
from demetropolis.emulation.likelihood import OutputLikelihood, Simulate, Simulations
from demetropolis.emulation.local_mixture import CandidateDensity, LocalMixture
from demetropolis.emulation.particles import N_PARTICLES, explore_density
from demetropolis.emulation.search import BATCH_SIZE
from demetropolis.optimize.basins import Basin

# All values are empirical. An error is a difference of log densities, in nats.
_FIRST_POWERS = (0.25, 0.5)  # of the likelihood, so that training starts wider than the posterior
_FIRST_POINTS_PER_INPUT = 4
_N_VALIDATION_POINTS = 24  # per batch; the others go where the emulator is least certain
_N_CANDIDATES = 1500
_FRONTIER_DROP, _LOW_QUANTILE = 4.0, 0.02  # candidates lie down to this far below that quantile
_FRONTIER_ERROR_FACTOR = 9  # times the tolerated mean error, for any one point
_MAX_COVERED_ERROR = 2.0
_ACCURATE_ERROR = 0.1
_CALLS_PER_ERROR = 6000  # after n calls, another batch pays if the error exceeds n / this
_MAX_BATCHES, _MIN_JUDGED_BATCHES = 24, 8
_N_RECENT_BATCHES, _MIN_IMPROVEMENT = 4, 0.9
_MAX_USEFUL_ERROR = 1.0
_MAX_ERROR = 3.0  # per point


@attrs.frozen(eq=False)
class EmulatedMode:
    """A trained emulator, with its posterior.

    Attributes:
        emulator: The emulator.
        density: A density fitted to `particles`.
        particles: Draws from the emulated posterior, shape `(m, d)`.
        error: The mean absolute error of the emulated log density at its own draws.
    """

    emulator: Emulator
    density: CandidateDensity
    particles: Array
    error: float

    def covers_point(self, likelihood: OutputLikelihood, simulation: Simulations) -> bool:
        """Return True if `simulation`, one row, is among the particles and is well predicted."""
        points = np.vstack([simulation.points, self.particles])
        log_fitted = self.density.evaluate_points(points)[0]
        emulated = self.emulator.compute_log_likelihood(likelihood, points)
        emulated += likelihood.compute_log_prior(points)
        log_weights = emulated - log_fitted
        is_predicted = abs(emulated[0] - simulation.value) < _MAX_COVERED_ERROR
        return bool(is_predicted and log_weights[0] < np.quantile(log_weights, 1 - _LOW_QUANTILE))


class EmulatorTraining:
    """Alternates calls, fits and exploration, until more calls would not repay themselves.

    Args:
        likelihood: Scores responses.
        simulate: Calls the simulator, and may raise `OutOfBudget`.
        rng: The only source of random numbers.
    """

    def __init__(self, likelihood: OutputLikelihood, simulate: Simulate, rng: Rng):
        self._likelihood, self._simulate, self._rng = likelihood, simulate, rng

    def train_emulator(self, basin: Basin, optimum: Simulations) -> EmulatedMode | None:
        """Return the emulator of `basin`, whose center is `optimum`; None if it is of no use."""
        local = LocalMixture.create_empty(optimum.points.size)
        density = CandidateDensity(basin.build_density(), local)
        particles = density.draw_points(self._rng, N_PARTICLES)
        n_first = max(BATCH_SIZE, _FIRST_POINTS_PER_INPUT * self._likelihood.n_inputs)
        try:
            simulations = Simulations.concatenate([optimum, self._simulate(particles[:n_first])])
        except OutOfBudget:
            return None
        emulator, is_complete, errors = None, False, [np.inf]
        for index in itertools.count():
            power = _FIRST_POWERS[index] if index < len(_FIRST_POWERS) and not is_complete else 1.0
            step = attempt_fit(
                self._refit_emulator, simulations, particles, density, emulator, power, is_complete
            )
            if step is None:
                return None
            emulator, density, particles, points, lowest = step
            if is_complete:
                break
            try:
                batch = self._simulate(points)
            except OutOfBudget:
                is_complete = True
                continue
            simulations = Simulations.concatenate([simulations, batch])
            limit = max(_ACCURATE_ERROR, len(simulations) / _CALLS_PER_ERROR)
            tolerance = _FRONTIER_ERROR_FACTOR * limit
            error, n_excluded = self._validate_emulator(emulator, batch, lowest, tolerance)
            errors.append(error)
            is_complete = (power == 1 and error < limit and not n_excluded) or _has_stalled(errors)
        assert emulator is not None
        if min(errors[-2:]) > _MAX_USEFUL_ERROR:
            return None
        return EmulatedMode(emulator, density, particles, errors[-1])

    def _refit_emulator(
        self,
        simulations: Simulations,
        particles: Array,
        density: CandidateDensity,
        previous: Emulator | None,
        power: float,
        is_final: bool,
    ) -> tuple[Emulator, CandidateDensity, Array, Array, float]:
        """Fit the emulator, and explore its posterior with the likelihood raised to `power`.

        Returns:
            The emulator, the density, the particles, the points of the next batch, and a low
            quantile of the particles' log density.
        """
        likelihood, rng, whitening = (
            self._likelihood,
            self._rng,
            density.fitted.components[0].whitening,
        )
        emulator = fit_emulator(likelihood, simulations, particles, whitening, previous, rng)

        def compute_log_density(points: Array) -> Array:
            log_likelihood = emulator.compute_log_likelihood(likelihood, points)
            return likelihood.compute_log_prior(points) + power * log_likelihood

        exploration = explore_density(compute_log_density, particles, density, is_final, rng)
        particles, proposals = exploration.snapshots[-1], exploration.proposals
        lowest = float(np.quantile(exploration.log_density[-1], _LOW_QUANTILE))
        if is_final:  # a refit would move the fitted density from under its local components
            return emulator, exploration.density, particles, particles[:0], lowest
        candidates = rng.permutation(proposals[proposals[:, -1] > lowest - _FRONTIER_DROP, :-1])
        candidates = np.vstack([candidates[:_N_CANDIDATES], particles])
        rows = emulator.regression.select_uncertain(
            emulator.compute_features(likelihood, candidates), BATCH_SIZE - _N_VALIDATION_POINTS
        )
        points = np.vstack([rng.choice(particles, _N_VALIDATION_POINTS, False), candidates[rows]])
        return emulator, exploration.fit_density(rng), particles, points, lowest

    def _validate_emulator(
        self, emulator: Emulator, batch: Simulations, lowest: float, tolerance: float
    ) -> tuple[float, int]:
        """Return the particles' error, and how many errors above `lowest` exceed `tolerance`."""
        with np.errstate(all="ignore"):
            errors = batch.log_density - self._likelihood.compute_log_prior(batch.points)
            errors -= emulator.compute_log_likelihood(self._likelihood, batch.points)
        n_excluded = np.count_nonzero((batch.log_density > lowest) & (errors > tolerance))
        errors = errors[:_N_VALIDATION_POINTS][np.isfinite(errors[:_N_VALIDATION_POINTS])]
        deviations = np.abs(errors - np.median(errors)) if len(errors) else _MAX_ERROR
        return float(np.mean(np.minimum(deviations, _MAX_ERROR))), int(n_excluded)


def _has_stalled(errors: list[float]) -> bool:
    """Return True if the batches with these `errors` are too many, or the last have not helped."""
    if len(errors) <= _MIN_JUDGED_BATCHES:
        return False
    earlier, recent = errors[:-_N_RECENT_BATCHES], errors[-_N_RECENT_BATCHES:]
    return len(errors) > _MAX_BATCHES or min(recent) > _MIN_IMPROVEMENT * min(earlier)
