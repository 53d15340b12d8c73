"""The protocol of the ways to bring data to a position."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NamedTuple, Self

from pillion.frameworks.base import Loader
from pillion.frameworks.generators import Slots


def other_items(data: Any, what: str = "the data yields other items") -> str:
    """With the causes that can apply to such data."""
    causes = (
        "the data has changed; the code that builds it reads the weights; an index array is shuffled in place and not "
        "tracked"
    )
    if isinstance(data, Iterator):
        causes += (
            "; one iterator lives across epochs; an endless generator wraps a shuffling loader (pass the loader "
            "itself, as run.batches(loader, steps=N))"
        )
    return f"{what} than it did before the interruption. Likely causes: {causes}."


class Source(NamedTuple):
    """The data of one pass, and what has been found in it."""

    data: Any
    loader: Loader | None
    """Set if the data is a loader that pillion can drive."""
    has_workers: bool
    """Whether any loader in it has worker processes."""
    shared: Slots
    """The generators that both the loop and the data may draw from: the global and the tracked ones."""
    owned: Slots
    """The generators inside the data, by path."""
    fields: Slots
    """The counters and index lists of its samplers and streams, and the variables that its code writes."""
    carried: Slots
    """Those variables alone."""
    inner: tuple[str, Loader] | None
    """The path and the driver of the only loader in it, if pillion can drive that."""


class Feed(ABC):
    """Iterates one kind of data for one pass, and owns the saved form of its position in it."""

    method: ClassVar[str]
    """Its name in a checkpoint."""
    form: ClassVar[dict[str, Any]]
    """Of what `position` returns, as `store/forms.py` writes forms. A resume checks it before anything is restored."""
    skips_for_free: ClassVar[bool] = False
    """Whether it finds the end of data of known length without loading a sample."""

    @property
    def keeps_state(self) -> bool:
        """Whether a resume gets here without loading the pass again. Known once an item has been fetched."""
        return True

    @property
    def replays(self) -> bool:
        """Whether a resume from here gets the data's fields back by running its code, and so needs no copy of them."""
        return False

    @property
    def left(self) -> int | None:
        """The items still to come, where a resume has changed the length of the pass."""
        return None

    @classmethod
    @abstractmethod
    def of(cls, source: Source) -> Self | None:
        """None for data of another kind."""

    @abstractmethod
    def start(self) -> Iterator[Any]: ...

    @abstractmethod
    def position(self) -> dict[str, Any]: ...

    @abstractmethod
    def resume(self, position: dict[str, Any], rewind: Callable[[], None]) -> tuple[Iterator[Any], str | None]:
        """The items still to come, and the reason why they may be other ones, if there is one.

        The data is as it was when the pass opened, and `rewind` makes it so again.
        """
