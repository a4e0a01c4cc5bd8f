"""What users subclass, written in each of the ways that they might."""

import dataclasses
import math

import attrs
import numpy as np
import pytest
from scipy import stats

import demetropolis as dm

pytestmark = pytest.mark.filterwarnings("ignore::demetropolis.ConvergenceWarning")


class Difference(dm.Proposal):
    def propose(self, x, donors, rng):
        first, second = donors.pick(2)
        assert (np.stack([x, first, second]) > 10).all(), "not in constrained space"
        return x + first - second + 0.01 * donors.spread * rng.standard_normal(x.shape), 0.0


class ByClassAttribute(Difference):
    n_donors = 2
    space = "natural"


class ByInit(Difference):
    def __init__(self):
        self.n_donors, self.space, self.label = 2, "natural", "mine"


def declare_fields_with(decorator):
    @decorator
    class ByField(Difference):
        n_donors: int = 2
        space: str = "natural"

    return ByField


@pytest.mark.parametrize(
    "cls",
    [
        ByClassAttribute,
        ByInit,
        attrs.frozen(type("Frozen", (Difference,), {"n_donors": 2, "space": "natural"})),
        *map(declare_fields_with, [attrs.frozen, attrs.define, attrs.frozen(slots=False)]),
        *map(declare_fields_with, [dataclasses.dataclass, dataclasses.dataclass(frozen=True)]),
    ],
)
@pytest.mark.parametrize("archive", [dm.Archive(), None])
def test_declarations_hold_however_they_are_written(cls, archive, assert_mean):
    model = dm.Model(lambda x: 10 - x[:, 0], bounds=[(10, None)], vectorized=True)
    ensemble = dm.Ensemble(cls(), archive)
    result = dm.sample(model, ensemble, 150, warmup=60, n_chains=32, rng=0)
    assert_mean(result.draws, 11)
    assert dm.sample(model, ensemble, 151, initial=result).draws.shape == (32, 151, 1)


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        ({"space": "user"}, 'space must be "unconstrained" or "natural"'),
        ({"n_donors": -1}, "n_donors must be an integer"),
        ({"n_donors": 1.5}, "n_donors must be an integer"),
    ],
)
def test_invalid_declaration_is_refused(declared, message, gaussian):
    with pytest.raises(ValueError, match=message):
        dm.sample(gaussian(2), type("Wrong", (Difference,), declared)(), 10)


@attrs.frozen
class LogScale(dm.AdaptiveState):
    value: float

    def update(self, transition):
        return LogScale(self.value + 0.1 * (transition.accepted.mean() - 0.23))


@attrs.frozen
class Walk(dm.Proposal):
    scale: float = 0.1

    def propose(self, x, donors, rng):
        return x + self.scale * rng.standard_normal(x.shape), 0.0

    def initial_adaptive_state(self, x):
        return LogScale(math.log(self.scale))

    def fix(self, adaptive_state):
        return attrs.evolve(self, scale=math.exp(adaptive_state.value))


@pytest.mark.parametrize("archive", [dm.Archive(), None])
def test_custom_walk_adapts_beside_built_in_moves(archive, gaussian, assert_mean):
    scheme = dm.Scheme([dm.DifferentialEvolution(), dm.Snooker(), Walk()], [0.6, 0.1, 0.3])
    ensemble = dm.Ensemble(scheme, archive)
    result = dm.sample(gaussian(3), ensemble, 1000, warmup=1500, n_chains=16, rng=0)
    assert result.moves[2].acceptance_rate == pytest.approx(0.23, abs=0.05)
    assert_mean(result.draws**2, 1)


@pytest.mark.parametrize("keep_adapting", [False, True])
def test_adaptation_ends_with_warmup_unless_keep_adapting(keep_adapting, gaussian):
    ensemble, scales = dm.Ensemble(Walk(), keep_adapting=keep_adapting), {True: [], False: []}
    for run in dm.steps(gaussian(2), ensemble, 20, warmup=10, rng=0):
        scales[run.warming_up].append(run.sampler.scale)
    assert len(set(scales[True])) == 10
    assert len({scales[True][-1], *scales[False]}) == (21 if keep_adapting else 1)


class Recorder(dm.AdaptiveState):
    def __init__(self, transitions=()):
        self.transitions = transitions

    def update(self, transition):
        return Recorder((*self.transitions, transition))


class PerChainDifference(dm.ChainProposal):
    n_donors = 2

    def propose_one(self, x, donors, rng):
        first, second = donors.pick(2)
        assert x.shape == first.shape == donors.spread.shape
        return x + first - second, 0.0, {"step": first - second, "chain": donors.chain}

    def initial_adaptive_state(self, x):
        return Recorder()


@pytest.mark.parametrize("archive", [dm.Archive(), None])
def test_adaptive_state_receives_each_generation_once_with_all_chains(archive, gaussian):
    ensemble = dm.Ensemble(PerChainDifference(), archive)
    result = dm.sample(gaussian(2), ensemble, 5, warmup=7, n_chains=9, rng=0, keep_warmup=True)
    seen = result.state.populations[0].adaptive_states[0].transitions
    np.testing.assert_array_equal(np.stack([t.after for t in seen], 1), result.warmup.draws)
    for t in seen:
        np.testing.assert_array_equal(t.info["chain"], range(9))
        np.testing.assert_allclose(t.proposed, t.before + t.info["step"])
        np.testing.assert_array_equal(t.after, np.where(t.accepted[:, None], t.proposed, t.before))


class Multiply(dm.ChainProposal):
    space = "natural"

    def propose_one(self, x, donors, rng):
        log_factor = 0.4 * rng.standard_normal(len(x))
        return x * np.exp(log_factor), log_factor.sum()


def test_chain_proposal_with_a_hastings_term_is_exact():
    dm.testing.check_sampler(Multiply(), [2], n_chains=400, generations=15)


class NaturalWalk(dm.Proposal):
    """Integer steps for the integer in the last column; it often leaves the bounds."""

    space = "natural"

    def propose(self, x, donors, rng):
        assert (x[:, 2] == x[:, 2].round()).all()
        step = rng.standard_normal(x.shape) * [1.5, 0.2, 2]
        step[:, 2] = step[:, 2].round()
        return x + step, 0.0


class NaturalMetropolis(dm.Sampler):
    space = "natural"

    def step(self, state, target, donors, rng):
        candidate = target(NaturalWalk().propose(state.x, donors, rng)[0])
        ratio = candidate.log_density - state.log_density
        return state.where(np.log(rng.random(len(state))) < ratio, candidate)


class ExactDraw(dm.Sampler):
    space = "natural"

    def step(self, state, target, donors, rng):
        n = len(state)
        return target(np.c_[rng.gamma(3, size=n), rng.beta(2, 5, n), rng.binomial(6, 0.2, n)])


@pytest.mark.parametrize(
    "sampler",
    [
        NaturalWalk(),
        NaturalMetropolis(),
        ExactDraw(),
        dm.Scheme([NaturalWalk(), dm.DifferentialEvolution(), dm.RandomWalk()]),
        dm.dream(search=None),
    ],
)
def test_bounds_and_integers_need_no_jacobian_from_the_user(sampler, assert_mean):
    log_mass = stats.binom(6, 0.2).logpmf(range(7))

    def log_density(a, p, k):
        return 2 * np.log(a) - a + np.log(p) + 4 * np.log1p(-p) + log_mass[k]

    parameters = {"a": dm.Real(lower=0), "p": dm.Real(0, 1), "k": dm.Integer(0, 6)}
    model = dm.Model(log_density, parameters=parameters, vectorized=True)
    result = dm.sample(model, sampler, 600, warmup=300, n_chains=64, rng=0)
    assert_mean(result.draws, [3, 2 / 7, 1.2])
    assert_mean(result["k"] == 0, 0.8**6)
    np.testing.assert_allclose(
        result.log_density, log_density(*(result[n] for n in "apk")) - np.log(7)
    )


def build_proposal(function):
    return type("Mine", (dm.Proposal,), {"propose": lambda self, x, donors, rng: function(x)})()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x + 1, r"Mine.propose must return \(points, log Hastings ratio\)"),
        (lambda x: None, "it returned NoneType"),
        (lambda x: (x[0], 0.0), r"shape \(2,\).*shape \(4, 2\)"),
        (lambda x: (x, np.zeros((4, 1))), r"Hastings ratio of shape \(4, 1\)"),
        (lambda x: (x, None), "Hastings ratio of None"),
        (lambda x: (x, 0.0, [1]), "third item.*dict"),
        (lambda x: (x.__iadd__(1), 0.0), "read-only"),
    ],
)
def test_malformed_proposal_is_named(function, message, gaussian):
    with pytest.raises((TypeError, ValueError), match=message):
        dm.sample(gaussian(2), build_proposal(function), 10)


@pytest.mark.parametrize(
    ("outcome", "message"),
    [(lambda x: x, "must return"), (lambda x: (x[:1], 0.0), r"shape \(1,\).*\(2,\)")],
)
def test_malformed_chain_proposal_is_named(outcome, message, gaussian):
    cls = type("Mine", (dm.ChainProposal,), {"propose_one": lambda s, x, d, r: outcome(x)})
    with pytest.raises((TypeError, ValueError), match=f"Mine.propose_one.*{message}"):
        dm.sample(gaussian(2), cls(), 10)


@pytest.mark.parametrize("function", [lambda x: (x * np.nan, 0.0), lambda x: (x / 2, np.nan)])
def test_nan_from_a_proposal_rejects_and_repeats_the_point(function, gaussian):
    result = dm.sample(gaussian(2), build_proposal(function), 5, warmup=0, initial=[1, 2])
    assert (result.draws == [1, 2]).all()


def test_proposal_may_reuse_its_buffer(gaussian):
    buffer = np.zeros((4, 2))
    allocated, reused = (
        dm.sample(gaussian(2), build_proposal(function), 30, warmup=0, rng=0)
        for function in (lambda x: (-0.9 * x, 0), lambda x: (np.multiply(x, -0.9, out=buffer), 0))
    )
    np.testing.assert_array_equal(allocated.draws, reused.draws)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda state, target: state.x, "must return a State"),
        (lambda state, target: target(state.x[:1]), r"one of shape \(1, 2\)"),
        (lambda state, target: target(state.x * np.nan), "point of zero density"),
    ],
)
def test_malformed_step_is_named(step, message, gaussian):
    cls = type("Mine", (dm.Sampler,), {"step": lambda s, state, target, d, r: step(state, target)})
    with pytest.raises((TypeError, ValueError), match=f"Mine.step.*{message}"):
        dm.sample(gaussian(2), cls(), 10)


def test_update_that_returns_nothing_is_named(gaussian):
    class NoReturn(dm.AdaptiveState):
        def update(self, transition):
            pass

    class AdaptiveWalk(Walk):
        def initial_adaptive_state(self, x):
            return NoReturn()

        def fix(self, adaptive_state):
            return self

    with pytest.raises(TypeError, match=r"NoReturn\.update must return"):
        dm.sample(gaussian(2), AdaptiveWalk(), 10)


def test_fix_that_returns_nothing_is_named(gaussian):
    class AdaptiveWalk(Walk):
        def fix(self, adaptive_state):
            pass

    with pytest.raises(TypeError, match=r"AdaptiveWalk\.fix.*must be a dm\.Sampler"):
        dm.sample(gaussian(2), AdaptiveWalk(), 10)


class ShiftChains(dm.WarmupStage):
    def start(self, population, warmup):
        return attrs.evolve(population, state=warmup.target(population.state.x + 50)), 0

    def update(self, stage_state, population, warmup):
        return population, stage_state + 1

    def ready(self, stage_state):
        return stage_state >= 17

    def report(self, stage_state):
        return {"n_updates": stage_state}


@pytest.mark.parametrize(("warmup", "length"), [(None, 17), (5, 5)])
def test_stage_moves_chains_and_ends_the_default_warmup(warmup, length, gaussian):
    ensemble = dm.Ensemble(dm.RandomWalk(0.1), stages=[ShiftChains()])
    result = dm.sample(gaussian(1, mean=50), ensemble, 10, warmup=warmup, rng=0)
    assert result.n_warmup == result.reports["n_updates"] == length
    assert result.n_evaluations == 4 * (2 + length + 10)
    assert result.draws.min() > 40
