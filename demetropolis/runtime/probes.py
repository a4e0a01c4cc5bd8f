"""Selects the stored evaluations that `model_check` repeats before a run resumes."""

import contextlib
import math
from collections.abc import Iterator, Mapping

import attrs
import numpy as np

from demetropolis.core.arrays import Array
from demetropolis.core.errors import CheckpointError
from demetropolis.evaluation.log import get_status
from demetropolis.model import Model
from demetropolis.runtime.state import RunState, Snapshot
from demetropolis.runtime.trace import TraceChunk

# Numbers of evaluations. All are empirical.
MIN_PROBES, MAX_PROBES = 4, 16
_MAX_SEARCHED_ROWS = 1000  # of the trace or the log, for extreme values


@attrs.frozen(eq=False)
class Probe:
    """A stored evaluation.

    Attributes:
        point: In natural coordinates, shape `(d,)`.
        value: The model's own value, without priors.
        derived: The derived quantities, or None if they were not stored.
        has_failed: Whether the value is -inf because the evaluation failed.
    """

    point: Array
    value: float
    derived: Mapping[str, Array] | None = None
    has_failed: bool = False


def select_probes(snapshot: Snapshot, model: Model) -> list[Probe]:
    """Return stored evaluations of every kind, interleaved so that any prefix has each kind."""
    state, references = snapshot.state, snapshot.state.references
    kinds = [list(_iterate_accepted_probes(snapshot, model))]
    if references is not None:
        kinds.append([Probe(point, -math.inf) for point in references.excluded_points[::-1]])
        # Lowest first: those are the rejected proposals.
        rows = [row for row in np.argsort(references.values) if references.values[row] > -np.inf]
        kinds.append([Probe(references.points[row], references.values[row]) for row in rows[::4]])
    kinds.append(_select_journal_probes(state))
    # A point that timed out or crashed is never repeated: it could hang or end this run.
    if state.failures.point is not None and get_status(state.failures.cause or "") == "failed":
        kinds.append([Probe(state.failures.point, -math.inf, has_failed=True)])
    return [kind[i] for i in range(MAX_PROBES) for kind in kinds if i < len(kind)][:MAX_PROBES]


def _iterate_accepted_probes(snapshot: Snapshot, model: Model) -> Iterator[Probe]:
    """Yield the first chain, extreme draws (which a new constraint excludes), and the others."""
    if not snapshot.state.populations:
        return
    chains, rows = snapshot.state.populations[0].state.natural, snapshot.rows
    chain_probes = [
        Probe(chains.x[row], chains.likelihood[row], _take_derived(chains.derived or {}, row))
        for row in range(min(len(chains), MIN_PROBES))
    ]
    yield chain_probes[0]
    for index in _find_extreme_draws(rows):
        value = rows.log_density[index] - model.log_prior(rows.x[index][None])[0]
        yield Probe(rows.x[index], value, _take_derived(rows.derived, index) or None)
    yield from chain_probes[1:]


def _find_extreme_draws(rows: TraceChunk) -> list[tuple[int, int]]:
    """Return `(row, chain)` of the draws at each parameter's minimum and maximum."""
    if not len(rows):
        return []
    stride, n_chains = math.ceil(len(rows) / _MAX_SEARCHED_ROWS), rows.x.shape[1]
    points = rows.x[::stride, :, :MAX_PROBES].reshape(len(rows.x[::stride]) * n_chains, -1)
    indices = np.column_stack([points.argmin(0), points.argmax(0)]).ravel().tolist()
    return [(index // n_chains * stride, index % n_chains) for index in dict.fromkeys(indices)]


def _select_journal_probes(state: RunState) -> list[Probe]:
    """Return the interrupted step's recent evaluations with the highest and the lowest value."""
    batches = [(entry.points, entry.outcome) for entry in state.journal]
    if state.log is not None:
        start = max(state.n_records, state.totals.n_records - _MAX_SEARCHED_ROWS)
        with contextlib.suppress(CheckpointError):  # the driver reports unreadable records
            for chunk in state.log.iterate_chunks(start, state.totals.n_records, False):
                batches.append((chunk.points, chunk.build_outcome()))
    probes = [
        Probe(points[row], value, _take_derived(outcome.derived, row) or None)
        for points, outcome in batches
        for failed_rows in [dict(outcome.failures)]
        for row, value in enumerate(outcome.values.tolist())
        if row not in failed_rows
    ]
    probes.sort(key=lambda probe: probe.value)
    return [probes[-1], probes[0]] if len(probes) > 1 else probes


def _take_derived(derived: Mapping[str, Array], index: int | tuple[int, int]) -> dict[str, Array]:
    return {name: np.asarray(values[index]) for name, values in derived.items()}
