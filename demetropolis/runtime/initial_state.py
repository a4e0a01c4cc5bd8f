"""The state of a new run."""

from typing import Any

import numpy as np

from demetropolis.core.arrays import Rng
from demetropolis.ensemble.stages import StageStates
from demetropolis.evaluation.log import Failures
from demetropolis.runtime.config import RunConfig
from demetropolis.runtime.defaults import describe_defaults
from demetropolis.runtime.fingerprint import describe_settings, digest_generator, digest_schedules
from demetropolis.runtime.state import (
    Phase,
    RunState,
    Snapshot,
    get_generator_state,
    get_seed_state,
)
from demetropolis.runtime.trace import TraceChunk


def create_initial_snapshot(config: RunConfig, rng: Rng) -> Snapshot:
    """Return a run of `config` whose chains have no starting points yet."""
    phase = Phase(
        config.thin,
        get_seed_state(rng),
        generator_digest=digest_generator(rng),
        settings=describe_settings(config),
        defaults=describe_defaults(config.ensemble),
        schedules=digest_schedules(config),
    )
    labels = tuple(move.label for move in config.ensemble.sampler.prepare(config.model).moves())
    state = RunState(
        populations=(),
        stage_states=StageStates(),
        phase=phase,
        generation=0,
        n_rows=0,
        generator=get_generator_state(rng),
        n_evaluations=0,
        failures=Failures(),
        uses=(0,) * len(labels),
        accepted=(0,) * len(labels),
        checks={},
    )
    x = np.empty((0, config.n_chains, config.model.dimension))
    rows = TraceChunk(0, x, np.empty(x.shape[:2]), {})
    return Snapshot(state, rows, config.model.layout, labels, {}, config.keep_warmup, config)


def create_example_adaptive_states(config: RunConfig) -> list[Any]:
    """Return an example of each move's adaptive state, for its class, without any evaluation."""
    model = config.model
    z = np.random.default_rng(0).standard_normal((config.n_chains, model.dimension))
    return [
        move.initial_adaptive_state(model.to_natural(z) if move.space == "natural" else z)
        for move in config.ensemble.sampler.prepare(model).moves()
    ]
