"""Feeds each sink from the journal file, on a thread of its own. One that falls behind costs no memory."""

import functools
import threading
import time
from collections.abc import Callable, Sequence

from pillion.events import Event
from pillion.plugins.base import Sink
from pillion.plugins.sinks.tracker import Tracker, TrackerError, describe
from pillion.store.follower import Bell, Follower
from pillion.store.journal import FLUSH_EVERY, Journal

CLOSE_PATIENCE = 10.0
"""Seconds for which the end of a run waits for its sinks. Each gets its `extra_time` on top."""

_LONGEST_BACKOFF = 60.0


class SinkFeeder:
    """The thread that hands one sink its events, tries again after a failure, and warns of the first."""

    def __init__(self, sink: Sink, journal: Journal, warn: Callable[[str], None]) -> None:
        self._sink, self._journal, self._warn = sink, journal, warn
        self._unsent: list[Event] = []
        self._warned = False
        self._closing, self._bell = threading.Event(), Bell()
        self._thread = threading.Thread(target=self._feed, name=f"pillion-{type(sink).__name__}", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closing.set()
        self._bell.ring()

    def wait(self, since: float, patience: float) -> None:
        if patience:
            patience += self._sink.extra_time()
        self._thread.join(max(since + patience - time.monotonic(), 0))
        if self._thread.is_alive() and patience:
            self._complain(f"had not caught up {patience:.0f} s after the end of the run")

    def _feed(self) -> None:
        work: Callable[[], None]
        if isinstance(self._sink, Tracker):
            work = self._sink.supervise
        else:
            work = functools.partial(self._catch_up, self._journal.follow(self._bell))
        backoff = 0.0
        while not self._closing.wait(backoff):
            self._bell.wait(FLUSH_EVERY)
            backoff = 0 if self._attempt(work) else min(2 * backoff + FLUSH_EVERY, _LONGEST_BACKOFF)
        self._attempt(work)
        self._attempt(self._sink.flush)

    def _catch_up(self, follower: Follower) -> None:
        while events := self._unsent or follower.take():
            self._unsent = events
            self._sink.write(events)
            self._unsent = []

    def _attempt(self, action: Callable[[], None]) -> bool:
        try:
            action()
        except TrackerError as error:
            self._complain(str(error))
        except Exception as error:
            self._complain(f"failed ({describe(error)}). Training goes on, and it will be tried again")
        else:
            return True
        return False

    def _complain(self, problem: str) -> None:
        if not self._warned:
            self._warned = True
            self._warn(f"{type(self._sink).__name__} {problem}. The journal has everything.")


def close_all(feeders: Sequence[SinkFeeder], patience: float = CLOSE_PATIENCE) -> None:
    now = time.monotonic()
    for feeder in feeders:
        feeder.close()
    for feeder in feeders:
        feeder.wait(now, patience)
