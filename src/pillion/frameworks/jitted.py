"""What a guard inside `jit` has decided, as read from the tracked state."""

import math
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from pillion.frameworks import registry
from pillion.store.pending import Pending

PASSED, SPIKE, NOT_FINITE = range(3)


@dataclass(frozen=True, slots=True)
class GuardDecision:
    """On a step's last update. Only `ready` is sure not to wait for the device."""

    metrics: dict[str, Any]
    outcome: float | Pending

    def ready(self) -> bool:
        return isinstance(self.outcome, float) or self.outcome.ready()

    def is_finite(self) -> bool:
        return float(self.outcome) != NOT_FINITE

    def skipped(self) -> str | None:
        """The reason, if it was."""
        reasons = {SPIKE: "the gradient norm is above its bound", NOT_FINITE: "the gradient or update is not finite"}
        return reasons.get(math.trunc(float(self.outcome)))


@dataclass(frozen=True, slots=True)
class Guard:
    prefix: str
    part: str
    counters: Callable[[Any], tuple[Any, Any, Any]]
    """From the part: the count of skips, and the last update's norm and outcome."""

    def read(self, tracked: Mapping[str, Any]) -> GuardDecision:
        skips, norm, outcome = self.counters(tracked[self.part])
        metrics = {f"{self.prefix}/skips": skips, f"{self.prefix}/norm": norm}
        return GuardDecision(metrics, registry.named("jax").number(outcome))


def guards(tracked: Mapping[str, Any]) -> list[Guard]:
    module = sys.modules.get("pillion.frameworks.jax.guard")  # a script that has a guard has imported it
    found = [(part, each) for part, value in tracked.items() for each in module.find(value)] if module else []
    return [Guard(f"guard{index + 1 if index else ''}", *each) for index, each in enumerate(found)]
