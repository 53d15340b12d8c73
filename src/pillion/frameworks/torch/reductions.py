"""Shrinks a tensor on its device to the few numbers that pillion needs of it, so that no weight crosses to the host."""

import torch

_BLOCK = 1 << 20
"""Words at a time, which bounds the memory that is borrowed to about 30 MB."""
_WORDS = {1: torch.uint8, 2: torch.int16}
_ORDERED = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def checksums(tensor: torch.Tensor) -> torch.Tensor:
    """For each block, the sum of its words times odd numbers that differ from place to place, modulo 2⁶⁴."""
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1)
    if not flat.numel():
        return flat
    words = flat.as_strided(flat.shape, (1,)).view(_WORDS.get(flat.element_size(), torch.int32))
    factors = torch.arange(1, min(words.numel(), _BLOCK) + 1, device=words.device) * 0x2545F4914F6CDD1D
    factors = (factors ^ (factors >> 29)) * 0x5851F42D4C957F2D | 1
    return torch.stack([(block * factors[: block.numel()]).sum() for block in words.split(_BLOCK)])


def extremes(tensor: torch.Tensor) -> torch.Tensor:
    """A NaN anywhere is both the least and the greatest element."""
    return torch.stack(tensor.detach().aminmax()) if tensor.dtype in _ORDERED and tensor.numel() else tensor
