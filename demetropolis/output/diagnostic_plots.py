"""Plots of convergence diagnostics.

Each takes draws of shape (chain, draw, k), or any other shape that the diagnostics take, with
optional names for the k quantities, and returns a matplotlib figure.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from demetropolis import diagnostics
from demetropolis.core.arrays import Array
from demetropolis.output.panels import (
    add_legend,
    create_legend_entry,
    create_panel_grid,
    get_chain_colour,
    label_draws,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_THRESHOLD_STYLE: dict[str, Any] = {"color": "0.35", "linestyle": "--", "linewidth": 0.8}
_MARKER_STYLE: dict[str, Any] = {
    "linestyle": "",
    "markersize": 7,
    "markeredgecolor": "black",
    "zorder": 3,
}
_LOW_COVERAGE, _HIGH_COVERAGE = 0.1, 0.9  # the defaults of `diagnostics.coverage_marks`
_MAX_LABELLED_LINES = 10  # the length of matplotlib's colour cycle
_Z_95 = 1.96  # the 97.5% quantile of the standard normal
_MAX_LINEAR_RHAT = 1.1  # above this, a linear axis cannot separate 1.01 from 1
_RHAT_LINEAR_WIDTH = 0.01  # of the linear part of the arcsinh axis
_RHAT_TICKS = (1, 1.01, 1.03, 1.1, 1.3, 1.5, 2, 4, 10, 30, 100)


def plot_measures(draws: ArrayLike, names: Sequence[str] | None = None) -> "Figure":
    """Each quantity against the draw index, with one line for each chain."""
    x, labels = label_draws(draws, names)
    figure, panels = create_panel_grid(_annotate_degenerate_draws(x, labels), "draw", "value")
    for k, panel in enumerate(panels):
        _plot_chains(panel, np.arange(x.shape[1]), x[..., k], linewidth=0.6)
    add_legend(figure, n_chains=len(x))
    return figure


def plot_coverage(draws: ArrayLike, names: Sequence[str] | None = None) -> "Figure":
    """Each chain's coverage curve, with the two marks between which its burn-in ends.

    See `diagnostics.coverage_curve` and `diagnostics.coverage_marks`.
    """
    x, labels = label_draws(draws, names)
    curves = diagnostics.coverage_curve(x)
    marks = diagnostics.coverage_marks(x, low=_LOW_COVERAGE, high=_HIGH_COVERAGE)
    figure, panels = create_panel_grid(
        _annotate_degenerate_draws(x, labels), "draws so far", "coverage"
    )
    for k, panel in enumerate(panels):
        _plot_chains(panel, np.arange(1, x.shape[1] + 1), curves[..., k], linewidth=0.9)
        panel.set_ylim(-0.05, 1.05)
        for lengths, threshold, marker in zip(
            marks, (_LOW_COVERAGE, _HIGH_COVERAGE), "v^", strict=True
        ):
            panel.axhline(threshold, **_THRESHOLD_STYLE)
            for chain, n in enumerate(lengths[:, k]):
                if n is not None:
                    colour = get_chain_colour(chain)
                    panel.plot(
                        n, curves[chain, n - 1, k], marker=marker, color=colour, **_MARKER_STYLE
                    )
    entries = [
        create_legend_entry(
            f"last ≤ {_LOW_COVERAGE:.0%}", marker="v", color="white", **_MARKER_STYLE
        ),
        create_legend_entry(
            f"first ≥ {_HIGH_COVERAGE:.0%}", marker="^", color="white", **_MARKER_STYLE
        ),
    ]
    add_legend(figure, entries, len(x))
    return figure


def plot_geweke(
    draws: ArrayLike, names: Sequence[str] | None = None, *, bins: int = 20
) -> "Figure":
    """Geweke's score as the start of each chain is discarded, like coda's `geweke.plot`.

    About 95% of a stationary chain's scores lie in the band. See `diagnostics.geweke_series`.
    """
    x, labels = label_draws(draws, names)
    discarded, z = diagnostics.geweke_series(x, bins)
    figure, panels = create_panel_grid(
        _annotate_degenerate_draws(x, labels), "draws discarded", "Geweke's z"
    )
    for k, panel in enumerate(panels):
        panel.axhspan(-_Z_95, _Z_95, color="0.88")
        _plot_chains(panel, discarded, z[..., k], marker="o", markersize=3, linestyle="")
    add_legend(figure, [create_legend_entry("95% band", color="0.88", linewidth=8)], len(x))
    return figure


def plot_convergence(
    draws: ArrayLike,
    names: Sequence[str] | None = None,
    *,
    points: int = 20,
    max_rhat: float = 1.01,
    min_ess: float = 400,
) -> "Figure":
    """R-hat, bulk ESS and tail ESS at `points` lengths of the run, with a line for each quantity.

    The ten quantities that end with the worst R-hat are coloured and named, and others are grey.
    Dashed lines show `max_rhat` and `min_ess`.
    """
    if points < 1:
        raise ValueError(f"points must be at least 1, not {points}")
    x, labels = label_draws(draws, names)
    labels = _annotate_degenerate_draws(x, labels)
    lengths = np.unique(np.ceil(np.arange(1, points + 1) * x.shape[1] / points).astype(int))
    histories = [
        np.array([diagnostic(x[:, :n]) for n in lengths])
        for diagnostic in (diagnostics.rhat, diagnostics.ess_bulk, diagnostics.ess_tail)
    ]
    worst_first = np.argsort(-np.nan_to_num(histories[0][-1], nan=np.inf), kind="stable")
    colours = {int(k): f"C{i}" for i, k in enumerate(sorted(worst_first[:_MAX_LABELLED_LINES]))}

    figure, panels = create_panel_grid(["R-hat", "bulk ESS", "tail ESS"], "draws per chain")
    for panel, history, threshold in zip(
        panels, histories, (max_rhat, min_ess, min_ess), strict=True
    ):
        for k, line in enumerate(history.T):
            colour, zorder = (colours[k], 2) if k in colours else ("0.8", 1)
            panel.plot(lengths, line, marker=".", markersize=3, color=colour, zorder=zorder)
        panel.axhline(threshold, **_THRESHOLD_STYLE)
        panel.set_xlim(left=0)
    _magnify_near_one(panels[0], histories[0])
    for panel in panels[1:]:
        panel.set_ylim(bottom=0)

    entries = [create_legend_entry(labels[k], color=colour) for k, colour in colours.items()]
    if len(labels) > len(colours):
        entries.append(
            create_legend_entry(f"{len(labels) - len(colours)} with lower R-hat", color="0.8")
        )
    add_legend(figure, [*entries, create_legend_entry("threshold", **_THRESHOLD_STYLE)])
    return figure


def _magnify_near_one(panel: "Axes", rhats: Array) -> None:
    """Keep 1.01 apart from 1 on an axis that must also hold a far larger R-hat."""
    if (rhats > _MAX_LINEAR_RHAT).any():
        panel.set_yscale("function", functions=(_scale_rhat, _unscale_rhat))
        panel.autoscale(axis="y")
        bottom, top = panel.get_ylim()
        ticks = [t for t in _RHAT_TICKS if bottom <= t <= top]
        panel.set_yticks(ticks, [f"{tick:g}" for tick in ticks])


def _scale_rhat(rhat: ArrayLike) -> Array:
    return np.asarray(np.arcsinh((np.asarray(rhat) - 1) / _RHAT_LINEAR_WIDTH))


def _unscale_rhat(y: ArrayLike) -> Array:
    return np.asarray(1 + _RHAT_LINEAR_WIDTH * np.sinh(y))


def _annotate_degenerate_draws(x: Array, names: list[str]) -> list[str]:
    """Names that explain an empty panel or a missing line."""
    pairs = zip(names, diagnostics.flaws(x), strict=True)
    return [f"{name} {flaw}" if flaw else name for name, flaw in pairs]


def _plot_chains(panel: "Axes", positions: Array, chains: Array, **style: Any) -> None:
    alpha = 1.0 if len(chains) == 1 else 0.75
    for chain, values in enumerate(chains):
        panel.plot(positions, values, color=get_chain_colour(chain), alpha=alpha, **style)
    # Without this, a panel whose values are all NaN would have an axis of its own.
    panel.update_datalim([(positions[0], 0), (positions[-1], 0)], updatey=False)
