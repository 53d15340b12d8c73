"""The norms of many tensors in one read of each, with one wait per device."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from pillion.frameworks.base import careful_norm
from pillion.frameworks.torch import tensors

_WORTH_A_DOT = 1 << 14
_DOT_TYPES = (torch.float32, torch.float64)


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
    for (_, dtype), indices in batches.items():
        batch = [
            dense[index] if dtype.is_floating_point or dtype.is_complex else dense[index].float() for index in indices
        ]
        found[indices] = tensors.as_float64(torch.stack(torch._foreach_norm(batch, order)))
    for position in np.flatnonzero(np.isinf(found)):  # the squares of finite values can overflow
        found[position] = careful_norm(tensors.to_numpy(dense[position]), order)
    return found


def _flat(array: torch.Tensor) -> torch.Tensor:
    if not array.is_contiguous():  # channels_last is dense too, in another order
        array = array.permute(sorted(range(array.dim()), key=lambda dim: -array.stride()[dim]))
    return array.reshape(-1)
