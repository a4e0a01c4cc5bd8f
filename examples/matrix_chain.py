"""Estimates the mixing time of a random walk over integer matrices.

The walk keeps the row and column sums of a 30 x 10 matrix (Canon, El Sayah and Héam 2018,
arXiv:1803.08121). Six measures of the matrix are monitored by coverage and by Geweke's test.
Writes three figures to the current directory.
"""

import warnings

import attrs
import numpy as np

import demetropolis as dm
from demetropolis.output.diagnostic_plots import plot_coverage, plot_geweke, plot_measures

N_ROWS, N_COLUMNS, N_STEPS = 30, 10, 30_000

# Every matrix that the move can reach is equally likely.
model = dm.Model(lambda x: 0.0, dimension=N_ROWS * N_COLUMNS)


@attrs.frozen
class Shift(dm.Proposal):
    """Adds to one diagonal of a 2 x 2 submatrix what it takes from the other."""

    def propose(self, x, donors, rng):
        proposed = x.copy()
        for m in proposed.reshape(-1, N_ROWS, N_COLUMNS):
            u = rng.random(5).tolist()
            (i, j), (p, q) = (
                select_index_pair(N_ROWS, *u[:2]),
                select_index_pair(N_COLUMNS, *u[2:4]),
            )
            min_shift, max_shift = -min(m[i, p], m[j, q]), min(m[i, q], m[j, p])
            shift = min_shift + int(u[4] * (max_shift - min_shift + 1))
            m[i, p] += shift
            m[j, q] += shift
            m[i, q] -= shift
            m[j, p] -= shift
        return proposed, 0.0  # symmetric: the reverse move has as many choices


def select_index_pair(n, u, v):
    """Return two different indices below `n`, from the uniform numbers `u` and `v`."""
    first = int(u * n)
    return first, (first + 1 + int(v * (n - 1))) % n


# Each measure takes one draw, as a stopping rule gives it, or many at once.
def get_rows(x):
    return x.reshape(*x.shape[:-1], N_ROWS, N_COLUMNS)


def get_columns(x):
    return get_rows(x).swapaxes(-1, -2)


def compute_mean_cv(vectors):
    n, total = vectors.shape[-1], vectors.sum(-1)
    variance = (np.vecdot(vectors, vectors) - total**2 / n) / (n - 1)
    return (np.sqrt(variance) * n / total).mean(-1)


def compute_mean_correlation(vectors):
    """Return the mean correlation over all pairs of `vectors` that are not constant."""
    centred = vectors - vectors.mean(-1, keepdims=True)
    norms = np.sqrt(np.vecdot(centred, centred))
    total = (centred / np.maximum(norms, 1e-9)[..., None]).sum(-2)
    n = (norms > 0).sum(-1)
    return (np.vecdot(total, total) - n) / (n * (n - 1))


def compute_chi_squared(x):
    m = get_rows(x)
    products = m.sum(-1, keepdims=True) * m.sum(-2, keepdims=True)
    return x.sum(-1) * ((m * m / products).sum((-1, -2)) - 1)


MEASURES = {
    "sd": lambda x: x.std(-1, ddof=1),
    "CV of rows": lambda x: compute_mean_cv(get_rows(x)),
    "CV of columns": lambda x: compute_mean_cv(get_columns(x)),
    "correlation of rows": lambda x: compute_mean_correlation(get_rows(x)),
    "correlation of columns": lambda x: compute_mean_correlation(get_columns(x)),
    "chi-squared": compute_chi_squared,
}


def run_walk(seed, steps=N_STEPS, warmup=0):
    """Run one chain from a random matrix of rank one, and check the move's invariants."""
    rng = np.random.default_rng(seed)
    start = np.outer(rng.integers(1, 11, N_ROWS), rng.integers(1, 11, N_COLUMNS))
    with warnings.catch_warnings():
        # The 300 entries mix far more slowly than the measures, and are not of interest.
        warnings.simplefilter("ignore", dm.ConvergenceWarning)
        result = dm.sample(
            model, Shift(), steps, warmup=warmup, n_chains=1, initial=start.ravel(), rng=rng
        )
    matrices = get_rows(result.draws[0])
    assert (matrices.sum(1) == start.sum(0)).all()
    assert (matrices.sum(2) == start.sum(1)).all()
    assert (matrices == np.abs(matrices.round())).all()
    return result


def compute_measures(result):
    """Return the measures at every draw, shape `(chain, draw, measure)`."""
    chunks = np.array_split(result.draws, 100, axis=1)  # chunks that fit in the cache
    return np.hstack([np.stack([f(x) for f in MEASURES.values()], axis=-1) for x in chunks])


def print_marks(values):
    print(f"{'':24}{'last coverage <= 0.1':<44}first coverage >= 0.9")
    marks = dm.diagnostics.coverage_marks(values)
    for k, name in enumerate(MEASURES):
        line = f"{name:24}"
        for lengths in marks:
            ordered = sorted(lengths[:, k], key=lambda n: n or np.inf)
            line += "".join(f"{n!s:6}" for n in lengths[:, k])
            line += f"median {ordered[len(ordered) // 2]!s:7}"
        print(line)


if __name__ == "__main__":
    values = np.vstack([compute_measures(run_walk(seed)) for seed in range(1, 6)])
    print("Five seeds; every draw has the margins of its start, and integer entries.")
    print_marks(values)

    names = list(MEASURES)
    plot_measures(values[:1], names).savefig("matrix_chain_measures.png")
    plot_coverage(values[:1], names).savefig("matrix_chain_coverage.png")
    plot_geweke(values[:1, :20_000], names, bins=41).savefig("matrix_chain_geweke.png")

    result = run_walk(1, steps=1000, warmup=dm.Coverage(measures=MEASURES))
    print(f"Coverage of all six measures ended a warm-up after {result.n_warmup:,} steps.")
