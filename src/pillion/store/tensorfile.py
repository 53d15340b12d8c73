"""Standard safetensors files, streamed from and into memory that the caller owns.

The safetensors library wants whole arrays that it copies, ignores NumPy's strides and cannot hash while it writes.
"""

import functools
import itertools
import json
import math
import struct
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from json.encoder import encode_basestring_ascii as quoted
from pathlib import Path

import numpy as np

from pillion.errors import CorruptCheckpoint
from pillion.store import dtypes, files, limits, streams
from pillion.store.dtypes import Bytes
from pillion.store.threads import CORES, WORTH_A_THREAD, Threads

SUFFIX = ".safetensors"


@dataclass(slots=True)
class Tensor:
    """One entry of a file to be written."""

    key: str
    dtype: str
    shape: tuple[int, ...]
    data: Callable[[], Bytes]
    """Called when the bytes are due, so that few arrays are held at a time."""


def write(path: Path, tensors: Sequence[Tensor], metadata: dict[str, str] | None = None) -> tuple[int, str]:
    """Write and sync the file. Returns its size and checksum."""
    ordered = sorted(tensors, key=lambda tensor: place(tensor.dtype))
    first = header(((each.key, each.dtype, each.shape) for each in ordered), metadata)
    return streams.write(path, itertools.chain([first], (each.data() for each in ordered)))


@functools.cache
def place(dtype: str) -> tuple[int, str]:
    """Sorts tensors into a file. Wide types first keeps each one aligned without gaps, which the format forbids."""
    return -dtypes.numpy_dtype(dtype).itemsize, dtype


def header(entries: Iterable[tuple[str, str, tuple[int, ...]]], metadata: dict[str, str] | None = None) -> Bytes:
    """For tensors with these keys, dtypes and shapes, whose bytes follow it in this order."""
    members = ['"__metadata__":' + json.dumps(metadata, separators=(",", ":"))] if metadata else []
    offset = 0
    for key, dtype, shape in entries:
        description, size = _description(dtype, shape)
        members.append(f'{quoted(key)}:{{{description},"data_offsets":[{offset},{(offset := offset + size)}]}}')
    text = f"{{{','.join(members)}}}".encode()
    # Large data starts on a page, so that it can bypass the page cache. 4096, so that every machine writes the same.
    text += b" " * (-(8 + len(text)) % (4096 if offset >= WORTH_A_THREAD else 8))
    limits.require_size(len(text), limits.RECORD_BYTES)
    return np.frombuffer(struct.pack("<Q", len(text)) + text, np.uint8)


@functools.lru_cache(1024)
def _description(dtype: str, shape: tuple[int, ...]) -> tuple[str, int]:
    code, stored_shape = dtypes.as_safetensors(dtype, shape)
    size = math.prod(shape) * dtypes.numpy_dtype(dtype).itemsize
    return f'"dtype":"{code}","shape":[{",".join(map(str, stored_shape))}]', size


class TensorFile:
    """An open file. It stays readable when the run prunes its checkpoint."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file = path.open("rb", buffering=0)
        self._threads = Threads(CORES)
        try:
            (length,) = struct.unpack("<Q", self._file.read(8))
            limits.require_size(length, limits.RECORD_BYTES)
            self.header = json.loads(self._file.read(length))
        except (struct.error, ValueError, RecursionError):
            self.close()
            raise CorruptCheckpoint(f"{path} is not a safetensors file. Restore it from a copy.") from None
        self._data_start = 8 + length

    def read_into(self, key: str, out: Bytes) -> None:
        try:
            start, end = map(int, self.header[key]["data_offsets"])
        except (KeyError, TypeError, ValueError, OverflowError):
            start, end = -1, -1
        if not (0 <= start < 1 << 62 and end - start == out.size == self._read(out, self._data_start + start)):
            raise CorruptCheckpoint(f"{self.path} does not hold all of the array {key!r}. Restore it from a copy.")

    def close(self) -> None:
        self._threads.close()
        self._file.close()

    def _read(self, out: Bytes, start: int) -> int:
        descriptor, stride = self._file.fileno(), max(-(-out.size // CORES), WORTH_A_THREAD)
        with files.explained("read", self.path):
            others = [
                self._threads.start(streams.read_into, descriptor, out[at : at + stride], start + at)
                for at in range(stride, out.size, stride)
            ]
            return streams.read_into(descriptor, out[:stride], start) + sum(wait() for wait in others)
