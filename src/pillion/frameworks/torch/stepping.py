"""Sees the updates of one tracked optimizer, whichever of the optimizers nested in it makes them."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from pillion.errors import warn
from pillion.frameworks.torch import cuda, gradients, internals, nesting


class UpdateCounter:
    """Owns the step hooks on an optimizer and on those that it holds.

    An update is a step of an innermost optimizer: a wrapper's `step` may skip that, or may never be called. Several
    that step side by side, such as Muon and Adam, make one update together.
    """

    def __init__(self, name: str, optimizer: Any, before: Callable[[str, Any], None]) -> None:
        self.name, self.optimizer, self._before = name, optimizer, before
        self.members = list(nesting.nested(optimizer).values())
        self.count: int | torch.Tensor = 0
        self.is_blind = False
        self.is_dropped = False
        """Whether the step that comes next has had its gradients taken away, and so is no update."""
        self.written: set[str] = set()
        """The keys of `param_groups` that a step has been seen to write, such as Prodigy's step size."""
        self._wrappers = {id(each) for each in self.members if nesting.held(each)}
        self._is_stock = all(map(nesting.is_stock, self.members))
        self._running: dict[int, list[dict[str, Any]]] = {}
        """Those that are inside their `step`, with their groups as they were before it."""
        self._stepped: set[int] = set()
        """The innermost ones that have made the latest update."""
        self._hooks: list[RemovableHandle] = []
        self._attach()

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _attach(self) -> None:
        before, after = map(torch.compiler.disable, (self._before_step, self._after_step))
        for each in self.members:
            try:
                self._hooks += [each.register_step_pre_hook(before), each.register_step_post_hook(after)]
            except AttributeError:
                if id(each) not in self._wrappers:
                    self.is_blind = True
                    warn(
                        f"pillion cannot see the updates of {self.name}: {type(each).__name__} takes no step hooks. "
                        "They are not counted, and plugins that act at an update miss them. Call Optimizer.__init__ "
                        "in that class, or keep the optimizer that it wraps as an attribute."
                    )

    def _before_step(self, optimizer: Any, args: Any = (), kwargs: Any = None) -> tuple[Any, Any] | None:
        # torch calls the hooks twice where a `step` calls that of its base class, or a wrapper passes them on.
        if (key := id(optimizer)) in self._running:
            return None
        if cuda.is_capturing():  # this step only records, and the graph's replays will call no hook
            self.is_blind = True
            return None
        arguments = None
        if key in self._wrappers:
            if not self._running:
                self._stepped.clear()
        elif key in self._stepped or not self._stepped:
            self._stepped.clear()
            if closure := kwargs and kwargs.get("closure"):  # as Lightning gives it; the gradients are yet to come
                arguments = args, {**kwargs, "closure": self._announcing(closure)}
            elif not self.is_dropped:
                self._before(self.name, self.optimizer)
        self._running[key] = [] if self._is_stock else list(map(_options, nesting.groups(optimizer)))
        return arguments

    def _announcing(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        calls = itertools.count()

        def evaluate() -> Any:
            loss = closure()
            if not next(calls) and not self.is_dropped:
                self._before(self.name, self.optimizer)
            return loss

        return evaluate

    def _after_step(self, optimizer: Any, *_: Any) -> None:
        if (before := self._running.pop(key := id(optimizer), None)) is None:
            return
        for old, group in zip(before, nesting.groups(optimizer), strict=False):
            self.written.update(name for name, now in _options(group).items() if name not in old or old[name] != now)
        if key not in self._wrappers:
            if not (self._stepped or self.is_dropped):
                # A fused optimizer under a scaler is called even on overflow, and then leaves the weights alone.
                # On a CUDA device the count then becomes a tensor, so that only a plugin that reads it waits.
                self.count = self.count + _updates_made(getattr(optimizer, "found_inf", None))
            self._stepped.add(key)
        if self._stepped:
            gradients.mark_spent(nesting.parameters(optimizer))


def _updates_made(overflow: torch.Tensor | None) -> int | torch.Tensor:
    if overflow is None:
        return 1
    return (overflow == 0).sum() if overflow.is_cuda else int(overflow == 0)


def _options(group: dict[str, Any]) -> dict[str, Any]:
    return {name: _comparable(value) for name, value in group.items() if name != "params"}


def _comparable(value: Any) -> Any:
    """Differs after a write, and is compared without a wait for the device."""
    if isinstance(value, int | float | str | None):
        return [value]  # in a list, a NaN equals itself
    if isinstance(value, list | tuple | dict):
        return [_comparable(each) for each in (value.values() if isinstance(value, dict) else value)]
    return id(value), internals.write_count(value) if isinstance(value, torch.Tensor) else None
