"""Runs an ensemble's warm-up stages and its temperature ladder, between generations."""

from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from demetropolis.core.stage import AuditedSample, Population, Warmup
from demetropolis.ensemble.ensemble import Ensemble, Populations


@attrs.frozen(eq=False)
class StageStates:
    """The states of the stages and the ladder.

    Attributes:
        stages: One entry for each stage that has started, in order.
        ladder: None without tempering, and until the ladder has started.
        is_start_interrupted: Whether the budget ended while a stage was starting.
    """

    stages: tuple[Any, ...] = ()
    ladder: Any = None
    is_start_interrupted: bool = False


class StageRunner:
    """Calls the hooks of the stages and the ladder. All state is passed in and returned."""

    def __init__(self, ensemble: Ensemble):
        self._stages, self._tempering = ensemble.stages, ensemble.tempering

    def has_unstarted_stage(self, stage_states: StageStates) -> bool:
        """Return True if a stage has no state in `stage_states`."""
        return len(stage_states.stages) < len(self._stages)

    def start_next_stage(
        self, populations: Populations, stage_states: StageStates, warmup: Warmup
    ) -> tuple[Populations, StageStates]:
        """Start the first stage that has not started."""
        cold, stage_state = self._stages[len(stage_states.stages)].start(populations[0], warmup)
        stage_states = attrs.evolve(stage_states, stages=(*stage_states.stages, stage_state))
        return (cold, *populations[1:]), stage_states

    def start_ladder(
        self, populations: Populations, stage_states: StageStates, warmup: Warmup
    ) -> tuple[Populations, StageStates]:
        """Complete the start: add the hot populations, if the ensemble has tempering."""
        is_interrupted = self.has_unstarted_stage(stage_states) and warmup.length != 0
        stage_states = attrs.evolve(stage_states, is_start_interrupted=is_interrupted)
        if self._tempering is None:
            return populations, stage_states
        populations, ladder = self._tempering.start(populations[0], warmup)
        return populations, attrs.evolve(stage_states, ladder=ladder)

    def update_stages(
        self, populations: Populations, stage_states: StageStates, warmup: Warmup
    ) -> tuple[Populations, StageStates]:
        """After a generation, call the ladder's `update`, and each stage's `update` or `review`."""
        ladder, states = stage_states.ladder, list(stage_states.stages)
        if self._tempering is not None:
            populations, ladder = self._tempering.update(ladder, populations, warmup)
        cold = populations[0]
        for index, stage in enumerate(self._stages[: len(states)]):
            if warmup.target.warming_up:
                cold, states[index] = stage.update(states[index], cold, warmup)
            elif warmup.provisional:
                states[index] = stage.review(states[index], cold, warmup)
        return (cold, *populations[1:]), StageStates(
            tuple(states), ladder, stage_states.is_start_interrupted
        )

    def finish_stages(
        self, populations: Populations, stage_states: StageStates, warmup: Warmup
    ) -> Populations:
        """Call each stage's `finish`, and return the populations for sampling."""
        cold = populations[0]
        for stage, stage_state in zip(self._stages, stage_states.stages, strict=False):
            cold = stage.finish(stage_state, cold, warmup)
        if cold.beta != 1:
            raise ValueError(f"a warm-up stage left beta at {cold.beta}; its finish must restore 1")
        return (cold, *populations[1:])

    def audit_sample(
        self, cold: Population, stage_states: StageStates, sample: AuditedSample, warmup: Warmup
    ) -> StageStates:
        """Call each stage's `audit`."""
        pairs = zip(self._stages, stage_states.stages, strict=False)
        states = tuple(stage.audit(state, sample, cold, warmup) for stage, state in pairs)
        return attrs.evolve(stage_states, stages=states)

    def check_readiness(self, stage_states: StageStates) -> bool | None:
        """Return False if any `ready` hook does, else True if any does, else None."""
        if not stage_states.stages and stage_states.ladder is None:  # called after every generation
            return None
        answers = [part.ready(state) for part, state in self._pair_with_states(stage_states)]
        definite = [answer for answer in answers if answer is not None]
        return all(definite) if definite else None

    def collect_objections(self, stage_states: StageStates) -> str:
        """Return the stages' objections to the draws, joined; an empty string if there are none."""
        pairs = zip(self._stages, stage_states.stages, strict=False)
        return "; ".join(filter(None, (stage.objection(state) for stage, state in pairs)))

    def collect_reports(self, stage_states: StageStates) -> Mapping[str, Any]:
        """Return the entries of `result.reports`."""
        reports: dict[str, Any] = {}
        for part, state in self._pair_with_states(stage_states):
            reports |= part.report(state)
        if objection := self.collect_objections(stage_states):
            reports["objection"] = objection
        elif stage_states.is_start_interrupted:
            name = type(self._stages[len(stage_states.stages)]).__name__
            reports["objection"] = f"the budget ended before the warm-up stage {name} had started"
        return reports

    def _pair_with_states(self, stage_states: StageStates) -> Sequence[tuple[Any, Any]]:
        """Return each started stage, and the ladder, with its state."""
        pairs: list[Any] = list(zip(self._stages, stage_states.stages, strict=False))
        if stage_states.ladder is not None:
            pairs.append((self._tempering, stage_states.ladder))
        return pairs
