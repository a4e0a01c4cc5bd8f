"""Explores an emulated posterior with many particles, and fits a density to them."""

from collections.abc import Callable

import attrs
import numpy as np

from demetropolis.core.arrays import Array, Rng
from demetropolis.core.proposal import draw_acceptance
from demetropolis.density.model_selection import TrainingData, fit_mode
from demetropolis.density.weighted_sample import WeightedSample
from demetropolis.emulation.local_mixture import CandidateDensity

# All values are empirical.
N_PARTICLES = 1000
_MIN_CYCLES, _MAX_CYCLES = 3, 10
_FINAL_CYCLE_FACTOR = 3
_MAX_LOG_WEIGHT = 1.7  # above the particles' median; a higher particle gets a local component
_MAX_NEW_COMPONENTS, _MAX_CURVATURE_POINTS = 12, 1500  # per cycle
_GAMMA_SCALE, _MIN_GAMMA_FRACTION = 2.4, 0.03
_MIN_STEP, _MAX_STEP = 0.05, 0.8  # of the Crank-Nicolson move
_TRAINING_FRACTION = 0.75


@attrs.frozen(eq=False)
class Exploration:
    """The outcome of `explore_density`.

    Attributes:
        snapshots: The particles after each of the last cycles, shape `(cycle, particle, d)`.
        log_density: Their log densities, shape `(cycle, particle)`.
        proposals: The later proposals, shape `(m, d + 1)`; the last column is the log density.
        density: The proposal density, with its new local components.
    """

    snapshots: Array
    log_density: Array
    proposals: Array
    density: CandidateDensity

    def fit_density(self, rng: Rng) -> CandidateDensity:
        """Return `density` with its fitted part refitted, and validated on other particles."""
        rows = np.concatenate([self.snapshots, self.log_density[..., None]], axis=2)

        def build_sample(particles: slice) -> WeightedSample:
            selected = rows[:, particles]
            return WeightedSample.from_chains(selected[..., :-1], selected.shape[1], selected[-1])

        split = int(_TRAINING_FRACTION * rows.shape[1])
        full, training, validation = map(build_sample, np.s_[:, :split, split:])
        data = TrainingData(full, training, validation)
        return attrs.evolve(self.density, fitted=fit_mode(data, self.density.fitted, False, rng))


def explore_density(
    compute_log_density: Callable[[Array], Array],
    particles: Array,
    density: CandidateDensity,
    is_final: bool,
    rng: Rng,
) -> Exploration:
    """Move `particles`, shape `(n, d)`, and extend `density` to wherever it is far too low.

    Each cycle has an independence, a Crank-Nicolson and a difference step. Local steps alone would
    take thousands of cycles to diffuse along a thin, curved ridge. There are more cycles if
    `is_final`.
    """
    (n, d), x, values = particles.shape, particles.copy(), compute_log_density(particles)
    snapshots, snapshot_values, proposals = [], [], []
    max_new = int(np.clip(_MAX_CURVATURE_POINTS // d**2, 1, _MAX_NEW_COMPONENTS))

    def accept_proposals(rows: Array, points: Array, log_hastings: Array | float) -> Array:
        proposed = compute_log_density(points)
        accepted = draw_acceptance(proposed - values[rows] + log_hastings, rng)
        x[rows[accepted]], values[rows[accepted]] = points[accepted], proposed[accepted]
        proposals.append(np.column_stack([points, proposed]))
        return proposed

    factor, last_extension = _FINAL_CYCLE_FACTOR if is_final else 1, 0
    for cycle in range(1, factor * _MAX_CYCLES + 1):
        drawn, log_proposal = density.draw_points(rng, n), density.evaluate_points(x)[0]
        max_log_weight = np.median(values - log_proposal) + _MAX_LOG_WEIGHT
        log_hastings = log_proposal - density.evaluate_points(drawn)[0]
        drawn_values = accept_proposals(np.arange(n), drawn, log_hastings)
        steps = _MAX_STEP * (_MIN_STEP / _MAX_STEP) ** rng.random((n, 1))
        points, current = density.fitted.nudge(x, steps, rng)
        accept_proposals(np.arange(n), points, current - density.fitted.log_density(points))
        halves = rng.permutation(n).reshape(2, -1)
        for moving, resting in (halves, halves[::-1]):
            first, second = x[rng.choice(resting, (2, len(moving)))]
            gamma = _GAMMA_SCALE / np.sqrt(d) * _MIN_GAMMA_FRACTION ** rng.random((len(moving), 1))
            accept_proposals(moving, x[moving] + gamma * (first - second), 0.0)
        snapshots.append(x.copy())
        snapshot_values.append(values.copy())
        density = density.update_masses(drawn, drawn_values)
        n_components = len(density.local.masses)
        density = density.cover_points(compute_log_density, x, values, max_log_weight, max_new)
        if len(density.local.masses) > n_components:
            last_extension = cycle
        if cycle >= max(factor * _MIN_CYCLES, last_extension + factor):
            break
    return Exploration(
        np.array(snapshots[-_MIN_CYCLES:]),
        np.array(snapshot_values[-_MIN_CYCLES:]),
        np.vstack(proposals[len(proposals) // 2 :]),
        density,
    )
