"""What kind of thing a value is, and a cheap mark that changes with it and is the same in another process."""

import contextlib
import functools
import gc
import io
import itertools
import operator
import types
from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple

import xxhash

from pillion.frameworks import fields, generators, registry
from pillion.script import bytecode, frames, objects

Kind = Literal["module", "optimizer", "generator", "environment", "buffer", "iterator", "stateful"]

_DEPTH, _ITEMS, _TENSORS, _ELEMENTS, _MOST_VALUES = 6, 8, 16, 32, 400


def kind_of(value: Any) -> Kind | None:
    """Of a thing that is made to hold state. None for any other value."""
    if type(value) in objects.SCALARS or objects.is_a(value, objects.CODE) or registry.of_array(value):
        return None
    if fields.is_prepared(value):
        return "stateful" if fields.epoch_counter_of(value) else None
    return _kind_of_class(objects.class_of(value))


@functools.lru_cache(1024)
def _kind_of_class(kind: type) -> Kind | None:
    """By its methods, since every library has its own classes for these."""
    names, packages = objects.members(kind).keys(), set(map(objects.package_of, kind.__mro__))
    if names >= {"named_parameters", "state_dict"}:
        return "module"
    if names >= {"state_dict", "zero_grad", "step"}:
        return "optimizer"
    if {each.__name__ for each in kind.__mro__} & {"Generator", "Random", "RandomState", "BitGenerator"}:
        return "generator" if packages & {"torch", "numpy", "random"} else "iterator"
    if names >= {"step", "reset"} and packages & {"gym", "gymnasium", "stable_baselines3", "pettingzoo", "dm_env"}:
        return "environment"
    if "sample" in names and names & {"add", "push", "append", "extend", "store", "insert"}:
        return "buffer"
    if "__next__" in names and "write" not in names and not issubclass(kind, io.IOBase):
        return "iterator"
    is_of_nnx = "flax" in packages and ("eval" in names or kind.__name__ in ("Rngs", "RngStream"))
    return "stateful" if names >= {"state_dict", "load_state_dict"} or is_of_nnx or _is_accelerator(kind) else None


def _is_accelerator(kind: type) -> bool:
    return any((objects.package_of(each), each.__name__) == ("accelerate", "Accelerator") for each in kind.__mro__)


def parts_of_module(stored: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """From a PyTorch module's attributes: its own parameters and buffers, and its submodules. Any may be None."""
    return {**stored.get("_parameters", {}), **stored.get("_buffers", {})}, {**stored.get("_modules", {})}


class Mark(NamedTuple):
    digest: str
    """Empty if it could not be read."""
    has_arrays: bool
    """Of more than one element."""


class Marker:
    """Samples values, and leaves out what `is_saved` says is restored anyway.

    Without `waits`, a value that has an array on a device gets no digest.
    """

    def __init__(self, is_saved: Callable[[Any], bool], *, waits: bool) -> None:
        self._is_saved, self._waits = is_saved, waits

    def mark(self, value: Any, *, arrays_only: bool = False) -> Mark:
        self._arrays_only = arrays_only
        self._pieces: list[Any] = []
        self._seen: set[int] = set()
        self._has_arrays = False
        with contextlib.suppress(Exception):  # such as an array that was donated
            self._add(value, _DEPTH)
            if self._waits or not any(map(callable, self._pieces)):
                read = [each() if callable(each) else each for each in self._pieces]
                return Mark(xxhash.xxh3_64_hexdigest(ascii(read).encode()), self._has_arrays)
        return Mark("", self._has_arrays)

    def _add(self, value: Any, depth: int) -> None:
        if type(value) in objects.SCALARS:
            if not self._arrays_only:
                self._pieces.append(value[:200] if type(value) in (str, bytes) else value)
        elif depth < _DEPTH and (id(value) in self._seen or self._is_saved(value)):
            return
        elif framework := registry.of_array(value):
            self._has_arrays |= value.shape not in ((), (1,)) or "key" in str(value.dtype)
            self._pieces.append(framework.sample(value, _ELEMENTS))
        elif depth and len(self._seen) < _MOST_VALUES and not objects.is_a(value, objects.CODE):
            self._seen.add(id(value))
            for each in self._contents(value):
                self._add(each, depth - 1)

    def _contents(self, value: Any) -> Iterable[Any]:
        kind, package = kind_of(value), objects.package_of(type(value))
        stored = objects.attributes(value)
        if kind == "module":
            return self._tensors_of(value)
        if kind == "generator":
            is_global = any(each.is_global_generator(value) for each in registry.active())
            return [] if is_global or not (slot := generators.slot_of(value)) else [fields.digest(slot.get())]
        if _is_accelerator(type(value)):  # only its place in the accumulation window matters
            settings = objects.attributes(stored["gradient_state"])["plugin_kwargs"]
            return [stored["step"] % settings.get("num_steps", 1)]
        if type(value).__module__ == "accelerate.state":  # one for the process, which all that is prepared refers to
            return []
        if kind == "buffer":  # one that is filled and emptied in each step leaves other values behind, and no state
            sized = [objects.length(each) for each in stored.values() if objects.is_a(each, objects.CONTAINERS)]
            return [*sized, *(each for each in stored.values() if type(each) in (int, bool))]
        if kind == "iterator" and package in ("builtins", "itertools"):
            return _place_of(value)
        if objects.is_a(value, objects.CONTAINERS):
            if objects.is_a(value, dict) and objects.length(value) <= 8 * _ITEMS:  # its order may come from a set
                listed = sorted(dict.items(value), key=lambda item: item[0] if type(item[0]) is str else "")
                return [each for key, each in listed if key != "params" or "lr" not in value][:: 1 + len(listed) // 16]
            return [objects.length(value), *(each for _, each in objects.items(value, _ITEMS))]
        if package == "pillion":  # only a resumable, or an iterator over one, has a place of its own
            return [stored.get("handed_out"), stored.get("_owner")]
        return [] if package in ("logging", "tqdm", "threading") else list(stored.values())

    def _tensors_of(self, root: Any) -> list[Any]:
        """A few of those that train, a few of the others, and a metric's totals."""
        modules, trained, others = [root], list[Any](), list[Any]()
        for module in modules:
            stored = objects.attributes(module)
            others += [stored.get(name) for name in stored.get("_defaults", ())]
            tensors, children = parts_of_module(stored)
            modules += [each for each in children.values() if each is not None and not self._is_saved(each)]
            for each in tensors.values():
                if each is not None and not self._is_saved(each):
                    (trained if each.requires_grad else others).append(each)
        return [each for some in (trained, others) for each in some[:: 1 + len(some) // _TENSORS]]


def _place_of(iterator: Any) -> list[Any]:
    """Of one of Python's own iterators. A generator that only draws from the global generators has none."""
    kind, inner = type(iterator), [each for each in gc.get_referents(iterator) if kind_of(each) == "iterator"]
    if kind is itertools.count:
        return [repr(iterator)]
    if kind is not types.GeneratorType:  # the plain `iterator` would ask the script's sequence for its length
        return [operator.length_hint(iterator)] if kind.__name__[1:].endswith("iterator") else inner
    if iterator.gi_frame is None or iterator.gi_running:
        return []
    frame = frames.read(iterator.gi_frame)
    first: dict[str, str] = {}
    for access in bytecode.accesses(frame.code):
        if frame.loops and frame.loops[0].first <= access.offset <= frame.loops[0].last:
            first.setdefault(access.path[0], access.how if len(access.path) == 1 else "read")
    carried = [each for name, each in frame.locals.items() if first.get(name, "assign") != "assign"]
    return [*carried, *inner]
