"""Shows where a run hangs."""

import contextlib
import os
import sys
import threading
import time
import traceback
from typing import Any, cast

from pillion import console
from pillion.errors import RankLost
from pillion.events import Notice
from pillion.plugins.base import Plugin, plugin
from pillion.plugins.schedule import Duration, seconds_in
from pillion.plugins.view import RunView

STALLED = "No step has ended for"
"""How the notice of a stall begins."""

_TIME_FOR_OTHERS = 1.5
"""Seconds in which the other ranks post where they stand or report too, and the sinks hear of the stall."""


@plugin("watchdog")
class Watchdog(Plugin):
    """When a loop makes no progress for `after`, write every thread's stack to standard error and the journal.

    It reports each stall once. On several ranks, it says which is behind.

    `after` is a duration, as for `TimeLimit`. With `exit` there is no last save. It is a Python thread, so it misses a
    hang in native code that holds the GIL.

    >>> plugin = Watchdog(after="10 min")
    """

    after: Duration
    exit: bool = False
    """Then end the process with status 75, so that its launcher can start it again from the last resume point."""

    def on_start(self, run: RunView) -> None:
        self._progress = time.monotonic()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._watch, args=(run,), name="pillion-watchdog", daemon=True)
        self._thread.start()

    def on_loop(self, run: RunView) -> None:
        self._progress = time.monotonic()

    def on_boundary(self, run: RunView) -> None:
        self._progress = time.monotonic()

    def on_close(self, run: RunView) -> None:
        self._closing.set()
        self._thread.join()

    def _watch(self, run: RunView) -> None:
        patience, reported = seconds_in(self.after), None
        while not self._closing.wait(min(patience / 4, 1.0)):
            progress = self._progress
            if run.position is None:  # set-up and the code after the loop may take as long as they like
                self._progress = time.monotonic()
            elif progress != reported and (stalled := time.monotonic() - progress) >= patience:
                reported = progress
                try:
                    self._report(run, stalled)
                finally:
                    if self.exit:
                        os._exit(os.EX_TEMPFAIL)  # nothing gentler gets a thread out of a collective

    def _report(self, run: RunView, stalled: float) -> None:
        inside = cast(Any, run).internals
        lines = [f"{STALLED} {console.duration(stalled)}, since step {run.step}."]
        if inside.stalls:
            self._closing.wait(_TIME_FOR_OTHERS)
            with contextlib.suppress(RankLost):
                lines.append(inside.stalls.who_is_behind())
        lines += _stacks()
        for line in lines:
            console.say(line)
        run.record(Notice(step=run.step, message="\n".join(lines)))
        if self.exit:
            threading.Timer(_TIME_FOR_OTHERS * 5, os._exit, [os.EX_TEMPFAIL]).start()  # the disk may be what hangs
            inside.journal.sync()
            time.sleep(_TIME_FOR_OTHERS)


def _stacks() -> list[str]:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    lines = []
    for ident, frame in sys._current_frames().items():
        if ident != threading.get_ident():
            lines.append(f"Thread {names.get(ident, ident)}:")
            lines += [
                f'  File "{at.filename}", line {at.lineno}, in {at.name}' for at in traceback.extract_stack(frame)
            ]
    return lines
