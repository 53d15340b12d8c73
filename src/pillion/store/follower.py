"""Reads the journal that this process writes. While it keeps up, it is spared the parsing of the metrics."""

import contextlib
import itertools
import queue
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path

from pillion.events import Event, Metrics
from pillion.store import lineage
from pillion.store.index import Batch

_MOST_PARSED = 2000
_MOST_STRETCHES = 4
_LONGEST_STRETCH = 1 << 21
"""In bytes of the journal. With `_MOST_STRETCHES`, it bounds the memory of a follower that has fallen behind."""


@dataclass(slots=True)
class Stretch:
    """What one flush has written between two offsets. Events other than metrics come as their lines."""

    start: int
    end: int = 0
    entries: list[Batch | bytes] = field(default_factory=list)

    def events(self) -> list[Event]:
        """New ones at each call, since a sink may change what it gets."""
        events: list[Event] = []
        for entry in self.entries:
            if isinstance(entry, Batch):
                fields = zip(*entry, strict=True)
                events += [Metrics(step=step, time=time, values=values.copy()) for step, time, values in fields]
            elif event := lineage.parse(entry):
                events.append(event)
        return events


class Bell:
    """Ends another thread's wait. Unlike a `threading.Event` it takes no lock, so a signal handler may ring it."""

    def __init__(self) -> None:
        self._rings: queue.SimpleQueue[None] = queue.SimpleQueue()

    def ring(self) -> None:
        if self._rings.empty():
            self._rings.put(None)

    def wait(self, seconds: float) -> None:
        with contextlib.suppress(queue.Empty):
            self._rings.get(timeout=seconds)


class Follower:
    def __init__(self, path: Path, written: int, bell: Bell) -> None:
        self._tail, self._written, self._bell = lineage.Tail(path), written, bell
        self._offered: deque[Stretch] = deque(maxlen=_MOST_STRETCHES)
        self._next: Stretch | None = None

    def offer(self, stretch: Stretch) -> None:
        """Called by the writer. What is not kept is read from the file."""
        if stretch.end - stretch.start <= _LONGEST_STRETCH:
            self._offered.append(stretch)
        self._written = stretch.end
        self._bell.ring()

    def take(self) -> list[Event]:
        """The next events, or an empty list once it has caught up."""
        tail, written = self._tail, self._written
        while self._next or self._offered:
            stretch = self._next = self._next or self._offered.popleft()
            if tail.offset < stretch.start:
                return self._parse(stretch.start)
            self._next = None
            if tail.offset == stretch.start:
                tail.offset = stretch.end
                if events := stretch.events():
                    return events
        return self._parse(written) if tail.offset < written else []

    def _parse(self, end: int) -> list[Event]:
        return list(itertools.islice(self._tail.new_events(end), _MOST_PARSED))
