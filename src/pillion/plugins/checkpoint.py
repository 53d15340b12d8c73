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

    The newest `keep` of them stay, and old ones go only after a new one is durable. The end of a loop and a pause save
    with or without this plugin.

    A save on a GPU goes through the device's spare memory, except in the first 16 steps after a loop begins or resumes,
    and at a pause or the end of a loop, which wait for the disk anyway. This has not run on a real GPU.

    - With PyTorch on CUDA, the loop waits for all queued work, on any stream, and for the copy within the device. Spare
      memory is what is free with the script at its peak, less an eighth of the device; under another allocator than
      torch's default one there is none. It goes back to torch's cache before the next step, and torch takes it from
      there when the script runs short. A save that finds less than half of that eighth left empties the cache.
    - With JAX, the loop waits for the copies to be dispatched, and the first time compiled. Spare memory is half of
      what XLA's pool has never needed, which is little with `XLA_PYTHON_CLIENT_PREALLOCATE=false`. It goes back to the
      pool when the transfer ends.

    The copy counts towards `torch.cuda.max_memory_allocated()` and JAX's `peak_bytes_in_use`, and torch's cache shows
    in `nvidia-smi`. JAX cannot take a copy back: work that starts during the transfer, and needs far more memory than
    any before it, has less room. If the device fails during the transfer, that checkpoint is dropped.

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
