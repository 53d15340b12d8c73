"""What `run.steps`, `run.epochs` and `run.batches` hand to a `for` statement."""

import weakref
from collections.abc import Callable, Generator, Iterator
from typing import Any, Generic, TypeVar

from pillion.run.cursor import Budget
from pillion.run.loop.loop import END, Batches, Loop

T = TypeVar("T")


class Iterators:
    """Makes the generators that drive a `Loop`, and closes those that the script has left and still holds."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._made: list[weakref.ref[Generator[Any, None, None]]] = []

    def over(self, budget: Budget, batches: Batches | None = None) -> Generator[Any, None, None]:
        generator = self._drive(budget, batches)
        self._made = [*(each for each in self._made if each()), weakref.ref(generator)]
        return generator

    def close_held(self) -> None:
        """At `break`, Python closes a generator only if no variable or wrapper refers to it."""
        for reference in reversed(self._made):
            if (generator := reference()) and generator.gi_suspended:
                generator.close()

    def _drive(self, budget: Budget, batches: Batches | None) -> Generator[Any, None, None]:
        loop, has_inner_loops = self._loop, budget.loop == "epochs"
        if not loop.begin_loop(budget, batches):
            return
        try:
            while (item := loop.begin_step()) is not END:
                try:
                    yield item
                finally:
                    if has_inner_loops:
                        self.close_held()
                del item  # or the last batch would live on while the next is loaded
                loop.end_step()
        except BaseException:  # `break` arrives as GeneratorExit, and so does an exception in the loop's body
            loop.end_loop(early=True)
            raise
        loop.end_loop()


class Steps(Generic[T]):
    """What `run.steps`, `run.epochs` and `run.batches` return.

    It keeps no reference to the generator that it gives a `for`, so `break` closes that even under a progress bar.
    """

    def __init__(self, begin: Callable[[], Generator[T, None, None]]) -> None:
        self._begin = begin
        self._stepped: Generator[T, None, None] | None = None

    def __iter__(self) -> Iterator[T]:
        return self._stepped or self._begin()

    def __next__(self) -> T:
        self._stepped = self._stepped or self._begin()
        return next(self._stepped)
