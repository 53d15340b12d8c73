"""Reading journals. Attempts form a tree, and a run's history is the path from the newest back to the root."""

import functools
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import pydantic_core

from pillion.events import EVENT_TYPES, Event, Metrics, Saved, Start
from pillion.store import files
from pillion.store.folder import RunFolder

_BLOCK = 1 << 16
_HIGHEST, _LATEST = 1 << 53, 1e11  # what a float holds as a step, and a calendar as a time


@dataclass(frozen=True, slots=True)
class Segment:
    """The part of one attempt's journal that belongs to the history."""

    start: Start
    path: Path
    end: int | None
    """A byte offset; None for the newest attempt, which may still grow."""


def segments(folder: RunFolder) -> list[Segment]:
    """Oldest first. An attempt that was killed before its first event never began."""
    begun = (start for attempt in reversed(folder.attempts()) if (start := start_of(folder, attempt)))
    return leading_to(folder, next(begun, None), None)


def leading_to(folder: RunFolder, start: Start | None, end: int | None) -> list[Segment]:
    """The history as it stood at a byte offset of one attempt's journal."""
    found = []
    while start:
        found.append(Segment(start, folder.journal(start.attempt), end))
        parent = start.parent or {}
        attempt, end = parent.get("attempt"), parent.get("offset")
        if not (isinstance(attempt, int) and isinstance(end, int) and attempt < start.attempt):
            break
        start = start_of(folder, attempt)
    return found[::-1]


def last_saved(folder: RunFolder) -> str | None:
    """The newest resume point that the journal knows of, whether or not it is on disk."""
    for segment in segments(folder)[-1:]:
        saves = (event for event in read_backwards(segment.path) if isinstance(event, Saved))
        inherited = (segment.start.parent or {}).get("checkpoint")
        return next((event.checkpoint for event in saves if event.kind == "resume"), inherited)
    return None


def start_of(folder: RunFolder, attempt: int) -> Start | None:
    first = next(read(folder.journal(attempt)), None)
    return first if isinstance(first, Start) and first.attempt == attempt else None


def lines(path: Path, start: int = 0, end: int | None = None) -> Iterator[bytes]:
    """Whole lines between two byte offsets. A torn last line is left out."""
    with files.explained("read", path):
        if (file := open_if_there(path)) is None:
            return
        with file:
            position = file.seek(max(start, 0))
            for line in file:
                position += len(line)
                if not line.endswith(b"\n") or (end is not None and position > end):
                    return
                yield line


def read(path: Path, start: int = 0, end: int | None = None) -> Iterator[Event]:
    return filter(None, map(parse, lines(path, start, end)))


def read_backwards(path: Path, end: int | None = None) -> Iterator[Event]:
    with files.explained("read", path):
        if (file := open_if_there(path)) is None:
            return
        with file:
            size = file.seek(0, os.SEEK_END)
            position, rest = size if end is None else min(end, size), b""
            while position > 0:
                length = min(max(_BLOCK, len(rest)), position)
                position = file.seek(position - length)
                block = (file.read(length) + rest).splitlines(keepends=True)
                rest = block.pop(0) if position else b""
                yield from filter(None, (parse(line) for line in reversed(block) if line.endswith(b"\n")))


class Tail:
    """Reads a journal as it grows."""

    def __init__(self, path: Path, offset: int = 0, on_damage: Callable[[Path, int], None] | None = None) -> None:
        self.path = path
        self.offset = offset
        self._on_damage = on_damage

    def new_events(self, end: int | None = None) -> Iterator[Event]:
        for line in lines(self.path, self.offset, end):
            self.offset += len(line)
            if event := parse(line):
                yield event
            elif self._on_damage and not is_newer(line):
                self._on_damage(self.path, self.offset - len(line))


def parse(line: bytes) -> Event | None:
    """None for a line that is damaged, or whose type only a newer pillion knows."""
    try:
        record = pydantic_core.from_json(line)
        kind = EVENT_TYPES[record["type"]]
        if not (0 <= record["step"] < _HIGHEST and 0 <= record["time"] < _LATEST):
            return None
        if issubclass(kind, Metrics):  # nearly every line, so it skips the general validator
            values = {name: float(value) for name, value in record["values"].items()}
            return kind(step=int(record["step"]), time=float(record["time"]), values=values)
        event: Event = _validator(kind.type).validate_python(record)
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError):
        return None
    return event


def is_newer(line: bytes) -> bool:
    """Whether a line that `parse` refused is a sound event of a type that this pillion does not know."""
    try:
        kind = pydantic_core.from_json(line)["type"]
    except (ValueError, TypeError, KeyError):
        return False
    return isinstance(kind, str) and kind not in EVENT_TYPES


@functools.cache
def _validator(name: str) -> Any:
    from pydantic import TypeAdapter

    return TypeAdapter(EVENT_TYPES[name])


def open_if_there(path: Path) -> BinaryIO | None:
    try:
        return path.open("rb")
    except FileNotFoundError:
        return None
