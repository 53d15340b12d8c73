"""Sums up a stretch of the journal for people: `Progress` and `MetricsTable` show it."""

import functools
import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass

from pillion import globs
from pillion.console import number
from pillion.events import Event, Metrics, Scores, Stats

_MONITORS = ("time/", "system/", "grad/", "weight/", "lr/", "update/", "progress/")
_ROWS = 128


@dataclass(slots=True)
class Spread:
    """A running mean and deviation, to which values are added a batch at a time (Chan, Golub and LeVeque)."""

    count: int = 0
    mean: float = 0.0
    _squares: float = 0.0

    def add(self, values: list[float]) -> None:
        before, mean = self.count, sum(values) / len(values)
        mean = values[0] if values.count(values[0]) == len(values) else mean  # a constant has no rounding error
        self.count += len(values)
        if math.isfinite(difference := mean - self.mean):
            share, distance = len(values) / self.count, math.dist(values, [mean] * len(values))
            self.mean += difference * share
            self._squares += distance * distance + before * share * difference * difference
        else:
            self.mean += mean

    @property
    def deviation(self) -> float | None:
        return math.sqrt(self._squares / self.count) if self.count > 1 and math.isfinite(self.mean) else None

    def __str__(self) -> str:
        return number(self.mean) + ("" if self.deviation is None else f" ± {self.deviation:.2g}")


class Digest:
    """With no globs, it takes what the script logged and leaves out what the monitors did."""

    def __init__(self, include: str | list[str] | None) -> None:
        self._globs = include
        self._wanted: dict[str, bool] = {}
        self._metrics: dict[str, Spread] = {}
        self._rows: list[dict[str, float]] = []
        self.scores: dict[str, float] = {}

    @property
    def metrics(self) -> dict[str, Spread]:
        self._sum_up()
        return self._metrics

    def add(self, event: Event) -> None:
        if type(event) is Metrics or (type(event) is Stats and self._globs is not None):
            self._rows.append(event.values)
            if len(self._rows) >= _ROWS:
                self._sum_up()
        elif type(event) is Scores:
            self.scores.update((name, value) for name, value in event.values.items() if self._wants(name))

    def add_metrics(self, events: Iterable[Metrics]) -> None:
        self._rows += [each.values for each in events]
        self._sum_up()

    def clear(self, *, scores: bool = True) -> None:
        self._metrics, self._rows = {}, []
        if scores:
            self.scores = {}

    def _sum_up(self) -> None:
        """Metric by metric, which takes a fraction of the time that step by step does."""
        rows, self._rows = self._rows, []
        seen: dict[str, float] = functools.reduce(operator.ior, rows, {})
        for name in filter(self._wants, seen):
            try:
                values = list(map(operator.itemgetter(name), rows))
            except KeyError:
                values = [row[name] for row in rows if name in row]
            self._metrics.setdefault(name, Spread()).add(values)

    def _wants(self, name: str) -> bool:
        if (wanted := self._wanted.get(name)) is None:
            wanted = not name.startswith(_MONITORS) if self._globs is None else globs.matches(name, self._globs)
            self._wanted[name] = wanted
        return wanted
