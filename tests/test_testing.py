import attrs
import numpy as np
import pytest

import demetropolis as dm
from demetropolis.testing import check_sampler


@attrs.frozen
class Snooker(dm.Proposal):
    """With `exponent(d)` in its Hastings ratio, where d - 1 is right."""

    exponent: object
    n_donors = 3

    def propose(self, x, donors, rng):
        anchor, first, second = donors.pick(3)
        line = x - anchor
        along = 1.7 * np.vecdot(first - second, line) / (np.vecdot(line, line) + 1e-300)
        return x + along[:, None] * line, self.exponent(x.shape[1]) * np.log(np.abs(1 + along))


@attrs.frozen
class Independent(dm.Proposal):
    hastings: bool

    def propose(self, x, donors, rng):
        y = 2 * rng.standard_normal(x.shape)
        return y, self.hastings * (y**2 - x**2).sum(1) / 8


@pytest.mark.parametrize("donors", ["archive", "live"])
@pytest.mark.parametrize("exponent", [lambda d: (d - 1) / 2, lambda d: d, lambda d: 0])
@pytest.mark.slow
def test_wrong_snooker_exponent_fails(exponent, donors):
    with pytest.raises(AssertionError, match=f"Snooker fails .* {donors} donors.*standard errors"):
        check_sampler(Snooker(exponent), donors=[donors])


@pytest.mark.slow
def test_correct_exponent_passes_and_one_dimension_hides_a_wrong_one():
    check_sampler(Snooker(lambda d: d - 1))
    check_sampler(Snooker(lambda d: (d - 1) / 2), [1])


def test_dropped_hastings_term_fails():
    check_sampler(Independent(True), [1, 2])
    with pytest.raises(AssertionError, match="Check its Hastings ratio"):
        check_sampler(Independent(False), [1, 2])


class Identity(dm.Proposal):
    def propose(self, x, donors, rng):
        return x, 0.0


class Clipped(dm.Proposal):
    space = "natural"

    def propose(self, x, donors, rng):
        y = x + rng.standard_normal(x.shape)
        return np.where((x > 0) & (y < 0), 0.5, y), 0.0


class ConstantPoint(dm.Sampler):
    def step(self, state, target, donors, rng):
        return target(np.full(state.x.shape, 1.0))


@pytest.mark.parametrize(
    ("sampler", "message"),
    [
        (Identity(), "0.0% of the chains moved"),
        (Clipped(), "standard errors"),
        (ConstantPoint(), "too low"),
    ],
)
def test_other_incorrect_samplers_fail(sampler, message):
    with pytest.raises(AssertionError, match=message):
        check_sampler(sampler)


def test_wrong_member_of_a_scheme_fails_however_rarely_it_is_drawn():
    scheme = dm.Scheme([dm.DifferentialEvolution(), Independent(False)], [1, 0.001])
    with pytest.raises(AssertionError, match="Independent fails"):
        check_sampler(scheme, [1])


def test_check_sampler_accepts_a_preset_and_scalar_options():
    check_sampler(dm.dream_zs(), 2, donors="live", n_chains=500)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sampler": dm.Snooker}, r"did you mean Snooker\(\)"),
        ({"dimensions": []}, "dimensions"),
        ({"dimensions": [0]}, "dimensions"),
        ({"donors": []}, "donors"),
        ({"donors": ["past"]}, "donors"),
        ({"generations": 0}, "generations"),
        ({"n_chains": 10}, "n_chains"),
    ],
)
def test_options_that_disable_the_check_are_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        check_sampler(**{"sampler": dm.Snooker(), **options})
