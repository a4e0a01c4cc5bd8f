"""Failed evaluations as text and as a plot."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from demetropolis.core.arrays import Array
from demetropolis.evaluation.log import Failures, build_cause_key, get_status
from demetropolis.evaluation.log_view import EvaluationLog
from demetropolis.model import Layout
from demetropolis.output.failure_region import FailureRegion
from demetropolis.output.panels import add_legend, create_legend_entry, create_panel_grid

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# These values are empirical, chosen for legibility.
_MAX_PLOTTED_CAUSES, _MAX_LEGEND_CHARACTERS = 4, 36
_MAX_PLOTTED_POINTS = 3000  # per series
_MAX_PAIRED_PARAMETERS = 5  # beyond that, each parameter is plotted once
_AXIS_QUANTILES = (0.01, 0.99)
_CAUSE_STYLES = (("C3", "x"), ("C1", "+"), ("C4", "1"), ("C2", "2"), ("k", "3"))
_STATUS_PHRASES = {"timeout": "timed out", "crashed": "crashed a worker"}


def describe_failures(
    failures: Failures, region: FailureRegion | None, layout: Layout
) -> list[str]:
    """Return one line per cause, the most frequent first, and one for any `region`."""
    lines = []
    for cause, n_failures, point in sorted(failures.groups, key=lambda group: -group.n_failures):
        phrase = _STATUS_PHRASES.get(get_status(cause), f"gave {cause}")
        lines.append(f"{n_failures:,} {phrase}; the first at {layout.describe_point(point)}.")
    if (n_others := failures.count - sum(group.n_failures for group in failures.groups)) > 0:
        lines.append(f"{n_others:,} more are not grouped by cause.")
    if region is not None:
        lines.append(
            f"Failures cut off part of the posterior: {region.description}. "
            "See result.plot_failures()."
        )
    return lines


def plot_failures(
    evaluations: EvaluationLog, draws: Array, columns: Sequence[int], labels: Sequence[str]
) -> "Figure":
    """Plot the failures by cause over the other evaluations and the draws.

    Args:
        evaluations: The run's log.
        draws: The sample, shape `(n, d)`.
        columns: The indices of the parameters to show.
        labels: The labels of all d parameters.
    """
    if not len(evaluations):
        raise ValueError("this result has no logged evaluations to plot")
    is_ok, points = evaluations.status == "ok", evaluations.points
    series = [
        ("succeeded", points[is_ok], {"color": "0.75", "marker": ".", "markersize": 2}),
        ("draws", draws, {"color": "C0", "marker": ".", "markersize": 2}),
    ]
    groups = _group_rows_by_cause(evaluations)
    for (name, rows), (color, marker) in zip(groups, _CAUSE_STYLES, strict=False):
        style = {"color": color, "marker": marker, "markersize": 4, "markeredgewidth": 0.7}
        series.append((f"{name} ({len(rows):,})", points[rows], style))
    pairs = _choose_pairs(columns)
    figure, panels = create_panel_grid([""] * len(pairs))
    for panel, (horizontal, vertical) in zip(panels, pairs, strict=True):
        for index, (_, values, style) in enumerate(series):
            shown = values[:: len(values) // _MAX_PLOTTED_POINTS + 1]
            y_values = np.full(len(shown), index) if vertical is None else shown[:, vertical]
            panel.plot(shown[:, horizontal], y_values, linestyle="", rasterized=True, **style)  # type: ignore[arg-type]
        panel.set(xlabel=labels[horizontal], xlim=_choose_limits(points[:, horizontal], is_ok))
        if vertical is None:
            panel.set_yticks([])
        else:
            panel.set(ylabel=labels[vertical], ylim=_choose_limits(points[:, vertical], is_ok))
    entries = [
        create_legend_entry(name.replace("$", r"\$"), linestyle="", **style | {"markersize": 7})
        for name, _, style in series
    ]
    add_legend(figure, entries)
    return figure


def _group_rows_by_cause(evaluations: EvaluationLog) -> list[tuple[str, list[int]]]:
    """Return a name and the rows for each of the most frequent causes, and for all others."""
    by_key: dict[str, list[int]] = {}
    for row in np.flatnonzero(evaluations.status != "ok").tolist():
        by_key.setdefault(build_cause_key(evaluations.cause[row]), []).append(row)
    groups = sorted(by_key.values(), key=len, reverse=True)
    named = [
        (evaluations.cause[rows[0]].splitlines()[0][:_MAX_LEGEND_CHARACTERS], rows)
        for rows in groups[:_MAX_PLOTTED_CAUSES]
    ]
    others = [row for rows in groups[_MAX_PLOTTED_CAUSES:] for row in rows]
    return [*named, ("other causes", others)] if others else named


def _choose_pairs(columns: Sequence[int]) -> list[tuple[int, int | None]]:
    if len(columns) == 1:
        return [(columns[0], None)]
    if len(columns) <= _MAX_PAIRED_PARAMETERS:
        return [(a, b) for index, a in enumerate(columns) for b in columns[index + 1 :]]
    return list(zip(columns[::2], [*columns[1::2], columns[0]], strict=False))


def _choose_limits(values: Array, is_ok: Array) -> tuple[float, float] | None:
    """Return a range for most successes and the nearer failures: a search probes very far out."""
    low, high = np.quantile(values[is_ok] if is_ok.any() else values, _AXIS_QUANTILES)
    if not is_ok.all():
        low, high = min(low, median := np.median(values[~is_ok])), max(high, median)
    margin = (high - low) / 4
    return (low - margin, high + margin) if 0 < margin < np.inf else None
