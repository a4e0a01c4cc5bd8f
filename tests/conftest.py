"""Settings and fixtures for all tests."""

import os
import runpy
import subprocess
import sys
import textwrap
import warnings
from pathlib import Path

import attrs
import numpy as np
import pytest
from hypothesis import HealthCheck, settings

import demetropolis as dm

# The same examples on every run, and no limit that a busy machine could trip.
settings.register_profile(
    "repeatable",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=50,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("repeatable")

# These directories test the machinery of a run, with runs too short to converge.
SHORT_RUN_DIRECTORIES = {"checkpoint", "evaluation", "runtime"}
# A test that uses one of these compares a long run with a known answer.
STATISTICAL_FIXTURES = {"assert_mean", "posteriordb"}


def pytest_itemcollected(item):
    if STATISTICAL_FIXTURES.intersection(item.fixturenames):
        item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def _ignore_convergence_warnings_of_short_runs(request):
    if request.path.parent.name in SHORT_RUN_DIRECTORIES:
        warnings.simplefilter("ignore", dm.ConvergenceWarning)


@pytest.fixture
def posteriordb():
    """The database directory of the checkout that POSTERIORDB names; skips the test without one."""
    if not os.environ.get("POSTERIORDB"):
        pytest.skip("set POSTERIORDB to a checkout of stan-dev/posteriordb")
    return Path(os.environ["POSTERIORDB"], "posterior_database")


@pytest.fixture
def example():
    """Loads an example by name, without its main block, and gives its globals."""
    return lambda name: runpy.run_path(str(Path(__file__).parents[1] / "examples" / f"{name}.py"))


@pytest.fixture
def gaussian():
    """Makes a vectorized model of independent normals."""

    def build_model(dimension, mean=0.0, sd=1.0):
        return dm.Model(
            lambda x: -0.5 * (((x - mean) / sd) ** 2).sum(1), dimension, vectorized=True
        )

    return build_model


@pytest.fixture
def assert_mean():
    """Asserts that `(chain, draw, ...)` values have a known mean, to 4.5 standard errors."""

    def assert_close(values, expected):
        values = np.asarray(values, float).reshape(*np.shape(values)[:2], -1)
        errors = (values.mean((0, 1)) - expected) / dm.diagnostics.mcse(values)
        assert np.all(np.abs(errors) < 4.5), f"off by {errors} standard errors"

    return assert_close


@pytest.fixture
def build_named_model():
    """Makes a model with bounds and a derived quantity. `on_call()` runs at each evaluation."""

    def build_model(on_call=lambda: None, shift=0.0):
        def log_density(mu, sigma):
            on_call()
            return -0.5 * (mu - shift) ** 2 - sigma, {"product": mu * sigma}

        return dm.Model(log_density, parameters={"mu": dm.Real(), "sigma": dm.Real(lower=0)})

    return build_model


@pytest.fixture
def assert_equal_results():
    """Asserts that two results are equal, bit for bit."""

    def compare_results(actual, expected):
        np.testing.assert_array_equal(actual.draws, expected.draws, strict=True)
        np.testing.assert_array_equal(actual.log_density, expected.log_density)
        np.testing.assert_equal(dict(actual.derived), dict(expected.derived))
        for name in ("n_evaluations", "n_warmup", "stop_reason", "converged", "diagnosis"):
            assert getattr(actual, name) == getattr(expected, name), name
        assert repr(actual.moves) == repr(expected.moves)
        assert actual.failures.count == expected.failures.count
        if actual.warmup is not None:
            np.testing.assert_array_equal(actual.warmup.draws, expected.warmup.draws)

    return compare_results


@pytest.fixture
def build_custom_ensemble():
    """Makes an ensemble from classes that are defined anew each time, as in a notebook."""

    def build_ensemble(n_probes=12):
        @attrs.frozen
        class LogScale(dm.AdaptiveState):
            value: float

            def update(self, transition):
                return LogScale(self.value + 0.1 * (transition.accepted.mean() - 0.3))

        @attrs.frozen
        class Walk(dm.Proposal):
            scale: float = 0.5

            def propose(self, x, donors, rng):
                return x + self.scale * rng.spawn(1)[0].standard_normal(x.shape), 0.0

            def initial_adaptive_state(self, x):
                return LogScale(np.log(self.scale))

            def fix(self, adaptive_state):
                return Walk(np.exp(adaptive_state.value))

        @attrs.frozen
        class ProbingState:
            best: float
            updates: int = 0
            reviews: int = 0

        class ProbingStage(dm.WarmupStage):
            """Evaluates points of its own, and reopens warm-up once."""

            def start(self, population, warmup):
                found = [warmup.target(warmup.draw_starts(warmup.rng, n_probes)) for _ in range(2)]
                return population, ProbingState(max(batch.log_density.max() for batch in found))

            def update(self, state, population, warmup):
                if state.updates % 4 == 0:
                    warmup.target(warmup.draw_starts(warmup.rng, 3))
                return population, attrs.evolve(state, updates=state.updates + 1)

            def review(self, state, population, warmup):
                return attrs.evolve(state, reviews=state.reviews + 1)

            def ready(self, state):
                return state.updates >= (6 if state.reviews < 4 else 10)

            def report(self, state):
                return {"notes": state}

        return dm.Ensemble(dm.Scheme([Walk(), dm.DifferentialEvolution()]), stages=[ProbingStage()])

    return build_ensemble


@pytest.fixture
def launch_script(tmp_path):
    """Starts a script in its own session, and kills it if it outlasts the test."""
    processes = []

    def start_process(source, *arguments, launcher=(sys.executable,)):
        script = tmp_path / f"script_{len(processes)}.py"
        script.write_text(textwrap.dedent(source))
        command = [*launcher, script.name, *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        processes.append(subprocess.Popen(command, cwd=tmp_path, start_new_session=True, **pipes))
        return processes[-1]

    yield start_process
    for process in processes:
        process.kill()
        process.communicate(timeout=60)
