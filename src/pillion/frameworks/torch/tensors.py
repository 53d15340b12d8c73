"""Dense tensors to bytes and back."""

import functools
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from pillion.errors import Untrackable, UsageError
from pillion.frameworks.adapter import MISSING, ArraySpec, Planner, SavedArray, SavedObject
from pillion.frameworks.torch import cuda, distributed
from pillion.store import dtypes, staging
from pillion.store.dtypes import Bytes

_NAMES = {getattr(torch, name): name for name in dtypes.KNOWN if hasattr(torch, name)}
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_SAME_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}
_SORT = operator.attrgetter("layout", "requires_grad", "is_cpu", "is_cuda")
_USUAL_SORTS = {(torch.strided, False, True, False), (torch.strided, False, False, True)}
_FORM = operator.attrgetter("dtype", "shape", "is_cuda")


def describe(array: torch.Tensor) -> ArraySpec:
    # A save blocks for each question to a tensor, so the usual one is asked as few as possible.
    try:
        if type(array) in _PLAIN and (array.is_cpu or array.is_cuda) and array.is_contiguous():
            return _usual_spec(_FORM(array))
    except (KeyError, RuntimeError):
        pass
    return _any_spec(array)


def describe_all(values: Sequence[Any]) -> list[ArraySpec] | None:
    try:
        usual = set(map(type, values)) == {torch.Tensor} and set(map(_SORT, values)) <= _USUAL_SORTS
        usual = usual and all(map(torch.Tensor.is_contiguous, values))
        return list(map(_usual_spec, map(_FORM, values))) if usual else None
    except (KeyError, RuntimeError):
        return None


@functools.lru_cache(1024)
def _usual_spec(form: tuple[torch.dtype, torch.Size, bool]) -> ArraySpec:
    dtype, shape, is_cuda = form
    return ArraySpec(_NAMES[dtype], tuple(shape), {"device": "cuda"} if is_cuda else {})


def _any_spec(tensor: torch.Tensor) -> ArraySpec:
    if tensor.is_meta:
        raise Untrackable("is on the meta device and has no values. Materialise it before track")
    if tensor.dtype not in _NAMES or tensor.is_nested or tensor.layout is not torch.strided:
        raise Untrackable(f"is a tensor that pillion cannot store ({tensor.dtype}, {tensor.layout}). Track a dense one")
    traits: dict[str, Any] = {} if tensor.is_cpu else {"device": tensor.device.type}
    if distributed.is_dtensor(tensor):
        traits |= distributed.traits(tensor)
    elif type(tensor) is not torch.Tensor and hasattr(tensor, "__tensor_flatten__"):
        raise Untrackable(
            f"is a {type(tensor).__name__}, which wraps other tensors. If it is frozen, use pillion.trainable(model)"
        )
    if not tensor.is_contiguous():
        # Kernels can round differently on another layout, and fused optimizers insist on the parameter's.
        traits["dim_order"] = sorted(range(tensor.dim()), key=lambda dim: -tensor.stride()[dim])
    return ArraySpec(_NAMES[tensor.dtype], tuple(tensor.shape), traits)


def identity(array: Any) -> Hashable:
    if distributed.is_dtensor(array):  # by storage, which is also there where this rank's shard is empty
        local = distributed.local(array)
        return local.untyped_storage(), local.storage_offset(), array.shape, array.placements
    address = array.data_ptr()
    if not address or array.is_conj() or array.is_neg():
        return id(array)
    return address, array.get_device(), array.dtype, array.shape, array.stride()


def address(array: torch.Tensor, spec: ArraySpec) -> int:
    if spec.traits or type(array) not in _PLAIN or array.is_neg() or (spec.dtype[0] == "c" and array.is_conj()):
        return 0
    return array.data_ptr() if spec.nbytes else 0


def to_numpy(array: torch.Tensor) -> NDArray[Any]:
    if distributed.is_dtensor(array):
        raise UsageError(
            "A DTensor is spread over the ranks, and this needs all of it. Read it from a checkpoint, which "
            "pillion.open and `pillion bundle` assemble."
        )
    if type(array) not in _PLAIN or not array.is_cpu or array.is_conj() or array.is_neg():
        array = array.detach().resolve_conj().resolve_neg().cpu()
    dtype = dtypes.numpy_dtype(_NAMES[array.dtype])
    if address := array.data_ptr():
        return np.asarray(Memory(array, address)).view(dtype)
    if not array.numel():
        return np.empty(array.shape, dtype)
    return array.detach().view(_SAME_SIZE[dtype.itemsize]).numpy().view(dtype)  # a wrapper, which finds its own values


class Memory:
    """Shows NumPy a CPU tensor's memory. `Tensor.numpy()` would forbid the script ever to resize the tensor again."""

    __slots__ = ("__array_interface__", "_storage")

    def __init__(self, tensor: torch.Tensor, address: int) -> None:
        size, self._storage = tensor.element_size(), tensor.untyped_storage()
        self.__array_interface__ = {
            "version": 3,
            "data": (address, False),
            "typestr": f"|V{size}",
            "shape": tuple(tensor.shape),
            "strides": None if tensor.is_contiguous() else tuple(size * each for each in tensor.stride()),
        }


def from_bytes(data: Bytes, dtype: torch.dtype, shape: Sequence[int]) -> torch.Tensor:
    if not data.size:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(data, dtype=dtype).view(shape)


def build(saved: SavedArray, like: Any = MISSING) -> torch.Tensor:
    spec = saved.spec
    if distributed.is_dtensor(like) and like.shape == spec.shape:
        partial = spec.traits.get("partial", ())
        return overwrite(saved, distributed.empty_like(like, getattr(torch, spec.dtype), partial))
    device = like.device if isinstance(like, torch.Tensor) and "device" in spec.traits else _home(spec)
    order = spec.traits.get("dim_order", range(len(spec.shape)))
    with torch.inference_mode(False):
        tensor = torch.empty_permuted(spec.shape, list(order), dtype=getattr(torch, spec.dtype), device=device)
    if tensor.is_cpu:
        staging.advise_huge_pages(tensor.data_ptr(), spec.nbytes)
    return overwrite(saved, tensor)


def as_saved(like: torch.Tensor, compute: Callable[[], torch.Tensor]) -> SavedArray:
    """A tensor of that shape and dtype, which is computed only when it is read."""

    def read_into(out: NDArray[Any], offset: tuple[int, ...] | None = None) -> None:
        starts = zip(offset or (0,) * out.ndim, out.shape, strict=True)
        out[...] = to_numpy(compute())[tuple(slice(start, start + size) for start, size in starts)]

    return SavedArray(ArraySpec(_NAMES[like.dtype], tuple(like.shape), {}), "torch", object(), read_into)


def _home(spec: ArraySpec) -> torch.device:
    """The kind of device that the tensor was on, if this process uses one."""
    if spec.traits.get("device") == "cuda" and torch.cuda.is_initialized():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("mps" if spec.traits.get("device") == "mps" and torch.backends.mps.is_available() else "cpu")


def overwrite(saved: SavedArray, live: torch.Tensor) -> torch.Tensor:
    if distributed.is_dtensor(live):
        for offset, local in distributed.own_shards(live):
            _fill(local, saved, offset)
        return live
    steps = () if live.is_contiguous() else zip(live.stride(), live.shape, strict=True)
    expanded = any(stride == 0 and size > 1 for stride, size in steps)
    if live.grad_fn is not None or live.is_meta or live.is_inference() or expanded:
        return build(saved, None if live.is_meta else live)
    _fill(live, saved, None)
    return live


def _fill(tensor: torch.Tensor, saved: SavedArray, offset: tuple[int, ...] | None) -> None:
    if tensor.is_cpu and tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg():
        saved.read_into(to_numpy(tensor), offset)
        torch.autograd.graph.increment_version(tensor)
    else:
        host = cuda.upload_buffer(tensor)
        saved.read_into(to_numpy(host), offset)
        tensor.detach().copy_(host)


def copy_out(arrays: Sequence[torch.Tensor], targets: Sequence[Bytes]) -> None:
    with torch.no_grad(), cuda.side_streams({array.device for array in arrays if array.is_cuda}):
        for array, target in zip(map(copyable, arrays), targets, strict=True):
            from_bytes(target, array.dtype, array.shape).copy_(array, non_blocking=array.is_cuda)


def copyable(array: torch.Tensor) -> torch.Tensor:
    """Not every one-byte type has a copy kernel."""
    return array.view(torch.uint8) if array.element_size() == 1 and array.dtype is not torch.bool else array


def as_float64(tensor: torch.Tensor) -> NDArray[np.float64]:
    return to_numpy(tensor.detach().cpu().double())


def require_saved(values: Mapping[str, Any], planner: Planner) -> None:
    """Refuses what would not be built as a tensor."""
    for name, each in values.items():
        is_dense = isinstance(each, SavedArray) and each.framework == "torch"
        if not (is_dense or (isinstance(each, SavedObject) and each.kind in ("torch.leaf", "torch.sparse"))):
            raise planner.mismatch("is a tensor, and was saved as something else", name)
