"""Which of the script's objects a checkpoint brings back, worked out without asking any of them for its state."""

import functools
import types
from collections.abc import Iterable
from typing import Any

from pillion.frameworks import registry
from pillion.frameworks.reach import names_in, reached_from
from pillion.frameworks.selection import Attributes
from pillion.script import marks, objects
from pillion.script.frames import Key, Script

_ITEMS, _MOST_OBJECTS = 256, 200_000
_EVERYTHING = {"__dict__", "vars", "getattr", "super", "asdict"}


class Holdings:
    """Of the tracked things. Where only an object's own code knows, it takes all that the object holds to be saved."""

    def __init__(self, things: Iterable[Any], script: Script) -> None:
        self._script = script
        self._whole: set[int] = set()
        self.keys: set[Key] = set()
        """The saved attributes of objects that are saved in part."""
        self._in_part: set[int] = set()
        pending = list(things)
        while pending and len(self._whole) < _MOST_OBJECTS:
            value = pending.pop()
            if id(value) in self._whole or id(value) in self._in_part or type(value) in objects.SCALARS:
                continue
            self._whole.add(id(value))
            if not registry.of_array(value) and not objects.is_a(value, objects.CODE):
                pending += self._saved_with(value)

    def has(self, value: Any) -> bool:
        return id(value) in self._whole

    def has_part_of(self, value: Any) -> bool:
        return id(value) in self._in_part

    def _saved_with(self, value: Any) -> list[Any]:
        kind, stored = marks.kind_of(value), objects.attributes(value)
        if kind == "module":
            tensors, children = marks.parts_of_module(stored)
            self._whole.update(id(each) for each in tensors.values() if each is not None)
            return list(children.values())
        if objects.is_a(value, objects.CONTAINERS):
            return [each for _, each in objects.items(value, _ITEMS)]
        if type(value) is Attributes:
            all_but_left_out = objects.attributes(value.owner).keys() - (value.reported - value.configs.keys())
            return self._share_of(value.owner, all_but_left_out if value.takes_all else value.names)
        if "handed_out" in stored and objects.package_of(type(value)) == "pillion":  # a resumable
            return [each for each in reached_from(value.data).values() if can_be_data(each)]
        if type(value).__name__ == "TrainerPart" and objects.is_pillions(value):
            self._whole.add(id(value.trainer))
            return value.holds()
        if names := saved_names(value, self._script):
            self._whole.remove(id(value))
            return self._share_of(value, names)
        if kind == "optimizer":  # it saves the parameters that no tracked module has
            groups = stored.pop("param_groups", ())
            parameters = [each for group in groups for each in group["params"]]
            return [*parameters, *groups, *(each for each in stored.values() if marks.kind_of(each) != "module")]
        if "gradient_state" in stored and "_models" in stored:  # an Accelerator is saved without what it has prepared
            return [stored.get("scaler")]
        if kind == "stateful" and objects.has(value, "step"):  # a scheduler
            return [each for name, each in stored.items() if "optimizer" not in name]
        return list(stored.values())

    def _share_of(self, owner: Any, names: Iterable[str]) -> list[Any]:
        self._in_part.add(id(owner))
        self.keys.update((id(owner), name) for name in names)
        return [objects.member(owner, name) for name in names]


def can_be_data(value: Any) -> bool:
    """Data comes back with its generators and places, but with no model or optimizer that it can reach."""
    return not (objects.has(value, "step") or objects.has(value, "forward"))


def saved_names(value: Any, script: Script) -> frozenset[str]:
    """The names that a `state_dict` of the script's own mentions. Empty if it may save more than those."""
    kind = objects.class_of(value)
    is_own = script.wrote_function(objects.members(kind).get("state_dict"))
    names = _mentioned(kind) if is_own and marks.kind_of(value) in ("stateful", "buffer") else frozenset()
    return frozenset() if names & _EVERYTHING else names


@functools.lru_cache(256)
def _mentioned(kind: type) -> frozenset[str]:
    found, pending = set(), ["state_dict"]
    while pending:
        if (name := pending.pop()) not in found:
            found.add(name)
            member = objects.members(kind).get(name)
            if isinstance(function := member.fget if isinstance(member, property) else member, types.FunctionType):
                pending += names_in(function.__code__)
    return frozenset(found)
