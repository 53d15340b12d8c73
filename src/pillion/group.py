"""The ranks that train together. One process is a group of one."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

from pillion import errors

T = TypeVar("T")


class Group(Protocol):
    """Values are plain JSON data. Calls pair up by topic, in order, so each thread keeps to its own topics."""

    rank: int
    size: int

    def collect(self, topic: str, value: T) -> list[T]:
        """On rank 0, every rank's value in rank order. The others do not wait, and get an empty list."""

    def broadcast(self, topic: str, value: T) -> T:
        """Rank 0's value."""

    def exchange(self, numbers: Sequence[float], near: Any = None) -> list[Sequence[float]]:
        """Every rank's numbers, over the framework's fast path if it has one. For the training thread only.

        `near` is an array on the device that this rank trains on.
        """

    def hurry(self) -> None:
        """The process is about to end: from now on, a rank that falls silent is soon given up on."""

    def leave(self, reason: str) -> None:
        """Ranks that wait for this one get an error with the reason."""


class Solo:
    rank = 0
    size = 1

    def collect(self, topic: str, value: T) -> list[T]:
        return [value]

    def broadcast(self, topic: str, value: T) -> T:
        return value

    def exchange(self, numbers: Sequence[float], near: Any = None) -> list[Sequence[float]]:
        return [numbers]

    def hurry(self) -> None:
        pass

    def leave(self, reason: str) -> None:
        pass


class Channel(Protocol):
    """The key-value store that a framework's processes met through. It is safe to use from several threads."""

    rank: int
    size: int

    def put(self, key: str, value: bytes) -> None: ...

    def peek(self, key: str) -> bytes | None:
        """Does not wait."""

    def delete(self, key: str) -> None: ...

    def collectives_begun(self) -> int:
        """By this rank, among all ranks. 0 if the framework does not tell."""

    def exchange(self, numbers: Sequence[float], near: Any = None) -> list[Sequence[float]] | None:
        """None where the framework has no collective for it."""


def gather(group: Group, topic: str, value: T) -> list[T]:
    return group.broadcast(topic, group.collect(topic, value))


def together(group: Group, topic: str, each: Callable[[], Any], then: Callable[[list[Any]], T]) -> T:
    """Every rank does `each`, and rank 0 does `then` with the results. All get its value, or the first error."""
    if group.size == 1:
        return then([each()])
    outcome, own_error = _attempt(each, group.rank)
    outcomes = group.collect(topic, outcome)
    if group.rank == 0:
        outcome = next((failed for failed in outcomes if "error" in failed), {})
        if not outcome:
            outcome, own_error = _attempt(lambda: then([done["value"] for done in outcomes]), 0)
    outcome = group.broadcast(topic, outcome)
    if "error" not in outcome:
        return outcome["value"]
    if own_error and outcome["rank"] == group.rank:
        raise own_error
    raise _ERRORS.get(outcome["error"], errors.PillionError)(f"On rank {outcome['rank']}: {outcome['message']}")


def on_main(group: Group, topic: str, action: Callable[[], T]) -> T:
    return together(group, topic, lambda: None, lambda _: action())


def _attempt(action: Callable[[], Any], rank: int) -> tuple[dict[str, Any], Exception | None]:
    try:
        return {"value": action()}, None
    except Exception as error:
        return {"error": type(error).__name__, "message": str(error), "rank": rank}, error


_ERRORS = {kind.__name__: kind for kind in errors.PillionError.__subclasses__()}
