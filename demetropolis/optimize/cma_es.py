"""Maximizes a rough log density by CMA-ES, which uses only the ranks of its values."""

import math

import attrs
import numpy as np

from demetropolis.core.arrays import Array, Rng
from demetropolis.optimize.local_search import BasinFinder, OptimizerState, SearchCoroutine

# Empirical limits, and the rule that ends the optimization.
_BASE_GENERATIONS, _GENERATIONS_PER_DIMENSION = 150, 40
_MAX_RANK_ONE_RATE, _MAX_RANK_MU_RATE = 0.3, 0.4
_MIN_LOG_GROWTH, _MAX_LOG_GROWTH = 0.25, 0.7  # of the step size, while it is too small
_QUARTILES = 0.75, 0.25
_TYPICAL_RANGE = 0.9  # times sqrt(d / 2): near the interquartile range of posterior log densities
_MAX_FINAL_RANGE = 4  # times that
_N_AVERAGED, _N_FINAL_RANGES = 3, 5  # generations
_MIN_LOG_MASS_GAIN = 0.3
_BASE_STALLED_GENERATIONS = 8


@attrs.frozen(eq=False)
class _Strategy:
    """The constants of CMA-ES in `d` dimensions, after Hansen and Ostermeier (2001)."""

    population_size: int
    weights: Array
    mu_eff: float
    path_rate: float
    step_rate: float
    rank_one_rate: float
    rank_mu_rate: float
    expected_norm: float

    @classmethod
    def for_dimension(cls, d: int) -> "_Strategy":
        size = 2 * (3 + int(2 * math.log(d) + d / 8))
        weights = np.log(size / 2 + 0.5) - np.log(np.arange(1, size // 2 + 1))
        weights /= weights.sum()
        mu_eff = 1 / (weights @ weights)
        return cls(
            size,
            weights,
            mu_eff,
            path_rate=4 / (d + 4),
            step_rate=(mu_eff + 2) / (d + mu_eff + 5),
            # Twice the usual rates: an early rough covariance saves more than a late exact one.
            rank_one_rate=min(4 / ((d + 1.3) ** 2 + mu_eff), _MAX_RANK_ONE_RATE),
            rank_mu_rate=min(
                4 * (mu_eff - 1.75 + 1 / mu_eff) / ((d + 2) ** 2 + mu_eff), _MAX_RANK_MU_RATE
            ),
            expected_norm=math.sqrt(d) * (1 - 1 / (4 * d) + 1 / (21 * d * d)),
        )


class _Distribution:
    """The Gaussian search distribution, with its two evolution paths."""

    def __init__(self, start: OptimizerState, strategy: _Strategy):
        self.mean, self.factor, self._strategy = start.point, start.covariance_factor, strategy
        self._path, self._step_path = np.zeros((2, len(start.point)))

    def update(self, ranked_normals: Array) -> float:
        """Adapt the mean and the covariance, and return the proposed log growth of the step size.

        Args:
            ranked_normals: The standardized points that have any density, best first.
        """
        s = self._strategy
        weights = s.weights[: len(ranked_normals)] / s.weights[: len(ranked_normals)].sum()
        selected = ranked_normals[: len(weights)]
        shift = weights @ selected
        self.mean = self.mean + self.factor @ shift
        for path, rate in ((self._step_path, s.step_rate), (self._path, s.path_rate)):
            path += rate * (math.sqrt((2 / rate - 1) * s.mu_eff) * shift - path)
        change = s.rank_one_rate * np.outer(self._path, self._path)
        change += s.rank_mu_rate * (selected.T * weights) @ selected
        retained = (1 - s.rank_one_rate - s.rank_mu_rate) * np.eye(len(shift))
        values, vectors = np.linalg.eigh(change + retained)
        self.factor = self.factor @ (vectors * values**0.5) @ vectors.T
        self._path = self._path @ (vectors / values**0.5) @ vectors.T
        excess = np.linalg.norm(self._step_path) / s.expected_norm - 1
        return float(s.step_rate / (1 + s.step_rate) * excess)


def maximize_cma_es(
    start: OptimizerState, find_basin_index: BasinFinder, rng: Rng
) -> SearchCoroutine[OptimizerState]:
    """Return a Gaussian on the mode that CMA-ES reaches from `start`.

    The search distribution is kept from shrinking below the posterior's own size, and the
    optimization ends when it has stopped gaining mass. So noise, steps, kinks and boundaries
    that are small relative to the mode do not affect it.

    Args:
        start: The first mean and covariance.
        find_basin_index: Ends the optimization early, at a point of a known basin.
        rng: The generator for the populations.
    """
    d = len(start.point)
    strategy = _Strategy.for_dimension(d)
    search, size = _Distribution(start, strategy), strategy.population_size
    typical_range = _TYPICAL_RANGE * math.sqrt(d / 2)
    best = most_massive = start
    log_masses, ranges, max_log_mass, n_stalled = [], [], -math.inf, 0
    for _ in range(_BASE_GENERATIONS + _GENERATIONS_PER_DIMENSION * d):
        normals = rng.standard_normal((size, d))
        points = search.mean + normals @ search.factor.T
        log_density = yield points
        order = np.argsort(-log_density, kind="stable")[: np.count_nonzero(log_density > -np.inf)]
        ranked = log_density[order]
        if len(ranked) < 2:
            search.mean, search.factor = best.point, search.factor / 2
            continue
        if ranked[0] > best.log_density:
            best = OptimizerState(points[order[0]], float(ranked[0]), search.factor)
            if (basin_index := find_basin_index(best.point, best.log_density)) is not None:
                return attrs.evolve(best, basin_index=basin_index)
        log_growth = search.update(normals[order])
        ranges.append(float(np.subtract(*np.quantile(ranked, _QUARTILES))))
        if np.mean(ranges[-_N_AVERAGED:]) < typical_range:  # narrower than the posterior
            log_growth = max(log_growth, _MIN_LOG_GROWTH) if len(ranked) > size / 2 else 0.0
        search.factor = search.factor * math.exp(min(log_growth, _MAX_LOG_GROWTH))

        # The log density alone would lead into a funnel's neck, so the volume counts too.
        log_volume = np.linalg.slogdet(search.factor)[1]
        log_masses.append(float(np.median(ranked) + log_volume) + math.log(len(ranked)))
        if (log_mass := float(np.mean(log_masses[-_N_AVERAGED:]))) > max_log_mass:
            n_stalled = 0 if log_mass > max_log_mass + _MIN_LOG_MASS_GAIN else n_stalled
            max_log_mass = log_mass
            most_massive = OptimizerState(search.mean, float(ranked[0]), search.factor)
        n_stalled += 1
        if (
            n_stalled > _BASE_STALLED_GENERATIONS + d
            and np.median(ranges[-_N_FINAL_RANGES:]) < _MAX_FINAL_RANGE * typical_range
        ):
            break
    if (yield most_massive.point[None])[0] == -np.inf:
        return OptimizerState(best.point, best.log_density, most_massive.covariance_factor)
    return most_massive
