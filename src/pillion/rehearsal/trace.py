"""What one start of a drilled script did, and where two of them first differ."""

import collections
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pillion.clocks import is_measured
from pillion.errors import listing
from pillion.events import Event, Metrics, Notice, Stats
from pillion.history.reader import History
from pillion.rehearsal.places import Place
from pillion.rehearsal.sandbox import Take
from pillion.run.checkpoints.audit import same

Logged = dict[tuple[int, str], list[float]]
"""By step and name. A step has several values where the code after it logs the name again."""


class Boundary(NamedTuple):
    place: Place
    digests: dict[str, int]
    values: dict[str, str]
    """Tracked numbers and hyperparameters, spelled out."""
    variables: dict[str, list[Any]]
    has_learned: bool
    """Whether a weight has changed in this start."""
    batches: int | None


@dataclass
class Difference:
    step: int
    lines: list[str] = field(default_factory=list)
    in_state: bool = False


class Trace:
    def __init__(self, take: Take) -> None:
        self.take = take
        self.ranks = [
            [Boundary(**{**each, "place": Place(*each["place"])}) for each in report[1:]] for report in take.reports
        ]
        self.boundaries = self.ranks[0] if self.ranks else []
        self.places = [each.place for each in self.boundaries]
        self.learned_at = next((each.place.step for each in self.boundaries if each.has_learned), None)
        events = list(History(take.opening["folder"]).events()) if take.opening else []
        self.logged = logged(events)
        self.warnings = [event.message for event in events if isinstance(event, Notice)]

    def variables_at(self, place: Place) -> dict[str, list[Any]]:
        return next((each.variables for each in self.boundaries if each.place == place), {})


def logged(events: Iterable[Event]) -> Logged:
    """Without the metrics that read a clock or the hardware."""
    found: Logged = collections.defaultdict(list)
    for event in events:
        if isinstance(event, Metrics) and not isinstance(event, Stats):
            for name, value in event.values.items():
                if not is_measured(name):
                    found[event.step, name].append(value)
    return dict(found)


def irregular(first: Trace, second: Trace) -> set[str]:
    """Metrics that two whole runs log at different steps, as when a timer decides."""
    return {name for _, name in first.logged.keys() ^ second.logged.keys()}


def first_difference(
    expected: Trace, actual: Trace, start: Place, irregular: Collection[str], contrast: str
) -> Difference | None:
    """`actual` should have begun at `start`. `contrast` ends a sentence about the expected value."""
    found = [
        _in_state(ours, theirs, start, actual.take.status is None, contrast, rank if len(actual.ranks) > 1 else None)
        for rank, (ours, theirs) in enumerate(zip(expected.ranks, actual.ranks, strict=False))
    ]
    # A start that failed has not logged all of its last step.
    until = actual.places[-1].step - (actual.take.status is not None) if actual.places else -1
    found.append(_in_metrics(expected.logged, actual.logged, until, irregular, contrast))
    differences = [each for each in found if each]
    if not differences:
        return None
    step = min(each.step for each in differences)
    first = [each for each in differences if each.step == step]
    lines = [line for each in first for line in each.lines]
    return Difference(step, lines, any(each.in_state for each in first))


def _in_state(
    expected: list[Boundary], actual: list[Boundary], start: Place, whole: bool, contrast: str, rank: int | None
) -> Difference | None:
    expected = expected[[each.place for each in expected].index(start) :]
    for ours, theirs in zip(expected, actual, strict=False):
        if ours.place != theirs.place:
            lines = [f"the loop came to {_describe(theirs.place)}, and to {_describe(ours.place)} {contrast}"]
        else:
            lines = _changed_parts(ours, theirs, contrast)
        if lines:
            return Difference(ours.place.step, [("" if rank is None else f"rank {rank}: ") + x for x in lines], True)
    if whole and len(actual) != len(expected):
        ended, other = actual[-1].place, expected[-1].place
        line = f"the run ended at {_describe(ended)}, and at {_describe(other)} {contrast}"
        return Difference(min(ended.step, other.step), [line], True)
    return None


def _changed_parts(ours: Boundary, theirs: Boundary, contrast: str) -> list[str]:
    paths = [path for path in ours.digests | theirs.digests if ours.digests.get(path) != theirs.digests.get(path)]
    if not paths:
        return []
    values = {path: old for path, old in ours.values.items() if theirs.values.get(path, old) != old}
    lines = [f"tracked {path} is {theirs.values[path]}, and {old} {contrast}" for path, old in values.items()]
    by_part = collections.defaultdict(list)
    for path in paths:
        if not any(each == path or each.startswith(f"{path}.") for each in values):
            by_part[path.partition(".")[0]].append(path)
    for part, inner in by_part.items():
        lines.append(f"tracked {part} differs" + ("" if inner == [part] else f" in {listing(inner, 3)}"))
    return lines


def _in_metrics(
    expected: Logged, actual: Logged, until: int, irregular: Collection[str], contrast: str
) -> Difference | None:
    found: Difference | None = None
    for step, name in sorted(expected.keys() | actual.keys()):
        if step > (found.step if found else until):
            break
        old, new = expected.get((step, name), []), actual.get((step, name), [])
        if agree(old, new) or (name in irregular and not (old and new)):
            continue
        found = found or Difference(step)
        found.lines.append(f"metric {name} is {spelled(new)}, and {spelled(old)} {contrast}")
    return found


def agree(first: list[float], second: list[float]) -> bool:
    return len(first) == len(second) and all(map(same, first, second))


def spelled(values: list[float]) -> str:
    return " then ".join(map(repr, values)) or "not logged"


def _describe(place: Place) -> str:
    within = f" (epoch {place.epoch}, batch {place.batch})" if place.epoch or place.in_pass else ""
    return f"its end at step {place.step}" if place.closed else f"step {place.step}{within}"
