"""Learns what a module's own load hooks make of saved names and values, by loading them into a copy."""

import contextlib
import copy
import functools
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from pillion.frameworks.torch import internals

EXTRA_STATE = "_extra_state"

Receiver = Callable[[str, Any, Any], Any]
"""Gets a path, the live tensor (None for extra state) and the value for it. Returns what to load, or `DROP`."""

DROP: Any = object()


@dataclass
class Trial:
    """By paths below the module that was tried."""

    arrived: dict[str, tuple[Any, Any]] = field(default_factory=dict)
    """The copy's tensor, which a hook may have resized, and the value that reached it."""
    missing: list[str] | None = None
    """As the hooks left that list. None where an override of `load_state_dict` never got that far."""
    unexpected: list[str] = field(default_factory=list)


def hooked(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The outermost modules that have a say in what they load. Each path ends in a dot, or is empty."""
    if isinstance(module, torch.jit.ScriptModule):  # it takes no hooks, and so has none
        return
    if internals.has_load_hooks(module) or (not path and type(module).load_state_dict is not nn.Module.load_state_dict):
        yield path, module
        return
    for name, child in internals.children(module).items():
        yield from hooked(child, f"{path}{name}.") if child is not None else ()


def own_tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    options = {"recurse": False, "remove_duplicate": False}
    return dict([*module.named_parameters(**options), *module.named_buffers(**options)])  # type: ignore[arg-type]


def try_out(module: nn.Module, state: OrderedDict[str, Any]) -> Trial:
    trial = Trial()

    def note(path: str, live: Any, value: Any) -> Any:
        trial.arrived[path] = live, value
        return value if live is None else live  # so that no shape is refused, and nothing is copied

    def note_rest(missing: list[str], unexpected: list[str]) -> None:
        trial.missing, trial.unexpected = missing, unexpected

    twin = _copy_on_cpu(module)
    with receiving(twin, note), never_strict(twin, note_rest):
        twin.load_state_dict(state)
    return trial


@contextlib.contextmanager
def receiving(module: nn.Module, receiver: Receiver) -> Iterator[None]:
    """Passes each value through `receiver` after the module's own hooks, just before torch would copy it."""
    paths: dict[nn.Module, list[str]] = {}
    for path, each in module.named_modules(remove_duplicate=False):
        paths.setdefault(each, []).append(f"{path}." if path else "")

    def hook(own: list[str], owner: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
        path = max(own, key=lambda each: (prefix.endswith(each), len(each)))  # a shared module has several
        for name, live in {**own_tensors(owner), EXTRA_STATE: None}.items():
            if prefix + name in state and (value := receiver(path + name, live, state.pop(prefix + name))) is not DROP:
                state[prefix + name] = value

    with contextlib.ExitStack() as stack:
        for each, own in paths.items():
            stack.enter_context(each.register_load_state_dict_pre_hook(functools.partial(hook, own)))
        yield


def never_strict(module: nn.Module, hear: Callable[[list[str], list[str]], None] = lambda *_: None) -> Any:
    """A context in which no name is an error. An override of `load_state_dict` may not take `strict`."""

    def hook(_: nn.Module, keys: Any) -> None:
        hear(list(keys.missing_keys), list(keys.unexpected_keys))
        keys.missing_keys.clear()
        keys.unexpected_keys.clear()

    return module.register_load_state_dict_post_hook(hook)


def _copy_on_cpu(module: nn.Module) -> nn.Module:
    """A device may have no room for a second model, and `deepcopy` refuses lazy buffers and computed weights."""
    copies: dict[int, Any] = {}
    for each in module.modules():
        for tensor in (vars(each) | own_tensors(each)).values():
            if isinstance(tensor, nn.UninitializedBuffer):
                copies[id(tensor)] = type(tensor)(dtype=tensor.dtype)  # type: ignore[call-arg]
            elif type(tensor) in (torch.Tensor, nn.Parameter) and not tensor.is_meta and id(tensor) not in copies:
                twin = tensor.detach().to("cpu", copy=True)
                copies[id(tensor)] = nn.Parameter(twin, tensor.requires_grad) if type(tensor) is nn.Parameter else twin
    return copy.deepcopy(module, copies)
