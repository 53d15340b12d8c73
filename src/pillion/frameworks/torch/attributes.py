"""State that a module or an optimizer holds in plain attributes, such as a metric's totals or a step counter.

What has changed since the object was tracked is state. What has not is a setting, and stays the script's to choose.
"""

import collections
import contextlib
import dis
import enum
import functools
import inspect
import types
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import xxhash

from pillion.errors import Untrackable
from pillion.frameworks import fields, generators, registry
from pillion.frameworks.adapter import MISSING, Planner, Thunk
from pillion.frameworks.base import spread
from pillion.frameworks.torch import distributed, internals, tensors

SMALL = 1 << 16
"""Bytes. Arrays up to this size are saved without a look at whether they have changed."""

Saved = dict[str, tuple[str, Any]]
"""Each value, after how it goes back: "in place" into its arrays, "refilled" into its container, or "assigned".

A random generator goes back as a "generator".
"""

_SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
_MAPPINGS = (dict, collections.OrderedDict, collections.Counter, collections.defaultdict)
_DEEPEST = 8
_SAMPLE = 1024


class _Foreign(Exception):
    """A value with something in it that is neither data nor this object's to restore."""


@dataclass(slots=True)
class _Built:
    """An attribute when it was first seen. It keeps no array alive."""

    id: int
    arrays: list[weakref.ref[Any]]
    mark: Any
    """A copy, with a stamp in the place of each array. MISSING for a foreign value."""

    def has(self, arrays: list[Any]) -> bool:
        return len(arrays) == len(self.arrays) and all(
            ref() is each for ref, each in zip(self.arrays, arrays, strict=True)
        )


class Attributes:
    """Remembers how one object's plain attributes began, and so knows which of them have become state.

    `owned` holds the ids of the object's parameters, which are saved elsewhere, and whose views must stay views.
    """

    def __init__(self, values: Mapping[str, Any], owned: Collection[int]) -> None:
        self._constants = {name: value for name, value in values.items() if is_constant(value)}
        self._built: dict[str, _Built] = {}
        self._generators = {name for name, value in values.items() if _is_generator(value)}
        self._changed: set[str] = set()
        """One that is back at its first value stays here: a resume may run the code again that changed it."""
        self.has_gained_object = False
        """Whether something that cannot be saved has been assigned to it."""
        for name in values.keys() - self._constants.keys():
            try:
                arrays = _arrays(values[name], owned)
                mark = _map(values[name], _stamp if size_of(arrays) > SMALL else id)
            except _Foreign:
                arrays, mark = [], MISSING
            self._built[name] = _Built(id(values[name]), list(map(weakref.ref, arrays)), mark)

    def save(self, values: Mapping[str, Any], owned: Collection[int], *, all_arrays: bool = False) -> Saved:
        """A large array that has not changed is left out, unless `all_arrays` is set."""
        saved: Saved = {}
        for name, value in values.items():
            if self._constants.get(name, MISSING) is value and name not in self._changed:
                continue
            if name in self._generators and _is_generator(value):
                saved[name] = "generator", value
                continue
            built = self._built.get(name)
            try:
                arrays = _arrays(value, owned)
                same_arrays = built is not None and built.has(arrays)
                if not same_arrays and any(isinstance(each, torch.nn.Parameter) for each in arrays):
                    raise _Foreign
            except _Foreign:
                is_place = isinstance(value, torch.device | torch.dtype)
                self.has_gained_object |= not is_place and (built is None or built.mark is not MISSING)
                continue
            is_due = name in self._changed or (arrays and (all_arrays or size_of(arrays) <= SMALL))
            if is_due or _map(value, _stamp) != (built.mark if built else self._constants.get(name, MISSING)):
                self._changed.add(name)
                same = built is not None and built.id == id(value)
                how = "in place" if same and same_arrays else "refilled" if same else "assigned"
                saved[name] = how, _map(value, _detached)
        return saved

    def plan(self, saved: Saved, owner: Any, planner: Planner, *keys: str) -> Thunk:
        plans = [self._plan_one(name, how, value, vars(owner), planner, keys) for name, (how, value) in saved.items()]

        def restore() -> None:
            self._changed.update(saved)
            for plan in plans:
                plan()

        return restore

    def reset(self, owner: Any, names: Iterable[str]) -> None:
        """To how they began, for a rollback to a checkpoint from before they changed. A first array is gone."""
        for name in names:
            if name in self._constants:
                vars(owner)[name] = self._constants[name]
            elif name not in self._built:
                vars(owner).pop(name, None)
            elif not (built := self._built[name]).arrays and built.mark is not MISSING:
                vars(owner)[name] = _map(built.mark, id)

    def _plan_one(
        self, name: str, how: str, saved: Any, values: dict[str, Any], planner: Planner, keys: tuple[str, ...]
    ) -> Thunk:
        live, built = values.get(name), self._built.get(name)
        if how == "generator":
            return planner.plan(saved, live, *keys, name)
        originals: dict[int, Any] = {}

        def lend(array: Any) -> Any:
            originals[id(view := _detached(array))] = array
            return view

        try:
            pattern = _map(live, lend)
        except _Foreign:
            pattern = MISSING
        # Only the first arrays are written to. One that was assigned later may be a view of the data, say.
        same = how != "assigned" and built is not None and built.id == id(live)
        in_place = same and how == "in place" and built is not None and built.has(list(originals.values()))
        plan = (planner.plan_loosely if in_place else planner.plan_anew)(saved, pattern, *keys, name)

        def restore(_keep_alive: Any = pattern) -> None:
            value: Any = plan()
            with contextlib.suppress(_Foreign):
                value = _map(value, lambda array: originals.get(id(array), array))
            if same and type(value) is type(live) and not registry.of_array(live) and fields.refill(live, value):
                value = live
            values[name] = value  # past `__setattr__`, which may refuse it or act on it

        return restore


def is_plain(value: Any) -> bool:
    """Whether `Attributes` can save it."""
    try:
        _arrays(value, ())
    except _Foreign:
        return False
    return True


def is_large_activation(value: Any) -> bool:
    try:
        arrays = _arrays(value, ())
    except _Foreign:
        return False
    return size_of(arrays) > SMALL and all(getattr(each, "grad_fn", None) is not None for each in arrays)


@functools.lru_cache(1024)
def names_read_by(kind: type) -> frozenset[str]:
    """The attributes that a class's methods may read, by their bytecode."""
    members = (each for base in kind.__mro__[:-1] for each in vars(base).values())
    functions: Iterable[Any] = (
        getattr(each, "fget", each) for each in members if isinstance(each, types.FunctionType | property)
    )
    codes = [code for each in functions if (code := getattr(inspect.unwrap(each), "__code__", None))]
    names: set[str] = set()
    for code in codes:
        codes.extend(each for each in code.co_consts if isinstance(each, types.CodeType))
        names.update(each for each in code.co_consts if isinstance(each, str))  # for getattr
        names.update(each.argval for each in dis.get_instructions(code) if each.opname in ("LOAD_ATTR", "LOAD_METHOD"))
    return frozenset(names)


def size_of(arrays: Iterable[Any]) -> int:
    return sum(each.nbytes for each in arrays)


def _is_generator(value: Any) -> bool:
    if type(value) in _SCALARS or generators.slot_of(value) is None:
        return False
    return not any(framework.is_global_generator(value) for framework in registry.active())


def is_constant(value: Any) -> bool:
    return type(value) in _SCALARS or (type(value) is tuple and _SCALARS.issuperset(map(type, value)))


def _map(value: Any, change: Callable[[Any], Any], depth: int = 0) -> Any:
    """A copy of plain data, with each array changed."""
    kind = type(value)
    if kind in _SCALARS or isinstance(value, np.number | np.bool_):
        return value
    if isinstance(value, enum.Enum) and value.name in kind.__members__:
        return value
    if isinstance(value, torch.Tensor) or (kind is np.ndarray and value.dtype.kind in "biuf" and value.itemsize <= 8):
        return change(value)
    if depth == _DEEPEST:
        raise _Foreign
    if kind in (*_MAPPINGS, set, frozenset):
        if not (_SCALARS.issuperset(map(type, value)) or all(map(is_constant, value))):
            raise _Foreign
        copied = value.copy()
        if kind in _MAPPINGS and not _SCALARS.issuperset(map(type, value.values())):
            dict.update(copied, {key: _map(item, change, depth + 1) for key, item in value.items()})
        return copied
    is_record = isinstance(value, tuple) and hasattr(value, "_fields")
    if kind not in (list, tuple, torch.Size, collections.deque) and not is_record:
        raise _Foreign
    items = value if _SCALARS.issuperset(map(type, value)) else [_map(item, change, depth + 1) for item in value]
    if kind is collections.deque:
        return kind(items, value.maxlen)
    return tuple.__new__(kind, items) if is_record else kind(items)


def _arrays(value: Any, owned: Collection[int]) -> list[Any]:
    found: list[Any] = []
    _map(value, found.append)
    for each in found:
        if isinstance(each, torch.Tensor) and (
            id(each) in owned or id(internals.viewed(each)) in owned or not _can_be_saved(each)
        ):
            raise _Foreign
    return found


def _can_be_saved(tensor: torch.Tensor) -> bool:
    try:
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter) and not distributed.is_dtensor(tensor):
            return False
        tensors.describe(tensor)
        local = distributed.local(tensor)
        return bool(local.untyped_storage().data_ptr() or not local.numel())
    except (Untrackable, RuntimeError):  # such as one that has escaped from a torch.func transform
        return False


def _detached(array: Any) -> Any:
    return array.detach() if isinstance(array, torch.Tensor) else array


def _stamp(array: Any) -> tuple[Any, ...]:
    """A sample stands in for the count of writes, which misses those through `.data`. NumPy keeps no count."""
    if isinstance(array, np.ndarray):
        return array.shape, xxhash.xxh3_64_intdigest(np.ascontiguousarray(array).data)
    flat = distributed.local(array.detach()).reshape(-1)
    sample = flat[:: spread(len(flat), _SAMPLE)]
    return id(array), internals.write_count(array), tensors.to_numpy(sample).tobytes()
