"""A run as its journals have it at one moment. Needs no NumPy and reads no checkpoint, so that `ls` stays quick."""

import functools
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pillion.errors import warn
from pillion.events import End, Epoch, Event, Metrics, Position, Saved, Start, Stats, Status
from pillion.history.columns import Columns, E, Rows, indexed_length, joined
from pillion.store import lineage, lock
from pillion.store.folder import RunFolder

_WAY_OUT = "Restore the file from a copy."


class Outline:
    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.record = folder.record()
        self._held = lock.is_held(folder.path)  # before the journal, or a run that ends in between would look killed
        self.segments = lineage.segments(folder)
        self._held = self._held or lock.is_held(folder.path)  # and after it, for one that starts in between
        self._columns: dict[int, Columns] = {}
        self._warned: set[str] = set()

    @functools.cached_property
    def last_event(self) -> Event | None:
        return lineage.last_event(self.segments[-1].path) if self.segments else None

    @property
    def status(self) -> Status:
        self._warn_of(self._gaps_at_the_end())
        if isinstance(self.last_event, End):
            return self.last_event.status
        return "running" if self._held else "killed"

    @functools.cached_property
    def step(self) -> int:
        self._warn_of(self._gaps_at_the_end())
        return last_step(self.segments[-1].path) if self.segments else 0

    @property
    def config(self) -> dict[str, Any]:
        self._warn_of(self._gaps_at_the_end())
        return self.segments[-1].start.config if self.segments else self.record["config"]

    def gaps(self) -> Iterator[str]:
        """A sentence for each part of the history that is lost."""
        folder = self.folder
        if self.segments and (parent := self.segments[0].start.parent):
            yield (
                f"The history of {folder.path} lacks all before step {self.segments[0].start.step}: "
                f"{folder.journal(parent['attempt'])} is missing, or its first line is damaged. {_WAY_OUT}"
            )
        for segment in self.segments[:-1]:
            yield from _cut(segment.path, segment.end or 0)
        yield from self._gaps_at_the_end()

    def _gaps_at_the_end(self) -> Iterator[str]:
        """Those that change the status, the step or the config."""
        folder = self.folder
        if self.segments and not isinstance(self.last_event, End):
            yield from _cut(self.segments[-1].path, indexed_length(self.segments[-1].path))
        newest = self.segments[-1].start.attempt if self.segments else 0
        for attempt in (each for each in folder.attempts() if each > newest):
            if not next(lineage.lines(journal := folder.journal(attempt)), None):  # killed at once, or cut since
                yield from _cut(journal, indexed_length(journal))
            elif not lineage.start_of(folder, attempt):
                yield f"The first line of {journal} is damaged, so that attempt is left out. {_WAY_OUT}"

    def columns(self, attempt: int) -> Columns:
        if attempt not in self._columns:
            self._columns[attempt] = Columns(self.folder.journal(attempt))
        return self._columns[attempt]

    def names(self) -> dict[str, str]:
        """Each metric, in the order of its first appearance, with the type of the event that last held it."""
        return {name: group.type for each, end in self._history for group in each.groups(end) for name in group.names}

    def counts(self) -> Counter[str]:
        """The number of values of each metric."""
        counts = Counter[str]()
        for group in (group for each, end in self._history for group in each.groups(end)):
            counts.update(dict.fromkeys(group.names, group.rows))
        return counts

    def stretches(self, name: str) -> Iterator[Rows]:
        return (rows for each, end in self._history for rows in each.stretches(name, end))

    def series(self, name: str) -> Rows:
        """Steps and values."""
        return joined(self.stretches(name))

    def last_values(self) -> dict[str, tuple[int, float]]:
        return {name: last for each, end in self._history for name, last in each.last_values(end).items()}

    def steps_of(self, kind: type[Event]) -> list[int]:
        return [int(step) for each, end in self._history for step in each.places(kind, end)[1]]

    def events(self, kind: type[E], last: int | None = None) -> list[E]:
        """The history's events of one type, or only the `last` few."""
        found: list[E] = []
        for each, end in reversed(self._history):
            if last is None or len(found) < last:
                offsets = each.places(kind, end)[0]
                found[:0] = each.events(kind, offsets if last is None else offsets[len(found) - last :])
        return found

    @functools.cached_property
    def _history(self) -> list[tuple[Columns, int | None]]:
        self._warn_of(self.gaps())
        return [(self.columns(segment.start.attempt), segment.end) for segment in self.segments]

    def _warn_of(self, gaps: Iterator[str]) -> None:
        for gap in gaps:
            if gap not in self._warned:
                self._warned.add(gap)
                warn(gap)


def _cut(journal: Path, length: int) -> Iterator[str]:
    if not lineage.reaches(journal, length):
        yield f"{journal} is cut short: it had whole lines up to byte {length}. {_WAY_OUT}"


def last_step(journal: Path) -> int:
    """The steps that an attempt completed."""
    step = 0
    for event in lineage.read_backwards(journal):
        if isinstance(event, Saved) and event.kind == "resume":  # written late, by another thread
            step = max(step, event.step)
        elif isinstance(event, Start | Position | Metrics | Epoch | End) and not isinstance(event, Stats):
            return max(step, event.step)
    return step
