"""FSDP1 and FSDP2: a module's shards as they lie on this rank. Nothing here waits for another rank."""

import sys
from typing import Any

import torch
from torch import nn

from pillion.frameworks.torch.parallel import has_joined, internals

FLAT_WRAPPER = "FullyShardedDataParallel"
SHARDED_OVER = "_pillion_sharded_over"
"""On a plain tensor that is a shard of FSDP1: the process group that holds the other shards."""


def reshard(module: nn.Module) -> None:
    """After a forward pass alone, gathered copies stand in place of the parameters that the optimizer has."""
    for unit in _units(module, "FSDPModule"):
        unit.reshard()
    for unit in _units(module, FLAT_WRAPPER):
        internals.reshard_flat(unit)
        for shard in internals.flat_shards(unit):
            setattr(shard, SHARDED_OVER, unit.process_group)


def flat_units(module: nn.Module) -> list[Any]:
    """The FSDP1 wrappers in a module that do shard."""
    return [unit for unit in _units(module, FLAT_WRAPPER) if internals.flat_shards(unit)]


def local_state(module: nn.Module) -> dict[str, Any]:
    """In place of `state_dict`, which gathers under FSDP1. It leaves out the buffers, which are never sharded."""
    reshard(module)
    extra = {name: child.get_extra_state() for name, child in with_extra_state(module).items()}
    return dict(module.named_parameters()) | extra


def with_extra_state(module: nn.Module) -> dict[str, nn.Module]:
    return {
        f"{name}._extra_state".removeprefix("."): child
        for name, child in module.named_modules()
        if type(child).get_extra_state is not nn.Module.get_extra_state
    }


def like(shard: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    """Marks `tensor` as spread over the same ranks as `shard`, if that is one."""
    if group := getattr(shard, SHARDED_OVER, None):
        setattr(tensor, SHARDED_OVER, group)
    return tensor


def gradient_of(parameter: torch.Tensor) -> torch.Tensor | None:
    """A rank that has no share of a parameter has an empty gradient of it, so that all ranks list the same ones."""
    if not hasattr(parameter, SHARDED_OVER):
        return parameter.grad
    return like(parameter, parameter.new_empty(0) if parameter.grad is None else parameter.grad)


def holds_back_gradients(module: nn.Module) -> bool:
    """Whether it has gradients that it has not yet reduced over the ranks."""
    held = (each for unit in _units(module, "FSDPModule") for each in internals.unreduced_gradients(unit))
    return any(each is not None for each in held) or any(map(internals.has_unreduced_flat_gradient, flat_units(module)))


def _units(module: nn.Module, kind: str) -> list[Any]:
    wrapper = getattr(sys.modules.get("torch.distributed.fsdp"), kind, None)
    return [each for each in module.modules() if isinstance(each, wrapper)] if wrapper and has_joined() else []
