import attrs
import numpy as np
import pytest

import demetropolis as dm
from demetropolis.testing import check_sampler

pytestmark = pytest.mark.filterwarnings("ignore::demetropolis.ConvergenceWarning")

DE = dm.DifferentialEvolution()


@attrs.frozen
class Drift(dm.Proposal):
    """Not symmetric, and in constrained space."""

    space = "natural"

    def propose(self, x, donors, rng):
        step = 0.3 + 0.7 * rng.standard_normal(x.shape)
        return x + step, ((step - 0.3) ** 2 - (step + 0.3) ** 2).sum(1) / (2 * 0.7**2)


@attrs.frozen
class SharedScale(dm.Proposal):
    """One random choice serves all rows of a call."""

    def propose(self, x, donors, rng):
        return x + rng.choice([0.3, 10]) * rng.standard_normal(x.shape), 0.0


@attrs.frozen
class Identity(dm.Sampler):
    def step(self, state, target, donors, rng):
        return state


@attrs.frozen
class DelegatingSampler(dm.Sampler):
    inner: dm.Sampler

    def step(self, state, target, donors, rng):
        return self.inner.step(state, target, donors, rng)


@pytest.mark.parametrize(
    "sampler",
    [
        dm.MultipleTry(dm.Snooker(), 3),
        dm.MultipleTry(dm.Snooker(), 1),
        dm.MultipleTry(Drift(), 3),
        dm.MultipleTry(SharedScale(), 4),
        dm.MultipleTry(dm.AdaptiveMetropolis(), 2),
        dm.mt_dream_zs(3).sampler,
        dm.MultipleTry(dm.Scheme([dm.Block(dm.Snooker(), [0, 2]), dm.Block(Drift(), 1)]), 2),
        dm.Block(dm.MultipleTry(Drift(), 2), [1, 2]),
        DelegatingSampler(dm.MultipleTry(dm.Scheme([SharedScale(), dm.RandomWalk(0.5)]), 2)),
    ],
    ids=lambda sampler: sampler.label,
)
@pytest.mark.slow
def test_tries_leave_the_target_unchanged(sampler):
    check_sampler(sampler, dimensions=[3], n_chains=2000, generations=20)


def test_step_is_two_batches_for_all_chains():
    sizes = []

    def log_density(x):
        sizes.append(len(x))
        return -0.5 * (x**2).sum(1)

    model = dm.Model(log_density, 2, vectorized=True)
    dm.sample(model, dm.MultipleTry(DE, tries=5), 10, warmup=0, n_chains=3, rng=1)
    assert sizes[-20:] == [15, 12] * 10


def test_tries_without_weight_reject_and_cost_no_references():
    model = dm.Model(lambda x: 0.0 if abs(x[0]) < 1e-9 else np.nan, 1)
    sampler = dm.MultipleTry(dm.RandomWalk(1.0), 4)
    with pytest.warns(dm.ModelWarning):
        result = dm.sample(model, sampler, 10, warmup=0, n_chains=2, initial=[0.0], rng=1)
    assert not result.draws.any()
    assert result.n_evaluations == 1 + 10 * 2 * 4


def test_adaptive_state_receives_the_info_of_the_selected_try(gaussian):
    matches = []

    @attrs.frozen
    class Compare(dm.AdaptiveState):
        def update(self, transition):
            matches.append(np.array_equal(transition.info["point"], transition.proposed))
            return self

    @attrs.frozen
    class Tagged(dm.Proposal):
        def propose(self, x, donors, rng):
            points = x + rng.standard_normal(x.shape)
            return points, 0.0, {"point": points}

        def initial_adaptive_state(self, x):
            return Compare()

    dm.sample(gaussian(2), dm.MultipleTry(Tagged()), 1, warmup=20, rng=1)
    assert matches == [True] * 20


@pytest.mark.parametrize(
    "inner", [Identity(), dm.Scheme([DE, dm.Block(Identity(), 0)]), dm.MultipleTry(DE)]
)
def test_only_proposals_have_tries(inner):
    with pytest.raises(TypeError, match=r"is not a dm\.Proposal"):
        dm.MultipleTry(inner)


def test_tries_must_be_a_count():
    with pytest.raises(ValueError, match="MultipleTry: tries"):
        dm.MultipleTry(DE, 0)
