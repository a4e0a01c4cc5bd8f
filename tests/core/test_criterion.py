import numpy as np
import pytest

import demetropolis as dm

pytestmark = pytest.mark.filterwarnings("ignore::demetropolis.ConvergenceWarning")


class Enough(dm.StoppingCriterion):
    def __init__(self, limit):
        self.limit = limit

    def should_stop(self, run):
        return run.iteration >= self.limit


@pytest.mark.parametrize(
    ("rule", "length"),
    [
        (Enough(7), 7),
        (Enough(7) & Enough(9), 9),
        (Enough(7) | Enough(9), 7),
        (Enough(3) & Enough(9) | Enough(6), 6),
        ((lambda run: run.iteration == 4) | Enough(9), 4),
        (lambda run: run.iteration == 4, 4),
    ],
)
def test_rule_ends_either_phase(rule, length, gaussian):
    result = dm.sample(gaussian(2), dm.demc_zs(search=None), rule, warmup=rule, rng=0)
    assert result.draws.shape[1] == result.n_warmup == length
    assert f"at iteration {length}" in result.stop_reason
    assert not result.converged


def test_rules_combine_only_with_rules_and_by_operators():
    with pytest.raises(TypeError, match="not with `and`"):
        _ = Enough(1) and Enough(2)
    with pytest.raises(TypeError, match="MaxIterations"):
        Enough(1) | 100


def test_rule_receives_the_returned_draws_in_constrained_space():
    seen = []

    def should_stop(run):
        seen.append((run.draws, run.log_density, run.n_evaluations, run.model))
        assert not run.draws.flags.writeable
        assert not run.log_density.flags.writeable
        return run.iteration >= 10

    model = dm.Model(lambda x: -x[0], bounds=[(100, 101)])
    result = dm.sample(model, dm.demc_zs(search=None), should_stop, warmup=20, thin=2, rng=0)
    np.testing.assert_equal(
        seen[-1], (result.draws, result.log_density, result.n_evaluations, model)
    )
    assert result.draws.min() > 100
