"""ArviZ's groups for the observations of a `SimulatorModel`, from the logged outputs."""

import contextlib
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from demetropolis.core.arrays import Array
from demetropolis.core.errors import CheckpointError
from demetropolis.evaluation.log_view import EvaluationLog
from demetropolis.model.layout import AXIS_NAMES
from demetropolis.model.likelihood import Likelihood
from demetropolis.model.series_record import SeriesRecord
from demetropolis.output.protocol import ResultLike

# Each as xarray takes it: the dimensions and the values, by name.
Variables = dict[str, tuple[tuple[str, ...], Array]]

MAX_GROUP_BYTES = 2**30  # empirical: leaves an ordinary machine room for ArviZ's own copies
_VALUES_PER_BLOCK = 2**20  # empirical: 8 MiB of outputs are read at a time
_PREDICTIVE_SEED = 0  # any constant, so that the exports of one run are equal
_LIKELIHOOD_TOLERANCE = 1e-6  # empirical; absolute and relative, for rounding on another machine


def build_observation_groups(
    result: ResultLike, dims: Mapping[str, Any], coords: Mapping[str, Any]
) -> tuple[dict[str, Variables], Variables]:
    """Return the variables of each group, and their coordinates. `dims` is by series."""
    if not (records := result.layout.observations):
        return {}, {}
    coordinates: Variables = {}
    axes, observed = {}, {}
    for record in records:
        axes[record.name], labels = _build_axes(record, dims, coords, len(records) > 1)
        for name, (label_axes, values) in labels.items():
            existing = coordinates.setdefault(name, (label_axes, values))
            if existing[0] != label_axes or not np.array_equal(existing[1], values):
                raise ValueError(
                    f"dims: the series {record.name!r} has other observations along {name!r} than "
                    "an earlier series. Give the two dimensions different names."
                )
        is_missing = np.isnan(record.values)
        observed[record.name] = record.values[~is_missing] if is_missing.any() else record.values
    groups = {"observed_data": {name: (axes[name], observed[name]) for name in observed}}
    try:
        computed = _compute_groups(result, sum(values.size for values in observed.values()))
    except (LookupError, CheckpointError) as error:
        message = f"log_likelihood and posterior_predictive are left out of the export: {error}"
        warnings.warn(message, stacklevel=4)
        computed = {}
    for group, by_series in computed.items():
        groups[group] = {
            name: (
                (*AXIS_NAMES, *axes[name]),
                values.reshape(values.shape[:2] + observed[name].shape),
            )
            for name, values in by_series.items()
        }
    return groups, coordinates


def _build_axes(
    record: SeriesRecord, dims: Mapping[str, Any], coords: Mapping[str, Any], has_siblings: bool
) -> tuple[tuple[str, ...], Variables]:
    """Return the dimensions and coordinates of the observations of `record` that are not missing.

    A table with missing entries becomes one dimension, with a coordinate for each of its axes.
    """
    shape, prefix = record.values.shape, f"{record.name}_"
    stored = record.axes or tuple(("", np.arange(size)) for size in shape)
    names: Any = dims.get(record.name) or [
        (prefix * (has_siblings or name in (*AXIS_NAMES, record.name)) + name)
        if name
        else f"{prefix}dim_{axis}"
        for axis, (name, _) in enumerate(stored)
    ]
    names = (names,) if isinstance(names, str) else tuple(names)
    labels = [np.asarray(coords.get(n, own)) for n, (_, own) in zip(names, stored, strict=False)]
    if len(names) != len(shape) or tuple(map(len, labels)) != shape:
        raise ValueError(
            f"dims and coords: the series {record.name!r} has shape {shape}, missing observations "
            "included. Give it one name for each axis, and one label for each entry of an axis."
        )
    is_observed = ~np.isnan(record.values)
    if is_observed.all():
        return names, {name: ((name,), values) for name, values in zip(names, labels, strict=True)}
    axes = names if len(shape) == 1 else (f"{prefix}observation",)
    triples = zip(names, labels, np.nonzero(is_observed), strict=True)
    return axes, {name: (axes, values[indices]) for name, values, indices in triples}


def _compute_groups(result: ResultLike, n_outputs: int) -> dict[str, dict[str, Array]]:
    """Return the log likelihoods and replicated observations by series, `(chain, draw, m)`.

    Raises:
        LookupError: They are too large, or a noise model or the outputs are not available.
    """
    leading_shape, n_draws = result.log_density.shape, result.log_density.size
    if (n_bytes := n_draws * n_outputs * np.dtype(float).itemsize) > MAX_GROUP_BYTES:
        every = -(-n_bytes // MAX_GROUP_BYTES)
        raise LookupError(f"each would take {n_bytes / 2**30:.1f} GiB. Use result.thin({every}).")
    likelihood = Likelihood(tuple(r.likelihood for r in result.layout.observations), is_keyed=True)
    points, log = result.draws.reshape(n_draws, result.layout.dimension), result.evaluations
    n_inputs = points.shape[1] - sum(part.n_parameters for part in likelihood.parts)
    indices = find_draw_records(log, points, result.log_density.ravel(), n_inputs)
    terms, rng = np.empty((n_draws, n_outputs)), np.random.default_rng(_PREDICTIVE_SEED)
    replicates = {
        part.series.name: np.empty((n_draws, len(part.series.indices))) for part in likelihood.parts
    }
    # In the order of the log, so that each of its chunks is read once.
    order, block_size = np.argsort(indices, kind="stable"), _VALUES_PER_BLOCK // n_outputs + 1
    for start in range(0, n_draws, block_size):
        rows = order[start : start + block_size]
        outputs, noise_values = log.read_outputs(indices[rows]), points[rows, n_inputs:]
        assert outputs is not None
        terms[rows] = _recompute_terms(likelihood, outputs, log, indices[rows], noise_values)
        for part, arguments in likelihood.split_columns(outputs, noise_values):
            if (name := part.series.name) in replicates:
                try:
                    replicates[name][rows] = part.draw_observations(*arguments, rng)
                except NotImplementedError:
                    del replicates[name]
    pointwise = {name: terms[:, columns] for name, columns in likelihood.output_slices.items()}
    groups = {"log_likelihood": pointwise, "posterior_predictive": replicates}
    return {
        group: {name: a.reshape(*leading_shape, a.shape[1]) for name, a in arrays.items()}
        for group, arrays in groups.items()
        if arrays
    }


def _recompute_terms(
    likelihood: Likelihood, outputs: Array, log: EvaluationLog, indices: Array, noise_values: Array
) -> Array:
    """Return the pointwise log likelihood, after checking it on the first record of `indices`.

    A user's class may have changed since the run, or need attributes that could not be stored.
    """
    first, total = indices[:1], np.nan
    logged_noise = log.points[first, log.points.shape[1] - noise_values.shape[1] :]
    with contextlib.suppress(AttributeError, TypeError, ValueError):
        total = likelihood.compute_pointwise(outputs[:1], logged_noise).sum()
    expected = log.log_likelihood[first].item()
    if not abs(total - expected) <= _LIKELIHOOD_TOLERANCE * (1 + abs(expected)):
        raise LookupError(
            "the noise model does not reproduce the run's log likelihood. Its class has changed, "
            "or has attributes that cannot be stored. Resume the run with its model, then export."
        )
    return likelihood.compute_pointwise(outputs, noise_values)


def find_draw_records(
    log: EvaluationLog, points: Array, log_density: Array, n_inputs: int
) -> Array:
    """Return the index of the record that holds the outputs of each draw, shape `(n,)`.

    Args:
        log: The run's evaluations.
        points: The draws, shape `(n, d)`.
        log_density: Their log densities, which tell apart repeats of a stochastic simulator.
        n_inputs: The number of the simulator's columns. A draw that changed only noise parameters
            has no record of its own, and gets the first with these columns.

    Raises:
        LookupError: A draw has no record.
    """
    index_by_key: dict[bytes, int] = {}
    records = np.column_stack([log.points, log.log_density])
    for index in np.flatnonzero(log.log_density > -np.inf)[::-1].tolist():
        index_by_key[records[index].tobytes()] = index
        index_by_key[records[index, :n_inputs].tobytes()] = index
    indices = [
        index_by_key.get(draw.tobytes(), index_by_key.get(draw[:n_inputs].tobytes(), -1))
        for draw in np.column_stack([points, log_density])
    ]
    if -1 in indices:
        raise LookupError("result.evaluations lacks the outputs of some draws.")
    return np.array(indices, int)
