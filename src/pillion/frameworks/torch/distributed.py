"""torch.distributed: the store that the ranks met through, and DTensors as the chunks that each rank holds."""

import functools
import sys
import uuid
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from pillion.frameworks.base import Shard
from pillion.frameworks.torch.parallel import fsdp, internals

T = TypeVar("T")

_MOST_BYTES = 4 << 20  # the store refuses values above 8 MB


class StoreChannel:
    def __init__(self) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self._store, self._world = _own_connection(internals.default_store()), weakref.ref(dist.group.WORLD)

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

    def collectives_begun(self) -> int:
        return internals.collectives_begun(self._world())

    def exchange(self, numbers: Sequence[float], near: Any = None) -> list[Sequence[float]] | None:
        if (device := exchange_device(dist.get_backend(), near)) is None:
            return None
        table = torch.zeros(self.size, len(numbers), dtype=torch.float64, device=device)
        table[self.rank] = torch.tensor(numbers, dtype=torch.float64)
        dist.all_reduce(table)
        return table.tolist()


def exchange_device(backend: str, near: Any) -> torch.device | None:
    """Not the current device: without `set_device`, that is GPU 0 on every rank, which NCCL refuses."""
    if "gloo" in backend:
        return torch.device("cpu")
    return near.device if isinstance(near, torch.Tensor) and near.device.type not in ("cpu", "meta") else None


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


def _remembered(function: Callable[..., T]) -> Callable[..., T]:
    """For what follows from a DTensor's layout alone. Working it out takes longer than copying a small shard."""
    by_mesh: weakref.WeakKeyDictionary[Any, dict[Any, T]] = weakref.WeakKeyDictionary()

    @functools.wraps(function)
    def recall(tensor: Any, *args: Any) -> T:
        known, key = by_mesh.setdefault(tensor.device_mesh, {}), (*tensor.placements, tensor.shape, *args)
        if key not in known:
            known[key] = function(tensor, *args)
        return known[key]

    return recall


@_remembered
def traits(tensor: Any) -> dict[str, Any]:
    """What tells a DTensor from another rank's of the same name and shape."""
    mesh, placements = tensor.device_mesh, tensor.placements
    # Each term of a sum that is still to be made is an array of its own.
    coordinate = mesh.get_coordinate() or [0] * mesh.ndim
    places = zip(coordinate, placements, strict=True)
    holders = mesh.mesh[tuple(at if each.is_partial() else slice(None) for at, each in places)]
    found: dict[str, Any] = {} if holders.numel() == dist.get_world_size() else {"mesh": int(holders.min())}
    if any(each.is_partial() for each in placements):
        found["partial"] = [each.reduce_op if each.is_partial() else None for each in placements]
    return found


def empty_like(tensor: Any, dtype: torch.dtype, partial: Sequence[str | None]) -> torch.Tensor:
    """`partial` is that trait of the saved array. A gradient can have it where its parameter has not."""
    if len(partial) != len(tensor.placements):
        return torch.empty_like(tensor.detach(), dtype=dtype)
    module = sys.modules["torch.distributed.tensor"]
    placements = [module.Partial(op) if op else each for op, each in zip(partial, tensor.placements, strict=True)]
    return module.empty(tensor.shape, dtype=dtype, device_mesh=tensor.device_mesh, placements=placements)


def own_shards(tensor: Any) -> list[Shard]:
    return [] if (offset := _offset(tensor)) is None else [Shard(offset, local(tensor).detach())]


@_remembered
def _offset(tensor: Any) -> tuple[int, ...] | None:
    if tensor.device_mesh.get_coordinate() is None:
        return None
    if any(each.is_partial() for each in tensor.placements):  # torch gives no offset for those
        form = {"shape": tensor.shape, "stride": tensor.stride()}
        tensor = tensor.from_local(local(tensor).detach(), tensor.device_mesh, _once_summed(tensor), **form)
    return internals.shard_offset(tensor)


@_remembered
def writer(tensor: Any, turn: int) -> int | None:
    """The ranks that hold the same shard take turns, array by array. None on a rank outside the mesh."""
    if (mesh := tensor.device_mesh).get_coordinate() is None:
        return None
    coordinate = list(mesh.get_coordinate())
    for dim, placement in enumerate(tensor.placements):
        if placement.is_replicate():
            turn, coordinate[dim] = divmod(turn, mesh.size(dim))
    return int(mesh.mesh[tuple(coordinate)])


def groups_over(tensor: Any) -> tuple[Any, ...]:
    """The process groups along which the other shards of a tensor lie."""
    if not is_dtensor(tensor):
        return tuple(filter(None, [getattr(tensor, fsdp.SHARDED_OVER, None)]))
    mesh = tensor.device_mesh
    sharded = [dim for dim, each in enumerate(tensor.placements) if not (each.is_replicate() or each.is_partial())]
    return tuple(map(mesh.get_group, sharded)) if mesh.get_coordinate() is not None else ()


def summed(tensor: Any) -> Any:
    """Makes the sums that a `Partial` DTensor has yet to make. All ranks of its mesh call it."""
    if not is_dtensor(tensor) or not any(each.is_partial() for each in tensor.placements):
        return tensor
    return tensor.detach().redistribute(placements=_once_summed(tensor))


def _once_summed(tensor: Any) -> list[Any]:
    whole = sys.modules["torch.distributed.tensor"].Replicate()
    return [whole if each.is_partial() else each for each in tensor.placements]


def gathered(numbers: Sequence[float], group: Any, near: torch.Tensor) -> list[list[float]]:
    """Those of each rank in the group."""
    own = torch.tensor(numbers, dtype=torch.float64, device=exchange_device(dist.get_backend(group), near) or "cuda")
    table = [torch.empty_like(own) for _ in range(group.size())]
    dist.all_gather(table, own, group)
    return torch.stack(table).tolist()
