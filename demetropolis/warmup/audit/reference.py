"""The draws under audit, as the reference against which any other mass is measured."""

import attrs
import numpy as np

from demetropolis.core.arrays import Array, Rng
from demetropolis.density.fit import refit_density, split_by_mode
from demetropolis.density.student_mixture import Shape
from demetropolis.warmup.window import EvaluatedPoints

_MAX_LOG_WEIGHT_SD = 1.0  # a density that fits the draws less well is refitted; empirical
_DEFENSIVE_WEIGHT = 0.04
# The upper tails of the draws' importance weights, as fractions of the draws.
_TAIL_FRACTIONS = np.array([0.0, 0.01, 0.1])
# Importance sampling is unbiased, so by Markov's inequality it overstates a tail's mass by this
# factor with a probability of at most its inverse.
_TOLERATED_FACTOR = 5


@attrs.frozen(eq=False)
class Reference:
    """The draws, and a density that is fitted to them alone.

    Attributes:
        draws: With one leading axis.
        labels: For each draw, the mode of the tuned density that it belongs to.
        density: Normalized, with each mode weighted by its fraction of the draws.
        log_mass: The log of the mass that the draws cover, up to the model's constant.
        thresholds: The log weights that `_TAIL_FRACTIONS` of the draws exceed.
    """

    draws: EvaluatedPoints
    labels: Array
    density: Shape
    log_mass: float
    thresholds: Array

    def compute_log_weights(self, evaluated: EvaluatedPoints) -> Array:
        """Return log importance weights against `density`, relative to the draws' median."""
        log_proposal = self.density.log_density(evaluated.points)
        return np.asarray(evaluated.log_density - log_proposal - self.log_mass)

    def select_missing_mass(self, evaluated: EvaluatedPoints, masses: Array) -> Array:
        """Return the part of each importance sample's mass that the draws lack.

        Where the weights exceed a threshold, the draws and the importance sample must find about
        the same mass. The threshold at which they differ most is used.

        Args:
            evaluated: An importance sample.
            masses: The mass that each of its points stands for, relative to the draws'.
        """
        in_tail = self.compute_log_weights(evaluated) > self.thresholds[:, None]
        totals = in_tail @ masses
        surplus = totals - _TOLERATED_FACTOR * _TAIL_FRACTIONS
        best = int(surplus.argmax())
        return np.asarray(masses * in_tail[best] * (surplus[best] / (totals[best] or 1.0)))


def build_reference(chains: EvaluatedPoints, density: Shape | None, rng: Rng) -> Reference | None:
    """Return the reference for `chains`, with the axes `(generation, chain)`; None if unfittable.

    Args:
        chains: The draws.
        density: The sampler's fitted density, if it has one. It is refitted if it is poor.
        rng: The generator for that fit.
    """
    draws = chains.flatten()
    if density is not None:
        reference = _weight_modes(draws, density)
        if reference.compute_log_weights(draws).std() < _MAX_LOG_WEIGHT_SD:
            return reference
    values = np.column_stack([draws.points, draws.log_density])
    density = refit_density(chains.points, density, _DEFENSIVE_WEIGHT, True, rng, values)
    return None if density is None else _weight_modes(draws, density)


def _weight_modes(draws: EvaluatedPoints, density: Shape) -> Reference:
    labels, modes = density.modes_of(draws.points), split_by_mode(density)[0]
    fractions = np.bincount(labels, minlength=len(modes)) / len(labels)
    visited = np.flatnonzero(fractions)
    density = Shape(
        tuple(component for index in visited for component in modes[index].components),
        np.concatenate([fractions[index] * modes[index].weights for index in visited]),
        _DEFENSIVE_WEIGHT,
    )
    log_weights = draws.log_density - density.log_density(draws.points)
    log_mass = float(np.median(log_weights))
    thresholds = np.quantile(log_weights - log_mass, 1 - _TAIL_FRACTIONS)
    return Reference(draws, labels, density, log_mass, thresholds)
