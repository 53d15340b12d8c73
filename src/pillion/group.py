"""The ranks that train together. One process is a group of one."""

from typing import Protocol, TypeVar

T = TypeVar("T")


class Group(Protocol):
    rank: int
    size: int

    def gather(self, topic: str, value: T) -> list[T]:
        """Every rank's value, in rank order. Calls pair up per topic, so each thread uses its own topics."""

    def broadcast(self, topic: str, value: T) -> T:
        """Rank 0's value."""


class Solo:
    rank = 0
    size = 1

    def gather(self, topic: str, value: T) -> list[T]:
        return [value]

    def broadcast(self, topic: str, value: T) -> T:
        return value
