"""Converts `until` and `warmup` to rules that terminate, and checks them on schedule."""

import numbers
from collections.abc import Mapping
from typing import Any

import attrs

from demetropolis.core.criterion import (
    AllOf,
    AnyOf,
    Combination,
    FunctionRule,
    StoppingCriterion,
    Verdict,
)
from demetropolis.core.run import Run
from demetropolis.core.validation import check_count
from demetropolis.stopping.limits import Limit, MaxIterations
from demetropolis.stopping.statistical import DEFAULT_ESS, StatisticalRule

# By a rule's path in the tree: its last failed check, or for `&` the member that failed last.
CheckSchedule = Mapping[str, Verdict | int]
_ScheduleChanges = dict[str, Verdict | int]

# The default limit allows DRAWS * (d + OFFSET) draws over all chains for `DEFAULT_ESS`, which is a
# few hundred times what differential evolution needs on a Gaussian.
_LIMIT_DRAWS, _LIMIT_DIMENSION_OFFSET = 80_000, 4
_LIMIT_MIN_CHAINS = 4  # fewer chains do not raise the limit per chain
_LIMIT_MIN_ITERATIONS = 1000  # times (d + OFFSET), however many chains there are
_REQUESTED_LENGTH_FACTOR = 4  # the limit is at least this multiple of any length in the rule


def to_rule(name: str, value: Any) -> StoppingCriterion:
    """Convert the argument `name`, a count, a rule or a function of the run, to a rule."""
    if isinstance(value, StoppingCriterion):
        return value
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        return MaxIterations(check_count(name, value, 0))
    if callable(value) and not isinstance(value, type):
        return FunctionRule(value)
    hint = f"; did you mean {value.__name__}()?" if isinstance(value, type) else ""
    raise TypeError(
        f"{name} must be a count, a stopping rule or a function of the run; got {value!r}{hint}"
    )


@attrs.frozen
class DefaultLimit(Limit):
    """The limit that is added to a statistical rule that has none."""

    iterations: int

    def should_stop(self, run: Run) -> bool:
        return run.iteration >= self.iterations

    def reason(self, run: Run) -> str:
        return f"reached the default limit of {self.iterations:,} iterations"


def add_default_limit(
    rule: StoppingCriterion, dimension: int, n_chains: int, share: float = 1.0
) -> StoppingCriterion:
    """Return `rule`, or-ed with a `DefaultLimit` if it is statistical and unbounded.

    Args:
        rule: The rule of one phase.
        dimension: The number of free parameters.
        n_chains: The number of chains.
        share: The fraction of the default limit that this phase gets.
    """
    if rule.bounded or not rule.statistical:
        return rule
    per_chain = max(_LIMIT_MIN_ITERATIONS, _LIMIT_DRAWS // max(n_chains, _LIMIT_MIN_CHAINS))
    base_limit = share * (dimension + _LIMIT_DIMENSION_OFFSET) * per_chain
    return AnyOf((rule, DefaultLimit(_compute_default_limit(rule, base_limit))))


def _compute_default_limit(rule: StoppingCriterion, base_limit: float) -> int:
    """Return enough iterations for every member of `rule`, if `DEFAULT_ESS` gets `base_limit`."""
    if isinstance(rule, Combination):
        return max(_compute_default_limit(member, base_limit) for member in rule.members)
    # A length that the user requested, as in `rule & MaxIterations(n)`, must be reachable.
    requested, factor = rule.max_iterations or 0, 1.0
    if isinstance(rule, StatisticalRule):
        requested = max(requested, rule.min_draws, rule.check_every or 0)
        factor = max(1.0, rule.effective_draws / DEFAULT_ESS)
    return max(int(factor * base_limit), _REQUESTED_LENGTH_FACTOR * requested)


def check_rule(
    rule: StoppingCriterion, run: Run, checks: CheckSchedule, tests: bool = True
) -> tuple[Verdict | None, CheckSchedule]:
    """Return the verdict if `rule` fires now, and the schedule to pass to the next call.

    Args:
        rule: The rule of the current phase.
        run: The run to check.
        checks: The schedule that the previous call returned.
        tests: If False, statistical rules are not evaluated, and count as failed.
    """
    if type(rule) not in (AnyOf, AllOf) and not rule.statistical:  # the hot path of a count
        return _check_plain_rule(rule, run), checks
    changes: _ScheduleChanges = {}
    verdict = _check_subtree(rule, run, "", checks, changes if tests else None)
    return verdict, {**checks, **changes} if changes else checks


def _check_plain_rule(rule: StoppingCriterion, run: Run) -> Verdict | None:
    # Only a limit applies to a phase that has no draws yet.
    if (rule.bounded or run.iteration) and rule.should_stop(run):
        return Verdict(True, rule.reason(run))
    return None


def _check_subtree(
    rule: StoppingCriterion,
    run: Run,
    path: str,
    checks: CheckSchedule,
    changes: _ScheduleChanges | None,
) -> Verdict | None:
    """Check the `rule` at `path`, and add its new schedule to `changes`.

    If `changes` is None, statistical rules count as failed.
    """
    # This runs every generation, and isinstance is slow on an abstract base.
    if type(rule) is AnyOf:
        return _check_any_of(rule, run, path, checks, changes)
    if type(rule) is AllOf:
        return _check_all_of(rule, run, path, checks, changes)
    if not rule.statistical:
        return _check_plain_rule(rule, run)
    if changes is None or run.iteration < _get_next_check(rule, checks.get(path)):
        return None
    verdict = rule.judge(run)
    if verdict.stop:
        return verdict
    changes[path] = verdict
    return None


def _get_next_check(rule: StoppingCriterion, last_check: Verdict | int | None) -> int:
    if isinstance(last_check, Verdict):
        return last_check.next_check or 1
    return (rule.check_every or 1) if isinstance(rule, StatisticalRule) else 1


def _check_any_of(
    rule: AnyOf, run: Run, path: str, checks: CheckSchedule, changes: _ScheduleChanges | None
) -> Verdict | None:
    """Return the verdict of the first member that fires, preferring one that has converged."""
    fired = None
    for index, member in enumerate(rule.members):
        verdict = _check_subtree(member, run, f"{path}|{index}", checks, changes)
        if verdict is not None and (fired is None or verdict.converged > fired.converged):
            fired = verdict
    return fired


def _check_all_of(
    rule: AllOf, run: Run, path: str, checks: CheckSchedule, changes: _ScheduleChanges | None
) -> Verdict | None:
    """Return the joint verdict if all members fire."""
    # The member that failed last goes first: until it is due, no other need be computed.
    verdicts, last = {}, checks.get(path + "&", 0)
    for index in sorted(range(len(rule.members)), key=lambda index: index != last):
        verdict = _check_subtree(rule.members[index], run, f"{path}&{index}", checks, changes)
        if verdict is None:
            if index != last and changes is not None:
                changes[path + "&"] = index
            return None
        verdicts[index] = verdict
    tests = [v.converged for i, v in verdicts.items() if rule.members[i].statistical]
    reason = "; ".join(verdicts[index].reason for index in sorted(verdicts))
    return Verdict(True, reason, bool(tests) and all(tests))


def get_latest_failed_check(checks: CheckSchedule) -> Verdict | None:
    """Return the failed check that is scheduled to be repeated last, or None."""
    failed_checks = [verdict for verdict in checks.values() if isinstance(verdict, Verdict)]
    return max(failed_checks, key=lambda verdict: verdict.next_check, default=None)
