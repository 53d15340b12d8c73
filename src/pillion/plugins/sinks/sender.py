"""Sends a run to a tracker: once for `pillion sync`, or as the process that follows a live attempt."""

import contextlib
import fcntl
import importlib
import json
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from pillion.errors import PillionError, RunLocked
from pillion.events import End, Status
from pillion.history.reader import History
from pillion.plugins.base import REGISTRY
from pillion.plugins.sinks.backlog import Backlog
from pillion.plugins.sinks.tracker import Connection, Listener, Tracker, TrackerError, describe
from pillion.store import lineage
from pillion.store.folder import RunFolder

_SEND_EVERY = 1.0
_LOOK_EVERY = 0.1
_LONGEST_BACKOFF = 60.0
_RECOVERED_AFTER = 5 * _LONGEST_BACKOFF
_IDLE_SHARE = 0.02
"""Of the processor, below which a call is waiting and not working."""


def build(name: str, options: dict[str, Any]) -> Tracker:
    importlib.import_module(f"pillion.plugins.sinks.{name}")
    tracker = REGISTRY[name](**options)
    assert isinstance(tracker, Tracker)
    return tracker


def sync(tracker: Tracker, run: History, listener: Listener) -> tuple[int, str]:
    """Returns how many events the tracker lacked, and where the run is now."""
    tracker.require_package()
    with _only_sender(tracker, run, wait=False):
        try:
            link = _Link(tracker, run, listener, lineage.segments(RunFolder(run.path)))
            count = link.catch_up()
            link.connection.close(run.status)
        except PillionError:
            raise
        except Exception as error:
            raise TrackerError(
                f"Could not send {run.path} to {tracker.name}: {describe(error)}. Check its address and your "
                "credentials, and run the command again: it goes on where it stopped."
            ) from error
    return count, link.connection.where


class _Link:
    def __init__(self, tracker: Tracker, run: History, listener: Listener, segments: list[lineage.Segment]) -> None:
        self.connection: Connection = tracker.connect(run, listener)
        self._backlog = Backlog(RunFolder(run.path), segments, self.connection.sent)
        self._must_forget = self.connection.can_forget
        if not self._must_forget:
            self._backlog.spare()

    def catch_up(self, goes_on: Callable[[], bool] = lambda: True) -> int:
        if self._must_forget:
            if (step := self._backlog.first_step()) is None:
                return 0
            self.connection.forget(step)
            self.connection.send(self._backlog.overlap(step), self.connection.sent)
            self._must_forget = False
        count = 0
        for events, sent in self._backlog.batches():
            self.connection.send(events, sent)
            count += len(events)
            if not goes_on():
                break
        self.connection.check()
        return count


@contextlib.contextmanager
def _only_sender(tracker: Tracker, run: History, *, wait: bool) -> Iterator[None]:
    log = tracker.log_file(run.path)
    with contextlib.ExitStack() as stack:
        try:
            log.parent.mkdir(exist_ok=True)
            fcntl.flock(stack.enter_context(log.open("ab")), fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            raise RunLocked(f"{run.path} is being sent to {tracker.name} already. Wait until that has ended.") from None
        except OSError:
            pass  # a folder that is read-only, or a file system without locks
        yield


class _Follower:
    """Ends after its attempt has, however that came about."""

    def __init__(self, job: dict[str, Any]) -> None:
        self._job, self._folder = job, RunFolder(job["run"])
        self._tracker = build(job["tracker"], job["options"])
        self._pipe = os.dup(1)
        os.dup2(2, 1)
        self._has_complained = False
        self._calling = False
        self._progress = 0

    def problem(self, message: str) -> None:
        print(f"{time.ctime()}: {message}", file=sys.stderr, flush=True)
        if not self._has_complained:
            self._has_complained = True
            self._tell({"problem": message})

    def pause(self) -> None:
        self._tell({"pause": True})

    def follow(self) -> None:
        threading.Thread(target=self._watch, daemon=True).start()
        run, link = History(self._folder.path), None
        backoff, failed_at, is_last_try = _SEND_EVERY, 0.0, False
        start = lineage.start_of(self._folder, self._job["attempt"])
        with _only_sender(self._tracker, run, wait=True):
            while link or self._is_current():
                status = self._status()  # before reading, so that nothing can follow the last round
                try:
                    self._calling = True
                    link = link or _Link(self._tracker, run, self, lineage.leading_to(self._folder, start, None))
                    if self._is_current():
                        link.catch_up(self._is_current)
                    self._calling, pause = False, _SEND_EVERY
                    if status != "running":
                        link.connection.close(status)
                        return
                except Exception as error:
                    traceback.print_exc()
                    self.problem(describe(error))
                    if status != "running":
                        if link is None or is_last_try:
                            return
                        is_last_try = True  # a connection that broke gets one successor
                    # A refusal can take a while to show, so a few good rounds do not prove that the trouble is over.
                    if time.monotonic() - failed_at > _RECOVERED_AFTER:
                        backoff = _SEND_EVERY
                    backoff, failed_at = min(2 * backoff, _LONGEST_BACKOFF), time.monotonic()
                    self._calling, link, pause = False, None, backoff
                until = time.monotonic() + pause
                while time.monotonic() < until and self._status() == "running":
                    time.sleep(_LOOK_EVERY)

    def _status(self) -> Status:
        orphaned = os.getppid() != self._job["parent"]
        with contextlib.suppress(PillionError):
            if isinstance(last := lineage.last_event(self._folder.journal(self._job["attempt"])), End):
                return last.status
        return "killed" if orphaned else "running"

    def _is_current(self) -> bool:
        """False once the folder has been moved, or holds a later attempt, whose own sender takes over."""
        self._progress += 1
        with contextlib.suppress(PillionError):
            if self._folder.record()["id"] == self._job["id"]:
                return self._folder.attempts()[-1:] == [self._job["attempt"]]
        return False

    def _watch(self) -> None:
        """No client has a timeout that suits, so a hang is told by neither progress nor work."""
        stall, orphaned_at = self._job["stall"], None
        since, progress, worked = time.monotonic(), self._progress, time.process_time()
        while True:
            time.sleep(5 * _LOOK_EVERY)
            now, own = time.monotonic(), time.thread_time()
            is_working = time.process_time() - own - worked > _IDLE_SHARE * stall
            if not self._calling or self._progress != progress or is_working:
                since, progress, worked = now, self._progress, time.process_time() - own
            hangs = now - since > stall
            if hangs and not self._has_complained:
                self.problem(f"it has not answered for {stall:g} seconds")
            orphaned_at = orphaned_at or (now if os.getppid() != self._job["parent"] else None)
            if (hangs and self._status() != "running") or (orphaned_at and now - orphaned_at > self._tracker.timeout):
                os._exit(0)

    def _tell(self, message: dict[str, Any]) -> None:
        with contextlib.suppress(OSError):  # the run may be gone
            os.write(self._pipe, json.dumps(message).encode() + b"\n")


if __name__ == "__main__":
    # A scheduler signals every process of a job. The run then pauses, and that ending is still to be sent.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda *_: None)
    _Follower(json.loads(os.environ.pop("PILLION_JOB"))).follow()
    sys.stderr.flush()
    os._exit(0)  # a client's exit handlers would wait for a server that is down
