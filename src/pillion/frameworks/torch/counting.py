"""A module's parameters and buffers, each once however it is tied."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from pillion.frameworks.counting import Counted
from pillion.frameworks.torch import tensors
from pillion.frameworks.torch.modules import plain_names, unwrap


def counted(model: Any) -> Iterator[Counted]:
    module = unwrap(model)
    assert module is not None
    plain, seen = plain_names(module), set()
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        described = str(tensor.dtype).removeprefix("torch."), (str(tensor.device),)
        if nn.parameter.is_lazy(tensor):
            yield Counted(plain(name), 0, *described, "lazy")
            continue
        identity = id(tensor) if tensor.is_sparse or tensor.is_sparse_csr else tensors.identity(tensor)
        if identity in seen:
            continue
        seen.add(identity)
        if isinstance(tensor, nn.Parameter):
            yield Counted(plain(name), tensor.numel(), *described, "trainable" if tensor.requires_grad else "frozen")
        else:
            yield Counted(plain(name), tensor.numel(), *described, "buffer")
