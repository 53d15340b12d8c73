"""The size of gradients and weights."""

import math
from collections import defaultdict
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from pillion.frameworks import registry
from pillion.frameworks.base import careful_norm
from pillion.plugins.base import Plugin, plugin
from pillion.plugins.parameters import parameters
from pillion.plugins.schedule import Every, Schedule
from pillion.plugins.view import Check, RunView


@plugin("norms")
class Norms(Plugin):
    """Log `grad/norm`, `grad/max`, `weight/norm` and `weight/max`, and the same for each tensor.

    Gradients are read at `run.check`, or else as a PyTorch optimizer steps, and without the loss scale.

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
        self._sizes: dict[str, tuple[float, float]] = {}
        self._spent: set[str] = set()
        self._total: float | None = None

    def _read(self, check: Check, keep: set[str]) -> None:
        names = check.gradients().keys()
        if fresh := [name for name in names if name not in keep]:
            norms, largest = check.norms(self.norm), check.norms(math.inf)
            self._sizes.update((name, (norms[name], largest[name])) for name in fresh if name in norms)
        if fresh or not self._sizes:
            # A check that covers everything knows the total best: it may have been given the norm before clipping.
            self._total = check.norm(self.norm) if len(fresh) == len(self._sizes) else None

    def _measure(self, arrays: dict[str, Any]) -> dict[str, tuple[float, float]]:
        names = defaultdict(list)
        for name, array in arrays.items():
            if framework := registry.of_array(array):
                names[framework].append(name)
        sizes: dict[str, tuple[float, float]] = {}
        for framework, own in names.items():
            norms, largest = (framework.norms([arrays[name] for name in own], each) for each in (self.norm, math.inf))
            sizes.update(zip(own, zip(norms.tolist(), largest.tolist(), strict=True), strict=True))
        return sizes

    def _log(self, run: RunView, kind: str, sizes: dict[str, tuple[float, float]], total: float | None = None) -> None:
        figures = {} if total is None else {f"{kind}/norm": total}
        if sizes:
            norms, largest = np.array(list(sizes.values())).T
            figures = {f"{kind}/norm": careful_norm(norms, self.norm), f"{kind}/max": float(largest.max())} | figures
        for name, (norm, most) in sizes.items() if self.per_tensor else ():
            figures[f"{kind}/norm/{name}"], figures[f"{kind}/max/{name}"] = norm, most
        run.log(figures)
