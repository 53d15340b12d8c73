"""Large files, hashed while they are written or read."""

import contextlib
import errno
import fcntl
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import xxhash

from pillion.store import files
from pillion.store.dtypes import Bytes
from pillion.store.threads import WORTH_A_THREAD, Threads

PAGE = 4096
BLOCK = 16 << 20
_READ_BLOCK = 8 << 20
_READERS = 3


def write(path: Path, blocks: Iterable[Bytes]) -> tuple[int, str]:
    """Write and sync the file. Returns its size and checksum."""
    digest = xxhash.xxh3_64()

    def hashed() -> Iterator[Bytes]:
        for block in blocks:
            for start in range(0, block.size, BLOCK):
                yield (piece := block[start : start + BLOCK])
                digest.update(piece.data)  # while the thread writes it

    with path.open("wb", buffering=0) as file, Threads(1) as thread:
        output = _Output(file.fileno())
        for _ in thread.map(output.append, hashed(), len):
            pass
        files.sync(file.fileno())
    return output.size, digest.hexdigest()


class _Output:
    """Whole pages go straight to the disk. Through the page cache they would cost a copy, and push out the dataset."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._direct: int = getattr(os, "O_DIRECT", 0)
        self.size = 0

    def append(self, data: Bytes) -> None:
        if self._direct and data.size >= WORTH_A_THREAD and not (self.size | data.ctypes.data) % PAGE:
            data = data[self._append_directly(data[: data.size - data.size % PAGE]) :]
        before = self.size
        while data.size:
            count = os.write(self._descriptor, data.data)
            self.size, data = self.size + count, data[count:]
        if before // BLOCK < self.size // BLOCK and hasattr(os, "posix_fadvise"):
            # Starts the disk on what is written so far, and gives back the page cache that it is done with.
            os.posix_fadvise(self._descriptor, 0, 0, os.POSIX_FADV_DONTNEED)

    def _append_directly(self, pages: Bytes) -> int:
        flags, count = fcntl.fcntl(self._descriptor, fcntl.F_GETFL), 0
        try:
            fcntl.fcntl(self._descriptor, fcntl.F_SETFL, flags | self._direct)
            count = os.write(self._descriptor, pages.data)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.EFAULT, errno.ENOTSUP):
                raise
            self._direct = 0  # not on this file system, or not from this memory
        fcntl.fcntl(self._descriptor, fcntl.F_SETFL, flags)
        self.size += count
        return count


def checksum(path: Path) -> str:
    """Reads through the page cache, from which a restore then takes the verified bytes."""
    digest = xxhash.xxh3_64()
    with files.explained("read", path), path.open("rb", buffering=0) as file, Threads(_READERS) as threads:
        size = os.fstat(file.fileno()).st_size
        buffers = np.empty((_READERS, min(size, _READ_BLOCK)), np.uint8)
        with contextlib.suppress(AttributeError, OSError):
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_SEQUENTIAL)

        def read(start: int) -> Bytes:
            buffer = buffers[start // _READ_BLOCK % _READERS, : size - start]
            return buffer[: read_into(file.fileno(), buffer, start)]

        for block in threads.map(read, range(0, size, _READ_BLOCK), lambda start: size - start):
            digest.update(block.data)
    return digest.hexdigest()


def matches_its_name(path: Path) -> bool:
    """The names of media, and of a mirror's pieces of journal, end in the checksum of their content."""
    named = re.search(r"-([0-9a-f]{16})$", path.stem)
    return not named or checksum(path) == named[1]


def read_into(descriptor: int, out: Bytes, start: int) -> int:
    """Returns the bytes read, which are fewer than asked for only at the end of the file."""
    done, view = 0, out.data
    while done < out.size and (count := os.preadv(descriptor, [view[done:]], start + done)):
        done += count
    return done
