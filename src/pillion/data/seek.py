"""Map-style loaders: replay the sampler alone, so that no skipped sample is loaded."""

import itertools
from collections.abc import Iterator
from typing import Any

from pillion.data.feed import LIKELY_CAUSES
from pillion.data.replay import Recorder
from pillion.frameworks.base import Loader
from pillion.frameworks.generators import Slots


class SeekFeed:
    method = "seek"

    def __init__(self, loader: Loader, watched: Slots, attributes: Slots) -> None:
        self._loader, self._attributes = loader, attributes
        self._indices = Recorder(watched, remember=loader.window + 2)
        self._done = 0

    def start(self) -> Iterator[Any]:
        return self._counted(self._loader.start(lambda: self._indices.begin(self._open, self._attributes), None))

    def resume(self, position: dict[str, Any]) -> tuple[Iterator[Any], str | None]:
        self._done = position["done"]
        # The sampler was ahead of the loop by the batches that the workers were prefetching.
        ahead = position["indices"]["count"] - self._done
        prefetched, same = self._indices.replay(self._open, self._attributes, position["indices"], ahead)
        self._loader.workers.set(position["workers"])
        batches = self._loader.start(lambda: itertools.chain(prefetched, self._indices), self._done)
        problem = f"the sampler yields another order than it did before the interruption. {LIKELY_CAUSES}"
        return self._counted(batches), None if same else problem

    def position(self) -> dict[str, Any]:
        return {"done": self._done, "indices": self._indices.position(), "workers": self._loader.workers.get()}

    def close(self) -> None:
        self._loader.stop()

    def _open(self) -> Iterator[Any]:
        return iter(self._loader.sampler)

    def _counted(self, batches: Iterator[Any]) -> Iterator[Any]:
        return map(self._count, batches)

    def _count(self, batch: Any) -> Any:
        self._done += 1
        return batch
