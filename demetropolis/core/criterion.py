"""The base of every stopping rule, and how rules combine."""

import enum
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import attrs

from demetropolis.core.run import Run


class StopCause(enum.StrEnum):
    """Why a run or its warm-up ended. Records hold the plain `value`, which can be stored."""

    CRITERION = "criterion"  # the rule in `until` or `warmup`
    DEFAULT_LIMIT = "default_limit"  # the limit added to a statistical rule that has none
    MEMORY_LIMIT = "memory_limit"
    IMPROPER_POSTERIOR = "improper_posterior"  # a stage found that the mass is infinite
    BUDGET = "budget"  # warm-up only: it used its part of a budget in `until`
    STAGES_READY = "stages_ready"  # warm-up only
    INTERRUPTED = "interrupted"
    ERROR = "error"
    UNFINISHED = "unfinished"


@attrs.frozen
class Verdict:
    """A stopping rule's decision, with its reason.

    Attributes:
        stop: Whether the phase may end.
        reason: What was found, with the values.
        converged: Whether the draws passed a statistical test.
        progress: The estimated fraction of the required length that has been run, if known.
        next_check: The iteration before which the rule need not be checked again.
        cause: Why the phase ends, as a code. The run sets it; rules leave the default.
    """

    stop: bool
    reason: str
    converged: bool = False
    progress: float | None = None
    next_check: int = 0
    cause: str = StopCause.CRITERION.value


class StoppingCriterion(ABC):
    """Says when warm-up or sampling ends. Only `should_stop` is required; combine with & and |."""

    @abstractmethod
    def should_stop(self, run: Run) -> bool:
        """Whether the current phase may end. Called after every generation."""

    def judge(self, run: Run) -> Verdict:
        """The same decision, with its reason."""
        return Verdict(bool(self.should_stop(run)), self.reason(run))

    def reason(self, run: Run) -> str:
        """What `result.stop_reason` says when this rule has fired."""
        return f"{type(self).__name__} fired at iteration {run.iteration:,}"

    @property
    def statistical(self) -> bool:
        """Whether it tests the draws. The driver then calls `judge`, at each `next_check`."""
        return False

    @property
    def bounded(self) -> bool:
        """Whether it is certain to fire eventually."""
        return False

    @property
    def max_iterations(self) -> int | None:
        """The iteration by which it is certain to fire, if there is one."""
        return None

    def spent(self, run: Run) -> float:
        """The fraction used of a budget for the whole run; 0 if the rule sets none."""
        return 0.0

    def __and__(self, other: Any) -> "StoppingCriterion":
        return AllOf(_collect_members(AllOf, self, other))

    def __or__(self, other: Any) -> "StoppingCriterion":
        return AnyOf(_collect_members(AnyOf, self, other))

    def __rand__(self, other: Any) -> "StoppingCriterion":
        return AllOf(_collect_members(AllOf, other, self))

    def __ror__(self, other: Any) -> "StoppingCriterion":
        return AnyOf(_collect_members(AnyOf, other, self))

    def __bool__(self) -> bool:
        raise TypeError("combine stopping rules with & and |, not with `and` and `or`")


def _collect_members(cls: type, *rules: Any) -> tuple[StoppingCriterion, ...]:
    """Return `rules` as the members of a `cls`, with nested instances of `cls` flattened."""
    members: list[StoppingCriterion] = []
    for rule in rules:
        if isinstance(rule, StoppingCriterion):
            members += rule.members if type(rule) is cls else [rule]  # type: ignore[attr-defined]
        elif callable(rule) and not isinstance(rule, type):
            members.append(FunctionRule(rule))
        else:
            raise TypeError(
                "& and | join stopping rules, such as dm.MaxIterations(1000), and functions of "
                f"the run; got {rule!r}"
            )
    return tuple(members)


@attrs.frozen
class FunctionRule(StoppingCriterion):
    """A function of the run, as a rule."""

    function: Callable[[Run], Any]

    def should_stop(self, run: Run) -> bool:
        return bool(self.function(run))

    def reason(self, run: Run) -> str:
        name = getattr(self.function, "__name__", type(self.function).__name__)
        return f"{name} returned True at iteration {run.iteration:,}"


@attrs.frozen
class Combination(StoppingCriterion):
    """Several rules as one."""

    members: tuple[StoppingCriterion, ...]

    @property
    def statistical(self) -> bool:
        return any(member.statistical for member in self.members)


@attrs.frozen
class AllOf(Combination):
    """Fires when all members hold at the same time: `a & b`."""

    def should_stop(self, run: Run) -> bool:
        return all(member.should_stop(run) for member in self.members)

    @property
    def bounded(self) -> bool:
        return all(member.bounded for member in self.members)

    @property
    def max_iterations(self) -> int | None:
        limits = [member.max_iterations for member in self.members]
        return None if None in limits else max(limit or 0 for limit in limits)

    def spent(self, run: Run) -> float:
        return min(member.spent(run) for member in self.members)


@attrs.frozen
class AnyOf(Combination):
    """Fires when one member does: `a | b`."""

    def should_stop(self, run: Run) -> bool:
        return any(member.should_stop(run) for member in self.members)

    @property
    def bounded(self) -> bool:
        return any(member.bounded for member in self.members)

    @property
    def max_iterations(self) -> int | None:
        limits = (member.max_iterations for member in self.members)
        return min((limit for limit in limits if limit is not None), default=None)

    def spent(self, run: Run) -> float:
        return max(member.spent(run) for member in self.members)
