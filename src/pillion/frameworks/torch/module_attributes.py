"""Which plain attributes of a tracked module and of its submodules are carried. `attributes.py` carries them."""

import functools
import weakref
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from torch import nn

from pillion.errors import listing, warn
from pillion.frameworks.adapter import Planner, Thunk
from pillion.frameworks.torch import attributes, internals
from pillion.frameworks.torch.attributes import Attributes
from pillion.frameworks.torch.parallel import fsdp

_OF_EVERY_MODULE = frozenset(vars(nn.Module())) | internals.DERIVED_ATTRIBUTES
_SOURCES = ("_orig", "_v")
"""With a parameter `weight_orig` or `weight_v`, the hook of a norm computes `weight` for each call."""


class _Known(NamedTuple):
    module: weakref.ref[nn.Module]
    attributes: Attributes
    hooks: int


class ModuleAttributes:
    """Owns an `Attributes` for each module that one run has seen. Modules come by their plain names."""

    def __init__(self) -> None:
        self._known: dict[int, _Known] = {}  # a metric's hash changes with its totals

    def save(self, modules: Mapping[str, nn.Module], listed: Collection[str], owned: Collection[int]) -> dict[str, Any]:
        """The extras for them. `listed` has the names in the state dict."""
        found, withheld = {}, {}
        for prefix, module in modules.items():
            values = _values(module)
            known = self._look_up(module, values, owned)
            if not (saved := known.attributes.save(values, owned)):
                continue
            for name, (_, value) in list(saved.items()):
                path = f"{prefix}.{name}".removeprefix(".")
                if path in listed or _is_recomputed(name, module, modules):
                    del saved[name]
                elif self._may_stand_for_more(value, module):
                    withheld[path] = saved.pop(name)[1]
            if saved:
                found[prefix] = saved
        return {"attributes": found, "withheld": withheld}

    def plan(
        self, extras: Mapping[str, Any], modules: Mapping[str, nn.Module], owned: Collection[int], planner: Planner
    ) -> Thunk:
        def of(prefix: str) -> Attributes:
            return self._look_up(modules[prefix], _values(modules[prefix]), owned).attributes

        plans = [
            of(prefix).plan(saved, modules[prefix], planner, *filter(None, [prefix]))
            for prefix, saved in extras.get("attributes", {}).items()
            if prefix in modules
        ]
        resets = [(prefix, names) for prefix, names in extras.get("reset", {}).items() if prefix in modules]
        plans += [functools.partial(of(prefix).reset, modules[prefix], names) for prefix, names in resets]

        def restore() -> None:
            for plan in plans:
                plan()
            if not planner.in_set_up:
                _warn_of_withheld(extras.get("withheld", {}), modules)

        return restore

    def _look_up(self, module: nn.Module, values: Mapping[str, Any], owned: Collection[int]) -> _Known:
        known = self._known.get(key := id(module))
        if known is None or known.module() is not module:
            known = _Known(weakref.ref(module), Attributes(values, owned), internals.hook_count(module))
            self._known[key] = known
        return known

    def _may_stand_for_more(self, value: Any, module: nn.Module) -> bool:
        """Such as `is_ready` or `cached_length`: put back without what they stand for, they would skip its set-up."""
        if self._known[id(module)].attributes.has_gained_object:
            return attributes.is_constant(value)
        inner = (each for each in module.modules() if id(each) in self._known)
        return type(value) is bool and any(internals.hook_count(each) > self._known[id(each)].hooks for each in inner)


def _values(module: nn.Module) -> dict[str, Any]:
    if type(module).__name__ == fsdp.FLAT_WRAPPER:  # it sets itself up anew at its first call
        return {}
    return {name: value for name, value in vars(module).items() if name not in _OF_EVERY_MODULE}


def _is_recomputed(name: str, module: nn.Module, modules: Mapping[str, nn.Module]) -> bool:
    if hasattr(module, f"{name}_mask"):  # a pruned weight: the next round of pruning ranks its last value
        return False
    if any(isinstance(getattr(module, name + suffix, None), nn.Parameter) for suffix in _SOURCES):
        return True
    # An attention map that is kept for a plot looks like a hidden state, but the model never reads it.
    return attributes.is_large_activation(vars(module)[name]) and not any(
        name in attributes.names_read_by(kind) for kind in set(map(type, modules.values()))
    )


def _warn_of_withheld(withheld: Mapping[str, Any], modules: Mapping[str, nn.Module]) -> None:
    def live(path: str) -> Any:
        prefix, _, name = path.rpartition(".")
        return getattr(modules.get(prefix), name, None)

    if lost := [
        path for path, value in withheld.items() if not attributes.is_constant(live(path)) or live(path) != value
    ]:
        warn(
            f"The resume leaves {listing(lost, 4)} of {type(modules['']).__name__} as the script built it. Training "
            "changed that, but also gave the module a hook or an object that cannot be saved, which it may stand for. "
            "Set those up before run.track. If it is state of its own, track it with pillion.attrs."
        )
