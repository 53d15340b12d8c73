"""Threads for work that lets go of the interpreter: reading, writing, hashing and copying."""

import collections
import functools
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self, TypeVar

T = TypeVar("T")
R = TypeVar("R")

CORES = min(8, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1)
"""More add little where memory is the limit, and the machine has other ranks and loader workers to run."""
WORTH_A_THREAD = 1 << 20
"""Below this many bytes, handing work over costs more than doing it."""


class Threads:
    """A pool that starts its threads when first needed, and does the work itself where none can be had."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._pool = ThreadPoolExecutor(count, "pillion-worker")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def start(self, function: Callable[..., R], *arguments: Any) -> Callable[[], R]:
        """Returns the call that waits for the result."""
        outcome: Future[R] = Future()
        unclaimed = [(functools.partial(function, *arguments), outcome)]
        try:
            self._pool.submit(_run_once, unclaimed)
        except RuntimeError:  # at the limit of threads the job is queued all the same; as Python exits it is not
            _run_once(unclaimed)
        return outcome.result

    def map(self, function: Callable[[T], R], items: Iterable[T], size: Callable[[T], int]) -> Iterator[R]:
        """In order, and with no more items in hand than there are threads. `size` gives an item's bytes."""
        pending: collections.deque[Callable[[], R]] = collections.deque()
        for item in items:
            if len(pending) == self._count:
                yield pending.popleft()()
            if size(item) >= WORTH_A_THREAD:
                pending.append(self.start(function, item))
            elif pending:
                pending.append(_at_once(function, item))
            else:
                yield function(item)
        while pending:
            yield pending.popleft()()


def _run_once(unclaimed: list[Any]) -> None:
    try:
        job, outcome = unclaimed.pop()
    except IndexError:
        return
    try:
        outcome.set_result(job())
    except BaseException as error:
        outcome.set_exception(error)
        del outcome  # or the error's traceback would lead back to it


def _at_once(function: Callable[..., R], *arguments: Any) -> Callable[[], R]:
    result = function(*arguments)
    return lambda: result
