from functools import partial

import numpy as np
import pytest
from scipy import stats

import demetropolis as dm
from demetropolis.core.donors import DonorSet
from demetropolis.moves.differential_evolution import Rescale
from demetropolis.moves.independence import LocalDifference

pytestmark = pytest.mark.filterwarnings("ignore::demetropolis.ConvergenceWarning")

MOVES = [
    dm.DifferentialEvolution(),
    dm.DifferentialEvolution(stats.uniform(0.2, 0.8), noise=stats.expon(scale=0.2)),
    dm.Snooker(),
    dm.Subspace(),
    dm.Subspace(crossover=stats.beta(2, 2), pairs=stats.randint(1, 4), noise=0.1, stretch=0.5),
    dm.RandomWalk(),
    dm.RandomWalk(stats.loguniform(0.1, 1)),
    dm.AdaptiveMetropolis(),
    Rescale(),
    LocalDifference(),
    dm.Scheme([dm.Snooker(), dm.Scheme([dm.Subspace(), dm.AdaptiveMetropolis()], in_turn=True)]),
]


@pytest.mark.parametrize("move", MOVES, ids=lambda move: move.label)
@pytest.mark.slow
def test_every_move_leaves_known_targets_unchanged_with_both_kinds_of_donors(move):
    dm.testing.check_sampler(move)


def draw_steps(move, d, n=2000, unit=1.0):
    """A move's steps from the origin, with standard normal donors."""
    rng = np.random.default_rng(0)
    donors = dm.Donors(DonorSet(unit * rng.standard_normal((20_000, d))), np.arange(n), None, rng)
    return move.propose(np.zeros((n, d)), donors, rng)[0]


@pytest.mark.parametrize("d", [1, 4, 30])
@pytest.mark.parametrize("move", [dm.DifferentialEvolution(jump=0), dm.Subspace(jump=0)])
def test_default_steps_have_the_optimal_length_in_any_dimension(move, d):
    lengths = (draw_steps(move, d) ** 2).sum(1)
    assert lengths.mean() == pytest.approx(2.38**2, abs=4.5 * stats.sem(lengths))


@pytest.mark.parametrize("move", [dm.DifferentialEvolution(jump=1), dm.Subspace(jump=1)])
def test_jump_is_one_unscaled_difference_in_all_parameters(move):
    squares = draw_steps(move, 20) ** 2
    assert squares.all()
    assert squares.mean() == pytest.approx(2, abs=4.5 * stats.sem(squares, None))


@pytest.mark.parametrize("move", [dm.DifferentialEvolution(noise=0.5), dm.Snooker(), dm.Subspace()])
def test_steps_scale_with_the_units(move):
    unit = np.array([1e-9, 1, 1e9])
    np.testing.assert_allclose(
        draw_steps(move, 3, unit=unit) / unit, draw_steps(move, 3), atol=1e-9
    )


@pytest.mark.parametrize(("crossover", "expected"), [(1e-9, 1), (0.5, 10), (1, 20)])
def test_crossover_is_the_fraction_updated_with_at_least_one_parameter(crossover, expected):
    moved = np.count_nonzero(draw_steps(dm.Subspace(crossover=crossover, jump=0), 20), axis=1)
    assert moved.mean() == pytest.approx(expected, abs=4.5 * np.sqrt(5 / 2000))


def test_crossover_learns_to_move_correlated_parameters_together():
    precision = np.linalg.inv(0.99 + 0.01 * np.eye(4))
    model = dm.Model(lambda x: -0.5 * np.vecdot(x @ precision, x), 4, vectorized=True)
    adapted = dm.sample(model, dm.dream(search=None), 1, warmup=500, rng=0).sampler.probabilities
    assert adapted[2] > 0.5 > adapted[1] > adapted[0] > 0


@pytest.mark.parametrize(
    ("cls", "settings"),
    [
        (dm.DifferentialEvolution, {"gamma": 0}),
        (dm.DifferentialEvolution, {"gamma": stats.norm()}),
        (dm.DifferentialEvolution, {"gamma": stats.gamma}),
        (dm.DifferentialEvolution, {"gamma": "large"}),
        (dm.DifferentialEvolution, {"gamma": True}),
        (dm.DifferentialEvolution, {"noise": -1}),
        (dm.DifferentialEvolution, {"noise": np.nan}),
        (dm.DifferentialEvolution, {"jump": 2}),
        (dm.Snooker, {"gamma": stats.multivariate_normal([1, 1])}),
        (dm.Snooker, {"gamma": stats.uniform([1, 2], 1)}),
        (dm.Subspace, {"crossover": 1.5}),
        (dm.Subspace, {"crossover": stats.expon()}),
        (dm.Subspace, {"pairs": 1.5}),
        (dm.Subspace, {"pairs": stats.poisson(2)}),
        (dm.Subspace, {"probabilities": [0.5, 0.5]}),
        (dm.RandomWalk, {"scale": [1, 2]}),
        (dm.RandomWalk, {"covariance": [[1, 2], [2, 1]]}),
        (dm.RandomWalk, {"covariance": "wide"}),
        (dm.AdaptiveMetropolis, {"covariance": [[1, 0.5], [0, 1]]}),
    ],
)
def test_settings_are_checked_on_construction(cls, settings):
    with pytest.raises((TypeError, ValueError), match=f"{next(iter(settings))} must be"):
        cls(**settings)


@pytest.mark.parametrize("scale", [stats.uniform(1, 2), stats.Uniform(a=1, b=3)])
def test_setting_is_drawn_from_its_distribution_for_each_chain(scale):
    squares = draw_steps(dm.RandomWalk(scale), 3)[:, 0] ** 2
    assert squares.mean() == pytest.approx(13 / 3, abs=4.5 * stats.sem(squares))


def test_one_variance_serves_all_parameters():
    squares = draw_steps(dm.RandomWalk(covariance=4), 3) ** 2
    assert squares.mean() == pytest.approx(4, abs=4.5 * stats.sem(squares, None))


@pytest.mark.parametrize("cls", [dm.RandomWalk, dm.AdaptiveMetropolis])
def test_covariance_of_another_size_is_refused(cls, gaussian):
    with pytest.raises(ValueError, match="covariance is for 2 parameters, and the move has 3"):
        dm.sample(gaussian(3), cls(covariance=np.eye(2)), 10)


@pytest.mark.parametrize("initial_covariance", [None, 1.0])
def test_adaptive_metropolis_estimates_the_covariance(initial_covariance):
    expected = np.array([[1, 9], [9, 100]])
    precision = np.linalg.inv(expected)
    model = dm.Model(lambda x: -0.5 * np.vecdot(x @ precision, x), 2, vectorized=True)
    move = dm.AdaptiveMetropolis(covariance=initial_covariance)
    fixed = dm.sample(model, move, 1, warmup=1500, n_chains=16, rng=0).sampler
    assert type(fixed) is dm.RandomWalk
    np.testing.assert_allclose(
        fixed.covariance.matrix / fixed.covariance.matrix[0, 0], expected, 0.1
    )


@pytest.mark.parametrize("keep_adapting", [False, True])
def test_walk_is_exact_if_warmup_ends_during_the_step_search(keep_adapting, gaussian, assert_mean):
    ensemble = dm.Ensemble(dm.AdaptiveMetropolis(), keep_adapting=keep_adapting)
    result = dm.sample(gaussian(2), ensemble, 500, warmup=4, n_chains=32, rng=0)
    assert isinstance(result.sampler, dm.RandomWalk)
    assert_mean(result.draws**2, 1)


# Without the mode search, which would find the scales for the moves.
SAMPLERS = {
    **{
        preset.__name__: partial(preset, search=None)
        for preset in (dm.demc, dm.demc_zs, dm.dream, dm.dream_zs)
    },
    "RandomWalk": dm.RandomWalk,
    "AdaptiveMetropolis": dm.AdaptiveMetropolis,
}


@pytest.mark.parametrize("build_sampler", SAMPLERS.values(), ids=SAMPLERS)
@pytest.mark.slow
def test_any_scale_and_offset_samples_as_well_as_the_unit_one(build_sampler, gaussian, assert_mean):
    mean, sd = np.array([0, 0, 2.45e6, 0]), np.array([1e-9, 1e9, 1e-3, 1])
    until = dm.Converged(1.02, 500) | dm.MaxEvaluations(100_000)
    unit, hard = (
        dm.sample(model, build_sampler(), until, rng=0)
        for model in (gaussian(4), gaussian(4, mean, sd))
    )
    assert hard.converged
    assert hard.n_evaluations < 3 * unit.n_evaluations
    assert_mean((hard.draws - mean) / sd, 0)
    assert_mean(((hard.draws - mean) / sd) ** 2, 1)


@pytest.mark.parametrize(
    ("name", "n_chains"), [("demc", None), ("demc_zs", 1), ("AdaptiveMetropolis", None)]
)
@pytest.mark.slow
def test_far_narrow_ridge_is_found(name, n_chains, assert_mean):
    mean, sd = np.array([2.45e6, 0, 2.45e6]), np.array([1e-3, 1, 1e-3])
    whiten = np.linalg.inv(np.linalg.cholesky(0.7 + 0.3 * np.eye(3))).T / sd[:, None]
    model = dm.Model(lambda x: -0.5 * (((x - mean) @ whiten) ** 2).sum(1), 3, vectorized=True)
    until = dm.Converged(1.02, 400) | dm.MaxEvaluations(60_000)
    result = dm.sample(model, SAMPLERS[name](), until, n_chains=n_chains, rng=0)
    assert result.converged
    assert_mean(((result.draws - mean) @ whiten) ** 2, 1)


def test_step_search_ends_on_a_parameter_that_the_density_ignores():
    model = dm.Model(lambda x: -0.5 * x[:, 0] ** 2, 2, vectorized=True)
    result = dm.sample(model, dm.AdaptiveMetropolis(), 10, warmup=400, rng=0)
    assert type(result.sampler) is dm.RandomWalk
    assert np.isfinite(result.draws).all()


@pytest.mark.parametrize("build_sampler", SAMPLERS.values(), ids=SAMPLERS)
def test_proposal_costs_one_evaluation_in_the_initial_transient_too(build_sampler):
    calls = []
    model = dm.Model(lambda x: calls.append(x) or -1e6 * (x @ x), 2)
    result = dm.sample(model, build_sampler(), 20, warmup=30, n_chains=12, rng=0)
    # A snooker whose chain sits on its anchor proposes nothing.
    assert 12 * 50 < result.n_evaluations == len(calls) <= 12 * (1 + 30 + 20)
