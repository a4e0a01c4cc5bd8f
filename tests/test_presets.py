import json
import warnings
import zipfile

import numpy as np
import pytest
from scipy import stats

import demetropolis as dm

PRESETS = [dm.demc, dm.demc_zs, dm.dream, dm.dream_zs]
ALL_PRESETS = [*PRESETS, dm.mt_dream_zs, dm.auto]

ignore_unconverged = pytest.mark.filterwarnings("ignore::demetropolis.ConvergenceWarning")


@pytest.mark.parametrize(
    ("preset", "move"), [(dm.demc_zs, dm.DifferentialEvolution()), (dm.dream_zs, dm.Subspace())]
)
def test_archive_presets_have_the_published_constants(preset, move):
    ensemble = preset()
    assert ensemble.sampler == dm.Scheme([move, dm.Snooker()], [0.9, 0.1])
    np.testing.assert_allclose(dm.Snooker().gamma.values[[0, -1]], [1.2, 2.2], atol=1e-3)
    assert (ensemble.n_chains, ensemble.archive.thin, ensemble.archive.grow) == (3, 10, True)
    assert ensemble.archive.n_seeds(3, 7, 6) == 70


def test_live_presets_have_the_published_constants():
    assert dm.demc().sampler == dm.DifferentialEvolution(jump=0.1)
    assert dm.dream().sampler == dm.Subspace(
        crossover=[1 / 3, 2 / 3, 1], pairs=[1, 2, 3], jump=0.2, stretch=0.05
    )
    for ensemble in (dm.demc(), dm.dream()):
        assert ensemble.archive is None
        assert ensemble.count_chains(None, 20) == 40


@pytest.mark.parametrize("preset", ALL_PRESETS)
def test_search_is_the_first_stage_and_leaves_the_kernel_alone(preset):
    search = dm.Scout(screened_starts=50)
    default, custom, without = preset(), preset(search=search), preset(search=None)
    assert (default.stages[0], custom.stages[0]) == (dm.Scout(), search)
    assert list(map(type, without.stages)) == list(map(type, default.stages[1:]))
    assert default.sampler == custom.sampler == without.sampler


@pytest.mark.parametrize("preset", ALL_PRESETS)
@pytest.mark.parametrize("search", [False, "none", dm.Scout, dm.Annealing()])
def test_invalid_search_is_refused(preset, search):
    with pytest.raises(TypeError, match=r"search must be a dm\.Scout"):
        preset(search=search)


@ignore_unconverged
@pytest.mark.parametrize("preset", ALL_PRESETS)
def test_search_sets_the_number_of_screened_starts(preset, gaussian):
    def count_evaluations(**options):
        return dm.sample(gaussian(2), preset(**options), 0, warmup=1, rng=0).n_evaluations

    assert count_evaluations(search=None) < 100
    assert 100 < count_evaluations(search=dm.Scout(screened_starts=100)) < 1000
    assert count_evaluations() > 1000


@ignore_unconverged
@pytest.mark.parametrize("preset", ALL_PRESETS)
def test_zero_warmup_skips_the_search(preset, gaussian, assert_equal_results):
    result = dm.sample(gaussian(2), preset(), 10, warmup=0, rng=0)
    assert "modes" not in result.reports
    assert_equal_results(result, dm.sample(gaussian(2), preset(search=None), 10, warmup=0, rng=0))


@pytest.mark.parametrize("preset", ALL_PRESETS)
def test_two_separate_modes_have_equal_weights_with_the_default_chains(preset, assert_mean):
    def log_density(x):
        return np.logaddexp(-0.5 * ((x + 6) ** 2).sum(1), -0.5 * ((x - 6) ** 2).sum(1))

    model = dm.Model(log_density, bounds=[(-20, 20)] * 2, vectorized=True)
    result = dm.sample(model, preset(), dm.Converged(1.05, 200), rng=0)
    assert result.converged
    assert len(result.reports["modes"]) == 2
    assert_mean(result.draws[..., 0] > 0, 0.5)


@pytest.mark.parametrize("preset", PRESETS)
def test_correlated_gaussian_at_a_bound_has_the_exact_moments(preset, assert_mean):
    precision = np.linalg.inv([[1, 0.9], [0.9, 1]])
    model = dm.Model(
        lambda x: -0.5 * np.vecdot(x @ precision, x),
        bounds=[(0, None), (None, None)],
        vectorized=True,
    )
    result = dm.sample(model, preset(), rng=0)
    assert result.converged
    assert_mean(result.draws, np.sqrt(2 / np.pi) * np.array([1, 0.9]))
    assert_mean(result.draws**2, 1)


def test_dream_zs_weighs_two_modes(assert_mean):
    def log_density(x):
        return np.logaddexp(-0.5 * ((x + 5) ** 2).sum(1), np.log(2) - 0.5 * ((x - 5) ** 2).sum(1))

    result = dm.sample(
        dm.Model(log_density, 3, vectorized=True), dm.dream_zs(), n_chains=16, rng=0,
        initial=lambda rng, n: rng.uniform(-10, 10, (n, 3)),
    )  # fmt: skip
    assert_mean(result.draws[..., 0] > 0, 2 / 3)


def read_zipped_json(path):
    with zipfile.ZipFile(path) as archive:
        return json.loads(archive.read(path.stem))


def read_reference_draws(posteriordb, name):
    chains = read_zipped_json(posteriordb / f"reference_posteriors/draws/draws/{name}.json.zip")
    return np.concatenate([np.transpose(list(chain.values())) for chain in chains])


@pytest.mark.parametrize("preset", [dm.demc_zs, dm.dream_zs])
def test_real_regression_matches_its_reference_draws(preset, posteriordb):
    data = read_zipped_json(posteriordb / "data/data/kidiq.json.zip")
    reference = read_reference_draws(posteriordb, "kidiq-kidscore_interaction")
    score, school, iq = (np.array(data[name]) for name in ("kid_score", "mom_hs", "mom_iq"))
    design = np.array([np.ones(len(iq)), school, iq, school * iq])

    def log_density(x):
        sigma, residuals = x[:, 4], score - x[:, :4] @ design
        fit = -len(score) * np.log(sigma) - 0.5 * np.vecdot(residuals, residuals) / sigma**2
        return fit - np.log1p((sigma / 2.5) ** 2)

    model = dm.Model(log_density, bounds=[(None, None)] * 4 + [(0, None)], vectorized=True)
    result = dm.sample(model, preset(), dm.RHat(1.01) & dm.ESS(1000), n_chains=8, rng=0)
    assert result.converged
    assert stats.ks_2samp(result.draws.reshape(-1, 5), reference).statistic.max() < 0.07


def test_lynx_and_hare_example_matches_its_reference_draws(example, posteriordb):
    reference = read_reference_draws(posteriordb, "hudson_lynx_hare-lotka_volterra")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", dm.ModelWarning)  # its solver overflows far out
        result = dm.sample(example("lynx_hare")["model"], rng=0)
    assert stats.ks_2samp(result.draws.reshape(-1, 8), reference).statistic.max() < 0.07
