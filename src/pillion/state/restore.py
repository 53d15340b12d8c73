"""Puts saved values into live objects in two steps: plan everything, which may refuse, and only then change it.

Nothing that is read from a file is trusted: `store/seal.py` checks its checksum, `store/limits.py` its size, and
`store/forms.py` and `state/schema.py` its form. This module then checks every saved value against its live
counterpart and makes a plan. Only then are the plans run, so a refused `run.track` has changed nothing. The exception
is an object's own `load_state_dict`, which cannot be tried out. Such objects go first, so the weights stay as they
were, but one can refuse after another has loaded. Plugins load later, when the loop begins, and can refuse then.
"""

import collections
import copy
import functools
import itertools
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from pillion.errors import StateMismatch, Untrackable, listing
from pillion.frameworks import registry
from pillion.frameworks.adapter import MISSING, Context, Path, SavedArray, SavedObject, Thunk, dotted
from pillion.frameworks.base import Framework
from pillion.state import columns
from pillion.state.adapters import adapter_for, adapter_named, type_name
from pillion.state.decode import KEEP

Intact = Mapping[Hashable, Mapping[Hashable, Any]]
"""By a saved array's identity and then by their own, the live arrays that hold its values already."""


@dataclass
class Restoration:
    """What the planners of one restore share."""

    source: str
    """Where the values come from, for messages."""
    objects: Callable[[], list[Any]] = list
    """Lists every tracked object that has an adapter."""
    in_set_up: bool = False
    of_epoch_start: bool = False
    replaced: set[tuple[str, int]] = field(default_factory=set)
    """By path and id, the objects that training put others in the place of. The script may still use them."""
    intact: Intact = field(default_factory=dict)
    fallible: set[str] = field(default_factory=set)
    """Parts whose restore runs the user's own code."""
    claims: dict[Hashable, Any] = field(default_factory=dict)
    """The saved value that each live array or container is going to take."""
    homes: dict[Hashable, Thunk] = field(default_factory=dict)
    """Where each saved array ends up, so that ties survive."""
    thunks: dict[Hashable, Thunk] = field(default_factory=dict)
    examples: dict[str, list[Any]] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Restorer:
    context: Context
    shared: Restoration
    path: Path = ()
    lenient: bool = False
    anew: bool = False

    @property
    def in_set_up(self) -> bool:
        return self.shared.in_set_up

    def plan(self, saved: Any, live: Any, *keys: Any) -> Thunk:
        if (saved is None or type(saved) in (bool, int, float, str)) and (self.lenient or not _is_weighty(live)):
            return lambda: saved
        return Restorer(self.context, self.shared, self.path + keys, self.lenient, self.anew).plan_here(saved, live)

    def plan_anew(self, saved: Any, live: Any, *keys: Any) -> Thunk:
        return replace(self, lenient=True, anew=True).plan(saved, live, *keys)

    def plan_loosely(self, saved: Any, live: Any, *keys: Any) -> Thunk:
        return replace(self, lenient=True).plan(saved, live, *keys)

    def examples(self, saved: SavedObject) -> list[Any]:
        if saved.type not in self.shared.examples:
            found = [value for value in self.shared.objects() if type_name(type(value)) == saved.type]
            self.shared.examples[saved.type] = found
        return self.shared.examples[saved.type]

    def mismatch(self, problem: str, *keys: Any) -> StateMismatch:
        return StateMismatch(
            f"{dotted((*self.path, *keys))} {problem}, so {self.shared.source} cannot be restored into it. "
            'Build it as it was when the run began, or start afresh: in another folder, or with resume="fresh".'
        )

    def plan_here(self, saved: Any, live: Any) -> Thunk:
        if saved is KEEP:
            if live is MISSING:
                raise self.mismatch("is gone")
            return lambda: live
        if isinstance(saved, SavedArray):
            return self._array(saved, live)
        if isinstance(saved, SavedObject):
            return self._object(saved, live)
        if isinstance(saved, dict) and isinstance(live, dict):
            return self._once_per_container(saved, live, Restorer.plan_mapping)
        if isinstance(saved, _SEQUENCES) and isinstance(live, _SEQUENCES):
            return self._once_per_container(saved, live, Restorer.plan_sequence)
        if not self.lenient and _is_weighty(live):
            raise self.mismatch(f"is a {type(live).__name__}, and was saved as a {type(saved).__name__}")
        if isinstance(saved, dict):
            return replace(self, anew=True).plan_mapping(saved, {})
        if isinstance(saved, _SEQUENCES):
            return replace(self, anew=True).plan_sequence(saved, ())
        if isinstance(saved, set | bytearray) and type(live) is type(saved) and not self.anew:
            return lambda: _refill(live, saved)
        return lambda: copy.copy(saved)

    def _once_per_container(self, saved: Any, live: Any, plan: Callable[..., Thunk]) -> Thunk:
        """One live container can stand under two names, whose values may since have gone separate ways."""
        if self.anew or isinstance(live, tuple):
            return plan(self, saved, live)
        if self._was_replaced(live):
            return plan(self, saved, copy.copy(live))
        if id(live) not in self.shared.claims:
            self.shared.claims[id(live)] = saved, live  # holding it keeps its id from being reused
            self.shared.thunks[id(live)] = _Once(plan(self, saved, live))
        if self.shared.claims[id(live)][0] is saved or self.shared.claims[id(live)][0] == saved:
            return self.shared.thunks[id(live)]
        return plan(replace(self, anew=True), saved, live)

    def _was_replaced(self, live: Any) -> bool:
        return bool(self.shared.replaced) and (dotted(self.path), id(live)) in self.shared.replaced

    def plan_mapping(self, saved: dict[Any, Any], live: dict[Any, Any]) -> Thunk:
        if not self.lenient:
            added = [key for key, value in live.items() if key not in saved and _is_weighty(value)]
            gone = [key for key, value in saved.items() if key not in live and _is_weighty(value)]
            if live and (added or gone):
                raise self.mismatch(
                    f"has other entries than were saved (only in the checkpoint: {listing(gone, 4)}; "
                    f"only in the script: {listing(added, 4)})"
                )
        factory = getattr(live, "default_factory", None)  # what it makes may have a factory that no file can name

        def counterpart(key: Any) -> Any:
            return live[key] if key in live else factory() if factory and isinstance(saved[key], dict) else MISSING

        needs_plans = not _needs_no_plan(saved.values(), live.values(), mutable=factory in (None, list))
        items = {key: self.plan(value, counterpart(key), key) for key, value in saved.items() if needs_plans}

        def restore() -> Any:
            values = {key: item() for key, item in items.items()} if needs_plans else dict(saved)
            custom = type(live) is not dict and type(saved) in (dict, collections.defaultdict)
            target = copy.copy(live if custom else saved) if self.anew else live
            target.clear()
            for key, value in values.items():
                target[key] = value
            return target

        return restore

    def plan_sequence(self, saved: Any, live: Any) -> Thunk:
        if not self.lenient and len(live) not in (0, len(saved)) and _is_weighty(live):
            raise self.mismatch(f"has {len(live)} items, and was saved with {len(saved)}")
        items = self._plan_items(saved, live)
        if isinstance(saved, tuple):
            kind = type(live) if type(live).__name__ == "Size" else tuple
            return lambda: kind(items())
        if self.anew or not isinstance(live, type(saved)):
            return lambda: items() if isinstance(saved, list) else collections.deque(items(), saved.maxlen)
        return lambda: _refill(live, items())

    def _plan_items(self, saved: Any, live: Any) -> Callable[[], list[Any]]:
        if _needs_no_plan(saved, live):
            return lambda: list(saved)
        if _are_records(saved) and _needs_no_plan([each.state for each in saved], live):
            first = self.plan(saved[0], next(iter(live), MISSING), 0)

            def records() -> list[Any]:
                kind = type(first())
                return [tuple.__new__(kind, map(each.state.get, kind._fields)) for each in saved]

            return records
        pairs = zip(saved, itertools.chain(live, itertools.repeat(MISSING)), strict=False)
        plans = [self.plan(item, counterpart, index) for index, (item, counterpart) in enumerate(pairs)]
        return lambda: [plan() for plan in plans]

    def _array(self, saved: SavedArray, live: Any) -> Thunk:
        framework = registry.of_array(live)
        if framework is None:
            if not self.lenient and _is_weighty(live):
                raise self.mismatch(f"is a {type(live).__name__}, and was saved as an array")
            return self._new_array(saved, MISSING)
        try:
            spec = framework.describe(live)
        except Untrackable:  # such as a buffer that was donated
            spec = None
        fits = spec is not None and (spec.shape, spec.dtype) == (saved.spec.shape, saved.spec.dtype)
        if spec and not fits and not self.lenient:
            raise self.mismatch(f"is {spec}, and was saved as {saved.spec}")
        is_intact = fits and (held := self.shared.intact.get(saved.identity)) and framework.identity(live) in held
        if is_intact and not framework.mutable:
            return lambda: live
        if (
            self.anew
            or self._was_replaced(live)
            or not fits
            or not framework.mutable
            or (framework.name != saved.framework and self.lenient)
        ):
            return self._new_array(saved, live, None if self.lenient else framework)
        identity = framework.identity(live)
        if (
            self.shared.claims.setdefault(identity, (saved.identity, live))[0] != saved.identity
            and not self.shared.of_epoch_start
        ):
            return self._new_array(saved, live)
        fill = _Once(lambda: live if is_intact else framework.overwrite(saved, live))
        self.shared.homes.setdefault(saved.identity, fill)
        return fill

    def _new_array(self, saved: SavedArray, like: Any, framework: Framework | None = None) -> Thunk:
        if framework is None:
            if not registry.installed(saved.framework):
                raise self.mismatch(f"was saved from {saved.framework}, which is not installed")
            framework = registry.named(saved.framework)
        held = next(iter(self.shared.intact.get(saved.identity, {}).values()), None)
        can_copy = registry.of_array(held) is framework
        build = _Once(lambda: framework.clone(held) if can_copy else framework.build(saved, like))
        if not framework.mutable:  # donation needs each array to have a buffer of its own
            return build
        return lambda: self.shared.homes.setdefault(saved.identity, build)()

    def _object(self, saved: SavedObject, live: Any) -> Thunk:
        adapter = adapter_named(saved.kind)
        if adapter is None:
            raise self.mismatch(f"was saved as a {saved.type}, whose framework the script has not imported")
        if adapter.in_place and (live is MISSING or not adapter.accepts(live)):
            found = "missing" if live is MISSING else f"a {type(live).__name__}"
            raise self.mismatch(f"is {found}, and was saved as a {saved.type}, which only the script can build")
        if adapter.in_place and not self.shared.of_epoch_start:
            first = self.shared.claims.setdefault(("object", id(live)), (saved, live))[0]
            if (
                first is not saved and first != saved
            ):  # one object under two names, as before `s.best = deepcopy(model)`
                live = copy.deepcopy(live)
        if adapter.may_fail:
            self.shared.fallible.add(self.path[0])
        # An object with an identity is the one to restore, even inside a container that is built anew.
        planner = replace(self, anew=False) if adapter.in_place and adapter.role else self
        return (adapter.plan_epoch_start if self.shared.of_epoch_start else adapter.plan)(saved, live, planner)


class _Once:
    """`functools.cache` takes longer to wrap a function than a small array takes to read."""

    __slots__ = ("_thunk", "_value")

    def __init__(self, thunk: Thunk) -> None:
        self._thunk, self._value = thunk, MISSING

    def __call__(self) -> Any:
        if self._value is MISSING:
            self._value = self._thunk()
        return self._value


_SEQUENCES = (list, tuple, collections.deque)


def _needs_no_plan(saved: Collection[Any], live: Collection[Any], *, mutable: bool = True) -> bool:
    """Whether the saved values can be taken as they were decoded: they are plain, and no live one is to be filled."""
    return columns.is_plain(saved, mutable=mutable) and columns.is_plain(live, mutable=False)


def _are_records(saved: Any) -> bool:
    """Whether they are all named tuples of one class."""
    if set(map(type, saved)) != {SavedObject}:
        return False
    form = "namedtuple", saved[0].type
    return all((each.kind, each.type) == form and each.state.keys() == saved[0].state.keys() for each in saved)


def _is_weighty(value: Any) -> bool:
    """Whether a value holds arrays or objects, as against plain values that may change type as they please."""
    if value is None or value is MISSING or isinstance(value, str | int | float | bytes | set):
        return False
    if isinstance(value, SavedArray | SavedObject) or registry.of_array(value):
        return True
    if isinstance(value, (dict, *_SEQUENCES)):
        return any(map(_is_weighty, value.values() if isinstance(value, dict) else value))
    return adapter_for(value) is not None


def _refill(container: Any, values: Any) -> Any:
    container.clear()
    (container.update if isinstance(container, set) else container.extend)(values)
    return container


def build(saved: Any, framework: str | None = None) -> Any:
    """A value for a reader: an object becomes its state, and arrays come in their own framework if it is there."""
    built: dict[Hashable, Any] = {}

    def node(value: Any) -> Any:
        if isinstance(value, SavedArray):
            if value.identity not in built:
                name = framework or value.framework
                built[value.identity] = registry.named(name if registry.installed(name) else "numpy").build(value)
            return built[value.identity]
        if isinstance(value, SavedObject):
            state = node(value.state)
            if value.kind == "namedtuple" and isinstance(state, dict):
                return _record_type(tuple(map(str, state)))(*state.values())
            return state
        if isinstance(value, dict):
            for key, item in value.items():
                value[key] = node(item)
            return value
        if isinstance(value, collections.deque):
            return collections.deque(map(node, value), value.maxlen)
        return type(value)(map(node, value)) if isinstance(value, list | tuple) else value

    return node(saved)


@functools.lru_cache(256)
def _record_type(fields: tuple[str, ...]) -> Any:
    return collections.namedtuple("Record", fields, rename=True)
