"""The arithmetic of the guards and of the moving average. `xp` is NumPy in a plugin, and `jax.numpy` inside `jit`."""

from dataclasses import dataclass
from typing import Any

LEAST_HISTORY = 16
"""Norms that a rolling bound is drawn from, at the least. Until then, or a full window, there is no bound."""

_LEAST_SPREAD = 0.05
"""As a share of the mean. Norms that have hardly varied would otherwise make a spike of any rise."""


@dataclass(frozen=True, slots=True)
class SpikeRule:
    """Its history is a ring of `window` norms, of which `count` have been written so far."""

    threshold: float | None
    sigmas: float | None
    window: int
    start_after: int

    def bound(self, xp: Any, history: Any, count: Any, step: Any) -> Any:
        """The largest norm that passes after `step` steps."""
        if self.threshold is not None or self.sigmas is None:
            return xp.where(step < self.start_after, xp.inf, self.threshold or xp.inf)
        filled = xp.clip(count, 1, self.window)
        mean = history.sum() / filled
        deviations = xp.where(xp.arange(self.window) < filled, history / xp.where(mean > 0, mean, 1) - 1, 0)
        spread = xp.maximum(xp.sqrt((deviations**2).sum() / filled), _LEAST_SPREAD)
        known = (count >= min(self.window, LEAST_HISTORY)) & (step >= self.start_after) & (mean > 0)
        return xp.where(known, mean * (1 + self.sigmas * spread), xp.inf)

    def remember(self, xp: Any, history: Any, count: Any, norm: Any, bound: Any) -> tuple[Any, Any]:
        """A spike counts as the bound: one spike does not hide the next, and a lasting rise is not skipped for good."""
        finite = xp.isfinite(norm)
        slot = (xp.arange(self.window) == count % self.window) & finite
        return xp.where(slot, xp.minimum(norm, bound), history), count + finite


def passes(xp: Any, norm: Any, bound: Any) -> Any:
    return xp.isfinite(norm) & (norm <= bound)


def ema_weight(xp: Any, decay: float, warmup: bool, moves: Any) -> Any:
    """The share of the live weights in an average that has moved `moves` times before."""
    return xp.maximum(1 - decay, 9 / (10 + moves)) if warmup else 1 - decay
