"""Standard safetensors files, streamed from and into memory that the caller owns.

The safetensors library wants whole arrays that it copies, ignores NumPy's strides and cannot hash while it writes.
"""

import json
import math
import os
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import xxhash

from pillion.errors import CorruptCheckpoint
from pillion.store import dtypes, files
from pillion.store.dtypes import Bytes

SUFFIX = ".safetensors"
MAX_HEADER = 100_000_000
_BLOCK = 1 << 22
_ADVISE_EVERY = 1 << 25


@dataclass(slots=True)
class Tensor:
    """One entry of a file to be written."""

    key: str
    dtype: str
    shape: tuple[int, ...]
    data: Callable[[], Bytes]
    """Called when the bytes are due, so that a save without staging memory holds one array at a time."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * dtypes.numpy_dtype(self.dtype).itemsize


def write(path: Path, tensors: Sequence[Tensor], metadata: dict[str, str] | None = None) -> tuple[int, str]:
    """Write and sync the file. Returns its size and checksum."""
    # Wide types first keeps every tensor aligned without gaps, which the format forbids.
    ordered = sorted(tensors, key=lambda tensor: -dtypes.numpy_dtype(tensor.dtype).itemsize)
    header = _header(ordered, metadata)
    digest, unadvised = xxhash.xxh3_64(header), 0
    with path.open("wb", buffering=1 << 20) as file:
        file.write(header)
        for tensor in ordered:
            data = tensor.data().data
            for start in range(0, len(data), _BLOCK):
                block = data[start : start + _BLOCK]
                digest.update(block)
                file.write(block)
                if (unadvised := unadvised + len(block)) >= _ADVISE_EVERY and hasattr(os, "posix_fadvise"):
                    # Starts the disk on what is written so far, and gives back the page cache that it is done with.
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                    unadvised = 0
        file.flush()
        files.sync(file.fileno())
        return file.tell(), digest.hexdigest()


def checksum(path: Path) -> str:
    digest, block = xxhash.xxh3_64(), memoryview(bytearray(1 << 20))
    with path.open("rb", buffering=0) as file:
        while count := file.readinto(block):
            digest.update(block[:count])
    return digest.hexdigest()


class TensorFile:
    """An open file. It stays readable when the run prunes its checkpoint."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file = path.open("rb", buffering=0)
        try:
            (length,) = struct.unpack("<Q", self._file.read(8))
            if length > MAX_HEADER:
                raise ValueError(length)
            self.header = json.loads(self._file.read(length))
        except (struct.error, ValueError, RecursionError):
            self.close()
            raise CorruptCheckpoint(f"{path} is not a safetensors file. Restore it from a copy.") from None
        self._data_start = 8 + length

    def read_into(self, key: str, out: Bytes) -> None:
        try:
            start, end = (int(offset) for offset in self.header[key]["data_offsets"])
        except (KeyError, TypeError, ValueError, OverflowError):
            start, end = -1, -1
        done, view = 0, out.data
        if 0 <= start < 1 << 62 and end - start == out.size:
            with files.explained("read", self.path):
                while done < out.size and (
                    count := os.preadv(self._file.fileno(), [view[done:]], self._data_start + start + done)
                ):
                    done += count
            if done == out.size:
                return
        raise CorruptCheckpoint(f"{self.path} does not hold all of the array {key!r}. Restore it from a copy.")

    def close(self) -> None:
        self._file.close()


def _header(tensors: Sequence[Tensor], metadata: dict[str, str] | None) -> bytes:
    entries: dict[str, object] = {"__metadata__": metadata} if metadata else {}
    offset = 0
    for tensor in tensors:
        dtype, shape = dtypes.as_safetensors(tensor.dtype, tensor.shape)
        entries[tensor.key] = {
            "dtype": dtype,
            "shape": shape,
            "data_offsets": (offset, offset := offset + tensor.nbytes),
        }
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text
