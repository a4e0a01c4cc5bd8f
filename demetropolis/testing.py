"""A check that a sampler leaves known targets unchanged."""

import itertools
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import numpy as np

from demetropolis.core.arrays import Array, Rng
from demetropolis.core.errors import ConvergenceWarning
from demetropolis.core.sampler import Sampler
from demetropolis.core.validation import check_count, check_instance
from demetropolis.ensemble.archive import Archive
from demetropolis.ensemble.ensemble import Ensemble
from demetropolis.model import Model
from demetropolis.sampling import sample

_MAX_STANDARD_ERRORS = 4.75  # a correct sampler then fails about one call in 2,000
_MIN_CHAINS = 100  # for the statistics to be about normal
_MIN_MOVED_FRACTION = 0.05
_WARMUP_CHAINS, _WARMUP_GENERATIONS = 32, 60  # any adapted kernel must be exact, so few suffice
_ARCHIVE_POINTS_PER_CHAIN = 4


@attrs.frozen
class _Target:
    """A model whose points are a known, invertible function of standard normals."""

    name: str
    model: Model
    from_normal: Callable[[Array], Array]
    to_normal: Callable[[Array], Array]


def _generate_targets(d: int) -> Iterator[_Target]:
    factor = np.linalg.cholesky(0.5 + 0.5 * np.eye(d)) * np.linspace(1, 2, d)[:, None]
    inverse = np.linalg.inv(factor)

    def whiten_points(x: Array) -> Array:
        return np.asarray((x - 1) @ inverse.T)

    def gaussian_log_density(x: Array) -> Array:
        return np.asarray(-0.5 * np.sum(whiten_points(x) ** 2, axis=1))

    def lognormal_log_density(x: Array) -> Array:
        logs = np.log(np.where(x > 0, x, 1.0))
        return np.where((x > 0).all(1), -np.sum(2 * logs**2 + logs, axis=1), -np.inf)

    plain = Model(gaussian_log_density, d, vectorized=True)
    yield _Target("correlated Gaussian", plain, lambda z: 1 + z @ factor.T, whiten_points)
    for name, bounds in (("skewed target", None), ("bounded target", [(0, None)] * d)):
        model = Model(lognormal_log_density, d, bounds=bounds, vectorized=True)
        yield _Target(name, model, lambda z: np.exp(z / 2), lambda x: 2 * np.log(x))


def _generate_statistics(z: Array) -> Iterator[tuple[str, Array, float]]:
    """Yield (name, values, standard deviation) of zero-mean functions of `z`, shape `(n, d)`."""
    d = z.shape[1]
    yield "the variance of all parameters", (z**2 - 1).sum(1), math.sqrt(2 * d)
    yield "the mean of all parameters", z.sum(1), math.sqrt(d)
    for j in range(d):
        yield f"the mean of x[{j}]", z[:, j], 1.0
        yield f"the variance of x[{j}]", z[:, j] ** 2 - 1, math.sqrt(2)
        if j:
            yield f"the correlation of x[{j - 1}] and x[{j}]", z[:, j - 1] * z[:, j], 1.0


def check_sampler(
    sampler: Sampler | Ensemble,
    dimensions: int | Sequence[int] = (1, 2, 5),
    *,
    donors: str | Sequence[str] = ("archive", "live"),
    n_chains: int = 4000,
    generations: int = 40,
    rng: Any = 0,
) -> None:
    """Raises `AssertionError` unless `sampler` leaves known targets unchanged.

    Many chains start from exact draws of a correlated Gaussian, a skewed target and a bounded
    one. If the sampler is correct they are exact draws after every generation, so their means,
    variances and correlations must stay within Monte Carlo error. They must also move. A sampler
    that adapts is first warmed up on other chains, and the adapted one is checked. The members of
    a scheme are also checked alone, since a rare one may never be drawn.

    Args:
        sampler: A sampler, or an ensemble whose sampler is to be checked.
        dimensions: The dimensions to try. Many errors vanish in one dimension.
        donors: The kinds of donors to try: "archive" and "live".
        n_chains: More chains detect smaller errors.
        generations: More generations let a small error accumulate.
        rng: The seed.
    """
    sampler = sampler.sampler if isinstance(sampler, Ensemble) else sampler
    check_instance("sampler", sampler, Sampler)
    donor_sources = [donors] if isinstance(donors, str) else list(donors)
    if not donor_sources or set(donor_sources) - {"archive", "live"}:
        raise ValueError(f'donors must be "archive", "live" or a list of both; got {donors!r}')
    sizes = [check_count("dimensions", d) for d in np.ravel(dimensions).tolist()]
    if not sizes:
        raise ValueError("dimensions must contain at least one dimension to try")
    size = check_count("n_chains", n_chains, _MIN_CHAINS), check_count("generations", generations)
    generator, moves = np.random.default_rng(rng), sampler.moves()
    targets = [target for d in sizes for target in _generate_targets(d)]
    for part, target in itertools.product([*moves, sampler] if moves[1:] else [sampler], targets):
        for donor_source in donor_sources if part.n_donors else donor_sources[:1]:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", ConvergenceWarning)
                starts, ends = _run_from_exact_draws(part, target, donor_source, *size, generator)
            moved_fraction = (ends != starts).any(1).mean()
            error = _describe_discrepancy(target.to_normal(ends))
            if part is sampler and moved_fraction < _MIN_MOVED_FRACTION:
                error = (
                    f"only {moved_fraction:.1%} of the chains moved in {generations} generations"
                )
            if error:
                source = f", with {donor_source} donors" if part.n_donors else ""
                raise AssertionError(
                    f"{part.label} fails on the {target.name} in {ends.shape[1]}-D{source}: {error}"
                )


def _run_from_exact_draws(
    sampler: Sampler, target: _Target, donor_source: str, n_chains: int, generations: int, rng: Rng
) -> tuple[Array, Array]:
    """Return exact draws and the points after `generations`, each of shape `(n_chains, d)`."""
    model, d = target.model, target.model.dimension

    def draw_exact(rng: Rng, n: int) -> Array:
        return target.from_normal(rng.standard_normal((n, d)))

    options: dict[str, Any] = {"rng": rng, "progress": False}
    if any(
        move.initial_adaptive_state(draw_exact(rng, _WARMUP_CHAINS)) is not None
        for move in sampler.prepare(model).moves()
    ):
        size: dict[str, Any] = {"warmup": _WARMUP_GENERATIONS, "n_chains": _WARMUP_CHAINS}
        adapted = sample(model, sampler, 0, initial=draw_exact, **size, **options).sampler
        assert adapted is not None
        sampler = adapted
    starts = draw_exact(rng, n_chains)
    # A small archive with the chains' own starts would correlate each chain with its donors.
    ensemble = Ensemble(sampler, Archive() if donor_source == "archive" else None)
    initial = np.concatenate([starts, draw_exact(rng, _ARCHIVE_POINTS_PER_CHAIN * n_chains)])
    run = sample(
        model,
        ensemble,
        1,
        warmup=0,
        thin=generations,
        n_chains=n_chains,
        initial=initial,
        **options,
    )
    return starts, run.draws[:, -1]


def _describe_discrepancy(z: Array) -> str | None:
    """Describe how `z`, shape `(n, d)`, differs from standard normal draws; None if it does not."""
    errors = {
        name: values.sum() / (sd * math.sqrt(len(z)))
        for name, values, sd in _generate_statistics(z)
    }
    name = max(errors, key=lambda name: abs(errors[name]))
    if abs(errors[name]) > _MAX_STANDARD_ERRORS:
        return (
            f"{name} is {abs(errors[name]):.1f} Monte Carlo standard errors too "
            f"{'high' if errors[name] > 0 else 'low'}. Check its Hastings ratio."
        )
    return None
