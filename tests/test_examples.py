"""Every example runs as a script, from another directory."""

import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

EXAMPLES = sorted((Path(__file__).parents[1] / "examples").glob("*.py"))
OPTIONAL_PACKAGES = {"hymod": "spotpy", "pymc_model": "pymc", "numpyro_model": "numpyro"}


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
@pytest.mark.slow
def test_example_runs_and_converges(path, tmp_path):
    if (package := OPTIONAL_PACKAGES.get(path.stem)) and not find_spec(package):
        pytest.skip(f"needs {package}")
    # test_presets.py fits the real lynx and hare data, so here the example simulates its own.
    environment = {**os.environ, "MPLBACKEND": "Agg", "POSTERIORDB": ""}
    process = subprocess.run(
        [sys.executable, path], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    assert "ConvergenceWarning" not in process.stderr
    figures = re.findall(r'savefig\("(.+?)"', path.read_text("utf-8"))
    assert sorted(file.name for file in tmp_path.iterdir()) == sorted(figures)
