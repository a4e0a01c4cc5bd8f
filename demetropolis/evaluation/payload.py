"""Serializes a model for workers, and loads copies of it that draw independent noise."""

import contextlib
import functools
import io
import os
import pickle
import pkgutil
import random
import sys
from collections.abc import Iterator
from typing import Any

import attrs
import numpy as np

from demetropolis.core.arrays import Array
from demetropolis.core.errors import WorkerError
from demetropolis.model import BatchResult, Model
from demetropolis.model.layout import Layout

RandomSource = np.random.BitGenerator | random.Random

_CACHED_FUNCTION_TYPE = type(functools.cache(len))


def serialize_model(model: Model) -> bytes:
    """Return the payload from which `ModelCopy` loads `model` in another process.

    Raises:
        WorkerError: `model` cannot be pickled.
    """
    import cloudpickle

    random_sources: list[RandomSource] = []

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: Any) -> Any:
            if _is_random_source(value):
                random_sources.append(value)
            elif value is model.layout:
                return _drop_fixed_values(value).__reduce_ex__(pickle.DEFAULT_PROTOCOL)
            elif type(value) is _CACHED_FUNCTION_TYPE and not _is_importable(value):
                return _rebuild_cached_function, (value.__wrapped__, value.cache_parameters())
            elif type(value) is functools.cached_property:  # holds a lock before Python 3.12
                return functools.cached_property, (value.func,), {"attrname": value.attrname}
            return super().reducer_override(value)

    file = io.BytesIO()
    jax = sys.modules.get("jax")
    try:
        # Items are pickled in order: JAX is configured before any array is loaded, and
        # `random_sources` is complete by the time it is reached.
        precision = jax and _JaxPrecision(jax.config.jax_enable_x64)
        Pickler(file).dump((precision, model, random_sources))
    except Exception as error:
        raise WorkerError(
            f"workers: the model cannot be sent to other processes ({error}). Open files, "
            "locks and connections inside the function, or use a ThreadPoolExecutor."
        ) from error
    return file.getvalue()


class ModelCopy:
    """A deserialized model, for use by one thread.

    All copies start with equal random number generators. Each generator is reseeded from the
    operating system after the first call that advances it. One that the model only copies or
    resets therefore keeps its effect, and a deterministic model stays deterministic.
    """

    def __init__(self, payload: bytes):
        _, model, random_sources = pickle.loads(payload)
        self._model: Model = model
        self._unused_sources = {
            source: pickle.dumps(source) for source in (*random_sources, *_find_module_sources())
        }

    def call(self, points: Array) -> BatchResult:
        """Return `Model.call(points)`."""
        try:
            return self._model.call(points)
        finally:
            for source, initial_state in list(self._unused_sources.items()):
                if pickle.dumps(source) != initial_state:
                    _reseed_source(source)
                    del self._unused_sources[source]


class _JaxPrecision:
    """Sets `jax_enable_x64` in the process that unpickles it."""

    def __init__(self, enable_x64: bool):
        self._enable_x64 = enable_x64

    def __reduce__(self) -> tuple[Any, ...]:
        return _set_jax_precision, (self._enable_x64,)


def _set_jax_precision(enable_x64: bool) -> None:
    # JAX reads the variable on import, which a model that does not use it should not pay for.
    os.environ["JAX_ENABLE_X64"] = str(int(enable_x64))
    if jax := sys.modules.get("jax"):
        jax.config.update("jax_enable_x64", enable_x64)


def _drop_fixed_values(layout: Layout) -> Layout:
    """Return `layout` without its copies of the fixed arrays, which only results use."""
    return attrs.evolve(
        layout, fixed={}, fixed_masks={}, other_fixed=(*layout.fixed, *layout.other_fixed)
    )


def _is_importable(function: Any) -> bool:
    with contextlib.suppress(AttributeError, ImportError, ValueError):
        name = f"{function.__module__}:{function.__qualname__}"
        return function.__module__ != "__main__" and pkgutil.resolve_name(name) is function
    return False


def _rebuild_cached_function(function: Any, cache_parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**cache_parameters)(function)


def _is_random_source(value: Any) -> bool:
    return type(value) is random.Random or issubclass(type(value), np.random.BitGenerator)


def _find_module_sources() -> Iterator[RandomSource]:
    """Yield the generators that are module attributes, NumPy's and Python's global ones too."""
    for module in list(sys.modules.values()):
        # Attribute access or isinstance would trigger lazy modules and proxies.
        with contextlib.suppress(AttributeError):
            for value in list(object.__getattribute__(module, "__dict__").values()):
                if type(value) in (np.random.Generator, np.random.RandomState):
                    yield value._bit_generator
                elif _is_random_source(value):
                    yield value


def _reseed_source(source: Any) -> None:
    if isinstance(source, random.Random):
        source.seed()
    else:
        source.__setstate__(type(source)().__getstate__())  # the seed sequence too, for `spawn`
