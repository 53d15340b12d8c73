"""The memory that a save copies into. It is reused and touched ahead of time: page faults cost more than the copy."""

import contextlib
import ctypes
import mmap
import sys
import threading
from collections.abc import Callable
from pathlib import Path

import numpy as np
import psutil

from pillion.store.dtypes import Bytes
from pillion.store.late import LateCopies

_TOUCH_AT_ONCE = 8 << 20
_MADV_WIPEONFORK = 18
_CGROUPS = {
    "": ("sys/fs/cgroup", "memory.max", ("anon", "shmem")),
    "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes", ("total_rss", "total_shmem")),
}
"""Version 2 and version 1: the mount, the limit, and the uses that the kernel cannot take back."""

Pin = Callable[[Bytes], Callable[[], None]]
"""Page-locks memory for a device, and returns the call that undoes it."""


class StagingMemory:
    def __init__(self, ranks_on_host: int = 1) -> None:
        self._ranks_on_host = ranks_on_host
        self._mapping: mmap.mmap | None = None
        self._memory: Bytes = np.empty(0, np.uint8)
        self._touched = 0
        self._late = LateCopies(np.empty(0, np.uint8))
        self._unpin: Callable[[], None] | None = None
        self._toucher: threading.Thread | None = None
        self._stop_touching = threading.Event()
        self.may_copy_late = True

    def prepare(self, size: int, pin: Pin | None = None) -> None:
        """Get ready for a save of this many bytes. Pages are touched in the background, and pinned at a later call.

        Pinning is a call to the device, which from the background would break a graph that the script is capturing.
        """
        if size <= self._memory.size <= self._touched:
            self._pin(pin)
        elif size > self._memory.size and self._grow(size):
            toucher = threading.Thread(target=self._touch, name="pillion-staging", daemon=True)
            with contextlib.suppress(RuntimeError):  # with no thread to be had, the first save is just slower
                toucher.start()
                self._toucher = toucher

    def reserve(self, size: int, pin: Pin | None = None) -> tuple[Bytes, LateCopies] | None:
        """Room that starts on a page, or None where memory is lacking. The save before this one is over."""
        self._settle()
        if size > self._memory.size and not self._grow(size):
            return None
        self._pin(pin)
        self._late = LateCopies(self._memory)
        self._touched = max(self._touched, size)
        return self._memory, self._late

    def finish_transfers(self) -> None:
        """On the training thread, before it waits for a save: no other can find out that a device has failed."""
        self._late.finish_transfers()

    def release(self) -> None:
        self._settle()
        if self._unpin:
            self._unpin()
        self._mapping, self._memory, self._unpin, self._touched = None, np.empty(0, np.uint8), None, 0

    def _grow(self, size: int) -> bool:
        mapping, touched = self._mapping, self._touched
        self.release()
        size += min(size // 16, 64 << 20) + (1 << 16)  # headroom for state that grows a little with each save
        if size - touched > 0.8 * available_memory() / self._ranks_on_host:  # all grow at the same moment
            return False
        if not (mapping and _extend(mapping, size)):
            try:
                mapping, touched = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS), 0
            except OSError:
                return False
        if sys.platform == "linux":
            # Without the second, each fork of a loader worker would turn every page copy-on-write again.
            for advice in (mmap.MADV_HUGEPAGE, _MADV_WIPEONFORK):
                with contextlib.suppress(OSError):
                    mapping.madvise(advice)
        self._mapping, self._memory, self._touched = mapping, np.frombuffer(mapping, np.uint8), touched
        return True

    def _touch(self) -> None:
        while self._touched < self._memory.size:
            if self._stop_touching.is_set():
                return
            stop = min(self._touched + _TOUCH_AT_ONCE, self._memory.size)
            self._memory[self._touched : stop : mmap.PAGESIZE] = 0
            self._touched = stop

    def _pin(self, pin: Pin | None) -> None:
        if pin and not self._unpin and self._memory.size:
            self._unpin = pin(self._memory)

    def _settle(self) -> None:
        self.finish_transfers()
        self._late.drop()
        self.may_copy_late &= not (self._late.source_changed or self._late.failure)
        if self._toucher:
            self._stop_touching.set()
            self._toucher.join()
            self._stop_touching.clear()
            self._toucher = None


def advise_huge_pages(address: int, size: int) -> None:
    """For new memory that is about to be filled: with small pages, the faults take longer than the copy."""
    if sys.platform == "linux" and size >= 2 << 20:
        start = ctypes.c_void_p(address + -address % mmap.PAGESIZE)
        ctypes.CDLL(None).madvise(start, ctypes.c_size_t(size - mmap.PAGESIZE), mmap.MADV_HUGEPAGE)


def _extend(mapping: mmap.mmap, size: int) -> bool:
    """Keeps the pages that are touched already. It takes Linux, and that no view of the memory is left."""
    try:
        mapping.resize(size)
    except (BufferError, OSError, SystemError, AttributeError):
        return False
    return True


def available_memory(root: Path = Path("/")) -> int:
    """What the machine has free, or less under the limit of a container or a SLURM job."""
    free: int = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if version := _CGROUPS.get("memory" if "memory" in controllers.split(",") else controllers):
                mount, limit, used = version
                # A container sees its own group at the top of the mount, under whatever path it is listed.
                for group in (root / mount / each.relative_to("/") for each in (Path(path), *Path(path).parents)):
                    with contextlib.suppress(OSError, ValueError, KeyError):
                        usage = dict(each.split() for each in (group / "memory.stat").read_text().splitlines())
                        free = min(free, int((group / limit).read_text()) - sum(int(usage[each]) for each in used))
    return free
