"""From a stored structure to plain containers whose arrays and objects are not built yet."""

import base64
import collections
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pillion.errors import CorruptCheckpoint
from pillion.frameworks.base import ArraySpec, SavedArray, SavedObject
from pillion.state.encode import FACTORIES
from pillion.store import dtypes
from pillion.store.checkpoint import ArrayReader
from pillion.store.manifest import PartRecord

KEEP: Any = type("Keep", (), {})()
"""In an epoch's opening state: this value was not recorded, and the live one stays."""

_NO_ARRAYS: dict[str, SavedArray] = {}
_MAPPINGS = {"dict": dict, "ordereddict": collections.OrderedDict, "counter": collections.Counter}
_COLLECTIONS: dict[str, Callable[[Any], Any]] = {
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "complex": lambda parts: complex(*parts),
    "range": lambda parts: range(*parts),
    "numbers": lambda array: array.read().tolist(),
}
_SCALARS: dict[str, Callable[[str], Any]] = {
    "int": lambda text: int(text, 16),
    "float": float,
    "str": lambda text: bytes.fromhex(text).decode(errors="surrogatepass"),
}


def decode_part(record: PartRecord, reader: ArrayReader) -> Any:
    def array(key: str) -> SavedArray:
        entry = record["arrays"][key]
        spec = ArraySpec(entry["dtype"], tuple(entry["shape"]), entry.get("traits", {}))
        first = entry["chunks"][0]
        return SavedArray(
            spec, entry["framework"], (first["file"], first["key"]), functools.partial(reader.read_into, entry)
        )

    return decode(record["structure"], array)


def decode(structure: Any, array: Callable[[str], SavedArray] = _NO_ARRAYS.__getitem__) -> Any:
    try:
        return _node(structure, array)
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise CorruptCheckpoint(f"A saved structure is malformed ({error!r}). Use another checkpoint.") from error


def _node(node: Any, array: Callable[[str], SavedArray]) -> Any:
    if isinstance(node, list):
        return [_node(item, array) for item in node]
    if not isinstance(node, dict):
        return node
    kind, value = node["is"], node.get("value")
    if kind == "array":
        return array(node["value"])
    if kind in _MAPPINGS or kind == "defaultdict":
        mapping = _MAPPINGS[kind]() if kind in _MAPPINGS else collections.defaultdict(FACTORIES.get(node["factory"]))
        for key, item in value.items() if isinstance(value, dict) else node["value"]:
            mapping[_node(key, array)] = _node(item, array)
        return mapping
    if kind == "object":
        return SavedObject(str(node["kind"]), str(node["type"]), _node(value, array), _node(node.get("extras"), array))
    if kind in _COLLECTIONS:
        return _COLLECTIONS[kind](_node(value, array))
    if kind == "deque":
        return collections.deque(_node(value, array), node["maxlen"])
    if kind in ("bytes", "bytearray"):
        data = bytes.fromhex(value) if isinstance(value, str) else _node(value, array).read().tobytes()
        return data if kind == "bytes" else bytearray(data)
    if kind == "inline":
        return _inline(node)
    return KEEP if kind == "keep" else _SCALARS[kind](node["value"])


def _inline(node: dict[str, Any]) -> SavedArray:
    spec = ArraySpec(node["dtype"], tuple(node["shape"]), node["traits"])
    if spec.dtype not in dtypes.KNOWN:
        raise ValueError(spec.dtype)
    values = np.frombuffer(base64.b64decode(node["value"]), dtypes.numpy_dtype(spec.dtype)).reshape(spec.shape)

    def read_into(out: NDArray[Any], offset: tuple[int, ...] | None = None) -> None:
        starts = offset or (0,) * out.ndim
        out[...] = values[tuple(slice(start, start + size) for start, size in zip(starts, out.shape, strict=True))]

    return SavedArray(spec, node["framework"], object(), read_into)
