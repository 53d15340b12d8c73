"""Writing one attempt's journal: append-only, one event a line, off the training thread."""

import contextlib
import os
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pydantic_core

from pillion.events import Event, Metrics, Notice
from pillion.store import files, index, limits, lineage, seal

FLUSH_EVERY = 0.2


@dataclass(slots=True)
class Mark:
    """A place in the journal. It is filled in when the writer gets there."""

    event: int = 0
    offset: int = 0


class Journal:
    """`append` may be called from any thread and never waits. Values on a device are fetched by the writer."""

    def __init__(self, path: Path, on_error: Callable[[OSError], None]) -> None:
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o666)
        files.sync_directory(path.parent)
        self._on_error = on_error
        self._queue: deque[Event | Mark] = deque()
        self._unwritten = bytearray()
        self._events = 0
        self._index: Path | None = index.path_of(path)
        self._block = index.Builder()
        self._unindexed: list[index.Block] = []
        self._writing = threading.Lock()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._keep_writing, name="pillion-journal", daemon=True)
        self._thread.start()
        self.append: Callable[[Event], None] = self._queue.append

    def mark(self) -> Mark:
        mark = Mark()
        self._queue.append(mark)
        return mark

    def flush(self) -> None:
        """Write all that was appended. What the disk refuses is kept for the next try."""
        with self._writing:
            for _ in range(len(self._queue)):
                entry = self._queue.popleft()
                if isinstance(entry, Mark):
                    entry.event, entry.offset = self._events, self._block.end
                    self._end_block()  # so that all the history of a checkpoint has a checksum
                else:
                    self._add(entry)
            while self._unwritten:
                del self._unwritten[: os.write(self._descriptor, self._unwritten)]
            if self._unindexed:
                files.sync(self._descriptor)  # so that a journal which is shorter than its index has been cut
                self._write_index()

    def sync(self) -> None:
        self.flush()
        files.sync(self._descriptor)

    def close(self) -> None:
        self._closing.set()
        self._thread.join()
        self.mark()
        try:
            self.sync()
        finally:
            os.close(self._descriptor)

    def _add(self, event: Event) -> None:
        try:
            line = _to_json(event)
            full = self._block.add(line, event)
        except (ValueError, TypeError, RuntimeError):  # index the line as a reader will find it
            line = encode(event)
            full = self._block.add(line, lineage.parse(line))
        self._unwritten += line
        self._events += 1
        if full:
            self._end_block()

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
        while not self._closing.wait(FLUSH_EVERY):
            try:
                self.flush()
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


def _to_json(event: Event, prepare: Callable[[Any], Any] | None = None) -> bytes:
    record: dict[str, Any] = {"type": event.type, "step": event.step, "time": round(event.time, 4)}
    if isinstance(event, Metrics):
        record["values"] = event.values
    else:
        record.update((name, getattr(event, name)) for name in event.__dataclass_fields__ if name not in record)
    ready = prepare(record) if prepare else record
    line = seal.sealed(pydantic_core.to_json(ready, inf_nan_mode="strings", fallback=_fetch) + b"\n")
    if len(line) > limits.RECORD_BYTES:
        raise limits.Exceeded(f"it takes {len(line):,} bytes, and the limit is {limits.RECORD_BYTES:,}")
    return line


def _fetch(value: Any) -> float:
    # A device error surfaces in the training thread too; the journal must outlive it to record the failure.
    with contextlib.suppress(RuntimeError):
        return float(value)
    return float("nan")


def _encodable(value: Any) -> Any:
    """Spell out lone surrogates, which paths and error messages can hold and UTF-8 cannot."""
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, dict):
        return {_encodable(key): _encodable(item) for key, item in value.items()}
    return [_encodable(item) for item in value] if isinstance(value, list | tuple) else value
