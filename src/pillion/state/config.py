"""Turns any kind of config into plain JSON, and checks that a run goes on with the one it had."""

import argparse
import dataclasses
import enum
import functools
import inspect
import json
import math
import os
import re
import sys
import types
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import xxhash

from pillion import globs
from pillion.console import printable
from pillion.errors import ConfigMismatch, UsageError
from pillion.frameworks import registry
from pillion.frameworks.adapter import MISSING
from pillion.state import masking, overrides
from pillion.store import limits

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_SHOWN = 20
_LONGEST_INTEGER = 10_000  # bits; parsers of JSON refuse one of over 4,300 digits

Change = tuple[str, Any, Any]


def to_plain(config: Any) -> dict[str, Any]:
    if config is None:
        return {}
    if fields_of(config) is None:
        raise UsageError(
            "config must be a mapping, a dataclass, a pydantic model, an argparse namespace or an OmegaConf, "
            f"not a {type(config).__name__}."
        )
    return _Walk().value(config, ())


def fields_of(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, type):
        return None
    if (omegaconf := sys.modules.get("omegaconf")) and isinstance(value, omegaconf.DictConfig):
        try:
            return dict(omegaconf.OmegaConf.to_container(value, resolve=True))
        except omegaconf.errors.OmegaConfBaseException as error:
            raise UsageError(f"config cannot be resolved: {error}") from error
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if hasattr(type(value), "model_fields") and hasattr(value, "model_dump"):
        return dict(value)
    if isinstance(value, argparse.Namespace | types.SimpleNamespace):
        return vars(value)
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return dict(value._asdict())
    return dict(value.to_dict()) if callable(getattr(value, "to_dict", None)) else None


class _Walk:
    def __init__(self) -> None:
        self._values = self._bytes = 0

    def value(self, value: Any, path: tuple[str, ...]) -> Any:
        self._count(path, values=1)
        if isinstance(value, enum.Enum):
            return self.value(value.value, path) if isinstance(value.value, str) else value.name
        if value is None or isinstance(value, int):
            return hex(value) if value and value.bit_length() > _LONGEST_INTEGER else value
        if isinstance(value, float):
            return float(value) if math.isfinite(value) else repr(float(value))
        if isinstance(value, str | os.PathLike):
            self._count(path, text=(text := str(os.fspath(value))))
            return masking.MASK if text and masking.names_a_secret(path[-1]) else _text(masking.mask_text(text))
        if (framework := registry.of_array(value)) is not None:
            if (size := math.prod(filter(None, value.shape))) > limits.CONFIG_VALUES:  # before a dataset is copied
                self._count(path, values=size)
            return self.value(framework.to_numpy(value).tolist(), path)
        if (fields := fields_of(value)) is not None:
            names = {key: _text(key if isinstance(key, str) else repr(key)) for key in fields}
            self._count(path, text="".join(names.values()))
            return {names[key]: self.value(item, (*path, names[key])) for key, item in fields.items()}
        if isinstance(value, set | frozenset):
            return sorted((self.value(item, path) for item in value), key=repr)
        if isinstance(value, Sequence) and not isinstance(value, bytes):
            return [self.value(item, (*path, path[-1])) for item in value]
        return self._other(value, path)

    def _count(self, path: tuple[str, ...], values: int = 0, text: str = "") -> None:
        self._values += values
        self._bytes += len(json.dumps(text[: limits.CONFIG_BYTES])) if text else 0
        if len(path) > limits.DEPTH or self._values > limits.CONFIG_VALUES or self._bytes > limits.CONFIG_BYTES:
            where = ".".join(("config", *path[:3]))[:200]
            raise UsageError(
                f"{where} contains itself, or is past the limit of {limits.DEPTH} levels, "
                f"{limits.CONFIG_VALUES:,} values and {limits.CONFIG_BYTES // 1_000_000} MB of text. Keep data out of "
                "the config."
            )

    def _other(self, value: Any, path: tuple[str, ...]) -> Any:
        if isinstance(value, functools.partial):
            return self.value({"call": value.func, "args": value.args, **value.keywords}, path)
        if inspect.isroutine(value) or isinstance(value, type):
            return f"{getattr(value, '__module__', '')}.{value.__qualname__}"
        if str(value) == object.__repr__(value):
            public = {name: item for name, item in getattr(value, "__dict__", {}).items() if not name.startswith("_")}
            scalars = {name: item for name, item in public.items() if isinstance(item, str | int | float | None)}
            return self.value({"type": type(value), **scalars}, path)
        return self.value(_ADDRESS.sub("", str(value)), path)


def _text(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def changes(old: Any, new: Any, path: str = "") -> list[Change]:
    if isinstance(old, dict) and isinstance(new, dict):
        pairs = ((f"{path}.{key}" if path else key, old.get(key, MISSING), new.get(key, MISSING)) for key in old | new)
        return [change for name, before, after in pairs for change in changes(before, after, name)]
    same = old == new and isinstance(old, bool) == isinstance(new, bool)
    return [] if same else [(path, old, new)]


def is_allowed(key: str, patterns: Sequence[str]) -> bool:
    """A pattern also covers all that lies below the key it names."""
    prefixes = [key[:end] for end in range(len(key) + 1) if key[end : end + 1] in (".", "")]
    return any(globs.matches(prefix, patterns) for prefix in prefixes)


def check(folder: Path, old: dict[str, Any], new: dict[str, Any], patterns: Sequence[str]) -> list[Change]:
    """Returns the changes, all of which are allowed."""
    found = changes(old, new)
    if refused := [change for change in found if not is_allowed(change[0], patterns)]:
        width = min(max(len(key) for key, _, _ in refused), 40)
        rows = [
            f"  {printable(key):<{width}}   {show(before)} -> {show(after)}" for key, before, after in refused[:_SHOWN]
        ]
        rows += [f"  and {len(refused) - _SHOWN} more"] if len(refused) > _SHOWN else []
        to_paste = json.dumps([*patterns, *(key for key, _, _ in refused)])
        raise ConfigMismatch(
            f"{folder} was started with a different config.\n" + "\n".join(rows) + "\n"
            f'To start afresh, use another folder or resume="fresh". To go on anyway, pass allow_change={to_paste}'
            + overrides.advice(overrides.ALLOW_CHANGE, (key for key, _, _ in refused))
        )
    return found


def show(value: Any) -> str:
    text = "(not set)" if value is MISSING else repr(value)
    return printable(text if len(text) <= 80 else f"{text[:77]}...")


def digest(config: dict[str, Any], patterns: Sequence[str] = ()) -> str:
    """Equal for configs between which `check` would let a run go on."""

    def essential(value: Any, path: str) -> Any:
        if isinstance(value, dict):
            named = {key: f"{path}.{key}" if path else key for key in value}
            return {key: essential(value[key], name) for key, name in named.items() if not is_allowed(name, patterns)}
        if isinstance(value, list):
            return [essential(item, path) for item in value]
        return int(value) if isinstance(value, float) and value.is_integer() else value

    return xxhash.xxh3_64_hexdigest(json.dumps(essential(config, ""), sort_keys=True).encode())
