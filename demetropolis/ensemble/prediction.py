"""Predicts the points of later generations, by running them ahead on the values that are known.

A move's declared candidates are known in advance. Any other proposal follows from its own chain's
state, which is known once the chain has accepted a candidate and all its later values have arrived.
"""

import collections
from collections.abc import Callable, Sequence

import attrs
import numpy as np

from demetropolis.core.arrays import Array
from demetropolis.core.prefetch import Prediction, PrefetchQueue
from demetropolis.core.stage import Population
from demetropolis.core.state import State
from demetropolis.core.target import Target
from demetropolis.ensemble.engine import Engine
from demetropolis.ensemble.ensemble import Populations
from demetropolis.ensemble.streams import RandomStreams

# For each chain, the bytes of a point; None where that is unknown.
_Keys = tuple[bytes | None, ...]

_N_URGENT_GENERATIONS = (
    3  # the next ones, whose fallback moves the run may soon wait for; empirical
)


@attrs.define(eq=False)
class _Generation:
    """The prediction for one generation. Rows are the chains of all populations, cold first.

    Attributes:
        index: The generation's number.
        candidates: The points that the move declared.
        can_run_ahead: Whether its step may be run on predicted values.
        uses_donors: Whether its proposals may depend on the archive.
        keys: The points that are predicted.
        predictions: Their entries in the queue.
        inputs: All that `end_state` and `end_keys` were computed from.
        end_state: The cold chains after the generation.
        end_keys: Its rows that are predicted, and not only placeholders.
    """

    index: int
    candidates: _Keys
    can_run_ahead: bool
    uses_donors: bool
    keys: list[bytes | None]
    predictions: list[Prediction | None]
    inputs: object = None
    end_state: State | None = None
    end_keys: _Keys = ()


class GenerationPredictor:
    """Keeps the queue supplied with the points of the generations after the current state.

    Args:
        engine: Runs the generations.
        queue: Receives the points.
        can_predict: Returns whether the generation with this number may be evaluated ahead.
    """

    def __init__(self, engine: Engine, queue: PrefetchQueue, can_predict: Callable[[int], bool]):
        self._engine, self._queue, self._can_predict = engine, queue, can_predict
        self._generations: collections.deque[_Generation] = collections.deque()
        self._populations: Populations = ()
        self._index, self._warming_up = 0, True
        self._streams: RandomStreams | None = None

    def set_state(
        self, populations: Populations, index: int, warming_up: bool, streams: RandomStreams
    ) -> bool:
        """Start from `populations` after generation `index`. Return True if the kernel is new."""
        is_same = streams == self._streams and _have_same_kernels(populations, self._populations)
        while self._generations and (not is_same or self._generations[0].index <= index):
            self._queue.discard_predictions(self._generations.popleft().predictions)
        self._populations, self._streams = populations, streams
        self._index, self._warming_up = index, warming_up
        return not is_same

    def predict_points(self) -> None:
        """Add the points that the latest results determine, and then further generations."""
        if self._engine.is_adapting(self._populations[0], self._warming_up):
            return
        queue, cold = self._queue, self._populations[0]
        state, keys, position = cold.state, _get_keys(cold.state.x), 0
        last_with_same_donors = self._engine.find_archive_update(
            cold, self._index, self._warming_up
        )
        while position < len(self._generations) or (
            queue.n_unfinished < queue.capacity and self._add_generation()
        ):
            generation = self._generations[position]
            position += 1
            # A run for each chain's value as it arrives saves time only before a local move.
            is_urgent = position <= _N_URGENT_GENERATIONS or any(
                not self._generations[each].candidates[0]
                for each in range(position - 1, min(position + 1, len(self._generations)))
            )
            has_donors = generation.index <= last_with_same_donors
            self._update_generation(generation, state, keys, has_donors, is_urgent)
            state, keys = generation.end_state or state, generation.end_keys

    def _add_generation(self) -> bool:
        assert self._streams is not None
        index = self._index + len(self._generations) + 1
        if not self._can_predict(index):
            return False
        candidates: list[bytes | None] = []
        for rung, population in enumerate(self._populations):
            rng = self._streams.create_generator(index, rung)
            points, can_run_ahead, uses_donors = self._engine.preview_generation(
                rung, population, rng
            )
            candidates += [None] * len(population.state) if points is None else _get_keys(points)
        n_rows, can_run_ahead = len(candidates), can_run_ahead and len(self._populations) == 1
        generation = _Generation(
            index, tuple(candidates), can_run_ahead, uses_donors, [None] * n_rows, [None] * n_rows
        )
        self._replace_predictions(generation, generation.candidates)
        self._generations.append(generation)
        return True

    def _update_generation(
        self, generation: _Generation, state: State, keys: _Keys, has_donors: bool, is_urgent: bool
    ) -> None:
        """Run `generation` from `state`, whose rows `keys` are known, if its inputs changed."""
        cold = self._populations[0]
        has_value = [each is not None and each.value is not None for each in generation.predictions]
        if not (is_urgent or all(has_value)):
            keys, has_value = (None,) * len(keys), []
        inputs = keys, has_value, cold.archive if has_donors and generation.uses_donors else None
        if inputs == generation.inputs:
            return
        generation.inputs, generation.end_state = inputs, None
        generation.end_keys = (None,) * len(keys)
        if generation.can_run_ahead and (any(keys) or any(has_value)):
            try:
                self._run_ahead(generation, attrs.evolve(cold, state=state), keys, has_donors)
            except Exception:  # placeholders may break a move; a true error recurs in the run
                generation.can_run_ahead = False

    def _run_ahead(
        self, generation: _Generation, population: Population, keys: _Keys, has_donors: bool
    ) -> None:
        assert self._streams is not None
        engine, proposed = self._engine, list[bytes | None]()
        rng = self._streams.create_generator(generation.index, 0)
        is_determined = has_donors or not generation.uses_donors

        def look_up_values(points: Array) -> State:
            if proposed or points.shape != population.state.x.shape:
                raise ValueError("only a step with one point per chain can run ahead")
            proposed.extend(_get_keys(points))
            if is_determined:
                pairs = zip(proposed, keys, strict=True)
                self._replace_predictions(generation, [key and point for point, key in pairs])
            pairs = zip(proposed, generation.keys, strict=True)
            proposed[:] = [point if point == key else None for point, key in pairs]
            rows = zip(generation.predictions, proposed, strict=True)
            return self._queue.build_state(points, [each if key else None for each, key in rows])

        target = Target(look_up_values, engine.model, self._warming_up)
        with np.errstate(all="ignore"):
            end = engine.advance_generation((population,), generation.index, target, [rng])[0][
                0
            ].state
        generation.end_state = end
        generation.end_keys = tuple(
            point if is_known and (key or point == candidate) else None
            for point, key, candidate, is_known in zip(
                _get_keys(end.x),
                keys,
                generation.candidates,
                _find_known_rows(proposed, generation.predictions),
                strict=True,
            )
        )

    def _replace_predictions(self, generation: _Generation, keys: Sequence[bytes | None]) -> None:
        """Predict the points `keys` in place of any others. A row with None stays as it is."""
        rows = [row for row, key in enumerate(keys) if key and key != generation.keys[row]]
        if not rows:
            return
        self._queue.discard_predictions(generation.predictions[row] for row in rows)
        points = np.array([np.frombuffer(keys[row] or b"") for row in rows])
        predictions = self._queue.predict_points(points, generation.index)
        for row, prediction in zip(rows, predictions, strict=True):
            generation.keys[row], generation.predictions[row] = keys[row], prediction


def _get_keys(points: Array) -> _Keys:
    return tuple(point.tobytes() for point in np.asarray(points, float))


def _find_known_rows(
    proposed: Sequence[bytes | None], predictions: Sequence[Prediction | None]
) -> list[bool]:
    pairs = zip(proposed, predictions, strict=True)
    return [bool(key and each and each.value is not None) for key, each in pairs]


def _have_same_kernels(first: Populations, second: Populations) -> bool:
    return len(first) == len(second) and all(
        a.tuning is b.tuning and a.adaptive_states is b.adaptive_states
        for a, b in zip(first, second, strict=True)
    )
