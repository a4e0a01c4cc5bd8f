import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import demetropolis as dm
from demetropolis.output import plots

pyplot = pytest.importorskip("matplotlib.pyplot")

pytestmark = pytest.mark.filterwarnings("ignore::demetropolis.ConvergenceWarning")
every_plot = pytest.mark.parametrize(
    "method",
    [f"plot_{x}" for x in ("trace", "marginals", "corner", "coverage", "geweke", "convergence")],
)


def log_likelihood(mu, k):
    return 0.0, {"curve": mu * np.ones(2000), "tenth": 0.1, "gap": np.nan, "positive": mu > 0}


MODEL = dm.Model(log_likelihood, parameters={"mu": stats.norm(), "k": dm.Integer(1, 4)})


@pytest.fixture(autouse=True)
def _use_headless_backend():
    pyplot.switch_backend("agg")
    yield
    pyplot.close("all")


@pytest.fixture(scope="module")
def result():
    return dm.sample(MODEL, dm.demc_zs(search=None), 200, warmup=100, rng=1)


def get_texts(figure):
    figure.canvas.draw()
    return {text.get_text() for text in figure.findobj(pyplot.Text)}


def test_trace_shows_each_chain(result):
    figure = result.plot_trace()
    assert [panel.get_title() for panel in figure.axes] == ["mu", "k"]
    assert_array_equal([line.get_ydata() for line in figure.axes[0].lines], result["mu"])


def test_integer_has_one_bar_per_value(result):
    fractions, edges, _ = result.plot_marginals("k").axes[0].patches[0].get_data()
    assert_array_equal(edges, [0.5, 1.5, 2.5, 3.5, 4.5])
    assert_allclose(fractions, [np.mean(result["k"] == k) for k in range(1, 5)])


def test_heavy_tail_is_truncated_with_note():
    draws = stats.cauchy.ppf(np.linspace(0, 1, 10_002)[1:-1]).reshape(1, -1, 1)
    figure = plots.plot_marginals(draws, ["t"])
    edges = figure.axes[0].patches[0].get_data().edges
    assert edges[-1] < 100
    assert f"{np.mean(np.abs(draws) > edges[-1]):.1%} not shown" in get_texts(figure)


def test_corner_puts_the_row_on_y(result):
    panel = result.plot_corner().axes[1]
    assert (panel.get_xlabel(), panel.get_ylabel()) == ("mu", "k")
    counts = panel.collections[0].get_array().filled(0) ** 2
    assert_allclose(counts.sum(axis=1), [np.sum(result["k"] == k) for k in range(1, 5)])


def test_corner_labels_are_exact_and_on_the_page():
    draws = 2.45e6 + 1e-3 * np.random.default_rng(0).standard_normal((2, 500, 3))
    figure = plots.plot_corner(draws, ["a", "a rather long name", "b"])
    assert len(figure.axes[3].get_xticks()) >= 2
    for tick in figure.axes[3].get_xticklabels():
        assert float(tick.get_text()) == tick.get_position()[0]
    box = figure.get_tightbbox()
    assert min(box.x0, box.y0) >= 0
    assert max(box.x1, box.y1) <= figure.get_figwidth()


@every_plot
@pytest.mark.parametrize("n_draws", [1, 40])
def test_single_chain_and_degenerate_quantities_are_plotted(method, n_draws):
    result = dm.sample(MODEL, dm.RandomWalk(), n_draws, warmup=10, n_chains=1, rng=1)
    names = ["tenth", "gap", "positive"]
    shown = {text.partition(" ")[0] for text in get_texts(getattr(result, method)(names))}
    assert shown >= set(names)


@every_plot
def test_empty_result_is_refused(result, method):
    with pytest.raises(ValueError, match="no draws"):
        getattr(result.drop(200), method)()
    assert not pyplot.get_fignums()


def test_large_derived_quantity_is_truncated(result):
    figure = result.plot_trace("curve")
    assert len(figure.axes) == 36
    assert "first 36 of 2,000" in figure.get_suptitle()


@every_plot
def test_missing_matplotlib_gives_the_install_command(result, method, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[plot\]"'):
        getattr(result, method)()
