"""What a model is given during a run, and what becomes of its answers and failures."""

import attrs
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import demetropolis as dm

pytestmark = pytest.mark.filterwarnings("ignore::demetropolis.ConvergenceWarning")


def build_tempered_sampler():
    return dm.Ensemble(dm.DifferentialEvolution(), tempering=dm.Tempering())


PRESETS = [dm.auto, dm.demc, dm.dream, dm.dream_zs, dm.mt_dream_zs, build_tempered_sampler]
PARAMETERS = {"a": stats.gamma(3, loc=100), "b": dm.Real(-3, -1, shape=2), "k": dm.Integer(1, 4)}


class SolverError(Exception):
    pass


@attrs.frozen
class LargeStepProposal(dm.Proposal):
    """Steps so long that transforms saturate."""

    space: str

    def propose(self, x, donors, rng):
        return x + rng.standard_normal(x.shape) * 10 ** rng.uniform(-1, 3.5, (len(x), 1)), 0.0


def compute_with_derived(a, b, k):
    curve = np.asarray(a)[..., None] * b
    return -np.sum((b + 2) ** 2, axis=-1), {"curve": curve, "even": k % 2 == 0}


def assert_aligned(result):
    assert result.draws.size
    assert_array_equal(result["curve"], result["a"][..., None] * result["b"])
    assert_array_equal(result["even"], result["k"] % 2 == 0)


@pytest.mark.parametrize(
    "sampler",
    [
        None,
        dm.dream_zs(search=None),
        LargeStepProposal("unconstrained"),
        LargeStepProposal("natural"),
    ],
)
def test_function_is_never_called_outside_support(sampler):
    calls = []

    def log_likelihood(p, s, k):
        calls.append((p, s, k))
        return 0.0

    # Most of these priors' mass is within rounding of a bound.
    priors = {"p": stats.beta(0.02, 0.02), "s": stats.gamma(0.01, loc=1), "k": dm.Integer(-1, 1)}
    model = dm.Model(log_likelihood, parameters=priors)
    result = dm.sample(model, sampler, 300, warmup=300, rng=1)
    p, s, k = np.transpose(calls)
    assert np.all((p > 0) & (p < 1) & (s > 1) & (s < np.inf))
    assert set(k) == {-1, 0, 1}
    assert result.n_evaluations == len(calls)


@pytest.mark.parametrize("vectorized", [False, True])
@pytest.mark.parametrize("preset", PRESETS)
def test_derived_quantities_follow_the_draws(preset, vectorized):
    model = dm.Model(compute_with_derived, parameters=PARAMETERS, vectorized=vectorized)
    first = dm.sample(model, preset(), 20, warmup=30, thin=3, keep_warmup=True, rng=1)
    longer = dm.sample(model, until=45, initial=first)
    for result in (first, first.warmup, longer, longer.warmup, longer.drop(7).thin(2)):
        assert_aligned(result)
    assert_array_equal(longer["curve"][:, :20], first["curve"])


def test_derived_quantities_cost_no_call_and_a_bare_rejection_is_valid():
    calls = []

    def log_likelihood(a, b, k):
        calls.append(a)
        return -np.inf if k == 2 else compute_with_derived(a, b, k)

    model = dm.Model(log_likelihood, parameters=PARAMETERS)
    result = dm.sample(model, dm.dream_zs(search=None), 300, warmup=50, rng=1)
    bare = dm.Model(
        lambda a, b, k: -np.inf if k == 2 else compute_with_derived(a, b, k)[0],
        parameters=PARAMETERS,
    )
    assert_aligned(result)
    assert set(result.flat("k")) == {1, 3, 4}
    assert result.failures.count == 0
    assert (
        len(calls) == dm.sample(bare, dm.dream_zs(search=None), 300, warmup=50, rng=1).n_evaluations
    )


@pytest.mark.parametrize("vectorized", [False, True])
def test_listed_exceptions_are_counted_rejections(vectorized):
    failed = []

    def log_likelihood(s):
        if np.any(s > 11):
            failed.extend([s] if np.size(s) == 1 else [])
            raise SolverError("diverged")
        return 0 * s

    parameters = {"s": stats.expon(10)}
    model = dm.Model(
        log_likelihood, parameters=parameters, vectorized=vectorized, reject=(SolverError,)
    )
    with pytest.warns(dm.ModelWarning, match="SolverError: diverged"):
        result = dm.sample(model, rng=1)
    assert result.failures.count == len(failed) > 0
    assert_array_equal(result.failures.point, np.ravel(failed[0]))
    row = result.summary()["s"]
    assert abs(row["mean"] - stats.truncexpon(1, loc=10).mean()) < 4.5 * row["mcse"]


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("fraction", [0.2, 0.9])
def test_unlisted_exception_leaves_resumable_result(preset, fraction):
    model = dm.Model(compute_with_derived, parameters=PARAMETERS)
    expected = dm.sample(model, preset(), 100, warmup=50, rng=1)
    calls, original = [], SolverError("diverged")

    def simulate_with_failures(a, b, k):
        calls.append([a, *b, k])
        if len(calls) == int(fraction * expected.n_evaluations):
            raise original
        return compute_with_derived(a, b, k)

    with pytest.raises(dm.SamplingError, match=r"(?s)diverged.*reject=\(SolverError,\)") as caught:
        dm.sample(
            dm.Model(simulate_with_failures, parameters=PARAMETERS), preset(), 100, warmup=50, rng=1
        )
    error = caught.value
    assert error.__cause__ is original
    assert_array_equal(error.point, calls[-1])
    assert f"a={calls[-1][0]:.10g}" in str(error)
    assert "the model failed" in str(error.result.summary())
    finished = dm.sample(model, until=100, initial=error.result)
    assert_array_equal(finished.draws, expected.draws)
    assert_aligned(finished)


def test_user_facing_values_are_in_constrained_space():
    model = dm.Model(compute_with_derived, parameters=PARAMETERS)
    starts = {"a": [101, 102, 103], "b": [[-2, -1.5], [-2.5, -2], [-1.2, -2.8]], "k": [1, 4, 2]}
    at_start = dm.sample(model, dm.RandomWalk(), 0, warmup=0, initial=starts, rng=1)
    assert_allclose(at_start.state.x, model.layout.pack_values(starts))

    seen, measured = [], []
    rule = dm.ESS(1e6, measures=lambda x: measured.append(x.copy()) or x[0]) | dm.MaxIterations(150)
    result = dm.sample(
        model,
        dm.dream_zs(search=None),
        rule,
        warmup=20,
        rng=1,
        callback=lambda run: seen.append(run.state.x),
    )
    assert_array_equal(np.swapaxes(seen[-150:], 0, 1), result.draws)
    assert measured
    assert {tuple(x) for x in measured} <= {tuple(x) for x in result.flat()}
    log_prior = PARAMETERS["a"].logpdf(result["a"]) - np.log(2 * 2 * 4)
    log_likelihood = compute_with_derived(result["a"], result["b"], result["k"])[0]
    assert_allclose(result.log_density, log_likelihood + log_prior)


@pytest.mark.parametrize("n_chains", [None, 50])
@pytest.mark.parametrize("preset", PRESETS)
def test_vectorized_model_sees_few_batch_shapes(preset, n_chains):
    sizes = set()

    def log_likelihood(p, m):
        sizes.add(len(p))
        return -0.5 * np.sum(m**2, axis=1)

    # Many proposals round onto p's bounds, and are taken out of their batch.
    parameters = {"p": stats.beta(0.02, 0.02), "m": dm.Real(shape=3)}
    model = dm.Model(log_likelihood, parameters=parameters, vectorized=True)
    dm.sample(model, preset(), 150, warmup=150, n_chains=n_chains, rng=1)
    assert 1 < len(sizes) <= 8
