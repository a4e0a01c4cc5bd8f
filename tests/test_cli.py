"""The `demetropolis` command."""

import subprocess
import sys

import numpy as np
import pytest

import demetropolis as dm
from demetropolis.cli import main

pytestmark = pytest.mark.filterwarnings("ignore::demetropolis.ConvergenceWarning")

MODEL = dm.Model(
    lambda mu, sigma: (-(mu**2) - sigma, {"product": mu * sigma}),
    parameters={"mu": dm.Real(), "sigma": dm.Real(lower=0)},
)


@pytest.fixture
def result(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return dm.sample(MODEL, dm.demc_zs(search=None), 200, warmup=50, rng=1, checkpoint="run.db")


def test_summary_runs_as_a_subprocess(result):
    command = [sys.executable, "-m", "demetropolis.cli", "summary", "run.db"]
    output = subprocess.run(command, capture_output=True, encoding="utf-8", check=True).stdout
    assert output == f"{result.summary()}\n"


def test_summary_selects_names(result, capsys):
    assert main(["summary", "run.db", "product"]) == 0
    assert capsys.readouterr().out == f"{result.summary(['product'])}\n"


def test_run_in_warmup_can_be_summarized_and_exported(tmp_path, capsys):
    pytest.importorskip("h5netcdf")
    path = tmp_path / "run.db"
    with dm.steps(MODEL, dm.demc_zs(search=None), warmup=50, checkpoint=path) as runs:
        next(runs)
        assert main(["summary", str(path)]) == 0
        assert main(["export", str(path), str(tmp_path / "out.nc")]) == 0
    assert "has not ended" in capsys.readouterr().out


def test_export_writes_the_draws_and_replaces_an_earlier_export(result):
    xarray = pytest.importorskip("xarray")
    pytest.importorskip("h5netcdf")
    for _ in range(2):
        assert main(["export", "run.db", "out.nc"]) == 0
    with xarray.open_datatree("out.nc", engine="h5netcdf") as tree:
        for name in result.names:
            np.testing.assert_array_equal(tree.posterior[name], result[name])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("summary missing.db", "No such file"),
        ("summary notes.txt", "not a demetropolis checkpoint"),
        ("summary run.db tau", "tau"),
        ("export run.db run.db --force", "the checkpoint itself"),
        ("export run.db notes.txt", "--force"),
        ("export run.db missing/out.nc", "the directory missing does not exist"),
    ],
)
def test_invalid_arguments_print_an_error_and_change_no_file(
    result, tmp_path, capsys, arguments, message
):
    if arguments.endswith("out.nc"):
        pytest.importorskip("h5netcdf")
    (tmp_path / "notes.txt").write_text("my notes")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert main(arguments.split()) == 1
    assert message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
