"""Writing one attempt's journal: append-only, one event a line, off the training thread."""

import contextlib
import dataclasses
import itertools
import operator
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pydantic_core
from pydantic_core import core_schema

from pillion.events import Event, Media, Metrics, Notice
from pillion.store import files, index, limits, lineage, pending, seal
from pillion.store.follower import Bell, Follower, Stretch
from pillion.store.index import Batch

FLUSH_EVERY = 0.2

_Row = tuple[int, float, dict[str, Any]]
"""The step, time and values of a `Metrics`, which takes longer to make."""

_BACKLOG = 1 << 13
"""A loop that logs this many numbers between two flushes calls the writer early, so that memory stays flat."""
_ROW_WEIGHT = 10
"""A row takes about the memory of this many numbers, besides its own."""
_NAP, _MOST_NAPS = 0.0002, 64

_values_to_json = pydantic_core.SchemaSerializer(
    core_schema.dict_schema(core_schema.str_schema(), core_schema.float_schema()), {"ser_json_inf_nan": "strings"}
).to_json
_LOST_SURROGATE = "\N{REPLACEMENT CHARACTER}".encode()


@dataclass(slots=True)
class Mark:
    """A place in the journal. It is filled in when the writer gets there."""

    event: int = 0
    offset: int = 0


class Journal:
    """`append` may be called from any thread.

    A metric's value and a medium's data may be `Pending`. An entry keeps its place in the queue, and holds up those
    behind it, until the writer may read them. One that comes to None, or whose device has failed, is left out.
    """

    def __init__(self, path: Path, on_error: Callable[[OSError], None]) -> None:
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        try:
            files.sync_directory(path.parent)
        except OSError:
            os.close(self._descriptor)
            raise
        self._path, self._on_error = path, on_error
        self._queue: deque[_Row | Event | Mark] = deque()
        self._backlog = 0
        self._followers: list[Follower] = []
        self._unwritten, self._unsynced = bytearray(), bytearray()
        self._events = 0
        self._index: Path | None = index.path_of(path)
        self._block = index.Builder()
        self._unindexed: list[index.Block] = []
        self._writing = threading.Lock()
        self._closing, self._bell = threading.Event(), Bell()
        self._thread = threading.Thread(target=self._keep_writing, name="pillion-journal", daemon=True)
        self._thread.start()

    def append(self, event: Event) -> None:
        if type(event) is Metrics:
            self.append_metrics(event.step, event.time, event.values)
        else:
            self._queue.append(event)

    def append_metrics(self, step: int, when: float, values: dict[str, Any]) -> None:
        self._queue.append((step, when, values))
        self._backlog += len(values) + _ROW_WEIGHT
        if self._backlog >= _BACKLOG:
            self._make_way()

    def follow(self, bell: Bell) -> Follower:
        """The bell rings when there is something new."""
        with self._writing:
            self._followers.append(follower := Follower(self._path, self._block.end - len(self._unwritten), bell))
        return follower

    def mark(self) -> Mark:
        """For the training thread. It waits for the values before the mark, so that any thread's `sync` reaches it."""
        if not _are_plain(entries := list(self._queue)):
            for value in itertools.chain.from_iterable(map(_values_of, entries)):
                _fetch(value)
        self._queue.append(mark := Mark())
        return mark

    def flush(self, *, durably: bool = False, on_training_thread: bool = True) -> None:
        """Write all that was appended. What the disk refuses is kept for the next try."""
        with self._writing:
            stretch = self._encode(self._take(on_training_thread))
            if self._unwritten:
                while self._unwritten:
                    count = os.write(self._descriptor, self._unwritten)
                    self._unsynced += self._unwritten[:count]
                    del self._unwritten[:count]
                for follower in self._followers:
                    follower.offer(stretch)
            if durably or self._unindexed:  # so that a journal which is shorter than its index has been cut
                self._sync_written()
            if self._unindexed:
                self._write_index()

    def sync(self) -> None:
        """From any thread."""
        self.flush(durably=True, on_training_thread=False)

    def close(self) -> None:
        self._closing.set()
        self._bell.ring()
        self._thread.join()
        self.mark()
        try:
            self.flush(durably=True)
        finally:
            os.close(self._descriptor)

    def _make_way(self) -> None:
        """The writer needs the GIL. If a disk or a device holds it up instead, the loop soon goes on without it."""
        self._bell.ring()
        for _ in range(_MOST_NAPS):
            if not self._backlog:
                return
            time.sleep(_NAP)
        self._backlog = 0

    def _take(self, on_training_thread: bool) -> list[Any]:
        entries: list[Any] = list(self._queue)
        are_plain = _are_plain(entries)
        if not (are_plain or on_training_thread):
            entries = list(itertools.takewhile(_is_safe_to_read, entries))
        for _ in entries:
            self._queue.popleft()
        self._backlog = 0
        return entries if are_plain else [each for each in map(_fetched, entries) if each is not None]

    def _encode(self, taken: list[Any]) -> Stretch:
        stretch = Stretch(self._block.end)
        for kind, entries in itertools.groupby(taken, type):
            if kind is tuple:
                self._add_rows(list(entries), stretch)
            elif kind is Mark:
                self._end_block()  # so that all the history of a checkpoint has a checksum
                for mark in entries:
                    mark.event, mark.offset = self._events, self._block.end
            else:
                for event in entries:
                    self._add(event, stretch)
        stretch.end = self._block.end
        return stretch

    def _sync_written(self) -> None:
        written, self._unsynced = self._unsynced, bytearray()
        try:
            files.sync(self._descriptor)
        except OSError:
            # The kernel gives up on these bytes, and the next sync would succeed without them. So write them again.
            os.lseek(self._descriptor, -len(written), os.SEEK_CUR)
            self._unwritten[:0] = written
            raise

    def _add(self, event: Event, stretch: Stretch) -> None:
        stretch.entries.append(line := encode(event))
        self._unwritten += line
        self._events += 1
        if self._block.add(line, lineage.parse(line)):  # the index has it as a reader will find it
            self._end_block()

    def _add_rows(self, rows: list[_Row], stretch: Stretch) -> None:
        """Nearly all events are metrics, and many at once take less time than one by one."""
        try:
            batch, lines = _encode_rows(rows)
        except (ValueError, TypeError, OverflowError):
            lines = []
        text = b"".join(lines)
        if not lines or _LOST_SURROGATE in text or max(map(len, lines)) > limits.RECORD_BYTES:
            for step, when, values in rows:
                self._add(Metrics(step=step, time=when, values=values), stretch)
            return
        stretch.entries.append(batch)
        self._unwritten += text
        self._events += len(rows)
        self._unindexed += self._block.add_batch(batch, lines)

    def _end_block(self) -> None:
        if self._block.end > self._block.start:
            self._unindexed.append(self._block.finish())

    def _write_index(self) -> None:
        blocks, self._unindexed = self._unindexed, []
        if self._index:
            try:
                with self._index.open("ab") as file:
                    file.writelines(map(index.encode, blocks))
            except OSError:  # it ends here, and readers parse the rest of the journal
                self._index = None

    def _keep_writing(self) -> None:
        failing = False
        while True:
            self._bell.wait(FLUSH_EVERY)
            if self._closing.is_set():
                return
            try:
                self.flush(on_training_thread=False)
                failing = False
            except OSError as error:
                if not failing:
                    self._on_error(error)
                failing = True


def encode(event: Event) -> bytes:
    """Strictly valid JSON: NaN and the infinities become strings."""
    try:
        with contextlib.suppress(pydantic_core.PydanticSerializationError, UnicodeError):
            return _to_json(event)
        return _to_json(event, _encodable)
    except (ValueError, RecursionError) as error:  # readers would refuse it, or the writer's thread would end
        message = f"A {event.type} event was left out of the journal: {ascii(str(error))[1:-1][:200]}."
        return _to_json(Notice(step=event.step, time=event.time, message=message))


def _encode_rows(rows: list[_Row]) -> tuple[Batch, list[bytes]]:
    steps, times, values = (list(map(operator.itemgetter(place), rows)) for place in range(3))
    times = [int(each * 1e4 + 0.5) / 1e4 for each in times]
    texts = zip(steps, pydantic_core.to_json(times)[1:-1].split(b","), map(_values_to_json, values), strict=True)
    lines = list(map(seal.sealed, map(b'{"type":"metrics","step":%d,"time":%b,"values":%b}\n'.__mod__, texts)))
    return Batch(steps, times, values), lines


def _to_json(event: Event, prepare: Callable[[Any], Any] | None = None) -> bytes:
    record: dict[str, Any] = {"type": event.type, "step": event.step, "time": round(event.time, 4)}
    if isinstance(event, Metrics):
        record["values"] = event.values
    else:
        record.update((name, getattr(event, name)) for name in event.__dataclass_fields__ if name not in record)
    ready = prepare(record) if prepare else record
    line = seal.sealed(pydantic_core.to_json(ready, inf_nan_mode="strings", fallback=float) + b"\n")
    if len(line) > limits.RECORD_BYTES:
        raise limits.Exceeded(f"it takes {len(line):,} bytes, and the limit is {limits.RECORD_BYTES:,}")
    return line


def _values_of(entry: Any) -> Iterable[Any]:
    """Those that may be pending."""
    if type(entry) is tuple:
        return entry[2].values()
    return entry.values.values() if isinstance(entry, Metrics) else [entry.data] if isinstance(entry, Media) else ()


def _are_plain(entries: list[Any]) -> bool:
    values = [each[2].values() if type(each) is tuple else _values_of(each) for each in entries]
    return set(map(type, itertools.chain.from_iterable(values))) <= {float}


def _is_safe_to_read(entry: Any) -> bool:
    return all(map(pending.is_safe_to_read, _values_of(entry)))


def _fetched(entry: Any) -> Any:
    """None if nothing is left of it."""
    if isinstance(entry, Media):
        return None if (data := _fetch(entry.data)) is None else dataclasses.replace(entry, data=data)
    if not _values_of(entry):
        return entry
    is_row = type(entry) is tuple
    if not (values := dict(_numbers(entry[2] if is_row else entry.values))):
        return None
    return (*entry[:2], values) if is_row else dataclasses.replace(entry, values=values)


def _numbers(values: dict[str, Any]) -> Iterator[tuple[str, float]]:
    for name, value in values.items():
        # A failed device raises the first, and None the second. A plugin can record anything at all.
        with contextlib.suppress(RuntimeError, TypeError, ValueError, OverflowError):
            yield name, float(value)


def _fetch(value: Any) -> Any:
    # A device error surfaces in the training thread too; the journal must outlive it to record the failure.
    with contextlib.suppress(RuntimeError):
        return pending.read(value)
    return None


def _encodable(value: Any) -> Any:
    """Spell out lone surrogates, which paths and error messages can hold and UTF-8 cannot."""
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, dict):
        return {_encodable(key): _encodable(item) for key, item in value.items()}
    return [_encodable(item) for item in value] if isinstance(value, list | tuple) else value
