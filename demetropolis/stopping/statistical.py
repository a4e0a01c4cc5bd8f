"""The base of rules that test the draws: what they monitor, when, and how they report."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from demetropolis.core.arrays import Array
from demetropolis.core.criterion import StoppingCriterion, Verdict
from demetropolis.core.run import Run
from demetropolis.core.validation import validate_count
from demetropolis.diagnostics import MIN_DRAWS, flaws
from demetropolis.stopping.series import Series

Measures = tuple[tuple[str, Callable[[Array], Any]], ...]

DEFAULT_ESS = 1000
MAX_PROGRESS = 1e9  # keeps `Finding.progress` finite
MIN_THINNED_DRAWS_PER_CHAIN = 50
THINNED_DRAWS_PER_ESS = 5  # a thinned series has this many draws per required effective draw

# The screening and thinning of `assess`; empirical. Sizes count values over all quantities.
_MIN_VALUES_TO_SCREEN = 4_000  # above this, the worst-mixing quantities are tested first
_MIN_VALUES_TO_TRUST_SCREEN = 50_000  # above this, if they pass widely, the others are not tested
_SCREEN_STANDARD_ERRORS, _MIN_SCREEN_MARGIN = 4, 1.25  # what "widely" means
_THINNING_MARGIN = 1.02  # the progress that a thinned series needs to pass
_N_WORST = 3  # quantities that are tested first, confirmed on all draws, or named in a reason

# The interval between checks, as a fraction of the iterations so far; empirical.
_MIN_GROWTH, _DEFAULT_GROWTH, _MAX_GROWTH = 0.02, 0.25, 1
_LONG_INTERVAL_FRACTION = 0.6  # discounts the estimated total length when it is far off
_MIN_CHECK_INTERVAL = 5  # iterations

_MIN_DOMINANT_FREQUENCY = 0.9  # among the draws of all chains; empirical


@attrs.frozen(eq=False)
class Finding:
    """The values of one statistic, and how they compare with its criterion.

    Attributes:
        statistic: Its name.
        values: Its value for each quantity.
        goal: The criterion in words, such as "below 1.01".
        progress: For each quantity, above 1 if it passes; else an estimate of the current length
            as a fraction of the required length.
        digits: The number of decimals to show.
        doubt: The `progress` below which a pass on thinned draws is confirmed on all draws.
    """

    statistic: str
    values: Array
    goal: str
    progress: Array
    digits: int = 3
    doubt: float = 1.3

    def describe(self, names: Sequence[str], margin: float) -> str:
        """Describe the worst quantity in `names`, or up to three with progress below `margin`."""
        order = np.argsort(np.nan_to_num(self.progress), kind="stable")
        failing = [index for index in order[:_N_WORST] if not self.progress[index] > margin]
        shown = [f"{self.values[i]:,.{self.digits}f} for {names[i]}" for i in failing or order[:1]]
        return f"{self.statistic} {', '.join(shown)} ({'needs ' if failing else ''}{self.goal})"


def _to_measures(measures: Any) -> Measures | None:
    if measures is None:
        return None
    if isinstance(measures, Mapping):
        pairs = list(measures.items())
    else:
        listed = measures if isinstance(measures, Sequence) else [measures]
        # Pairs are what `attrs.evolve` passes back.
        pairs = [m if _is_pair(m) else (_get_measure_name(m, i), m) for i, m in enumerate(listed)]
    if not pairs or not all(callable(function) for _, function in pairs):
        raise TypeError(
            "measures must be a function of one draw, a list of such functions, or a dict of "
            f"them by name; got {measures!r}"
        )
    return tuple(pairs)


def _is_pair(item: Any) -> bool:
    return isinstance(item, tuple) and len(item) == 2


def _get_measure_name(function: Any, index: int) -> str:
    name = getattr(function, "__name__", "<lambda>")
    return f"measure {index}" if name == "<lambda>" else name


@attrs.frozen(kw_only=True)
class StatisticalRule(StoppingCriterion):
    """A rule that tests the draws. A subclass gives `findings`.

    It checks all draws of the sample. If there are many, it tests an evenly thinned series, and
    confirms the narrowest passes on all draws. In warm-up it checks the second half, which
    excludes the initial transient.

    Args:
        measures: Functions of one draw, `(d,)` in constrained space, to monitor instead of the
            parameters: one, a list, or a dict by name. Each returns a number or an array.
        min_draws: The number of draws per chain below which it never passes.
        check_every: Check at multiples of this many iterations. By default the intervals grow
            with the run, and shrink as the statistics approach their criteria.
    """

    measures: Measures | None = attrs.field(default=None, converter=_to_measures)
    min_draws: int = attrs.field(default=100, validator=validate_count(MIN_DRAWS))
    check_every: int | None = attrs.field(
        default=None, validator=attrs.validators.optional(validate_count())
    )

    @abstractmethod
    def findings(self, series: Series) -> list[Finding]:
        """Return the statistics of `series`, whose quantities are all finite and non-constant."""

    @property
    def statistical(self) -> bool:
        return True

    @property
    def effective_draws(self) -> float:
        """About how many effective draws it takes to pass. Sets thinning and the default limit."""
        return DEFAULT_ESS

    def should_stop(self, run: Run) -> bool:
        return self.judge(run).stop

    def judge(self, run: Run) -> Verdict:
        verdict = self.assess(self.watched(run), brief=True)
        return attrs.evolve(verdict, next_check=self._schedule_next_check(run, verdict))

    def watched(self, run: Run) -> Series:
        """Return the series to check."""
        series = self.all_series(run)
        return series.later_half() if run.warming_up else series

    def all_series(self, run: Run) -> Series:
        """Return the measures, or else the parameters, over the whole of the current phase."""
        if self.measures is None:
            return Series.of_draws(run.draws, run.model.layout, any(run.state.accepted))
        names, columns = [], []
        measured = run.measured([function for _, function in self.measures])
        for (name, _), values in zip(self.measures, measured, strict=True):
            names += [f"{name}{list(i)}" if i else name for i in np.ndindex(values.shape[2:])]
            columns.append(values.reshape(*values.shape[:2], math.prod(values.shape[2:])))
        return Series(np.concatenate(columns, axis=2), names, np.zeros(len(names), bool))

    def condensed(self, series: Series) -> Series:
        """Return the thinned series that is tested, with enough draws to lose little precision."""
        return series.thinned(self._n_thinned_draws, MIN_THINNED_DRAWS_PER_CHAIN)

    @property
    def _n_thinned_draws(self) -> int:
        return count_thinned_draws(self.effective_draws)

    def wide_pass(self, series: Series) -> float:
        """Return the progress of the worst-mixing quantities above which the others are skipped."""
        # The relative standard error of the between-segment variance that ranked them.
        standard_error = math.sqrt(2 / series.n_stretches)
        return max(1 + _SCREEN_STANDARD_ERRORS * standard_error, _MIN_SCREEN_MARGIN)

    def assess(self, series: Series, brief: bool = False) -> Verdict:
        """Check `series`. With `brief`, a failed check names one quantity, which is faster."""
        n_draws = series.values.shape[1]
        if n_draws < self.min_draws:
            reason = f"too few draws: {n_draws} per chain (needs {self.min_draws})"
            return Verdict(False, reason, progress=n_draws / self.min_draws)
        thinned = self.condensed(series)
        screening_sample = thinned.thinned(self._n_thinned_draws, MIN_DRAWS)
        # A measure may fail on any one draw; a parameter that is not finite stays so.
        is_finite = (
            np.isfinite((series if self.measures else screening_sample).values).all(1).all(0)
        )
        is_still = thinned.later_half().still()  # a chain may also get stuck during the run
        is_stuck = _find_stuck_chains(series, is_still)
        if (degenerate := np.flatnonzero(~is_finite | is_stuck.any(0))).size:
            return Verdict(False, _describe_degenerate_quantities(series, degenerate, is_stuck))
        is_constant = np.asarray(is_still.all(0))
        is_constant[is_constant] = np.ptp(thinned.values[:, :, is_constant], axis=(0, 1)) == 0
        if is_constant.all():
            return Verdict(True, "all chains stay at the same integers", True, 1.0)
        blocks = _generate_blocks(thinned, screening_sample, ~is_constant, 1 if brief else _N_WORST)
        return self._test_blocks(series, thinned, blocks)

    def _test_blocks(self, series: Series, thinned: Series, blocks: Iterator[Array]) -> Verdict:
        """Test `blocks` of quantities on `thinned`, and confirm narrow passes on `series`."""
        verdicts, margins = [], np.full(len(series.names), np.inf)
        for block in blocks:
            verdict, margins[block] = self._test_series(thinned.columns(block))
            if not verdict.stop:
                return verdict
            verdicts.append(verdict)
            if self._can_skip_remaining_blocks(thinned, block, verdict):
                break
        narrowest = np.argsort(margins)[:_N_WORST]
        unconfirmed = narrowest[margins[narrowest] < 1]
        if unconfirmed.size and thinned.stride > series.stride:
            return self._test_series(series.columns(unconfirmed))[0]
        return min(verdicts, key=lambda verdict: verdict.progress or 0)

    def _can_skip_remaining_blocks(self, thinned: Series, block: Array, verdict: Verdict) -> bool:
        is_screen_reliable = thinned.values.size > _MIN_VALUES_TO_TRUST_SCREEN and len(block) > 1
        return is_screen_reliable and (verdict.progress or 0) > self.wide_pass(thinned)

    def _test_series(self, series: Series) -> tuple[Verdict, Array]:
        """Return the verdict, and a margin per quantity: above 1, it needs no confirmation."""
        findings = self.findings(series)
        required = _THINNING_MARGIN if series.stride > 1 else 1.0
        progress = [float(np.nan_to_num(finding.progress).min()) / required for finding in findings]
        passed = min(progress) > 1
        shown = [f for f, value in zip(findings, progress, strict=True) if passed or value <= 1]
        reason = "; ".join(finding.describe(series.names, required) for finding in shown)
        margins = np.min([finding.progress / finding.doubt for finding in findings], axis=0)
        return Verdict(passed, reason, passed, min(progress)), margins

    def _schedule_next_check(self, run: Run, verdict: Verdict) -> int:
        iteration = run.iteration
        if self.check_every is not None:
            return (iteration // self.check_every + 1) * self.check_every
        growth = _DEFAULT_GROWTH
        if verdict.progress:
            # Cover a fraction of the estimated remainder: more, the less noisy that estimate is.
            fraction = 1 - 0.5 * math.sqrt(DEFAULT_ESS / max(self.effective_draws, DEFAULT_ESS))
            growth = min(max(fraction * (1 / verdict.progress - 1), _MIN_GROWTH), growth)
            if not run.warming_up:  # in warm-up, a transient can leave the second half abruptly
                long_growth = _LONG_INTERVAL_FRACTION * fraction / verdict.progress - 1
                growth = max(growth, min(long_growth, _MAX_GROWTH))
        return iteration + max(math.ceil(iteration * growth), _MIN_CHECK_INTERVAL)


@attrs.frozen
class PerChainRule(StatisticalRule):
    """A rule that tests each chain alone. Thinning would change its statistic, so there is none."""

    def condensed(self, series: Series) -> Series:
        return series

    def wide_pass(self, series: Series) -> float:
        return math.inf


def count_thinned_draws(effective_draws: float) -> int:
    """Return the size of a thinned series, over all chains, that can show `effective_draws`."""
    return int(THINNED_DRAWS_PER_ESS * max(effective_draws, DEFAULT_ESS))


def is_at_dominant_integer(series: Series) -> Array:
    """Return which chains spend their second half at an integer's dominant value.

    Such a chain has no statistic of its own, and need not be stuck: the other values may be rare.
    The shape is `(chain, quantity)`.
    """
    is_still = series.later_half().still() & series.integer
    is_dominant = np.zeros_like(is_still)
    for quantity in np.flatnonzero(is_still.any(0)):
        values = series.values[:, :, quantity]
        median = np.median(values)  # the only value that can have a majority
        if (values == median).mean() > _MIN_DOMINANT_FREQUENCY:
            is_dominant[:, quantity] = is_still[:, quantity] & (values[:, -1] == median)
    return is_dominant


def _find_stuck_chains(series: Series, is_still: Array) -> Array:
    """Return which chains are constant in their second half, other than at a dominant integer.

    Pooled statistics miss a few such chains among many.

    Args:
        series: All draws.
        is_still: Which chains are constant in the second half of the thinned draws, shape
            `(chain, quantity)`. For an integer that may be chance, so `series` decides.
    """
    is_stuck = is_still.copy()
    indices = np.flatnonzero(is_still.any(0) & series.integer)
    integers = series.columns(indices)
    is_stuck[:, indices] = integers.later_half().still() & ~is_at_dominant_integer(integers)
    return is_stuck


def _generate_blocks(
    thinned: Series, screening_sample: Series, selected: Array, first_size: int
) -> Iterator[Array]:
    """Yield quantity indices in growing blocks, likely failures first: one failure ends a check.

    Args:
        thinned: The series to be tested.
        screening_sample: The draws from which the order is estimated.
        selected: Which quantities to test, shape `(quantity,)`.
        first_size: The number of quantities in the first block.
    """
    if thinned.values.size <= _MIN_VALUES_TO_SCREEN or selected.sum() <= first_size:
        yield np.flatnonzero(selected)
        return
    order = screening_sample.worst_first()
    order, start = order[selected[order]], 0
    while start < len(order):
        stop = 2 * start + first_size
        yield order[start:stop]
        start = stop


def _describe_degenerate_quantities(series: Series, indices: Array, is_stuck: Array) -> str:
    """Describe the first few `indices`, given `is_stuck` of shape `(chain, quantity)`."""
    shown = indices[:_N_WORST]
    subset = series.columns(shown)
    described = [
        f"{name} {flaw or f'is stuck in chain {chain}'}"
        for name, flaw, chain in zip(
            subset.names, flaws(subset.values), is_stuck[:, shown].argmax(0), strict=True
        )
    ]
    if len(indices) > _N_WORST:
        described.append(f"and {len(indices) - _N_WORST} more")
    return ", ".join(described)
