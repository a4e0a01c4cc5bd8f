import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from demetropolis import diagnostics as dg
from demetropolis.output.diagnostic_plots import (
    plot_convergence,
    plot_coverage,
    plot_geweke,
    plot_measures,
)

pyplot = pytest.importorskip("matplotlib.pyplot")

PLOTS = [plot_measures, plot_coverage, plot_geweke, plot_convergence]


@pytest.fixture(autouse=True)
def _use_headless_backend():
    pyplot.switch_backend("agg")
    yield
    pyplot.close("all")


@pytest.fixture
def draws():
    noise = np.random.default_rng(0).standard_normal((2, 600, 3))
    return noise + 20 * np.exp(-np.arange(600) / 10)[:, None]


def get_legend_labels(figure):
    return [text.get_text() for legend in figure.legends for text in legend.get_texts()]


def test_measures_show_each_chain(draws):
    figure = plot_measures(draws, ["a", "b", "c"])
    assert [panel.get_title() for panel in figure.axes] == ["a", "b", "c"]
    assert_array_equal([line.get_ydata() for line in figure.axes[2].lines], draws[..., 2])
    assert get_legend_labels(figure) == ["chain 0", "chain 1"]


def test_coverage_shows_the_curve_and_its_marks(draws):
    chain = draws[0, :, 0]
    (panel,) = plot_coverage(chain).axes
    assert_array_equal(panel.lines[0].get_ydata(), dg.coverage_curve(chain))
    marks = [line.get_xdata()[0] for line in panel.lines if line.get_marker() in ("v", "^")]
    assert tuple(marks) == dg.coverage_marks(chain)


def test_geweke_shows_the_scores_and_the_band(draws):
    panel = plot_geweke(draws, bins=7).axes[1]
    assert_array_equal(panel.lines[1].get_data(), dg.geweke_series(draws[1, :, 1], bins=7))
    (band,) = panel.patches
    assert (band.get_y(), band.get_height()) == pytest.approx((-1.96, 2 * 1.96))


def test_convergence_shows_the_diagnostics_of_prefixes(draws):
    panels = plot_convergence(draws, points=3).axes
    for panel, diagnostic in zip(panels, [dg.rhat, dg.ess_bulk, dg.ess_tail], strict=True):
        expected = [(n, diagnostic(draws[:, :n])[1]) for n in (200, 400, 600)]
        assert_array_equal(panel.lines[1].get_xydata(), expected)


def test_convergence_names_the_worst_of_many():
    draws = np.random.default_rng(0).standard_normal((4, 100, 30))
    draws[0, :, 20:] += 3
    expected = [*(f"x[{k}]" for k in range(20, 30)), "20 with lower R-hat", "threshold"]
    assert get_legend_labels(plot_convergence(draws, points=2)) == expected


@pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")
@pytest.mark.parametrize("plot", PLOTS)
def test_degenerate_quantities_are_plotted_and_annotated(plot, draws):
    draws[..., 0] = 1
    draws[0, 5, 1] = np.inf
    figure = plot(draws)
    figure.canvas.draw()
    labels = {panel.get_title() for panel in figure.axes} | set(get_legend_labels(figure))
    assert {"x[0] is constant", "x[1] has non-finite values", "x[2]"} <= labels


@pytest.mark.parametrize("plot", PLOTS)
def test_bad_input_is_named(plot, draws):
    with pytest.raises(ValueError, match="2 names for 3 quantities"):
        plot(draws, ["a", "b"])
    with pytest.raises(ValueError, match="no draws"):
        plot(draws[:, :0])


def test_without_matplotlib_the_error_says_how_to_install_it(monkeypatch, draws):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "matplotlib.pyplot", None)
        with pytest.raises(ImportError, match=r'pip install "\.\[plot\]".*pip install matplotlib'):
            plot_measures(draws)
