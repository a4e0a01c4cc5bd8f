"""Encodes values as JSON and raw array bytes. Decoding runs no code that the data names.

docs/checkpoint-format.md specifies the encoding, which every later release must be able to read.
"""

import json
import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any

import attrs
import numpy as np

from demetropolis.checkpoint.registry import (
    UnresolvedRecord,
    build_instance,
    build_registered_instance,
    get_stored_module,
)
from demetropolis.core.serialization import get_field_names

Encoded = tuple[str, bytes]
# Finds a user's class from its module, qualified name and field names.
ClassFinder = Callable[[str, str, frozenset[str]], type | None]
# Builds an instance of one of this package's classes from its stored name and decoded fields.
RecordBuilder = Callable[[str, dict[str, Any]], Any]

_DTYPE_KINDS = "biufcUSmM"  # no objects, and no structured types that could hold them
_COLLECTIONS: dict[str, type] = {"tuple": tuple, "list": list, "set": set, "frozenset": frozenset}
_COLLECTION_TAGS = {cls: tag for tag, cls in _COLLECTIONS.items()}


def encode_value(value: Any, path: str, lenient: bool = False) -> Encoded:
    """Return the JSON text of `value`, and the bytes of its arrays.

    Args:
        value: The value to encode.
        path: The name of `value` in error messages.
        lenient: Whether an unsupported part is replaced by its `repr`.

    Raises:
        TypeError: A part is unsupported, and `lenient` is False.
    """
    encoder = _Encoder(lenient)
    tree = encoder.encode_value(value, path)
    return json.dumps(tree, separators=(",", ":"), allow_nan=False), b"".join(encoder.buffers)


def decode_value(
    text: str,
    data: bytes,
    find: ClassFinder | None = None,
    build_record: RecordBuilder = build_registered_instance,
) -> Any:
    """Return the value that `encode_value` was given.

    Args:
        text: The JSON text.
        data: The bytes of the arrays.
        find: Resolves users' classes. Instances of the others become an `UnresolvedRecord`.
        build_record: Builds instances of this package's classes, innermost first.
    """
    return _Decoder(data, find, build_record).decode_node(json.loads(text))


class _Encoder:
    def __init__(self, lenient: bool):
        self.buffers: list[bytes] = []
        self._lenient, self._n_bytes = lenient, 0

    def encode_value(self, value: Any, path: str) -> Any:
        cls = type(value)
        if value is None or cls in (bool, int, str):
            return value
        if cls is float:
            return value if math.isfinite(value) else {"float": repr(value)}
        if (cls is np.ndarray or isinstance(value, np.generic)) and (
            value.dtype.kind in _DTYPE_KINDS
        ):
            tag = "array" if cls is np.ndarray else "scalar"
            return {tag: self._encode_array(np.asarray(value))}
        if cls is complex:
            return {"complex": [self.encode_value(part, path) for part in (value.real, value.imag)]}
        if cls in _COLLECTION_TAGS:
            items = [self.encode_value(item, f"{path}[{i}]") for i, item in enumerate(value)]
            return {_COLLECTION_TAGS[cls]: items}
        if cls is UnresolvedRecord:
            return self._encode_record(value.module, value.class_name, value.fields, path)
        if (names := get_field_names(cls)) is not None:
            return self._encode_instance(value, names, path)
        if isinstance(value, Mapping) and not hasattr(value, "default_factory"):
            return {"dict": [self._encode_item(item, path) for item in value.items()]}
        if self._lenient:
            return float(value) if isinstance(value, numbers.Real) else repr(value)
        raise TypeError(f"{path} is a {cls.__name__}")

    def _encode_item(self, item: tuple[Any, Any], path: str) -> list[Any]:
        return [self.encode_value(part, f"{path}[{item[0]!r}]") for part in item]

    def _encode_instance(self, value: Any, names: tuple[str, ...], path: str) -> Any:
        try:
            module = get_stored_module(type(value))
        except TypeError as error:
            if self._lenient:
                return repr(value)
            raise TypeError(f"{path} is a {type(value).__name__} ({error})") from None
        fields = {name: getattr(value, name) for name in names if hasattr(value, name)}
        return self._encode_record(module, type(value).__qualname__, fields, path)

    def _encode_record(
        self, module: str | None, name: str, fields: Mapping[str, Any], path: str
    ) -> Any:
        path = path if module is None else name
        encoded = {key: self.encode_value(part, f"{path}.{key}") for key, part in fields.items()}
        return {"record": {"module": module, "class": name, "fields": encoded}}

    def _encode_array(self, array: Any) -> dict[str, Any]:
        # BLAS rounds differently for a transposed matrix, so the order in memory is kept.
        axes = sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))
        axes = list(range(array.ndim)) if array.flags.c_contiguous else axes
        transposed, offset = array.transpose(axes), self._n_bytes
        self.buffers.append(transposed.tobytes())
        self._n_bytes += array.nbytes
        return {
            "dtype": array.dtype.str,
            "shape": transposed.shape,
            "axes": axes,
            "offset": offset,
            "writeable": array.flags.writeable,
        }


@attrs.frozen
class _Decoder:
    data: bytes
    find_class: ClassFinder | None
    build_record: RecordBuilder

    def decode_node(self, node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        ((tag, body),) = node.items()
        if tag in _COLLECTIONS:
            return _COLLECTIONS[tag](self.decode_node(item) for item in body)
        if tag == "dict":
            return {self.decode_node(key): self.decode_node(value) for key, value in body}
        if tag == "float":
            return float(body)
        if tag == "complex":
            return complex(*(self.decode_node(part) for part in body))
        if tag == "array":
            return self._decode_array(body)
        if tag == "scalar":
            return self._decode_array(body)[()]
        if tag == "record":
            return self._decode_record(body)
        raise ValueError(f"unknown tag {tag!r}")

    def _decode_record(self, body: Mapping[str, Any]) -> Any:
        fields = {name: self.decode_node(part) for name, part in body["fields"].items()}
        module, name = body["module"], body["class"]
        if module is None:
            return self.build_record(name, fields)
        cls = self.find_class(module, name, frozenset(fields)) if self.find_class else None
        return (
            UnresolvedRecord(module, name, fields) if cls is None else build_instance(cls, fields)
        )

    def _decode_array(self, body: Mapping[str, Any]) -> Any:
        dtype, shape = np.dtype(body["dtype"]), body["shape"]
        if dtype.kind not in _DTYPE_KINDS:
            raise ValueError(f"an array of {dtype} is not supported")
        flat = np.frombuffer(self.data, dtype, math.prod(shape), body["offset"])
        array = flat.reshape(shape).astype(dtype.newbyteorder("="))
        array = array.transpose(np.argsort(body["axes"]).tolist())
        array.setflags(write=body["writeable"])
        return array
