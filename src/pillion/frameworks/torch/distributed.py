"""torch.distributed: the store that the ranks met through, and DTensors as the chunks that each rank holds."""

import math
import sys
import uuid
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from pillion.errors import Untrackable
from pillion.frameworks.base import Shard
from pillion.frameworks.torch import internals

_MOST_BYTES = 4 << 20  # the store refuses values above 8 MB


class StoreChannel:
    def __init__(self) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self._store = _own_connection(internals.default_store())

    def put(self, key: str, value: bytes) -> None:
        *earlier, last = [value[start : start + _MOST_BYTES] for start in range(0, len(value), _MOST_BYTES)]
        for index, piece in enumerate(earlier):
            self._store.set(f"{key}#{index}", piece)
        self._store.set(key, b"%d:%s" % (len(earlier), last))

    def peek(self, key: str) -> bytes | None:
        # Unlike `check` and then `get`, this cannot block on a key that is deleted in between.
        found = self._store.compare_set(key, "?", "?")
        if found == b"?":
            return None
        count, _, last = found.partition(b":")
        return b"".join(self._store.get(f"{key}#{index}") for index in range(int(count))) + last

    def delete(self, key: str) -> None:
        self._store.delete_key(key)
        index = 0
        while self._store.check([f"{key}#{index}"]):  # a FileStore's `delete_key` is true for any key
            self._store.delete_key(f"{key}#{index}")
            index += 1

    def exchange(self, numbers: Sequence[float]) -> list[Sequence[float]] | None:
        device = "cpu" if "gloo" in dist.get_backend() else torch.accelerator.current_accelerator()
        table = torch.zeros(self.size, len(numbers), dtype=torch.float64, device=device)
        table[self.rank] = torch.tensor(numbers, dtype=torch.float64)
        dist.all_reduce(table)
        return table.tolist()


def _own_connection(store: Any) -> Any:
    """torch holds the default one while it waits for a new process group."""
    if hasattr(store, "clone"):
        return store.clone()
    # Before torch 2.8. A store does not tell its prefix, so the ranks agree on a new one under it.
    c10d: Any = dist  # its annotations leave out the stores
    prefix = store.compare_set("pillion/prefix", "", uuid.uuid4().hex).decode()
    while isinstance(store, c10d.PrefixStore):
        store = store.underlying_store
    if isinstance(store, c10d.TCPStore):
        store = c10d.TCPStore(store.host, store.port, timeout=store.timeout, wait_for_workers=False)
    return c10d.PrefixStore(prefix, store)


def is_dtensor(value: Any) -> bool:
    module = None if type(value) is torch.Tensor else sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def local(tensor: Any) -> torch.Tensor:
    return internals.local_tensor(tensor) if is_dtensor(tensor) else tensor


def require_whole_values(tensor: Any) -> None:
    if any(placement.is_partial() for placement in tensor.placements):
        raise Untrackable("is a DTensor that still has to be summed over the ranks. Redistribute it first")


def own_shards(tensor: Any) -> list[Shard]:
    if tensor.device_mesh.get_coordinate() is None:
        return []
    return [Shard(internals.shard_offset(tensor), local(tensor).detach())]


def shards_to_write(tensor: Any, turn: int) -> list[Shard]:
    """The ranks that hold the same shard take turns, array by array."""
    mesh, coordinate = tensor.device_mesh, tensor.device_mesh.get_coordinate()
    for dim, placement in enumerate(tensor.placements):
        if coordinate is not None and placement.is_replicate():
            turn, chosen = divmod(turn, mesh.size(dim))
            if coordinate[dim] != chosen:
                return []
    return own_shards(tensor)


def share(tensor: Any, world_size: int) -> float:
    """One over the number of ranks that hold the same piece."""
    mesh = tensor.device_mesh
    return (
        math.prod(mesh.size(dim) for dim, each in enumerate(tensor.placements) if not each.is_replicate()) / world_size
    )


def reshard(module: torch.nn.Module) -> None:
    """After a forward pass alone, FSDP2 leaves gathered copies in place of the parameters that the optimizer has."""
    if fsdp := sys.modules.get("torch.distributed.fsdp"):
        for child in module.modules():
            if isinstance(child, fsdp.FSDPModule):
                child.reshard()
