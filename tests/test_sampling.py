"""The loop: which generations are kept, what decides the draws, and what bad input gets."""

import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import demetropolis as dm

pytestmark = pytest.mark.filterwarnings("ignore::demetropolis.ConvergenceWarning")

FLAT = dm.Model(lambda x: 0.0, 2)
BOUNDED = dm.Model(lambda x: -x.sum(), bounds=[(0, None), (0, 1)])
SAMPLERS = [
    dm.demc(search=None),
    dm.dream_zs(search=None),
    dm.Scheme([dm.AdaptiveMetropolis(), dm.Snooker()]),
]


class Counter(dm.Sampler):
    """x[0] counts the generations of warm-up, and x[1] those after it."""

    def step_warmup(self, state, target, donors, rng):
        return target(state.x + np.array([1, 0]))

    def step(self, state, target, donors, rng):
        return target(state.x + np.array([0, 1]))


@given(st.integers(0, 12), st.integers(0, 9), st.integers(1, 4))
def test_generations_are_split_into_warmup_and_thinned_draws(warmup, until, thin):
    calls = []
    result = dm.sample(
        FLAT, Counter(), until, warmup=warmup, thin=thin, n_chains=1, initial=[0, 0],
        keep_warmup=True, callback=lambda run: calls.append(run.warming_up),
    )  # fmt: skip
    assert result.warmup.draws[0].tolist() == [[g, 0] for g in range(thin, warmup + 1, thin)]
    assert result.draws[0].tolist() == [[warmup, thin * (i + 1)] for i in range(until)]
    assert calls == [True] * warmup + [False] * (until * thin)
    assert result.n_warmup == warmup
    assert result.n_evaluations == 1 + warmup + until * thin


def test_no_draw_is_lost_as_the_arrays_grow():
    until = lambda run: run.iteration == 5000  # noqa: E731
    result = dm.sample(FLAT, Counter(), until, warmup=0, n_chains=1, initial=[0, 0])
    np.testing.assert_array_equal(result.draws[0, :, 1], range(1, 5001))


@pytest.mark.parametrize("warmup", [55, None])
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_keeping_warmup_changes_no_later_draw(sampler, warmup):
    kept, dropped = (
        dm.sample(BOUNDED, sampler, 30, warmup=warmup, rng=0, keep_warmup=keep)
        for keep in (True, False)
    )
    np.testing.assert_array_equal(kept.draws, dropped.draws)
    assert kept.warmup.draws.shape[1] == kept.n_warmup
    assert dropped.warmup is None


@pytest.mark.parametrize(("thin", "warmup"), [(1, 55), (2, 3)])
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_100_draws_and_100_more_equal_200(sampler, thin, warmup):
    expected, first = (
        dm.sample(BOUNDED, sampler, n, warmup=warmup, thin=thin, rng=0) for n in (200, 100)
    )
    for _ in range(2):  # going on leaves the earlier result as it was
        joined = dm.sample(BOUNDED, until=200, initial=first)
        np.testing.assert_array_equal(joined.draws, expected.draws)
        np.testing.assert_array_equal(joined.log_density, expected.log_density)
        assert (joined.n_evaluations, joined.moves) == (expected.n_evaluations, expected.moves)


def test_sample_is_steps_run_to_the_end():
    steps = dm.steps(BOUNDED, dm.dream_zs(search=None), 20, warmup=5, rng=0)
    assert [run.iteration for run in steps] == [*range(1, 6), *range(1, 21)]
    expected = dm.sample(BOUNDED, dm.dream_zs(search=None), 20, warmup=5, rng=0)
    np.testing.assert_array_equal(steps.result().draws, expected.draws)


def test_only_rng_decides_the_draws():
    def sample_draws(rng):
        return dm.sample(BOUNDED, dm.dream_zs(search=None), 20, warmup=5, rng=rng).draws

    before = np.random.get_state()  # noqa: NPY002
    np.testing.assert_array_equal(sample_draws(7), sample_draws(np.random.default_rng(7)))
    np.testing.assert_array_equal(sample_draws(7), sample_draws(np.random.SeedSequence(7)))
    assert not np.array_equal(sample_draws(7), sample_draws(8))
    assert not np.array_equal(sample_draws(None), sample_draws(None))
    np.testing.assert_equal(np.random.get_state(), before)  # noqa: NPY002


@pytest.mark.parametrize(
    "model",
    [
        dm.Model(lambda x: -np.abs(x).sum(1), 2, vectorized=True),
        dm.Model(lambda x: -np.abs(x).sum(keepdims=True), 2),
        dm.Model(lambda x: -np.abs(x, out=x).sum(), 2),
        dm.Model(lambda x: -np.abs(x, out=x).sum(1), 2, vectorized=True),
    ],
    ids=["vectorized", "shape (1,)", "overwrites x", "overwrites the batch"],
)
def test_equivalent_models_give_the_same_draws(model):
    plain = dm.Model(lambda x: -np.abs(x).sum(), 2)
    ours, theirs = (
        dm.sample(m, dm.demc(search=None), 30, warmup=10, rng=0).draws for m in (plain, model)
    )
    np.testing.assert_array_equal(ours, theirs)


def test_nan_is_a_rejection_that_is_counted_and_reported_once(assert_mean):
    failed = []
    model = dm.Model(lambda x: -0.5 * x[0] ** 2 if x[0] > 0 else failed.append(x) or np.nan, 1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = dm.sample(model, dm.demc_zs(search=None), 2000, rng=0)
    (message,) = [str(w.message) for w in caught if w.category is dm.ModelWarning]
    assert f"{len(failed):,} of" in message
    assert result.failures.point == failed[0]
    assert result.draws.min() > 0
    assert_mean(result.draws, np.sqrt(2 / np.pi))


@pytest.mark.parametrize(
    ("function", "vectorized", "message"),
    [
        (lambda x: None, False, "None"),
        (lambda x: x, False, r"shape \(2,\)"),
        (lambda x: x, True, r"shape \(\d+, 2\)"),
        (lambda x: np.inf, False, r"\+inf"),
    ],
)
def test_malformed_density_is_refused_at_the_start(function, vectorized, message):
    with pytest.raises((TypeError, ValueError), match=message):
        dm.sample(dm.Model(function, 2, vectorized=vectorized), dm.demc(search=None))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": len}, "model must be a dm.Model"),
        ({"sampler": dm.demc}, r"did you mean demc\(\)"),
        ({"sampler": 1000}, "did you mean until=1000"),
        ({"until": -1}, "until"),
        ({"until": "converged"}, "until"),
        ({"warmup": 0.5}, "warmup"),
        ({"thin": 0}, "thin"),
        ({"n_chains": 0}, "n_chains"),
        ({"callback": 3}, "callback"),
    ],
)
def test_invalid_argument_is_named_before_any_evaluation(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        dm.sample(**{"model": dm.Model(lambda x: 1 / 0, 2), **options})


def test_progress_bar_shows_the_run_only_when_interactive(capsys, gaussian, monkeypatch):
    monkeypatch.setattr("demetropolis.runtime.progress._REDRAW_INTERVAL_SECONDS", 0)
    until = dm.RHat(1.0001) | dm.MaxIterations(150)
    dm.sample(gaussian(2), dm.demc(search=None), until, warmup=10, rng=0)
    assert capsys.readouterr().err == ""
    dm.sample(gaussian(2), dm.demc(search=None), until, warmup=10, rng=0, progress=True)
    shown = capsys.readouterr().err
    assert all(word in shown for word in ("warm-up", "sampling", "% accepted"))
