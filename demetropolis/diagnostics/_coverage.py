"""Coverage: how much of a chain's first half lies within the range of its second."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from demetropolis.core.arrays import Array
from demetropolis.diagnostics.layout import Values, apply_per_chain, reshape_by_quantity


class CoverageMarks(NamedTuple):
    """Two lengths of a chain, between which its burn-in ends.

    Each is an int, or None if never reached. For several chains, each is an object array of
    those, of shape (chain, ...).
    """

    last_low: Values
    first_high: Values


def coverage(draws: ArrayLike) -> Values:
    """For each chain, the fraction of its first half that lies within the range of its second.

    It is near 0 while a chain drifts and near 1 afterwards: a rough test of burn-in, which
    ignores other chains. The middle draw of an odd number n belongs to the second half, and
    the count is divided by n / 2 unrounded. A constant chain would have a coverage of 1, so
    it gets NaN. The result is a float for (draws,), and otherwise of shape (chain, ...).

    After Canon, El Sayah and Héam (2018), arXiv:1803.08121.
    """
    return apply_per_chain(_compute_coverage, draws)


def coverage_curve(draws: ArrayLike) -> Values:
    """The `coverage` of the first 1, 2, 3, ... draws of each chain, in O(n log n) time.

    The result has the shape of `draws`. A chain whose `coverage` is NaN is NaN throughout.
    In any other, every prefix has a value, however short or constant it is.
    """
    draws = np.asarray(draws)
    return apply_per_chain(
        lambda x: list(map(_compute_curve, x)), draws, length=reshape_by_quantity(draws).shape[2]
    )


def coverage_marks(
    draws: ArrayLike, *, low: float = 0.1, high: float = 0.9, min_draws: int = 100
) -> CoverageMarks:
    """The last length at which `coverage` is at most `low`, and the first with at least `high`.

    Short and stuck chains reach `high` by accident. So that mark needs `min_draws` draws, and
    a first half in which the chain has moved.
    """
    if not 0 <= low < high <= 1:
        raise ValueError(f"the marks need 0 <= low < high <= 1; got low={low} and high={high}")

    def find_marks(series: Array) -> list[float]:
        curve = _compute_curve(series)
        lengths = np.arange(1, len(series) + 1)
        has_moved = lengths // 2 > np.argmax(series != series[0])
        reached = lengths[(curve >= high) & (lengths >= min_draws) & has_moved]
        return [lengths[curve <= low][-1], reached[0] if reached.size else np.nan]

    marks = apply_per_chain(lambda x: list(map(find_marks, x)), draws, length=2)
    counts = np.where(np.isnan(marks), np.array(None), np.nan_to_num(marks).astype(int))
    return CoverageMarks(*(counts if counts.ndim == 1 else counts.swapaxes(0, 1)))


def _compute_coverage(x: Array) -> Array:
    first, second = np.split(x, [x.shape[1] // 2], axis=1)
    inside = (first >= second.min(1, keepdims=True)) & (first <= second.max(1, keepdims=True))
    return np.asarray(inside.sum(1) / (x.shape[1] / 2))


def _compute_curve(series: Array) -> Array:
    ranks = np.unique(series, return_inverse=True)[1]
    lengths = np.arange(1, len(series) + 1)
    limits = np.stack([_compute_second_half_minima(ranks), 1 - _compute_second_half_minima(-ranks)])
    below, n_up_to_maximum = _count_below(ranks[: len(series) // 2], lengths // 2, limits)
    return np.asarray((n_up_to_maximum - below) / (lengths / 2))


def _compute_second_half_minima(values: Array) -> Array:
    """The minimum of values[n // 2 : n] for n = 1, 2, ..., in linear time.

    For n from p + 1 to 2p that window holds index p, so two scans outwards from p serve them all.
    """
    minima = values.copy()
    pivot = 1
    while pivot < len(values):
        rightwards = np.minimum.accumulate(values[pivot : 2 * pivot])
        leftwards = np.minimum.accumulate(values[pivot::-1])
        starts = (pivot + 1 + np.arange(len(rightwards))) // 2
        minima[pivot : 2 * pivot] = np.minimum(rightwards, leftwards[pivot - starts])
        pivot *= 2
    return minima


def _count_below(values: Array, lengths: Array, limits: Array) -> Array:
    """How many of values[:length] are below the limit, for many queries on integers.

    This is a wavelet matrix. From the top bit down, the values are stably sorted by that bit,
    and each query follows the slice of them that has matched its limit so far.
    """
    counts = np.zeros_like(limits)
    start, stop = np.zeros_like(limits), np.broadcast_to(lengths, limits.shape)
    for shift in reversed(range(int(max(values.max(), limits.max())).bit_length())):
        is_zero = (values & (1 << shift)) == 0
        zeros = np.concatenate([[0], np.cumsum(is_zero)])
        zeros_start, zeros_stop = zeros[start], zeros[stop]
        limit_has_one = (limits & (1 << shift)) != 0
        counts += limit_has_one * (zeros_stop - zeros_start)
        start = np.where(limit_has_one, zeros[-1] + start - zeros_start, zeros_start)
        stop = np.where(limit_has_one, zeros[-1] + stop - zeros_stop, zeros_stop)
        values = np.concatenate([values[is_zero], values[~is_zero]])
    return counts
