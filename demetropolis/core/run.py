"""The run as stopping rules, stages and callbacks see it."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from demetropolis.core.arrays import Array


class Run(Protocol):
    """A run after one of its generations. Arrays are read-only, and in the user's units."""

    @property
    def warming_up(self) -> bool:
        """Whether the current phase is warm-up."""

    @property
    def iteration(self) -> int:
        """The generations of warm-up so far or, after it, the draws per chain so far."""

    @property
    def draws(self) -> Array:
        """The points of the current phase, `(chain, draw, dimension)`, after thinning."""

    @property
    def log_density(self) -> Array:
        """Their log densities, `(chain, draw)`."""

    @property
    def n_evaluations(self) -> int:
        """The points given to the model in the whole run, warm-up included."""

    @property
    def evaluations(self) -> Any:
        """The `EvaluationLog` of those points."""

    @property
    def elapsed(self) -> float:
        """The seconds since this call of `sample` or `steps` began."""

    @property
    def state(self) -> Any:
        """All that the run needs to resume. `state.x` and `state.log_density` are the chains."""

    @property
    def model(self) -> Any:
        """The `Model` being sampled."""

    @property
    def sampler(self) -> Any:
        """The sampler with all that it has learnt so far."""

    def measured(self, measures: Sequence[Callable[[Array], Any]]) -> list[Array]:
        """Each function's values on `draws`, `(chain, draw, ...)`, computed once per draw."""
