"""Copies into staging memory that need not block the loop, because their sources cannot change."""

import bisect
import threading

import numpy as np

from pillion.errors import StorageError
from pillion.store.dtypes import Bytes
from pillion.store.pending import Pending
from pillion.store.streams import BLOCK

_POLL = 0.002


class _Copy:
    """Made once, by the first thread that needs it."""

    __slots__ = ("_lock", "_sample", "_source", "_target")

    def __init__(self, target: Bytes, source: Bytes) -> None:
        self._lock, self._target = threading.Lock(), target
        self._source: Bytes | None = source
        self._sample: bytes | None = _sample(source)

    def make(self) -> bool:
        """False if the source has been seen to change after all."""
        with self._lock:
            if self._source is not None:
                copy(self._target, self._source)
                self._sample = self._sample if _sample(self._source) == self._sample else None
                self._source = None
            return self._sample is not None

    def drop(self) -> None:
        with self._lock:
            self._source = None


copy = np.copyto


def _sample(block: Bytes) -> bytes:
    """Enough to notice a refill, as of the NumPy array whose memory `jax.device_put` has borrowed."""
    return block[:16].tobytes() + block[:: block.size // 16 | 1].tobytes()


class LateCopies:
    """One save's. They are added in the order of their places in the memory."""

    def __init__(self, memory: Bytes) -> None:
        self._memory = memory
        self._copies: list[_Copy] = []
        self._ends: list[int] = []
        self.source_changed = False
        self.transfers: list[Pending] = []
        """What devices are writing into the memory by themselves."""
        self.failure: str | None = None
        """Why one of those will never be whole."""

    def add(self, source: Bytes, start: int) -> None:
        for at in range(0, source.size, BLOCK):
            block = source[at : at + BLOCK]
            self._ends.append(start + at + block.size)
            self._copies.append(_Copy(self._memory[start + at : self._ends[-1]], block))

    def watch_transfers(self, abandoned: threading.Event) -> None:
        """On the save's thread, which must not ask a device. It learns of a failure when the training thread does."""
        while not all(each.is_safe_to_read() for each in self.transfers):
            if abandoned.wait(_POLL):
                return
        self.finish_transfers()

    def finish_transfers(self) -> None:
        """Afterwards no device writes to the memory. Two threads may call it at once."""
        for each in self.transfers:
            try:
                each.read()
            except Exception as error:
                self.failure = str(error).partition("\n")[0] or repr(error)
        self.transfers = []

    def read(self, start: int, stop: int) -> Bytes:
        """That stretch of the memory, with all copies into it made."""
        if self.transfers or self.failure:
            raise StorageError(f"A checkpoint was dropped, since the state did not leave its device ({self.failure}).")
        first, last = bisect.bisect_right(self._ends, start), bisect.bisect_left(self._ends, stop)
        for each in self._copies[first : last + 1]:
            if not each.make():
                self.source_changed = True
                raise StorageError(
                    "A checkpoint was dropped, since an array changed behind its framework's back, as after "
                    "jax.device_put of a NumPy array that is refilled. From now on, all arrays are copied at once."
                )
        return self._memory[start:stop]

    def drop(self) -> None:
        """The save is over, perhaps unfinished. Let go of the sources, and write to the memory no more."""
        for each in self._copies:
            each.drop()
        self._copies, self._ends, self._memory = [], [], np.empty(0, np.uint8)
