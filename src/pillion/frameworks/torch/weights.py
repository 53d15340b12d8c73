"""A model file's weights, into a module that was just built for them."""

from collections import OrderedDict
from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import nn

from pillion.frameworks.torch import internals, tensors
from pillion.frameworks.torch.modules import ModuleView


def notes(model: nn.Module) -> dict[str, Any]:
    """What a model file needs beside the state dict."""
    view = ModuleView(model)
    versions = internals.versions_of(view.raw)
    return {
        "versions": {view.plain(f"{name}.")[:-1]: each for name, each in versions.items() if each != {"version": 1}},
        "buffers": {
            name: str(each.dtype) for name, each in view.unlisted_buffers().items() if each.is_floating_point()
        },
    }


def adopt_state(model: nn.Module, state: Mapping[str, Any], saved_notes: Mapping[str, Any] | None) -> None:
    """For a model that nobody else holds yet: it takes the saved dtypes and ties, and its own hooks see the names."""
    view = ModuleView(model)
    raw = {view.plain(name): name for name in view.raw}
    _match_dtypes(view, state, (saved_notes or {}).get("buffers", {}))
    _match_ties(view, state)
    loaded = OrderedDict((raw.get(name, name), value) for name, value in state.items())
    versions = internals.versions_of(view.raw)
    if saved_notes:
        for name in versions:
            versions[name] = saved_notes["versions"].get(view.plain(f"{name}.")[:-1], {"version": 1})
    internals.set_versions(loaded, versions)
    model.load_state_dict(loaded)
    model.eval()


def _match_dtypes(view: ModuleView, state: Mapping[str, Any], buffers: Mapping[str, str]) -> None:
    floats = {value.dtype for value in state.values() if isinstance(value, torch.Tensor) and value.is_floating_point()}
    usual = floats.pop() if len(floats) == 1 else None  # for an entry that a hook is going to rename
    wanted = {name: getattr(state.get(name), "dtype", usual) for name in view.entries}
    wanted |= {name: vars(torch).get(dtype.removeprefix("torch.")) for name, dtype in buffers.items()}
    for name, live in {**view.unlisted_buffers(), **view.entries}.items():
        if name not in state and name not in view.lazy and not getattr(live, "is_floating_point", bool)():
            continue
        dtype = wanted.get(name)
        if isinstance(live, torch.Tensor) and isinstance(dtype, torch.dtype) and dtype != live.dtype:
            if not (dtype.is_floating_point or dtype.is_complex):
                live.requires_grad = False
            live.data = live.data.to(dtype)
    for name, value in state.items():
        if name not in view.entries and isinstance(value, torch.Tensor):
            view.set_buffer(name, value)  # one that the constructor registers as None


def _match_ties(view: ModuleView, state: Mapping[str, Any]) -> None:
    """A script may tie or untie weights after the constructor has run."""
    by_saved: dict[int, nn.Parameter] = {}
    by_live: dict[Hashable, torch.Tensor] = {}
    for name, live in view.entries.items():
        saved = state.get(name)
        if not isinstance(live, nn.Parameter) or name in view.lazy or not isinstance(saved, torch.Tensor):
            continue
        if saved.shape != live.shape or not live.numel() or live.layout is not torch.strided:
            continue
        first = by_live.setdefault(tensors.identity(live), saved)
        own = live if first is saved or torch.equal(first, saved) else nn.Parameter(saved.clone(), live.requires_grad)
        if (wanted := by_saved.setdefault(id(saved), own)) is not live:
            owner, _, attribute = name.rpartition(".")
            setattr(view.modules[owner], attribute, wanted)
