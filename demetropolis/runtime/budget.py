"""The part of a run's budget of evaluations or time that warm-up may use."""

from collections.abc import Callable
from typing import Any

import attrs

from demetropolis.core.arrays import Array
from demetropolis.core.criterion import StopCause, StoppingCriterion, Verdict
from demetropolis.core.errors import OutOfBudget
from demetropolis.core.state import State
from demetropolis.ensemble.stages import StageRunner
from demetropolis.evaluation.evaluator import Evaluator
from demetropolis.runtime.view import RunView

# Fractions of a budget in `until` that the default warm-up may use.
_WARMUP_FRACTION = 0.5  # the conventional split between warm-up and sampling
_FRACTION_UNDER_OBJECTION = 0.9  # empirical; draws that a stage objects to are of no use
_GRACE_SECONDS = 1.0  # empirical; lets a fast model complete its step after a time limit


class TimeLimitExceeded(BaseException):
    """Aborts a step that waits for workers. As after Ctrl-C, the step's journal is kept."""

    verdict = Verdict(
        True, "reached the time limit while waiting for workers", cause=StopCause.CRITERION.value
    )


@attrs.frozen
class _RunAtTime:
    """`run`, with another `elapsed`."""

    run: RunView
    elapsed: float

    def __getattr__(self, name: str) -> Any:
        return getattr(self.run, name)


def check_time_limit(until: StoppingCriterion, run: RunView) -> None:
    """Raise `TimeLimitExceeded` if time alone has exhausted the budget of `until`."""
    at_start: Any = _RunAtTime(run, 0.0)
    recent: Any = _RunAtTime(run, max(run.elapsed - _GRACE_SECONDS, 0.0))
    if until.spent(recent) >= 1 > until.spent(at_start):
        raise TimeLimitExceeded


@attrs.frozen(eq=False)
class WarmupBudget:
    """Decides when a limit in `until` or `warmup` ends warm-up.

    Attributes:
        until: The stopping rule of the run.
        warmup: The user's rule for warm-up, or None for the default warm-up.
        stages: Queried for objections, which extend the default warm-up's budget.
    """

    until: StoppingCriterion
    warmup: StoppingCriterion | None
    stages: StageRunner

    def is_exhausted(self, run: RunView) -> bool:
        """Return True if warm-up has used its budget at `run`."""
        spent = self.until.spent(run)
        if self.warmup is not None:
            return spent >= 1 or self.warmup.spent(run) >= 1
        return spent >= _WARMUP_FRACTION and (
            spent >= _FRACTION_UNDER_OBJECTION
            or not self.stages.collect_objections(run.state.stage_states)
        )

    def limit_evaluations(
        self, evaluator: Evaluator, run: RunView, is_warmup: bool = True
    ) -> Callable[[Array], State]:
        """Return `evaluator.evaluate` for one call of the stages, which begins at `run`.

        The function raises `OutOfBudget` for the first batch that would exhaust warm-up's budget,
        and after that only for batches that would exceed the whole run's. Unless `is_warmup`, only
        the whole run's budget applies.
        """
        has_raised = not is_warmup

        def evaluate_within_budget(points: Array) -> State:
            nonlocal has_raised
            projected = run.with_evaluation_count(evaluator.n_evaluations + len(points))
            if self.until.spent(projected) > 1 if has_raised else self.is_exhausted(projected):
                has_raised = True
                raise OutOfBudget
            return evaluator.evaluate(points, is_fixed_size=False)

        return evaluate_within_budget
