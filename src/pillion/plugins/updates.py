"""The optimizers' share of `Throughput`: learning rates, the loss scale, and updates as against steps."""

import math
import sys
from collections import deque
from typing import Any, cast

from pillion.events import Metrics
from pillion.frameworks import registry
from pillion.plugins.view import Numbers, RunView
from pillion.store import pending
from pillion.store.pending import Pending, derive

_MOST_WAITING = 256
_SCALE = "update/loss_scale"

Updated = bool | Pending
"""Whether an optimizer updated in a step. A pending number says so by being zero, as optax's `mini_step` does."""


class UpdateLog:
    def __init__(self, run: RunView) -> None:
        self._run, self._tracked = run, cast(Any, run).internals.tracked  # which, unlike the view, waits for no device
        self.active = False
        """Whether there is an optimizer to follow from step to step."""
        self.logged: Numbers | None = None
        """The metrics of the step in progress, if they hold a loss."""
        self.batches = 0
        self._optax: Any = None
        self._stepped: dict[str, bool] = {}
        self._waiting: deque[tuple[int, Numbers | None, dict[str, Updated]]] = deque()
        self._offsets: dict[str, int] = {}
        self._restored: dict[str, int] | None = None
        self._losses: dict[str, tuple[float, int]] = {}
        """For each optimizer, the sum and the count of the losses since its last update."""
        self._rate_known: set[str] = set()
        self._scale: float | Pending | None = None
        self._has_scaler = False
        self._scale_is_watched = any(getattr(each, "metric", None) == _SCALE for each in run.plugins)

    def begin(self) -> None:
        run, now = self._run, self._run.updates()
        if self._restored is not None:
            self._offsets = {name: self._restored.get(name, 0) - now.get(name, 0) for name in {*now, *self._restored}}
            self._restored = None
        self._optax = registry.extension("jax", "optax_states").Finder(run.tracked) if "optax" in sys.modules else None
        self._stepped = {name: False for name in now if not (self._optax and self._optax.covers(name))}
        self._has_scaler = run.loss_scale() is not None
        self.active = bool(self._stepped or self._has_scaler or (self._optax and self._optax.accumulates))

    def before_update(self, name: str) -> None:
        """The rate is read here, since a scheduler has changed it by the end of the step."""
        self._stepped[name] = True
        if name not in self._rate_known:
            self._rate_known.add(name)
            self._run.log(self._rates(name))

    def after_step(self, step: int) -> None:
        updated: dict[str, Updated] = dict(self._stepped)
        self._stepped = dict.fromkeys(updated, False)
        if self._optax and self._optax.accumulates:
            updated |= self._optax.updated()
        if updated:
            self._waiting.append((step, self.logged, updated))
            self.settle(wait=len(self._waiting) > _MOST_WAITING)
        if self._has_scaler:
            self._note_scale(step)

    def counts(self) -> dict[str, Any]:
        self._rate_known.clear()
        figures: dict[str, Any] = {f"update/count/{name}": count for name, count in self._totals().items()}
        if self._optax:
            figures |= self._optax.figures()
        if any(name.startswith("update/count/") for name in figures):
            figures["update/micro_steps"] = max(self.batches, self._run.step)
        return figures

    def settle(self, *, wait: bool) -> None:
        """Record the mean loss of each update that took several steps. What is on a device is looked at later."""
        while self._waiting:
            step, logged, updated = self._waiting[0]
            if logged is not None and (self._losses or any(each is not True for each in updated.values())):
                late = [each for each in updated.values() if isinstance(each, Pending)]
                if not (wait or (logged.ready("loss") and all(each.ready() for each in late))):
                    return
                self._add(step, logged["loss"], updated)
            self._waiting.popleft()

    def state_dict(self) -> dict[str, Any]:
        self.settle(wait=True)  # into the journal, before the checkpoint marks its place there
        return {
            "updates": {name: int(count) for name, count in self._totals().items()},
            "batches": self.batches,
            "losses": dict(self._losses),
            "rate_known": sorted(self._rate_known),
            "scale": None if self._scale is None else float(self._scale),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._restored, self.batches, self._scale = state["updates"], state["batches"], state["scale"]
        self._losses, self._rate_known = state["losses"], set(state["rate_known"])

    def _note_scale(self, step: int) -> None:
        before, self._scale = self._scale, self._tracked.loss_scale()
        change = derive(_if_changed, before, self._scale)
        if isinstance(change, Pending) and not self._scale_is_watched:
            self._run.record(Metrics(step=step, values=cast(Any, {_SCALE: change})))  # the journal leaves a None out
        elif (scale := pending.read(change)) is not None:
            self._run.log({_SCALE: scale})

    def _add(self, step: int, loss: float, updated: dict[str, Updated]) -> None:
        for name, each in updated.items():
            total, count = self._losses.pop(name, (0.0, 0))
            if each if isinstance(each, bool) else float(each) == 0:
                if count:
                    self._run.record(Metrics(step=step, values={f"update/loss/{name}": (total + loss) / (count + 1)}))
            elif math.isfinite(loss):  # otherwise the update was skipped, not put off
                self._losses[name] = total + loss, count + 1

    def _totals(self) -> dict[str, Any]:
        if self._restored is not None:
            return self._restored
        now = self._tracked.updates() if self._stepped else {}
        return {name: now[name] + self._offsets.get(name, 0) for name in self._stepped if now.get(name) is not None}

    def _rates(self, name: str) -> dict[str, Any]:
        optimizer: Any = self._run.tracked.get(name)
        if hasattr(optimizer, "param_groups"):
            rates = [group.get("lr") for group in optimizer.param_groups]
        else:  # it lies inside something that is tracked
            settings = self._run.settings().items()
            rates = [each for key, each in settings if key.startswith(f"{name}.") and key.endswith(".lr")]
        return {
            f"lr/{name}/{index}" if len(rates) > 1 else f"lr/{name}": rate
            for index, rate in enumerate(rates)
            if hasattr(rate, "__float__")
        }


def _if_changed(before: Any, now: Any) -> float | None:
    return None if now is None or now == before else float(now)
