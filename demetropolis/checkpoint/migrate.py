"""Converts the records of a format 1 checkpoint to today's classes, as they are decoded.

This is the only file that uses format 1's names. To change a stored class, or a class that appears
in the stored settings text, add to its entry in `MIGRATIONS`.
"""

import importlib.resources
import json
from collections.abc import Callable, Mapping
from typing import Any

import attrs

from demetropolis.checkpoint.codec import decode_value
from demetropolis.checkpoint.registry import build_registered_instance
from demetropolis.core.criterion import StopCause
from demetropolis.evaluation.log import FailureGroup
from demetropolis.optimize.basins import ModeSearchState
from demetropolis.warmup.adaptation import WindowState
from demetropolis.warmup.audit.auditor import AuditState
from demetropolis.warmup.mode_search import ScoutState

Fields = dict[str, Any]


@attrs.frozen(kw_only=True)
class ClassMigration:
    """How one class has changed since format 1. The steps apply in the order of the attributes.

    `renamed_fields` and `new_name` apply to the settings text too.

    Attributes:
        convert_fields: Returns new fields from the stored ones: it may split or reshape arrays, map
            strings, and add or drop fields. It sees format 1's field names. The values are decoded,
            and nested records are already instances of today's classes.
        added_fields: The value in an old file of each field that format 1 lacks.
        renamed_fields: Today's field names, by their earlier names.
        new_name: Today's class name, if it differs.
    """

    convert_fields: Callable[[Fields], Fields] = dict
    added_fields: Mapping[str, Any] = attrs.field(factory=dict)
    renamed_fields: Mapping[str, str] = attrs.field(factory=dict)
    new_name: str | None = None


def _convert_phase(fields: Fields) -> Fields:
    schedules = {
        phase: SCHEDULE_DIGESTS.get(digest, digest) for phase, digest in fields["schedules"].items()
    }
    return fields | {
        "settings": migrate_settings(fields["settings"]),
        "generator_digest": "",
        "defaults": _migrate_defaults(),
        "schedules": schedules,
        **_infer_warmup_ending(fields),
    }


def _convert_failures(fields: Fields) -> Fields:
    """Format 1 has the cause of the first failure only."""
    groups = (FailureGroup(fields["cause"], 1, fields["point"]),) if fields["count"] else ()
    return fields | {"groups": groups}


def _migrate_defaults() -> dict[str, dict[str, str]]:
    """Return the first release's defaults, which format 1 does not store, with today's names."""
    text = importlib.resources.files(__package__).joinpath("format_1_defaults.json").read_text()
    return {
        get_migration(name).new_name or name: migrate_settings(settings)
        for name, settings in json.loads(text).items()
    }


def _infer_cause(reason: str) -> str:
    """Return the stop cause for one of format 1's messages."""
    causes = {
        "reached the default limit": StopCause.DEFAULT_LIMIT,
        "more draws would not fit in memory": StopCause.MEMORY_LIMIT,
        "half of the run's budget was spent": StopCause.BUDGET,
        "the run's budget was spent": StopCause.BUDGET,
        "its stages were ready": StopCause.STAGES_READY,
    }
    matches = (cause for prefix, cause in causes.items() if reason.startswith(prefix))
    return next(matches, StopCause.CRITERION).value


def _infer_warmup_ending(fields: Fields) -> Fields:
    cause = _infer_cause(fields["warmup_reason"]) if fields["warmup_reason"] else ""
    may_be_cut = cause == StopCause.BUDGET or (fields["started"] and fields["warming_up"])
    # The fraction that was spent is unknown; 1 lets any budget with room for warm-up complete it.
    return {"warmup_cause": cause, "budget_cutoff": float(may_be_cut)}


def _convert_round(fields: Fields) -> Fields:
    statuses = {"untried": "unchecked", "on course": "accepted", "refit": "refit"}
    # The audit now finds the points that `errand` led to.
    kept = {name: v for name, v in fields.items() if name not in ("errand", "home", "n_errands")}
    return kept | {"verdict": statuses[fields["verdict"]]}


def _convert_memories(fields: Fields) -> Fields:
    is_superseded = any(isinstance(state, WindowState) for state in fields["stages"])
    stages = tuple(
        ScoutState(state, is_superseded=is_superseded)
        if isinstance(state, ModeSearchState)
        else state
        for state in fields["stages"]
    )
    return fields | {"stages": stages}


# By format 1's class name, in alphabetical order. A class without an entry is unchanged.
MIGRATIONS: dict[str, ClassMigration] = {
    "Affine": ClassMigration(
        renamed_fields={"root": "covariance_factor", "inverse_root": "inverse_factor"}
    ),
    "Basin": ClassMigration(
        added_fields={"discovery_index": 0},
        renamed_fields={
            "frame": "whitening",
            "height": "log_density",
            "smooth": "is_smooth",
            "ridge": "secondary_optima",
        },
    ),
    "Batch": ClassMigration(
        added_fields={"log_prior": None, "first_record": -1}, new_name="JournalEntry"
    ),
    "Component": ClassMigration(
        renamed_fields={
            "layers": "bijectors",
            "freedom": "degrees_of_freedom",
            "frame": "whitening",
            "tilt": "surrogate",
            "fence": "support_classifier",
        }
    ),
    "Cooling": ClassMigration(
        renamed_fields={
            "home": "initial_population",
            "reach": "divergence_guard",
            "age": "n_generations",
            "last": "last_points",
            "gathered": "cold_points",
        },
        new_name="AnnealingState",
    ),
    "Covariance": ClassMigration(renamed_fields={"root": "factor"}),
    "CrossoverGains": ClassMigration(
        renamed_fields={"uses": "n_proposed", "distance": "squared_jump_distance"},
        new_name="CrossoverStatistics",
    ),
    "Fence": ClassMigration(renamed_fields={"frame": "whitening"}, new_name="SupportClassifier"),
    "Guide": ClassMigration(
        added_fields={"is_adaptive": False, "emulated": None},
        renamed_fields={
            "shape": "density",
            "weights": "move_weights",
            "size": "step_size",
            "survey": "search",
            "basins": "basin_indices",
        },
        new_name="ProposalTuning",
    ),
    "History": ClassMigration(renamed_fields={"first": "window_start"}, new_name="WindowHistory"),
    "LadderState": ClassMigration(
        renamed_fields={
            "reach": "divergence_guard",
            "first_round": "first_window_length",
            "round": "window_length",
            "age": "n_generations",
            "log_drop": "log_deficit_sum",
        }
    ),
    "Layout": ClassMigration(added_fields={"fixed_masks": {}, "observations": ()}),
    "Margins": ClassMigration(
        renamed_fields={
            "left": "left_power",
            "right": "right_power",
            "bent_centre": "transformed_centre",
            "bent_scale": "transformed_scale",
        },
        new_name="MarginalPowerTransform",
    ),
    "Memories": ClassMigration(
        convert_fields=_convert_memories,
        added_fields={"is_start_interrupted": False},
        new_name="StageStates",
    ),
    "Failures": ClassMigration(convert_fields=_convert_failures),
    "Moments": ClassMigration(
        renamed_fields={"root": "covariance_factor", "count": "n_generations"}
    ),
    "Outcome": ClassMigration(
        added_fields={"seconds": (), "outputs": None}, new_name="BatchResult"
    ),
    "Phase": ClassMigration(convert_fields=_convert_phase),
    "Reach": ClassMigration(
        renamed_fields={"distance": "max_distance"}, new_name="DivergenceGuard"
    ),
    "Rescue": ClassMigration(new_name="ChainReset"),
    "Round": ClassMigration(
        convert_fields=_convert_round,
        added_fields={"audit": AuditState()},
        renamed_fields={
            "guide": "tuning",
            "tally": "counters",
            "planned": "min_length",
            "due": "next_check",
            "scouting": "n_search_evaluations",
            "earlier": "n_previous_generations",
            "rates": "ess_per_evaluation",
            "verdict": "status",
            "neck": "has_truncated_tail",
        },
        new_name="WindowState",
    ),
    "Rows": ClassMigration(new_name="TraceChunk"),
    "RunState": ClassMigration(
        added_fields={
            "best": None,
            "references": None,
            "n_records": 0,
            "n_speculative_evaluations": 0,
            "log": None,
            "journal_totals": None,
            "journal_best": None,
        },
        renamed_fields={"memories": "stage_states"},
    ),
    "Searching": ClassMigration(
        renamed_fields={"correlations": "adapt_correlations"}, new_name="StepSearchState"
    ),
    "ShapeLearner": ClassMigration(
        renamed_fields={"shape": "density", "count": "n_generations", "recent": "recent_points"},
        new_name="DensityAdaptationState",
    ),
    "StepSearch": ClassMigration(
        renamed_fields={
            "tallies": "outcome_counts",
            "count": "n_generations",
            "last_climb": "last_gain_generation",
        }
    ),
    "Survey": ClassMigration(
        added_fields={"is_screened": True, "sentinels": (), "objection": None},
        renamed_fields={
            "spread": "start_scale",
            "noise": "noise_sd",
            "cost": "n_evaluations",
            "landmarks": "high_density_iterates",
            "unfinished": "budget_exhausted",
        },
        new_name="ModeSearchState",
    ),
    "Swaps": ClassMigration(
        renamed_fields={"heading": "direction", "tried": "n_proposed", "accepted": "n_accepted"},
        new_name="SwapStatistics",
    ),
    "Tally": ClassMigration(
        renamed_fields={
            "proposals": "n_proposed",
            "accepted": "n_accepted",
            "jumps": "squared_jump_distance",
        },
        new_name="MoveCounters",
    ),
    "Tilt": ClassMigration(
        renamed_fields={"highest": "upper_bound", "lowest": "lower_bound"},
        new_name="LogRatioSurrogate",
    ),
    "Triangular": ClassMigration(
        renamed_fields={
            "standard": "standardization",
            "shift": "mean_coefficients",
            "slopes": "log_scale_coefficients",
            "bent": "nonlinear_columns",
        },
        new_name="TriangularMap",
    ),
    "Verdict": ClassMigration(
        convert_fields=lambda fields: fields | {"cause": _infer_cause(fields["reason"])}
    ),
    "Window": ClassMigration(
        renamed_fields={
            "last": "last_points",
            "moves": "move_counts",
            "age": "n_generations",
            "rescues": "resets",
            "spared": "retained",
        },
        new_name="ChainCheckState",
    ),
}

# Today's digest of a stopping rule, by format 1's. A digest cannot be inverted, so only common
# rules can be listed. For another rule that has changed, the schedule of checks restarts.
SCHEDULE_DIGESTS: dict[str, str] = {}


def get_migration(class_name: str) -> ClassMigration:
    """Return the migration of the class that format 1 calls `class_name`."""
    return MIGRATIONS.get(class_name) or ClassMigration()


def decode_format_1(text: str, data: bytes) -> Any:
    """Return the value that format 1 encoded as the JSON `text` and the array bytes `data`."""
    return decode_value(text, data, build_record=_migrate_record)


def _migrate_record(class_name: str, fields: Fields) -> Any:
    migration = get_migration(class_name)
    fields = {**migration.convert_fields(fields), **migration.added_fields}
    fields = {migration.renamed_fields.get(name, name): value for name, value in fields.items()}
    return build_registered_instance(migration.new_name or class_name, fields)


def migrate_settings(settings: Mapping[str, str]) -> dict[str, str]:
    """Return format 1's settings text, by path, with today's class and field names."""
    migrated: dict[str, str] = {}
    # Paths are in depth-first order, and the text of an object is its class name.
    ancestors: list[tuple[str, str]] = []  # old and new paths
    for path, text in settings.items():
        while ancestors and not path.startswith((f"{ancestors[-1][0]}.", f"{ancestors[-1][0]}[")):
            ancestors.pop()
        new_path = path
        if ancestors:
            parent, new_parent = ancestors[-1]
            renamed_fields = get_migration(settings[parent]).renamed_fields
            suffixes = {f".{old}": f".{new}" for old, new in renamed_fields.items()}
            suffix = path.removeprefix(parent)
            new_path = new_parent + suffixes.get(suffix, suffix)
        ancestors.append((path, new_path))
        migrated[new_path] = get_migration(text).new_name or text
    return migrated
