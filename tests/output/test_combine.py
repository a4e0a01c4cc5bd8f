import attrs
import numpy as np
import pytest

import demetropolis as dm

pytestmark = pytest.mark.filterwarnings("error")


def build_normal_model(mean=0.0, sd=1.0, dimension=1):
    return dm.Model(lambda x: -0.5 * (((x - mean) / sd) ** 2).sum(1), dimension, vectorized=True)


def sample_run(seed, n=1500, model=None, n_chains=4):
    generations = dm.steps(
        model or build_normal_model(),
        dm.RandomWalk(2.4),
        n,
        warmup=100,
        n_chains=n_chains,
        rng=seed,
    )
    for _ in generations:
        pass
    return generations.result()


def test_runs_are_joined_along_the_chain_axis():
    a, b = sample_run(1), sample_run(2, n_chains=3)
    a, b = (attrs.evolve(r, derived={"y": 2 * r.draws}) for r in (a, b))
    both = dm.combine(iter([a, b]))
    assert np.array_equal(both.draws, np.concatenate([a.draws, b.draws]))
    assert np.array_equal(both.log_density, np.concatenate([a.log_density, b.log_density]))
    assert np.array_equal(both["y"], 2 * both.draws)
    assert not both.draws.flags.writeable
    assert both.n_evaluations == a.n_evaluations + b.n_evaluations
    assert both.acceptance_rate == pytest.approx(
        (4 * a.acceptance_rate + 3 * b.acceptance_rate) / 7
    )
    assert both.converged
    assert "nested R-hat" in both.diagnosis
    assert dm.combine([a]) is a
    with pytest.raises(ValueError, match="combined"):
        dm.sample(build_normal_model(), initial=both)


def test_short_runs_can_converge_together_but_agreement_is_not_enough():
    runs = [sample_run(seed, 400) for seed in range(8)]
    assert not any(r.converged for r in runs)
    assert dm.combine(runs).converged
    with pytest.warns(dm.ConvergenceWarning, match="ESS"):
        assert not dm.combine(runs[:2]).converged


@pytest.mark.parametrize("other", [build_normal_model(mean=0.5), build_normal_model(sd=2)])
def test_runs_that_converged_to_different_answers_do_not_pass(other):
    runs = [sample_run(1, 3000), sample_run(2, 3000, other)]
    assert all(r.converged for r in runs)
    with pytest.warns(dm.ConvergenceWarning, match=r"nested R-hat 1\.\d+ for x"):
        assert not dm.combine(runs).converged


def test_longer_runs_are_thinned_with_warning():
    a, b = sample_run(1, 1500), sample_run(2, 3000)
    with pytest.warns(UserWarning, match="leaves out 6,000 draws.*until=3000"):
        both = dm.combine([a, b])
    assert np.array_equal(both.draws, np.concatenate([a.draws, b.draws[:, 1::2]]))
    assert np.array_equal(both.log_density[4:], b.log_density[:, 1::2])
    assert "thinned evenly to 1,500" in both.stop_reason


def build_named_model(**parameters):
    return dm.Model(lambda **values: 0.0, parameters=parameters)


@pytest.mark.parametrize(
    ("one", "other", "message"),
    [
        (build_normal_model(), build_normal_model(dimension=2), "parameters and their shapes"),
        (
            build_named_model(a=dm.Real(0, 5)),
            build_named_model(b=dm.Real(0, 5)),
            "parameters and their shapes",
        ),
        (build_named_model(a=dm.Real(0, 5)), build_named_model(a=dm.Integer(0, 5)), "integers"),
        (
            build_named_model(a=dm.Real(0, 5)),
            build_named_model(a=dm.Real(0, 5), g=1),
            "fixed parameters",
        ),
        (
            build_named_model(a=dm.Real(0, 5), g=1),
            build_named_model(a=dm.Real(0, 5), g=2),
            "fixes 'g' at 2",
        ),
    ],
)
def test_different_models_are_refused(one, other, message):
    with pytest.raises(ValueError, match=rf"results\[1\] is of another model.*{message}"):
        dm.combine([sample_run(1, 5, one), sample_run(2, 5, other)])


def test_invalid_results_are_refused():
    a = sample_run(1, 200)
    for results, error, message in [
        ([], ValueError, "empty"),
        (a, TypeError, "list of results"),
        ([a, a.draws], TypeError, r"results\[1\] must be a dm.Result"),
        ([a, sample_run(2, 0)], ValueError, "no draws"),
        ([a, sample_run(1, 300)], ValueError, "own rng"),
        ([a, attrs.evolve(a, derived={"y": a.draws})], ValueError, "derived"),
    ]:
        with pytest.raises(error, match=message):
            dm.combine(results)
