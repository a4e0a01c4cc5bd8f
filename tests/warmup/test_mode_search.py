"""The search for modes."""

import numpy as np
import pytest

import demetropolis as dm

pytestmark = pytest.mark.filterwarnings("ignore::demetropolis.ConvergenceWarning")


def search_modes(log_density, d, initial=None):
    ensemble = dm.Ensemble(dm.auto().sampler, stages=[dm.Scout()])
    result = dm.sample(dm.Model(log_density, d), ensemble, 0, warmup=1, initial=initial, rng=1)
    return result, result.state.populations[0].tuning.search


def build_uniform_starts(d):
    return lambda rng, n: rng.uniform(-10, 10, (n, d))


def test_gaussian_is_found_exactly_whatever_its_units():
    sd, mean = np.array([1e-9, 1e9, 1e-3, 1]), np.array([0, 0, 2.45e6, 1])
    result, search = search_modes(lambda x: -0.5 * np.sum(((x - mean) / sd) ** 2), 4)
    (basin,) = search.basins
    np.testing.assert_allclose((basin.whitening.centre - mean) / sd, 0, atol=0.05)
    np.testing.assert_allclose(
        np.linalg.norm(basin.whitening.covariance_factor, axis=1), sd, rtol=0.05
    )
    assert result.modes[0].n_starts == search.n_starts


def test_modes_are_weighted_by_mass_and_a_second_one_deepens_the_search():
    def compute_two_modes(x):
        return np.logaddexp(-0.5 * np.sum((x + 4) ** 2), -2 * np.sum((x - 4) ** 2) + np.log(24))

    result, search = search_modes(compute_two_modes, 3, build_uniform_starts(3))
    np.testing.assert_allclose([mode.weight for mode in result.modes], [0.75, 0.25], atol=0.01)
    np.testing.assert_allclose(result.modes[0].point, 4, atol=0.05)
    assert search.n_starts >= dm.Scout().multimodal_starts


@pytest.mark.parametrize(
    "rough_density",
    [
        lambda x: -0.5 * np.sum((np.round(2 * x) / 2 - 5) ** 2),
        lambda x: -0.5 * np.sum((x - 5) ** 2) + 0.5 * np.sin(1e9 * x.sum()),
        lambda x: -np.sum(np.abs(x - 5)),
    ],
    ids=["steps", "noise", "kinks"],
)
def test_rough_density_is_optimized_by_cma_es(rough_density):
    _, search = search_modes(rough_density, 4)
    (index,) = search.significant_basin_indices
    assert not search.basins[index].is_smooth
    np.testing.assert_allclose(search.basins[index].whitening.centre, 5, atol=1.5)


def test_ring_is_one_mode():
    result, search = search_modes(
        lambda x: -0.5 * ((np.hypot(*x) - 5) / 0.3) ** 2, 2, build_uniform_starts(2)
    )
    assert len(result.modes) == 1
    assert len(search.basins[0].secondary_optima) > 1


def test_modes_are_listed_in_the_users_units():
    model = dm.Model(lambda x: -0.5 * ((x[0] - 70) / 0.1) ** 2, bounds=[(0, 100)])
    (mode,) = dm.sample(model, rng=1).modes
    assert mode.point[0] == pytest.approx(70, abs=0.01)
    assert mode.log_density == pytest.approx(0, abs=0.01)


def test_given_start_is_searched_around_and_not_the_origin():
    def log_density(x):
        assert abs(x[0]) > 100, "the simulator cannot run here"
        return -0.5 * (x[0] - 1e6) ** 2

    result, _ = search_modes(log_density, 1, [1.01e6])
    assert result.modes[0].point[0] == pytest.approx(1e6, abs=0.1)


def test_search_continues_until_several_starts_reach_the_best_optimum():
    def compute_lattice(x):
        return 30 * np.sum(np.cos(x)) - 0.5 * np.sum(x**2)

    result, search = search_modes(compute_lattice, 2, lambda rng, n: rng.uniform(-20, 20, (n, 2)))
    np.testing.assert_allclose(result.modes[0].point, 0, atol=0.05)
    assert result.modes[0].n_starts >= 5
    assert search.n_starts > 2 * dm.Scout().starts


def test_local_optima_on_one_ridge_are_one_mode():
    def compute_ridge(x):
        return -0.5 * (x[0] ** 2 / 100 + (x[1] - 0.1 * x[0] ** 2) ** 2) + 0.5 * np.cos(x[0])

    result, search = search_modes(compute_ridge, 2, build_uniform_starts(2))
    assert len(result.modes) == 1
    assert search.n_starts < dm.Scout().multimodal_starts / 4


def test_alias_beyond_all_starts_is_found_from_the_spacing_of_two_modes():
    centres = np.outer([0, 1, 2], np.full(10, 6.0))

    def compute_three_modes(x):
        return np.logaddexp.reduce(-0.5 * np.sum((x - centres) ** 2, axis=1))

    result, _ = search_modes(compute_three_modes, 10, lambda rng, n: rng.uniform(0, 6, (n, 10)))
    np.testing.assert_allclose([mode.weight for mode in result.modes], [1 / 3] * 3, atol=0.01)


def test_best_of_hundreds_of_optima_is_found():
    def compute_lattice(x):
        return 30 * np.sum(np.cos(x)) - 0.5 * np.sum(x**2)

    result, _ = search_modes(compute_lattice, 4, lambda rng, n: rng.uniform(-12, 12, (n, 4)))
    np.testing.assert_allclose(result.modes[0].point, 0, atol=0.05)
