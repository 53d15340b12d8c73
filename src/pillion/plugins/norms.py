"""The size of gradients and weights."""

import functools
import math
import operator
from collections import defaultdict
from typing import Annotated, Any, cast

import numpy as np
from pydantic import Field

from pillion.frameworks import registry
from pillion.frameworks.base import careful_norm
from pillion.plugins.base import Plugin, plugin
from pillion.plugins.parameters import parameters
from pillion.plugins.schedule import Every, Schedule
from pillion.plugins.view import Check, RunView
from pillion.store.pending import Pending, derive

Number = float | Pending
Sizes = dict[str, tuple[Number, Number]]
"""By path: the norm and the largest magnitude."""


@plugin("norms")
class Norms(Plugin):
    """Log `grad/norm`, `grad/max`, `weight/norm` and `weight/max`, and the same for each tensor.

    Gradients are read at `run.check`, or else as a PyTorch optimizer steps, and without the loss scale.

    A tensor's metrics are `grad/norm/<path>` and so on.

    - Call `run.check` before clipping, or pass it `grad_norm=`.
    - In JAX, pass the gradients as `run.check(loss, of=grads)`, or only their norm with `grad_norm=`.
    - Weights are parameters: buffers, running statistics and optimizer state are left out, and tied tensors count once.
      In JAX, every other floating-point array that is tracked counts as a weight.

    >>> Norms(every=1, per_tensor=False, weights=False).norm
    2
    """

    every: Every = 50
    """The first step is always logged. Where a step that is due has no gradients, the next that has are."""
    norm: Annotated[float, Field(gt=0)] = 2
    per_tensor: bool = True
    gradients: bool = True
    weights: bool = True

    def on_start(self, run: RunView) -> None:
        self._schedule = Schedule(self.every)
        self._steps, self._schedule.steps = self._schedule.steps, []
        self._gradients_due = self._weights_due = False
        self._forget()

    def on_boundary(self, run: RunView) -> None:
        """Looks ahead, since gradients are gone by the end of their step."""
        if self._schedule.due(run) or not run.step or any((run.step + 1) % every == 0 for every in self._steps):
            self._gradients_due, self._weights_due = self.gradients, self.weights

    def on_check(self, run: RunView, check: Check) -> None:
        if self._gradients_due:
            self._read(check, keep=self._spent)

    def on_update(self, run: RunView, check: Check, optimizer: str) -> None:
        if self._gradients_due:
            self._read(check, keep=set(self._sizes))  # what a check saw may have been clipped since
            self._spent.update(check.gradients())

    def on_step(self, run: RunView) -> None:
        if self._sizes or self._total is not None:
            self._log(run, "grad", self._sizes, self._total)
            self._gradients_due = False
            self._forget()
        if self._weights_due:
            self._weights_due = False
            self._log(run, "weight", self._measure(parameters(run)))

    def state_dict(self) -> dict[str, Any]:
        return {"gradients_due": self._gradients_due, "weights_due": self._weights_due}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._gradients_due, self._weights_due = state["gradients_due"], state["weights_due"]

    def _forget(self) -> None:
        self._sizes: Sizes = {}
        self._spent: set[str] = set()
        self._total: Number | None = None

    def _read(self, check: Check, keep: set[str]) -> None:
        gradients, update = check.gradients(), cast(Any, check)  # the `_later` methods do not wait, and are not public
        if fresh := [name for name in gradients if name not in keep]:
            norms, largest = update.norms_later(self.norm), update.norms_later(math.inf)
            arrays = (name for name in fresh if registry.of_array(gradients[name]))
            self._sizes.update((name, _pick(name, norms, largest)) for name in arrays)
        if fresh or not self._sizes:
            # A check that covers everything knows the total best: it may have been given the norm before clipping.
            self._total = update.norm_later(self.norm) if len(fresh) == len(self._sizes) else None

    def _measure(self, arrays: dict[str, Any]) -> Sizes:
        names = defaultdict(list)
        for name, array in arrays.items():
            if framework := registry.of_array(array):
                names[framework].append(name)
        sizes: Sizes = {}
        for framework, own in names.items():
            values = [arrays[name] for name in own]
            norms, largest = framework.norms_later(values, self.norm), framework.norms_later(values, math.inf)
            sizes.update((name, _pick(index, norms, largest)) for index, name in enumerate(own))
        return sizes

    def _log(self, run: RunView, kind: str, sizes: Sizes, total: Number | None = None) -> None:
        figures = {} if total is None else {f"{kind}/norm": total}
        if sizes:
            norms, largest = zip(*sizes.values(), strict=True)
            figures = {
                f"{kind}/norm": derive(functools.partial(_norm_of, self.norm), *norms),
                f"{kind}/max": derive(functools.partial(_norm_of, math.inf), *largest),
            } | figures
        for name, (norm, most) in sizes.items() if self.per_tensor else ():
            figures[f"{kind}/norm/{name}"], figures[f"{kind}/max/{name}"] = norm, most
        run.log(figures)


def _pick(key: str | int, norms: Any, largest: Any) -> tuple[Number, Number]:
    return derive(operator.itemgetter(key), norms), derive(operator.itemgetter(key), largest)


def _norm_of(order: float, *norms: float) -> float:
    return careful_norm(np.array(norms), order)
