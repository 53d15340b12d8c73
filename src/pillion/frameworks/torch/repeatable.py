"""PyTorch's share of `deterministic`."""

import torch

from pillion.errors import warn


def switch_on(seed: int | None = None, *, sets_workspace: bool = False) -> None:
    if seed is not None:
        torch.manual_seed(seed)
    # With `warn_only`, attention keeps its unrepeatable backward pass. So that is left to the script to ask for.
    torch.use_deterministic_algorithms(True, warn_only=torch.is_deterministic_algorithms_warn_only_enabled())
    torch.backends.cudnn.benchmark = False
    if sets_workspace and torch.cuda.is_initialized():
        warn(
            "pillion.deterministic comes too late for cuBLAS's workspace, since CUDA has already started. Call it at "
            "the top of the script."
        )
