"""The memory that a save copies into. It is reused and touched ahead of time: page faults cost more than the copy."""

import contextlib
import mmap
import sys
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import psutil

from pillion.store.dtypes import Bytes

_ALIGNMENT = 64
_TOUCH_AT_ONCE = 32 << 20
_MADV_WIPEONFORK = 18

Pin = Callable[[Bytes], Callable[[], None]]
"""Page-locks memory for a device, and returns the call that undoes it."""


def footprint(sizes: Sequence[int]) -> int:
    return sum(size + -size % _ALIGNMENT for size in sizes)


class Staging:
    def __init__(self) -> None:
        self._memory: Bytes = np.empty(0, np.uint8)
        self._unpin: Callable[[], None] | None = None
        self._toucher: threading.Thread | None = None
        self._stop_touching = threading.Event()

    def prepare(self, sizes: Sequence[int], pin: Pin | None = None) -> None:
        """Get ready, in the background, for a save of arrays of these sizes."""
        if footprint(sizes) > self._memory.size and self._grow(footprint(sizes)):
            self._toucher = threading.Thread(target=self._touch, args=(pin,), name="pillion-staging", daemon=True)
            self._toucher.start()

    def slices(self, sizes: Sequence[int], pin: Pin | None = None) -> list[Bytes] | None:
        """Room for each array, or None where memory is lacking."""
        self._settle()
        if footprint(sizes) > self._memory.size and not self._grow(footprint(sizes)):
            return None
        self._pin(pin)
        found, offset = [], 0
        for size in sizes:
            found.append(self._memory[offset : offset + size])
            offset += size + -size % _ALIGNMENT
        return found

    def release(self) -> None:
        self._settle()
        if self._unpin:
            self._unpin()
        self._memory, self._unpin = np.empty(0, np.uint8), None

    def _grow(self, size: int) -> bool:
        self.release()
        size += min(size // 16, 64 << 20) + (1 << 16)  # headroom for state that grows a little with each save
        if size > 0.8 * available_memory():
            return False
        try:
            mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        except OSError:
            return False
        if sys.platform == "linux":
            # Without the second, each fork of a loader worker would turn every page copy-on-write again.
            for advice in (mmap.MADV_HUGEPAGE, _MADV_WIPEONFORK):
                with contextlib.suppress(OSError):
                    mapping.madvise(advice)
        self._memory = np.frombuffer(mapping, np.uint8)
        return True

    def _touch(self, pin: Pin | None) -> None:
        for start in range(0, self._memory.size, _TOUCH_AT_ONCE):
            if self._stop_touching.is_set():
                return
            self._memory[start : start + _TOUCH_AT_ONCE : mmap.PAGESIZE] = 0
        self._pin(pin)

    def _pin(self, pin: Pin | None) -> None:
        if pin and not self._unpin and self._memory.size:
            self._unpin = pin(self._memory)

    def _settle(self) -> None:
        if self._toucher:
            self._stop_touching.set()
            self._toucher.join()
            self._stop_touching.clear()
            self._toucher = None


def available_memory() -> int:
    """What the machine has free, or less under the limit of a container or a SLURM job."""
    free: int = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError, StopIteration):
        with open("/proc/self/cgroup") as groups:
            own = Path("/sys/fs/cgroup" + next(line[3:].strip() for line in groups if line.startswith("0::")))
        for group in (own, *own.parents):
            with contextlib.suppress(OSError, ValueError, KeyError):
                usage = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
                free = min(free, int((group / "memory.max").read_text()) - int(usage["anon"]) - int(usage["shmem"]))
    return free
