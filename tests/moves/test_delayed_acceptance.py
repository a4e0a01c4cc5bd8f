import numpy as np
import pytest

import demetropolis as dm
from demetropolis.testing import check_sampler

pytestmark = pytest.mark.filterwarnings("ignore::demetropolis.ConvergenceWarning")

DE = dm.DifferentialEvolution()


def build_gaussian(mean=0.0, sd=1.0, d=2, **options):
    return dm.Model(lambda x: -0.5 * (((x - mean) / sd) ** 2).sum(1), d, vectorized=True, **options)


WRONG = build_gaussian(1.5, 0.8, d=3)
TRUNCATED = build_gaussian(1.0, 2.0, d=3, bounds=[(0.7, None)] * 3)


class NaturalWalk(dm.Proposal):
    space = "natural"

    def propose(self, x, donors, rng):
        return x + 0.5 * rng.standard_normal(x.shape), 0.0


@pytest.mark.parametrize(
    "sampler",
    [
        dm.DelayedAcceptance(DE, WRONG),
        dm.DelayedAcceptance(dm.Snooker(), WRONG, n_steps=3),
        dm.DelayedAcceptance(NaturalWalk(), TRUNCATED, n_steps=2),
        dm.DelayedAcceptance(dm.Block(dm.RandomWalk(), [0, 2]), WRONG, n_steps=2),
        dm.DelayedAcceptance(dm.DelayedAcceptance(dm.MultipleTry(DE, 2), TRUNCATED), WRONG),
    ],
    ids=lambda sampler: sampler.label,
)
def test_wrong_surrogate_leaves_the_target_unchanged(sampler):
    check_sampler(sampler, 3, donors="archive", n_chains=2000, generations=25)


def test_model_is_called_only_for_chains_that_moved():
    sampler = dm.DelayedAcceptance(dm.RandomWalk(3.0), build_gaussian())
    result = dm.sample(build_gaussian(), sampler, 300, warmup=0, n_chains=4, rng=1)
    n_moves = np.count_nonzero(np.diff(result.draws[..., 0]))
    assert n_moves <= result.n_evaluations < n_moves + 0.1 * 1200


def test_region_that_the_surrogate_excludes_is_sampled(assert_mean):
    sampler = dm.DelayedAcceptance(dm.RandomWalk(2.0), build_gaussian(d=1, bounds=[(0, None)]))
    result = dm.sample(build_gaussian(d=1), sampler, 1500, warmup=500, n_chains=50, rng=1)
    assert_mean(result.draws, 0.0)


def test_tempered_chains_temper_the_surrogate(assert_mean):
    sampler = dm.DelayedAcceptance(DE, build_gaussian(0.5, 1.3), n_steps=2)
    ensemble = dm.Ensemble(sampler, tempering=dm.Tempering([1, 4]))
    result = dm.sample(build_gaussian(), ensemble, 400, warmup=100, n_chains=20, rng=1)
    assert_mean(result.draws**2, 1.0)


def test_surrogate_with_other_parameters_is_refused():
    with pytest.raises(ValueError, match=r"surrogate has the parameters x\[0\], x\[1\], x\[2\]"):
        dm.sample(build_gaussian(), dm.DelayedAcceptance(DE, WRONG), 10)


def test_sampler_that_may_be_irreversible_is_refused():
    class Identity(dm.Sampler):
        def step(self, state, target, donors, rng):
            return state

    with pytest.raises(TypeError, match=r"Identity is not a dm\.Proposal"):
        dm.DelayedAcceptance(dm.Scheme([DE, Identity()]), WRONG)
