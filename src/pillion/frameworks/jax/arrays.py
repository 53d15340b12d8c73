"""JAX arrays with all that `jit` keys its cache on: dtype, weak type, key implementation and sharding."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec, Sharding
from numpy.typing import NDArray

from pillion.errors import PillionError, StateMismatch, Untrackable
from pillion.frameworks.adapter import MISSING, ArraySpec, SavedArray
from pillion.store import dtypes


def is_key(array: jax.Array) -> bool:
    return not isinstance(array.dtype, np.dtype) and bool(jnp.issubdtype(array.dtype, jax.dtypes.prng_key))


def raw(array: jax.Array) -> jax.Array:
    return jax.random.key_data(array) if is_key(array) else array


copy_on_device = jax.jit(jnp.copy)


def describe(array: jax.Array) -> ArraySpec:
    if isinstance(array, jax.core.Tracer):
        raise Untrackable("is a tracer. Call pillion outside jit, on what the jitted function returns")
    if array.is_deleted():
        raise Untrackable("was donated to a jitted function. Assign that function's result to the run's namespace")
    sharding = array.sharding if array.committed else None
    if is_key(array):
        data = raw(array)
        return _spec(data.dtype, data.shape, sharding, key_impl=str(jax.random.key_impl(array)))
    return _spec(array.dtype, array.shape, sharding, weak_type=array.weak_type)


@functools.lru_cache(1024)
def _spec(dtype: np.dtype[Any], shape: tuple[int, ...], sharding: Sharding | None, **given: Any) -> ArraySpec:
    if dtype.name not in dtypes.KNOWN:
        raise Untrackable(f"is an array of {dtype}. Track numeric arrays")
    traits = {name: value for name, value in given.items() if value}
    return ArraySpec(dtype.name, shape, traits | ({"sharding": _describe_sharding(sharding)} if sharding else {}))


def build(saved: SavedArray, like: Any = MISSING) -> Any:
    try:
        return _build(saved, like)
    except (PillionError, RuntimeError, MemoryError):  # the disk's or the device's doing
        raise
    except Exception as error:  # some of JAX's refusals have no narrower base
        raise StateMismatch(
            f"JAX cannot build a {saved.spec} array with the key type or the sharding that it was saved with (the "
            'reason is above). Use the JAX version that saved it, or read it with framework="numpy".'
        ) from error


def _build(saved: SavedArray, like: Any) -> Any:
    shape, dtype, traits = saved.spec.shape, dtypes.numpy_dtype(saved.spec.dtype), saved.spec.traits
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        return saved.read()  # with x64 off, JAX would narrow it without a word
    sharding = _sharding(traits.get("sharding"), like)

    def region(index: tuple[slice, ...] | None) -> NDArray[Any]:
        spans = [span.indices(size) for span, size in zip(index or (), shape, strict=True)]
        out = np.empty([stop - start for start, stop, _ in spans], dtype)
        saved.read_into(out, tuple(start for start, _, _ in spans))
        return out

    if traits.get("weak_type"):
        # Only a Python scalar makes a weak array, and writing into one keeps it weak.
        array = jnp.full(shape, np.zeros((), dtype).item()).at[...].set(saved.read())
    elif sharding is None:
        array = jnp.array(saved.read())  # a copy that JAX owns and can donate
    else:
        array = jax.make_array_from_callback(shape, sharding, region)
    if "key_impl" in traits:
        array = jax.random.wrap_key_data(array, impl=traits["key_impl"])
    return array if sharding is None or array.sharding == sharding else jax.device_put(array, sharding)


def _describe_sharding(sharding: Sharding) -> dict[str, Any]:
    if isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, Mesh):
        spec = [list(axes) if isinstance(axes, tuple) else axes for axes in sharding.spec]
        return {"mesh": _describe_mesh(sharding.mesh), "spec": spec, "memory": sharding.memory_kind}
    devices: list[Any] = list(sharding.device_set)
    return {"device": devices[0].id} if len(devices) == 1 else {}


def _describe_mesh(mesh: Mesh) -> dict[str, Any]:
    devices = [device.id for device in mesh.devices.flat]
    in_order = devices == list(range(len(devices)))
    return {
        "axes": [
            [name, size, kind.name] for (name, size), kind in zip(mesh.shape.items(), mesh.axis_types, strict=True)
        ],
        "devices": None if in_order else devices,
    }


def _sharding(saved: dict[str, Any] | None, like: Any) -> Sharding | None:
    """The saved one, since a step's outputs can lie otherwise than the initial state; the script's if it has moved."""
    live = like.sharding if isinstance(like, jax.Array) and not like.is_deleted() and like.committed else None
    if saved is None:
        return live
    devices = {device.id: device for device in (jax.devices() if "mesh" in saved else jax.local_devices())}
    if "mesh" not in saved:
        return live or (
            jax.device_put(0, devices[saved["device"]]).sharding if saved.get("device") in devices else None
        )
    names, sizes, kinds = zip(*saved["mesh"]["axes"], strict=True) if saved["mesh"]["axes"] else ((), (), ())
    wanted = saved["mesh"]["devices"] or range(math.prod(sizes))
    if not (wanted and all(number in devices for number in wanted)):  # an empty mesh would abort the process
        return live
    grid = np.array([devices[number] for number in wanted]).reshape(sizes)
    mesh = Mesh(grid, names, axis_types=tuple(AxisType[kind] for kind in kinds))
    if live is not None and not (isinstance(live, NamedSharding) and live.mesh == mesh):
        return live
    spec = PartitionSpec(*(tuple(axes) if isinstance(axes, list) else axes for axes in saved["spec"]))
    known = {memory.kind for memory in jax.local_devices()[0].addressable_memories()}
    return NamedSharding(mesh, spec, memory_kind=saved["memory"] if saved["memory"] in known else None)
