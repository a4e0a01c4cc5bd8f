import numpy as np
import pytest
from scipy import optimize, stats

import demetropolis as dm

pytestmark = pytest.mark.filterwarnings("ignore::demetropolis.ConvergenceWarning")

STARTS = {
    "one point": lambda d: np.zeros(d),
    "identical": lambda d: np.ones((2 * d + 4, d)),
    "a line": lambda d: np.outer(np.linspace(-1, 1, 2 * d + 4), np.ones(d)),
    "one parameter constant": lambda d: np.c_[np.eye(2 * d + 4, d - 1), np.ones(2 * d + 4)],
    "wide": lambda d: lambda rng, n: rng.uniform(-1e4, 1e4, (n, d)),
}


def get_initial_state(model, sampler, **options):
    return dm.sample(model, sampler, 0, warmup=0, rng=0, **options).state


@pytest.mark.parametrize("start", STARTS)
@pytest.mark.parametrize("create_sampler", [dm.demc, dm.dream_zs])
def test_degenerate_starts_reach_every_direction(create_sampler, start, gaussian, assert_mean):
    until = dm.Converged(1.05, 400) | dm.MaxEvaluations(200_000)
    result = dm.sample(
        gaussian(4), create_sampler(search=None), until, initial=STARTS[start](4), rng=0
    )
    assert result.converged
    products = result.draws[..., None] * result.draws[..., None, :]
    assert_mean(products, np.eye(4).ravel())


@pytest.mark.parametrize("start", ["one point", "identical", "a line", "one parameter constant"])
@pytest.mark.parametrize("create_sampler", [dm.demc, dm.demc_zs])
def test_donors_span_thirty_dimensions_of_any_scale(create_sampler, start, gaussian):
    sd = np.resize([1e-9, 1, 1e9], 30)
    cold = get_initial_state(
        gaussian(30, sd=sd), create_sampler(), initial=STARTS[start](30) * sd
    ).populations[0]
    donors = (cold.state.x if cold.archive is None else cold.archive.points) / sd
    sizes = np.linalg.svd(donors - donors.mean(0), compute_uv=False)
    assert sizes[-1] > 1e-3 * sizes[0]


@pytest.mark.parametrize("start", ["one point", "identical", "a line"])
def test_starts_are_left_as_given_for_moves_without_donors(start, gaussian):
    initial = STARTS[start](3)
    state = get_initial_state(gaussian(3), dm.RandomWalk(), initial=initial)
    np.testing.assert_array_equal(state.x, np.broadcast_to(initial, state.x.shape))


@pytest.mark.parametrize("create_sampler", [dm.demc, dm.demc_zs])
def test_good_starts_are_left_as_given(create_sampler, gaussian):
    initial = np.random.default_rng(0).standard_normal((9, 3))
    np.testing.assert_array_equal(
        get_initial_state(gaussian(3), create_sampler(), initial=initial).x, initial
    )


def test_rows_beyond_the_chains_seed_the_archive(gaussian):
    initial = np.random.default_rng(0).standard_normal((40, 2))
    state = get_initial_state(gaussian(2), dm.demc_zs(search=None), initial=initial, n_chains=3)
    np.testing.assert_array_equal(state.x, initial[:3])
    np.testing.assert_array_equal(
        np.sort(state.populations[0].archive.points, 0), np.sort(initial, 0)
    )
    assert state.n_evaluations == 3


def test_starts_come_from_the_priors_else_the_bounds_else_a_normal():
    parameters = {"a": stats.norm(100, 2), "b": dm.Real(5, 6), "c": dm.Real()}
    model = dm.Model(lambda a, b, c: 0 * a, parameters=parameters, vectorized=True)
    a, b, c = get_initial_state(model, dm.RandomWalk(), n_chains=500).x.T
    assert stats.kstest(a, stats.norm(100, 2).cdf).pvalue > 1e-4
    assert stats.kstest(b, stats.uniform(5, 1).cdf).pvalue > 1e-4
    assert stats.kstest(c, stats.norm.cdf).pvalue > 1e-4
    given = get_initial_state(model, dm.RandomWalk(), initial={"c": 3, "a": 1, "b": 5.5}).x
    np.testing.assert_allclose(given, [[1, 5.5, 3]] * 4)


def compute_orthant_density(x):
    return -x @ x if x.min() > 0 else -np.inf


@pytest.mark.parametrize("initial", [None, lambda rng, n: rng.uniform(-1, 1, (n, 3))])
def test_drawn_start_without_density_is_drawn_again(initial):
    x = get_initial_state(
        dm.Model(compute_orthant_density, 3), dm.demc(search=None), initial=initial
    ).x
    assert x.min() > 0
    assert len(np.unique(x)) == x.size


@pytest.mark.parametrize("d", [3, 30])
@pytest.mark.parametrize("create_sampler", [dm.demc, dm.demc_zs])
def test_one_start_in_a_corner_of_the_support_is_spread_inside_it(create_sampler, d):
    side = np.resize([1, -1], d)
    model = dm.Model(lambda x: -x @ x if (side * x).min() >= 0 else -np.inf, d)
    x = get_initial_state(model, create_sampler(), initial=np.zeros(d)).x
    assert (side * x).min() >= 0
    assert len(np.unique(x, axis=0)) == len(x)


def test_given_start_without_density_is_refused_by_chain_index():
    with pytest.raises(ValueError, match=r"initial.*chain 1, chain 3 .*start inside"):
        get_initial_state(
            dm.Model(compute_orthant_density, 1),
            dm.demc_zs(search=None),
            initial=[[1], [-1], [2], [-2]],
        )


def test_no_finite_start_is_refused():
    with pytest.raises(ValueError, match=r"not finite at any of .* give initial="):
        get_initial_state(dm.Model(lambda x: -np.inf, 2), dm.demc_zs(search=None))


@pytest.mark.parametrize(
    ("initial", "message"),
    [
        (np.zeros((4, 3)), r"shape \(n, 2\)"),
        (np.zeros((2, 4, 2)), r"shape \(n, 2\)"),
        ("prior", "initial must be"),
        (lambda rng, n: np.zeros((1, 2)), "must return 3 points"),
        ([0, np.nan], "not finite at the start of chain 0"),
    ],
)
def test_malformed_starts_are_refused(initial, message, gaussian):
    with pytest.raises((TypeError, ValueError), match=message):
        get_initial_state(gaussian(2), dm.demc_zs(search=None), initial=initial)


@pytest.mark.parametrize(
    "sampler",
    [dm.demc_zs(search=None), dm.dream_zs(search=None), dm.dream_zs(), dm.AdaptiveMetropolis()],
    ids=["demc_zs", "dream_zs", "dream_zs with search", "AdaptiveMetropolis"],
)
def test_one_chain_is_enough_without_live_donors(sampler, gaussian, assert_mean):
    result = dm.sample(gaussian(2, mean=3), sampler, 3000, n_chains=1, initial=[0, 0], rng=0)
    assert_mean((result.draws - 3) ** 2, 1)


def test_too_few_live_chains_are_refused_before_any_evaluation():
    with pytest.raises(ValueError, match=r"n_chains: 22 chains are too few.*at least 23"):
        dm.sample(dm.Model(lambda x: 1 / 0, 20), dm.demc(search=None), n_chains=22)


@pytest.mark.parametrize("scale", [1e-12, 1, 1e3])
@pytest.mark.parametrize(
    ("bounds", "sign"), [((0, None), 1), ((None, 0), -1), ((0, 1e6), 1), ((-1e6, 0), -1)]
)
def test_start_on_bound_moves_inside_by_at_most_posterior_scale(bounds, sign, scale):
    model = dm.Model(lambda x: -abs(x[0]) / scale - x[1] ** 2, bounds=[bounds, (None, None)])
    x = get_initial_state(model, dm.RandomWalk(), initial=[0, 2]).x
    assert np.all((sign * x[:, 0] / scale > 1e-7) & (sign * x[:, 0] / scale < 10))
    assert np.all(x[:, 1] == 2)


@pytest.mark.parametrize("create_sampler", [dm.auto, dm.demc])
def test_optimizer_result_on_bound_gives_correct_posterior(create_sampler, assert_mean):
    bounds = optimize.Bounds([0, 0], [5, 5])
    optimum = optimize.minimize(lambda x: x[0] - x[1], [1, 1], bounds=bounds)
    assert optimum.x.tolist() == [0, 5]
    model = dm.Model(lambda x: 4 * (x[:, 1] - x[:, 0]), bounds=bounds, vectorized=True)
    result = dm.sample(model, create_sampler(), dm.Converged(1.05, 400), initial=optimum, rng=0)
    assert_mean(result.draws, [0.25, 4.75])


@pytest.mark.parametrize("as_function", [False, True])
def test_clipped_starts_are_accepted(as_function):
    points = np.array([[0, 0.2], [0.3, 1], [0.5, 0.5], [1, 0]])
    model = dm.Model(lambda x: 0.0, 2, bounds=(0, 1))
    initial = (lambda rng, n: points) if as_function else points
    x = get_initial_state(model, dm.RandomWalk(), initial=initial, n_chains=4).x
    np.testing.assert_allclose(x, points, atol=2e-3)


def test_start_outside_bounds_is_refused():
    model = dm.Model(lambda x: 0.0, 2, bounds=(0, 1))
    with pytest.raises(ValueError, match="start inside the bounds"):
        get_initial_state(model, dm.RandomWalk(), initial=[0, 1.001])
