import collections

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import demetropolis as dm
from demetropolis.core.donors import DonorSet


def build_donors(points, n, seed=0):
    return dm.Donors(DonorSet(points), np.arange(n), np.zeros(n), np.random.default_rng(seed))


@given(st.integers(1, 8), st.integers(0, 20), st.integers(1, 9), st.integers(0, 2**32))
def test_pick_returns_distinct_donors_per_chain(k, n_extra, n, seed):
    points = np.arange(k + n_extra)[:, None] * [1.0, -1.0]
    picked = build_donors(points, n, seed).pick(k)
    assert picked.shape == (k, n, 2)
    np.testing.assert_array_equal(picked, points[picked[..., 0].astype(int)])
    assert all(len(set(column)) == k for column in picked[..., 0].T)


def test_all_orders_are_equally_likely():
    picked = build_donors(np.arange(5.0)[:, None], 30_000).pick(3)
    counts = collections.Counter(map(tuple, picked[..., 0].T))
    assert len(counts) == 60
    assert stats.chisquare(list(counts.values())).pvalue > 1e-4


@given(st.integers(2, 400), st.sampled_from([1e-9, 1e-3, 1.0, 1e9]))
def test_spread_follows_the_units_and_ignores_the_offset(size, unit):
    points = np.random.default_rng(size).standard_normal((size, 2))
    moved = build_donors((points + 1e9) * [unit, 1], 1).spread
    np.testing.assert_allclose(moved, build_donors(points, 1).spread * [unit, 1], rtol=1e-3)


def test_spread_is_the_standard_deviation():
    points = np.random.default_rng(0).standard_normal((50, 3))
    np.testing.assert_allclose(build_donors(points, 1).spread, points.std(0))


def test_move_cannot_modify_the_donor_set():
    points = np.arange(6.0).reshape(3, 2)
    donors = build_donors(points, 2)
    donors.pick(2)[:] = -1
    assert points.min() == 0
    with pytest.raises(ValueError, match="read-only"):
        donors.spread[0] = 0


class Spy(dm.Proposal):
    n_donors = 2

    def __init__(self):
        self.seen = []

    def propose(self, x, donors, rng):
        self.seen.append((x, donors.pick(2), donors.chains, donors.log_density))
        return x + rng.standard_normal(x.shape), 0.0


@given(st.integers(5, 12))
def test_live_donors_are_the_chains_of_the_other_half(n):
    spy, model = Spy(), dm.Model(lambda x: -x @ x, 2)
    for run in dm.steps(model, dm.Ensemble(spy, archive=None), 3, warmup=0, n_chains=n, rng=0):
        (first, for_first, rows, density), (second, for_second, others, _) = spy.seen[-2:]
        assert [*rows, *others] == list(range(n))
        assert np.isin(for_first, second).all()
        assert np.isin(for_second, run.state.x[rows]).all()
        np.testing.assert_allclose(density, -(first**2).sum(1))


@pytest.mark.parametrize("use", [lambda donors: donors.pick(2), lambda donors: donors.spread])
def test_undeclared_donors_raise_an_error_with_a_hint(use, gaussian):
    class Undeclared(dm.Proposal):
        def propose(self, x, donors, rng):
            return x + use(donors), 0.0

    with pytest.raises(ValueError, match="declare n_donors = 2"):
        dm.sample(gaussian(2), Undeclared(), 10)
