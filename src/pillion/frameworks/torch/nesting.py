"""Optimizers that hold others, as SAM, Lookahead and the wrappers of Accelerate and Fabric do."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

_OF_AN_OPTIMIZER = ("step", "zero_grad", "state_dict", "load_state_dict", "param_groups")


def is_optimizer(value: Any) -> bool:
    """Many wrappers only act like one. A scheduler holds an optimizer too, but has no `zero_grad`."""
    if isinstance(value, Optimizer):
        return True
    if not hasattr(type(value), "step") or isinstance(value, nn.Module):
        return False
    return all(hasattr(value, name) for name in _OF_AN_OPTIMIZER) and any(_members(value))


def is_stock(optimizer: Any) -> bool:
    """torch's own keep all their state in `state`, and never write to their groups."""
    return type(optimizer).__module__.startswith("torch.")


def nested(optimizer: Any) -> dict[str, Any]:
    """The optimizer itself under "", and then each one that it holds, at any depth, under its attribute's path."""
    found, seen = [("", optimizer)], {id(optimizer)}
    for prefix, outer in found:
        for name, inner in _members(outer):
            if id(inner) not in seen:
                seen.add(id(inner))
                found.append((f"{prefix}.{name}".removeprefix("."), inner))
    return dict(found)


def held(optimizer: Any) -> dict[str, Any]:
    """Those that it holds itself. A link from an inner optimizer back to its wrapper does not count."""
    return {name: inner for name, inner in _members(optimizer) if not _leads_back(inner, optimizer)}


def groups(optimizer: Any) -> list[dict[str, Any]]:
    """Its own, which a wrapper may lack."""
    return getattr(optimizer, "param_groups", [])


def parameters(optimizer: Any) -> list[torch.Tensor]:
    own = [parameter for group in groups(optimizer) for parameter in group["params"]]
    return own or [parameter for inner in held(optimizer).values() for parameter in parameters(inner)]


def _members(optimizer: Any) -> Iterator[tuple[str, Any]]:
    for name, value in getattr(optimizer, "__dict__", {}).items():
        if isinstance(value, list | tuple | dict):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            for key, item in items if name not in ("state", "param_groups") else ():
                if isinstance(item, Optimizer):
                    yield f"{name}.{key}", item
        elif all(hasattr(type(value), each) for each in _OF_AN_OPTIMIZER[:4]) and not isinstance(value, nn.Module):
            yield name, value


def _leads_back(inner: Any, outer: Any) -> bool:
    """Of two that refer to each other, the wrapper is the one that is not torch's own, or else the first by name."""

    def rank(optimizer: Any) -> tuple[bool, str, int]:
        return is_stock(optimizer), type(optimizer).__qualname__, id(optimizer)

    return any(each is outer for each in nested(inner).values()) and rank(inner) <= rank(outer)
