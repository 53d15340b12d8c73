"""Where the time goes, and how far the run has come."""

import dataclasses
from collections import deque
from collections.abc import Mapping
from time import perf_counter
from typing import Annotated, Any

from pydantic import Field, PositiveInt

from pillion.frameworks import registry
from pillion.plugins.base import Plugin, plugin
from pillion.plugins.schedule import EveryOrAuto, Schedule
from pillion.plugins.updates import UpdateLog
from pillion.plugins.view import Check, Numbers, RunView

_AUTO_SECONDS = 5.0
_COUNTS_EVERY = 50
_DEEPEST = 4


@plugin("throughput")
class Throughput(Plugin):
    """Step times, data wait, items per second, epochs, learning rates, updates and the loss scale. On by default.

    Beside its schedule, it records counts at step 1 and times at the end of the run. Counts never follow the clock, so
    kills do not move them.

    The times:

    - `time/step_p50`, …: seconds a step, over the last `window` steps. A step includes fetching its data and any save
      that blocks it, but not an epoch's head or tail.
    - `time/steps_per_s`, `time/items_per_s`: over the steps since the last record. A batch has as many items as its
      first array is long, or else one.
    - `time/data_wait`, `time/data_share`: seconds a step that `run.batches` waited for data, and their share of the
      step.
    - `time/epoch`: seconds for an epoch, head and tail included. An epoch that a resume entered halfway has none.

    The counts:

    - `progress/epoch`: the fractional epoch. Only whole ones if the data has no length.
    - `lr/<optimizer>`, `lr/<optimizer>/<group>`: the rate that an update used; in PyTorch, the first update after each
      record. An optax state has it only under `optax.inject_hyperparams`.
    - `update/count/<optimizer>`, `update/micro_steps`: real updates so far, against batches. Skipped updates and
      overflows do not count. In JAX, for `optax.MultiSteps`.
    - `update/loss/<optimizer>`: at each update that took several steps, the mean of their logged `loss`. Under
      `accumulate=k`, `loss` itself is that mean.
    - `update/loss_scale`: at each change of a tracked `GradScaler`'s scale. It goes straight to the journal, and
      plugins hear of it only if one of them names it as its `metric`.

    `<optimizer>` is the name that it is tracked under. On a GPU, steps are timed on the host, which can run a few steps
    ahead of the device: the rates are right, and single step times may not be.

    >>> Throughput(every=100, percentiles=[50, 100]).window
    1000
    """

    every: EveryOrAuto = "auto"
    """With "auto", times every 5 s and counts every 50 steps. Both are also recorded as each epoch ends."""
    percentiles: tuple[Annotated[float, Field(ge=0, le=100)], ...] = (50, 90, 99)
    window: PositiveInt = 1000
    """How many of the latest steps the percentiles cover."""

    def on_start(self, run: RunView) -> None:
        # Counts never follow the clock, so that a run with kills has them at the same steps as one without.
        schedule = Schedule(_COUNTS_EVERY if self.every == "auto" else self.every)
        self._count_every = schedule.steps or ([] if schedule.epochs else [_COUNTS_EVERY])
        self._times_too = self.every != "auto" and bool(schedule.steps)
        self._seconds = _AUTO_SECONDS if self.every == "auto" else schedule.seconds
        self._updates = UpdateLog(run)
        self._durations: deque[float] = deque(maxlen=self.window)
        self._span = _Span()

    def on_loop(self, run: RunView) -> None:
        self._began = now = perf_counter()
        self._times_at, self._counts_at = now + self._seconds, self._next_count(run.step)
        self._epoch_began = None if run.batch else now  # an epoch that a resume entered halfway has no time
        self._epoch, self._steps = run.epoch, run.step
        self._counted = run.step if self._next_count(run.step - 1) == run.step else None
        self._updates.begin()

    def on_item(self, run: RunView, item: Any, waited: float) -> None:
        span = self._span
        span.fetched += 1
        span.waited += waited
        span.items += _size(item) or 1
        self._updates.batches += 1

    def on_update(self, run: RunView, check: Check, optimizer: str) -> None:
        self._updates.before_update(optimizer)

    def on_metrics(self, run: RunView, metrics: Numbers) -> None:
        if self._updates.active and "loss" in metrics:
            self._updates.logged = metrics

    def on_step(self, run: RunView) -> None:
        now, span = perf_counter(), self._span
        self._durations.append(duration := now - self._began)
        self._began = now
        span.seconds += duration
        span.steps += 1
        self._steps += 1
        if self._updates.active:
            self._updates.after_step(self._steps)
        if self._steps >= self._counts_at:
            self._count(run)
            if self._times_too and (self._steps > 1 or 1 in self._count_every):
                self._time(run)
        if now >= self._times_at:
            self._time(run)

    def on_boundary(self, run: RunView) -> None:
        if run.epoch != self._epoch:
            now = perf_counter()
            if self._epoch_began is not None:
                run.measure({"time/epoch": now - self._epoch_began})
            self._epoch, self._epoch_began = run.epoch, now
            self._time(run)
            if self._counted != run.step:
                self._count(run)
        self._updates.logged = None  # a loss that a head or a tail logs belongs to no step
        self._began = perf_counter()

    def on_close(self, run: RunView) -> None:
        self._updates.settle(wait=True)
        self._time(run)

    def state_dict(self) -> dict[str, Any]:
        return self._updates.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._updates.load_state_dict(state)

    def _next_count(self, step: int) -> int:
        return min((step - step % every + every for every in self._count_every), default=1 << 62) if step else 1

    def _count(self, run: RunView) -> None:
        self._counted, self._counts_at = run.step, self._next_count(run.step)
        counts, at = self._updates.counts(), run.position
        if at and (at.batches or (at.epoch and not at.batch)):
            counts["progress/epoch"] = at.epoch + at.batch / (at.batches or 1)
        run.log(counts)

    def _time(self, run: RunView) -> None:
        span, self._span, self._times_at = self._span, _Span(), perf_counter() + self._seconds
        if not span.seconds:
            return
        ordered = sorted(self._durations)
        figures = {f"time/step_p{each:g}": percentile(ordered, each) for each in self.percentiles}
        figures["time/steps_per_s"] = span.steps / span.seconds
        if span.fetched:
            figures["time/items_per_s"] = span.items / span.seconds
            figures["time/data_wait"] = span.waited / span.steps
            figures["time/data_share"] = min(span.waited / span.seconds, 1.0)
        run.measure(figures)


@dataclasses.dataclass(slots=True)
class _Span:
    """The steps since times were last recorded."""

    steps: int = 0
    seconds: float = 0.0
    fetched: int = 0
    items: int = 0
    waited: float = 0.0


def percentile(ordered: list[float], percent: float) -> float:
    """NumPy's default, at a hundredth of its cost.

    >>> percentile([1.0, 2.0, 4.0], 75)
    3.0
    """
    index, share = divmod((len(ordered) - 1) * percent / 100, 1)
    below = ordered[int(index)]
    return below + share * (ordered[int(index) + 1] - below) if share else below


def _size(item: Any, depth: int = 0) -> int | None:
    """The length of the first array in a batch."""
    if type(item) is int:
        return None
    if registry.of_array(item):
        return int(item.shape[0]) if item.ndim and not getattr(item, "is_nested", False) else None
    if depth < _DEEPEST and isinstance(item, list | tuple | Mapping):
        members = item.values() if isinstance(item, Mapping) else item
        for _, member in zip(range(8), members, strict=False):
            if size := _size(member, depth + 1):
                return size
    return None
