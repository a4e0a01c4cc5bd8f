"""Format 1 checkpoints of models with very distant bounds extend in their own coordinates."""

import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest

import demetropolis as dm

DEFINITIONS = runpy.run_path(Path(__file__).with_name("write_distant_bounds.py"))
FIXTURE_DIRECTORY, build_arguments = (
    DEFINITIONS["FIXTURE_DIRECTORY"],
    DEFINITIONS["build_arguments"],
)


@pytest.mark.parametrize("name", DEFINITIONS["BOUNDS"])
def test_checkpoint_extends_repeatedly_to_the_known_mean(name, tmp_path, assert_mean):
    path = shutil.copy(FIXTURE_DIRECTORY / f"{name}.db", tmp_path)
    before, arguments = dm.load(path), build_arguments(name)
    assert len(before.evaluations) == 0
    dm.sample(**arguments, until=50, checkpoint=path)
    result = dm.sample(**arguments, until=300, checkpoint=path)
    np.testing.assert_array_equal(result.draws[:, :20], before.draws)
    assert_mean(result.draws, DEFINITIONS["MEAN"])
    assert 0 < len(dm.load(path).evaluations) == result.n_evaluations - before.n_evaluations
    from_result = dm.sample(arguments["model"], until=300, initial=before)
    np.testing.assert_array_equal(from_result.draws, result.draws)


def test_changed_distant_bound_is_refused(tmp_path):
    path = shutil.copy(FIXTURE_DIRECTORY / "one_sided.db", tmp_path)
    arguments = build_arguments("one_sided", [(-1e11, None), (None, None)])
    with pytest.raises(dm.CheckpointError, match="bounds"):
        dm.sample(**arguments, until=50, checkpoint=path)
