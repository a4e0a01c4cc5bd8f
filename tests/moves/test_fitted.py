"""The moves that follow a fitted density are exact, however wrong that density is."""

import attrs
import numpy as np
import pytest

import demetropolis as dm
from demetropolis.density.fit import fit_surrogates
from demetropolis.testing import check_sampler

MOVES = [dm.Independence, dm.CrankNicolson]


def build_mismatched_density(d):
    """Return a nonlinear density with a surrogate and a support classifier, unlike any target."""
    rng = np.random.default_rng(d)
    points = rng.gamma(4, 0.7, (2000, d)) - 1.8
    points[:, -1] += 0.15 * points[:, 0] ** 2
    shape = dm.fit_shape(points.reshape(4, -1, d), rng)
    values = shape.log_density(points) + np.sin(points).sum(1) / d**0.5
    shape = fit_surrogates(shape, points, np.where(points[:, 0] > 2.5, -np.inf, values), 0.0, rng)
    assert shape.tries > 1
    assert shape.components[0].support_classifier is not None
    return attrs.evolve(shape, tries=4)


@pytest.mark.parametrize("d", [1, 2, 5])
@pytest.mark.parametrize("move", MOVES)
@pytest.mark.slow
def test_move_is_exact_with_a_mismatched_density(move, d):
    check_sampler(move(build_mismatched_density(d)), [d], generations=20)


@pytest.mark.parametrize("d", [1, 2, 5])
@pytest.mark.parametrize("ceiling", [-1.0, 2.0, 5.0])
@pytest.mark.slow
def test_independence_is_exact_for_any_weight_threshold(ceiling, d):
    shape = attrs.evolve(build_mismatched_density(d), ceiling=ceiling)
    check_sampler(dm.Independence(shape), [d], generations=20)


def test_fallback_recovers_a_chain_above_the_weight_threshold(gaussian):
    rng = np.random.default_rng(1)
    fitted = dm.fit_shape(0.2 * rng.standard_normal((4, 500, 5)), rng)
    light_tailed = dm.Shape(
        fitted.components[:1], np.ones(1), defence=1e-9
    )  # without its wide parts
    initial = np.vstack([np.full((1, 5), 2.0), rng.standard_normal((99, 5))])

    def measure_min_distance(shape):
        move, options = dm.Independence(shape), {"warmup": 0, "n_chains": 1, "rng": 1}
        with pytest.warns(dm.ConvergenceWarning):
            result = dm.sample(gaussian(5), move, 200, initial=initial, **options)
        return np.linalg.norm(result.draws[0], axis=1).min()

    assert measure_min_distance(light_tailed) == np.linalg.norm(initial[0])
    assert measure_min_distance(attrs.evolve(light_tailed, ceiling=0.0)) < 2


@pytest.mark.parametrize("move", MOVES)
def test_move_is_exact_with_its_adapted_density(move):
    check_sampler(move(), generations=10)


def test_surrogate_selection_without_correction_fails_the_check():
    @attrs.frozen
    class Uncorrected(dm.Independence):
        def propose_from(self, shape, x, rng):
            points = super().propose_from(shape, x, rng)[0]
            return points, shape.log_density(x) - shape.log_density(points)

    with pytest.raises(AssertionError, match="standard errors"):
        check_sampler(Uncorrected(build_mismatched_density(2)), [2])


def test_move_fits_its_own_density_in_a_custom_scheme(gaussian, assert_mean):
    scheme = dm.Scheme([dm.Independence(), dm.DifferentialEvolution()])
    result = dm.sample(gaussian(3, mean=5.0, sd=0.01), scheme, 1000, warmup=3000, rng=1)
    assert result.moves[0].acceptance_rate > 0.5
    assert_mean(((result.draws - 5) / 0.01) ** 2, 1)


def test_density_of_another_dimension_is_refused(gaussian):
    with pytest.raises(ValueError, match="shape has 2 dimensions"):
        dm.sample(gaussian(3), dm.Independence(build_mismatched_density(2)), 10, rng=1)
