"""Where the wall time of all attempts went. Goodput is the share that went into steps that were kept."""

import itertools
import time
from dataclasses import dataclass

from pillion.events import End, Epoch, Metrics, Position, RolledBack, Saved, Scores, Start, Status
from pillion.history.outline import Outline, last_step
from pillion.store import lineage

_PROGRESS = (Metrics.type, Scores.type, Position.type, Epoch.type)


@dataclass(slots=True)
class Attempt:
    """The four times are in seconds, and add up to the attempt's length."""

    number: int
    status: Status
    reason: str | None
    began: float
    ended: float
    first_step: int
    last_step: int
    kept: float = 0.0
    lost: float = 0.0
    """In steps that a resume computed again or will have to, or that a rollback undid."""
    saving: float = 0.0
    other: float = 0.0
    """Before the first step and after the last."""


def attempts(outline: Outline) -> list[Attempt]:
    """Oldest first, with those that the history has left behind."""
    kept_until = {old.start.attempt: new.start.step for old, new in itertools.pairwise(outline.segments)}
    newest = outline.segments[-1].start.attempt if outline.segments else 0
    undone = _merged([(event.to_step, event.step) for event in outline.events(RolledBack)])
    found = []
    for start in (lineage.start_of(outline.folder, each) for each in outline.folder.attempts() if each <= newest):
        if start is None:
            continue
        attempt = _describe(outline, start, is_newest=start.attempt == newest)
        clock = _Clock(outline, attempt)
        if start.attempt != newest:
            until = kept_until.get(start.attempt, start.step)
        elif attempt.status in ("running", "finished"):
            until = attempt.last_step
        else:
            until = max((save.step for save in clock.saves if save.kind == "resume"), default=start.step)
        stepping = clock.between(start.step, attempt.last_step)
        kept = clock.between(start.step, until) - sum(clock.between(low, min(high, until)) for low, high in undone)
        attempt.kept = min(max(kept, 0.0), stepping)
        attempt.lost = stepping - attempt.kept
        rest = max(attempt.ended - attempt.began - stepping, 0.0)
        attempt.saving = min(sum(save.blocked for save in clock.saves), rest)
        attempt.other = rest - attempt.saving
        found.append(attempt)
    return found


def seconds(found: list[Attempt]) -> float:
    """The time between attempts does not count: a run that is paused overnight holds no machine."""
    return sum(each.ended - each.began for each in found)


def goodput(found: list[Attempt]) -> float | None:
    return min(sum(each.kept for each in found) / total, 1.0) if (total := seconds(found)) > 0 else None


def _describe(outline: Outline, start: Start, *, is_newest: bool) -> Attempt:
    path = outline.folder.journal(start.attempt)
    last = (outline.last_event if is_newest else lineage.last_event(path)) or start
    status = last.status if isinstance(last, End) else outline.status if is_newest else "killed"
    ended = max(time.time() if status == "running" else 0.0, last.time, start.time)
    step = outline.step if is_newest else last_step(path)
    reason = last.reason if isinstance(last, End) else None
    return Attempt(start.attempt, status, reason, start.time, ended, start.step, step)


class _Clock:
    """When one attempt completed each step."""

    def __init__(self, outline: Outline, attempt: Attempt) -> None:
        self._attempt, self._columns = attempt, outline.columns(attempt.number)
        self.saves = list(self._columns.events(Saved, self._columns.places(Saved)[0]))

    def between(self, low: int, high: int) -> float:
        """The time that this attempt spent from one step to another, less what saving took."""
        low, high = max(low, self._attempt.first_step), min(high, self._attempt.last_step)
        if high <= low:
            return 0.0
        blocked = sum(save.blocked for save in self.saves if low <= save.step < high)
        return max(self._at(high) - self._at(low) - blocked, 0.0)

    def _at(self, step: int) -> float:
        attempt, columns = self._attempt, self._columns
        if step == attempt.first_step:  # set-up logs with this step too, so only a position shows that it is over
            times = [columns.time_at(step, (Position.type,)), self._at(step + 1)]
        else:
            times = [columns.time_at(step, _PROGRESS), attempt.ended]
            times += [save.time - save.seconds for save in self.saves if save.step >= step]
        return max(min(each for each in times if each is not None), attempt.began)


def _merged(spans: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Two rollbacks to one anchor overlap."""
    merged: list[tuple[int, int]] = []
    for low, high in sorted(spans):
        if merged and low <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(high, merged[-1][1])
        else:
            merged.append((low, high))
    return merged
