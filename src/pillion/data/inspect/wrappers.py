"""A look into what is wrapped around a loader: whether it can begin again, and what it remembers."""

import collections
import gc
import inspect
import types
from collections.abc import Iterator
from typing import Any

from pillion.data.fingerprint import Fingerprint
from pillion.frameworks import carried, fields, registry
from pillion.frameworks.reach import package_of, reached_from

_CLOCKS = ("time", "start", "end", "tic", "t0", "elapsed")


def spare(wrapper: Any) -> Any:
    """What yields the same items after `wrapper` has been iterated: itself, or a twin of a new generator. Else None."""
    if type(wrapper) is not types.GeneratorType:
        layers = reached_from([wrapper], until=fields.is_loader).values()
        one_shot = (each for each in layers if package_of(each) in ("builtins", "itertools", "torch"))
        return None if any(issubclass(type(each), Iterator) for each in one_shot) else wrapper
    code = wrapper.gi_code
    functions = [each for each in gc.get_referents(wrapper) if getattr(each, "__code__", None) is code]
    has_stars = code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
    if has_stars or not functions or inspect.getgeneratorstate(wrapper) != inspect.GEN_CREATED:
        return None
    given = inspect.getgeneratorlocals(wrapper)
    arguments = {name: given[name] for name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]}
    twins = {name: spare(value) for name, value in arguments.items() if value is not None}
    if any(twin is None or type(twin) in (list, dict, set) for twin in twins.values()):  # a dry run may write to those
        return None
    if any(
        spare(value) is not value for name, value in given.items() if name in code.co_freevars and value is not None
    ):
        return None
    values = list((arguments | twins).items())
    return functions[0](*(value for _, value in values[: code.co_argcount]), **dict(values[code.co_argcount :]))


def variables(wrapper: Any, iterator: Any) -> str:
    """A fingerprint of the local variables of its generators, and of the attributes that it writes."""
    layers = reached_from([wrapper, iterator], until=fields.is_loader)
    layers = {path: each for path, each in layers.items() if not fields.is_loader(each) or each is wrapper}
    found = [(each.name, each.value) for each in carried.carried_by(layers).values()]
    for each in layers.values():
        frame = each.gi_frame if type(each) is types.GeneratorType else None
        if frame and str(frame.f_globals.get("__name__")).partition(".")[0] not in ("tqdm", "pillion"):
            found += frame.f_locals.items()
    marks = [
        _mark(value) for name, value in found if not (type(value) is float and any(word in name for word in _CLOCKS))
    ]
    return fields.digest(marks)


def _mark(value: Any) -> str | None:
    """Of values, and not of the objects that the wrapper only refers to, such as a model."""
    if type(value) in (set, collections.deque):
        value = sorted(value, key=str) if type(value) is set else list(value)
    is_data = fields.is_scalar(value) or registry.of_array(value) or package_of(value) in ("builtins", "collections")
    return str(Fingerprint(value, width=256)) if is_data and not callable(value) else None
