"""Ranks agree on a boundary at which all of them stop and compare their requests. An ordinary step sends nothing.

A rank with a request holds at its boundary and calls a vote. A thread on each rank answers with the first boundary
that its rank has not passed, and holds it there. The latest of these is the meeting. So a request that all ranks make
at one boundary is honoured at that boundary, and one that a single rank makes is honoured as soon as all can be there.

For a meeting *ahead*, each rank names a boundary that it will not reach before the vote is over, and trains on.
"""

import itertools
import math
import threading
import time

from pillion.errors import PillionError
from pillion.run.ranks.keyvalue import KeyValueGroup


class Meetings:
    """Owns the thread that votes for this rank, and knows at which boundary the ranks will next meet."""

    def __init__(self, group: KeyValueGroup, *, ahead: bool = False) -> None:
        self._group, self._ahead, self._topic = group, ahead, "appointment" if ahead else "vote"
        self._changed = threading.Condition()
        self._next = 0
        """The first boundary that this rank has not passed."""
        self._hold_at = math.inf
        """The boundary that it has named in the vote that is under way."""
        self._calling = self._closed = False
        self._meeting: int | None = None
        self._error: PillionError | None = None
        self._poll_every = (0.1 if ahead else 0.05) * max(1, group.size / 64)  # which bounds the load on the store
        self._began = 0.0
        threading.Thread(target=self._keep_voting, name=f"pillion-{self._topic}", daemon=True).start()

    def is_meeting(self, has_request: bool) -> bool:
        """Called at every boundary, on every rank."""
        with self._changed:
            self._began = self._began or time.monotonic()
            while True:
                is_unheard = has_request and self._meeting is None
                if is_unheard and self._hold_at == math.inf:
                    self._calling = True
                    self._changed.notify_all()
                if self._next < self._hold_at and (self._ahead or not is_unheard):
                    break
                if self._error:
                    raise self._error
                self._changed.wait(0.05)
            here = self._meeting == self._next
            self._next += 1
            if here:
                self._meeting = None
                self._changed.notify_all()
            return here

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _keep_voting(self) -> None:
        try:
            for number in itertools.count():
                if not self._wait_for_call(f"{self._topic}/{number}"):
                    return
                self._vote(f"{self._topic}/{number}")
        except PillionError as error:
            with self._changed:
                self._error = error
                self._changed.notify_all()

    def _wait_for_call(self, key: str) -> bool:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._closed or self._meeting is None)
                self._changed.wait_for(lambda: self._closed or self._calling, self._poll_every)
                if self._closed:
                    return False
            if self._calling:
                self._group.put(key, True)
            if self._calling or self._group.peek(key):
                return True

    def _vote(self, key: str) -> None:
        with self._changed:
            earliest = self._next + (self._boundaries_in_a_vote() if self._ahead else 0)
            self._calling, self._hold_at = False, earliest
        meeting = self._group.broadcast(self._topic, max(self._group.collect(self._topic, earliest), default=0))
        if self._group.rank == 0:
            self._group.delete(key)
        with self._changed:
            self._hold_at, self._meeting = math.inf, meeting
            self._changed.notify_all()

    def _boundaries_in_a_vote(self) -> int:
        """With room to spare. All ranks have heard the call after one round of polling."""
        return 1 + int(2 * self._poll_every * max(self._next - 1, 0) / (time.monotonic() - self._began))
