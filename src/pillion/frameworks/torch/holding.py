"""Keeps an optimizer's moments as they are, without copying them, while training goes on."""

import contextlib
from collections.abc import Iterable

import numpy as np
import torch
from torch.optim import Optimizer

from pillion.frameworks.torch import internals, tensors
from pillion.store import dtypes
from pillion.store.dtypes import Bytes


def moments(optimizers: Iterable[Optimizer]) -> set[int]:
    """By id. Only of torch's own optimizers: another may keep their addresses, and write to those."""
    own = (each for each in optimizers if type(each).__module__.startswith("torch.optim."))
    states = (state for each in own for state in each.state.values() if type(state) is dict)
    return {id(value) for state in states for value in state.values()}


def hold(tensor: torch.Tensor) -> Bytes | None:
    """The tensor's bytes, which no write can change: while they are held, torch moves the tensor before it writes."""
    if type(tensor) is not torch.Tensor or not (tensor.is_cpu and tensor.is_contiguous()):
        return None
    if tensor.is_conj() or tensor.is_neg():
        return None
    address = tensor.data_ptr()
    if (twin := internals.copy_on_write(tensor)) is None:
        return None
    return dtypes.as_bytes(np.asarray(tensors.Memory(twin, address)))  # asking the twin for its address would move it


def let_go(tensor: torch.Tensor) -> None:
    """Make its memory its own again, for free by now: torch cannot resize memory that it takes for shared."""
    with contextlib.suppress(RuntimeError):  # the script has done just that, and meets the error itself
        tensor.data_ptr()
