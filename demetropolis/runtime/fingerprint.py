"""Settings as text, so that two runs can be compared and their difference named."""

import hashlib
import json
import numbers
from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np

from demetropolis.core.arrays import Rng
from demetropolis.core.criterion import Combination, StoppingCriterion
from demetropolis.core.sampler import Sampler
from demetropolis.core.serialization import get_field_names
from demetropolis.core.stage import WarmupStage
from demetropolis.runtime.config import RunConfig

Settings = Mapping[str, str]  # text by path, such as {"sampler.archive.thin": "10"}

ENSEMBLE_PATH = "sampler"
# Stored settings depend on these two, so they cannot change.
_MAX_LISTED_ITEMS = 32  # a longer sequence is described by one digest
_MAX_DEPTH = 20  # a user's object may refer to itself


def describe_settings(config: RunConfig) -> dict[str, str]:
    """Return all settings that must stay the same for a run to resume."""
    layout = config.model.layout
    kinds = ["integer " if integer else "" for integer in layout.integer]
    free = zip(kinds, layout.names, layout.shapes, strict=True)
    settings = {"parameters": ", ".join(f"{k}{name}{list(shape) or ''}" for k, name, shape in free)}
    for name, value in layout.fixed.items():
        settings |= describe_value(value, f"the fixed value {name}")
    settings |= describe_value(config.ensemble, ENSEMBLE_PATH)
    del settings[f"{ENSEMBLE_PATH}.n_chains"]  # only a default for `n_chains`
    for name in ("n_chains", "thin", "warmup"):
        settings |= describe_value(getattr(config, name), name)
    return settings


def digest_schedules(config: RunConfig) -> dict[str, str]:
    """Return, for each phase, a digest of its rule's statistical tests, without the limits."""
    return {
        "warmup": _compute_digest(repr(_describe_tests(config.warmup_rule)).encode()),
        "until": _compute_digest(repr(_describe_tests(config.sampling_rule)).encode()),
    }


def digest_generator(rng: Rng) -> str:
    """Return a digest of the generator's state, which identifies a seed of any kind."""
    return _compute_digest(json.dumps(rng.bit_generator.state, default=np.ndarray.tolist).encode())


def _describe_tests(rule: StoppingCriterion) -> Any:
    if isinstance(rule, Combination):
        return type(rule).__name__, [_describe_tests(member) for member in rule.members]
    return describe_value(rule, "") if rule.statistical else None


def _compute_digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:8]


def describe_value(value: Any, path: str, depth: int = 0) -> dict[str, str]:
    """Return `value` at `path`, and the settings within it, as text that no process changes."""
    if isinstance(value, np.generic | np.ndarray) and value.size == 1:
        value = value.item()
    if value is None or isinstance(value, bool | str):
        return {path: repr(value)}
    if isinstance(value, numbers.Real):
        return {path: f"{float(value):.12g}"}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        # Single precision, because computed settings differ in their last bits between machines.
        with np.errstate(over="ignore"):
            digest = _compute_digest(value.astype("<f4").tobytes())
        return {path: f"an array of shape {value.shape} ({digest})"}
    text, parts = split_value(value, path)
    described: dict[str, str] = {}
    for name, part in parts.items() if depth < _MAX_DEPTH else ():
        described |= describe_value(part, name, depth + 1)
    if len(parts) > _MAX_LISTED_ITEMS:
        return {path: f"{text} ({_compute_digest(repr(described).encode())})"}
    return {path: text} | described


def split_value(value: Any, path: str) -> tuple[str, dict[str, Any]]:
    """Return the text for `value` itself, and its direct children by their paths below `path`."""
    cls = type(value)
    if isinstance(value, Mapping):
        keys = [key if isinstance(key, str | int) else i for i, key in enumerate(value)]
        parts = {f"{path}[{key!r}]": part for key, part in zip(keys, value.values(), strict=True)}
        return f"a mapping of {sorted(map(str, keys))}", parts
    if isinstance(value, tuple | list):
        return f"{len(value)} items", {f"{path}[{i}]": part for i, part in enumerate(value)}
    names = get_field_names(cls) or ()
    if attrs.has(cls):
        names = tuple(field.name for field in attrs.fields(cls) if field.eq)
    elif not names and isinstance(value, Sampler | WarmupStage | StoppingCriterion):
        # In a plain class, lists and private attributes are more often records than settings.
        attributes = vars(value).items()
        names = tuple(n for n, v in attributes if n[0] != "_" and not isinstance(v, list | dict))
    name = cls.__name__ if names else getattr(value, "__name__", cls.__name__)
    return name, {f"{path}.{name}": getattr(value, name, None) for name in names}


def is_within_path(path: str, ancestor: str) -> bool:
    """Return True if `path` is `ancestor` or one of its descendants."""
    return path == ancestor or path.startswith((f"{ancestor}.", f"{ancestor}["))


def find_difference(old: Settings, new: Settings) -> str | None:
    """Describe the first setting that differs. A path that only one side has is ignored."""
    for path in old:
        if path in new and old[path] != new[path]:
            return f"{path} was {old[path]} and is now {new[path]}"
    return None
