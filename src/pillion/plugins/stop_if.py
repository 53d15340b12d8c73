"""Ends a run on a target reached, or on a metric that has got out of hand."""

import math
from typing import Any, ClassVar

from pydantic import FiniteFloat, PositiveInt

from pillion.plugins.base import plugin
from pillion.plugins.view import Check, Numbers, RunView
from pillion.plugins.watcher import Name, Watcher

GRADIENT_NORM = "grad/norm"


@plugin("stop_if")
class StopIf(Watcher):
    """End the run when a logged or scored metric stays beyond a bound.

    It reads a logged metric at the end of its step, and so waits for the device. It measures `grad/norm` at
    `run.check`, or as a PyTorch optimizer steps.

    >>> plugin = StopIf(metric="grad/norm", above=1e3, times=5, fail=True)
    """

    takes_logged: ClassVar[bool] = True

    metric: Name
    """Unless the script logs "grad/norm", that is measured here at each step."""
    above: FiniteFloat | None = None
    """NaN counts as above."""
    below: FiniteFloat | None = None
    times: PositiveInt = 1
    """Values in a row that must be beyond the bound."""
    fail: bool = False
    """Treat it as a divergence, not as an early stop."""

    def __post_init__(self) -> None:
        if self.above is None and self.below is None:
            raise ValueError("give a bound, with above= or below=")
        if self.above is not None and self.below is not None and self.below > self.above:
            raise ValueError(f"every value is above {self.above:g} or below {self.below:g}. Swap the two")

    def on_start(self, run: RunView) -> None:
        super().on_start(run)
        self._streak = self._since = 0
        self._norm: float | None = None
        self._measured_at: int | None = None

    def on_value(self, run: RunView, value: float) -> None:
        is_above = self.above is not None and not value <= self.above
        is_below = self.below is not None and (value < self.below or (self.fail and math.isnan(value)))
        self._streak = self._streak + 1 if is_above or is_below else 0
        if self._streak == 1:
            self._since = run.stamp
        if self._streak >= self.times:
            bound = f"above {self.above:g}" if is_above else f"below {self.below:g}"
            reason = f"{self.metric} is {value:g}, {bound}" + f" {self._streak} times in a row" * (self.times > 1)
            if self.fail:
                run.diverge(reason, since=self._since)
            else:
                run.stop(reason)

    def on_check(self, run: RunView, check: Check) -> None:
        if self.metric == GRADIENT_NORM and (norm := check.norm()) is not None:
            self._norm = norm if self._norm is None or not norm <= self._norm else self._norm

    def on_update(self, run: RunView, check: Check, optimizer: str) -> None:
        if self._norm is None:
            self.on_check(run, check)

    def on_metrics(self, run: RunView, metrics: Numbers) -> None:
        if self.metric in metrics:
            self._norm = None
            if run.stamp == self._measured_at:  # Norms logs it once more, after the step
                return
        super().on_metrics(run, metrics)

    def on_step(self, run: RunView) -> None:
        if self._norm is not None:
            norm, self._norm, self._found, self._measured_at = self._norm, None, True, run.step
            self.on_value(run, norm)

    def is_alarmed(self, run: RunView) -> bool:
        return self.fail and self._streak > 0

    def on_rollback(self, run: RunView, state: dict[str, Any]) -> None:
        self._streak = 0

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"streak": self._streak, "since": self._since}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._streak, self._since = (state["streak"], state["since"]) if self.knows(state) else (0, 0)
