"""Modules: their state dict under plain names, with the modes, gradients and buffers that it leaves out."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

import torch
import xxhash
from torch import nn

from pillion.errors import listing, warn
from pillion.frameworks.adapter import MISSING, Adapter, Context, Planner, SavedArray, SavedObject, Thunk
from pillion.frameworks.selection import Trainable
from pillion.frameworks.torch import distributed, gradients, internals, tensors
from pillion.frameworks.torch.parallel import fsdp
from pillion.frameworks.torch.values import adopt
from pillion.store import dtypes


def unwrap(value: Any) -> nn.Module | None:
    module = value.model if isinstance(value, Trainable) else value
    return module if isinstance(module, nn.Module) else None


def plain_names(module: nn.Module) -> Callable[[str], str]:
    """A function that takes `module.` and `_orig_mod.` out of a name, where a wrapper put them."""
    wrapped = []
    for name, child in module.named_modules(remove_duplicate=False):
        parallel = isinstance(child, nn.DataParallel | nn.parallel.DistributedDataParallel)
        inner = "module" if parallel else internals.COMPILED_CHILD
        if inner in internals.children(child):
            wrapped.append((f"{name}." if name else "", f"{inner}."))

    def plain(name: str) -> str:
        for prefix, inner in reversed(wrapped):
            if name.startswith(prefix + inner):
                name = prefix + name[len(prefix) + len(inner) :]
        return name

    return plain if wrapped else str


def named_parameters(module: nn.Module, *, remove_duplicate: bool = True) -> dict[str, nn.Parameter]:
    plain = plain_names(module)
    return {plain(name): value for name, value in module.named_parameters(remove_duplicate=remove_duplicate)}


def named_modules(module: nn.Module, plain: Callable[[str], str] | None = None) -> list[tuple[str, nn.Module]]:
    """A wrapper and what it wraps share a plain name. The inner one comes last."""
    plain = plain or plain_names(module)
    return [(plain(f"{name}." if name else "")[:-1], child) for name, child in module.named_modules()]


class ModuleAdapter(Adapter):
    kind = "torch.module"
    role = "weights"
    unsettles = ("torch.optimizer",)  # it gives the optimizer's parameters their names

    def accepts(self, value: Any) -> bool:
        return unwrap(value) is not None

    def state(self, value: Any, context: Context) -> Any:
        return ModuleView(value).state()

    def with_extras(self, value: Any, context: Context) -> tuple[Any, Any]:
        view, hooks = ModuleView(value), context.hooks_of("torch")
        state = view.state()
        if fsdp.holds_back_gradients(view.module):
            warn(
                "FSDP holds gradients that it has not yet reduced, and a checkpoint leaves them out, so a resume from "
                "here is not exact. Keep the accumulation inside one step, with run.batches(..., accumulate=k)."
            )
        swapped = [name for name in state if id(view.entries[name]) in hooks.scored] if hooks.scored else []
        # Readers get the weights that earned the score, and a resume those that training goes on with.
        trained = {name: state[name] for name in swapped}
        state.update((name, hooks.scored[id(view.entries[name])]) for name in swapped)
        return state, {
            "evaluating": [name for name, module in view.modules.items() if not module.training],
            "buffers": {name: _detached(buffer) for name, buffer in view.unlisted_buffers().items()},
            "listed_buffers": [name for name, item in view.entries.items() if id(item) not in view.owned],
            "fingerprints": view.fingerprints,
            "lazy": view.lazy,
            "class": "{0.__module__}:{0.__qualname__}".format(type(view.modules[""])),  # without its wrappers
            **gradients.training_state(view.parameters),
            **hooks.module_attributes.save(view.modules, view.entries, view.owned),
            **({"trained": trained} if trained else {}),
        }

    def epoch_start(self, value: Any, context: Context) -> Any:
        if (module := unwrap(value)) is not None:  # so that what the head has changed is known to be state
            context.hooks_of("torch").module_attributes.save(
                dict(named_modules(module)), (), set(map(id, module.parameters()))
            )
        return MISSING

    def counts(self, value: Any) -> dict[str, int]:
        sized = [each for each in ModuleView(value).parameters.values() if not nn.parameter.is_lazy(each)]
        return {
            "total": sum(each.numel() for each in sized),
            "trainable": sum(each.numel() for each in sized if each.requires_grad),
        }

    def plan(self, saved: SavedObject, live: Any, planner: Planner) -> Thunk:
        view, extras = ModuleView(live), saved.extras
        view.check_names({*saved.state, *extras["fingerprints"], *extras["lazy"]}, planner)
        view.check_frozen(extras["fingerprints"], planner)
        state = {**saved.state, **extras.get("trained", {})}
        entries = {name: view.plan_entry(name, item, planner) for name, item in state.items()}
        tensors.require_saved(extras["buffers"], planner)
        buffers = planner.plan_loosely(extras["buffers"], view.unlisted_buffers())
        training = gradients.plan_training_state(extras, view.parameters, planner)
        attributes = planner.context.hooks_of("torch").module_attributes.plan(extras, view.modules, view.owned, planner)

        def restore() -> Any:
            view.load({name: entry() for name, entry in entries.items()})
            for name, buffer in buffers().items():
                view.set_buffer(name, buffer)
            evaluating = set(extras["evaluating"])
            for name, module in view.children:
                module.training = name not in evaluating
            training()
            attributes()
            if isinstance(live, Trainable):
                live.saved.update(saved.state)
            return live

        return restore


class ModuleView:
    """One look at a module, under plain names."""

    def __init__(self, value: Any) -> None:
        module = unwrap(value)
        assert module is not None
        self.module, self.plain = module, plain_names(module)
        self._is_flat = bool(fsdp.flat_units(module))
        self.raw = fsdp.local_state(module) if self._is_flat else module.state_dict(keep_vars=True)
        self.entries = {self.plain(name): item for name, item in self.raw.items()}
        self.parameters = {self.plain(name): item for name, item in module.named_parameters()}
        self.owned = set(map(id, self.parameters.values()))
        self.children = named_modules(module, self.plain)
        self.modules = dict(self.children)
        self.lazy = [name for name, item in self.entries.items() if nn.parameter.is_lazy(item)]
        self._tied_to: dict[Hashable, Hashable] = {}
        self.fingerprints = self._fingerprint_frozen(value) if isinstance(value, Trainable) else {}

    def state(self) -> dict[str, Any]:
        left_out = {*self.fingerprints, *self.lazy}
        return {name: _detached(item) for name, item in self.entries.items() if name not in left_out}

    def unlisted_buffers(self) -> dict[str, torch.Tensor]:
        listed = {id(item) for item in self.raw.values()}
        return {
            self.plain(name): buffer
            for name, buffer in self.module.named_buffers()
            if id(buffer) not in listed and name not in self.raw and not buffer.is_meta
        }

    def check_names(self, saved: set[str], planner: Planner) -> None:
        unexpected = [name for name in sorted(saved - self.entries.keys()) if self._buffer_owner(name) is None]
        missing = [name for name in self.entries if name not in saved]
        if unexpected or missing:
            raise planner.mismatch(
                f"has other entries than were saved (only in the checkpoint: {listing(unexpected, 4)}; "
                f"only in the script: {listing(missing, 4)})"
            )

    def check_frozen(self, saved: dict[str, str], planner: Planner) -> None:
        for name, expected in saved.items():
            item = self.entries[name]
            is_same = expected == (self.fingerprints.get(name) or fingerprint_of(item))
            if not (is_same or expected == _local_fingerprint(item)):  # version 0.1 took each rank's own shard
                raise planner.mismatch("is frozen and was not saved, and the script now loads other values", name)

    def plan_entry(self, name: str, saved: Any, planner: Planner) -> Thunk:
        live = self.entries.get(name, MISSING)
        is_weight = isinstance(live, torch.Tensor) and not name.endswith("_extra_state")
        if is_weight and not isinstance(saved, SavedArray):
            tensors.require_saved({name: saved}, planner)
        if not isinstance(live, torch.Tensor) or name in self.lazy or not isinstance(saved, SavedArray):
            return planner.plan_anew(saved, MISSING if name in self.lazy else live, name)
        if self._tied_to.setdefault(tensors.identity(live), saved.identity) != saved.identity:
            raise planner.mismatch("is tied to another tensor now, and was not when it was saved", name)
        return planner.plan(saved, live.detach(), name)

    def load(self, restored: dict[str, Any], for_hooks: OrderedDict[str, Any] | None = None) -> None:
        """Most tensors are in place already. `load_state_dict` still runs, for the module's hooks and extra state.

        `for_hooks` has more entries, under names that the hooks know, and the submodules' versions that go with them.
        """
        for name, item in restored.items():
            live = self.entries.get(name)
            if name not in self.entries:
                self.set_buffer(name, item)
            elif name not in self.lazy and _is_reshaped(live, item):
                adopt(self.entries[name], item)
        if self._is_flat:
            for name, child in fsdp.with_extra_state(self.module).items():
                child.set_extra_state(restored[self.plain(name)])
            return
        current = self.module.state_dict(keep_vars=True)
        loaded = OrderedDict((name, restored[plain]) for name in current if (plain := self.plain(name)) in restored)
        versions, is_whole = internals.versions_of(current), loaded.keys() == current.keys()
        if for_hooks is not None:
            loaded.update(for_hooks)
            versions.update(internals.versions_of(for_hooks))
        internals.set_versions(loaded, versions)
        options = {} if is_whole or for_hooks else {"strict": False}  # an override may not take `strict`
        self.module.load_state_dict(loaded, **options)

    def set_buffer(self, name: str, buffer: torch.Tensor) -> None:
        if (owner := self._buffer_owner(name)) is not None:
            internals.set_buffer(owner, name.rpartition(".")[2], buffer)

    def _buffer_owner(self, name: str) -> nn.Module | None:
        prefix, _, last = name.rpartition(".")
        owner = self.modules.get(prefix)
        return owner if owner is not None and internals.has_buffer(owner, last) else None

    def _fingerprint_frozen(self, selection: Trainable) -> dict[str, str]:
        """A parameter that ever trained or was written to stays in the saved set."""
        for name, item in self.entries.items():
            if name in selection.saved or name in self.lazy or not isinstance(item, nn.Parameter):
                continue
            version, fingerprint = selection.frozen.get(name, (None, None))
            writes = internals.write_count(item)
            if item.requires_grad:
                selection.saved.add(name)
            elif version != (now := (writes, item.dtype, id(item))) or writes is None:
                selection.frozen[name] = now, _local_fingerprint(item)
                if fingerprint is None:  # at `track`, which all ranks are in
                    is_whole = not distributed.is_dtensor(item)
                    selection.fingerprints[name] = selection.frozen[name][1] if is_whole else fingerprint_of(item)
                elif fingerprint != selection.frozen[name][1]:
                    selection.saved.add(name)
        return {name: mark for name, mark in selection.fingerprints.items() if name not in selection.saved}


def _is_reshaped(live: Any, item: Any) -> bool:
    both = isinstance(live, torch.Tensor) and isinstance(item, torch.Tensor)
    return both and (live.shape, live.dtype) != (item.shape, item.dtype)


def _detached(item: Any) -> Any:
    return fsdp.like(item, item.detach()) if isinstance(item, torch.Tensor) else item


def fingerprint_of(tensor: Any) -> str:
    """The same however a DTensor is sharded. All its ranks call this."""
    return _local_fingerprint(tensor.detach().full_tensor() if distributed.is_dtensor(tensor) else tensor)


def _local_fingerprint(tensor: torch.Tensor) -> str:
    digest = xxhash.xxh3_64(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
    if distributed.is_dtensor(tensor):
        digest.update(_local_fingerprint(distributed.local(tensor)).encode())
    elif hasattr(tensor, "__tensor_flatten__"):  # quantised weights wrap plain tensors
        for name in tensor.__tensor_flatten__()[0]:
            digest.update(_local_fingerprint(getattr(tensor, name)).encode())
    else:
        digest.update(dtypes.as_bytes(tensors.to_numpy(tensor)).data)
    return digest.hexdigest()
