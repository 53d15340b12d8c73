"""State that callbacks and their like keep in attributes, of which a trainer's own checkpoints know nothing."""

import argparse
import dataclasses
import sys
import types
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from pillion import own_code
from pillion.clocks import is_measured
from pillion.errors import Untrackable, listing, warn
from pillion.frameworks.adapter import MISSING, Context, Planner, Thunk
from pillion.frameworks.reach import is_trainer
from pillion.frameworks.torch.attributes import Attributes, is_plain
from pillion.frameworks.torch.modules import named_modules, unwrap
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
        for path in sorted(held.keys() - self._first - self._left_out):
            self._left_out.add(path)
            why = "was made only once training had begun. Make it in __init__"
            if not _can_be_saved(held[path], context):
                why = f"is a {type(held[path]).__name__} that cannot be saved. For data, use pillion.resumable"
            warn(
                f"A resume will not bring back {path}, which {why}, or give its owner a state_dict() and a "
                "load_state_dict() that cover it."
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


class Replacements(Piece):
    """Warns when the trainer goes on with other objects than those that were tracked."""

    rewinds = False

    def __init__(self, find: Callable[[], Mapping[str, Any]]) -> None:
        self._find, self._first = find, dict(find())
        self._told: list[str] = []

    def state(self, context: Context) -> Any:
        self.hand_back(after_head=True)
        return list(self._told)

    def plan(self, saved: Any, planner: Planner, name: str) -> Thunk:
        return lambda: self._tell(saved)

    def hand_back(self, *, after_head: bool) -> None:
        self._tell([name for name, each in self._find().items() if self._first.get(name) is not each])

    def _tell(self, names: Collection[str]) -> None:
        if new := [name for name in names if name not in self._told]:
            self._told += new
            warn(
                f"Training has given the trainer a new {listing(new)}, which is not saved, so a resume from then on is "
                "not exact. Build all before training and change it in place, or give each stage a run of its own."
            )


def pieces_of(model: Any, find: Callable[[], Found], tracked: Tracked) -> dict[str, Piece]:
    """For the objects that `find` gives, and for what they and the model's own modules hold."""

    def everything() -> Found:
        modules = ((f"model.{name}".rstrip("."), each) for name, each in named_modules(model))
        own = {path: (each, vars(each)) for path, each in modules if path == "model" or _may_keep_state(type(each))}
        return _with_helpers(own | find())

    def plain() -> Found:
        """A module's own plain attributes are saved with it."""
        return {path: each for path, each in everything().items() if unwrap(each[0]) is None}

    return {"attributes": Changes(plain), "held": Held(everything, tracked)}


def is_own_class(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return own_code.is_own(file) if file else kind.__module__ == "__main__"


def _with_helpers(holders: Found) -> Found:
    found, seen = dict(holders), {id(owner) for owner, _ in holders.values()}
    level = holders
    for _ in range(_DEPTH):
        members = [(f"{path}.{name}", each) for path, (_, values) in level.items() for name, each in values.items()]
        level = {}
        for path, each in members:
            if id(each) not in seen and _is_helper(each):
                seen.add(id(each))
                owner = _Entries(each) if isinstance(each, dict) else each
                level[path] = owner, vars(owner)
        found |= level
    return found


class _Entries:
    """Has the entries of a dict, such as Lightning's `hparams`, for its attributes."""

    def __init__(self, entries: dict[str, Any]) -> None:
        self.__dict__ = entries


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
    if kind == "buffer" and _is_helper(value):
        return not all(map(is_plain, (each for each in vars(value).values() if isinstance(each, Collection))))
    return kind not in (None, "generator") and not (kind == "stateful" and hasattr(type(value), "__iter__"))


def _is_helper(value: Any) -> bool:
    """A record of settings, or an object of the script's own, such as a running average or a replay buffer."""
    kind = type(value)
    if isinstance(value, dict):
        return kind.__name__ == "AttributeDict"
    if not kind.__dictoffset__ or isinstance(value, type) or is_trainer(kind):
        return False
    if any(hasattr(kind, name) for name in ("__iter__", "__getitem__", "state_dict")):
        return False
    is_record = dataclasses.is_dataclass(kind) or issubclass(kind, argparse.Namespace | types.SimpleNamespace)
    return marks.kind_of(value) in (None, "buffer") and (is_record or _may_keep_state(kind))


def _may_keep_state(kind: type) -> bool:
    """Another library's objects may be connections or caches, which a resume must leave as they are."""
    return is_own_class(kind) or kind.__module__.startswith("peft.")


def _can_be_saved(value: Any, context: Context) -> bool:
    try:
        encode(value, "held", context)
    except Untrackable:
        return False
    return True
