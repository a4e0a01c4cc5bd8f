"""The screened starting points of a search, and the choice among them."""

from collections.abc import Sequence

import attrs
import numpy as np

from demetropolis.core.arrays import Array
from demetropolis.emulation.emulator import compute_components, compute_features
from demetropolis.emulation.least_squares import LeastSquares
from demetropolis.emulation.likelihood import Simulations
from demetropolis.emulation.regression import KernelRegression, RegressionProblem
from demetropolis.optimize.basins import Basin
from demetropolis.optimize.excess import compute_excess

# All values are empirical. Lengths are relative to the scale of the starting points.
_SPREAD_QUANTILE = 0.75  # of an output's absolute residuals, which scales it
_MAX_KEPT_OUTPUTS, _MAX_FITTED_POINTS = 1000, 1024
_TARGET_SCALE = 30.0  # gives the regression's targets about the range of those near a mode
_N_OUTLIERS, _N_ROOTS = 2, 3
_N_ROOT_STARTS, _N_ROOT_STEPS = 128, 12
_DIFFERENCE_STEP, _MAX_ROOT_STEP = 0.01, 0.7
_DAMPING = 1e-4  # relative to the trace of the Gauss-Newton matrix
_MIN_ROOT_DISTANCE = 0.5
_MAX_ROOT_MISFIT = 0.15  # relative to the median of the screened points
_MIN_BARRIER = 1.5  # the least ratio of the misfit between two roots to that at them
_SEGMENT_FRACTIONS = np.linspace(0.1, 0.9, 5)[:, None, None]


class ScreenedPoints:
    """Starting points with their responses. All are scored with the same noise parameters.

    Args:
        optimizer: Supplies the likelihood and the scale, and optimizes the noise parameters.

    Attributes:
        points: Those at which the call succeeded, shape `(m, d)`.
    """

    def __init__(self, optimizer: LeastSquares):
        self._optimizer, self._likelihood = optimizer, optimizer.likelihood
        self._outputs = slice(None, None, 1 + self._likelihood.n_outputs // _MAX_KEPT_OUTPUTS)
        self.points, self._log_density = np.empty((0, len(optimizer.scale))), np.empty(0)
        self._responses = self._likelihood.observed_responses[None, self._outputs][:0]
        self._used_rows: set[int] = set()

    def add_batch(self, batch: Simulations) -> None:
        """Add the successful calls of `batch`."""
        if not len(batch := batch.take(batch.log_density > -np.inf)):
            return
        first = self.points
        if not len(first):
            first = self._optimizer.optimize_noise(batch.take([batch.log_density.argmax()])).points
        points, n_inputs = batch.points.copy(), self._likelihood.n_inputs
        points[:, n_inputs:] = first[0, n_inputs:]
        log_density = self._likelihood.compute_log_density(points, batch.responses)
        self.points = np.vstack([self.points, points])
        self._log_density = np.append(self._log_density, log_density)
        self._responses = np.vstack([self._responses, batch.responses[:, self._outputs]])

    def take_highest(self) -> Array:
        """Return the highest unused point, shape `(1, d)`; no row if all are used."""
        return self._take_first(np.argsort(-self._log_density), 1)

    def take_isolated(self) -> Array:
        """Return the unused point that is furthest from a higher one (Preuss 2012)."""
        scaled = (self.points - self.points[0]) / self._optimizer.scale
        norms = np.vecdot(scaled, scaled)
        squared_distances = norms[:, None] + norms - 2 * scaled @ scaled.T
        is_higher = self._log_density > self._log_density[:, None]
        isolation = squared_distances.min(1, where=is_higher, initial=np.inf)
        # Points on the edge of the starts are isolated too, so the rank of the value also counts.
        isolation /= (1 + is_higher.sum(1)) ** (2 / self._likelihood.n_inputs)
        return self._take_first(np.argsort(-isolation, kind="stable"), 1)

    def take_unexplained(self, basins: Sequence[Basin]) -> Array:
        """Return the unused points whose log density most exceeds what the others predict."""
        excess = compute_excess(basins, self.points, self._log_density, self._likelihood.model)
        return self._take_first(np.argsort(-excess[0]), _N_OUTLIERS)

    def _take_first(self, order: Array, count: int) -> Array:
        rows = [row for row in order.tolist() if row not in self._used_rows][:count]
        self._used_rows.update(rows)
        return self.points[rows]

    def find_candidate_starts(self, optima: Simulations) -> Array:
        """Return starts that may lead to another mode, from a regression of all the responses.

        Another mode has about the same responses as the best. So the starts are the regression's
        other solutions for them, and the points that are closer to them than it predicts.

        Args:
            optima: The known modes, the best first.

        Raises:
            ValueError: The regression is degenerate.
        """
        points = np.vstack([self.points[-_MAX_FITTED_POINTS:], optima.points])
        responses = np.vstack(
            [self._responses[-_MAX_FITTED_POINTS:], optima.responses[:, self._outputs]]
        )
        residuals = responses - optima.responses[0, self._outputs]
        spread = np.quantile(np.abs(residuals), _SPREAD_QUANTILE, axis=0)
        residuals = np.arcsinh(residuals / np.where(spread > 0, spread, np.inf))
        residuals *= _TARGET_SCALE / np.sqrt(residuals.shape[1])
        targets = residuals @ compute_components(residuals).T
        features = [compute_features(self._likelihood, points, space) for space in (0, 1)]
        problem = RegressionProblem(
            features, features, targets, np.ones(len(points)), np.ones(len(points), bool)
        )
        regression = problem.fit_regression(None)
        errors, precisions = regression.compute_leave_one_out()
        misfits = np.linalg.norm(targets, axis=1)
        excess = (np.linalg.norm(targets - errors, axis=1) - misfits) * np.sqrt(precisions)
        first_row = len(self.points) + len(optima) - len(points)
        outliers = self._take_first(first_row + np.argsort(-excess[: -len(optima)]), _N_OUTLIERS)
        solver = _RootFinder(self._optimizer, regression)
        roots = solver.find_roots(points[:_N_ROOT_STARTS])
        roots = solver.select_new_roots(roots, optima.points, _MAX_ROOT_MISFIT * np.median(misfits))
        return np.vstack([outliers, roots])


@attrs.frozen(eq=False)
class _RootFinder:
    """Finds the inputs at which the targets of `regression` are zero."""

    optimizer: LeastSquares
    regression: KernelRegression

    def _predict_targets(self, points: Array) -> Array:
        """Return the targets for `points`, shape `(..., d)`."""
        flat, space = points.reshape(-1, points.shape[-1]), self.regression.kernel.space
        features = compute_features(self.optimizer.likelihood, flat, space)
        return self.regression.predict_targets(features).reshape(*points.shape[:-1], -1)

    def find_roots(self, points: Array) -> Array:
        """Return `points`, shape `(m, d)`, after damped Gauss-Newton steps."""
        n_inputs, scale = self.optimizer.likelihood.n_inputs, self.optimizer.scale
        axes = np.diag(scale)[:n_inputs]
        offsets = _DIFFERENCE_STEP * np.vstack([np.zeros(len(scale)), axes])
        for _ in range(_N_ROOT_STEPS):
            targets = self._predict_targets(points[:, None] + offsets)
            jacobians = (targets[:, 1:] - targets[:, :1]) / _DIFFERENCE_STEP
            matrices = jacobians @ jacobians.mT
            damping = _DAMPING * matrices.trace(0, 1, 2) + np.finfo(float).eps
            matrices += damping[:, None, None] * np.eye(n_inputs)
            steps = np.linalg.solve(matrices, jacobians @ targets[:, 0, :, None])[..., 0]
            steps /= np.maximum(np.linalg.norm(steps, axis=1, keepdims=True) / _MAX_ROOT_STEP, 1)
            points = points - steps @ axes
        return points

    def select_new_roots(self, roots: Array, known: Array, max_misfit: float) -> Array:
        """Return the best `roots` that a barrier separates from `known` and from each other."""
        misfits = np.linalg.norm(self._predict_targets(roots), axis=1)
        is_new, selected = misfits < max_misfit, list[int]()

        def exclude_connected(point: Array) -> None:
            distances = np.linalg.norm((roots - point) / self.optimizer.scale, axis=1)
            between = self._predict_targets(point + _SEGMENT_FRACTIONS * (roots - point))
            barriers = np.linalg.norm(between, axis=2).max(0)
            is_new[:] &= (distances > _MIN_ROOT_DISTANCE) & (barriers > _MIN_BARRIER * misfits)

        for point in known:
            exclude_connected(point)
        while is_new.any() and len(selected) < _N_ROOTS:
            selected.append(int(np.where(is_new, misfits, np.inf).argmin()))
            exclude_connected(roots[selected[-1]])
        return roots[selected]
