"""Collects the evidence of missing mass: from known basins, evaluated points, probes and tails."""

from collections.abc import Iterator

import attrs
import numpy as np

from demetropolis.core.arrays import Array, Rng
from demetropolis.optimize.basins import ModeSearchState
from demetropolis.optimize.integers import get_integer_columns
from demetropolis.optimize.local_search import OptimizerState, SearchCoroutine, StartPoint
from demetropolis.optimize.search_evaluator import SearchEvaluator
from demetropolis.warmup.audit.reference import Reference
from demetropolis.warmup.audit.regions import MissingMass, fit_local_gaussians, measure_region
from demetropolis.warmup.audit.scale_probes import build_scale_probes, polish_maximum
from demetropolis.warmup.audit.tail_probes import find_suspicious_tails, measure_tail
from demetropolis.warmup.window import EvaluatedPoints

# All values are empirical.
_MIN_PROBED_FRACTION, _MAX_PROBED_MODES = 0.05, 4
_MAX_PROBED_TAILS = 4
_MIN_OUTLIER_EXCESS = 2.0  # in log weight, above that of every draw
_MIN_BASIN_EXCESS = 1.5  # in log weight at a basin's center, above the draws' median
_MIN_SMOOTH_LOG_MASS_FRACTION = -9.0  # a Laplace approximation is seldom further off
# In local sds. The first is large enough for a rough density, but takes a narrow peak of a few nats
# for the curvature of its surroundings. The second resolves any peak of `_MIN_OUTLIER_EXCESS`.
_CURVATURE_STEPS = 1.0, 0.25
_MAX_CONCURRENT = 8
_INTEGER_STEPS = np.array([-1, -1, 1, 1])


@attrs.frozen(eq=False)
class EvidenceCollector:
    """Looks for mass that the draws of `reference` lack.

    Attributes:
        reference: The draws.
        evaluator: Evaluates the probes.
        threshold: The mass that counts as missing, relative to the mass that the draws cover.
        rng: The only source of random numbers.
    """

    reference: Reference
    evaluator: SearchEvaluator
    threshold: float
    rng: Rng

    def probe_scales(self, search: ModeSearchState) -> EvaluatedPoints:
        """Evaluate points at wider and narrower scales around each large mode."""
        probes = [
            build_scale_probes(
                draws.points, search.start_scale, self.evaluator.target.model, self.rng
            )
            for draws in self._split_by_mode()
        ]
        model, indices = self.evaluator.target.model, search.significant_basin_indices
        basins = [search.basins[index] for index in indices[:_MAX_PROBED_MODES]]
        polishing = (polish_maximum(basin, search, model) for basin in basins)
        if not all(model.layout.integer):
            probes += self.evaluator.run_coroutines(polishing, _MAX_CONCURRENT)
        points = np.vstack([self.reference.draws.points[:0], *probes])
        return EvaluatedPoints(points, self.evaluator.compute_log_density(points))

    def find_outlier(self, evaluated: EvaluatedPoints) -> StartPoint | None:
        """Return the point of the highest importance weight, if that is far above every draw's."""
        evaluated = evaluated[np.isfinite(evaluated.log_density)]
        if not len(evaluated):
            return None
        log_weights = self.reference.compute_log_weights(evaluated)
        row = int(log_weights.argmax())
        if log_weights[row] < self.reference.thresholds[0] + _MIN_OUTLIER_EXCESS:
            return None
        return StartPoint(evaluated.points[row], float(evaluated.log_density[row]), True)

    def measure_basins(self, search: ModeSearchState) -> list[MissingMass]:
        """Measure each significant basin that has fewer draws than its density suggests."""
        fractions, searches = search.log_mass_fractions, []
        for index in search.significant_basin_indices:
            basin = search.basins[index]
            center = EvaluatedPoints(basin.whitening.centre[None], np.array([basin.log_density]))
            may_have_mass = not basin.is_smooth or fractions[index] > _MIN_SMOOTH_LOG_MASS_FRACTION
            if may_have_mass and self.reference.compute_log_weights(center) > _MIN_BASIN_EXCESS:
                description = f"in the mode at {self._describe_point(center.points[0])}"
                searches.append(
                    measure_region(
                        basin.whitening, description, self.reference, self.threshold, self.rng
                    )
                )
        found = self.evaluator.run_coroutines(searches, _MAX_CONCURRENT)
        return [attrs.evolve(region, density=None) for region in found]  # the basin has its own

    def measure_outlier(self, outlier: StartPoint) -> MissingMass | None:
        """Measure the region that the curvature at `outlier` outlines."""
        label = self.reference.density.modes_of(outlier.point[None])[0]
        components = self.reference.density.components
        nearest = next(
            (component for component in components if component.mode == label), components[0]
        )
        start = OptimizerState(
            outlier.point, outlier.log_density, nearest.whitening.covariance_factor
        )
        description = f"around {self._describe_point(outlier.point)}"
        found: list[MissingMass] = []
        for step in _CURVATURE_STEPS:
            searches = (
                measure_region(gaussian, description, self.reference, self.threshold, self.rng)
                for gaussian in self.evaluator.run_coroutine(fit_local_gaussians(start, step))
            )
            found += self.evaluator.run_coroutines(searches, _MAX_CONCURRENT)
            if any(region.total > self.threshold for region in found):
                break
        return max(found, key=lambda region: region.total, default=None)

    def measure_tails(self) -> list[MissingMass]:
        """Measure the mass beyond the marginals that end where the density is still high."""
        tails = [tail for draws in self._split_by_mode() for tail in find_suspicious_tails(draws)]
        tails.sort(key=lambda tail: -tail.suspicion)
        labels = self.evaluator.target.model.layout.labels
        searches: list[SearchCoroutine[MissingMass]] = []
        for tail in tails[:_MAX_PROBED_TAILS]:
            end = "largest" if tail.sign > 0 else "smallest"
            description = f"beyond the {end} draw of {labels[tail.column]}"
            searches.append(
                measure_tail(tail, description, self.reference, self.threshold, self.rng)
            )
        # Beyond one mode's tail there may be another mode, which has draws of its own.
        return [
            attrs.evolve(region, masses=region.masses * self._is_uncovered(region.evaluated.points))
            for region in self.evaluator.run_coroutines(searches, _MAX_CONCURRENT)
        ]

    def measure_constant_integers(self) -> list[MissingMass]:
        """Measure the neighbors of each integer that has the same value in all draws."""
        model, draws = self.evaluator.target.model, self.reference.draws
        natural, found = model.to_natural(draws.points), []
        for column in (j for j in get_integer_columns(model) if not np.ptp(natural[:, j])):
            rows = self.rng.integers(len(draws), size=len(_INTEGER_STEPS))
            shifted = natural[rows]
            shifted[:, column] += _INTEGER_STEPS
            points = model.to_unconstrained(shifted, self.rng)
            is_valid = np.isfinite(points).all(1)
            points, rows = points[is_valid], rows[is_valid]
            log_density = self.evaluator.compute_log_density(points)
            log_ratio = log_density - model.log_jacobian(points) - draws.log_density[rows]
            log_ratio += model.log_jacobian(draws.points[rows])
            masses = np.exp(np.minimum(log_ratio, 0)) * 2 / len(_INTEGER_STEPS)
            description = f"at other values of {model.layout.labels[column]}"
            found.append(MissingMass(EvaluatedPoints(points, log_density), masses, description))
        return [region for region in found if region.total > self.threshold]

    def _is_uncovered(self, points: Array) -> Array | bool:
        if len(points) == 0 or not np.ptp(self.reference.labels):
            return True
        labels, draws = self.reference.density.modes_of(points), self.reference.draws.points
        is_outside = np.ones(len(points), bool)
        for label in np.unique(labels):
            own = draws[self.reference.labels == label]
            rows = labels == label
            is_outside[rows] = ((points[rows] < own.min(0)) | (points[rows] > own.max(0))).any(1)
        return is_outside

    def _split_by_mode(self) -> Iterator[EvaluatedPoints]:
        labels = self.reference.labels
        fractions = np.bincount(labels) / len(labels)
        for label in np.argsort(-fractions)[:_MAX_PROBED_MODES]:
            if fractions[label] >= _MIN_PROBED_FRACTION:
                yield self.reference.draws[labels == label]

    def _describe_point(self, point: Array) -> str:
        model = self.evaluator.target.model
        return str(model.layout.describe_point(model.to_natural(point)))
