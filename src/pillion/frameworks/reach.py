"""What an object can get at while it produces data: through attributes, containers, closures and its code's globals."""

import functools
import gc
import inspect
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from pillion.frameworks import registry

_DEPTH = 12
_WIDTH = 256
_OBJECTS = 4000
PRODUCING_METHODS = ("__getitem__", "__getitems__", "__iter__", "__next__", "__call__")
_MACHINERY = ("_iterator", "_get_iterator")  # a loader's running pass
_IGNORED = (str, bytes, int, float, type(None), type, types.ModuleType)
# Grain's threads reseed their generators for every element, so those hold no state and must not be written to.
_OPAQUE_PACKAGES = ("pillion", "grain", "logging", "tensorflow")

Children = Iterable[tuple[Any, Any]]


def reached_from(root: Any, until: Callable[[Any], bool] | None = None) -> dict[str, Any]:
    """Each object under its shortest path, nearest first. `root` itself has the empty path.

    It does not look into an object, other than `root`, of which `until` is true.
    The search is bounded, so that a dataset of a million records costs no more than a small one.
    """
    found, seen = {"": root}, {id(root)}
    level = [("", root)]
    for _ in range(_DEPTH):
        deeper = []
        for path, value in level:
            if until and path and until(value):
                continue
            if len(seen) < _OBJECTS and not registry.of_array(value) and package_of(value) not in _OPAQUE_PACKAGES:
                for name, child in _children(value):
                    if not _is_ignored(child) and id(child) not in seen and name not in _MACHINERY:
                        seen.add(id(child))
                        deeper.append((f"{path}.{name}", child))
        found.update(level := deeper)
    return found


def is_trainer(kind: type) -> bool:
    homes = ("lightning.", "pytorch_lightning.", "transformers.")
    return any(each.__name__ == "Trainer" and str(each.__module__).startswith(homes) for each in kind.__mro__)


def _is_ignored(value: Any) -> bool:
    """A method of a data module leads to its trainer, whose loops and progress bars are no part of the data."""
    return issubclass(type(value), _IGNORED) or is_trainer(type(value))


def package_of(value: Any) -> str:
    return str(type(value).__module__).partition(".")[0]


def reference_to(owner: Any) -> Callable[[], Any]:
    """Weak, so that last epoch's data can be freed. Only small things, such as generators, do not allow that."""
    try:
        return weakref.ref(owner)
    except TypeError:
        return lambda: owner


def _children(value: Any) -> Children:
    kind = type(value)  # not isinstance, which would wake a lazy proxy
    if kind is list or issubclass(kind, tuple):
        return enumerate(value[: _WIDTH if len(value) <= _WIDTH else 1])
    if issubclass(kind, dict):
        return (
            [(key, item) for key, item in list(value.items()) if isinstance(key, str | int)]
            if len(value) <= _WIDTH
            else []
        )
    if kind is functools.partial:
        return [("func", value.func), ("args", value.args), ("keywords", value.keywords)]
    if kind is types.MethodType:
        return [("self", value.__self__), ("func", value.__func__)]
    if kind is types.BuiltinMethodType:
        return [("self", value.__self__)]
    if kind is types.FunctionType:
        return _used_by(value)
    if kind is types.GeneratorType:
        frame = value.gi_frame
        return [*frame.f_locals.items(), *_globals_of(frame.f_code, frame.f_globals)] if frame else []
    if package_of(value) in ("builtins", "itertools") and issubclass(kind, Iterator):  # zip, map, islice and the like
        return enumerate(gc.get_referents(value))
    return _members(value)


def _members(value: Any) -> Children:
    attributes = getattr(value, "__dict__", None)
    found = list(attributes.items()) if isinstance(attributes, dict) else []
    for name, member in _class_members(type(value)):  # type: ignore[arg-type]
        if isinstance(member, types.FunctionType):
            found += _used_by(member)
        elif isinstance(member, types.MemberDescriptorType):
            found.append((name, getattr(value, name, None)))
        else:
            found.append((name, member))
    return found


@functools.lru_cache(1024)
def _class_members(kind: type) -> list[tuple[str, Any]]:
    """The methods that produce data, and the methods, slots and class attributes that they name."""
    found, pending = {}, list(PRODUCING_METHODS)
    while pending:
        if (name := pending.pop(0)) not in found:
            member = inspect.getattr_static(kind, name, None)
            found[name] = member = member.__func__ if isinstance(member, staticmethod | classmethod) else member
            if isinstance(member, types.FunctionType) and not str(member.__module__).startswith("torch."):
                pending += names_in(member.__code__)
    return [(name, member) for name, member in found.items() if member is not None]


def _used_by(function: types.FunctionType) -> list[tuple[str, Any]]:
    found = [*_globals_of(function.__code__, function.__globals__), ("defaults", function.__defaults__)]
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            found.append((name, cell.cell_contents))
        except ValueError:  # a variable that is not assigned yet
            continue
    return found


def _globals_of(code: types.CodeType, namespace: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """With those of the modules that it uses, as in `settings.rng`."""
    names = names_in(code)
    used = [(name, namespace[name]) for name in names if name in namespace]
    modules = [(name, vars(value)) for name, value in used if type(value) is types.ModuleType]
    dotted = [(f"{module}.{name}", scope[name]) for module, scope in modules for name in names if name in scope]
    return used + [(name, value) for name, value in dotted if not callable(value)]


@functools.lru_cache(4096)
def names_in(code: types.CodeType) -> tuple[str, ...]:
    nested = (name for inner in code.co_consts if isinstance(inner, types.CodeType) for name in names_in(inner))
    return (*code.co_names, *nested)
