"""Answers questions about one attempt from its journal's index, and from the journal where the index falls short."""

import contextlib
import functools
import os
from array import array
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, TypeVar

from pillion.errors import warn
from pillion.events import Event
from pillion.store import files, index, lineage, seal
from pillion.store.index import OFFSET, STEP, TIME, VALUES, Block, Group

E = TypeVar("E", bound=Event)
Rows = list["array[float]"]
Choice = Callable[[Block], Iterable[tuple[Group, list[int]]]]
"""Picks groups of a block, each with the numbers of the columns to read."""
Layout = dict[str, list[tuple[int, int]]]
"""Where a block has each metric: the number of the group, and that of the column."""


class Columns:
    """The journal as it stood when this was made. Each `end` is a byte offset in it, and None is all of it."""

    def __init__(self, journal: Path) -> None:
        self.path = journal
        self._blocks = _indexed(journal)
        if self._blocks and (change := next(changed(journal, self._blocks[-1:]), None)):
            warn(f"{change} The metrics are read from its index, as they were written.")
        self._blocks += _parsed(journal, self._blocks[-1].end if self._blocks else 0, None)
        self._layouts: dict[int, Layout] = {}
        self._shared_layout = functools.cache(_layout)  # most blocks of a journal are alike

    def groups(self, end: int | None = None) -> Iterator[Group]:
        for block in self._before(end):
            if end is None or block.end <= end:
                yield from block.groups
            else:
                yield from (group for each in _parsed(self.path, block.start, end) for group in each.groups)

    def stretches(self, name: str, end: int | None = None) -> Iterator[Rows]:
        """A metric's steps and values, a block at a time."""

        def choose(block: Block) -> list[tuple[Group, list[int]]]:
            if block.start not in self._layouts:
                self._layouts[block.start] = self._shared_layout(tuple(tuple(each.names) for each in block.groups))
            return [(block.groups[at], [STEP, column]) for at, column in self._layouts[block.start].get(name, ())]

        return self._gather(choose, end)

    def last_values(self, end: int | None = None) -> dict[str, tuple[int, float]]:
        """The step and the value with which each metric was last seen."""
        found: dict[str, tuple[int, float]] = {}

        def choose(block: Block) -> list[tuple[Group, list[int]]]:
            new = (group for group in block.groups if any(name not in found for name in group.names))
            return [(group, [OFFSET, STEP, *range(VALUES, VALUES + len(group.names))]) for group in new]

        with self._index_file() as file:
            for block in reversed(self._before(end)):
                lines = [([each[-1] for each in rows], group) for group, rows in self._read(file, block, choose, end)]
                for (_, step, *values), group in sorted(lines, reverse=True):
                    for name, value in zip(group.names, values, strict=True):
                        found.setdefault(name, (int(step), value))
        return found

    def places(self, kind: type[Event], end: int | None = None) -> Rows:
        """The offsets and the steps of the events of one type."""

        def choose(block: Block) -> list[tuple[Group, list[int]]]:
            return [(group, [OFFSET, STEP]) for group in block.groups if group.type == kind.type]

        return joined(self._gather(choose, end))

    def events(self, kind: type[E], offsets: "array[float] | list[float]") -> Iterator[E]:
        with files.explained("read", self.path), self.path.open("rb") as file:
            for offset in offsets:
                file.seek(int(offset))
                if isinstance(event := lineage.parse_or_warn(file.readline(), self.path, int(offset)), kind):
                    yield event

    def time_at(self, step: int, types: tuple[str, ...]) -> float | None:
        """When an event of these types first had this step or a later one."""

        def choose(block: Block) -> list[tuple[Group, list[int]]]:
            return [(group, [STEP, TIME]) for group in block.groups if group.type in types and group.top >= step]

        with self._index_file() as file:
            for block in self._blocks:
                found = self._read(file, block, choose, None)
                if times := [time for _, rows in found for at, time in zip(*rows, strict=True) if at >= step]:
                    return min(times)
        return None

    def _gather(self, choose: Choice, end: int | None) -> Iterator[Rows]:
        """Two columns in the journal's order, a block at a time."""

        def with_offsets(block: Block) -> list[tuple[Group, list[int]]]:
            return [(group, [OFFSET, *numbers]) for group, numbers in choose(block)]

        with self._index_file() as file:
            for block in self._before(end):
                found = self._read(file, block, choose, end)
                if len(found) == 1:
                    yield found[0][1]
                elif found:
                    found = self._read(file, block, with_offsets, end)
                    merged = sorted(row for _, rows in found for row in zip(*rows, strict=True))
                    yield [array("d", [row[number] for row in merged]) for number in (1, 2)]

    def _read(self, file: BinaryIO | None, block: Block, choose: Choice, end: int | None) -> list[tuple[Group, Rows]]:
        found, cut = [], end is not None and end < block.end
        for group, numbers in choose(block):
            read = [block.column(file, group, number) for number in ([*numbers, OFFSET] if cut else numbers)]
            rows = [each for each in read if each is not None]
            if len(rows) < len(read):
                self._mend(block)
                return self._read(file, block, choose, end)
            if cut:
                count = bisect_left(rows.pop(), end or 0)
                rows = [each[:count] for each in rows]
            if rows[0]:
                found.append((group, rows))
        return found

    def _mend(self, block: Block) -> None:
        """In memory: readers never write to a run."""
        for change in changed(self.path, [block]):
            warn(f"{change} Its index is damaged there too, so some metrics of that stretch are lost.")
        builder = index.Builder(block.start, block.start)
        for line in lineage.lines(self.path, block.start, block.end):
            builder.add(line, lineage.parse(line))
        mended = builder.finish()
        block.groups, block.body = mended.groups, mended.body
        self._layouts.pop(block.start, None)

    def _before(self, end: int | None) -> list[Block]:
        return [block for block in self._blocks if end is None or block.start < end]

    @contextlib.contextmanager
    def _index_file(self) -> Iterator[BinaryIO | None]:
        with files.explained("read", index.path_of(self.path)), _open_index(self.path) as file:
            yield file


def _layout(groups: tuple[tuple[str, ...], ...]) -> Layout:
    """Searching the groups for each name would take time by the square of the number of names."""
    found: Layout = {}
    for at, names in enumerate(groups):
        for column, name in enumerate(names, VALUES):
            found.setdefault(name, []).append((at, column))
    return found


def joined(stretches: Iterable[Rows]) -> Rows:
    first, second = array("d"), array("d")
    for more_first, more_second in stretches:
        first += more_first
        second += more_second
    return [first, second]


def damage(journal: Path, end: int | None = None) -> Iterator[str]:
    """A sentence for each stretch or line that is not as it was written. The index speeds this up where it reaches."""
    blocks = [block for block in _indexed(journal) if end is None or block.start < end]
    yield from changed(journal, blocks)
    offset = blocks[-1].end if blocks else 0
    for line in lineage.lines(journal, offset, end):
        if not seal.holds(line) and lineage.parse(line) is None and not lineage.is_newer(line):
            yield f"{journal} has a damaged line at byte {offset}."
        offset += len(line)


def indexed_length(journal: Path) -> int:
    """The journal has once been this long, and was synced then."""
    return max((block.end for block in _blocks(journal)), default=0)


def changed(journal: Path, blocks: list[Block]) -> Iterator[str]:
    """A sentence for each stretch of the journal that is not as it was written."""
    with files.explained("read", journal), journal.open("rb") as file:
        for block in (block for block in blocks if not block.matches(file)):
            top = max((group.top for group in block.groups), default=0)
            yield f"{journal} is damaged between bytes {block.start} and {block.end}, by step {top}: wrong checksum."


def _indexed(journal: Path) -> list[Block]:
    found = _blocks(journal)
    with files.explained("read", journal):
        size = os.path.getsize(journal)
    return [block for block in found if block.end <= size]


def _blocks(journal: Path) -> list[Block]:
    found = []
    with _open_index(journal) as file, contextlib.suppress(index.Damaged, OSError):
        for block in index.blocks(file) if file else ():
            found.append(block)
    return found


def _open_index(journal: Path) -> contextlib.AbstractContextManager[BinaryIO | None]:
    try:
        return index.path_of(journal).open("rb", buffering=0)
    except OSError:
        return contextlib.nullcontext()


def _parsed(journal: Path, start: int, end: int | None) -> Iterator[Block]:
    builder = index.Builder(start, start)
    for line in lineage.lines(journal, start, end):
        if builder.add(line, lineage.parse_or_warn(line, journal, builder.end)):
            yield builder.finish()
    yield builder.finish()
