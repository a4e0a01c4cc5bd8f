"""Failures are grouped by cause, located in the posterior, and plotted."""

import warnings

import numpy as np
import pytest

import demetropolis as dm
from demetropolis.evaluation.log import Failures
from demetropolis.model import BatchResult


def sample_with_failures(is_failure, dimension=3, rng=1):
    def log_density(x):
        return np.where(is_failure(x), np.nan, -0.5 * (x**2).sum(1))

    model = dm.Model(log_density, dimension, vectorized=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = dm.sample(model, dm.demc_zs(search=None), 800, warmup=300, n_chains=8, rng=rng)
    return result, next(str(w.message) for w in caught if w.category is dm.ModelWarning)


def test_causes_that_differ_in_numbers_or_paths_are_one_group():
    causes = [
        f"OSError: no file /tmp/run_{name}/out at t={t}" for name, t in (("a", 1e-9), ("b", 2))
    ]
    causes += ["NaN", *(f"Error{letter}: x" for letter in "ABCDEFGH"), "timeout"]
    n = len(causes)
    outcome = BatchResult(np.full(n, -np.inf), {}, tuple(enumerate(causes)), n)
    failures = Failures().add_batch(np.zeros((n, 1)), outcome)
    counts = {group.cause: group.n_failures for group in failures.groups}
    assert (failures.count, counts[causes[0]], counts["timeout"], len(counts)) == (n, 2, 1, 9)


def test_program_failures_are_grouped_by_exit_code_and_last_line():
    endings = [(1, "dry cell at  7"), (1, "dry cell at 12"), (1, "no convergence"), (24, "bad")]
    causes = [
        f"ProgramError: model exited with code {code}; stderr ends with:\n{'.' * row}\n{line}"
        for row, (code, line) in enumerate([*endings, (25, "bad")])
    ]
    outcome = BatchResult(np.full(5, -np.inf), {}, tuple(enumerate(causes)), 5)
    failures = Failures().add_batch(np.zeros((5, 1)), outcome)
    assert [group.n_failures for group in failures.groups] == [2, 1, 1, 1]


def test_truncated_posterior_names_the_parameter_and_its_threshold():
    result, message = sample_with_failures(lambda x: x[:, 1] > 1.2)
    region = result.failure_region
    assert (region.label, region.upper) == ("x[1]", np.inf)
    assert region.lower == pytest.approx(1.2, abs=0.05)
    assert "x[1] >= 1.2" in message
    assert region.description in repr(result.summary())


def test_hole_in_the_posterior_is_located():
    result, _ = sample_with_failures(lambda x: np.linalg.norm(x - 0.5, axis=1) < 0.7)
    assert np.linalg.norm(result.failure_region.point - 0.5) < 0.7


def test_clusters_that_no_parameter_separates_are_reported():
    result, _ = sample_with_failures(lambda x: x[:, 0] * x[:, 1] * x[:, 2] > 0)
    assert result.failure_region.label is None
    assert result.failure_region.point.prod() > 0


@pytest.mark.parametrize(
    "is_failure",
    [
        lambda x: x[:, 0] > 3.3,
        lambda x: x[:, 0] * 1e7 % 1 < 0.02,
        lambda x: x[:, 0] * 1e7 % 1 < 0.3,
    ],
    ids=["far tail", "rare and scattered", "frequent and scattered"],
)
def test_harmless_failures_have_no_region(is_failure):
    result, message = sample_with_failures(is_failure)
    assert result.failure_region is None
    assert "gave NaN" in message
    assert "cut off" not in message


@pytest.mark.parametrize(("dimension", "n_panels"), [(1, 1), (3, 3), (7, 4)])
def test_plot_shows_the_failed_points(dimension, n_panels):
    pyplot = pytest.importorskip("matplotlib.pyplot")
    result, _ = sample_with_failures(lambda x: x[:, 0] > 2, dimension)
    figure, log = result.plot_failures(), result.evaluations
    assert len(figure.axes) == n_panels
    failed = log.points[log.status == "failed", 0]
    np.testing.assert_array_equal(figure.axes[0].lines[-1].get_xdata(), failed)
    pyplot.close(figure)
