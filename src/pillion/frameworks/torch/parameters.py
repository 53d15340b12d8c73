"""Tells a module's parameters from its buffers."""

from collections.abc import Iterator, Mapping
from typing import Any

from pillion.frameworks.torch import modules

_DEEPEST = 4


def others(things: Mapping[Any, Any], prefix: str = "", depth: int = 0) -> Iterator[str]:
    """The paths of all buffers."""
    for name, thing in things.items():
        if (module := modules.unwrap(thing)) is not None:
            plain = modules.plain_names(module)
            yield from (f"{prefix}{name}.{plain(key)}" for key, _ in module.named_buffers(remove_duplicate=False))
        elif depth < _DEEPEST and isinstance(thing, dict | list | tuple):
            members = thing if isinstance(thing, dict) else dict(enumerate(thing))
            yield from others(members, f"{prefix}{name}.", depth + 1)
