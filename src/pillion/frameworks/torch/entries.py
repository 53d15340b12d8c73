"""A module that exists, as the target of a warm start."""

import contextlib
import dataclasses
import functools
import re
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from pillion.errors import UsageError, warn
from pillion.frameworks.adapter import ArraySpec, SavedArray
from pillion.frameworks.torch import internals, load_hooks, pretrained, tensors, wrappers
from pillion.frameworks.torch.libraries import internals as libraries
from pillion.frameworks.torch.modules import ModuleView, fingerprint_of
from pillion.frameworks.torch.parallel import fsdp

Place = tuple[ArraySpec | None, Hashable]
"""What it holds, or None where anything will do, and an identity that tied places share."""

Versions = Mapping[str, Mapping[str, Any]]
"""Of submodules' formats, where a file has them. One that is not listed has version 1."""

_OF_EVERY_MODULE = frozenset(vars(nn.Module())) | internals.DERIVED_ATTRIBUTES


class Entries:
    """Owns what the module offers to be filled, and what its load hooks have said about one source.

    `build` makes a saved value that is not an array.
    """

    def __init__(self, model: Any, build: Callable[[Any], Any]) -> None:
        self.module, self._build = wrappers.plain_model(model), build
        if any(map(libraries.is_offloaded, self.module.modules())):
            raise UsageError(
                f"Accelerate has offloaded weights of this {type(self.module).__name__}, and would put its own copies "
                "back over the loaded ones. Load the weights first, and dispatch the model afterwards."
            )
        self._view = view = ModuleView(self.module)
        self.pretrained = dict(pretrained.outermost(self.module))
        self._tensors = dict(view.entries)
        paths = self.module.named_modules(remove_duplicate=False)
        self._by_path = {f"{path}." if path else "": each for path, each in paths}
        self.unsaved: list[str] = []
        """The parameters and buffers that its state dict leaves out."""
        self.hollow: list[str] = []
        """The tensors outside its state dict that are on the meta device. Only a buffer can be filled."""
        self._look_beyond_state_dict()
        self.places = {name: self._place(name, item) for name, item in self._tensors.items()}
        self.optional = {at + name for at, each in self.pretrained.items() for name in libraries.unsaved_keys(each)}
        """What the module itself says that a source may lack."""
        self._hooked: dict[str, tuple[nn.Module, dict[str, Any]]] = {}
        """By raw path, each module whose hooks have to translate, and the saved values below it."""

    def has_values(self, name: str) -> bool:
        item = self._tensors[name]
        return not (getattr(item, "is_meta", False) or nn.parameter.is_lazy(item))

    def is_as_saved(self, name: str, fingerprints: Mapping[str, str]) -> bool:
        """Whether a frozen parameter, which was not saved, has the values that it had then."""
        is_known = name in fingerprints and self.has_values(name)
        return is_known and fingerprint_of(self._tensors[name]) == fingerprints[name]

    def ignores(self, name: str) -> bool:
        owners = [self.module, *(each for prefix, each in self.pretrained.items() if name.startswith(prefix))]
        listed = any(re.search(pattern, name) for each in owners for pattern in libraries.ignored_keys(each))
        return listed or any(pretrained.is_obsolete(each, name) for each in owners[1:])

    def through_hooks(self, saved: dict[str, Any], versions: Versions | None) -> dict[str, Any]:
        """The saved values as they will reach the module's tensors. The module is not changed."""
        result = dict(saved)
        for path, owner in () if fsdp.flat_units(self.module) else load_hooks.hooked(self.module):
            prefix = self._name(path)
            own = {name: value for name, value in saved.items() if name.startswith(prefix)}
            if self._fits(own, prefix):
                continue
            try:
                trial = load_hooks.try_out(owner, self._as_saved(own, versions, path))
            except Exception as error:  # the user's code, or an attribute that cannot be copied
                warn(
                    f"The load hooks of {type(owner).__name__} could not be tried on a copy of it ({error!r}), so the "
                    "saved names are taken as they are. If they are older ones, pass `rename`."
                )
                continue
            self._hooked[path] = owner, own
            result = {name: value for name, value in result.items() if name not in own}
            result |= self._outcome(trial, owner, path, own)
        return result

    def load(self, found: Mapping[str, Any], versions: Versions | None) -> None:
        prefixes = tuple(map(self._name, self._hooked))
        for_hooks = OrderedDict[str, Any]()
        all_versions = self._versions(versions, "") if versions is not None else {}
        # A tensor that was made in inference mode can be written only there.
        is_inference = any(self.has_values(name) and _is_inference(self._tensors[name]) for name in found)
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.inference_mode() if is_inference else contextlib.nullcontext())
            for path, (owner, own) in self._hooked.items():
                stack.enter_context(load_hooks.receiving(owner, functools.partial(self._receive, found, path)))
                for_hooks.update((_listed(path) + key, item) for key, item in self._as_saved(own, None, path).items())
                all_versions |= {
                    f"{path}{key}".rstrip("."): each for key, each in self._versions(versions, path).items()
                }
            stack.enter_context(load_hooks.never_strict(self.module) if for_hooks else contextlib.nullcontext())
            internals.set_versions(for_hooks, all_versions)
            direct = [name for name in found if name in self.hollow or not name.startswith(prefixes)]
            self._view.load({name: self._filled(name, self._tensors[name], found[name]) for name in direct}, for_hooks)

    def _look_beyond_state_dict(self) -> None:
        seen = set(map(id, self._tensors.values()))
        for path, owner in self._by_path.items():
            prefix, registered = self._name(path), load_hooks.own_tensors(owner)
            for key, tensor in (*registered.items(), *_plain_tensors(owner)):
                if id(tensor) in seen or (name := prefix + key) in self._view.entries:
                    continue
                seen.add(id(tensor))
                if tensor.is_meta:
                    self.hollow.append(name)
                    self._tensors.update({name: tensor} if internals.has_buffer(owner, key) else {})
                elif key in registered:
                    self.unsaved.append(name)

    def _place(self, name: str, item: Any) -> Place:
        if not _is_dense(name, item):
            return None, (id(self), name)
        if item.is_meta:
            return ArraySpec(str(item.dtype).removeprefix("torch."), tuple(item.shape), {}), id(item)
        return tensors.describe(item.detach()), tensors.identity(item)

    def _name(self, path: str) -> str:
        return _listed(self._view.plain(path))

    def _entry(self, path: str, live: Any) -> str:
        """A hook of `state_dict` may have given the tensor another name than its path."""
        if (name := self._name(path)) in self._tensors or live is None:
            return name
        return next((key for key, each in self._tensors.items() if each is live), name)

    def _fits(self, saved: Mapping[str, Any], prefix: str) -> bool:
        specs = {name: self.places[name][0] for name in self._view.entries if name.startswith(prefix)}
        return specs.keys() == saved.keys() and all(
            spec is None or (isinstance(saved[name], SavedArray) and saved[name].spec.shape == spec.shape)
            for name, spec in specs.items()
        )

    def _as_saved(self, saved: Mapping[str, Any], versions: Versions | None, path: str) -> OrderedDict[str, Any]:
        """A state dict for the module at `path`, with the names that wrappers inside it add."""
        below = (f"{name}." for name, _ in self._by_path[path].named_modules() if name)
        raw = {self._name(path + each): _listed(each) for each in ("", *below)}
        state = OrderedDict[str, Any]()
        for name, value in saved.items():
            prefix = next(name[:end] for end in range(len(name), -1, -1) if name[:end] in raw)
            state[raw[prefix] + name[len(prefix) :]] = self._on_cpu(value)
        internals.set_versions(state, self._versions(versions, path))
        return state

    def _versions(self, versions: Versions | None, path: str) -> dict[str, Any]:
        """A source that has none gives none, as when torch loads any safetensors file."""
        names = (name for name, _ in self._by_path[path].named_modules(remove_duplicate=False))
        plain = {name: self._name(f"{path}{name}." if name else path)[:-1] for name in names}
        return {name: {} if versions is None else dict(versions.get(plain[name], {"version": 1})) for name in plain}

    def _on_cpu(self, saved: Any) -> Any:
        if not isinstance(saved, SavedArray):
            return self._build(saved)
        return tensors.build(dataclasses.replace(saved, spec=dataclasses.replace(saved.spec, traits={})))

    def _outcome(self, trial: load_hooks.Trial, owner: nn.Module, path: str, saved: dict[str, Any]) -> dict[str, Any]:
        """Also notes the tensors that the hooks resize, and those that they do without."""
        paths = {
            f"{name}.{key}".removeprefix("."): live
            for name, each in owner.named_modules(remove_duplicate=False)
            for key, live in {**load_hooks.own_tensors(each), load_hooks.EXTRA_STATE: None}.items()
        }
        entries = {key: name for key, live in paths.items() if (name := self._entry(path + key, live)) in self.places}
        # An entry that stands for no tensor, such as a quantised layer's scale, is the module's own to read.
        outcome = {name: saved[name] for name in saved.keys() & self.places.keys() - set(entries.values())}
        for key, name in entries.items():
            twin, value = trial.arrived.get(key, (None, None))
            if key not in trial.arrived or (twin is not None and value is twin):
                self.optional.update([name] if trial.missing is not None and key not in trial.missing else [])
            elif _is_dense(name, value) and _is_dense(name, twin):
                outcome[name] = tensors.as_saved(value, functools.partial(torch.detach, value))
                spec, identity = self.places[name]
                self.places[name] = spec and dataclasses.replace(spec, shape=tuple(twin.shape)), identity
            else:
                outcome[name] = None
        return dict.fromkeys(self._name(path + key) for key in trial.unexpected) | outcome

    def _receive(self, found: Mapping[str, Any], path: str, key: str, live: Any, value: Any) -> Any:
        if (name := self._entry(path + key, live)) not in found or name in self.hollow:
            return load_hooks.DROP
        return value if found[name] is None else self._filled(name, live, found[name])

    def _filled(self, name: str, live: Any, saved: Any) -> Any:
        if not isinstance(saved, SavedArray):
            return self._build(saved)
        if not _is_dense(name, live):
            return tensors.build(saved)
        if live.is_meta:
            return self._materialise(live, tensors.build(saved)).detach()
        return tensors.overwrite(saved, live.detach())

    def _materialise(self, live: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        """In the same object, which an optimizer may hold, unless a weak reference forbids that, as an RNN's does."""
        real = nn.Parameter(values, live.requires_grad) if isinstance(live, nn.Parameter) else values
        if not weakref.getweakrefcount(live):
            torch.utils.swap_tensors(live, real)
            return live
        for owner in self.module.modules():
            for key in [key for key, each in load_hooks.own_tensors(owner).items() if each is live]:
                setattr(owner, key, real)
        return real


def _listed(path: str) -> str:
    return path.replace(f"{internals.CHECKPOINTED_CHILD}.", "")


def _is_dense(name: str, item: Any) -> bool:
    whole = isinstance(item, torch.Tensor) and not name.endswith(load_hooks.EXTRA_STATE)
    return whole and not nn.parameter.is_lazy(item) and item.layout is torch.strided


def _is_inference(item: Any) -> bool:
    return isinstance(item, torch.Tensor) and item.is_inference()


def _plain_tensors(module: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Those in attributes that torch does not know of, but for a weight that a hook computes for each call."""
    for name, value in vars(module).items():
        if name in _OF_EVERY_MODULE or any(hasattr(module, name + suffix) for suffix in ("_orig", "_v")):
            continue
        if isinstance(value, torch.Tensor):
            yield name, value
        elif isinstance(value, dict | list | tuple):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                if isinstance(item, torch.Tensor):
                    yield f"{name}.{key}", item
                elif isinstance(item, nn.Module):
                    yield from ((f"{name}.{key}.{inner}", each) for inner, each in item.named_parameters())
