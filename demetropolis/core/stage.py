"""The hook for what may happen only during warm-up, and the population that it acts on."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from demetropolis.core.arrays import Array, Rng
from demetropolis.core.sampler import AdaptiveState, Sampler
from demetropolis.core.state import State, Transition
from demetropolis.core.target import Target


@attrs.frozen(eq=False)
class ArchiveState:
    """The points in an archive, oldest first, in unconstrained coordinates.

    Attributes:
        points: `(m, d)`.
        log_density: `(m,)`; -inf for a seed that was never evaluated.
        floor: The size below which forgetting does not take it.
        halvings: How often it has filled up, and so doubled its thinning.
    """

    points: Array
    log_density: Array
    floor: int
    halvings: int = 0

    @classmethod
    def seeded(cls, points: Array) -> "ArchiveState":
        """A new archive of `points`."""
        return cls(points, np.full(len(points), -np.inf), len(points))


class Tuning(ABC):
    """What a stage has learnt about the sampler as a whole, as numbers and arrays."""

    @abstractmethod
    def apply(self, sampler: Sampler) -> Sampler:
        """The sampler with other settings or weights, and the same number of moves."""


@attrs.frozen(eq=False)
class Population:
    """The chains at one temperature, with all that they share. Change it by `attrs.evolve`.

    Attributes:
        state: The chains, in unconstrained coordinates and untempered.
        archive: Their archive; None if donors are live, or if no move takes any.
        adaptive_states: One for each of the sampler's moves.
        beta: The inverse temperature.
        tuning: Applied to the sampler before it runs.
    """

    state: State
    archive: ArchiveState | None
    adaptive_states: tuple[AdaptiveState | None, ...]
    beta: float = 1.0
    tuning: Tuning | None = None


@attrs.frozen(eq=False)
class Warmup:
    """What a stage may use.

    Attributes:
        target: Evaluates unconstrained points, untempered. A stage may call it as often as it
            needs: each batch is spread over the workers, and is kept if the run is stopped.
        rng: The only source of random numbers.
        sampler: The ensemble's sampler, before any tuning.
        generation: The generations so far.
        length: The generations that warm-up will last, if the user has fixed that.
        provisional: Whether warm-up may open again after it has ended; see `WarmupStage.review`.
        transitions: The last generation: for each move that ran, its index and what it did.
        draw_starts: `(rng, n) -> (n, d)` unconstrained points, as the chains' starts were drawn.
        best: The best evaluation of the run so far, as one row.
    """

    target: Target
    rng: Rng
    sampler: Sampler
    generation: int
    length: int | None
    provisional: bool
    transitions: Sequence[tuple[int, Transition]]
    draw_starts: Any
    best: State | None = None


@attrs.frozen(eq=False)
class AuditedSample:
    """Evenly spaced draws of the sample so far, which `WarmupStage.audit` receives.

    Attributes:
        points: In unconstrained coordinates, shape `(chain, draw, d)`.
        log_density: In the same coordinates, shape `(chain, draw)`.
        n_generations: The length of the sample that they were taken from.
        is_converged: Whether the run is about to end as converged, unless a stage objects.
    """

    points: Array
    log_density: Array
    n_generations: int
    is_converged: bool


class WarmupStage:
    """Moves chains, reseeds the archive, tunes the sampler, or says when warm-up can end.

    Every method is optional. A stage is frozen: what it remembers is `memory`, which the driver
    keeps and checkpoints, and which must be made of numbers, arrays and attrs classes of those.
    Under tempering, a stage sees the cold chains.
    """

    def start(self, population: Population, warmup: Warmup) -> tuple[Population, Any]:
        """Acts before the first generation. Returns the population and the first memory."""
        return population, None

    def update(self, memory: Any, population: Population, warmup: Warmup) -> tuple[Population, Any]:
        """Acts after each generation of warm-up. Returns the population and the next memory."""
        return population, memory

    def ready(self, memory: Any) -> bool | None:
        """False holds warm-up open, True ends the default warm-up, None leaves it to others."""
        return None

    def finish(self, memory: Any, population: Population, warmup: Warmup) -> Population:
        """Acts when warm-up ends, whatever ended it."""
        return population

    def review(self, memory: Any, population: Population, warmup: Warmup) -> Any:
        """Watches a generation of a provisional sample, and returns the next memory.

        A sample is provisional when the default warm-up is followed by a statistical rule. If
        `ready` then turns False, the draws so far become warm-up, and warm-up goes on.
        """
        return memory

    def audit(
        self, memory: Any, sample: AuditedSample, population: Population, warmup: Warmup
    ) -> Any:
        """Examines the draws, and returns the next memory, which may have an `objection`.

        It is called each time that a sample of 1,000 draws or more has doubled, and before a run
        ends. `warmup.target` may use the whole run's budget, and `warmup.rng` is a copy, so that an
        audit does not change the draws.
        """
        return memory

    def count_stable_generations(self, memory: Any) -> float:
        """For how many more generations it leaves the kernel unchanged, to limit prefetching."""
        return math.inf

    def objection(self, memory: Any) -> str | None:
        """Why draws made now would be wrong, whatever their statistics say; None if nothing is.

        A result with an objection has not converged. To have it mended, turn `ready` False too.
        """
        return None

    def report(self, memory: Any) -> Mapping[str, Any]:
        """What the stage did, for `result.reports`."""
        return {}
