"""Ranks agree on a boundary at which all of them stop and compare their requests. An ordinary step sends nothing.

A rank with a request holds at its boundary and calls a vote. A thread on each rank answers with the first boundary
that its rank has not passed, and holds it there. The latest of these is the meeting. So a request that all ranks make
at one boundary is honoured at that boundary, and one that a single rank makes is honoured as soon as all can be there.
"""

import itertools
import threading
from typing import Any

from pillion.errors import PillionError
from pillion.group import Group, gather
from pillion.run.ranks.keyvalue import KeyValueGroup


def meetings_of(group: Group) -> "Meetings | None":
    return Meetings(group) if isinstance(group, KeyValueGroup) else None


class Meetings:
    """Owns the thread that votes for this rank, and knows at which boundary the ranks will next meet."""

    def __init__(self, group: KeyValueGroup) -> None:
        self._group = group
        self._changed = threading.Condition()
        self._next = 0
        """The first boundary that this rank has not passed."""
        self._calling = self._voting = self._closed = False
        self._meeting: int | None = None
        self._error: PillionError | None = None
        self._poll_every = 0.05 * max(1, group.size / 64)  # which bounds the load on the store
        threading.Thread(target=self._keep_voting, name="pillion-meetings", daemon=True).start()

    def is_meeting(self, has_request: bool) -> bool:
        """Called at every boundary, on every rank."""
        with self._changed:
            self._group.advance()
            while self._voting or (has_request and self._meeting is None):
                if self._error:
                    raise self._error
                self._calling = not self._voting
                self._changed.notify_all()
                self._changed.wait(0.05)
            here = self._meeting == self._next
            self._next += 1
            self._group.advance()
            if here:
                self._meeting = None
                self._changed.notify_all()
            return here

    def exchange(self, value: Any) -> list[Any]:
        """At a meeting: every rank's value."""
        return gather(self._group, "meeting", value)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _keep_voting(self) -> None:
        try:
            for number in itertools.count():
                if not self._wait_for_call(f"vote/{number}"):
                    return
                self._vote(f"vote/{number}")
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
            self._voting, self._calling, earliest = True, False, self._next
        meeting = self._group.broadcast("vote", max(self._group.collect("vote", earliest), default=0))
        if self._group.rank == 0:
            self._group.delete(key)
        with self._changed:
            self._voting, self._meeting = False, meeting
            self._changed.notify_all()
