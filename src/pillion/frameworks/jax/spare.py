"""A device's spare memory, and saves through it: the next step may donate the arrays while their copies leave."""

import math
import threading
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from pillion.frameworks.jax.arrays import copy_on_device, raw
from pillion.store.dtypes import Bytes, as_bytes
from pillion.store.pending import Pending

_USABLE = 0.8
"""Of a device's limit. Fragments make an allocation fail before all is taken."""


def fitting(arrays: Sequence[jax.Array]) -> list[int]:
    rooms = {device: _room(device) for device in jax.local_devices()}
    found = []
    for index, array in enumerate(map(_local, arrays) if any(rooms.values()) else ()):
        sharding, size = array.sharding, _bytes_on_each_device(array)
        if sharding.memory_kind == "device" and all(rooms.get(each, 0) >= size for each in sharding.device_set):
            rooms.update({each: rooms[each] - size for each in sharding.device_set})
            found.append(index)
    return found


def crowding(arrays: Mapping[str, jax.Array]) -> list[str]:
    donated = {name: array for name, array in arrays.items() if array.is_deleted()}
    sizes: Counter[Any] = Counter()
    for array in donated.values():
        sizes.update(dict.fromkeys(array.sharding.addressable_devices, _bytes_on_each_device(array)))
    for device, size in sizes.items():
        stats = device.memory_stats() or {}
        if stats.get("peak_bytes_in_use", 0) + size > _USABLE * stats.get("bytes_limit", math.inf):
            return list(donated)
    return []


def _bytes_on_each_device(array: jax.Array) -> int:
    return math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize


def _room(device: Any) -> int:
    """Half of what XLA's pool has never needed, since it cannot take a copy back. A CPU has no pool."""
    stats = device.memory_stats() or {}
    return max(int(stats.get("pool_bytes", 0) - stats.get("peak_bytes_in_use", 0)), 0) // 2


def _local(array: jax.Array) -> jax.Array:
    """Of one that all processes have whole, this one's replica: the others may have no room, and make no copy."""
    return raw(array) if array.is_fully_addressable else raw(array).addressable_data(0)


def copy_out(arrays: Sequence[jax.Array], starts: Sequence[int], memory: Bytes) -> list[Pending]:
    try:
        copies = [copy_on_device(_local(array)) for array in arrays]
    except (RuntimeError, ValueError) as error:  # no room after all, or a mesh is set that an array is not on
        raise MemoryError from error
    for copy in copies:
        copy.copy_to_host_async()
    return [_Transfer(copies, starts, memory)]


class _Transfer(Pending):
    """XLA's own threads make it. A reader only waits for them, and hears of a failure."""

    __slots__ = ("_copies", "_lock", "_memory", "_starts")

    def __init__(self, copies: list[Any], starts: Sequence[int], memory: Bytes) -> None:
        self._copies, self._starts, self._memory, self._lock = copies, starts, memory, threading.Lock()

    def ready(self) -> bool:
        return not self._copies

    def read(self) -> None:
        with self._lock:
            for index in range(len(self._copies)):  # first, so that the device has its memory back soon
                self._copies[index] = np.asarray(self._copies[index])
            while self._copies:
                data, start = as_bytes(self._copies[-1]), self._starts[len(self._copies) - 1]
                self._memory[start : start + data.size] = data
                self._copies.pop()
