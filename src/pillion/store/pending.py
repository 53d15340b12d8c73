"""Values that a device is still computing. They travel through the loop and into the journal without a wait."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any


class Pending:  # no ABC, whose `isinstance` is slow
    """A number, an array or a structure of them that may not have reached the host yet."""

    __slots__ = ()

    @abstractmethod
    def ready(self) -> bool:
        """Whether `read` would return without a wait. Safe from any thread."""

    @abstractmethod
    def read(self) -> Any:
        """Waits for it. Raises RuntimeError if the device has failed."""

    def is_safe_to_read(self) -> bool:
        """From one of pillion's threads. False while that would speak to a device which forbids it."""
        return True

    def __float__(self) -> float:
        return float(self.read())


class Derived(Pending):
    """A function of other values, some of them pending."""

    __slots__ = ("_compute", "_result", "_sources")

    def __init__(self, compute: Callable[..., Any], sources: tuple[Any, ...]) -> None:
        self._compute, self._sources = compute, sources
        self._result: list[Any] = []

    def ready(self) -> bool:
        return bool(self._result) or all(map(is_ready, self._sources))

    def read(self) -> Any:
        self._result = self._result or [self._compute(*map(read, self._sources))]
        return self._result[0]

    def is_safe_to_read(self) -> bool:
        return all(map(is_safe_to_read, self._sources))


def derive(compute: Callable[..., Any], *sources: Any) -> Any:
    """`compute(*sources)`: at once if all are at hand, and otherwise on the thread that first reads it.

    >>> derive(max, 1.0, 2.0)
    2.0
    """
    for each in sources:
        if isinstance(each, Pending):
            return Derived(compute, sources)
    return compute(*sources)


def read(value: Any) -> Any:
    return value.read() if isinstance(value, Pending) else value


def is_ready(value: Any) -> bool:
    return not isinstance(value, Pending) or value.ready()


def is_safe_to_read(value: Any) -> bool:
    return not isinstance(value, Pending) or value.is_safe_to_read()
