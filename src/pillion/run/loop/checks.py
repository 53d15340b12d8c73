"""What `run.check` hands to the plugins."""

import math
from functools import cached_property
from typing import Any

import numpy as np

from pillion.errors import UsageError
from pillion.frameworks import registry
from pillion.frameworks.base import Gradient, careful_norm, dotted
from pillion.run.record.metrics import to_number
from pillion.state.encode import encode
from pillion.state.tracked import Tracked


class PendingUpdate:
    """The loss and the gradients that an update is about to use. Each figure is computed when it is first asked for."""

    def __init__(self, tracked: Tracked, loss: Any, of: Any, grad_norm: Any) -> None:
        self._tracked, self._loss, self._of, self._grad_norm = tracked, loss, of, grad_norm
        self._norms: dict[float, dict[str, float]] = {}

    @cached_property
    def loss(self) -> float | None:
        return None if self._loss is None else float(to_number(self._loss, "The loss given to run.check"))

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
            found = dict.fromkeys((each.name for each in self._gradients if registry.of_array(each.array)), math.nan)
            for framework in registry.active():
                if own := [each for each in self._gradients if registry.of_array(each.array) is framework]:
                    norms = zip(own, framework.norms([each.array for each in own], order).tolist(), strict=True)
                    found.update((each.name, norm / each.scale) for each, norm in norms if each.scale)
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
