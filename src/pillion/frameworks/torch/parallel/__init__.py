"""What PyTorch's wrappers for several ranks keep to themselves."""

import torch


def has_joined() -> bool:
    """Whether this process is in a process group."""
    return torch.distributed.is_available() and torch.distributed.is_initialized()
