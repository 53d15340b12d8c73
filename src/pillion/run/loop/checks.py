"""What `run.check` hands to the plugins."""

import math
import weakref
from collections import defaultdict
from functools import cached_property
from typing import Any

import numpy as np

from pillion.errors import UsageError
from pillion.frameworks import registry
from pillion.frameworks.base import Framework, Gradient, careful_norm, dotted
from pillion.run.record.metrics import to_number
from pillion.state.encode import encode
from pillion.state.tracked import Tracked

Measured = dict[tuple[str, float], tuple[weakref.ref[Any], Any, float]]
"""What `run.check` leaves for the update after it: by name and order, a gradient, its revision and its norm."""


class PendingUpdate:
    """A check fills `measured`, if given. The update, which `is_final`, takes from it the norms that still hold."""

    def __init__(
        self,
        tracked: Tracked,
        loss: Any,
        of: Any,
        grad_norm: Any,
        measured: Measured | None = None,
        is_final: bool = False,
    ) -> None:
        self._tracked, self._loss, self._of, self._grad_norm = tracked, loss, of, grad_norm
        self._measured, self._is_final = measured, is_final
        self._norms: dict[float, dict[str, float]] = {}

    @cached_property
    def loss(self) -> float | None:
        return None if self._loss is None else float(to_number(self._loss, "The loss given to run.check"))

    @property
    def has_norms(self) -> bool:
        return bool(self._norms)

    @property
    def subject(self) -> str:
        return self._gradients[0].name if self._gradients and self._of is not None else ""

    @property
    def missing(self) -> list[str]:
        return [gradient.name for gradient in self._gradients if gradient.array is None]

    def gradients(self) -> dict[str, Any]:
        return {gradient.name: gradient.array for gradient in self._gradients if gradient.array is not None}

    def norm(self, order: float = 2) -> float | None:
        if self._grad_norm is not None:
            return float(to_number(self._grad_norm, "The grad_norm given to run.check"))
        norms = self.norms(order)
        if order == 2:
            total = math.hypot(*norms.values())
            return None if not norms else math.nan if any(map(math.isnan, norms.values())) else total
        return careful_norm(np.array(list(norms.values())), order) if norms else None

    def norms(self, order: float = 2) -> dict[str, float]:
        if order not in self._norms:
            found: dict[str, float] = {}
            unknown, measured = defaultdict(list), self._measured
            for gradient in self._gradients:
                if framework := registry.of_array(gradient.array):
                    norm = _recall(measured, framework, gradient, order) if measured else None
                    found[gradient.name] = math.nan if norm is None else norm
                    if norm is None:
                        unknown[framework].append(gradient)
            for framework, gradients in unknown.items():
                norms = framework.norms([each.array for each in gradients], order).tolist()
                for gradient, norm in zip(gradients, norms, strict=True):
                    found[gradient.name] = true = norm / gradient.scale if gradient.scale else math.nan
                    if measured is not None and not self._is_final and (revision := _revision(framework, gradient)):
                        measured[gradient.name, order] = weakref.ref(gradient.array), revision, true
            self._norms[order] = found
        return self._norms[order]

    @cached_property
    def _gradients(self) -> list[Gradient]:
        for hooks in self._tracked.framework_hooks():
            if (found := hooks.gradients(self._of)) is not None:
                return found
        if self._of is None:
            return []
        arrays = encode(self._of, "of", self._tracked).main_arrays().values()
        if not arrays:
            raise UsageError("run.check(of=...) takes an optimizer, a module or a tree of gradients, and got no array.")
        scale = self._tracked.loss_scale() or 1.0
        return [Gradient(dotted(array.path[1:] or array.path), array.value, scale) for array in arrays]


def _recall(measured: Measured, framework: Framework, gradient: Gradient, order: float) -> float | None:
    if known := measured.pop((gradient.name, order), None):
        array, revision, norm = known
        return norm if array() is gradient.array and revision == _revision(framework, gradient) else None
    return None


def _revision(framework: Framework, gradient: Gradient) -> tuple[int, float] | None:
    """Changes when the gradient is clipped, unscaled or added to. None for an array that does not count its writes."""
    writes = framework.write_count(gradient.array)
    return None if writes is None else (writes, gradient.scale)
