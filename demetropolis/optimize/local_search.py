"""Types that the local optimizers share."""

from collections.abc import Callable, Generator
from typing import NamedTuple, TypeAlias, TypeVar

import attrs

from demetropolis.core.arrays import Array

T = TypeVar("T")

# Yields points `(m, d)` and is sent their log densities, so that several optimizers share a batch.
SearchCoroutine: TypeAlias = Generator[Array, Array, T]

# Maps a point and its log density to the index of the known basin that contains it, if any.
BasinFinder: TypeAlias = Callable[[Array, float], int | None]


class StartPoint(NamedTuple):
    """Where a local optimization begins.

    Attributes:
        point: In unconstrained coordinates, shape `(d,)`.
        log_density: The log density at `point`.
        is_selected: Whether it was chosen for its value, so that the optimizer must stay near it.
    """

    point: Array
    log_density: float
    is_selected: bool = False


@attrs.frozen(eq=False)
class OptimizerState:
    """The start or the end of a local optimization.

    Attributes:
        point: In unconstrained coordinates, shape `(d,)`.
        log_density: The log density at `point`.
        covariance_factor: A square root of the estimated covariance, shape `(d, d)`.
        basin_index: The known basin that the optimizer entered, if that is why it ended.
    """

    point: Array
    log_density: float
    covariance_factor: Array
    basin_index: int | None = None


@attrs.define(eq=False)
class LocalSearchRecord:
    """The progress of one local optimization.

    Attributes:
        start: Where it began.
        n_evaluations: The number of points that it has requested.
        is_running: Whether it has yet to end.
        basin_index: The basin in which it ended, if any.
    """

    start: StartPoint
    n_evaluations: int = 0
    is_running: bool = True
    basin_index: int | None = None
