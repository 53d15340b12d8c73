"""Skips updates that are not finite, and ends a run that does not recover."""

import math
from collections import deque
from typing import Any

from pydantic import PositiveInt

from pillion.errors import listing
from pillion.plugins.base import Plugin, plugin
from pillion.plugins.view import Check, Numbers, RunView
from pillion.store.checkpoint import SavedCheckpoint


@plugin("finite_check")
class FiniteCheck(Plugin):
    """Fail `run.check` on a non-finite loss or gradient, and raise `Diverged` if that goes on. On by default."""

    patience: PositiveInt = 10
    """Bad steps in a row that end the run. A step whose logged `loss` is not finite counts too."""

    def on_start(self, run: RunView) -> None:
        self._streak = 0
        self._reason: str | None = None
        self._checked = False
        self._logged: Numbers | None = None
        self._steps: deque[tuple[int, str | None, Numbers | None]] = deque()

    def on_check(self, run: RunView, check: Check) -> str | None:
        self._checked = True
        if check.loss is not None and not math.isfinite(check.loss):
            self._reason = f"the loss is {check.loss}"
        elif (norm := check.norm()) is not None and not math.isfinite(norm):
            names = [name for name, each in check.norms().items() if not math.isfinite(each)]
            reason = f"the gradient of {listing(names, 4)} is not finite" if names else f"the gradient norm is {norm}"
            if (run.loss_scale() or 0) > 1:  # the scaler is still looking for its scale, and halves it each time
                return reason
            self._reason = reason
        else:
            return None
        return self._reason

    def on_metrics(self, run: RunView, metrics: Numbers) -> None:
        if "loss" in metrics:
            self._logged = metrics

    def on_step(self, run: RunView) -> None:
        if self._checked or self._logged is not None:
            self._steps.append((run.step, self._reason, self._logged))
            self._checked, self._reason, self._logged = False, None, None
            self._judge(run, wait=False)

    def on_saved(self, run: RunView, checkpoint: SavedCheckpoint) -> None:
        if checkpoint.kind != "crash" and not checkpoint.healthy:
            run.diverge(
                f"{listing(checkpoint.manifest['nonfinite'], 4)} had turned non-finite by step {checkpoint.step}"
            )

    def _judge(self, run: RunView, *, wait: bool) -> None:
        """A loss that is still on its device is looked at later, so that logging never stalls the loop."""
        while self._steps:
            step, reason, logged = self._steps[0]
            if reason is None and logged is not None:
                if not (wait or logged.ready("loss")):
                    return
                reason = None if math.isfinite(logged["loss"]) else f"the logged loss is {logged['loss']}"
            self._steps.popleft()
            self._streak = self._streak + 1 if reason else 0
            if self._streak >= self.patience:
                ruined = run.nonfinite()
                weights = f", and {listing(ruined, 4)} turned non-finite" if ruined else ""
                run.diverge(f"{self._streak} steps in a row were not finite: at step {step} {reason}{weights}")

    def state_dict(self) -> dict[str, Any]:
        streak = self._streak
        for _, reason, logged in self._steps:
            streak = streak + 1 if reason or (logged is not None and not math.isfinite(logged["loss"])) else 0
        return {"streak": streak}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._streak = state["streak"]
        self._steps.clear()
