import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from demetropolis import diagnostics as dg


def compute_reference_curve(values):
    curve = []
    for n in range(1, len(values) + 1):
        low, high = min(values[n // 2 : n]), max(values[n // 2 : n])
        curve.append(sum(low <= value <= high for value in values[: n // 2]) / (n / 2))
    return np.array(curve)


def generate_chains(elements):
    return st.lists(elements, min_size=dg.MIN_DRAWS, max_size=70).filter(lambda x: len(set(x)) > 1)


@settings(derandomize=True, database=None, deadline=None, max_examples=100)
@given(
    generate_chains(st.integers(-3, 3))
    | generate_chains(st.floats(allow_nan=False, allow_infinity=False))
)
def test_curve_follows_the_definition(values):
    expected = compute_reference_curve(values)
    assert_array_equal(dg.coverage_curve(values), expected)
    assert dg.coverage(values) == expected[-1]


def test_long_curve_agrees_with_the_coverage_of_its_prefixes():
    walk = np.random.default_rng(0).standard_normal(30_000).cumsum()
    lengths = np.r_[100:30_000:997, 16_383:16_387, 30_000]
    assert_array_equal(
        dg.coverage_curve(walk)[lengths - 1], [dg.coverage(walk[:n]) for n in lengths]
    )


def test_marks_bracket_the_burn_in():
    # After a transient of 50 draws, the coverage is (n // 2 - 50) / (n / 2).
    chain = np.r_[np.arange(-50, 0), np.arange(1500) % 2]
    marks = dg.coverage_marks(chain)
    assert marks == (111, 1000)
    assert type(marks.last_low) is type(marks.first_high) is int
    assert dg.coverage_marks(chain, low=0.2, high=0.5) == (125, 200)


def test_high_mark_needs_a_minimum_length():
    chain = np.arange(300) % 2
    assert dg.coverage_marks(chain).first_high == 100
    assert dg.coverage_marks(chain, min_draws=20).first_high == 20
    assert dg.coverage_marks(chain[:99]).first_high is None


def test_stuck_start_does_not_reach_the_high_mark():
    assert dg.coverage_marks(np.r_[np.zeros(200), np.arange(1, 300)]).first_high is None


def test_marks_keep_the_chain_and_trailing_axes():
    steady, nonstationary, stuck = np.arange(200) % 2, np.arange(200), np.zeros(200)
    draws = np.stack([[steady, nonstationary, stuck], [nonstationary, steady, steady]], axis=2)
    marks = dg.coverage_marks(draws)
    assert marks.last_low.tolist() == [[2, 200], [200, 2], [None, 2]]
    assert marks.first_high.tolist() == [[100, None], [None, 100], [None, 100]]
    assert dg.coverage_marks([]) == (None, None)
