"""What a tracker lacks of a run's history, given how far it has read each attempt's journal."""

import dataclasses
import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any

from pillion.events import Event, Media, Metrics, Stats
from pillion.store import lineage
from pillion.store.folder import RunFolder

Sent = dict[int, int]
"""A byte offset for each of the latest attempts. Those before the first have been sent."""

_BATCH = 500
_MOST_ATTEMPTS = 100
_DISORDER = 1000
"""Steps by which an event can be late, when it comes from another thread or waited for a device."""


def parse_sent(text: Any) -> Sent:
    """Nothing, for a record that is missing or damaged."""
    try:
        return {int(attempt): int(offset) for attempt, offset in json.loads(text).items()}
    except (TypeError, ValueError, AttributeError):
        return {}


class Backlog:
    """A tracker that followed a killed attempt holds steps that the history no longer has. It is either told to
    `forget` from `first_step()` on and given the `overlap`, or else `spare`d the points that come out the same again.
    """

    def __init__(self, folder: RunFolder, segments: list[lineage.Segment], sent: Sent) -> None:
        self._folder, self._segments, self._sent = folder, segments, dict(sent)
        self._held: dict[tuple[int, str], list[str]] = {}
        self._measured_to: dict[str, int] = {}

    def first_step(self) -> int | None:
        """The earliest step that is still to be sent. None when the tracker has everything."""
        firsts = (next(lineage.read(each.path, offset, each.end), None) for each, offset in self._unsent())
        return min((event.step for event in firsts if event), default=None)

    def overlap(self, step: int) -> Sequence[Event]:
        """What has been sent and is still part of the history, from the first event that reached this step."""
        offsets = {each.start.attempt: offset for each, offset in self._unsent()}
        backwards = (
            event
            for each in reversed(self._segments)
            for event in lineage.read_backwards(each.path, offsets.get(each.start.attempt, each.end))
            if isinstance(event, Metrics | Media)
        )
        recent = list(itertools.takewhile(lambda event: event.step >= step - _DISORDER, backwards))
        return list(itertools.dropwhile(lambda event: event.step < step, reversed(recent)))

    def spare(self) -> None:
        ends = {each.start.attempt: each.end for each in self._segments}
        first = self.first_step()
        first = self._segments[-1].start.step if first is None else first
        for attempt, offset in sorted(self._sent.items()):
            if (end := ends.get(attempt, 0)) is None:
                continue
            own: dict[tuple[int, str], list[str]] = {}
            for event in lineage.read(self._folder.journal(attempt), end, offset):
                for name, value in _points(event) if event.step >= first else ():
                    if isinstance(event, Stats):
                        self._measured_to[name] = max(event.step, self._measured_to.get(name, 0))
                    else:
                        own.setdefault((event.step, name), []).append(repr(value))
            self._held |= own

    def batches(self) -> Iterator[tuple[list[Event], Sent]]:
        """All that is in the journal now. Each batch comes with what has been sent once it is delivered."""
        for segment, offset in self._unsent():
            tail = lineage.Tail(segment.path, offset)
            while events := list(itertools.islice(tail.new_events(segment.end), _BATCH)):
                self._sent = dict(sorted((self._sent | {segment.start.attempt: tail.offset}).items())[-_MOST_ATTEMPTS:])
                yield [news for event in events if (news := self._news(event))], self._sent

    def _unsent(self) -> list[tuple[lineage.Segment, int]]:
        oldest = min(self._sent, default=0)
        found = [(each, self._sent.get(each.start.attempt, 0)) for each in self._segments]
        return [
            (each, at) for each, at in found if each.start.attempt >= oldest and (each.end is None or at < each.end)
        ]

    def _news(self, event: Event) -> Event | None:
        if not isinstance(event, Metrics | Media):
            return None
        if not (self._held or self._measured_to):
            return event
        if isinstance(event, Stats):  # a second measurement would only make the curve double back
            new = {name: each for name, each in event.values.items() if event.step > self._measured_to.get(name, -1)}
        else:
            new = {
                name: each for name, each in _points(event) if repr(each) not in self._held.get((event.step, name), ())
            }
        if not new:
            return None
        return dataclasses.replace(event, values=new) if isinstance(event, Metrics) else event


def _points(event: Event) -> list[tuple[str, Any]]:
    if isinstance(event, Metrics):
        return list(event.values.items())
    return [(event.name, event.data)] if isinstance(event, Media) else []
