"""Skips updates whose gradient is far larger than usual."""

import math
from typing import Annotated, Any

import numpy as np
from pydantic import Field, FiniteFloat, NonNegativeInt

from pillion import rules
from pillion.plugins.base import Plugin, plugin
from pillion.plugins.view import Check, RunView

SKIPS = "guard/skips"


@plugin("skip_spikes")
class SkipSpikes(Plugin):
    """Fail `run.check` on a gradient norm above a fixed or a rolling bound. Logs its count as `guard/skips`.

    - The rolling bound applies once there are 16 norms, or a full window. The deviation is taken as at least 5% of the
      mean.
    - A spike enters the window as the bound. It does not hide the next spike, and a lasting rise is soon accepted.
    - Each `of=` given to `run.check` has its own window, so a GAN's two networks do not mix.
    - Check before you clip, or pass `grad_norm=clip_grad_norm_(...)`. All plugins share one computation of the norm.

    >>> plugin = SkipSpikes(sigmas=6, window=128)
    """

    threshold: Annotated[FiniteFloat, Field(gt=0)] | None = None
    """A fixed bound, in place of the rolling one."""
    sigmas: Annotated[FiniteFloat, Field(gt=0)] = 6.0
    """The rolling bound lies so many standard deviations above the mean of the last `window` norms."""
    window: Annotated[int, Field(ge=2, le=1_000_000)] = 128
    norm: Annotated[float, Field(gt=0)] = 2.0
    """The norm's order. With `inf`, the largest magnitude."""
    start_after: NonNegativeInt = 0
    """Steps in which no finite norm is a spike."""

    def on_start(self, run: RunView) -> None:
        self._rule = rules.SpikeRule(self.threshold, self.sigmas, self.window, self.start_after)
        self._histories: dict[str, tuple[Any, Any]] = {}
        """One for each set of gradients that is checked, such as those of a GAN's two networks."""
        self._skips = 0
        self._checked = self._has_judged = self._has_updated = self._warned = False

    def on_check(self, run: RunView, check: Check) -> str | None:
        if (norm := check.norm(self.norm)) is None:
            return None
        self._checked = self._has_judged = True
        history, count = self._histories.get(check.subject) or (np.zeros(self.window), 0)
        bound = float(self._rule.bound(np, history, count, run.step))
        self._histories[check.subject] = self._rule.remember(np, history, count, norm, bound)
        if rules.passes(np, norm, bound):
            return None
        self._skips += 1
        return f"the gradient norm is {norm:g}" + f", above {bound:g}" * math.isfinite(norm)

    def on_update(self, run: RunView, check: Check, optimizer: str) -> None:
        self._has_updated = True

    def on_step(self, run: RunView) -> None:
        if self._checked:
            self._checked = False
            run.log({SKIPS: float(self._skips)})
        elif self._has_updated and not self._has_judged and not self._warned:
            self._warned = True
            run.warn("SkipSpikes cannot skip anything unless the update is guarded: write `if run.check(loss):`.")

    def on_rollback(self, run: RunView, state: dict[str, Any]) -> None:
        self._load_histories(state.get("histories", {}))

    def state_dict(self) -> dict[str, Any]:
        histories = {subject: [history.tolist(), int(count)] for subject, (history, count) in self._histories.items()}
        return {"histories": histories, "skips": self._skips}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._load_histories(state["histories"])
        self._skips, self._has_judged = state["skips"], bool(state["histories"])

    def _load_histories(self, saved: dict[str, Any]) -> None:
        """One of another length, from before a change of `window`, starts afresh."""
        fitting = {subject: each for subject, each in saved.items() if len(each[0]) == self.window}
        self._histories = {subject: (np.array(history), count) for subject, (history, count) in fitting.items()}
