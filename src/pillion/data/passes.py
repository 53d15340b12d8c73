"""One pass over the data. Picks the cheapest exact way to come back to a position in it."""

import contextlib
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

from pillion import console
from pillion.data import hidden
from pillion.data.feed import Feed
from pillion.data.indexed import IndexedFeed, is_indexable
from pillion.data.replay import ReplayFeed
from pillion.data.seek import SeekFeed
from pillion.data.stateful import StateDictFeed, has_state_dict
from pillion.errors import UsageError
from pillion.frameworks import generators
from pillion.frameworks.generators import Slots, States


def require_iterable(data: Any) -> None:
    if not (isinstance(data, Iterable) or hasattr(type(data), "__getitem__")):
        hint = " Call the function to get one." if callable(data) else " For a number of steps, use run.steps(n)."
        raise UsageError(f"run.batches takes a loader or another iterable, not a {type(data).__name__}.{hint}")


def set_epoch(data: Any, epoch: int) -> None:
    for sampler in hidden.samplers_of(data).values():
        if callable(getattr(sampler, "set_epoch", None)):
            sampler.set_epoch(epoch)


class Pass:
    def __init__(self, data: Any, session: Any) -> None:
        loader = next(filter(None, (each.loader(data) for each in session.tracked.companions())), None)
        self._data, self._loader = data, loader
        self._items: Iterator[Any] | None = None
        self._opening: States = {}
        self.slots: Slots = {}
        self.owners: dict[str, Hashable] = {}
        watched = generators.global_slots() | generators.slots_of(session.tracked.generators())
        owned = self._find_generators()
        fields = self._find_fields()
        self._feed: Feed
        if loader and loader.persistent:
            self.slots[".workers"], self.owners[".workers"] = loader.workers, id(loader)
        if loader and loader.sampler is not None:
            self._feed = SeekFeed(loader, watched | owned, fields)
        elif has_state_dict(data):
            self._feed = StateDictFeed(data)
        elif is_indexable(data):
            self._feed = IndexedFeed(data)
        else:
            self._feed = ReplayFeed(data, watched | owned, loader)
        self.method = self._feed.method
        self.length: int | None = None
        # Asking a loader for the length of a stream makes it warn when the stream turns out longer.
        if self.method in ("seek", "index") or not hasattr(data, "dataset"):
            with contextlib.suppress(TypeError, NotImplementedError, OverflowError):
                self.length = len(data)
        session.carried.meet(self.slots, self.owners, self.label, len(session.cursor.phases))
        if self.method == "replay" and not session.resumed:
            message = "this data cannot seek, so a resume will replay the current pass up to its position"
            session.tell_once(message, console.say)
        if self.caveat:
            session.tell_once(f"A resume cannot be exact: {self.caveat}.", session.warn)

    @property
    def label(self) -> str:
        return f"{type(self._data).__name__}[{self._size()}]"

    @property
    def caveat(self) -> str | None:
        return self._loader.caveat if self._loader else None

    @property
    def started(self) -> bool:
        return self._items is not None

    def items(self) -> Iterator[Any]:
        if self._items is None:
            self._opening = generators.read(self.slots)
            self._items = self._feed.start()
        return self._items

    def position(self) -> dict[str, Any]:
        return {
            "method": self.method,
            "size": self._size(),
            "opening": self._opening,
            "current": generators.read(self.slots),
            "feed": self._feed.position(),
        }

    def resume(self, position: dict[str, Any]) -> str | None:
        """Returns the reason why the resume is not exact, if there is one."""
        if position["method"] != self.method:
            return "the script now passes another kind of data to run.batches, so this pass starts from its beginning."
        self._opening = position["opening"]
        generators.write(self.slots, self._opening)
        self._items, problem = self._feed.resume(position["feed"])
        generators.write(self.slots, position["current"])
        if position["size"] != self._size():
            return f"the length of the data has changed, from {position['size']} to {self._size()}."
        return problem

    def close(self) -> None:
        self._feed.close()

    def _size(self) -> str:
        if self.method == "seek":
            with contextlib.suppress(TypeError, NotImplementedError):
                return f"{self.length} batches of {len(self._data.dataset)} samples"
        return f"{self.length} items"

    def _find_generators(self) -> Slots:
        owned = generators.owned_by(self._data)
        slots = generators.slots_of(owned)
        self.slots.update(slots)
        self.owners.update({path: id(generator) for path, generator in owned.items()})
        return slots

    def _find_fields(self) -> Slots:
        owners = hidden.samplers_of(self._data)
        if not self._loader and not is_indexable(self._data) and not has_state_dict(self._data):
            owners["stream"] = getattr(self._data, "dataset", self._data)
        slots: Slots = {}
        for prefix, owner in owners.items():
            custom_sampler = prefix != "stream" and not type(owner).__module__.startswith("torch.")
            for name, slot in hidden.fields_of(owner, indices=custom_sampler):
                slots[f".{prefix}.{name}"], self.owners[f".{prefix}.{name}"] = slot, (hidden.Identity(owner), name)
        self.slots.update(slots)
        return slots
