"""A changed model is refused on resuming, and an unchanged one is not, even if it is noisy."""

import itertools

import numpy as np
import pytest

import demetropolis as dm
from demetropolis.runtime import model_check


@pytest.fixture(params=["checkpoint", "result"])
def resume_with(request, tmp_path):
    """Returns a function that samples one log density, and resumes the run with another."""

    def sample_and_resume(before, after, dimension=2):
        options = {"checkpoint": tmp_path / "run.db"} if request.param == "checkpoint" else {}
        model = dm.Model(before, dimension)
        first = dm.sample(model, dm.demc_zs(search=None), 150, warmup=50, rng=1, **options)
        options = options or {"initial": first}
        return dm.sample(dm.Model(after, dimension), dm.demc_zs(search=None), 160, **options)

    return sample_and_resume


def expect_checkpoint_error(pattern):
    return pytest.raises((dm.CheckpointError, ValueError), match=pattern)


def gaussian_log_density(x):
    return -0.5 * x @ x


def truncate_below(lower, rejection=-np.inf):
    return lambda x: gaussian_log_density(x) if x[1] > lower else rejection


CHANGES = {
    "constraint removed": (truncate_below(-1), gaussian_log_density, "was -inf and is now"),
    "constraint added": (gaussian_log_density, truncate_below(-1.5), "is now -inf"),
    "penalty changed": (truncate_below(-1, -1e3), truncate_below(-1, -2.0), "was -1000 and"),
    "small change of a large value": (
        lambda x: 1e7 + gaussian_log_density(x),
        lambda x: 1e7 + gaussian_log_density(x - 0.1),
        "log density at",
    ),
    "derived value": (
        lambda x: (gaussian_log_density(x), {"forecast": 1e-9 * x}),
        lambda x: (gaussian_log_density(x), {"forecast": 1.01e-9 * x}),
        "derived quantity 'forecast'",
    ),
}


@pytest.mark.parametrize("name", CHANGES)
def test_changed_model_is_refused(resume_with, name):
    before, after, pattern = CHANGES[name]
    with expect_checkpoint_error(pattern):
        resume_with(before, after)


def test_changed_data_behind_the_same_model_object_are_refused():
    observation = np.zeros(2)
    model = dm.Model(lambda x: gaussian_log_density(x - observation), 2)
    first = dm.sample(model, dm.demc_zs(search=None), 5, warmup=5, rng=1)
    observation[0] = 1
    with expect_checkpoint_error("log density at"):
        dm.sample(model, until=10, initial=first)


def test_shifted_observation_in_noisy_model_is_refused(resume_with):
    noise = np.random.default_rng(0)

    def build_log_density(observation):
        return lambda x: gaussian_log_density(x - [observation, 0]) + noise.normal()

    with expect_checkpoint_error("noise"):
        resume_with(build_log_density(0), build_log_density(2))


NOISE = np.random.default_rng(0)
UNCHANGED = {
    "skewed noise": lambda x: gaussian_log_density(x) - NOISE.exponential(1 + x @ x / 4),
    "discrete noise": lambda x: gaussian_log_density(x) - (NOISE.random() < 0.1),
    "random -inf": lambda x: gaussian_log_density(x) if NOISE.random() < 0.8 else -np.inf,
    "ABC": lambda x: 0.0 if np.log(5 * NOISE.random()) < gaussian_log_density(x) else -np.inf,
    "random derived": lambda x: (gaussian_log_density(x), {"y": NOISE.poisson(0.2), "z": np.nan}),
    "solver rounding": lambda x: 1e7 + gaussian_log_density(x) * (1 + 1e-6 * NOISE.normal()),
    "constraint": truncate_below(0),
}


@pytest.mark.parametrize("name", UNCHANGED)
def test_unchanged_model_resumes(resume_with, name):
    NOISE.bit_generator.state = np.random.default_rng(0).bit_generator.state  # in any test order
    assert resume_with(UNCHANGED[name], UNCHANGED[name]).draws.shape[1] == 160


@pytest.mark.parametrize("seed", range(10))
def test_model_with_rare_discrete_noise_resumes(resume_with, seed):
    noise = np.random.default_rng(seed)

    def log_density(x):
        return gaussian_log_density(x) - (noise.random() < 0.1)

    assert resume_with(log_density, log_density).draws.shape[1] == 160


@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_transient_failure_warns_and_resumes(resume_with, value):
    calls = itertools.count()

    def fail_once(x):
        return value if next(calls) == 100 else gaussian_log_density(x)

    with pytest.warns(dm.ModelWarning) as caught:
        assert resume_with(fail_once, gaussian_log_density).draws.shape[1] == 160
    assert any("now returns a finite value" in str(warning.message) for warning in caught)


def test_slow_model_is_checked_with_one_batch_of_four_points(tmp_path, monkeypatch):
    monkeypatch.setattr(model_check, "_OPTIONAL_SECONDS", 0)
    batch_sizes = []

    def log_density(x):
        batch_sizes.append(len(x))
        return np.where(x[:, 0] > 0, -np.vecdot(x, x), -np.inf)

    model = dm.Model(log_density, 2, vectorized=True)
    first = dm.sample(
        model, dm.demc_zs(search=None), 50, warmup=20, rng=1, checkpoint=tmp_path / "run.db"
    )
    batch_sizes.clear()
    second = dm.sample(model, dm.demc_zs(search=None), 50, checkpoint=tmp_path / "run.db")
    assert batch_sizes == [4]
    assert second.n_evaluations == first.n_evaluations


def test_p_value_bound_is_valid_under_skewed_unequal_noise():
    rng = np.random.default_rng(0)
    samples = -rng.lognormal(size=(300, 32, 3)) * np.geomspace(0.1, 10, 32)[:, None]
    samples[rng.random(samples.shape) < 0.1] = -np.inf
    p_values = np.array([model_check.bound_exchangeability_p_value(x) for x in samples])
    assert np.mean(p_values < 0.1) <= 0.1
    shifted = rng.normal(size=(32, 7)) + 2 * np.eye(7)[0]
    assert model_check.bound_exchangeability_p_value(shifted) < 1e-5
