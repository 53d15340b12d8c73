"""Tells the user when a restore overrides what the script set up."""

from collections.abc import Mapping, Sequence
from typing import Any

from pillion.errors import listing
from pillion.frameworks import registry
from pillion.frameworks.base import MISSING
from pillion.frameworks.selection import Attributes
from pillion.state import config
from pillion.state.encode import Part, object_settings

_MOST_SETTINGS = 100
_HOW = 'change it inside a step, under `if run.once("some name"):`'


def settings(name: str, part: Part, value: Any) -> dict[str, Any]:
    """The hyperparameters in a part, as plain values by path."""
    found = object_settings(part.objects) | part.array_settings()
    if isinstance(value, int | float) or (registry.of_array(value) and not value.shape and "float" in str(value.dtype)):
        found[name] = value
    if isinstance(value, Attributes) and value.takes_all:
        value = {key: getattr(value.owner, key, None) for key in value.names}
    if type(value) is dict and len(value) <= _MOST_SETTINGS:
        found.update((f"{name}[{key!r}]", each) for key, each in value.items() if isinstance(each, int | float))
    return config.to_plain(found)


def overridden(
    first: Mapping[str, Any], built: Mapping[str, Any], restored: Mapping[str, Any], *, config_changed: bool
) -> str | None:
    """A warning about the settings that the script now builds differently, and that the restore has overwritten."""
    lost = [
        f"{key} is {config.show(restored.get(key, MISSING))}, not {config.show(value)}"
        for key, value in built.items()
        # A bare number may be a clock reading or the like, unless the config has changed too.
        if first.get(key, value) != value != restored.get(key) and ("." in key or config_changed)
    ]
    if not lost:
        return None
    return (
        f"The script now sets other values than at the run's first start, and the saved ones won: {listing(lost, 4)}. "
        f"To apply a new value, {_HOW}."
    )


def undone(edited: Sequence[str]) -> str:
    return (
        f"The script changed {listing(edited, 4)} between run.track and its first loop, and the resume undid that. "
        f"Do set-up, random draws included, before run.track. To edit a run that has begun, {_HOW}."
    )
