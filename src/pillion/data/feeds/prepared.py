"""A loader that Accelerate or Fabric has wrapped: bring the loader inside to its position, and start the wrapper there.

The wrapper first gets a stand-in, whose item is dropped. That takes it through its own opening and makes it read ahead,
as it had done when the position was saved.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, Self

from pillion.data.feeds.base import Feed, Source
from pillion.data.feeds.replay import ReplayFeed
from pillion.data.feeds.seek import SeekFeed
from pillion.frameworks import fields, generators
from pillion.store.forms import Either

_END: Any = object()


class PreparedFeed(Feed):
    method = "prepared"
    form: ClassVar = {
        "mark": Either(None, {"loader": Either(SeekFeed.form, ReplayFeed.form), "states": {str: object}}),
        "first": list,
    }

    @classmethod
    def of(cls, source: Source) -> Self | None:
        return cls(source) if source.inner and fields.is_prepared(source.data) else None

    def __init__(self, source: Source) -> None:
        assert source.inner
        (path, driver), wrapper = source.inner, source.data
        self._wrapper, self._driver, self._opened_with = wrapper, driver, source.fields | source.owned
        if driver.sampler is None:
            self._inner: Feed = ReplayFeed(source._replace(data=driver.loader, loader=driver))
        else:
            self._inner = SeekFeed.over(driver, path, source)
        inside = (name for name in source.carried if name.startswith(f"{path}.") and "sampler" not in name)
        self._states = source.shared | source.owned | {name: source.carried[name] for name in inside}
        """What loading a batch moves. The sampler is replayed."""
        self._reader = generators.Reader(self._states)
        self._reads_ahead = hasattr(wrapper, "end_of_dataloader")
        # A dispatcher joins one batch for each rank into an item, and pads the last item with samples of the first.
        self._pads = hasattr(wrapper, "slice_fn")
        self._per_item = wrapper.state.num_processes if self._pads and not wrapper.split_batches else 1
        self._first: list[Any] = []
        self._mark: tuple[dict[str, Any], dict[str, Any]] | None = None
        """From before the batches that have been read ahead: the loader's position, and the hidden state."""

    @property
    def keeps_state(self) -> bool:
        return self._inner.keeps_state

    @property
    def replays(self) -> bool:
        return self._inner.replays

    def start(self) -> Iterator[Any]:
        return self._items(lambda: self._marking(self._inner.start()))

    def resume(self, position: dict[str, Any], rewind: Callable[[], None]) -> tuple[Iterator[Any], str | None]:
        if (mark := position["mark"]) is None:
            return self.start(), None
        self._first, problems = position["first"], []

        def rest() -> Iterator[Any]:
            opened = generators.read(self._opened_with)  # with the epoch that the wrapper has just set
            batches, problem = self._inner.resume(mark["loader"], lambda: generators.write(self._opened_with, opened))
            problems.append(problem)
            generators.write(self._states, mark["states"])
            stand_in = itertools.islice(itertools.cycle(self._first or [()]), self._per_item)
            return itertools.chain(stand_in, self._marking(batches))

        next(items := self._items(rest))
        return items, problems[0]

    def position(self) -> dict[str, Any]:
        if self._mark and not self._reads_ahead:
            self._take_mark()
        mark = self._mark and {"loader": self._mark[0], "states": generators.unpacked(self._mark[1])}
        return {"mark": mark, "first": self._first}

    def _items(self, batches: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        """The wrapper opens the loader when it is asked for its first item."""
        items = iter(self._wrapper)
        with self._driver.diverted(batches):
            first = [next(items, _END)]
        if first[0] is not _END:
            yield first.pop()
            yield from items

    def _marking(self, batches: Iterator[Any]) -> Iterator[Any]:
        self._driver.in_pass = True  # or the marks would hold the states after what the workers have prefetched
        self._take_mark()

        def read(count: int) -> Any:
            if count % self._per_item == 0 and self._reads_ahead:
                self._take_mark()
            batch = next(batches)
            if self._pads and len(self._first) < self._per_item:
                self._first = [*self._first, _plain(batch)]
            return batch

        return map(read, itertools.count())

    def _take_mark(self) -> None:
        self._mark = self._inner.position(), self._reader.states()


def _plain(batch: Any) -> Any:
    """A dispatcher's batches hold only tensors, but in containers of any class."""
    if isinstance(batch, Mapping):
        return {key: _plain(each) for key, each in batch.items()}
    return list(map(_plain, batch)) if isinstance(batch, list | tuple) else batch
