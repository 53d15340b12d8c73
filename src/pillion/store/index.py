"""The journal's index: the same events as checksummed columns, in blocks. `docs/format.md` has the format.

It is derived, so it is never synced, and a reader that finds it missing, behind or damaged parses the journal instead.
"""

import bisect
import contextlib
import itertools
import operator
import os
import struct
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, NamedTuple

import pydantic_core
import xxhash

from pillion.events import Event, Metrics
from pillion.store import forms

BLOCK_BYTES = 1 << 19
"""The stretch of journal after which a block ends, and so the most that a reader of a live run has to parse."""

OFFSET, STEP, TIME, VALUES = range(4)
"""The columns of a group. Its metrics begin at `VALUES`."""

_MAGIC = b"pix1"
_PREFIX = struct.Struct("<4sIQ")  # magic, length and checksum of the head
_HEAD = (int, int, str, [(str, list, int, int, int)], int)
_COUNTING = bytes(range(0x43))  # the highest byte of a float from 0 to 2⁴⁹


class Group(NamedTuple):
    """The events of a block that share their type and the names of their metrics."""

    type: str
    names: list[str]
    rows: int
    top: int
    """The highest step."""
    at: int
    """Where its columns begin in the block's body."""


@dataclass(slots=True)
class Block:
    """Describes the journal's bytes from `start` to `end`."""

    start: int
    end: int
    checksum: str
    groups: list[Group]
    size: int
    body: bytes | int
    """The columns, or where they lie in the index file."""

    def column(self, file: BinaryIO | None, group: Group, number: int) -> "array[float] | None":
        """None if it is damaged."""
        size = 8 + 8 * group.rows
        at = group.at + number * size
        if isinstance(self.body, bytes):
            data = self.body[at : at + size]
        else:
            data = os.pread(file.fileno(), size, self.body + at) if file else b""
            if number < VALUES and data[15::8].translate(None, _COUNTING):  # no offset, step or time is like that
                return None
        return array("d", data[8:]) if len(data) == size and xxhash.xxh3_64_digest(data[8:]) == data[:8] else None

    def is_sound(self, file: BinaryIO) -> bool:
        return all(
            self.column(file, each, number) for each in self.groups for number in range(VALUES + len(each.names))
        )

    def matches(self, journal: BinaryIO) -> bool:
        """Whether the journal still has the bytes that were written."""
        return xxhash.xxh3_64_hexdigest(os.pread(journal.fileno(), self.end - self.start, self.start)) == self.checksum


class Batch(NamedTuple):
    """The fields of several `Metrics` in a row, as parsing their lines would give them."""

    steps: list[int]
    times: list[float]
    values: list[dict[str, float]]


@dataclass(slots=True)
class Builder:
    """Gathers journal lines into the next block."""

    start: int = 0
    end: int = 0
    _digest: xxhash.xxh3_64 = field(default_factory=xxhash.xxh3_64)
    _rows: "dict[tuple[str, ...], array[float]]" = field(default_factory=dict)

    def add(self, line: bytes, event: Event | None) -> bool:
        """Returns whether the block is full."""
        if event:
            values = event.values if isinstance(event, Metrics) else {}
            if (rows := self._rows.get(key := (event.type, *values))) is None:
                rows = self._rows[key] = array("d")
            rows.fromlist([self.end, event.step, event.time, *values.values()])
        self._digest.update(line)
        self.end += len(line)
        return self.end - self.start >= BLOCK_BYTES

    def add_batch(self, batch: Batch, lines: list[bytes]) -> Iterator[Block]:
        """Does what `add` would for each event, and finishes the blocks that fill up."""
        offsets, first = list(itertools.accumulate(map(len, lines), initial=self.end)), 0
        events = zip(offsets, *batch, strict=False)
        for names, alike in itertools.groupby(map(tuple, batch.values)):
            stop, pack = first + operator.countOf(alike, names), struct.Struct(f"{VALUES + len(names)}d").pack
            while first < stop:
                last = bisect.bisect_left(offsets, self.start + BLOCK_BYTES, first + 1, stop)
                fitting = itertools.islice(events, last - first)
                packed = [pack(offset, step, time, *values.values()) for offset, step, time, values in fitting]
                self._rows.setdefault((Metrics.type, *names), array("d")).frombytes(b"".join(packed))
                if self.add(b"".join(lines[first:last]), None):
                    yield self.finish()
                first = last

    def finish(self) -> Block:
        groups, body = [], bytearray()
        for (kind, *names), rows in self._rows.items():
            if rows:
                width = VALUES + len(names)
                groups.append(Group(kind, names, len(rows) // width, int(max(rows[STEP::width])), len(body)))
                for number in range(width):
                    data = rows[number::width].tobytes()
                    body += xxhash.xxh3_64_digest(data) + data
        block = Block(self.start, self.end, self._digest.hexdigest(), groups, len(body), bytes(body))
        self.start, self._rows = self.end, {}
        self._digest.reset()
        return block


def path_of(journal: Path) -> Path:
    return journal.with_suffix(".index")


def encode(block: Block) -> bytes:
    assert isinstance(block.body, bytes)
    head = pydantic_core.to_json([block.start, block.end, block.checksum, block.groups, block.size])
    return _PREFIX.pack(_MAGIC, len(head), xxhash.xxh3_64_intdigest(head)) + head + block.body


class Damaged(ValueError):
    """A block whose head is wrong, as against one that is still being written."""


def blocks(file: BinaryIO) -> Iterator[Block]:
    """Reads only the heads. Ends at a torn block, and raises `Damaged` at a wrong one."""
    descriptor, position, covered = file.fileno(), 0, 0
    size = os.fstat(descriptor).st_size
    while position + _PREFIX.size <= size:
        magic, length, checksum = _PREFIX.unpack(os.pread(descriptor, _PREFIX.size, position))
        body = position + _PREFIX.size + length
        if magic == _MAGIC and body > size:
            return
        head = os.pread(descriptor, length, position + _PREFIX.size) if magic == _MAGIC else b""
        block = _parse(head, body) if xxhash.xxh3_64_intdigest(head) == checksum else None
        if block is None or block.start != covered:
            raise Damaged(position)
        position, covered = body + block.size, block.end
        if position <= size:
            yield block


def _parse(head: bytes, body: int) -> Block | None:
    with contextlib.suppress(ValueError, TypeError):
        forms.require(members := pydantic_core.from_json(head), _HEAD)
        start, end, checksum, groups, size = members
        block = Block(start, end, checksum, [Group(*each) for each in groups], size, body)
        fits = all(
            each.rows > 0
            and each.at <= size - (VALUES + len(each.names)) * (8 + 8 * each.rows)
            and set(map(type, each.names)) <= {str}
            for each in block.groups
        )
        if fits and start < end:
            return block
    return None


def length_up_to(path: Path, offset: int) -> int:
    """The bytes of an index that describe nothing past an offset of the journal."""
    length = 0
    with path.open("rb") as file, contextlib.suppress(Damaged):
        for block in blocks(file):
            if block.end <= offset and isinstance(block.body, int):
                length = block.body + block.size
    return length
