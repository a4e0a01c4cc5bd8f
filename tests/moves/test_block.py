import attrs
import numpy as np
import pytest
from scipy import stats

import demetropolis as dm
from demetropolis.testing import check_sampler

pytestmark = pytest.mark.filterwarnings("ignore::demetropolis.ConvergenceWarning")

DE = dm.DifferentialEvolution()


@attrs.frozen
class NaturalWalk(dm.Proposal):
    space = "natural"

    def propose(self, x, donors, rng):
        return x + 0.5 * rng.standard_normal(x.shape), 0.0


@attrs.frozen
class DelegatingSampler(dm.Sampler):
    """A user's sampler that runs another and passes nothing else on."""

    inner: dm.Sampler
    n_donors = 3

    def step(self, state, target, donors, rng):
        return self.inner.step(state, target, donors, rng)


@pytest.fixture
def model():
    parameters = {"mu": stats.norm(), "beta": dm.Real(shape=3, prior=stats.norm()), "g": 9.81}
    return dm.Model(lambda mu, beta, g: 0 * mu, parameters=parameters, vectorized=True)


@pytest.mark.parametrize(
    "sampler",
    [
        dm.Scheme([dm.Block(dm.Snooker(), [2, 0]), dm.Block(DE, 1)], in_turn=True),
        dm.Block(dm.Scheme([dm.Subspace(), dm.AdaptiveMetropolis(), NaturalWalk()]), [0, 2]),
        dm.Block(dm.Scheme([dm.Block(dm.RandomWalk(), 2), dm.Snooker()]), [1, 2]),
        DelegatingSampler(dm.Block(dm.Scheme([DE, dm.Snooker()]), [1, 2])),
    ],
    ids=["in turn", "around a scheme", "nested", "called by a sampler"],
)
@pytest.mark.slow
def test_blocks_leave_the_target_unchanged(sampler):
    check_sampler(sampler, dimensions=[3], n_chains=2000, generations=20)


@pytest.mark.parametrize(
    ("sampler", "moving"),
    [
        (dm.Block(DE, "mu"), [0]),
        (dm.Block(DE, "beta"), [1, 2, 3]),
        (dm.Block(DE, ["beta[1]", 0]), [0, 2]),
        (dm.Block(DE, np.array([-1])), [3]),
        (dm.Block(dm.Block(dm.RandomWalk(), "beta[2]"), "beta"), [3]),
        (dm.MultipleTry(dm.Block(dm.RandomWalk(), range(2))), [0, 1]),
    ],
)
def test_only_the_block_moves(model, sampler, moving):
    draws = dm.sample(model, sampler, 30, warmup=10, rng=1).draws
    assert np.flatnonzero(np.ptp(draws, axis=1).any(0)).tolist() == moving


def test_move_adapts_to_the_columns_of_its_block(gaussian):
    blocks = [dm.Block(dm.AdaptiveMetropolis(), [2, 0]), dm.Block(DE, 1)]
    model = gaussian(3, sd=np.array([1.0, 1.0, 10.0]))
    result = dm.sample(model, dm.Scheme(blocks, in_turn=True), 1, warmup=1000, rng=1)
    adapted = result.sampler.members[0].sampler.covariance.matrix
    assert adapted.shape == (2, 2)
    assert 50 < adapted[0, 0] / adapted[1, 1] < 200


def test_live_chains_are_counted_for_the_whole_model(gaussian):
    blocks = dm.Scheme([dm.Block(DE, range(5)), dm.Block(DE, range(5, 10))])
    with pytest.raises(ValueError, match="at least 13"):
        dm.sample(gaussian(10), dm.Ensemble(blocks, archive=None), 1, n_chains=8)


@pytest.mark.parametrize(
    ("parameters", "error", "message"),
    [
        ([], ValueError, "empty"),
        ([0.5], TypeError, "names or column indices"),
        ([True, False], TypeError, "names or column indices"),
        ("sigma", ValueError, "Block: parameters: 'sigma' is not a parameter"),
        ("g", ValueError, "is fixed"),
        (4, ValueError, "no column 4"),
        (["beta", 2], ValueError, r"beta\[1\] twice"),
    ],
)
def test_invalid_parameters_are_refused(model, parameters, error, message):
    with pytest.raises(error, match=message):
        dm.sample(model, dm.Block(DE, parameters), 1)


def test_inner_block_must_lie_within_the_outer(model):
    with pytest.raises(ValueError, match="has parameters outside"):
        dm.sample(model, dm.Block(dm.Block(DE, "mu"), "beta"), 1)


@pytest.mark.parametrize("tempering", [None, dm.Tempering([1, 1.5])])
@pytest.mark.slow
def test_gibbs_example_matches_quadrature(example, assert_mean, tempering):
    names = example("gibbs_block")
    amplitude, decay = np.meshgrid(np.linspace(4, 6, 200), np.linspace(0.3, 0.5, 200))
    curves = amplitude[..., None] * np.exp(-decay[..., None] * names["times"])
    shape = names["SHAPE"] + len(names["times"]) / 2
    rate = names["RATE"] + ((names["observed"] - curves) ** 2).sum(-1) / 2
    expected = [np.average(part, weights=rate**-shape) for part in (amplitude, decay, shape / rate)]
    ensemble = dm.Ensemble(names["scheme"], tempering=tempering)
    result = dm.sample(names["model"], ensemble, 600, warmup=400, rng=1)
    assert_mean(result.draws, expected)
