"""Dense tensors to bytes and back."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from pillion.errors import Untrackable, UsageError
from pillion.frameworks.base import ArraySpec, SavedArray
from pillion.frameworks.torch import cuda, distributed
from pillion.store import dtypes
from pillion.store.dtypes import Bytes

_NAMES = {getattr(torch, name): name for name in dtypes.KNOWN if hasattr(torch, name)}
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_SAME_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}


def describe(tensor: torch.Tensor) -> ArraySpec:
    # Each question to a tensor takes a third of a microsecond, so the usual one is asked as few as possible.
    try:
        if type(tensor) in _PLAIN and tensor.is_cpu and tensor.is_contiguous():
            return _usual_spec(tensor.dtype, tensor.size())
    except (KeyError, RuntimeError):
        pass
    return _any_spec(tensor)


@functools.lru_cache(1024)
def _usual_spec(dtype: torch.dtype, shape: torch.Size) -> ArraySpec:
    return ArraySpec(_NAMES[dtype], tuple(shape), {})


def _any_spec(tensor: torch.Tensor) -> ArraySpec:
    if tensor.is_meta:
        raise Untrackable("is on the meta device and has no values. Materialise it before track")
    if tensor.dtype not in _NAMES or tensor.is_nested or tensor.layout is not torch.strided:
        raise Untrackable(f"is a tensor that pillion cannot store ({tensor.dtype}, {tensor.layout}). Track a dense one")
    if distributed.is_dtensor(tensor):
        distributed.require_whole_values(tensor)
    elif type(tensor) is not torch.Tensor and hasattr(tensor, "__tensor_flatten__"):
        raise Untrackable(
            f"is a {type(tensor).__name__}, which wraps other tensors. If it is frozen, use pillion.trainable(model)"
        )
    traits: dict[str, Any] = {} if tensor.is_cpu else {"device": tensor.device.type}
    if not tensor.is_contiguous():
        # Kernels can round differently on another layout, and fused optimizers insist on the parameter's.
        traits["dim_order"] = sorted(range(tensor.dim()), key=lambda dim: -tensor.stride()[dim])
    return ArraySpec(_NAMES[tensor.dtype], tuple(tensor.shape), traits)


def identity(tensor: Any) -> Hashable:
    if distributed.is_dtensor(tensor):  # by storage, which is also there where this rank's shard is empty
        local = distributed.local(tensor)
        return local.untyped_storage()._cdata, local.storage_offset(), tensor.shape, tensor.placements
    address = tensor.data_ptr()
    if not address or tensor.is_conj() or tensor.is_neg():
        return id(tensor)
    return address, tensor.get_device(), tensor.dtype, tensor.shape, tensor.stride()


def address(tensor: torch.Tensor, spec: ArraySpec) -> int:
    if spec.traits or type(tensor) not in _PLAIN or tensor.is_neg() or (spec.dtype[0] == "c" and tensor.is_conj()):
        return 0
    return tensor.data_ptr() if spec.nbytes else 0


def to_numpy(tensor: torch.Tensor) -> NDArray[Any]:
    if distributed.is_dtensor(tensor):
        raise UsageError(
            "A DTensor is spread over the ranks, and this needs all of it. Read it from a checkpoint, which "
            "pillion.open and `pillion bundle` assemble."
        )
    tensor = tensor.detach().resolve_conj().resolve_neg().cpu()
    return tensor.view(_SAME_SIZE[tensor.element_size()]).numpy().view(dtypes.numpy_dtype(_NAMES[tensor.dtype]))


def from_bytes(data: Bytes, dtype: torch.dtype, shape: Sequence[int]) -> torch.Tensor:
    if not data.size:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(data, dtype=dtype).view(shape)


def build(saved: SavedArray, like: Any) -> torch.Tensor:
    spec = saved.spec
    if distributed.is_dtensor(like) and like.shape == spec.shape:
        return overwrite(saved, torch.empty_like(like.detach(), dtype=getattr(torch, spec.dtype)))
    device = like.device if isinstance(like, torch.Tensor) and "device" in spec.traits else _home(spec)
    order = spec.traits.get("dim_order", range(len(spec.shape)))
    with torch.inference_mode(False):
        tensor = torch.empty_permuted(spec.shape, list(order), dtype=getattr(torch, spec.dtype), device=device)
    return overwrite(saved, tensor)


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
    expanded = any(stride == 0 and size > 1 for stride, size in zip(live.stride(), live.shape, strict=True))
    if live.grad_fn is not None or live.is_meta or live.is_inference() or expanded:
        return build(saved, None if live.is_meta else live)
    _fill(live, saved, None)
    return live


def _fill(tensor: torch.Tensor, saved: SavedArray, offset: tuple[int, ...] | None) -> None:
    if tensor.is_cpu and tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg():
        saved.read_into(to_numpy(tensor), offset)
        torch.autograd.graph.increment_version(tensor)
    else:
        host = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        saved.read_into(to_numpy(host), offset)
        tensor.detach().copy_(host)


def copy_out(arrays: Sequence[torch.Tensor], targets: Sequence[Bytes]) -> None:
    with torch.no_grad(), cuda.side_streams({array.device for array in arrays if array.is_cuda}):
        for array, target in zip(arrays, targets, strict=True):
            if array.element_size() == 1 and array.dtype is not torch.bool:
                array = array.view(torch.uint8)  # not every one-byte type has a copy kernel
            from_bytes(target, array.dtype, array.shape).copy_(array, non_blocking=array.is_cuda)


def as_float64(tensor: torch.Tensor) -> NDArray[np.float64]:
    return tensor.detach().cpu().double().numpy()
