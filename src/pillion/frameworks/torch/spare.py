"""Saves through a CUDA device's spare memory: the loop waits for a copy within the device, and not for the bus.

The memory is taken from torch's allocator on a side stream, and freed as soon as the copies out of it are queued.
The allocator hands a freed block only to later work on the same stream. When the script runs short, it returns the
block to CUDA, which first waits for the copies. So the script can have it back at any moment, with no help from here.
"""

import contextlib
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch

from pillion.frameworks.torch import cuda, mailbox, tensors
from pillion.store.dtypes import Bytes
from pillion.store.pending import Pending

_LEFT_FREE = 1 / 8
"""Of the device, for those that cannot take memory back from torch: NCCL, cuBLAS, other processes."""
_ALIGNMENT = 16  # of the widest dtype
_SMALLEST_COPY, _MOST_COPIES = 16 << 20, 128
"""A long transfer is cut up, so that the script's own copies can get a turn, but not so finely as to fill the queue."""


class _Block(NamedTuple):
    size: int
    freed: int
    """The bytes that the allocator had returned to CUDA by then. Until that changes, it still has the block."""


_last_blocks: dict[torch.device, _Block] = {}


def fitting(arrays: Sequence[torch.Tensor]) -> list[int]:
    rooms = {device: _room(device) for device in {array.device for array in arrays if array.is_cuda}}
    found = []
    for index, array in enumerate(arrays if rooms else ()):
        if (left := rooms.get(array.device, 0) - array.nbytes - _ALIGNMENT) >= 0:
            rooms[array.device] = left
            found.append(index)
    return found


def _room(device: torch.device) -> int:
    if torch.cuda.get_allocator_backend() != "native":  # another may not give a freed block back when it is needed
        return 0
    (free, total), reserved = torch.cuda.mem_get_info(device), _reserved(device)
    room = free - (reserved["peak"] - reserved["current"]) - int(total * _LEFT_FREE)
    if (last := _last_blocks.get(device)) and last.freed == reserved["freed"]:
        if room >= -total * _LEFT_FREE / 2:  # not 0, which the allocator's rounding of the block can cross
            return max(room, last.size)
        torch.cuda.empty_cache()  # the script or a neighbour has grown since
        del _last_blocks[device]
    return room


def _reserved(device: torch.device) -> dict[str, int]:
    found: dict[str, int] = torch.cuda.memory_stats_as_nested_dict(device)["reserved_bytes"]["all"]
    return found


def copy_out(arrays: Sequence[torch.Tensor], starts: Sequence[int], memory: Bytes) -> list[Pending]:
    placed: dict[torch.device, list[tuple[torch.Tensor, int]]] = defaultdict(list)
    for array, start in zip(arrays, starts, strict=True):
        placed[array.device].append((tensors.copyable(array), start))
    try:
        spares = [_Spare(device, own, memory) for device, own in placed.items()]
    except torch.OutOfMemoryError as error:  # another process was quicker, or this one has a limit
        raise MemoryError from error
    # The host waits before and after, since the script may write its state on any stream.
    with torch.no_grad(), cuda.side_streams(placed):
        for spare in spares:
            spare.fill()
    try:
        return [spare.drain() for spare in spares]
    except BaseException:  # a copy that nobody waits for could land in the next save
        for device in placed:
            with contextlib.suppress(RuntimeError):
                torch.cuda.synchronize(device)
        raise


class _Spare:
    """One block on one device. Arrays that lie side by side on the host do so here too, and leave together."""

    def __init__(self, device: torch.device, placed: Sequence[tuple[torch.Tensor, int]], memory: Bytes) -> None:
        self._stream, size = cuda.side_stream(device), sum(array.nbytes + _ALIGNMENT for array, _ in placed)
        with torch.cuda.stream(self._stream):
            self._block = block = torch.empty(size, dtype=torch.uint8, device=device)
        _last_blocks[device] = _Block(size, _reserved(device)["freed"])
        self._fills: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._drains: list[tuple[torch.Tensor, torch.Tensor]] = []
        host, longest, at = torch.from_numpy(memory), max(_SMALLEST_COPY, size // _MOST_COPIES), 0
        for start, neighbours in _side_by_side(placed):
            first = at = at + (start - at) % _ALIGNMENT
            for array in neighbours:
                self._fills.append((block[at : at + array.nbytes].view(array.dtype).view(array.shape), array))
                at += array.nbytes
            target, source = host[start : start + at - first], block[first:at]
            self._drains += zip(target.split(longest), source.split(longest), strict=True)

    def fill(self) -> None:
        for target, array in self._fills:
            target.copy_(array, non_blocking=True)

    def drain(self) -> Pending:
        with torch.cuda.stream(self._stream):
            for target, source in self._drains:
                target.copy_(source, non_blocking=True)
            return mailbox.send(self._block[:0])  # only a flag, which follows the bytes


def _side_by_side(placed: Sequence[tuple[torch.Tensor, int]]) -> list[tuple[int, list[torch.Tensor]]]:
    """By their start. A transfer must not bridge a gap, where another array may lie."""
    found: list[tuple[int, list[torch.Tensor]]] = []
    end = -1
    for array, start in placed:
        if start != end:
            found.append((start, []))
        found[-1][1].append(array)
        end = start + array.nbytes
    return found
