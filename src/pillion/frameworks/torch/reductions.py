"""Shrinks a tensor on its device to the few numbers that pillion needs of it, so that no weight crosses to the host."""

import math

import torch

_BLOCK = 1 << 20
"""Words at a time, which bounds the memory that is borrowed to about 30 MB."""
_WORDS = {1: torch.uint8, 2: torch.int16}
_ORDERED = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_NARROW = (torch.float16, torch.bfloat16, torch.float32)


def is_usual_on_cuda(tensor: torch.Tensor) -> bool:
    """Dense and of at most 32 bits, so that arithmetic on it in float64 cannot overflow."""
    return tensor.is_cuda and tensor.dtype in _NARROW and tensor.layout is torch.strided


def checksums(tensor: torch.Tensor) -> torch.Tensor:
    """For each block, the sum of its words times odd numbers that differ from place to place, modulo 2⁶⁴."""
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1)
    if not flat.numel():
        return flat
    words = flat.as_strided(flat.shape, (1,)).view(_WORDS.get(flat.element_size(), torch.int32))
    factors = torch.arange(1, min(words.numel(), _BLOCK) + 1, device=words.device) * 0x2545F4914F6CDD1D
    factors = (factors ^ (factors >> 29)) * 0x5851F42D4C957F2D | 1
    return torch.stack([(block * factors[: block.numel()]).sum() for block in words.split(_BLOCK)])


def histogram(tensor: torch.Tensor, bins: int) -> torch.Tensor:
    """For `binning.from_figures`. It counts by sorting, since `bincount` waits and `histc` is not deterministic."""
    blocks = tensor.detach().reshape(-1).split(_BLOCK)
    low = torch.stack([block.nan_to_num(math.inf, math.inf, math.inf).min() for block in blocks]).min().double()
    high = torch.stack([block.nan_to_num(-math.inf, -math.inf, -math.inf).max() for block in blocks]).max().double()
    edges = torch.arange(bins + 3, dtype=torch.int32, device=tensor.device)
    below = torch.zeros_like(edges, dtype=torch.int64)
    for block in blocks:
        places = ((block.double() - low) / (high - low) * bins).nan_to_num(0.0).clamp(0, bins - 1).int()
        places = places.masked_fill(block.isnan(), bins).masked_fill(block.isinf(), bins + 1)
        below += torch.searchsorted(places.sort().values, edges)
    return torch.cat([torch.stack([low, high]), below.diff().double()])


def extremes(tensor: torch.Tensor) -> torch.Tensor:
    """A NaN anywhere is both the least and the greatest element."""
    return torch.stack(tensor.detach().aminmax()) if tensor.dtype in _ORDERED and tensor.numel() else tensor
