"""All that pillion uses of the private side of `torch.distributed`, DDP and FSDP."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from pillion.frameworks.versions import needed_to


def default_store() -> Any:
    """The key-value store that the ranks met through. Older releases have no `get_group_store`."""
    with needed_to(torch, "reach the other ranks"):
        return torch.distributed.distributed_c10d._get_default_store()


def collectives_begun(group: Any) -> int:
    """It only sharpens the report of a stall."""
    try:
        return int(group._get_sequence_number_for_group())
    except (AttributeError, RuntimeError):
        return 0


# DTensor


def local_tensor(dtensor: Any) -> torch.Tensor:
    """`to_local` goes through autograd, or else needs a change of the grad mode for each tensor."""
    try:
        return dtensor._local_tensor
    except AttributeError:
        with torch.no_grad():
            return dtensor.to_local()


def shard_offset(dtensor: Any) -> tuple[int, ...]:
    """Where this rank's shard begins, as `torch.distributed.checkpoint` asks for it."""
    with needed_to(torch, "save or restore a DTensor"):
        (chunk,) = dtensor.__create_chunk_list__()
        return tuple(chunk.offsets)


# DDP. Nothing public reads or sets the layout of its buckets.


def will_rebuild_buckets(ddp: Any) -> bool:
    with needed_to(torch, "resume DDP exactly"):
        is_fixed = ddp._use_python_reducer or ddp._delay_all_reduce_all_params or ddp._has_rebuilt_buckets
        return not is_fixed and (ddp.static_graph or not ddp.find_unused_parameters)


def hook_states(ddp: Any) -> list[Any]:
    """Those given to `register_comm_hook`."""
    with needed_to(torch, "resume DDP exactly"):
        return [state for _, state in ddp._comm_hooks]


def replay_pass(ddp: Any, parameters: Sequence[torch.Tensor]) -> None:
    """Tells the reducer what a forward and a backward pass would, with gradients of zero that come in this order."""
    with needed_to(torch, "resume DDP exactly"):
        reducer, is_first = ddp.reducer, ddp.static_graph and not ddp._static_graph_delay_allreduce_enqueued
        reducer.prepare_for_forward()
        if reducer._rebuild_buckets():  # set-up code has made the passes that it takes
            ddp._has_rebuilt_buckets = True
            return
        reducer.prepare_for_backward([])
        for each in parameters:
            each.backward(torch.zeros_like(each))
        if is_first:
            reducer._delay_all_reduce()
            ddp._static_graph_delay_allreduce_enqueued = True


# FSDP


def reshard_flat(unit: Any) -> None:
    """FSDP1 has no public way to free the gathered copy that a forward pass alone leaves behind."""
    with needed_to(torch, "save a model under FSDP1"):
        handle, is_idle = unit._handle, unit._is_root is not None and unit.training_state.name == "IDLE"
        if is_idle and handle and handle.uses_sharded_strategy and not handle.needs_unshard():
            handle.reshard(True)
            handle.post_reshard()
            handle._prefetched = False


def flat_shards(unit: Any) -> Sequence[torch.Tensor]:
    """The parameters of one FSDP1 unit that hold only this rank's share."""
    with needed_to(torch, "save a model under FSDP1"):
        if not (handle := unit._handle) or not handle.uses_sharded_strategy:
            return ()
        return handle.flat_param._params or [handle.flat_param]


def flat_shard(parameter: torch.Tensor) -> torch.Tensor:
    """During a forward pass, FSDP1's flat parameter shows the gathered values in place of its own."""
    return getattr(parameter, "_local_shard", parameter)


def has_unreduced_flat_gradient(unit: Any) -> bool:
    with needed_to(torch, "save a model under FSDP1"):
        flat = unit._handle.flat_param
        return flat.grad is not None and flat.grad.shape != flat._sharded_size


def unreduced_gradients(unit: Any) -> Iterator[torch.Tensor | None]:
    """FSDP2 keeps them beside the gathered parameters, under `set_requires_gradient_sync(False)`."""
    with needed_to(torch, "save a model under FSDP2"):
        state = unit._get_fsdp_state()
        for group in filter(None, getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]):
            yield group._partial_reduce_output
            for each in group.fsdp_params:
                yield each.unsharded_accumulated_grad
                yield getattr(getattr(each, "_unsharded_param", None), "grad", None)
