"""The norms of many tensors in one read of each, with at most one wait per device."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from pillion.frameworks.base import careful_norm
from pillion.frameworks.torch import distributed, internals, mailbox, tensors
from pillion.store.pending import Pending, derive

_WORTH_A_DOT, _WORTH_TWO_KERNELS = 1 << 14, 1 << 21
"""Elements of one tensor, and of all. With fewer, fetching a second kernel's code costs more than it saves."""
_DOT_TYPES = (torch.float32, torch.float64)
_HALF_TYPES = (torch.float16, torch.bfloat16)


@torch.no_grad()
def norms(arrays: Sequence[torch.Tensor], order: float) -> NDArray[np.float64]:
    dense = [array.coalesce().values() if array.is_sparse else array for array in arrays]
    found, sizes = [0.0] * len(dense), [array.numel() for array in dense]
    dots = order == 2 and sum(sizes) >= _WORTH_TWO_KERNELS
    batches = defaultdict(list)
    for index, (array, size) in enumerate(zip(dense, sizes, strict=True)):
        if dots and size >= _WORTH_A_DOT and array.is_cpu and array.dtype in _DOT_TYPES:
            # On the CPU a dot product runs at the speed of memory, twice as fast as torch's norm.
            flat = _flat(array)
            found[index] = torch.dot(flat, flat).item() ** 0.5
        elif size:
            batches[array.is_cpu or array.device, array.dtype].append(index)
    for (_, dtype), indices in batches.items():
        is_integer = not (dtype.is_floating_point or dtype.is_complex)
        batch = [dense[index].float() if is_integer else dense[index] for index in indices]
        # Under a loss scale, a float16 result would overflow at every step. On the CPU, widening would copy.
        wider = torch.float32 if dtype in _HALF_TYPES and batch[0].is_cuda else None
        each = internals.norm_of_each(batch, order, wider)
        values = map(torch.Tensor.item, each) if batch[0].is_cpu else torch.stack(each).tolist()
        for index, value in zip(indices, values, strict=True):
            found[index] = value
    if math.inf in found:  # the squares of finite values can overflow
        found = [_scaled_norm(dense[index], order) if each == math.inf else each for index, each in enumerate(found)]
    return np.array(found, np.float64)


@torch.no_grad()
def later(arrays: Sequence[torch.Tensor], order: float) -> NDArray[np.float64] | Pending:
    """On CUDA devices, with no wait. It sums in float64, since the tensors are gone by the time an overflow shows."""
    batches = defaultdict(list)
    for index, array in enumerate(arrays):
        if array.numel():
            batches[array.device, array.dtype].append(index)
    count, places = len(arrays), list(batches.values())

    def in_order(*parts: NDArray[np.float64]) -> NDArray[np.float64]:
        found = np.zeros(count)
        for indices, part in zip(places, parts, strict=True):
            found[indices] = part
        return found

    each = (internals.norm_of_each([arrays[index] for index in indices], order, torch.float64) for indices in places)
    return derive(in_order, *(mailbox.send(torch.stack(part)) for part in each))


def over_ranks(arrays: Sequence[torch.Tensor], order: float) -> NDArray[np.float64]:
    """Of whole tensors, from their shards' norms. Only the ranks that hold a tensor take part for it."""
    found = norms([distributed.local(distributed.summed(each)) for each in arrays], order)
    spread: dict[tuple[Any, ...], list[int]] = defaultdict(list)
    for index, array in enumerate(arrays):
        spread[distributed.groups_over(array)].append(index)
    for groups, indices in spread.items():
        for group in groups:
            by_rank = np.array(distributed.gathered(found[indices].tolist(), group, arrays[indices[0]]))
            found[indices] = [careful_norm(each, order) for each in by_rank.T]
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
