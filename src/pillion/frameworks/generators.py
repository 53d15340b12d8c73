"""Random generators: the global ones, and those that an object owns."""

import functools
import inspect
import itertools
import types
from collections.abc import Iterable, Mapping
from typing import Any

from pillion.frameworks import registry
from pillion.frameworks.base import Adapter, Context, Planner, SavedObject, Slot, Thunk

Slots = dict[str, Slot]
States = dict[str, Any]

_SEARCH_DEPTH = 8
_SEARCH_WIDTH = 256
_SEARCH_OBJECTS = 4000
_DRAWING_METHODS = ("__getitem__", "__getitems__", "__iter__", "__next__", "__call__")
_MACHINERY = ("_iterator", "_get_iterator")  # a loader's running pass
_LEAVES = (str, bytes, int, float, type(None), type, types.ModuleType)


def slot_of(value: Any) -> Slot | None:
    return next((slot for framework in registry.active() if (slot := framework.generator(value))), None)


def global_slots(*, devices: bool = False) -> Slots:
    found = (framework.global_generators(devices=devices) for framework in registry.active())
    return {name: slot for slots in found for name, slot in slots.items()}


def global_states() -> States:
    return read(global_slots(devices=True))


def set_global_states(states: Mapping[str, Any]) -> None:
    for framework in registry.active():
        for name, state in states.items():
            if name.partition(".")[0] == framework.name:
                framework.set_global_generator(name, state)


def read(slots: Mapping[str, Slot]) -> States:
    return {name: slot.get() for name, slot in slots.items()}


def write(slots: Mapping[str, Slot], states: Mapping[str, Any]) -> None:
    for name, state in states.items():
        if name in slots:
            slots[name].set(state)


def owned_by(root: Any) -> dict[str, Any]:
    """The generators that an object reaches through attributes, containers, closures and its methods' globals.

    The search is breadth-first and bounded, so that a dataset of a million records costs no more than a small one.
    """
    frameworks, found, seen = registry.active(), {}, {id(root)}
    level = [("", root)]
    for _ in range(_SEARCH_DEPTH):
        deeper = []
        for path, value in level:
            if any(framework.generator(value) for framework in frameworks):
                if not any(framework.is_global_generator(value) for framework in frameworks):
                    found[path] = value
            elif len(seen) < _SEARCH_OBJECTS and not registry.of_array(value) and not _is_ours(value):
                for name, child in _children(value):
                    if not issubclass(type(child), _LEAVES) and id(child) not in seen and name not in _MACHINERY:
                        seen.add(id(child))
                        deeper.append((f"{path}.{name}", child))
        level = deeper
    return found


def slots_of(owned: Mapping[str, Any]) -> Slots:
    return {path: slot for path, value in owned.items() if (slot := slot_of(value))}


def _is_ours(value: Any) -> bool:
    return str(type(value).__module__).startswith("pillion.")


def _children(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, list | tuple):
        return enumerate(value[: _SEARCH_WIDTH if len(value) <= _SEARCH_WIDTH else 1])
    if isinstance(value, dict):
        named = ((key, item) for key, item in value.items() if isinstance(key, str | int))
        return list(named) if len(value) <= _SEARCH_WIDTH else []
    if isinstance(value, functools.partial):
        return [("func", value.func), ("args", value.args), ("keywords", value.keywords)]
    if isinstance(value, types.MethodType | types.BuiltinMethodType):
        return [("self", value.__self__)]
    if isinstance(value, types.FunctionType):
        return _reached_by(value)
    if isinstance(value, types.GeneratorType):
        frame = value.gi_frame
        return [*frame.f_locals.items(), *_globals_of(frame.f_code, frame.f_globals)] if frame else []
    methods = (inspect.getattr_static(type(value), name, None) for name in _DRAWING_METHODS)
    reached = (_reached_by(method) for method in methods if isinstance(method, types.FunctionType))
    attributes = getattr(value, "__dict__", None)
    return itertools.chain(list(attributes.items()) if isinstance(attributes, dict) else [], *reached)


def _reached_by(function: types.FunctionType) -> list[tuple[str, Any]]:
    found = _globals_of(function.__code__, function.__globals__)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            found.append((name, cell.cell_contents))
        except ValueError:  # a variable that is not assigned yet
            continue
    return found


def _globals_of(code: types.CodeType, namespace: Mapping[str, Any]) -> list[tuple[str, Any]]:
    used = [(name, namespace[name]) for name in code.co_names if name in namespace]
    nested = (_globals_of(inner, namespace) for inner in code.co_consts if isinstance(inner, types.CodeType))
    return [*used, *itertools.chain.from_iterable(nested)]


class GeneratorAdapter(Adapter):
    kind = "generator"

    def accepts(self, value: Any) -> bool:
        return slot_of(value) is not None

    def state(self, value: Any, context: Context) -> Any:
        return self._slot(value).get()

    def plan(self, saved: SavedObject, live: Any, planner: Planner) -> Thunk:
        slot = self._slot(live)
        state, before = planner.plan_anew(saved.state, None)(), slot.get()
        try:
            slot.set(state)
        except (TypeError, ValueError, RuntimeError, KeyError) as error:
            raise planner.mismatch(f"was saved from another kind of generator ({saved.type})") from error
        finally:
            slot.set(before)

        def restore() -> Any:
            slot.set(state)
            return live

        return restore

    def _slot(self, value: Any) -> Slot:
        slot = slot_of(value)
        assert slot is not None
        return slot
