"""A run resumes with its stored sampler after a release has changed a preset or a default."""

import runpy
import shutil
from pathlib import Path

import attrs
import numpy as np
import pytest

import demetropolis as dm
from demetropolis import presets
from demetropolis.checkpoint import migrate

DEFINITIONS = runpy.run_path(Path(__file__).parents[1] / "checkpoint" / "write_format_1.py")
MODEL = dm.Model(lambda x: -0.5 * x @ x, 2)


def change_preset(preset):
    """Returns `preset` as a later release might define it: other stages, moves and chain count."""

    def build_changed(*arguments, goal=1000):
        ensemble = preset(*arguments)
        sampler = ensemble.sampler
        if isinstance(sampler, dm.Scheme):
            sampler = dm.Scheme([dm.RandomWalk(), *sampler.members[1:], dm.RandomWalk()])
        stages = [dm.Rounds(goal), *ensemble.stages]
        return attrs.evolve(
            ensemble, sampler=sampler, stages=stages, n_chains=9, preset=build_changed
        )

    build_changed.__name__ = preset.__name__
    return build_changed


@pytest.mark.parametrize(
    "name", ["auto", "demc", "demc_zs_warmup", "dream", "dream_zs", "mt_dream_zs", "tempering"]
)
def test_format_1_file_extends_with_its_stored_sampler(
    name, tmp_path, monkeypatch, assert_equal_results
):
    arguments = DEFINITIONS["RUNS"][name].build_arguments()
    given = arguments.pop("sampler")
    changed = change_preset(given.preset)()
    monkeypatch.setattr(presets, "auto", change_preset(dm.auto))
    results = []
    for index, sampler in enumerate(
        [given, attrs.evolve(changed, tempering=given.tempering), None]
    ):
        path = shutil.copy(
            DEFINITIONS["FIXTURE_DIRECTORY"] / f"{name}.db", tmp_path / f"{index}.db"
        )
        dm.sample(**arguments, sampler=sampler, until=35, checkpoint=path)  # converts the file
        results.append(dm.sample(**arguments, sampler=sampler, until=40, checkpoint=path))
    for result in results[1:]:
        assert_equal_results(result, results[0])


def test_current_format_extends_with_its_stored_sampler(tmp_path, assert_equal_results):
    expected = dm.sample(MODEL, dm.dream_zs(), 30, warmup=20, rng=1)
    path, changed = tmp_path / "run.db", change_preset(dm.dream_zs)()
    first = dm.sample(MODEL, dm.dream_zs(), 10, warmup=20, rng=1, checkpoint=path)
    assert_equal_results(dm.sample(MODEL, changed, 30, initial=first), expected)
    assert_equal_results(dm.sample(MODEL, until=30, initial=dm.load(path)), expected)
    assert_equal_results(dm.sample(MODEL, changed, 30, checkpoint=path), expected)


def test_changed_class_default_keeps_the_stored_value(tmp_path, monkeypatch, assert_equal_results):
    def build_ensemble(**options):
        return dm.Ensemble(dm.DifferentialEvolution(**options))

    path = tmp_path / "run.db"
    with monkeypatch.context() as patch:  # a release in which `jump` defaults to 0.3
        defaults = migrate._migrate_defaults()
        defaults["DifferentialEvolution"][".jump"] = "0.3"
        patch.setattr("demetropolis.runtime.initial_state.describe_defaults", lambda _: defaults)
        dm.sample(MODEL, build_ensemble(jump=0.3), 10, warmup=20, rng=1, checkpoint=path)
    with pytest.raises(dm.CheckpointError, match=r"jump was 0\.3 and is now 0\.2"):
        dm.sample(MODEL, build_ensemble(jump=0.2), 30, checkpoint=path)
    expected = dm.sample(MODEL, build_ensemble(jump=0.3), 30, warmup=20, rng=1)
    assert_equal_results(dm.sample(MODEL, build_ensemble(), 30, checkpoint=path), expected)


@pytest.mark.parametrize("file_format", [1, 2])
@pytest.mark.parametrize(
    "sampler",
    [
        dm.dream_zs(),
        change_preset(dm.demc_zs)(),
        change_preset(dm.mt_dream_zs)(3),
        change_preset(dm.mt_dream_zs)(goal=50),
        attrs.evolve(change_preset(dm.mt_dream_zs)(), keep_adapting=True),
        attrs.evolve(change_preset(dm.mt_dream_zs)(), preset=None),
        attrs.evolve(dm.mt_dream_zs(), n_chains=5),
    ],
)
def test_different_sampler_is_refused(tmp_path, file_format, sampler):
    arguments, path = DEFINITIONS["RUNS"]["mt_dream_zs"].build_arguments(), tmp_path / "run.db"
    if file_format == 1:
        shutil.copy(DEFINITIONS["FIXTURE_DIRECTORY"] / "mt_dream_zs.db", path)
    else:
        dm.sample(**arguments | {"warmup": 1}, until=1, checkpoint=path)
    with pytest.raises(dm.CheckpointError, match=r"(sampler|n_chains).* was .* and is now"):
        dm.sample(arguments["model"], sampler, 30, checkpoint=path)


def test_sampler_that_text_cannot_rebuild_must_be_passed(tmp_path):
    path, sampler = tmp_path / "run.db", dm.RandomWalk(covariance=np.eye(2))
    dm.sample(MODEL, sampler, 5, warmup=5, checkpoint=path)
    with pytest.raises(dm.CheckpointError, match="pass the sampler"):
        dm.sample(MODEL, until=9, checkpoint=path)
