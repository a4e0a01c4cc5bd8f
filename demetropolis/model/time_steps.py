"""Place the rows of a pandas index on a regular grid, so that absent rows count as gaps."""

import datetime
import re
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from demetropolis.core.arrays import Array

_GRID_TOLERANCE = 2e-3  # in steps: allows for rounded times such as 0.3333, 0.6667
_MONTHS_PER_YEAR = 12
_MAX_LISTED_LABELS = 5
_DATE_PATTERN = re.compile(r"\d{4}-\d\d\b|\d{1,4}[-/.](\d\d?|[A-Za-z]{3})[-/.]\d")


def compute_time_steps(index: Any) -> Array:
    """Return each row's position on the grid whose step is the shortest interval of `index`.

    Rows are consecutive if `index` has no numbers or times. Times may be `datetime` objects or
    ISO 8601 strings.

    Raises:
        ValueError: `index` decreases, has several levels, or does not lie on such a grid.
    """
    if index.nlevels > 1:
        raise ValueError(
            "correlated errors need one time axis, but the index has several levels. Use "
            ".unstack() to give each group a column, or pass .to_numpy() to treat the rows as "
            "consecutive."
        )
    index = _convert_dates(index)
    is_time = hasattr(index, "asi8")
    if len(index) < 2 or not (is_time or index.dtype.kind in "iuf"):
        return np.arange(len(index))
    for times in _iterate_clocks(index) if is_time else [index.to_numpy(float)]:
        if (intervals := np.diff(times)).min() > 0:
            shortest = intervals[intervals < intervals.min() * (1 + _GRID_TOLERANCE)].mean()
            lags = np.round(intervals / shortest)
            if np.abs(intervals / shortest - lags).max() < _GRID_TOLERANCE:
                return np.concatenate([[0], np.cumsum(lags)]).astype(np.int64)
    raise ValueError(
        "correlated errors need an index that increases in multiples of one step, but it is "
        f"{describe_index(index)}. Sort it and reindex to a regular grid, or pass .to_numpy() "
        "to treat the rows as consecutive."
    )


def _convert_dates(index: Any) -> Any:
    """Return `index` as a `DatetimeIndex` if it holds date objects or date strings."""
    pd = sys.modules["pandas"]  # `index` is one of its objects
    if index.dtype.kind != "O" or hasattr(index, "asi8"):
        return index
    labels = pd.Index(index.tolist())  # infers the dtype of categories, and of boxed numbers
    if labels.dtype.kind != "O" or not all(map(_is_date, labels)):
        return labels
    try:
        return pd.to_datetime(labels.map(str), format="ISO8601", utc=True)
    except ValueError:
        raise ValueError(
            f"correlated errors need the time between rows, but the index {describe_index(index)} "
            "holds text whose date format is ambiguous. Convert it with pandas.to_datetime, or "
            "pass .to_numpy() to treat the rows as consecutive."
        ) from None


def _is_date(label: Any) -> bool:
    return isinstance(label, datetime.date) or bool(_DATE_PATTERN.match(str(label)))


def _iterate_clocks(index: Any) -> Iterator[Array]:
    """Yield the times of `index` as integers, on each clock on which they may be regular."""
    if index.dtype.kind == "M" and (index.day.nunique() == 1 or index.is_month_end.all()):
        yield np.asarray(index.year * _MONTHS_PER_YEAR + index.month)
    yield index.asi8
    # Across a change of daylight saving time, hours are regular in UTC, and days locally.
    if getattr(index, "tz", None) is not None:
        yield index.tz_localize(None).asi8


def describe_index(index: Any) -> str:
    """Return the first and last labels of `index`, and its length, for messages."""
    labels = [*index[:3], "...", index[-1]] if len(index) > _MAX_LISTED_LABELS else index
    return f"[{', '.join(map(str, labels))}] ({len(index)} rows)"
