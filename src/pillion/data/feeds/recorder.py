"""An iterator that notes the generator states that its fetches started from, so that it can be played again."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

from pillion import console
from pillion.data.fingerprint import Fingerprint
from pillion.frameworks import fields, generators
from pillion.frameworks.generators import Slots, States
from pillion.store.forms import Either

FETCHES = {
    "count": int,
    "exhausted": bool,
    "last": Either(None, str),
    "opening": {str: object},
    "first": {int: {str: object}},
    "recent": [(int, {str: object}, str)],
}
"""The form of a `Recorder`'s position."""

REMEMBERED_DRAWS = 256
_REPORT_EVERY = 2.0
_END = object()


class _Draw(NamedTuple):
    number: int
    states: States
    item: Fingerprint | str


class Recorder:
    """A replay lacks the loop's own draws, such as dropout's. So a fetch that drew after the loop did is noted.

    To bound the size of a checkpoint, only each generator's first note is kept, which typically shuffles, and the most
    recent ones. Whether a forgotten one matters, as it does to a shuffle buffer, shows in the most recent items.
    """

    def __init__(self, watched: Slots) -> None:
        self.count = 0
        self._watched, self._reader = watched, generators.Reader(watched)
        self._items: Iterator[Any] = iter(())
        self.exhausted = False
        self._opening: States = {}
        self._left_at: States = {}
        """Each generator's stamp after the data last drew from it."""
        self._first: dict[int, States] = {}
        self._noted: set[str] = set()
        """The generators in `_first`."""
        self._forgettable: set[str] = set()
        """Those that have been in `_recent`."""
        self._recent: deque[_Draw] = deque(maxlen=REMEMBERED_DRAWS)
        self._last: Fingerprint | str | None = None

    def begin(self, open_items: Callable[[], Iterator[Any]], also: Slots) -> Self:
        """`also` is hidden state that is too costly to look at with every fetch."""
        before, states, others = self._reader.stamps(), generators.read(self._watched), generators.read(also)
        self._items = open_items()
        self._opening = self._drawn(before, states) | {
            name: state for name, state in others.items() if fields.digest(state) != fields.digest(also[name].get())
        }
        return self

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        before, interleaved, states = self._reader.stamps(), set(), {}
        for name, stamp in before.items():
            if stamp != self._left_at.get(name):
                interleaved.add(name)
            if name in interleaved or name in self._forgettable:  # a replay finds any other where the data left it
                states[name] = self._reader.state(name, stamp)
        if (item := next(self._items, _END)) is _END:
            self.exhausted = True
            raise StopIteration
        self._last = Fingerprint(item)
        drawn = self._drawn(before, states)
        if not interleaved.isdisjoint(drawn):
            self._note(drawn, self._last)
        self.count += 1
        return item

    def position(self) -> dict[str, Any]:
        for draw in self._recent:
            draw.states.update(generators.unpacked(draw.states))
        return {
            "count": self.count,
            "exhausted": self.exhausted,
            "opening": self._opening,
            "first": self._first,
            "recent": [(number, states, str(item)) for number, states, item in self._recent],
            "last": self._last and str(self._last),
        }

    def take_up(self, position: dict[str, Any], items: Iterator[Any], count: int = 0) -> None:
        """Adopt the notes of an earlier attempt, for `items` that have got as far as `count`."""
        self._items, self.count, self.exhausted = items, count, False
        self._opening, self._first, self._last = position["opening"], position["first"], position["last"]
        self._noted = {name for states in self._first.values() for name in states}
        self._recent = deque((_Draw(*draw) for draw in position["recent"]), REMEMBERED_DRAWS)
        self._forgettable = {name for draw in self._recent for name in draw.states}

    def reopen(self, position: dict[str, Any], open_items: Callable[[], Iterator[Any]], also: Slots) -> None:
        generators.write(self._watched | also, position["opening"])
        self.take_up(position, open_items())

    def replay(
        self, position: dict[str, Any], keep: int = 0, checked: int = REMEMBERED_DRAWS // 2
    ) -> tuple[list[Any], bool]:
        """Go on to `position`. Returns the last `keep` items, and whether the items are what they were.

        Up to `checked` noted items are compared. Older ones can differ harmlessly, by a forgotten draw.
        """
        total, same = position["count"], True
        draws = self._first | {draw.number: draw.states for draw in self._recent}
        noted = list(self._recent)[-checked:] if checked else []
        expected = {draw.number: draw.item for draw in noted} | {total - 1: position["last"]}
        kept: deque[Any] = deque(maxlen=keep)
        progress = _Progress(self.count, total)
        while self.count < total:
            if self.count in draws:
                generators.write(self._watched, draws[self.count])
            if (item := next(self._items, _END)) is _END:
                return [], False
            if self.count in expected and str(Fingerprint(item)) != expected[self.count]:
                same = False
            kept.append(item)
            self.count += 1
            progress.show(self.count)
        if position["exhausted"]:
            self.exhausted = next(self._items, _END) is _END
        return list(kept), same and self.exhausted == position["exhausted"]

    def _note(self, drawn: States, item: Fingerprint) -> None:
        if self._noted.issuperset(drawn):
            self._recent.append(_Draw(self.count, drawn, item))
            self._forgettable.update(drawn)
        else:
            self._first[self.count] = generators.unpacked(drawn)
            self._noted.update(drawn)

    def _drawn(self, before: States, states: States) -> States:
        """Those of `states` whose generators have moved since the stamps `before` were taken."""
        drawn = {}
        for name, stamp in self._reader.stamps().items():
            if stamp != before[name]:
                self._left_at[name] = stamp
                if name in states:
                    drawn[name] = states[name]
        return drawn


class _Progress:
    def __init__(self, first: int, total: int) -> None:
        self._first, self._total = first, total
        self._began = time.monotonic()
        self._due = self._began + _REPORT_EVERY

    def show(self, done: int) -> None:
        if (now := time.monotonic()) >= self._due:
            self._due = now + max(_REPORT_EVERY, min((now - self._began) / 4, 60))
            filled = 20 * done // self._total
            left = console.duration((now - self._began) * (self._total - done) / (done - self._first))
            console.say(f"replaying the data [{'#' * filled:<20}] {done:,} of {self._total:,} items, {left} left")
