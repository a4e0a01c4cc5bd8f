"""Resumes an earlier run, from a `Result` or a checkpoint, after checking that it is this one.

Both take the same steps: `reconcile_run`, `check_model`, and `reopen_incomplete_warmup`.
"""

import copy
import warnings
from typing import Any

import attrs
import numpy as np

from demetropolis.checkpoint.codec import decode_value, encode_value
from demetropolis.checkpoint.registry import (
    UnresolvedRecord,
    find_user_class,
    iterate_record_classes,
)
from demetropolis.checkpoint.store import CheckpointStore
from demetropolis.core.criterion import StopCause
from demetropolis.core.errors import CheckpointError
from demetropolis.evaluation.backend import Dispatcher
from demetropolis.model.distant_bounds import transform_distant_bounds
from demetropolis.output.build import build_result
from demetropolis.output.result import Result
from demetropolis.runtime.config import RunConfig
from demetropolis.runtime.defaults import find_user_change, restore_ensemble
from demetropolis.runtime.driver import Driver
from demetropolis.runtime.fingerprint import (
    ENSEMBLE_PATH,
    describe_settings,
    describe_value,
    digest_schedules,
    find_difference,
    is_within_path,
)
from demetropolis.runtime.initial_state import create_example_adaptive_states
from demetropolis.runtime.model_check import MismatchError, check_model, check_priors
from demetropolis.runtime.state import Phase, RunState, Snapshot

_RESTART_HINT = "To start a new run where it ended, pass initial=result.draws[:, -1]."


def inherit_arguments(previous: Result, arguments: dict[str, Any]) -> dict[str, Any]:
    """Return the `arguments` of `sample`, with those of `previous` in place of omitted ones."""
    if previous.state is None or previous.continuation is None:
        raise ValueError(
            f"initial: a combined, cut or thinned result cannot resume. {_RESTART_HINT}"
        )
    config = previous.continuation.config
    previous_arguments = {
        "sampler": config and config.ensemble,
        "warmup": config.warmup if config else None,
        "n_chains": len(previous.draws),
    }
    return arguments | {
        **{name: value for name, value in previous_arguments.items() if arguments[name] is None},
        "thin": previous.state.phase.thin if arguments["thin"] == 1 else arguments["thin"],
        "keep_warmup": arguments["keep_warmup"] or previous.warmup is not None,
        "initial": None,
    }


def reconcile_result(previous: Result, config: RunConfig) -> tuple[RunConfig, Snapshot]:
    """Return `reconcile_run` for `initial=previous`.

    Raises:
        ValueError: The two runs differ.
    """
    assert previous.continuation is not None
    snapshot, previous_config = previous.continuation, previous.continuation.config
    ignored_paths = []
    if previous_config is not None or not snapshot.state.phase.warming_up:
        ignored_paths.append("warmup")
    if previous_config is not None:
        config = attrs.evolve(config, starts=previous_config.starts)
        # A user's plain class may have changed its attributes since the settings were stored.
        if describe_value(config.ensemble, "") == describe_value(previous_config.ensemble, ""):
            ignored_paths.append(ENSEMBLE_PATH)
    try:
        return reconcile_run(config, snapshot, ignored_paths)
    except MismatchError as error:
        raise _build_result_error(error) from None


def resume_result(driver: Driver, previous: Snapshot, dispatcher: Dispatcher) -> None:
    """Prepare `driver`, which holds the reconciled snapshot `previous` of a result, to resume.

    Raises:
        ValueError: The model has changed.
    """
    try:
        check_model(previous, dispatcher)  # even the same `Model` may read data that have changed
    except MismatchError as error:
        raise _build_result_error(error) from None
    reopen_incomplete_warmup(driver)


def _build_result_error(error: MismatchError) -> ValueError:
    return ValueError(f"initial: this result cannot resume, since {error}. {_RESTART_HINT}")


def resume_checkpoint(
    store: CheckpointStore, config: RunConfig, dispatcher: Dispatcher, requested: Phase | None
) -> Driver:
    """Return a driver for the run in `store`.

    Args:
        store: The checkpoint, which exists.
        config: The settings of this call.
        dispatcher: The backend.
        requested: The phase with the seed that the user chose, or None if they chose none.

    Raises:
        CheckpointError: The file holds another run.
    """
    snapshot = store.read_snapshot()
    phase = snapshot.state.phase
    ignored_paths = [] if phase.warming_up or config.warmup is not None else ["warmup"]
    try:
        config, snapshot = reconcile_run(config, snapshot, ignored_paths)
        check_model(snapshot, dispatcher)
    except MismatchError as error:
        raise CheckpointError(
            f"checkpoint: {store.path} holds another run: {error}. The file is unchanged. "
            "Undo the change to resume that run, or give this one another file."
        ) from None
    if requested is not None and not _have_same_seed(phase, requested):
        warnings.warn(
            f"{store.path} holds a run from another seed, and that run resumes. "
            "For an independent run, give it another file.",
            stacklevel=2,
        )
    driver = Driver(config, dispatcher, snapshot)
    reopen_incomplete_warmup(driver)
    return driver


def _have_same_seed(first: Phase, second: Phase) -> bool:
    if first.generator_digest and second.generator_digest:
        return first.generator_digest == second.generator_digest
    if first.seed is None or second.seed is None:
        return first.seed is second.seed
    return all(
        np.array_equal(np.ravel(first.seed[key]), np.ravel(second.seed[key]))
        for key in ("entropy", "spawn_key")
    )


def reconcile_run(
    config: RunConfig, snapshot: Snapshot, ignored_paths: list[str]
) -> tuple[RunConfig, Snapshot]:
    """Make all checks that need no evaluation, and return the settings and state to resume with.

    Args:
        config: The settings of this call.
        snapshot: The earlier run.
        ignored_paths: The settings that may differ.

    Raises:
        MismatchError: The runs differ.
    """
    state = snapshot.state
    stored = {
        path: text
        for path, text in state.phase.settings.items()
        if not any(is_within_path(path, ignored) for ignored in ignored_paths)
    }
    if config.has_default_chain_count:
        config = attrs.evolve(config, n_chains=snapshot.rows.x.shape[1])
    if ENSEMBLE_PATH in stored:
        config = _adopt_stored_ensemble(config, state.phase)
    if difference := find_difference(stored, describe_settings(config)):
        raise MismatchError(difference)
    config = _adopt_stored_transform(config, state)
    config = attrs.evolve(config, keep_warmup=config.keep_warmup or snapshot.keep_warmup)
    state = _reset_stop_decision(config, _resolve_user_classes(state, config))
    return config, attrs.evolve(snapshot, state=state)


def _adopt_stored_transform(config: RunConfig, state: RunState) -> RunConfig:
    """Return `config` with a model in the coordinates of `state`, after checking its priors."""
    try:
        check_priors(state, config.model)
    except MismatchError as error:
        model = transform_distant_bounds(config.model)  # for a run that began in format 1
        try:
            check_priors(state, model)
        except MismatchError:
            raise error from None
        starts = copy.copy(config.starts)
        starts._model = model
        return attrs.evolve(config, model=model, starts=starts)
    return config


def _adopt_stored_ensemble(config: RunConfig, phase: Phase) -> RunConfig:
    """Return `config` with the earlier run's ensemble, unless the user has asked for another."""
    if not config.is_sampler_omitted and (
        change := find_user_change(phase.settings, phase.defaults, config.ensemble)
    ):
        raise MismatchError(change)
    ensemble = restore_ensemble(phase.settings, config.ensemble)
    if ensemble is None:
        difference = find_difference(phase.settings, describe_settings(config))
        raise MismatchError(f"{difference} (pass the sampler with the earlier run's settings)")
    return attrs.evolve(config, ensemble=ensemble)


def _resolve_user_classes(state: RunState, config: RunConfig) -> RunState:
    """Return `state` with instances of the user's classes for each `UnresolvedRecord`."""
    if UnresolvedRecord not in iterate_record_classes(state):
        return state
    preferred = list(iterate_record_classes(create_example_adaptive_states(config)))

    def find_class(module: str, name: str, fields: frozenset[str]) -> type:
        if (cls := find_user_class(module, name, fields, preferred)) is None:
            raise MismatchError(
                f"it holds a {name} (from {module}) with the fields {sorted(fields)}, and no such "
                "class is defined now"
            )
        return cls

    parts = state.populations, state.stage_states, state.checks
    populations, stage_states, checks = decode_value(*encode_value(parts, "state"), find_class)
    return attrs.evolve(state, populations=populations, stage_states=stage_states, checks=checks)


def _reset_stop_decision(config: RunConfig, state: RunState) -> RunState:
    """Return `state` without its verdict, so that the rules of `config` decide if it has ended."""
    phase, schedules = state.phase, digest_schedules(config)
    name = "warmup" if phase.warming_up else "until"
    # The same tests keep their schedule, so that an extended run equals one that never stopped.
    checks = state.checks if phase.schedules.get(name) == schedules[name] else {}
    provisional = phase.provisional and config.provisional
    phase = attrs.evolve(phase, verdict=None, provisional=provisional, schedules=schedules)
    return attrs.evolve(state, phase=phase, checks=checks)


def reopen_incomplete_warmup(driver: Driver) -> None:
    """Return to a warm-up that the earlier run's budget cut short, if this run's has room for it.

    Stages that never started are then started. Otherwise a sample that has converged is kept.
    """
    state, stages = driver.state, driver.engine.stages
    has_more_budget = driver.config.until.spent(driver.run) < state.phase.budget_cutoff
    if not has_more_budget or driver.budget.is_exhausted(driver.run):
        return
    if stages.has_unstarted_stage(state.stage_states):
        driver.reopen_warmup(start_stages=True)
    elif (
        not state.phase.warming_up
        and state.phase.warmup_cause == StopCause.BUDGET
        and not stages.check_readiness(state.stage_states)
        and not build_result(driver.take_snapshot()).converged
    ):
        driver.reopen_warmup()
