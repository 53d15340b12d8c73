"""Finds the settings in a part, and tells the user when a restore overrides what the script set up."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from pillion.errors import listing
from pillion.frameworks import registry
from pillion.frameworks.adapter import MISSING, dotted
from pillion.frameworks.selection import Attributes
from pillion.state import config, overrides
from pillion.state.encode import Part, object_settings

_MOST_SETTINGS = 100


def settings(name: str, part: Part, value: Any) -> dict[str, Any]:
    """The hyperparameters in a part, as plain values by path."""
    found = object_settings(part.objects) | _unscheduled(part)
    for path, (adapter, each) in part.objects.items():
        found.update({dotted((*path, key)): number for key, number in adapter.inputs(each).items()})
    if registry.of_array(value) and not value.shape and "float" in str(value.dtype):
        found[name] = value
    for key, (holder, place) in numbers(name, {name: value}).items():
        found[key] = getattr(holder.owner, place) if isinstance(holder, Attributes) else holder[place]
    return config.to_plain(found)


def numbers(name: str, things: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """The plain numbers that count as a part's settings, each with what holds it and its key there."""
    holder = value = things[name]
    if isinstance(value, int | float):
        return {name: (things, name)}
    if isinstance(value, Attributes) and value.takes_all:
        value = {key: getattr(value.owner, key, None) for key in value.names}
    if type(value) is dict and len(value) <= _MOST_SETTINGS:
        return {f"{name}[{key!r}]": (holder, key) for key, each in value.items() if isinstance(each, int | float)}
    return {}


def _unscheduled(part: Part) -> dict[str, Any]:
    """Where optax has injected a schedule, the state only records its last value. The script's function decides."""
    found = part.array_settings()
    paths = [array.path for array in part.arrays.values() if found and "hyperparams_states" in array.path[:-1]]
    for path in paths:
        at = path.index("hyperparams_states")
        found.pop(dotted((*path[:at], "hyperparams", path[at + 1])), None)
    return found


def differences(before: Mapping[str, Any], after: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    return _once_each({key: (before.get(key), value) for key, value in after.items() if before.get(key) != value})


def overridden(
    first: Mapping[str, Any], built: Mapping[str, Any], restored: Mapping[str, Any], *, config_changed: bool
) -> list[str]:
    """The settings that the script now builds differently, and that the restore has overwritten."""
    lost = {
        key: (restored.get(key, MISSING), value)
        for key, value in built.items()
        # A bare number may be a clock reading or the like, unless the config has changed too.
        if first.get(key, value) != value != restored.get(key) and ("." in key or config_changed)
    }
    return [f"{key} is {config.show(now)}, not {config.show(value)}" for key, (now, value) in _once_each(lost).items()]


def _once_each(found: dict[str, tuple[Any, Any]]) -> dict[str, tuple[Any, Any]]:
    """A wrapper shows the settings of the optimizer inside it as its own."""
    outer = [(key.rpartition(".")[2], pair) for key, pair in found.items() if "._extras." not in key]
    return {
        key: pair
        for key, pair in found.items()
        if "._extras." not in key or (key.rpartition(".")[2], pair) not in outer
    }


def saved_ones_won(lost: Sequence[str], patterns: Sequence[str], parts: Sequence[str]) -> str:
    found = f"The script now sets other values than before, and the saved ones won: {listing(lost, 4)}. "
    if not (new := [name for name in dict.fromkeys(parts) if name not in patterns]):
        return f'{found}prefer_script cannot apply these. Set them inside a step, under `if run.once("some name"):`.'
    how = overrides.advice(overrides.PREFER_SCRIPT, new)
    return f"{found}To go on with the script's, pass prefer_script={json.dumps([*patterns, *new])}{how}"


def function_changed(changes: Mapping[str, tuple[Any, Any]], patterns: Sequence[str], part: str) -> str:
    lines = [f"{key}: {config.show(old)} -> {config.show(new)}" for key, (old, new) in changes.items()]
    return (
        f"The script has changed the function of {part} ({listing(lines, 4)}). The saved rate holds until the "
        f"scheduler next steps, and the new function from there. To have it hold at once, and be recorded, pass "
        f"prefer_script={json.dumps([*patterns, part])}{overrides.advice(overrides.PREFER_SCRIPT, [part])}"
    )


def undone(edited: Sequence[str]) -> str:
    return (
        f"The script changed {listing(edited, 4)} between run.track and its first loop, and the resume undid that. "
        "Do set-up, random draws included, before run.track. To give a run that has begun a new setting, build the "
        'part with it and name that in prefer_script. Make any other edit inside a step, under `if run.once("name"):`.'
    )
