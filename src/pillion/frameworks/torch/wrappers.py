"""Finds the user's own module inside what trains it."""

import sys
from typing import Any

from torch import nn

from pillion.frameworks.torch import internals
from pillion.frameworks.torch.libraries import internals as libraries
from pillion.frameworks.torch.modules import unwrap
from pillion.frameworks.torch.parallel import fsdp


def plain_model(model: Any) -> Any:
    """Out of `pillion.trainable`, DDP, `torch.compile` and Fabric. What is left has the same weights."""
    module: Any = unwrap(model)
    while True:
        if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel) or libraries.is_fabrics(module):
            module = module.module
        elif internals.COMPILED_CHILD in internals.children(module):
            (module,) = module.children()
        else:
            return module


def own_model(model: Any) -> Any:
    """Out of FSDP1 too, without which it cannot be used. It can still be asked for its class and its config."""
    module = plain_model(model)
    while type(module).__name__ == fsdp.FLAT_WRAPPER or internals.CHECKPOINTED_CHILD in internals.children(module):
        module = plain_model(next(module.children()))
    return module


def own_class(module: nn.Module) -> type:
    """FSDP2 gives a module a subclass that it makes on the spot."""
    mixin = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", None)
    return type(module).__bases__[-1] if mixin in type(module).__bases__ else type(module)
