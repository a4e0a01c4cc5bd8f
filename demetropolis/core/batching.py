"""The scheduler for coroutines that yield points, so that several share each batch."""

from collections.abc import Callable, Generator, Iterable
from typing import Any, TypeAlias, TypeVar

import numpy as np

from demetropolis.core.arrays import Array
from demetropolis.core.state import State
from demetropolis.core.target import Target

T = TypeVar("T")

# Yields `(points, convert)`, is sent `convert(state of those points)`, and returns a `T`.
Coroutine: TypeAlias = Generator[tuple[Array, Callable[[State], Any]], Any, T]


def run_coroutine(coroutine: Coroutine[T], target: Target) -> T:
    """Run one coroutine to completion: `run_coroutines_batched` without its copies."""
    try:
        points, convert = next(coroutine)
        while True:
            points, convert = coroutine.send(convert(target.evaluate(points)))
    except StopIteration as stop:
        result: T = stop.value
        return result


def run_coroutines_batched(
    coroutines: Iterable[Coroutine[T] | None],
    evaluate: Callable[[Array], State],
    max_concurrent: int | None = None,
) -> list[T]:
    """Run coroutines concurrently, and evaluate their pending requests as one batch.

    Args:
        coroutines: Consumed lazily. The next one is taken only when a slot is free, after all
            running ones have received their results, so it may depend on those results. None
            stands for no further coroutine until the next batch has been evaluated.
        evaluate: Maps unconstrained points, shape `(n, d)`, to their state.
        max_concurrent: The maximum number of running coroutines. None sets no limit.

    Returns:
        The coroutines' return values, in the order of `coroutines`.
    """
    unstarted = iter(coroutines)
    results: list[Any] = []
    requests: list[tuple[int, Coroutine[T], Array, Callable[[State], Any]]] = []

    def resume_coroutine(index: int, coroutine: Coroutine[T], reply: Any) -> None:
        try:
            requests.append((index, coroutine, *coroutine.send(reply)))
        except StopIteration as stop:
            results[index] = stop.value

    while True:
        while max_concurrent is None or len(requests) < max_concurrent:
            if (coroutine := next(unstarted, None)) is None:
                break
            results.append(None)
            resume_coroutine(len(results) - 1, coroutine, None)
        if not requests:
            return results
        batch = evaluate(np.concatenate([points for _, _, points, _ in requests]))
        answered, requests, start = requests, [], 0
        for index, coroutine, points, convert in answered:
            stop = start + len(points)
            resume_coroutine(index, coroutine, convert(batch.take(slice(start, stop))))
            start = stop
