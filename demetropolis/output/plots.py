"""Plots of the draws. Each takes values `(chain, draw, k)` and k labels, and gives a figure."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from demetropolis.core.arrays import Array
from demetropolis.output.optional import import_optional
from demetropolis.output.panels import (
    add_legend,
    create_legend_entry,
    create_panel_grid,
    get_chain_colour,
    label_draws,
)

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# These values are empirical, chosen for legibility.
_MAX_PANELS = 36
_MAX_TRACE_POINTS = 2000  # of one chain's trace; a panel has fewer pixels
_MAX_OUTLINES = 8  # chains, beyond which each has too few draws for a histogram
_MAX_INTEGER_BINS = 60  # of integers, beyond which they are binned like reals
_MAX_MARKED_DRAWS = 19  # a trace this short gets a marker per draw
_MARGINAL_BINS, _CORNER_BINS, _SMALL_CORNER_BINS = 40, 30, 16
_MAX_LARGE_CORNER_SIZE = 12  # quantities, beyond which panels get fewer bins
_MIN_REPORTED_FRACTION = 0.001  # of draws outside a histogram
_INTERVAL_QUANTILES = (0.05, 0.5, 0.95)
_BULK_QUANTILES = (0.01, 0.99)
_MAX_EXACT_BIN_EDGE = 2**50  # floats hold half-integers exactly up to here
_CONSTANT_TOLERANCE = 1e-13  # a relative range this small is rounding error
_TICK_MARGIN = 0.05  # fraction of each end of an axis that has no ticks

# The corner plot's layout, in inches.
_CORNER_WIDTH, _MIN_CELL_WIDTH, _MAX_CELL_WIDTH = 11, 0.6, 2.4
_PADDING, _CHARACTER_WIDTH = 0.4, 0.085
_PANEL_FRACTION = 0.94  # of a cell


def plot_first_panels(
    plot: Callable[..., "Figure"], values: Array, labels: Sequence[str], **options: Any
) -> "Figure":
    """`plot` of as many quantities as stay legible, with a title that says so."""
    figure = plot(values[..., :_MAX_PANELS], labels[:_MAX_PANELS], **options)
    if len(labels) > _MAX_PANELS:
        figure.suptitle(f"The first {_MAX_PANELS} of {len(labels):,}: choose others with names=")
    return figure


def plot_trace(values: Array, labels: Sequence[str]) -> "Figure":
    """Each quantity against the draw index, with a line for each chain."""
    x, labels = label_draws(values, labels)
    n_chains, n_draws, _ = x.shape
    shown = np.arange(0, n_draws, -(-n_draws // _MAX_TRACE_POINTS))
    figure, panels = create_panel_grid(labels, "draw")
    for k, panel in enumerate(panels):
        for chain, line in enumerate(x[:, shown, k]):
            marker = "." if n_draws <= _MAX_MARKED_DRAWS else ""
            panel.plot(shown, line, marker=marker, color=get_chain_colour(chain), lw=0.5, alpha=0.6)
        panel.locator_params(axis="y", nbins=5, integer=_is_integer_valued(x[..., k]))
    add_legend(figure, n_chains=n_chains)
    return figure


def plot_marginals(values: Array, labels: Sequence[str]) -> "Figure":
    """A histogram of each quantity with its median and 90% interval, and each chain's outline."""
    x, labels = label_draws(values, labels)
    outlined = x if 1 < len(x) <= _MAX_OUTLINES else x[:0]
    figure, panels = create_panel_grid(labels)
    for k, panel in enumerate(panels):
        edges = _choose_bin_edges(x[..., k], _MARGINAL_BINS)
        fractions = _compute_bin_fractions(x[..., k], edges)
        panel.stairs(fractions, edges, fill=True, color="0.8")
        if (hidden := 1 - fractions.sum()) >= _MIN_REPORTED_FRACTION:
            note = f"{hidden:.1%} not shown"
            panel.text(1, 1, note, transform=panel.transAxes, ha="right", va="top", size="x-small")
        for chain, chain_values in enumerate(outlined[..., k]):
            panel.stairs(
                _compute_bin_fractions(chain_values, edges),
                edges,
                color=get_chain_colour(chain),
                lw=0.7,
                alpha=0.8,
            )
        if (finite := _select_finite(x[..., k])).size:
            low, median, high = np.quantile(finite, _INTERVAL_QUANTILES)
            panel.plot([low, high], [0, 0], color="black", lw=3, clip_on=False, zorder=3)
            panel.plot(median, 0, "o", color="black", mfc="white", clip_on=False, zorder=4)
        panel.set_yticks([])
        panel.spines["left"].set_visible(False)
        panel.locator_params(axis="x", integer=_is_integer_valued(x[..., k]), min_n_ticks=1)
    interval = create_legend_entry("median, 90%", color="black", lw=3, marker="o", mfc="white")
    add_legend(figure, [interval], len(outlined))
    return figure


def plot_corner(values: Array, labels: Sequence[str]) -> "Figure":
    """The histogram of each pair of quantities, with that of each alone on the diagonal."""
    x, labels = label_draws(values, labels)
    n = len(labels)
    if n == 1:
        return plot_marginals(x, labels)
    columns = x.reshape(-1, n).T
    n_bins = _CORNER_BINS if n <= _MAX_LARGE_CORNER_SIZE else _SMALL_CORNER_BINS
    edges = [_choose_bin_edges(column, n_bins) for column in columns]
    # Laid out by hand, in inches: a layout engine takes minutes over hundreds of panels.
    cell = float(np.clip(_CORNER_WIDTH / n, _MIN_CELL_WIDTH, _MAX_CELL_WIDTH))
    ticks = [_choose_ticks(columns[k], edges[k], 5 if cell > 1 else 3) for k in range(n)]
    longest_tick = max((len(text) for texts in ticks for text in texts.values()), default=0)
    margin = _PADDING + _CHARACTER_WIDTH * (max(map(len, labels)) + longest_tick)
    side = n * cell + margin + _PADDING
    width = _PANEL_FRACTION * cell
    figure: Figure = import_optional("matplotlib.pyplot", "plot").figure(
        figsize=(side, side), layout="none"
    )
    for i, j in np.transpose(np.tril_indices(n)).tolist():
        box = np.array([margin + j * cell, margin + (n - 1 - i) * cell, width, width])
        panel = figure.add_axes(tuple(box / side), xlim=edges[j][[0, -1]])
        if i == j:
            panel.stairs(
                _compute_bin_fractions(columns[i], edges[i]), edges[i], fill=True, color="C0"
            )
            panel.spines[["top", "right", "left"]].set_visible(False)
            panel.set_title(labels[i], fontsize="medium", loc="left", pad=3)
        else:
            counts = np.histogram2d(columns[i], columns[j], (edges[i], edges[j]))[0]
            # The root keeps tails and light modes visible.
            shade = np.ma.masked_equal(np.sqrt(counts), 0)
            panel.pcolormesh(edges[j], edges[i], shade, cmap="Blues", vmin=0, rasterized=True)
            panel.spines[:].set_color("0.75")
        panel.xaxis.set_visible(i == n - 1)
        panel.yaxis.set_visible(j == 0 < i)
        if i == n - 1:
            panel.set_xticks(list(ticks[j]), ticks[j].values(), fontsize="small", rotation=90)
            panel.set_xlabel(labels[j], rotation=0 if cell > 0.1 * len(labels[j]) else 90)
        if j == 0 < i:
            panel.set_yticks(list(ticks[i]), ticks[i].values(), fontsize="small")
            panel.set_ylabel(labels[i], rotation=0, ha="right", va="center")
    figure.align_labels()
    return figure


def _choose_ticks(values: Array, edges: Array, max_ticks: int) -> dict[float, str]:
    """Ticks with their text, in full and clear of the neighbouring panel's."""
    gap = _TICK_MARGIN * (edges[-1] - edges[0])
    low, high = edges[0] + gap, edges[-1] - gap
    ticker = import_optional("matplotlib.ticker", "plot")
    locator = ticker.MaxNLocator(
        max_ticks, steps=[1, 2, 5, 10], integer=_is_integer_valued(values), min_n_ticks=2
    )
    ticks = [round(tick, 3 - int(np.log10(gap))) + 0.0 for tick in locator.tick_values(low, high)]
    return {tick: f"{tick:.14g}" for tick in ticks if low <= tick <= high}


def _select_finite(values: Array) -> Array:
    finite: Array = values[np.isfinite(values)]
    return finite


def _is_integer_valued(values: Array) -> bool:
    finite = _select_finite(values)
    return bool((finite == np.rint(finite)).all())


def _choose_bin_edges(values: Array, n_bins: int) -> Array:
    """Bins for the bulk of the values. Integers get equally many values per bin."""
    finite = _select_finite(values)
    if not finite.size:
        return np.array([0.0, 1.0])
    minimum, low, high, maximum = np.quantile(finite, [0, *_BULK_QUANTILES, 1], method="nearest")
    if low < high:  # a heavy tail would squeeze all else into one bin
        minimum, maximum = (
            max(minimum, low - (high - low) / 2),
            min(maximum, high + (high - low) / 2),
        )
    if _is_integer_valued(finite) and max(-minimum, maximum) < _MAX_EXACT_BIN_EDGE:
        minimum, count = np.floor(minimum), np.ceil(maximum) - np.floor(minimum) + 1
        width = 1 if count <= _MAX_INTEGER_BINS else np.ceil(count / n_bins)
        return np.asarray(minimum - 0.5 + width * np.arange(np.ceil(count / width) + 1))
    if maximum - minimum <= _CONSTANT_TOLERANCE * abs(maximum):  # constant, to within rounding
        return np.asarray(maximum + (abs(maximum) or 1) * np.linspace(-0.1, 0.1, 10))
    return np.linspace(minimum, maximum, n_bins + 1)


def _compute_bin_fractions(values: Array, edges: Array) -> Array:
    return np.asarray(np.histogram(_select_finite(values), edges)[0] / values.size)
