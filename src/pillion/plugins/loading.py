"""Makes plugins from the `plugins` list of a TOML, YAML or JSON file."""

import importlib.metadata
import os
import re
import reprlib
from pathlib import Path
from typing import Any

import pillion
from pillion.errors import PillionError, UsageError, did_you_mean, listing
from pillion.plugins.base import REGISTRY, Plugin
from pillion.store import documents, files

ENTRY_POINTS = "pillion.plugins"


def load_plugins(path: str | os.PathLike[str]) -> list[Plugin]:
    """Each entry has a plugin's snake_case `name` and its options. Other top-level keys are left alone.

    A name is that of a built-in plugin, of one that the script has defined, or of an installed entry point in the
    group `pillion.plugins`. A file cannot name a module to import.
    """
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"load_plugins takes the path of a TOML, YAML or JSON file, not {reprlib.repr(path)}.")
    path = files.local(path)
    plugins = []
    for number, entry in enumerate(_entries(path), 1):
        try:
            plugins.append(_make(entry))
        except PillionError as error:
            raise UsageError(f"{path}, plugin {number}: {error}") from error.__cause__
    return plugins


def _entries(path: Path) -> list[Any]:
    document = documents.read(path)
    if not isinstance(document, dict) or "plugins" not in document:
        keys = [str(key) for key in document] if isinstance(document, dict) else []
        slip = any(did_you_mean(key.lower(), ["plugins"]) for key in keys)
        found = f" It has: {listing(keys)}." + " Did you mean 'plugins'?" * slip if keys else ""
        raise UsageError(f"{path} needs a top-level list named `plugins`.{found}")
    if not isinstance(entries := document["plugins"], list | None):
        form = {".toml": "Begin each entry with [[plugins]]."}.get(path.suffix.lower(), "Give each entry a `name`.")
        raise UsageError(f"In {path}, `plugins` has to be a list, not {reprlib.repr(entries)}. {form}")
    return entries or []


def _make(entry: Any) -> Plugin:
    options = {"name": entry} if isinstance(entry, str) else entry
    if not isinstance(options, dict) or not isinstance(options.get("name"), str):
        raise UsageError(f"an entry needs a `name`, such as name: checkpoint, and this one is {reprlib.repr(entry)}.")
    kind = _named(options["name"].strip())
    return kind(**{str(key): value for key, value in options.items() if key != "name"})


def _named(name: str) -> type[Plugin]:
    built_in = _built_in()
    if name in built_in:
        return getattr(pillion, built_in[name])
    if name in REGISTRY:
        return REGISTRY[name]
    installed = {each.name: each for each in importlib.metadata.entry_points(group=ENTRY_POINTS)}
    if name in installed:
        return _load(installed[name])
    known = sorted({*built_in, *REGISTRY, *installed})
    snake_case = re.sub(r"(?<=[a-z])(?=[A-Z])|[- ]", "_", name[:100]).lower()
    hint = did_you_mean(snake_case, known) or f" There are: {listing(known, 40)}."
    raise UsageError(f"there is no plugin named {name[:100]!r}.{hint}")


def _built_in() -> dict[str, str]:
    """The public class for each name. A built-in plugin's module is named as it is, so none has to be imported."""
    homes: dict[str, str] = vars(pillion)["_HOMES"]
    modules = {home.rpartition(".")[2]: name for name, home in homes.items() if home.startswith("pillion.plugins.")}
    del modules["schedule"]  # for plugins to use, and not one itself
    return {module: name for module, name in modules.items() if module.replace("_", "") == name.lower()}


def _load(entry: importlib.metadata.EntryPoint) -> type[Plugin]:
    try:
        kind = entry.load()
    except Exception as error:
        raise UsageError(f"the entry point {entry.name} = {entry.value} fails: {error!r}. Reinstall it.") from error
    if not (isinstance(kind, type) and issubclass(kind, Plugin)):
        raise UsageError(f"the entry point {entry.name} = {entry.value} is not a subclass of pillion.Plugin.")
    return kind
