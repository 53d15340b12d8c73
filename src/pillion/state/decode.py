"""From a stored structure to plain containers whose arrays and objects are not built yet."""

import base64
import collections
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pillion.errors import CorruptCheckpoint
from pillion.frameworks.adapter import ArraySpec, SavedArray, SavedObject
from pillion.state import schema
from pillion.state.encode import FACTORIES
from pillion.store import dtypes, limits
from pillion.store.checkpoint import ArrayReader
from pillion.store.forms import Malformed, require
from pillion.store.manifest import ArrayRecord, PartRecord

KEEP: Any = type("Keep", (), {})()
"""In an epoch's start: this value was not recorded, and the live one stays."""

_DEEPEST = 2 * limits.DEPTH + 2  # an object and the container of its state are one level to the encoder
_NO_ARRAYS: dict[str, SavedArray] = {}
_MAPPINGS = {"dict": dict, "ordereddict": collections.OrderedDict, "counter": collections.Counter}
_COLLECTIONS: dict[str, Callable[[list[Any]], Any]] = {
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "complex": lambda parts: complex(*parts),
    "range": lambda parts: range(*parts),
}
_SCALARS: dict[str, Callable[[str], Any]] = {
    "int": lambda text: int(text, 16),
    "float": float,
    "str": lambda text: bytes.fromhex(text).decode(errors="surrogatepass"),
}
_INLINE = {"dtype": str, "shape": [int], "framework": str, "traits": dict, "value": str, str: object}


def decode_part(record: PartRecord, reader: ArrayReader) -> Any:
    def array(key: str) -> SavedArray:
        entry = record["arrays"][key]
        spec = ArraySpec(entry["dtype"], tuple(entry["shape"]), entry.get("traits", {}))
        return SavedArray(spec, entry["framework"], identity_of(entry), functools.partial(reader.read_into, entry))

    return _Decoder(array, "whole").run(record["structure"])


def identity_of(array: ArrayRecord) -> tuple[str, str]:
    """Equal for arrays that were tied when they were saved."""
    return array["chunks"][0]["file"], array["chunks"][0]["key"]


def reader_of(whole: Callable[[], NDArray[Any]]) -> Callable[..., None]:
    """A `read_into` for an array that can only be had whole. It converts to the dtype that is asked for."""

    def read_into(out: NDArray[Any], offset: tuple[int, ...] | None = None) -> None:
        starts = offset or (0,) * out.ndim
        region = tuple(slice(start, start + size) for start, size in zip(starts, out.shape, strict=True))
        out[...] = whole()[region] if region else whole()

    return read_into


def decode(structure: Any, array: Callable[[str], SavedArray] | None = None) -> Any:
    """Values whose objects may lack their extras or, without `array`, a self-contained epoch start."""
    return (_Decoder(array, "values") if array else _Decoder(_NO_ARRAYS.__getitem__, "epoch start")).run(structure)


def parse_epoch_start(recorded: bytes) -> tuple[dict[str, Any], dict[str, Any]]:
    """The states of the global generators, and each part's structure."""
    try:
        require(members := limits.parse_json(recorded), (object, dict), "it")
        require(states := decode(members[0]), {str: object}, "generators")
    except ValueError as error:
        raise CorruptCheckpoint(
            f"The saved start of an epoch is malformed ({error}). Use another checkpoint."
        ) from error
    return states, members[1]


class _Decoder:
    """What it returns is no deeper than a recursion can go, and each object and array in it has its kind's form."""

    def __init__(self, array: Callable[[str], SavedArray], share: schema.Share) -> None:
        self._array, self._share = array, share
        self._sound_traits: collections.deque[dict[str, Any]] = collections.deque(maxlen=8)

    def run(self, structure: Any) -> Any:
        try:
            return self._node(structure, 0)
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            problem = error if isinstance(error, Malformed) else repr(error)[:200]
            raise CorruptCheckpoint(f"A saved structure is malformed ({problem}). Use another checkpoint.") from error

    def _node(self, node: Any, depth: int) -> Any:
        if not isinstance(node, list | dict):
            return node
        if depth > _DEEPEST:
            raise Malformed(f"is nested more than {limits.DEPTH} levels deep", "it")
        if isinstance(node, list):
            return [self._node(item, depth + 1) for item in node]
        kind = node["is"]
        if kind == "keep" and self._share == "epoch start":
            return KEEP
        value = node["value"]
        if kind in ("array", "inline"):
            array = self._array(value) if kind == "array" else _inline(node)
            schema.check_array(array.spec, self._sound_traits)
            return array
        if kind in _MAPPINGS or kind == "defaultdict":
            return self._mapping(node, depth)
        if kind == "object":
            state, extras = self._node(value, depth + 1), self._node(node.get("extras"), depth + 1)
            saved = SavedObject(str(node["kind"]), str(node["type"]), state, extras)
            schema.check_object(saved, self._share)
            return saved
        if kind in _COLLECTIONS:
            return _COLLECTIONS[kind](self._items(value, depth))
        if kind == "deque":
            return collections.deque(self._items(value, depth), node["maxlen"])
        if kind == "columns":
            return self._rows(node, depth)
        if kind in ("numbers", "scalars"):
            return self._packed(value, depth).tolist() if kind == "numbers" else list(self._packed(value, depth))
        if kind in ("bytes", "bytearray"):
            data = bytes.fromhex(value) if isinstance(value, str) else self._packed(value, depth).tobytes()
            return data if kind == "bytes" else bytearray(data)
        return _SCALARS[kind](value)

    def _mapping(self, node: dict[str, Any], depth: int) -> Any:
        kind, value = node["is"], node["value"]
        mapping = _MAPPINGS[kind]() if kind in _MAPPINGS else collections.defaultdict(FACTORIES.get(node["factory"]))
        if "keys" in node:
            for key, item in zip(self._items(node["keys"], depth + 1), self._items(value, depth + 1), strict=True):
                mapping[key] = item
        elif isinstance(value, dict):
            for key, item in value.items():
                mapping[key] = self._node(item, depth + 1)
        else:
            for key, item in value:
                mapping[self._node(key, depth + 1)] = self._node(item, depth + 1)
        return mapping

    def _rows(self, node: dict[str, Any], depth: int) -> list[Any]:
        rows = zip(*(self._items(each, depth + 1) for each in node["value"]), strict=True)
        if node["of"] in ("tuple", "list"):
            return list(rows if node["of"] == "tuple" else map(list, rows))
        require(node, {"of": str, "keys": [str], str: object}, "columns")
        named = [dict(zip(node["keys"], row, strict=True)) for row in rows]
        return named if node["of"] == "dict" else [SavedObject("namedtuple", node["of"], each, None) for each in named]

    def _items(self, node: Any, depth: int) -> list[Any]:
        if not isinstance(node, list) and node["is"] not in ("numbers", "scalars", "columns"):
            raise Malformed("has no list of items", "a collection")
        return self._node(node, depth)

    def _packed(self, node: Any, depth: int) -> NDArray[Any]:
        array = self._node(node, depth + 1)
        if not isinstance(array, SavedArray) or len(array.spec.shape) != 1:
            raise Malformed("is not a flat array", "a packed value")
        return array.read()


def _inline(node: dict[str, Any]) -> SavedArray:
    require(node, _INLINE, "an array")
    if node["dtype"] not in dtypes.KNOWN:  # NumPy would parse it as a record type
        raise Malformed("is unknown", "an array's dtype")
    spec = ArraySpec(node["dtype"], tuple(node["shape"]), node["traits"])
    values = np.frombuffer(base64.b64decode(node["value"]), dtypes.numpy_dtype(spec.dtype)).reshape(spec.shape)
    return SavedArray(spec, node["framework"], object(), reader_of(lambda: values))
