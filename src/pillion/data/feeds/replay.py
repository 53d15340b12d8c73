"""Streams and any other iterable: go back to an earlier point of the pass, iterate from there, and discard.

That point is a bookmark where the data keeps a state of its own, and otherwise the opening of the pass. A state can
leave things out, so the bookmark lies at least one item back: if that item comes out differently, the whole pass is
replayed after all.
"""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Self

from pillion import console
from pillion.data.feeds.base import Feed, Source, other_items
from pillion.data.feeds.recorder import FETCHES, Recorder
from pillion.frameworks import generators
from pillion.frameworks.fields import Bookmark
from pillion.store.forms import Either

_CHEAP = 2e-4
"""Seconds. A state that is read this quickly is read before every item."""
_SHARE = 0.02
"""Of the time, for reading a slower one."""


class ReplayFeed(Feed):
    method = "replay"
    form: ClassVar = {**FETCHES, "bookmark": Either(None, {"count": int, "state": object, "draws": {str: object}})}

    @classmethod
    def of(cls, source: Source) -> Self | None:
        return cls(source)

    def __init__(self, source: Source) -> None:
        self._data, self._watched, self._loader = source.data, source.shared | source.owned, source.loader
        self._marked = self._watched | source.carried
        """What a bookmark holds beside the data's own state."""
        # The state of a wrapper around a loader knows nothing of that loader's workers.
        self._trust_state = source.loader is not None or not source.has_workers
        self._recorder = Recorder(self._watched)
        self._read_state: Callable[[], Any] | None = None
        self._bookmark: dict[str, Any] | None = None
        self._cost, self._due = _CHEAP, 0.0

    @property
    def keeps_state(self) -> bool:
        return self._read_state is not None and self._read_state() is not None

    @property
    def replays(self) -> bool:
        return True

    @property
    def fetched(self) -> int | None:
        """None once the data has ended."""
        return None if self._recorder.exhausted else self._recorder.count

    def start(self) -> Iterator[Any]:
        self._recorder.begin(self._open, {})
        return self._items()

    def resume(self, position: dict[str, Any], rewind: Callable[[], None]) -> tuple[Iterator[Any], str | None]:
        recorder, self._bookmark = self._recorder, position["bookmark"]
        if self._bookmark and self._trust_state:
            if self._jump(self._bookmark, position):
                return self._items(), None
            console.say("the data's own state does not lead to the same items, so the current pass is replayed")
            rewind()
        recorder.reopen(position, self._open, {})
        _, same = recorder.replay(position)
        return self._items(), None if same else other_items(self._data)

    def skip_to(self, position: dict[str, Any]) -> str | None:
        """From the item that it has come to."""
        recorder = self._recorder
        recorder.take_up(position, iter(self._data), recorder.count)
        return None if recorder.count <= position["count"] and recorder.replay(position)[1] else other_items(self._data)

    def position(self) -> dict[str, Any]:
        return {**self._recorder.position(), "bookmark": self._bookmark}

    def _items(self) -> Iterator[Any]:
        recorder = self._recorder
        while not recorder.exhausted:
            bookmark = self._mark() if self._read_state and recorder.count else None
            try:
                item = [next(recorder)]
            except StopIteration:
                return
            self._bookmark = bookmark or self._bookmark
            yield item.pop()  # so that it does not live on here while the next is loaded

    def _mark(self) -> dict[str, Any] | None:
        assert self._read_state
        if (began := time.perf_counter()) < self._due:
            return None
        state = self._read_state()
        self._cost = min(time.perf_counter() - began, 2 * self._cost)  # one slow reading may be the machine's fault
        self._due = began + self._cost / _SHARE if self._cost > _CHEAP else 0.0
        return state and {"count": self._recorder.count, "state": state, "draws": generators.read(self._marked)}

    def _jump(self, bookmark: dict[str, Any], position: dict[str, Any]) -> bool:
        try:
            with contextlib.ExitStack() as stack:
                generators.write(self._watched, position["opening"])
                self._recorder.take_up(position, self._open(bookmark, stack), bookmark["count"])
                generators.write(self._marked, bookmark["draws"])
                return self._recorder.replay(position)[1]
        except Exception:  # it refuses the state, as Grain does when its source has changed; a replay will tell more
            return False

    def _open(self, bookmark: dict[str, Any] | None = None, stack: Any = None) -> Iterator[Any]:
        if self._loader:
            slot = self._loader.bookmark if self._trust_state else None
            if slot and bookmark:
                slot.set(bookmark["state"])
            self._read_state = slot.get if slot else None
            return self._loader.start(None, bookmark["count"] if bookmark else None)
        own = Bookmark.of(self._data) if self._trust_state else None
        if own and bookmark:
            stack.enter_context(own.at(bookmark["state"]))
        items = iter(self._data)
        if not own and self._trust_state and (own := Bookmark.of(items)) and bookmark:
            stack.enter_context(own.at(bookmark["state"]))
        self._read_state = own.get if own else None
        return items
