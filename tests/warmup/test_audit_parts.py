"""The parts of the audit, on exact draws from one part of a known density."""

import attrs
import numpy as np
import pytest
from scipy import stats

import demetropolis as dm
from demetropolis.core.errors import OutOfBudget
from demetropolis.core.stage import AuditedSample, Warmup
from demetropolis.density.bijectors import Affine
from demetropolis.evaluation.evaluator import Evaluator
from demetropolis.optimize.basins import Basin, Mode, ModeSearchState
from demetropolis.optimize.search_evaluator import SearchEvaluator
from demetropolis.warmup.audit.auditor import AuditState, audit_sample
from demetropolis.warmup.audit.evidence import EvidenceCollector
from demetropolis.warmup.audit.reference import build_reference
from demetropolis.warmup.audit.scale_probes import build_scale_probes
from demetropolis.warmup.proposal_tuning import ProposalTuning
from demetropolis.warmup.window import EvaluatedPoints

THRESHOLD = 0.02


def compute_normal(x, center=0.0, sd=1.0):
    return stats.norm.logpdf(x, center, sd).sum(1)


def draw_normal(d):
    return np.random.default_rng(0).standard_normal((2000, d))


def build_collector(model, points):
    rng, d = np.random.default_rng(1), model.dimension
    target = dm.Target(Evaluator(model, model.call).evaluate, model, True)
    chains = EvaluatedPoints(points.reshape(-1, 4, d), target(points).log_density.reshape(-1, 4))
    evaluator = SearchEvaluator(target, np.ones(d), rng)
    return EvidenceCollector(build_reference(chains, None, rng), evaluator, THRESHOLD, rng)


def build_search(model, *centers):
    basins = []
    for center in map(np.array, centers):
        value = model.call(model.to_natural(center)[None]).values[0]
        mode = Mode(model.to_natural(center), value, 0, 1)
        gaussian = Affine.from_factor(center, np.eye(len(center)))
        basins.append(Basin(gaussian, value + model.log_jacobian(center), True, mode))
    return ModeSearchState(tuple(basins), np.ones(model.dimension), 0.0)


def build_model(function, d):
    return dm.Model(function, d, vectorized=True)


def test_reference_measures_the_mass_of_the_draws():
    collector = build_collector(build_model(lambda x: compute_normal(x) + 7, 3), draw_normal(3))
    assert collector.reference.log_mass == pytest.approx(7, abs=0.1)


def test_complete_sample_gives_no_evidence_and_costs_little():
    model = build_model(compute_normal, 5)
    collector, search = build_collector(model, draw_normal(5)), build_search(model, [0.0] * 5)
    assert collector.find_outlier(collector.probe_scales(search)) is None
    found = collector.measure_basins(search) + collector.measure_tails()
    assert sum(region.total for region in found) < THRESHOLD
    assert collector.evaluator.n_evaluations < 100


def test_unsampled_basin_is_measured():
    model = build_model(lambda x: np.logaddexp(compute_normal(x), compute_normal(x, 12) + 1), 3)
    search = build_search(model, [0.0] * 3, [12.0] * 3)
    (found,) = build_collector(model, draw_normal(3)).measure_basins(search)
    assert found.total == pytest.approx(np.e, rel=0.25)
    assert "12" in found.description


@pytest.mark.parametrize("sd", [100, 1e-3, [100, 100, 100, 1]], ids=["slab", "spike", "partial"])
def test_component_of_another_scale_is_found_and_measured(sd):
    model = build_model(lambda x: np.logaddexp(compute_normal(x), compute_normal(x, 0, sd)), 4)
    collector = build_collector(model, draw_normal(4))
    outlier = collector.find_outlier(collector.probe_scales(build_search(model, [0.05] * 4)))
    assert collector.measure_outlier(outlier).total == pytest.approx(1, rel=0.35)


def test_spike_is_found_in_a_rough_basin_with_an_integer():
    def compute_log_density(x, k):
        return np.logaddexp(compute_normal(x), compute_normal(x, 0, 1e-3)) - k

    parameters = {"x": dm.Real(shape=3), "k": dm.Integer(0, 1)}
    model = dm.Model(compute_log_density, parameters=parameters, vectorized=True)
    rng = np.random.default_rng(2)
    natural = np.column_stack([draw_normal(3), rng.random(2000) < 1 / (1 + np.e)])
    collector = build_collector(model, model.to_unconstrained(natural, rng))
    search = build_search(model, [0.3, -0.2, 0.4, -0.5])
    search = attrs.evolve(
        search, basins=(attrs.evolve(search.basins[0], is_smooth=False),), noise_sd=None
    )
    outlier = collector.find_outlier(collector.probe_scales(search))
    assert np.abs(outlier.point[:3]).max() < 0.005


def test_narrow_peak_of_a_few_nats_is_measured():
    model = build_model(
        lambda x: np.logaddexp(compute_normal(x), compute_normal(x, 0, 0.003) - 2), 2
    )
    collector, point = build_collector(model, draw_normal(2)), np.full((1, 2), 0.004)
    outlier = collector.find_outlier(EvaluatedPoints(point, model.call(point).values))
    assert collector.measure_outlier(outlier).total == pytest.approx(np.exp(-2), rel=0.35)


def test_mass_beyond_the_draws_on_a_curved_ridge_is_measured():
    def compute_ridge(x):
        return compute_normal(x[:, :1], 0, 50) + compute_normal(x[:, 1:] - 0.1 * x[:, :1] ** 2)

    points = draw_normal(2)
    points[:, 0] = stats.truncnorm(-1, 5, scale=50).ppf(stats.norm.cdf(points[:, 0]))
    points[:, 1] += 0.1 * points[:, 0] ** 2
    found = build_collector(build_model(compute_ridge, 2), points).measure_tails()
    largest = max(found, key=lambda region: region.total)
    assert largest.description == "beyond the smallest draw of x[0]"
    assert largest.total == pytest.approx(stats.norm.cdf(-1) / stats.norm.sf(-1), rel=0.35)


def test_marginal_that_ends_at_a_boundary_lacks_no_mass():
    model = build_model(lambda x: np.where(x[:, 0] > 0, compute_normal(x), -np.inf), 2)
    points = draw_normal(2)
    points[:, 0] = np.abs(points[:, 0])
    found = build_collector(model, points).measure_tails()
    assert found
    assert sum(region.total for region in found) < THRESHOLD


@pytest.mark.parametrize(("penalty", "n_found"), [(1.0, 1), (20.0, 0)])
def test_constant_integer_is_evidence_unless_it_is_a_point_mass(penalty, n_found):
    model = dm.Model(lambda k: -penalty * (k - 3) ** 2, parameters={"k": dm.Integer(0, 9)})
    points = model.to_unconstrained(np.full((400, 1), 3.0), np.random.default_rng(0))
    found = build_collector(model, points).measure_constant_integers()
    assert [region.total for region in found] == [pytest.approx(2 / np.e)] * n_found


def test_probes_of_a_positive_parameter_stay_moderate():
    model = dm.Model(lambda x: 0.0, bounds=[(0, None)])
    probes = build_scale_probes(draw_normal(1), np.ones(1), model, np.random.default_rng(0))
    assert len(probes)
    assert model.to_natural(probes).max() < 200


def run_audit(state, model, n_draws, centers, has_budget=True):
    """Audit `n_draws` standard normal draws, with known basins at `centers`."""

    def evaluate(points):
        if not has_budget:
            raise OutOfBudget
        return Evaluator(model, model.call).evaluate(points)

    points = draw_normal(2)[:n_draws]
    log_density = model.call(points).values.reshape(4, -1)
    sample = AuditedSample(points.reshape(4, -1, 2), log_density, n_draws // 4, True)
    target, rng = dm.Target(evaluate, model, False), np.random.default_rng(1)
    warmup = Warmup(target, rng, dm.RandomWalk(), 0, None, False, (), None)
    tuning = ProposalTuning(search=build_search(model, *centers))
    return audit_sample(state, tuning, sample, None, None, warmup)[0]


def test_larger_sample_is_audited_again_at_its_lower_threshold():
    model = build_model(lambda x: np.logaddexp(compute_normal(x), compute_normal(x, 12) - 3), 2)
    centers = [0.0, 0.0], [12.0, 12.0]
    state = run_audit(AuditState(), model, 80, centers)
    assert state.objection is None
    assert "in the mode at" in run_audit(state, model, 2000, centers).objection


def test_interrupted_audit_is_repeated_on_the_same_sample():
    model, centers = build_model(compute_normal, 2), [[0.0, 0.0]]
    state = run_audit(AuditState(), model, 2000, centers, has_budget=False)
    assert "budget" in state.objection
    assert run_audit(state, model, 2000, centers).objection is None
