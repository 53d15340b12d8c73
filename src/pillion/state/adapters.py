"""Which adapter handles an object, and the adapters for Python's own record types."""

import argparse
import dataclasses
import enum
import functools
import importlib
import inspect
import pathlib
import sys
import types
from typing import Any

import numpy as np

from pillion.errors import Untrackable, listing
from pillion.frameworks import registry
from pillion.frameworks.adapter import MISSING, Adapter, Context, Planner, Role, SavedObject, Thunk
from pillion.frameworks.generators import GeneratorAdapter
from pillion.frameworks.stateful import StatefulAdapter

_ADD_ONS = {
    "pillion.frameworks.selection": "pillion.state.attributes",
    "pillion.data.resumable": "pillion.data.resumable",
    "accelerate.accelerator": "pillion.integrations.accelerate",
    "pillion.integrations.trainers.parts": "pillion.integrations.trainers.parts",
    "gymnasium": "pillion.integrations.gymnasium",
}
"""Adapters that build on this package. Once the first module has been imported, the second one's `ADAPTER` counts."""


def type_name(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def adapter_for(value: Any) -> Adapter | None:
    if "deepspeed" in sys.modules and any(map(_is_deepspeeds, type(value).__mro__)):
        raise Untrackable(
            f"A {type(value).__name__} cannot be tracked: DeepSpeed keeps master weights and moments in partitions "
            "that only its own load_checkpoint puts back. Use that, or shard with FSDP or ZeroRedundancyOptimizer."
        )
    return next((adapter for adapter in _in_order() if adapter.accepts(value)), None)


def _is_deepspeeds(kind: type) -> bool:
    return kind.__module__.startswith("deepspeed.") and kind.__name__ in ("DeepSpeedEngine", "DeepSpeedOptimizer")


def adapter_named(kind: str) -> Adapter | None:
    return next((adapter for adapter in _in_order() if adapter.kind == kind), None)


def _in_order() -> list[Adapter]:
    add_ons = [_add_on(home) for needed, home in _ADD_ONS.items() if sys.modules.get(needed) is not None]
    return [*_FIRST, *add_ons, *registry.adapters(), *_LAST]


@functools.cache
def _add_on(home: str) -> Adapter:
    adapter: Adapter = importlib.import_module(home).ADAPTER
    return adapter


def _class_of(saved: SavedObject, live: Any, planner: Planner) -> Any:
    """The live value's class, or else one that the script has defined. Nothing is imported for a file's sake."""
    name = saved.type.rpartition(":")[2]
    if type(live).__qualname__ == name:
        return type(live)
    if found := [type(example) for example in planner.examples(saved)]:
        return found[0]
    for fresh in (False, True):
        if fresh:
            _defined_classes.cache_clear()
        if saved.type in _defined_classes():
            return _defined_classes()[saved.type]
    raise planner.mismatch(f"was saved as a {saved.type}. Define or import that class before track")


@functools.cache
def _defined_classes() -> dict[str, type]:
    found: dict[str, type] = {}
    seen, pending = set(), [object]
    while pending:
        for kind in type.__subclasses__(pending.pop()):
            if id(kind) not in seen:
                seen.add(id(kind))
                pending.append(kind)
                if issubclass(kind, tuple | enum.Enum) or "__dataclass_fields__" in vars(kind):
                    found[type_name(kind)] = kind
    return found


def _plan_fields(saved: SavedObject, names: Any, live: Any, kind: type, planner: Planner) -> dict[str, Thunk]:
    if set(names) != saved.state.keys():
        raise planner.mismatch(f"has the fields {listing(names)}, and was saved with {listing(saved.state)}")
    pattern = live if type(live) is kind else None
    return {name: planner.plan(saved.state[name], getattr(pattern, name, MISSING), name) for name in names}


class NamedTupleAdapter(Adapter):
    kind = "namedtuple"
    in_place = False

    def accepts(self, value: Any) -> bool:
        return isinstance(value, tuple) and hasattr(value, "_fields")

    def state(self, value: Any, context: Context) -> Any:
        return dict(zip(value._fields, value, strict=True))

    def role_of(self, value: Any) -> Role | None:
        return "moments" if type(value).__module__.startswith(("optax.", "pillion.frameworks.")) else None

    def plan(self, saved: SavedObject, live: Any, planner: Planner) -> Thunk:
        kind = _class_of(saved, live, planner)
        if not issubclass(kind, tuple):
            raise planner.mismatch(f"was saved as a named tuple, and {saved.type} no longer is one")
        fields = _plan_fields(saved, getattr(kind, "_fields", ()), live, kind, planner)
        return lambda: tuple.__new__(kind, [field() for field in fields.values()])


class DataclassAdapter(Adapter):
    kind = "dataclass"
    in_place = False

    def accepts(self, value: Any) -> bool:
        return dataclasses.is_dataclass(value) and not isinstance(value, type)

    def state(self, value: Any, context: Context) -> Any:
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}

    def plan(self, saved: SavedObject, live: Any, planner: Planner) -> Thunk:
        kind: Any = _class_of(saved, live, planner)
        if "__dataclass_fields__" not in dir(kind):
            raise planner.mismatch(f"was saved as a dataclass, and {saved.type} no longer is one")
        fields = _plan_fields(saved, [field.name for field in dataclasses.fields(kind)], live, kind, planner)
        reuse = type(live) is kind and not planner.anew and not kind.__dataclass_params__.frozen

        def restore() -> Any:
            target = live if reuse else object.__new__(kind)
            if not reuse and type(live) is kind and hasattr(live, "__dict__"):
                vars(target).update(vars(live))  # what __post_init__ derived
            for name, field in fields.items():
                object.__setattr__(target, name, field())
            return target

        return restore


class NamespaceAdapter(Adapter):
    kind = "namespace"
    in_place = False

    def accepts(self, value: Any) -> bool:
        return isinstance(value, types.SimpleNamespace | argparse.Namespace)

    def state(self, value: Any, context: Context) -> Any:
        return vars(value)

    def plan(self, saved: SavedObject, live: Any, planner: Planner) -> Thunk:
        fields = planner.plan(saved.state, vars(live) if self.accepts(live) else MISSING)
        kind = argparse.Namespace if saved.type.startswith("argparse") else types.SimpleNamespace

        def restore() -> Any:
            target = live if self.accepts(live) and not planner.anew else kind()
            vars(target).update(fields())
            return target

        return restore


class EnumAdapter(Adapter):
    kind = "enum"
    in_place = False

    def accepts(self, value: Any) -> bool:
        return isinstance(value, enum.Enum) and value.name in type(value).__members__

    def state(self, value: Any, context: Context) -> Any:
        return value.name

    def plan(self, saved: SavedObject, live: Any, planner: Planner) -> Thunk:
        members = getattr(_class_of(saved, live, planner), "__members__", {})
        if saved.state not in members:
            raise planner.mismatch(f"was saved as {saved.state}, which {saved.type} no longer has")
        return lambda: members[saved.state]


class PathAdapter(Adapter):
    kind = "path"
    in_place = False

    def accepts(self, value: Any) -> bool:
        return isinstance(value, pathlib.Path)

    def state(self, value: Any, context: Context) -> Any:
        return str(value)

    def plan(self, saved: SavedObject, live: Any, planner: Planner) -> Thunk:
        return lambda: pathlib.Path(saved.state)


class CodeAdapter(Adapter):
    """Functions, classes, dtypes and JAX's tree definitions. They are not state, and come from the live object."""

    kind = "code"

    def accepts(self, value: Any) -> bool:
        return (
            inspect.isroutine(value)
            or isinstance(value, type | functools.partial | np.ufunc | np.dtype)
            or type(value).__name__ == "PyTreeDef"
            or (callable(value) and (hasattr(value, "__wrapped__") or type(value).__module__.startswith("jax")))
        )

    def state(self, value: Any, context: Context) -> Any:
        return None

    def plan(self, saved: SavedObject, live: Any, planner: Planner) -> Thunk:
        return lambda: live


_FIRST = (NamedTupleAdapter(), EnumAdapter())
_LAST = (
    GeneratorAdapter(),
    StatefulAdapter(),
    DataclassAdapter(),
    NamespaceAdapter(),
    PathAdapter(),
    CodeAdapter(),
)
