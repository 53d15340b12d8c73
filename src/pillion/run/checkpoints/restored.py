"""A resume fills each array once. What set-up code or a head then changes is found by digest, and read again."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping
from typing import Any, NamedTuple

from pillion.frameworks.adapter import ArraySpec, dotted
from pillion.run.checkpoints import edits
from pillion.run.checkpoints.run_state import ResumePoint
from pillion.state import config, digests
from pillion.state.decode import identity_of
from pillion.state.encode import Part
from pillion.state.tracked import Tracked
from pillion.store import files
from pillion.store.manifest import PartRecord

Marks = dict[str, tuple[ArraySpec, int]]
"""The spec and the digest of each array in a part, by its key."""


class _AsRestored(NamedTuple):
    """One part, just after it was restored."""

    point: ResumePoint
    marks: Marks
    plain: int
    """A digest of its plain values."""
    settings: dict[str, Any]
    kinds: set[str]
    """The adapter kinds of the objects in it."""


class Restored:
    """Restores tracked parts, and remembers what they were like just afterwards."""

    def __init__(self, tracked: Tracked, rank: int) -> None:
        self._tracked, self._rank = tracked, rank
        self._parts: dict[str, _AsRestored] = {}
        self._must_stay: set[str] = set()
        """The parts that the script has no reason to change before its first loop."""
        self._has_looped = False

    @files.without_collection()
    def at_track(self, point: ResumePoint, names: Collection[str]) -> dict[str, dict[str, Any]]:
        """Returns the hyperparameters that each part now has."""
        parts = self._tracked.restore(point.checkpoint, self._rank, names, point.own, in_set_up=True)
        unsettled = {kind for part in parts.values() for each, _ in part.objects.values() for kind in each.unsettles}
        self._must_stay = {name for name in self._must_stay if not self._parts[name].kinds & unsettled}
        self._must_stay.update(() if self._has_looped else names)
        self._note(point, parts, {})
        return {name: self._parts[name].settings for name in names}

    def let_change(self, names: Collection[str]) -> None:
        """What happens to these parts before the first loop is undone without a word."""
        self._must_stay.difference_update(names)

    @files.without_collection()
    def again(self, point: ResumePoint) -> list[str]:
        """Restores what differs from the checkpoint. Returns what the script had edited before its first loop."""
        checkpoint, tracked = point.checkpoint, self._tracked
        saved = {name: checkpoint.part(name, self._rank) for name in tracked.things if name in checkpoint.parts}
        from_here = [name for name in saved if name in self._parts and self._parts[name].point is point]
        live = tracked.encode({*from_here, *self._must_stay})
        marks = {name: _marks(part, {}) for name, part in live.items()}
        edited = [
            each for name in live if name in self._must_stay for each in self._edits(name, live[name], marks[name])
        ]
        self._must_stay, self._has_looped = set(), True

        places = {name: {key: identity_of(each) for key, each in saved[name]["arrays"].items()} for name in saved}
        arrays = [
            (name, key, array, places[name][key])
            for name in from_here
            for key, array in live[name].arrays.items()
            if key in places[name]
        ]
        unchanged = {name: _unchanged(marks[name], self._parts[name].marks) for name in from_here}
        ties = {(array.framework.identity(array.value), place) for _, _, array, place in arrays}
        if len(dict(ties)) < len(ties):  # one live array now stands for two saved ones, which a whole restore parts
            unchanged = {}
        intact: dict[Hashable, dict[Hashable, Any]] = defaultdict(dict)
        for name, key, array, place in arrays:
            if key in unchanged.get(name, ()):
                intact[place][array.framework.identity(array.value)] = array.value

        whole = [name for name in unchanged if _is_as_saved(live[name], unchanged[name], saved[name])]
        # Parts that share an array are restored together, which keeps the tie.
        wanted = {place for name in saved.keys() - whole for place in places[name].values()}
        stale = [name for name in saved if name not in whole or not wanted.isdisjoint(places[name].values())]
        self._note(point, tracked.restore(checkpoint, self._rank, stale, point.own, intact=intact), unchanged)
        return edited

    def _note(self, point: ResumePoint, parts: Mapping[str, Part], known: Mapping[str, Marks]) -> None:
        for name, part in parts.items():
            self._parts[name] = _AsRestored(
                point,
                _marks(part, known.get(name, {})),
                digests.of_plain_values(part),
                edits.settings(name, part, self._tracked.things[name]),
                {adapter.kind for adapter, _ in part.objects.values()},
            )

    def _edits(self, name: str, part: Part, marks: Marks) -> list[str]:
        before = self._parts[name]
        changed = [
            dotted(array.path)
            for key, array in part.arrays.items()
            if "_extras" not in array.path and _is_edited(before.marks.get(key), marks[key])
        ]
        changed = changed or ([] if digests.of_plain_values(part) == before.plain else [name])
        settings = edits.settings(name, part, self._tracked.things[name]) if changed else before.settings
        return [key for key, _, _ in config.changes(before.settings, settings)] or changed


def _marks(part: Part, known: Marks) -> Marks:
    new = {key: array for key, array in part.arrays.items() if key not in known}
    found = zip(new.items(), digests.of_arrays(new.values()), strict=True)
    return known | {key: (array.spec, digest) for (key, array), digest in found}


def _unchanged(now: Marks, before: Marks) -> Marks:
    return {key: mark for key, mark in now.items() if mark == before.get(key)}


def _is_edited(before: tuple[ArraySpec, int] | None, now: tuple[ArraySpec, int]) -> bool:
    """A move to another device is no edit, though the digests of two devices cannot be compared."""
    return before is None or (before[1] != now[1] and before[0].traits == now[0].traits)


def _is_as_saved(part: Part, unchanged: Marks, saved: PartRecord) -> bool:
    has_arrays = unchanged.keys() == saved["arrays"].keys()
    return has_arrays and digests.of_structure(part.structure) == digests.of_structure(saved["structure"])
