"""When resume points are saved, and how many stay."""

import time
from collections.abc import Sequence
from typing import Any, cast

from pydantic import PositiveInt

from pillion.plugins.base import Plugin, plugin
from pillion.plugins.schedule import EveryOrAuto, Schedule
from pillion.plugins.view import RunView
from pillion.store.info import CheckpointInfo
from pillion.store.retention import Retention

_SHORTEST, _LONGEST = 30.0, 1800.0
_SHARE_OF_TIME = 0.01


@plugin("checkpoint")
class Checkpoint(Plugin):
    """Save resume points on a schedule. On by default.

    >>> Checkpoint(every=["1 epoch", "10 min"], keep=2)
    Checkpoint(every=['1 epoch', '10 min'], keep=2, keep_every=None)
    """

    every: EveryOrAuto = "auto"
    """With "auto", as often as costs under 1% of the time, between every 30 s and every 30 min."""
    keep: PositiveInt = 3
    keep_every: PositiveInt | None = None
    """Also save at each multiple of this many steps, and keep those for good."""

    def on_start(self, run: RunView) -> None:
        terms = [] if self.every == "auto" else self.every if isinstance(self.every, list) else [self.every]
        self._schedule = Schedule([*terms, self.keep_every] if self.keep_every else terms)
        self._counts = bool(self._schedule.steps or self._schedule.epochs)
        self._seconds, self._schedule.seconds = self._schedule.seconds, float("inf")
        self._not_before = 0.0

    def on_boundary(self, run: RunView) -> None:
        is_scheduled = self._counts and self._schedule.due(run)
        if is_scheduled or (time.monotonic() >= self._not_before and self._is_time(run)):
            if (inside := cast(Any, run).internals).group.size == 1:
                run.save()
            elif is_scheduled:  # neither of these makes the ranks wait for each other
                inside.inbox.schedule = repr((self.every, self.keep_every))
            else:
                inside.inbox.is_time_to_save = True

    def retain(self, policy: Retention, checkpoints: Sequence[CheckpointInfo]) -> None:
        policy.keep, policy.keep_every = self.keep, self.keep_every

    def _is_time(self, run: RunView) -> bool:
        at, cost = run.last_save
        shortest, longest = (_SHORTEST, _LONGEST) if self.every == "auto" else (self._seconds, self._seconds)
        self._not_before = at + shortest
        is_due = time.monotonic() - at >= min(max(cost / _SHARE_OF_TIME, shortest), longest)
        # Never between a pass and its tail, which may print a variable that only a step assigns.
        return is_due and not ((now := run.position) and now.batch == now.batches)
