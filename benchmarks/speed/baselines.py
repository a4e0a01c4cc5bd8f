"""Other samplers on the standard normal model. Each `prepare_` returns the call to time."""

import logging
import math
import types

import numpy as np

from benchmarks.speed.timing import compute_log_densities, compute_log_density


def _get_batch_density(vectorized):
    return (
        compute_log_densities
        if vectorized
        else lambda x: np.array([compute_log_density(point) for point in x])
    )


def prepare_emcee(size, vectorized, generations):
    """emcee's DEMove."""
    from emcee import EnsembleSampler, moves

    def run_baseline():
        function = compute_log_densities if vectorized else compute_log_density
        sampler = EnsembleSampler(*size, function, moves=moves.DEMove(), vectorize=vectorized)
        sampler.run_mcmc(size.draw_starts(), generations)

    return run_baseline


def prepare_minimal_loop(size, vectorized, generations):
    """A lower bound for NumPy code: DE on a fixed archive, with no noise, snooker move or check."""
    n, d = size
    density, gamma = _get_batch_density(vectorized), 2.38 / math.sqrt(2 * d)

    def run_baseline():
        rng, x, draws = np.random.default_rng(1), size.draw_starts(), np.empty((generations, n, d))
        archive, log_density = rng.standard_normal((1000, d)), density(x)
        for generation in range(generations):
            pair = archive.take((len(archive) * rng.random((2, n))).astype(int), 0)
            proposed = x + gamma * (pair[0] - pair[1])
            proposed_log_density = density(proposed)
            accepted = rng.standard_exponential(n) > log_density - proposed_log_density
            x = draws[generation] = np.where(accepted[:, None], proposed, x)
            log_density = np.where(accepted, proposed_log_density, log_density)

    return run_baseline


def prepare_bumps(size, vectorized, generations):
    """bumps' DREAM, without its outlier test."""
    from bumps.dream.core import Dream

    model = types.SimpleNamespace(
        map=_get_batch_density(vectorized),
        labels=[f"x{index}" for index in range(size.dimension)],
        bounds=np.tile([[-np.inf], [np.inf]], size.dimension),
    )
    options = {"draws": size.n_chains * generations, "burn": 0, "outlier_test": "none"}
    return lambda: Dream(
        model=model, population=size.draw_starts()[None], monitor=lambda *_: True, **options
    ).sample()


def prepare_pymc(size, vectorized, generations):
    """PyMC's DEMetropolisZ, on its own compiled density. It runs chains in turn: this is one."""
    import pymc as pm

    logging.getLogger("pymc").setLevel(logging.ERROR)
    with pm.Model() as model:
        pm.Normal("x", shape=size.dimension)
        step = pm.DEMetropolisZ()
    quiet = {"progressbar": False, "compute_convergence_checks": False}
    return lambda: pm.sample(
        size.n_chains * generations, tune=0, chains=1, cores=1, step=step, model=model,
        random_seed=1, return_inferencedata=False, **quiet,
    )  # fmt: skip


def prepare_numpyro(size, vectorized, generations):
    """NumPyro's AIES, with the density and the whole loop compiled by JAX in double precision."""
    import jax
    from numpyro.infer import AIES, MCMC

    jax.config.update("jax_enable_x64", True)

    @jax.jit  # else every run traces and compiles its loop again
    def draw_samples(key, starts):
        mcmc = MCMC(
            AIES(potential_fn=lambda x: 0.5 * x @ x), num_warmup=0, num_samples=generations,
            num_chains=size.n_chains, chain_method="vectorized", progress_bar=False,
        )  # fmt: skip
        mcmc.run(key, init_params=starts)
        return mcmc.get_samples()

    return lambda: draw_samples(jax.random.PRNGKey(1), size.draw_starts()).block_until_ready()
