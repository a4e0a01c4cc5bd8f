"""What a run returns."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from demetropolis.core.arrays import Array, make_read_only_view
from demetropolis.core.criterion import StopCause, Verdict
from demetropolis.core.errors import CheckpointError
from demetropolis.core.sampler import Sampler
from demetropolis.core.state import State
from demetropolis.core.validation import check_count
from demetropolis.evaluation.log import Failures
from demetropolis.evaluation.log_view import EvaluationLog
from demetropolis.model import Layout
from demetropolis.output.failure_region import FailureRegion, find_failure_region
from demetropolis.output.selection import Names, select_quantities
from demetropolis.output.summary import Summary, build_summary
from demetropolis.runtime.state import RunState, Snapshot
from demetropolis.stopping.converged import Converged
from demetropolis.stopping.series import Series

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from xarray import DataTree

    from demetropolis.output.export import Dims

_MAX_FAILURE_PARAMETERS = 72  # two in each of the 36 panels that a plot shows by default


def apply_objection(verdict: Verdict, reports: Mapping[str, Any]) -> Verdict:
    """Return `verdict`, or a negative one if `reports` has an objection from a warm-up stage."""
    return Verdict(False, reports["objection"]) if "objection" in reports else verdict


@attrs.frozen
class MoveStatistics:
    """The statistics of one move after warm-up.

    Attributes:
        name: Its label.
        uses: The generations in which it ran.
        acceptance_rate: The fraction of its proposals that were accepted; NaN if it never ran.
    """

    name: str
    uses: int
    acceptance_rate: float


@attrs.frozen(eq=False)
class BestPoint:
    """The point of highest log density that a run evaluated. `best["mu"]` is one of its values.

    Attributes:
        point: `(dimension,)`, in the user's units.
        log_density: The model's value there, plus the declared priors.
        values: The free parameters by name.
    """

    point: Array
    log_density: float
    values: Mapping[str, Any]

    def __getitem__(self, name: str) -> Any:
        if name not in self.values:
            raise KeyError(
                f"{name!r} is not a free parameter. The best point has no derived quantities, "
                "since the search for modes discards them: call the model's function at it"
            )
        return self.values[name]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        """The point, so that `initial=result.best` starts a run there."""
        return np.array(self.point, dtype)


@attrs.frozen(eq=False, repr=False, kw_only=True)
class Result:
    """The draws of a run, and how it went. Arrays are read-only, and in the user's units.

    Attributes:
        draws: `(chain, draw, dimension)`.
        log_density: `(chain, draw)`: the model's value plus the declared priors.
        derived: What the model returned beside its density, by name: `(chain, draw, ...)`.
        layout: The parameters' names and shapes.
        converged: Whether a statistical rule ended the run, or else the draws pass `Converged()`.
        diagnosis: The statistics behind `converged`.
        stop_reason: What ended the run, in words.
        stop_cause: The same as a code: "criterion", "default_limit", "memory_limit",
            "improper_posterior", "interrupted", "error" or "unfinished".
        n_evaluations: The points given to the model, warm-up included.
        failures: Those of them that were rejected for NaN, a listed exception, a timeout or a
            crash: their `count`, and `groups` by cause.
        evaluations: The log of all those points, with their values, statuses and durations.
        n_speculative_evaluations: Further evaluations, which workers made ahead of time and the
            run did not use. They are not in the log.
        n_warmup: The generations of warm-up.
        warmup: Warm-up as a result of its own, with `keep_warmup=True`; else None.
        moves: Uses and acceptance rate for each move.
        reports: What the warm-up stages and tempering did, by name.
        sampler: The sampler as warm-up left it.
        state: All that the run needs in order to resume.
        continuation: The state with the recorded rows, from which `initial=result` resumes.
        best_evaluations: The candidates for `best` that the run recorded beside its draws.
        judged_by: The rule that assesses the draws again after `drop` or `thin`.
    """

    draws: Array
    log_density: Array
    derived: Mapping[str, Array]
    layout: Layout
    converged: bool
    diagnosis: str
    stop_reason: str
    stop_cause: str = StopCause.CRITERION.value
    n_evaluations: int
    failures: Failures
    evaluations: EvaluationLog = attrs.field(
        default=attrs.Factory(lambda self: EvaluationLog(self.layout), takes_self=True)
    )
    n_speculative_evaluations: int = 0
    n_warmup: int = 0
    warmup: "Result | None" = None
    moves: tuple[MoveStatistics, ...] = ()
    reports: Mapping[str, Any] = attrs.field(factory=dict)
    sampler: Sampler | None = None
    state: RunState | None = None
    continuation: Snapshot | None = None
    best_evaluations: tuple[State, ...] = ()
    judged_by: Converged = attrs.field(factory=Converged)

    def __getitem__(self, name: str) -> Array:
        """A parameter or a derived quantity, `(chain, draw, ...)`."""
        if name in self.layout.names:
            return make_read_only_view(self.layout.unpack_points(self.draws)[name])
        if name in self.derived:
            return self.derived[name]
        if name in self.layout.fixed:
            value = self.layout.get_fixed_value(name)
            return np.broadcast_to(value, self.log_density.shape + value.shape)
        raise KeyError(f"{name!r} is not in the result; it has {', '.join(self.names)}")

    def __contains__(self, name: object) -> bool:
        return name in self.names or name in self.layout.fixed

    @property
    def names(self) -> tuple[str, ...]:
        """The free parameters in the user's order, then the derived quantities."""
        return (*self.layout.names, *self.derived)

    @property
    def acceptance_rate(self) -> float:
        """The fraction of all proposals after warm-up that were accepted."""
        used = [move for move in self.moves if move.uses]
        total = sum(move.uses for move in used)
        return sum(m.uses * m.acceptance_rate for m in used) / total if total else float("nan")

    @property
    def modes(self) -> tuple[Any, ...]:
        """The modes that warm-up found, if it looked for any.

        Each has a `point` in the user's units, a `log_density`, a `weight` and `n_starts`.
        """
        return tuple(self.reports.get("modes", ()))

    @property
    def best(self) -> BestPoint:
        """The best point that the run evaluated, including rejected proposals and warm-up."""
        candidates = [(mode.log_density, mode.point) for mode in self.modes]
        parts = [(part.log_density, part.draws) for part in (self, self.warmup) if part is not None]
        parts += [(state.log_density, state.x) for state in self.best_evaluations]
        if self.state is not None:
            parts.append((self.state.log_density, self.state.x))
        for log_density, points in parts:
            if log_density.size:
                index = np.unravel_index(log_density.argmax(), log_density.shape)
                candidates.append((log_density[index], points[index]))
        if not candidates:
            raise ValueError("this result has no draws, and so no best point")
        highest, point = max(candidates, key=lambda pair: pair[0])
        point = make_read_only_view(np.array(point))
        values = {name: value[()] for name, value in self.layout.unpack_points(point).items()}
        return BestPoint(point, float(highest), values)

    @property
    def failure_region(self) -> FailureRegion | None:
        """Where failures cut off part of the posterior; None if they are scattered or far out.

        It has a `description`, a failed `point`, and a parameter's `label`, `lower` and `upper`.
        It is None too if the log cannot be read.
        """
        if not self.failures.count:
            return None
        try:
            return find_failure_region(self.evaluations, self.draws, self.log_density, self.layout)
        except CheckpointError:
            return None

    def flat(self, name: str | None = None) -> Array:
        """The draws, or one quantity, with one chain after another: `(chain * draw, ...)`."""
        values = self.draws if name is None else self[name]
        return make_read_only_view(values.reshape(self.log_density.size, *values.shape[2:]))

    def drop(self, n: int) -> "Result":
        """A result without each chain's first `n` draws. It is reassessed, and cannot resume."""
        if (n := check_count("n", n, least=0)) > self.draws.shape[1]:
            raise ValueError(f"n is {n}, but each chain has only {self.draws.shape[1]} draws")
        return self._select_draws(slice(n, None))

    def thin(self, every: int) -> "Result":
        """A result with one draw in `every`. It is reassessed, and cannot resume."""
        every = check_count("every", every)
        return self._select_draws(slice(every - 1, None, every))

    def _select_draws(self, kept: slice) -> "Result":
        draws = self.draws[:, kept]
        moving = self.acceptance_rate != 0
        verdict = self.judged_by.assess(Series.of_draws(draws, self.layout, moving))
        verdict = apply_objection(verdict, self.reports)
        return attrs.evolve(
            self,
            draws=draws,
            log_density=self.log_density[:, kept],
            derived={name: values[:, kept] for name, values in self.derived.items()},
            converged=verdict.converged,
            diagnosis=verdict.reason,
            state=None,
            continuation=None,
        )

    def summary(
        self, names: Names = None, *, quantiles: Sequence[float] = (0.05, 0.5, 0.95)
    ) -> Summary:
        """Mean, sd, quantiles, MCSE, ESS and R-hat by name, and how the run went.

        Args:
            names: Names ("beta") or labels ("beta[0]"). By default the parameters, and the derived
                quantities of up to 10 elements.
            quantiles: The probabilities of the quantiles.
        """
        return build_summary(self, names, quantiles)

    def to_xarray(
        self,
        *,
        dims: "Dims | None" = None,
        coords: Mapping[str, Any] | None = None,
        log_likelihood: str | Iterable[str] = (),
    ) -> "DataTree":
        """The result as a tree with ArviZ's groups, which `to_netcdf` can write.

        `posterior` holds parameters and derived quantities, `sample_stats` the log density as
        `lp`, and `constant_data` the fixed values. Warm-up has the same groups, as `warmup_...`.

        A `SimulatorModel` adds `observed_data`, `log_likelihood` and `posterior_predictive`, with
        one variable per series and without missing observations. The simulator is not called.

        Args:
            dims: By quantity or series, names for its own axes: `{"flow": "day"}`.
            coords: By axis, labels for its entries: `{"day": dates}`.
            log_likelihood: The derived quantities that are pointwise log likelihoods. They go in
                the group of that name, where `arviz.loo` looks for them.
        """
        from demetropolis.output import export

        return export.build_tree(self, dims or {}, coords or {}, log_likelihood)

    def to_arviz(self, **options: Any) -> Any:
        """`to_xarray(**options)` for ArviZ: a `DataTree` for 1.x, `InferenceData` for 0.23."""
        from demetropolis.output import export

        return export.convert_for_arviz(self.to_xarray(**options))

    def plot_trace(self, names: Names = None) -> "Figure":
        """Each chain against the number of the draw. `names` defaults to the parameters."""
        from demetropolis.output.plots import plot_trace

        return self._call_plot(plot_trace, names)

    def plot_marginals(self, names: Names = None) -> "Figure":
        """A histogram of each quantity, with its median and 90% interval."""
        from demetropolis.output.plots import plot_marginals

        return self._call_plot(plot_marginals, names)

    def plot_corner(self, names: Names = None) -> "Figure":
        """The histogram of each pair of quantities."""
        from demetropolis.output.plots import plot_corner

        return self._call_plot(plot_corner, names)

    def plot_coverage(self, names: Names = None) -> "Figure":
        """Each chain's coverage curve, with the two marks between which its burn-in ends."""
        from demetropolis.output.diagnostic_plots import plot_coverage

        return self._call_plot(plot_coverage, names)

    def plot_geweke(self, names: Names = None, *, bins: int = 20) -> "Figure":
        """Geweke's score as the start of each chain is discarded, in `bins` steps."""
        from demetropolis.output.diagnostic_plots import plot_geweke

        return self._call_plot(plot_geweke, names, bins=bins)

    def plot_convergence(self, names: Names = None, **options: Any) -> "Figure":
        """R-hat and ESS as the run grew. The options are `points`, `max_rhat` and `min_ess`."""
        from demetropolis.output.diagnostic_plots import plot_convergence

        options = {"max_rhat": self.judged_by.rhat, "min_ess": self.judged_by.ess, **options}
        return plot_convergence(*select_quantities(self, names), **options)

    def plot_failures(self, names: Names = None) -> "Figure":
        """The failed evaluations by cause, over the other evaluations and the draws."""
        from demetropolis.output.failure_report import plot_failures

        labels = self.layout.labels
        selected = labels[:_MAX_FAILURE_PARAMETERS]
        if names is not None:
            selected = tuple(select_quantities(self, names)[1])
        if others := [label for label in selected if label not in labels]:
            raise ValueError(f"names must be free parameters; got {others[0]!r}")
        return plot_failures(
            self.evaluations, self.flat(), list(map(labels.index, selected)), labels
        )

    def _call_plot(self, plot: Callable[..., "Figure"], names: Names, **options: Any) -> "Figure":
        from demetropolis.output.plots import plot_first_panels

        return plot_first_panels(plot, *select_quantities(self, names), **options)

    def __repr__(self) -> str:
        n_chains, n_draws, dimension = self.draws.shape
        return (
            f"<Result: {n_chains} chains, {n_draws:,} draws each, dimension {dimension}, "
            f"{self.n_evaluations:,} evaluations, {'' if self.converged else 'not '}converged>"
        )
