"""The one walk from a live object to a JSON structure and named arrays. `docs/format.md` lists the nodes."""

import base64
import collections
import itertools
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pillion.errors import Untrackable
from pillion.frameworks import registry
from pillion.frameworks.adapter import MISSING, Adapter, ArraySpec, Context, Path, Role, dotted
from pillion.frameworks.base import Framework
from pillion.state import columns
from pillion.state.adapters import adapter_for, type_name
from pillion.store import dtypes, limits

FACTORIES = {kind.__name__: kind for kind in (int, float, list, dict, set, str)}

_MANY = 16
_PACK_FROM = 64
_EPOCH_START_BYTES = 1 << 22
_EPOCH_START_FLOAT_BYTES = 1 << 12  # room for class weights and the like, not for a model
_EPOCH_START_NODES = 20_000
_KEEP = {"is": "keep"}
_MAPPINGS = {dict: "dict", collections.OrderedDict: "ordereddict", collections.Counter: "counter"}
_CONTAINERS = {*_MAPPINGS, collections.defaultdict, collections.deque, list, tuple, set, bytes}


@dataclass(slots=True, eq=False)
class LiveArray:
    value: Any
    framework: Framework
    spec: ArraySpec
    path: Path
    key: str
    role: Role | None
    aside: bool
    """Needed only for an exact resume, so kept out of the part's own file."""

    def pieces(self) -> list[Any]:
        """The array, or this rank's shards of it."""
        shards = self.framework.shards(self.value)
        return [self.value] if shards is None else [shard.array for shard in shards]


@dataclass(slots=True)
class Part:
    structure: Any = None
    arrays: dict[str, LiveArray] = field(default_factory=dict)
    objects: dict[Path, tuple[Adapter, Any]] = field(default_factory=dict)

    ids: dict[Path, int] = field(default_factory=dict)
    """Of its containers and arrays, outside modules and optimizers."""

    features: set[str] = field(default_factory=set)
    """The additions to format 1 that it takes to read it."""

    def main_arrays(self) -> dict[str, LiveArray]:
        return {key: array for key, array in self.arrays.items() if not array.aside}

    def array_settings(self) -> dict[str, Any]:
        """Hyperparameters that are held as arrays, such as a learning rate that optax has injected."""
        found = ((each.path, each.framework.setting(each.path, each.value)) for each in self.main_arrays().values())
        return {dotted(path): setting for path, setting in found if setting is not None}


def object_settings(objects: Mapping[Path, tuple[Adapter, Any]]) -> dict[str, Any]:
    return {
        dotted((*path, key)): setting
        for path, (adapter, each) in objects.items()
        for key, setting in adapter.settings(each).items()
    }


class TooLarge(Exception):
    """A part has more values than are worth copying at the start of every epoch."""


def encode(value: Any, name: str, context: Context) -> Part:
    """The arrays are referred to, not copied."""
    return Encoder(context).run(value, name)


def encode_new(value: Any, name: str, context: Context) -> Part:
    """As `encode`, for what the script has just handed over. It takes one more walk, which a save is spared."""
    return _MeasuringEncoder(context).run(value, name)


def encode_epoch_start(value: Any, name: str, context: Context) -> Any:
    """A self-contained structure with the part's generators, plain values and small arrays."""
    try:
        return _EpochStartEncoder(context).run(value, name).structure
    except TooLarge:
        return _KEEP


class Encoder:
    def __init__(self, context: Context) -> None:
        self.context = context
        self.part = Part()
        self.role: Role | None = None
        self.aside = False
        self._ancestors: set[int] = set()

    def run(self, value: Any, name: str) -> Part:
        self.part.structure = self.node(value, (name,))
        return self.part

    def node(self, value: Any, path: Path) -> Any:
        kind = type(value)
        if value is None or kind is bool:
            return value
        if kind is int:
            return value if abs(value) < 1 << 53 else {"is": "int", "value": hex(value)}
        if kind is float:
            return value if math.isfinite(value) else {"is": "float", "value": repr(value)}
        if kind is str:
            return value if _is_utf8(value) else {"is": "str", "value": value.encode(errors="surrogatepass").hex()}
        if self.role is None:
            self.part.ids[path] = id(value)
        if (framework := registry.of_array(value)) and framework.is_plain_array(value):
            return self.array(value, framework, path)
        if id(value) in self._ancestors:
            raise refusal(path, "contains itself. Track a structure without the cycle")
        if len(self._ancestors) >= limits.DEPTH:
            raise refusal(path, f"is nested more than {limits.DEPTH} levels deep. Track a flatter structure")
        self._ancestors.add(id(value))
        try:
            adapter = None if kind in _CONTAINERS else adapter_for(value)
            return self.object(value, adapter, path) if adapter else self.container(value, path)
        finally:
            self._ancestors.discard(id(value))

    def container(self, value: Any, path: Path) -> Any:
        if isinstance(value, dict):
            return self.mapping(value, path)
        if isinstance(value, list | tuple):
            items = self.items(value, path)
            return items if isinstance(value, list) else {"is": "tuple", "value": items}
        if isinstance(value, collections.deque):
            return {"is": "deque", "maxlen": value.maxlen, "value": self.items(list(value), path)}
        if isinstance(value, set | frozenset):
            kind = "set" if isinstance(value, set) else "frozenset"
            return {"is": kind, "value": sorted((self.key(item, path) for item in value), key=repr)}
        if isinstance(value, bytes | bytearray):
            kind = "bytes" if isinstance(value, bytes) else "bytearray"
            long = len(value) >= _PACK_FROM
            return {"is": kind, "value": self.packed(np.frombuffer(value, np.uint8), path) if long else value.hex()}
        if isinstance(value, complex):
            return {"is": "complex", "value": [self.node(value.real, path), self.node(value.imag, path)]}
        if isinstance(value, range):
            return {"is": "range", "value": self.items([value.start, value.stop, value.step], path)}
        raise refusal(
            path,
            f"is a {type(value).__qualname__}, which pillion cannot save. Give it state_dict() and load_state_dict(), "
            'track the attributes that change with pillion.attrs(obj, "name"), or leave it out if it never changes',
        )

    def items(self, values: Any, path: Path) -> Any:
        kinds = set(map(type, values)) if len(values) >= _PACK_FROM else set()
        if kinds == {float} or (kinds == {int} and -(1 << 63) <= min(values) <= max(values) < 1 << 63):
            return {"is": "numbers", "value": self.packed(np.array(values, kinds.pop()), path)}
        if kinds and kinds <= columns.SCALARS:
            return list(map(self.node, values, itertools.repeat(path)))
        if len(kinds) == 1 and self.is_bulk(values, path):
            return self.column(values, path)
        return [self.node(item, (*path, index)) for index, item in enumerate(values)]

    def is_bulk(self, values: Collection[Any], path: Path) -> bool:
        """Lists and dicts that the script put there itself are left as they are, since it may still refer to them."""
        if len(values) < columns.FROM or len(self._ancestors) + columns.DEPTH > limits.DEPTH:
            return False
        return columns.is_plain(values, mutable=self.context.began_bare(path))

    def column(self, values: Collection[Any], path: Path) -> Any:
        """Plain values. Where they are rows of one shape, each of their columns is encoded so in turn."""
        kind = kinds.pop() if len(kinds := set(map(type, values))) == 1 else object
        if kind is bool or (issubclass(kind, np.generic) and np.dtype(kind).name in dtypes.KNOWN):
            node = {"is": "numbers" if kind is bool else "scalars", "value": self.packed(np.array(values, kind), path)}
        elif split := columns.split(values, kind):
            node = {"is": "columns", "of": kind.__name__ if kind in (tuple, list, dict) else type_name(kind)}
            node["keys"] = list(split)
            node["value"] = [self.column(each, (*path, "*", key)) for key, each in split.items()]
        elif kind in columns.SCALARS or kind is object:
            return self.items(values, path)
        else:
            return [self.node(item, (*path, index)) for index, item in enumerate(values)]
        self.part.features.add(columns.FEATURE)
        return node

    def mapping(self, value: dict[Any, Any], path: Path) -> Any:
        node: dict[str, Any] = {"is": _MAPPINGS.get(type(value), "dict")}
        if isinstance(value, collections.defaultdict):
            node["is"] = "defaultdict"
            node["factory"] = next((name for name, kind in FACTORIES.items() if kind is value.default_factory), None)
        if self.is_bulk(value.values(), path) and columns.is_plain(value, mutable=False, as_keys=True):
            self.part.features.add(columns.FEATURE)
            node["keys"] = self.column(list(value), (*path, "keys"))
            node["value"] = self.column(list(value.values()), path)
        elif set(map(type, value)) <= {str} and _is_utf8("".join(value)):
            members = self.many_arrays(value, path) if len(value) >= _MANY else None
            node["value"] = members or {key: self.node(item, (*path, key)) for key, item in value.items()}
        else:
            node["value"] = [[self.key(key, path), self.node(item, (*path, key))] for key, item in value.items()]
        return node

    def many_arrays(self, value: dict[str, Any], path: Path) -> dict[str, Any] | None:
        """What `node` makes of each member, in half the time, for a dict like a model's state. None for any other."""
        values, prefix = list(value.values()), dotted((*path[1:], ""))
        if not (framework := registry.of_array(values[0])) or not (specs := framework.describe_all(values)):
            return None
        paths, keys = [(*path, key) for key in value], [prefix + key for key in value]
        if not "".join(keys).isascii() or "__metadata__" in value or not self.part.arrays.keys().isdisjoint(keys):
            return None
        if self.role is None:
            self.part.ids.update(zip(paths, map(id, values), strict=True))
        role, aside, same = self.role, self.aside, itertools.repeat
        arrays = map(LiveArray, values, same(framework), specs, paths, keys, same(role), same(aside))
        self.part.arrays.update(zip(keys, arrays, strict=True))
        return {name: {"is": "array", "value": key} for name, key in zip(value, keys, strict=True)}

    def key(self, key: Any, path: Path, depth: int = 0) -> Any:
        if isinstance(key, np.generic):  # equal to the Python number, and hashed alike
            key = key.item()
        elif isinstance(key, tuple | frozenset):
            kind = "tuple" if isinstance(key, tuple) else "frozenset"
            if len(self._ancestors) + depth >= limits.DEPTH:
                raise refusal(path, f"has a key that is nested more than {limits.DEPTH} levels deep. Use a flatter one")
            items = [self.key(item, path, depth + 1) for item in key]
            return {"is": kind, "value": items if kind == "tuple" else sorted(items, key=repr)}
        if not (key is None or type(key) in (bool, int, float, complex, str, bytes)):
            raise refusal(path, f"has a key or member of type {type(key).__qualname__}. Use strings or numbers")
        return {"is": "bytes", "value": key.hex()} if isinstance(key, bytes) else self.node(key, path)

    def object(self, value: Any, adapter: Adapter, path: Path) -> Any:
        if not self.aside:
            self.part.objects[path] = adapter, value
        role, aside = self.role, self.aside
        node = {"is": "object", "kind": adapter.kind, "type": type_name(type(value))}
        try:
            state, extras = adapter.with_extras(value, self.context)
        except Untrackable as reason:
            raise refusal(path, str(reason)) from None
        self.role = adapter.role_of(value) or role
        node["value"] = self.inner(state, path)
        if extras is not None:
            self.aside = True
            node["extras"] = self.node(extras, (*path, "_extras"))
        self.role, self.aside = role, aside
        return node

    def inner(self, state: Any, path: Path) -> Any:
        """An object and the container that shows its state count as one level."""
        if type(state) is dict or type(state) is collections.OrderedDict:
            return self.mapping(state, path)
        return self.node(state, path)

    def array(self, value: Any, framework: Framework, path: Path) -> Any:
        try:
            spec = framework.describe(value)
        except Untrackable as reason:
            raise refusal(path, str(reason)) from None
        return self.described(value, framework, spec, path)

    def described(self, value: Any, framework: Framework, spec: ArraySpec, path: Path) -> Any:
        arrays, key = self.part.arrays, dotted(path[1:] or path)
        if not key.isascii():
            key = key.encode(errors="backslashreplace").decode()
        if key in arrays or key == "__metadata__":  # such as "a.b" beside {"a": {"b": ...}}
            key = next(each for number in itertools.count(2) if (each := f"{key}#{number}") not in arrays)
        arrays[key] = LiveArray(value, framework, spec, path, key, self.role, self.aside)
        return {"is": "array", "value": key}

    def packed(self, values: Any, path: Path) -> Any:
        aside, self.aside = self.aside, True
        node = self.array(values, registry.named("numpy"), path)
        self.aside = aside
        return node


class _MeasuringEncoder(Encoder):
    """Refuses, before walking it, a structure in which a few shared lists stand for billions of values."""

    _is_measured = False

    def container(self, value: Any, path: Path) -> Any:
        if self._is_measured:
            return super().container(value, path)
        try:
            limits.require_few_repeats(value)
        except limits.Exceeded as error:
            raise refusal(path, f"cannot be saved: {error}. Track each list once, or use an array") from None
        self._is_measured = True
        node = super().container(value, path)
        self._is_measured = False
        return node

    def object(self, value: Any, adapter: Adapter, path: Path) -> Any:
        outer, self._is_measured = self._is_measured, False  # the measure does not look into objects
        node = super().object(value, adapter, path)
        self._is_measured = outer
        return node


class _EpochStartEncoder(Encoder):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._bytes = self._float_bytes = self._nodes = 0

    def node(self, value: Any, path: Path) -> Any:
        self._nodes += 1
        if self._nodes > _EPOCH_START_NODES:
            raise TooLarge
        return super().node(value, path)

    def many_arrays(self, value: dict[str, Any], path: Path) -> None:
        return None

    def is_bulk(self, values: Collection[Any], path: Path) -> bool:
        return False

    def object(self, value: Any, adapter: Adapter, path: Path) -> Any:
        if (state := adapter.epoch_start(value, self.context)) is MISSING:
            return _KEEP
        node = {"is": "object", "kind": adapter.kind, "type": type_name(type(value))}
        return {**node, "value": self.inner(state, path)}

    def described(self, value: Any, framework: Framework, spec: ArraySpec, path: Path) -> Any:
        weight = False
        if dtypes.is_inexact(spec.dtype) and math.prod(spec.shape) > 1:
            self._float_bytes += spec.nbytes if spec.nbytes <= _EPOCH_START_FLOAT_BYTES else 0
            weight = max(spec.nbytes, self._float_bytes) > _EPOCH_START_FLOAT_BYTES
        if weight or framework.shards(value) is not None or self._bytes + spec.nbytes > _EPOCH_START_BYTES:
            return _KEEP
        return self._inline(value, framework, spec)

    def packed(self, values: Any, path: Path) -> Any:
        if self._bytes + values.nbytes > _EPOCH_START_BYTES:
            raise TooLarge
        framework = registry.named("numpy")
        return self._inline(values, framework, framework.describe(values))

    def _inline(self, value: Any, framework: Framework, spec: ArraySpec) -> Any:
        self._bytes += spec.nbytes
        data = base64.b64encode(framework.to_numpy(value).tobytes()).decode()
        described = {"dtype": spec.dtype, "shape": spec.shape, "traits": spec.traits}
        return {"is": "inline", "framework": framework.name, **described, "value": data}


def _is_utf8(text: str) -> bool:
    return text.isascii() or not any("\ud800" <= character <= "\udfff" for character in text)


def refusal(path: Path, reason: str) -> Untrackable:
    return Untrackable(f"{dotted(path)} {reason}.")
