import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import demetropolis as dm

xarray = pytest.importorskip("xarray")

pytestmark = pytest.mark.filterwarnings(
    "ignore::demetropolis.ConvergenceWarning", r"ignore:\s*ArviZ is undergoing:FutureWarning"
)

DATA = np.linspace(-1, 1, 20)


def log_likelihood(mu, m, k, data):
    terms = -0.5 * (data - mu) ** 2
    return terms.sum(), {"terms": terms, "positive": mu > 0, "mu/k": mu / k}


MODEL = dm.Model(
    log_likelihood,
    parameters={
        "mu": stats.norm(),
        "m": dm.Real(0, 1, shape=(2, 3)),
        "k": dm.Integer(1, 5),
        "data": DATA,
    },
)


@pytest.fixture(scope="module")
def result():
    return dm.sample(
        MODEL, dm.dream_zs(search=None), 300, warmup=200, thin=4, keep_warmup=True, rng=1
    )


def test_tree_holds_all_groups_and_values(result):
    tree = result.to_xarray()
    assert list(tree["posterior"].data_vars) == ["mu", "m", "k", "terms", "positive", "mu_k"]
    assert tree["posterior/m"].dims == ("chain", "draw", "m_dim_0", "m_dim_1")
    assert tree["posterior/k"].dtype.kind == "i"
    for prefix, part in [("", result), ("warmup_", result.warmup)]:
        assert_array_equal(tree[f"{prefix}sample_stats/lp"], part.log_density)
        for name in part.names:
            assert_array_equal(tree[f"{prefix}posterior"][name.replace("/", "_")], part[name])
    assert_array_equal(tree["constant_data/data"], DATA)
    assert tree["posterior"].attrs["n_evaluations"] == result.n_evaluations


def test_dims_and_coords_label_axes(result):
    dims = {"m": ["site", "depth"], "terms": "day", "data": "day"}
    tree = result.to_xarray(dims=dims, coords={"site": ["north", "south"]})
    assert_array_equal(tree["posterior/m"].sel(site="south"), result["m"][:, :, 1])
    assert tree["constant_data/data"].dims == ("day",)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dims": {"m": "site"}}, "give it 2 names"),
        ({"dims": {"n": "site"}}, r"dims: \['n'\]"),
        ({"coords": {"site": [1, 2]}}, r"coords: \['site'\]"),
        ({"log_likelihood": "mu"}, "not among the derived"),
    ],
)
def test_invalid_arguments_are_refused(result, options, message):
    with pytest.raises(ValueError, match=message):
        result.to_xarray(**options)


@pytest.mark.parametrize(("n_chains", "n_draws"), [(3, 20), (1, 20), (3, 0)])
def test_tree_survives_netcdf_round_trip(n_chains, n_draws, tmp_path):
    pytest.importorskip("h5netcdf")
    options = {"warmup": 5, "n_chains": n_chains, "keep_warmup": True, "rng": 1}
    tree = dm.sample(MODEL, dm.RandomWalk(), n_draws, **options).to_xarray()
    tree.to_netcdf(tmp_path / "run.nc", engine="h5netcdf")
    with xarray.open_datatree(tmp_path / "run.nc", engine="h5netcdf") as read:
        xarray.testing.assert_identical(read, tree)
        assert read["posterior/positive"].dtype == bool


def test_arviz_agrees_with_the_summary(result):
    arviz = pytest.importorskip("arviz")
    theirs = arviz.summary(result.to_arviz(), var_names=["mu", "m", "k"], round_to="none")
    ours = result.summary(["mu", "m", "k"])
    assert tuple(theirs.index) == ours.labels
    for their_name, name in [("mean", "mean"), ("ess_bulk", "ess_bulk"), ("r_hat", "rhat")]:
        assert_allclose(theirs[their_name], ours.columns[name], rtol=1e-3)


def test_arviz_finds_warm_up_and_pointwise_likelihoods(result, tmp_path):
    arviz = pytest.importorskip("arviz")
    pytest.importorskip("h5netcdf")
    result.to_arviz(log_likelihood="terms").to_netcdf(str(tmp_path / "run.nc"), engine="h5netcdf")
    data = arviz.from_netcdf(str(tmp_path / "run.nc"))
    assert "terms" not in data.posterior
    assert_array_equal(data.warmup_posterior["mu"], result.warmup["mu"])
    # With one datum left out, mu is normal with variance 1/20 around the others' sum over 20.
    exact = stats.norm.logpdf(DATA, -DATA / 20, np.sqrt(1.05)) + 0.5 * np.log(2 * np.pi)
    loo = arviz.loo(result.to_arviz(log_likelihood="terms"), pointwise=True)
    assert_allclose(loo.elpd_i if hasattr(loo, "elpd_i") else loo.loo_i, exact, atol=0.06)


@pytest.mark.parametrize(("package", "method"), [("xarray", "to_xarray"), ("arviz", "to_arviz")])
def test_missing_package_gives_the_install_command(result, monkeypatch, package, method):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ImportError, match=f"pip install {package}"):
        getattr(result, method)()


TIME = np.array([0.0, 1.5, 4.0])


def sample_briefly(derived=None, checkpoint=None, **parameters):
    model = dm.Model(
        lambda **values: (0.0, derived or {}), parameters={"a": dm.Real(0, 1), **parameters}
    )
    return dm.sample(
        model, dm.RandomWalk(), 5, warmup=2, keep_warmup=True, rng=1, checkpoint=checkpoint
    )


@pytest.mark.parametrize(
    "options",
    [
        {"dims": {"curve": "time"}},
        {"dims": {"curve": "time", "time": "time"}},
        {"dims": {"curve": "time"}, "coords": {"time": TIME}},
    ],
)
def test_fixed_vector_named_like_dimension_is_its_coordinate(options):
    tree = sample_briefly({"curve": 2 * TIME}, time=TIME).to_xarray(**options)
    for group in ("posterior", "warmup_posterior", "constant_data"):
        assert_array_equal(tree[group]["time"], TIME)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dims": {"curve": "curve"}}, "'curve' names both"),
        ({"dims": {"curve": "a"}}, "'a' names both"),
        ({"dims": {"curve": "g"}}, "'g' names both"),
        ({"dims": {"curve": "time", "time": "day"}}, "'time' names both"),
        ({"dims": {"curve": "time"}, "coords": {"time": list("abc")}}, "would overwrite"),
        ({"dims": {"curve": "draw"}}, "Leave out chain and draw"),
        ({"dims": {"curve": "day", "pair": "day"}}, "has size 2 in 'pair', but 3"),
        ({"dims": {"curve": "u/v", "time": "u_v"}}, "both exported as 'u_v'"),
    ],
)
def test_conflicting_dimension_is_refused(options, message):
    result = sample_briefly({"curve": TIME}, time=TIME, g=9.81, pair=np.ones(2))
    with pytest.raises(ValueError, match=message):
        result.to_xarray(**options)


@pytest.mark.parametrize("from_checkpoint", [False, True])
def test_masked_values_are_exported_as_nan(from_checkpoint, tmp_path):
    counts = np.ma.masked_equal([3, -999, 5], -999)
    path = tmp_path / "run.db"
    result = sample_briefly({"rows": [counts, counts]}, path, counts=counts, both=[counts] * 2)
    tree = (dm.load(path) if from_checkpoint else result).to_xarray()
    assert_array_equal(tree["constant_data/counts"], [3, np.nan, 5])
    assert_array_equal(tree["constant_data/both"], [[3, np.nan, 5]] * 2)
    assert_array_equal(tree["posterior/rows"][0, 0], [[3, np.nan, 5]] * 2)


@pytest.mark.parametrize(("engine", "package"), [("netcdf4", "netCDF4"), ("h5netcdf", "h5netcdf")])
def test_any_name_can_be_written_to_netcdf(engine, package, tmp_path):
    pytest.importorskip(package)
    expected = {
        r"$\alpha$": r"_$\alpha$",
        "x ": "x_",
        "p\nq": "p_q",
        "..": "_..",
        "\u03b2": "\u03b2",
    }
    vectors = {name: dm.Real(0, 1, shape=2) for name in expected}
    result = sample_briefly(half=np.ones(3, np.float16), **vectors)
    tree = result.to_xarray(dims={"..": "%"}, coords={"%": [10, 20]})
    tree.to_netcdf(tmp_path / "run.nc", engine=engine)
    with xarray.open_datatree(tmp_path / "run.nc", engine=engine) as read:
        posterior = read["posterior"].to_dataset()
        assert_array_equal(posterior["_%"], [10, 20])
        for name, exported in expected.items():
            assert_array_equal(posterior[exported], result[name])
            assert posterior[exported].attrs.get("long_name", exported) == name
