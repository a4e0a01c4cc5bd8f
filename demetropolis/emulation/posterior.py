"""The emulated posterior of all modes, as the surrogate by which proposals are selected."""

import hashlib
from collections.abc import Sequence

import attrs
import numpy as np

from demetropolis.core.arrays import Array, Rng
from demetropolis.density.fit import combine_modes
from demetropolis.density.student_mixture import Shape
from demetropolis.emulation.emulator import Emulator
from demetropolis.emulation.likelihood import OutputLikelihood
from demetropolis.emulation.local_mixture import (
    CandidateDensity,
    LocalMixture,
    compute_truncated_weights,
)
from demetropolis.emulation.training import EmulatedMode

# All values are empirical.
_DEFENSIVE_WEIGHT = 0.3  # of the fitted density; a candidate that is not selected costs no call
_UNEMULATED_FRACTION = 0.02  # of the proposals, which ignore the emulator
_LOG_WEIGHT_MARGIN = 1.5  # see `Shape.ceiling`
_N_NORMALIZATION_DRAWS = 8000
_MAX_SELECTION_LOSS = 0.015  # in acceptance rate, from selecting among finitely many candidates
_CANDIDATE_COUNTS = 2 ** np.arange(4, 10)
_CACHE_SIZE = 512  # batches of points


@attrs.frozen(eq=False)
class EmulatedPosterior:
    """The emulators for the modes of a fitted density.

    Attributes:
        emulators: One per mode. A mode with None is proposed as it was fitted.
        local: The local components that complete the fitted density.
        log_evidence: The log of the emulated posterior's integral.
        n_candidates: The number of candidates per proposal.
    """

    emulators: tuple[Emulator | None, ...]
    local: LocalMixture
    log_evidence: float = 0.0
    n_candidates: int = 1

    def evaluate_points(
        self, likelihood: OutputLikelihood, density: Shape, points: Array
    ) -> tuple[Array, Array, Array]:
        """Evaluate unconstrained `points`, shape `(n, d)`.

        Returns:
            The candidates' log density, the log ratio of the emulated posterior to it, and the
            index of the mode; each of shape `(n,)`.
        """
        with np.errstate(all="ignore"):
            log_proposal, modes = CandidateDensity(density, self.local).evaluate_points(points)
            offsets = likelihood.compute_log_prior(points) - self.log_evidence - log_proposal
            log_ratio = np.zeros(len(points))
            for mode, emulator in enumerate(self.emulators):
                if emulator is not None and len(rows := np.flatnonzero(modes == mode)):
                    log_ratio[rows] = emulator.compute_log_likelihood(likelihood, points[rows])
                    log_ratio[rows] += offsets[rows]
        return log_proposal, np.where(np.isnan(log_ratio), -np.inf, log_ratio), modes


@attrs.frozen(eq=False, kw_only=True)
class EmulatedShape(Shape):
    """What `Independence` draws candidates from, and the emulated posterior that selects one.

    It holds the model, so it is built for a move and never stored.
    """

    fitted: Shape
    posterior: EmulatedPosterior
    likelihood: OutputLikelihood
    # Prefetching draws the candidates of a generation several times.
    _cache: dict[bytes, tuple[Array, Array]] = attrs.field(factory=dict, init=False, eq=False)

    @classmethod
    def from_parts(
        cls, fitted: Shape, posterior: EmulatedPosterior, likelihood: OutputLikelihood
    ) -> "EmulatedShape":
        """Return the density `fitted` with the local components and surrogate of `posterior`."""
        return cls(
            components=fitted.components,
            weights=fitted.weights,
            defence=fitted.defence,
            tries=posterior.n_candidates,
            ceiling=posterior.log_evidence + _LOG_WEIGHT_MARGIN,
            fitted=fitted,
            posterior=posterior,
            likelihood=likelihood,
        )

    def draw(self, rng: Rng, n: int) -> Array:
        return CandidateDensity(self.fitted, self.posterior.local).draw_points(rng, n)

    def log_density(self, x: Array) -> Array:
        return self.log_densities(x)[0]

    def log_densities(self, x: Array) -> tuple[Array, Array]:
        # `Independence` appends the chains' points to `tries` candidates for each chain.
        n_candidates = len(x) - len(x) % self.tries
        parts = [
            self._evaluate_with_cache(part) for part in np.split(x, [n_candidates]) if len(part)
        ]
        log_proposal, log_surrogate = map(np.concatenate, zip(*parts, strict=True))
        return log_proposal, log_surrogate

    def _evaluate_with_cache(self, x: Array) -> tuple[Array, Array]:
        if (key := hashlib.blake2b(x.tobytes()).digest()) not in self._cache:
            if len(self._cache) >= _CACHE_SIZE:
                del self._cache[next(iter(self._cache))]
            self._cache[key] = self._evaluate_points(x)
        return self._cache[key]

    def _evaluate_points(self, x: Array) -> tuple[Array, Array]:
        log_proposal, log_ratio, _ = self.posterior.evaluate_points(self.likelihood, self.fitted, x)
        # Selection cannot reach a higher ratio. A chain above it then takes local steps, and an
        # emulator that extrapolates wildly attracts few proposals.
        ratio = np.exp(np.minimum(log_ratio, np.log(self.tries)))
        mixture = _UNEMULATED_FRACTION + (1 - _UNEMULATED_FRACTION) * ratio
        return log_proposal, log_proposal + np.log(mixture)


def combine_emulators(
    likelihood: OutputLikelihood, modes: Sequence[EmulatedMode | Shape], masses: Array, rng: Rng
) -> tuple[Shape, EmulatedPosterior]:
    """Weight the modes by importance sampling, and choose the number of candidates.

    Args:
        likelihood: Scores responses.
        modes: For each mode its emulator, or else a density. One at least has an emulator.
        masses: The modes' approximate fractions of the mass. Those with an emulator are replaced.
        rng: The only source of random numbers.
    """
    emulated = {index: mode for index, mode in enumerate(modes) if isinstance(mode, EmulatedMode)}
    is_emulated = np.isin(np.arange(len(modes)), list(emulated))
    densities = [mode.density.fitted if isinstance(mode, EmulatedMode) else mode for mode in modes]
    emulators = tuple(mode.emulator if isinstance(mode, EmulatedMode) else None for mode in modes)

    def weight_modes(masses: Array) -> tuple[Shape, EmulatedPosterior]:
        parts = [
            attrs.evolve(local, masses=masses[index] * local.masses, modes=local.modes + index)
            for index, local in ((index, mode.density.local) for index, mode in emulated.items())
        ]
        posterior = EmulatedPosterior(emulators, LocalMixture.concatenate(parts))
        return combine_modes(densities, masses, _DEFENSIVE_WEIGHT), posterior

    density, posterior = weight_modes(np.where(is_emulated, 1.0, masses))
    n_draws = _N_NORMALIZATION_DRAWS * len(emulated)
    points = CandidateDensity(density, posterior.local).draw_points(rng, n_draws)
    _, log_ratio, labels = posterior.evaluate_points(likelihood, density, points)
    log_ratio[~is_emulated[labels]] = -np.inf
    weights = compute_truncated_weights(log_ratio)
    log_evidence = np.sort(log_ratio)[-np.sum(weights == weights.max())] - np.log(
        n_draws * weights.max()
    )
    masses = np.where(is_emulated, np.bincount(labels, weights, len(modes)), masses)
    density, posterior = weight_modes(masses)
    posterior = attrs.evolve(posterior, log_evidence=float(log_evidence))
    losses = np.zeros(len(_CANDIDATE_COUNTS))
    for index, mode in emulated.items():
        ratio = np.exp(posterior.evaluate_points(likelihood, density, mode.particles)[1])
        losses += masses[index] * (1 / (1 + _CANDIDATE_COUNTS[:, None] / ratio)).mean(1)
    row = min(int(np.sum(losses > _MAX_SELECTION_LOSS)), len(losses) - 1)
    return density, attrs.evolve(posterior, n_candidates=int(_CANDIDATE_COUNTS[row]))
