"""A wrapper around one map-style loader, such as a prefetcher: seek in the loader, and run the wrapper dry.

The wrapper goes through the whole pass again, so that whatever it counts comes out the same. But up to a mark a few
batches back, the loader hands it one batch over and over and loads nothing. If the last items or the wrapper's
variables then differ, it has kept something of the batches themselves, and the pass is replayed after all.
"""

import contextlib
import copy
import threading
from collections import deque
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any, ClassVar, Self

from pillion import console
from pillion.data.feeds.base import Source
from pillion.data.feeds.recorder import Recorder
from pillion.data.feeds.replay import ReplayFeed
from pillion.data.feeds.seek import SeekFeed
from pillion.data.inspect import wrappers
from pillion.frameworks import fields, generators
from pillion.store.forms import Either

_MOST_AHEAD = 16
"""Batches that the wrapper may read for its first item."""


class WrappedFeed(ReplayFeed):
    method = "wrapped"
    form: ClassVar = {
        **ReplayFeed.form,
        "mark": Either(None, {"loader": SeekFeed.form, "states": {str: object}, "read": int, "variables": str}),
    }

    @classmethod
    def of(cls, source: Source) -> Self | None:
        if source.inner is None or source.loader or source.inner[1].sampler is None:
            return None
        keeps_state = fields.own_state(source.data) or fields.own_state(source.inner[1].loader)
        return None if keeps_state or (spare := wrappers.spare(source.data)) is None else cls(source, spare)

    def __init__(self, source: Source, spare: Any) -> None:
        super().__init__(source)
        assert source.inner
        self._source, self._spare, (self._path, self._driver) = source, spare, source.inner
        inside = (path for path in source.carried if path.startswith(f"{self._path}.") and "sampler" not in path)
        self._states = self._watched | {path: source.carried[path] for path in inside}
        """What loading a batch moves. The sampler is replayed."""
        self._reader, self._thread = generators.Reader(self._states), threading.get_ident()
        self._clear()

    @property
    def keeps_state(self) -> bool:
        return self._can_seek and self._opened

    @property
    def replays(self) -> bool:
        return not self.keeps_state

    def start(self) -> Iterator[Any]:
        with self._driver.diverted(self._open_loader):
            return self._diverted(super().start())

    def resume(self, position: dict[str, Any], rewind: Callable[[], None]) -> tuple[Iterator[Any], str | None]:
        if position["mark"]:
            if self._run_dry(position):
                return self._diverted(self._items()), None
            console.say("the wrapper around the loader depends on earlier batches, so the current pass is replayed")
            self._start_over()
            rewind()
        with self._driver.diverted(self._open_loader):
            items, problem = super().resume(position, rewind)
        return self._diverted(items), problem

    def position(self) -> dict[str, Any]:
        mark = None
        if self._can_seek and self._marks and self._marks[0][0]["done"]:
            loader, states = self._marks[0]
            mark = {"loader": loader, "states": generators.unpacked(states), **self._evidence()}
        return {**super().position(), "mark": mark}

    def _clear(self) -> None:
        self._inner = SeekFeed.over(self._driver, self._path, self._source)
        self._marks: deque[tuple[dict[str, Any], dict[str, Any]]] = deque()
        """From before each of the last few batches: the loader's position, and the hidden state."""
        self._target: dict[str, Any] | None = None
        self._opened, self._can_seek, self._read, self._ahead = False, True, 0, 0
        self._running: Any = None

    def _start_over(self) -> None:
        with contextlib.suppress(Exception):  # its `finally` must run now, and not when it is collected
            self._running.close()
        self._driver.stop()
        self._driver.in_pass = False
        self._driver.workers.set(None)
        self._data, self._recorder = self._spare, Recorder(self._watched)
        self._clear()

    def _run_dry(self, position: dict[str, Any]) -> bool:
        self._target = mark = position["mark"]
        try:
            with self._driver.diverted(self._open_loader):
                self._recorder.reopen(position, self._open, {})
                same = self._recorder.replay(position, checked=0)[1]
        except Exception:  # the repeated batch may be to blame; a replay will tell
            return False
        return same and self._can_seek and self._evidence().items() <= mark.items()

    def _evidence(self) -> dict[str, Any]:
        return {"read": self._read, "variables": wrappers.variables(self._data, self._running)}

    def _open(self, bookmark: dict[str, Any] | None = None, stack: Any = None) -> Iterator[Any]:
        self._running = running = iter(self._data)
        if running is self._spare and not self._opened:  # an iterator that `iter` does not take back to its start
            self._can_seek = False
        return running

    def _diverted(self, items: Iterator[Any]) -> Iterator[Any]:
        """Only while the wrapper runs, since the script may iterate the same loader inside its step."""
        while True:
            with self._driver.diverted(self._open_loader):
                item = [next(items, self)]
            if item[0] is self:
                return
            yield item.pop()

    def _open_loader(self) -> Iterator[Any] | None:
        """A wrapper that opens the loader again, or from a thread, is replayed."""
        if self._opened or threading.get_ident() != self._thread:
            self._can_seek = False
            return None
        self._opened = True
        return self._after_repeats(self._target) if self._target else self._marking(self._inner.start())

    def _after_repeats(self, mark: dict[str, Any]) -> Iterator[Any]:
        rest, problem = self._inner.resume(mark["loader"], lambda: None)
        before = generators.read(self._watched)
        generators.write(self._states, mark["states"])
        self._ahead = mark["read"] - mark["loader"]["done"]
        first = next(batches := self._marking(rest))
        after, repeated = generators.read(self._watched), copy.deepcopy(first)
        self._can_seek &= problem is None
        generators.write(self._watched, before)
        for _ in range(mark["loader"]["done"]):
            self._read += 1
            yield _repacked(repeated)
        generators.write(self._watched, after)
        yield first
        del first, repeated
        yield from batches

    def _marking(self, batches: Iterator[Any]) -> Iterator[Any]:
        self._driver.in_pass = True  # or the marks would hold the states after what the workers have prefetched
        while True:
            mark = self._inner.position(), self._reader.states()
            if (batch := [next(batches, self)])[0] is self:
                return
            self._read += 1
            if not self._recorder.count:
                self._ahead = max(self._ahead, self._read + 1)
            self._can_seek &= self._ahead <= _MOST_AHEAD and threading.get_ident() == self._thread
            self._marks.append(mark)
            if len(self._marks) > min(self._ahead, _MOST_AHEAD):
                self._marks.popleft()
            yield batch.pop()


def _repacked(batch: Any) -> Any:
    """The same arrays in new containers, which the wrapper may take apart."""
    if type(batch) in (list, tuple):
        return type(batch)(map(_repacked, batch))
    return copy.copy(batch) if isinstance(batch, MutableMapping) else batch
