"""Kernel regression, with its metric, length scale and nugget chosen by leave-one-out error."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import attrs
import numpy as np

from demetropolis.core.arrays import Array

# All values are empirical. Targets are in noise scales.
_FIRST_LENGTH, _LENGTH_FACTOR = 4.0, 2.0  # in root mean square radii of the reference points
_FIRST_NUGGET, _NUGGET_FACTOR, _MIN_NUGGET = 1e-8, 30.0, 1e-12
_NEGLIGIBLE_ERROR = 0.02
_MAX_LINE_SEARCH_STEPS, _MIN_LOSS_GAIN = 3, 0.02
_SKEW_STEP, _MAX_EXPONENT, _MAX_SKEWED_DIMENSION = 0.25, 3.0, 12
_MIN_METRIC_EIGENVALUE = 1e-4  # relative to the largest
_N_GRADIENT_POINTS, _GRADIENT_STEP = 64, 0.05
_MIN_ROWS_PER_FEATURE = 16  # of a chunk, to repay the projection of the training features
_CHUNK_SIZE = 1 << 15  # kernel values, which then stay in the CPU's cache


@attrs.frozen(eq=False)
class Kernel:
    """An inverse multiquadric kernel plus a linear one, on standardized features.

    Attributes:
        space: The index of the feature space.
        skews: For each feature u, the a in its transform `(exp(a u) - 1) / a`, shape `(d,)`.
            Outputs often saturate at one end of an input's range.
        metric: Maps features to the coordinates in which distance is measured, shape `(d, d)`.
        length: The length scale in those coordinates.
        nugget: The variance of the errors, relative to the kernel's.
    """

    space: int
    skews: Array
    metric: Array
    length: float = _FIRST_LENGTH
    nugget: float = _FIRST_NUGGET

    def warp_features(self, standardized: Array) -> Array:
        """Return the features that the kernel takes, for `standardized`, shape `(m, d)`."""
        if not len(columns := np.flatnonzero(self.skews)):
            return standardized
        warped, skews = standardized.copy(), self.skews[columns]
        exponents = standardized[:, columns] * skews
        bounded = np.minimum(exponents, _MAX_EXPONENT)  # and linear from there
        warped[:, columns] = (np.exp(bounded) * (1 + exponents - bounded) - 1) / skews
        return warped

    def compute_nonlinear_part(self, first: Array, second: Array) -> Array:
        """Return the first term for all pairs of rows, shape `(len(first), len(second))`."""
        a, b = first @ (self.metric / self.length), second @ (self.metric / self.length)
        left = np.column_stack([a, 1 + np.vecdot(a, a), np.ones(len(a))])
        values = left @ np.column_stack([-2 * b, np.ones(len(b)), np.vecdot(b, b)]).T
        return np.asarray(np.reciprocal(np.sqrt(values, out=values), out=values))

    def compute_matrix(self, first: Array, second: Array) -> Array:
        """Return the kernel for all pairs of rows."""
        linear: Array = first @ second.T / first.shape[1] + 1
        return np.asarray(linear + self.compute_nonlinear_part(first, second))


@attrs.frozen(eq=False)
class KernelRegression:
    """A fitted function from d features to k targets.

    Attributes:
        kernel: The kernel.
        center: Subtracted from the features, shape `(d,)`.
        scale: Then divides them, shape `(d,)`.
        features: The warped training features, shape `(n, d)`.
        nuggets: The error variance of each of them, shape `(n,)`.
        weights: Shape `(n, k)`.
        loss: The mean log of the squared leave-one-out errors.
    """

    kernel: Kernel
    center: Array
    scale: Array
    features: Array
    nuggets: Array
    weights: Array
    loss: float

    def predict_targets(self, features: Array) -> Array:
        """Return the targets at `features`, shape `(m, d)`; they have shape `(m, k)`."""
        return self.predict_from_warped(self.warp_features(features))

    def warp_features(self, features: Array) -> Array:
        """Return `features`, shape `(m, d)`, standardized and warped as the kernel takes them."""
        return self.kernel.warp_features((features - self.center) / self.scale)

    def predict_from_warped(self, features: Array) -> Array:
        """As `predict_targets`, for a result of `warp_features`."""
        slopes = self.features.T @ self.weights / len(self.center)
        targets = features @ slopes + self.weights.sum(0)
        size = max(_CHUNK_SIZE // len(self.features), _MIN_ROWS_PER_FEATURE * len(self.center))
        for start in range(0, len(features), size):
            values = self.kernel.compute_nonlinear_part(
                features[start : start + size], self.features
            )
            targets[start : start + size] += values @ self.weights
        return np.asarray(targets)

    def _build_training_matrix(self) -> Array:
        matrix = self.kernel.compute_matrix(self.features, self.features)
        return np.asarray(matrix + np.diag(self.nuggets))

    def compute_leave_one_out(self) -> tuple[Array, Array]:
        """Return the errors, shape `(n, k)`, and their relative precisions, shape `(n,)`."""
        precisions = np.linalg.inv(self._build_training_matrix()).diagonal()
        return self.weights / precisions[:, None], precisions

    def select_uncertain(self, features: Array, count: int) -> Array:
        """Return `count` rows of `features`, each of the largest variance given those before it."""
        from scipy import linalg

        features, kernel = self.warp_features(features), self.kernel
        matrix = self._build_training_matrix()
        explained = linalg.solve_triangular(
            np.linalg.cholesky(matrix), kernel.compute_matrix(self.features, features), lower=True
        )
        variances = 2 + np.vecdot(features, features) / len(self.center) - (explained**2).sum(0)
        rows, updates = np.empty(count, np.intp), np.zeros((count, len(features)))
        for index in range(count):
            row = rows[index] = variances.argmax()
            covariances = kernel.compute_matrix(features[[row]], features)[0]
            covariances -= explained[:, row] @ explained + updates[:, row] @ updates
            updates[index] = covariances / np.sqrt(abs(variances[row]) + kernel.nugget)
            variances -= updates[index] ** 2
            variances[row] = -np.inf
        return rows


@attrs.frozen(eq=False)
class RegressionProblem:
    """Training data.

    Attributes:
        features: For each feature space, the training points, shape `(n, d)`.
        references: For each feature space, points at which the fit will be used, shape `(m, d)`.
        targets: Shape `(n, k)`.
        tolerances: Multiply the nugget of each point, shape `(n,)`.
        is_scored: Which points count towards the loss, shape `(n,)`.
    """

    features: Sequence[Array]
    references: Sequence[Array]
    targets: Array
    tolerances: Array
    is_scored: Array

    def fit_regression(self, previous: Kernel | None) -> KernelRegression:
        """Return the best fit of one coordinate search from `previous`.

        Raises:
            ValueError: No kernel can be fitted.
        """
        d = self.features[0].shape[1]
        best = self._fit_kernel(previous or Kernel(0, np.zeros(d), np.eye(d)))
        best = self._search_line(best, "nugget", _NUGGET_FACTOR)
        best = self._select_fit(best, self._propose_spaces(best))
        for step in _SKEW_STEP * np.eye(d) if d <= _MAX_SKEWED_DIMENSION else ():
            skews = best.kernel.skews + step, best.kernel.skews - step
            best = self._select_fit(best, [attrs.evolve(best.kernel, skews=each) for each in skews])
        best = self._select_fit(best, self._propose_metrics(best))
        best = self._search_line(best, "length", _LENGTH_FACTOR)
        if best.loss == np.inf:
            raise ValueError("every kernel matrix is singular")
        return best

    def _select_fit(self, best: KernelRegression, kernels: Iterable[Kernel]) -> KernelRegression:
        fit = min(map(self._fit_kernel, kernels), key=lambda fit: fit.loss, default=best)
        return fit if fit.loss < best.loss - _MIN_LOSS_GAIN else best

    def _search_line(self, best: KernelRegression, name: str, factor: float) -> KernelRegression:
        for step in (factor, 1 / factor):
            start = best
            for _ in range(_MAX_LINE_SEARCH_STEPS):
                value = max(step * getattr(best.kernel, name), _MIN_NUGGET)
                changes: dict[str, Any] = {name: value}
                fit = self._fit_kernel(attrs.evolve(best.kernel, **changes))
                if fit.loss >= best.loss < np.inf:
                    break
                best = fit
            if best is not start:
                break
        return best

    def _propose_spaces(self, fit: KernelRegression) -> Iterator[Kernel]:
        for space in range(len(self.features)):
            if space != fit.kernel.space:
                yield attrs.evolve(fit.kernel, space=space)

    def _propose_metrics(self, fit: KernelRegression) -> Iterator[Kernel]:
        """Yield the plain and the whitened metric, and two from the gradients of `fit`."""
        references, d = fit.warp_features(self.references[fit.kernel.space]), len(fit.center)
        points = references[:: max(len(references) // _N_GRADIENT_POINTS, 1)]
        offsets = _GRADIENT_STEP * np.vstack([np.zeros(d), np.eye(d)])
        targets = fit.predict_from_warped((points + offsets[:, None]).reshape(-1, d))
        targets = targets.reshape(d + 1, len(points), -1)
        gradients = targets[1:] - targets[0]
        # The linear kernel explains the mean gradient, so the variation about it may count more.
        variations = gradients - gradients.mean(1, keepdims=True)
        yield attrs.evolve(fit.kernel, metric=np.eye(d))
        for vectors, power in (
            ((references - references.mean(0)).T, -0.5),
            (gradients, 0.25),
            (variations, 0.5),
        ):
            vectors = np.nan_to_num(vectors.reshape(d, -1))
            values, axes = np.linalg.eigh(vectors @ vectors.T)
            if values[-1] > 0:
                values = np.maximum(values / values[-1], _MIN_METRIC_EIGENVALUE)
                yield attrs.evolve(fit.kernel, metric=axes * values**power)

    def _fit_kernel(self, kernel: Kernel) -> KernelRegression:
        from scipy.linalg import lapack

        references = self.references[kernel.space]
        center, scale = references.mean(0), references.std(0)
        warped = kernel.warp_features((references - center) / scale)
        radius = np.sqrt(np.sum((warped @ kernel.metric).var(0)))
        kernel = attrs.evolve(kernel, metric=kernel.metric / radius)
        features = kernel.warp_features((self.features[kernel.space] - center) / scale)
        matrix, nuggets = kernel.compute_matrix(features, features), kernel.nugget * self.tolerances
        matrix[np.diag_indices(len(matrix))] += nuggets
        factor, status = lapack.dpotrf(matrix.T, lower=True, overwrite_a=True)
        weights, loss = np.zeros_like(self.targets), np.inf
        if status == 0:
            inverse = lapack.dtrtri(factor, lower=True, overwrite_c=True)[0]
            weights = inverse.T @ (inverse @ self.targets)
            squared_errors = np.vecdot(weights, weights) / np.vecdot(inverse.T, inverse.T) ** 2
            loss = np.log(squared_errors[self.is_scored] + _NEGLIGIBLE_ERROR**2).mean()
        loss = float(loss) if np.isfinite(loss) else np.inf
        return KernelRegression(kernel, center, scale, features, nuggets, weights, loss)
