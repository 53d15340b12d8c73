"""Captures from PyTorch: hooks on submodules, and compiled code that runs as Python while capture is on."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import nn

from pillion.errors import UsageError, listing, warn
from pillion.frameworks.torch import internals
from pillion.frameworks.torch.modules import plain_names, unwrap


def is_model(value: Any) -> bool:
    return unwrap(value) is not None


def is_compiled(value: Any) -> bool:
    modules = module.modules() if (module := unwrap(value)) is not None else ()
    return any(map(internals.is_compiled, modules))


def is_scripted(module: nn.Module) -> bool:
    """torch is dropping TorchScript: 2.16 has the class, but no longer `torch.jit.script`."""
    return isinstance(module, getattr(torch.jit, "ScriptModule", ()))


def source(model: Any) -> Hashable:
    return id(model)


def reaching_compiled_code(key: Hashable) -> contextlib.AbstractContextManager[Any]:
    """A compiled graph holds neither `capture` calls nor later hooks. It stays cached, for when the block is over."""
    return torch.compiler.set_stance("force_eager")


def readable(value: Any) -> contextlib.AbstractContextManager[Any]:
    return internals.outside_transforms(value)


@contextlib.contextmanager
def watching(model: Any, offer: Callable[[str, Any], None]) -> Iterator[None]:
    root = unwrap(model)
    assert root is not None
    if is_scripted(root):
        raise UsageError("A TorchScript module runs no hooks. Capture from the Python model that it was made from.")
    plain = plain_names(root)
    # A wrapper and what it wraps share a plain name, and the inner one wins.
    modules = {plain(f"{name}.")[:-1]: module for name, module in root.named_modules() if name}
    modules.pop("", None)
    if scripted := [name for name, module in modules.items() if is_scripted(module)]:
        warn(f"TorchScript modules run no hooks, so these are not captured: {listing(scripted)}.")
    with contextlib.ExitStack() as hooks:
        for name in modules.keys() - scripted:
            hooks.enter_context(modules[name].register_forward_hook(functools.partial(_hook, offer, name)))
        yield


def _hook(offer: Callable[[str, Any], None], name: str, module: nn.Module, inputs: Any, output: Any) -> None:
    offer(name, output)
