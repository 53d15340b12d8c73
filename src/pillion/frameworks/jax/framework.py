"""JAX behind the framework protocol."""

import functools
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from numpy.typing import NDArray

from pillion.frameworks import binning
from pillion.frameworks.adapter import Path
from pillion.frameworks.base import CPU, Framework, Shard, spread
from pillion.frameworks.jax import arrays, internals, reductions, spare
from pillion.frameworks.jax.distributed import ClientChannel
from pillion.frameworks.jax.trees import NnxAdapter, NnxVariableAdapter, PytreeAdapter
from pillion.group import Channel
from pillion.store.dtypes import Bytes
from pillion.store.pending import Pending, derive, read


class Jax(Framework):
    name = "jax"
    mutable = False
    adapters = (NnxAdapter(), NnxVariableAdapter(), PytreeAdapter())

    describe = staticmethod(arrays.describe)
    build = staticmethod(arrays.build)
    fit_in_spare = staticmethod(spare.fitting)
    copy_through_spare = staticmethod(spare.copy_out)
    crowding = staticmethod(spare.crowding)

    def is_array(self, value: Any) -> bool:
        return str(type(value).__module__).startswith("jax") and isinstance(value, jax.Array)

    def identity(self, array: Any) -> Hashable:
        return id(array)

    def to_numpy(self, array: Any) -> NDArray[Any]:
        return np.asarray(arrays.raw(array))

    def checksums(self, array: Any) -> Any:
        return reductions.checksums(array) if _is_worth_reducing(array) else array

    def extremes(self, array: Any) -> Any:
        return reductions.extremes(array) if _is_worth_reducing(array) else array

    def free(self, array: Any) -> bool:
        if is_there := not array.is_deleted():
            array.delete()
        return is_there

    def channel(self) -> Channel | None:
        return ClientChannel() if jax.distributed.is_initialized() else None

    def shards(self, array: Any, turn: int | None = None) -> list[Shard] | None:
        if array.is_fully_addressable or array.is_fully_replicated:
            return None
        own = [each for each in arrays.raw(array).addressable_shards if turn is None or each.replica_id == 0]
        return [Shard(tuple(span.start or 0 for span in each.index), each.data) for each in own]

    def writers(self, array: Any, turn: int) -> Collection[int]:
        return _first_holders(array.sharding, array.shape)

    def assemble(self, array: Any) -> Any:
        return (
            array if self.shards(array) is None else jnp.asarray(multihost_utils.process_allgather(array, tiled=True))
        )

    def copy_out(self, arrays: Sequence[Any], targets: Sequence[Bytes]) -> None:
        for array in arrays:
            array.copy_to_host_async()
        super().copy_out(arrays, targets)

    def hold(self, arrays: Sequence[Any]) -> list[Bytes] | None:
        """From a device this is a copy. On the CPU it is a view, and JAX does not donate a buffer that has one."""
        for array in arrays:
            array.copy_to_host_async()
        return list(map(self.bytes_of, arrays))

    def number(self, array: Any) -> float | Pending:
        return float(array.item()) if _is_ready(array) else _PendingScalar(arrays.copy_on_device(array))

    def sample(self, array: Any, count: int) -> bytes | Callable[[], bytes]:
        array = arrays.raw(array)
        if not array.is_fully_addressable:
            array = array.addressable_data(0)
        if _is_ready(array) and next(iter(array.devices())).platform == "cpu":
            return super().sample(array, count)
        values = reductions.every(array, spread(array.size, count))
        return lambda: np.asarray(values).tobytes()

    def norms(self, arrays: Sequence[Any], order: float) -> NDArray[np.float64]:
        found: NDArray[np.float64] = read(_norms(arrays, order, may_overflow=False))
        return read(self.norms_later(arrays, order)) if np.isinf(found).any() else found

    def norms_later(self, arrays: Sequence[Any], order: float) -> NDArray[np.float64] | Pending:
        return _norms(arrays, order, may_overflow=True)

    def histogram(self, array: Any, bins: int) -> dict[str, Any] | Pending:
        if not (_is_usual_on_a_device(array) and array.size):
            return super().histogram(array, bins)
        figures = map(_PendingArray, reductions.histogram(array, bins))
        return derive(lambda *both: binning.from_figures(np.concatenate(both, dtype=np.float64)), *figures)

    def setting(self, path: Path, array: Any) -> float | None:
        """What `optax.inject_hyperparams` keeps in the optimizer's state."""
        return float(array) if path[-2:-1] == ("hyperparams",) and array.ndim == 0 else None

    def devices(self) -> dict[str, Any]:
        # Asking for devices would start the backend, and `jax.distributed.initialize` has to come before that.
        if not internals.backends_have_started():
            return {}
        devices = jax.local_devices()
        return {"devices": [device.device_kind for device in devices], "platform": devices[0].client.platform_version}

    def device_kind(self, array: Any) -> str:
        device = next(iter(array.sharding.device_set))
        return CPU if device.platform == "cpu" else device.device_kind


class _PendingArray(Pending):
    """Of an array that the script cannot reach, and so cannot donate."""

    __slots__ = ("_array",)

    def __init__(self, array: Any) -> None:
        self._array = array

    def ready(self) -> bool:
        return bool(self._array.is_ready())

    def read(self) -> Any:
        return np.asarray(self._array)


class _PendingScalar(_PendingArray):
    __slots__ = ()

    def read(self) -> float:
        return float(self._array.item())


def _norms(arrays: Sequence[jax.Array], order: float, *, may_overflow: bool) -> NDArray[np.float64] | Pending:
    try:
        factors = [reductions.norms(list(arrays), order, may_overflow)]
    except ValueError:  # they lie on different devices
        factors = [reductions.norms([array], order, may_overflow) for array in arrays]
    return derive(lambda *rows: np.concatenate(rows).prod(1, np.float64), *map(_PendingArray, factors))


@functools.lru_cache(1024)
def _first_holders(sharding: Any, shape: tuple[int, ...]) -> set[int]:
    """The processes that have replica 0 of this one's shards."""
    first: dict[str, int] = {}
    for device, index in sharding.devices_indices_map(shape).items():
        first.setdefault(str(index), device.process_index)
    return {first[str(index)] for index in sharding.addressable_devices_indices_map(shape).values()}


def _is_ready(array: Any) -> bool:
    """After `delete()`, `is_ready` ends the process with a segmentation fault."""
    return not array.is_deleted() and bool(array.is_ready())


def _is_worth_reducing(array: jax.Array) -> bool:
    """Each new shape is compiled, which takes longer than fetching a small array."""
    return array.size >= 1 << 18 and _is_usual_on_a_device(array)


def _is_usual_on_a_device(array: jax.Array) -> bool:
    is_usual = array.dtype in (jnp.float32, jnp.bfloat16, jnp.float16)
    return is_usual and next(iter(array.devices())).platform != "cpu"
