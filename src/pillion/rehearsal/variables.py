"""Marks the script's own variables, so that the drill can name those that a resume did not bring back."""

import collections
import contextlib
import inspect
import itertools
import sysconfig
import types
from collections.abc import Iterable, Iterator
from typing import Any

import xxhash

from pillion.data.fingerprint import Fingerprint
from pillion.frameworks import generators, registry

_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_SCALARS = (bool, int, float, complex, str, bytes, type(None))
_CODE = (type, types.ModuleType, types.FunctionType, types.MethodType)
_DEPTH, _WIDTH, _MOST_ATTRIBUTES = 2, 8, 64


def of_script(leave_out: Iterable[Any]) -> dict[str, tuple[int, str | None]]:
    """By name: a mark that changes with the value, and the type of a scheduler, a generator or the like.

    The marks are samples, good for a hint and not for a verdict. None of the script's methods is called for them.
    """
    known = {id(each) for each in leave_out if type(each) not in _SCALARS}
    found = {}
    for name, value in _variables(known):
        with contextlib.suppress(Exception):  # such as an array that was donated, or is on the meta device
            mark = xxhash.xxh3_64_intdigest(ascii(_sample(value, known, _DEPTH)).encode())
            found[name] = mark, type(value).__name__ if _is_made_to_be_saved(value) else None
    return found


def _variables(known: set[int]) -> Iterator[tuple[str, Any]]:
    named: dict[str, Any] = {}
    for frame in reversed(list(_script_frames())):
        named |= {**frame.f_globals, **frame.f_locals}
    for name, value in named.items():
        if name.startswith("_") or _is_passed_over(value, known):
            continue
        if not _is_made_to_be_saved(value) and not registry.of_array(value) and (inner := _attributes(value)):
            yield from ((f"{name}.{key}", each) for key, each in inner.items() if not _is_passed_over(each, known))
        else:
            yield name, value


def _script_frames() -> Iterator[types.FrameType]:
    frame = inspect.currentframe()
    while frame:
        module, file = str(frame.f_globals.get("__name__")), frame.f_code.co_filename
        if module == "__main__" or not (module.startswith("pillion.") or file.startswith((*_LIBRARIES, "<"))):
            yield frame
        frame = frame.f_back


def _sample(value: Any, known: set[int], depth: int) -> Any:
    kind = type(value)
    if kind in _SCALARS:
        return value[:200] if kind in (str, bytes) else value
    if _is_passed_over(value, known):
        return None
    if registry.of_array(value):
        return str(Fingerprint(value))
    if slot := generators.slot_of(value):
        return slot.get()
    if not depth:
        return None
    if kind in (set, frozenset):
        return len(value)
    if kind in (list, tuple, collections.deque, dict, collections.defaultdict, collections.Counter):
        newest = itertools.islice(reversed(value.values() if isinstance(value, dict) else value), _WIDTH)
        return len(value), [_sample(each, known, depth - 1) for each in newest]
    return [_sample(each, known, depth - 1) for _, each in sorted(_attributes(value).items())]


def _attributes(value: Any) -> dict[str, Any]:
    try:
        attributes = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return {name: each for name, each in itertools.islice(attributes.items(), _MOST_ATTRIBUTES) if name[:1] != "_"}


def _is_passed_over(value: Any, known: set[int]) -> bool:
    kind = type(value)
    return id(value) in known or issubclass(kind, _CODE) or str(kind.__module__).startswith(("pillion.", "tqdm."))


def _is_made_to_be_saved(value: Any) -> bool:
    """Data is not counted, since `run.batches` looks after its state."""
    saves, iterates = (inspect.getattr_static(type(value), name, None) for name in ("state_dict", "__iter__"))
    return bool(saves and not iterates) or generators.slot_of(value) is not None
