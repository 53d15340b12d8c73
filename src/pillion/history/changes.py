"""Which value of a config key or a setting held from which step."""

import itertools
from typing import Any, Literal, NamedTuple

from pillion.events import Changed
from pillion.history import table
from pillion.history.outline import Outline


class Change(NamedTuple):
    step: int
    """The first one that had the new value."""
    of: Literal["config", "settings"]
    """The run's config, or the settings of a tracked part, which `prefer_script` has changed."""
    key: str
    before: Any
    after: Any
    """None stands for a key that is not set, too."""


def changes(outline: Outline) -> list[Change]:
    """In the order of their steps. Of several starts at one step, only the last has had an effect."""
    starts = {segment.start.step: table.flattened(segment.start.config) for segment in outline.segments}
    found = [
        Change(step + 1, "config", key, old.get(key), new.get(key))
        for (_, old), (step, new) in itertools.pairwise(starts.items())
        for key in table.differing([old, new])
    ]
    for event in outline.events(Changed):
        found += [Change(event.step + 1, "settings", key, *pair) for key, pair in event.settings.items()]
    return sorted(found, key=lambda each: each.step)


def timelines(outline: Outline) -> dict[tuple[str, str], list[tuple[int, Any]]]:
    """For each `of` and `key` that has changed: its values, each with its first step. The first one's is 0."""
    found: dict[tuple[str, str], list[tuple[int, Any]]] = {}
    for each in changes(outline):
        found.setdefault((each.of, each.key), [(0, each.before)]).append((each.step, each.after))
    return found
