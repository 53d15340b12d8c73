"""Reading journals. Attempts form a tree, and a run's history is the path from the newest back to the root."""

import io
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import pydantic_core

from pillion.errors import warn
from pillion.events import EVENT_TYPES, End, Event, Metrics, Saved, Start
from pillion.store import files, forms, limits, seal
from pillion.store.folder import RunFolder

_BLOCK, _LARGEST_BLOCK = 1 << 16, 1 << 24
_HIGHEST, _LATEST = 1 << 53, 1e11  # what a float holds as a step, and a calendar as a time
_NAME = forms.Either(None, str)
_PARENT = forms.Either(None, {"checkpoint": _NAME, "attempt": int, "event": int, "offset": int, str: object})
_EPILOGUE = forms.Either(
    None, {"checkpoint": _NAME, "once": [str], "logged": [str], "event": int, "offset": int, str: object}
)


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
    first = parse(next(lines(folder.journal(attempt)), b""))
    return first if isinstance(first, Start) and first.attempt == attempt else None


def lines(path: Path, start: int = 0, end: int | None = None) -> Iterator[bytes]:
    """Whole lines between two byte offsets. A torn last line is left out."""
    with files.explained("read", path), _open(path) as file:
        position = file.seek(min(max(start, 0), file.seek(0, os.SEEK_END)))
        while line := file.readline(limits.RECORD_BYTES + 1):
            position += len(line)
            if end is not None and position > end:
                return
            if not line.endswith(b"\n"):
                _require_line_fits(line)
                return
            yield line


def reaches(path: Path, end: int) -> bool:
    """Whether a line ends at this byte offset."""
    return end <= 0 or next(lines(path, end - 1, end), None) is not None


def read(path: Path, start: int = 0, end: int | None = None) -> Iterator[Event]:
    return Tail(path, start).new_events(end)


def read_backwards(path: Path, end: int | None = None) -> Iterator[Event]:
    with files.explained("read", path), _open(path) as file:
        size = file.seek(0, os.SEEK_END)
        position, rest = size if end is None else min(end, size), b""
        while position > 0:
            _require_line_fits(rest)
            length = min(max(_BLOCK, len(rest)), _LARGEST_BLOCK, position)
            position = file.seek(position - length)
            block = io.BytesIO(data := file.read(length) + rest).readlines()
            rest, offset = block.pop(0) if position else b"", position + len(data)
            for line in reversed(block):
                offset -= len(line)
                if line.endswith(b"\n") and (event := parse_or_warn(line, path, offset)):
                    yield event


def last_event(path: Path, end: int | None = None) -> Event | None:
    return next(read_backwards(path, end), None)


def _require_line_fits(line: bytes) -> None:
    if len(line) > limits.RECORD_BYTES:
        raise limits.Exceeded(f"it has a line that is longer than the limit of {limits.RECORD_BYTES // 1_000_000} MB")


class Tail:
    """Reads a journal as it grows."""

    def __init__(self, path: Path, offset: int = 0) -> None:
        self.path = path
        self.offset = offset

    def new_events(self, end: int | None = None) -> Iterator[Event]:
        for line in lines(self.path, self.offset, end):
            self.offset += len(line)
            if event := parse_or_warn(line, self.path, self.offset - len(line)):
                yield event


def parse_or_warn(line: bytes, path: Path, offset: int) -> Event | None:
    if (event := parse(line)) is None and not is_newer(line):
        warn(f"{path} has a damaged line at byte {offset}, which is left out. Restore the file from a copy.")
    return event


def parse(line: bytes) -> Event | None:
    """None for a line that is damaged, or whose type only a newer pillion knows."""
    if seal.holds(line) is False:
        return None
    try:
        record = pydantic_core.from_json(line)
        kind: Any = EVENT_TYPES[record["type"]]
        if not (0 <= record["step"] < _HIGHEST and 0 <= record["time"] < _LATEST):
            return None
        if issubclass(kind, Metrics):  # nearly every line, so it skips the general validator
            values = {name: float(value) for name, value in record["values"].items()}
            return kind(step=int(record["step"]), time=float(record["time"]), values=values)
        event: Event = forms.validator(kind).validate_python(record)
        if isinstance(event, Start):
            forms.require(event.parent, _PARENT)
        elif isinstance(event, End):
            forms.require(event.epilogue, _EPILOGUE)
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError):
        return None
    return event


def is_newer(line: bytes) -> bool:
    """Whether a line that `parse` refused is a sound event of a type that this pillion does not know."""
    try:
        kind = pydantic_core.from_json(line)["type"]
    except (ValueError, TypeError, KeyError):
        return False
    return isinstance(kind, str) and kind not in EVENT_TYPES and seal.holds(line) is not False


def _open(path: Path) -> BinaryIO:
    """A journal that is not there reads as an empty one."""
    try:
        return path.open("rb")
    except FileNotFoundError:
        return io.BytesIO()
