"""Compares the steps that a resume computes again with the values that the journal has for them."""

import collections
import itertools
import math
from collections import deque
from collections.abc import Iterator
from typing import Any

from pillion import console, errors
from pillion.clocks import is_measured
from pillion.events import Audit, End, Metrics, Stats
from pillion.run.record.metrics import Values
from pillion.run.record.notices import Notices
from pillion.run.record.writer import NoJournal
from pillion.store import lineage
from pillion.store.folder import RunFolder
from pillion.store.journal import Journal

MAX_EVENTS = 20_000

_BOOKKEEPING = ("lr/", "update/", "progress/")
"""What the default plugins log. That it agrees proves nothing about the weights."""


def same(first: float, second: float) -> bool:
    return first == second or (math.isnan(first) and math.isnan(second))


class Auditor:
    """Holds the metrics that the last attempt logged after its checkpoint, and checks this attempt's against them."""

    def __init__(self, journal: Journal | NoJournal, notices: Notices) -> None:
        self._journal, self._notices = journal, notices
        self._expected: dict[tuple[int, str], deque[float]] = collections.defaultdict(deque)
        self._waiting: deque[tuple[int, Values]] = deque()
        self._compared: set[int] = set()
        self._last_step = 0
        self._changed: list[str] = []
        self.active = self._from_the_start = False

    def load(self, folder: RunFolder, attempt: int, parent: dict[str, Any] | None, code: str, config: Any) -> None:
        try:
            self._load(folder, attempt, parent, code, config)
        except errors.StorageError as error:
            self._notices.warn_soon(f"{error} This resume is not audited.")

    def _load(self, folder: RunFolder, attempt: int, parent: dict[str, Any] | None, code: str, config: Any) -> None:
        for earlier in reversed([each for each in folder.attempts() if each < attempt]):
            for event in itertools.islice(_abandoned(folder, earlier, parent), MAX_EVENTS):
                for name, value in event.values.items():
                    if not is_measured(name):
                        self._expected[event.step, name].append(value)
                        self._last_step = event.step
            if self._expected and (start := lineage.start_of(folder, earlier)):
                self._changed = [
                    what
                    for what, old, new in (("code", start.code, code), ("config", start.config, config))
                    if old != new
                ]
                break
        self.active, self._from_the_start = bool(self._expected), parent is None

    def see(self, step: int, values: Values) -> None:
        """A value that is still on a device is compared later."""
        self._waiting.append((step, values))
        self._report(self._compare(wait=False))

    def conclude(self) -> None:
        if self.active:
            self._report(self._compare(wait=True) or self._exact())

    def _report(self, verdict: Audit | None) -> None:
        if verdict:
            self._journal.append(verdict)
            (console.say if verdict.exact else errors.warn)(verdict.message)

    def _compare(self, *, wait: bool) -> Audit | None:
        while self._waiting and (wait or all(map(self._waiting[0][1].ready, self._waiting[0][1]))):
            step, values = self._waiting.popleft()
            if step > self._last_step:
                return self._exact()
            for name in values:
                if expected := self._expected.get((step, name)):
                    if not same(before := expected.popleft(), values[name]):
                        return self._differs(step, name, before, values[name])
                    if not name.startswith(_BOOKKEEPING):
                        self._compared.add(step)
        return None

    def _exact(self) -> Audit | None:
        self.active = False
        if not self._compared:
            return None
        steps, notices = len(self._compared), self._notices
        lost = [name for name, matters in notices.not_brought_back.items() if matters]
        if lost := lost + ["the data's position"] * notices.data_differs:
            same_metrics = f"{console.plural(steps, 'step')} gave the same metrics as before"
            console.say(f"{same_metrics}, which is no proof: the resume did not bring back {errors.listing(lost)}")
            return None
        return Audit(
            step=max(self._compared),
            exact=True,
            steps=steps,
            message=f"{console.plural(steps, 'step')} reproduced exactly",
        )

    def _differs(self, step: int, name: str, before: float, now: float) -> Audit:
        self.active = False
        if self._changed:
            cause = f"the {' and the '.join(self._changed)} changed since the interruption"
        elif self._notices.data_differs:
            cause = "the data did not come back to its position"
        elif abs(now - before) <= 1e-5 * abs(before) and not any(self._notices.not_brought_back.values()):
            cause = "a non-deterministic kernel or other hardware, since the difference is only rounding"
        elif self._notices.not_brought_back:
            cause = f"state that is not tracked ({errors.listing(self._notices.not_brought_back)})"
        elif self._from_the_start:
            cause = "an unseeded start, since there was no checkpoint yet"
        else:
            cause = "state that is not tracked, and that is in none of the variables that pillion looks at"
        message = (
            f"The resume is not exact: at step {step}, {name} is {now!r} and was {before!r} before the interruption "
            f"(a difference of {abs(now - before):.3g}). Likely cause: {cause}. "
            "`pillion drill -- <your command>` narrows it down."
        )
        return Audit(step=step, exact=False, steps=len(self._compared - {step}), message=message)


def _abandoned(folder: RunFolder, attempt: int, parent: dict[str, Any] | None) -> Iterator[Metrics]:
    """An attempt's metrics after the place that this one starts from."""
    start, path = lineage.start_of(folder, attempt), folder.journal(attempt)
    if start is None or not (start.parent == parent or (parent and parent["attempt"] == attempt)):
        return
    last = next(lineage.read_backwards(path), None)
    whole = last.step if isinstance(last, End) else math.inf  # the step that an error cut short has only some values
    for event in lineage.read(path, parent["offset"] if parent and parent["attempt"] == attempt else 0):
        if isinstance(event, Metrics) and not isinstance(event, Stats) and event.step <= whole:
            yield event
