"""Sequences: the position is an index."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, Self

from pillion.data.feeds.base import Feed, Source, other_items
from pillion.data.fingerprint import Fingerprint
from pillion.frameworks import registry
from pillion.frameworks.reach import package_of
from pillion.store.forms import Either


def is_indexable(data: Any) -> bool:
    """Whether iterating it is the same as asking for one index after the other."""
    kind = type(data)
    if _is_stored(data) or (package_of(data) == "datasets" and kind.__name__ == "Dataset"):
        return True
    return hasattr(kind, "__getitem__") and getattr(kind, "__iter__", None) in (None, Sequence.__iter__)


def _is_stored(data: Any) -> bool:
    """Whether looking at an item is free and draws no random number."""
    return type(data) in (list, tuple, range) or registry.of_array(data) is not None


class IndexedFeed(Feed):
    method, skips_for_free = "index", True
    form: ClassVar = {"done": int, "whole": str, "last": Either(None, str)}

    @classmethod
    def of(cls, source: Source) -> Self | None:
        return cls(source.data) if is_indexable(source.data) else None

    def __init__(self, data: Any) -> None:
        self._data = data
        self._done = 0
        self._whole = Fingerprint(data if _is_stored(data) else None, width=64)
        self._last: Fingerprint | None = None

    def start(self) -> Iterator[Any]:
        data, stored = self._data, _is_stored(self._data)
        marked = stored and type(data) is not range
        while not stored or self._done < len(data):  # JAX clamps an index that is too large
            try:
                item = data[self._done]
            except (IndexError, StopIteration):
                return
            self._done += 1
            if marked:
                self._last = Fingerprint(item)
            yield item

    def resume(self, position: dict[str, Any], rewind: Callable[[], None]) -> tuple[Iterator[Any], str | None]:
        self._done = position["done"]
        if position["last"] and _is_stored(self._data) and self._done <= len(self._data):
            self._last = Fingerprint(self._data[self._done - 1])
        return self.start(), None if position == self.position() else other_items(self._data)

    def position(self) -> dict[str, Any]:
        return {"done": self._done, "whole": str(self._whole), "last": self._last and str(self._last)}
