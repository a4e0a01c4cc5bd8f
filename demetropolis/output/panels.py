"""What plots share: a grid of panels, their names, and the colours of chains."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from demetropolis.core.arrays import Array
from demetropolis.diagnostics.layout import reshape_by_quantity
from demetropolis.output.optional import import_optional

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# The length of matplotlib's colour cycle: a legend of more chains would be ambiguous.
_N_COLOURS = 10
# Width and height in inches; empirical.
_PANEL_SIZE, _MARGINS, _MIN_FIGURE_SIZE = (3.2, 2.1), (1.5, 0.6), (6.5, 4.0)


def label_draws(draws: ArrayLike, names: Sequence[str] | None) -> tuple[Array, list[str]]:
    """Reshape `draws` to `(chain, draw, k)`, and return k labels: `names`, or defaults."""
    x = reshape_by_quantity(draws)
    if x.size == 0:
        raise ValueError("there are no draws to plot")
    if names is None:
        names = [f"x[{index}]" for index in range(len(x))]
    labels = [names] if isinstance(names, str) else list(names)
    if len(labels) != len(x):
        raise ValueError(f"got {len(labels)} names for {len(x)} quantities")
    return x.transpose(1, 2, 0), labels


def create_panel_grid(
    titles: Sequence[str], xlabel: str = "", ylabel: str = ""
) -> tuple["Figure", list["Axes"]]:
    """A pyplot figure with one panel for each title, in a grid that grows to hold them."""
    pyplot = import_optional("matplotlib.pyplot", "plot")
    columns = len(titles) if len(titles) <= 3 else math.ceil(math.sqrt(len(titles)))
    rows = math.ceil(len(titles) / columns)
    size = np.maximum(_MIN_FIGURE_SIZE, np.multiply(_PANEL_SIZE, (columns, rows)) + _MARGINS)
    figure = pyplot.figure(figsize=size, layout="constrained")
    panels = [figure.add_subplot(rows, columns, index + 1) for index in range(len(titles))]
    for panel, title in zip(panels, titles, strict=True):
        panel.set_title(title, fontsize="medium")
        panel.tick_params(labelsize="small")
        panel.locator_params(axis="x", nbins=4)
        panel.spines[["top", "right"]].set_visible(False)
    figure.supxlabel(xlabel, fontsize="medium")
    figure.supylabel(ylabel, fontsize="medium")
    return figure, panels


def get_chain_colour(chain: int) -> str:
    """The colour of a chain, the same in every plot."""
    return f"C{chain % _N_COLOURS}"


def create_legend_entry(label: str, **style: Any) -> "Artist":
    """A line or marker for `add_legend`."""
    entry: Artist = import_optional("matplotlib.lines", "plot").Line2D([], [], label=label, **style)
    return entry


def add_legend(figure: "Figure", entries: Sequence["Artist"] = (), n_chains: int = 1) -> None:
    """Put one legend beside the grid: the entries, and the chains if colour tells them apart."""
    chains = range(n_chains if 1 < n_chains <= _N_COLOURS else 0)
    handles = [
        *entries,
        *(create_legend_entry(f"chain {c}", color=get_chain_colour(c)) for c in chains),
    ]
    if handles:
        figure.legend(handles=handles, loc="outside right upper", frameon=False, fontsize="small")
