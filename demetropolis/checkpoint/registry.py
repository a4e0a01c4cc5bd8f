"""The classes that a checkpoint can hold, and how to find one from its stored name."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from demetropolis.core.criterion import Verdict
from demetropolis.core.serialization import get_field_names
from demetropolis.core.stage import ArchiveState, Population
from demetropolis.core.state import State, Transition
from demetropolis.density.bijectors import Affine, MarginalPowerTransform
from demetropolis.density.student_mixture import Component, Shape
from demetropolis.density.support_classifier import SupportClassifier
from demetropolis.density.surrogate import LogRatioSurrogate
from demetropolis.density.triangular_map import TriangularMap
from demetropolis.emulation.derivatives import Quadratic
from demetropolis.emulation.emulator import Emulator
from demetropolis.emulation.local_mixture import LocalMixture
from demetropolis.emulation.posterior import EmulatedPosterior
from demetropolis.emulation.regression import Kernel, KernelRegression
from demetropolis.ensemble.divergence_guard import DivergenceGuard
from demetropolis.ensemble.stages import StageStates
from demetropolis.ensemble.swaps import SwapStatistics
from demetropolis.ensemble.tempering import LadderState
from demetropolis.evaluation.log import (
    FailureGroup,
    Failures,
    JournalEntry,
    JournalTotals,
    References,
)
from demetropolis.evaluation.log_store import LogChunk
from demetropolis.model.batch_result import BatchResult
from demetropolis.model.layout import Layout
from demetropolis.model.series_record import SeriesRecord
from demetropolis.moves.fitted import DensityAdaptationState
from demetropolis.moves.random_walk import Moments, StepSearchState
from demetropolis.moves.step_search import StepSearch
from demetropolis.moves.subspace import CrossoverStatistics
from demetropolis.optimize.basins import Basin, Mode, ModeSearchState
from demetropolis.runtime.state import Phase, RunState
from demetropolis.runtime.trace import TraceChunk
from demetropolis.warmup.adaptation import WindowState
from demetropolis.warmup.annealing import AnnealingState
from demetropolis.warmup.audit.auditor import AuditState
from demetropolis.warmup.mode_search import ScoutState
from demetropolis.warmup.outliers import ChainCheckState, ChainReset
from demetropolis.warmup.proposal_tuning import ProposalTuning
from demetropolis.warmup.window import MoveCounters, WindowHistory

_PACKAGE = __name__.partition(".")[0]

# Stored under their Python names and fields. A change to either needs an entry in migrate.py.
REGISTERED_CLASSES: Mapping[str, type] = {
    cls.__name__: cls
    for cls in (
        # core
        Verdict,
        ArchiveState,
        Population,
        State,
        Transition,
        # density
        Affine,
        MarginalPowerTransform,
        Component,
        Shape,
        SupportClassifier,
        LogRatioSurrogate,
        TriangularMap,
        # emulation
        Quadratic,
        Emulator,
        LocalMixture,
        EmulatedPosterior,
        Kernel,
        KernelRegression,
        # ensemble
        DivergenceGuard,
        StageStates,
        SwapStatistics,
        LadderState,
        # evaluation
        JournalEntry,
        JournalTotals,
        LogChunk,
        FailureGroup,
        Failures,
        References,
        # model
        Layout,
        BatchResult,
        SeriesRecord,
        # moves
        DensityAdaptationState,
        Moments,
        StepSearchState,
        StepSearch,
        CrossoverStatistics,
        # optimize
        Basin,
        Mode,
        ModeSearchState,
        # runtime
        Phase,
        RunState,
        TraceChunk,
        # warmup
        AuditState,
        ScoutState,
        WindowState,
        AnnealingState,
        ChainReset,
        ChainCheckState,
        ProposalTuning,
        MoveCounters,
        WindowHistory,
    )
}


class UnresolvedRecord:
    """Placeholder for a stored object whose class is unresolved. Its fields are attributes.

    Attributes:
        module: The module that defined the class.
        class_name: The qualified name of the class.
        fields: The field values by name.
    """

    def __init__(self, module: str, kind: str, fields: Mapping[str, Any]):
        self.module, self.class_name, self.fields = module, kind, fields

    def __getattr__(self, name: str) -> Any:
        try:
            return vars(self)["fields"][name]
        except KeyError:
            raise AttributeError(name) from None

    def __repr__(self) -> str:
        return f"{self.class_name}({', '.join(f'{k}={v!r}' for k, v in self.fields.items())})"


def get_stored_module(cls: type) -> str | None:
    """Return the module name to store for `cls`: None for a registered class.

    Raises:
        TypeError: `cls` is internal to this package, and is not registered.
    """
    if REGISTERED_CLASSES.get(cls.__name__) is cls:
        return None
    if str(cls.__module__).partition(".")[0] == _PACKAGE and not is_public_name(cls.__name__):
        raise TypeError(f"{cls.__module__}.{cls.__qualname__} is not in REGISTERED_CLASSES")
    return cls.__module__


def is_public_name(name: str) -> bool:
    """Return whether the package exports `name`.

    A user's state may hold a public class, such as a move. That is stored like a user's class.
    """
    return name in sys.modules[_PACKAGE].__all__


def find_user_class(
    module: str, name: str, fields: frozenset[str], preferred: Iterable[type] = ()
) -> type | None:
    """Find a user's record class among those already defined. Nothing is imported.

    A script may have become a module, and a notebook may have defined a class twice. So the order
    is: `preferred`, the newest in `module`, the newest elsewhere.

    Args:
        module: The stored module name.
        name: The qualified name that the class must have.
        fields: The field names that the class must have.
        preferred: The classes to try first.
    """
    named = [cls for cls in _iterate_subclasses(object, set()) if cls.__qualname__ == name][::-1]
    for cls in (*preferred, *sorted(named, key=lambda cls: cls.__module__ != module)):
        if cls.__qualname__ == name and _is_record_class(cls, fields):
            return cls
    return None


def _is_record_class(cls: type, fields: frozenset[str]) -> bool:
    names = get_field_names(cls)
    # A finalizer would run code on values from the file.
    return names is not None and fields == set(names) and not hasattr(cls, "__del__")


def _iterate_subclasses(base: type, visited_ids: set[int]) -> Iterator[type]:
    cls: type
    for cls in type.__subclasses__(base):
        if id(cls) not in visited_ids:
            visited_ids.add(id(cls))
            yield cls
            yield from _iterate_subclasses(cls, visited_ids)


def iterate_record_classes(value: Any) -> Iterator[type]:
    """Yield the class of every record within `value`, `UnresolvedRecord` included."""
    children: Iterable[Any] = ()
    if isinstance(value, UnresolvedRecord):
        yield UnresolvedRecord
    elif (names := get_field_names(type(value))) is not None:
        yield type(value)
        children = [getattr(value, name, None) for name in names]
    elif isinstance(value, Mapping):
        children = value.values()
    elif isinstance(value, tuple | list):
        children = value
    for child in children:
        yield from iterate_record_classes(child)


def build_registered_instance(name: str, fields: Mapping[str, Any]) -> Any:
    """Return an instance of the registered class `name`, with the values in `fields`.

    Raises:
        ValueError: The class is not registered, or a field is unknown or missing.
    """
    if name in REGISTERED_CLASSES:
        return build_instance(REGISTERED_CLASSES[name], fields)
    if is_public_name(name):  # format 1 stores these without a module
        return UnresolvedRecord(_PACKAGE, name, fields)
    raise ValueError(f"the stored class {name!r} is not registered")


def build_instance(cls: Any, fields: Mapping[str, Any]) -> Any:
    """Return an instance of `cls` without calling `__init__`: `fields` are already converted.

    Raises:
        ValueError: A field is unknown or missing. A default would silently change the run.
    """
    names = get_field_names(cls) or ()
    if set(names) != set(fields):
        raise ValueError(
            f"a stored {cls.__name__} has the unknown fields {sorted(set(fields) - set(names))} "
            f"and the missing fields {sorted(set(names) - set(fields))}"
        )
    if issubclass(cls, tuple):
        return tuple.__new__(cls, [fields[name] for name in names])
    instance = object.__new__(cls)
    for name in names:
        object.__setattr__(instance, name, fields[name])
    return instance
