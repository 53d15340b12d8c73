"""Collects what is logged between two boundaries."""

import functools
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pillion.errors import StorageError, UsageError, warn
from pillion.events import Media, Scores
from pillion.frameworks import registry
from pillion.run.record.media import Loggable, Text
from pillion.run.record.writer import NoJournal
from pillion.store import limits
from pillion.store.journal import Journal
from pillion.store.pending import Pending

Number = float | Pending

_PILE = 32


@dataclass(frozen=True, slots=True)
class Sum:
    """Log a value that adds up between two boundaries, where others are averaged."""

    value: Any


@dataclass(frozen=True, slots=True)
class Mean:
    """Log a value with a weight in the average, such as the size of its micro-batch."""

    value: Any
    weight: Any = 1.0


def to_number(value: Any, name: str) -> Number:
    """Waits for no device but MPS, and keeps no graph alive."""
    framework = registry.of_array(value)
    if framework and (numbers := framework.numbers_at_hand([value])) and type(numbers[0]) is float:
        return numbers[0]
    if framework and math.prod(value.shape) != 1:
        raise UsageError(
            f"{name} has the shape {tuple(value.shape)}, and a metric is one number. Pass its mean, or wrap it in "
            "pillion.Histogram or pillion.Image."
        )
    if not framework and isinstance(value, Pending):
        return value
    if not (framework or hasattr(value, "__float__")):
        raise UsageError(
            f"{name} is a {type(value).__name__}. Pass a number, a one-element array, a string, a dict of these, or "
            "one of pillion's Image, Video, Text, Histogram and File."
        )
    try:
        if framework and _is_complex(value.dtype):
            raise TypeError("it is complex")
        return framework.number(value) if framework else float(value)
    except (TypeError, ValueError, OverflowError, AttributeError) as error:
        raise UsageError(
            f"{name} cannot be read as a real number ({str(error).splitlines()[0]}). Pass one, from outside any "
            "compiled function."
        ) from error


@functools.cache
def _is_complex(dtype: Any) -> bool:
    return "complex" in str(dtype)


class _Several(Pending):
    """Values under one name. They are combined only when read, since some may be on a device."""

    __slots__ = ("summed", "terms")

    def __init__(self, summed: bool, terms: list[tuple[Number, Number]]) -> None:
        self.summed, self.terms = summed, terms

    def ready(self) -> bool:
        return all(isinstance(each, float) or each.ready() for term in self.terms for each in term)

    def is_safe_to_read(self) -> bool:
        return all(isinstance(each, float) or each.is_safe_to_read() for term in self.terms for each in term)

    def read(self) -> float:
        terms = [(float(value), float(weight)) for value, weight in self.terms]
        if len(terms) == 1 and terms[0][1]:
            return terms[0][0]
        total, weights = sum(value * weight for value, weight in terms if weight), sum(weight for _, weight in terms)
        return total if self.summed else total / weights if weights else math.nan


class Values(Mapping[str, float]):
    """The metrics of a closed `Window`, as plugins see them. Reading one that is on a device waits for it."""

    __slots__ = ("_values",)

    def __init__(self, values: dict[str, Any]) -> None:
        self._values = values

    def __getitem__(self, name: str) -> float:
        return float(self._values[name])

    def __contains__(self, name: object) -> bool:
        return name in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def ready(self, name: str) -> bool:
        value = self._values[name]
        return type(value) is float or value.ready()


class Window:
    """Holds what is logged and scored between two boundaries, until `close` sends it to the journal."""

    def __init__(
        self,
        journal: Journal | NoJournal,
        folder: Path | None,
        logged_before: Iterable[str] = (),
        on_pile: Callable[[str], None] = lambda name: None,
    ) -> None:
        self._on_pile = on_pile
        """Told of a name under which so many plain values are averaged that they may be meant as a curve."""
        self._journal, self.folder = journal, folder
        """Where media go. None on the ranks that keep no journal."""
        self.logged_before = set(logged_before)
        """Names that the code after the last loop has already logged, in an earlier attempt."""
        self.values: dict[str, Any] = {}
        self.media: list[Media] = []
        self.scored: set[str] = set()

    def add(self, metrics: Mapping[Any, Any], prefix: str = "", depth: int = 0) -> None:
        values = self.values
        if not (values or prefix) and (plain := metrics if _is_plain(metrics) else _read_at_once(metrics)):
            values.update(plain)
            return
        for key, value in metrics.items():
            name = key if not prefix and type(key) is str else f"{prefix}{key}"
            if type(value) is float:
                pass
            elif (type(value) is int or registry.of_array(value)) and not isinstance(value, str):
                value = to_number(value, name)  # before the tests for abstract classes, which are slow
            else:
                if isinstance(value, Mapping):
                    if depth >= limits.DEPTH:
                        raise UsageError(f"The metric {name[:60]}... is nested more than {limits.DEPTH} levels deep.")
                    if len(values) > limits.NESTED_METRICS:  # a few shared dicts can stand for billions
                        raise UsageError(f"A step has more than {limits.NESTED_METRICS:,} metrics, at {name[:60]}.")
                    self.add(value, f"{name}/", depth + 1)
                    continue
                if isinstance(value, str | Loggable):
                    self._add_media(name, Text(value) if isinstance(value, str) else value)
                    continue
                value = _term(value, name)
            if name in values:
                is_plain, value = not isinstance(value, _Several), _combined(values[name], value, name)
                if is_plain and len(value.terms) == _PILE:
                    self._on_pile(name)
            values[name] = value

    def _add_media(self, name: str, value: Loggable) -> None:
        if self.folder is None:
            return
        try:
            self.media.append(Media(step=0, name=name, kind=value.kind, data=value.store(self.folder, name)))
        except StorageError as error:  # a picture is not worth a run
            warn(f"{error} The {value.kind} {name!r} is not logged.")

    def add_scores(self, metrics: Mapping[Any, Any]) -> dict[str, float]:
        """Waits for the values, and returns them by their flat names."""
        own = Window(self._journal, self.folder)
        own.add(metrics)
        for name, value in own.values.items():
            self.values[name] = _combined(self.values[name], value, name) if name in self.values else value
        self.media += own.media
        self.scored.update(own.values)
        return {name: float(value) for name, value in own.values.items()}

    def names(self) -> set[str]:
        return {*self.values, *(each.name for each in self.media)}

    def discard(self, names: set[str] | None = None) -> None:
        self.values = {name: value for name, value in self.values.items() if names is not None and name not in names}
        self.media = [each for each in self.media if names is not None and each.name not in names]
        self.scored &= self.values.keys()

    def discard_repeats(self) -> None:
        self.discard(self.logged_before)

    def close(self, step: int) -> Values:
        journal, values, self.values = self._journal, self.values, {}
        if not self.scored and not self.media:
            journal.append_metrics(step, time.time(), values)
            return Values(values)
        if logged := {name: value for name, value in values.items() if name not in self.scored}:
            journal.append_metrics(step, time.time(), logged)
        if self.scored:
            scores = {name: each for name, each in values.items() if name in self.scored}
            journal.append(Scores(step=step, values=scores))
        for each in self.media:
            journal.append(replace(each, step=step))
        self.media, self.scored = [], set()
        return Values(values)


def _is_plain(metrics: Mapping[Any, Any]) -> bool:
    for name, value in metrics.items():  # noqa: SIM110  a generator would take twice as long
        if type(value) is not float or type(name) is not str:
            return False
    return True


def _read_at_once(metrics: Mapping[Any, Any]) -> dict[str, float] | None:
    """Where all values are arrays that need no wait."""
    framework = registry.of_array(next(iter(arrays := metrics.values())))
    numbers = framework.numbers_at_hand(arrays) if framework else None
    return plain if numbers and _is_plain(plain := dict(zip(metrics, numbers))) else None  # noqa: B905  slow


def _term(value: Any, name: str) -> Number:
    if isinstance(value, Sum):
        return _Several(True, [(to_number(value.value, name), 1.0)])
    if isinstance(value, Mean):
        return _Several(False, [(to_number(value.value, name), to_number(value.weight, f"The weight of {name}"))])
    return to_number(value, name)


def _combined(earlier: Number, later: Number, name: str) -> _Several:
    first, second = (
        each if isinstance(each, _Several) else _Several(False, [(each, 1.0)]) for each in (earlier, later)
    )
    if first.summed != second.summed:
        raise UsageError(f"{name} was logged both as a Sum and as a mean in one step. Use two names.")
    first.terms += second.terms
    return first
