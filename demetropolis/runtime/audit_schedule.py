"""When the stages audit the sample, and which of its draws they receive."""

import numpy as np

from demetropolis.core.arrays import Rng
from demetropolis.core.run import Run
from demetropolis.core.stage import AuditedSample
from demetropolis.runtime.state import RunState

_MIN_DRAWS = 1000  # fewer cannot pass `Converged()`
_MAX_DRAWS, _MIN_DRAWS_PER_CHAIN = 4000, 8  # thinning keeps at least this many of each


def is_audit_due(state: RunState) -> bool:
    """Return True if the last generation made the number of draws per chain a power of two."""
    phase = state.phase
    n_draws = state.n_rows - phase.first_row
    return (
        n_draws & (n_draws - 1) == 0
        and state.generation - phase.n_warmup == n_draws * phase.thin
        and n_draws * len(state.populations[0].state) >= _MIN_DRAWS
    )


def select_audited_sample(run: Run, is_converged: bool, rng: Rng) -> AuditedSample:
    """Return evenly spaced draws of `run`. `rng` places integers within their cells."""
    n_chains, n_draws, _ = run.draws.shape
    stride = max(1, min(n_chains * n_draws // _MAX_DRAWS, n_draws // _MIN_DRAWS_PER_CHAIN))
    points = run.model.to_unconstrained(run.draws[:, ::stride], rng)
    is_finite = np.isfinite(points).all((0, 2))  # a draw can round onto a bound
    points = points[:, is_finite]
    log_density = run.log_density[:, ::stride][:, is_finite] + run.model.log_jacobian(points)
    return AuditedSample(points, log_density, n_draws, is_converged)
