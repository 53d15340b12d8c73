"""Map-style loaders: replay the sampler alone, so that no skipped sample is loaded."""

import itertools
from collections.abc import Callable, Iterator
from numbers import Integral
from typing import Any, ClassVar, Self

from pillion.data.feeds.base import Feed, Source, other_items
from pillion.data.feeds.recorder import FETCHES, Recorder
from pillion.frameworks.adapter import SavedArray
from pillion.frameworks.base import Loader
from pillion.frameworks.generators import Slots
from pillion.frameworks.reach import package_of
from pillion.store.forms import Either

_WORKERS = {
    "count": Either(Integral, SavedArray),  # as the script gave it: perhaps a NumPy integer
    "seeder": bytes,
    "epochs": {str: object},
    "states": {int: {str: object}},
}


def samplers_of(data: Any) -> list[Any]:
    batch_sampler = getattr(data, "batch_sampler", None)
    found = (batch_sampler, getattr(data, "sampler", None), getattr(batch_sampler, "sampler", None))
    return list({id(each): each for each in found if each is not None}.values())


class SeekFeed(Feed):
    method, skips_for_free = "seek", True
    form: ClassVar = {"done": int, "indices": FETCHES, "workers": Either(None, _WORKERS), "deal?": (int, int, int)}

    @classmethod
    def of(cls, source: Source) -> Self | None:
        if source.loader is None or source.loader.sampler is None:
            return None
        feed = cls.over(source.loader, "", source)
        feed.deal = source.loader.deal
        return feed

    @classmethod
    def over(cls, driver: Loader, path: str, source: Source) -> Self:
        """For the loader at that path in the data."""
        shared, owned = source.shared, source.owned
        if all(package_of(each) in ("torch", "torchdata") for each in samplers_of(driver.loader)):
            shared = {"torch": shared["torch"]}  # the others are slow to read, and these do not draw from them
            owned = {name: slot for name, slot in owned.items() if not name.startswith(f"{path}.dataset.")}
        return cls(driver, shared | owned, source.fields)

    def __init__(self, loader: Loader, watched: Slots, attributes: Slots) -> None:
        self._loader, self._attributes = loader, attributes
        self._indices = Recorder(watched)
        self._done = self._seen = 0
        """`_seen` are the samples that all ranks had seen when the pass was last dealt out anew."""
        self.deal: tuple[int, int] | None = None

    @property
    def left(self) -> int | None:
        return sum(1 for _ in self._open()) - self._done if self._seen else None

    def start(self) -> Iterator[Any]:
        return map(self._count, self._loader.start(lambda: self._indices.begin(self._open, self._attributes)))

    def resume(self, position: dict[str, Any], rewind: Callable[[], None]) -> tuple[Iterator[Any], str | None]:
        if self.deal and "deal" in position:
            ranks, batch, self._seen = position["deal"]
            if (ranks, batch) != self.deal:
                self._seen += position["done"] * ranks * batch
                return self.start(), _dealt_anew(ranks * batch, self.deal[0] * self.deal[1])
        self._done, indices = position["done"], position["indices"]
        self._indices.reopen(indices, self._open, self._attributes)
        # The sampler was ahead of the loop by the batches that the workers were prefetching.
        prefetched, same = self._indices.replay(indices, keep=max(indices["count"] - self._done, 0))
        self._loader.workers.set(position["workers"])
        batches = self._loader.start(lambda: itertools.chain(prefetched, self._indices), self._done)
        problem = other_items(self._loader.sampler, "the sampler yields another order")
        return map(self._count, batches), None if same else problem

    def position(self) -> dict[str, Any]:
        deal = {"deal": (*self.deal, self._seen)} if self.deal else {}
        return {"done": self._done, "indices": self._indices.position(), "workers": self._loader.workers.get(), **deal}

    def _open(self) -> Iterator[Any]:
        return self._loader.rest(self._seen) if self._seen else iter(self._loader.sampler)

    def _count(self, batch: Any) -> Any:
        self._done += 1
        return batch


def _dealt_anew(before: int, now: int) -> str:
    if before == now:
        return f"the global batch is still {now}, so each step has the same samples as before."
    return f"the global batch was {before} and is now {now}. Each sample of the epoch is still seen once."
