"""The norms of many tensors in one read of each, with one wait per device."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from pillion.frameworks.torch import internals, tensors

_WORTH_A_DOT = 1 << 14
_DOT_TYPES = (torch.float32, torch.float64)
_HALF_TYPES = (torch.float16, torch.bfloat16)


@torch.no_grad()
def norms(arrays: Sequence[torch.Tensor], order: float) -> NDArray[np.float64]:
    dense = [array.coalesce().values() if array.is_sparse else array for array in arrays]
    found = np.zeros(len(dense))
    batches = defaultdict(list)
    for index, array in enumerate(dense):
        if array.numel() >= _WORTH_A_DOT and order == 2 and array.is_cpu and array.dtype in _DOT_TYPES:
            # On the CPU a dot product runs at the speed of memory, twice as fast as torch's norm.
            flat = _flat(array)
            found[index] = torch.dot(flat, flat).item() ** 0.5
        elif array.numel():
            batches[array.device, array.dtype].append(index)
    for (device, dtype), indices in batches.items():
        batch = [
            dense[index] if dtype.is_floating_point or dtype.is_complex else dense[index].float() for index in indices
        ]
        # Under a loss scale, a float16 result would overflow at every step. On the CPU, widening would copy.
        wider = torch.float32 if dtype in _HALF_TYPES and device.type == "cuda" else None
        found[indices] = tensors.as_float64(torch.stack(internals.norm_of_each(batch, order, wider)))
    for position in np.flatnonzero(np.isinf(found)):  # the squares of finite values can overflow
        found[position] = _scaled_norm(dense[position], order)
    return found


def _scaled_norm(array: torch.Tensor, order: float) -> float:
    """On the array's device. One that does hold an infinity, as after a float16 overflow, is not copied."""
    largest = float(tensors.as_float64(torch.linalg.vector_norm(array, math.inf)))
    if math.isinf(largest):
        return largest
    scaled = array.to(torch.promote_types(array.dtype, torch.float32)) / largest
    return largest * float(tensors.as_float64(torch.linalg.vector_norm(scaled, order)))


def _flat(array: torch.Tensor) -> torch.Tensor:
    if not array.is_contiguous():  # channels_last is dense too, in another order
        array = array.permute(sorted(range(array.dim()), key=lambda dim: -array.stride()[dim]))
    return array.reshape(-1)
