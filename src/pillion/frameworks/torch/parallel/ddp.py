"""Brings DDP's reducer back to where it stood.

After its first pass, DDP lays out its buckets anew, in the order in which the gradients came. An element's place in
its bucket decides the order in which the ranks' gradients are added, and from three ranks on that changes the sum. So
the order of those first passes is noted, and a resume plays it to the new reducer.
"""

import contextlib
import functools
import gc
import weakref
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from pillion.errors import listing, warn
from pillion.frameworks.torch.gradients import is_spent
from pillion.frameworks.torch.parallel import internals


class Reducers:
    """One `Reducer` for each DDP around tracked parameters, under the name of the first of them."""

    def __init__(self) -> None:
        self._known: dict[str, Reducer] = {}
        self._seen: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()
        self._built_since: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()
        self._hook: RemovableHandle | None = None

    def find(self, names: Mapping[int, str]) -> dict[str, "Reducer"]:
        """A wrapper that is new since the last call takes the place of an older one, as after unfreezing a layer."""
        new = self._new_wrappers(names)
        if any(len(each) > 1 for each in new.values()):
            new.clear()
            gc.collect()
            new = self._new_wrappers(names)
        for name, (first, *others) in new.items():
            self._seen.update([first, *others])
            if name in self._known:
                self._known[name].stop_listening()
            self._known[name] = Reducer(first)
            if others and self._known[name].will_rebuild():
                warn(f"Several DDPs wrap {name}, so a resume may differ by rounding. Delete those that do not train.")
        self._known = {name: each for name, each in sorted(self._known.items()) if each.is_alive()}
        if self._hook is None and any(each.order_matters for each in self._known.values()):
            self._hook = register_module_module_registration_hook(self._note_wrapper)
        return self._known

    def _note_wrapper(self, parent: torch.nn.Module, *_: Any) -> None:
        """The DDP that it replaces may stay alive, and a search at each save would take too long."""
        if isinstance(parent, DistributedDataParallel):
            self._built_since.add(parent)

    def state_dict(self) -> dict[str, Any]:
        rewrapped = {id(each) for ddp in self._built_since - self._seen for each in ddp.parameters()}
        if gone := [name for name, each in self._known.items() if each.order_matters and each.is_replaced(rewrapped)]:
            warn(
                f"The DDP around {listing(gone)} was replaced inside the loop, so a resume from here differs by "
                "rounding. Wrap the model anew only between two loops."
            )
        return {name: each.state_dict() for name, each in self._known.items() if each.is_alive()}

    def close(self) -> None:
        self._seen.clear()
        if self._hook:
            self._hook.remove()
            self._hook = None
        while self._known:
            self._known.popitem()[1].stop_listening()

    def _new_wrappers(self, names: Mapping[int, str]) -> dict[str, list[DistributedDataParallel]]:
        """Many a script tracks the module inside the wrapper, which does not lead back to it."""
        found = defaultdict(list)
        for each in gc.get_objects() if names else ():
            is_new = issubclass(type(each), DistributedDataParallel) and each not in self._seen
            if (
                is_new
                and "reducer" in vars(each)
                and (own := [names[id(p)] for p in each.parameters() if id(p) in names])
            ):
                found[own[0]].append(each)
        return found


class Reducer:
    """Notes one DDP's first passes, and replays them. It does not keep the DDP, and so its buckets, alive."""

    def __init__(self, ddp: DistributedDataParallel) -> None:
        self._ddp = weakref.ref(ddp)
        self.order_matters = ddp.process_group.size() > 2
        self._parameters = [each for each in ddp.parameters() if each.is_floating_point() or each.is_complex()]
        self._order: list[int] = []
        """The parameters whose gradients have come, in the passes before the buckets were laid out anew."""
        self._hooks: list[RemovableHandle] = []
        with self._thawed():
            for index, each in enumerate(self._parameters) if self.will_rebuild() else ():
                note = torch.compiler.disable(functools.partial(self._note, index))
                self._hooks.append(each.register_post_accumulate_grad_hook(note))

    @property
    def ddp(self) -> Any:
        return self._ddp()

    def is_alive(self) -> bool:
        return self._ddp() is not None

    def is_replaced(self, rewrapped: set[int]) -> bool:
        return not (self.is_alive() and rewrapped.isdisjoint(map(id, self._parameters)))

    def will_rebuild(self) -> bool:
        return self.order_matters and internals.will_rebuild_buckets(self.ddp)

    def counting_hook_states(self) -> list[Any]:
        """Those of PowerSGD and post-local SGD, which act otherwise as their count of passes grows."""
        return [state for state in internals.hook_states(self.ddp) if hasattr(state, "iter")]

    def state_dict(self) -> dict[str, Any]:
        if not self.will_rebuild():
            self.stop_listening()
        return {"order": self._order, "has_synced": bool(self.ddp.require_forward_param_sync)}

    def replay(self, order: list[int]) -> bool:
        """All ranks of the DDP call it. True if it has run backward passes, and with them the script's hooks."""
        due = self._passes(order)[len(self._passes(self._order)) :]
        if not (due and self.will_rebuild() and max(order) < len(self._parameters)):
            return False
        with self._thawed(), self._as_at_the_start(), torch.enable_grad():
            for each in due:
                internals.replay_pass(self.ddp, [self._parameters[index] for index in each])
        self._order = list(order)
        return True

    def set_synced(self, has_synced: bool) -> None:
        """After a pass under `no_sync` or `no_grad`, the next one does not broadcast rank 0's buffers."""
        self.ddp.require_forward_param_sync = has_synced
        if self.ddp.find_unused_parameters and not (has_synced or self.ddp.static_graph):
            for each in self._parameters:  # the reducer has to know that the window so far has used them
                if each.requires_grad and each.grad is not None and not is_spent(each.grad):
                    each.backward(torch.full_like(each, -0.0))

    def stop_listening(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _note(self, index: int, _: torch.Tensor) -> None:
        if self.is_alive() and self.ddp.require_forward_param_sync and internals.will_rebuild_buckets(self.ddp):
            self._order.append(index)

    def _passes(self, order: list[int]) -> list[Collection[int]]:
        """A static graph counts the gradients in one pass, and takes their order from the next, which has the same."""
        if not (order and self.ddp.static_graph):
            return [dict.fromkeys(order)] if order else []
        first, second = order[: len(order) // 2], order[len(order) // 2 :]
        return [first, second] if sorted(first) == sorted(second) else [order]

    @contextlib.contextmanager
    def _thawed(self) -> Iterator[None]:
        """A GAN freezes its critic for a part of each step, and the reducer still has those parameters."""
        frozen = [each for each in self._parameters if not (each.requires_grad or each.is_inference())]
        for each in frozen:
            each.requires_grad = True
        try:
            yield
        finally:
            for each in frozen:
                each.requires_grad = False

    @contextlib.contextmanager
    def _as_at_the_start(self) -> Iterator[None]:
        """A restored hook's buffers fit only the new buckets, so the hook must not use them yet."""
        gradients = [each.grad for each in self._parameters]
        counts = [(state, state.iter) for state in self.counting_hook_states()]
        for each in self._parameters:
            each.grad = None
        for state, _ in counts:
            state.iter = 0
        try:
            yield
        finally:
            for each, gradient in zip(self._parameters, gradients, strict=True):
                each.grad = gradient
            for state, count in counts:
                state.iter = count
