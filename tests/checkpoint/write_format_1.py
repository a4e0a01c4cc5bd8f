"""Defines the runs in format-1/, and writes those files that are missing, with expected values.

Run it with the first release on PYTHONPATH. The files stand for those that users have, so an
existing one is never rewritten. `NAME.json` holds what that release loaded from `NAME.db`, and
the acceptance rate that it reached when it extended the run.
"""

import contextlib
import itertools
import json
import shutil
import tempfile
import warnings
from pathlib import Path

import attrs
import numpy as np

import demetropolis as dm

FIXTURE_DIRECTORY = Path(__file__).with_name("format-1")
N_EXTENDED_DRAWS = 1000


def build_named_model(on_call):
    def log_density(mu, sigma, k, g):
        on_call()
        return -0.5 * np.sum(mu**2) - g * sigma - 0.1 * k, {"spread": sigma * mu}

    parameters = {"mu": dm.Real(shape=2), "sigma": dm.Real(0), "k": dm.Integer(1, 9), "g": 2.0}
    return dm.Model(log_density, parameters=parameters)


def build_bimodal_model(on_call):
    """Two curved modes, one truncated, so that most parts of a fitted density are stored."""

    def log_density(x):
        on_call()
        offset = abs(x[0]) - 6
        return -0.5 * (offset**2 + (2 * x[1] - offset**2) ** 2) if x[0] < 6.5 else -np.inf

    return dm.Model(log_density, bounds=[(-12, 12)] * 2)


def build_gaussian_model(on_call):
    """A standard normal, and a mode of negligible mass at (1000, 1000)."""

    def log_density(x):
        on_call()
        return max(-0.5 * x @ x, -50 - 0.5 * (x - 1000) @ (x - 1000))

    return dm.Model(log_density, 2)


def build_adaptive_sampler():
    moves = [dm.RandomWalk(), dm.AdaptiveMetropolis(covariance=np.eye(2)), dm.Independence()]
    return dm.Ensemble(dm.Scheme(moves), stages=[dm.Annealing(generations=30), dm.StuckCheck()])


def build_tempered_sampler():
    return attrs.evolve(dm.demc_zs(), tempering=dm.Tempering(rungs=3, hottest=10))


@attrs.frozen
class FixtureRun:
    """A run that stops after `until` draws per chain, or at call `interrupted_call` of its model.

    `mean` is the posterior mean of the first parameter.
    """

    build_model: object
    build_sampler: object
    options: dict
    until: object = 20
    interrupted_call: int | None = None
    mean: float = 0.0

    def build_arguments(self, on_call=lambda: None):
        """The arguments of `dm.sample`, except `until` and `checkpoint`."""
        model, sampler = self.build_model(on_call), self.build_sampler()
        return {"model": model, "sampler": sampler, "rng": 1, **self.options}


# The truncation leaves a mass of Phi(0.5) = 0.6915 at +6, and moves its mean by -phi(0.5) / that.
BIMODAL_MEAN = (-6 + 6 * 0.6915 - 0.3521) / 1.6915
OUTLIER_STARTS = np.vstack([np.random.default_rng(0).normal(size=(11, 2)), [[1000.0, 1000.0]]])
RUNS = {
    "auto": FixtureRun(build_bimodal_model, dm.auto, {"warmup": 150}, mean=BIMODAL_MEAN),
    "auto_search": FixtureRun(build_bimodal_model, dm.auto, {}, None, 90, BIMODAL_MEAN),
    "auto_warmup": FixtureRun(
        build_bimodal_model, dm.auto, {"warmup": 150}, 20, -200, BIMODAL_MEAN
    ),
    "auto_provisional": FixtureRun(build_gaussian_model, dm.auto, {}, None, -600),
    "demc": FixtureRun(build_gaussian_model, dm.demc, {"warmup": 100}),
    "demc_zs_warmup": FixtureRun(build_gaussian_model, dm.demc_zs, {}, 20, 200),
    "dream": FixtureRun(
        build_gaussian_model, dm.dream, {"warmup": 140, "initial": OUTLIER_STARTS}, 5
    ),
    "dream_zs": FixtureRun(
        build_named_model, dm.dream_zs, {"warmup": 20, "keep_warmup": True}, dm.ESS(400), 152
    ),
    "mt_dream_zs": FixtureRun(build_gaussian_model, dm.mt_dream_zs, {"warmup": 50}),
    "adaptive_warmup": FixtureRun(
        build_gaussian_model, build_adaptive_sampler, {"warmup": 300}, 20, 70
    ),
    "adaptive": FixtureRun(build_gaussian_model, build_adaptive_sampler, {"warmup": 300}),
    "tempering": FixtureRun(build_gaussian_model, build_tempered_sampler, {"warmup": 100}),
}


def write_checkpoint(run, path):
    """A negative `run.interrupted_call` counts back from the last call of the whole run."""
    calls, interrupted_call = itertools.count(1), run.interrupted_call
    if interrupted_call is not None and interrupted_call < 0:
        interrupted_call += dm.sample(**run.build_arguments(), until=run.until).n_evaluations

    def interrupt():
        if next(calls) == interrupted_call:
            raise KeyboardInterrupt

    with contextlib.suppress(KeyboardInterrupt):
        dm.sample(**run.build_arguments(interrupt), until=run.until, checkpoint=path)


def write_expected_values(run, path):
    result = dm.load(path)
    with tempfile.TemporaryDirectory() as directory:
        copy = shutil.copy(path, directory)
        extended = dm.sample(**run.build_arguments(), until=N_EXTENDED_DRAWS, checkpoint=copy)
    expected = {
        "quantities": {name: result[name].tolist() for name in result.names},
        "log_density": result.log_density.tolist(),
        "warmup": None if result.warmup is None else result.warmup.draws.tolist(),
        "n_evaluations": result.n_evaluations,
        "acceptance_rate": result.acceptance_rate,
        "extended_acceptance_rate": extended.acceptance_rate,
    }
    path.with_suffix(".json").write_text(json.dumps(expected) + "\n")


def main():
    from demetropolis.runtime.calls import Calls  # the first release's path

    warnings.simplefilter("ignore", dm.ConvergenceWarning)
    Calls._grain = 0  # journals every point, as for a slow model
    for name, run in RUNS.items():
        path = FIXTURE_DIRECTORY / f"{name}.db"
        if not path.exists():
            write_checkpoint(run, path)
        if not path.with_suffix(".json").exists():
            write_expected_values(run, path)


if __name__ == "__main__":
    main()
