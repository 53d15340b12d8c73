"""Sequences: the position is an index."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pillion.data.feed import OTHER_ITEMS
from pillion.data.fingerprint import Fingerprint
from pillion.frameworks import registry


def is_indexable(data: Any) -> bool:
    if _is_stored(data) or isinstance(data, Sequence):
        return True
    kind = type(data)
    return hasattr(kind, "__getitem__") and hasattr(kind, "__len__") and not hasattr(kind, "__iter__")


def _is_stored(data: Any) -> bool:
    """Whether looking at an item is free and draws no random number."""
    return type(data) in (list, tuple, range) or (registry.of_array(data) is not None and not isinstance(data, Mapping))


class IndexedFeed:
    method = "index"

    def __init__(self, data: Any) -> None:
        self._data = data
        self._done = 0
        self._whole = Fingerprint(data if _is_stored(data) else None, width=64)
        self._last: Fingerprint | None = None

    def start(self) -> Iterator[Any]:
        data, marked = self._data, _is_stored(self._data) and type(self._data) is not range
        while self._done < len(data):
            item = data[self._done]
            self._done += 1
            if marked:
                self._last = Fingerprint(item)
            yield item

    def resume(self, position: dict[str, Any]) -> tuple[Iterator[Any], str | None]:
        self._done = position["done"]
        if position["last"] and self._done <= len(self._data):
            self._last = Fingerprint(self._data[self._done - 1])
        return self.start(), None if position == self.position() else OTHER_ITEMS

    def position(self) -> dict[str, Any]:
        return {"done": self._done, "whole": str(self._whole), "last": self._last and str(self._last)}

    def close(self) -> None:
        pass
