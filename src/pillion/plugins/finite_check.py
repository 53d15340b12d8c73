"""Skips updates that are not finite, and ends a run that does not recover."""

import dataclasses
import math
from collections import deque
from typing import Any, cast

from pydantic import PositiveInt

from pillion import own_code
from pillion.errors import listing
from pillion.events import Skip
from pillion.frameworks import jitted
from pillion.plugins.base import Plugin, plugin
from pillion.plugins.idle_gradients import IdleGradients
from pillion.plugins.view import Check, Numbers, RunView
from pillion.store import pending
from pillion.store.info import CheckpointInfo

_ROUTINE_OVERFLOWS = 40
"""In a row. A scaler that halves its scale at each has come down from any sensible start by then."""


@dataclasses.dataclass(slots=True)
class _Step:
    """What is known of one step. Its logged loss and the decisions from inside `jit` may still be on a device."""

    number: int = 0
    checked: bool = False
    reason: str | None = None
    logged: Numbers | None = None
    decisions: list[jitted.GuardDecision] = dataclasses.field(default_factory=list)

    def is_ready(self) -> bool:
        return (self.logged is None or self.logged.ready("loss")) and all(
            map(jitted.GuardDecision.ready, self.decisions)
        )


@plugin("finite_check")
class FiniteCheck(Plugin):
    """Fail `run.check` on a non-finite loss or gradient, and raise `Diverged` if that goes on. On by default.

    - A failed check names the tensors in a `skip` event of the journal. `Diverged` prints the command that replays the
      first bad step.
    - A weight, buffer or moment that has turned non-finite raises `Diverged`. It looks for those at the first failed
      check of a streak, and in each checkpoint.
    - An overflow under a tracked `GradScaler` is skipped without a warning. Overflows count as bad once the scale is
      down to 1, or after 40 in a row.
    - A gradient that is missing, or one and the same number throughout, at each of the first 20 checks gets one
      warning.

    Modules say which arrays are weights. Without a module, every tracked float array is one, except running totals and
    best scores: a lone number, or an array under a name of its own beside a larger tree. A number or a matrix for which
    an optimizer keeps a moment is always a weight. So track a vector that may hold NaN as `s.per_class`, not inside a
    tree.

    A NaN input ruins BatchNorm's running statistics in the forward pass, before any check. That is a divergence, and
    `Rollback` recovers from it.
    """

    patience: PositiveInt = 10
    """Bad steps in a row that end the run. A step whose logged `loss` is not finite counts too."""

    def on_start(self, run: RunView) -> None:
        self._run = run
        self._streak = self._since = self._overflows = 0
        self._reason = ""
        self._idle = IdleGradients()
        self._guards: list[jitted.Guard] = []
        self._has_scaler = False
        self._scales: deque[tuple[int, Any]] = deque()
        """Steps, each with a loss scale that may still be on a device."""
        self._step = _Step()
        self._unread: deque[_Step] = deque()

    def on_loop(self, run: RunView) -> None:
        self._guards = jitted.guards(run.tracked)
        self._has_scaler = run.loss_scale() is not None
        if own_code.above_trainer() is not None:  # many a pretrained model has an unused parameter, to no harm
            self._idle.conclude()

    def on_step_start(self, run: RunView) -> None:
        if self._step.checked or self._step.logged is not None:  # between the steps, so it belongs to none
            self._step = _Step()

    def on_check(self, run: RunView, check: Check) -> str | None:
        self._step.checked = True
        if check.loss is not None and not math.isfinite(check.loss):
            names = _nonfinite_gradients(check)
            reason = f"the loss is {check.loss}" + f", and the gradient of {names} is not finite" * bool(names)
        elif (norm := check.norm()) is not None and not math.isfinite(norm):
            names = _nonfinite_gradients(check)
            reason = f"the gradient of {names} is not finite" if names else f"the gradient norm is {norm}"
            self._overflows += 1
            if (run.loss_scale() or 0) > 1 and self._overflows <= _ROUTINE_OVERFLOWS:
                return reason  # the scaler is still looking for its scale
        else:
            self._overflows = 0
            if self._idle.is_looking:
                self._idle.see(check)
            return None
        self._step.reason = reason
        return reason

    def on_metrics(self, run: RunView, metrics: Numbers) -> None:
        if "loss" in metrics:
            self._step.logged = metrics

    def on_step(self, run: RunView) -> None:
        step = self._step
        if self._guards:
            step.decisions = [guard.read(run.tracked) for guard in self._guards]
            for decision in step.decisions:
                run.log(decision.metrics)
        if self._has_scaler and not step.checked:
            self._look_at_the_scale(run)
        if step.checked or step.logged is not None or step.decisions:
            step.number, self._step = run.step, _Step()
            self._unread.append(step)
            self._judge(run, step)

    def on_boundary(self, run: RunView) -> None:
        if self._unread and run.ending:
            self._judge(run, None)
        if self._idle.suspects and (not self._idle.is_looking or run.ending) and (message := self._idle.conclude()):
            run.warn(message)

    def on_saved(self, run: RunView, checkpoint: CheckpointInfo) -> None:
        # When a save lands is a matter of timing, which must not decide a rollback. After a `break`, none can follow.
        if not checkpoint.healthy and checkpoint.kind != "crash" and (checkpoint.kind == "final" or not run.recovers):
            since = min(self._since, checkpoint.step) if self.is_alarmed(run) else checkpoint.step
            names = checkpoint.nonfinite
            reason = f"{listing(names, 4)} had turned non-finite by step {checkpoint.step}{_hint(names)}"
            run.diverge(reason, since=since, final=True)

    def is_alarmed(self, run: RunView) -> bool:
        while self._unread:
            self._count(self._unread.popleft())
        return self._streak > 0

    def on_rollback(self, run: RunView, state: dict[str, Any]) -> None:
        self.is_alarmed(run)
        self._streak = self._overflows = 0

    def state_dict(self) -> dict[str, Any]:
        self.is_alarmed(self._run)  # the checkpoint's place in the journal has to come after these steps' skips
        counts = {"streak": self._streak, "since": self._since, "overflows": self._overflows}
        return counts | {"idle": dataclasses.asdict(self._idle)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._streak, self._since, self._overflows = state["streak"], state["since"], state["overflows"]
        self._idle, self._step = IdleGradients(**state["idle"]), _Step()

    def _judge(self, run: RunView, latest: _Step | None) -> None:
        """Reads what is ready, so that logging does not stall the loop.

        Where a rollback may follow, it also reads whatever could complete a streak: the loop then runs at most
        `patience` steps ahead of its device, and the divergence falls on the same step at any speed.
        """
        unread = self._unread
        failed = latest is not None and latest.reason is not None
        while unread and self._streak < self.patience:
            could_end = run.recovers and self._streak + len(unread) >= self.patience
            if not (latest is None or failed or could_end or unread[0].is_ready()):
                break
            self._count(unread.popleft())
        if self._streak >= self.patience:
            ruined = run.nonfinite()
            weights = f", and {listing(ruined, 4)} turned non-finite{_hint(ruined)}" if ruined else ""
            steps = f"{self._streak} steps in a row were not finite: " if self._streak > 1 else ""
            run.diverge(f"{steps}{self._reason}{weights}", since=self._since)
        elif failed and self._streak == 1 and (ruined := run.nonfinite()):  # no skip mends that
            run.diverge(f"{listing(ruined, 4)} turned non-finite, and {self._reason}", since=self._since)

    def _count(self, step: _Step) -> None:
        reason = step.reason
        for decision in step.decisions:
            if skipped := decision.skipped():
                self._run.record(Skip(step=step.number, reason=skipped))
                reason = reason or (None if decision.is_finite() else skipped)
        if reason is None and step.logged is not None and not math.isfinite(loss := step.logged["loss"]):
            reason = f"the logged loss is {loss}"
        self._streak = self._streak + 1 if reason else 0
        if self._streak == 1:
            self._since = step.number
        if reason:
            self._reason = f"at step {step.number} {reason}"

    def _look_at_the_scale(self, run: RunView) -> None:
        """Without `run.check`, a scaler skips its overflows unseen, and only its scale tells.

        It is waited for only at the end, or where a rollback may follow, whose step must not depend on timing.
        """
        if run.step % self.patience == 0:
            self._scales.append((run.step, cast(Any, run).internals.tracked.loss_scale()))
        while self._scales and (run.recovers or run.ending or pending.is_ready(self._scales[0][1])):
            step, scale = self._scales.popleft()
            if scale is not None and (scale := float(scale)) <= 0.5**self.patience:
                reason = f"the gradients keep overflowing, though the loss scale has fallen to {scale:g}"
                run.diverge(reason, since=max(step - self.patience + 1, 1))


def _nonfinite_gradients(check: Check) -> str:
    names = [name for name, norm in check.norms().items() if not math.isfinite(norm)]
    return listing(names, 4) if names else ""


def _hint(names: list[str]) -> str:
    in_accumulator = all(".acc_grads" in name for name in names)
    return " (a NaN stays in optax.MultiSteps for good: put pillion.jax.guard around it)" if in_accumulator else ""
