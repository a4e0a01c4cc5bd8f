"""The emulator of one mode: a regression of the responses' principal components on the inputs."""

import attrs
import numpy as np

from demetropolis.core.arrays import Array, Rng
from demetropolis.density.bijectors import Affine
from demetropolis.density.support_classifier import SupportClassifier, fit_support_classifier
from demetropolis.emulation.derivatives import Quadratic, estimate_quadratic
from demetropolis.emulation.likelihood import OutputLikelihood, Simulations
from demetropolis.emulation.regression import KernelRegression, RegressionProblem

# All values are empirical. Responses are in noise scales.
_MAX_POINTS, _MAX_POINTS_PER_INPUT = 600, 20  # added up; the time of a fit is cubic in them
_MAX_COMPONENTS, _NEGLIGIBLE_VARIANCE = 40, 1e-4
_MAX_EXACT_OUTPUTS = 1500  # above it the likelihood is costly, and close to a quadratic
_SCORED_DROP, _SCORED_DROP_PER_INPUT = 8, 1  # in nats below the best point
_MIN_SCORED_POINTS = 32
_MIN_FAILED_FRACTION = 0.1  # fewer failures cost less than a misplaced boundary


@attrs.frozen(eq=False)
class Emulator:
    """Predicts the responses near one mode, and from them the posterior density.

    Attributes:
        regression: From the inputs to the coefficients of `directions`.
        origin: The responses for coefficients of zero, shape `(n,)`; empty beside `quadratic`.
        directions: The principal components, shape `(k, n)`; empty beside `quadratic`.
        quadratic: For many outputs, the log likelihood in the coefficients and noise parameters.
        quadratic_center: The noise parameters at its origin, followed by its value there.
        support: The probability that a call succeeds, if many have failed.
    """

    regression: KernelRegression
    origin: Array
    directions: Array
    quadratic: Quadratic | None = None
    quadratic_center: Array | None = None
    support: SupportClassifier | None = None

    def compute_features(self, likelihood: OutputLikelihood, points: Array) -> Array:
        """Return the features of `regression` for unconstrained `points`, shape `(m, d)`."""
        return compute_features(likelihood, points, self.regression.kernel.space)

    def compute_log_likelihood(self, likelihood: OutputLikelihood, points: Array) -> Array:
        """Return the emulated log likelihood of unconstrained `points`, shape `(m, d)`."""
        coefficients = self.regression.predict_targets(self.compute_features(likelihood, points))
        if self.quadratic is None or self.quadratic_center is None:
            values = likelihood.compute_linear_log_likelihood(
                points, self.origin, coefficients, self.directions
            )
        else:
            noise = points[:, likelihood.n_inputs :] - self.quadratic_center[:-1]
            values = self.quadratic.compute_gain(np.hstack([coefficients, noise]))
            values += self.quadratic_center[-1]
        if self.support is not None:
            values += self.support(points)
        return np.where(values < np.inf, values, -np.inf)


def compute_features(likelihood: OutputLikelihood, points: Array, space: int) -> Array:
    """Return the inputs of `points`: in the user's units for `space` 0, else unconstrained."""
    return (points if space else likelihood.model.to_natural(points))[:, : likelihood.n_inputs]


def fit_emulator(
    likelihood: OutputLikelihood,
    simulations: Simulations,
    particles: Array,
    whitening: Affine,
    previous: Emulator | None,
    rng: Rng,
) -> Emulator:
    """Fit an emulator to `simulations`.

    Args:
        likelihood: Scores responses.
        simulations: The calls near the mode, oldest first. The first is at its maximum.
        particles: Unconstrained points where it should be accurate, shape `(m, d)`.
        whitening: The Gaussian approximation of the mode.
        previous: The last fit, whose kernel is the first guess.
        rng: The only source of random numbers.

    Raises:
        ValueError: The fit is degenerate.
    """
    has_failed, n_inputs = simulations.log_density == -np.inf, likelihood.n_inputs
    rows = np.flatnonzero(~has_failed)[-(_MAX_POINTS + _MAX_POINTS_PER_INPUT * n_inputs) :]
    center, points = simulations.take([0]), simulations.points[rows]
    scale = likelihood.compute_noise_scale(center)
    residuals = simulations.responses[rows]
    residuals -= center.responses
    residuals /= scale
    log_density = simulations.log_density[rows]
    threshold = log_density.max() - _SCORED_DROP - _SCORED_DROP_PER_INPUT * n_inputs
    is_scored = log_density >= min(threshold, np.sort(log_density)[-_MIN_SCORED_POINTS:][0])
    # Points that fit the data badly only have to keep the particles away.
    squared_norms = np.vecdot(residuals, residuals)
    excess = squared_norms / (np.median(squared_norms[is_scored]) + 1)
    components = compute_components(residuals / np.sqrt(1 + excess[:, None]))
    problem = RegressionProblem(
        [compute_features(likelihood, points, space) for space in (0, 1)],
        [compute_features(likelihood, particles, space) for space in (0, 1)],
        residuals @ components.T,
        1 + excess**2,
        is_scored,
    )
    regression = problem.fit_regression(previous.regression.kernel if previous else None)
    emulator = Emulator(regression, center.responses[0], components * scale)
    if has_failed.mean() > _MIN_FAILED_FRACTION:
        support = fit_support_classifier(whitening, simulations.points, has_failed, rng)
        emulator = attrs.evolve(emulator, support=support)
    if likelihood.n_outputs > _MAX_EXACT_OUTPUTS:
        return _compress_likelihood(likelihood, emulator, center, particles.std(0)[n_inputs:])
    return emulator


def compute_components(residuals: Array) -> Array:
    """Return the orthonormal principal axes of `residuals` that matter, shape `(k, n)`."""
    is_wide = residuals.shape[1] > len(residuals)
    squares, axes = np.linalg.eigh(residuals @ residuals.T if is_wide else residuals.T @ residuals)
    count = np.count_nonzero(squares.cumsum() > _NEGLIGIBLE_VARIANCE * len(residuals))
    axes = axes[:, -int(np.clip(count, 1, _MAX_COMPONENTS)) :]
    return np.asarray(np.linalg.qr(residuals.T @ axes)[0].T if is_wide else axes.T)


def _compress_likelihood(
    likelihood: OutputLikelihood, emulator: Emulator, center: Simulations, noise_sd: Array
) -> Emulator:
    """Return `emulator` with a quadratic likelihood, whose cost is independent of the outputs."""
    k, n_inputs = len(emulator.directions), likelihood.n_inputs

    def compute_log_likelihood(offsets: Array) -> Array:
        points = center.points + np.hstack([np.zeros((len(offsets), n_inputs)), offsets[:, k:]])
        return likelihood.compute_linear_log_likelihood(
            points, emulator.origin, offsets[:, :k], emulator.directions
        )

    steps = np.append(np.ones(k), noise_sd)
    value = compute_log_likelihood(np.zeros((1, len(steps))))
    return attrs.evolve(
        emulator,
        origin=np.empty(0),
        directions=np.empty((0, 0)),
        quadratic=estimate_quadratic(compute_log_likelihood, steps),
        quadratic_center=np.append(center.points[0, n_inputs:], value),
    )
