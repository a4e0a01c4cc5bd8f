"""The summary of a result: its statistics, and their text and HTML tables."""

import html
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from demetropolis import diagnostics
from demetropolis.core.arrays import Array, make_read_only_view
from demetropolis.diagnostics.ranked import compute_rank_diagnostics
from demetropolis.evaluation.log import Failures
from demetropolis.model import Layout
from demetropolis.output.failure_region import FailureRegion
from demetropolis.output.failure_report import describe_failures
from demetropolis.output.protocol import ResultLike
from demetropolis.output.selection import Names, select_quantities

# These limits keep the output legible.
_MAX_DERIVED_SIZE = 10  # elements, for a derived quantity to be summarised by default
_MAX_ROWS = 250
_MAX_MODES = 10
_MIN_MODE_WEIGHT = 1e-6  # a lighter mode, such as a local optimum far below, has no draws
_MAX_SHOWN_FIXED_SIZE = 4  # elements, for a fixed array to be shown in full
_MIN_FIXED_POINT_EXPONENT = -5  # smaller values are shown in scientific notation
_UNKNOWN_ERROR_DIGITS, _EXACT_DIGITS = 4, 10
_MAX_DIGITS = 15  # the decimal precision of a float
_DECIMALS_BY_COLUMN = {"ess_bulk": 0, "ess_tail": 0, "rhat": 3}

Table = list[list[str]]


@attrs.frozen(eq=False, repr=False, kw_only=True)
class Summary:
    """What `Result.summary` returns: it prints as text, and shows as a table in a notebook.

    Each statistic is shown down to the first digit of its own Monte Carlo standard error (MCSE).
    The data are not rounded: `summary["mu"]["mean"]`, or `summary.columns["mean"]` for all rows.
    A statistic that the draws cannot give is NaN, and is shown as a dash.

    Attributes:
        labels: One for each row: "mu", "beta[0]".
        columns: An array with one entry per row, for each of "mean", "sd", the quantiles ("5%"),
            "mcse" (that of the mean), "ess_bulk", "ess_tail" and "rhat".
        errors: The MCSE of the mean, the sd and each quantile, under the same keys.
        left_out: The derived quantities that are too large to be summarised by default.
        n_chains: The number of chains.
        n_draws: The number of draws per chain. The other attributes are as in `Result`.
    """

    labels: tuple[str, ...]
    columns: Mapping[str, Array]
    errors: Mapping[str, Array]
    left_out: tuple[str, ...]
    n_chains: int
    n_draws: int
    n_warmup: int
    n_evaluations: int
    converged: bool
    diagnosis: str
    stop_reason: str
    failures: Failures
    failure_region: FailureRegion | None = None
    n_speculative_evaluations: int = 0
    moves: tuple[Any, ...]
    modes: tuple[Any, ...]
    layout: Layout

    def __getitem__(self, label: str) -> dict[str, float]:
        """One row, by column."""
        if label not in self.labels:
            raise KeyError(f"{label!r} is not a row; see summary.labels, such as {self.labels[:3]}")
        return self._get_row(self.labels.index(label))

    def __iter__(self) -> Iterator[str]:
        return iter(self.labels)

    def to_dict(self) -> dict[str, dict[str, float]]:
        """All rows by label, as input for `pandas.DataFrame.from_dict(..., orient="index")`."""
        return {label: self._get_row(row) for row, label in enumerate(self.labels)}

    def __repr__(self) -> str:
        return "\n\n".join(
            format_text_table(part) if isinstance(part, list) else part
            for part in self._build_sections()
        )

    def _repr_html_(self) -> str:
        return "\n".join(
            format_html_table(part)
            if isinstance(part, list)
            else "<p>" + html.escape(part).replace("\n", "<br>") + "</p>"
            for part in self._build_sections()
        )

    def _get_row(self, row: int) -> dict[str, float]:
        return {name: float(values[row]) for name, values in self.columns.items()}

    def _build_sections(self) -> list[Table | str]:
        shown = range(min(len(self.labels), _MAX_ROWS))
        rows = [
            [self.labels[i], *(self._format_cell(name, i) for name in self.columns)] for i in shown
        ]
        parts: list[Table | str] = [[["", *self.columns], *rows], "\n".join(self._build_notes())]
        if len(self._select_modes()) > 1:
            parts.append(self._build_mode_table())
        if used := [move for move in self.moves if move.uses]:
            rows = [[move.name, f"{move.uses:,}", f"{move.acceptance_rate:.1%}"] for move in used]
            parts.append([["move", "generations", "accepted"], *rows])
        return parts

    def _format_cell(self, name: str, row: int) -> str:
        value = float(self.columns[name][row])
        if name in _DECIMALS_BY_COLUMN:
            return "-" if math.isnan(value) else f"{value:.{_DECIMALS_BY_COLUMN[name]}f}"
        error = float(self.errors[name][row]) if name in self.errors else value
        if error == 0 and not value.is_integer():
            # A quantile that falls on a chain's repeated point only looks exact.
            error = float(self.errors["mean"][row])
        return format_estimate(value, error)

    def _build_notes(self) -> list[str]:
        notes = []
        if (hidden := len(self.labels) - _MAX_ROWS) > 0:
            notes.append(f"{hidden:,} more rows are in summary.columns.")
        if self.left_out:
            notes.append(f"Large derived quantities are left out: summary({list(self.left_out)}).")
        if fixed := _describe_fixed_values(self.layout):
            notes.append(f"Fixed, not sampled: {', '.join(fixed)}.")
        notes += [
            f"{'Converged' if self.converged else 'NOT CONVERGED'}: {self.diagnosis}.",
            f"{_format_count(self.n_chains, 'chain')} of {_format_count(self.n_draws, 'draw')}, "
            f"after {_format_count(self.n_warmup, 'generation')} of warm-up.",
        ]
        if self.stop_reason != self.diagnosis:
            notes.append(f"Stop reason: {self.stop_reason}.")
        failures = self.failures
        failed = f"{failures.count:,} failed and rejected" if failures.count else "none failed"
        notes.append(f"{_format_count(self.n_evaluations, 'evaluation')}, {failed}.")
        notes += describe_failures(failures, self.failure_region, self.layout)
        if self.n_speculative_evaluations:
            count = _format_count(self.n_speculative_evaluations, "speculative evaluation")
            notes.append(f"Not counted above: {count} that the run did not use.")
        if (mode_count := len(self._select_modes())) > 1:
            notes.append(f"{mode_count} modes were found. The statistics above pool them.")
        return notes

    def _select_modes(self) -> list[Any]:
        """The modes whose weight is not negligible, heaviest first."""
        modes = [mode for mode in self.modes if not mode.weight < _MIN_MODE_WEIGHT]
        return sorted(modes, key=lambda mode: -mode.weight)

    def _build_mode_table(self) -> Table:
        """The modes of largest weight as columns, since there are seldom as many as parameters."""
        modes = self._select_modes()[:_MAX_MODES]
        labels = self.layout.labels[:_MAX_ROWS]
        return [
            ["mode", *(str(number + 1) for number in range(len(modes)))],
            ["weight", *(f"{mode.weight:.2g}" for mode in modes)],
            ["log density", *(f"{mode.log_density:.1f}" for mode in modes)],
            ["starts", *(str(mode.n_starts) for mode in modes)],
            *([label, *(f"{m.point[i]:.6g}" for m in modes)] for i, label in enumerate(labels)),
        ]


def build_summary(result: ResultLike, names: Names, quantiles: Sequence[float]) -> Summary:
    """The summary of `result`; see `Result.summary`."""
    left_out: tuple[str, ...] = ()
    if names is None:
        sizes = {name: math.prod(values.shape[2:]) for name, values in result.derived.items()}
        left_out = tuple(name for name, size in sizes.items() if size > _MAX_DERIVED_SIZE)
        names = [name for name in result.names if name not in left_out]
    values, labels = select_quantities(result, names)
    columns, errors = _compute_statistics(values, _read_quantiles(quantiles))
    return Summary(
        labels=tuple(labels),
        columns={name: make_read_only_view(column) for name, column in columns.items()},
        errors={name: make_read_only_view(column) for name, column in errors.items()},
        left_out=left_out,
        n_chains=values.shape[0],
        n_draws=values.shape[1],
        n_warmup=result.n_warmup,
        n_evaluations=result.n_evaluations,
        converged=result.converged,
        diagnosis=result.diagnosis,
        stop_reason=result.stop_reason,
        failures=result.failures,
        failure_region=result.failure_region,
        n_speculative_evaluations=result.n_speculative_evaluations,
        moves=result.moves,
        modes=result.modes,
        layout=result.layout,
    )


def _describe_fixed_values(layout: Layout) -> list[str]:
    """The name of each fixed parameter, with its value or shape if it is numeric."""
    descriptions = []
    for name in layout.fixed:
        value = layout.get_fixed_value(name)
        is_small = value.size <= _MAX_SHOWN_FIXED_SIZE
        descriptions.append(
            f"{name} = {value.tolist()}" if is_small else f"{name} (shape {value.shape})"
        )
    return [*descriptions, *layout.other_fixed]


def _read_quantiles(quantiles: Any) -> dict[str, float]:
    given = np.ravel(quantiles)
    if given.dtype.kind not in "iuf" or not ((given > 0) & (given < 1)).all():
        raise ValueError(
            f"quantiles must lie between 0 and 1, as in (0.025, 0.975); got {quantiles!r}"
        )
    return {f"{100 * p:g}%": p for p in given.tolist()}


def _compute_statistics(
    values: Array, quantiles: Mapping[str, float]
) -> tuple[dict[str, Array], dict[str, Array]]:
    """Compute the columns and their standard errors from `values`, `(chain, draw, k)`."""
    n_chains, n_draws, size = values.shape
    n, unknown = n_chains * n_draws, np.full(size, np.nan)
    flat = values.reshape(n, size) if n else unknown[None]
    with np.errstate(all="ignore"):  # derived quantities may be infinite
        # Centred and scaled, so that a constant is exact and no square overflows.
        origin = np.where(np.isfinite(flat[0]), flat[0], 0)
        unit = np.ptp(flat, axis=0)
        unit[~(np.isfinite(unit) & (unit > 0))] = 1
        scaled = (flat - origin) / unit
        columns = {
            "mean": origin + unit * scaled.mean(0),
            "sd": unit * scaled.std(0, ddof=1) if n > 1 else unknown,
        }
        probabilities, infinite = list(quantiles.values()), np.isinf(flat).any(0)
        points = np.quantile(flat, probabilities, 0)
        # Interpolating towards infinity gives NaN.
        points[:, infinite] = np.quantile(flat[:, infinite], probabilities, 0, method="nearest")
    columns.update(zip(quantiles, points, strict=True))
    statistics: dict[str, Any] = {"mean": "mean", "sd": "sd", **quantiles}
    errors = {name: diagnostics.mcse(values, which) for name, which in statistics.items()}
    rhat, bulk, tail = compute_rank_diagnostics(values)
    columns |= {"mcse": errors["mean"], "ess_bulk": bulk, "ess_tail": tail, "rhat": rhat}
    return columns, errors


def _format_count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def format_estimate(value: float, error: float) -> str:
    """`value` down to the first digit of its `error`, which is 0 if exact and NaN if unknown."""
    if not math.isfinite(value):
        return "-" if math.isnan(value) else f"{value}"
    if not 0 < error < math.inf:
        return f"{value + 0.0:.{_EXACT_DIGITS if error == 0 else _UNKNOWN_ERROR_DIGITS}g}"
    last_exponent = _get_decimal_exponent(float(f"{error:.0e}"))
    if value:
        last_exponent = max(last_exponent, _get_decimal_exponent(value) - _MAX_DIGITS + 1)
    value = round(value, -last_exponent) + 0.0  # adding 0 turns -0 into 0
    exponent = _get_decimal_exponent(value) if value else last_exponent
    if exponent < _MIN_FIXED_POINT_EXPONENT or last_exponent > 3:
        return f"{value:.{exponent - last_exponent}e}"
    return f"{value:.{max(-last_exponent, 0)}f}"


def _get_decimal_exponent(value: float) -> int:
    return int(f"{value:.{_MAX_DIGITS - 1}e}".partition("e")[2])


def format_text_table(rows: Sequence[Sequence[str]]) -> str:
    """A table whose first row is its header, with names to the left and numbers to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])
        for name, *cells in rows
    ]
    return "\n".join(line.rstrip() for line in lines)


def format_html_table(rows: Sequence[Sequence[str]]) -> str:
    """A table whose first row is its header, for a notebook."""

    def format_row(cells: Sequence[str], tag: str) -> str:
        name, *others = map(html.escape, cells)
        numbers = "".join(f'<{tag} style="text-align: right">{cell}</{tag}>' for cell in others)
        return f'<tr><th style="text-align: left">{name}</th>{numbers}</tr>'

    body = "".join(format_row(row, "td") for row in rows[1:])
    return f"<table><thead>{format_row(rows[0], 'th')}</thead><tbody>{body}</tbody></table>"
