"""Reads objects without running their code: no property, no `__getattr__` and no method of a subclass."""

import collections
import contextlib
import functools
import itertools
import types
from collections.abc import Callable
from typing import Any

from pillion.frameworks.adapter import MISSING
from pillion.frameworks.selection import declared_slots

SCALARS = (bool, int, float, complex, str, bytes, type(None))
CONTAINERS = (list, tuple, collections.deque, dict, set, frozenset)
CODE = (type, types.ModuleType, types.FunctionType, types.MethodType, types.BuiltinFunctionType, types.CodeType)


class_of: Callable[[Any], Any] = type
"""As a key for a cache, which mypy does not take `type(value)` for."""


def is_a(value: Any, kinds: type | tuple[type, ...]) -> bool:
    """`isinstance` would ask a lazy proxy for its class, and so wake it."""
    return issubclass(type(value), kinds)


def package_of(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


def is_pillions(value: Any) -> bool:
    """Of one of its classes, or of a subclass, such as a user's plugin."""
    return any(package_of(each) == "pillion" for each in type(value).__mro__)


@functools.lru_cache(1024)
def members(kind: type) -> dict[str, Any]:
    """What a class defines or inherits."""
    return {name: each for base in reversed(kind.__mro__) for name, each in vars(base).items()}


def has(value: Any, *names: str) -> bool:
    """Whether its class has all of these."""
    return members(class_of(value)).keys() >= {*names}


def attributes(value: Any) -> dict[str, Any]:
    """From its `__dict__` and its `__slots__`."""
    found: dict[str, Any] = {}
    for name, descriptor in _storage(class_of(value)):
        try:
            stored = descriptor.__get__(value)
            found |= stored if name == "__dict__" else {name: stored}
        except (AttributeError, TypeError):  # a slot that is not assigned yet
            continue
    return found


def member(owner: Any, name: Any) -> Any:
    """`owner[name]` or `owner.name`, or else MISSING. A method comes unbound."""
    if is_a(owner, dict) and dict.__contains__(owner, name):
        return dict.__getitem__(owner, name)
    if isinstance(name, int):
        return owner[name] if type(owner) in (list, tuple) and 0 <= name < len(owner) else MISSING
    stored = vars(owner) if type(owner) is types.ModuleType else attributes(owner)
    return stored[name] if name in stored else members(class_of(owner)).get(name, MISSING)


def closure(function: types.FunctionType) -> dict[str, Any]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # a variable that is not assigned yet
            found[name] = cell.cell_contents
    return found


def length(container: Any) -> int:
    return int(_base(container).__len__(container))


def items(container: Any, most: int) -> list[tuple[Any, Any]]:
    """With their keys or places. Of more than `most`, the first and the last ones. None of a set's."""
    base, size = _base(container), length(container)
    if base in (set, frozenset):
        return []
    first: Any = dict.items(container) if base is dict else enumerate(base.__iter__(container))
    places = reversed(range(size))
    last = reversed(first) if base is dict else ((place, base.__getitem__(container, place)) for place in places)
    return list(first) if size <= most else [*itertools.islice(first, most // 2), *itertools.islice(last, most // 2)]


def _base(container: Any) -> Any:
    return next(kind for kind in CONTAINERS if is_a(container, kind))


@functools.lru_cache(1024)
def _storage(kind: type) -> list[tuple[str, Any]]:
    found = list(declared_slots(kind).items())
    stored = members(kind).get("__dict__")
    is_plain = isinstance(stored, types.GetSetDescriptorType | types.MemberDescriptorType)
    return [*found, ("__dict__", stored)] if is_plain else found
