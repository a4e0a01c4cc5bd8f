"""Runs the audit of a sample, and keeps what is needed to repair the sampler."""

from collections.abc import Sequence

import attrs
import numpy as np

from demetropolis import diagnostics
from demetropolis.core.arrays import Array, Rng
from demetropolis.core.errors import OutOfBudget
from demetropolis.core.stage import AuditedSample, Warmup
from demetropolis.core.state import State
from demetropolis.core.target import Target
from demetropolis.density.student_mixture import Shape
from demetropolis.optimize.basins import ModeSearchState
from demetropolis.optimize.mode_finder import ModeFinder
from demetropolis.optimize.search_evaluator import SearchEvaluator
from demetropolis.warmup.audit.evidence import EvidenceCollector
from demetropolis.warmup.audit.reference import build_reference
from demetropolis.warmup.audit.regions import MissingMass, sum_masses
from demetropolis.warmup.proposal_tuning import ProposalTuning
from demetropolis.warmup.window import EvaluatedPoints
from demetropolis.warmup.window_diagnostics import build_basin_finder

# A sample that passes `Converged()` had about 500 effective draws at half of its length.
_MIN_ESS = 300
_MIN_DRAWS_PER_CHAIN = 4
# The mass that counts as missing. A correct sample of effective size n lacks a region of mass
# k / n with probability exp(-k).
_MIN_MISSING_MASS, _MIN_MISSING_DRAWS = 0.02, 8
# A sample is audited again if the best evaluation has risen by this many nats, or if the threshold
# has fallen by this factor. Both are empirical.
_MIN_BEST_GAIN, _MIN_THRESHOLD_RATIO = 2.0, 1.5
_MAX_REPAIRS = 8  # empirical
_N_RESAMPLED = 200
_UNFINISHED_AUDIT = "the budget ended before the draws were audited for missing mass"


@attrs.frozen(eq=False)
class AuditState:
    """The outcome of the last audit.

    Attributes:
        n_generations: The length of the sample when it was audited; 0 if it has not been, or if
            the budget interrupted the audit.
        best_log_density: That of the run's best evaluation at that time.
        objection: What the draws lack, if anything.
        missing_fraction: The estimated fraction of the posterior that they lack.
        missing_points: Equally weighted draws from that part, shape `(m, d + 1)`; the last column
            is the log density.
        densities: Proposal densities for the regions of it that are no basin of the search.
        n_repairs: How often the sampler has been sent to missing mass.
        threshold: The smallest mass that counted as missing, which depends on the sample's ESS.
    """

    n_generations: int = 0
    best_log_density: float = -np.inf
    objection: str | None = None
    missing_fraction: float = 0.0
    missing_points: Array | None = None
    densities: tuple[Shape, ...] = ()
    n_repairs: int = 0
    threshold: float = _MIN_MISSING_MASS

    @property
    def needs_repair(self) -> bool:
        """Whether warm-up should reopen to cover the missing mass."""
        return self.missing_points is not None and self.n_repairs < _MAX_REPAIRS

    def reset_for_new_sample(self) -> "AuditState":
        """Return the state for a sample from another kernel, or from other starting points."""
        return AuditState(n_repairs=self.n_repairs + self.needs_repair)


def audit_sample(
    state: AuditState,
    tuning: ProposalTuning,
    sample: AuditedSample,
    proposed: EvaluatedPoints | None,
    finder: ModeFinder | None,
    warmup: Warmup,
) -> tuple[AuditState, ProposalTuning]:
    """Look for mass that `sample` lacks, if that is due.

    Args:
        state: The outcome of the last audit of this sample.
        tuning: The fitted density, and the state of the search.
        sample: The draws.
        proposed: The recent proposals, if they were recorded.
        finder: Completes the search, and optimizes from points of high weight. None does neither.
        warmup: Supplies the target, the generator and the best evaluation.

    Returns:
        The outcome, and `tuning` with the basins that the audit found.
    """
    best = -np.inf if warmup.best is None else warmup.best.natural.log_density.item()
    if sample.points.shape[1] < _MIN_DRAWS_PER_CHAIN:
        return state, tuning
    ess = _estimate_ess(sample)
    threshold = _compute_threshold(ess)
    if (ess < _MIN_ESS and not sample.is_converged) or _is_up_to_date(
        state, sample, best, threshold
    ):
        return state, tuning
    chains = EvaluatedPoints(sample.points.swapaxes(0, 1), sample.log_density.T)
    if finder is not None:
        finder = attrs.evolve(finder, find_sampled_basin=build_basin_finder(tuning, chains))
    if (search := tuning.search) is None:
        scale = warmup.draw_starts(warmup.rng, _N_RESAMPLED).std(0)
        search = ModeSearchState((), np.nan_to_num(scale), None)
    run = _AuditRun(search, finder, warmup.target, warmup.best, warmup.rng)
    state = AuditState(sample.n_generations, best, n_repairs=state.n_repairs, threshold=threshold)
    try:
        found = run.find_missing_mass(chains, tuning.density, proposed, threshold)
    except OutOfBudget:
        objection = describe_incomplete_search(run.search) or _UNFINISHED_AUDIT
        state = attrs.evolve(state, n_generations=0, objection=objection)
    else:
        if sum_masses(found) > threshold:
            state = _record_missing_mass(state, found, threshold, warmup.rng)
    return state, attrs.evolve(tuning, search=tuning.search and run.search)


def find_objection(
    sample: AuditedSample, tuning: ProposalTuning, target: Target, best: State | None, rng: Rng
) -> str | None:
    """Audit the draws of a run that has ended, and return what they lack, if anything.

    Args:
        sample: The draws.
        tuning: The run's, which must have the state of a search.
        target: Evaluates the probes.
        best: The run's best evaluation.
        rng: The only source of random numbers.
    """
    assert tuning.search is not None
    threshold = _compute_threshold(_estimate_ess(sample))
    chains = EvaluatedPoints(sample.points.swapaxes(0, 1), sample.log_density.T)
    run = _AuditRun(tuning.search, None, target, best, rng)
    found = run.find_missing_mass(chains, tuning.density, None, threshold)
    return _describe_missing_mass(found) if sum_masses(found) > threshold else None


def describe_incomplete_search(search: ModeSearchState) -> str | None:
    """Return why `search` may have missed a mode that it is meant to find, if that is so."""
    if search.budget_exhausted:
        return "the budget ended before the search for modes was complete"
    return search.objection


def _estimate_ess(sample: AuditedSample) -> float:
    return float(np.nan_to_num(diagnostics.ess_bulk(sample.points), nan=1.0).min())


def _compute_threshold(ess: float) -> float:
    return max(_MIN_MISSING_MASS, _MIN_MISSING_DRAWS / ess)


def _is_up_to_date(
    state: AuditState, sample: AuditedSample, best_log_density: float, threshold: float
) -> bool:
    """Return True if another audit, at `threshold`, would add nothing to `state`."""
    if not state.n_generations or state.threshold > _MIN_THRESHOLD_RATIO * threshold:
        return False
    has_new_evidence = best_log_density > state.best_log_density + _MIN_BEST_GAIN
    is_same_sample = state.n_generations == sample.n_generations
    return is_same_sample or (state.objection is None and not has_new_evidence)


class _AuditRun:
    """One audit. It keeps the state of the search, even if the budget interrupts it."""

    def __init__(
        self,
        search: ModeSearchState,
        finder: ModeFinder | None,
        target: Target,
        best: State | None,
        rng: Rng,
    ):
        self.search, self._finder = search, finder if search.basins else None
        self._target, self._best, self._rng = target, best, rng

    def find_missing_mass(
        self,
        chains: EvaluatedPoints,
        density: Shape | None,
        proposed: EvaluatedPoints | None,
        threshold: float,
    ) -> list[MissingMass]:
        """Return the first kind of evidence that finds more than `threshold`, or else all."""
        finder, target, rng = self._finder, self._target, self._rng
        if finder is not None and self.search.budget_exhausted:
            self._update_search(finder.finish_search(self.search))
        if (reference := build_reference(chains, density, rng)) is None:
            return []
        evaluator = SearchEvaluator(target, self.search.start_scale, rng, 0, self.search.sentinels)
        collector = EvidenceCollector(reference, evaluator, threshold, rng)
        sources = [*self._list_evaluated_points(proposed), collector.probe_scales(self.search)]
        outliers = [
            outlier for source in sources if (outlier := collector.find_outlier(source)) is not None
        ]
        outliers = list(
            {outlier.point.tobytes(): outlier for outlier in outliers}.values()
        )  # sources overlap
        if finder is not None:
            for outlier in outliers:
                self._update_search(finder.resume_search(self.search, outlier, budget=0))
        found = collector.measure_basins(self.search)
        if sum_masses(found) <= threshold:
            found += collector.measure_tails() + collector.measure_constant_integers()
        for outlier in outliers:
            if sum_masses(found) <= threshold:
                found += filter(None, [collector.measure_outlier(outlier)])
        return found

    def _update_search(self, search: ModeSearchState) -> None:
        """Store `search`, and raise `OutOfBudget` if it is incomplete, as the audit then is too."""
        self.search = search
        if search.budget_exhausted:
            raise OutOfBudget

    def _list_evaluated_points(self, proposed: EvaluatedPoints | None) -> list[EvaluatedPoints]:
        """Return the best evaluation, the proposals and the optimizers' iterates."""
        sources = [] if proposed is None else [proposed]
        if (best := self._best) is not None:
            sources.insert(0, EvaluatedPoints(best.x, best.log_density))
        if (iterates := self.search.high_density_iterates) is not None:
            sources.append(EvaluatedPoints(iterates[:, :-1], iterates[:, -1]))
        return sources


def _compute_fraction(found: Sequence[MissingMass]) -> float:
    return sum_masses(found) / (1 + sum_masses(found))


def _describe_missing_mass(found: Sequence[MissingMass]) -> str:
    largest = max(found, key=lambda region: region.total)
    return f"the draws lack about {_compute_fraction(found):.0%} of the mass, {largest.description}"


def _record_missing_mass(
    state: AuditState, found: Sequence[MissingMass], threshold: float, rng: Rng
) -> AuditState:
    masses = np.concatenate([region.masses for region in found])
    samples = [region.evaluated for region in found]
    rows = np.vstack([np.column_stack([sample.points, sample.log_density]) for sample in samples])
    # Flattened weights give the refit more distinct points.
    weights = np.sqrt(masses) / np.sqrt(masses).sum()
    return attrs.evolve(
        state,
        objection=_describe_missing_mass(found),
        missing_fraction=_compute_fraction(found),
        missing_points=rows[rng.choice(len(rows), _N_RESAMPLED, p=weights)],
        densities=tuple(
            region.density
            for region in found
            if region.density and region.total > threshold / len(found)
        ),
    )
