"""Puts saved weights into a module, by name: into one that exists, or one that was just built for them."""

import re
from collections import OrderedDict
from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import nn

from pillion.frameworks.base import ArraySpec, SavedArray
from pillion.frameworks.torch import internals, tensors
from pillion.frameworks.torch.modules import ModuleView, fingerprint_of, unwrap


class Entries:
    """A module's state dict as the target of a warm start."""

    def __init__(self, model: Any) -> None:
        self._view = ModuleView(unwrap(model))

    def places(self) -> dict[str, tuple[ArraySpec | None, Hashable]]:
        places: dict[str, tuple[ArraySpec | None, Hashable]] = {}
        for name, item in self._view.entries.items():
            if not self._is_dense(name):
                places[name] = None, (id(self), name)
            elif item.is_meta:
                places[name] = ArraySpec(str(item.dtype).removeprefix("torch."), tuple(item.shape), {}), id(item)
            else:
                places[name] = tensors.describe(item.detach()), tensors.identity(item)
        return places

    def is_as_saved(self, name: str, fingerprints: Mapping[str, str]) -> bool:
        """Whether a frozen parameter, which was not saved, has the values that it had then."""
        item = self._view.entries[name]
        return name in fingerprints and not item.is_meta and fingerprint_of(item) == fingerprints[name]

    def ignores(self, name: str) -> bool:
        return any(re.search(pattern, name) for pattern in internals.ignored_keys(self._view.module))

    def load(self, saved: Mapping[str, Any]) -> None:
        self._view.load({name: self._filled(name, value) for name, value in saved.items()})

    def _filled(self, name: str, saved: Any) -> Any:
        if not isinstance(saved, SavedArray):
            return saved
        live = self._view.entries[name]
        if not self._is_dense(name):
            return tensors.build(saved)
        if not live.is_meta:
            return tensors.overwrite(saved, live.detach())
        built = tensors.build(saved)
        torch.utils.swap_tensors(
            live, nn.Parameter(built, live.requires_grad) if isinstance(live, nn.Parameter) else built
        )
        return live.detach()

    def _is_dense(self, name: str) -> bool:
        item = self._view.entries[name]
        whole = isinstance(item, torch.Tensor) and not name.endswith("_extra_state") and name not in self._view.lazy
        return whole and item.layout is torch.strided


def plain_model(model: Any) -> Any:
    """The user's own module, out of `pillion.trainable`, DDP and `torch.compile`."""
    module: Any = unwrap(model)
    parallel = nn.DataParallel, nn.parallel.DistributedDataParallel
    while isinstance(module, parallel) or internals.COMPILED_CHILD in internals.children(module):
        (module,) = module.children()
    return module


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
