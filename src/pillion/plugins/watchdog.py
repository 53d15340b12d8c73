"""Shows where a run hangs."""

import sys
import threading
import time
import traceback

from pillion import console
from pillion.events import Notice
from pillion.plugins.base import Plugin, plugin
from pillion.plugins.schedule import Duration, seconds_in
from pillion.plugins.view import RunView


@plugin("watchdog")
class Watchdog(Plugin):
    """When a loop makes no progress for `after`, write every thread's stack to standard error and the journal.

    It reports each stall once, and ends nothing.

    >>> plugin = Watchdog(after="10 min")
    """

    after: Duration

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
                lines = [f"No step has ended for {console.duration(stalled)}, since step {run.step}.", *_stacks()]
                for line in lines:
                    console.say(line)
                run.record(Notice(step=run.step, message="\n".join(lines)))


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
