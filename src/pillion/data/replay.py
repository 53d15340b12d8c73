"""Any iterable: iterate again from the state that the pass opened with, and discard."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Self

from pillion import console
from pillion.data.feed import OTHER_ITEMS
from pillion.data.fingerprint import Fingerprint
from pillion.frameworks import generators
from pillion.frameworks.base import Loader
from pillion.frameworks.generators import Slots, States

_REPORT_EVERY = 2.0


class Recorder:
    """An iterator that notes which generator states its fetches started from, so that it can be played again.

    The loop's own draws, such as dropout's, are missing from a replay. So each fetch that drew is given its state
    back: the first, which typically shuffles, and the most recent ones, which bounds the size of a checkpoint.
    """

    def __init__(self, watched: Slots, remember: int = 16) -> None:
        self.count = 0
        self.exhausted = False
        self._watched = watched
        self._items: Iterator[Any] = iter(())
        self._opening: States = {}
        self._first: list[tuple[int, States]] = []
        self._recent: deque[tuple[int, States]] = deque(maxlen=remember)
        self._last: Fingerprint | None = None

    def begin(self, open_items: Callable[[], Iterator[Any]], also: Slots) -> Self:
        """`also` is hidden state that is too costly to look at with every fetch."""
        slots = self._watched | also
        before = generators.read(slots)
        self._items = open_items()
        self._opening = _changed(before, slots)
        return self

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        before = generators.read(self._watched)
        try:
            item = next(self._items)
        except StopIteration:
            self.exhausted = True
            raise
        if drawn := _changed(before, self._watched):
            (self._recent if self._first else self._first).append((self.count, drawn))
        self.count += 1
        self._last = Fingerprint(item)
        return item

    def position(self) -> dict[str, Any]:
        return {
            "count": self.count,
            "exhausted": self.exhausted,
            "opening": self._opening,
            "draws": dict([*self._first, *self._recent]),
            "last": self._last and str(self._last),
        }

    def replay(
        self, open_items: Callable[[], Iterator[Any]], also: Slots, position: dict[str, Any], keep: int = 0
    ) -> tuple[list[Any], bool]:
        """Go to `position`. Returns the last `keep` items, and whether the last item is what it was."""
        generators.write(self._watched | also, position["opening"])
        self._items, self._opening = open_items(), position["opening"]
        draws, total = position["draws"], position["count"]
        self._first = list(draws.items())[:1]
        self._recent.extend(list(draws.items())[1:])
        kept: deque[Any] = deque(maxlen=keep)
        progress = _Progress(total)
        while self.count < total:
            if self.count in draws:
                generators.write(self._watched, draws[self.count])
            if (item := next(self._items, self)) is self:
                return [], False
            self.count += 1
            kept.append(item)
            if self.count == total:
                self._last = Fingerprint(item)
            progress.show(self.count)
        if position["exhausted"]:
            self.exhausted = next(self._items, self) is self
        return list(kept), (self._last and str(self._last), self.exhausted) == (position["last"], position["exhausted"])


def _changed(before: States, slots: Slots) -> States:
    return {name: state for name, state in before.items() if slots[name].get() != state}


class _Progress:
    def __init__(self, total: int) -> None:
        self._total = total
        self._began = time.monotonic()
        self._due = self._began + _REPORT_EVERY

    def show(self, done: int) -> None:
        if (now := time.monotonic()) >= self._due:
            self._due = now + max(_REPORT_EVERY, min((now - self._began) / 4, 60))
            filled = 20 * done // self._total
            left = console.duration((now - self._began) * (self._total - done) / done)
            console.say(f"replaying the data [{'#' * filled:<20}] {done:,} of {self._total:,} items, {left} left")


class ReplayFeed:
    method = "replay"

    def __init__(self, data: Any, watched: Slots, loader: Loader | None) -> None:
        self._data, self._loader = data, loader
        self._recorder = Recorder(watched)

    def start(self) -> Iterator[Any]:
        return self._recorder.begin(self._open, {})

    def resume(self, position: dict[str, Any]) -> tuple[Iterator[Any], str | None]:
        _, same = self._recorder.replay(self._open, {}, position)
        return self._recorder, None if same else OTHER_ITEMS

    def position(self) -> dict[str, Any]:
        return self._recorder.position()

    def close(self) -> None:
        if self._loader:
            self._loader.stop()

    def _open(self) -> Iterator[Any]:
        return self._loader.start(None, None) if self._loader else iter(self._data)
