"""A trainer reads its own loaders, whose places are tracked. Its pass only hands on what it fetches."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Self

from pillion.data.feeds.base import Feed, Source


class Fetches:
    """Stands for the data of one epoch. `fetch` gives the first batch of the next update, or raises StopIteration."""

    def __init__(self, fetch: Callable[[], Any], updates: int | None) -> None:
        self.fetch, self._updates = fetch, updates

    def __len__(self) -> int:
        if self._updates is None:
            raise TypeError("a stream has no length")
        return self._updates


class TrainerFeed(Feed):
    method = "trainer"
    form: ClassVar = {}

    @classmethod
    def of(cls, source: Source) -> Self | None:
        return cls(source.data) if type(source.data) is Fetches else None

    def __init__(self, fetches: Fetches) -> None:
        self._fetches = fetches

    def start(self) -> Iterator[Any]:
        with contextlib.suppress(StopIteration):
            while True:
                yield self._fetches.fetch()

    def position(self) -> dict[str, Any]:
        return {}

    def resume(self, position: dict[str, Any], rewind: Callable[[], None]) -> tuple[Iterator[Any], str | None]:
        return self.start(), None
