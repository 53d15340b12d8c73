"""Sums up a stretch of the journal for people: `Progress` and `MetricsTable` show it."""

import fnmatch
import math
from collections.abc import Iterable
from dataclasses import dataclass

from pillion.events import Event, Metrics, Scores, Stats

_MONITORS = ("time/", "system/", "grad/", "weight/", "lr/", "update/", "progress/")


@dataclass(slots=True)
class Spread:
    """A running mean and deviation, by Welford's method."""

    count: int = 0
    mean: float = 0.0
    _squares: float = 0.0

    def add(self, value: float) -> None:
        self.count += 1
        if math.isfinite(difference := value - self.mean):
            self.mean += difference / self.count
            self._squares += difference * (value - self.mean)
        else:
            self.mean += value

    @property
    def deviation(self) -> float | None:
        return math.sqrt(self._squares / self.count) if self.count > 1 and math.isfinite(self.mean) else None

    def __str__(self) -> str:
        return number(self.mean) + ("" if self.deviation is None else f" ± {self.deviation:.2g}")


class Digest:
    """With no globs, it takes what the script logged and leaves out what the monitors did."""

    def __init__(self, include: str | Iterable[str] | None) -> None:
        self._globs = None if include is None else [include] if isinstance(include, str) else list(include)
        self._wanted: dict[str, bool] = {}
        self.metrics: dict[str, Spread] = {}
        self.scores: dict[str, float] = {}

    def add(self, event: Event) -> None:
        if not isinstance(event, Metrics) or (isinstance(event, Stats) and self._globs is None):
            return
        for name, value in event.values.items():
            if not self._wants(name):
                continue
            if isinstance(event, Scores):
                self.scores[name] = value
            else:
                (self.metrics.get(name) or self.metrics.setdefault(name, Spread())).add(value)

    def clear(self) -> None:
        self.metrics, self.scores = {}, {}

    def _wants(self, name: str) -> bool:
        if (wanted := self._wanted.get(name)) is None:
            matches = any(name == each or fnmatch.fnmatchcase(name, each) for each in self._globs or ())
            wanted = self._wanted[name] = not name.startswith(_MONITORS) if self._globs is None else matches
        return wanted


def number(value: float) -> str:
    """Four significant digits, and counts in full.

    >>> number(0.123456), number(123456.0), number(1e-7)
    ('0.1235', '123,456', '1e-07')
    """
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}"
