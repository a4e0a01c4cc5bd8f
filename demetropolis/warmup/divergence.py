"""Detects an improper posterior from chains that diverge."""

import math

import numpy as np

from demetropolis.core.arrays import Array
from demetropolis.core.errors import ImproperPosteriorError
from demetropolis.core.stage import Warmup

_SUSPICIOUS_FACTOR = 1e10  # times the magnitude of the starting points; empirical
_PROBE_FACTOR = 2.0**200  # no proper posterior is flat over so many further decades
_MAX_MAGNITUDE = 1e150  # whose square is near overflow
_MIN_RELATIVE_THICKNESS = 1e-9  # of a sample whose parameters diverge along one line
_N_REFERENCE_STARTS = 20


def check_divergence(points: Array, warmup: Warmup) -> None:
    """Raise `ImproperPosteriorError` if the mass does not decrease where `points` are heading.

    Args:
        points: Recent unconstrained draws, shape `(n, d)`.
        warmup: Supplies the target, which is evaluated only if `points` are far beyond the starts.
    """
    model = warmup.target.model
    natural = model.to_natural(points)
    magnitudes = np.abs(natural).max(0)
    if magnitudes.max() < _SUSPICIOUS_FACTOR:
        return
    starts = model.to_natural(warmup.draw_starts(np.random.default_rng(0), _N_REFERENCE_STARTS))
    columns = np.flatnonzero(magnitudes > _SUSPICIOUS_FACTOR * np.abs(starts).max(0)).tolist()
    diverging = [
        column
        for column in columns
        if magnitudes[column] > _MAX_MAGNITUDE
        or _is_flat_beyond(natural[np.abs(natural[:, column]).argmax()], column, warmup)
    ]
    if not diverging and len(columns) > 1 and _is_degenerate(natural[:, columns]):
        diverging = list(columns)
    if diverging:
        names = ", ".join(model.layout.labels[column] for column in diverging)
        raise ImproperPosteriorError(
            f"the posterior appears improper: the chains diverge in {names}, which reached "
            f"{magnitudes[diverging].max():.1g}"
        )


def _is_flat_beyond(natural: Array, column: int, warmup: Warmup) -> bool:
    """Return True if the mass per decade of parameter `column` is no lower much further out."""
    pair = np.array([natural, natural])
    pair[1, column] *= _PROBE_FACTOR
    target = warmup.target
    near, far = target(target.model.to_unconstrained(pair, warmup.rng)).natural.log_density
    return bool(far + math.log(_PROBE_FACTOR) > near - 1)


def _is_degenerate(natural: Array) -> bool:
    """Return True if the draws lie on a line or plane to almost the floating-point precision."""
    centered = natural - natural.mean(0)
    if len(np.unique(centered[:, 0])) <= 2 * centered.shape[1]:
        return False
    sizes = np.linalg.svd(centered / np.abs(centered).max(0), compute_uv=False)
    return bool(sizes[-1] < _MIN_RELATIVE_THICKNESS * sizes[0])
