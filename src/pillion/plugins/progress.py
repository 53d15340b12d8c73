"""Shows how the run is doing."""

import dataclasses
import itertools
import math
import operator
import os
import sys
import time
from collections import deque
from collections.abc import Mapping, Sequence
from typing import cast

from pillion import console
from pillion.console import number
from pillion.events import End, Epoch, Event, Metrics, Position, Skip
from pillion.plugins.base import Sink, plugin
from pillion.plugins.digest import Digest
from pillion.plugins.schedule import Every, Schedule
from pillion.plugins.status_line import StatusLine, is_terminal
from pillion.plugins.view import RunView

_MOST_METRICS = 5
_RATE_SECONDS = 30.0
_BAR_SECONDS = 1.0
"""The bar shows means over about this long."""
_LAST_LINE_SECONDS = 10.0
"""The plain line that takes the bar's place at the end shows means over at most this long."""
_BAR_WIDTH = 20


@plugin("progress")
class Progress(Sink):
    """A live bar if standard error is a terminal, and otherwise plain lines. On by default.

    The bar makes way for `print` and `logging`, and honours `NO_COLOR`. Plain lines come on the schedule and at the
    end. Control characters are spelled out. `include` can also name what monitors record, such as `lr/*`.

    >>> Progress(every=100, include=["loss", "val/*"]).bar
    True
    """

    every: Every = "10 s"
    """How often a plain line is written, with each metric's mean and deviation since the last."""
    include: str | list[str] | None = None
    """Globs over the names to show. By default, the script's first five metrics and first five scores."""
    bar: bool = True
    """With False, plain lines on a terminal too."""

    def on_start(self, run: RunView) -> None:
        self._schedule = Schedule(self.every)
        self._window, self._recent = Digest(self.include), Digest(self.include)
        self._latest: dict[str, float] = {}
        self._pace = _Pace()
        self._line: StatusLine | None = None
        self._skipped = self._said_step = 0
        self._said = self._renewed = time.monotonic()
        self._opened, self._due_after = time.time(), math.inf

    def on_loop(self, run: RunView) -> None:
        if position := run.position:
            self._pace, self._said_step = _Pace(position), position.step
        if self.bar and run.is_main and self._line is None and is_terminal(sys.stderr):
            self._line = StatusLine()

    def on_close(self, run: RunView) -> None:
        if self._line:
            self._line.close()

    def write(self, events: Sequence[Event]) -> None:
        schedule, line = self._schedule, self._line
        counts = not line and bool(schedule.steps or schedule.epochs)
        for kind, alike in itertools.groupby(events, type):
            if kind is Metrics and not counts:
                self._see_metrics(cast("list[Metrics]", list(alike)))
                continue
            for event in alike:
                if event.step > self._due_after:  # only now are all of that step's scores in
                    self._say()
                self._pace.see(event)
                self._window.add(event)
                self._skipped += kind is Skip
                if line:
                    self._recent.add(event)
                elif counts and self._is_due(event):
                    self._due_after = event.step
        now = time.monotonic()
        if line:
            self._draw(line, now)
        elif now - self._said >= schedule.seconds and not isinstance(events[-1], End):
            self._say()

    def flush(self) -> None:
        self._say(last=True)

    def _see_metrics(self, events: list[Metrics]) -> None:
        self._pace.see(max(events, key=operator.attrgetter("step")))
        if self._line:
            self._recent.add_metrics(events)
            if events[0].time - self._opened >= _LAST_LINE_SECONDS:
                self._window.clear(scores=False)
                self._opened = events[0].time
        self._window.add_metrics(events)

    def _is_due(self, event: Event) -> bool:
        if isinstance(event, Epoch):
            return any(event.epoch % every == 0 for every in self._schedule.epochs)
        counted = isinstance(event, Metrics | Position)
        return counted and any(event.step // every > self._said_step // every for every in self._schedule.steps)

    def _say(self, *, last: bool = False) -> None:
        window, pace = self._window, self._pace
        if window.metrics or window.scores or (pace.has_begun and pace.step > self._said_step):
            metrics = {name: str(each) for name, each in window.metrics.items()}
            parts = [*pace.place(), *self._figures(metrics, window.scores), *pace.speed(ahead=not last)]
            console.say("  ".join(parts))
        window.clear()
        self._said, self._said_step, self._skipped = time.monotonic(), pace.step, 0
        self._due_after = math.inf

    def _figures(self, metrics: Mapping[str, str], scores: Mapping[str, float]) -> list[str]:
        most = _MOST_METRICS if self.include is None else None
        names = sorted(metrics, key=lambda name: name != "loss")[:most]
        pairs = [*((name, metrics[name]) for name in names), *((name, number(scores[name])) for name in scores)]
        shown = [f"{name if len(name) <= 60 else name[:57] + '...'} {text}" for name, text in pairs]
        return shown[: most and len(names) + most] + ([f"{self._skipped:,} skipped"] if self._skipped else [])

    def _draw(self, line: StatusLine, now: float) -> None:
        from rich.cells import cell_len, set_cell_size

        self._latest.update((name, each.mean) for name, each in self._recent.metrics.items())
        if now - self._renewed >= _BAR_SECONDS:
            self._recent.clear(scores=False)
            self._renewed = now
        width, share = line.width, self._pace.share()
        metrics = {name: number(mean) for name, mean in self._latest.items()}
        figures = [console.printable(each) for each in self._figures(metrics, self._recent.scores)]
        start = ([] if share is None else [f"{int(100 * share):3d}%"]) + self._pace.place() + self._pace.speed()
        length = 0 if share is None else min(max(width // 8, 0), _BAR_WIDTH)
        room = width - length - bool(length)
        while len(figures) > 1 and cell_len("  ".join(start + figures)) > room:
            figures.pop()
        line.draw(_bar(share or 0.0, length) + set_cell_size("  ".join(start + figures), room))


def _bar(share: float, length: int) -> str:
    if not length:
        return ""
    done = round(share * length)
    if "utf" not in (getattr(sys.stderr, "encoding", None) or "").lower():
        return f"{'#' * done}{'-' * (length - done)} "
    if os.environ.get("NO_COLOR"):
        return f"{'━' * done}{'─' * (length - done)} "
    return f"\x1b[36m{'━' * done}\x1b[39;2m{'─' * (length - done)}\x1b[0m "


class _Pace:
    """Where the loop stands and how fast it goes, by the journal's clock."""

    def __init__(self, position: Position | None = None) -> None:
        self._position, self.has_begun = position, position is not None
        self.step = position.step if position else 0
        self._marks = deque([(position.time, position.step, _epochs(position, position.step))] if position else [])
        self._time = position.time if position else 0.0

    def see(self, event: Event) -> None:
        if self._position is None:
            self.step = event.step
            return
        if event.time < self._marks[0][0] - 0.001:  # from before this loop
            return
        if type(event) is Position:
            self._position = event
            self._marks.append((event.time, event.step, _epochs(event, event.step)))
            while len(self._marks) > 2 and event.time - self._marks[1][0] > _RATE_SECONDS:
                self._marks.popleft()
        elif type(event) is Epoch:
            self._position = dataclasses.replace(self._position, step=event.step, epoch=event.epoch, batch=0)
        if event.step > self.step:
            self._time, self.step = event.time, event.step
        elif type(event) is End:
            self.step = event.step

    def share(self) -> float | None:
        at = self._position
        if at is None:
            return None
        pairs = ((self.step, at.steps), (_epochs(at, self.step), at.epochs))
        return max((min(done / budget, 1.0) for done, budget in pairs if budget), default=None)

    def place(self) -> list[str]:
        at = self._position
        parts = [f"step {self.step:,}" + (f"/{at.steps:,}" if at and at.steps else "")]
        if at and (at.epochs or at.epoch or at.batches):
            parts.append(
                f"epoch {int(10 * _epochs(at, self.step) + 1e-9) / 10:g}" + (f"/{at.epochs}" if at.epochs else "")
            )
        return parts

    def speed(self, *, ahead: bool = True) -> list[str]:
        at = self._position
        if at is None:
            return []
        then, step, epochs = self._marks[0]
        seconds, steps = self._time - then, self.step - step
        if seconds <= 0 or steps <= 0:
            return []
        rate = steps / seconds
        parts = [f"{rate:,.{0 if rate >= 100 else 1}f} steps/s" if rate >= 1 else f"{1 / rate:,.1f} s/step"]
        now = _epochs(at, self.step)
        left = [(at.steps - self.step) / rate] if at.steps else []
        left += [(at.epochs - now) * seconds / (now - epochs)] if at.epochs and now > epochs else []
        return parts + ([f"{console.duration(min(left))} left"] if ahead and left and min(left) > 0 else [])


def _epochs(at: Position, step: int) -> float:
    """Positions are rarer than metrics, so the steps since the last one are added to it."""
    return at.epoch + (min(max(at.batch + step - at.step, 0) / at.batches, 1.0) if at.batches else 0.0)
