"""The state that data keeps from item to item: the variables that its code writes while it produces one.

Such a variable is saved while its value is small and plain. One that is not is a cache, which a resume fills again, or
else it is lost, which is reported. What describes a cache, such as the number of the open shard, is left out with it.
"""

import argparse
import collections
import contextlib
import copy
import functools
import inspect
import io
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

from pillion.errors import Untrackable
from pillion.frameworks import fields, generators, registry
from pillion.frameworks.adapter import MISSING
from pillion.frameworks.base import Slot
from pillion.frameworks.reach import PRODUCING_METHODS, reference_to
from pillion.frameworks.writes import Branch, Use, Variable, uses_in

_MOST_VALUES = 1 << 18
_FEW_VALUES = 64
"""So few cost nothing to save, even if they are only a cache."""
_MACHINERY = {
    *sys.stdlib_module_names,
    *("accelerate", "datasets", "grain", "jax", "numpy", "pandas", "PIL", "pillion", "pyarrow", "tensorflow"),
    *("tokenizers", "torch", "torchdata", "tqdm", "transformers"),
} - {"__main__"}
"""What these write is their own bookkeeping, or they keep a state of their own."""
_CONTAINERS = (list, dict, set, collections.deque)


class Carried:
    """One attribute, global, closure variable or bound argument, with all that the data's code does to it."""

    def __init__(self, owner: Any, uses: list[Use]) -> None:
        self._owner, (self._scope, self.name) = reference_to(owner), uses[0].variable
        self.slot = Slot(self._get, self._put)
        self.caches: list[Carried] = []
        """The variables that this one may describe, and that it must not come back without."""
        self._is_read = any(use.how in ("reads", "lends", "edits") for use in uses)
        self._is_lent = any(use.how == "lends" for use in uses)
        writes = [use for use in uses if use.how not in ("reads", "lends")]
        self._always = {use.how for use in writes if use.branch is None}
        self._ever = {use.how for use in writes}
        self.branches = {use.branch for use in writes if use.branch}
        self.advances = "advances" in self._ever
        assignments = {use.branch for use in writes if use.how == "assigns"}
        self.on_demand = bool(writes) and not self.advances and self._always <= {"fills"} and len(assignments) < 2
        self._original, self._kind = id(self.value), type(self.value)
        self._outline = _outline(self.value) if _is_mutable(self.value) else None
        # Large, and only handed to other code: most likely the data itself, and too slow to read with every batch.
        self._is_dormant = not any(use.variable.scope != "other" for use in writes) and not self._fits(_FEW_VALUES)

    @property
    def owner(self) -> Any:
        return self._owner()

    @property
    def label(self) -> str:
        return f"{type(self.owner).__name__}.{self.name}" if self._scope in ("self", "other") else self.name

    @property
    def value(self) -> Any:
        if (owner := self.owner) is None:
            return MISSING
        if self._scope == "argument":
            return _arguments(owner)[self.name]
        if self._scope == "cell":
            with contextlib.suppress(ValueError):  # not assigned yet
                return self._cell().cell_contents
            return MISSING
        value = inspect.getattr_static(owner, self.name, MISSING)
        is_buffer = value is MISSING and hasattr(type(owner), "named_buffers")
        return getattr(owner, self.name, MISSING) if is_buffer or type(value) is types.MemberDescriptorType else value

    def may_change(self) -> bool:
        value = self.value
        if type(value) is property or callable(value) or generators.slot_of(value):
            return False
        if _is_mutable(value):
            return self._is_lent or bool(self._ever)
        return bool(self._ever & {"assigns", "advances"})

    def is_flag(self) -> bool:
        """Whether it only says that something has been done, as in `if not self.opened: ...`."""
        tests_itself = any(each.name == self.name for branch in self.branches for each in branch.tested)
        return self.on_demand and tests_itself and type(self.value) is bool

    def is_storable(self) -> bool:
        value = self.value
        if value is MISSING or generators.slot_of(value):
            return True
        return self._fits(_FEW_VALUES if self.on_demand else _MOST_VALUES)

    def is_lost(self) -> bool:
        """Whether later items build on it, and it has changed into what no checkpoint holds."""
        value, is_drained = self.value, self._ever & {"edits", "assigns"}
        if not self.advances or "assigns" in self._always or not ("advances" in self._always or is_drained):
            return False
        if issubclass(type(value), Iterator):
            return "advances" in self._always and not issubclass(type(value), io.IOBase) and not fields.own_state(value)
        has_changed = self._is_read and _is_mutable(value) and _outline(value) != self._outline
        return has_changed and not self.is_storable() and all(each.is_storable() for each in self.caches)

    def _fits(self, room: int) -> bool:
        value = self.value
        if type(value) in fields.MAPPINGS and type(value) is self._kind:  # which `_put` can make again
            value = dict(value) if len(value) < room else None
            return value is not None and _room_after(value, room) >= 0
        return _room_after(value, room) >= 0

    def _cell(self) -> types.CellType:
        cell: types.CellType = self.owner.__closure__[self.owner.__code__.co_freevars.index(self.name)]
        return cell

    def _get(self) -> tuple[Any, bool] | None:
        """As a sampler's field: the value, and whether that is still the original container."""
        value = self.value
        is_original = _is_mutable(value) and id(value) == self._original
        self._is_dormant = self._is_dormant and is_original and _outline(value) == self._outline
        if self._is_dormant or value is MISSING or not all(each.is_storable() for each in (self, *self.caches)):
            return None
        try:
            return fields.copied(value), is_original
        except Untrackable:
            return None

    def _put(self, state: tuple[Any, bool] | None) -> None:
        if state is None or fields.digest(state) == fields.digest(self._get()):
            return
        if not all(each.is_storable() for each in self.caches):  # filled since, and this describes it as it is now
            return
        value, live, self._is_dormant = fields.copied(state[0]), self.value, False
        if (state[1] and id(live) == self._original and fields.refill(live, value)) or self._scope == "argument":
            return
        if isinstance(live, dict) and isinstance(value, dict):  # to stay a Counter or a defaultdict
            fields.refill(live := copy.copy(live), value)
            value = live
        if self._scope == "cell":
            self._cell().cell_contents = value
        else:
            setattr(self.owner, self.name, value)


def carried_by(objects: Mapping[str, Any]) -> dict[str, Carried]:
    """Of the objects that some data reaches, by the object's path and the variable's name."""
    owners = {path: each for path, each in objects.items() if _is_owner(each)}
    uses = list(_producing_uses(owners))
    grouped: dict[tuple[int, str], tuple[str, Any, list[Use]]] = {}
    for path, owner, use in _with_owners(uses, owners):
        grouped.setdefault((id(owner), use.variable.name), (f"{path}:{use.variable.name}", owner, []))[2].append(use)
    found = {path: each for path, owner, its in grouped.values() if (each := Carried(owner, its)).may_change()}
    # A flag is left behind, so that what it stands for is done again. But seeding or advancing must not happen twice.
    once = {use.branch for _, _, use in uses if use.how == "advances" or "seed" in use.variable.name.split("_")}
    found = {path: each for path, each in found.items() if not each.is_flag() or each.branches & once}
    _link_caches(list(found.values()))
    return found


def written_by(objects: Mapping[str, Any]) -> set[tuple[int, str]]:
    """All that the data's own code writes, caches too: by the owner's id and the variable's name."""
    owners = {path: each for path, each in objects.items() if _is_owner(each)}
    uses = _with_owners(list(_producing_uses(owners)), owners)
    return {(id(owner), use.variable.name) for _, owner, use in uses if use.how not in ("reads", "lends")}


def _with_owners(
    uses: list[tuple[str, types.FunctionType, Use]], owners: Mapping[str, Any]
) -> Iterator[tuple[str, Any, Use]]:
    """Each use of a variable that may change, with the path and the object that hold the variable."""
    changed = {use.variable.name for _, _, use in uses if use.how != "reads"}
    written = {use.variable.name for _, _, use in uses if use.how not in ("reads", "lends")}
    foreign = collections.defaultdict(list)
    for path, function, use in uses:
        scope, name = use.variable
        if scope == "other" and name in written:
            foreign[name].append(use)
        elif name in changed and (scope == "self" or (scope == "cell" and function is owners[path])):
            yield path, owners[path], use
        elif name in changed and scope == "global" and "-packages" not in function.__code__.co_filename:
            module = sys.modules.get(function.__module__)
            if module and vars(module) is function.__globals__ and name in vars(module):
                yield f"{path}.globals", module, use
    for path, owner in owners.items():
        # The type in `stats.count += 1` is unknown, so it stands for any object with that attribute.
        for holder, where in ((owner, path), (type(owner), f"{path}.class")):
            for name in sorted(getattr(holder, "__dict__", {}).keys() & foreign.keys()):
                if any(use.how not in ("reads", "lends") for use in foreign[name]):
                    yield from ((where, holder, use) for use in foreign[name])
        yield from ((path, owner, Use(Variable("argument", name), "lends", None)) for name in _arguments(owner))


def _arguments(function: Any) -> dict[str, Any]:
    """Those that are the same objects in every call."""
    if type(function) is functools.partial:
        return {str(place): each for place, each in enumerate(function.args)} | function.keywords
    if type(function) is types.FunctionType:
        return {str(place): each for place, each in enumerate(function.__defaults__ or ())}
    return {}


def _link_caches(variables: list[Carried]) -> None:
    """A variable describes another that is written in the same branch, or in one that tests it."""
    by_owner = collections.defaultdict(list)
    for each in variables:
        by_owner[id(each.owner)].append(each)
    for siblings in by_owner.values():
        for cache in siblings:
            tested = {variable.name for branch in cache.branches for variable in branch.tested}
            for each in siblings:
                if each is not cache and (
                    each.branches & cache.branches or (each.name in tested and not each.advances)
                ):
                    each.caches.append(cache)


def _is_owner(value: Any) -> bool:
    if type(value) in (functools.partial, types.SimpleNamespace, argparse.Namespace):
        return True
    return _is_open(value if type(value) is types.FunctionType else type(value)) and not registry.of_array(value)


def _is_open(definition: Any) -> bool:
    return str(definition.__module__).partition(".")[0] not in _MACHINERY


def _producing_uses(owners: Mapping[str, Any]) -> Iterator[tuple[str, types.FunctionType, Use]]:
    """Of the functions that the data reaches, the methods that produce items, and the methods that those name."""
    by_kind = {kind: _methods(kind) for kind in set(map(type, owners.values()))}
    methods = {path: by_kind[type(each)] for path, each in owners.items()}
    pending: list[tuple[str, types.FunctionType, Branch | None]] = []
    for path, owner in owners.items():
        if type(owner) is types.FunctionType:
            pending.append((path, owner, None))
        for name in (*PRODUCING_METHODS, "forward"):
            pending += [(path, each, None) for each in methods[path].get(name, ())]
    seen, named = set(), set()
    while pending:
        if (call := pending.pop()) in seen:
            continue
        seen.add(call)
        path, function, outer = call
        code = function.__code__
        for use in uses_in(code, code.co_varnames[0] if code.co_argcount and function is not owners[path] else None):
            use = Use(use.variable, use.how, use.branch or outer)
            yield path, function, use
            scope, name = use.variable
            if scope == "self":
                pending += [(path, each, use.branch) for each in methods[path].get(name, ())]
            elif scope == "other" and name not in named and name != "__init__":
                named.add(name)
                pending += [(other, each, use.branch) for other in owners for each in methods[other].get(name, ())]


def _methods(kind: type) -> dict[str, list[types.FunctionType]]:
    """With those that it overrides, which `super()` may call."""
    found = collections.defaultdict(list)
    for name, member in (each for base in kind.__mro__ if _is_open(base) for each in vars(base).items()):
        if type(function := member.fget if type(member) is property else member) is types.FunctionType:
            inner = inspect.unwrap(function)
            found[name].append(inner if type(inner) is types.FunctionType else function)
    return found


def _is_mutable(value: Any) -> bool:
    return issubclass(type(value), _CONTAINERS) or registry.of_array(value) is not None


def _room_after(value: Any, room: int, depth: int = 8) -> int:
    """Negative if it holds more values than that, or any that is not plain."""
    kind = type(value)
    if fields.is_scalar(value):
        return room - 1 - (len(value) // 8 if kind in (str, bytes) else 0)
    if framework := registry.of_array(value):
        with contextlib.suppress(Untrackable):
            is_plain = framework.is_plain_array(value) and not getattr(value, "requires_grad", False)
            return room - 1 - framework.describe(value).nbytes // 8 if is_plain else -1
    if kind not in (*fields.SEQUENCES, dict) or len(value) >= room or not depth:
        return -1
    if kind is not dict and set(map(type, value)) <= {int, float}:
        return room - 1 - len(value)
    room -= 1
    for item in value.items() if kind is dict else value:
        if (room := _room_after(item, room, depth - 1)) < 0:
            break
    return room


def _outline(value: Any) -> Any:
    """Enough to tell that a large container or array has changed."""
    if framework := registry.of_array(value):
        with contextlib.suppress(Untrackable):
            if framework.describe(value).nbytes > 8 * _MOST_VALUES:  # perhaps mapped from a disk
                return id(value)
            return sample() if callable(sample := framework.sample(value, 4096)) else sample
        return id(value)
    if issubclass(type(value), list | collections.deque) and value:
        return len(value), id(value[0]), id(value[-1])
    return len(value)
