"""Shows how the run is doing."""

import math
import time
from collections.abc import Sequence

from pillion import console
from pillion.events import Event, Metrics, Position, Scores, Stats
from pillion.plugins.base import Sink, plugin
from pillion.plugins.view import RunView

_LINE_EVERY = 10.0
_MOST_METRICS = 5


@plugin("progress")
class Progress(Sink):
    """A line on standard error every ten seconds, with each metric's mean and spread since the last. On by default."""

    def on_start(self, run: RunView) -> None:
        self._values: dict[str, list[float]] = {}
        self._scores: dict[str, float] = {}
        self._position: Position | None = None
        self._step = 0
        self._shown = time.monotonic()

    def write(self, events: Sequence[Event]) -> None:
        for event in events:
            self._step = event.step
            if isinstance(event, Position):
                self._position = event
            elif isinstance(event, Scores):
                self._scores.update(event.values)
            elif isinstance(event, Metrics) and not isinstance(event, Stats):
                for name, value in event.values.items():
                    if name in self._values or len(self._values) < _MOST_METRICS:
                        self._values.setdefault(name, []).append(value)
        if time.monotonic() - self._shown >= _LINE_EVERY:
            self.flush()

    def flush(self) -> None:
        if self._values or self._scores or time.monotonic() - self._shown >= _LINE_EVERY:
            total = f"/{self._position.steps:,}" if self._position and self._position.steps else ""
            parts = [f"step {self._step:,}{total}"]
            parts += [f"{name} {_spread(values)}" for name, values in self._values.items()]
            parts += [f"{name} {value:.4g}" for name, value in list(self._scores.items())[:_MOST_METRICS]]
            console.say("  ".join(parts))
        self._values, self._scores, self._shown = {}, {}, time.monotonic()


def _spread(values: list[float]) -> str:
    mean = sum(values) / len(values)
    if len(values) == 1 or not math.isfinite(mean):
        return f"{mean:.4g}"
    return f"{mean:.4g} ± {math.hypot(*(value - mean for value in values)) / math.sqrt(len(values)):.2g}"
