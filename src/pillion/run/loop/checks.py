"""`run.check`, and the loss and gradients that it shows to the plugins."""

import collections
import functools
import math
import zlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from pillion.errors import UsageError
from pillion.events import Skip
from pillion.frameworks import registry
from pillion.frameworks.adapter import dotted
from pillion.frameworks.base import Gradient, careful_norm
from pillion.group import Group
from pillion.plugins.view import RunView
from pillion.run.hooks import Hooks
from pillion.run.ranks import collectives
from pillion.run.record.metrics import Number, to_number
from pillion.run.stage import CATCHING_UP, LoopState
from pillion.state.encode import encode
from pillion.state.tracked import Tracked
from pillion.store import pending
from pillion.store.pending import Pending


@dataclass
class Checks:
    """Asks the plugins whether an update may go ahead, and remembers the last step in which they refused."""

    view: RunView
    state: LoopState
    tracked: Tracked
    hooks: Hooks
    group: Group
    wake: Callable[[], None]
    skipped_at: int = -1
    orders: set[float] = field(default_factory=lambda: {2})
    """Of the norms that the plugins waited for in the last check, and so are likely to in the next."""

    def check(self, loss: Any, of: Any, grad_norm: Any) -> bool:
        update = self._pending(loss, of, grad_norm)
        reasons = [reason for hook in self.hooks.on_check if (reason := hook(self.view, update))]
        self.orders = update.orders_read
        votes = self.group.exchange([bool(reasons)], self.tracked.device_array()) if self.group.size > 1 else ()
        if any(failed for (failed,) in votes):
            reasons = reasons or ["a plugin on another rank refused it"]
        if reasons:
            for hooks in self.tracked.framework_hooks():
                hooks.skip_update(of)
            self.skipped_at = self.state.stamp
            self.wake()
            if self.state.stage is not CATCHING_UP:
                self.view.record(Skip(step=self.skipped_at, reason="; ".join(reasons)))
        return not reasons

    def before_update(self, name: str, optimizer: Any) -> None:
        update = self._pending(None, optimizer, None)
        for hook in self.hooks.on_update:
            hook(self.view, update, name)

    def _pending(self, loss: Any, of: Any, grad_norm: Any) -> "PendingUpdate":
        if self.group.size > 1:
            return SharedUpdate(self.group, self.tracked, loss, of, grad_norm)
        return PendingUpdate(self.tracked, loss, of, grad_norm, self.orders)


class PendingUpdate:
    """The loss and the gradients that an update is about to use. Each figure is computed when it is first asked for.

    Before it first waits for a device, it sets off all that is likely to be asked for, so that one wait serves.
    """

    def __init__(self, tracked: Tracked, loss: Any, of: Any, grad_norm: Any, orders: Collection[float] = ()) -> None:
        self._tracked, self._loss, self._of, self._grad_norm = tracked, loss, of, grad_norm
        self._likely_orders = orders
        self._norms: dict[float, dict[str, float] | Pending] = {}
        self.orders_read: set[float] = set()

    @property
    def loss(self) -> float | None:
        return None if (loss := self._given_loss) is None else float(self._read(loss))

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
            return float(self._read(self._given_norm))
        return _total(order, self.norms(order))

    def norms(self, order: float = 2) -> dict[str, float]:
        self.orders_read.add(order)
        self._norms[order] = found = self._read(self.norms_later(order))
        return found

    def norm_later(self, order: float) -> Number | None:
        """`norm` for `Norms`, which only logs it and so need not wait."""
        if self._given_norm is not None:
            return self._given_norm
        return pending.derive(functools.partial(_total, order), self.norms_later(order))

    def norms_later(self, order: float) -> dict[str, float] | Pending:
        if order not in self._norms:
            by_framework = collections.defaultdict(list)
            for each in self._gradients:
                by_framework[registry.of_array(each.array)].append(each)
            found: dict[str, float] | Pending = {}
            for framework in filter(None, by_framework):
                names, arrays, scales = zip(*by_framework[framework], strict=True)
                norms = framework.norms_later(arrays, order)
                found = pending.derive(functools.partial(_unscaled, names, scales), found, norms, *set(scales))
            self._norms[order] = found
        return self._norms[order]

    def _read(self, value: Any) -> Any:
        if not isinstance(value, Pending):
            return value
        for order in self._likely_orders:
            self.norms_later(order)
        _ = self._given_loss, self._given_norm
        return value.read()

    @cached_property
    def _given_loss(self) -> Number | None:
        return None if self._loss is None else to_number(self._loss, "The loss given to run.check")

    @cached_property
    def _given_norm(self) -> Number | None:
        return None if self._grad_norm is None else to_number(self._grad_norm, "The grad_norm given to run.check")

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


class SharedUpdate(PendingUpdate):
    """A `PendingUpdate` over several ranks, which exchange each figure when it is first asked for.

    All get the same figures, so their plugins go on asking in the same order.
    """

    def __init__(self, group: Group, tracked: Tracked, loss: Any, of: Any, grad_norm: Any) -> None:
        super().__init__(tracked, collectives.whole(loss), of, collectives.whole(grad_norm))
        self._group = group
        self._totals: dict[float, float | None] = {}

    @cached_property
    def loss(self) -> float | None:
        given = self._loss is not None
        own = 0.0 if self._given_loss is None else float(self._given_loss)
        terms = [(value, weight) for value, weight in self._exchange([own, float(given)])]
        return collectives.average(terms) if any(weight for _, weight in terms) else None

    def norm(self, order: float = 2) -> float | None:
        """Over all stages of a pipeline. A stage's ranks differ while they accumulate, and the largest counts."""
        if order not in self._totals:
            own = pending.read(super().norm_later(order))
            stages: dict[float, list[float]] = {}
            for norm, stage in self._exchange([-1.0 if own is None else own, self._stage(own)]):
                if not norm < 0:
                    stages.setdefault(stage, []).append(norm)
            largest = np.array([np.max(each) for each in stages.values()])
            self._totals[order] = careful_norm(largest, order) if stages else None
        return self._totals[order]

    def norm_later(self, order: float) -> Number | None:
        return self.norm(order)

    def _stage(self, norm: float | None) -> int:
        """Equal on ranks that hold the same gradients. Sharded ones are in sync, so another norm is another stage's."""
        if self._grad_norm is not None:
            return 0
        arrays = [(framework, each) for each in self.gradients().values() if (framework := registry.of_array(each))]
        if any(framework.spans_ranks(each) for framework, each in arrays):
            return zlib.crc32(repr(norm).encode())
        return zlib.crc32(" ".join(each.name for each in self._gradients).encode())

    def _exchange(self, numbers: Sequence[float]) -> list[Sequence[float]]:
        return self._group.exchange(numbers, self._tracked.device_array())


def _unscaled(
    names: Sequence[str], scales: Sequence[Number], others: dict[str, float], norms: Any, *_: Any
) -> dict[str, float]:
    """The scales come once more at the end, so that `derive` waits for them."""
    each = zip(names, norms.tolist(), map(float, scales), strict=True)
    return others | {name: norm / scale if scale else math.nan for name, norm, scale in each}


def _total(order: float, norms: dict[str, float]) -> float | None:
    if not norms:
        return None
    if order == 2:
        return math.nan if any(map(math.isnan, norms.values())) else math.hypot(*norms.values())
    return careful_norm(np.array(list(norms.values())), order)
