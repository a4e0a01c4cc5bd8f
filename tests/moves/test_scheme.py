import attrs
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import demetropolis as dm

pytestmark = pytest.mark.filterwarnings("ignore::demetropolis.ConvergenceWarning")


@attrs.frozen
class Count(dm.AdaptiveState):
    value: int

    def update(self, transition):
        return Count(self.value + 1)


@attrs.frozen
class Shift(dm.Proposal):
    """Is always accepted, or never; and learns how often it ran."""

    log_ratio: float = np.inf
    warmup_uses: int = 0

    def propose(self, x, donors, rng):
        return x + 0.01, self.log_ratio

    def initial_adaptive_state(self, x):
        return Count(0)

    def fix(self, adaptive_state):
        return attrs.evolve(self, warmup_uses=adaptive_state.value)


class Grid:
    """In place of a generator: uniform numbers that are evenly spaced, from 0."""

    def __init__(self, size):
        self.random = iter(np.arange(size) / size).__next__


weights = st.lists(st.just(0.0) | st.floats(1e-3, 1), min_size=1, max_size=6).filter(any)


@given(weights, st.sampled_from([1e-300, 1, 100, 1e308]))
def test_members_are_drawn_by_weight_in_any_unit(weights, unit):
    scheme, grid = dm.Scheme([Shift()] * len(weights), np.multiply(weights, unit)), Grid(500)
    uses = np.bincount([scheme.choose(grid)[0] for _ in range(500)], minlength=len(weights))
    np.testing.assert_allclose(uses, 500 * np.divide(weights, sum(weights)), atol=1.01)
    assert not uses[np.equal(weights, 0)].any()


@given(weights, st.integers(0, 5), st.sampled_from([-1e-9, -1, np.nan, np.inf]))
def test_invalid_weight_is_refused(weights, index, invalid):
    weights[index % len(weights)] = invalid
    with pytest.raises(ValueError, match="weights must be finite, not negative"):
        dm.Scheme([Shift()] * len(weights), weights)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([Shift(), Shift()], [1]), "1 weights for 2 members"),
        (([Shift()], [0]), "not all zero"),
        (([Shift()], ["much"]), "Scheme: weights"),
        (([],), "one or more samplers"),
        (([dm.Snooker],), r"members\[0\].*did you mean Snooker\(\)"),
        (([dm.dream()],), r"members\[0\].*\.sampler"),
    ],
)
def test_invalid_schemes_are_refused(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        dm.Scheme(*arguments)


def test_nested_members_each_keep_their_own_state_and_statistics(gaussian):
    same = Shift()
    scheme = dm.Scheme([same, dm.Scheme([same, Shift(-np.inf)], [1, 2])], [1, 3])
    result = dm.sample(gaussian(1), scheme, 1000, warmup=1000, rng=0)
    first, inner = result.sampler.members
    in_warmup = [move.warmup_uses for move in (first, *inner.members)]
    for uses in (in_warmup, [move.uses for move in result.moves]):
        assert stats.chisquare(uses, [250, 250, 500]).pvalue > 1e-4
    assert [move.acceptance_rate for move in result.moves] == [1, 1, 0]
    assert result.acceptance_rate == pytest.approx(1 - result.moves[2].uses / 1000)


def test_members_in_turn_all_run_in_every_generation(gaussian):
    scheme = dm.Scheme([Shift(), Shift()], in_turn=True)
    result = dm.sample(gaussian(1), scheme, 3, warmup=0, initial=[0.0])
    np.testing.assert_allclose(result.draws[0, :, 0], [0.02, 0.04, 0.06])


def test_custom_adaptive_metropolis_adapts_inside_a_scheme_during_warmup_only(example):
    code, factors = example("custom_components"), {True: [], False: []}

    def record_factor(run):
        factors[run.warming_up].append(run.sampler.members[1].covariance_factor)

    result = dm.sample(
        code["model"], code["scheme"], code["DrawLimit"](200), warmup=3000, n_chains=6, rng=0,
        callback=record_factor,
    )  # fmt: skip
    first, last = factors[True][0], factors[True][-1]
    optimal = 2.38**2 / 2 * code["covariance"]
    assert not np.allclose(first @ first.T, optimal, rtol=0.5)
    np.testing.assert_allclose(
        last @ last.T, optimal, rtol=0.2
    )  # 4.5 errors at 1,200 effective draws
    assert all(np.array_equal(factor, last) for factor in factors[False])
    assert result.draws.shape == (6, 200, 2)
