"""Runs other samplers on the targets, and prints one JSON line per run.

    python -m benchmarks.suite.baselines BASELINE[,BASELINE] [TARGET,TARGET] [SEED,SEED]

The comparison favours the baseline: an oracle that knows the reference draws chooses its burn-in
and its stopping point. A cost of null means no accurate draws within MAX_EVALUATIONS.

Each `build_<baseline>(target, seed)` returns a function that maps a budget of evaluations to the
draws, shape `(draw, chain, d)`, and the number of evaluations per step.
"""

import json
import logging
import sys
import warnings
from pathlib import Path

import numpy as np

from benchmarks.suite.accuracy import find_oracle_cost
from benchmarks.suite.catalog import ALL_TARGETS
from benchmarks.suite.targets import index_by_name

MAX_EVALUATIONS = 1_000_000
N_BUDGET_DOUBLINGS = 4
MIN_CHAINS = 16
# The recorded costs, by target and baseline, one for each seed.
BASELINE_COSTS = json.loads(Path(__file__).with_name("baseline_costs.json").read_text())


def compute_median_cost(target_name, baseline_name):
    """Return the median recorded cost, counting a failed run as `MAX_EVALUATIONS`."""
    costs = BASELINE_COSTS[target_name][baseline_name]
    return np.median([cost or MAX_EVALUATIONS for cost in costs])


def _vectorize_density(target):
    f = target.log_density
    return lambda xs: np.nan_to_num(np.array([f(x) for x in xs]), nan=-np.inf, neginf=-np.inf)


def _build_emcee(target, seed, moves, chains_per_dimension):
    import emcee

    n = max(MIN_CHAINS, chains_per_dimension * target.dimension + 2)
    sampler = emcee.EnsembleSampler(
        n, target.dimension, _vectorize_density(target), moves=moves, vectorize=True
    )
    sampler.random_state = np.random.RandomState(seed).get_state()
    state = target.draw_starts(np.random.default_rng(seed), n)

    def run_sampler(budget):
        nonlocal state
        state = sampler.run_mcmc(
            state, budget // n - sampler.iteration, skip_initial_state_check=True
        )
        return sampler.get_chain(), n

    return run_sampler


def build_emcee_stretch(target, seed):
    return _build_emcee(target, seed, None, 4)


def build_emcee_de(target, seed):
    from emcee.moves import DEMove

    return _build_emcee(target, seed, [(DEMove(), 0.9), (DEMove(gamma0=1.0), 0.1)], 3)


def build_dime(target, seed):
    from dime_sampler import DIMEMove

    return _build_emcee(target, seed, DIMEMove(), 4)


def build_bumps_dream(target, seed):
    from bumps.dream.core import Dream
    from bumps.dream.model import LogDensity

    d = target.dimension
    n = max(MIN_CHAINS, 3 * d)
    model = LogDensity(None, np.array([[-np.inf] * d, [np.inf] * d]), [str(i) for i in range(d)])
    model.map = _vectorize_density(target)

    def run_sampler(budget):
        np.random.seed(seed)  # noqa: NPY002  (bumps uses the global generator)
        population = target.draw_starts(np.random.default_rng(seed), n)[None]
        sampler = Dream(model=model, population=population, draws=budget, alpha=0.0,
                        outlier_test="iqr", monitor=lambda *_: True)  # fmt: skip
        return sampler.sample().chains()[1], n

    return run_sampler


def build_pymc_demcz(target, seed):
    import pymc as pm
    from pymc.blocking import DictToArrayBijection

    logging.getLogger("pymc").setLevel(logging.ERROR)
    f, starts = target.log_density, target.draw_starts(np.random.default_rng(seed), 4)
    with pm.Model():
        pm.Flat("x", shape=target.dimension)
        steps = [pm.DEMetropolisZ(rng=seed * 10 + chain) for chain in range(4)]

    def run_sampler(budget):
        chains = []
        for step, x in zip(steps, starts, strict=True):
            step.delta_logp = lambda new, old: f(new) - f(old)
            step.tune = True
            step.reset_tuning()
            point, chain = DictToArrayBijection.map({"x": x}), []
            for i in range(budget // 4):
                if i == budget // 12:
                    step.stop_tuning()
                point = step.astep(point)[0]
                chain.append(point.data)
            chains.append(chain)
        return np.array(chains).swapaxes(0, 1), 4

    return run_sampler


BASELINES = index_by_name(
    build_emcee_stretch, build_emcee_de, build_dime, build_bumps_dream, build_pymc_demcz
)


def measure_cost(baseline, target, seed, max_evaluations=MAX_EVALUATIONS):
    run_sampler, budget = baseline(target, seed), max_evaluations // 2**N_BUDGET_DOUBLINGS
    while budget <= max_evaluations:
        if oracle_cost := find_oracle_cost(target, *run_sampler(budget)):
            return oracle_cost
        budget *= 2
    return None


def main():
    warnings.simplefilter("ignore")
    names = sys.argv[2].split(",") if len(sys.argv) > 2 and sys.argv[2] else ALL_TARGETS
    for name in names:
        target = ALL_TARGETS[name]()
        for baseline in sys.argv[1].split(","):
            for seed in map(int, (sys.argv[3] if len(sys.argv) > 3 else "1,2,3").split(",")):
                row = {"target": name, "baseline": baseline, "seed": seed}
                try:
                    row["cost"] = measure_cost(BASELINES[baseline], target, seed)
                except Exception as error:
                    row |= {"cost": None, "error": repr(error)[:120]}
                print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
