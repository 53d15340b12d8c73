"""Pauses a run before its time is up."""

import math
import time

from pillion import console
from pillion.plugins import slurm
from pillion.plugins.base import Plugin, plugin
from pillion.plugins.schedule import DurationOrSlurm, seconds_in
from pillion.plugins.view import RunView
from pillion.store.info import CheckpointInfo

_SLOW_DISK = 100e6
"""Bytes a second, assumed until a save has been timed."""
_TO_EXIT = 30.0
"""Seconds for sinks, the requeue and the process's end; at most a tenth of the limit."""
_STATE_PER_WEIGHT = 4
"""The weights, Adam's two moments and an average."""


@plugin("time_limit")
class TimeLimit(Plugin):
    """Pause so early that the last save is durable when `after` has passed since this start.

    `after` is a number of seconds, a `timedelta`, or text such as `"3h 50min"` or `"03:50:00"`.

    It counts from the start of the `Run` in this process. It pauses when what is left might not hold another step and
    two saves, going by the longest so far, and up to 30 s to exit. Each start takes at least one step.

    With "slurm", it reads the job's end from `SLURM_JOB_END_TIME`, or else from `scontrol`. With `requeue`, the main
    rank calls `scontrol requeue` once the pause is durable, and not after a pause for another reason, such as
    `scancel`. A task of an array requeues only itself. SLURM answers a requeue with SIGTERM, so sinks such as `Mirror`
    have the site's `KillWait` (30 s by default) to finish.

    >>> plugin = TimeLimit(after="3h 50min")
    >>> plugin = TimeLimit(after="slurm", requeue=True)
    """

    after: DurationOrSlurm
    """Seconds, text such as "90 min", or "slurm" for the end of the job."""
    requeue: bool = False
    """After the pause, have SLURM run the job again."""

    def on_start(self, run: RunView) -> None:
        self._began, self._asked = time.monotonic(), False
        self._start: tuple[int, int] | None = None
        self._last_boundary: float | None = None
        self._longest_step = self._longest_save = self._guessed_save = 0.0
        self._allowed = math.inf
        if run.is_main:  # one clock decides, so the rank that requeues knows why the run paused
            try:
                self._allowed = slurm.seconds_left() if self.after == "slurm" else seconds_in(self.after)
            except slurm.Unavailable as error:
                run.warn(f'TimeLimit(after="slurm") sets no limit: {error}. Give a duration instead.')

    def on_loop(self, run: RunView) -> None:
        self._start = self._start or (run.step, run.epoch)
        size = sum(array.nbytes for array in run.weights().values())
        self._guessed_save = min(_STATE_PER_WEIGHT * size / _SLOW_DISK, self._allowed / 4)

    def on_saved(self, run: RunView, checkpoint: CheckpointInfo) -> None:
        """It ended some time during the last step."""
        took = time.time() - checkpoint.time
        self._longest_save = max(self._longest_save, took - self._longest_step, run.last_save.cost)

    def on_boundary(self, run: RunView) -> None:
        if (run.step, run.epoch) == self._start or self._asked:
            return  # each start takes a step, or requeueing could go on for ever; and that one may compile
        now = time.monotonic()
        self._longest_step = max(self._longest_step, now - (self._last_boundary or now))
        self._last_boundary = now
        # Time for one more step, for a save that is in flight and for the last one, and half as much again.
        needed = 1.5 * (self._longest_step + 2 * (self._longest_save or self._guessed_save))
        needed += min(_TO_EXIT, self._allowed / 10)
        if now + needed >= self._began + self._allowed and not run.ending:
            self._asked = True
            console.say(f"the time limit is near: {console.duration(now - self._began)} have passed")
            run.pause()

    def on_close(self, run: RunView) -> None:
        if not (self._asked and self.requeue):
            return
        if any(each.kind == "resume" and each.step == run.step and each.healthy for each in run.checkpoints()):
            try:
                console.say(f"requeued job {slurm.requeue()}")
            except slurm.Unavailable as error:
                run.warn(f"The run is paused and saved, but not requeued: {error}. Submit the job again.")
