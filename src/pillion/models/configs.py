"""Stores a model's config, and builds it again as the type that the constructor names."""

import argparse
import collections.abc
import contextlib
import dataclasses
import enum
import inspect
import pathlib
import sys
import types
import typing
from typing import Any

from pillion.errors import listing
from pillion.frameworks import signatures
from pillion.state.config import fields_of, to_plain
from pillion.state.decode import KEEP, decode
from pillion.state.encode import encode_epoch_start
from pillion.state.values import NoRun

_SEQUENCES: tuple[type, ...] = (list, tuple, set, frozenset, collections.abc.Sequence, collections.abc.Iterable)
_NAMESPACES = (argparse.Namespace, types.SimpleNamespace)


class Unfit(Exception):
    """A saved value cannot become the type that the config class declares."""


class Untyped(dict[Any, Any]):
    """For a constructor that names no type, and may read `config["width"]` or `config.width`."""

    def __init__(self, entries: dict[Any, Any]) -> None:
        super().__init__({key: Untyped(item) if type(item) is dict else item for key, item in entries.items()})

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"The saved config has no {name!r}. It has: {listing(self, 20)}.")
        return self[name]


def is_config(value: Any) -> bool:
    return fields_of(value) is not None


def is_hugging_faces(config: Any) -> bool:
    return hasattr(config, "from_dict") and hasattr(config, "to_dict")


def as_saved(config: Any) -> Any:
    """A Hugging Face config has more to it than its fields."""
    return config.to_dict() if is_hugging_faces(config) else config


def pack(config: Any) -> tuple[Any, Any]:
    """Plain JSON for people and, where that loses a tuple, an integer key or a NaN, a structure that does not."""
    plain = to_plain(config := as_saved(config))
    exact = _exact(config, plain)
    return plain, None if repr(exact) == repr(plain) else encode_epoch_start(exact, "config", NoRun())


def unpack(plain: Any, structure: Any) -> Any:
    return plain if structure is None or (exact := decode(structure)) is KEEP else exact


def _exact(value: Any, plain: Any) -> Any:
    if isinstance(plain, dict) and (fields := fields_of(value)) is not None and len(fields) == len(plain):
        pairs = zip(fields.items(), plain.items(), strict=True)
        return {key if type(key) in (int, float, bool) else name: _exact(old, new) for (key, old), (name, new) in pairs}
    if type(value) in (list, tuple):
        return type(value)(map(_exact, value, plain))
    return float(value) if isinstance(value, float) else plain


def annotations(owner: Any) -> dict[str, Any]:
    """Of a class or function. One that cannot be resolved, as of a class defined inside a function, stays text."""
    try:
        return typing.get_type_hints(owner)
    except (NameError, TypeError, AttributeError):
        written: dict[str, Any] = {}
        for each in reversed(owner.__mro__) if isinstance(owner, type) else [owner]:
            written |= signatures.annotations(each)
        names = vars(sys.modules.get(owner.__module__, typing))
        return {name: names.get(hint, hint) if isinstance(hint, str) else hint for name, hint in written.items()}


def field_names(kind: Any) -> set[str] | None:
    """None for what is not a record type."""
    if typing.get_origin(kind) in (typing.Union, types.UnionType):
        return next(filter(None, map(field_names, typing.get_args(kind))), None)
    if not isinstance(kind, type):
        return None
    if dataclasses.is_dataclass(kind):
        return {field.name for field in dataclasses.fields(kind)}
    names = getattr(kind, "model_fields", None) or getattr(kind, "_fields", None)
    return None if names is None else set(names)


def rebuild(kind: Any, value: Any, path: str = "config") -> Any:
    origin, arguments = typing.get_origin(kind) or kind, typing.get_args(kind)
    if origin is typing.Annotated:
        return rebuild(arguments[0], value, path)
    if origin in (typing.Union, types.UnionType):
        return _first_fit(arguments, value, path)
    if origin is typing.Literal:
        if same := [each for each in arguments if _plain(each) == value]:
            return same[0]
        raise Unfit(f"{path} is {value!r}, not one of {listing(map(repr, arguments))}")
    if not isinstance(origin, type) or origin in (Any, object) or value is None:
        return value
    if isinstance(value, dict):
        return _from_mapping(origin, arguments, value, path)
    if isinstance(value, list | tuple) and origin in _SEQUENCES:
        each = arguments if origin is tuple and len(arguments) == len(value) and ... not in arguments else None
        kinds = each or [arguments[0] if arguments else Any] * len(value)
        items = [rebuild(kinds[index], item, f"{path}.{index}") for index, item in enumerate(value)]
        return (type(value) if inspect.isabstract(origin) else origin)(items)
    return _from_scalar(origin, value, path)


def _first_fit(kinds: tuple[Any, ...], value: Any, path: str) -> Any:
    if type(value) in kinds and not isinstance(value, dict):
        return value
    problems = []
    for kind in kinds:
        try:
            return rebuild(kind, value, path)
        except Unfit as problem:
            problems.append(problem)
    raise problems[0]


def _from_mapping(kind: Any, arguments: tuple[Any, ...], value: dict[Any, Any], path: str) -> Any:
    try:
        if is_hugging_faces(kind):
            return kind.from_dict(value)
        if field_names(kind) is not None:
            return _record(kind, value, path)
        if kind in _NAMESPACES:
            return kind(**value)
        if typing.is_typeddict(kind):
            return {key: rebuild(annotations(kind).get(key), item, f"{path}.{key}") for key, item in value.items()}
        if issubclass(kind, collections.abc.Mapping):
            keys, items = arguments if len(arguments) == 2 else (Any, Any)
            built = {
                int(key) if keys is int else rebuild(keys, key, path): rebuild(items, item, f"{path}.{key}")
                for key, item in value.items()
            }
            return built if inspect.isabstract(kind) or kind is collections.defaultdict else kind(built)
    except (TypeError, ValueError) as error:
        raise Unfit(f"{kind.__name__} refuses {path}: {error}") from error
    raise Unfit(f"{path} is a mapping, from which pillion cannot build a {kind.__name__}")


def _record(kind: Any, value: dict[str, Any], path: str) -> Any:
    unknown = value.keys() - (field_names(kind) or set())
    if unknown and getattr(kind, "model_config", {}).get("extra") != "allow":
        raise Unfit(f"{kind.__name__} has no field for {listing(f'{path}.{name}' for name in sorted(unknown))}")
    is_pydantic = hasattr(kind, "model_validate")
    fields = kind.model_fields if is_pydantic else getattr(kind, "__dataclass_fields__", {})
    hints = {name: field.annotation for name, field in fields.items()} if is_pydantic else annotations(kind)
    given = {}
    for name, item in value.items():
        field = fields.get(name)
        if getattr(field, "init", True) is False:
            continue
        default = getattr(field, "default", None)
        if isinstance(item, str) and not isinstance(default, str) and _plain(default) == item:
            given[name] = default  # such as an activation function, of which only the name was saved
            continue
        try:
            given[name] = rebuild(hints.get(name), item, f"{path}.{name}")
        except Unfit:
            if not is_pydantic:
                raise
            given[name] = item  # pydantic knows more types
    if not is_pydantic:
        return kind(**given)
    aliases = {
        name: field.validation_alias for name, field in fields.items() if isinstance(field.validation_alias, str)
    }
    return kind.model_validate({aliases.get(name, name): item for name, item in given.items()})


def _from_scalar(kind: type, value: Any, path: str) -> Any:
    if issubclass(kind, enum.Enum):
        if members := [member for member in kind if _plain(member) == value]:
            return members[0]
    elif isinstance(value, kind) or (kind in (int, float, bool) and isinstance(value, int | float)):
        return value
    elif isinstance(value, str):
        if issubclass(kind, pathlib.PurePath) or (kind is float and value in ("inf", "-inf", "nan")):
            return kind(value)
        if (constant := _constant(kind, value)) is not None:
            return constant
    raise Unfit(f"{path} is {value!r}, from which pillion cannot build a {kind.__name__}")


def _constant(kind: type, name: str) -> Any:
    """A dtype or a device. The type comes from the script's annotation, and only its argument from the file."""
    library = kind.__module__.partition(".")[0]
    if library == "torch" and kind.__name__ == "dtype":
        found = vars(sys.modules[library]).get(name.removeprefix("torch."))
        return found if isinstance(found, kind) else None
    if (library, kind.__name__) in (("torch", "device"), ("numpy", "dtype")):
        with contextlib.suppress(RuntimeError, TypeError):
            return kind(name.rpartition(".")[2])
    return None


def _plain(value: Any) -> Any:
    return to_plain({"value": value})["value"]
