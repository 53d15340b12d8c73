"""Compares the steps that a resume computes again with the values that the journal has for them."""

import collections
import itertools
import math
import statistics
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeGuard

from pillion import console, errors
from pillion.clocks import is_measured
from pillion.events import ONLY_ROUNDING, Audit, End, Event, Metrics, Position, Stats
from pillion.frameworks import repeatable
from pillion.history.columns import Columns
from pillion.run.checkpoints.devices import Devices
from pillion.run.checkpoints.rounding import Rounding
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

    def __init__(self, journal: Journal | NoJournal, notices: Notices, devices: Devices) -> None:
        self._journal, self._notices, self._devices = journal, notices, devices
        self._earlier_journals: list[Path] = []
        self._usual_sizes: dict[str, float] = {}
        self._rounding: Rounding | None = None
        self._first_difference = ""
        self._expected: dict[tuple[int, str], deque[float]] = collections.defaultdict(deque)
        self._waiting: deque[tuple[int, Values]] = deque()
        self._compared: set[int] = set()
        self._last_step = 0
        self._changed: list[str] = []
        self.active = self._from_the_start = False
        self.is_held = False
        """While a loop is being left, and it is not yet known whether its last step counts."""

    def load(self, folder: RunFolder, attempt: int, parent: dict[str, Any] | None, code: str, config: Any) -> None:
        try:
            self._load(folder, attempt, parent, code, config)
        except errors.StorageError as error:
            self._notices.warn_soon(f"{error} This resume is not audited.")

    def _load(self, folder: RunFolder, attempt: int, parent: dict[str, Any] | None, code: str, config: Any) -> None:
        attempts, sizes = [each for each in folder.attempts() if each < attempt], collections.defaultdict(list)
        self._earlier_journals = [folder.journal(each) for each in attempts]
        for earlier in reversed(attempts):
            for event in itertools.islice(_abandoned(folder, earlier, parent), MAX_EVENTS):
                for name, value in event.values.items():
                    if not is_measured(name):
                        self._expected[event.step, name].append(value)
                        sizes[name].append(abs(value) if math.isfinite(value) else 0.0)
                        self._last_step = event.step
            if self._expected and (start := lineage.start_of(folder, earlier)):
                self._changed = [
                    what
                    for what, old, new in (("code", start.code, code), ("config", start.config, config))
                    if old != new
                ]
                break
        self._usual_sizes = {name: statistics.median_low(each) for name, each in sizes.items()}
        self.active, self._from_the_start = bool(self._expected), parent is None

    def see(self, step: int, values: Values) -> None:
        """A value that is still on a device is compared later."""
        self._waiting.append((step, values))
        if not self.is_held:
            self._report(self._compare(wait=False))

    def end_at(self, step: int) -> None:
        """The attempt ends. What is logged for a later step is from one that was cut short, and may well differ."""
        self._last_step = min(self._last_step, step)

    def conclude(self) -> None:
        if self.active:
            self._report(self._compare(wait=True) or self._at_the_end())

    def _report(self, verdict: Audit | None) -> None:
        if verdict:
            self._journal.append(verdict)
            if not verdict.message.startswith(ONLY_ROUNDING):
                (console.say if verdict.exact else errors.warn)(verdict.message)
            elif not any(map(_has_told_of_rounding, self._earlier_journals)):
                console.say(verdict.message)

    def _compare(self, *, wait: bool) -> Audit | None:
        while self._waiting and (wait or all(map(self._waiting[0][1].ready, self._waiting[0][1]))):
            step, values = self._waiting.popleft()
            if step > self._last_step:
                return self._at_the_end()
            for name in values:
                if expected := self._expected.get((step, name)):
                    before, now = expected.popleft(), values[name]
                    if not (same(before, now) or self._may_be_rounding(step, name, before, now)):
                        return self._differs(step, _difference(step, name, before, now))
                    if not name.startswith(_BOOKKEEPING):
                        self._compared.add(step)
        return None

    def _may_be_rounding(self, step: int, name: str, before: float, now: float) -> bool:
        if self._has_other_cause():
            return False
        if self._rounding is None:
            self._rounding = Rounding(step, name, on_cpu=self._devices.is_cpu)
            self._first_difference = _difference(step, name, before, now)
        return self._rounding.explains(step, name, before, now, self._usual_sizes[name])

    def _has_other_cause(self) -> bool:
        """However small a difference is. Repeatable kernels leave no room for rounding at all."""
        is_lost = self._notices.data_differs or any(self._notices.not_brought_back.values())
        return bool(is_lost or self._changed or repeatable.is_on() or self._devices.change)

    def _at_the_end(self) -> Audit | None:
        self.active = False
        if self._rounding and self._has_other_cause():  # it has come to light since
            return self._differs(self._rounding.first_step, self._first_difference)
        if self._rounding:
            message = (
                f"{ONLY_ROUNDING}: {self._first_difference}. Kernels that are not repeatable do that, and would hide a "
                "loss of state that small. `pillion drill -- <your command>` looks for one, and "
                "pillion.deterministic() makes the kernels repeatable."
            )
            first = self._rounding.first_step
            return Audit(step=first, exact=False, steps=sum(each < first for each in self._compared), message=message)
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

    def _differs(self, step: int, difference: str) -> Audit:
        self.active = False
        if self._changed:
            cause = f"the {' and the '.join(self._changed)} changed since the interruption"
        elif self._notices.data_differs:
            cause = "the data did not come back to its position"
        elif self._devices.change:
            cause = f"the move {self._devices.change}"
        elif self._notices.not_brought_back:
            cause = f"state that is not tracked ({errors.listing(self._notices.not_brought_back)})"
        elif self._from_the_start:
            cause = "an unseeded start, since there was no checkpoint yet"
        else:
            cause = "state that is not tracked, and that is in none of the variables that pillion looks at"
        message = (
            f"The resume is not exact: {difference}. Likely cause: {cause}. "
            "`pillion drill -- <your command>` narrows it down."
        )
        first = self._rounding.first_step if self._rounding else step
        return Audit(step=step, exact=False, steps=sum(each < first for each in self._compared), message=message)


def _difference(step: int, name: str, before: float, now: float) -> str:
    return (
        f"at step {step}, {name} is {now!r} and was {before!r} before the interruption "
        f"(a difference of {abs(now - before):.3g})"
    )


def _has_told_of_rounding(journal: Path) -> bool:
    try:
        columns = Columns(journal)
        return any(each.message.startswith(ONLY_ROUNDING) for each in columns.events(Audit, columns.places(Audit)[0]))
    except errors.PillionError:
        return False


def _abandoned(folder: RunFolder, attempt: int, parent: dict[str, Any] | None) -> Iterator[Metrics]:
    """An attempt's metrics after the place that this one starts from."""
    start, path = lineage.start_of(folder, attempt), folder.journal(attempt)
    if start is None or not (start.parent == parent or (parent and parent["attempt"] == attempt)):
        return
    # The step that an error cut short has other values. A position says so, should a kill have come before the end.
    tail = itertools.takewhile(lambda each: not _is_computed(each), lineage.read_backwards(path))
    whole = min((each.step for each in tail if isinstance(each, End | Position)), default=math.inf)
    for event in lineage.read(path, parent["offset"] if parent and parent["attempt"] == attempt else 0):
        if _is_computed(event) and event.step <= whole:
            yield event


def _is_computed(event: Event) -> TypeGuard[Metrics]:
    return isinstance(event, Metrics) and not isinstance(event, Stats)
