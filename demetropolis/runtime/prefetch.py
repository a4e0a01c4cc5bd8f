"""Connects a run to its dispatcher's prefetch queue, and limits how far ahead it may evaluate."""

import math
from collections.abc import Callable

from demetropolis.core.arrays import Array
from demetropolis.core.prefetch import PrefetchingEvaluate, PrefetchQueue
from demetropolis.core.state import State
from demetropolis.ensemble.engine import Engine
from demetropolis.ensemble.prediction import GenerationPredictor
from demetropolis.ensemble.streams import RandomStreams
from demetropolis.evaluation.evaluator import Evaluator
from demetropolis.runtime.budget import WarmupBudget
from demetropolis.runtime.config import RunConfig
from demetropolis.runtime.view import RunView

# Of the allowance of unused evaluations, what one unexpected refit may cost; empirical.
_ALLOWANCE_PER_KERNEL = 0.75


class RunPrefetcher:
    """The `PrefetchBudget` of one run, and the owner of its `GenerationPredictor`.

    Args:
        queue: The dispatcher's queue.
        config: The settings of the run.
        engine: Runs the generations.
        evaluator: Counts the evaluations.
        budget: The budget of warm-up.
    """

    _run: RunView

    def __init__(
        self,
        queue: PrefetchQueue,
        config: RunConfig,
        engine: Engine,
        evaluator: Evaluator,
        budget: WarmupBudget,
    ):
        self._queue, self._config, self._engine = queue, config, engine
        self._evaluator, self._budget = evaluator, budget
        self._predictor: GenerationPredictor | None = None
        self._first_check = math.inf

    @property
    def n_evaluations(self) -> int:
        return self._evaluator.n_evaluations

    def can_afford(self, n_points: int) -> bool:
        projected = self._run.with_evaluation_count(self.n_evaluations + n_points)
        if projected.warming_up:
            return not self._budget.is_exhausted(projected)
        return self._config.until.spent(projected) <= 1

    def wrap_evaluate(
        self, evaluate: Callable[[Array], State], run: RunView
    ) -> PrefetchingEvaluate:
        """Return `evaluate` for stages that start at `run`, and may predict their own points."""
        self._run, self._queue.budget = run, self
        return PrefetchingEvaluate(evaluate, self._queue)

    def start_generation(self, run: RunView, streams: RandomStreams) -> None:
        """Predict from `run` on, whose next generation is about to request its points."""
        queue, state = self._queue, run.state
        self._run, queue.budget = run, self
        if self._predictor is None:
            self._predictor = GenerationPredictor(self._engine, queue, self._can_predict)
            queue.predictors.append(self._predictor.predict_points)
        is_new = self._predictor.set_state(
            state.populations, state.generation, run.warming_up, streams
        )
        if not queue.capacity and not is_new:
            return
        # A stage that rejects a provisional sample refits one generation later.
        if (count := self._count_stable_generations()) <= 0 or is_new:
            self._first_check = state.generation + max(count, 0) + 1
        elif state.generation + 1 >= self._first_check:  # a kernel that survives it tends to last
            self._first_check = math.inf

    def stop_prefetching(self) -> None:
        """Discard all predictions, since the run has ended."""
        self._queue.clear()
        self._predictor = None

    def _count_stable_generations(self) -> float:
        """Return for how many generations no stage, nor a count in `warmup`, changes the kernel."""
        run, config = self._run, self._config
        if not (run.warming_up or run.state.phase.provisional):
            return math.inf
        pairs = zip(config.ensemble.stages, run.state.stage_states.stages, strict=False)
        counts = [stage.count_stable_generations(stage_state) for stage, stage_state in pairs]
        if run.warming_up and (limit := config.warmup_rule.max_iterations) is not None:
            counts.append(limit - run.iteration)
        return min(counts, default=math.inf)

    def _can_predict(self, generation: int) -> bool:
        state, limit = self._run.state, self._config.sampling_rule.max_iterations
        if limit is not None:
            # While warm-up lasts, the sample could begin with the next generation.
            first = state.generation if state.phase.warming_up else state.phase.n_warmup
            if generation > first + limit * state.phase.thin:
                return False
        size = len(state.populations) * self._config.n_chains
        n_points = (generation - state.generation) * size
        return (
            generation <= self._first_check
            and n_points - size <= _ALLOWANCE_PER_KERNEL * self._queue.allowance
            and self.can_afford(n_points)
        )
