"""Levenberg-Marquardt for any noise model: the outputs are linearized, and not the log density.

A Jacobian costs one call per input, and gives both the gradient and the curvature. The noise
parameters are optimized without any call.
"""

from collections.abc import Callable, Generator

import attrs
import numpy as np

from demetropolis.core.arrays import Array
from demetropolis.emulation.derivatives import Quadratic, estimate_quadratic
from demetropolis.emulation.likelihood import OutputLikelihood, Simulations

# All values are empirical. Lengths are relative to the scale of the starting points.
_MAX_DIFFERENCE_STEP, _MIN_DIFFERENCE_STEP = 0.01, 1e-9
_DIFFERENCE_STEP_PER_SD = 0.5  # of an input's conditional posterior
_PRIOR_STEP = 0.01
_MAX_OUTPUT_STEP = 0.5  # in noise scales; wide enough to smooth the kinks of a Laplace likelihood
_FIRST_RADIUS, _RADIUS_GROWTH, _RADIUS_REDUCTION = 1.0, 2.0, 3.0
_POOR_RATIO, _GOOD_RATIO = 0.2, 0.6  # of the actual to the predicted gain
_MAX_JACOBIANS, _MAX_STEPS_PER_JACOBIAN = 25, 8
_MAX_STALLED_JACOBIANS = 2
_MIN_EXPECTED_GAIN = 0.5  # of the tolerance; a step that promises less is not tried
_MAX_NEWTON_RADIUS = 1e9
_MAX_NOISE_STEPS, _NOISE_TOLERANCE = 12, 0.05
_NOISE_STEP_FACTORS = 4.0 ** np.arange(-2, 3)[:, None]

# Yields unconstrained points, and is sent their simulations.
Optimization = Generator[Array, Simulations, "Optimum"]


@attrs.frozen(eq=False)
class Optimum:
    """The end of a local optimization.

    Attributes:
        simulation: The last point, as one row.
        covariance_factor: A square root of the Gauss-Newton covariance, shape `(d, d)`.
        basin_index: The known basin that the optimizer entered, if that is why it ended.
    """

    simulation: Simulations
    covariance_factor: Array
    basin_index: int | None = None


@attrs.frozen(eq=False)
class LeastSquares:
    """The settings that all local optimizations of one search share.

    Attributes:
        likelihood: Scores responses.
        scale: The scale of the starting points, shape `(d,)`.
        max_sd: Bounds the Gaussian approximation where there is no curvature, shape `(d,)`.
        find_basin: Maps a point and its log density to the known basin that contains it, if any.
        get_tolerance: Maps a log density to the gain below which an optimization ends there.
    """

    likelihood: OutputLikelihood
    scale: Array
    max_sd: Array
    find_basin: Callable[[Array, float], int | None]
    get_tolerance: Callable[[float], float]

    def maximize(self, start: Simulations) -> Optimization:
        """Optimize from `start`, one row. Broyden's update extends the life of each Jacobian."""
        current, radius, n_stalled = self.optimize_noise(start), _FIRST_RADIUS, 0
        steps = np.full(self.likelihood.n_inputs, _MAX_DIFFERENCE_STEP)
        for _ in range(_MAX_JACOBIANS):
            jacobian = yield from self._estimate_jacobian(current, steps)
            output_scale = self.likelihood.compute_noise_scale(current)
            first_value = current.value
            for index in range(_MAX_STEPS_PER_JACOBIAN):
                quadratic = self._build_quadratic(current, jacobian, output_scale)
                newton = quadratic.compute_step(_MAX_NEWTON_RADIUS)
                gain = float(quadratic.compute_gain(newton))
                basin = self.find_basin(current.points[0], current.value)
                if basin is None and index == 0:
                    basin = self.find_basin(
                        self._shift_inputs(current, newton)[0], current.value + gain
                    )
                if basin is not None:
                    return Optimum(current, np.diag(self.scale), basin)
                if not gain > self.get_tolerance(current.value):
                    if index == 0:
                        return self._build_optimum(current, quadratic)
                    break
                step = quadratic.compute_step(radius)
                expected = float(quadratic.compute_gain(step))
                if index and expected < _MIN_EXPECTED_GAIN * self.get_tolerance(current.value):
                    break
                length = float(np.linalg.norm(step))
                trial = yield self._shift_inputs(current, step)
                if -np.inf < trial.value < current.value + _POOR_RATIO * expected:
                    trial = yield from self._correct_step(trial, step, jacobian, output_scale)
                ratio = (trial.value - current.value) / expected
                if ratio > 0:
                    jacobian = self._update_jacobian(jacobian, current, trial)
                    current = self.optimize_noise(trial)
                if ratio > _GOOD_RATIO:
                    radius = max(radius, _RADIUS_GROWTH * length)
                elif not ratio > _POOR_RATIO:
                    if current.value > first_value and index:  # the Jacobian is out of date
                        break
                    radius = length / _RADIUS_REDUCTION
            is_stalled = current.value - first_value < self.get_tolerance(current.value)
            if (n_stalled := n_stalled + 1 if is_stalled else 0) == _MAX_STALLED_JACOBIANS:
                break
            sd = 1 / np.sqrt(quadratic.precision.diagonal())
            steps = (_DIFFERENCE_STEP_PER_SD * sd).clip(_MIN_DIFFERENCE_STEP, _MAX_DIFFERENCE_STEP)
        return self._build_optimum(current, quadratic)

    def optimize_noise(self, current: Simulations) -> Simulations:
        """Return `current`, one row, with the noise parameters that suit its responses best."""
        n_inputs = self.likelihood.n_inputs
        for _ in range(_MAX_NOISE_STEPS if n_inputs < len(self.scale) else 0):
            step = self._build_noise_quadratic(current).compute_step(1.0)
            points = self._shift_noise(current, _NOISE_STEP_FACTORS * step)
            values = self.likelihood.compute_log_density(points, current.responses)
            gain = values[best := int(values.argmax())] - current.value
            if gain > 0:
                current = Simulations(points[[best]], values[[best]], current.responses)
            if not gain > _NOISE_TOLERANCE:
                break
        return current

    def _shift_inputs(self, current: Simulations, steps: Array) -> Array:
        points = current.points.repeat(len(np.atleast_2d(steps)), 0)
        points[:, : steps.shape[-1]] += steps * self.scale[: steps.shape[-1]]
        return points

    def _shift_noise(self, current: Simulations, steps: Array) -> Array:
        points, n_inputs = current.points.repeat(len(steps), 0), self.likelihood.n_inputs
        points[:, n_inputs:] += steps * self.scale[n_inputs:]
        return points

    def _estimate_jacobian(
        self, current: Simulations, steps: Array
    ) -> Generator[Array, Simulations, Array]:
        """Return forward differences, shape `(input, output)`; backward ones where those fail."""
        jacobian, missing = (
            np.zeros((len(steps), current.responses.shape[1])),
            np.arange(len(steps)),
        )
        for signed in (steps, -steps):
            shifted = yield self._shift_inputs(current, np.diag(signed)[missing])
            is_valid = shifted.log_density > -np.inf
            differences = shifted.responses[is_valid] - current.responses
            jacobian[missing[is_valid]] = differences / signed[missing[is_valid], None]
            if not len(missing := missing[~is_valid]):
                break
        return jacobian

    def _update_jacobian(self, jacobian: Array, old: Simulations, new: Simulations) -> Array:
        step = ((new.points - old.points)[0] / self.scale)[: len(jacobian)]
        error = (new.responses - old.responses)[0] - step @ jacobian
        return np.asarray(jacobian + np.outer(step / (step @ step), error))

    def _correct_step(
        self, trial: Simulations, step: Array, jacobian: Array, output_scale: Array
    ) -> Generator[Array, Simulations, Simulations]:
        """Return to a curved valley that `step` has left, by a shorter step from its end."""
        quadratic = self._build_quadratic(trial, jacobian, output_scale)
        correction = quadratic.compute_step(float(np.linalg.norm(step)) / _RADIUS_REDUCTION)
        corrected = yield self._shift_inputs(trial, correction)
        return corrected if corrected.value > trial.value else trial

    def _build_quadratic(
        self, current: Simulations, jacobian: Array, output_scale: Array
    ) -> Quadratic:
        """Model the log density in the inputs, with the responses linear in them."""
        likelihood = self.likelihood
        # In an orthonormal basis, errors in the stiff directions do not swamp the others.
        basis, factor = np.linalg.qr((jacobian / output_scale).T)
        directions = basis.T * output_scale
        data = estimate_quadratic(
            lambda offsets: likelihood.compute_linear_log_likelihood(
                current.points, current.responses[0], offsets, directions
            ),
            _MAX_OUTPUT_STEP / np.abs(basis).max(0),
        )
        prior = estimate_quadratic(
            lambda offsets: likelihood.compute_log_prior(self._shift_inputs(current, offsets)),
            np.full(len(jacobian), _PRIOR_STEP),
        )
        return Quadratic(
            data.gradient @ factor + prior.gradient,
            factor.T @ data.precision @ factor + prior.precision,
        )

    def _build_noise_quadratic(self, current: Simulations) -> Quadratic:
        return estimate_quadratic(
            lambda offsets: self.likelihood.compute_log_density(
                self._shift_noise(current, offsets), current.responses
            ),
            np.full(len(self.scale) - self.likelihood.n_inputs, _PRIOR_STEP),
        )

    def _build_optimum(self, current: Simulations, quadratic: Quadratic) -> Optimum:
        d, n_inputs = len(self.scale), self.likelihood.n_inputs
        precision = np.zeros((d, d))
        precision[:n_inputs, :n_inputs] = quadratic.precision
        if n_inputs < d:
            precision[n_inputs:, n_inputs:] = self._build_noise_quadratic(current).precision
        precision += np.diag((self.scale / self.max_sd) ** 2)
        units = np.sqrt(precision.diagonal())
        curvatures, axes = np.linalg.eigh(precision / np.outer(units, units))
        return Optimum(current, (self.scale / units)[:, None] * axes / np.sqrt(np.abs(curvatures)))
