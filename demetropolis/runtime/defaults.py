"""Lets a run resume with its stored sampler after a release has changed a default.

A checkpoint holds the settings as text, and the defaults of the release that started it. A setting
may differ from today's if it is the same preset's or class's default on both sides: the user has
then changed nothing. The ensemble is rebuilt with the stored values.
"""

import ast
import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import attrs

from demetropolis.core.sampler import Sampler
from demetropolis.core.stage import WarmupStage
from demetropolis.core.subclasses import find_subclasses
from demetropolis.ensemble.archive import Archive
from demetropolis.ensemble.ensemble import Ensemble
from demetropolis.ensemble.tempering import Tempering
from demetropolis.runtime.fingerprint import (
    ENSEMBLE_PATH,
    Settings,
    describe_value,
    find_difference,
    is_within_path,
    split_value,
)

# By the name of a class, "Scout", or of a preset, "auto()". Paths are relative: ".starts".
Defaults = Mapping[str, Settings]

_PACKAGE = __name__.partition(".")[0]


def describe_defaults(ensemble: Ensemble) -> dict[str, Settings]:
    """Return today's defaults for the preset of `ensemble`, and for our classes within it."""
    defaults: dict[str, Settings] = {}
    for cls in _iterate_own_classes(ensemble):
        entry = {"": cls.__name__}
        for field in attrs.fields(cls):
            if field.eq and (default := _get_default(field)) is not attrs.NOTHING:
                entry |= describe_value(default, f".{field.name}")
        defaults[cls.__name__] = entry
    if ensemble.preset is not None:
        defaults[_get_preset_key(ensemble)] = describe_value(ensemble.preset(), "")
    return defaults


def _get_preset_key(ensemble: Ensemble) -> str:
    return "" if ensemble.preset is None else f"{ensemble.preset.__name__}()"


def _get_default(field: Any) -> Any:
    default = field.default
    if hasattr(default, "takes_self"):  # an attrs.Factory
        return attrs.NOTHING if default.takes_self else default.factory()
    return default


def _is_own_class(cls: type) -> bool:
    return attrs.has(cls) and str(cls.__module__).partition(".")[0] == _PACKAGE


def _iterate_own_classes(value: Any) -> Iterator[Any]:
    """Yield the classes of our objects within `value`. A user's objects are not entered."""
    is_own = _is_own_class(type(value))
    if is_own:
        yield type(value)
    if is_own or isinstance(value, tuple):
        for child in split_value(value, "")[1].values():
            yield from _iterate_own_classes(child)


def _find_default_sources(
    settings: Settings, defaults: Defaults, preset_key: str
) -> dict[str, str]:
    """Return, for each path that has its default value, the key in `defaults` that supplies it.

    The preset takes precedence over classes, and an outer class over an inner one.
    """
    sources: dict[str, tuple[str, str]] = {}
    for root, key in ((ENSEMBLE_PATH, preset_key), *settings.items()):
        for suffix, text in defaults.get(key, {}).items():
            if suffix:
                sources.setdefault(root + suffix, (key, text))
    return {path: key for path, (key, text) in sources.items() if settings.get(path) == text}


def find_user_change(stored: Settings, stored_defaults: Defaults, ensemble: Ensemble) -> str | None:
    """Describe the first difference from the `stored` sampler that no change of a default explains.

    Args:
        stored: The settings of the earlier run.
        stored_defaults: The defaults of the release that started it.
        ensemble: The sampler that was passed now.
    """
    current, preset_key = describe_value(ensemble, ENSEMBLE_PATH), _get_preset_key(ensemble)
    old_sources = _find_default_sources(stored, stored_defaults, preset_key)
    new_sources = _find_default_sources(current, describe_defaults(ensemble), preset_key)
    for path, text in stored.items():
        if current.get(path, text) == text:
            continue
        is_default = path in old_sources and old_sources[path] == new_sources.get(path)
        # A changed default may add or remove objects. Their settings must be defaults too.
        has_custom_descendant = any(
            is_within_path(inner, path) and inner not in sources and inner not in others
            for settings, sources, others in (
                (stored, old_sources, current),
                (current, new_sources, stored),
            )
            for inner in settings
        )
        if not is_default or has_custom_descendant:
            return f"{path} was {text} and is now {current[path]}"
    return None


def restore_ensemble(stored: Settings, ensemble: Ensemble) -> Ensemble | None:
    """Return `ensemble` with the `stored` settings, or None if their text cannot be inverted."""
    with contextlib.suppress(TypeError, ValueError, SyntaxError):
        restored: Ensemble = _restore_value(stored, ENSEMBLE_PATH, ensemble)
        if find_difference(stored, describe_value(restored, ENSEMBLE_PATH)) is None:
            return restored
    return None


def _restore_value(stored: Settings, path: str, candidate: Any) -> Any:
    """Return the value that `stored` describes at `path`, reusing matching parts of `candidate`.

    Arrays, functions and a user's objects can only come from `candidate`.
    """
    if find_difference(stored, describe_value(candidate, path)) is None:
        return candidate
    text = stored[path]
    if text.endswith(" items"):
        items = dict(enumerate(candidate)) if isinstance(candidate, tuple) else {}
        indices = range(int(text.removesuffix(" items")))
        return tuple(_restore_value(stored, f"{path}[{i}]", items.get(i)) for i in indices)
    if any(other != path and is_within_path(other, path) for other in stored):
        return _restore_object(stored, path, candidate)
    return float(text) if text in ("inf", "-inf") else ast.literal_eval(text)


def _restore_object(stored: Settings, path: str, candidate: Any) -> Any:
    is_same_class = type(candidate).__name__ == stored[path] and attrs.has(type(candidate))
    cls: Any = type(candidate) if is_same_class else _find_own_class(stored[path])
    arguments = {}
    for field in attrs.fields(cls):
        if field.init and (field_path := f"{path}.{field.name}") in stored:
            value = getattr(candidate, field.name) if is_same_class else _get_default(field)
            arguments[field.alias] = _restore_value(stored, field_path, value)
    if not arguments:
        raise ValueError(f"{path} is another class with the name {stored[path]}")
    return attrs.evolve(candidate, **arguments) if is_same_class else cls(**arguments)


def _find_own_class(name: str) -> type:
    for cls in (Archive, Tempering, *find_subclasses(Sampler), *find_subclasses(WarmupStage)):
        # attrs replaces a class by one with slots, and the original may still be a subclass.
        if cls.__name__ == name and _is_own_class(cls) and "__slots__" in vars(cls):
            return cls
    raise ValueError(f"{name} is not a class of this package")
