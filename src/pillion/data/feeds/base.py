"""The protocol of the ways to bring data to a position."""

from collections.abc import Callable, Iterator
from typing import Any, Protocol

LIKELY_CAUSES = (
    "Likely causes: the data has changed; the code before run.batches reads the weights; an index array is shuffled "
    "in place and not tracked; one iterator lives across epochs; or an endless generator wraps a shuffling loader "
    "(pass the loader itself, as run.batches(loader, steps=N))."
)
OTHER_ITEMS = f"the data yields other items than it did before the interruption. {LIKELY_CAUSES}"


class Feed(Protocol):
    method: str

    def start(self) -> Iterator[Any]: ...

    def resume(self, position: dict[str, Any], rewind: Callable[[], None]) -> tuple[Iterator[Any], str | None]:
        """The items still to come, and the reason why they may be other ones, if there is one.

        The data is as it was when the pass opened, and `rewind` makes it so again.
        """

    def position(self) -> dict[str, Any]: ...
