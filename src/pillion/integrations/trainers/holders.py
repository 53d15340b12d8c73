"""State that callbacks and their like keep in attributes, of which a trainer's own checkpoints know nothing."""

import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from pillion import own_code
from pillion.clocks import is_measured
from pillion.errors import Untrackable, listing, warn
from pillion.frameworks import fields
from pillion.frameworks.base import MISSING, Context, Planner, Thunk
from pillion.frameworks.reach import package_of, reached_from
from pillion.frameworks.torch.attributes import Attributes, is_constant
from pillion.frameworks.torch.modules import unwrap
from pillion.integrations.trainers.parts import Piece
from pillion.script import marks
from pillion.state.encode import encode
from pillion.state.tracked import Tracked

_DEPTH, _SHORT = 3, 32

Found = dict[str, tuple[Any, dict[str, Any]]]
"""By path: an object, and those of its attributes that count."""


class Changes(Piece):
    """The plain attributes of some objects, if they have changed since they were first seen. The rest are settings."""

    def __init__(self, find: Callable[[], Found]) -> None:
        self._find = find
        self._known: dict[str, Attributes] = {}

    def state(self, context: Context) -> Any:
        return {path: saved for path, (_, values) in self._find().items() if (saved := self._save(path, values))}

    def plan(self, saved: Any, planner: Planner, name: str) -> Thunk:
        found = self._find()
        later = {path: self._save(path, values).keys() - saved.get(path, ()) for path, (_, values) in found.items()}
        plans = [self._known[at].plan(saved[at], found[at][0], planner, name, at) for at in found if at in saved]

        def restore() -> None:
            for path, names in later.items():
                self._known[path].reset(found[path][0], names)
            for plan in plans:
                plan()

        return restore

    def _save(self, path: str, values: Mapping[str, Any]) -> dict[str, Any]:
        values = {name: each for name, each in values.items() if not (type(each) is float and is_measured(name))}
        if path not in self._known:
            self._known[path] = Attributes(values, ())
        return self._known[path].save(values, ())


class Held(Piece):
    """The modules, optimizers, metrics and the like that some objects hold, unless they are tracked anyway."""

    rewinds = False

    def __init__(self, find: Callable[[], Found], tracked: Tracked) -> None:
        self._find, self._tracked = find, tracked
        self._first: Collection[str] | None = None
        self._left_out: set[str] = set()

    def holds(self) -> list[Any]:
        return [*(owner for owner, _ in self._find().values()), *self._held().values()]

    def state(self, context: Context) -> Any:
        held = self._held()
        if self._first is None:
            self._first = {path for path, each in held.items() if _can_be_saved(each, context)}
        if lost := held.keys() - self._first - self._left_out:
            self._left_out |= lost
            warn(
                f"A resume will not bring back {listing(sorted(lost))}, which cannot be saved, or was made only once "
                "training had begun. Make it in __init__, or keep its state with state_dict() and load_state_dict()."
            )
        return {path: each for path, each in held.items() if path in self._first}

    def plan(self, saved: Any, planner: Planner, name: str) -> Thunk:
        held = self._held()
        plans = [
            planner.plan(each, held.get(path, MISSING), name, path) for path, each in saved.items() if path in held
        ]
        return lambda: [plan() for plan in plans]

    def _held(self) -> dict[str, Any]:
        tracked = [value for _, value in self._tracked.objects.values()]
        modules = (inner for each in tracked if (module := unwrap(each)) is not None for inner in module.modules())
        seen = {*map(id, tracked), *map(id, modules)}
        found = {}
        for path, (_, values) in self._find().items():
            for name, value in _members(values):
                if id(value) not in seen and _has_state(value):
                    seen.add(id(value))
                    found[f"{path}.{name}"] = value
        return found


def with_helpers(holders: Found) -> Found:
    """Adds the objects of the script's own classes that these hold, such as a running average."""
    found, seen = dict(holders), {id(owner) for owner, _ in holders.values()}
    level = holders
    for _ in range(_DEPTH):
        members = ((f"{path}.{name}", each) for path, (_, values) in level.items() for name, each in values.items())
        level = {path: (each, {**vars(each)}) for path, each in members if id(each) not in seen and _is_helper(each)}
        seen.update(id(owner) for owner, _ in level.values())
        found |= level
    return found


def of_samples(loaders: Any) -> dict[str, Any]:
    """By path, what makes the loaders' samples: their datasets, transforms and collators."""
    return {path: each for path, each in reached_from(loaders).items() if "dataset" in path or "collate_fn" in path}


def settings_of(loaders: Any) -> Found:
    """The numbers and flags in those, which a callback may set. A pass looks after the fields of a stream."""
    return {
        path: (each, {name: value for name, value in vars(each).items() if is_constant(value) and name[0] != "_"})
        for path, each in of_samples(loaders).items()
        if hasattr(each, "__dict__") and package_of(each) not in ("builtins", "functools")
        if not fields.is_producer(each)
    }


def by_class(objects: Collection[Any]) -> Iterator[tuple[str, Any]]:
    """Under names that stay the same when the script adds an object of another class."""
    names = [type(each).__name__ for each in objects]
    for index, (name, each) in enumerate(zip(names, objects, strict=True)):
        yield f"{name}#{count + 1}" if (count := names[:index].count(name)) else name, each


def _members(values: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """With those of short lists and dicts, but for a module's own tables."""
    for name, value in values.items():
        yield name, value
        if type(value) in (list, tuple, dict) and len(value) <= _SHORT and name != "_modules":
            items = value.items() if type(value) is dict else enumerate(value)
            yield from ((f"{name}[{key!r}]", each) for key, each in items)


def _has_state(value: Any) -> bool:
    kind = marks.kind_of(value)
    # Loaders and streams come back with their pass, and generators are plain attributes to `Changes`.
    return kind not in (None, "generator") and not (kind == "stateful" and hasattr(type(value), "__iter__"))


def _is_helper(value: Any) -> bool:
    kind = type(value)
    if not hasattr(value, "__dict__") or any(hasattr(kind, name) for name in ("__iter__", "__getitem__", "state_dict")):
        return False
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    is_own = own_code.is_own(file) if file else kind.__module__ == "__main__"
    return is_own and not any(base.__name__ == "Trainer" for base in kind.__mro__)


def _can_be_saved(value: Any, context: Context) -> bool:
    try:
        encode(value, "held", context)
    except Untrackable:
        return False
    return True
