"""The posterior density as a function of a simulator's outputs, which costs no call."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np

from demetropolis.core.arrays import Array, Rng

_ZERO_COUNT_OFFSET = 0.01  # keeps the logarithm of an output finite where zero was observed
_MAX_LOG_SCALE = 2.0  # the noise of a small count exceeds its mean by any factor; empirical
_CHUNK_SIZE = 1 << 15  # values per call of the noise model, which then stay in the CPU's cache
_N_PRIOR_DRAWS = 200
_IMPROPER_SCALE = 1e12  # stands in for infinity
_TINY = 1e-300


@attrs.frozen(eq=False)
class Simulations:
    """Points at which the simulator was called.

    Attributes:
        points: In unconstrained coordinates, shape `(m, d)`.
        log_density: In the same coordinates, shape `(m,)`; -inf for a failed call.
        responses: The observed outputs, shape `(m, n)`; their logarithms where they must be
            positive.
    """

    points: Array
    log_density: Array
    responses: Array

    def __len__(self) -> int:
        return len(self.points)

    @property
    def value(self) -> float:
        """The log density of the first row."""
        return float(self.log_density[0])

    def take(self, rows: Any) -> "Simulations":
        """Return the simulations of `rows`."""
        return Simulations(self.points[rows], self.log_density[rows], self.responses[rows])

    @staticmethod
    def concatenate(parts: Sequence["Simulations"]) -> "Simulations":
        """Return the rows of `parts`, in order."""
        fields = zip(*(attrs.astuple(part, recurse=False) for part in parts), strict=True)
        return Simulations(*map(np.concatenate, fields))


Simulate: TypeAlias = Callable[[Array], Simulations]


class OutputLikelihood:
    """Applies the priors and the noise models of a `SimulatorModel` to any responses.

    Attributes:
        model: The model.
        n_inputs: The number of the simulator's parameters. The noise parameters follow them.
    """

    def __init__(self, model: Any):
        self.model, self.n_inputs = model, model.n_inputs
        observed, is_positive = model.likelihood.observed, model.likelihood.positive_outputs
        self._positive = slice(None) if is_positive.all() else np.flatnonzero(is_positive)
        self._has_positive = bool(is_positive.any())
        self._offsets = np.where(observed[self._positive] == 0, _ZERO_COUNT_OFFSET, 0.0)
        self.n_outputs, self.observed_responses = (
            len(observed),
            self.to_responses(observed[None])[0],
        )

    def to_responses(self, outputs: Array) -> Array:
        """Return the responses for `outputs`, shape `(m, n)`."""
        responses = np.array(outputs, float)
        positive = responses[:, self._positive] + self._offsets
        responses[:, self._positive] = np.log(np.maximum(positive, _TINY))
        return responses

    def _to_outputs(self, responses: Array) -> Array:
        if not self._has_positive:
            return responses
        outputs = responses.copy()
        positive = np.exp(responses[:, self._positive]) - self._offsets
        outputs[:, self._positive] = np.maximum(positive, _TINY)
        return outputs

    def compute_log_prior(self, points: Array) -> Array:
        """Return the log prior of unconstrained `points`, shape `(m, d)`, with the Jacobian."""
        natural, log_jacobian = self.model.constrain(points)
        return _replace_nan(self.model.log_prior(natural) + log_jacobian)

    def estimate_prior_scale(self, rng: Rng) -> Array:
        """Return the prior's standard deviations in unconstrained coordinates, shape `(d,)`."""
        model = self.model
        scale = np.nanstd(model.to_unconstrained(model.draw(rng, _N_PRIOR_DRAWS), rng), axis=0)
        if model.improper:
            scale[model.layout.get_column_indices(model.improper)] = _IMPROPER_SCALE
        return np.asarray(scale)

    def compute_log_density(self, points: Array, responses: Array) -> Array:
        """Return the log posterior of `points`, shape `(m, d)`, for one or m rows of responses."""
        responses = np.broadcast_to(responses, (len(points), self.n_outputs))
        log_likelihood = self._compute_in_chunks(points, responses.__getitem__, len(points))
        return _replace_nan(self.compute_log_prior(points) + log_likelihood)

    def compute_linear_log_likelihood(
        self, points: Array, origin: Array, coefficients: Array, directions: Array
    ) -> Array:
        """Return the log likelihood of the responses `origin + coefficients @ directions`.

        Args:
            points: Supply the noise parameters, shape `(m, d)` or `(1, d)`.
            origin: Shape `(n,)`.
            coefficients: Shape `(m, k)`.
            directions: Shape `(k, n)`.
        """
        return self._compute_in_chunks(
            points, lambda rows: origin + coefficients[rows] @ directions, len(coefficients)
        )

    def _compute_in_chunks(
        self, points: Array, get_responses: Callable[[slice], Array], n_rows: int
    ) -> Array:
        noise = self._get_noise_values(points)
        noise = np.broadcast_to(noise, (n_rows, noise.shape[1]))
        values, size = np.empty(n_rows), max(_CHUNK_SIZE // self.n_outputs, 1)
        for start in range(0, n_rows, size):
            rows = slice(start, start + size)
            outputs = self._to_outputs(get_responses(rows))
            values[rows] = self.model.likelihood.compute_log_likelihood(outputs, noise[rows])
        return _replace_nan(values)

    def _get_noise_values(self, points: Array) -> Array:
        return np.asarray(self.model.to_natural(points)[:, self.n_inputs :])

    def compute_noise_scale(self, simulation: Simulations) -> Array:
        """Return the typical noise of each response of `simulation`, one row; shape `(n,)`."""
        outputs, positive = self._to_outputs(simulation.responses), self._positive
        noise = self._get_noise_values(simulation.points)
        scale = np.array(self.model.likelihood.compute_noise_scale(outputs, noise)[0])
        scale[positive] = np.fmin(scale[positive] / outputs[0, positive], _MAX_LOG_SCALE)
        return np.where((scale > 0) & (scale < np.inf), scale, 1.0)


def _replace_nan(values: Array) -> Array:
    return np.where(values < np.inf, values, -np.inf)
