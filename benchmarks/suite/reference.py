"""Reference draws that are independent of the package's code: tempered SMC, then DE."""

import math

import numpy as np
from numba import njit
from scipy import special

from benchmarks.suite.targets import Target

# Empirical settings, chosen for accuracy and not for speed.
N_PARTICLES = 3000
N_PRIOR_DRAWS = 20 * N_PARTICLES
MIN_ESS, STEP_REDUCTION = 0.7 * N_PARTICLES, 0.8  # for the choice of each next temperature
N_SWEEPS_PER_TEMPERATURE = 30
N_SNAPSHOTS, N_DISCARDED_SNAPSHOTS, N_SWEEPS_PER_SNAPSHOT = 12, 4, 120
MODE_JUMP_PROBABILITY = 0.1


@njit(error_model="numpy")
def _run_de_sweeps(rng, log_likelihood, x, log_likelihoods, beta, lower, upper, n_sweeps):
    """Update the particles `x` in place by DE Metropolis steps with a log-uniform scale."""
    n, d = x.shape
    for i in np.arange(n_sweeps * n) % n:
        a, b = rng.integers(0, n), rng.integers(0, n)
        is_mode_jump = rng.random() < MODE_JUMP_PROBABILITY
        gamma = 1.0 if is_mode_jump else 3 / math.sqrt(d) * math.exp(-3 * rng.random())
        y = x[i] + gamma * (x[a] - x[b])
        if i in (a, b) or (y <= lower).any() or (y >= upper).any():
            continue
        proposed_log_likelihood = log_likelihood(y)
        if math.log(rng.random()) < beta * (proposed_log_likelihood - log_likelihoods[i]):
            x[i], log_likelihoods[i] = y, proposed_log_likelihood


def _draw_reference(log_likelihood, lower, upper):
    rng, beta = np.random.default_rng(0), 0.0
    x = rng.uniform(lower, upper, (N_PRIOR_DRAWS, len(lower)))
    log_likelihoods = np.array([log_likelihood(point) for point in x])
    while beta < 1:
        step = 1 - beta
        while (weights := special.softmax(step * log_likelihoods)) @ weights > 1 / MIN_ESS:
            step *= STEP_REDUCTION
        rows = np.searchsorted(np.cumsum(weights), (np.arange(N_PARTICLES) + 0.5) / N_PARTICLES)
        x, log_likelihoods, beta = x[rows], log_likelihoods[rows], beta + step
        _run_de_sweeps(
            rng, log_likelihood, x, log_likelihoods, beta, lower, upper, N_SWEEPS_PER_TEMPERATURE
        )
    kept = []
    for _ in range(N_SNAPSHOTS):
        _run_de_sweeps(
            rng, log_likelihood, x, log_likelihoods, 1.0, lower, upper, N_SWEEPS_PER_SNAPSHOT
        )
        kept.append(x.copy())
    return np.concatenate(kept[N_DISCARDED_SNAPSHOTS:])


def build_bounded_target(log_likelihood, bounds):
    """Return the posterior for a flat prior on `bounds`, transformed to a standard normal prior."""
    lower, upper = np.array(bounds, float).T.copy()

    @njit(error_model="numpy")
    def compute_log_density(z):
        fractions = np.array([math.erfc(-coordinate / math.sqrt(2)) / 2 for coordinate in z])
        value = log_likelihood(lower + (upper - lower) * fractions) - z @ z / 2
        return -np.inf if math.isnan(value) else value

    def compute_quantities(z):
        return lower + (upper - lower) * special.ndtr(z)

    return Target(
        len(lower),
        compute_log_density,
        _draw_reference(log_likelihood, lower, upper),
        compute_quantities,
    )
