"""Map-style loaders: replay the sampler alone, so that no skipped sample is loaded."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from pillion.data.feeds.base import LIKELY_CAUSES
from pillion.data.feeds.recorder import Recorder
from pillion.frameworks.base import Loader
from pillion.frameworks.generators import Slots


class SeekFeed:
    method = "seek"

    def __init__(self, loader: Loader, watched: Slots, attributes: Slots) -> None:
        self._loader, self._attributes = loader, attributes
        self._indices = Recorder(watched)
        self._done = 0

    def start(self) -> Iterator[Any]:
        return map(self._count, self._loader.start(lambda: self._indices.begin(self._open, self._attributes)))

    def resume(self, position: dict[str, Any], rewind: Callable[[], None]) -> tuple[Iterator[Any], str | None]:
        self._done, indices = position["done"], position["indices"]
        self._indices.reopen(indices, self._open, self._attributes)
        # The sampler was ahead of the loop by the batches that the workers were prefetching.
        prefetched, same = self._indices.replay(indices, keep=max(indices["count"] - self._done, 0))
        self._loader.workers.set(position["workers"])
        batches = self._loader.start(lambda: itertools.chain(prefetched, self._indices), self._done)
        problem = f"the sampler yields another order than it did before the interruption. {LIKELY_CAUSES}"
        return map(self._count, batches), None if same else problem

    def position(self) -> dict[str, Any]:
        return {"done": self._done, "indices": self._indices.position(), "workers": self._loader.workers.get()}

    def _open(self) -> Iterator[Any]:
        return iter(self._loader.sampler)

    def _count(self, batch: Any) -> Any:
        self._done += 1
        return batch
