"""Limits: rules that end a phase regardless of the draws."""

import attrs

from demetropolis.core.criterion import StoppingCriterion
from demetropolis.core.run import Run
from demetropolis.core.validation import validate_count, validate_range


class Limit(StoppingCriterion):
    """A rule that always fires eventually. Reaching one is not convergence."""

    @property
    def bounded(self) -> bool:
        return True


@attrs.frozen
class MaxIterations(Limit):
    """Stops at `limit` generations of warm-up, or at `limit` kept draws per chain."""

    limit: int = attrs.field(validator=validate_count(0))

    def should_stop(self, run: Run) -> bool:
        return run.iteration >= self.limit

    def reason(self, run: Run) -> str:
        return f"reached the limit of {self.limit:,} iterations"

    @property
    def max_iterations(self) -> int:
        return self.limit


@attrs.frozen
class MaxEvaluations(Limit):
    """Stops when the whole run, warm-up included, has made `limit` evaluations.

    In `until=`, it lets the default warm-up spend at most half of them.
    """

    limit: int = attrs.field(validator=validate_count())

    def should_stop(self, run: Run) -> bool:
        return run.n_evaluations >= self.limit

    def reason(self, run: Run) -> str:
        return f"reached the limit of {self.limit:,} evaluations"

    def spent(self, run: Run) -> float:
        return run.n_evaluations / self.limit


@attrs.frozen
class MaxTime(Limit):
    """Stops when this call has taken `seconds`, warm-up included.

    In `until=`, it lets the default warm-up spend at most half of them.
    """

    seconds: float = attrs.field(validator=validate_range(0, closed=False))

    def should_stop(self, run: Run) -> bool:
        return run.elapsed >= self.seconds

    def reason(self, run: Run) -> str:
        return f"reached the time limit of {self.seconds:,g} s"

    def spent(self, run: Run) -> float:
        return run.elapsed / self.seconds
