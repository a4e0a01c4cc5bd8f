"""Fixed values, and values that only look fixed."""

import statistics

import numpy as np
import pytest
from scipy import optimize, stats

import demetropolis as dm

pytestmark = pytest.mark.filterwarnings("ignore::demetropolis.ConvergenceWarning")

AMBIGUOUS = {
    "tuple": lambda: (0, 1),
    "list": lambda: [-np.inf, np.float32(1)],
    "one bound": lambda: (0, None),
    "pairs": lambda: [(0, 1), (2, None)],
    "slice": lambda: slice(0, 1),
    "dict": lambda: {"min": 0, "max": 1},
    "dict with lb": lambda: {"lb": 0, "ub": 1},
    "nested dict": lambda: {"depth": 2.0, "rate": dm.Real(0, 1)},
    "Series": lambda: pytest.importorskip("pandas").Series({"min": 0, "max": 1}),
    "spotpy": lambda: pytest.importorskip("spotpy.parameter").Uniform("mu", 0, 1),
    "Bounds": lambda: optimize.Bounds(0, 1),
    "gaussian_kde": lambda: stats.gaussian_kde([0, 1, 3]),
    "NormalDist": statistics.NormalDist,
    "list with prior": lambda: [1.0, stats.norm()],
    "lmfit": lambda: pytest.importorskip("lmfit").Parameter("mu", 0.5, min=0, max=1),
    "astropy": lambda: pytest.importorskip("astropy.modeling").Parameter("mu", default=0.5),
    "quantities": lambda: tuple([0, 1] * pytest.importorskip("astropy.units").km),
    "Interval": lambda: pytest.importorskip("pandas").Interval(0, 1),
}
UNAMBIGUOUS = {
    "number": lambda: 9.81,
    "array of two": lambda: np.array([0.0, 1.0]),
    "decreasing pair": lambda: (990, 10),
    "three numbers": lambda: (0, 1, 2),
    "two arrays": lambda: (np.zeros(3), np.ones(3)),
    "strings": lambda: ("a", "b"),
    "empty": list,
    "options": lambda: {"rtol": 1e-6},
    "module": lambda: np,
    "function": lambda: stats.norm().logpdf,
    "DataFrame": lambda: pytest.importorskip("pandas").DataFrame({"pdf": [0, 1]}),
}


def get_received_value(value):
    received = []
    parameters = {"a": dm.Real(), "mu": value}
    dm.Model(lambda a, mu: received.append(mu) or 0.0, parameters=parameters).call(np.zeros((1, 1)))
    return received[0]


@pytest.mark.parametrize("case", AMBIGUOUS)
def test_bounds_or_distribution_is_fixed_only_explicitly(case):
    value = AMBIGUOUS[case]()
    with pytest.raises(TypeError, match=r"parameters\['mu'\].*Real.*dm\.Fixed"):
        get_received_value(value)
    assert get_received_value(dm.Fixed(value)) is value


@pytest.mark.parametrize("case", UNAMBIGUOUS)
def test_other_values_are_fixed_implicitly(case):
    value = UNAMBIGUOUS[case]()
    assert get_received_value(value) is value


def test_summary_names_fixed_parameters():
    fixed = {
        "g": 9.81,
        "span": dm.Fixed((0, 10)),
        "data": np.ones(20),
        "prior": dm.Fixed(stats.norm()),
    }
    model = dm.Model(lambda **values: 0.0, parameters={"a": dm.Real(0, 1), **fixed})
    summary = dm.sample(model, dm.RandomWalk(), 5, warmup=0).summary()
    expected = "Fixed, not sampled: g = 9.81, span = [0, 10], data (shape (20,)), prior."
    assert expected in str(summary)
    assert expected in summary._repr_html_()
