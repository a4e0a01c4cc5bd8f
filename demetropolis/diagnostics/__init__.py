"""Convergence diagnostics: pure functions of arrays, for chains from any sampler.

Each takes draws of shape ``(draws,)``, ``(chain, draw)`` or ``(chain, draw, ...)``.

R-hat, ESS and MCSE pool the chains, and give a float or an array of the trailing shape.
Coverage and Geweke's score apply to each chain, so their results keep the chain axis.

Draws that are constant, not finite, or fewer than `MIN_DRAWS` per chain give NaN, for
that quantity only. Where some chains move and others are stuck, the pooled diagnostics give the
same values as R's posterior, and these can look converged: check `flaws` first.
"""

from demetropolis.diagnostics._coverage import (
    CoverageMarks,
    coverage,
    coverage_curve,
    coverage_marks,
)
from demetropolis.diagnostics._ess import ess_bulk, ess_tail
from demetropolis.diagnostics._flaws import flaws
from demetropolis.diagnostics._geweke import GewekeSeries, geweke, geweke_series
from demetropolis.diagnostics._mcse import mcse
from demetropolis.diagnostics._rhat import rhat, rhat_nested
from demetropolis.diagnostics.layout import MIN_DRAWS

__all__ = [
    "MIN_DRAWS",
    "CoverageMarks",
    "GewekeSeries",
    "coverage",
    "coverage_curve",
    "coverage_marks",
    "ess_bulk",
    "ess_tail",
    "flaws",
    "geweke",
    "geweke_series",
    "mcse",
    "rhat",
    "rhat_nested",
]
