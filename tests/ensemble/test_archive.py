import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import demetropolis as dm

pytestmark = pytest.mark.filterwarnings("ignore::demetropolis.ConvergenceWarning")


def generate_archive_states(
    archive, n, generations, warming_up, log_density=lambda generation: 0.0
):
    """The archive after each generation. A point is (generation, chain); a seed's are -1."""
    state = dm.ArchiveState.seeded(np.full((archive.n_seeds(n, 2, 2), 2), -1.0))
    for generation in range(1, generations + 1):
        x = np.column_stack([np.full(n, float(generation)), np.arange(n)])
        chains = dm.State(x, np.full(n, log_density(generation)))
        state = archive.update(state, chains, generation, warming_up)
        yield state


@given(st.integers(1, 5), st.integers(1, 8), st.integers(0, 60), st.booleans(), st.booleans())
def test_size_stays_between_the_required_donors_and_the_capacity(
    thin, n, n_extra, refill, warming_up
):
    capacity = 2 * (3 + n) + n_extra
    for state in generate_archive_states(
        dm.Archive(thin, capacity, grow=True, refill=refill), n, 150, warming_up
    ):
        assert 3 <= len(state.points) == len(state.log_density) <= capacity
        added = state.points[state.points[:, 0] > 0]
        assert not (added[:, 0] % thin).any()
        assert len(np.unique(added, axis=0)) == len(added)
        assert (np.diff(state.points[:, 0]) >= 0).all()


@given(st.integers(1, 4), st.integers(1, 6), st.booleans())
def test_full_archive_thins_evenly_and_keeps_early_points(thin, n, refill):
    *_, state = generate_archive_states(
        dm.Archive(thin, 20 * n, grow=True, refill=refill), n, 600, False
    )
    generations, chains = state.points[state.points[:, 0] > 0].T
    interval = thin << state.halvings
    assert state.halvings >= 2
    assert generations[0] <= 2 * interval
    assert np.diff(np.unique(generations)).max() <= 1.5 * interval
    assert np.ptp(np.bincount(chains.astype(int), minlength=n)) == 0


def test_refill_overwrites_the_oldest_in_warmup():
    *_, state = generate_archive_states(dm.Archive(1, 40, refill=True), 4, 100, True)
    np.testing.assert_array_equal(state.points[:, 0], np.repeat(range(91, 101), 4))


@pytest.mark.parametrize("n", [1, 3, 4])
def test_warmup_keeps_the_later_half(n):
    *_, state = generate_archive_states(dm.Archive(1), n, 400, True)
    assert state.points[0, 0] == pytest.approx(200, abs=20)


def test_warmup_drops_the_initial_transient_immediately():
    *_, state = generate_archive_states(
        dm.Archive(1), 4, 110, True, lambda generation: -1e3 * (generation <= 100)
    )
    assert state.points[0, 0] > 100


@pytest.mark.parametrize("grow", [False, True])
def test_archive_is_fixed_after_warmup_unless_grow(grow, gaussian):
    ensemble = dm.Ensemble(dm.DifferentialEvolution(), dm.Archive(grow=grow))
    start, end = (
        dm.sample(gaussian(2), ensemble, n, warmup=100, rng=0).state.populations[0].archive.points
        for n in (0, 50)
    )
    np.testing.assert_array_equal(end[: len(start)], start)
    assert len(end) - len(start) == (20 if grow else 0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"thin": 0}, "thin must be an integer of at least 1"),
        ({"capacity": 10}, "capacity of 10 is too small.*at least 20"),
        ({"seeds": 3}, "seeds must be from 6"),
        ({"grow": "no"}, "grow"),
    ],
)
def test_invalid_settings_are_refused(settings, message, gaussian):
    with pytest.raises((TypeError, ValueError), match=message):
        dm.sample(gaussian(5), dm.Ensemble(dm.Snooker(), dm.Archive(**settings)), 10)
